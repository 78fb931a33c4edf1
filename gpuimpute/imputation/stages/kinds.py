"""The last steps of a method whose rules give some columns a kind.

`KindsLearner` makes the trial's hidden cells get the fills that the rules would write, so that the
stated errors are those of the fills that users receive.

`ConditionalMedian` serves the rule ``estimate = "median"``. Models estimate the mean. On the hidden
cells, a running median shows which true value is typical for each such estimate, and the stage
applies that curve. Where most hours with a small expected rainfall were dry, the fill becomes 0.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuimpute.backend.types import NUMPY, Array, ArrayModule
from gpuimpute.imputation.layout import Layout
from gpuimpute.imputation.scoring.trial import N_FOLDS, Trial
from gpuimpute.imputation.stages.base import Learner, Stage, move
from gpuimpute.imputation.state import ROUGH, FillState, Source
from gpuimpute.imputation.training import Training
from gpuimpute.progress import warn_caller
from gpuimpute.rules.kinds.runs import Runs
from gpuimpute.rules.ruleset import Rules
from gpuimpute.storage import checks
from gpuimpute.table import Schema
from gpuimpute.tags import stored

_N_KNOTS = 48  # More knots would follow only the noise of a few thousand hidden cells.
# A wider window gives a steadier median, but would blur the few wet hours into the many dry ones.
_LEAST_HALF_WINDOW, _WINDOW_GROWTH = 15, 0.65
_FEWEST_CELLS = 20  # With fewer hidden cells the curve would be mostly noise.


@stored("conditional median")
@dataclass(frozen=True)
class ConditionalMedian(Stage):
    """For each of some columns, a rising curve from the estimated mean to the median."""

    columns: tuple[int, ...]
    means: Array  # (columns, knots) float64, ascending
    medians: Array  # (columns, knots) float64

    def run(self, state: FillState) -> None:
        xp, moved = state.backend.xp, state.filled.copy()
        for place, j in enumerate(self.columns):
            moved[:, j] = _follow_curve(moved[:, j], self.means[place], self.medians[place], xp)
        state.filled = xp.where(state.gaps, state.clip(moved), state.filled)

    def check(self, layout: Layout, sources: set[Source]) -> None:
        checks.check_positions(self.columns, layout.n_columns, "columns of medians")
        checks.require(not layout.n_levels[list(self.columns)].any(), "columns of medians")
        for knots in (self.means, self.medians):
            checks.check_finite(knots, (len(self.columns), _N_KNOTS), "curves of medians")


def _follow_curve(points: Array, means: Array, medians: Array, xp: ArrayModule) -> Array:
    """Interpolate between the knots. Past the last one, the median rises as the mean does."""
    inside = xp.clip(points, means[0], means[-1])
    right = xp.clip(xp.searchsorted(means, inside), 1, len(means) - 1)
    span = means[right] - means[right - 1]
    share = (inside - means[right - 1]) / xp.where(span > 0, span, 1.0)
    return medians[right - 1] + share * (medians[right] - medians[right - 1]) + (points - inside)


def _fit_curve(fills: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the knots of a running median of `truth` along `fills`."""
    order = np.argsort(fills, kind="stable")
    fills, truth, last = fills[order], truth[order], len(order) - 1
    # The knots are closer, and their windows narrower, towards the ends, where a curve bends most.
    shares = (1 - np.cos(np.linspace(0, np.pi, _N_KNOTS))) / 2
    centres, medians = np.rint(shares * last).astype(int), []
    for centre in centres:
        to_end = min(centre, last - centre)
        half = max(_LEAST_HALF_WINDOW, int(2 * to_end**_WINDOW_GROWTH))
        window = slice(max(centre - half, 0), centre + half + 1)
        median = np.median(truth[window])
        if np.mean(truth[window] == median) < 0.5:
            # Unless one value fills the window, the residuals give a steadier median.
            median = fills[centre] + _shrunken_median(truth[window] - fills[window])
        medians.append(median)
    return fills[centres], np.sort(medians)


def _shrunken_median(residuals: np.ndarray) -> float:
    """The median, shrunk towards 0 as James and Stein do, so that noise alone moves no fill."""
    rank_error = 0.5 / np.sqrt(len(residuals))  # the standard error of its rank, as a share
    low, median, high = np.quantile(residuals, [0.5 - rank_error, 0.5, 0.5 + rank_error])
    standard_error = (high - low) / 2
    return float(median - standard_error**2 / median) if abs(median) > standard_error else 0.0


@dataclass
class MedianLearner(Learner):
    """Fits a `ConditionalMedian` on the trial's hidden cells."""

    names: dict[int, Any]  # of the columns whose fill is to be the median

    def tune(self, trial: Trial) -> ConditionalMedian | None:
        """Return the stage, on the host. Each hidden cell is filled by the other folds' curve."""
        if list(trial.state.estimates) == [ROUGH]:  # The rough fix is a median already.
            return None
        fills, curves = trial.at_hidden(trial.state.filled), {}
        for j in self._estimated_columns(trial):
            is_example = (trial.columns == j) & (trial.weights > 0)
            means = fills.copy()
            if is_example.sum() < _FEWEST_CELLS:
                warn_caller(
                    f"{self.names[j]!r} has too few values for the rule estimate = 'median', so "
                    "its fills are means"
                )
            elif np.ptp(means[is_example]):  # Equal fills would give the curve no slope.
                curves[j] = _fit_curve(means[is_example], trial.truth[is_example])
                for fold in range(N_FOLDS):
                    others = is_example & (trial.folds != fold)
                    others = others if others.any() else is_example
                    curve = _fit_curve(means[others], trial.truth[others])
                    in_fold = (trial.columns == j) & (trial.folds == fold)
                    fills[in_fold] = _follow_curve(means[in_fold], *curve, NUMPY)
        if not curves:
            return None
        layout = trial.state.layout
        trial.set_fills(np.clip(fills, layout.lows[trial.columns], layout.highs[trial.columns]))
        knots = np.array(list(curves.values()))
        return ConditionalMedian(tuple(curves), knots[:, 0].copy(), knots[:, 1].copy())

    def _estimated_columns(self, trial: Trial) -> list[int]:
        """The columns that need a curve. One that has a single value for each group needs none."""
        assert trial.training.whole is not None
        whole = trial.training.whole.state
        if whole.order is None:
            return list(self.names)
        is_constant = whole.order.constant_within_groups(whole.values[:, list(self.names)])
        return [j for j, constant in zip(self.names, is_constant, strict=True) if not constant]

    def fit(self, training: Training, choices: ConditionalMedian | None) -> list[Stage]:
        if choices is None:
            return []
        stage = move(choices, training.backend.to_device)
        stage.run(training.state)
        return [stage]


@dataclass
class KindsLearner(Learner):
    """Makes the trial score the fills that the rules would write.

    It makes no stage, since the rules are applied to the real fills when they are written.
    """

    rules: Rules
    schema: Schema

    def tune(self, trial: Trial) -> None:
        """Apply the kinds to the trial's fills, and score no cell that `max_gap` leaves empty."""
        state, method_names = trial.state, trial.method_names()
        filled, _ = state.finish()
        state.overrides.append(self.as_written(state, filled))
        # Models never see an angle or a member of a one-of set, which is decoded from the columns
        # that are derived from it.
        derived_columns = self.rules.modelled_as(self.schema)
        # The rough fix and the baseline, too, are what they would write under these rules.
        rough = trial.at_hidden(self.as_written(state, state.estimates[ROUGH]))
        is_decoded = np.isin(trial.columns, list(derived_columns))
        trial.rough_fills = np.where(is_decoded, rough, trial.rough_fills)
        baseline = trial.at_hidden(self.as_written(state, state.estimates[trial.baseline]))
        trial.baseline_fills = np.where(is_decoded, baseline, trial.baseline_fills)
        for j, derived in derived_columns.items():
            trial.findings.methods[j] = method_names[derived]
        if state.order is not None:
            for j in self.rules.having("max_gap"):
                trial.weights[self._in_long_runs(trial, j)] = 0.0

    def _in_long_runs(self, trial: Trial, j: int) -> np.ndarray:
        """The hidden cells of column `j` that `max_gap` would leave empty, and no error counts.

        Where gaps come at a fixed period, every hidden run may touch a real gap and be too long
        together with it. The hidden runs are then measured alone, which errs on the high side.
        """
        state, in_column = trial.state, trial.columns == j
        assert state.order is not None
        for gaps in (state.gaps, trial.hidden):
            runs = Runs(state.order, state.backend.xp.where(gaps[:, j], np.nan, 0.0))
            too_long = runs.rows[runs.longer_than(self.rules.by_column[j].longest_gap)]
            is_left = in_column & np.isin(trial.rows, state.backend.to_host(too_long))
            if np.count_nonzero(in_column & ~is_left) >= min(_FEWEST_CELLS, in_column.sum() / 4):
                break
        return is_left

    def as_written(self, state: FillState, filled: Array) -> Array:
        """Return the fills that the kinds change, and NaN elsewhere."""
        xp, written = state.backend.xp, state.backend.xp.full(filled.shape, np.nan)
        for circle in self.rules.circles(self.schema):
            written[:, circle.j] = circle.decode(filled, xp)
        for one_of in self.rules.one_of_sets(self.schema):
            is_open = state.gaps[:, one_of.members]
            written[:, one_of.members] = one_of.decode(filled, state.values, is_open, None, xp)
        if state.order is not None:
            for j in self.rules.having("monotone"):
                sign = self.rules.by_column[j].direction
                runs = Runs(state.order, sign * state.values[:, j])
                written[:, j][runs.rows] = sign * runs.make_rising(sign * filled[:, j][runs.rows])
        return written

    def fit(self, training: Training, choices: None) -> list[Stage]:
        return []


def learners_of_kinds(rules: Rules, schema: Schema) -> list[Learner]:
    """The learners that follow a method under these rules. Most rules need none."""
    learners: list[Learner] = []
    medians = [j for j in rules.having("estimate") if rules.by_column[j].estimate == "median"]
    if medians:
        learners.append(MedianLearner({j: schema.modelled[j].name for j in medians}))
    if any(rules.having(key) for key in ("period", "one_of", "monotone", "max_gap")):
        learners.append(KindsLearner(rules, schema))
    return learners

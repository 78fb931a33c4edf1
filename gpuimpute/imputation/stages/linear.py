"""A mixture of linear models that predicts each cell from the rest of its row.

Trees are poor at sums and slopes, and need every predictor filled. The mixture is good at both,
and uses only observed cells. Its estimates start the fill, and the trees refine them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.cpu.backend import CpuBackend
from gpuimpute.backend.types import MIXTURE_COLUMNS, Array, Mixture
from gpuimpute.imputation.effort import Effort
from gpuimpute.imputation.scoring.trial import Trial
from gpuimpute.imputation.stages.base import Learner, Stage, move, run_with_copies
from gpuimpute.imputation.state import ROUGH, FillState, Layout, Source
from gpuimpute.imputation.training import Training
from gpuimpute.models.correlation import correlation_strengths, strongest
from gpuimpute.models.mixture import fit_mixture
from gpuimpute.models.ridge import one_thread
from gpuimpute.seeds import LINEAR as LINEAR_STREAM
from gpuimpute.storage import checks
from gpuimpute.tags import stored

_SAMPLE_CELLS = 2**22  # In a very wide table the sample has fewer rows, which bounds the time.
_FARTHEST = 1e3  # standard deviations; keeps a wild value in new rows from overflowing
_LEVEL_ROWS = 30  # a rarer level gets no score, which would only repeat its own rows' values
_PRIOR_ROWS = 5  # A level's means are shrunk towards 0, as if it had this many more rows there.
_RIDGE = 0.05  # added to each variance, so that whitening does not magnify a nearly constant axis
LINEAR = Source("linear", usual_weight=0.25, for_categories=False, n_hints=1)
MEAN = Source("mean", usual_weight=0.0)


@stored("column group")
@dataclass(frozen=True)
class ColumnGroup:
    """Up to MIXTURE_COLUMNS related columns, and their mixture."""

    columns: Array  # (d,) int64
    mixture: Mixture


def expect_by_groups(backend: Backend, groups: tuple[ColumnGroup, ...], scores: Array) -> Array:
    """Each cell's expectation given the rest of its row, averaged over the groups that hold it."""
    xp = backend.xp
    expected, counts = xp.zeros(scores.shape), xp.zeros(scores.shape[1])
    for group in groups:
        own = xp.ascontiguousarray(scores[:, group.columns])
        expected[:, group.columns] += backend.expect(group.mixture, own)
        counts[group.columns] += 1
    return expected / xp.maximum(counts, 1)


def check_groups(groups: tuple[ColumnGroup, ...], n_columns: int) -> None:
    checks.check_type(groups, tuple)
    for group in groups:
        checks.check_type(group, ColumnGroup)
        checks.check_array(group.columns, np.int64, (None,), "a group's columns")
        checks.check_positions(group.columns.tolist(), n_columns, "columns of a group")
        checks.check_mixture(group.mixture, len(group.columns))


@stored("linear mixture")
@dataclass(frozen=True)
class LinearMixture(Stage):
    """Numbers are standardised, and each level of a category stands for a score."""

    needs, provides = (ROUGH,), (LINEAR, MEAN)

    centres: Array  # (p,) float64; 0 for a category
    scales: Array  # (p,) float64; 1 for a category
    level_scores: Array  # (all levels,) float64, column after column
    groups: tuple[ColumnGroup, ...]

    def run(self, state: FillState) -> None:
        backend, xp = state.backend, state.backend.xp
        with backend.stage("mixture"):
            numeric = backend.to_device(state.layout.n_levels == 0)
            state.numbers, expected = self.expect(backend, state.layout, state.values)
            state.centres = self.centres
            state.improve_start(LINEAR, expected)
            state.hints.append(state.start)
            state.estimates[MEAN] = xp.where(numeric & state.gaps, self.centres, state.filled)

    def check(self, layout: Layout, sources: set[Source]) -> None:
        n_levels = layout.n_levels
        checks.check_finite(self.centres, n_levels.shape, "centres")
        checks.check_finite(self.scales, n_levels.shape, "scales")
        checks.require((self.scales > 0).all(), "scales")
        checks.check_finite(self.level_scores, (int(n_levels.sum()),), "level scores")
        check_groups(self.groups, len(n_levels))

    def expect(self, backend: Backend, layout: Layout, values: Array) -> tuple[Array, Array]:
        """Return `FillState.numbers`, and each one's expectation given the rest of its row."""
        xp, scores = backend.xp, self.standardise(backend, layout.n_levels, values)

        expected = expect_by_groups(backend, self.groups, scores)
        for column in layout.restricted.tolist():
            allowed = backend.to_device(layout.predictors_of(column))
            known = xp.where(allowed, scores, np.nan)
            expected[:, column] = expect_by_groups(backend, self.groups, known)[:, column]
        numbers = xp.where(backend.to_device(layout.n_levels == 0), values, scores)
        return numbers, expected * self.scales + self.centres

    def standardise(self, backend: Backend, n_levels: np.ndarray, values: Array) -> Array:
        xp, gaps = backend.xp, backend.xp.isnan(values)
        scores = xp.clip((values - self.centres) / self.scales, -_FARTHEST, _FARTHEST)
        if n_levels.any():
            columns = backend.to_device(np.flatnonzero(n_levels))
            firsts = backend.to_device((np.cumsum(n_levels) - n_levels)[n_levels > 0])
            codes = xp.where(gaps[:, columns], 0.0, values[:, columns]).astype(np.int64)
            scores[:, columns] = self.level_scores[codes + firsts]
        return xp.where(gaps, np.nan, scores)


def _standardised(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the standardised sample, and each column's centre and scale."""
    counts = np.maximum((~np.isnan(sample)).sum(axis=0), 1)
    centres = np.nansum(sample, axis=0) / counts
    scales = np.sqrt(np.nansum((sample - centres) ** 2, axis=0) / counts)
    scales[scales <= 1e-14 * np.abs(centres) + 1e-150] = 1.0  # Such a column is constant.
    return (sample - centres) / scales, centres, scales


def related_groups(scores: np.ndarray, columns: np.ndarray) -> list[np.ndarray]:
    """Split `columns` into groups, each a first column and those most correlated with it."""
    groups = []
    for groups_left in range(math.ceil(len(columns) / MIXTURE_COLUMNS), 0, -1):
        size = math.ceil(len(columns) / groups_left)
        if groups_left > 1:
            strengths = correlation_strengths(scores[:, columns[:1]], scores[:, columns])
            columns = columns[strongest(strengths[0])]
        groups.append(np.sort(columns[:size]))
        columns = np.sort(columns[size:])
    return groups


def _score_levels(codes: np.ndarray, n_levels: int, others: np.ndarray) -> np.ndarray:
    """Place the levels on the one scale that the other columns predict best.

    That is Fisher's first discriminant: the direction in which the levels' means of the whitened
    other columns differ most. With under three common levels, the mode stands against the rest.
    `others` is standardised, and so are the (n_levels,) scores, over the observed rows.
    """
    observed = ~np.isnan(codes)
    codes, others = codes[observed].astype(np.int64), np.nan_to_num(others[observed])
    counts = np.bincount(codes, minlength=n_levels)
    # In a small sample, a twentieth of the rows is enough to make a level common.
    common = np.flatnonzero(counts >= max(1, min(_LEVEL_ROWS, len(codes) / 20)))
    scores = np.zeros(n_levels)
    if len(common) < 3 or not others.size:
        scores[0] = 1.0  # Codes are ranks by frequency, so 0 is the mode.
    else:
        variances, axes = np.linalg.eigh(others.T @ others / len(others))
        sums = np.column_stack([np.bincount(codes, column, n_levels) for column in others.T])
        means = sums[common] / (counts[common, None] + _PRIOR_ROWS)
        whitened = means @ axes / np.sqrt(variances + _RIDGE)
        weighted = whitened * np.sqrt(counts[common, None])
        widest_direction = np.linalg.eigh(weighted.T @ weighted)[1][:, -1]
        scores[common] = whitened @ widest_direction
    _, centre, scale = _standardised(scores[codes, None])
    return (scores - centre) / scale


@dataclass(frozen=True)
class LinearLearner(Learner):
    """Fits mixtures on samples of the rows, on the host.

    The trial's mixture has seen all but the hidden cells, so the real table keeps it. Further
    mixtures are averaged with it. Columns outside `informing` are expected at their mean.
    """

    usual_work = 25

    informing: np.ndarray  # (p,) bool
    effort: Effort
    averages: bool = False  # whether to fit the further mixtures

    def tune(self, trial: Trial) -> LinearMixture:
        """Return the first mixture, on the host."""
        training, backend = trial.training, trial.training.backend
        with backend.stage("fit mixture"), one_thread():
            stage = self._fit_first(training)
        run_with_copies(move(stage, backend.to_device), training)
        return stage

    def fit(self, training: Training, choices: LinearMixture) -> list[Stage]:
        groups = choices.groups
        with training.backend.stage("fit mixture"), one_thread():
            for number in range(1, self.effort.n_mixtures if self.averages else 1):
                groups += self._fit_further(training, choices, number)
        stage = move(replace(choices, groups=groups), training.backend.to_device)
        return run_with_copies(stage, training)

    def _sample(self, training: Training, n_rows: int, rng: np.random.Generator) -> np.ndarray:
        rows_that_fit = max(1000, _SAMPLE_CELLS // training.layout.n_columns)
        return training.sample(min(n_rows, rows_that_fit), rng)

    def _fit_first(self, training: Training) -> LinearMixture:
        n_levels, host = training.layout.n_levels, CpuBackend(training.backend.n_jobs)
        rng, is_category = training.random(LINEAR_STREAM), n_levels > 0
        sample = self._sample(training, self.effort.mixture_rows, rng)
        # Until it has scores, a category counts as its mode against the rest.
        scores, centres, scales = _standardised(
            np.where(is_category, np.minimum(sample, 1), sample)
        )
        centres[is_category], scales[is_category] = 0.0, 1.0
        level_scores, groups = [np.zeros(count) for count in n_levels], []
        for columns in related_groups(scores, np.flatnonzero(self.informing)):
            for column in columns[is_category[columns]]:
                others, codes = scores[:, columns[columns != column]], sample[:, column]
                level_scores[column] = _score_levels(codes, n_levels[column], others)
                observed = ~np.isnan(codes)
                scores[observed, column] = level_scores[column][codes[observed].astype(int)]
            own = np.ascontiguousarray(scores[:, columns])
            most = self.effort.mixture_components
            mixture = fit_mixture(host, own, is_category[columns], rng, 1, most)
            groups.append(ColumnGroup(columns, mixture))
        return LinearMixture(centres, scales, np.concatenate(level_scores), tuple(groups))

    def _fit_further(
        self, training: Training, first: LinearMixture, number: int
    ) -> tuple[ColumnGroup, ...]:
        """Fit the first mixture's groups again, with twice the components where it has several."""
        n_levels, host = training.layout.n_levels, CpuBackend(training.backend.n_jobs)
        rng = training.random(LINEAR_STREAM, number)
        # Twice the components need twice the rows.
        is_refined = any(group.mixture.n_components > 1 for group in first.groups)
        sample = self._sample(training, self.effort.mixture_rows * (1 + is_refined), rng)
        scores = first.standardise(host, n_levels, sample)
        groups = []
        for group in first.groups:
            own = np.ascontiguousarray(scores[:, group.columns])
            fineness = 2 if group.mixture.n_components > 1 else 0
            is_category, most = n_levels[group.columns] > 0, self.effort.mixture_components
            mixture = fit_mixture(host, own, is_category, rng, fineness, most)
            groups.append(ColumnGroup(group.columns, mixture))
        return tuple(groups)

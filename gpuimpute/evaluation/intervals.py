"""95% intervals for the scores. They rest on the rows that were scored, however often each was.

A share gets Wilson's interval, for the number of independent trials that would vary as it does.
A loss gets Student's interval on the log scale. A score of a whole set gets its standard error from
the jackknife. A unit is what varies independently: a group if there are groups, and else a row.
Sample weights count as sampling weights, so that multiplying them all changes no interval.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from gpuimpute.evaluation.plans import BOOTSTRAPS
from gpuimpute.evaluation.scores import Score, surprise
from gpuimpute.evaluation.set_scores import PredictionSet
from gpuimpute.evaluation.totals import MeanTotals, ScoreTotals, SetTotals, Tally
from gpuimpute.models.labels import Labels

_UPPER_TAIL = 0.975
_Z = float(ndtri(_UPPER_TAIL))
# A few rows of a class can all be easy by chance. So the variance of their placements is blended
# with that of this many rows at the worst case for an AUC a, which is a (1 - a) / 2 for each side.
_PRIOR_ROWS = 4
_HEAVIEST_TAIL = 0.8  # a Pareto index; at 1 the mean beyond the largest value is infinite
# More blocks would give a steadier standard error, and call a user's scorer more often.
_JACKKNIFE_BLOCKS = 20
# Below these numbers of units, or above this share of a log loss, an interval comes with a warning.
_FEW_UNITS, _FEW_FOR_A_TAIL, _FEW_OF_A_CLASS = 10, 50, 20
_MOST_FROM_CLIPPING = 0.2
_SKEWED_TAIL = 0.6  # The squares of normal errors have a smaller index in most samples.
_SKEWED_TARGET = 1.5  # a skewness; it is 0 for normal values, and 2 for exponential ones
# Held-out rows whose effects are strong by chance raise the slope that is measured. They also make
# the final model too bold, which lowers its true slope. For least squares and a holdout of a third,
# that multiplies the variance by 1.8. In k-fold, where every row also trains, it does not arise.
_SLOPE_OF_A_HOLDOUT = 2.0


class Interval(NamedTuple):
    low: float
    high: float
    method: str
    doubt: str | None  # why it may not hold, and the way out


class _ScoredRows(NamedTuple):
    """The m rows that were scored."""

    values: np.ndarray  # the mean of each row's values; for a set score, its squared error
    weights: np.ndarray  # They add up to 1.
    truth: np.ndarray
    unit: np.ndarray  # numbered from 0
    is_grouped: bool
    is_weighted: bool

    @property
    def n_units(self) -> int:
        return int(self.unit.max()) + 1

    @property
    def n_effective(self) -> float:
        """The number of units. With sample weights, it is Kish's effective number."""
        sizes = self.by_unit(self.weights)
        return max(float(1 / (sizes @ sizes)), 2.0) if self.is_weighted else self.n_units

    @property
    def units(self) -> str:
        weighted = "weighted " if self.is_weighted else ""
        return f"{self.n_units:,} {weighted}{'groups' if self.is_grouped else 'rows'}"

    def by_unit(self, terms: np.ndarray) -> np.ndarray:
        return np.bincount(self.unit, terms)

    def tail_index(self) -> float:
        """How heavy the tail of the units' mean values is."""
        means = self.by_unit(self.weights * self.values) / self.by_unit(self.weights)
        return _tail_index(means) if means.any() else 0.0


def wilson_interval(share: float, n: float) -> tuple[float, float]:
    """Wilson's score interval for a share that was observed in `n` trials."""
    centre = share + _Z**2 / (2 * n)
    half = _Z * math.sqrt(max(share * (1 - share), 0) / n + _Z**2 / (4 * n * n))
    low, high = ((centre + sign * half) / (1 + _Z**2 / n) for sign in (-1, 1))
    return max(0.0, min(low, share)), min(1.0, max(high, share))


def _student(n_units: float) -> float:
    """The multiple of a standard error that gives 95%, if it was estimated from `n_units`."""
    return float(stdtrit(n_units - 1, _UPPER_TAIL))


def interval(
    totals: ScoreTotals,
    tally: Tally,
    method: str,
    mean: float,
    variance: float,
    groups: np.ndarray | None,
) -> Interval:
    """The interval of the score whose mean value, by the resampling `method`, is `mean`.

    `totals` and `tally` are those of the held-out rows. `variance` is the target's, which R2 needs.
    """
    # The bootstrap's credit for rows that a model has seen may be undue. So the interval also
    # holds that of the rows left out alone. For other methods the two means are the same.
    means = [one for one in (mean, totals.pooled()[0]) if not math.isnan(one)]
    inflation, score = _inflation(tally, method), totals.score
    if isinstance(totals, SetTotals):
        predictions, rows = _rows_of_set(tally, groups)
        if score.kind == "slope" and totals.round_size == 1 and method not in BOOTSTRAPS:
            inflation *= _SLOPE_OF_A_HOLDOUT
        error = _jackknife_error(totals, predictions, rows) * math.sqrt(inflation)
        ends, name = _set_ends(score, rows, means, error)
    elif score.kind == "share":
        rows = _rows_of_means(totals, tally, groups)
        n_trials = _effective_trials(rows, score.name) / inflation
        ends = [end for one in means for end in wilson_interval(one, n_trials)]
        name = "Wilson with DeLong's variance" if score.name == "auc" else "Wilson"
        if score.name != "auc" and not math.isclose(n_trials, len(rows.values)):
            name += " with an effective sample size"
    else:
        rows = _rows_of_means(totals, tally, groups)
        factors = _loss_factors(rows, score.name) ** math.sqrt(inflation)
        ends = [
            float(score.from_mean(one * factor, variance)) for one in means for factor in factors
        ]
        name = "Student's t on the log scale"
    low, high = min(ends), max(ends)
    doubt = _doubt(score, tally, rows)
    # These scores have no least width, as Wilson's interval does.
    may_collapse = isinstance(totals, SetTotals) or score.name == "brier"
    if doubt is None and may_collapse and not high > low:
        doubt = "the scored rows do not show how the score varies; score more of them"
    return Interval(low, high, f"{name}, on {rows.units}", doubt)


def _rows_of_means(totals: MeanTotals, tally: Tally, groups: np.ndarray | None) -> _ScoredRows:
    sums, weights = totals.by_row
    rows = np.flatnonzero(weights)
    return _scored_rows(tally, groups, rows, sums[rows] / weights[rows], weights[rows])


def _rows_of_set(tally: Tally, groups: np.ndarray | None) -> tuple[PredictionSet, _ScoredRows]:
    """Each row once, with the mean of its predictions."""
    found = tally.predictions
    every_row = np.arange(len(found.counts))
    whole = PredictionSet(
        tally.problem, every_row, tally.weights, found.predicted, found.confidence
    )
    scored = whole.take((found.counts > 0) & (tally.weights > 0))
    squared_errors = (scored.predicted - scored.truth) ** 2
    return scored, _scored_rows(tally, groups, scored.row, squared_errors, scored.weights)


def _scored_rows(
    tally: Tally,
    groups: np.ndarray | None,
    rows: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
) -> _ScoredRows:
    unit = np.arange(len(rows))
    if groups is not None:
        unit = np.unique(groups[rows], return_inverse=True)[1]
    truth, is_weighted = tally.problem.labels.values[rows], tally.problem.is_weighted
    shares = weights / weights.sum()
    return _ScoredRows(values, shares, truth, unit, groups is not None, is_weighted)


def _inflation(tally: Tally, method: str) -> float:
    """How much the variance grows because each scored row also trains the others' models.

    That matters for a model which follows its rows' noise, and such a model is overconfident. For
    trees the factor is near 2, and more when the models differ by a single row.
    """
    if len(tally.sizes) == 1 or method in BOOTSTRAPS:
        return 1.0
    # It is rounded, so that the last bits of the probabilities do not reach the interval.
    return 1 + round(tally.predictions.overconfidence, 2) * (3 if method == "loo" else 1.5)


def _effective_trials(rows: _ScoredRows, name: str) -> float:
    """The number of independent trials whose share would vary as much as this score does.

    Variances here are in units of the variance of one trial.
    """
    # Accuracy varies about its overall mean, and the other scores about each class's own.
    classes = np.zeros_like(rows.truth) if name == "accuracy" else rows.truth
    stratum = np.unique(classes, return_inverse=True)[1]
    weights, class_shares = rows.weights, np.bincount(stratum, rows.weights)
    class_means = np.bincount(stratum, weights * rows.values) / class_shares
    deviations = rows.values - class_means[stratum]
    if name == "balanced_accuracy":
        weights = weights / (class_shares[stratum] * len(class_shares))
    mean = float(weights @ rows.values)
    one_trial = max(mean * (1 - mean), 1e-12)

    # First comes the variance that holds if the rows are independent.
    least = weights @ weights
    if name == "accuracy" and not (rows.is_grouped or rows.is_weighted):
        return float(1 / least)
    if name == "auc":
        weights = 2 * weights  # The mean placement of each side is the whole AUC.
        sizes: np.ndarray = np.bincount(stratum)
        if rows.is_weighted:
            sizes = class_shares**2 / np.bincount(stratum, rows.weights**2)
        size = sizes[stratum]
        blended = (size * deviations**2 / one_trial + _PRIOR_ROWS / 2) / (size - 1 + _PRIOR_ROWS)
        least = weights**2 @ blended * (_student(max(sizes.min(), 4)) / _Z) ** 2

    # Then comes the variance that the units show, which is taken if it is larger.
    shown = np.sum(rows.by_unit(weights * deviations) ** 2) / one_trial
    if shown < 1e-8 or rows.n_units == 1:  # Nothing shows how alike the rows of a group are.
        return float(min(1 / least, rows.n_units))
    if rows.is_grouped:
        shown *= (_student(rows.n_effective) / _Z) ** 2
    return float(1 / max(least, shown * rows.n_units / (rows.n_units - 1)))


def _loss_factors(rows: _ScoredRows, name: str) -> np.ndarray:
    """The two ends of the interval of a mean loss, as multiples of that mean.

    Skewed losses are mostly underestimated, along with their variance, because the worst are
    absent from a sample. So the interval also holds that of the units plus one more, large loss.
    """
    losses, sizes = rows.by_unit(rows.weights * rows.values), rows.by_unit(rows.weights)
    if rows.n_units < 2:
        return np.full(2, math.nan)
    if not losses.any():
        return np.ones(2)
    # A log loss is a logarithm already. Its tail only looks heavy, because a class is rare.
    large_loss = _beyond(losses / sizes, 0.5 if name == "log_loss" else _HEAVIEST_TAIL)
    if name == "brier":
        large_loss = 1.0  # This is the loss of one confident mistake.
    share = 1 / rows.n_effective

    # The mean loss is a ratio of two sums. An unseen unit adds one term to each.
    bases, unseen_units = sizes, [(large_loss * share, share)]
    if name == "r2" and rows.truth.var() > 0:
        # R2 divides by the same rows' variance. An outlier may go unexplained, or be explained.
        bases = rows.by_unit(rows.weights * (rows.truth - rows.weights @ rows.truth) ** 2)
        explained = (bases.max() * losses.sum() / bases.sum() / 2, bases.max())
        unseen_units = [(large_loss * share, large_loss * share), explained]
    ends = _ratio_interval(losses, bases, rows.n_effective, name)
    for loss, base in unseen_units:
        with_unseen = np.append(losses, loss), np.append(bases, base)
        ends += _ratio_interval(*with_unseen, rows.n_effective + 1, name)
    return np.array([min(ends), max(ends)]) * bases.sum() / losses.sum()


def _ratio_interval(top: np.ndarray, bottom: np.ndarray, n: float, name: str) -> list[float]:
    """Student's interval for the logarithm of sum(top) / sum(bottom), by the delta method."""
    ratio = top.sum() / bottom.sum()
    variance = np.sum((top / top.sum() - bottom / bottom.sum()) ** 2)
    if name == "r2":  # For a model with no skill that variance vanishes, and this one remains.
        variance += 2 / n**2
    factor = math.exp(_student(n) * math.sqrt(variance * n / (n - 1)))
    return [ratio / factor, ratio * factor]


def _tail_index(values: np.ndarray) -> float:
    """Hill's estimate from the largest sqrt(n) values: 0 for a light tail, 1 for no mean."""
    top = np.sort(values)[-math.isqrt(len(values)) - 1 :]
    return float(np.log(top[1:] / top[0]).mean()) if top[0] > 0 else 1.0


def _beyond(values: np.ndarray, heaviest: float) -> float:
    """A value that a larger sample may hold: small if the tail is light, else far beyond the rest.

    A Pareto tail exceeds the largest value by index / (1 - index) of it, on average. The samples
    that mislead are those whose tail looks too light, so half as much again is allowed.
    """
    index = min(_tail_index(values), heaviest)
    return float(1.5 * values.max() * index / (1 - index))


def _jackknife_error(totals: SetTotals, predictions: PredictionSet, rows: _ScoredRows) -> float:
    """The standard error of a set score, from leaving out one block of units after another."""
    n_blocks = min(_JACKKNIFE_BLOCKS, rows.n_units)
    block = (np.random.default_rng(0).permutation(rows.n_units) % n_blocks)[rows.unit]
    scores = np.array([totals.score.of(predictions.take(block != one)) for one in range(n_blocks)])
    defined = scores[~np.isnan(scores)]
    return math.sqrt((n_blocks - 1) * defined.var()) if len(defined) > 1 else math.nan


def _set_ends(
    score: Score, rows: _ScoredRows, means: list[float], error: float
) -> tuple[list[float], str]:
    """The ends of the intervals about each of `means`, and the name of their method."""
    half = _student(min(_JACKKNIFE_BLOCKS, max(rows.n_effective, 2))) * error
    if not means:
        return [math.nan], "none"
    if score.kind != "share":
        return [one + sign * half for one in means for sign in (-1, 1)], "the jackknife"
    # An average precision is about as uncertain as a share of the positives (Boyd and others 2013).
    positives = rows.weights[rows.truth > 0] if rows.truth.max() == 1 else rows.weights
    n_trials = positives.sum() ** 2 / (positives @ positives)
    if half > 0 and 0 < means[-1] < 1:
        n_trials = min(n_trials, means[-1] * (1 - means[-1]) * (_Z / half) ** 2)
    ends = [end for one in means for end in wilson_interval(one, n_trials)]
    return ends, "Wilson with the jackknife's variance"


def _doubt(score: Score, tally: Tally, rows: _ScoredRows) -> str | None:
    """Say why the interval cannot be trusted, if there is a reason."""
    if tally.problem.labels.classes is not None and (
        doubt := _doubt_of_classes(score, tally, rows)
    ):
        return doubt
    n_effective = min(rows.n_effective, rows.n_units)
    is_plain_share = score.kind == "share" and not (rows.is_grouped or rows.is_weighted)
    units = rows.units + f", which count as {n_effective:.0f}" * rows.is_weighted
    if n_effective < _FEW_UNITS and not is_plain_share:
        return f"it rests on {units}, too few to show how they vary; score more of them"
    if score.kind == "loss":
        is_skewed = rows.tail_index() > _HEAVIEST_TAIL or _has_skewed_target(tally.problem.labels)
        if n_effective < _FEW_FOR_A_TAIL and is_skewed:
            return (
                f"the errors are very skewed, and {units} say little about the largest; "
                "score more of them, as k-fold does"
            )
    elif tally.problem.labels.classes is None and rows.tail_index() > _SKEWED_TAIL:
        return (
            "the errors are skewed, and the jackknife does not allow for larger ones than "
            "those seen; the intervals of 'rmse', 'mae' and 'r2' do"
        )
    return None


def _has_skewed_target(labels: Labels) -> bool:
    """All the labelled rows can show a long tail that the few scored ones happen to lack."""
    if labels.classes is not None:
        return False
    known = labels.values[labels.labelled]
    deviations = known - known.mean()
    return bool(abs(np.mean(deviations**3)) > _SKEWED_TARGET * np.mean(deviations**2) ** 1.5)


def _doubt_of_classes(score: Score, tally: Tally, rows: _ScoredRows) -> str | None:
    labels, found = tally.problem.labels, tally.predictions
    assert labels.classes is not None
    ruled_out = f"the true class got a probability of 0 in {found.n_ruled_out:,} of the predictions"
    if score.name == "log_loss":
        total_loss = rows.weights @ rows.values * found.counts.sum()
        from_clipping = min(found.n_ruled_out * surprise(np.zeros(1))[0] / total_loss, 1.0)
        if from_clipping > _MOST_FROM_CLIPPING:
            return (
                f"{ruled_out}, so {from_clipping:.0%} of the log loss comes from where it is cut "
                "off; use another score, or a model with smoother probabilities"
            )
    if score.kind == "slope" and found.n_ruled_out:
        return (
            f"{ruled_out}, so the slope depends on where the log odds are cut off; use a model "
            "with smoother probabilities"
        )
    class_shares = np.bincount(rows.truth, rows.weights, labels.n_classes)
    if score.name != "accuracy" and not class_shares.all():
        return (
            f"no row of the class {labels.classes.tolist()[class_shares.argmin()]!r} was scored; "
            "hold out more rows, or use k-fold"
        )
    if score.kind in ("slope", "scorer"):
        sizes = class_shares**2 / np.bincount(rows.truth, rows.weights**2)
        if round(sizes.min()) < _FEW_OF_A_CLASS:
            return (
                f"the scored rows of the class {labels.classes.tolist()[sizes.argmin()]!r} count "
                f"as {sizes.min():.0f}, too few to show how they vary; score more of them"
            )
    return None

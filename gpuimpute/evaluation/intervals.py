"""95% intervals. They rest on the rows that were scored, however often each one was."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from gpuimpute.evaluation.scores import surprise
from gpuimpute.evaluation.totals import RunningTotals

_UPPER_TAIL = 0.975
_Z = float(ndtri(_UPPER_TAIL))
# A few rows of a class can all be easy by chance. So the variance of their placements is blended
# with that of this many rows at the worst case for an AUC a, which is a (1 - a) / 2 for each side.
_PRIOR_ROWS = 4
_HEAVIEST_TAIL = 0.8  # a Pareto index; at 1 the mean beyond the largest value is infinite
_FEW_UNITS, _FEW_FOR_A_TAIL = 10, 50
_MOST_FROM_CLIPPING = 0.2  # of a log loss


class Interval(NamedTuple):
    low: float
    high: float
    method: str
    doubt: str | None  # why it may not hold, and the way out


class _Rows(NamedTuple):
    """The m scored rows: their mean values, weights that add up to 1, labels, and units."""

    values: np.ndarray
    weights: np.ndarray
    truth: np.ndarray
    unit: np.ndarray  # from 0: a row's group, or its own number

    @property
    def n_units(self) -> int:
        return int(self.unit.max()) + 1

    def by_unit(self, terms: np.ndarray) -> np.ndarray:
        return np.bincount(self.unit, terms)


def wilson_interval(share: float, n: float) -> tuple[float, float]:
    """Wilson's score interval for a share observed in `n` trials."""
    centre = share + _Z**2 / (2 * n)
    half = _Z * math.sqrt(max(share * (1 - share), 0) / n + _Z**2 / (4 * n * n))
    low, high = ((centre + sign * half) / (1 + _Z**2 / n) for sign in (-1, 1))
    return max(0.0, min(low, share)), min(1.0, max(high, share))


def interval(
    totals: RunningTotals, method: str, mean: float, variance: float, groups: np.ndarray | None
) -> Interval:
    """The interval of the score whose mean value, by the resampling `method`, is `mean`.

    `variance` is the target's, which R2 needs. Rows of one group in `groups` (n,) are not taken
    to be independent.
    """
    score, scored = totals.score, totals.weights > 0
    weights = totals.weights[scored]
    unit = np.arange(len(weights))
    if groups is not None:
        unit = np.unique(groups[scored], return_inverse=True)[1]
    values, truth = totals.sums[scored] / weights, totals.labels.values[scored]
    rows = _Rows(values, weights / weights.sum(), truth, unit)
    # The bootstrap's credit for rows that a model has seen may be undue, so the interval also
    # holds that of the rows left out alone. For other methods the two are the same.
    means, inflation = (mean, totals.pooled()[0]), _inflation(totals, method)
    if score.is_share:
        n_trials = _effective_trials(rows, score.name, groups is not None) / inflation
        ends = [end for one in means for end in wilson_interval(one, n_trials)]
        name = "Wilson with DeLong's variance" if score.name == "auc" else "Wilson"
        if score.name != "auc" and not math.isclose(n_trials, len(values)):
            name += " with an effective sample size"
    else:
        factors = _loss_factors(rows, score.name) ** math.sqrt(inflation)
        ends = [float(score.finish(one * factor, variance)) for one in means for factor in factors]
        name = "Student's t on the log scale"
    units = f"{rows.n_units:,} {'rows' if groups is None else 'groups'}"
    doubt = _doubt(totals, rows, units, groups is not None)
    return Interval(min(ends), max(ends), f"{name}, on {units}", doubt)


def _inflation(totals: RunningTotals, method: str) -> float:
    """How much the variance grows because each scored row also trains the others' models.

    That matters for a model which follows its rows' noise, and such a model is overconfident. For
    trees the factor is near 2, and more when the models differ by a single row.
    """
    if len(totals.means) == 1 or method.startswith("bootstrap"):
        return 1.0
    # Rounded, so that the last bits of the probabilities do not reach the interval.
    return 1 + round(totals.overconfidence(), 2) * (3 if method == "loo" else 1.5)


def _effective_trials(rows: _Rows, name: str, grouped: bool) -> float:
    """The number of independent trials whose share would vary as much as this score does."""
    classes = np.zeros_like(rows.truth) if name == "accuracy" else rows.truth
    _, stratum, sizes = np.unique(classes, return_inverse=True, return_counts=True)
    weights, shares = rows.weights, np.bincount(stratum, rows.weights)
    deviations = rows.values - (np.bincount(stratum, weights * rows.values) / shares)[stratum]
    if name == "balanced_accuracy":
        weights = weights / (shares[stratum] * len(shares))
    mean = float(weights @ rows.values)
    spread = max(mean * (1 - mean), 1e-12)  # the variance of one trial
    least = weights @ weights  # variances from here on are in units of `spread`
    if name == "accuracy" and not grouped:
        return float(1 / least)
    if name == "auc":
        weights, size = 2 * weights, sizes[stratum]  # each side's mean placement is the whole AUC
        blended = (size * deviations**2 / spread + _PRIOR_ROWS / 2) / (size - 1 + _PRIOR_ROWS)
        least = weights**2 @ blended * (stdtrit(max(sizes.min() - 1, 3), _UPPER_TAIL) / _Z) ** 2
    found = np.sum(rows.by_unit(weights * deviations) ** 2) / spread
    if found < 1e-8 or rows.n_units == 1:  # nothing shows how alike a group's rows are
        return float(min(1 / least, rows.n_units))
    if grouped:
        found *= (stdtrit(rows.n_units - 1, _UPPER_TAIL) / _Z) ** 2
    return float(1 / max(least, found * rows.n_units / (rows.n_units - 1)))


def _loss_factors(rows: _Rows, name: str) -> np.ndarray:
    """The ends of a mean loss's interval, over that mean.

    Skewed losses are mostly underestimated, along with their variance, because the worst are
    absent from a sample. So the interval also holds that of the units plus one more, large loss.
    """
    losses, sizes, n = (
        rows.by_unit(rows.weights * rows.values),
        rows.by_unit(rows.weights),
        rows.n_units,
    )
    if n < 2 or not losses.any():
        return np.full(2, math.nan if n < 2 else 1.0)
    # A log loss is a logarithm already. Its tail only looks heavy, because a class is rare.
    heaviest, is_r2 = 0.5 if name == "log_loss" else _HEAVIEST_TAIL, name == "r2"
    worse = _beyond(losses / sizes, heaviest) / n
    bases, unseen = sizes, [(worse, 1 / n)]
    if is_r2 and rows.truth.var() > 0:
        # R2 divides by the same rows' variance. An outlier may go unexplained, or be explained.
        bases = rows.by_unit(rows.weights * (rows.truth - rows.weights @ rows.truth) ** 2)
        farther = bases.max()
        unseen = [(worse, worse), (farther * losses.sum() / bases.sum() / 2, farther)]
    ends = _ratio_interval(losses, bases, is_r2)
    for loss, base in unseen:
        ends += _ratio_interval(np.append(losses, loss), np.append(bases, base), is_r2)
    return np.array([min(ends), max(ends)]) * bases.sum() / losses.sum()


def _ratio_interval(top: np.ndarray, bottom: np.ndarray, is_r2: bool) -> list[float]:
    """Student's interval for the logarithm of sum(top) / sum(bottom), by the delta method."""
    n, ratio = len(top), top.sum() / bottom.sum()
    variance = np.sum((top / top.sum() - bottom / bottom.sum()) ** 2)
    if is_r2:  # For a model with no skill the first-order variance vanishes, and this remains.
        variance += 2 / n**2
    factor = math.exp(stdtrit(n - 1, _UPPER_TAIL) * math.sqrt(variance * n / (n - 1)))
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


def _doubt(totals: RunningTotals, rows: _Rows, units: str, grouped: bool) -> str | None:
    name, labels = totals.score.name, totals.labels
    if name == "log_loss":
        from_clipping = totals.n_ruled_out * surprise(np.zeros(1))[0] / totals.sums.sum()
        if from_clipping > _MOST_FROM_CLIPPING:
            return (
                f"{totals.n_ruled_out:,} predictions gave the true class a probability of 0, so "
                f"{from_clipping:.0%} of the log loss comes from where it is cut off; use another "
                "score, or a model with smoother probabilities"
            )
    if labels.classes is not None and name != "accuracy":
        unscored = np.setdiff1d(np.arange(labels.n_classes), rows.truth)
        if len(unscored):
            return (
                f"no row of the class {labels.classes.tolist()[unscored[0]]!r} was scored; "
                "hold out more rows, or use k-fold"
            )
    if rows.n_units < _FEW_UNITS and (grouped or not totals.score.is_share):
        return f"it rests on {units}, too few to show how they vary; score more of them"
    if not totals.score.is_share and 1 < rows.n_units < _FEW_FOR_A_TAIL and rows.values.any():
        losses = rows.by_unit(rows.weights * rows.values) / rows.by_unit(rows.weights)
        if _tail_index(losses) > _HEAVIEST_TAIL:
            return (
                f"the errors are very skewed, and {units} say little about the largest; "
                "score more of them, as k-fold does"
            )
    return None

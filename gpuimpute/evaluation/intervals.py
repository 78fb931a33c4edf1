"""95% intervals. They rest on the rows that were scored, however often each one was."""

import math

import numpy as np
from scipy.special import ndtri, stdtrit

from gpuimpute.evaluation.tally import Tally

_UPPER_TAIL = 0.975


def wilson_interval(share: float, n: float) -> tuple[float, float]:
    """Wilson's score interval for a share observed in `n` trials."""
    z = float(ndtri(_UPPER_TAIL))
    centre = share + z * z / (2 * n)
    half = z * math.sqrt(max(share * (1 - share), 0) / n + z * z / (4 * n * n))
    low, high = ((centre + sign * half) / (1 + z * z / n) for sign in (-1, 1))
    return max(0.0, min(low, share)), min(1.0, max(high, share))


def interval(
    tally: Tally, mean: float, variance: float, groups: np.ndarray | None
) -> tuple[tuple[float, float], str]:
    """The interval of the score whose mean value is `mean`, and the name of its method.

    `variance` is the target's, which R2 needs. Rows of one group in `groups` (n,) are not taken
    to be independent.
    """
    score, scored = tally.score, tally.counts > 0
    influence, weights = _influence(tally, scored)
    units = f"{len(weights):,} rows"
    if groups is not None:
        _, group = np.unique(groups[scored], return_inverse=True)
        influence = np.bincount(group, influence)
        units = f"{len(influence):,} groups"
    n_units, sampling_variance = len(influence), float(np.sum(influence**2))

    if score.name == "accuracy" and groups is None:
        return wilson_interval(mean, n_units), f"Wilson, on {units}"
    if score.is_share:
        # The number of independent trials that would give a share this variance.
        n_trials = 1 / float(np.sum(weights**2))
        if sampling_variance > 1e-20 and 0 < mean < 1:
            n_trials = min(n_trials, mean * (1 - mean) / sampling_variance * (1 - 1 / n_units))
        else:
            n_trials = min(n_trials, n_units)
        spread = "DeLong's variance" if score.name == "auc" else "an effective sample size"
        return wilson_interval(mean, n_trials), f"Wilson with {spread}, on {units}"

    # Losses are positive and skewed, so the interval is symmetric in their logarithm.
    if score.name == "r2":
        # For a model with no skill the first-order variance vanishes, and this term remains.
        sampling_variance += 2 * (mean / n_units) ** 2
    factor = 1.0 if n_units > 1 else math.nan
    if n_units > 1 and mean > 0:
        error = math.sqrt(sampling_variance * n_units / (n_units - 1))
        factor = math.exp(float(stdtrit(n_units - 1, _UPPER_TAIL)) * error / mean)
    low, high = sorted(float(score.finish(end, variance)) for end in (mean / factor, mean * factor))
    return (low, high), f"Student's t on the log scale, on {units}"


def _influence(tally: Tally, scored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What each scored row adds to the error of the mean value, and its weight in that mean."""
    values, truth = tally.totals[scored] / tally.counts[scored], tally.labels.values[scored]
    weights, expected = np.full(len(values), 1 / len(values)), values.mean()
    if tally.score.name == "balanced_accuracy":
        sizes = np.bincount(truth)
        weights = 1 / (sizes[truth] * np.count_nonzero(sizes))
        expected = np.bincount(truth, values)[truth] / sizes[truth]
    elif tally.score.name == "r2" and truth.var() > 0:
        # The delta method for a ratio: the target's variance is estimated from the same rows.
        expected = expected * (truth - truth.mean()) ** 2 / truth.var()
    return weights * (values - expected), weights

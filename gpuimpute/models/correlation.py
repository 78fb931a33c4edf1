"""Rank columns by how strongly they are correlated with others, on a host sample of the rows.

The strength of a pair is |sum(x y)| / n, where x and y are standardised and a gap counts as the
mean. Without gaps this is the absolute value of Pearson's correlation. With gaps it falls with the
share of rows that lack either column, as does the use of the one in predicting the other.
"""

from __future__ import annotations

import numpy as np

from gpuimpute.models.ridge import one_thread

_DECIMALS = 9  # Strengths are rounded, so that the last bits of a sum cannot decide a tie.
_TARGETS_AT_ONCE = 256  # More would be no faster, and a wide table's strengths would fill memory.


def correlation_strengths(targets: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return the (t, c) strengths between the columns of (n, t) `targets` and (n, c) `candidates`.

    NaN marks a gap. A constant or empty column has the strength 0 with every other.
    """
    return _strengths(_standardise(targets), _standardise(candidates))


def strongest(
    strengths: np.ndarray, count: int | None = None, allowed: np.ndarray | None = None
) -> np.ndarray:
    """Return the positions of the `count` largest `strengths` along the last axis, largest first.

    The lower position wins a tie. Positions that the bool `allowed` bars are left out, and the
    result is padded with -1 in their place.
    """
    if allowed is not None:
        strengths = np.where(allowed, strengths, -np.inf)
    ranking = np.argsort(-strengths, axis=-1, kind="stable")[..., :count]
    is_barred = np.take_along_axis(strengths, ranking, axis=-1) == -np.inf
    return np.where(is_barred, -1, ranking)


def most_correlated(
    targets: np.ndarray,
    candidates: np.ndarray,
    count: int | None = None,
    allowed: np.ndarray | None = None,
) -> np.ndarray:
    """Return, for each column of `targets`, its `count` most correlated columns of `candidates`.

    The result is (t, min(count, c)) int64, as `strongest` ranks and pads it. `allowed` is (t, c)
    bool. A column that is among both the targets and the candidates ranks first for itself unless
    `allowed` bars it.
    """
    targets, candidates = _standardise(targets), _standardise(candidates)
    rankings = []
    for first in range(0, max(targets.shape[1], 1), _TARGETS_AT_ONCE):
        part = slice(first, first + _TARGETS_AT_ONCE)
        strengths = _strengths(targets[:, part], candidates)
        rankings.append(strongest(strengths, count, None if allowed is None else allowed[part]))
    return np.concatenate(rankings)


def _standardise(sample: np.ndarray) -> np.ndarray:
    """Give each column the mean 0 and the variance 1 over its observed cells, and its gaps 0."""
    sample = np.asarray(sample, np.float64)
    observed = ~np.isnan(sample)
    counts = np.maximum(observed.sum(axis=0), 1)
    means = np.nansum(sample, axis=0) / counts
    centred = np.where(observed, sample - means, 0.0)
    deviations = np.sqrt((centred**2).sum(axis=0) / counts)
    # The rounding of its mean leaves a constant column a tiny deviation, which is no signal.
    varies = deviations > 1e-14 * np.abs(means) + 1e-150
    return centred / np.where(varies, deviations, np.inf)


def _strengths(targets: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    with one_thread():
        products = targets.T @ candidates
    return np.round(np.abs(products) / max(len(targets), 1), _DECIMALS)  # type: ignore[no-any-return]

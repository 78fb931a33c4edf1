"""Sums, shrunken means and modes of the rows that share a key, exact on either device.

The rows are first sorted by their key. The sum of a key's rows is then the difference of two
running sums, which needs no atomic additions and takes the same few array calls for any keys.
"""

from __future__ import annotations

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array, ArrayModule

# Values are summed as integers, so that the order of a sum cannot matter. A running sum may wrap
# around, but a stretch of up to 2**26 rows fits in 63 bits.
UNIT, _LARGEST = 2.0**32, 16.0
# The amounts of shrinkage that are tried. The strongest comes first, so that it wins a tie.
_PRIOR_ROWS = np.array([np.inf, 100, 30, 10, 3, 1, 0.3, 0.03])


def as_whole_numbers(xp: ArrayModule, matrix: Array) -> Array:
    """Return int64 counts of 1 / UNIT, with 0 for NaN."""
    held = xp.where(xp.isnan(matrix), 0.0, xp.clip(matrix, -_LARGEST, _LARGEST))
    return xp.rint(held * UNIT).astype(np.int64)


class Totals:
    """Running sums down the columns of an (n, p) matrix, in which NaN counts for nothing.

    Values are rounded to multiples of 2**-32 and held within 16 of zero, as encoded values are.
    """

    def __init__(self, backend: Backend, matrix: Array) -> None:
        self.xp = xp = backend.xp
        seen, first = ~xp.isnan(matrix), xp.zeros((1, matrix.shape[1]), np.int32)
        whole = xp.ascontiguousarray(xp.concatenate([first, as_whole_numbers(xp, matrix)]))
        self._sums = xp.cumsum(whole, axis=0)
        seen = xp.ascontiguousarray(xp.concatenate([first, seen]))
        self.counts = xp.cumsum(seen, axis=0, dtype=np.int32)

    def over(
        self, span: tuple[Array, Array], less: tuple[Array, Array] | None = None
    ) -> tuple[Array, Array]:
        """The (m, p) sums and counts of rows start <= i < stop, without those of `less`.

        A span is a pair of starts and stops, each (m,), or (m, p) if they differ by column.
        """
        found = []
        for running in (self._sums, self.counts):
            total = pick(self.xp, running, span[1]) - pick(self.xp, running, span[0])
            if less is not None:
                total -= pick(self.xp, running, less[1]) - pick(self.xp, running, less[0])
            found.append(total)
        return found[0] / UNIT, found[1]


def shrunken_means(
    sums: Array, counts: Array, prior_rows: Array | float, prior_mean: Array | float | None = None
) -> Array:
    """Return each group's mean as if it had `prior_rows` more rows at `prior_mean` (by default 0).

    This is the best predictor of a random intercept when `prior_rows` is the variance within groups
    over the variance between them. The variance of the intercept about it is then the variance
    within groups over ``counts + prior_rows``. Infinite `prior_rows` give every group `prior_mean`.
    """
    if prior_mean is None:
        return sums / (counts + prior_rows)
    return prior_mean + (sums - counts * prior_mean) / (counts + prior_rows)


def choose_prior_rows(values: np.ndarray, sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the (p,) `prior_rows` with which `shrunken_means` best predicts held-out `values`.

    All three are (m, p) on the host. `sums` and `counts` describe each value's group without it.
    """
    losses = [
        np.nansum((values - shrunken_means(sums, counts, prior_rows)) ** 2, axis=0)
        for prior_rows in _PRIOR_ROWS
    ]
    return _PRIOR_ROWS[np.argmin(losses, axis=0)]  # type: ignore[no-any-return]


def pick(xp: ArrayModule, matrix: Array, rows: Array) -> Array:
    """Whole rows for (m,) or (m, 1) `rows`; each column's own for (m, p) ones."""
    if rows.ndim == 1 or rows.shape[1] == 1:
        return matrix[rows.reshape(-1)]
    width = matrix.shape[1]
    return matrix.reshape(-1).take(rows * np.int64(width) + xp.arange(width))


def spans(
    xp: ArrayModule, ordered: Array, first: Array, last: Array | None = None
) -> tuple[Array, Array]:
    """Where the keys from `first` to `last` start and stop in the `ordered` keys."""
    last = first if last is None else last
    return xp.searchsorted(ordered, first), xp.searchsorted(ordered, last, side="right")


def modes(backend: Backend, keys: Array, n_keys: int, codes: Array) -> tuple[Array, Array]:
    """Return each key's most frequent code in each column, and its count, both (n_keys, q).

    `keys` is (n,) int64, negative for none, and `codes` is (n, q) float64 with NaN for gaps.
    The lowest code wins a tie. A key that has no code gets NaN.
    """
    xp, q = backend.xp, codes.shape[1]
    rows, columns = xp.nonzero(~xp.isnan(codes) & (keys >= 0)[:, None])
    best, counts = xp.full(n_keys * q, np.nan), xp.zeros(n_keys * q, np.int64)
    if len(rows):
        found = codes[rows, columns].astype(np.int64)
        width = int(found.max()) + 1
        pairs, sizes = xp.unique((keys[rows] * q + columns) * width + found, return_counts=True)
        cells = pairs // width
        order = xp.argsort(cells * (len(codes) + 1) - sizes, kind="stable")
        winners = order[xp.unique(cells, return_index=True)[1]]
        best[cells[winners]], counts[cells[winners]] = pairs[winners] % width, sizes[winners]
    return best.reshape(n_keys, q), counts.reshape(n_keys, q)

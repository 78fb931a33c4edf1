"""Reduce each column to at most 255 bins, and one more for gaps. No label is used."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import N_BINS, Array
from gpuimpute.tags import stored

MAX_EDGES = N_BINS - 2
EVEN_BINS = 0.5  # Squared error is made in the tails, which bins of equal counts would blur.
_SAMPLE_ROWS = 2**16  # edges come from at most this many rows, evenly spaced
_SAMPLE_CELLS = 2**21


@stored("binning")
@dataclass(frozen=True)
class Binning:
    edges: Array  # (p, 255) float64: ascending, padded with infinity
    gap_bins: Array  # (p,) uint8: a bin after a column's last, so gaps sort above all values

    def __call__(self, backend: Backend, values: Array) -> Array:
        """Return the (n, p) uint8 bins of (n, p) float64 `values`."""
        with backend.stage("bin"):
            return backend.bin_values(values, self.edges, self.gap_bins)


def spaced_rows(n_rows: int, n_columns: int) -> np.ndarray:
    """The rows from which edges are taken: all of a short table, and a sample of a long one."""
    most = min(_SAMPLE_ROWS, max(2**12, _SAMPLE_CELLS // max(n_columns, 1)))
    if n_rows <= most:
        return np.arange(n_rows)
    # Steps of the golden ratio cover the rows evenly, and fall in with no period in them.
    return np.sort((np.arange(most) * 0.6180339887498949 % 1 * n_rows).astype(np.int64))


def fit_binning(
    backend: Backend,
    values: Array,
    n_levels: np.ndarray,
    even_share: float = 0.0,
    apart: np.ndarray | None = None,
    most_edges: int = MAX_EDGES,
) -> Binning:
    """Choose bins for (n, p) `values`, in which NaN is a gap. `n_levels` is 0 for a number.

    A level is its own bin; the rarest of more than 255 share the last. Numbers are cut midway
    between neighbouring values. When there are too many for that, cuts are evenly spaced on a
    scale that mixes rank with `even_share` of value. In the numeric columns of (p,) bool `apart`,
    empty bins lie between the values and the gaps, so that a random cut often parts the two.
    """
    with backend.stage("bin edges"):
        n_rows, n_columns = values.shape
        if len(rows := spaced_rows(n_rows, n_columns)) < n_rows:
            values = values[backend.to_device(rows)]
        ordered = backend.to_host(backend.xp.sort(backend.xp.ascontiguousarray(values.T), axis=1))
        edges = np.full((n_columns, N_BINS - 1), np.inf)
        gap_bins = np.empty(n_columns, np.uint8)
        for column, levels in enumerate(n_levels):
            room = not levels and apart is not None and apart[column]
            if levels:
                cuts = np.arange(min(levels - 1, MAX_EDGES)) + 0.5
            else:
                most = most_edges * 3 // 4 if room else most_edges
                cuts = _numeric_edges(ordered[column], even_share, most)
            edges[column, : len(cuts)] = cuts
            gap_bins[column] = len(cuts) + 1 + room * (len(cuts) // 3)
        return Binning(backend.to_device(edges), backend.to_device(gap_bins))


def _numeric_edges(ordered: np.ndarray, even_share: float, most: int) -> np.ndarray:
    ordered = ordered[: np.searchsorted(ordered, np.nan)]
    steps = np.flatnonzero(ordered[1:] > ordered[:-1])
    middles = ordered[steps] / 2 + ordered[steps + 1] / 2
    edges = np.where(middles < ordered[steps + 1], middles, ordered[steps])
    if len(edges) <= most:
        return edges
    # A value that fills many rows needs one bin, not a share of them all.
    ranks = np.cumsum(np.minimum(np.diff(steps, prepend=-1), len(ordered) / most))
    scale = (1 - even_share) * ranks / ranks[-1]
    scale += even_share * (edges - edges[0]) / (edges[-1] - edges[0])
    chosen = np.searchsorted(scale, np.linspace(0, scale[-1], most))
    return edges[np.unique(chosen)]

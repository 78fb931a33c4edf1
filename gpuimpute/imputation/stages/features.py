"""What the trees of a column see: the other columns, and its own hints.

A hint is an earlier stage's estimate of a cell that was made without the cell's own value. The
features are the p columns, then their first hints, then their second, and so on.
"""

from __future__ import annotations

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.imputation.state import FillState, Layout, Source
from gpuimpute.imputation.training import Training
from gpuimpute.models.binning import Binning
from gpuimpute.models.boosting import BinnedTable
from gpuimpute.storage import checks

_CHECKED_ROWS = 1000  # These give an explained share to a few percent, and are quick to copy.
_BINNED_CELLS = 2**20  # The CPU bins this many at once, which bounds the copy that it makes.


def _cells(state: FillState, unfilled: tuple[int, ...]) -> Array:
    """The filled table, but with the gaps of the `unfilled` columns still open."""
    if not unfilled:
        return state.filled
    raw = state.backend.to_device(np.isin(np.arange(state.values.shape[1]), unfilled))
    return state.backend.xp.where(raw, state.values, state.filled)


def _beside(state: FillState, parts: list[Array]) -> Array:
    xp = state.backend.xp
    return xp.ascontiguousarray(xp.concatenate(parts, axis=1))


def _bin(state: FillState, binning: Binning, cells: Array) -> Array:
    """The CPU takes a few rows at a time, so that no copy of all the hints is held."""
    backend, parts = state.backend, [cells, *state.hints]
    step = max(_BINNED_CELLS // len(binning.gap_bins), 1)
    if backend.name != "cpu" or len(cells) <= step:
        return binning(backend, _beside(state, parts))
    pieces = ([part[at : at + step] for part in parts] for at in range(0, len(cells), step))
    return np.concatenate([binning(backend, _beside(state, piece)) for piece in pieces])


def bin_features(state: FillState, binning: Binning, unfilled: tuple[int, ...]) -> Array:
    """(n, p + p * hints) bins of the current fill and the hints. `unfilled` columns keep gaps."""
    return _bin(state, binning, _cells(state, unfilled))


def check_features(
    binning: Binning, unfilled: tuple[int, ...], layout: Layout, sources: set[Source]
) -> int:
    """Check what `bin_features` is given, and return the number of features."""
    p = len(layout.n_levels)
    n_features = p * (1 + sum(source.n_hints for source in sources))
    checks.check_binning(binning, n_features)
    checks.check_positions(unfilled, p, "unfilled columns")
    return n_features


def checked_rows(state: FillState) -> np.ndarray:
    """A few rows, evenly spaced, on which the host scores estimates."""
    return np.unique(np.linspace(0, len(state.values) - 1, _CHECKED_ROWS).astype(int))


def explained_share(state: FillState, hint: Array) -> np.ndarray:
    """Host (p,): the share of each column's variance that `hint` explains in the checked rows."""
    rows = state.backend.to_device(checked_rows(state))
    truth, estimates = state.backend.to_host(state.values[rows]), state.backend.to_host(hint[rows])
    counts = np.maximum((~np.isnan(truth)).sum(axis=0), 1)
    spread = np.nansum((truth - np.nansum(truth, axis=0) / counts) ** 2, axis=0)
    missed = np.nansum((truth - estimates) ** 2, axis=0)
    return 1 - np.minimum(missed, spread) / np.maximum(spread, 1e-300)  # type: ignore[no-any-return]


class TreeInputs:
    """The rows that trees learn from: the fitted rows, and below them their masked copies.

    A fitted row teaches the columns that it has, and a copy those that were hidden in it.
    The columns in (p,) bool `unfilled` show their gaps to the trees. So do columns that go missing
    together, whose trees would otherwise rely on each other's fills.
    """

    def __init__(self, training: Training, unfilled: np.ndarray) -> None:
        state = training.state
        self.state, self.copies = state, training.copies
        xp, n_levels = state.backend.xp, state.layout.n_levels
        self.truth, self.examples = state.values, training.examples
        self.start = state.start
        if state.layout.allowed is not None:  # A fill would pass on what a barred column says.
            unfilled = np.ones_like(unfilled)
        if (copies := self.copies) is not None:
            unfilled = unfilled | training.links.linked
            self.truth = xp.concatenate([self.truth, self.truth[copies.origins]])
            self.examples = xp.concatenate([self.examples, copies.hidden])
            self.start = xp.concatenate([self.start, copies.state.start])
        self.n_examples = state.backend.to_host(state.backend.count_cells(self.examples))
        self.unfilled = tuple(np.flatnonzero(unfilled & state.has_gaps).tolist())
        self.n_levels = np.concatenate([n_levels, np.zeros(len(n_levels) * len(state.hints), int)])
        self.binning = training.binning

    def bins(self) -> Array:
        state, copies, xp = self.state, self.copies, self.state.backend.xp
        bins = bin_features(state, self.binning, self.unfilled)
        if copies is None:
            return bins
        cells = _cells(state, self.unfilled)[copies.origins]
        cells = xp.where(copies.hidden, _cells(copies.state, self.unfilled), cells)
        return xp.concatenate([bins, _bin(copies.state, self.binning, cells)])

    def describe(self, bins: Array) -> BinnedTable:
        """Say what the columns of `bins` hold, for a booster."""
        to_host = self.state.backend.to_host
        has_gaps = np.isin(np.arange(len(self.n_levels)), self.unfilled)
        n_edges = np.isfinite(to_host(self.binning.edges)).sum(axis=1)
        last_bins = np.where(has_gaps, to_host(self.binning.gap_bins), n_edges)
        return BinnedTable(bins, last_bins, has_gaps, unordered=self.n_levels > 2)

    def with_hints(
        self, predictors: np.ndarray, with_first: np.ndarray | None = None
    ) -> np.ndarray:
        """Put each column's own hints, the latest first, before its (p, q) `predictors`.

        Only the columns in (p,) bool `with_first` get the first hint. Padding, -1, comes last.
        """
        p = len(predictors)
        hints = np.arange(p)[:, None] + p * np.arange(1, len(self.state.hints) + 1)
        # A hint that is the same in every row would only take a place.
        hints[self.state.backend.to_host(self.binning.gap_bins)[hints] <= 1] = -1
        if with_first is not None:
            hints[~with_first, :1] = -1
        chosen = np.column_stack([hints[:, ::-1], predictors])
        chosen = np.take_along_axis(chosen, np.argsort(chosen < 0, axis=1, kind="stable"), axis=1)
        return chosen[:, : max((chosen >= 0).sum(axis=1).max(), 1)]

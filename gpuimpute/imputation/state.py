"""A table on its way to being filled: what the stages read and write.

The same state serves the fitted rows and new ones. What only fitting needs is in `training.py`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array
from gpuimpute.imputation.layout import FEW_LEVELS, Layout
from gpuimpute.imputation.series.readings import Readings
from gpuimpute.models.order import Order
from gpuimpute.rules.censoring.gaps import CensoredGaps

__all__ = ["FEW_LEVELS", "LINE", "ROUGH", "FillState", "Layout", "Source"]


@dataclass(frozen=True)
class Source:
    """One kind of estimate that a stage provides, and how a blend is to treat it."""

    name: str  # `errors_` shows it, and a stored blend refers to it
    # Its weight in a blend before the hidden cells say better. With None it is never blended.
    usual_weight: float | None = None
    for_categories: bool = True  # its estimates for a category are levels
    n_hints: int = 0  # the number of matrices that its stage adds to `FillState.hints`
    # The relative cost of fitting it once more after the trial. It is 0 if that is not optional.
    cost: float = 0.0
    serves_all_columns: bool = False  # One fit serves every column, so it is kept or dropped whole.


ROUGH = Source("rough", usual_weight=0.0)
# A line between the neighbouring readings, or for a category the nearest one.
LINE = Source("interpolation", usual_weight=0.2, for_categories=False)


@dataclass(frozen=True)
class Survey:
    """What the stages of a series take from all the rows of a table that is filled in chunks."""

    readings: Readings
    smoothed: Mapping[Source, Array]  # each smoother's (n, p) estimates


class FillState:
    """Rows that are being filled. Arrays are (n, p) and on the backend's device.

    `values` is float64 with NaN for a gap. `order` is given when the rows have groups or times.
    If these are only some rows of such a table, `origins` says which they are, and `survey`
    holds what all its rows contain.
    """

    def __init__(
        self,
        backend: Backend,
        layout: Layout,
        values: Array,
        order: Order | None = None,
        origins: Array | None = None,
        survey: Survey | None = None,
        censored: CensoredGaps | None = None,
    ) -> None:
        self.backend = backend
        self.order, self.origins, self.survey = order, origins, survey
        self.censored = censored  # the gaps that a rule puts beyond a limit
        self.given = values  # as the table holds them, before any cell is set aside
        # Each source's latest estimates, which are valid in the gaps. A blend chooses among them.
        self.estimates: dict[Source, Array] = {}
        # A source's probabilities for the `category_gaps`, (cells, FEW_LEVELS), or NaN for none.
        self.shares: dict[Source, Array] = {}
        # Estimates of every cell, observed or not, that owe nothing to the cell's own value.
        # Each improves on the one before, and trees learn to correct the last.
        self.starts: dict[Source, Array] = {}
        # What a column's trees may split on beside the other columns. Like a start, a hint owes
        # nothing to the cell's own value.
        self.hints: list[Array] = []
        # Fills that are final wherever they are not NaN. They may lie outside the fitted range.
        self.overrides: list[Array] = []
        self._begin(layout, values)

    def _begin(self, layout: Layout, values: Array) -> None:
        """Take `values` as the table that the stages see, with none of its gaps filled yet.

        The fences begin again to turn wild values into gaps, and the censoring to put stand-ins
        into its gaps. `gap_counts` and `category_gaps` are cached, so neither may be read earlier.
        """
        xp = self.backend.xp
        self.layout, self.values = layout, values
        self.gaps = xp.isnan(values)
        self.filled = values  # with the latest fill in each gap
        self.answered = xp.zeros(values.shape, bool)  # more than the rough fix is behind the fill
        # The values on the scale of `start`, and their (p,) means. The linear mixture replaces
        # each level's code by a score, and supplies the means.
        self.numbers = values
        self.centres = xp.zeros(values.shape[1])

    def set_aside(self, cells: Array, layout: Layout) -> None:
        """Treat wild `cells` as gaps until `finish` restores them. No estimate may come before."""
        self._begin(layout, self.backend.xp.where(cells, np.nan, self.values))

    def replace_columns(self, columns: list[int], values: Array) -> None:
        """Show the later stages other `values` in some columns. No estimate may come before."""
        replaced = self.values.copy()
        replaced[:, columns] = values
        self._begin(self.layout, replaced)

    @property
    def start(self) -> Array:
        """The best estimate of every cell so far, for trees to correct."""
        return next(reversed(self.starts.values()), self.filled)

    @cached_property
    def gap_counts(self) -> np.ndarray:
        """The number of gaps in each column, on the host."""
        return self.backend.to_host(self.backend.count_cells(self.gaps))

    @property
    def has_gaps(self) -> np.ndarray:
        """Whether each column has a gap, as (p,) bool on the host."""
        return self.gap_counts > 0

    @cached_property
    def category_gaps(self) -> tuple[Array, Array]:
        """The rows and the columns of the gaps in categories of few levels, row after row."""
        few = self.backend.to_device(self.layout.few_levels)
        rows, columns = self.backend.xp.nonzero(self.gaps & few)
        return rows, columns

    def clip(self, estimates: Array) -> Array:
        """Hold estimates within each column's fitted range."""
        to_device = self.backend.to_device
        return self.backend.xp.clip(
            estimates, to_device(self.layout.lows), to_device(self.layout.highs)
        )

    def offer(self, source: Source, fills: Array) -> None:
        """Put `fills` into the gaps, wherever they are not NaN."""
        taken = self.gaps & ~self.backend.xp.isnan(fills)
        self.filled = self.backend.xp.where(taken, self.clip(fills), self.filled)
        self.answered |= taken
        self.estimates[source] = self.filled

    def improve_start(self, source: Source, estimates: Array) -> None:
        """Take `estimates` of every cell as the start, and as the fill of the numbers."""
        xp, numeric = self.backend.xp, self.backend.to_device(self.layout.n_levels == 0)
        start = xp.where(numeric, self.clip(estimates), estimates)
        self.starts[source] = self.estimates[source] = start
        self.filled = xp.where(numeric & self.gaps, start, self.filled)

    def lacks_partner(self, partners: Array) -> Array:
        """(n, p) bool: the row lacks one of the column's (p, k) `partners`."""
        return self.backend.xp.any(self.gaps[:, partners] & (partners >= 0), axis=2)

    def offer_shares(self, source: Source, rows: Array, columns: Array, shares: Array) -> None:
        """Record (m, levels) probabilities for m of the `category_gaps`, for a blend to average.

        `rows` and `columns` say which gaps they are, in any order.
        """
        xp, (all_rows, all_columns) = self.backend.xp, self.category_gaps
        if source not in self.shares:
            self.shares[source] = xp.full((len(all_rows), FEW_LEVELS), np.nan)
        # Cells are numbered row after row, so the numbers of the `category_gaps` ascend.
        p = self.layout.n_columns
        all_cells, offered_cells = all_rows * p + all_columns, rows.astype(np.int64) * p + columns
        places = xp.searchsorted(all_cells, offered_cells)
        padded = xp.zeros((len(rows), FEW_LEVELS))
        padded[:, : shares.shape[1]] = shares[:, :FEW_LEVELS]
        self.shares[source][places] = padded

    def finish(self) -> tuple[Array, Array]:
        """Return the filled matrix, and the cells that fell back to the rough fix.

        Those are the gaps that no stage answered, or whose row has nothing to go by.
        """
        xp = self.backend.xp
        uninformed = xp.all(self.gaps | self.backend.to_device(~self.layout.predictors), axis=1)
        if self.order is not None:
            # A row that has its group and time can go by other rows, even with no predictor.
            placed = self.order.placed
            uninformed &= ~(placed if self.origins is None else placed[self.origins])
        fallback = self.gaps & (~self.answered | uninformed[:, None])
        filled, rough = self.filled, self.estimates[ROUGH]
        if filled is not rough:
            filled = xp.where(fallback, rough, filled)
        for override in self.overrides:
            filled = xp.where(xp.isnan(override), filled, override)
        if self.given is self.values:
            return filled, fallback
        # The cells that were set aside get their own values back.
        gaps = xp.isnan(self.given)
        return xp.where(gaps, filled, self.given), fallback & gaps

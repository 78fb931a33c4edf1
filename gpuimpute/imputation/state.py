"""A table on its way to being filled: what the stages read and write."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array
from gpuimpute.imputation.series.order import Order
from gpuimpute.imputation.series.readings import Readings
from gpuimpute.tags import stored

FEW_LEVELS = 8
_FEW_EXAMPLES = 32


@stored("layout")
@dataclass(frozen=True)
class Layout:
    """What the methods know about the p columns of the encoded matrix. All on the host."""

    n_levels: np.ndarray  # (p,) int32; 0 for a number
    lows: np.ndarray  # (p,) float64: the observed range
    highs: np.ndarray
    predictors: np.ndarray  # (p,) bool: may inform a fill
    label: int | None = None
    allowed: np.ndarray | None = None  # (p, p) bool, [target, predictor]; None allows every pair

    @property
    def is_label(self) -> np.ndarray:
        return np.arange(len(self.n_levels)) == self.label

    @property
    def few_levels(self) -> np.ndarray:
        """(p,) bool: the categories for which sources give each level's probability."""
        return (self.n_levels > 1) & (self.n_levels <= FEW_LEVELS)

    @property
    def restricted(self) -> np.ndarray:
        """The columns that only some of the predictors may inform."""
        if self.allowed is None:
            return np.empty(0, np.int64)
        barred = ~self.allowed & self.predictors & ~np.eye(len(self.allowed), dtype=bool)
        return np.flatnonzero(barred.any(axis=1))

    def informed_by(self, predictor: int) -> np.ndarray:
        """(p,) bool: the other columns that `predictor` may inform."""
        others = np.arange(len(self.n_levels)) != predictor
        return others if self.allowed is None else others & self.allowed[:, predictor]


@dataclass(frozen=True)
class Source:
    """One kind of estimate that a stage provides, and how a blend is to treat it."""

    name: str  # as `errors_` shows it and a stored blend refers to it
    usual_weight: float | None = None  # before hidden cells say better; None: never blended
    for_categories: bool = True  # its estimates for a category are levels
    n_hints: int = 0  # matrices that its stage adds to `FillState.hints`


ROUGH = Source("rough", usual_weight=0.0)


@dataclass(frozen=True)
class Links:
    """Which columns lack values in the same rows, well beyond chance. All on the host."""

    blocks: np.ndarray  # (p,) int: linked columns share a number from 0; -1 for the rest
    partners: np.ndarray  # (p, k) int64: those most often missing with it, padded with -1

    @property
    def linked(self) -> np.ndarray:
        return self.blocks >= 0

    @property
    def n_blocks(self) -> int:
        return int(self.blocks.max(initial=-1)) + 1


@dataclass
class FillState:
    """Rows being filled. Arrays are (n, p), on the backend's device."""

    backend: Backend
    layout: Layout
    values: Array  # float64; NaN is a gap
    seed: int = 0  # for fitting
    for_new_rows: bool = True  # fit also what only `transform` would need; changes no fill
    wanted: np.ndarray | None = None  # host (p,) bool: the columns whose fills are kept
    # Host (n,) bool: rows that a sample holds only for a rare level. They would distort a model.
    extra: np.ndarray | None = None
    conditions: dict[int, tuple[int, float]] = field(default_factory=dict)  # `Rows.conditions`
    order: Order | None = None  # of the table's rows, if they have groups or times
    # When these are only some rows of that table: which they are, and what all its rows hold.
    origins: Array = None
    readings: Readings | None = None
    gaps: Array = field(init=False)
    filled: Array = field(init=False)  # `values` with the latest fill in each gap
    answered: Array = field(init=False)  # bool: more than the rough fix stands behind the fill
    # Each source's latest estimates, valid in the gaps: what a blend chooses from.
    estimates: dict[Source, Array] = field(default_factory=dict)
    # A source's probabilities for the gaps in `category_gaps`, (cells, FEW_LEVELS); NaN for none.
    shares: dict[Source, Array] = field(default_factory=dict)
    # What a column's trees may split on beside the other columns. A hint holds in every cell,
    # observed or not, and owes nothing to that cell's own value.
    hints: list[Array] = field(default_factory=list)
    start: Array = None  # the hint that estimates each column best, for trees to correct
    numbers: Array = None  # `values` with each level as its score, on the scale of `start`
    centres: Array = None  # (p,): the means of `numbers`
    beyond: Array = None  # fills outside the fitted range, which no model can give; else NaN
    links: Links = field(init=False)  # while fitting
    practice: Practice | None = None  # while fitting
    _given: Array = None  # `values` before wild cells were set aside

    def __post_init__(self) -> None:
        self.gaps = self.backend.xp.isnan(self.values)
        self.filled = self.values
        self.answered = self.backend.xp.zeros(self.values.shape, bool)

    @property
    def given(self) -> Array:
        """`values`, wild cells and all."""
        return self.values if self._given is None else self._given

    @cached_property
    def has_gaps(self) -> np.ndarray:
        """Host (p,) bool."""
        return self.backend.to_host(self.gaps.any(axis=0))

    @property
    def to_model(self) -> np.ndarray:
        """Host (p,) bool: the columns that need a model."""
        needed = self.has_gaps | self.for_new_rows
        return needed if self.wanted is None else needed & self.wanted

    @cached_property
    def examples(self) -> Array:
        """The cells to learn from. Extra rows count only for a column that has little else."""
        if self.extra is None:
            return ~self.gaps
        ordinary = ~self.gaps & self.backend.to_device(~self.extra)[:, None]
        return ordinary | (~self.gaps & (ordinary.sum(axis=0) < _FEW_EXAMPLES))

    @cached_property
    def category_gaps(self) -> tuple[Array, Array]:
        """The rows and the columns of the gaps in categories of few levels, row after row."""
        few = self.backend.to_device(self.layout.few_levels)
        return self.backend.xp.nonzero(self.gaps & few)  # type: ignore[no-any-return]

    def set_aside(self, cells: Array, layout: Layout) -> None:
        """Treat observed `cells` as gaps until `finish`. It must come before any estimate."""
        self._given, self.layout = self.values, layout
        self.values = self.backend.xp.where(cells, np.nan, self.values)
        self.__post_init__()

    def sample(self, most: int, rng: np.random.Generator, of: Array = None) -> np.ndarray:
        """At most `most` ordinary rows of `values` or `of`, in random order, on the host."""
        matrix = self.values if of is None else of
        return self.backend.to_host(matrix[self.backend.to_device(self.some_rows(most, rng))])

    def some_rows(self, most: int, rng: np.random.Generator) -> np.ndarray:
        rows = np.arange(len(self.values)) if self.extra is None else np.flatnonzero(~self.extra)
        return rng.choice(rows, min(most, len(rows)), replace=False)

    def clip(self, estimates: Array) -> Array:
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
        """Take `estimates` of every cell as the start, a hint, and the fill of the numbers."""
        xp, numeric = self.backend.xp, self.backend.to_device(self.layout.n_levels == 0)
        self.start = self.estimates[source] = xp.where(numeric, self.clip(estimates), estimates)
        self.hints.append(self.start)
        self.filled = xp.where(numeric & self.gaps, self.start, self.filled)

    def lacks_partner(self, partners: Array) -> Array:
        """(n, p) bool: the row lacks one of the column's (p, k) `partners`."""
        return (self.gaps[:, partners] & (partners >= 0)).any(axis=2)

    def offer_shares(self, source: Source, rows: Array, columns: Array, shares: Array) -> None:
        """Record (m, levels) probabilities for m of the `category_gaps`."""
        xp, (all_rows, all_columns) = self.backend.xp, self.category_gaps
        if source not in self.shares:
            self.shares[source] = xp.full((len(all_rows), FEW_LEVELS), np.nan)
        p = self.values.shape[1]
        places = xp.searchsorted(all_rows * p + all_columns, rows.astype(np.int64) * p + columns)
        padded = xp.zeros((len(rows), FEW_LEVELS))
        padded[:, : shares.shape[1]] = shares[:, :FEW_LEVELS]
        self.shares[source][places] = padded

    def finish(self) -> tuple[Array, Array]:
        """Return the filled matrix, and the cells that fell back to the rough fix.

        Those are the gaps that no stage answered, or whose row has nothing to go by.
        """
        xp = self.backend.xp
        blank = (self.gaps | self.backend.to_device(~self.layout.predictors)).all(axis=1)
        if self.order is not None:
            blank &= ~self.order.placed[slice(None) if self.origins is None else self.origins]
        fallback = self.gaps & (~self.answered | blank[:, None])
        filled, rough = self.filled, self.estimates[ROUGH]
        filled = filled if filled is rough else xp.where(fallback, rough, filled)
        if self.beyond is not None:
            filled = xp.where(xp.isnan(self.beyond), filled, self.beyond)
        if self._given is None:
            return filled, fallback
        gaps = xp.isnan(self._given)
        return xp.where(gaps, filled, self._given), fallback & gaps


@dataclass
class Practice:
    """Copies of fitted rows, each with the gaps of an incomplete row added.

    They show a column's trees what can be known when the columns that go missing with it are gone.
    """

    origins: Array  # (m,) int64: the row that each copies
    models: Array  # (m,) int64: the row whose gaps it took
    hidden: Array  # (m, p) bool
    state: FillState  # of the copies, as far as the stages that give hints

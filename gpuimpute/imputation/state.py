"""A table on its way to being filled: what the stages read and write."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array
from gpuimpute.tags import stored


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


@dataclass(frozen=True)
class Source:
    """One kind of estimate that a stage provides, and how a blend is to treat it."""

    name: str  # as `errors_` shows it and a stored blend refers to it
    usual_weight: float | None = None  # before hidden cells say better; None: never blended
    for_categories: bool = True  # its estimates for a category are levels


ROUGH = Source("rough")


@dataclass
class FillState:
    """Rows being filled. Arrays are (n, p), on the backend's device."""

    backend: Backend
    layout: Layout
    values: Array  # float64; NaN is a gap
    seed: int = 0  # for fitting
    for_new_rows: bool = True  # fit also what only `transform` would need; changes no fill
    gaps: Array = field(init=False)
    filled: Array = field(init=False)  # `values` with the latest fill in each gap
    answered: Array = field(init=False)  # bool: more than the rough fix stands behind the fill
    # Each source's latest estimates, valid in the gaps: what a blend chooses from.
    estimates: dict[Source, Array] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.gaps = self.backend.xp.isnan(self.values)
        self.filled = self.values
        self.answered = self.backend.xp.zeros(self.values.shape, bool)

    @cached_property
    def has_gaps(self) -> np.ndarray:
        """Host (p,) bool."""
        return self.backend.to_host(self.gaps.any(axis=0))

    @property
    def to_model(self) -> np.ndarray:
        """Host (p,) bool: the columns that need a model."""
        return self.has_gaps | self.for_new_rows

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

    def finish(self) -> tuple[Array, Array]:
        """Return the filled matrix, and the cells that fell back to the rough fix.

        Those are the gaps that no stage answered, or whose row has no predictor to go by.
        """
        blank = (self.gaps | self.backend.to_device(~self.layout.predictors)).all(axis=1)
        fallback = self.gaps & (~self.answered | blank[:, None])
        return self.backend.xp.where(fallback, self.estimates[ROUGH], self.filled), fallback


def sample_to_host(
    backend: Backend, values: Array, most: int, rng: np.random.Generator
) -> np.ndarray:
    """Return at most `most` rows of `values`, in random order, on the host."""
    rows = rng.choice(len(values), min(most, len(values)), replace=False)
    return backend.to_host(values[backend.to_device(rows)])

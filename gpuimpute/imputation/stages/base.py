"""A table on its way to being filled, and the stages that fill it.

Fitting an imputer makes a list of stages and runs each as it is made. `transform` runs the same
list, so the fitted rows get the same fills again, and no row's fill depends on its batch.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array

logger = logging.getLogger("gpuimpute.imputation")
T = TypeVar("T")

# The first number of each random stream that is spawned from an imputer's seed.
HIDING, HELPER, COLUMN_FORESTS, PROXIMITY = range(4)


@dataclass(frozen=True)
class Layout:
    """What the methods know about the p columns of the encoded matrix. All on the host."""

    n_levels: np.ndarray  # (p,) int32; 0 for a number
    lows: np.ndarray  # (p,) float64: the observed range
    highs: np.ndarray
    predictors: np.ndarray  # (p,) bool: may inform a fill
    label: int | None = None


@dataclass
class Work:
    """Rows being filled. Arrays are (n, p), on the backend's device."""

    backend: Backend
    layout: Layout
    values: Array  # float64; NaN is a gap
    gaps: Array = field(init=False)
    current: Array = field(init=False)  # `values` with the latest fill in each gap
    answered: Array = field(init=False)  # bool: more than the rough fix stands behind the fill
    # Each source's latest estimates, valid in the gaps: what a blend chooses from.
    estimates: dict[str, Array] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.gaps = self.backend.xp.isnan(self.values)
        self.current = self.values
        self.answered = self.backend.xp.zeros(self.values.shape, bool)

    def clip(self, estimates: Array) -> Array:
        to_device = self.backend.to_device
        return self.backend.xp.clip(
            estimates, to_device(self.layout.lows), to_device(self.layout.highs)
        )

    def offer(self, source: str, fills: Array) -> None:
        """Put `fills` into the gaps, wherever they are not NaN."""
        taken = self.gaps & ~self.backend.xp.isnan(fills)
        self.current = self.backend.xp.where(taken, self.clip(fills), self.current)
        self.answered |= taken
        self.estimates[source] = self.current

    def finish(self) -> tuple[Array, Array]:
        """Return the filled matrix, and the cells that fell back to the rough fix.

        Those are the gaps that no stage answered, or whose row has no predictor to go by.
        """
        blank = (self.gaps | self.backend.to_device(~self.layout.predictors)).all(axis=1)
        fallback = self.gaps & (~self.answered | blank[:, None])
        return self.backend.xp.where(fallback, self.estimates["rough"], self.current), fallback


class Stage(Protocol):
    """A frozen dataclass whose arrays all live on one device; host settings are tuples."""

    def run(self, work: Work) -> None: ...


@contextmanager
def show_progress(verbose: bool) -> Iterator[None]:
    """If `verbose`, print the log's progress lines during the block."""
    handler, level = logging.StreamHandler(), logger.level
    if verbose:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        if verbose:
            logger.removeHandler(handler)
            logger.setLevel(level)


def move(item: T, to: Callable[[Array], Array]) -> T:
    """Return a stage, or any nest of dataclasses and sequences, with `to` applied to its arrays."""
    moved: Any = item
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        parts = {part.name: move(getattr(item, part.name), to) for part in dataclasses.fields(item)}
        moved = dataclasses.replace(item, **parts)
    elif isinstance(item, list | tuple):
        moved = type(item)(move(part, to) for part in item)
    elif getattr(item, "ndim", 0):
        moved = to(item)
    return moved  # type: ignore[no-any-return]


def sample_to_host(backend: Backend, values: Array, most: int, rng: np.random.Generator) -> Any:
    """Return at most `most` rows of `values`, in random order, on the host."""
    rows = rng.choice(len(values), min(most, len(values)), replace=False)
    return backend.to_host(values[backend.to_device(rows)])

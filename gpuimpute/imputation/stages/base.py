"""What stages and learners are.

A `Stage` is one fitted step of a method. A `Learner` holds the settings of such a step. It is first
tuned on the trial, where hidden cells can choose more settings, and then it fits the real table.
Both times it makes stages, and runs each as soon as it is made. `transform` runs the same stages
again, so the fitted rows get the same fills. Without groups or times, no row's fill depends on the
rows beside it.
"""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from gpuimpute.backend.types import Array
from gpuimpute.imputation.scoring.trial import Trial
from gpuimpute.imputation.state import FillState, Layout, Source
from gpuimpute.imputation.training import Training
from gpuimpute.tags import fields_of

T = TypeVar("T")


class Stage(ABC):
    """A fitted step: a frozen dataclass under `tags.stored`, which is all that a model file holds.

    Its arrays all live on one device. Settings that stay on the host are tuples.
    """

    needs: ClassVar[tuple[Source, ...]] = ()  # estimates that earlier stages must have made
    provides: ClassVar[tuple[Source, ...]] = ()
    takes_all_rows: ClassVar[bool] = False  # it comes last, and is run on a whole table at once

    @property
    def n_trees(self) -> int:
        """In how many trees `run` holds each row's leaf at once."""
        return 0

    @abstractmethod
    def run(self, state: FillState) -> None:
        """Add this stage's estimates to `state`."""

    @abstractmethod
    def check(self, layout: Layout, sources: set[Source]) -> None:
        """Raise ValueError unless `run` is safe after stages that provide `sources`."""


class Learner(ABC):
    """Makes the stages of one step of a method. It keeps nothing from one call to the next."""

    uses_copies: ClassVar[bool] = False  # it learns from `Training.copies` too
    usual_work: ClassVar[int] = 1  # its time for a row beside other learners', for a progress bar

    def prepare(self, training: Training) -> list[Stage]:
        """Make and run the stages that change what the trial samples. Few learners have any."""
        return []

    def tune(self, trial: Trial) -> Any:
        """Fill the trial's sample, and return the choices that `fit` is to be given."""
        self.fit(trial.training, None)
        return None

    @abstractmethod
    def fit(self, training: Training, choices: Any) -> list[Stage]:
        """Make stages from the training rows, and run them on those rows."""


def run_with_copies(stage: Stage, training: Training) -> list[Stage]:
    """Run a stage that gives hints on the fitted rows, and on their masked copies."""
    stage.run(training.state)
    if training.copies is not None:
        stage.run(training.copies.state)
    return [stage]


def few_trees(n_trees: int) -> int:
    """Trees for a trial, or a pass that only prepares the next. A quarter does nearly as well."""
    return max(n_trees // 4, min(n_trees, 8))


def move(item: T, to: Callable[[Array], Array]) -> T:
    """Return a stage, or any nest of dataclasses and sequences, with `to` applied to its arrays."""
    moved: Any = item
    if dataclasses.is_dataclass(item):
        moved = type(item)(**{name: move(part, to) for name, part in fields_of(item).items()})  # type: ignore[misc]
    elif isinstance(item, list | tuple):
        moved = type(item)(move(part, to) for part in item)
    elif getattr(item, "ndim", 0):
        moved = to(moved)
    return moved  # type: ignore[no-any-return]

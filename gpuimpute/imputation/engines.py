"""The methods of filling. Each engine has the method's parameters, and lists its learners in order.

`imputers.py` wraps the engines for scikit-learn, and documents their parameters.
"""

from __future__ import annotations

from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.errors import DeviceError, InputError
from gpuimpute.imputation.base import STORED_VERSION, Engine
from gpuimpute.imputation.effort import effort_named, scaled_trees
from gpuimpute.imputation.fitted import DEFAULT_FIT_ROWS
from gpuimpute.imputation.stages.base import Learner
from gpuimpute.imputation.stages.blend import BlendLearner
from gpuimpute.imputation.stages.boosting import BoostingLearner
from gpuimpute.imputation.stages.fences import FenceLearner
from gpuimpute.imputation.stages.forest_growing import CategoryStartLearner, ColumnForestLearner
from gpuimpute.imputation.stages.group_values import GroupValuesLearner
from gpuimpute.imputation.stages.levels import LevelsLearner
from gpuimpute.imputation.stages.linear import LinearLearner
from gpuimpute.imputation.stages.lookup import LookupLearner
from gpuimpute.imputation.stages.neighbours import NeighboursLearner
from gpuimpute.imputation.stages.proximity import OnePassLearner, PassesLearner, ProximitySettings
from gpuimpute.imputation.stages.rough import RoughLearner
from gpuimpute.imputation.stages.smoothing import SMOOTHERS
from gpuimpute.imputation.training import Training
from gpuimpute.models.cuml import cuml_available
from gpuimpute.parameters import check_choice, check_count, check_options, with_constructor
from gpuimpute.proximity.fill import Rule
from gpuimpute.tags import stored


def uses_cuml(forest: str, backend: Backend, lacking: str | None, preferred: bool) -> bool:
    """Choose the source of forests. `lacking` names a setting that cuML does not have."""
    if check_choice("forest", forest, "auto", "cuml", "native") != "cuml":
        wanted = forest == "auto" and preferred and lacking is None
        return wanted and backend.name == "cuda" and cuml_available()
    if lacking:
        raise InputError(f"cuML has no {lacking}; use forest='native'")
    if backend.name != "cuda" or not cuml_available():
        raise DeviceError(
            "forest='cuml' needs a GPU and RAPIDS; `gpuimpute doctor` shows what is missing"
        )
    return True


def _in_series(training: Training, *learners: Learner) -> tuple[Learner, ...]:
    """These learners if the rows have groups or times, and otherwise none."""
    return () if training.state.order is None else learners


@stored("rough engine", version=STORED_VERSION)
@with_constructor
class RoughEngine(Engine):
    """The median, or the most frequent level."""

    method = "rough"

    _: KW_ONLY
    max_fit_rows: int | None = 5 * DEFAULT_FIT_ROWS

    def learners(self, training: Training) -> list[Learner]:
        if training.state.order is None:
            return [RoughLearner()]
        # With no column to go by, the linear model gives the means, which the neighbours correct.
        means = LinearLearner(np.zeros_like(training.layout.predictors), effort_named(self.effort))
        return [RoughLearner(), means, NeighboursLearner(), BlendLearner(), GroupValuesLearner()]


@stored("columnwise engine", version=STORED_VERSION)
@with_constructor
class ColumnwiseEngine(Engine):
    """A blend of models that each predict one column from the others."""

    method = "columnwise"

    n_estimators: int = 32
    _: KW_ONLY
    max_iter: int = 4

    def learners(self, training: Training) -> list[Learner]:
        effort = effort_named(self.effort)
        n_trees = scaled_trees(check_count("n_estimators", self.n_estimators), effort.tree_share)
        max_iter = check_count("max_iter", self.max_iter)
        n_passes = max_iter if effort.repeats_passes else 1
        return [
            FenceLearner(),
            RoughLearner(),
            LinearLearner(training.layout.predictors, effort, averages=True),
            *_in_series(training, NeighboursLearner(), *SMOOTHERS),
            LevelsLearner(),
            ColumnForestLearner(n_trees, n_passes, only_many_levels=not effort.with_forests),
            LookupLearner(),
            BoostingLearner(effort.learning_rate),
            *self.further_sources(training),
            BlendLearner(effort.least_gain),
            *_in_series(training, GroupValuesLearner()),
        ]

    def further_sources(self, training: Training) -> list[Learner]:
        """The learners that a subclass adds for the blend to weigh."""
        return []


@stored("auto engine", version=STORED_VERSION)
@with_constructor
class AutoEngine(ColumnwiseEngine):
    """The column-wise models and a proximity fill, blended."""

    method = "auto"
    stored_attributes = (*Engine.stored_attributes, "calibration_")

    _: KW_ONLY
    forest: str = "auto"

    def further_sources(self, training: Training) -> list[Learner]:
        cuml = uses_cuml(self.forest, training.backend, lacking=None, preferred=False)
        self.forest_ = "cuml" if cuml else "native"
        rule = Rule(n_neighbors=20, by_size=True)
        effort = effort_named(self.effort)
        settings = ProximitySettings(
            rule, "best" if cuml else "random", cuml=cuml, rows_a_tree=effort.proximity_rows
        )
        if not (effort.with_forests or cuml):
            return []
        # A proximity needs more trees than a prediction does, and one forest serves all columns.
        n_trees = scaled_trees(2 * self.n_estimators, effort.tree_share)
        return [OnePassLearner(settings, n_trees, always=cuml)]


@stored("proximity engine", version=STORED_VERSION)
@with_constructor
class ProximityEngine(Engine):
    """The rows that share most leaves with a row fill its gaps."""

    method = "proximity"
    stored_attributes = (*Engine.stored_attributes, "calibration_")

    n_estimators: int = 100
    _: KW_ONLY
    n_neighbors: int | None = 20
    max_iter: int = 4
    early_stopping: bool = True
    synthetic: str = "marginal"
    splitter: str | None = None
    min_samples_leaf: int | None = None
    forest: str = "auto"
    max_fit_rows: int | None = 5 * DEFAULT_FIT_ROWS

    def learners(self, training: Training) -> list[Learner]:
        # Without a choice of splitter, cuML uses its best splits and the native forest random ones.
        splitter = check_choice("splitter", self.splitter, None, "random", "best")
        lacking = "random splits" if splitter == "random" else None
        cuml = uses_cuml(self.forest, training.backend, lacking, preferred=splitter == "best")
        self.forest_ = "cuml" if cuml else "native"
        k, leaf = self.n_neighbors, self.min_samples_leaf
        # With `by_size`, sharing a small leaf counts for more than sharing a large one.
        settings = ProximitySettings(
            Rule(None if k is None else check_count("n_neighbors", k), by_size=True),
            splitter=splitter or ("best" if cuml else "random"),
            min_leaf=None if leaf is None else check_count("min_samples_leaf", leaf),
            synthetic=check_choice("synthetic", self.synthetic, "marginal", "hypercube"),
            cuml=cuml,
        )
        effort = effort_named(self.effort)
        n_trees = scaled_trees(
            check_count("n_estimators", self.n_estimators), effort.proximity_share
        )
        max_iter = check_count("max_iter", self.max_iter)
        layout = training.layout
        return [
            FenceLearner(),
            RoughLearner(),
            # A label is what the proximity forest predicts, so the linear start leaves it out.
            LinearLearner(layout.predictors & ~layout.is_label, effort),
            *_in_series(training, NeighboursLearner()),
            CategoryStartLearner(n_trees),
            PassesLearner(settings, n_trees, max_iter, bool(self.early_stopping)),
            *_in_series(training, BlendLearner(), GroupValuesLearner()),
        ]


ENGINES: dict[str, type[Engine]] = {
    "auto": AutoEngine,
    "proximity": ProximityEngine,
    "columnwise": ColumnwiseEngine,
    "rough": RoughEngine,
}


def make_engine(method: str = "auto", **options: Any) -> Engine:
    """Return the engine of a method. Every method takes ``forest="auto"`` or ``"native"``."""
    engine = ENGINES[check_choice("method", method, *ENGINES)]()
    known = engine.get_params()
    if "forest" not in known:
        forest = check_choice("forest", options.pop("forest", "auto"), "auto", "cuml", "native")
        if forest == "cuml":
            raise InputError(
                f"forest='cuml' needs method='auto' or 'proximity'; method={method!r} grows no "
                "proximity forest"
            )
    check_options(f"method={method!r}", options, sorted(known))
    return engine.set_params(**options)

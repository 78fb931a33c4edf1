"""The imputers: scikit-learn transformers, each around one list of stages."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import MAX_TREES
from gpuimpute.errors import DeviceError, InputError
from gpuimpute.imputation.base import Imputer
from gpuimpute.imputation.docstrings import with_shared_docs
from gpuimpute.imputation.stages.base import Learner
from gpuimpute.imputation.stages.blend import BlendLearner
from gpuimpute.imputation.stages.boosting import BoostingLearner
from gpuimpute.imputation.stages.column_forests import CategoryStartLearner, ColumnForestLearner
from gpuimpute.imputation.stages.fences import FenceLearner
from gpuimpute.imputation.stages.group_values import GroupValuesLearner
from gpuimpute.imputation.stages.levels import LevelsLearner
from gpuimpute.imputation.stages.linear import LinearLearner
from gpuimpute.imputation.stages.lookup import LookupLearner
from gpuimpute.imputation.stages.neighbours import NeighboursLearner
from gpuimpute.imputation.stages.proximity import OnePassLearner, PassesLearner, ProximitySettings
from gpuimpute.imputation.stages.rough import RoughLearner
from gpuimpute.imputation.training import Training
from gpuimpute.models.cuml import cuml_available
from gpuimpute.parameters import check_choice, check_count, check_options
from gpuimpute.proximity.fill import Rule
from gpuimpute.rules.written import RulesLike
from gpuimpute.seeds import SeedLike
from gpuimpute.table import Columns
from gpuimpute.tags import stored

DEFAULT_FIT_ROWS = 200_000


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


@stored("rough imputer", version=2)
@with_shared_docs
class RoughImputer(Imputer):
    """Fill each gap with its column's median, or its most frequent level.

    Parameters
    ----------
    {roles}
    {fitting}
    {computing}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> import gpuimpute as gi
    >>> X = [[1.5, 10.0], [2.5, None], [3.5, 30.0], [4.5, 40.0]]
    >>> filled = gi.RoughImputer(random_state=0).fit_transform(X)
    >>> float(filled[1, 1])
    30.0
    """

    def __init__(
        self,
        *,
        categorical: Columns = None,
        columns: Columns = None,
        predictors: Columns = None,
        target: Columns = None,
        group: Columns = None,
        time: Columns = None,
        look_ahead: bool = True,
        ignore: Columns = None,
        rules: RulesLike = None,
        supervised: bool = False,
        add_indicator: bool = False,
        max_fit_rows: int | None = DEFAULT_FIT_ROWS * 5,
        memory: int | str | None = None,
        device: str = "auto",
        random_state: SeedLike = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self._keep_parameters(locals())

    def learners(self, training: Training) -> list[Learner]:
        if training.state.order is None:
            return [RoughLearner()]
        # With no column to go by, the linear model gives the means, which the neighbours correct.
        means = LinearLearner(np.zeros_like(training.layout.predictors))
        return [RoughLearner(), means, NeighboursLearner(), BlendLearner(), GroupValuesLearner()]


@stored("columnwise imputer", version=2)
@with_shared_docs
class ColumnwiseImputer(Imputer):
    """Fill each column from a forest that predicts it from the others, with a linear model.

    Parameters
    ----------
    n_estimators : int
        Trees for each column in the last pass. Earlier passes use a quarter.
    max_iter : int
        The most passes. They stop when the out-of-bag error stops falling.
    {roles}
    {fitting}
    {computing}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> import gpuimpute as gi
    >>> X = [[1.5, 10.0], [2.5, None], [3.5, 30.0], [4.5, 40.0]]
    >>> filled = gi.ColumnwiseImputer(random_state=0).fit_transform(X)
    >>> bool(10 <= filled[1, 1] <= 40)
    True
    """

    n_estimators: int
    max_iter: int

    def __init__(
        self,
        n_estimators: int = 32,
        *,
        max_iter: int = 4,
        categorical: Columns = None,
        columns: Columns = None,
        predictors: Columns = None,
        target: Columns = None,
        group: Columns = None,
        time: Columns = None,
        look_ahead: bool = True,
        ignore: Columns = None,
        rules: RulesLike = None,
        supervised: bool = False,
        add_indicator: bool = False,
        max_fit_rows: int | None = DEFAULT_FIT_ROWS,
        memory: int | str | None = None,
        device: str = "auto",
        random_state: SeedLike = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self._keep_parameters(locals())

    def learners(self, training: Training) -> list[Learner]:
        n_trees = check_count("n_estimators", self.n_estimators)
        max_iter = check_count("max_iter", self.max_iter)
        return [
            FenceLearner(),
            RoughLearner(),
            LinearLearner(training.layout.predictors, twice=True),
            *_in_series(training, NeighboursLearner()),
            LevelsLearner(),
            ColumnForestLearner(n_trees, max_iter),
            LookupLearner(),
            BoostingLearner(),
            *self.further_sources(training),
            BlendLearner(),
            *_in_series(training, GroupValuesLearner()),
        ]

    def further_sources(self, training: Training) -> list[Learner]:
        """The learners that a subclass adds for the blend to weigh."""
        return []


@stored("auto imputer", version=2)
@with_shared_docs
class AutoImputer(ColumnwiseImputer):
    """Blend the column-wise fill, a proximity fill and the rough fix, as hidden cells favour.

    Parameters
    ----------
    n_estimators, max_iter : int
        As for `ColumnwiseImputer`. The proximity forest has three times as many trees.
    forest : "auto", "cuml" or "native"
        "cuml" grows the proximity forest with cuML's best splits. The others use random splits.
    {roles}
    {fitting}
    {computing}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> import gpuimpute as gi
    >>> X = [[1.5, 10.0], [2.5, None], [3.5, 30.0], [4.5, 40.0]]
    >>> filled = gi.AutoImputer(random_state=0).fit_transform(X)
    >>> bool(10 <= filled[1, 1] <= 40)
    True
    """

    forest: str

    def __init__(
        self,
        n_estimators: int = 32,
        *,
        max_iter: int = 4,
        forest: str = "auto",
        categorical: Columns = None,
        columns: Columns = None,
        predictors: Columns = None,
        target: Columns = None,
        group: Columns = None,
        time: Columns = None,
        look_ahead: bool = True,
        ignore: Columns = None,
        rules: RulesLike = None,
        supervised: bool = False,
        add_indicator: bool = False,
        max_fit_rows: int | None = DEFAULT_FIT_ROWS,
        memory: int | str | None = None,
        device: str = "auto",
        random_state: SeedLike = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self._keep_parameters(locals())

    def further_sources(self, training: Training) -> list[Learner]:
        cuml = uses_cuml(self.forest, training.backend, lacking=None, preferred=False)
        self.forest_ = "cuml" if cuml else "native"
        rule = Rule(n_neighbors=20, by_size=True)
        settings = ProximitySettings(rule, splitter="best" if cuml else "random", cuml=cuml)
        n_trees = min(3 * self.n_estimators, MAX_TREES)
        return [OnePassLearner(settings, n_trees)]


@stored("proximity imputer", version=2)
@with_shared_docs
class ProximityImputer(Imputer):
    """Fill each gap from the rows that share most leaves with its row in one forest.

    Parameters
    ----------
    n_estimators : int
        Trees in the last pass. With early stopping, earlier passes use a quarter.
    n_neighbors : int or None
        Donors for each gap. None takes them all.
    max_iter : int
        The most passes.
    early_stopping : bool
        Choose the number of passes on hidden cells. Otherwise make `max_iter` of them.
    synthetic : "marginal" or "hypercube"
        Without a label, the forest tells real rows from rows drawn from each column on its own, or
        uniformly from the columns' ranges.
    splitter : "random", "best" or None
        None is "random", or "best" with ``forest="cuml"``.
    min_samples_leaf : int or None
        None is 3 for random splits. For best splits it is 1, or 5 with a numeric label.
    forest : "auto", "cuml" or "native"
        "auto" takes cuML for best splits when RAPIDS and a GPU are there.
    {roles}
    {fitting}
    {computing}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> import gpuimpute as gi
    >>> X = [[1.5, 10.0], [2.5, None], [3.5, 30.0], [4.5, 40.0]]
    >>> filled = gi.ProximityImputer(random_state=0).fit_transform(X)
    >>> bool(10 <= filled[1, 1] <= 40)
    True
    """

    n_estimators: int
    n_neighbors: int | None
    max_iter: int
    early_stopping: bool
    synthetic: str
    splitter: str | None
    min_samples_leaf: int | None
    forest: str

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        n_neighbors: int | None = 20,
        max_iter: int = 4,
        early_stopping: bool = True,
        synthetic: str = "marginal",
        splitter: str | None = None,
        min_samples_leaf: int | None = None,
        forest: str = "auto",
        categorical: Columns = None,
        columns: Columns = None,
        predictors: Columns = None,
        target: Columns = None,
        group: Columns = None,
        time: Columns = None,
        look_ahead: bool = True,
        ignore: Columns = None,
        rules: RulesLike = None,
        supervised: bool = False,
        add_indicator: bool = False,
        max_fit_rows: int | None = DEFAULT_FIT_ROWS * 5,
        memory: int | str | None = None,
        device: str = "auto",
        random_state: SeedLike = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self._keep_parameters(locals())

    def learners(self, training: Training) -> list[Learner]:
        splitter = check_choice("splitter", self.splitter, None, "random", "best")
        lacking = "random splits" if splitter == "random" else None
        cuml = uses_cuml(self.forest, training.backend, lacking, preferred=splitter == "best")
        self.forest_ = "cuml" if cuml else "native"
        k, leaf = self.n_neighbors, self.min_samples_leaf
        settings = ProximitySettings(
            Rule(None if k is None else check_count("n_neighbors", k), by_size=True),
            splitter=splitter or ("best" if cuml else "random"),
            min_leaf=None if leaf is None else check_count("min_samples_leaf", leaf),
            synthetic=check_choice("synthetic", self.synthetic, "marginal", "hypercube"),
            cuml=cuml,
        )
        n_trees = check_count("n_estimators", self.n_estimators)
        max_iter = check_count("max_iter", self.max_iter)
        layout = training.layout
        return [
            FenceLearner(),
            RoughLearner(),
            LinearLearner(layout.predictors & ~layout.is_label),
            *_in_series(training, NeighboursLearner()),
            CategoryStartLearner(n_trees),
            PassesLearner(settings, n_trees, max_iter, bool(self.early_stopping)),
            *_in_series(training, BlendLearner(), GroupValuesLearner()),
        ]


METHODS: dict[str, type[Imputer]] = {
    "auto": AutoImputer,
    "proximity": ProximityImputer,
    "columnwise": ColumnwiseImputer,
    "rough": RoughImputer,
}


def make_imputer(method: str = "auto", **options: Any) -> Imputer:
    """Return the imputer of a method. Every method takes ``forest="auto"`` or ``"native"``."""
    imputer = METHODS[check_choice("method", method, *METHODS)]()
    known = imputer.get_params()
    if "forest" not in known:
        forest = check_choice("forest", options.pop("forest", "auto"), "auto", "cuml", "native")
        if forest == "cuml":
            raise InputError(
                f"forest='cuml' needs method='auto' or 'proximity'; method={method!r} grows no "
                "proximity forest"
            )
    check_options(f"method={method!r}", options, known)
    return imputer.set_params(**options)

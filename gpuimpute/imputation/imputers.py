"""The imputers: scikit-learn transformers around the methods.

All take these parameters.

categorical : columns or None
    Exactly which numeric columns hold categories. None infers it. Text always does.
columns, predictors : columns or None
    The columns to fill, and those that may inform a fill. None is all of them.
target : column or None
    The column of X that holds a label. It informs the fills, and its own gaps are filled.
supervised : bool
    Use the y of `fit` in that way. Its completed form is then `transduction_`.
add_indicator : bool
    Append a flag for each column that had gaps when fitted.
max_fit_rows : int or None
    Learn from a sample of this many rows when there are more. Every row is filled.
memory : bytes, text such as "2GB", or None
    A bound on workspaces. It never changes a result.
device, random_state, n_jobs, verbose
    "auto", "cpu", "cuda" or "cuda:N"; the seed; CPU threads, by default all; log progress.
"""

from __future__ import annotations

from typing import Any

from gpuimpute.backend import Backend
from gpuimpute.errors import DeviceError, InputError
from gpuimpute.imputation.base import Imputer
from gpuimpute.imputation.methods import Outcome, blended_method, proximity_method, rough_method
from gpuimpute.imputation.stages.base import Work
from gpuimpute.imputation.stages.proximity import Recipe
from gpuimpute.parameters import check_choice, check_count, check_options
from gpuimpute.proximity.fill import Rule

DEFAULT_FIT_ROWS = 200_000


def uses_cuml(forest: str, backend: Backend, lacking: str | None, preferred: bool) -> bool:
    """Choose the source of forests. `lacking` names a setting that cuML does not have."""
    from gpuimpute.models.cuml import cuml_available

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


class RoughImputer(Imputer):
    """Fill each gap with its column's median, or its most frequent level."""

    def __init__(
        self,
        *,
        categorical: Any = None,
        columns: Any = None,
        predictors: Any = None,
        target: Any = None,
        supervised: bool = False,
        add_indicator: bool = False,
        max_fit_rows: int | None = DEFAULT_FIT_ROWS * 5,
        memory: int | str | None = None,
        device: str = "auto",
        random_state: Any = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self._keep_parameters(locals())

    def _learn(self, work: Work, keep_model: bool) -> Outcome:
        return rough_method(work, self.seed_)


class ColumnwiseImputer(Imputer):
    """Fill each column from a forest that predicts it from the others, with a linear helper.

    Parameters
    ----------
    n_estimators : int
        Trees for each column in the last pass. Earlier passes use a quarter.
    max_iter : int
        The most passes. They stop when the out-of-bag error stops falling.
    """

    n_estimators: int
    max_iter: int

    def __init__(
        self,
        n_estimators: int = 48,
        *,
        max_iter: int = 4,
        categorical: Any = None,
        columns: Any = None,
        predictors: Any = None,
        target: Any = None,
        supervised: bool = False,
        add_indicator: bool = False,
        max_fit_rows: int | None = DEFAULT_FIT_ROWS,
        memory: int | str | None = None,
        device: str = "auto",
        random_state: Any = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self._keep_parameters(locals())

    def _learn(self, work: Work, keep_model: bool) -> Outcome:
        n_trees = check_count("n_estimators", self.n_estimators)
        max_iter = check_count("max_iter", self.max_iter)
        return blended_method(work, self.seed_, keep_model, n_trees, max_iter, self._recipe(work))

    def _recipe(self, work: Work) -> Recipe | None:
        """How the proximity pass is made, if there is one."""
        return None


class AutoImputer(ColumnwiseImputer):
    """Blend the column-wise fill, a proximity fill and the rough fix, as hidden cells favour.

    Parameters
    ----------
    n_estimators, max_iter : int
        As for `ColumnwiseImputer`.
    forest : "auto", "cuml" or "native"
        "cuml" grows the proximity forest with cuML's best splits. The others use random splits.
    """

    forest: str

    def __init__(
        self,
        n_estimators: int = 48,
        *,
        max_iter: int = 4,
        forest: str = "auto",
        categorical: Any = None,
        columns: Any = None,
        predictors: Any = None,
        target: Any = None,
        supervised: bool = False,
        add_indicator: bool = False,
        max_fit_rows: int | None = DEFAULT_FIT_ROWS,
        memory: int | str | None = None,
        device: str = "auto",
        random_state: Any = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self._keep_parameters(locals())

    def _recipe(self, work: Work) -> Recipe:
        cuml = uses_cuml(self.forest, work.backend, lacking=None, preferred=False)
        self.forest_ = "cuml" if cuml else "native"
        rule = Rule(n_neighbors=20, by_size=True)
        return Recipe(rule, splitter="best" if cuml else "random", cuml=cuml)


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
        categorical: Any = None,
        columns: Any = None,
        predictors: Any = None,
        target: Any = None,
        supervised: bool = False,
        add_indicator: bool = False,
        max_fit_rows: int | None = DEFAULT_FIT_ROWS * 5,
        memory: int | str | None = None,
        device: str = "auto",
        random_state: Any = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self._keep_parameters(locals())

    def _learn(self, work: Work, keep_model: bool) -> Outcome:
        splitter = check_choice("splitter", self.splitter, None, "random", "best")
        lacking = "random splits" if splitter == "random" else None
        cuml = uses_cuml(self.forest, work.backend, lacking, preferred=splitter == "best")
        self.forest_ = "cuml" if cuml else "native"
        k, leaf = self.n_neighbors, self.min_samples_leaf
        recipe = Recipe(
            Rule(None if k is None else check_count("n_neighbors", k), by_size=True),
            splitter=splitter or ("best" if cuml else "random"),
            min_leaf=None if leaf is None else check_count("min_samples_leaf", leaf),
            synthetic=check_choice("synthetic", self.synthetic, "marginal", "hypercube"),
            cuml=cuml,
        )
        n_trees = check_count("n_estimators", self.n_estimators)
        max_iter = check_count("max_iter", self.max_iter)
        return proximity_method(
            work, self.seed_, keep_model, recipe, n_trees, max_iter, bool(self.early_stopping)
        )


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

"""`RandomForestClassifier` and `RandomForestRegressor`."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted

from gpuimpute.backend.memory import free_host_memory
from gpuimpute.backend.types import Batch, Forest
from gpuimpute.errors import GpuImputeWarning, InputError, MemoryLimitError
from gpuimpute.models.base import Classifier, Regressor, TrainingSet
from gpuimpute.models.importances import impurity_decreases
from gpuimpute.models.trees import TreeModel, answers
from gpuimpute.parameters import check_choice, check_count
from gpuimpute.tags import stored

_MOST_DESCENTS = 2**22


class _RandomForest(TreeModel):
    n_estimators: int
    splitter: str
    bootstrap: bool
    oob_score: bool

    def _check_settings(self) -> None:
        super()._check_settings()
        check_count("n_estimators", self.n_estimators, 1)
        check_choice("splitter", self.splitter, "best", "random")
        check_choice("bootstrap", self.bootstrap, True, False)
        check_choice("oob_score", self.oob_score, True, False)
        if self.oob_score and not self.bootstrap:
            raise InputError("oob_score=True needs bootstrap=True, or no row is out of bag")

    def _shape(self) -> dict[str, Any]:
        bag = "bootstrap" if self.bootstrap else 1.0
        return {"n_trees": self.n_estimators, "bag": bag, "splitter": self.splitter}

    def _grow(self, data: TrainingSet, batch: Batch, unit: float) -> Forest:
        available = free_host_memory()
        if batch.n_forests == 1 and self._bytes_per_fit(data) > available:
            # The worst case is far off for an easy problem, so one tree is grown and measured.
            pilot = super()._grow(data, replace(batch, n_trees=1), unit)
            size = sum(getattr(field, "nbytes", 0) for field in vars(pilot).values())
            if (needed := 2 * size * batch.n_trees) > available:
                raise MemoryLimitError(
                    f"the forest needs about {needed / 1e9:.3g} GB, and {available / 1e9:.3g} GB "
                    "is free; raise min_samples_leaf, or lower n_estimators or max_depth"
                )
        return super()._grow(data, batch, unit)

    @property
    def feature_importances_(self) -> np.ndarray:
        check_is_fitted(self)
        n_classes, forest = len(self.target_.levels), self.trees_
        weights = forest.leaf_weights if n_classes else getattr(self, "leaf_weights_", None)
        if weights is None:
            raise AttributeError("feature_importances_ needs a regressor fitted by this release")
        modelled, entropy = self.schema_.modelled, getattr(self, "criterion", "") == "entropy"
        found = np.zeros(self.n_features_in_)
        shares = impurity_decreases(forest, weights, len(modelled), n_classes, entropy)
        found[[column.position for column in modelled]] = shares
        return found

    def _weigh_leaves(self, data: TrainingSet, batch: Batch, forest: Forest) -> None:
        """Leaves of means do not keep their weight, so some of the rows are sent down again."""
        backend, xp = data.backend, data.backend.xp
        step = -(-len(data.inputs) * forest.n_trees // _MOST_DESCENTS)
        slots = (
            backend.apply(forest, backend.to_device(data.inputs[::step]))
            + forest.offsets[:-1, None]
        )
        weights = xp.tile(batch.weights[0, ::step].astype(np.float64), forest.n_trees)
        found = xp.bincount(slots.ravel(), weights, len(forest.nodes))
        self.leaf_weights_ = backend.to_host(found).astype(np.float32)

    def _after_fit(self, data: TrainingSet, batch: Batch, forest: Forest) -> None:
        if data.labels.classes is None:
            self._weigh_leaves(data, batch, forest)
        if not self.oob_score:
            return
        rows = np.arange(len(data.inputs))
        found = answers(
            data.backend, forest, data.inputs, rows, [0, len(rows)], self.target_, batch
        )
        answered = ~np.isnan(found[:, 0])
        if not answered.all():
            warnings.warn(
                f"{np.count_nonzero(~answered):,} rows were in every tree's bag, and oob_score_ "
                "leaves them out; raise n_estimators",
                GpuImputeWarning,
                stacklevel=4,
            )
        truth = data.labels.values[answered]
        if data.labels.classes is None:
            self.oob_prediction_ = found[:, 0]
            self.oob_score_ = r2_score(truth, found[answered, 0]) if len(truth) else np.nan
        else:
            self.oob_decision_function_ = found
            correct = found[answered].argmax(axis=1) == truth
            self.oob_score_ = float(correct.mean()) if len(truth) else np.nan


@stored("forest classifier")
class RandomForestClassifier(Classifier, _RandomForest):
    """A random forest for classes, with the same answers on a GPU and a CPU.

    It takes text, categories, times and gaps as they are. Unlike scikit-learn's, it cuts each
    numeric column into at most 255 bins, splits categories into subsets, and draws each row a
    Poisson(1) number of times.

    Parameters
    ----------
    n_estimators : int
    criterion : {"gini", "entropy"}
        "entropy" needs the best splitter.
    splitter : {"best", "random"}
        The best cut of each candidate column, or one random cut (extremely randomised trees).
    max_depth : int, optional
    min_samples_split, min_samples_leaf : int
        The fewest rows in a node that is split, and in a leaf. Copies of a row count.
    max_features : "sqrt", "log2", int, float or None
        The candidate columns at each node: a count, a share, or None for all.
    bootstrap : bool
        If False, every tree gets every row.
    oob_score : bool
        Score each training row with the trees that did not draw it.
    categorical : list of names or positions, optional
        Exactly which numeric columns hold codes. None: those that hold only 0 and 1.
    device : "auto", "cpu", "cuda" or "cuda:N"
    random_state : int, optional
    n_jobs : int, optional
        CPU threads; all by default.
    memory : int or str, optional
        A bound on workspaces, such as "2GB". It never changes a result.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    feature_importances_ : ndarray of shape (n_features_in_,)
        Each column's share of the impurity that the splits remove. It favours columns with many
        values, even those of noise.
    oob_score_ : float
    oob_decision_function_ : ndarray of shape (n, n_classes)
        With `oob_score`. NaN for a row that every tree drew.
    device_ : str
    seed_ : int
    """

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        criterion: str = "gini",
        splitter: str = "best",
        max_depth: int | None = None,
        min_samples_split: int = 2,
        min_samples_leaf: int = 1,
        max_features: str | float | None = "sqrt",
        bootstrap: bool = True,
        oob_score: bool = False,
        categorical: Any = None,
        device: str = "auto",
        random_state: Any = None,
        n_jobs: int | None = None,
        memory: int | str | None = None,
    ) -> None:
        self.n_estimators = n_estimators
        self.criterion = criterion
        self.splitter = splitter
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.max_features = max_features
        self.bootstrap = bootstrap
        self.oob_score = oob_score
        self.categorical = categorical
        self.device = device
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.memory = memory

    def _check_settings(self) -> None:
        super()._check_settings()
        check_choice("criterion", self.criterion, "gini", "entropy")
        if self.criterion == "entropy" and self.splitter == "random":
            raise InputError("criterion='entropy' needs splitter='best'; or use criterion='gini'")

    def _shape(self) -> dict[str, Any]:
        return super()._shape() | {"criterion": self.criterion}


@stored("forest regressor")
class RandomForestRegressor(Regressor, _RandomForest):
    """A random forest for a numeric target, split by squared error.

    The parameters are those of `RandomForestClassifier`, less `criterion`. By default every column
    is a candidate at each node, as in scikit-learn. Leaves hold their means as float32.

    Attributes
    ----------
    feature_importances_ : ndarray of shape (n_features_in_,)
        Each column's share of the impurity that the splits remove. It favours columns with many
        values, even those of noise.
    oob_score_ : float
    oob_prediction_ : ndarray of shape (n,)
        With `oob_score`: R2, and the predictions. NaN for a row that every tree drew.
    device_ : str
    seed_ : int
    """

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        splitter: str = "best",
        max_depth: int | None = None,
        min_samples_split: int = 2,
        min_samples_leaf: int = 1,
        max_features: str | float | None = 1.0,
        bootstrap: bool = True,
        oob_score: bool = False,
        categorical: Any = None,
        device: str = "auto",
        random_state: Any = None,
        n_jobs: int | None = None,
        memory: int | str | None = None,
    ) -> None:
        self.n_estimators = n_estimators
        self.splitter = splitter
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.max_features = max_features
        self.bootstrap = bootstrap
        self.oob_score = oob_score
        self.categorical = categorical
        self.device = device
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.memory = memory

"""`DecisionTreeClassifier`."""

from __future__ import annotations

import math
from dataclasses import replace
from statistics import NormalDist
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from gpuimpute.backend.types import LEFT, RIGHT, Batch, Forest, Pruning
from gpuimpute.models.base import Classifier, TrainingSet
from gpuimpute.models.trees import TreeModel
from gpuimpute.parameters import check_choice, check_range
from gpuimpute.tags import stored


@stored("tree classifier")
class DecisionTreeClassifier(Classifier, TreeModel):
    """One tree with binary splits, optionally pruned as C4.5 prunes.

    It reads tables as `RandomForestClassifier` does, and shares the parameters not listed here.

    Parameters
    ----------
    criterion : {"gini", "entropy"}
    prune : bool
        Replace a subtree by a leaf when that has no more errors by a pessimistic estimate.
    confidence : float
        C4.5's confidence factor, from 0.001 to 0.5. Lower prunes more.
    random_state : int, optional
        Breaks ties between equally good columns.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    device_ : str
    seed_ : int
    """

    def __init__(
        self,
        *,
        criterion: str = "gini",
        prune: bool = False,
        confidence: float = 0.25,
        max_depth: int | None = None,
        min_samples_split: int = 2,
        min_samples_leaf: int = 1,
        max_features: str | float | None = None,
        categorical: Any = None,
        device: str = "auto",
        random_state: Any = None,
        n_jobs: int | None = None,
        memory: int | str | None = None,
    ) -> None:
        self.criterion = criterion
        self.prune = prune
        self.confidence = confidence
        self.max_depth = max_depth
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.max_features = max_features
        self.categorical = categorical
        self.device = device
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.memory = memory

    def apply(self, X: Any) -> np.ndarray:
        """The leaf that each row reaches, as int32 of shape (m,)."""
        return super().apply(X)[:, 0]

    def get_n_leaves(self) -> int:
        """The number of leaves, after any pruning."""
        check_is_fitted(self)
        links, n_leaves = self.trees_.nodes[:1, RIGHT], 0
        while len(links):
            n_leaves += int(np.count_nonzero(links < 0))
            links = self.trees_.nodes[links[links > 0], LEFT : RIGHT + 1].ravel()
        return n_leaves

    def _check_settings(self) -> None:
        super()._check_settings()
        check_choice("criterion", self.criterion, "gini", "entropy")
        check_choice("prune", self.prune, True, False)
        check_range("confidence", self.confidence, 0.001, 0.5)

    def _shape(self) -> dict[str, Any]:
        return {"n_trees": 1, "bag": 1.0, "splitter": "best", "criterion": self.criterion}

    def _bytes_per_fit(self, data: TrainingSet) -> int:
        dense_leaves = 24 * len(data.inputs) * data.labels.n_classes
        return super()._bytes_per_fit(data) + dense_leaves * bool(self.prune)

    def _grow(self, data: TrainingSet, batch: Batch, unit: float) -> Forest:
        forest = super()._grow(data, batch, unit)
        if not self.prune:
            return forest
        xp, n_classes, n_slots = data.backend.xp, data.labels.n_classes, len(forest.nodes)
        rule = Pruning(NormalDist().inv_cdf(1 - self.confidence), -math.log(self.confidence), unit)
        with data.backend.stage("prune"):
            nodes, counts = data.backend.prune(forest, n_classes, rule)
            totals = counts.sum(axis=1)
            return replace(
                forest,
                nodes=nodes,
                values=(counts / totals[:, None]).astype(np.float32).ravel(),
                labels=(xp.arange(counts.size) % n_classes).astype(np.int32),
                entry_offsets=xp.arange(n_slots + 1, dtype=np.int64) * n_classes,
                leaf_weights=totals.astype(np.int32),
            )

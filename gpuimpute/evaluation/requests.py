"""Read the arguments of `estimate_accuracy`, and refuse what cannot work before any fit."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier, is_regressor
from sklearn.pipeline import Pipeline

from gpuimpute.errors import InputError
from gpuimpute.evaluation import plans, splitters
from gpuimpute.evaluation.looped import parts, splits_by_group, takes_weights
from gpuimpute.evaluation.scores import Score
from gpuimpute.evaluation.scoring import wants_classes
from gpuimpute.evaluation.set_scores import PredictionSet, Problem, SetScore
from gpuimpute.models.labels import Labels, read_column
from gpuimpute.progress import warn_caller

_MAX_CLASSES_NAMED = 5
_LARGEST_TARGET = 1e70  # An interval sums the fourth powers of errors.
_METHODS_NEEDED = {
    "nothing": ["predict"],
    "ranking": ["predict_proba", "decision_function"],
    "probabilities": ["predict_proba"],
}


@dataclass(frozen=True)
class Request:
    """The options of `estimate_accuracy`, as they were passed."""

    method: str
    n_splits: int
    n_repeats: int
    stratify: bool | str
    test_size: float
    n_resamples: int
    groups: Any
    cv: Any
    scoring: Any
    sample_weight: Any
    executor: Any
    device: str
    random_state: Any
    n_jobs: int | None
    memory: int | str | None

    def make_plan(
        self, labels: Labels, groups: np.ndarray | None, seed: int
    ) -> plans.ResamplingPlan:
        if self.cv is not None and self.method != "kfold":
            raise InputError(f"cv and method={self.method!r} both choose the splits; give one")
        if self.cv is not None and not isinstance(self.cv, Integral):
            if self.n_repeats != 1:
                raise InputError("n_repeats does not apply to cv; pass a repeated splitter")
            return splitters.list_plan(self.cv, labels.values, labels.labelled, groups)
        return plans.draw_plan(
            self.method,
            labels.labelled,
            labels.values if labels.n_classes else None,
            groups,
            n_splits=self.n_splits if self.cv is None else int(self.cv),
            n_repeats=self.n_repeats,
            stratify=self.stratify,
            test_size=self.test_size,
            n_resamples=self.n_resamples,
            seed=seed,
        )


def describe(estimator: Any) -> str:
    """A short name for messages and results."""
    if isinstance(estimator, Pipeline):
        return " + ".join(describe(step) for _, step in estimator.steps if hasattr(step, "fit"))
    return type(estimator).__name__


def are_classifiers(estimators: list[Any], scoring: Any) -> bool:
    """An estimator without scikit-learn's tags is a classifier, unless its score is for numbers."""
    kinds = set()
    for estimator in estimators:
        if isinstance(estimator, type):
            raise InputError(f"pass an estimator, {estimator.__name__}(), and not its class")
        if not (hasattr(estimator, "fit") and hasattr(estimator, "predict")):
            raise InputError(
                f"{describe(estimator)} cannot both fit and predict; pass a classifier, a "
                "regressor, or a pipeline that ends in one"
            )
        tagged = hasattr(estimator, "__sklearn_tags__")
        if tagged and (is_classifier(estimator) or is_regressor(estimator)):
            kinds.add(bool(is_classifier(estimator)))
        else:
            kinds.add(wants_classes(scoring) is not False)
    if len(kinds) > 1:
        raise InputError("the candidates mix classifiers and regressors, which share no score")
    return kinds.pop()


def count_rows(X: Any) -> int:
    if isinstance(X, list | tuple):
        return len(X)
    shape: Any = getattr(X, "shape", ())
    if not len(shape) or not isinstance(shape[0], Integral):
        raise InputError(f"X is a {type(X).__name__}; pass an array or a data frame held in memory")
    return int(shape[0])


def read_groups(groups: Any, n_rows: int) -> np.ndarray:
    """Return (n,) codes from 0."""
    codes, _ = pd.factorize(read_column(groups, n_rows, "groups"), sort=True)
    if (codes < 0).any():
        raise InputError(f"groups has no value in row {np.argmax(codes < 0)}; give each row one")
    return codes


def check_labels(labels: Labels) -> None:
    if labels.n_classes == 1:
        only = labels.decode(np.flatnonzero(labels.labelled)[:1]).tolist()[0]
        raise InputError(f"y has only one class, {only!r}, so there is nothing to predict")
    largest = np.nanmax(np.abs(labels.values))
    if largest and not 1 / _LARGEST_TARGET < largest < _LARGEST_TARGET:
        raise InputError(
            f"y's values reach {largest:.3g}, and powers of such errors do not fit in float64; "
            "rescale y"
        )


def check_score(score: Score, labels: Labels, plan: plans.ResamplingPlan) -> None:
    """Refuse a score that these labels or these resamples do not define."""
    name = score.name
    if name == "r2" and np.nanmin(labels.values) == np.nanmax(labels.values):
        raise InputError("y is constant, so r2 is not defined; use scoring 'rmse' or 'mae'")
    if plan.method == "bootstrap632+" and not score.has_row_losses:
        raise InputError(
            f"the .632+ rule needs a loss for each row, which {name} does not have; "
            "use the method 'kfold' or 'bootstrap632', or another score"
        )
    compares_rows = name == "auc" or (isinstance(score, SetScore) and plan.round_size() == 1)
    if compares_rows and not plan.holds_out_several():
        raise InputError(
            f"{name} compares rows within a resample, but {plan.description} holds out one row "
            "at a time; use k-fold with fewer folds, or another score"
        )


def check_estimator(estimator: Any, scores: Iterable[Score], problem: Problem) -> None:
    """Refuse an estimator that cannot give what a score needs, or cannot take the weights."""
    name = describe(estimator)
    if problem.is_weighted and not takes_weights(estimator):
        raise InputError(
            f"{name} cannot be fitted with sample_weight; choose a model that can, or leave out "
            "the weights"
        )
    for score in scores:
        needed = _METHODS_NEEDED[score.needs if problem.labels.n_classes else "nothing"]
        if not any(hasattr(estimator, method) for method in needed):
            raise InputError(
                f"{score.name} needs {' or '.join(needed)}, which {name} lacks; "
                "use scoring 'accuracy' or 'balanced_accuracy'"
            )
        if isinstance(score, SetScore) and score.kind == "scorer":
            _try_scorer(score, estimator, problem)


def _try_scorer(score: SetScore, estimator: Any, problem: Problem) -> None:
    """Call a scorer on perfect predictions, to learn before any fit whether it suits the task."""
    labels = problem.labels
    rows = np.flatnonzero(labels.labelled)
    truth, confidence = labels.values[rows], None
    if labels.n_classes and any(hasattr(estimator, one) for one in _METHODS_NEEDED["ranking"]):
        confidence = np.eye(labels.n_classes)[truth]
    try:
        score.function(PredictionSet(problem, rows, np.ones(len(rows)), truth, confidence))
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"the scorer {score.name} cannot score the predictions of {describe(estimator)}. It is "
            f"given a stand-in for the model that only predicts, and it said: {error}"
        ) from error


def warn_of_small_classes(labels: Labels, plan: plans.ResamplingPlan) -> None:
    n_folds = plan.n_folds()
    if labels.classes is None or n_folds is None:
        return
    sizes = np.bincount(labels.values[plan.labelled])
    small = np.flatnonzero(sizes < n_folds)
    if not len(small):
        return
    classes = labels.classes.tolist()
    named = ", ".join(f"{classes[k]!r} ({sizes[k]})" for k in small[:_MAX_CLASSES_NAMED])
    if len(small) > _MAX_CLASSES_NAMED:
        named += f" and {len(small) - _MAX_CLASSES_NAMED} more"
    warn_caller(
        f"{'a class has' if len(small) == 1 else 'some classes have'} fewer rows than the "
        f"{n_folds} folds: {named}. Some folds hold out none of them, so the estimate says "
        "little about them; use fewer folds, or merge rare classes"
    )


def warn_of_inner_splits(estimator: Any, groups: np.ndarray | None) -> None:
    """Warn of a search whose own folds ignore the groups. It would tune for rows it has seen."""
    if groups is None or groups.max() + 1 == len(groups):
        return
    for part in parts(estimator):
        if not (hasattr(part, "cv") and hasattr(part, "predict")):
            continue
        # A list of splits is the user's own choice, and "prefit" makes no folds.
        makes_folds = not isinstance(part.cv, Iterable)
        if makes_folds and not splits_by_group(part.cv):
            warn_caller(
                f"the inner folds of {describe(part)} split the groups that the outer folds keep "
                "together, so it may choose settings that do badly on new groups; give it "
                "cv=GroupKFold(), and it will be passed the groups"
            )

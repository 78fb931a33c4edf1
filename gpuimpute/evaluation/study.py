"""One table, one plan and one score, checked before anything is fitted."""

import warnings
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.pipeline import Pipeline

from gpuimpute.backend import get_backend
from gpuimpute.errors import GpuImputeWarning, InputError
from gpuimpute.evaluation import plans, splitters
from gpuimpute.evaluation.batched import BatchedFits
from gpuimpute.evaluation.bootstrap import blend_632, blend_632_plus
from gpuimpute.evaluation.intervals import interval
from gpuimpute.evaluation.looped import LoopedFits, is_ours, parts, readable_by
from gpuimpute.evaluation.results import AccuracyEstimate
from gpuimpute.evaluation.running import Fits, run_plan
from gpuimpute.evaluation.scores import SCORES, choose_score
from gpuimpute.evaluation.totals import RunningTotals
from gpuimpute.models.base import BatchedModel
from gpuimpute.models.labels import read_column, read_labels
from gpuimpute.progress import warn_caller
from gpuimpute.seeds import resolve_seed

_MAX_CLASSES_NAMED = 5
_LARGEST_TARGET = 1e70  # an interval sums the fourth powers of errors


@dataclass(frozen=True)
class Settings:
    """The options of `estimate_accuracy`."""

    method: str
    n_splits: int
    n_repeats: int
    stratify: bool | str
    test_size: float
    n_resamples: int
    groups: Any
    cv: Any
    scoring: str | None
    executor: Any
    device: str
    random_state: Any
    n_jobs: int | None
    memory: int | str | None


class Study:
    """The resamples on which each of `estimators` can then be scored."""

    def __init__(self, estimators: list[Any], X: Any, y: Any, settings: Settings) -> None:
        self.X, self.settings = X, settings
        for_classes = _are_classifiers(estimators, settings.scoring)
        self.score = choose_score(settings.scoring, for_classes)
        n_rows = _count_rows(X)
        self.labels = read_labels(y, n_rows, as_classes=for_classes)
        self.groups = None if settings.groups is None else _read_groups(settings.groups, n_rows)
        self.seed = resolve_seed(settings.random_state)
        self.plan = self._make_plan()
        if settings.executor is not None and not hasattr(settings.executor, "submit"):
            raise InputError("executor must have a submit method, as in concurrent.futures")
        if settings.executor is None and settings.device not in ("auto", "cpu"):
            get_backend(settings.device)  # An absent GPU is an error even if no estimator is ours.
        self._check_score(estimators)
        self._warn_of_small_classes()

    def estimate(self, estimator: Any, name: str | None = None) -> tuple[AccuracyEstimate, float]:
        """The estimate, and the mean number of rows that a resample held out."""
        name = name or _describe(estimator)
        plan, executor = self.plan, self.settings.executor
        fits = self._fits(estimator)
        seeds = np.random.default_rng([self.seed, 1]).integers(2**32, size=plan.n_resamples + 1)
        totals = run_plan(fits, plan, self.score, seeds[1:], executor, name)
        mean, variance = self._pool(totals)
        resubstitution = None
        if plan.method.startswith("bootstrap"):
            whole = splitters.resubstitution_plan(plan.labelled)
            fitted = run_plan(fits, whole, self.score, seeds[:1], executor, name)
            resubstitution, variance = float(fitted.scores[0]), fitted.pooled()[1]
            plus = plan.method.endswith("+")
            mean = blend_632_plus(totals, fitted) if plus else blend_632(totals, fitted, name)
        found = interval(totals, plan.method, mean, variance, self.groups)
        if found.doubt:
            warn_caller(f"the interval of {name} may not hold: {found.doubt}")
        result = AccuracyEstimate(
            score=float(self.score.finish(mean, variance)),
            interval=(found.low, found.high),
            interval_method=found.method,
            scores=totals.scores,
            scoring=self.score.name,
            method=plan.method,
            greater_is_better=self.score.greater_is_better,
            plan=plan.description,
            model=name,
            predictions=totals.predictions(),
            probabilities=totals.confidence() if hasattr(estimator, "predict_proba") else None,
            classes=self.labels.classes,
            resubstitution=resubstitution,
            n_rows=int(plan.labelled.sum()),
            n_unlabelled=int((~plan.labelled).sum()),
            batched=isinstance(fits, BatchedFits),
            device=_device_of(fits.estimator) if executor is None else None,
            seed=self.seed,
        )
        return result, float(totals.sizes.mean())

    def test_to_train(self, n_held_out: float) -> float | None:
        """The ratio of sizes for the corrected t-test; None for a plan that it does not fit."""
        if not self.plan.has_t_test or n_held_out <= 1:
            return None
        n_train = self.plan.labelled.sum() - n_held_out
        if isinstance(self.plan, splitters.ListedPlan):
            n_train = np.mean([self.plan.labelled[train].sum() for train, _ in self.plan.splits])
        return float(n_held_out / n_train)

    def _make_plan(self) -> plans.ResamplingPlan:
        settings, labels = self.settings, self.labels
        if settings.cv is not None and settings.method != "kfold":
            raise InputError(f"cv and method={settings.method!r} both choose the splits; give one")
        if settings.cv is not None and not isinstance(settings.cv, Integral):
            if settings.n_repeats != 1:
                raise InputError("n_repeats does not apply to cv; pass a repeated splitter")
            return splitters.list_plan(settings.cv, labels.values, labels.labelled, self.groups)
        return plans.draw_plan(
            settings.method,
            labels.labelled,
            labels.values if labels.n_classes else None,
            self.groups,
            n_splits=settings.n_splits if settings.cv is None else int(settings.cv),
            n_repeats=settings.n_repeats,
            stratify=settings.stratify,
            test_size=settings.test_size,
            n_resamples=settings.n_resamples,
            seed=self.seed,
        )

    def _check_score(self, estimators: list[Any]) -> None:
        name, plan = self.score.name, self.plan
        if self.labels.n_classes == 1:
            only = self.labels.decode(np.flatnonzero(plan.labelled)[:1]).tolist()[0]
            raise InputError(f"y has only one class, {only!r}, so there is nothing to predict")
        largest = np.nanmax(np.abs(self.labels.values))
        if largest and not 1 / _LARGEST_TARGET < largest < _LARGEST_TARGET:
            raise InputError(
                f"y's values reach {largest:.3g}, and powers of such errors do not fit in float64; "
                "rescale y"
            )
        if name == "r2" and np.nanmin(self.labels.values) == np.nanmax(self.labels.values):
            raise InputError("y is constant, so r2 is not defined; use scoring 'rmse' or 'mae'")
        if plan.method == "bootstrap632+" and name in ("auc", "balanced_accuracy"):
            raise InputError(
                f"the .632+ rule needs a loss for each row, which {name} does not have; "
                "use the method 'kfold' or 'bootstrap632', or another score"
            )
        if name == "auc" and not plan.holds_out_several():
            raise InputError(
                f"auc compares rows within a resample, but {plan.description} holds out one row "
                "at a time; use k-fold with fewer folds, or another score"
            )
        needs = {"log_loss": ["predict_proba"], "auc": ["predict_proba", "decision_function"]}
        for estimator in estimators:
            if name in needs and not any(hasattr(estimator, one) for one in needs[name]):
                raise InputError(
                    f"{name} needs {' or '.join(needs[name])}, which {_describe(estimator)} lacks; "
                    "use scoring 'accuracy' or 'balanced_accuracy'"
                )

    def _warn_of_small_classes(self) -> None:
        n_folds = self.plan.n_folds()
        if self.labels.classes is None or n_folds is None:
            return
        sizes = np.bincount(self.labels.values[self.plan.labelled])
        small = np.flatnonzero(sizes < n_folds)
        if not len(small):
            return
        classes = self.labels.classes.tolist()
        named = ", ".join(f"{classes[k]!r} ({sizes[k]})" for k in small[:_MAX_CLASSES_NAMED])
        if len(small) > _MAX_CLASSES_NAMED:
            named += f" and {len(small) - _MAX_CLASSES_NAMED} more"
        warnings.warn(
            f"{'a class has' if len(small) == 1 else 'some classes have'} fewer rows than the "
            f"{n_folds} folds: {named}. Some folds hold out none of them, so the estimate says "
            "little about them; use fewer folds, or merge rare classes",
            GpuImputeWarning,
            stacklevel=5,
        )

    def _fits(self, estimator: Any) -> Fits:
        estimator = clone(estimator, safe=False)
        for part in filter(is_ours, parts(estimator)):
            for option, unset in (("device", "auto"), ("n_jobs", None), ("memory", None)):
                if getattr(self.settings, option) != unset and hasattr(part, option):
                    setattr(part, option, getattr(self.settings, option))
            if getattr(part, "random_state", None) is not None:
                # A generator would give each chunk, or each worker, other numbers.
                part.random_state = resolve_seed(part.random_state)
        # A user's subclass may fit in its own way, so only our own classes are batched.
        if isinstance(estimator, BatchedModel) and is_ours(estimator):
            return BatchedFits(estimator, self.X, self.labels)
        X = readable_by(estimator, self.X)
        return LoopedFits(estimator, X, self.labels, self.groups, self.score.name == "auc")

    def _pool(self, totals: RunningTotals) -> tuple[float, float]:
        if not totals.weights.any():
            needed = "two classes" if self.score.name == "auc" else "a labelled row"
            raise InputError(
                f"no resample held out {needed}, so {self.score.name} is not defined; "
                "hold out more rows, or use more resamples"
            )
        return totals.pooled()


def _are_classifiers(estimators: list[Any], scoring: str | None) -> bool:
    kinds = set()
    for estimator in estimators:
        if isinstance(estimator, type):
            raise InputError(f"pass an estimator, {estimator.__name__}(), and not its class")
        if not (hasattr(estimator, "fit") and hasattr(estimator, "predict")):
            raise InputError(
                f"{_describe(estimator)} cannot both fit and predict; pass a classifier, a "
                "regressor, or a pipeline that ends in one"
            )
        tagged = hasattr(estimator, "__sklearn_tags__")
        if tagged and (is_classifier(estimator) or is_regressor(estimator)):
            kinds.add(is_classifier(estimator))
        else:
            kinds.add(scoring not in SCORES or SCORES[scoring].for_classes)
    if len(kinds) > 1:
        raise InputError("the candidates mix classifiers and regressors, which share no score")
    return kinds.pop()


def _count_rows(X: Any) -> int:
    if isinstance(X, list | tuple):
        return len(X)
    shape: Any = getattr(X, "shape", ())
    if not len(shape) or not isinstance(shape[0], Integral):
        raise InputError(f"X is a {type(X).__name__}; pass an array or a data frame held in memory")
    return int(shape[0])


def _read_groups(groups: Any, n_rows: int) -> np.ndarray:
    codes, _ = pd.factorize(read_column(groups, n_rows, "groups"), sort=True)
    if (codes < 0).any():
        raise InputError(f"groups has no value in row {np.argmax(codes < 0)}; give each row one")
    return codes


def _describe(estimator: Any) -> str:
    if isinstance(estimator, Pipeline):
        return " + ".join(_describe(step) for _, step in estimator.steps if hasattr(step, "fit"))
    return type(estimator).__name__


def _device_of(estimator: Any) -> str | None:
    devices = [part.device for part in filter(is_ours, parts(estimator))]
    return get_backend(devices[-1]).name if devices else None

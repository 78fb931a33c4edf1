"""Refit any estimator for one resample after another.

A pipeline is fitted step by step here, so that each step sees only the rows that it should. An
imputer also gets the rows that have no label. No step may put the copies of a bootstrap row on both
sides of a split of its own.
"""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import sklearn
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import check_cv
from sklearn.pipeline import Pipeline, make_pipeline

from gpuimpute.backend import Backend, get_backend
from gpuimpute.errors import InputError
from gpuimpute.evaluation.plans import ResamplingPlan
from gpuimpute.evaluation.predictions import Predictions
from gpuimpute.models.labels import Labels
from gpuimpute.table.containers import on_gpu, take_rows, to_host


class _PipelineInput(NamedTuple):
    """The training table as far as a pipeline has taken it, and its rows' numbers in X."""

    X: Any
    rows: np.ndarray

    def where(self, keep: np.ndarray) -> "_PipelineInput":
        if keep.all():
            return self
        return _PipelineInput(take_rows(self.X, np.flatnonzero(keep)), self.rows[keep])

    def distinct(self) -> "_PipelineInput":
        return self.where(~pd.Index(self.rows).duplicated())


@dataclass(frozen=True)
class LoopedFits:
    """Fits a fresh copy of `estimator` to each resample."""

    estimator: Any
    X: Any
    labels: Labels
    groups: np.ndarray | None  # (n,) codes
    sample_weight: np.ndarray | None  # (n,), for the last step of a pipeline
    with_decisions: bool  # A score can use the decision values of a model without probabilities.

    @property
    def backend(self) -> Backend:
        """Where the predictions are."""
        return get_backend("cpu")

    def chunk_size(self, plan: ResamplingPlan) -> int:
        return 1

    def predict(self, plan: ResamplingPlan, start: int, seeds: np.ndarray) -> Predictions:
        """The predictions of resample `start`, whose unseeded estimators get `seeds[0]`."""
        train, test = plan.rows(start)
        if not len(test):
            return Predictions.none(test)
        model = clone(self.estimator, safe=False)
        for part in parts(model):
            if hasattr(part, "get_params") and getattr(part, "random_state", 0) is None:
                part.random_state = int(seeds[0])
        training, held_out = (
            _PipelineInput(take_rows(self.X, train), train),
            take_rows(self.X, test),
        )
        if any(map(_draws_tables, parts(model))):
            answers = self._over_draws(model, training, held_out)
        else:
            self._fit(model, training)
            answers = self._apply(model, held_out)
        copies = np.bincount(train, minlength=len(self.labels.values))[test]
        return Predictions(np.zeros_like(test), test, copies, *answers)

    def _over_draws(
        self, model: Any, training: _PipelineInput, held_out: Any
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Fit the rest of a pipeline to each table that its first step draws, and average them."""
        imputer, *later = _steps(model)
        rest = make_pipeline(*later) if later else None
        if rest is None or not _draws_tables(imputer) or any(map(_draws_tables, parts(rest))):
            raise InputError("a MultipleImputer must come first in a Pipeline, before a model")
        fitted_tables = imputer.fit_transform(training.X, row_ids=training.rows)
        # The held-out rows are numbered on from the others, so as not to share random numbers.
        new_tables = imputer.transform(held_out, first_row=len(training.rows))
        answers = []
        for fitted, new in zip(fitted_tables, new_tables, strict=True):
            own = clone(rest, safe=False)
            self._fit(own, _PipelineInput(fitted, training.rows))
            answers.append(self._apply(own, new))

        predictions = np.array([predicted for predicted, _ in answers])
        if self.labels.classes is None:
            return predictions.mean(axis=0), None
        if answers[0][1] is None:  # With no probabilities to average, the models vote.
            votes = predictions[:, :, None] == np.arange(self.labels.n_classes)
            return votes.sum(axis=0).argmax(axis=1), None
        confidence = np.array([confidence for _, confidence in answers]).mean(axis=0)
        return confidence.argmax(axis=1), confidence

    def _fit(self, model: Any, training: _PipelineInput) -> None:
        """Fit each transformer of `model` in turn, and then its last step to the labelled rows."""
        *transformers, final = _steps(model)
        labelled = self.labels.labelled
        for position, step in enumerate(transformers):
            # Rows with no label are carried along for as long as an imputer is still to come.
            if not any(map(_is_imputer, transformers[position:])):
                training = training.where(labelled[training.rows])
            training = _PipelineInput(self._fit_transform(step, training), training.rows)
        training = training.where(labelled[training.rows])
        if is_ours(final):
            # As weights, the copies of a row are in or out of a tree's bag together.
            distinct = training.distinct()
            copies = np.bincount(training.rows)[distinct.rows]
            weights = self._weights(distinct).get("sample_weight", 1)
            final.fit(distinct.X, self._y(distinct), sample_weight=copies * weights)
            return
        if any(map(_is_imputer, parts(final))):
            training = training.distinct()
        self._guard_inner_splits(final, training.rows)
        final.fit(training.X, self._y(training), **self._weights(training))

    def _weights(self, training: _PipelineInput) -> dict[str, np.ndarray]:
        """The keyword that passes the weights to `fit`, or none if there are no weights."""
        if self.sample_weight is None:
            return {}
        return {"sample_weight": self.sample_weight[training.rows]}

    def _fit_transform(self, step: Any, training: _PipelineInput) -> Any:
        """Fit a transformer to the rows that it may see, and return all the rows transformed."""
        X, rows = training
        if _is_imputer(step):
            y: Any = self.labels.values[rows]
            if self.labels.classes is not None:
                y = pd.Series(pd.Categorical.from_codes(y, pd.Index(self.labels.classes)))
            return step.fit_transform(X, y, row_ids=rows)
        known = training.where(self.labels.labelled[rows])
        if any(map(_is_imputer, parts(step))):
            # An imputer inside another step cannot be told which rows are copies, so gets none.
            known = known.distinct()
        self._guard_inner_splits(step, known.rows)
        if known is training and hasattr(step, "fit_transform"):
            return step.fit_transform(X, self._y(training))
        return step.fit(known.X, self._y(known)).transform(X)

    def _guard_inner_splits(self, step: Any, rows: np.ndarray) -> None:
        """Have a step that cross-validates (a grid search, say) split distinct rows, not copies.

        Its `cv` is replaced by a list of splits. That is also how a splitter gets the groups.
        """
        if not (hasattr(step, "cv") and hasattr(step, "predict")) or isinstance(step.cv, str):
            return
        distinct, copy_of = np.unique(rows, return_inverse=True)
        by_group = splits_by_group(step.cv)
        if len(distinct) == len(rows) and not by_group:
            return
        y = self.labels.values[distinct]
        units = distinct if self.groups is None else self.groups[distinct]
        splitter = check_cv(step.cv, y, classifier=self.labels.classes is not None)
        step.cv = [
            (np.flatnonzero(np.isin(copy_of, train)), np.flatnonzero(np.isin(copy_of, test)))
            for train, test in splitter.split(y, y, units if by_group else None)
        ]

    def _y(self, training: _PipelineInput) -> np.ndarray:
        return self.labels.decode(training.rows)

    def _apply(self, model: Any, X: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the `predicted` and the `confidence` of `Predictions`."""
        *transformers, final = _steps(model)
        for step in transformers:
            is_our_imputer = is_ours(step) and _is_imputer(step)
            X = step._transform_held_out(X) if is_our_imputer else step.transform(X)
        predicted = np.asarray(to_host(final.predict(X))).ravel()
        if self.labels.classes is None:
            if not np.isfinite(predicted).all():
                raise InputError(f"{type(final).__name__} predicted NaN or infinity")
            return predicted.astype(np.float64), None
        if hasattr(final, "predict_proba"):
            known, absent = np.asarray(to_host(final.predict_proba(X))), 0.0
        elif self.with_decisions and hasattr(final, "decision_function"):
            known, absent = np.asarray(to_host(final.decision_function(X))), -np.inf
            known = np.column_stack([-known, known]) if known.ndim == 1 else known
        else:
            return self._codes(predicted, final), None
        # One class list serves every resample, even one that trained without a rare class.
        confidence = np.full((len(predicted), self.labels.n_classes), absent)
        confidence[:, self._codes(np.asarray(to_host(final.classes_)), final)] = known
        return self._codes(predicted, final), confidence

    def _codes(self, values: np.ndarray, model: Any) -> np.ndarray:
        codes = pd.Index(self.labels.classes).get_indexer(pd.Index(values))
        if (codes < 0).any():
            raise InputError(
                f"{type(model).__name__} predicted {values[codes < 0][0]!r}, which is not in y"
            )
        return codes


def readable_by(estimator: Any, X: Any) -> Any:
    """X as it is, unless it is on a GPU and the estimator has a part that reads only host data."""
    if sparse.issparse(X):
        return X.tocsr()
    if on_gpu(X) and any(map(_needs_host, _steps(estimator))):
        return to_host(X)
    return X


def parts(estimator: Any) -> Iterator[Any]:
    """The estimator, and every estimator nested in it."""
    yield estimator
    if hasattr(estimator, "get_params"):
        for value in estimator.get_params().values():
            if hasattr(value, "fit") and not isinstance(value, type):
                yield value


def takes_weights(estimator: Any) -> bool:
    """Whether its last step can be fitted with sample weights. A search passes them on."""
    final = _steps(estimator)[-1]
    parameters = inspect.signature(final.fit).parameters
    if "sample_weight" in parameters:
        return True
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    inner = getattr(final, "estimator", None)
    if isinstance(final, Pipeline) or isinstance(inner, Pipeline):
        return False  # A pipeline that is fitted whole wants the name of a step before the keyword.
    return takes_any and (inner is None or takes_weights(inner))


def splits_by_group(cv: Any) -> bool:
    return "Group" in type(cv).__name__


def is_ours(estimator: Any) -> bool:
    return type(estimator).__module__.startswith("gpuimpute.")


def _steps(model: Any) -> list[Any]:
    # A subclass may fit differently (by resampling rows, say), so it is left whole.
    if type(model) is not Pipeline:
        return [model]
    return [inner for _, step in model.steps if hasattr(step, "fit") for inner in _steps(step)]


def _is_imputer(step: Any) -> bool:
    return hasattr(step, "fit_fill")


def _draws_tables(step: Any) -> bool:
    return hasattr(step, "fit_draw")


def _needs_host(step: Any) -> bool:
    if not type(step).__module__.startswith("sklearn."):
        return False
    dispatching = sklearn.get_config()["array_api_dispatch"]
    return not (dispatching and sklearn.utils.get_tags(step).array_api_support)

"""Run a validation from end to end. This is the module to read first.

A `Study` holds one table, one plan of resamples (`plans.py`) and some scores (`scoring.py`). To
measure an estimator, it fits every resample (`running.py`) and adds the predictions to tallies
(`totals.py`). It then turns each score's totals into an estimate, with the help of `bootstrap.py`,
and into an interval (`intervals.py`).
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from gpuimpute.backend import get_backend
from gpuimpute.errors import InputError
from gpuimpute.evaluation import bootstrap, requests, splitters
from gpuimpute.evaluation.batched import BatchedFits
from gpuimpute.evaluation.intervals import interval
from gpuimpute.evaluation.looped import LoopedFits, is_ours, parts, readable_by
from gpuimpute.evaluation.plans import BOOTSTRAPS, ResamplingPlan
from gpuimpute.evaluation.results import AccuracyEstimate
from gpuimpute.evaluation.running import Fits, run_plan
from gpuimpute.evaluation.scoring import choose_scores
from gpuimpute.evaluation.set_scores import Problem
from gpuimpute.evaluation.totals import MeanTotals, Rows, Tally, mean_of_defined
from gpuimpute.models.base import BatchedModel, read_weights
from gpuimpute.models.labels import read_labels
from gpuimpute.progress import warn_caller
from gpuimpute.seeds import resolve_seed


class _FitScores(NamedTuple):
    """What one estimator's fits have scored."""

    held_out: Tally  # each resample's model, on the rows that it did not train on
    apparent: Tally | None = None  # for a bootstrap: the model of all rows, on those rows
    # For the optimism bootstrap: each resample's model on its own sample, and on the whole table.
    on_sample: Tally | None = None
    on_table: Tally | None = None


class _Estimate(NamedTuple):
    """One score's estimate, as the mean value and the variance that `Score.from_mean` takes."""

    mean: float
    variance: float
    scores: np.ndarray  # one for each resample
    resubstitution: float | None = None
    optimism: float | None = None


class Study:
    """The resamples on which each of `estimators` can then be scored."""

    def __init__(self, estimators: list[Any], X: Any, y: Any, request: requests.Request) -> None:
        self.X, self.request = X, request
        for_classes = requests.are_classifiers(estimators, request.scoring)
        self.scores = choose_scores(request.scoring, for_classes)
        n_rows = requests.count_rows(X)
        self.labels = read_labels(y, n_rows, as_classes=for_classes)
        self.groups = self.sample_weight = None
        if request.groups is not None:
            self.groups = requests.read_groups(request.groups, n_rows)
        if request.sample_weight is not None:
            self.sample_weight = read_weights(request.sample_weight, n_rows)
        self.seed = resolve_seed(request.random_state)
        self.plan = request.make_plan(self.labels, self.groups, self.seed)
        self._check(estimators)

    def _check(self, estimators: list[Any]) -> None:
        request = self.request
        if request.executor is not None and not hasattr(request.executor, "submit"):
            raise InputError("executor must have a submit method, as in concurrent.futures")
        if request.executor is None and request.device not in ("auto", "cpu"):
            get_backend(request.device)  # An absent GPU is an error even if no estimator is ours.
        requests.check_labels(self.labels)
        for score in self.scores.values():
            requests.check_score(score, self.labels, self.plan)
        for estimator in estimators:
            requests.check_estimator(estimator, self.scores.values(), self._problem(estimator))
            requests.warn_of_inner_splits(estimator, self.groups)
        requests.warn_of_small_classes(self.labels, self.plan)

    def estimate(
        self, estimator: Any, name: str | None = None
    ) -> tuple[dict[str, AccuracyEstimate], float]:
        """Return each score's estimate, and the mean number of rows that a resample held out."""
        name, plan, labels = name or requests.describe(estimator), self.plan, self.labels
        fits = self._fits(estimator)
        tallies = self._run(fits, self._problem(estimator), name)
        held_out = tallies.held_out
        shared: dict[str, Any] = {
            "method": plan.method,
            "plan": plan.description,
            "model": name,
            "predictions": held_out.predictions.as_labels(labels),
            "probabilities": (
                held_out.predictions.confidence if held_out.problem.has_probabilities else None
            ),
            "classes": labels.classes,
            "truth": labels.values,
            "sample_weight": self.sample_weight,
            "n_rows": int(plan.labelled.sum()),
            "n_unlabelled": int((~plan.labelled).sum()),
            "batched": isinstance(fits, BatchedFits),
            "device": _device_of(fits.estimator) if self.request.executor is None else None,
            "seed": self.seed,
        }
        results = {key: self._result(key, tallies, name, shared) for key in self.scores}
        return results, float(held_out.sizes.mean())

    def _run(self, fits: Fits, problem: Problem, name: str) -> _FitScores:
        """Make all the fits, once, however many scores there are."""
        plan, executor = self.plan, self.request.executor
        backend = fits.backend if executor is None else get_backend("cpu")
        weights = np.ones(len(self.labels.values))
        if self.sample_weight is not None:
            # Scaling by a power of two is exact, and keeps their sums from overflowing.
            weights = np.ldexp(self.sample_weight, -math.frexp(self.sample_weight.max())[1])

        def run(plan: ResamplingPlan, seeds: np.ndarray, *counted: Rows) -> list[Tally]:
            tallies = [Tally(backend, problem, plan, self.scores, weights, one) for one in counted]
            run_plan(fits, plan, tallies, seeds, executor, name)
            return tallies

        seeds = np.random.default_rng([self.seed, 1]).integers(2**32, size=plan.n_resamples + 1)
        if plan.method not in BOOTSTRAPS:
            return _FitScores(*run(plan, seeds[1:], "all"))
        counted: tuple[Rows, ...] = ("all",)
        if plan.method == "optimism":
            counted = ("left out", "drawn", "all")
        held_out, *others = run(plan, seeds[1:], *counted)
        (apparent,) = run(splitters.resubstitution_plan(plan.labelled), seeds[:1], "all")
        return _FitScores(held_out, apparent, *others)

    def _result(
        self, key: str, tallies: _FitScores, name: str, shared: dict[str, Any]
    ) -> AccuracyEstimate:
        score, held_out = self.scores[key], tallies.held_out
        totals = held_out.totals[key]
        has_weight = (held_out.predictions.counts > 0) & (held_out.weights > 0)
        if not has_weight.any() or (isinstance(totals, MeanTotals) and not totals.by_row[1].any()):
            needed = "two classes" if score.name == "auc" else "a labelled row"
            raise InputError(
                f"no resample held out {needed}, so {score.name} is not defined; "
                "hold out more rows, or use more resamples"
            )
        found = self._estimate(key, tallies, name)
        bounds = interval(
            totals, held_out, self.plan.method, found.mean, found.variance, self.groups
        )
        if math.isnan(found.mean):
            bounds = bounds._replace(low=math.nan, high=math.nan)
            warn_caller(
                f"{score.name} is not defined for {name}, and is NaN. That happens when a class is "
                "not scored, when all predictions are equal, or when they part the classes fully"
            )
        elif bounds.doubt:
            of_score = f" for {score.name}" if len(self.scores) > 1 else ""
            warn_caller(f"the interval of {name}{of_score} may not hold: {bounds.doubt}")
        return AccuracyEstimate(
            score=float(score.from_mean(found.mean, found.variance)),
            interval=(bounds.low, bounds.high),
            interval_method=bounds.method,
            scores=found.scores,
            scoring=score.name,
            greater_is_better=score.greater_is_better,
            resubstitution=found.resubstitution,
            optimism=found.optimism,
            **shared,
        )

    def _estimate(self, key: str, tallies: _FitScores, name: str) -> _Estimate:
        """Combine one score's totals as the plan's method asks."""
        held_out, method = tallies.held_out.totals[key], self.plan.method
        if tallies.apparent is None:
            return _Estimate(*held_out.pooled(), held_out.scores)
        apparent = tallies.apparent.totals[key]
        resubstitution, variance = float(apparent.scores[0]), apparent.pooled()[1]

        if method == "bootstrap632+":
            assert isinstance(held_out, MeanTotals) and isinstance(apparent, MeanTotals)
            mean = bootstrap.blend_632_plus(held_out, apparent, tallies.apparent)
            return _Estimate(mean, variance, held_out.scores, resubstitution)
        if method == "bootstrap632":
            bootstrap.warn_if_memorising(tallies.held_out, tallies.apparent, key, name, ".632")
            mean = bootstrap.blend_632(held_out, apparent)
            return _Estimate(mean, variance, held_out.scores, resubstitution)

        assert tallies.on_sample is not None and tallies.on_table is not None
        bootstrap.warn_if_memorising(tallies.held_out, tallies.apparent, key, name, "optimism")
        optimisms = bootstrap.optimisms(tallies.on_sample.totals[key], tallies.on_table.totals[key])
        optimism = mean_of_defined(optimisms)
        mean = apparent.score.to_mean(resubstitution - optimism, variance)
        return _Estimate(mean, variance, resubstitution - optimisms, resubstitution, optimism)

    def test_to_train(self, n_held_out: float) -> float | None:
        """The ratio of sizes for the corrected t-test, or None for a plan that it does not fit."""
        if not self.plan.has_t_test or n_held_out <= 1:
            return None
        n_train = self.plan.labelled.sum() - n_held_out
        if isinstance(self.plan, splitters.ListedPlan):
            n_train = np.mean([self.plan.labelled[train].sum() for train, _ in self.plan.splits])
        return float(n_held_out / n_train)

    def _problem(self, estimator: Any) -> Problem:
        has_probabilities = hasattr(estimator, "predict_proba")
        return Problem(self.X, self.labels, self.sample_weight is not None, has_probabilities)

    def _fits(self, estimator: Any) -> Fits:
        estimator = clone(estimator, safe=False)
        for part in filter(is_ours, parts(estimator)):
            for option, unset in (("device", "auto"), ("n_jobs", None), ("memory", None)):
                if getattr(self.request, option) != unset and hasattr(part, option):
                    setattr(part, option, getattr(self.request, option))
            if getattr(part, "random_state", None) is not None:
                # A generator would give each chunk, or each worker, other numbers.
                part.random_state = resolve_seed(part.random_state)
        # A user's subclass may fit in its own way, so only our own classes are batched.
        if isinstance(estimator, BatchedModel) and is_ours(estimator):
            return BatchedFits(estimator, self.X, self.labels, self.sample_weight)
        with_decisions = any(
            score.needs == "ranking" or score.kind == "scorer" for score in self.scores.values()
        )
        X = readable_by(estimator, self.X)
        return LoopedFits(
            estimator, X, self.labels, self.groups, self.sample_weight, with_decisions
        )


def _device_of(estimator: Any) -> str | None:
    devices = [part.device for part in filter(is_ours, parts(estimator))]
    return get_backend(devices[-1]).name if devices else None

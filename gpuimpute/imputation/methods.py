"""A method is a list of learners. They rehearse on the trial, and then fit the real table.

The trial is a sample with some cells hidden. It chooses the settings and measures the error.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from gpuimpute.imputation.patterns import find_links, make_practice
from gpuimpute.imputation.roles import Description
from gpuimpute.imputation.scoring.trial import start_trial
from gpuimpute.imputation.stages.base import Learner, Stage
from gpuimpute.imputation.stages.blend import BlendLearner
from gpuimpute.imputation.stages.group_values import GroupValuesLearner
from gpuimpute.imputation.stages.linear import LinearLearner
from gpuimpute.imputation.stages.neighbours import NeighboursLearner
from gpuimpute.imputation.state import FillState
from gpuimpute.progress import logger

NOTABLY_UNLIKE = 0.2  # of a column's gaps: a share of unknown error that users are told of
_NEARLY_ALL = 0.9  # of a column's gaps: an error that holds only for the others would mislead


@dataclass
class FittedMethod:
    """Errors are (p,), in encoded units; NaN where nothing could be hidden."""

    stages: list[Stage]
    methods: list[str]  # what fills each column
    n_iter: int
    errors: np.ndarray
    baseline_errors: np.ndarray
    history: list[float] = field(default_factory=list)  # relative held-out loss after each pass
    unlike: np.ndarray | None = None  # the share of the gaps for which `errors` does not hold


NOTHING = FittedMethod([], [], 0, np.empty(0), np.empty(0))


def with_neighbours(learners: list[Learner], state: FillState) -> list[Learner]:
    """A method for rows that have groups or times: those correct the linear model's estimate."""
    kinds = [type(learner) for learner in learners]
    if LinearLearner not in kinds:
        learners = [*learners, LinearLearner(np.zeros_like(state.layout.predictors))]
    place = [type(learner) for learner in learners].index(LinearLearner) + 1
    blend = [] if BlendLearner in kinds else [BlendLearner()]
    return [*learners[:place], NeighboursLearner(), *learners[place:], *blend, GroupValuesLearner()]


def without_trial(stages: list[Stage], state: FillState, name: str, n_iter: int) -> FittedMethod:
    p = len(state.layout.n_levels)
    return FittedMethod(stages, [name] * p, n_iter, *np.full((2, p), np.nan))


def fit_method(learners: list[Learner], state: FillState) -> FittedMethod:
    """Fill `state`, and return the stages that did it."""
    stages = [stage for learner in learners for stage in learner.prepare(state)]
    logger.info("Trying the method on hidden cells")
    practises = any(learner.practises for learner in learners)
    with state.backend.stage("hide"):
        state.links = find_links(state)
        trial = start_trial(state, practises)
    for learner in learners:
        learner.rehearse(trial)
    rough = trial.rough_fills
    fills = trial.at_hidden(trial.state.filled) if trial.fills is None else trial.fills
    fills = np.where(trial.at_hidden(trial.state.finish()[1]), rough, fills)
    worst = trial.relative_losses(rough).sum() or np.nan
    history = [trial.relative_losses(found).sum() / worst for found in trial.by_pass]
    state.practice = make_practice(state) if practises else None
    return FittedMethod(
        stages + [stage for learner in learners for stage in learner.fit(state)],
        trial.methods or [list(trial.state.estimates)[-1].name] * len(state.layout.n_levels),
        trial.n_iter,
        np.where(trial.unlike > _NEARLY_ALL, np.nan, trial.errors(fills)),
        trial.errors(rough),
        [1.0, *history] if history else [],
        trial.unlike,
    )


def error_tables(
    description: Description, fitted: FittedMethod, gap_counts: np.ndarray
) -> tuple[pd.DataFrame, pd.Series]:
    """An imputer's `errors_` and `unlike_`."""
    rows, by_rule = [], description.rules.filled_by_rule
    for j in description.filled_columns:
        column, method = description.schema.modelled[j], by_rule.get(j) or fitted.methods[j]
        found = (np.nan, np.nan) if j in by_rule else (fitted.errors[j], fitted.baseline_errors[j])
        metric = "share wrong" if column.levels else "rmse"
        rows.append((gap_counts[column.position], method, metric, *map(column.own_units, found)))
    headings, names = (
        ["n_filled", "method", "metric", "error", "baseline_error"],
        description.filled_names,
    )
    unlike = np.nan if fitted.unlike is None else fitted.unlike[list(description.filled_columns)]
    return pd.DataFrame(rows, names, headings), pd.Series(unlike, names, float, "unlike")

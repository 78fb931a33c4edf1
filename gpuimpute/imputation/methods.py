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
from gpuimpute.imputation.state import FillState
from gpuimpute.progress import logger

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


def fit_method(learners: list[Learner], state: FillState) -> FittedMethod:
    """Fill `state`, and return the stages that did it."""
    stages = [stage for learner in learners for stage in learner.prepare(state)]
    logger.info("Trying the method on hidden cells")
    state.links, practises = find_links(state), any(learner.practises for learner in learners)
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


def error_table(
    description: Description, fitted: FittedMethod, gap_counts: np.ndarray
) -> pd.DataFrame:
    """An imputer's `errors_`."""
    columns = [(j, description.schema.modelled[j]) for j in description.filled_columns]
    return pd.DataFrame(
        [
            (
                gap_counts[column.position],
                fitted.methods[j],
                "share wrong" if column.levels else "rmse",
                column.own_units(fitted.errors[j]),
                column.own_units(fitted.baseline_errors[j]),
            )
            for j, column in columns
        ],
        columns=["n_filled", "method", "metric", "error", "baseline_error"],
        index=description.filled_names,
    )

"""Fit a method, which is a list of learners, in three steps.

1. Each learner prepares the table, if it has anything to do before cells are hidden.
2. Each learner fills the trial, a sample with some cells hidden, and returns its choices.
3. Each learner fits the real table with those choices.

The trial also measures the error that is stated for each column.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from gpuimpute.imputation.roles import Description
from gpuimpute.imputation.scoring.trial import NO_CELLS, HeldOut, Trial, start_trial
from gpuimpute.imputation.scoring.yardstick import Yardstick, measure_yardstick
from gpuimpute.imputation.stages.base import Learner, Stage
from gpuimpute.imputation.training import Training
from gpuimpute.progress import logger, share_done

# Users are told when the stated error does not hold for this share of a column's gaps.
NOTABLY_UNLIKE = 0.2
# Past this share no error is stated, since one that holds only for the other gaps would mislead.
_NEARLY_ALL = 0.9
# A miss is capped at this many mean misses, which about one normal error in ten exceeds. The cap is
# at least a share of the error, or a trivial change would count in a column that is mostly exact.
_CAP_IN_MEAN_MISSES, _LEAST_CAP = 2.0, 0.5


@dataclass
class FittedMethod:
    """The stages of a method, and what its trial measured. Arrays are (p,), on the host."""

    stages: list[Stage]
    methods: list[str]  # what fills each column
    n_iter: int
    errors: np.ndarray  # in encoded units, and NaN where nothing could be hidden
    baseline_errors: np.ndarray
    unlike: np.ndarray  # the share of the gaps for which `errors` does not hold
    history: list[float] = field(default_factory=list)  # the relative loss after each pass
    held_out: HeldOut = NO_CELLS
    trial: Trial | None = None
    yardstick: Yardstick | None = None  # only for rows with times


NOTHING = FittedMethod([], [], 0, np.empty(0), np.empty(0), np.empty(0))


def without_trial(stages: list[Stage], training: Training, name: str, n_iter: int) -> FittedMethod:
    """Describe stages that were fitted with no trial, and whose errors are therefore unknown."""
    p = training.layout.n_columns
    return FittedMethod(stages, [name] * p, n_iter, *np.full((3, p), np.nan))


class _FitProgress:
    """Reports the share of a fit that is done. A learner's work grows with its rows."""

    def __init__(self, learners: list[Learner], trial: Trial, training: Training) -> None:
        n_rows = len(trial.state.values) + len(training.state.values)
        self.done, self.total = 0, n_rows * sum(learner.usual_work for learner in learners)
        self._report("Trying the method on hidden cells")

    def advance(self, learner: Learner, training: Training, doing: str) -> None:
        self.done += learner.usual_work * len(training.state.values)
        self._report(doing)

    def _report(self, doing: str) -> None:
        logger.info(doing, extra=share_done("fit", self.done, self.total, is_routine=True))


def fit_method(learners: list[Learner], training: Training) -> FittedMethod:
    """Fill `training.state`, and return the stages that did it."""
    stages = [stage for learner in learners for stage in learner.prepare(training)]

    logger.info("Trying the method on hidden cells")
    training = replace(training, with_copies=any(learner.uses_copies for learner in learners))
    with training.backend.stage("hide"):
        trial = start_trial(training)
    progress, choices = _FitProgress(learners, trial, training), []
    for learner in learners:
        choices.append(learner.tune(trial))
        progress.advance(learner, trial.training, "Trying the method on hidden cells")

    training = replace(training, blended=trial.findings.blended, tried=trial.training)
    for learner, chosen in zip(learners, choices, strict=True):
        stages += learner.fit(training, chosen)
        progress.advance(learner, training, "Fitting")

    stages.sort(key=lambda stage: stage.takes_all_rows)  # A table's chunks are all filled first.

    held_out = trial.held_out()
    is_modelled = ~training.complete | training.models_complete_columns
    is_measured = is_modelled & (trial.unlike <= _NEARLY_ALL)
    return FittedMethod(
        stages,
        trial.method_names(),
        trial.findings.n_iter,
        np.where(is_measured, trial.errors(held_out.fills), np.nan),
        trial.errors(trial.baseline_fills),
        trial.unlike,
        trial.history(),
        held_out,
        trial,
        measure_yardstick(trial, held_out.fills),
    )


def error_tables(
    description: Description, fitted: FittedMethod, gap_counts: np.ndarray
) -> tuple[pd.DataFrame, pd.Series]:
    """Return an imputer's `errors_` and `unlike_`."""
    rows, filled_by_rule = [], description.rules.filled_by_rule
    for j in description.filled_columns:
        column = description.schema.modelled[j]
        if j in filled_by_rule:
            method, pair = filled_by_rule[j], (np.nan, np.nan)
        else:
            method, pair = fitted.methods[j], (fitted.errors[j], fitted.baseline_errors[j])
        metric = "share wrong" if column.levels else "rmse"
        rows.append((gap_counts[column.position], method, metric, *map(column.own_units, pair)))
    headings = ["n_filled", "method", "metric", "error", "baseline_error"]
    names, unlike = description.filled_names, fitted.unlike[list(description.filled_columns)]
    errors = pd.DataFrame(rows, names, headings)
    if fitted.yardstick is not None:
        factors, longest = (part[list(description.filled_columns)] for part in fitted.yardstick)
        highest = np.where(errors["metric"] == "share wrong", 1.0, np.inf)
        errors["error_low"] = errors["error"] / factors
        errors["error_high"] = np.minimum(errors["error"] * factors, highest)
        errors["longest_tested"] = longest
    return errors, pd.Series(unlike, names, float, "unlike")


def baseline_name(errors: pd.DataFrame) -> str:
    """What the `baseline_error` of an imputer's `errors_` is the error of."""
    return "a line between neighbours" if "error_low" in errors else "the median or mode"


def hidden_counts(description: Description, fitted: FittedMethod) -> pd.Series:
    """Return `n_hidden_`: the hidden cells behind each error, as Kish's effective sample size."""
    cells, n_columns = fitted.held_out, description.layout.n_columns
    sums, squares = (np.bincount(cells.columns, cells.weights**k, n_columns) for k in (1, 2))
    counts = np.rint(sums**2 / np.where(squares > 0, squares, 1.0))
    filled = list(description.filled_columns)
    return pd.Series(counts[filled], description.filled_names, float, "n_hidden")


def capped_errors(description: Description, fitted: FittedMethod) -> pd.DataFrame:
    """Return `capped_errors_`: a cap for each column's misses, and its error with that cap.

    Both are in encoded units. `check` uses them for the columns of numbers.
    """
    caps = errors = np.full(description.layout.n_columns, np.nan)
    if (trial := fitted.trial) is not None:
        misses = np.sqrt(trial.losses(fitted.held_out.fills))
        caps = np.maximum(_CAP_IN_MEAN_MISSES * trial.by_column(misses), _LEAST_CAP * fitted.errors)
        errors = np.sqrt(trial.by_column(np.fmin(misses, caps[trial.columns]) ** 2))
    filled = list(description.filled_columns)
    return pd.DataFrame({"cap": caps[filled], "error": errors[filled]})

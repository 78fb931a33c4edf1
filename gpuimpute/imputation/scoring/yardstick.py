"""What the trial of a series adds to each stated error: its range, and the longest gap it covers.

The misses of one outage are alike, and so are those of all groups at one time. The range therefore
treats stretches of time as its independent units, as a cluster-robust standard error does. It also
allows for the luck of the real gaps, which may happen to fall on calm or stormy days.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuimpute.imputation.scoring.trial import Trial
from gpuimpute.imputation.series.outages import longest_runs

_STRETCHES = 40  # More would be shorter than a long outage, and fewer would give a noisy range.
# For normal errors, this range would hold the true error 19 times in 20. It does so less often,
# as a sample of squared misses usually lacks the rare large ones. `bench/series.py` measures it.
_STANDARD_ERRORS = 2.0


class Yardstick(NamedTuple):
    """(p,) arrays on the host."""

    factors: np.ndarray  # The range runs from the error divided by this to the error times this.
    longest_tested: np.ndarray  # in units of time


def measure_yardstick(trial: Trial, fills: np.ndarray) -> Yardstick | None:
    """Return None unless the rows have times. `fills` are those of the hidden cells."""
    state, order = trial.state, trial.state.order
    if order is None or not order.timed:
        return None
    hidden = state.backend.xp.zeros(state.gaps.shape, bool)
    hidden[tuple(map(state.backend.to_device, (trial.rows, trial.columns)))] = True
    longest = longest_runs(order, state.gaps, hidden, np.full(state.layout.n_columns, -1.0))
    return Yardstick(_range_factors(trial, fills), longest)


def _range_factors(trial: Trial, fills: np.ndarray) -> np.ndarray:
    state, whole, p = trial.state, trial.training.whole, trial.state.layout.n_columns
    assert whole is not None and state.order is not None and state.order.keys.times is not None
    times, groups = np.nan_to_num(state.order.keys.times), state.order.keys.groups
    # Where there are few distinct times, as in a short panel, the groups are the units instead.
    keys = times if len(np.unique(times)) >= len(np.unique(groups)) else groups
    units = np.searchsorted(np.sort(keys), keys[trial.rows]) * _STRETCHES // len(keys)

    losses = trial.losses(fills)
    means = trial.by_column(losses)
    deviations = trial.weights * (losses - means[trial.columns])
    by_unit = np.bincount(trial.columns * _STRETCHES + units, deviations, p * _STRETCHES)
    total_loss = np.bincount(trial.columns, trial.weights * losses, p)
    relative_variance = (by_unit.reshape(p, -1) ** 2).sum(axis=1) / np.maximum(
        total_loss**2, 1e-300
    )

    n_hidden = np.bincount(trial.columns, trial.weights > 0, p)
    n_gaps = np.where(whole.state.has_gaps, whole.state.gap_counts, np.inf)
    # A handful of cells understates the variance, so that of normal misses is the least.
    relative_variance = np.maximum(relative_variance, 2 / np.maximum(n_hidden, 1))
    log_error = np.sqrt(relative_variance * (1 + n_hidden / n_gaps))
    # The root of a mean squared error has half its relative error.
    return np.exp(_STANDARD_ERRORS * log_error * np.where(state.layout.n_levels > 0, 1, 0.5))

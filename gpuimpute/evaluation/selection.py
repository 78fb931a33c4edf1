"""Rank candidates that were scored on the same resamples, and test the differences."""

import math

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from gpuimpute.evaluation.results import SIGNIFICANCE, AccuracyEstimate, ModelSelection


def corrected_t_test(differences: np.ndarray, test_to_train: float) -> tuple[float, float]:
    """Nadeau and Bengio's resampled t-test: the two-sided p-value, and half the 95% interval.

    Training sets overlap, so the variance of the mean of the (J,) `differences` is taken as
    1 / J + `test_to_train` times theirs, and does not vanish as resamples are added.
    """
    count, mean = len(differences), float(differences.mean())
    error = math.sqrt((1 / count + test_to_train) * differences.var(ddof=1))
    if error == 0:
        return float(mean == 0), 0.0
    p_value = 2 * stdtr(count - 1, -abs(mean) / error)
    return float(p_value), float(stdtrit(count - 1, 1 - SIGNIFICANCE / 2)) * error


def _shortfall(result: AccuracyEstimate) -> float:
    """A number that is lowest for the best result."""
    if math.isnan(result.score):
        return math.inf
    if result.scoring == "calibration_slope":
        return abs(result.score - 1)
    return -result.score if result.greater_is_better else result.score


def rank(results: dict[str, AccuracyEstimate], test_to_train: float | None) -> ModelSelection:
    """Order the results, best first. Without a ratio of sizes there is no test."""
    results = dict(sorted(results.items(), key=lambda item: _shortfall(item[1])))
    best = next(iter(results.values()))
    differences = pd.DataFrame({name: one.scores - best.scores for name, one in results.items()})
    comparable = differences.dropna()
    # A test of the difference between two slopes would not say which lies nearer to 1.
    if len(comparable) < 2 or len(results) < 2 or best.scoring == "calibration_slope":
        test_to_train = None

    rows = []
    for name, result in results.items():
        p_value = half = centre = math.nan
        if test_to_train is not None and result is not best:
            p_value, half = corrected_t_test(comparable[name].to_numpy(), test_to_train)
            centre = comparable[name].mean()
        rows.append(
            {
                "rank": 1 + sum(_shortfall(one) < _shortfall(result) for one in results.values()),
                "score": result.score,
                "low": result.interval[0],
                "high": result.interval[1],
                "difference": result.score - best.score,
                "difference_low": centre - half,
                "difference_high": centre + half,
                "p_value": p_value,
            }
        )
    ranking = pd.DataFrame(rows, index=pd.Index(list(results), name="model"))
    test = None if test_to_train is None else "corrected resampled t-test"
    return ModelSelection(results, ranking, differences, test)

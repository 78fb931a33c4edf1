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


def rank(results: dict[str, AccuracyEstimate], test_to_train: float | None) -> ModelSelection:
    """Order the results, first come first among equals. No ratio of sizes means no test."""
    sign = -1 if next(iter(results.values())).greater_is_better else 1
    results = dict(sorted(results.items(), key=lambda item: sign * item[1].score))
    best = next(iter(results.values()))
    differences = {name: result.scores - best.scores for name, result in results.items()}
    defined = ~np.isnan(best.scores)
    if defined.sum() < 2 or len(results) < 2:
        test_to_train = None

    rows = []
    for name, result in results.items():
        p_value = half = centre = math.nan
        if test_to_train is not None and result is not best:
            p_value, half = corrected_t_test(differences[name][defined], test_to_train)
            centre = differences[name][defined].mean()
        rows.append(
            {
                "rank": 1 + sum(sign * one.score < sign * result.score for one in results.values()),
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
    return ModelSelection(results, ranking, pd.DataFrame(differences), test)

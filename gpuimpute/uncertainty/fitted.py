"""What `pool` reads from fitted statsmodels and lifelines models. Neither package is imported."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gpuimpute.errors import InputError


class Coefficients(NamedTuple):
    estimates: pd.Series
    covariance: pd.DataFrame
    df: float | None  # that the analysis would have with no gaps


def read_models(fits: Sequence[Any]) -> list[Coefficients]:
    """Return the coefficients of one model fitted to each completed table."""
    found = [_read(fit) for fit in fits]
    if len({id(fit) for fit in fits}) < len(fits):
        # A lifelines `fit` returns the fitter itself, and each call overwrites the last.
        raise InputError(
            f"the same {type(fits[0]).__name__} is in the list more than once, and holds only its "
            "last fit; make a new one for each table"
        )
    return found


def _read(fit: Any) -> Coefficients:
    if hasattr(fit, "cov_params"):
        return _from_statsmodels(fit)
    if hasattr(fit, "variance_matrix_") and hasattr(fit, "params_"):
        return _from_lifelines(fit)
    raise InputError(
        f"a {type(fit).__name__} is not a fitted statsmodels or lifelines model with standard "
        "errors; pass what fit() returns for each table, or pool(estimates, variances)"
    )


def _from_statsmodels(fit: Any) -> Coefficients:
    # A mixed model's variance components are scaled, and far from normal, so they are left out.
    estimates, covariance = getattr(fit, "fe_params", fit.params), fit.cov_params()
    values = np.ravel(estimates, order="F")  # a multinomial model has a column for each outcome
    k = len(values)
    names = covariance.index if isinstance(covariance, pd.DataFrame) else fit.model.exog_names
    if names is None or len(names) < k:
        names = range(k)
    df = getattr(fit, "df_resid_inference", None) or getattr(fit, "df_resid", None)
    if hasattr(fit, "baseline_cumulative_hazard"):
        df = max(np.count_nonzero(fit.model.status) - k, 1)
    return _labelled(values, np.asarray(covariance)[:k, :k], list(names)[:k], df)


def _from_lifelines(fit: Any) -> Coefficients:
    estimates = fit.params_
    # A survival model learns from its events, not from its rows.
    df = max(np.count_nonzero(fit.event_observed) - len(estimates), 1)
    return _labelled(estimates.to_numpy(), np.asarray(fit.variance_matrix_), estimates.index, df)


def _labelled(values: np.ndarray, covariance: np.ndarray, names: Any, df: Any) -> Coefficients:
    index = pd.Index(list(names), tupleize_cols=False)
    return Coefficients(
        pd.Series(values, index),
        pd.DataFrame(covariance, index, index),
        None if df is None else float(df),
    )

"""Read the coefficients of fitted statsmodels and lifelines models, for `pool`.

The standard errors are always those of the model's own summary, whether plain, robust or
clustered. Neither package is imported: models are recognised by their attributes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gpuimpute.errors import InputError


class Coefficients(NamedTuple):
    """What one fit contributes to Rubin's rules."""

    estimates: pd.Series
    variances: pd.Series  # the squares of the model's own standard errors
    covariance: pd.DataFrame | None  # None if the model keeps none that agrees with `variances`
    df: float | None  # the degrees of freedom that the analysis would have with no gaps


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
    if hasattr(fit, "cov_params") and hasattr(fit, "bse"):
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
    n_terms = np.size(estimates)
    names = covariance.index if isinstance(covariance, pd.DataFrame) else fit.model.exog_names
    if names is None or len(names) < n_terms:
        names = range(n_terms)
    covariance = np.asarray(covariance)[:n_terms, :n_terms]

    # A model with several equations has a column of estimates for each. The covariance of a
    # multinomial model lists them column by column, and that of a vector autoregression row by row.
    order: Any = "C" if _agree(np.ravel(fit.bse, "C")[:n_terms], covariance) else "F"
    errors = np.ravel(fit.bse, order)[:n_terms]

    df = getattr(fit, "df_resid_inference", None) or getattr(fit, "df_resid", None)
    if hasattr(fit, "baseline_cumulative_hazard"):
        df = _survival_df(fit.model.status, n_terms)
    return _labelled(np.ravel(estimates, order), errors, covariance, list(names)[:n_terms], df)


def _from_lifelines(fit: Any) -> Coefficients:
    # With `robust` or `cluster_col`, the summary has sandwich errors, while `variance_matrix_`
    # stays the inverse of the information.
    summary = fit.summary
    estimates, errors = summary["coef"].to_numpy(), summary["se(coef)"].to_numpy()
    df = _survival_df(fit.event_observed, len(summary))
    return _labelled(estimates, errors, np.asarray(fit.variance_matrix_), summary.index, df)


def _survival_df(events: Any, n_terms: int) -> int:
    """A survival model learns from its events, not from its rows."""
    return max(int(np.count_nonzero(events)) - n_terms, 1)


def _agree(errors: np.ndarray, covariance: np.ndarray) -> bool:
    return np.allclose(errors**2, np.diag(covariance), rtol=1e-8, atol=0)


def _labelled(
    estimates: np.ndarray, errors: np.ndarray, covariance: np.ndarray, names: Any, df: Any
) -> Coefficients:
    index = pd.Index(list(names), tupleize_cols=False)
    return Coefficients(
        pd.Series(estimates, index),
        pd.Series(errors**2, index),
        pd.DataFrame(covariance, index, index) if _agree(errors, covariance) else None,
        None if df is None else float(df),
    )

"""Rubin's rules: one estimate, with its uncertainty, from the analyses of m completed tables."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from gpuimpute.errors import InputError
from gpuimpute.parameters import checking_options
from gpuimpute.tags import stored

# Keeps the degrees of freedom finite when all m estimates agree. R's mice uses the same floor.
_LEAST_SHARE_BETWEEN = 1e-4


@stored("pooled")
@dataclass(frozen=True, repr=False)
class Pooled:
    """What `pool` returns: floats for one quantity, arrays of shape (k,) for k of them.

    Attributes
    ----------
    estimate : the mean of the m estimates.
    stderr : its standard error, from the variance within and between the tables.
    df : Barnard-Rubin degrees of freedom.
    fmi : the fraction of missing information.
    interval : (low, high), from Student's t with `df` degrees of freedom.
    confidence : the level of `interval`.
    names : the quantities' labels, when the estimates came as pandas Series.
    """

    estimate: Any
    stderr: Any
    df: Any
    fmi: Any
    interval: tuple[Any, Any]
    confidence: float
    names: tuple[Any, ...] | None = None

    def to_frame(self) -> pd.DataFrame:
        """Return a table with a row for each quantity."""
        low, high = self.interval
        columns = {"estimate": self.estimate, "stderr": self.stderr, "low": low, "high": high}
        columns |= {"df": self.df, "fmi": self.fmi}
        return pd.DataFrame(
            {name: np.atleast_1d(values) for name, values in columns.items()},
            index=None if self.names is None else list(self.names),
        )

    def __repr__(self) -> str:
        table = self.to_frame().to_string(float_format="{:.4g}".format)
        return f"Pooled by Rubin's rules, with {100 * self.confidence:g}% intervals\n{table}"


@checking_options
def pool(
    estimates: ArrayLike,
    variances: ArrayLike,
    df_complete: float | None = None,
    *,
    confidence: float = 0.95,
) -> Pooled:
    """Combine the analyses of m completed tables by Rubin's rules.

    Parameters
    ----------
    estimates : array-like of shape (m,) or (m, k)
        One estimate, or one vector of k, from each table. Series are matched by label.
    variances : array-like of shape (m,), (m, k) or (m, k, k)
        The squared standard errors. Of covariance matrices, the diagonals are used.
    df_complete : float, optional
        The degrees of freedom that the analysis would have with no gaps: rows minus
        parameters. None assumes a large sample.
    confidence : float, default 0.95
        The level of the interval.

    Returns
    -------
    Pooled
    """
    names = _labels(estimates)
    values = _as_numbers(estimates, names, "estimates")
    spreads = _as_numbers(variances, names, "variances")
    if values.ndim == 2 and spreads.shape == (*values.shape, values.shape[1]):
        spreads = np.diagonal(spreads, axis1=1, axis2=2)
    _check(values, spreads, df_complete, confidence)

    m = len(values)
    estimate = values.mean(axis=0)
    between = (1 + 1 / m) * values.var(axis=0, ddof=1)
    total = spreads.mean(axis=0) + between
    share = np.divide(between, total, out=np.zeros_like(total), where=total > 0)
    floored = np.maximum(share, _LEAST_SHARE_BETWEEN)
    df = (m - 1) / floored**2
    if df_complete is not None and np.isfinite(df_complete):
        df_observed = (df_complete + 1) / (df_complete + 3) * df_complete * (1 - floored)
        df = df * df_observed / (df + df_observed)
    fmi = share + (1 - share) * 2 / (df + 3)
    stderr = np.sqrt(total)
    # No variance within the tables leaves no degrees of freedom, and so no bound.
    margin = np.where(df > 0, stats.t.ppf((1 + confidence) / 2, df), np.inf) * stderr

    plain: Any = float if values.ndim == 1 else np.asarray
    interval = (plain(estimate - margin), plain(estimate + margin))
    return Pooled(
        plain(estimate), plain(stderr), plain(df), plain(fmi), interval, confidence, names
    )


def _labels(estimates: Any) -> tuple[Any, ...] | None:
    if isinstance(estimates, pd.DataFrame):
        return tuple(estimates.columns)
    if isinstance(estimates, list | tuple) and estimates and isinstance(estimates[0], pd.Series):
        return tuple(estimates[0].index)
    return None


def _as_numbers(given: Any, names: tuple[Any, ...] | None, parameter: str) -> np.ndarray:
    if names is not None and isinstance(given, list | tuple):
        given = [_in_order(item, names, parameter) for item in given]
    elif names is not None and isinstance(given, pd.DataFrame):
        given = [_in_order(row, names, parameter) for _, row in given.iterrows()]
    try:
        numbers = np.asarray(given, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{parameter} must be a list with a number, or a vector of the same length, "
            f"from each table: {error}"
        ) from error
    if not np.isfinite(numbers).all():
        raise InputError(f"{parameter} holds a missing or infinite value; check each table's fit")
    return numbers


def _in_order(item: Any, names: tuple[Any, ...], parameter: str) -> Any:
    if not isinstance(item, pd.Series | pd.DataFrame) or tuple(item.index) == names:
        return item
    if len(item) != len(names) or set(item.index) != set(names):
        raise InputError(
            f"{parameter} has the labels {list(item.index)} for one table, but the first "
            f"estimates have {list(names)}; fit the same model to every table"
        )
    order = list(names)
    return item.loc[order] if item.ndim == 1 else item.loc[order, order]


def _check(values: np.ndarray, spreads: np.ndarray, df_complete: Any, confidence: Any) -> None:
    if values.ndim not in (1, 2) or len(values) < 2:
        raise InputError(
            f"estimates has shape {values.shape}; pass (m,) or (m, k), from m >= 2 tables"
        )
    if spreads.shape != values.shape:
        raise InputError(
            f"variances has shape {spreads.shape} but estimates has {values.shape}; "
            "pass one squared standard error for each estimate"
        )
    if (spreads < 0).any():
        raise InputError(f"variances holds {spreads.min():g}; pass squared standard errors")
    if df_complete is not None and not (isinstance(df_complete, Real) and float(df_complete) > 0):
        raise InputError(
            f"df_complete={df_complete!r} must be a positive number (rows minus parameters) or None"
        )
    if not (isinstance(confidence, Real) and 0 < float(confidence) < 1):
        raise InputError(f"confidence={confidence!r} must lie between 0 and 1, such as 0.95")

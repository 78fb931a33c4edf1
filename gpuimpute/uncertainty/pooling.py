"""Rubin's rules: one estimate, with its uncertainty, from the analyses of m completed tables.

The estimate is the mean of the m estimates. Its variance is T = U + (1 + 1/m) B, where U is the
mean of their variances and B is the variance between them. The share of T that is due to the gaps
is lambda = (1 + 1/m) B / T. The degrees of freedom are Barnard and Rubin's.
"""

import math
import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from gpuimpute.display import html_summary
from gpuimpute.errors import InputError
from gpuimpute.parameters import checking_options
from gpuimpute.progress import warn_caller
from gpuimpute.tags import stored
from gpuimpute.uncertainty.coefficients import read_models

# Another set of m tables would move a standard error by about lambda / sqrt(2 (m - 1)) of itself.
# `pool` warns above the first of these shares, and advises the m that would reach the second.
_UNSTABLE_STDERR, _STABLE_STDERR = 0.1, 0.05
# D1 on k terms has k (m - 1) degrees of freedom between the tables. Up to this many, its
# denominator's degrees of freedom rest on a rough formula, and the test loses much of its power.
_FEW_BETWEEN_DF = 4
_MOST_SHOWN = 20  # A repr shows this many terms, and `to_frame` has them all.


class JointTest(NamedTuple):
    """The test that several terms are all 0: an F `statistic` on `df`, and its `p_value`."""

    statistic: float
    p_value: float
    df: tuple[int, float]
    terms: tuple[Hashable, ...]

    def __repr__(self) -> str:
        return f"{self._title()}\n{self._result()}"

    def _repr_html_(self) -> str:
        return html_summary(self._title(), notes=[self._result()])

    def _title(self) -> str:
        shown = ", ".join(map(str, self.terms[:_MOST_SHOWN]))
        more = ", ..." if len(self.terms) > _MOST_SHOWN else ""
        return f"Pooled test (D1) that these terms are all 0: {shown}{more}"

    def _result(self) -> str:
        return (
            f"F = {self.statistic:.4g} on {self.df[0]} and {self.df[1]:.4g} degrees of freedom, "
            f"p = {self.p_value:.3g}"
        )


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
    mc_error : the Monte Carlo error of `estimate`, which more tables would shrink.
    p_value : two-sided, against a true value of 0.
    confidence : the level of `interval`.
    names : the quantities' labels, when they came from models or pandas Series.
    estimates : ndarray of shape (m, k), each table's own.
    within : ndarray of shape (k, k), their mean covariance; None if only variances are known.
    df_complete : the degrees of freedom with no gaps; None for a large sample.
    """

    estimate: Any
    stderr: Any
    df: Any
    fmi: Any
    interval: tuple[Any, Any]
    confidence: float
    names: tuple[Any, ...] | None = None
    estimates: np.ndarray | None = field(default=None, compare=False)
    within: np.ndarray | None = field(default=None, compare=False)
    df_complete: float | None = None

    @property
    def p_value(self) -> Any:
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = np.abs(np.divide(self.estimate, self.stderr))
        found = np.where(np.greater(self.df, 0), 2 * stats.t.sf(ratio, self.df), 1.0)
        return found if found.ndim else float(found)

    @property
    def mc_error(self) -> Any:
        """The standard deviation of `estimate` over repeated imputations: sqrt(B / m)."""
        if self.estimates is None:  # The first release did not keep them.
            return self.stderr * np.nan
        errors = self.estimates.std(axis=0, ddof=1) / np.sqrt(len(self.estimates))
        return errors if np.ndim(self.estimate) else float(errors[0])

    def to_frame(self, *, exponentiate: bool = False, mc_error: bool = False) -> pd.DataFrame:
        """Return a table with a row for each quantity.

        Parameters
        ----------
        exponentiate : bool, default False
            Give `estimate`, `low` and `high` as odds, hazard or rate ratios. `stderr` stays that
            of the logarithm.
        mc_error : bool, default False
            Add the Monte Carlo error, on the scale of `stderr`.
        """
        with np.errstate(over="ignore"):
            estimate, low, high = (
                np.exp(value) if exponentiate else value
                for value in (self.estimate, *self.interval)
            )
        columns = {"estimate": estimate, "stderr": self.stderr, "low": low, "high": high}
        columns |= {"df": self.df, "fmi": self.fmi, "p_value": self.p_value}
        if mc_error:
            columns["mc_error"] = self.mc_error
        return pd.DataFrame(
            {name: np.atleast_1d(values) for name, values in columns.items()},
            index=None if self.names is None else pd.Index(list(self.names)),
        )

    def test(self, terms: Hashable | Iterable[Hashable]) -> JointTest:
        """Test that several terms are all 0, by the pooled Wald test D1.

        With their mean estimates q, and covariances U within and B between the m tables,
        F = q' U^-1 q / (k (1 + r)), where r = (1 + 1/m) trace(B U^-1) / k.

        Parameters
        ----------
        terms : label or list of labels
            Rows of `to_frame()`. A factor's name, such as "stage", stands for all its levels.

        Returns
        -------
        JointTest
            With `statistic`, `p_value`, `df` and `terms`.
        """
        if self.within is None or self.estimates is None:
            raise InputError(
                "a joint test needs covariances; pool fitted models, or pass a covariance matrix "
                "from each table as variances. lifelines keeps none for robust or clustered "
                "errors, but statsmodels' phreg does"
            )
        names = self.names or tuple(range(len(self.within)))
        chosen = _find_terms(terms, names)
        m, k = len(self.estimates), len(chosen)
        estimates, within = self.estimates[:, chosen], self.within[np.ix_(chosen, chosen)]
        scale = np.sqrt(np.diag(within))
        if not scale.all() or np.linalg.matrix_rank(within / np.outer(scale, scale)) < k:
            raise InputError(f"the terms {terms!r} are collinear; leave one out of the model")
        if k * (m - 1) <= _FEW_BETWEEN_DF:
            warn_caller(
                f"{m} tables are too few for a reliable test of {k} term{'s' * (k > 1)}. Draw at "
                f"least {_FEW_BETWEEN_DF // k + 2}, and better 20 or more"
            )
        mean, between = estimates.mean(axis=0), np.atleast_2d(np.cov(estimates.T))
        increase = (1 + 1 / m) * np.trace(np.linalg.solve(within, between)) / k
        statistic = float(mean @ np.linalg.solve(within, mean) / (k * (1 + increase)))
        df = _joint_df(k, m, increase, self.df_complete)
        tail = stats.f.sf(statistic, k, df) if df < np.inf else stats.chi2.sf(k * statistic, k)
        return JointTest(statistic, float(tail), (k, df), tuple(names[at] for at in chosen))

    def __repr__(self) -> str:
        frame = self.to_frame(mc_error=True)
        table = frame.to_string(float_format="{:.4g}".format, max_rows=_MOST_SHOWN)
        return f"{self._title()}\n{table}"

    def _repr_html_(self) -> str:
        return html_summary(self._title(), self.to_frame(mc_error=True))

    def _title(self) -> str:
        tables = "" if self.estimates is None else f" from {len(self.estimates)} tables"
        return f"Pooled{tables} by Rubin's rules, with {100 * self.confidence:g}% intervals"


@checking_options
def pool(
    estimates: ArrayLike | Iterable[Any],
    variances: Any = None,
    df_complete: float | None = None,
    *,
    confidence: float = 0.95,
) -> Pooled:
    """Combine the analyses of m completed tables by Rubin's rules.

    Parameters
    ----------
    estimates : list of fitted models, or array-like of shape (m,) or (m, k)
        A statsmodels or lifelines model fitted to each table. Otherwise one estimate, or one
        vector of k, from each table. Series are matched by label.
    variances : array-like of shape (m,), (m, k) or (m, k, k), optional
        The squared standard errors, or covariance matrices. Models bring their own.
    df_complete : float, optional
        The degrees of freedom that the analysis would have with no gaps: rows minus
        parameters. By default the models' own; for plain estimates, a large sample is assumed.
    confidence : float, default 0.95
        The level of the interval.

    Returns
    -------
    Pooled
        With `to_frame()` for a table of the terms, and `test(terms)` for a joint test.

    Warns
    -----
    GpuImputeWarning
        If so much information is missing that m tables leave the standard errors unstable.

    Examples
    --------
    >>> import gpuimpute as gi
    >>> pooled = gi.pool([0.52, 0.47, 0.61], [0.041, 0.038, 0.052], df_complete=98)
    >>> pooled.to_frame(exponentiate=True)[["estimate", "low", "high", "p_value"]].round(3)
       estimate    low   high  p_value
    0     1.705  1.085  2.677    0.022
    """
    if variances is None:
        if not isinstance(estimates, Iterable):
            raise InputError("pass a list with the same model fitted to each completed table")
        models = read_models(list(estimates))
        has_covariances = all(one.covariance is not None for one in models)
        estimates = [one.estimates for one in models]
        variances = [one.covariance if has_covariances else one.variances for one in models]
        if df_complete is None and models:
            df_complete = models[0].df  # as mice does; the tables' numbers of events can differ
    names = _labels(estimates)
    values = _as_numbers(estimates, names, "estimates")
    spreads, within = _as_numbers(variances, names, "variances"), None
    if values.ndim == 2 and spreads.shape == (*values.shape, values.shape[1]):
        spreads, within = np.diagonal(spreads, axis1=1, axis2=2), spreads.mean(axis=0)
    _check(values, spreads, df_complete, confidence)
    df_complete = None if df_complete == np.inf else df_complete

    m = len(values)
    estimate = values.mean(axis=0)
    between = (1 + 1 / m) * values.var(axis=0, ddof=1)
    total = spreads.mean(axis=0) + between
    share = np.divide(between, total, out=np.zeros_like(total), where=total > 0)
    with np.errstate(divide="ignore"):
        # Barnard and Rubin: the harmonic sum of what the m tables allow, and what the rows do.
        by_rows = np.inf if df_complete is None else _adjusted(df_complete) * (1 - share)
        df = 1 / (share**2 / (m - 1) + 1 / by_rows)
    fmi = share + (1 - share) * 2 / (df + 3)
    stderr = np.sqrt(total)
    # No variance within the tables leaves no degrees of freedom, and so no bound.
    margin = np.where(df > 0, stats.t.ppf((1 + confidence) / 2, df), np.inf) * stderr

    _warn_of_few_tables(m, np.atleast_1d(share), np.atleast_1d(fmi), names)

    plain: Any = float if values.ndim == 1 else np.asarray
    return Pooled(
        estimate=plain(estimate),
        stderr=plain(stderr),
        df=plain(df),
        fmi=plain(fmi),
        interval=(plain(estimate - margin), plain(estimate + margin)),
        confidence=confidence,
        names=names,
        estimates=values.reshape(m, -1),
        within=within,
        df_complete=df_complete,
    )


def _warn_of_few_tables(
    m: int, shares: np.ndarray, fmi: np.ndarray, names: tuple[Any, ...] | None
) -> None:
    """`shares` holds each quantity's lambda."""
    if shares.max(initial=0) / math.sqrt(2 * (m - 1)) <= _UNSTABLE_STDERR:
        return
    worst = int(shares.argmax())
    enough = 1 + math.ceil((shares[worst] / _STABLE_STDERR) ** 2 / 2)
    about = "" if names is None else f" about {names[worst]!r}"
    warn_caller(
        f"{m} tables are too few when {fmi[worst]:.0%} of the information{about} is missing (fmi): "
        f"other draws would change its standard error by more than {_UNSTABLE_STDERR:.0%}. Draw "
        f"about m={enough}"
    )


def _adjusted(df_complete: float) -> float:
    """Barnard and Rubin's degrees of freedom for a table in which nothing is missing."""
    return (df_complete + 1) / (df_complete + 3) * df_complete


def _joint_df(k: int, m: int, increase: np.float64, df_complete: float | None) -> float:
    """D1's second degrees of freedom: Reiter's (2007) where they exist, else Li's (1991).

    `increase` is the r of `Pooled.test`. It is a NumPy float so that a division by zero gives
    infinity. That yields the formulas' limits: Reiter's is 4 at t = 4, and Li's is unbounded when
    the tables agree.
    """
    t = k * (m - 1)
    limit = np.inf if df_complete is None else _adjusted(df_complete)
    with np.errstate(divide="ignore"):
        if df_complete is not None and t >= 4 and increase > 0:
            # The letters are those of Reiter's equations 1 and 2.
            a = increase * t / (t - 2)
            c1, c2 = limit - 2 * (1 + a), limit - 4 * (1 + a)
            if c2 > 0:
                terms = c1 / ((1 + a) ** 2 * c2) + (8 * c1 / c2**2 + 4 / c2) / (1 + a)
                terms += 4 / (c1 * c2) + 16 * c1 / c2**3 + 8 / c2**2
                return float(4 + 1 / (1 / c2 + a**2 * terms / (t - 4)))
        if t > 4:
            large_sample_df = 4 + (t - 4) * (1 + (1 - 2 / t) / increase) ** 2
        else:
            large_sample_df = t * (1 + 1 / k) * (1 + 1 / increase) ** 2 / 2
    # Li's formulas assume a large sample, so they are capped at what the rows allow.
    return float(min(large_sample_df, limit / (1 + increase)))


def _find_terms(terms: Any, names: tuple[Hashable, ...]) -> list[int]:
    """Return the positions in `names` of the `terms`, or of their levels if they are factors."""
    single = isinstance(terms, str) or not isinstance(terms, Iterable)
    single = single or (isinstance(terms, tuple) and terms in names)
    chosen: list[int] = []
    for term in [terms] if single else terms:
        found = [at for at, name in enumerate(names) if name == term]
        found = found or [at for at, name in enumerate(names) if _is_level(name, term)]
        if not found:
            raise InputError(f"there is no term {term!r}; the terms are {list(names)}")
        chosen += found
    if not chosen:
        raise InputError(f"name the terms to test, from {list(names)}")
    return list(dict.fromkeys(chosen))


def _is_level(name: Hashable, factor: Hashable) -> bool:
    """Formulas name a factor's terms `stage[T.2]` or `C(stage)[T.2]`, and interactions `a:b`."""
    if isinstance(name, tuple):  # (outcome, term), in a model with several equations
        return name[-1] == factor or _is_level(name[-1], factor)
    word = re.escape(str(factor))
    return bool(re.fullmatch(rf"({word}|C\({word}(,[^:]*)?\))\[((?!\]:).)*\]", str(name)))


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
    """Put one table's Series, or covariance frame, in the order of the first table's labels."""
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

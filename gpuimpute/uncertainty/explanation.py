"""Fill a table and explain its fills in one call. `imputation/explaining/` does the work."""

from __future__ import annotations

from typing import Any

from gpuimpute.imputation.engines import make_engine
from gpuimpute.imputation.explaining.explanation import Explanation
from gpuimpute.table import TableLike

__all__ = ["Explanation", "explain_fills"]


def explain_fills(X: TableLike, *, method: str = "auto", **options: Any) -> Explanation:
    """Fill `X` as `impute` does with the same arguments, and answer questions about each fill.

    Parameters
    ----------
    X : table
    method : "auto", "proximity", "columnwise" or "rough"
    **options
        As for `impute`, with `group`, `time` and `rules` among them.

    Returns
    -------
    Explanation
        It has the filled `table`, and `intervals`, `probabilities` and `donors`.

    Examples
    --------
    >>> import gpuimpute as gi
    >>> gi.explain_fills([[1.5, 10.0], [2.5, None], [3.5, 30.0]]).intervals()[["low", "high"]]
        low  high
    0  10.0  30.0
    """
    return make_engine(method, **options).fit_explain(X)

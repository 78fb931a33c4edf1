"""One call that fills a table."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from gpuimpute.imputation.imputers import (
    make_imputer,
)


def impute(X: Any, *, target: Any = None, method: str = "auto", **options: Any) -> Any:
    """Return a copy of `X`, in the same container, with its gaps filled.

    Parameters
    ----------
    X : table
        NumPy, CuPy, pandas, Polars, Arrow, cuDF or Dask. A Dask DataFrame is returned lazily.
    target : column, optional
        The column that holds a label. It informs the fills, and its own gaps are filled.
    method : "auto", "proximity", "columnwise" or "rough"
    **options
        Parameters of the method's imputer, such as `categorical`, `device` or `random_state`.
    """
    if type(X).__module__.startswith("dask"):
        scale = import_module("gpuimpute.jobs")
        return scale.impute_dask(X, target=target, method=method, **options)
    return make_imputer(method, target=target, **options).fit_fill(X, keep_model=False).table

"""One call that fills a table."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from gpuimpute.errors import InputError
from gpuimpute.imputation.base import Imputer
from gpuimpute.imputation.imputers import (
    AutoImputer,
    ColumnwiseImputer,
    ProximityImputer,
    RoughImputer,
)
from gpuimpute.parameters import check_choice, check_options

METHODS: dict[str, type[Imputer]] = {
    "auto": AutoImputer,
    "proximity": ProximityImputer,
    "columnwise": ColumnwiseImputer,
    "rough": RoughImputer,
}


def make_imputer(method: str = "auto", **options: Any) -> Imputer:
    """Return the imputer of a method. Every method takes ``forest="auto"`` or ``"native"``."""
    imputer = METHODS[check_choice("method", method, *METHODS)]()
    known = imputer.get_params()
    if "forest" not in known:
        forest = check_choice("forest", options.pop("forest", "auto"), "auto", "cuml", "native")
        if forest == "cuml":
            raise InputError(
                f"forest='cuml' needs method='auto' or 'proximity'; method={method!r} grows no "
                "proximity forest"
            )
    check_options(f"method={method!r}", options, known)
    return imputer.set_params(**options)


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
        scale = import_module("gpuimpute.scale")
        return scale.impute_dask(X, target=target, method=method, **options)
    return make_imputer(method, target=target, **options).fit_fill(X, keep_model=False).table

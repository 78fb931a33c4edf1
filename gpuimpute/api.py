"""Fill a table in one call, or open a stored imputer."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from gpuimpute.imputation.base import Engine
from gpuimpute.imputation.engines import make_engine
from gpuimpute.imputation.saving import load_imputer
from gpuimpute.jobs import impute_dask
from gpuimpute.parameters import checking_options
from gpuimpute.table import Columns, TableLike
from gpuimpute.table.containers import is_dask

if TYPE_CHECKING:
    from gpuimpute.imputation.transformer import Imputer


def impute(
    X: TableLike, *, target: Columns = None, method: str = "auto", **options: Any
) -> TableLike:
    """Return a copy of `X`, in the same container, with its gaps filled.

    Parameters
    ----------
    X : table
        NumPy, CuPy, pandas, Polars, Arrow, cuDF or Dask. A Dask DataFrame is returned lazily.
    target : column, optional
        The column that holds a label. It informs the fills, and its own gaps are filled.
    method : "auto", "proximity", "columnwise" or "rough"
    **options
        Parameters of the method's imputer, such as `effort`, `device` or `random_state`.

    Returns
    -------
    table

    Examples
    --------
    >>> import gpuimpute as gi
    >>> gi.impute([[1.5, 10.0], [2.5, None], [3.5, 30.0]], method="rough")[1].tolist()
    [2.5, 20.0]
    """
    if is_dask(X):
        return impute_dask(X, target=target, method=method, **options)
    engine = make_engine(method, target=target, **options)
    engine._states_errors = False
    return engine.fit_fill(X, keep_model=False).table


@checking_options
def load(
    path: str | os.PathLike[str],
    *,
    device: str = "auto",
    n_jobs: int | None = None,
    memory: int | str | None = None,
) -> Imputer:
    """Read an imputer that `save` wrote, whatever device it was fitted on.

    Parameters
    ----------
    path : path or URL
    device, n_jobs, memory
        How it is to run here. They change no fill.

    Raises
    ------
    InputError
        If the file is foreign, damaged, inconsistent or of a newer format. No code in it is run.

    Examples
    --------
    >>> import gpuimpute as gi
    >>> gi.RoughImputer().fit([[1.5], [3.5]]).save("memory://model.gpi")
    >>> gi.load("memory://model.gpi").transform([[None]]).tolist()
    [[2.5]]
    """
    return load_imputer(path).set_params(device=device, n_jobs=n_jobs, memory=memory)


def load_engine(path: str | os.PathLike[str], **computing: Any) -> Engine:
    """`load` for the command, which can do without scikit-learn."""
    return load_imputer(path, only_engine=True).set_params(**computing)

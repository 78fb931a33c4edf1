"""Each public imputer wraps an engine of `engines.py` as a scikit-learn transformer.

An imputer's parameters and its list of learners are those of its engine.
"""

from __future__ import annotations

from typing import Any

from gpuimpute.imputation.base import STORED_VERSION
from gpuimpute.imputation.docstrings import with_shared_docs
from gpuimpute.imputation.engines import (
    AutoEngine,
    ColumnwiseEngine,
    ProximityEngine,
    RoughEngine,
    make_engine,
)
from gpuimpute.imputation.transformer import Imputer
from gpuimpute.tags import stored


@stored("rough imputer", version=STORED_VERSION)
@with_shared_docs
class RoughImputer(Imputer, RoughEngine):
    """Fill each gap with its column's median, or its most frequent level.

    With `group` or `time`, a gap is filled from its group's values and its neighbours in time.

    Parameters
    ----------
    {roles}
    {fitting}
    {computing}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> import gpuimpute as gi
    >>> X = [[1.5, 10.0], [2.5, None], [3.5, 30.0], [4.5, 40.0]]
    >>> filled = gi.RoughImputer(random_state=0).fit_transform(X)
    >>> float(filled[1, 1])
    30.0
    """


@stored("columnwise imputer", version=STORED_VERSION)
@with_shared_docs
class ColumnwiseImputer(Imputer, ColumnwiseEngine):
    """Fill each column from the others, by a blend of linear models, boosted trees and a forest.

    Parameters
    ----------
    n_estimators : int
        The size of the forests. A column gets half as many trees with the effort "balanced", and
        3 times as many with "best". It gets none where they do not lower its error.
    max_iter : int
        The most passes of the forests. Only the effort "best" makes more than one, and they stop
        when the out-of-bag error stops falling.
    {roles}
    {fitting}
    {computing}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> import gpuimpute as gi
    >>> X = [[1.5, 10.0], [2.5, None], [3.5, 30.0], [4.5, 40.0]]
    >>> filled = gi.ColumnwiseImputer(random_state=0).fit_transform(X)
    >>> bool(10 <= filled[1, 1] <= 40)
    True
    """


@stored("auto imputer", version=STORED_VERSION)
@with_shared_docs
class AutoImputer(ColumnwiseImputer, AutoEngine):
    """Blend the column-wise fill, a proximity fill and the rough fix, as hidden cells favour.

    Parameters
    ----------
    n_estimators, max_iter : int
        As for `ColumnwiseImputer`. The proximity forest has twice as many trees as a column's.
    forest : "auto", "cuml" or "native"
        "cuml" grows the proximity forest with cuML's best splits. The others use random splits.
    {roles}
    {fitting}
    {computing}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> import gpuimpute as gi
    >>> X = [[1.5, 10.0], [2.5, None], [3.5, 30.0], [4.5, 40.0]]
    >>> filled = gi.AutoImputer(random_state=0).fit_transform(X)
    >>> bool(10 <= filled[1, 1] <= 40)
    True
    """


@stored("proximity imputer", version=STORED_VERSION)
@with_shared_docs
class ProximityImputer(Imputer, ProximityEngine):
    """Fill each gap from the rows that share most leaves with its row in one forest.

    Parameters
    ----------
    n_estimators : int
        Trees in the last pass. With early stopping, earlier passes use a quarter. The effort "fast"
        grows 0.3 times as many, and "best" 3 times as many.
    n_neighbors : int or None
        Donors for each gap. None takes them all.
    max_iter : int
        The most passes.
    early_stopping : bool
        Choose the number of passes on hidden cells. Otherwise make `max_iter` of them.
    synthetic : "marginal" or "hypercube"
        Without a label, the forest tells real rows from rows drawn from each column on its own, or
        uniformly from the columns' ranges.
    splitter : "random", "best" or None
        None is "random", or "best" with ``forest="cuml"``.
    min_samples_leaf : int or None
        None is 3 for random splits. For best splits it is 1, or 5 with a numeric label.
    forest : "auto", "cuml" or "native"
        "auto" takes cuML for best splits when RAPIDS and a GPU are there.
    {roles}
    {fitting}
    {computing}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> import gpuimpute as gi
    >>> X = [[1.5, 10.0], [2.5, None], [3.5, 30.0], [4.5, 40.0]]
    >>> filled = gi.ProximityImputer(random_state=0).fit_transform(X)
    >>> bool(10 <= filled[1, 1] <= 40)
    True
    """


METHODS: dict[str, type[Imputer]] = {
    "auto": AutoImputer,
    "proximity": ProximityImputer,
    "columnwise": ColumnwiseImputer,
    "rough": RoughImputer,
}


def make_imputer(method: str = "auto", **options: Any) -> Imputer:
    """Return the imputer of a method. It takes the options that `make_engine` takes."""
    parameters = make_engine(method, **options).get_params()
    return METHODS[method](**parameters)

"""The procedures of Breiman and Cutler, Liaw, and Ishioka (2014), with their published settings.

All grow bootstrap trees with best splits among sqrt(p) columns and leaves of 1 (p / 3 and 5 for a
numeric label), starting from the rough fix.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gpuimpute.errors import InputError
from gpuimpute.imputation.engines import RoughEngine, uses_cuml
from gpuimpute.imputation.methods import FittedMethod, without_trial
from gpuimpute.imputation.stages.proximity import PassesLearner, ProximitySettings
from gpuimpute.imputation.stages.rough import RoughLearner
from gpuimpute.imputation.training import Training
from gpuimpute.parameters import check_choice, check_count, check_options
from gpuimpute.proximity.fill import Rule
from gpuimpute.table import TableLike, as_label_table

_ALL_DONORS = ProximitySettings(
    Rule(n_neighbors=None, by_size=False, mean_vote=True), splitter="best"
)
_EVERY_ROW: dict[str, Any] = {"max_fit_rows": None}
_OPTIONS = sorted(RoughEngine().get_params())
_KEYS = ("group", "time", "look_ahead")  # no part of what was published
# The label is y, or there is none.
_FOREST_OPTIONS = [name for name in _OPTIONS if name not in ("target", "supervised", *_KEYS)] + [
    "forest"
]


class _Published(RoughEngine):
    def __init__(
        self,
        settings: ProximitySettings,
        n_estimators: int,
        max_iter: int,
        forest: str = "auto",
        **options: Any,
    ) -> None:
        super().__init__(**_EVERY_ROW | options)
        self.settings, self.forest = settings, forest
        self.n_estimators = check_count("n_estimators", n_estimators)
        self.max_iter = check_count("max_iter", max_iter)

    def _fit_method(self, training: Training) -> FittedMethod:
        """Passes from the rough fix, as published: there is no trial, and so no error."""
        lacking = "out-of-bag rows, which rf_impute needs" if self.settings.out_of_bag else None
        # cuML only on request: a preset gives the same fills on every machine.
        settings = replace(
            self.settings, cuml=uses_cuml(self.forest, training.backend, lacking, False)
        )
        passes = PassesLearner(settings, self.n_estimators, self.max_iter, False, self.n_estimators)
        stages = RoughLearner().fit(training) + passes.fit(training, self.max_iter)
        return without_trial(stages, training, "proximity", self.max_iter)

    def run(self, X: TableLike, y: TableLike = None) -> TableLike:
        return self.fit_fill(X, y, keep_model=False).table


def rough_fix(X: TableLike, **options: Any) -> TableLike:
    """Fill each gap with its column's median, or its most frequent level.

    Parameters
    ----------
    X : table
    **options
        Parameters of `RoughImputer`, such as `categorical`, `device` or `random_state`.

    Examples
    --------
    >>> import gpuimpute as gi
    >>> X = [[1.5, 10.0], [1.5, None], [3.5, 10.0], [4.5, 10.0]]
    >>> gi.rough_fix(X)[1].tolist()
    [1.5, 10.0]
    """
    check_options("rough_fix", options, [name for name in _OPTIONS if name not in _KEYS])
    return RoughEngine(**_EVERY_ROW | options).fit_fill(X, keep_model=False).table


def rf_impute(
    X: TableLike, y: TableLike, *, n_estimators: int = 300, max_iter: int = 5, **options: Any
) -> TableLike:
    """Fill `X` from all donors, weighted by out-of-bag proximity in a forest that predicts `y`.

    Parameters
    ----------
    X : table
    y : labels
        Classes or numbers, with no gaps.
    n_estimators, max_iter : int
        Trees in each pass, and the number of passes.
    **options
        Parameters of `RoughImputer`, such as `categorical`, `device` or `random_state`, and
        ``forest="cuml"`` to have cuML grow the trees.

    Examples
    --------
    >>> import gpuimpute as gi
    >>> X = [[1.5, 10.0], [1.5, None], [3.5, 10.0], [4.5, 10.0]]
    >>> gi.rf_impute(X, ["a", "a", "b", "b"])[1].tolist()
    [1.5, 10.0]
    """
    check_options("rf_impute", options, _FOREST_OPTIONS)
    if n_gaps := int(as_label_table(y).gap_counts().sum()):
        raise InputError(f"y has {n_gaps:,} gaps; rf_impute_semisupervised fills those too")
    settings = replace(_ALL_DONORS, out_of_bag=True)
    return _Published(settings, n_estimators, max_iter, supervised=True, **options).run(X, y)


def rf_impute_semisupervised(
    X: TableLike, y: TableLike, *, n_estimators: int = 500, max_iter: int = 1, **options: Any
) -> tuple[TableLike, TableLike]:
    """Return `X` filled by proximity, and `y` filled by a forest grown on the labelled rows.

    Parameters
    ----------
    X : table
    y : labels
        Classes or numbers, with gaps.
    n_estimators, max_iter : int
        Trees in each pass, and the number of passes.
    **options
        Parameters of `RoughImputer`, such as `categorical`, `device` or `random_state`, and
        ``forest="cuml"`` to have cuML grow the trees.

    Examples
    --------
    >>> import gpuimpute as gi
    >>> X = [[1.5, 10.0], [1.5, None], [3.5, 10.0], [4.5, 10.0]]
    >>> gi.rf_impute_semisupervised(X, ["a", None, "a", "a"])[1].tolist()
    ['a', 'a', 'a', 'a']
    """
    check_options("rf_impute_semisupervised", options, _FOREST_OPTIONS)
    imputer = _Published(_ALL_DONORS, n_estimators, max_iter, supervised=True, **options)
    return imputer.run(X, y), imputer.transduction_


def rf_impute_unsupervised(
    X: TableLike,
    *,
    n_estimators: int = 500,
    max_iter: int = 5,
    n_neighbors: int = 10,
    synthetic: str = "marginal",
    **options: Any,
) -> TableLike:
    """Fill `X` from the closest rows in a forest that tells real rows from synthetic ones.

    Parameters
    ----------
    X : table
    n_estimators, max_iter : int
        Trees in each pass, and the number of passes.
    n_neighbors : int
        Donors for each gap.
    synthetic : {"marginal", "hypercube"}
        Draw each column on its own, or uniformly from its range.
    **options
        Parameters of `RoughImputer`, such as `categorical`, `device` or `random_state`, and
        ``forest="cuml"`` to have cuML grow the trees.

    Examples
    --------
    >>> import gpuimpute as gi
    >>> X = [[1.5, 10.0], [1.5, None], [3.5, 10.0], [4.5, 10.0]]
    >>> gi.rf_impute_unsupervised(X)[1].tolist()
    [1.5, 10.0]
    """
    check_options("rf_impute_unsupervised", options, _FOREST_OPTIONS)
    settings = ProximitySettings(
        Rule(check_count("n_neighbors", n_neighbors), by_size=False),
        splitter="best",
        synthetic=check_choice("synthetic", synthetic, "marginal", "hypercube"),
    )
    return _Published(settings, n_estimators, max_iter, **options).run(X)

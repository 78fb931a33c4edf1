"""The procedures of Breiman and Cutler, Liaw, and Ishioka (2014), with their published settings.

All grow bootstrap trees with best splits among sqrt(p) columns and leaves of 1 (p / 3 and 5 for a
numeric label), starting from the rough fix. `options` are those that all imputers take, such as
`categorical`, `device`, `random_state` and `n_jobs`, and `forest`.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gpuimpute.errors import InputError
from gpuimpute.imputation.imputers import RoughImputer, uses_cuml
from gpuimpute.imputation.methods import Outcome, published_method
from gpuimpute.imputation.stages.base import Work
from gpuimpute.imputation.stages.proximity import Recipe
from gpuimpute.parameters import check_choice, check_count, check_options
from gpuimpute.proximity.fill import Rule
from gpuimpute.table import as_label_table

_ALL_DONORS = Recipe(Rule(n_neighbors=None, by_size=False, mean_vote=True), splitter="best")
_EVERY_ROW: dict[str, Any] = {"max_fit_rows": None}
_OPTIONS = list(RoughImputer().get_params())
# The label is y, or there is none.
_FOREST_OPTIONS = [name for name in _OPTIONS if name not in ("target", "supervised")] + ["forest"]


class _Published(RoughImputer):
    def __init__(
        self, recipe: Recipe, n_estimators: int, max_iter: int, forest: str = "auto", **options: Any
    ) -> None:
        super().__init__(**_EVERY_ROW | options)
        self.recipe, self.forest = recipe, forest
        self.n_estimators = check_count("n_estimators", n_estimators)
        self.max_iter = check_count("max_iter", max_iter)

    def _learn(self, work: Work, keep_model: bool) -> Outcome:
        lacking = "out-of-bag rows, which rf_impute needs" if self.recipe.out_of_bag else None
        recipe = replace(self.recipe, cuml=uses_cuml(self.forest, work.backend, lacking, True))
        return published_method(
            work, self.seed_, keep_model, recipe, self.n_estimators, self.max_iter
        )

    def run(self, X: Any, y: Any = None) -> Any:
        return self.fit_fill(X, y, keep_model=False).table


def rough_fix(X: Any, **options: Any) -> Any:
    """Fill each gap with its column's median, or its most frequent level."""
    check_options("rough_fix", options, _OPTIONS)
    return RoughImputer(**_EVERY_ROW | options).fit_fill(X, keep_model=False).table


def rf_impute(X: Any, y: Any, *, n_estimators: int = 300, max_iter: int = 5, **options: Any) -> Any:
    """Fill `X` from all donors, weighted by out-of-bag proximity in a forest that predicts `y`."""
    check_options("rf_impute", options, _FOREST_OPTIONS)
    if n_gaps := int(as_label_table(y).gap_counts().sum()):
        raise InputError(f"y has {n_gaps:,} gaps; rf_impute_semisupervised fills those too")
    recipe = replace(_ALL_DONORS, out_of_bag=True)
    return _Published(recipe, n_estimators, max_iter, supervised=True, **options).run(X, y)


def rf_impute_semisupervised(
    X: Any, y: Any, *, n_estimators: int = 500, max_iter: int = 1, **options: Any
) -> tuple[Any, Any]:
    """Return `X` filled by proximity, and `y` filled by a forest grown on the labelled rows."""
    check_options("rf_impute_semisupervised", options, _FOREST_OPTIONS)
    imputer = _Published(_ALL_DONORS, n_estimators, max_iter, supervised=True, **options)
    return imputer.run(X, y), imputer.transduction_


def rf_impute_unsupervised(
    X: Any,
    *,
    n_estimators: int = 500,
    max_iter: int = 5,
    n_neighbors: int = 10,
    synthetic: str = "marginal",
    **options: Any,
) -> Any:
    """Fill `X` from the closest rows in a forest that tells real rows from synthetic ones."""
    check_options("rf_impute_unsupervised", options, _FOREST_OPTIONS)
    recipe = Recipe(
        Rule(check_count("n_neighbors", n_neighbors), by_size=False),
        splitter="best",
        synthetic=check_choice("synthetic", synthetic, "marginal", "hypercube"),
    )
    return _Published(recipe, n_estimators, max_iter, **options).run(X)

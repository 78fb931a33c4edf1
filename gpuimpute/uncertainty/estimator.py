"""Multiple imputation as a scikit-learn estimator, which is a thin shell around the engine."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from gpuimpute.imputation.docstrings import with_shared_docs
from gpuimpute.table import TableLike, align
from gpuimpute.tags import stored
from gpuimpute.uncertainty.draws import Draws
from gpuimpute.uncertainty.engine import MultipleEngine, warn_of_draws


@stored("multiple imputer")
@with_shared_docs
class MultipleImputer(BaseEstimator, MultipleEngine):
    """Learn to draw m completed copies of a table, and draw them for its rows or for new ones.

    Each gap takes its value from a random donor: a row in the same leaf of a tree that predicts the
    column from the others and from its linear trend. Each table has its own models.

    Parameters
    ----------
    m : int, default 5
        The number of tables.
    n_estimators : int, default 1
        Trees for each table, column and pass. More make pooled intervals a little narrower.
    max_iter : int, optional
        Passes over the columns with gaps. By default 5, and up to 40 until the draws have settled.
        One is made if only one column has gaps.
    {roles}
    max_fit_rows : int or None, default 200,000
        Learn from a sample of this many rows when there are more. Every row is drawn. Pooled
        intervals stay valid, and are wider than with a fit on all rows.
    {computing}

    Attributes
    ----------
    convergence_, traces_ : DataFrame
        As `Draws.convergence` and `Draws.traces`.
    n_iter_, n_rows_fitted_, seed_, device_
        The passes, rows, seed and device that were used.

    Examples
    --------
    >>> import gpuimpute as gi
    >>> imputer = gi.MultipleImputer(m=3).fit([[1.5, 10.0], [2.5, None], [3.5, 30.0]])
    >>> len(imputer.transform([[2.0, None]]))
    3
    """

    def fit_transform(
        self, X: TableLike, y: TableLike = None, row_ids: ArrayLike | None = None
    ) -> Draws:
        """Learn from `X` as `fit` does, and return m completed copies of it."""
        draws = self.fit_draw(X, row_ids)
        warn_of_draws(draws)
        return draws

    def transform(self, X: TableLike, *, first_row: int = 0) -> Draws:
        """Return m completed copies of `X`, drawn from the fitted state alone.

        A row's random numbers follow from the seed and its position. To draw a long table in
        pieces, give each piece's position as `first_row`, or the pieces would share their numbers.
        """
        draws = self.draw(X, first_row)
        # A column that the fit skipped, such as an empty one, keeps its gaps. The user is told.
        view = self.description_.rules.view(self._new_rows(X), self.schema_)
        gap_counts = view.gap_counts()[align(view, self.schema_)]
        self._roles.warn_of_skipped(self.schema_, gap_counts)
        warn_of_draws(draws)
        return draws

    @property
    def n_features_in_(self) -> int:
        return len(self.schema_.columns)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "chain_")

    def _require_fitted(self) -> None:
        check_is_fitted(self)

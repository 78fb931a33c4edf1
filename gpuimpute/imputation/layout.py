"""What the methods know about the columns of the encoded matrix, and which may inform which."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuimpute.tags import Fields, stored

# A category of up to this many levels gets a probability for each level. More would cost a boosted
# model for every further level.
FEW_LEVELS = 8


@stored("layout", version=2)
@dataclass(frozen=True)
class Layout:
    """The p columns of the encoded matrix. All arrays are on the host."""

    n_levels: np.ndarray  # (p,) int32; 0 for a number
    lows: np.ndarray  # (p,) float64: the observed range
    highs: np.ndarray
    predictors: np.ndarray  # (p,) bool: the column may inform a fill
    label: int | None = None
    # (p, p) bool, indexed [target, predictor], as mice's predictor matrix. None allows every pair.
    allowed: np.ndarray | None = None
    # (p,) float64: the encoded period of each column that goes round, and 0 for the others.
    periods: np.ndarray | None = None
    # (p,) int64. Columns that encode one value, as an angle and its cosine and sine do, are hidden
    # together. They all name the one among them that leads, and any other column names itself.
    leaders: np.ndarray | None = None

    @staticmethod
    def upgrade(version: int, fields: Fields) -> Fields:
        """Version 1 had no kinds of column, which the defaults say."""
        return fields

    def misses(self, columns: np.ndarray | int, fills: np.ndarray, truth: np.ndarray) -> np.ndarray:
        """Return `fills` less `truth`. In a column that goes round, it is the shorter way."""
        misses = fills - truth
        if self.periods is None:
            return misses
        periods = self.periods[columns]
        return misses - periods * np.rint(misses / np.where(periods > 0, periods, np.inf))

    @property
    def n_columns(self) -> int:
        return len(self.n_levels)

    @property
    def is_label(self) -> np.ndarray:
        return np.arange(self.n_columns) == self.label

    @property
    def few_levels(self) -> np.ndarray:
        """(p,) bool: the categories for which sources give each level's probability."""
        return (self.n_levels > 1) & (self.n_levels <= FEW_LEVELS)

    def may_inform(self, targets: np.ndarray | int, predictors: np.ndarray | int) -> np.ndarray:
        """Say whether each predictor may inform each target. The two arguments are broadcast.

        This is the one place that decides it. A column never informs itself.
        """
        permitted = self.predictors[predictors] & np.not_equal(targets, predictors)
        if self.allowed is not None:
            permitted = permitted & self.allowed[targets, predictors]
        if self.leaders is not None:
            # A draw of an angle's sine must suit that of its cosine. But were each drawn from the
            # other, they would never leave their start.
            permitted = permitted & np.not_equal(self.leaders[predictors], targets)
        return np.asarray(permitted)

    def predictors_of(self, target: int) -> np.ndarray:
        """(p,) bool: the columns that may inform `target`."""
        return self.may_inform(target, np.arange(self.n_columns))

    def informed_by(self, predictor: int) -> np.ndarray:
        """(p,) bool: the columns that `predictor` may inform."""
        return self.may_inform(np.arange(self.n_columns), predictor)

    @property
    def restricted(self) -> np.ndarray:
        """The positions of the columns that only some of the predictors may inform."""
        if self.allowed is None:
            return np.empty(0, np.int64)
        barred = ~self.allowed & self.predictors & ~np.eye(self.n_columns, dtype=bool)
        return np.flatnonzero(barred.any(axis=1))

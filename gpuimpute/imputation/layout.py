"""What the methods know about the columns of the encoded matrix, and which may inform which."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuimpute.tags import stored

# A category of up to this many levels gets a probability for each level. More would cost a boosted
# model for every further level.
FEW_LEVELS = 8


@stored("layout")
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

"""Plans whose resamples are listed: a scikit-learn splitter's, or the user's own."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn import model_selection

from gpuimpute.backend.types import NUMPY, Array, ArrayModule
from gpuimpute.errors import InputError
from gpuimpute.evaluation.plans import Resamples, ResamplingPlan

_CELLS_CHECKED_AT_ONCE = 2**22

# Splitters whose resamples are exchangeable random partitions, as the corrected t-test assumes.
_RANDOM_PARTITIONS = (
    model_selection.KFold,
    model_selection.StratifiedKFold,
    model_selection.GroupKFold,
    model_selection.StratifiedGroupKFold,
    model_selection.RepeatedKFold,
    model_selection.RepeatedStratifiedKFold,
    model_selection.ShuffleSplit,
    model_selection.StratifiedShuffleSplit,
    model_selection.GroupShuffleSplit,
)


@dataclass(frozen=True)
class ListedPlan(ResamplingPlan):
    """Resamples given as (training rows, held-out rows)."""

    splits: list[tuple[np.ndarray, np.ndarray]]

    def resamples(self, start: int, stop: int, xp: ArrayModule = NUMPY) -> Resamples:
        train, test = zip(*self.splits[start:stop], strict=True)
        is_scored = (self._count(test, xp) > 0) & xp.asarray(self.labelled)
        return Resamples(self._count(train, xp), is_scored)

    def round_size(self) -> int:
        """Folds share out the rows, so the first few splits hold out each row exactly once."""
        n = len(self.labelled)
        k = int(np.searchsorted(np.cumsum([len(test) for _, test in self.splits]), n)) + 1
        rows = np.concatenate([test for _, test in self.splits[:k]])
        return k if n == len(rows) == len(np.unique(rows)) else 1

    def rows(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        # The splitter's own order is kept for fitting, since some estimators depend on it.
        train, test = self.splits[index]
        return train, np.unique(test[self.labelled[test]])

    def n_folds(self) -> int | None:
        n_splits = self.round_size()
        return n_splits if 1 < n_splits < len(self.labelled) else None

    def holds_out_several(self) -> bool:
        return any(len(test) > 1 for _, test in self.splits)

    def _count(self, lists: tuple[np.ndarray, ...], xp: ArrayModule) -> Array:
        """Return (len(lists), n) int32: how often each list names each row."""
        n, rows = len(self.labelled), np.concatenate(lists)
        if rows.size and not 0 <= rows.min() <= rows.max() < n:
            raise InputError(f"the splits of cv must hold row numbers from 0 to {n - 1}")
        offsets = np.repeat(np.arange(len(lists)) * n, list(map(len, lists)))
        if not rows.size:  # CuPy cannot count an empty array.
            return xp.zeros((len(lists), n), np.int32)
        counts = xp.bincount(xp.asarray(offsets + rows), minlength=len(lists) * n)
        return counts.reshape(len(lists), n).astype(np.int32)


def list_plan(cv: Any, y: np.ndarray, labelled: np.ndarray, groups: Any) -> ListedPlan:
    """The plan of a scikit-learn splitter, or of an iterable of (train, test) row numbers."""
    n = len(y)
    if isinstance(cv, str) or not (hasattr(cv, "split") or isinstance(cv, Iterable)):
        raise InputError(
            f"cv={cv!r} is not a fold count, a splitter or a list of (train, test) rows"
        )
    pairs, name = cv, "as given"
    if hasattr(cv, "split"):
        pairs, name = cv.split(np.arange(n)[:, None], y, groups), f"of {type(cv).__name__}"
    splits = [(_as_rows(train, n), _as_rows(test, n)) for train, test in pairs]
    if not splits:
        raise InputError("cv gave no splits; a generator can be used only once, so pass a list")
    count = len(splits)
    has_t_test = isinstance(cv, _RANDOM_PARTITIONS) and count > 1
    plan = ListedPlan("cv", f"{count:,} splits {name}", count, has_t_test, labelled, splits)

    step = max(1, _CELLS_CHECKED_AT_ONCE // n)
    for start in range(0, count, step):
        train, test = plan.resamples(start, start + step)
        fitted_on = (train > 0) & labelled
        for faulty, fault in (
            (~fitted_on.any(axis=1), "no labelled row to fit on"),
            ((fitted_on & test).any(axis=1), "rows on both sides; they must not overlap"),
        ):
            if faulty.any():
                raise InputError(f"split {start + faulty.argmax()} of cv has {fault}")
    return plan


def resubstitution_plan(labelled: np.ndarray) -> ListedPlan:
    """One resample that fits on every row and scores the same rows."""
    rows = np.arange(len(labelled))
    return ListedPlan("resubstitution", "resubstitution", 1, False, labelled, [(rows, rows)])


def _as_rows(rows: Any, n: int) -> np.ndarray:
    rows = np.asarray(rows)
    if rows.dtype == bool and rows.shape == (n,):
        return np.flatnonzero(rows)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise InputError(f"the splits of cv must hold row numbers from 0 to {n - 1}")
    return rows.astype(np.int64, copy=False)

"""Resampling plans. A resample is a row of training weights and a row of held-out flags.

A plan makes any range of its resamples on demand, and the range asked for never changes them. So
leave-one-out needs no n x n array, and neither memory nor workers can change an estimate.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from sklearn import model_selection

from gpuimpute.errors import InputError
from gpuimpute.models.base import check_whole

METHODS = ("holdout", "subsampling", "kfold", "loo", "bootstrap632", "bootstrap632+")
MAX_RESAMPLES = 1_000_000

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


class Resamples(NamedTuple):
    """`train` (r, n) int32: the copies of each row to fit on. `test` (r, n) bool: rows to score."""

    train: np.ndarray
    test: np.ndarray


@dataclass(frozen=True)
class Plan:
    """A sequence of resamples of n rows, of which only the `labelled` (n,) are ever scored."""

    method: str
    description: str
    n_resamples: int
    has_t_test: bool
    labelled: np.ndarray

    def resamples(self, start: int, stop: int) -> Resamples:
        raise NotImplementedError

    def n_folds(self) -> int | None:
        """The k of a k-fold plan; None for any other."""
        raise NotImplementedError

    def holds_out_several(self) -> bool:
        """Whether any resample can hold out more than one row."""
        raise NotImplementedError

    def rows(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """One resample as row numbers: those to fit on, with their copies, and those to score."""
        train, test = self.resamples(index, index + 1)
        return np.repeat(np.arange(train.shape[1]), train[0]), np.flatnonzero(test[0])


@dataclass(frozen=True)
class ListedPlan(Plan):
    """Resamples given as (training rows, held-out rows)."""

    splits: list[tuple[np.ndarray, np.ndarray]]

    def n_folds(self) -> int | None:
        # Folds share out the rows: the first few hold out each row exactly once.
        n_labelled = self.labelled.sum()
        k = int(np.searchsorted(np.cumsum([len(test) for _, test in self.splits]), n_labelled)) + 1
        rows = np.concatenate([test for _, test in self.splits[:k]])
        return k if k < len(rows) == len(np.unique(rows)) == n_labelled else None

    def holds_out_several(self) -> bool:
        return any(len(test) > 1 for _, test in self.splits)

    def resamples(self, start: int, stop: int) -> Resamples:
        train, test = zip(*self.splits[start:stop], strict=True)
        return Resamples(self._count(train), self._count(test) > 0)

    def rows(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        # The splitter's own order is kept, since some estimators depend on it.
        return self.splits[index]

    def _count(self, lists: tuple[np.ndarray, ...]) -> np.ndarray:
        n = len(self.labelled)
        offsets = np.repeat(np.arange(len(lists)) * n, list(map(len, lists)))
        counts = np.bincount(offsets + np.concatenate(lists), minlength=len(lists) * n)
        return counts.reshape(len(lists), n).astype(np.int32)


@dataclass(frozen=True)
class DrawnPlan(Plan):
    """Resamples drawn from a seed. What is drawn is a unit: a labelled row, or a group of rows.

    `unit_of_row` (n,) is -1 for a row whose unit has no label; it is always in the training set.
    `strata` (n_units,) holds each unit's class, or zeros. `size` is the number of folds, or of
    units in a holdout.
    """

    unit_of_row: np.ndarray
    strata: np.ndarray
    size: int
    seed: int

    def n_folds(self) -> int | None:
        return self.size if self.method == "kfold" else None

    def holds_out_several(self) -> bool:
        n_units = len(self.strata)
        several_units = self.size < n_units if self.method == "kfold" else self.size > 1
        return several_units or n_units < self.labelled.sum()

    def resamples(self, start: int, stop: int) -> Resamples:
        if self.method == "loo":
            copies = np.arange(len(self.strata)) != np.arange(start, stop)[:, None]
        elif self.method == "kfold":
            copies = ~self._folds(start, stop)
        elif self.method in ("holdout", "subsampling"):
            copies = ~self._holdouts(start, stop)
        else:
            copies = self._bootstraps(start, stop)
        train = np.take(copies, self.unit_of_row, axis=1).astype(np.int32)
        train[:, self.unit_of_row < 0] = 1
        return Resamples(train, (train == 0) & self.labelled)

    def _uniform(self, start: int, stop: int) -> np.ndarray:
        """Rows `start:stop` of an endless (., n_units + 1) table of uniform numbers."""
        width = len(self.strata) + 1
        # A double takes exactly one step of PCG64, so skipping ahead lands on the same numbers.
        stream = np.random.PCG64(self.seed).advance(start * width)
        return np.random.Generator(stream).random((stop - start, width))

    def _places(self, uniform: np.ndarray) -> np.ndarray:
        """Each unit's place in a queue that is sorted by stratum and shuffled within each."""
        queue = np.argsort(2 * self.strata + uniform[:, 1:], axis=1, kind="stable")
        places = np.empty_like(queue)
        np.put_along_axis(places, queue, np.arange(queue.shape[1])[None, :], axis=1)
        return places

    def _folds(self, start: int, stop: int) -> np.ndarray:
        # Dealing the queue round the folds balances their sizes, and each class, to within one.
        repeat, fold = np.divmod(np.arange(start, stop), self.size)
        folds = self._places(self._uniform(int(repeat[0]), int(repeat[-1]) + 1)) % self.size
        return folds[repeat - repeat[0]] == fold[:, None]

    def _holdouts(self, start: int, stop: int) -> np.ndarray:
        # Evenly spaced places from a random offset: exactly `size` units, each class in proportion.
        n_units = len(self.strata)
        uniform = self._uniform(start, stop)
        offset = (uniform[:, :1] * n_units).astype(np.int64)
        return (self._places(uniform) * self.size + offset) % n_units < self.size

    def _bootstraps(self, start: int, stop: int) -> np.ndarray:
        n_units = len(self.strata)
        sizes = np.bincount(self.strata)
        first = (np.cumsum(sizes) - sizes)[self.strata]
        within = (self._uniform(start, stop)[:, 1:] * sizes[self.strata]).astype(np.int64)
        drawn = np.argsort(self.strata, kind="stable")[first + within]
        drawn += np.arange(stop - start)[:, None] * n_units
        return np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape)


def draw_plan(
    method: str,
    labelled: np.ndarray,
    classes: np.ndarray | None,
    groups: np.ndarray | None,
    *,
    n_splits: int,
    n_repeats: int,
    stratify: bool | str,
    test_size: float,
    n_resamples: int,
    seed: int,
) -> DrawnPlan:
    """Check the settings and make the plan. `classes` and `groups` are (n,) codes, or None."""
    if method not in METHODS:
        raise InputError(f"method={method!r} is not known; choose from {', '.join(METHODS)}")
    check_whole("n_repeats", n_repeats, 1)
    stratified = _is_stratified(stratify, method, classes is not None)
    unit_of_row, strata = _units(labelled, classes if stratified else None, groups)
    n_units = len(strata)
    units = f"{n_units:,} {'labelled rows' if groups is None else 'groups'}"
    if n_units < 2:
        raise InputError(f"resampling needs at least 2 rows or groups, but there are {units}")
    kind = ("stratified " if stratified else "") + ("" if groups is None else "grouped ")

    if method == "kfold":
        check_whole("n_splits", n_splits, 2)
        if n_splits > n_units:
            raise InputError(f"n_splits={n_splits} is more than the {units}; use fewer folds")
        size, count = n_splits, n_splits * n_repeats
        repeats = f"{n_repeats} x " if n_repeats > 1 else ""
        description = f"{repeats}{kind}{n_splits}-fold cross-validation"
    elif method in ("holdout", "subsampling"):
        check_whole("n_resamples", n_resamples, 1)
        size = _holdout_size(test_size, n_units, units)
        count = n_resamples if method == "subsampling" and n_repeats == 1 else n_repeats
        description = f"{count:,} {kind}holdouts" if count > 1 else f"a {kind}holdout"
        description += f" of {size / n_units:.0%}"
    elif n_repeats > 1:
        way_out = "leave it at 1" if method == "loo" else "raise n_resamples instead"
        raise InputError(f"n_repeats={n_repeats} has no meaning for method={method!r}; {way_out}")
    elif method == "loo":
        size, count = 1, n_units
        description = "leave-one-out" if groups is None else "leave-one-group-out"
    else:
        check_whole("n_resamples", n_resamples, 1)
        size, count = n_units, n_resamples
        description = f"the {kind}.{method.removeprefix('bootstrap')} bootstrap"
        description += f" with {count:,} resamples"

    if count > MAX_RESAMPLES:
        raise InputError(
            f"{description} needs {count:,} fits, and the limit is {MAX_RESAMPLES:,}; "
            "use k-fold, or fewer resamples"
        )
    has_t_test = method in ("kfold", "holdout", "subsampling") and count > 1
    return DrawnPlan(
        method, description, int(count), has_t_test, labelled, unit_of_row, strata, int(size), seed
    )


def list_plan(cv: Any, X: Any, y: np.ndarray, labelled: np.ndarray, groups: Any) -> ListedPlan:
    """The plan of a scikit-learn splitter, or of an iterable of (train, test) row numbers."""
    if hasattr(cv, "split") and not isinstance(cv, str):
        pairs = cv.split(X, y, groups if "Group" in type(cv).__name__ else None)
        name = f"of {type(cv).__name__}"
    elif isinstance(cv, Iterable) and not isinstance(cv, str):
        pairs, name = cv, "as given"
    else:
        raise InputError(
            f"cv={cv!r} is not a fold count, a splitter or a list of (train, test) rows"
        )
    splits = []
    for index, (train, test) in enumerate(pairs):
        train, test = _check_rows(train, len(y), index), _check_rows(test, len(y), index)
        if not labelled[train].any():
            raise InputError(f"split {index} of cv has no labelled row to fit on")
        held_out = np.zeros(len(y), dtype=bool)
        held_out[test] = True
        if held_out[train].any():
            raise InputError(f"split {index} of cv has rows on both sides; they must not overlap")
        splits.append((train, np.flatnonzero(held_out & labelled)))
    if not splits:
        raise InputError("cv gave no splits; a generator can be used only once, so pass a list")
    has_t_test = isinstance(cv, _RANDOM_PARTITIONS) and len(splits) > 1
    return ListedPlan(
        "cv", f"{len(splits):,} splits {name}", len(splits), has_t_test, labelled, splits
    )


def resubstitution_plan(labelled: np.ndarray) -> ListedPlan:
    """One resample that fits on every row and scores the same rows."""
    split = (np.arange(len(labelled)), np.flatnonzero(labelled))
    return ListedPlan("resubstitution", "resubstitution", 1, False, labelled, [split])


def _units(
    labelled: np.ndarray, classes: np.ndarray | None, groups: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    groups = np.arange(len(labelled)) if groups is None else groups
    has_label = np.bincount(groups, weights=labelled) > 0
    unit_of_row = np.where(has_label, np.cumsum(has_label) - 1, -1)[groups]
    strata = np.zeros(has_label.sum(), dtype=np.int64)
    if classes is not None:
        # A group's stratum is its most frequent class: the last of its pairs in this order.
        n_classes = classes.max() + 1
        pairs, counts = np.unique((unit_of_row * n_classes + classes)[labelled], return_counts=True)
        units, codes = np.divmod(pairs[np.lexsort((counts, pairs // n_classes))], n_classes)
        strata = codes[np.append(units[1:] != units[:-1], True)]
    return unit_of_row, strata


def _is_stratified(stratify: bool | str, method: str, has_classes: bool) -> bool:
    if isinstance(stratify, str) and stratify == "auto":
        return has_classes and method in ("kfold", "holdout", "subsampling")
    if not isinstance(stratify, bool | np.bool_):
        raise InputError("stratify must be 'auto', True or False; the classes are taken from y")
    if stratify and not has_classes:
        raise InputError("stratify=True needs classes, but this is a regression; use 'auto'")
    if stratify and method == "loo":
        raise InputError("stratify=True has no meaning for leave-one-out; use 'auto'")
    return bool(stratify)


def _holdout_size(test_size: Any, n_units: int, units: str) -> int:
    size = 0
    if isinstance(test_size, Integral):
        size = int(test_size)
    elif isinstance(test_size, Real) and 0 < float(test_size) < 1:
        size = math.ceil(round(float(test_size) * n_units, 6))
    if not 0 < size < n_units:
        raise InputError(
            f"test_size={test_size!r} must be a share between 0 and 1, or a count, that leaves "
            f"some of the {units} on each side"
        )
    return size


def _check_rows(rows: Any, n: int, index: int) -> np.ndarray:
    rows = np.asarray(rows)
    if rows.dtype == bool and rows.shape == (n,):
        return np.flatnonzero(rows)
    if rows.size and (rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= n):
        raise InputError(f"split {index} of cv must hold row numbers from 0 to {n - 1}")
    return rows.astype(np.int64)

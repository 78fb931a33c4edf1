"""Resampling plans. A resample is a row of training weights and a row of held-out flags.

A plan makes any range of its resamples on demand, and the range asked for never changes them. So
leave-one-out needs no n x n array, and neither memory nor workers can change an estimate.
"""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from gpuimpute.errors import InputError
from gpuimpute.parameters import check_count

METHODS = ("holdout", "subsampling", "kfold", "loo", "bootstrap632", "bootstrap632+")
MAX_RESAMPLES = 1_000_000


class Resamples(NamedTuple):
    """`train` (r, n) int32: the copies of each row to fit on. `test` (r, n) bool: rows to score."""

    train: np.ndarray
    test: np.ndarray


@dataclass(frozen=True)
class ResamplingPlan:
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
class DrawnPlan(ResamplingPlan):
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
    check_count("n_repeats", n_repeats, 1)
    stratified = _is_stratified(stratify, method, classes is not None)
    unit_of_row, strata = _units(labelled, classes if stratified else None, groups)
    n_units = len(strata)
    units = f"{n_units:,} {'labelled rows' if groups is None else 'groups'}"
    if n_units < 2:
        raise InputError(f"resampling needs at least 2 rows or groups, but there are {units}")
    kind = ("stratified " if stratified else "") + ("" if groups is None else "grouped ")

    if method == "kfold":
        check_count("n_splits", n_splits, 2)
        if n_splits > n_units:
            raise InputError(f"n_splits={n_splits} is more than the {units}; use fewer folds")
        size, count = n_splits, n_splits * n_repeats
        repeats = f"{n_repeats} x " if n_repeats > 1 else ""
        description = f"{repeats}{kind}{n_splits}-fold cross-validation"
    elif method in ("holdout", "subsampling"):
        check_count("n_resamples", n_resamples, 1)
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
        check_count("n_resamples", n_resamples, 1)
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

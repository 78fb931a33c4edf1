"""Resampling plans. A resample is a row of training weights and a row of held-out flags.

A plan makes any range of its resamples on demand, on the device. Its random numbers are hashes of
their position, so the range that is asked for never changes them. Leave-one-out therefore needs no
n x n array, and neither the device, nor memory, nor workers can change an estimate.
"""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from gpuimpute.backend.types import NUMPY, Array, ArrayModule
from gpuimpute.errors import InputError
from gpuimpute.parameters import check_count
from gpuimpute.table.sample import mix

BOOTSTRAPS = ("bootstrap632", "bootstrap632+", "optimism")
METHODS = ("holdout", "subsampling", "kfold", "loo", *BOOTSTRAPS)
MAX_RESAMPLES = 1_000_000


class Resamples(NamedTuple):
    """`train` (r, n) int32: the copies of each row to fit on. `test` (r, n) bool: rows to score."""

    train: Array
    test: Array


@dataclass(frozen=True)
class ResamplingPlan:
    """A sequence of resamples of n rows, of which only the `labelled` (n,) are ever scored."""

    method: str
    description: str
    n_resamples: int
    has_t_test: bool
    labelled: np.ndarray

    def resamples(self, start: int, stop: int, xp: ArrayModule = NUMPY) -> Resamples:
        """Make the resamples `start:stop` as arrays of `xp`."""
        raise NotImplementedError

    def round_size(self) -> int:
        """The number of successive resamples that share out the rows, or 1 if they do not."""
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

    def round_size(self) -> int:
        return self.n_resamples if self.method == "loo" else self.n_folds() or 1

    def resamples(self, start: int, stop: int, xp: ArrayModule = NUMPY) -> Resamples:
        if self.method == "loo":
            copies = xp.arange(len(self.strata)) != xp.arange(start, stop)[:, None]
        elif self.method == "kfold":
            copies = ~self._folds(start, stop, xp)
        elif self.method in BOOTSTRAPS:
            copies = self._bootstraps(start, stop, xp)
        else:
            copies = ~self._holdouts(start, stop, xp)
        unit_of_row, labelled = xp.asarray(self.unit_of_row), xp.asarray(self.labelled)
        train = xp.take(copies, unit_of_row, axis=1).astype(np.int32)
        train = xp.where(unit_of_row < 0, np.int32(1), train)
        if self.method == "optimism":  # It also scores each model on the rows that it trained on.
            return Resamples(train, xp.broadcast_to(labelled, train.shape))
        return Resamples(train, (train == 0) & labelled)

    def _uniform(self, start: int, stop: int, xp: ArrayModule) -> Array:
        """The rows `start:stop` of an endless table of uniform numbers, n_units + 1 wide.

        A row's first number is a holdout's offset, and the others are one for each unit.
        """
        width = len(self.strata) + 1
        origin = mix(np.array([self.seed + 1], np.uint64))[0]
        hashes = mix(xp.arange(start * width, stop * width).astype(np.uint64) + origin)
        # A float64 holds the 53 highest bits exactly.
        fractions: Array = (hashes >> np.uint64(11)).astype(np.float64) * 2.0**-53
        return fractions.reshape(stop - start, width)

    def _places(self, uniform: Array, xp: ArrayModule) -> Array:
        """Each unit's place in a queue that is sorted by stratum, and shuffled within each."""
        # A random fraction cannot bridge the step of 2 between one stratum and the next.
        queue = xp.argsort(2 * xp.asarray(self.strata) + uniform[:, 1:], axis=1, kind="stable")
        places = xp.empty(queue.shape, np.int64)
        places[xp.arange(len(queue))[:, None], queue] = xp.arange(queue.shape[1])
        return places

    def _folds(self, start: int, stop: int, xp: ArrayModule) -> Array:
        """Deal the queue round the folds. That balances their sizes, and each class."""
        repeat, fold = np.divmod(np.arange(start, stop), self.size)
        uniform = self._uniform(int(repeat[0]), int(repeat[-1]) + 1, xp)
        fold_of_unit = self._places(uniform, xp) % self.size
        by_resample = fold_of_unit[xp.asarray(repeat - repeat[0])]
        is_held_out: Array = by_resample == xp.asarray(fold[:, None])
        return is_held_out

    def _holdouts(self, start: int, stop: int, xp: ArrayModule) -> Array:
        """Take `size` evenly spaced places from a random offset, so each class has its share."""
        n_units, uniform = len(self.strata), self._uniform(start, stop, xp)
        offset = (uniform[:, :1] * n_units).astype(np.int64)
        return (self._places(uniform, xp) * self.size + offset) % n_units < self.size

    def _bootstraps(self, start: int, stop: int, xp: ArrayModule) -> Array:
        """Put a random unit of the same stratum in each unit's place, and count the copies."""
        n_units, sizes = len(self.strata), np.bincount(self.strata)
        strata = xp.asarray(self.strata)
        by_stratum = xp.argsort(strata, kind="stable")
        first, size = xp.asarray(np.cumsum(sizes) - sizes)[strata], xp.asarray(sizes)[strata]
        within = (self._uniform(start, stop, xp)[:, 1:] * size).astype(np.int64)
        cells = by_stratum[first + within] + xp.arange(stop - start)[:, None] * n_units
        return xp.bincount(cells.ravel(), minlength=cells.size).reshape(cells.shape)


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
        description = f"the {kind}{method.replace('bootstrap', '.')} bootstrap"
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
    """Return the `unit_of_row` and the `strata` of a `DrawnPlan`."""
    groups = np.arange(len(labelled)) if groups is None else groups
    has_label = np.bincount(groups, weights=labelled) > 0
    unit_of_row = np.where(has_label, np.cumsum(has_label) - 1, -1)[groups]
    strata = np.zeros(has_label.sum(), dtype=np.int64)
    if classes is not None:
        strata = _commonest_classes(unit_of_row[labelled], classes[labelled])
    return unit_of_row, strata


def _commonest_classes(units: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Each unit's most frequent class, from the unit and the class of each row."""
    n_classes = classes.max(initial=0) + 1
    pairs, counts = np.unique(units * n_classes + classes, return_counts=True)
    by_unit_and_count = np.lexsort((counts, pairs // n_classes))
    sorted_units, codes = np.divmod(pairs[by_unit_and_count], n_classes)
    is_last_of_unit = np.append(sorted_units[1:] != sorted_units[:-1], True)
    return np.asarray(codes[is_last_of_unit])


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

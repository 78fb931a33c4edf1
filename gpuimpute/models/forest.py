"""Describe a batch of forests, grow it, and ask it for answers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import (
    BAG_CUTS,
    MAX_DEPTH,
    MAX_TREES,
    TARGET_UNIT,
    Array,
    Batch,
    Criterion,
    LeafContent,
    Splitter,
)
from gpuimpute.errors import InputError

_NEVER = 2**32

# A bootstrap draws each row a Poisson(1) number of times. That is the limit of drawing n of n
# rows, and any thread can tell from a hash whether a tree holds a row.
_BOOTSTRAP_CUTS = np.cumsum([math.exp(-1) / math.factorial(k) for k in range(BAG_CUTS)]) * _NEVER


def fixed_point(backend: Backend, numbers: Array) -> Array:
    """Return numeric targets in [-1, 1] as int64. A gap becomes 0, and needs weight 0."""
    xp = backend.xp
    return xp.rint(xp.where(xp.isnan(numbers), 0.0, numbers) * TARGET_UNIT).astype(np.int64)


def class_codes(backend: Backend, codes: Array) -> Array:
    """Return float class codes as int64. A gap becomes 0, and needs weight 0."""
    return backend.xp.where(backend.xp.isnan(codes), 0.0, codes).astype(np.int64)


def make_batch(
    backend: Backend,
    *,
    n_levels: np.ndarray,
    targets: Array,
    n_classes: int | np.ndarray,
    seeds: Sequence[int] | np.ndarray,
    n_trees: int,
    max_features: int | np.ndarray,
    weights: Array | None = None,
    target_of: np.ndarray | None = None,
    weights_of: np.ndarray | None = None,
    columns: np.ndarray | None = None,
    bag: Literal["bootstrap"] | float | np.ndarray = "bootstrap",
    min_leaf: int | np.ndarray = 1,
    min_split: int | np.ndarray = 2,
    max_depth: int | None = None,
    splitter: Splitter = "best",
    criterion: Criterion | None = None,
    content: LeafContent | None = None,
) -> Batch:
    """Describe one forest for each of `seeds`; `Batch` explains the fields.

    A setting is one value, or one for each forest. `targets` (from `fixed_point` or
    `class_codes`) and `weights` have one row for all forests or one for each, unless `target_of`
    and `weights_of` choose among them. A forest's weights must not add up to more than MAX_WEIGHT.
    `n_levels`, (p,), is 0 for a numeric column of the binned matrix. `bag` is "bootstrap" or the
    share of the rows that a tree takes, without replacement.
    """
    if not 1 <= n_trees <= MAX_TREES:
        raise InputError(f"n_estimators={n_trees} must be from 1 to {MAX_TREES}")
    xp, n_forests = backend.xp, len(seeds)

    def each(setting: Any) -> np.ndarray:
        return np.broadcast_to(setting, n_forests).astype(np.int32)

    def rows_of(matrix: Array, chosen: np.ndarray | None) -> np.ndarray:
        return each(np.arange(len(matrix)) if chosen is None else chosen)

    targets = backend.to_device(targets.reshape(-1, targets.shape[-1]))
    if weights is None:
        weights = xp.ones((1, targets.shape[1]), np.int32)
    weights = backend.to_device(weights.reshape(-1, targets.shape[1]).astype(np.int32, copy=False))
    columns = np.atleast_2d(np.arange(len(n_levels)) if columns is None else columns)

    bags = np.full((n_forests, BAG_CUTS), _NEVER, np.int64)
    if isinstance(bag, str):
        bags[:] = _BOOTSTRAP_CUTS
    else:
        bags[:, 0] = (1 - np.asarray(bag, np.float64)) * _NEVER

    classifies = bool(np.any(n_classes))
    return Batch(
        targets=targets,
        weights=weights,
        unordered=np.asarray(n_levels) > 2,
        target_of=rows_of(targets, target_of),
        weights_of=rows_of(weights, weights_of),
        n_classes=each(n_classes),
        columns=np.broadcast_to(columns, (n_forests, columns.shape[1])).astype(np.int32, order="C"),
        max_features=each(np.clip(max_features, 1, max(columns.shape[1], 1))),
        min_leaf=each(np.maximum(min_leaf, 1)),
        min_split=each(min_split),
        seeds=np.array(seeds, np.uint32),
        bags=bags,
        n_trees=int(n_trees),
        max_depth=MAX_DEPTH if max_depth is None else min(int(max_depth), MAX_DEPTH),
        criterion=criterion or ("gini" if classifies else "squared_error"),
        splitter=splitter,
        content=content or ("shares" if classifies else "means"),
    )


def queries(backend: Backend, wanted: Array) -> tuple[Array, np.ndarray]:
    """Turn (F, n) bool `wanted` into the `rows` and `row_offsets` of `Backend.predict`."""
    rows = backend.xp.nonzero(wanted)[1].astype(np.int32)
    counts = backend.to_host(wanted.sum(axis=1))
    return rows, np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)

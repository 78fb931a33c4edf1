"""Launchers for draws.cu."""

from __future__ import annotations

import numpy as np

from gpuimpute.backend.cuda.launcher import Kernels
from gpuimpute.backend.types import Array, Forest, Terms


def uniforms(kernels: Kernels, keys: Array, positions: Array) -> Array:
    result = kernels.xp.empty((len(keys), len(positions)))
    size = result.size
    kernels.each("hash_positions", size, keys, positions, len(positions), size, result)
    return result


def evaluate_terms(kernels: Kernels, terms: Terms, tables: Array, rows: Array) -> Array:
    (_, n_tables, n_columns), n_rows = tables.shape, rows.shape[1]
    result = kernels.xp.empty((n_tables, n_rows, terms.count))
    described = vars(terms) | {"n_simple": len(terms.columns), "count": terms.count}
    chosen = rows, n_rows if len(rows) > 1 else 0, n_rows
    arguments = described, tables, n_tables, n_columns, *chosen, result.size, result
    kernels.each("evaluate_terms", result.size, *arguments)
    return result


def search_sorted(kernels: Kernels, ascending: Array, values: Array) -> Array:
    return kernels.xp.searchsorted(ascending, values)


def pick_members(kernels: Kernels, forest: Forest, bins: Array, chances: Array) -> Array:
    members = kernels.xp.empty(chances.shape, np.int64)
    arguments = vars(forest), bins, bins.shape[1], chances, len(bins), members.size, members
    kernels.each("pick_members", members.size, *arguments)
    return members

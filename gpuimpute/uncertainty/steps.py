"""The steps of a pass: which gaps are drawn together, in which order, and from what.

A column that is redrawn from a near copy of itself, which is a gap too, never leaves its start.
So the gaps of such a block are drawn one column after another, each blind to the later ones.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpuimpute.uncertainty.panel import Panel

_SAMPLE_ROWS = 2**13
_COMPANION_SHARES = (0.9, 0.5)  # of a column's gaps, at which another column is missing too
_CORRELATIONS = (0.98, 0.9)  # a pass keeps the square of this from the pass before
_PARTIAL_CORRELATION = 0.8
_N_PATTERNS = 16
_LEAST_SHARE = 0.05  # of a column's gaps; fewer are not worth the forests of a block
_STEPS_A_COLUMN = 2


@dataclass(frozen=True)
class Step:
    """One forest for each table, and the gaps that it draws. All on the host."""

    column: int
    rows: np.ndarray  # (g,)
    unknown: tuple[int, ...] = ()  # columns that these rows have yet to draw
    reach: np.ndarray | None = None  # (g, 2): as in `Round`
    whole_groups: bool = False  # `rows` stand for their groups, which have one value each


def plan_steps(
    values: np.ndarray, columns: list[int], constant: list[int], panel: Panel | None
) -> list[Step]:
    """Return steps that draw each gap of `columns` once. `values` is host (n, p), NaN for gaps.

    The `constant` columns have one value for each group.
    """
    waiting, steps = np.isnan(values), []
    for j in constant:
        assert panel is not None
        first = panel.first_rows(waiting[:, j])
        steps.append(Step(j, first[first >= 0], whole_groups=True))
    columns = [j for j in columns if j not in constant]
    counts, room = waiting.sum(axis=0), _STEPS_A_COLUMN * len(columns)
    for found in _blocks(values[:: -(-len(values) // _SAMPLE_ROWS), columns]):
        block = sorted((columns[k] for k in found), key=lambda j: counts[j])
        rows = np.flatnonzero(waiting[:, block].all(axis=1))
        if len(block) <= room and len(rows) >= _LEAST_SHARE * counts[block[0]]:
            room -= len(block)
            waiting[rows[:, None], block] = False
            steps += [Step(j, rows, tuple(block[k + 1 :])) for k, j in enumerate(block)]
    steps += [Step(j, np.flatnonzero(waiting[:, j])) for j in columns]
    return [part for step in steps if len(step.rows) for part in _in_time(step, panel)]


def _in_time(step: Step, panel: Panel | None) -> Iterator[Step]:
    if panel is None or panel.times is None or step.whole_groups:
        yield step
        return
    for rows, reach in panel.rounds(step.rows):
        yield Step(step.column, rows, step.unknown, reach if reach.any() else None)


def _blocks(values: np.ndarray) -> list[tuple[int, ...]]:
    """Sets of columns that are missing together or closely related, the largest first."""
    if values.shape[1] < 2:
        return []
    gaps = np.isnan(values)
    rates, both = gaps.mean(axis=0), gaps.T.astype(float) @ gaps / len(gaps)
    # Twice as often as by chance, or for a column that is mostly missing, halfway to always.
    linked = both >= rates[:, None] * np.minimum(2 * rates, (1 + rates) / 2)
    members = [
        linked & (both >= share * rates[:, None]) & (both > 0) for share in _COMPANION_SHARES
    ]

    patterns, counts = np.unique(gaps[gaps.sum(axis=1) > 1], axis=0, return_counts=True)
    common = np.argsort(-counts, kind="stable")[:_N_PATTERNS]
    by_chance = np.where(patterns[common], rates, 1 - rates).prod(axis=1) * len(gaps)
    members.append(patterns[common][counts[common] > 2 * by_chance + 4])

    correlations = _correlations(values)
    members += [np.abs(correlations) > least for least in _CORRELATIONS]
    # Pairwise correlations need not fit together, which shows as negative eigenvalues.
    roots, vectors = np.linalg.eigh(correlations)
    precision = vectors / np.maximum(roots, max(-roots[0], 1e-4)) @ vectors.T
    scale = np.sqrt(np.diag(precision))
    pairs = np.argwhere(
        np.triu(np.abs(precision) > _PARTIAL_CORRELATION * np.outer(scale, scale), 1)
    )

    found = {tuple(np.flatnonzero(row).tolist()) for rows in members for row in rows}
    found.update(map(tuple, pairs.tolist()))
    return sorted((block for block in found if len(block) > 1), key=lambda b: (-len(b), b))


def _correlations(values: np.ndarray) -> np.ndarray:
    """Each pair's correlation over the rows that have both, or 0."""
    known = (~np.isnan(values)).astype(float)
    values = np.nan_to_num(values)
    counts = np.maximum(known.T @ known, 1)
    means = values.T @ known / counts
    variances = np.maximum((values**2).T @ known / counts - means**2, 0)
    spreads = np.sqrt(variances * variances.T)
    covariances = values.T @ values / counts - means * means.T
    found = np.divide(covariances, spreads, out=np.zeros_like(spreads), where=spreads > 1e-14)
    np.fill_diagonal(found, 1)
    return found.clip(-1, 1)

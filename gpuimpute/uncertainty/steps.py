"""The steps of a pass: which gaps are drawn together, in which order, and from what.

Columns take turns, because gaps of one row that were drawn at once would not agree with each other.
But a column that is redrawn from a near copy of itself, which is a gap too, never leaves its start.
Such columns form a *block*. In a row that lacks a whole block, its columns are drawn in turn, each
from the rest of the row and from those already drawn.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.imputation.patterns import Links
from gpuimpute.models.ridge import one_thread
from gpuimpute.storage import checks
from gpuimpute.tags import stored
from gpuimpute.uncertainty.completions import Completions

# Columns this closely correlated form blocks. A pass keeps the square of a correlation from the
# pass before, so weaker ones fade within a few passes.
_NEAR_COPY, _CLOSE = 0.98, 0.9
_CLOSE_GIVEN_THE_REST = 0.8  # the same for a partial correlation
_N_PATTERNS = 16  # Of columns that go missing together, the commonest patterns become blocks.
# Each column of a block costs a further model in each pass. So a block must hold this share of a
# column's gaps, and blocks may add at most this many models for each column.
_LEAST_SHARE, _MODELS_A_COLUMN = 0.05, 2


@stored("draw step")
@dataclass(frozen=True)
class Step:
    """A kind of gap, for which one model is fitted in each table and pass."""

    column: int
    unknown: tuple[int, ...] = ()  # the columns of its block that are drawn after it
    whole_groups: bool = False  # the column has one value for each group
    sides: int = 0  # as in `timeline.Round`
    level: int = 0

    @property
    def stream(self) -> tuple[int, ...]:
        """Numbers that set this step's random numbers apart from those of the others."""
        return self.column, self.sides, self.level, len(self.unknown), *self.unknown

    def check(self, n_columns: int) -> None:
        checks.check_positions([self.column, *self.unknown], n_columns, "columns of a step")
        checks.check_whole(self.sides, 0, 2, "sides of a step")
        checks.check_whole(self.level, 0, 64, "level of a step")


@dataclass(frozen=True)
class Task:
    """The gaps of one table that a step draws."""

    step: Step
    rows: Array  # (g,); for whole groups, the first row of each
    distances: Array | None = None  # (g, 2), as in `timeline.Round`


@stored("visit plan")
@dataclass(frozen=True)
class VisitPlan:
    """The order in which a pass visits the columns, as mice's visit sequence."""

    group_columns: tuple[int, ...]  # those that have one value for each group
    blocks: tuple[tuple[int, ...], ...]
    row_columns: tuple[int, ...]

    @property
    def columns(self) -> tuple[int, ...]:
        return self.group_columns + self.row_columns

    def steps(self) -> Iterator[Step]:
        """Every step that some table could need, apart from the rounds of a series."""
        yield from (Step(column, whole_groups=True) for column in self.group_columns)
        for block in self.blocks:
            yield from _block_steps(block)
        yield from map(Step, self.row_columns)

    def tasks(self, completions: Completions, gaps: Array) -> list[Task]:
        """Return tasks that draw each of the (n, p) bool `gaps` once."""
        xp, waiting, tasks = completions.xp, gaps.copy(), []
        has_gaps = completions.backend.to_host(gaps.any(axis=0))
        for column in self.group_columns:
            assert completions.groups is not None
            firsts = completions.groups.rows[completions.groups.group_starts[:-1]]
            tasks.append(Task(Step(column, whole_groups=True), firsts[gaps[:, column][firsts]]))
        for block in self.blocks:
            if has_gaps[list(block)].all():
                columns = completions.backend.to_device(np.array(block))
                rows = xp.flatnonzero(waiting[:, columns].all(axis=1))
                waiting[rows[:, None], columns] = False
                tasks += [Task(step, rows) for step in _block_steps(block)]
        for column in self.row_columns:
            if has_gaps[column]:
                tasks.append(Task(Step(column), xp.flatnonzero(waiting[:, column])))
        return [part for task in tasks if len(task.rows) for part in _rounds(task, completions)]

    def check(self, n_columns: int) -> None:
        checks.check_positions(self.columns, n_columns, "drawn columns")
        for block in self.blocks:
            checks.require(block and set(block) <= set(self.row_columns), "blocks")


def _block_steps(block: tuple[int, ...]) -> Iterator[Step]:
    return (Step(column, unknown=block[place + 1 :]) for place, column in enumerate(block))


def _rounds(task: Task, completions: Completions) -> Iterator[Task]:
    if completions.timeline is None or task.step.whole_groups:
        yield task
        return
    for rows, distances, sides, level in completions.timeline.rounds(task.rows):
        yield Task(replace(task.step, sides=sides, level=level), rows, distances if sides else None)


def choose_blocks(
    sample: np.ndarray, columns: list[int], links: Links
) -> tuple[tuple[int, ...], ...]:
    """Choose blocks among `columns`, from a host (n, p) `sample` with NaN for gaps.

    The blocks that the sample's rows need come first. After them come sets of close columns that
    none of its rows lacks as a whole. Those cost nothing, unless a model is kept for new rows.
    """
    waiting = np.isnan(sample)
    counts = waiting.sum(axis=0)
    incomplete = [column for column in columns if counts[column]]
    candidates = _missing_together(waiting, incomplete, links) | _close_sets(sample, incomplete)

    needed, room = [], _MODELS_A_COLUMN * len(incomplete)
    for candidate in _largest_first(candidates):
        block = sorted(candidate, key=lambda column: counts[column])
        rows = np.flatnonzero(waiting[:, block].all(axis=1))
        if len(block) <= room and len(rows) >= _LEAST_SHARE * counts[block[0]]:
            room -= len(block)
            waiting[rows[:, None], block] = False
            needed.append(tuple(block))

    unmet, room = [], _MODELS_A_COLUMN * len(columns)
    for candidate in _largest_first(_close_sets(sample, columns)):
        if len(candidate) <= room and not np.isnan(sample[:, candidate]).all(axis=1).any():
            room -= len(candidate)
            unmet.append(candidate)
    return (*needed, *unmet)


def _largest_first(sets: set[tuple[int, ...]]) -> list[tuple[int, ...]]:
    return sorted((one for one in sets if len(one) > 1), key=lambda one: (-len(one), one))


def _missing_together(gaps: np.ndarray, columns: list[int], links: Links) -> set[tuple[int, ...]]:
    """The commonest patterns of gaps in each set of linked columns."""
    found = set()
    for number in range(links.n_blocks):
        linked = np.intersect1d(np.flatnonzero(links.blocks == number), columns).astype(int)
        several = gaps[:, linked][gaps[:, linked].sum(axis=1) > 1]
        if len(several):
            patterns, counts = np.unique(several, axis=0, return_counts=True)
            commonest = patterns[np.argsort(-counts, kind="stable")[:_N_PATTERNS]]
            found |= {tuple(linked[pattern].tolist()) for pattern in commonest}
    return found


def _close_sets(sample: np.ndarray, columns: list[int]) -> set[tuple[int, ...]]:
    """Each column with those that are close to it, and pairs that are close given the rest."""
    if len(columns) < 2:
        return set()
    with one_thread():
        correlations = _pairwise_correlations(sample[:, columns])
        # Pairwise correlations need not fit together, which shows as negative eigenvalues.
        roots, vectors = np.linalg.eigh(correlations)
        precision = vectors / np.maximum(roots, max(-roots[0], 1e-4)) @ vectors.T
    scale = np.sqrt(np.diag(precision))
    partial = np.abs(precision) / np.outer(scale, scale)

    numbers = np.array(columns)
    sets = [numbers[row > least] for least in (_NEAR_COPY, _CLOSE) for row in np.abs(correlations)]
    sets += list(numbers[np.argwhere(np.triu(partial > _CLOSE_GIVEN_THE_REST, 1))])
    return {tuple(one.tolist()) for one in sets}


def _pairwise_correlations(values: np.ndarray) -> np.ndarray:
    """Each pair's signed correlation over the rows that have both, or 0."""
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

"""Find the columns that go missing together, and copy their gaps onto other rows.

Two columns are linked when a G-test finds that their gaps are far from independent. Columns that
are linked, directly or through others, form a block.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.imputation.state import FillState

# The search is quadratic in the columns, so it takes only this many: those with most gaps.
_MOST_COLUMNS = 2**11
# A column's gap must raise the chance of another's by this much. Weaker links change no fill, and
# only add masked copies to learn from.
_LEAST_EXCESS = 0.15
_PARTNERS = 8


@dataclass(frozen=True)
class Links:
    """Which columns lack values in the same rows, well beyond chance. All on the host."""

    blocks: np.ndarray  # (p,) int: linked columns share a number from 0, and the rest have -1
    partners: np.ndarray  # (p, k) int64: the columns most often missing with each, padded with -1

    @property
    def linked(self) -> np.ndarray:
        return self.blocks >= 0

    @property
    def n_blocks(self) -> int:
        return int(self.blocks.max(initial=-1)) + 1


def find_links(state: FillState) -> Links:
    """Link two columns where a G-test of their gaps is far beyond what so many pairs could give."""
    backend, (n_rows, p), counts = state.backend, state.values.shape, state.gap_counts
    columns = np.flatnonzero((counts > 1) & (counts < n_rows))
    columns = np.sort(columns[np.argsort(-counts[columns], kind="stable")[:_MOST_COLUMNS]])
    blocks, partners = np.full(p, -1), np.full((p, _PARTNERS), -1)
    if len(columns) < 2:
        return Links(blocks, partners[:, :0])

    # Sums of ones are exact in any order, as long as the type can count the rows.
    exact_type = np.float32 if n_rows < 2**24 else np.float64
    flags: Array = state.gaps[:, backend.to_device(columns)].astype(exact_type)
    both = backend.to_host(flags.T @ flags).astype(np.float64)
    own = counts[columns, None].astype(np.float64)
    # Entry [j, k] is the chance of a gap in k when j has one, less the chance when j has none.
    excess = both / own - (own.T - both) / (n_rows - own)
    beyond_chance = _g_statistics(both, own, n_rows) > 4 * np.log(len(columns)) + 8
    linked = (excess > _LEAST_EXCESS) & beyond_chance
    np.fill_diagonal(linked, False)

    blocks[columns] = _connected_blocks(linked | linked.T)
    strongest = np.argsort(-np.where(linked, excess, 0), axis=1, kind="stable")[:, :_PARTNERS]
    chosen = np.where(np.take_along_axis(linked, strongest, axis=1), columns[strongest], -1)
    partners[columns, : chosen.shape[1]] = chosen
    return Links(blocks, partners[:, : (partners >= 0).sum(axis=1).max()])


def _connected_blocks(linked: np.ndarray) -> np.ndarray:
    """Number the connected components of a symmetric graph from 0. A node with no link gets -1.

    SciPy has this search, but importing it takes longer than filling a small table.
    """
    blocks = np.full(len(linked), -1)
    for start in np.flatnonzero(linked.any(axis=1)):
        if blocks[start] < 0:
            block, reached = blocks.max() + 1, np.array([start])
            while len(reached):
                blocks[reached] = block
                reached = np.flatnonzero(linked[reached].any(axis=0) & (blocks < 0))
    return blocks


def _g_statistics(both: np.ndarray, own: np.ndarray, n_rows: int) -> np.ndarray:
    """G = 2 sum(O ln(O / E)) for each pair's 2 x 2 table, from its joint and its (c, 1) counts."""

    def x_log_x(counts: np.ndarray | int) -> np.ndarray:
        return np.asarray(counts * np.log(np.maximum(counts, 1)))

    cells = (both, own - both, own.T - both, n_rows - own - own.T + both)
    margins = x_log_x(own) + x_log_x(n_rows - own)
    return np.asarray(2 * (sum(map(x_log_x, cells)) - margins - margins.T + x_log_x(n_rows)))


class DrawnPatterns(NamedTuple):
    """Incomplete rows whose gaps are to be copied."""

    rows: np.ndarray
    columns: np.ndarray  # the column for whose gap each row was drawn
    weights: np.ndarray  # they make the drawn rows stand for the table's incomplete rows again


def draw_patterns(gaps: np.ndarray, count: int, rng: np.random.Generator) -> DrawnPatterns:
    """Draw rows of the (n, b) bool `gaps`: a column at random, and then a row that lacks it.

    In this way a rare pattern is met as often as a common one.
    """
    columns, rows = np.nonzero(gaps.T)
    counts = np.bincount(columns, minlength=gaps.shape[1])
    firsts = np.cumsum(counts) - counts
    chosen = rng.choice(np.flatnonzero(counts), count)
    drawn = rows[firsts[chosen] + rng.integers(counts[chosen])]
    chances = (gaps[drawn] / np.maximum(counts, 1)).sum(axis=1)
    return DrawnPatterns(drawn, chosen, 1 / chances)


def copy_patterns(
    gaps: np.ndarray, links: Links, n_copies: int, rng: np.random.Generator
) -> np.ndarray:
    """Return (n_copies, n, p) bool: observed cells to hide in each copy of the (n, p) `gaps`.

    The blocks are dealt out among the copies, so that a copy does not lose all of them at once.
    """
    hidden = np.zeros((n_copies, *gaps.shape), bool)
    for turn in range(max(n_copies, links.n_blocks)):
        columns = np.flatnonzero(links.blocks == turn % links.n_blocks)
        block = gaps[:, columns]
        if block.any():
            hidden[turn % n_copies][:, columns] = block[draw_patterns(block, len(gaps), rng).rows]
    return hidden & ~gaps

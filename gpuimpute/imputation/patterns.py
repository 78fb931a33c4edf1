"""Find the columns that go missing together, and copy their gaps onto other rows."""

from __future__ import annotations

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.special import xlogy

from gpuimpute.imputation.state import FillState, Links, Practice
from gpuimpute.seeds import PRACTICE, spawn_seeds

_MOST_COLUMNS = 2**11  # those with most gaps are searched; the search is quadratic in them
_LEAST_EXCESS = 0.15  # by which a column's gap must raise the chance of another's
_PARTNERS = 8
_COPIES = 2  # of each row; a third gained under 1%
_PRACTICE_CELLS = 2**21  # on long tables, four times as many gained under 1%


def find_links(state: FillState) -> Links:
    """Link two columns where a G-test of their gaps is far beyond what so many pairs could give."""
    backend, (n_rows, p) = state.backend, state.values.shape
    counts = backend.to_host(state.gaps.sum(axis=0))
    columns = np.flatnonzero((counts > 1) & (counts < n_rows))
    columns = np.sort(columns[np.argsort(-counts[columns], kind="stable")[:_MOST_COLUMNS]])
    blocks, partners = np.full(p, -1), np.full((p, _PARTNERS), -1)
    if len(columns) < 2:
        return Links(blocks, partners[:, :0])
    # Sums of ones are exact in any order.
    flags = state.gaps[:, backend.to_device(columns)].astype(
        np.float32 if n_rows < 2**24 else float
    )
    both = backend.to_host(flags.T @ flags).astype(np.float64)
    own = counts[columns, None].astype(np.float64)
    cells = (both, own - both, own.T - both, n_rows - own - own.T + both)
    margins = xlogy(own, own) + xlogy(n_rows - own, n_rows - own)
    g = 2 * (sum(xlogy(c, c) for c in cells) - margins - margins.T + xlogy(n_rows, n_rows))
    excess = both / own - (own.T - both) / (n_rows - own)  # [j, k]: P(k | j) - P(k | not j)
    linked = (excess > _LEAST_EXCESS) & (g > 4 * np.log(len(columns)) + 8)
    np.fill_diagonal(linked, False)

    involved = linked.any(axis=0) | linked.any(axis=1)
    components = connected_components(linked, directed=False)[1][involved]
    blocks[columns[involved]] = np.unique(components, return_inverse=True)[1]
    order = np.argsort(-np.where(linked, excess, 0), axis=1, kind="stable")[:, :_PARTNERS]
    chosen = np.where(np.take_along_axis(linked, order, axis=1), columns[order], -1)
    partners[columns, : chosen.shape[1]] = chosen
    return Links(blocks, partners[:, : (partners >= 0).sum(axis=1).max()])


def draw_models(gaps: np.ndarray, count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Draw rows of (n, b) `gaps` to copy: a column at random, then a row that lacks it.

    So a rare pattern is met as often as a common one. Returns the rows, the columns that chose
    them, and the weights that make the rows stand for the table's again.
    """
    columns, rows = np.nonzero(gaps.T)
    counts = np.bincount(columns, minlength=gaps.shape[1])
    chosen = rng.choice(np.flatnonzero(counts), count)
    models = rows[(np.cumsum(counts) - counts)[chosen] + rng.integers(counts[chosen])]
    return models, chosen, 1 / (gaps[models] / np.maximum(counts, 1)).sum(axis=1)


def make_practice(state: FillState) -> Practice | None:
    """Give each of a few copies of the rows the gaps of some of the blocks."""
    backend, xp, p = state.backend, state.backend.xp, state.values.shape[1]
    if not (links := state.links).n_blocks:
        return None
    rng = np.random.default_rng(spawn_seeds(state.seed, 1, PRACTICE))
    rows = state.some_rows(max(1000, _PRACTICE_CELLS // (_COPIES * p)), rng)
    gaps = backend.to_host(state.gaps[backend.to_device(rows)])
    n_rows = len(rows)
    hidden, models = np.zeros((_COPIES, n_rows, p), bool), np.tile(np.arange(n_rows), (_COPIES, 1))
    for turn in range(max(_COPIES, links.n_blocks)):
        columns = np.flatnonzero(links.blocks == turn % links.n_blocks)
        if gaps[:, columns].any():
            models[turn % _COPIES] = draw_models(gaps[:, columns], n_rows, rng)[0]
            hidden[turn % _COPIES][:, columns] = gaps[:, columns][models[turn % _COPIES]]
    hidden &= ~gaps
    copies, places = np.nonzero(hidden.any(axis=2))
    if not len(places):
        return None
    origins, cells = backend.to_device(rows[places]), backend.to_device(hidden[copies, places])
    copied = FillState(backend, state.layout, xp.where(cells, np.nan, state.values[origins]))
    taken = backend.to_device(rows[models[copies, places]])
    return Practice(origins, taken, cells, copied)

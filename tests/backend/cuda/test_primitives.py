"""Every primitive but `grow` gives the CPU's answer, bit for bit."""

import numpy as np
import pytest

from gpuimpute.backend.cpu.trees import mix
from gpuimpute.backend.cuda import neighbours
from gpuimpute.backend.cuda.compiler import constant
from gpuimpute.backend.cuda.launcher import BLOCK
from gpuimpute.backend.types import NO_COMPONENT, Mixture
from gpuimpute.models.binning import fit_binning
from tests.backend.cuda.cases import assert_same, batch_for, binned_table, compare, moved

N_ROWS = 150


@pytest.fixture
def grown(cpu):
    """Leaves of all sizes, some rows left out, and the forest's offsets."""
    bins, n_levels = binned_table(N_ROWS, 6)
    bins[100:] = bins[0]
    batch = batch_for(cpu, bins, n_levels, 3, n_trees=40, min_leaf=3, splitter="random", bag=0.3)
    forest = cpu.grow(bins, batch)
    leaves = cpu.apply(forest, bins, batch)
    leaves[:, 7] = -1
    return leaves, forest.offsets


@pytest.fixture(params=[neighbours.SHARED_KEYS, 200, 1], ids=["shared", "both", "spilled"])
def tables(request, monkeypatch):
    monkeypatch.setattr(neighbours, "SHARED_KEYS", request.param)


def test_bin_values(cpu, gpu):
    rng = np.random.default_rng(0)
    values = np.column_stack([rng.normal(size=3000), rng.integers(5, size=(3000, 2))])
    values[rng.random(values.shape) < 0.1] = np.nan
    binning = fit_binning(cpu, values, np.array([0, 0, 5]))
    values[:3, 0] = -np.inf, np.inf, binning.edges[0, 9]
    assert compare(cpu, gpu, "bin_values", values, binning.edges, binning.gap_bins).max() == 255


@pytest.mark.parametrize("splitter", ["best", "random"])
@pytest.mark.parametrize("out_of_bag", [False, True])
@pytest.mark.parametrize(("n_classes", "content"), [(0, "means"), (4, "shares"), (0, "members")])
def test_apply_and_predict(cpu, gpu, splitter, out_of_bag, n_classes, content):
    bins, n_levels = binned_table(N_ROWS, 6)
    weights = np.random.default_rng(0).integers(3, size=(4, N_ROWS)) * [[1], [0], [1], [1]]
    settings = {"splitter": splitter, "content": content, "weights": weights, "n_trees": 5}
    batch = batch_for(cpu, bins, n_levels, n_classes, seeds=[1, 2, 3, 4], **settings)
    forest, bags = cpu.grow(bins, batch), batch if out_of_bag else None
    compare(cpu, gpu, "apply", forest, bins[:90], bags)

    rows = np.random.default_rng(1).integers(N_ROWS, size=300, dtype=np.int32)
    offsets = np.array([0, 100, 120, 120, 300])
    width = {"means": 1, "shares": 4, "members": N_ROWS}[content]
    expected = cpu.predict(forest, bins, rows, offsets, width, bags)
    on_gpu = [moved(gpu, value) for value in (forest, bins, rows)]
    assert_same(gpu, gpu.predict(*on_gpu, offsets, width, moved(gpu, bags)), expected)
    assert np.isnan(expected[100:120]).all()


@pytest.mark.parametrize("cap", [1, 6, 2**40])
@pytest.mark.parametrize("budget", [2**30, 12_000])
def test_index_leaves(cpu, gpu, grown, cap, budget):
    gpu.budget = budget
    compare(cpu, gpu, "index_leaves", *grown, cap)


@pytest.mark.parametrize(("k", "by_size"), [(1, False), (10, True), (300, False)])
def test_nearest(cpu, gpu, grown, tables, k, by_size):
    index = cpu.index_leaves(*grown, 20)
    rows, _ = compare(cpu, gpu, "nearest", grown[0][:, :60].copy(), index, k, by_size)
    assert (rows[7] == -1).all()


@pytest.mark.parametrize(("k", "by_size"), [(1, True), (4, False), (300, True)])
def test_fill_nearest(cpu, gpu, grown, tables, k, by_size):
    rng = np.random.default_rng(0)
    n_levels = np.array([0, 0, 2, 40, 0], np.int32)
    donors = np.where(n_levels, rng.integers(99, size=(N_ROWS, 5)) % n_levels.clip(1), 0.0)
    donors += (n_levels == 0) * rng.normal(size=donors.shape)
    donors[rng.random(donors.shape) < [0.2, 0.9, 0.3, 0.3, 1]] = np.nan
    queries, wanted = grown[0][:, :60].copy(), rng.random((60, 5)) < 0.4
    index = cpu.index_leaves(*grown, 20)
    gpu.budget = 5_000
    fills = compare(cpu, gpu, "fill_nearest", queries, index, k, by_size, donors, n_levels, wanted)
    assert np.isfinite(fills).sum() > 50


def test_more_donors_trees_and_columns_than_threads(cpu, gpu):
    rng = np.random.default_rng(0)
    leaves, offsets = rng.integers(40, size=(300, 5000), dtype=np.int32), np.arange(301) * 40
    index, queries = cpu.index_leaves(leaves, offsets, 30), leaves[:, :3].copy()
    compare(cpu, gpu, "nearest", queries, index, 5000, True)
    cells = rng.normal(size=(5000, 270)), np.zeros(270, np.int32), np.ones((3, 270), bool)
    compare(cpu, gpu, "fill_nearest", queries, index, 20, True, *cells)


@pytest.mark.parametrize("k", [20, 100, 400])
@pytest.mark.parametrize("gap_share", [0.2, 0.97])
def test_closest_of_many_donors(cpu, gpu, k, gap_share):
    """A few hundred suffice, or else all are sorted: for a large k, or a sparse column."""
    rng = np.random.default_rng(0)
    leaves, offsets = rng.integers(30, size=(25, 4000), dtype=np.int32), np.arange(26) * 30
    index, queries = cpu.index_leaves(leaves, offsets, 128), leaves[:, :4].copy()
    compare(cpu, gpu, "nearest", queries, index, k, False)
    donors = rng.integers(9, size=(4000, 3)).astype(float)
    donors[rng.random(donors.shape) < [0, gap_share, gap_share]] = np.nan
    cells = donors, np.array([0, 0, 9], np.int32), np.ones((4, 3), bool)
    compare(cpu, gpu, "fill_nearest", queries, index, k, True, *cells)


def test_closest_donors_overflow_their_room(cpu, gpu):
    """One team's part of the table holds only distant donors, so all the close ones beat it."""
    n_rows, team, room = 1700, 8, constant("CLOSEST_KEYS")
    size = neighbours.table_size(n_rows)
    places = np.array([mix.py_func(2**31 - 1 - row) * size >> 32 for row in range(n_rows)])
    is_close = (places + 64) % BLOCK >= 64 + team
    assert is_close.sum() > room
    leaves = np.array([np.zeros(n_rows), ~is_close], np.int32)
    index, query = cpu.index_leaves(leaves, np.array([0, 1, 3]), n_rows), np.zeros((2, 1), np.int32)
    compare(cpu, gpu, "nearest", query, index, 20, False)
    cells = np.arange(n_rows, dtype=float)[:, None], np.zeros(1, np.int32), np.ones((1, 1), bool)
    compare(cpu, gpu, "fill_nearest", query, index, 20, False, *cells)


@pytest.mark.parametrize("by_size", [False, True])
@pytest.mark.parametrize("budget", [2**30, 2_000])
def test_sum_leaf_mates(cpu, gpu, grown, by_size, budget):
    features = np.random.default_rng(0).normal(size=(N_ROWS, 7))
    gpu.budget = budget
    index = cpu.index_leaves(*grown, N_ROWS)
    compare(cpu, gpu, "sum_leaf_mates", grown[0][:, 20:].copy(), index, by_size, features)


def test_count_shared(cpu, gpu, grown):
    compare(cpu, gpu, "count_shared", grown[0])


def test_no_queries(cpu, gpu, grown):
    index, nobody = cpu.index_leaves(*grown, 20), grown[0][:, :0].copy()
    compare(cpu, gpu, "nearest", nobody, index, 3, True)
    compare(cpu, gpu, "sum_leaf_mates", nobody, index, True, np.ones((N_ROWS, 2)))


@pytest.mark.parametrize(("d", "n_components"), [(1, 1), (5, 3), (9, 32), (64, 20)])
def test_expect(cpu, gpu, d, n_components):
    rng, n_blocks = np.random.default_rng(0), -(-n_components // 16)
    roots = rng.normal(size=(n_blocks, 16, d, d)) / d
    precisions = np.einsum("bcij,bckj->bikc", roots, roots) + np.eye(d)[:, :, None] / d
    log_weights = rng.normal(size=(n_blocks, 16))
    log_weights.ravel()[n_components:] = NO_COMPONENT
    mixture = Mixture(rng.normal(size=(n_blocks, d, 16)), precisions.copy(), log_weights)
    scores = rng.normal(size=(21, d)) * rng.choice([1, 1000], size=(21, 1))
    scores[rng.random(scores.shape) < np.linspace(0, 1, 21)[:, None]] = np.nan
    gpu.budget = 100_000
    assert np.isfinite(compare(cpu, gpu, "expect", mixture, scores)).all()

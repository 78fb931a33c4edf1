"""The GPU grows the CPU's forests, bit for bit, however the work is cut up."""

import numpy as np
import pytest

from gpuimpute.backend import types
from gpuimpute.backend.cuda import grow
from gpuimpute.backend.cuda.compiler import constant
from gpuimpute.backend.types import TARGET_UNIT
from gpuimpute.table import MAX_COLUMNS
from tests.backend.cuda.cases import batch_for, binned_table, compare, noisy_target

SPLITTERS = pytest.mark.parametrize("splitter", ["best", "random"])


@pytest.fixture(params=[40, grow.TILE_ROWS], ids=["large nodes", "one warp"])
def tiles(request, monkeypatch):
    monkeypatch.setattr(grow, "TILE_ROWS", request.param)


def test_kernels_and_python_agree_on_the_constants():
    shared = "N_BINS SPLIT_CLASSES SUBSET_WORDS BAG_CUTS ALWAYS_LEFT TARGET_UNIT LEAF_UNIT"
    for name in shared.split():
        assert constant(name) == getattr(types, name), name
    assert constant("MAX_TILE_ROWS") >= grow.TILE_ROWS


@SPLITTERS
@pytest.mark.parametrize(
    ("n_classes", "content"),
    [(0, "means"), (0, "members"), (2, "shares"), (2, "nothing"), (9, "members"), (90, "shares")],
)
def test_targets_and_leaf_contents(cpu, gpu, tiles, splitter, n_classes, content):
    bins, n_levels = binned_table(300, 9)
    batch = batch_for(cpu, bins, n_levels, n_classes, splitter=splitter, content=content)
    assert len(compare(cpu, gpu, "grow", bins, batch).nodes) > 50


@SPLITTERS
@pytest.mark.parametrize(
    "settings",
    [{"min_leaf": 7}, {"min_split": 25}, {"max_depth": 2}, {"max_features": 1}, {"bag": 0.4}],
    ids=str,
)
def test_stopping_rules_and_bags(cpu, gpu, tiles, splitter, settings):
    bins, n_levels = binned_table(250, 8)
    compare(
        cpu, gpu, "grow", bins, batch_for(cpu, bins, n_levels, 0, splitter=splitter, **settings)
    )


@pytest.mark.parametrize("n_classes", [2, 40])
def test_entropy(cpu, gpu, tiles, n_classes):
    bins, n_levels = binned_table(250, 6)
    compare(cpu, gpu, "grow", bins, batch_for(cpu, bins, n_levels, n_classes, criterion="entropy"))


@SPLITTERS
@pytest.mark.parametrize("n_rows", [grow.TILE_ROWS, 2 * grow.TILE_ROWS + 1])
def test_full_tiles(cpu, gpu, splitter, n_rows):
    bins, n_levels = binned_table(n_rows, 5)
    settings = {"splitter": splitter, "bag": 1.0, "max_depth": 3, "content": "members"}
    compare(cpu, gpu, "grow", bins, batch_for(cpu, bins, n_levels, 0, **settings))


def test_widest_table_with_most_classes_fits_in_shared_memory(cpu, gpu):
    bins, n_levels = binned_table(40, MAX_COLUMNS)
    compare(cpu, gpu, "grow", bins, batch_for(cpu, bins, n_levels, 40, n_trees=1, max_depth=2))


@SPLITTERS
@pytest.mark.parametrize("max_features", [2, 45, 100])
def test_more_columns_than_lanes(cpu, gpu, tiles, splitter, max_features):
    bins, n_levels = binned_table(120, 100)
    settings = {"splitter": splitter, "max_features": max_features, "n_trees": 1}
    compare(cpu, gpu, "grow", bins, batch_for(cpu, bins, n_levels, 3, **settings))


@SPLITTERS
def test_the_few_columns_that_vary_are_found(cpu, gpu, tiles, splitter):
    bins = np.zeros((400, 50), np.uint8)
    bins[:, [17, 44]] = np.random.default_rng(0).integers(2, size=(400, 2))
    targets = np.arange(400) % 2
    settings = {"splitter": splitter, "max_features": 1, "targets": targets}
    batch = batch_for(cpu, bins, np.zeros(50), 2, **settings)
    assert np.diff(compare(cpu, gpu, "grow", bins, batch).offsets).tolist() == [4, 4]


@SPLITTERS
@pytest.mark.parametrize("budget", [2**30, 40_000, 1])
def test_unlike_forests_in_one_batch_under_any_budget(cpu, gpu, tiles, splitter, budget):
    bins, n_levels = binned_table(160, 5)
    weights = np.random.default_rng(1).integers(4, size=(3, 160))
    weights[1] = 0  # Its trees have no rows.
    weights[2, :10] = 100_000
    batch = batch_for(
        cpu,
        bins,
        n_levels,
        np.array([0, 4, 4, 0, 4]),
        targets=np.stack([noisy_target(bins, 0), noisy_target(bins, 4)]),
        target_of=np.array([0, 1, 1, 0, 1]),
        weights=weights,
        weights_of=np.array([0, 1, 2, 2, 0]),
        columns=np.array([[4, 1, 0], [0, 1, 2], [2, 3, -1], [1, 0, -1], [-1, -1, -1]]),
        seeds=[1, 2, 3, 2**32 - 1, 0],
        max_features=np.array([1, 2, 3, 2, 1]),
        min_leaf=np.array([1, 2, 3, 4, 1]),
        splitter=splitter,
        content="members",
    )
    gpu.budget = budget
    compare(cpu, gpu, "grow", bins, batch)


@SPLITTERS
@pytest.mark.parametrize(("n_classes", "content"), [(0, "means"), (2, "shares")])
@pytest.mark.parametrize("n_rows", [1, 2])
def test_trees_with_one_row_or_none(cpu, gpu, splitter, n_classes, content, n_rows):
    bins, n_levels = binned_table(n_rows, 2)
    settings = {"splitter": splitter, "content": content, "n_trees": 12}
    compare(cpu, gpu, "grow", bins, batch_for(cpu, bins, n_levels, n_classes, **settings))


def test_lopsided_tree_overflows_no_queue(cpu, gpu, monkeypatch):
    monkeypatch.setattr(grow, "TILE_ROWS", 32)
    bins = np.arange(200, dtype=np.uint8)[:, None]
    settings = {"targets": np.arange(200) % 2, "bag": 1.0, "n_trees": 1}
    forest = compare(cpu, gpu, "grow", bins, batch_for(cpu, bins, np.zeros(1), 2, **settings))
    assert len(forest.nodes) == 200


@SPLITTERS
@pytest.mark.parametrize("n_classes", [0, 3])
def test_large_nodes_at_the_real_tile_size(request, cpu, gpu, splitter, n_classes):
    n_rows, n_trees = (200_000, 8) if request.config.getoption("--gpu") else (6_000, 1)
    bins, n_levels = binned_table(n_rows, 12)
    settings = {"splitter": splitter, "n_trees": n_trees, "min_leaf": 5}
    compare(cpu, gpu, "grow", bins, batch_for(cpu, bins, n_levels, n_classes, **settings))


@pytest.mark.parametrize("weight", [127, 128, 2**20])  # of 64 rows: the CPU packs sums below 2**13
def test_heavy_rows_with_extreme_targets(cpu, gpu, weight):
    bins, n_levels = binned_table(64, 20)
    targets = np.where(bins[:, 0] < 240, -TARGET_UNIT, TARGET_UNIT)
    settings = {"targets": targets, "weights": np.full(64, weight), "bag": 1.0, "max_features": 20}
    compare(
        cpu, gpu, "grow", bins, batch_for(cpu, bins, n_levels, 0, splitter="random", **settings)
    )

"""What the GPU is asked to do: launches, synchronisations, copies and memory."""

from dataclasses import replace

import numpy as np
import pytest

from gpuimpute.backend.cuda import grow
from gpuimpute.errors import MemoryLimitError
from tests.backend.cuda.cases import assert_same, batch_for, binned_table, moved
from tests.backend.emulator.arrays import memory

DEPTH = 4


@pytest.mark.parametrize(("splitter", "per_level"), [("best", 4), ("random", 5)])
@pytest.mark.parametrize(("n_forests", "n_trees", "n_columns"), [(1, 1, 3), (1, 12, 3), (6, 2, 40)])
def test_growing_costs_the_same_for_any_batch(
    cpu, gpu, counters, monkeypatch, splitter, per_level, n_forests, n_trees, n_columns
):
    monkeypatch.setattr(grow, "TILE_ROWS", 4)
    bins = np.random.default_rng(0).integers(256, size=(600, n_columns), dtype=np.uint8)
    settings = {"seeds": range(n_forests), "n_trees": n_trees, "max_features": n_columns}
    settings["targets"] = bins.sum(axis=1, dtype=np.int64)
    batch = batch_for(cpu, bins, np.zeros(n_columns), 0, splitter=splitter, **settings)
    arguments = moved(gpu, bins), moved(gpu, replace(batch, max_depth=DEPTH))
    counters.reset()
    gpu.grow(*arguments)
    n_levels = DEPTH + 1
    # The eighth finishes the small nodes, if there are any.
    assert counters.launches - per_level * n_levels in (7, 8)
    assert counters.syncs == 3 + n_levels
    assert counters.operations <= 16 + 3 * n_levels
    assert counters.bytes_to_host == 4 * n_forests * n_trees + 12 * (n_levels + 1) + 4
    assert counters.bytes_to_device <= 4 + n_columns + n_forests * (96 + 4 * (n_columns + n_trees))


@pytest.mark.parametrize(("n_rows", "n_trees", "n_columns"), [(50, 2, 3), (200, 20, 30)])
def test_filling_costs_the_same_for_any_size(cpu, gpu, counters, n_rows, n_trees, n_columns):
    bins, n_levels = binned_table(n_rows, n_columns)
    forest = moved(gpu, cpu.grow(bins, batch_for(cpu, bins, n_levels, 2, n_trees=n_trees)))
    cells = [moved(gpu, part) for part in (bins.astype(float), n_levels, bins > 3)]
    bins = moved(gpu, bins)
    counters.reset()
    leaves = gpu.apply(forest, bins)
    gpu.fill_nearest(leaves, gpu.index_leaves(leaves, forest.offsets, 16), 5, True, *cells)
    assert (counters.launches, counters.syncs) == (6, 3)
    assert (counters.bytes_to_host, counters.bytes_to_device) == (24, 0)


@pytest.mark.parametrize("splitter", ["best", "random"])
@pytest.mark.parametrize("content", ["nothing", "shares"])
def test_workspace_stays_within_the_budget(cpu, gpu, counters, splitter, content):
    bins, n_levels = binned_table(4000, 8)
    settings = {"splitter": splitter, "content": content, "n_trees": 32, "max_depth": 3}
    arguments = moved(gpu, bins), moved(gpu, batch_for(cpu, bins, n_levels, 3, **settings))
    gpu.budget, before = 1_000_000, memory.used
    counters.reset()
    gpu.grow(*arguments)
    assert 0 < counters.peak_bytes - before <= gpu.budget


def test_out_of_memory_retries_in_smaller_batches(cpu, gpu, counters, monkeypatch):
    bins, n_levels = binned_table(1000, 8)
    batch = batch_for(cpu, bins, n_levels, 3, n_trees=30, max_depth=3)
    arguments = moved(gpu, bins), moved(gpu, batch)
    gpu.budget = 2**24
    monkeypatch.setattr(memory, "capacity", memory.used + 400_000)
    assert_same(gpu, gpu.grow(*arguments), cpu.grow(bins, batch))
    assert gpu.budget < 2**24

    budget = gpu.budget
    monkeypatch.setattr(memory, "capacity", memory.used + 20_000)
    with pytest.raises(MemoryLimitError, match="max_fit_rows"):
        gpu.grow(*arguments)
    assert gpu.budget == budget

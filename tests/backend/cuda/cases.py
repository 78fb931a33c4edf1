"""Inputs for the comparisons of the two backends, and the comparison itself."""

from dataclasses import fields, is_dataclass, replace

import numpy as np

from gpuimpute.backend.types import TARGET_UNIT
from gpuimpute.models.forest import make_batch


def binned_table(n_rows, n_columns, seed=0):
    """Bins and `n_levels`: columns that are fine, coarse, categorical, sparse or constant."""
    rng = np.random.default_rng(seed)
    kinds = [(256, 0), (7, 7), (12, 0), (2, 2), (70, 70), (0, 0), (1, 0)]
    bins, n_levels = np.empty((n_rows, n_columns), np.uint8), np.empty(n_columns, np.int32)
    for column in range(n_columns):
        n_bins, n_levels[column] = kinds[column % len(kinds)]
        bins[:, column] = rng.integers(n_bins, size=n_rows) if n_bins else rng.random(n_rows) < 0.02
    return bins, n_levels


def noisy_target(bins, n_classes, seed=0):
    signal = bins[:, :3].astype(float) @ [1 / 256, 1 / 7, 1 / 12][: bins.shape[1]] / 3
    signal = np.clip(signal + np.random.default_rng(seed).normal(0, 0.1, len(bins)), 0, 0.999)
    scaled = signal * n_classes if n_classes else (2 * signal - 1) * TARGET_UNIT
    return scaled.astype(np.int64)


def batch_for(cpu, bins, n_levels, n_classes, **settings):
    defaults = {"seeds": [5], "n_trees": 2, "max_features": 3}
    settings = defaults | {"targets": noisy_target(bins, np.max(n_classes))} | settings
    return make_batch(cpu, n_levels=n_levels, n_classes=n_classes, **settings)


def moved(gpu, value):
    """A CPU array, batch, forest or index on the GPU. Other values pass through."""
    if is_dataclass(value):
        on_device = ("targets", "weights") if hasattr(value, "bags") else vars(value)
        return replace(value, **{name: moved(gpu, getattr(value, name)) for name in on_device})
    return gpu.to_device(value) if isinstance(value, np.ndarray) else value


def assert_same(gpu, found, expected, name=""):
    """Equal bit for bit, in the same dtype and shape. NaN equals NaN."""
    if is_dataclass(expected):
        for field in fields(expected):
            assert_same(gpu, getattr(found, field.name), getattr(expected, field.name), field.name)
    elif isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(gpu, *pair)
    elif isinstance(expected, np.ndarray):
        assert isinstance(found, gpu.xp.ndarray), name
        np.testing.assert_array_equal(gpu.to_host(found), expected, err_msg=name, strict=True)
    else:
        assert found == expected, name


def compare(cpu, gpu, primitive, *arguments):
    """Run a primitive on both backends, demand equal results, and return the CPU's."""
    expected = getattr(cpu, primitive)(*arguments)
    found = getattr(gpu, primitive)(*(moved(gpu, argument) for argument in arguments))
    assert_same(gpu, found, expected)
    return expected

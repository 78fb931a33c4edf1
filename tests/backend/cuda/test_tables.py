"""The kernels of tables.cu and the host's share of `fill_floats`, against NumPy."""

import numpy as np
import pytest

import gpuimpute as gi
from gpuimpute.backend.cpu import launcher
from gpuimpute.backend.types import StretchRule
from tests.backend.cuda.cases import compare, moved


@pytest.mark.parametrize("shape", [(0, 3), (5, 0), (1, 1), (63, 300), (1000, 7)])
def test_count_cells(cpu, gpu, shape):
    compare(cpu, gpu, "count_cells", np.random.default_rng(0).random(shape) < 0.3)


def test_random_words(cpu, gpu):
    words = compare(cpu, gpu, "random_words", (300, 3), 2**32 - 1)
    assert len(np.unique(words)) == 900 and 2**31 < words.max() < 2**32


@pytest.mark.parametrize("n_rows", [1, 10, 11, 21, 200])
def test_find_stretches(cpu, gpu, n_rows):
    rng = np.random.default_rng(n_rows)
    values = rng.normal(size=(n_rows, 60)) * (rng.random(60) < 0.7)  # Some columns are constant.
    is_wild = rng.random(values.shape) < rng.random(60) * 0.12
    values[is_wild] = rng.choice([-1e6, -99, 99, 9999], is_wild.sum())
    values[rng.random(values.shape) < np.linspace(-1, 1, 60)] = np.nan
    arguments = values, np.isnan(values), StretchRule(10.0, 0.05, 3)
    expected = cpu.find_stretches(*arguments)
    found = gpu.find_stretches(*(moved(gpu, argument) for argument in arguments))
    np.testing.assert_array_equal(found, expected)
    assert np.isnan(expected).all() == (n_rows < 11)


@pytest.mark.parametrize("order", "CF")
def test_threads_share_the_writing_of_fills(cuda, monkeypatch, order):
    monkeypatch.setattr(launcher, "_LEAST_COST", 1)
    rng = np.random.default_rng(0)
    values = np.where(rng.random((90, 5)) < 0.3, np.nan, rng.random((90, 5))).copy(order)
    found = gi.impute(values, method="rough", device="cuda", n_jobs=3)
    np.testing.assert_allclose(found, np.where(np.isnan(values), np.nanmedian(values, 0), values))

"""Compressed arrays come back bit for bit."""

import numpy as np
import pytest

from gpuimpute.storage.planes import expand, squeeze


@pytest.mark.parametrize("dtype", ["|u1", "<i4", "<u4", "<i8", "<f4", "<f8"])
@pytest.mark.parametrize("shape", [(1,), (999,), (200, 4), (30, 7), (5, 6, 2)])
def test_any_bits_and_running_sums_survive(dtype, shape):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    noise = np.frombuffer(rng.bytes(np.prod(shape) * dtype.itemsize), dtype).reshape(shape)
    steps = (10**5 + rng.integers(3, size=shape).cumsum(axis=0)) * rng.choice([-1, 1], shape)
    for array in (noise, steps.astype(dtype)):
        data, differenced = squeeze(array)
        assert (
            expand(np.frombuffer(data, np.uint8), dtype, shape, differenced).tobytes()
            == array.tobytes()
        )


def test_bytes_of_another_size_are_refused():
    data = np.frombuffer(squeeze(np.zeros(100))[0], np.uint8)
    for size in (99, 101):
        with pytest.raises(ValueError, match=r"(?i)zstd"):
            expand(data, np.dtype("<f8"), (size,), [])

"""The emulator catches planted faults, and its CuPy refuses what the real one refuses."""

from pathlib import Path

import numpy as np
import pytest

from gpuimpute.backend.cuda.compiler import read_source
from gpuimpute.backend.cuda.launcher import Kernels
from tests.backend.emulator.kernels import KernelFault, profile

PLANTED = read_source(Path(__file__).with_name("planted.cu"))


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        ("write_range", "out-of-range write of 4 bytes in global"),
        ("shared_range", "out-of-range write of 4 bytes in shared"),
        ("dynamic_shared_range", "out-of-range write of 4 bytes in shared"),
        ("block_barrier", "race: read of 4 bytes in shared"),
        ("warp_barrier", "race: read of 4 bytes in shared"),
        ("thread_atomic", "race: .* of this block"),
        ("block_atomic", "race: .* of another block"),
        ("early_exit", "deadlock"),
    ],
)
def test_planted_fault_is_caught_and_its_repair_passes(cuda, counters, kernel, fault):
    kernels = Kernels(cuda, [PLANTED])
    blocks = 3 if kernel == "write_range" else 2
    with pytest.raises(KernelFault, match=fault):
        kernels.launch(kernel, blocks, 64, cuda.zeros(128, np.int32), 128, True, shared=256)
    out = cuda.zeros(128, np.int32)
    kernels.launch(kernel, blocks, 64, out, 128, False, shared=256)
    assert out.get().sum() == 128
    assert counters.launches == 2


@pytest.mark.parametrize(("stride", "sectors_read"), [(0, 1), (1, 4), (8, 32), (50, 32)])
def test_global_memory_is_counted_by_bytes_and_by_sectors(cuda, counters, stride, sectors_read):
    memory = cuda.zeros(8000, np.int32)
    memory = memory[-memory.data.ptr % 32 // 4 :]
    with profile() as works:
        Kernels(cuda, [PLANTED]).launch("copy_strided", 2, 64, memory, stride, memory[7200:])
    work, n_warps = works["copy_strided"], 4
    assert (work.launches, work.bytes) == (1, 2 * 4 * 128)
    assert work.sector_bytes == n_warps * 32 * (sectors_read + 4)


def test_fresh_memory_is_poisoned(cuda, counters):
    assert (cuda.empty(5, np.int32).get() < -(10**8)).all()


@pytest.mark.parametrize(
    "misuse",
    [
        lambda xp, values: np.asarray(values),
        lambda xp, values: values + np.arange(3),
        lambda xp, values: xp.where(values > 0, values, np.arange(3)),
        lambda xp, values: xp.searchsorted(values, [1]),
        lambda xp, values: xp.nanquantile(values, 0.5),
        lambda xp, values: xp.errstate,
        lambda xp, values: values.max(initial=0),
        lambda xp, values: xp.sum(values, where=values > 0),
        lambda xp, values: xp.sort(values, kind="quicksort"),
        lambda xp, values: values[::2].sort(),
        lambda xp, values: xp.asarray(np.array(["text"])),
        lambda xp, values: range(values.sum()),
    ],
)
def test_cupy_refuses(cuda, misuse):
    with pytest.raises((TypeError, AttributeError, ValueError, NotImplementedError)):
        misuse(cuda, cuda.arange(3))


def test_new_arrays_are_c_ordered_whatever_the_inputs(cuda):
    turned = cuda.ones((3, 4)).T
    for result in (turned + 1, cuda.isnan(turned), turned[:, cuda.arange(2)]):
        assert result.flags.c_contiguous
    assert turned.astype(np.int32).flags.f_contiguous


def test_copies_and_synchronisations_are_counted(cuda, counters):
    values = cuda.asarray(np.arange(10.0))
    total = (values * 2).sum()
    assert (counters.bytes_to_device, counters.syncs, counters.operations) == (80, 0, 2)
    assert float(total) == 90
    assert len(values[values > 6]) == 3
    assert (counters.bytes_to_host, counters.syncs) == (8, 2)


def test_floating_point_sums_do_not_round_as_numpy_does(cuda):
    values = np.random.default_rng(0).normal(size=(500, 20))
    sums = cuda.asarray(values).sum(axis=0).get()
    np.testing.assert_allclose(sums, values.sum(axis=0), atol=1e-12)
    assert (sums != values.sum(axis=0)).any()

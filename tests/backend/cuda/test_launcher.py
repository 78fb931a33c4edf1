import numpy as np
import pytest

from gpuimpute.backend.cuda.compiler import all_sources, read_source
from gpuimpute.backend.cuda.launcher import Kernels
from tests.backend.cuda.test_emulator import PLANTED


def test_struct_reaches_the_kernel_field_by_field(cuda):
    values = cuda.arange(600, dtype=np.int64)
    span = {"first": 2, "values": values, "negate": True, "scale": 3.0}
    Kernels(cuda, [PLANTED]).each("scale_span", 600, span, 600)
    assert values.get().tolist() == [0, 1, *range(-6, -1800, -3)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda xp: (xp.zeros(8, np.int64), 8, False), "`out` must hold int32, not int64"),
        (lambda xp: (xp.zeros(16, np.int32)[::2], 8, False), "`out` must be C-contiguous"),
        (lambda xp: (np.zeros(8, np.int32), 8, False), "`out` must be a device array"),
        (lambda xp: (xp.zeros(8, np.int32), 8.0, False), "`n` must be int32, not 8.0"),
        (lambda xp: (xp.zeros(8, np.int32), np.int64(2**31), False), "does not fit in int32"),
        (lambda xp: (xp.zeros(8, np.int32), 8), "takes 3 arguments, not 2"),
    ],
)
def test_argument_that_does_not_match_the_signature_is_refused(cuda, arguments, message):
    with pytest.raises((TypeError, OverflowError), match=message):
        Kernels(cuda, [PLANTED]).launch("write_range", 1, 32, *arguments(cuda))


def test_type_of_unstated_width_is_refused(tmp_path):
    path = tmp_path / "loose.cu"
    path.write_text('extern "C" __global__ void loose(long* out) {}')
    with pytest.raises(TypeError, match="long"):
        read_source(path)


def test_kernel_names_are_unique():
    names = [name for source in all_sources() for name in source.kernels]
    assert len(names) == len(set(names))

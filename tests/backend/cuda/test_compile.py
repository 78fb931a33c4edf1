"""Every kernel compiles with NVRTC, with the run-time options, for each supported GPU."""

import re

import pytest

from gpuimpute.backend.cuda.compiler import COMPILE_OPTIONS, all_sources
from gpuimpute.backend.cuda.launcher import MAX_SHARED_BYTES
from tests.backend import nvrtc
from tests.conftest import require

# Operations that round differently from the CPU's, and sums whose order is not fixed.
INEXACT = re.compile(r"\b(?:fma|mad)\.\S*f(?:32|64)|\.approx|div\.full|\b(?:atom|red)\.\S*\.f\d\d")


def compile_source(text, architecture, options=COMPILE_OPTIONS, version=13):
    require(nvrtc.installed(version), f"{nvrtc.PACKAGES[version]} is not installed")
    return nvrtc.compile_source(text, architecture, options, version)


@pytest.mark.parametrize(
    ("version", "architecture"), [(13, 75), (13, 80), (13, 90), (13, 120), (12, 90)]
)
@pytest.mark.parametrize("source", all_sources(), ids=lambda source: source.name)
def test_compiles_without_spills_or_inexact_arithmetic(source, version, architecture):
    ptx, report = compile_source(source.text, architecture, version=version)
    assert set(re.findall(r"\.entry (\w+)", ptx)) == set(source.kernels)
    assert not INEXACT.findall(ptx)
    assert "warning" not in report, report
    spills = re.findall(r"(\d+) bytes spill stores, (\d+) bytes spill loads", report)
    assert len(spills) >= len(source.kernels)
    assert set(spills) == {("0", "0")}, report
    # The launcher checks only the dynamic shared memory, but the limit counts both kinds.
    static = max(map(int, re.findall(r"(\d+) bytes smem", report)), default=0)
    assert static + MAX_SHARED_BYTES <= 48 * 1024, report


@pytest.mark.parametrize(
    ("expression", "options"),
    [("x[0] = x[1] * x[2] + x[3]", ()), ("x[0] = log(x[1])", COMPILE_OPTIONS)],
)
def test_inexact_arithmetic_would_be_noticed(expression, options):
    text = f'extern "C" __global__ void k(double* x) {{ {expression}; }}'
    assert INEXACT.search(compile_source(text, 90, options)[0])

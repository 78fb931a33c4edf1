"""Every kernel compiles with NVRTC, with the run-time options, for each supported GPU."""

import re
from importlib.util import find_spec

import pytest

from gpuimpute.backend.cuda.sources import COMPILE_OPTIONS, all_sources
from tests.conftest import require

# Operations that round differently from the CPU's, and sums whose order is not fixed.
INEXACT = re.compile(r"\b(?:fma|mad)\.\S*f(?:32|64)|\.approx|div\.full|\b(?:atom|red)\.\S*\.f\d\d")


def compile_source(text, architecture, options=COMPILE_OPTIONS):
    """The PTX and the assembler's resource report."""
    require(find_spec("cuda") and find_spec("cuda.bindings"), "NVRTC needs cuda-bindings")
    from cuda.bindings import nvrtc

    # CuPy adds -ftz=true to whatever it is given.
    options = [*options, "-ftz=true", f"-arch=sm_{architecture}", "--ptxas-options=-v"]
    if nvrtc.nvrtcVersion()[1:] >= (12, 9):
        options.append("--no-cache")  # A cached result comes with no report.
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernels.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    ptx = b" " * nvrtc.nvrtcGetPTXSize(program)[1]
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    return ptx.decode(), log.decode()


@pytest.mark.parametrize("architecture", [75, 80, 90, 120])
@pytest.mark.parametrize("source", all_sources(), ids=lambda source: source.name)
def test_compiles_without_spills_or_inexact_arithmetic(source, architecture):
    ptx, report = compile_source(source.text, architecture)
    assert set(re.findall(r"\.entry (\w+)", ptx)) == set(source.kernels)
    assert not INEXACT.findall(ptx)
    assert "warning" not in report, report
    spills = re.findall(r"(\d+) bytes spill stores, (\d+) bytes spill loads", report)
    assert len(spills) >= len(source.kernels)
    assert set(spills) == {("0", "0")}, report


@pytest.mark.parametrize(
    ("expression", "options"),
    [("x[0] = x[1] * x[2] + x[3]", ()), ("x[0] = log(x[1])", COMPILE_OPTIONS)],
)
def test_inexact_arithmetic_would_be_noticed(expression, options):
    text = f'extern "C" __global__ void k(double* x) {{ {expression}; }}'
    assert INEXACT.search(compile_source(text, 90, options)[0])

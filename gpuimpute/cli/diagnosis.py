"""What is installed, and whether the GPU's answers agree with the CPU's on a small table."""

from __future__ import annotations

import platform
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np
import pandas as pd

import gpuimpute as gi
from gpuimpute.backend import get_backend, gpu_present
from gpuimpute.cli import samples
from gpuimpute.errors import DeviceError

_REQUIRED = ("numpy", "numba", "pandas", "pyarrow", "scipy", "scikit-learn")
_OPTIONAL = ("cupy", "cuml", "cudf", "treelite", "polars", "dask", "dask-cuda", "matplotlib")
_CUDA_SUFFIX = re.compile(r"-cu(da)?\d+x?$")


@dataclass(frozen=True)
class CheckResult:
    check: str
    status: Literal["ok", "failed", "skipped"]
    detail: str


class _Disagreement(Exception):
    pass


def installed_versions() -> dict[str, str | None]:
    """Return the version of each package that matters here, or None if it is absent."""
    found: dict[str, set[str]] = {}
    for package in metadata.distributions():
        name = (package.name or "").lower().replace("_", "-")
        plain = _CUDA_SUFFIX.sub("", name)
        # Two builds of CuPy side by side are a common cause of failure, so both are listed.
        found.setdefault(plain, set()).add(package.version + (f" ({name})" * (name != plain)))
    listed = {
        name: ", ".join(sorted(found.get(name, ()))) or None for name in _REQUIRED + _OPTIONAL
    }
    return {"gpuimpute": gi.__version__, "python": platform.python_version(), **listed}


def diagnose(device: str = "auto") -> Iterator[CheckResult]:
    """Yield the outcome of each check. With "auto", having no GPU is not a failure."""
    if device not in ("auto", "cpu"):
        try:
            get_backend(device)  # A misspelt device is refused before any work.
        except DeviceError as error:
            yield CheckResult("GPU", "failed", str(error))
            return
    yield _run("CPU", _check_cpu, "cpu")
    if device == "cpu" or (device == "auto" and not gpu_present()):
        yield CheckResult(
            "GPU", "skipped", "not asked for" if device == "cpu" else "none is visible"
        )
        return
    device = "cuda" if device == "auto" else device
    opened = _run("GPU", _describe_gpu, device)
    yield opened
    if opened.status == "failed":
        return
    for name, check, package in _GPU_CHECKS:
        if package is None or find_spec(package):
            yield _run(name, check, device)
        else:
            yield CheckResult(name, "skipped", "not installed")


def _run(name: str, check: Callable[[str], str], device: str) -> CheckResult:
    try:
        with warnings.catch_warnings():
            # Advice about so small a table would only distract.
            warnings.simplefilter("ignore", gi.GpuImputeWarning)
            return CheckResult(name, "ok", check(device))
    except (_Disagreement, DeviceError) as error:
        return CheckResult(name, "failed", str(error))
    except Exception as error:  # Whatever a broken installation raises is the finding.
        return CheckResult(name, "failed", f"{type(error).__name__}: {error}")


def _beats_median(filled: pd.DataFrame) -> str:
    gappy, whole, _ = samples.table()
    numbers = gappy[samples.NUMBERS]
    errors = [
        np.square((guess - whole[samples.NUMBERS]).to_numpy()).sum()
        for guess in (filled[samples.NUMBERS], numbers.fillna(numbers.median()))
    ]
    share = errors[0] / errors[1]
    if not share < 0.5:
        raise _Disagreement(f"the fill's error is {share:.0%} of the median's")
    return f"fills with {share:.0%} of the median's error"


def _agrees(answer: Callable[[str], Any], device: str) -> str:
    found, expected = pd.DataFrame(answer(device)), pd.DataFrame(answer("cpu"))
    try:
        pd.testing.assert_frame_equal(found, expected, check_exact=True)
    except AssertionError as error:
        raise _Disagreement(f"differs from the CPU: {str(error).splitlines()[0]}") from None
    return "equal to the CPU"


def _check_cpu(device: str) -> str:
    return f"{get_backend(device).description}; {_beats_median(samples.default_fill(device))}"


def _describe_gpu(device: str) -> str:
    backend = get_backend(device)
    cuda = backend.xp.cuda
    driver = cuda.runtime.driverGetVersion()
    free, total = cuda.Device().mem_info
    return (
        f"{backend.description}; driver for CUDA {driver // 1000}.{driver % 1000 // 10}; "
        f"{free / 1e9:.1f} of {total / 1e9:.1f} GB free"
    )


def _check_cupy(device: str) -> str:
    def fill(on: str) -> Any:
        backend = get_backend(on)
        filled = samples.proximity_fill(
            backend.to_device(samples.table()[0][samples.NUMBERS].to_numpy()), on
        )
        if not isinstance(filled, backend.xp.ndarray):
            raise _Disagreement(f"an array came back as {type(filled).__name__}")
        return backend.to_host(filled)

    return _agrees(fill, device)


def _check_cuml(device: str) -> str:
    # cuML draws its own random numbers, so only the quality can match.
    return _beats_median(samples.proximity_fill(samples.table()[0], device, forest="cuml"))


def _check_cudf(device: str) -> str:
    def fill(on: str) -> Any:
        gappy = samples.table()[0]
        if on == "cpu":
            filled = samples.proximity_fill(gappy, on)
        else:
            filled = samples.proximity_fill(
                import_module("cudf").from_pandas(gappy), on
            ).to_pandas()
        return filled.astype({"kind": str}).reset_index(drop=True)

    return _agrees(fill, device)


_GPU_CHECKS: tuple[tuple[str, Callable[[str], str], str | None], ...] = (
    *((name, partial(_agrees, job), None) for name, job in samples.JOBS.items()),
    ("CuPy arrays", _check_cupy, None),
    ("cuML", _check_cuml, "cuml"),
    ("cuDF", _check_cudf, "cudf"),
)

"""Find a GPU and open it. Importing this module does not import CuPy."""

from __future__ import annotations

import glob
import logging
import os
import sys
import warnings
from ctypes.util import find_library
from functools import cache
from pathlib import Path

from numpy.lib import NumpyVersion

from gpuimpute.backend.base import Backend
from gpuimpute.errors import DeviceError, GpuImputeWarning

_INSTALL = "install gpuimpute[cuda13], or gpuimpute[cuda12] for a CUDA 12 driver"
_OR_CPU = 'or use device="cpu"'
_OLDEST_CUPY = "14.1.1"


def gpu_present() -> bool:
    """Whether this process can see an NVIDIA GPU, usable or not. Starts no CUDA context."""
    return not _gpus_hidden() and _driver_shows_gpu()


def open_cuda(ordinal: int, n_jobs: int | None, memory: int | None) -> Backend:
    """Make a GPU the thread's current device and return a backend on it, or raise DeviceError."""
    try:
        import cupy
    except ImportError as error:
        if not gpu_present():
            raise DeviceError(_no_gpu()) from error
        absent = error.name == "cupy"
        reason = "CuPy is not installed" if absent else f"CuPy fails to load ({_gist(error)})"
        raise DeviceError(f"cannot use CUDA: {reason}; {_INSTALL}, {_OR_CPU}") from error

    try:
        n_devices = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        if not gpu_present():
            raise DeviceError(_no_gpu()) from error
        raise DeviceError(
            f"cannot use CUDA: {_gist(error)}; update the driver to suit CuPy's CUDA version, "
            f"{_OR_CPU}"
        ) from error
    if ordinal >= n_devices:
        raise DeviceError(
            f"cannot use cuda:{ordinal}: {n_devices} GPU(s) are visible, numbered from 0"
        )

    from gpuimpute.backend.cuda.backend import CudaBackend

    _announce_compiling()
    try:
        device = cupy.cuda.Device(ordinal)
        device.use()
        backend = CudaBackend(cupy, device.id, n_jobs, memory)
        backend.kernels.load("bin_values")  # A missing or unsuitable NVRTC shows up here,
        cupy.arange(1)  # and missing CUDA headers here: only CuPy's own kernels need them.
    except (RuntimeError, OSError, MemoryError, cupy.cuda.compiler.CompileException) as error:
        raise DeviceError(
            f"cannot use CUDA: no kernel can be loaded on this GPU ({_gist(error)}); "
            f"{_INSTALL}, {_OR_CPU}"
        ) from error
    try:
        square = cupy.zeros((2, 2), "float32")
        square @ square  # CuPy loads cuBLAS only for its first product of matrices.
    except (ImportError, RuntimeError, OSError, MemoryError) as error:
        raise DeviceError(
            f"cannot use CUDA: cuBLAS fails to load ({_gist(error)}); {_INSTALL}, {_OR_CPU}"
        ) from error
    if NumpyVersion(cupy.__version__.partition("+")[0]) < _OLDEST_CUPY:
        warnings.warn(
            f"CuPy {cupy.__version__} is older than {_OLDEST_CUPY}, so a step that runs out of GPU "
            f"memory may give wrong results instead of an error; {_INSTALL}",
            GpuImputeWarning,
            stacklevel=3,
        )
    return backend


@cache
def _announce_compiling() -> None:
    """Say why the first run waits, if CuPy's cache holds no kernel yet."""
    folder = os.path.expanduser(os.environ.get("CUPY_CACHE_DIR") or "~/.cupy/kernel_cache")
    if not glob.glob("*", root_dir=folder):
        logging.getLogger("gpuimpute").warning(
            "Compiling kernels for this GPU, which slows the first job. Later jobs reuse them "
            "from %s.",
            folder,
        )


def _gpus_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def _driver_shows_gpu() -> bool:
    if sys.platform == "win32":
        return find_library("nvcuda") is not None
    # Under WSL there is no device file, only the Windows driver's library.
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/libcuda.so.1").exists()


def _no_gpu() -> str:
    reason = "CUDA_VISIBLE_DEVICES hides every GPU" if _gpus_hidden() else "no NVIDIA GPU was found"
    return f'cannot use CUDA: {reason}; use device="cpu"'


def _gist(error: BaseException) -> str:
    """An exception's text on one short line. CuPy's import errors fill a screen."""
    return " ".join(str(error.__cause__ or error).split())[:200]

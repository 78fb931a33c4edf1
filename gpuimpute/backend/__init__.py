"""Choose a device, and get the primitives that run on it."""

from __future__ import annotations

import re
import warnings
from numbers import Integral

from gpuimpute.backend.base import Backend, record_stages
from gpuimpute.backend.cuda.device import gpu_present, open_cuda
from gpuimpute.backend.memory import free_host_memory, parse_memory
from gpuimpute.errors import DeviceError, GpuImputeWarning, InputError

__all__ = [
    "Backend",
    "free_host_memory",
    "get_backend",
    "gpu_present",
    "parse_memory",
    "record_stages",
]


def get_backend(
    device: str = "auto", n_jobs: int | None = None, memory: int | str | None = None
) -> Backend:
    """Return the backend for "auto", "cpu", "cuda" or "cuda:N".

    `n_jobs` is the number of CPU threads: None or -1 is every core, -2 all but one, and so on.
    `memory` bounds the workspaces; None sizes them from the memory that is free.
    """
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", device) if isinstance(device, str) else None
    if match is None:
        raise InputError(f"device={device!r} is not one of 'auto', 'cpu', 'cuda' or 'cuda:N'")
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise InputError(f"n_jobs={n_jobs!r} must be a number of threads, or -1 for every core")
    size = None if memory is None else parse_memory(memory)

    if device not in ("auto", "cpu"):
        return open_cuda(int(match[1] or 0), n_jobs, size)
    if device == "auto" and gpu_present():
        try:
            return open_cuda(0, n_jobs, size)
        except DeviceError as error:
            message = f"Using the CPU although there is a GPU: {error}"
            warnings.warn(message, GpuImputeWarning, stacklevel=2)

    from gpuimpute.backend.cpu.backend import CpuBackend

    return CpuBackend(n_jobs, size)

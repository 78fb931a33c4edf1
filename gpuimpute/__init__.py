"""Fill the gaps in tables with random forests, and estimate accuracy, on a GPU or a CPU."""

from importlib import import_module
from typing import Any

from gpuimpute._version import __version__

# Names load on first use, so that `gpuimpute --help` imports neither Numba nor scikit-learn.
_HOMES = {
    "DeviceError": "errors",
    "GpuImputeError": "errors",
    "GpuImputeWarning": "errors",
    "InputError": "errors",
    "MemoryLimitError": "errors",
    "pool": "imputation.pooling",
}

__all__ = ["__version__", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gpuimpute' has no attribute {name!r}")
    return getattr(import_module(f"gpuimpute.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)

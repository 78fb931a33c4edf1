"""The one way to launch a kernel. CuPy checks no argument, so this does."""

import logging
from collections.abc import Iterable, Mapping
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from gpuimpute.backend.cuda.compiler import COMPILE_OPTIONS, CudaSource, Parameter, all_sources
from gpuimpute.backend.types import ArrayModule

WARP = 32
BLOCK = 256
"""Threads in a block, unless a kernel says otherwise."""

MAX_SHARED_BYTES = 43 * 1024
"""Every supported GPU gives a block 48 KB without opting in. The rest is for static arrays."""

_BLOCKS_PER_MULTIPROCESSOR = 32

Struct = dict[str, Any]
"""The fields of a struct that a kernel takes, by name."""


class Kernels:
    """The kernels of some sources, compiled on first use, on the current device."""

    def __init__(self, cupy: ModuleType, sources: Iterable[CudaSource] | None = None) -> None:
        self._cupy = cupy
        self._device = cupy.cuda.Device()
        self._homes = {
            name: source for source in sources or all_sources() for name in source.kernels
        }
        self.max_blocks = (
            self._device.attributes["MultiProcessorCount"] * _BLOCKS_PER_MULTIPROCESSOR
        )
        """A grid of this size keeps the GPU busy. Kernels stride over any further work."""

    @property
    def xp(self) -> ArrayModule:
        """CuPy, with this GPU made current. Each thread has its own, and starts on the first."""
        self._device.use()
        return self._cupy

    def load(self, name: str) -> Any:
        """Compile a kernel's file, or take it from CuPy's cache."""
        return _function(self._cupy, self._homes[name], name)

    def blocks_for(self, n_items: int, per_block: int = BLOCK) -> int:
        """The grid for a kernel that strides over `n_items`."""
        return min(-(-n_items // per_block), self.max_blocks)

    def each(self, name: str, n_items: int, *arguments: Any) -> None:
        """Launch a kernel whose threads stride over `n_items`."""
        self.launch(name, self.blocks_for(n_items), BLOCK, *arguments)

    def launch(
        self, name: str, blocks: int, threads: int, *arguments: Any, shared: int = 0
    ) -> None:
        """Check the arguments against the kernel's signature, and launch it.

        Parameters
        ----------
        name : str
            The kernel, in any of the sources.
        blocks, threads : int
            The one-dimensional grid. Nothing is launched for 0 blocks.
        *arguments
            For a pointer, a C-contiguous device array of exactly its type, or None for null.
            For a scalar, any number that fits. For a struct, a mapping with its fields.
        shared : int
            Bytes of `extern __shared__` memory.
        """
        parameters = self._homes[name].kernels[name]
        if len(arguments) != len(parameters):
            raise TypeError(f"{name} takes {len(parameters)} arguments, not {len(arguments)}")
        if shared > MAX_SHARED_BYTES:
            raise ValueError(f"{name} asks for {shared} shared bytes, over {MAX_SHARED_BYTES}")
        checked = tuple(
            self._check(name, parameter, value)
            for parameter, value in zip(parameters, arguments, strict=True)
        )
        if blocks > 0:
            self.load(name)((int(blocks),), (int(threads),), checked, shared_mem=int(shared))

    def _check(self, kernel: str, parameter: Parameter, value: Any) -> Any:
        if parameter.fields:
            # CuPy passes a NumPy array of one item by value.
            return np.array([self._fields(kernel, parameter, value)], dtype=parameter.dtype)
        if parameter.is_array:
            return np.uint64(0) if value is None else self._array(kernel, parameter, value)
        return _scalar(kernel, parameter, value)

    def _fields(self, kernel: str, struct: Parameter, values: Mapping[str, Any]) -> tuple:
        packed = []
        for field in struct.fields:
            value = values[field.name]
            if field.fields:
                packed.append(self._fields(kernel, field, value))
            elif field.is_array and value is not None:
                packed.append(self._array(kernel, field, value).data.ptr)
            else:
                packed.append(self._check(kernel, field, value))
        return tuple(packed)

    def _array(self, kernel: str, parameter: Parameter, value: Any) -> Any:
        if not isinstance(value, self._cupy.ndarray):
            fault = f"must be a device array, not {type(value).__name__}"
        elif value.dtype != parameter.dtype:
            fault = f"must hold {parameter.dtype}, not {value.dtype}"
        elif not value.flags.c_contiguous:
            fault = f"must be C-contiguous, but has shape {value.shape}, strides {value.strides}"
        elif value.size and value.device.id != self._device.id:
            fault = f"must be on cuda:{self._device.id}, not cuda:{value.device.id}"
        else:
            return value
        raise TypeError(f"{kernel}: `{parameter.name}` {fault}")


def _scalar(kernel: str, parameter: Parameter, value: Any) -> np.generic:
    kinds = {"f": (float, int, np.floating, np.integer), "b": (bool, np.bool_)}
    if not isinstance(value, kinds.get(parameter.dtype.kind, (int, np.integer))):
        raise TypeError(f"{kernel}: `{parameter.name}` must be {parameter.dtype}, not {value!r}")
    if parameter.dtype.kind in "iu":
        value = int(value)  # NumPy checks the range of Python integers only.
    try:
        return parameter.dtype.type(value)
    except OverflowError:
        raise OverflowError(
            f"{kernel}: `{parameter.name}` = {value} does not fit in {parameter.dtype}"
        ) from None


@cache
def _module(cupy: ModuleType, source: CudaSource) -> Any:
    logging.getLogger("gpuimpute").info("Loading %s; only its first use compiles it", source.name)
    return cupy.RawModule(code=source.text, options=COMPILE_OPTIONS)


@cache
def _function(cupy: ModuleType, source: CudaSource, name: str) -> Any:
    return _module(cupy, source).get_function(name)

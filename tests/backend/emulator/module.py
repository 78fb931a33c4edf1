"""The module that stands in for `cupy`: the names in cupy_api.txt, and one pretend GPU."""

import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np

from tests.backend.emulator.arrays import (
    API,
    OutOfMemoryError,
    call,
    counters,
    current,
    memory,
    ndarray,
    wrap,
)
from tests.backend.emulator.kernels import MOST_SHARED_BYTES, CompileException, RawModule

ranges: list[str] = []
"""The NVTX ranges that are open."""


class Namespace(ModuleType):
    def __init__(self, name, numpy_module, **members):
        super().__init__(name)
        vars(self).update(members, _numpy=numpy_module, __spec__=ModuleSpec(name, None))

    def __getattr__(self, name):
        path = f"{self.__name__}.{name}".removeprefix("cupy.")
        member = getattr(self._numpy, name, None)
        if path not in API or isinstance(member, ModuleType):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        if isinstance(member, type) or not callable(member):
            return member
        return lambda *args, **kwargs: call(path, member, args, kwargs)


def asarray(values, dtype=None, order=None, *, copy=None):
    if isinstance(values, ndarray):
        return wrap(np.asarray(values._values, dtype, order, copy=copy))
    if isinstance(values, list | tuple) and values and isinstance(values[0], ndarray):
        return wrap(np.array([part._values for part in values], dtype, order=order))
    result = wrap(np.array(values, dtype, order=order or "K"))
    counters.bytes_to_device += result.nbytes
    return result


def array(values, dtype=None, copy=True, order="K"):
    return asarray(values, dtype, order, copy=copy or None)


def asnumpy(values, stream=None, order="C"):
    return (
        values.get(order=order) if isinstance(values, ndarray) else np.asarray(values, order=order)
    )


def get_array_module(*values):
    return sys.modules["cupy"] if any(isinstance(value, ndarray) for value in values) else np


def synchronize():
    counters.syncs += 1


class Device:
    attributes = {"MultiProcessorCount": 1, "MaxSharedMemoryPerBlockOptin": MOST_SHARED_BYTES}  # noqa: RUF012
    compute_capability = "90"

    def __init__(self, device=None):
        self.id = current.id if device is None else device

    def use(self):
        current.id = self.id
        return self

    @property
    def mem_info(self):
        return memory.capacity - memory.used, memory.capacity

    synchronize = staticmethod(synchronize)


allocators = ["the default pool's"]


@contextmanager
def using_allocator(allocator):
    allocators.append(allocator)
    try:
        yield
    finally:
        allocators.pop()


cupy = Namespace(
    "cupy",
    np,
    __version__="14.2.0+emulated",
    ndarray=ndarray,
    RawModule=RawModule,
    asarray=asarray,
    array=array,
    asnumpy=asnumpy,
    get_array_module=get_array_module,
    get_default_memory_pool=lambda: SimpleNamespace(
        malloc=allocators[0],
        free_bytes=lambda: 0,
        free_all_blocks=lambda: None,
        total_bytes=lambda: counters.peak_bytes,
    ),
    linalg=Namespace("cupy.linalg", np.linalg),
    cuda=SimpleNamespace(
        Device=Device,
        get_allocator=lambda: allocators[-1],
        using_allocator=using_allocator,
        compiler=SimpleNamespace(CompileException=CompileException),
        memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
        nvtx=SimpleNamespace(available=True, RangePush=ranges.append, RangePop=ranges.pop),
        runtime=SimpleNamespace(
            getDeviceCount=lambda: 1,
            getDeviceProperties=lambda ordinal: {"name": b"Emulated GPU"},
            driverGetVersion=lambda: 13000,
            runtimeGetVersion=lambda: 13000,
        ),
    ),
)

"""Stand-ins for `cupy.RawModule` and `cupy.RawKernel`, built with g++."""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from tests.backend.emulator.arrays import counters, exposed, ndarray

HERE = Path(__file__).parent
BUILD = HERE.parents[2] / "build" / "emulator"
FLAGS = ["-std=c++17", "-fPIC", "-fno-plt", "-ffp-contract=off", "-fno-strict-aliasing"]
KERNEL_FLAGS = [
    "-O1",
    "-fsanitize=thread",
    "--param=tsan-instrument-func-entry-exit=0",
    "-fno-math-errno",
    "-Werror=return-type",
    f"-I{HERE}",
]
KERNEL = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\([^)]*\)\s*)?(\w+)\s*\(([^)]*)\)")
DYNAMIC_SHARED = re.compile(r"extern __shared__ ([\w ]+?) (\w+)\[\];")
STATIC_SHARED = re.compile(r"__shared__ ([\w ]+?) (\w+)((?:\[[^\]]+\])*);")

MOST_SHARED_BYTES = 227 * 1024  # as on an H100, for a kernel that opts in
SECTOR_BYTES = 32

executed: set[str] = set()
_profiles = []


@dataclass
class Work:
    """What the launches of one kernel did."""

    launches: int = 0
    bytes: int = 0
    """Of global memory: each thread's loads, stores and atomics, as if nothing were cached."""
    sector_bytes: int = 0
    """In the 32-byte sectors that a warp reads, or writes, between two barriers or shuffles."""
    threads: int = 0
    shared_bytes: int = 0


@contextmanager
def profile():
    """Collect each kernel's `Work` by name. Counting slows the kernels."""
    _profiles.append(defaultdict(Work))
    try:
        yield _profiles[-1]
    finally:
        _profiles.pop()


class KernelFault(AssertionError):
    """A kernel did what would be undefined on a GPU."""


class CompileException(Exception):
    pass


class Arguments(ctypes.Structure):
    _fields_ = (("values", ctypes.c_void_p), ("sizes", ctypes.c_void_p), ("count", ctypes.c_int))


def build(code, flags, *libraries):
    """Compile C++ to a shared library, unless the same code has been built before."""
    recipe = repr((code, FLAGS, flags, libraries, (HERE / "cuda.h").read_text()))
    library = BUILD / f"{hashlib.sha256(recipe.encode()).hexdigest()[:20]}.so"
    if not library.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD) as folder:
            # Two steps, so that -fsanitize=thread does not link the sanitizer's own runtime.
            for command in (
                ["g++", *FLAGS, *flags, "-c", "-xc++", "-", "-o", "code.o"],
                ["g++", "-shared", "code.o", *libraries, "-o", "code.so"],
            ):
                done = subprocess.run(
                    command, input=code, cwd=folder, capture_output=True, text=True
                )
                if done.returncode:
                    raise CompileException(done.stderr)
            os.replace(Path(folder, "code.so"), library)
    return str(library)


@cache
def runtime():
    # PyDLL keeps the GIL: the runtime has one set of fibers for all Python threads.
    library = ctypes.PyDLL(build((HERE / "runtime.cpp").read_text(), ["-O2"]))
    library.launch.restype = ctypes.c_char_p
    return library


def translate(source):
    """Give each `__shared__` variable checked memory of its own, and each kernel an entry."""
    source = re.sub(r"//.*", "", source)
    source = DYNAMIC_SHARED.sub(r"\1* const \2 = (\1*)emulator::dynamic_shared();", source)
    source = STATIC_SHARED.sub(
        r"\1 (&\2)\3 = *(\1 (*)\3)emulator::static_shared(__COUNTER__, sizeof(\1\3));", source
    )
    for name, parameters in KERNEL.findall(source):
        positions = ", ".join(map(str, range(parameters.count(",") + 1)))
        source += (
            f'extern "C" void enter_{name}(const emulator::Arguments* given) '
            f"{{ emulator::call<{positions}>({name}, given); }}\n"
        )
    return '#include "cuda.h"\n' + source


class RawModule:
    def __init__(self, *, code, options=()):
        self._code = code
        self._library = None

    def get_function(self, name):
        if self._library is None:
            path = build(translate(self._code), KERNEL_FLAGS, runtime()._name)
            self._library = ctypes.PyDLL(path)
        return RawKernel(name, getattr(self._library, f"enter_{name}"))


class RawKernel:
    def __init__(self, name, entry):
        self.name = name
        self._entry = entry
        self.max_dynamic_shared_size_bytes = 48 * 1024

    def __call__(self, grid, block, args, *, shared_mem=0):
        (blocks,), (threads,) = grid, block
        fits = 0 <= shared_mem <= self.max_dynamic_shared_size_bytes <= MOST_SHARED_BYTES
        if not (0 < blocks < 2**31 and 0 < threads <= 1024 and fits):
            raise KernelFault(f"{self.name}: invalid launch {grid}, {block}, {shared_mem}")
        values = [as_bytes(argument) for argument in args]
        pointers = np.array([value.ctypes.data for value in values], dtype=np.uintp)
        sizes = np.array([value.nbytes for value in values], dtype=np.intc)
        ranges = reachable(values)
        counters.launches += 1
        executed.add(self.name)
        traffic = (ctypes.c_uint64 * 2)()
        fault = runtime().launch(
            self._entry,
            ctypes.byref(Arguments(pointers.ctypes.data, sizes.ctypes.data, len(values))),
            blocks,
            threads,
            shared_mem,
            ctypes.c_void_p(ranges.ctypes.data),
            len(ranges),
            traffic if _profiles else None,
        )
        exposed.clear()
        for works in _profiles:
            work = works[self.name]
            work.launches += 1
            work.bytes += traffic[0]
            work.sector_bytes += traffic[1] * SECTOR_BYTES
            work.threads, work.shared_bytes = threads, max(work.shared_bytes, shared_mem)
        if fault:
            raise KernelFault(f"{self.name}: {fault.decode()}")


def as_bytes(argument):
    """What CuPy would pass: an address, a scalar as wide as it is, or a struct by value."""
    if isinstance(argument, ndarray):
        return np.array([argument.data.ptr], dtype=np.uint64)
    if np.size(argument) != 1:
        raise TypeError("a host array of more than one item cannot be passed to a kernel")
    return np.ascontiguousarray(argument)


def reachable(values):
    """The device arrays whose addresses are among the arguments, as merged (start, end) pairs."""
    words = {
        word
        for value in values
        if value.nbytes % 8 == 0
        for word in np.frombuffer(value.tobytes(), np.uint64).tolist()
    }
    ranges = []
    for start in sorted(words & exposed.keys()):
        end = start + exposed[start]
        if ranges and start <= ranges[-1][1]:
            ranges[-1][1] = max(ranges[-1][1], end)
        else:
            ranges.append([start, end])
    return np.array(ranges, dtype=np.uintp)

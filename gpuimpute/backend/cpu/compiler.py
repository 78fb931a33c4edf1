"""Compile the CPU's loops with Numba, and keep the machine code on disk.

A `kernel` is a loop that Python calls, and an `inline` function is a part of one. Two things differ
from plain Numba. The parts are optimised only once, inside each kernel that uses them. The cache
survives damage, and can hold code that was compiled on another machine.
"""

from __future__ import annotations

import gc
import inspect
import logging
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba import config, njit
from numba.core import event
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.codegen import JITCodeLibrary, get_host_cpu_features
from numba.core.compiler import Compiler
from numba.core.serialize import dumps

# There is no fastmath, because results must equal the GPU's. Loops allocate nothing, so they can
# run without Numba's reference counts, which cost two atomic operations for each array in a call.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "_nrt": False,
    "no_cfunc_wrapper": True,
}

# LLVM's names for families of CPUs, with the instructions that each needs. The best comes first.
_AVX2 = {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "popcnt", "sse4.2"}
_AVX512 = _AVX2 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}
CPU_FAMILIES = {"x86-64-v4": _AVX512, "x86-64-v3": _AVX2, "generic": set()}

KERNELS: list[Any] = []  # every kernel of the modules that have been imported

_FOLDER = Path(__file__).parent
_SOURCES = [*sorted(_FOLDER.glob("*.py")), _FOLDER.parent / "types.py"]
_DIGEST = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))
_WAY_OUT = "Set NUMBA_CACHE_DIR to a folder with room, and later runs will not wait."


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a loop that Python calls, and keep the result on disk if that is possible."""
    # Numba notices a change to the kernel's own file, but not to the files that it calls into.
    # The cache is looked up by name, so the name carries a digest of them all.
    function.__qualname__ += f"_{_DIGEST:08x}"
    compiled = njit(**_OPTIONS)(function)
    try:
        compiled._cache = _LoopCache(function)
    except RuntimeError:
        _CompileNotice.outlook = f"and no folder can be written to keep them. {_WAY_OUT}"
    KERNELS.append(compiled)
    return compiled


def inline(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    options: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True, "forceinline": True}
    return njit(pipeline_class=_PartCompiler, **options)(function)


def awaits_caching(kernel: Any) -> bool:
    """Whether a kernel has yet to be compiled, and another process could do that for this one."""
    if kernel.signatures or not isinstance(kernel._cache, _LoopCache):
        return False
    own_cpu = kernel.targetctx.codegen().magic_tuple()
    return not any(cpu in (own_cpu, _family_of(own_cpu)) for _, cpu, _ in kernel._cache.keys())  # noqa: SIM118


def cached_signatures(kernel: Any) -> list[Any]:
    """The types of arguments for which a kernel is on disk, for whatever CPU."""
    keys = kernel._cache.keys() if isinstance(kernel._cache, _LoopCache) else []
    return list(dict.fromkeys(signature for signature, _, _ in keys))


def cache_folder() -> str | None:
    """Where the compiled loops are kept, or None if no folder can be written."""
    return KERNELS[0]._cache.cache_path


class _PartLibrary(JITCodeLibrary):
    """The LLVM code of an `inline` function, which is neither optimised nor made machine code.

    Numba would do both for every function, and again for each caller that it is inlined into.
    """

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    @property
    def codegen(self) -> _PartLibrary:
        return self  # Numba asks for it only to call `set_env`.

    def set_env(self, name: str, environment: Any) -> None:
        """Do nothing, as there is no machine code that could hold the environment's address."""


class _PartCompiler(Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        self.state.library = _PartLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


class _Checksummed(CompileResultCacheImpl):
    """Stores a checksum with the machine code, because damaged code can crash the process."""

    def reduce(self, compiled: Any) -> tuple[bytes, int]:
        data = dumps(super().reduce(compiled))
        return data, zlib.crc32(data)

    def rebuild(self, context: Any, stored: tuple[bytes, int]) -> Any:
        data, checksum = stored
        if zlib.crc32(data) != checksum:
            raise ValueError("its checksum is wrong")
        return super().rebuild(context, pickle.loads(data))


class _LoopCache(FunctionCache):
    """Numba's cache, except that a damaged or full one only costs a compilation."""

    _impl_class = _Checksummed

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # Some releases of Numba go by the file's time, which copying an image's layers changes.
        self._cache_file._source_stamp = zlib.crc32(Path(inspect.getfile(function)).read_bytes())

    def keys(self) -> list[tuple[Any, Any, Any]]:
        """The signature, CPU and hash of the code of each entry."""
        try:
            return list(self._cache_file._load_index())
        except Exception:  # `load_overload` will report the damage.
            return []

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return the code for this very CPU, or else that for its family, or else None.

        Numba's own method first imports all that a compilation could need, SciPy included.
        """
        _, own_cpu, code_hash = self._index_key(signature, context.codegen())
        try:
            for cpu in (own_cpu, _family_of(own_cpu)):
                if (stored := self._cache_file.load((signature, cpu, code_hash))) is not None:
                    return self._impl.rebuild(context, stored)
        except Exception:  # A damaged pickle can raise anything.
            _say_once(f"The compiled loops in {self.cache_path} are damaged, and will be replaced.")
            with suppress(OSError):
                self.flush()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception as error:  # This includes a damaged index that could not be replaced.
            reason = getattr(error, "strerror", None) or "it is damaged"
            _say_once(
                f"The compiled loops cannot be kept in {self.cache_path}: {reason}. {_WAY_OUT}"
            )


@cache
def _family_of(cpu: tuple[str, str, str]) -> tuple[str, str, str]:
    """Numba's description of the best family that this CPU is in. A CPU that was named stays."""
    if config.CPU_NAME is not None:  # type: ignore[attr-defined]
        return cpu
    features = {name[1:] for name in get_host_cpu_features().split(",") if name.startswith("+")}
    family = next(name for name, needed in CPU_FAMILIES.items() if needed <= features)
    return cpu[0], family, ""


@cache
def _say_once(message: str) -> None:
    logging.getLogger("gpuimpute").warning(message)


def announce_compiling() -> None:
    """Say why the first run waits."""
    _say_once(
        "Compiling gpuimpute's loops for this CPU. That takes under a minute, "
        + _CompileNotice.outlook
    )


class _CompileNotice(event.Listener):
    """Announces the compilation of a kernel, and pauses the garbage collector while it lasts.

    Numba makes millions of small objects, and searching them for cycles would slow it down.
    """

    outlook = "and later runs reuse them."
    paused = False

    def on_start(self, started: event.Event) -> None:
        if started.data["dispatcher"] in KERNELS:
            announce_compiling()
            self.paused = gc.isenabled()
            gc.disable()

    def on_end(self, ended: event.Event) -> None:
        if self.paused and ended.data["dispatcher"] in KERNELS:
            gc.enable()


event.register("numba:compile", _CompileNotice())

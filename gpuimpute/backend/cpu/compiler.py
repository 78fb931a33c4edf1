"""How the CPU's hot loops are compiled."""

from __future__ import annotations

import logging
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba import njit
from numba.core import event
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.serialize import dumps

# No fastmath: results must equal the GPU's. Loops allocate nothing, so they can run without
# Numba's reference counts, which cost two atomic operations for each array in each call.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "_nrt": False,
    "no_cfunc_wrapper": True,
}
_INLINE: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True, "forceinline": True}

_FOLDER = Path(__file__).parent
_SOURCES = [*sorted(_FOLDER.glob("*.py")), _FOLDER.parent / "types.py"]
_DIGEST = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))
_WAY_OUT = "Set NUMBA_CACHE_DIR to a folder with room, and later runs will not wait."


class _Checksummed(CompileResultCacheImpl):
    """Damaged machine code can crash the process that loads it."""

    def reduce(self, compiled: Any) -> tuple[bytes, int]:
        data = dumps(super().reduce(compiled))
        return data, zlib.crc32(data)

    def rebuild(self, context: Any, stored: tuple[bytes, int]) -> Any:
        data, checksum = stored
        if zlib.crc32(data) != checksum:
            raise ValueError("its checksum is wrong")
        return super().rebuild(context, pickle.loads(data))


class _Cache(FunctionCache):
    """Numba's cache, except that a damaged or full one only costs a compilation."""

    _impl_class = _Checksummed

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # a damaged pickle can raise anything
            _say_once(f"The compiled loops in {self.cache_path} are damaged, and will be replaced.")
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception as error:  # also from a damaged index that could not be replaced
            reason = getattr(error, "strerror", None) or "it is damaged"
            _say_once(
                f"The compiled loops cannot be kept in {self.cache_path}: {reason}. {_WAY_OUT}"
            )


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a loop that Python calls, and keep the result on disk if that is possible."""
    # Numba notices a change to the kernel's own file, but not to the files that it calls into.
    # The cache is looked up by name, so the name carries a digest of them all.
    function.__qualname__ += f"_{_DIGEST:08x}"
    compiled = njit(**_OPTIONS)(function)
    try:
        compiled._cache = _Cache(function)
    except RuntimeError:
        _CompileNotice.outlook = f"and no folder can be written to keep them. {_WAY_OUT}"
    return compiled


def inline(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    return njit(**_INLINE)(function)


@cache
def _say_once(message: str) -> None:
    logging.getLogger("gpuimpute").warning(message)


class _CompileNotice(event.Listener):
    """Says why the first run waits."""

    outlook = "and later runs reuse them."

    def on_start(self, started: event.Event) -> None:
        module = getattr(started.data["dispatcher"].py_func, "__module__", None) or ""
        if module.startswith("gpuimpute."):
            _say_once(
                "Compiling gpuimpute's loops for this CPU. That takes under a minute, "
                + self.outlook
            )

    def on_end(self, ended: event.Event) -> None:
        pass


event.register("numba:compile", _CompileNotice())

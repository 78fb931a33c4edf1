"""How the CPU's hot loops are compiled."""

from __future__ import annotations

import logging
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit
from numba.core import event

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


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a loop that Python calls, and keep the result on disk."""
    # Numba notices a change to the kernel's own file, but not to the files that it calls into.
    # The cache is looked up by name, so the name carries a digest of them all.
    function.__qualname__ += f"_{_DIGEST:08x}"
    return njit(cache=True, **_OPTIONS)(function)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    return njit(**_INLINE)(function)


class _CompileNotice(event.Listener):
    """Says once why the first run waits."""

    told = False

    def on_start(self, started: event.Event) -> None:
        module = getattr(started.data["dispatcher"].py_func, "__module__", None) or ""
        if not self.told and module.startswith("gpuimpute."):
            self.told = True
            logging.getLogger("gpuimpute").warning(
                "Compiling gpuimpute's loops for this CPU. That takes under a minute, "
                "and later runs reuse them."
            )

    def on_end(self, ended: event.Event) -> None:
        pass


event.register("numba:compile", _CompileNotice())

"""``gpuimpute compile``."""

from __future__ import annotations

import warnings
from typing import Annotated

from typer import Option

from gpuimpute.cli.console import progress
from gpuimpute.errors import GpuImputeError, GpuImputeWarning

Portable = Annotated[
    bool,
    Option("--portable", help="Also compile for other CPUs, as an image for many machines needs."),
]


def compile_loops(portable: Portable = False) -> None:
    """Compile the CPU's loops now, so that no job has to wait for them."""
    from gpuimpute.backend.cpu.compiler import cache_folder
    from gpuimpute.cli.samples import run_every_loop
    from gpuimpute.precompile import compile_for_other_cpus

    if (folder := cache_folder()) is None:
        raise GpuImputeError("No folder can be written to keep the loops. Set NUMBA_CACHE_DIR.")
    print("Compiling for this CPU", flush=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", GpuImputeWarning)  # They would be about the sample tables.
        run_every_loop()
    with progress():
        families = compile_for_other_cpus() if portable else []
    print(f"The loops for {', '.join(['this CPU', *families])} are in {folder}.")

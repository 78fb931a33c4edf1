"""Compile the CPU's loops ahead of their first use: on several cores, or for other machines.

Numba compiles one function at a time in a process. So other processes each run a few tiny jobs,
which leaves their loops in the cache on disk. A loop that is missed here, or whose process fails,
is compiled when it is first called, as it would have been anyway.
"""

from __future__ import annotations

import os
import platform
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numba
import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.cpu import boost, growth, mixture, moments, neighbours, route
from gpuimpute.backend.cpu.backend import CpuBackend
from gpuimpute.backend.cpu.compiler import (
    CPU_FAMILIES,
    KERNELS,
    announce_compiling,
    awaits_caching,
    cached_signatures,
)
from gpuimpute.backend.cpu.lanes import LANES
from gpuimpute.backend.cpu.launcher import Threads
from gpuimpute.backend.types import NO_COMPONENT, SUBSET_WORDS, Forest, Mixture
from gpuimpute.errors import GpuImputeError
from gpuimpute.models.boosting import BinnedTable, Booster, BoostingSettings, Examples
from gpuimpute.models.forest import make_batch
from gpuimpute.progress import logger

_BINS = np.zeros((2, 1), np.uint8)
_ROWS = np.arange(2, dtype=np.int32)
_MANY_ROWS = 1000  # With ten columns, these are enough work for the kernels of a lone component.
_EVERY_LOOP = "every-loop"  # tells a process to compile all the loops that the cache lists


def _grow(host: CpuBackend, n_rows: int) -> None:
    shape = {"n_levels": np.zeros(1), "targets": np.zeros(2, np.int64), "n_classes": 0}
    settings: dict[str, Any] = {"seeds": [0], "n_trees": 1, "max_features": 1, **shape}
    host.grow(_BINS, make_batch(host, splitter="random", **settings))


def _boost(host: CpuBackend, n_rows: int) -> None:
    table = BinnedTable(_BINS, np.zeros(1, int), np.zeros(1, bool), np.zeros(1, bool))
    examples = Examples(_ROWS, np.zeros(2), np.zeros(2), np.array([0, 2]), np.zeros(1), np.ones(1))
    settings = BoostingSettings(1, max_leaves=2, min_leaf=1, rate=1.0, penalty=1.0, bag_rows=2)
    candidates, seeds = np.zeros((1, 1), int), np.zeros(1, np.uint32)
    Booster(host, table, examples, candidates, seeds, settings).grow(np.arange(1), 0)


def _route(host: CpuBackend, n_rows: int) -> None:
    one_leaf = Forest(
        n_trees=1,
        offsets=np.arange(2, dtype=np.int64),
        nodes=np.array([[0, 0, ~0, ~0]], np.int32),
        subsets=np.empty((0, SUBSET_WORDS), np.uint32),
        values=np.zeros(1, np.float32),
        labels=np.empty(0, np.int32),
        entry_offsets=np.empty(0, np.int64),
        leaf_weights=np.empty(0, np.int32),
    )
    host.predict(one_leaf, _BINS, _ROWS, np.array([0, 2], np.int64), 1)
    host.apply(one_leaf, _BINS)


def _fill_from_donors(host: CpuBackend, n_rows: int) -> None:
    leaves, values = np.zeros((1, 2), np.int32), np.zeros((2, 1))
    index = host.index_leaves(leaves, np.arange(2, dtype=np.int64), 2)
    host.fill_nearest(leaves, index, 1, True, values, np.zeros(1, np.int32), values == 0)


def _mixtures(n_rows: int) -> list[tuple[Mixture, np.ndarray]]:
    """A lone component, with few rows and with many. Large tables get kernels of their own."""
    log_weights = np.where(np.arange(LANES) == 0, 0.0, NO_COMPONENT)[None]
    lone = Mixture(np.zeros((1, 1, LANES)), np.ones((1, 1, 1, LANES)), log_weights)
    sizes = [1, mixture.LEAST_LONE_WORK] if n_rows >= _MANY_ROWS else [1]
    return [(lone, np.zeros((size, 1))) for size in sizes]


def _expect(host: CpuBackend, n_rows: int) -> None:
    for model, scores in _mixtures(n_rows):
        host.expect(model, scores)


def _sum_moments(host: CpuBackend, n_rows: int) -> None:
    for model, scores in _mixtures(n_rows):
        moments.sum_moments(host.threads, model, scores)


class WarmUp(NamedTuple):
    """A tiny job. No two share a kernel, because Numba's cache cannot merge their writes."""

    run: Callable[[CpuBackend, int], None]  # It is told the number of rows of the real table.
    kernel: Any  # the one whose presence in the cache shows that the job is not needed
    cost: float  # its time to compile, in seconds on one machine
    beside_gpu: bool = False  # whether the host runs these loops in a job on a GPU too


WARM_UPS = {
    "grow": WarmUp(_grow, growth.grow_trees, 4.0),
    "route": WarmUp(_route, route.predict_queries, 2.7),
    "boost": WarmUp(_boost, boost.boost_outputs, 2.4),
    "moments": WarmUp(_sum_moments, moments.sum_parts, 2.0, beside_gpu=True),
    "expect": WarmUp(_expect, mixture.expect_rows, 1.5, beside_gpu=True),
    "donors": WarmUp(_fill_from_donors, neighbours.fill_queries, 1.3),
}
_STARTING_COST = 1.5  # of a new process, in the same units


def compile_ahead(backend: Backend, n_rows: int) -> None:
    """Compile what fitting a table of `n_rows` will need, with a process for each CPU thread."""
    n_processes = Threads(backend.n_jobs).count
    needed = [
        name
        for name, job in WARM_UPS.items()
        if (backend.name == "cpu" or job.beside_gpu) and awaits_caching(job.kernel)
    ]
    # In a frozen application, `sys.executable` is the application and not Python.
    can_start_python = sys.executable and not getattr(sys, "frozen", False)
    if n_processes == 1 or len(needed) < 2 or not can_start_python:
        return
    announce_compiling()
    own, *others = share_out(needed, n_processes)
    with ExitStack() as running:
        try:
            workers = [_start_worker(running, [str(n_rows), *names]) for names in others]
        except OSError as error:
            logger.info("No other process can help to compile: %s", error)
            return
        _warm_up(own, n_rows)
        for failure in _failures(workers):
            logger.info("A process that was helping to compile failed: %s", failure)


def run_warm_ups() -> None:
    """Compile, in this process, all that `compile_ahead` would for a large table."""
    _warm_up(list(WARM_UPS), _MANY_ROWS)


def compile_for_other_cpus() -> list[str]:
    """Compile each loop in the cache again, for every family of CPUs. Return the families."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    families = [name for name in CPU_FAMILIES if is_x86 or not name.startswith("x86")]
    for family in families:  # They write to the same index files, so they must take turns.
        logger.info("Compiling for %s", family)
        settings = {"NUMBA_CPU_NAME": family, "NUMBA_CPU_FEATURES": ""}
        with ExitStack() as running:
            if failures := _failures([_start_worker(running, [_EVERY_LOOP], **settings)]):
                raise GpuImputeError(f"Cannot compile for {family}: {failures[0]}")
    return families


def share_out(names: Sequence[str], n_processes: int) -> list[list[str]]:
    """Give each job, the longest first, to the process with least work. This one is the first."""
    loads = [0.0] + [_STARTING_COST] * (n_processes - 1)
    shares: list[list[str]] = [[] for _ in loads]
    for name in sorted(names, key=lambda name: -WARM_UPS[name].cost):
        idlest = loads.index(min(loads))
        shares[idlest].append(name)
        loads[idlest] += WARM_UPS[name].cost
    return [share for share in shares if share]


def _start_worker(
    running: ExitStack, arguments: Sequence[str], **settings: str
) -> subprocess.Popen[str]:
    """Run this module in a process that finds the same packages and the same cache as this one."""
    cache = numba.config.CACHE_DIR  # type: ignore[attr-defined]
    shared = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "NUMBA_CACHE_DIR": cache}
    worker = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, *arguments],
        env=os.environ | shared | settings,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    running.enter_context(worker)
    running.callback(worker.kill)  # After Ctrl-C it must not compile on.
    return worker


def _failures(workers: Sequence[subprocess.Popen[str]]) -> list[str]:
    """Wait for the processes, and return the last words of those that failed."""
    complaints = [worker.communicate()[1].strip().rpartition("\n")[2] for worker in workers]
    return [text for text, worker in zip(complaints, workers, strict=True) if worker.returncode]


def _warm_up(names: Sequence[str], n_rows: int) -> None:
    for name in names:
        WARM_UPS[name].run(CpuBackend(n_jobs=1), n_rows)


def _compile_every_loop() -> None:
    """Nothing is run, because this machine may lack the instructions that are compiled for."""
    for loop in KERNELS:
        for signature in cached_signatures(loop):
            loop.compile(signature)


if __name__ == "__main__":
    if sys.argv[1] == _EVERY_LOOP:
        _compile_every_loop()
    else:
        _warm_up(sys.argv[2:], int(sys.argv[1]))

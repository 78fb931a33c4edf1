"""What the CUDA kernels ask of a GPU, counted with no GPU by the tests' emulator and by NVRTC."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from bench.context import Context, Skipped
from gpuimpute.backend import Backend
from gpuimpute.backend.cuda.backend import CudaBackend
from gpuimpute.backend.cuda.compiler import COMPILE_OPTIONS, all_sources
from gpuimpute.backend.types import NO_COMPONENT, TARGET_UNIT, Mixture
from gpuimpute.models.forest import make_batch

RELEASED = Path(__file__).with_name("kernels-0.1.0.json")  # this suite on that release's kernels
N_COLUMNS = 50
NVRTC, ARCHITECTURE = 12, 90  # the last NVRTC 12 is final, so its registers do not drift
LARGE_NODES = ("_tiles", "choose_", "enqueue_children")  # parts of the kernels' names

# One multiprocessor of compute capability 9.0.
MOST_WARPS, MOST_BLOCKS, REGISTERS, SHARED_BYTES, RESERVED_BYTES = 64, 32, 2**16, 228 * 1024, 1024

Job = Callable[[], object]


def expect(gpu: Backend) -> Job:
    """128 rows with 20% gaps, and the 27 components that a large table gets."""
    rng, d = np.random.default_rng(0), N_COLUMNS
    roots = rng.normal(size=(2, 16, d, d)) / d
    precisions = np.einsum("bcij,bckj->bikc", roots, roots) + np.eye(d)[:, :, None]
    log_weights = np.where(np.arange(32) < 27, 0.0, NO_COMPONENT).reshape(2, 16)
    mixture = Mixture(*map(gpu.to_device, (rng.normal(size=(2, d, 16)), precisions, log_weights)))
    scores = np.where(rng.random((128, d)) < 0.2, np.nan, rng.normal(size=(128, d)))
    return partial(gpu.expect, mixture, gpu.to_device(scores))


def grow(gpu: Backend, n_rows: int, n_classes: int, **settings: Any) -> Job:
    """One tree on every row of a table of normal columns."""
    values = np.random.default_rng(0).normal(size=(n_rows, N_COLUMNS))
    signal = np.tanh(values[:, :10].sum(axis=1) / 4)
    targets = ((signal + 1) / 2 * n_classes if n_classes else signal * TARGET_UNIT).astype(np.int64)
    batch = make_batch(
        gpu,
        n_levels=np.zeros(N_COLUMNS),
        targets=targets,
        n_classes=n_classes,
        seeds=[0],
        n_trees=1,
        bag=1.0,
        **settings,
    )
    bins = np.clip(128 + 30 * values, 0, 255).astype(np.uint8)
    return partial(gpu.grow, gpu.to_device(bins), batch)


def fill(gpu: Backend) -> Job:
    """16 rows, each with 35 leaf-mates in each of 100 trees."""
    rng, n_rows, n_leaves = np.random.default_rng(0), 7000, 200
    leaves = gpu.to_device(rng.integers(n_leaves, size=(100, n_rows), dtype=np.int32))
    index = gpu.index_leaves(leaves, gpu.to_device(np.arange(101) * n_leaves), 128)
    donors = rng.normal(size=(n_rows, N_COLUMNS))
    donors[rng.random(donors.shape) < 0.2] = np.nan
    cells = map(gpu.to_device, (donors, np.zeros(N_COLUMNS, np.int32), np.isnan(donors[:16])))
    return partial(gpu.fill_nearest, gpu.to_device(leaves[:, :16]), index, 20, True, *cells)


_random = partial(grow, splitter="random")
CASES: dict[str, Callable[[Backend], Job]] = {
    "mixture": expect,
    "proximity tree": lambda gpu: _random(
        gpu, 2**14, 2, max_features=1, min_leaf=3, content="nothing"
    ),
    "column tree": lambda gpu: _random(gpu, 6700, 0, max_features=35, min_split=5),
    "shallow tree": lambda gpu: _random(gpu, 2**14, 0, max_features=10, max_depth=4),
    "best-split tree": lambda gpu: grow(gpu, 2**14, 3, max_features=7, max_depth=6),
    "proximity fill": fill,
}


def count(case: str) -> dict[str, Any]:
    """Run a case on the emulator."""
    from tests.backend.emulator import arrays, kernels, module

    job = CASES[case](CudaBackend(module.cupy, 0, 1, None))
    arrays.counters.reset()
    with kernels.profile() as works:
        job()
    totals = {name: getattr(arrays.counters, name) for name in ("launches", "operations", "syncs")}
    return totals | {"kernels": {name: vars(work) for name, work in sorted(works.items())}}


def run(context: Context) -> dict[str, Any]:
    if find_spec("tests") is None or shutil.which("g++") is None:
        raise Skipped("the emulator needs g++ and the tests/ folder")
    from tests.backend import nvrtc

    if not nvrtc.installed(NVRTC):
        raise Skipped(f"{nvrtc.PACKAGES[NVRTC]} is not installed")
    resources = {}
    for source in all_sources():
        _, report = nvrtc.compile_source(source.text, ARCHITECTURE, COMPILE_OPTIONS, NVRTC)
        resources |= nvrtc.resources(report)
    return {"cases": {case: count(case) for case in CASES}, "resources": resources}


def occupancy(threads: int, shared_bytes: int, registers: int, static_bytes: int) -> float:
    """The share of a multiprocessor's warps that can be resident."""
    warps = threads // 32
    # A quarter of the multiprocessor deals its registers to whole warps, 8 a thread at a time.
    by_registers = 4 * (REGISTERS // 4 // (32 * 8 * -(-registers // 8))) // warps
    by_memory = SHARED_BYTES // (shared_bytes + static_bytes + RESERVED_BYTES)
    return warps * min(MOST_BLOCKS, MOST_WARPS // warps, by_registers, by_memory) / MOST_WARPS


def traffic(counts: dict[str, Any], measure: str, parts: tuple[str, ...] = ("",)) -> int:
    """Add up "bytes" or "sector_bytes" over the kernels with one of `parts` in their names."""
    works = counts["kernels"].items()
    return sum(work[measure] for name, work in works if any(part in name for part in parts))


def render(result: dict[str, Any], folder: Path) -> str:
    from bench import draw

    released = json.loads(RELEASED.read_text())
    by_case, launched = [], {}
    for case, now in result["cases"].items():
        before = released["cases"][case]
        for part, parts in {"": ("",), ", large nodes only": LARGE_NODES}.items():
            if not traffic(now, "bytes", parts):
                continue
            row = [case + part]
            for measure in ("bytes", "sector_bytes"):
                ours, theirs = (traffic(counts, measure, parts) for counts in (now, before))
                row.append(f"{ours / 1e6:,.1f} ({ours / theirs:.2f})")
            calls = ("launches", "operations", "syncs")
            by_case.append(row + ["" if part else f"{now[k]} ({before[k]})" for k in calls])
        launched = now["kernels"] | launched
    by_kernel = []
    for name, work in sorted(launched.items()):
        own = result["resources"][name]
        share = occupancy(work["threads"], work["shared_bytes"], **own)
        by_kernel.append(f"`{name}` {own['registers']}, {share:.0%}")
    calls = ["Launches (0.1.0)", "CuPy calls (0.1.0)", "Synchronisations (0.1.0)"]
    return "\n\n".join(
        [
            draw.table(["Case", "MB asked for (over 0.1.0)", "MB in sectors", *calls], by_case),
            f"Registers and occupancy: {'; '.join(by_kernel)}.",
        ]
    )

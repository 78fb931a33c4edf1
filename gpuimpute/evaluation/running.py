"""Run a plan's resamples in chunks, here or on an executor's workers."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuimpute.evaluation.batched import BatchedFits
from gpuimpute.evaluation.looped import LoopedFits
from gpuimpute.evaluation.plans import ResamplingPlan
from gpuimpute.evaluation.scores import HeldOut, Score
from gpuimpute.evaluation.totals import RunningTotals

Fits = BatchedFits | LoopedFits
Chunk = tuple[int, int, HeldOut]

# Each task carries the table, so there are few; an executor does not tell its number of workers.
_MAX_TASKS = 32
_SECONDS_BETWEEN_REPORTS = 1.0

_log = logging.getLogger("gpuimpute")


def run_plan(
    fits: Fits, plan: ResamplingPlan, score: Score, seeds: np.ndarray, executor: Any, name: str
) -> RunningTotals:
    """Fit and score every resample. `seeds` is (n_resamples,)."""
    _log.info("%s: %s", name, plan.description)
    totals = RunningTotals(score, fits.labels, plan.n_resamples)
    chunks = _here(fits, plan, 0, seeds) if executor is None else _on(executor, fits, plan, seeds)
    reported = time.monotonic()
    for start, stop, held_out in chunks:
        totals.add(start, stop, held_out)
        if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
            reported = time.monotonic()
            _log.info("%s: %d of %d resamples done", name, stop, plan.n_resamples)
    return totals


def _here(fits: Fits, plan: ResamplingPlan, first: int, seeds: np.ndarray) -> Iterator[Chunk]:
    size, done = fits.chunk_size(), 0
    while done < len(seeds):
        own = seeds[done : done + size]
        try:
            held_out = fits.predict(plan, first + done, own)
        except MemoryError:
            if len(own) == 1:
                raise
            size = len(own) // 2
            _log.info("Out of memory; going on with %d resamples at a time", size)
            continue
        yield first + done, first + done + len(own), held_out
        done += len(own)


def _task(fits: Fits, plan: ResamplingPlan, first: int, seeds: np.ndarray) -> list[Chunk]:
    return list(_here(fits, plan, first, seeds))


def _on(executor: Any, fits: Fits, plan: ResamplingPlan, seeds: np.ndarray) -> Iterator[Chunk]:
    size = -(-plan.n_resamples // _MAX_TASKS)
    pending = deque(
        executor.submit(_task, fits, plan, first, seeds[first : first + size])
        for first in range(0, plan.n_resamples, size)
    )
    try:
        while pending:
            yield from pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()

"""Run a plan's resamples in chunks, here or on an executor's workers."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpuimpute.evaluation.batched import BatchedFits
from gpuimpute.evaluation.looped import LoopedFits
from gpuimpute.evaluation.plans import ResamplingPlan
from gpuimpute.evaluation.predictions import Predictions
from gpuimpute.evaluation.totals import Tally
from gpuimpute.progress import share_done

Fits = BatchedFits | LoopedFits
Chunk = tuple[int, int, Predictions]  # its first resample, the one after its last, and their result

# Each task carries the table, so there are few. An executor does not tell its number of workers.
_MAX_TASKS = 32
_SECONDS_BETWEEN_REPORTS = 1.0

_log = logging.getLogger("gpuimpute")


def run_plan(
    fits: Fits,
    plan: ResamplingPlan,
    tallies: Sequence[Tally],
    seeds: np.ndarray,
    executor: Any,
    name: str,
) -> None:
    """Fit every resample, and add its predictions to each tally. `seeds` is (n_resamples,)."""
    _log.info("%s: %s", name, plan.description, extra=share_done(name, 0, plan.n_resamples))
    if executor is None:
        chunks = _run_here(fits, plan, 0, seeds)
    else:
        chunks = _run_on_workers(executor, fits, plan, seeds)
    reported = time.monotonic()
    for start, stop, predictions in chunks:
        for tally in tallies:
            tally.add(start, stop, predictions)
        if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
            reported = time.monotonic()
            done = stop, plan.n_resamples
            _log.info("%s: %d of %d resamples done", name, *done, extra=share_done(name, *done))


def _run_here(fits: Fits, plan: ResamplingPlan, first: int, seeds: np.ndarray) -> Iterator[Chunk]:
    """Run one resample for each of `seeds`, from `first` on. Halve a chunk that is too large."""
    size, done = fits.chunk_size(plan), 0
    while done < len(seeds):
        own = seeds[done : done + size]
        try:
            predictions = fits.predict(plan, first + done, own)
        except MemoryError:
            if len(own) == 1:
                raise
            size = len(own) // 2
            _log.info("Out of memory; going on with %d resamples at a time", size)
            continue
        yield first + done, first + done + len(own), predictions
        done += len(own)


def _task(fits: Fits, plan: ResamplingPlan, first: int, seeds: np.ndarray) -> list[Chunk]:
    """What a worker runs. Its predictions go to the host, so that they can be sent back."""
    chunks = _run_here(fits, plan, first, seeds)
    return [(start, stop, found.map(fits.backend.to_host)) for start, stop, found in chunks]


def _run_on_workers(
    executor: Any, fits: Fits, plan: ResamplingPlan, seeds: np.ndarray
) -> Iterator[Chunk]:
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

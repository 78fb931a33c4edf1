"""Run a kernel over ranges of work on several threads. Kernels release the GIL."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import joblib

# In rough nanoseconds: the work that pays for a thread, and the most between looks for Ctrl-C.
_LEAST_COST, _MOST_COST = 300_000, 200_000_000
_SPANS_A_THREAD = 16


class Threads:
    def __init__(self, n_jobs: int | None) -> None:
        wanted = -1 if n_jobs is None else int(n_jobs)
        self.count = wanted if wanted > 0 else max(1, joblib.cpu_count() + 1 + wanted)

    def share(self, work: Callable[[Iterator[tuple[int, int]]], None], n: int, cost: int) -> None:
        """Call `work` once on each thread, with the next ranges of 0..n that no thread has taken.

        `cost` is the rough time of one item, in nanoseconds.
        """
        cost = max(cost, 1)
        even = n if self.count == 1 else n // (self.count * _SPANS_A_THREAD)
        size = max(1, min(max(even, _LEAST_COST // cost), _MOST_COST // cost))
        firsts = iter(range(0, n, size))
        lock, stop = threading.Lock(), threading.Event()

        def spans() -> Iterator[tuple[int, int]]:
            while not stop.is_set():
                with lock:
                    first = next(firsts, None)
                if first is None:
                    return
                yield first, min(first + size, n)

        n_others = min(self.count, -(-n // size)) - 1
        if n_others < 1:
            work(spans())
            return
        with ThreadPoolExecutor(n_others, "gpuimpute") as pool:
            others = [pool.submit(work, spans()) for _ in range(n_others)]
            try:
                work(spans())
            finally:
                stop.set()
            for other in others:
                other.result()

    def run(
        self,
        kernel: Callable[..., None],
        n: int,
        cost: int,
        *arguments: Any,
        scratch: Callable[[], tuple[Any, ...]] = tuple,
    ) -> None:
        """Call ``kernel(first, last, *arguments, *scratch())``; each thread has its own scratch."""

        def work(spans: Iterator[tuple[int, int]]) -> None:
            own = scratch()
            for first, last in spans:
                kernel(first, last, *arguments, *own)

        self.share(work, n, cost)

"""Run a kernel over ranges of work on several threads. Kernels release the GIL."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import joblib

# In rough nanoseconds: the work that pays for a thread, and the most between looks for Ctrl-C.
_LEAST_COST, _MOST_COST = 300_000, 200_000_000


class Threads:
    def __init__(self, n_jobs: int | None) -> None:
        wanted = -1 if n_jobs is None else int(n_jobs)
        self.count = wanted if wanted > 0 else max(1, joblib.cpu_count() + 1 + wanted)

    def share(self, work: Callable[[Iterator[tuple[int, int]]], None], n: int, cost: int) -> None:
        """Call `work` once on each thread, with the next ranges of 0..n that no thread has taken.

        `cost` is the rough time of one item, in nanoseconds.
        """
        least, most = (max(1, limit // max(cost, 1)) for limit in (_LEAST_COST, _MOST_COST))
        # Ranges shrink as the work runs out, so that the threads finish together.
        shares = 1 if self.count == 1 else 3 * self.count
        lock, stop, taken = threading.Lock(), threading.Event(), 0

        def spans() -> Iterator[tuple[int, int]]:
            nonlocal taken
            while not stop.is_set():
                with lock:
                    first = taken
                    last = taken = min(first + min(max((n - first) // shares, least), most), n)
                if first == last:
                    return
                yield first, last

        n_others = min(self.count, -(-n // least)) - 1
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

        if n * cost <= _LEAST_COST:
            kernel(0, n, *arguments, *scratch())
            return

        def work(spans: Iterator[tuple[int, int]]) -> None:
            own = scratch()
            for first, last in spans:
                kernel(first, last, *arguments, *own)

        self.share(work, n, cost)

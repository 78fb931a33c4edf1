"""Fit and fill on the workers of a Dask cluster."""

from __future__ import annotations

import logging
import secrets
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import dask
import pyarrow as pa
from dask.system import CPU_COUNT
from distributed import (
    Client,
    KilledWorker,
    LocalCluster,
    WorkerPlugin,
    as_completed,
    default_client,
    get_worker,
)

from gpuimpute._version import __version__
from gpuimpute.backend import gpu_present
from gpuimpute.errors import DeviceError, GpuImputeError, InputError
from gpuimpute.io.base import Chunk
from gpuimpute.jobs.counts import FillCounts
from gpuimpute.jobs.folders import FileTask
from gpuimpute.jobs.streaming import fill_table, filler_of

logger = logging.getLogger("gpuimpute")

T = TypeVar("T")

LOOPBACK = "127.0.0.1"
CONNECT_SECONDS = 30
CHUNKS_PER_WORKER = 2

# One task uses all the threads or the GPU of its process, and sizes its workspace as if alone.
_ONE_AT_A_TIME = threading.Lock()


def threads_per_worker(n_workers: int) -> int:
    """This machine's cores, shared between local workers."""
    return max(1, CPU_COUNT // n_workers)


@contextmanager
def connect(scheduler: str | None, n_workers: int | None, device: str) -> Iterator[Workers]:
    """Join the cluster at `scheduler`, or start `n_workers` processes that listen on loopback."""
    with ExitStack() as stack:
        # Rows travel inside their tasks so that they outlive a worker, which Dask warns against.
        quiet = {"distributed.admin.large-graph-warning-threshold": "1TB"}
        stack.enter_context(dask.config.set(quiet))
        if scheduler is None:
            logger.info("Starting %d workers", n_workers)
            client = Client(stack.enter_context(_local_cluster(n_workers, device)))
        else:
            logger.info("Connecting to %s", scheduler)
            try:
                client = Client(scheduler, timeout=CONNECT_SECONDS)
            except (OSError, ValueError) as error:
                raise InputError(f"--scheduler {scheduler} cannot be reached: {error}") from error
        stack.enter_context(client)
        if not client.nthreads():
            logger.info("Waiting for a worker to join")
            client.wait_for_workers(1)
        refuse_other_releases()
        try:
            yield Workers(client)
        except KilledWorker as error:
            raise GpuImputeError(
                "A task took down every worker that tried it, which usually means too little "
                "memory. Lower --memory or --max-fit-rows."
            ) from error


def _local_cluster(n_workers: int | None, device: str) -> Any:
    options = {
        "n_workers": n_workers,
        "host": LOOPBACK,
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard": False, "dashboard_address": f"{LOOPBACK}:0"},
        "silence_logs": logging.CRITICAL,
    }
    if device == "cpu" or (device == "auto" and not gpu_present()):
        return LocalCluster(threads_per_worker=1, memory_limit=0, **options)
    if device not in ("auto", "cuda"):
        raise InputError(
            f"--workers gives each worker a GPU of its own, so --device {device} cannot be used. "
            "Pass --device cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if not gpu_present():
        raise DeviceError("--device cuda: this machine has no GPU. Pass --device cpu.")
    try:
        from dask_cuda import LocalCUDACluster
        from dask_cuda.utils import get_n_gpus
    except ImportError as error:
        raise DeviceError(
            f"--workers on GPUs needs dask-cuda ({error}): install 'gpuimpute[dask-cuda12]' or "
            "'gpuimpute[dask-cuda13]' to suit your CUDA version, or pass --device cpu."
        ) from error
    if n_workers is not None and n_workers > (n_gpus := get_n_gpus()):
        raise InputError(
            f"--workers {n_workers} needs a GPU for each worker, and {n_gpus} can be seen. "
            f"Pass --workers {n_gpus}, or --device cpu."
        )
    # Its default would give the worker that fits only a share of the host's memory.
    return LocalCUDACluster(memory_limit=0, **options)


class _Model(WorkerPlugin):
    """Holds a fitted imputer. Dask hands a plugin once to each worker, also to those that join."""

    def __init__(self, imputer: Any) -> None:
        self.imputer = imputer


def _only_in_this_release(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function, so that a worker with another release refuses it. Its fills would differ."""
    release = __version__

    # Dask sends the code of a nested function, so this also runs on releases that lack it.
    def checked(*arguments: Any) -> Any:
        from gpuimpute._version import __version__ as on_worker

        if on_worker != release:
            raise InputError(
                f"A Dask worker has gpuimpute {on_worker}, and this process has "
                f"{release}. Install the same release on every machine."
            )
        return function(*arguments)

    return checked


def refuse_other_releases() -> None:
    """Check every worker of the current cluster, if there is one, before it is given work."""
    try:
        client = default_client()
    except ValueError:
        return
    client.run(_only_in_this_release(tuple))


def run_alone(function: Callable[..., Any], *arguments: Any) -> tuple[Any, list[Warning]]:
    """Call `function` on a worker, and bring its warnings back with its result."""
    with _ONE_AT_A_TIME, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        result = function(*arguments)
    return result, [w.message for w in caught if isinstance(w.message, UserWarning)]


def reissue(outcome: tuple[Any, list[Warning]]) -> Any:
    """Repeat the warnings from `run_alone` in this process, and return its result."""
    for warning in outcome[1]:
        warnings.warn(warning, stacklevel=2)
    return outcome[0]


def _imputer(name: str) -> Any:
    plugin = get_worker().plugins[name]
    assert isinstance(plugin, _Model)
    return plugin.imputer


def _key(function: Callable[..., Any]) -> str:
    return f"{function.__name__}-{secrets.token_hex(16)}"


def _with_imputer(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    return function(_imputer(name), *arguments)


def _fill_table(imputer: Any, table: pa.Table, first_row: int) -> tuple[pa.Table, FillCounts]:
    return fill_table(imputer, table)


def _fill_file(imputer: Any, task: FileTask) -> FillCounts:
    return task.run(filler_of(imputer))


class Workers:
    """The workers behind a client."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.count = len(client.nthreads())
        self._model = f"gpuimpute-{secrets.token_hex(8)}"

    def _submit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        task = _only_in_this_release(run_alone)
        return self.client.submit(task, function, *arguments, key=_key(function))

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run one function on a worker, which may have a GPU where this process has none."""
        return reissue(self._submit(function, *arguments).result())

    @contextmanager
    def holding(self, imputer: Any) -> Iterator[None]:
        """Keep a fitted imputer on every worker, for the methods below."""
        self.client.register_plugin(_Model(imputer), name=self._model)
        try:
            yield
        finally:
            self.client.unregister_worker_plugin(self._model)

    def fill_chunks(
        self, chunks: Iterator[Chunk], first_row: int
    ) -> Iterator[tuple[Chunk, pa.Table, FillCounts]]:
        """A `ChunkFiller`."""
        return ((chunk, *found) for chunk, found in self.map_chunks(_fill_table, chunks, first_row))

    def fill_files(self, tasks: list[FileTask]) -> Iterator[FillCounts]:
        """Have each file read, filled and written by one worker."""
        return self.map(_fill_file, tasks)

    def map_chunks(
        self, function: Callable[[Any, pa.Table, int], T], chunks: Iterator[Chunk], first_row: int
    ) -> Iterator[tuple[Chunk, T]]:
        """Call ``function(imputer, rows, first_row)`` for each chunk, and yield them in order.

        A few chunks for each worker are under way at a time.
        """
        pending: deque[tuple[Chunk, Any]] = deque()

        def oldest() -> tuple[Chunk, T]:
            chunk, future = pending.popleft()
            return chunk, reissue(future.result())

        for chunk in chunks:
            pending.append((chunk, self._submit_held(function, chunk.table, first_row)))
            first_row += len(chunk.table)
            if len(pending) > CHUNKS_PER_WORKER * self.count:
                yield oldest()
        while pending:
            yield oldest()

    def map_in_order(
        self, function: Callable[..., Any], pieces: Iterator[pa.Table], *arguments: Any
    ) -> Iterator[Any]:
        """Give `function` the held imputer and each piece, with a few under way on each worker."""
        pending: deque[Any] = deque()
        for piece in pieces:
            pending.append(self._submit_held(function, piece, *arguments))
            if len(pending) > CHUNKS_PER_WORKER * self.count:
                yield reissue(pending.popleft().result())
        while pending:
            yield reissue(pending.popleft().result())

    def map(self, function: Callable[[Any, Any], T], items: list[Any]) -> Iterator[T]:
        """Yield ``function(imputer, item)`` for each item, in the order in which they finish."""
        for future in as_completed([self._submit_held(function, item) for item in items]):
            yield reissue(future.result())

    def _submit_held(self, function: Callable[..., Any], *arguments: Any) -> Any:
        call = _with_imputer, self._model, function, *arguments
        return self.client.submit(run_alone, *call, key=_key(function))

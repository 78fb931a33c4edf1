"""What ``impute`` and ``apply`` share: checks before the work, the cluster, and the last words."""

from __future__ import annotations

import json
import logging
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from gpuimpute._version import __version__
from gpuimpute.backend import get_backend
from gpuimpute.cli.console import progress
from gpuimpute.cli.summary import print_summary
from gpuimpute.errors import InputError
from gpuimpute.io import ReadOptions, Source, access, open_source
from gpuimpute.io.sources import Expected, FolderSource
from gpuimpute.io.writers import check_format, is_parquet, names_a_file
from gpuimpute.jobs.folders import FolderJob
from gpuimpute.jobs.streaming import Output, chunk_bytes

if TYPE_CHECKING:
    from gpuimpute.jobs.cluster import Workers

logger = logging.getLogger("gpuimpute")


@dataclass
class Run:
    """The flags that say what to read and write, and where to compute."""

    input: str
    output: str
    mask: str | None
    device: str
    jobs: int | None
    memory: str | None
    resume: bool
    workers: int | None
    scheduler: str | None
    started: float = field(default_factory=time.monotonic)
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.workers and self.scheduler:
            raise InputError(
                "Pass --workers to start a cluster or --scheduler to join one, not both."
            )
        if (self.workers or self.scheduler) and find_spec("distributed") is None:
            raise InputError("--workers and --scheduler need Dask: install 'gpuimpute[dask]'.")
        self.n_bytes = chunk_bytes(self.memory)

    def check_paths(
        self,
        reads: Mapping[str, str] | None = None,
        writes: Mapping[str, str | None] | None = None,
    ) -> None:
        """Refuse to write one file over another that this run uses."""
        taken = {access.identity(url): role for role, url in (reads or {}).items()}
        if self.input != access.STREAM:
            taken[access.identity(self.input)] = "the input"
        for flag, url in {"-o": self.output, "--mask": self.mask, **(writes or {})}.items():
            if url is None:
                continue
            if not url or (url == access.STREAM and flag != "-o"):
                raise InputError(f"{flag} needs the name of a file; got {url!r}.")
            path, is_table = access.identity(url), flag in ("-o", "--mask")
            for other, role in taken.items():
                if path == other or (is_table and path.startswith(f"{other}/")):
                    place = "is also" if path == other else "lies inside"
                    raise InputError(f"{flag} {url} {place} {role}. Choose another name.")
            taken[path] = flag
            if is_table:
                check_format(url)
            if not is_table or names_a_file(url):
                access.check_writable(url)

    @contextmanager
    def start(self, quiet: bool) -> Iterator[None]:
        """Show progress, and check the device before any file is read."""
        with progress(quiet) as self.warnings, _tidy_termination():
            if not (self.workers or self.scheduler):
                get_backend(**self.computing())
            yield

    def open(
        self, reading: ReadOptions, expected: Expected = None
    ) -> AbstractContextManager[Source]:
        logger.info("Reading %s", "standard input" if self.input == access.STREAM else self.input)
        return open_source(self.input, reading, expected)

    def computing(self) -> dict[str, Any]:
        """The imputer's options that never change a result."""
        jobs = self.jobs
        if self.workers and jobs is None:
            from gpuimpute.jobs.cluster import threads_per_worker

            jobs = threads_per_worker(self.workers)
        return {"device": self.device, "n_jobs": jobs, "memory": self.memory}

    def target(
        self, source: Source, complete: Sequence[str], settings: Any, *, fitted_here: bool
    ) -> Output | FolderJob:
        """Check the outputs against the input. `complete` names columns that may keep no gap."""
        output = Output(self.output, self.mask, tuple(complete), self.n_bytes)
        if isinstance(source, FolderSource) and not names_a_file(self.output):
            if self.mask and names_a_file(self.mask):
                raise InputError(f"-o is a folder, so --mask must be one too; got {self.mask}.")
            settings = [settings, __version__]
            return FolderJob(source, output, settings, fitted_here=fitted_here, resume=self.resume)
        if self.resume:
            raise InputError("--resume needs a folder of Parquet files as IN, and a folder as OUT.")
        for url in output.urls:
            access.check_writable(url)
        check_format(self.output, source)
        if self.output == access.STREAM and is_parquet(self.output, source) and sys.stdout.isatty():
            raise InputError("Parquet is not for a terminal. Redirect it, or name a file with -o.")
        return output

    def cluster(self) -> AbstractContextManager[Workers | None]:
        if not (self.workers or self.scheduler):
            return nullcontext()
        from gpuimpute.jobs.cluster import connect

        return connect(self.scheduler, self.workers, self.device)

    def finish(self, summary: dict[str, Any], as_json: bool) -> None:
        """Print the summary, on standard error if standard output holds the table."""
        seconds = round(time.monotonic() - self.started, 2)
        summary = summary | {"mask": self.mask, "warnings": self.warnings, "seconds": seconds}
        aside = self.output in (access.STREAM, "/dev/stdout")
        if as_json:
            text = json.dumps(summary, indent=2, allow_nan=False)
            print(text, file=sys.stderr if aside else sys.stdout)
        else:
            print_summary(summary, stderr=aside)


@contextmanager
def _tidy_termination() -> Iterator[None]:
    """Unwind on SIGTERM as on Ctrl-C, so that a stopped job removes its partial files."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)

"""What ``impute`` and ``apply`` share: checks before the work, the cluster, and the last words."""

from __future__ import annotations

import json
import logging
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from gpuimpute.backend import get_backend
from gpuimpute.cli.console import progress
from gpuimpute.cli.options import AbsentRows, Display, JobOptions, Machine, Outputs
from gpuimpute.cli.summary import print_summary
from gpuimpute.errors import InputError
from gpuimpute.io import access
from gpuimpute.io.base import Expected, Planned, Reader
from gpuimpute.io.delimited.writer import CSV
from gpuimpute.io.excel.formats import WORKBOOK
from gpuimpute.io.formats import check_format, names_a_file, open_reader, output_format
from gpuimpute.io.options import ReadOptions
from gpuimpute.io.parquet import FolderReader
from gpuimpute.jobs.files import indicator_names, with_absent_rows
from gpuimpute.jobs.folders import FolderJob
from gpuimpute.jobs.streaming import Destination, chunk_bytes
from gpuimpute.rules.files import keys_for
from gpuimpute.table.parsing import as_number

if TYPE_CHECKING:
    from gpuimpute.jobs.cluster import Workers

logger = logging.getLogger("gpuimpute")


@dataclass
class Run:
    """The flags that say what to read and write, and where to compute."""

    input: str
    outputs: Outputs
    machine: Machine
    display: Display
    batch: JobOptions = field(default_factory=JobOptions)
    started: float = field(default_factory=time.monotonic)
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.output, self.mask = self.outputs.output, self.outputs.mask
        self.n_bytes = chunk_bytes(self.machine.memory)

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
    def start(self) -> Iterator[None]:
        """Show progress, and check the device before any file is read."""
        with progress(self.display.quiet) as self.warnings, _tidy_termination():
            if not self.batch.on_cluster:
                get_backend(**self.computing())
            yield

    def open(
        self, reading: ReadOptions, expected: Expected = None
    ) -> AbstractContextManager[Reader]:
        logger.info("Reading %s", "standard input" if self.input == access.STREAM else self.input)
        return open_reader(self.input, reading, expected)

    def completed(self, reader: Reader, absent: AbsentRows, roles: Mapping[str, Any]) -> Reader:
        """The input, with its absent rows if they are asked for."""
        if not absent.add_rows:
            return reader
        if isinstance(reader, FolderReader) and not names_a_file(self.output):
            raise InputError("--add-rows writes one file. Name it, as in -o filled.parquet.")
        number = as_number(absent.step)
        step = absent.step if math.isnan(number) else number
        return with_absent_rows(reader, {**roles, "step": step})

    def computing(self) -> dict[str, Any]:
        """The imputer's options that never change a result."""
        jobs = self.machine.jobs
        if self.batch.workers and jobs is None:
            from gpuimpute.jobs.cluster import threads_per_worker

            jobs = threads_per_worker(self.batch.workers)
        return {"device": self.machine.device, "n_jobs": jobs, "memory": self.machine.memory}

    def target(
        self,
        reader: Reader,
        roles: Mapping[str, Any],
        settings: Any,
        *,
        fitted_here: bool,
        n_copies: int = 1,
    ) -> Destination | FolderJob:
        """Check the outputs against the input. `roles` holds an imputer's parameters.

        `n_copies` is how many times the output will hold the input's rows.
        """
        rules = {name: keys_for(roles.get("rules") or {}, name) for name in reader.schema.names}
        complete = [
            name
            for name in (roles.get("columns") or rules if self.outputs.strict else ())
            if rules[name].get("fill", True) and name not in (roles.get("ignore") or ())
        ]
        codes = {name: keys["missing"] for name, keys in rules.items() if "missing" in keys}
        output = Destination(
            self.output, self.mask, tuple(complete), self.n_bytes, codes, self.outputs.highlight
        )
        if output.highlight and output_format(self.output, reader) is not WORKBOOK:
            raise InputError("--highlight needs an Excel output, such as -o filled.xlsx.")
        if isinstance(reader, FolderReader) and not names_a_file(self.output):
            if self.mask and names_a_file(self.mask):
                raise InputError(f"-o is a folder, so --mask must be one too; got {self.mask}.")
            return FolderJob(
                reader, output, settings, fitted_here=fitted_here, resume=self.batch.resume
            )
        if self.batch.resume:
            raise InputError("--resume needs a folder of Parquet files as IN, and a folder as OUT.")
        added = partial(indicator_names, reader, codes) if roles.get("add_indicator") else tuple
        planned = Planned(reader, added, n_copies, highlight=output.highlight)
        for url in output.urls:
            access.check_writable(url)
            check_format(url, replace(planned, is_mask=url != self.output))
        kind = output_format(self.output, reader)
        if self.output == access.STREAM and kind is not CSV and sys.stdout.isatty():
            raise InputError(f"{kind.name} is not for a terminal. Redirect it, or name a file.")
        return output

    def cluster(self) -> AbstractContextManager[Workers | None]:
        if not self.batch.on_cluster:
            return nullcontext()
        from gpuimpute.jobs.cluster import connect

        return connect(self.batch.scheduler, self.batch.workers, self.machine.device)

    def finish(self, summary: dict[str, Any]) -> None:
        """Print the summary, on standard error if standard output holds the table."""
        seconds = round(time.monotonic() - self.started, 2)
        summary = summary | {"mask": self.mask, "warnings": self.warnings, "seconds": seconds}
        aside = self.output in (access.STREAM, "/dev/stdout")
        if self.display.json:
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

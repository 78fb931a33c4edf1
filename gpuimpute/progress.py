"""Speaking to the caller: progress through the log, and warnings.

A line of the log may say how much of a task is done, with ``extra=share_done(...)``. Whoever shows
the log turns that into a bar, and estimates the time left from the pace so far.
"""

import inspect
import logging
import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from gpuimpute.errors import GpuImputeWarning

logger = logging.getLogger("gpuimpute.imputation")

_LONG_SECONDS = 2.0  # A shorter task gets no bar, and its pace says little.
# A plain log also waits that long before a routine line, or before it repeats a line.
_BAR_WIDTH = 20


class _Report(NamedTuple):
    task: str
    share: float
    is_routine: bool


def share_done(task: str, done: float, total: float, is_routine: bool = False) -> dict[str, Any]:
    """The `extra` of a log line. A routine line is printed only once the task has proved long."""
    return {"progress": _Report(task, min(done / total, 1.0) if total else 1.0, is_routine)}


class Progress:
    """Logs the share of a `task` that is done, as its `total` work is counted off."""

    def __init__(self, task: str, total: float) -> None:
        self.task, self.total, self.done, self.doing = task, total, 0.0, ""

    def begin(self, doing: str) -> None:
        """Name the part of the task that comes next."""
        self.doing = doing
        logger.info(doing, extra=share_done(self.task, self.done, self.total))

    def advance(self, work: float) -> None:
        """Count some work. A line is logged only when the bar would grow."""
        before, self.done = self.done, self.done + work
        if before * _BAR_WIDTH // self.total < self.done * _BAR_WIDTH // self.total:
            share = share_done(self.task, self.done, self.total, is_routine=True)
            logger.info(self.doing, extra=share)


class Pace:
    """Follows the log, and estimates when the latest task will end."""

    def __init__(self) -> None:
        self._first: tuple[_Report, float] | None = None  # the task's first report, and its time
        self.share = 0.0
        self.end: float | None = None  # as `time.time` counts, or None while the task is short
        self._last_line, self._last_time = "", -math.inf

    def follow(self, record: logging.LogRecord) -> None:
        report: _Report | None = getattr(record, "progress", None)
        if report is None:
            return
        if self._first is None or report.task != self._first[0].task or report.share < self.share:
            self._first = report, record.created
        first, started = self._first
        self.share, self.end, seconds = report.share, None, record.created - started
        if seconds >= _LONG_SECONDS and first.share < report.share < 1:
            self.end = record.created + seconds * (1 - report.share) / (report.share - first.share)

    def bar(self, now: float) -> str:
        """The bar and the time left, or nothing if they are not known."""
        if self.end is None:
            return ""
        bar = ("#" * round(self.share * _BAR_WIDTH)).ljust(_BAR_WIDTH, "-")
        seconds = max(round(self.end - now), 1)
        left = f"{seconds} s" if seconds < 100 else f"{round(seconds / 60)} min"
        return f"[{bar}] {self.share:.0%}, about {left} left"

    def line(self, record: logging.LogRecord) -> str | None:
        """Follow a record, and return it as a line of a plain log, if it is worth one."""
        self.follow(record)
        report: _Report | None = getattr(record, "progress", None)
        bar = "" if report is None else self.bar(record.created)
        line = f"{record.getMessage()} {bar}".rstrip()
        is_too_soon = record.created - self._last_time < _LONG_SECONDS
        if report is not None and report.is_routine and (is_too_soon or not bar):
            return None
        if is_too_soon and line == self._last_line:
            return None
        self._last_line, self._last_time = line, record.created
        return line


class _PrintLines(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.pace = Pace()

    def emit(self, record: logging.LogRecord) -> None:
        if (line := self.pace.line(record)) is not None:
            print(line, file=sys.stderr, flush=True)


@contextmanager
def show_progress(verbose: bool) -> Iterator[None]:
    """If `verbose`, print the log's progress lines during the block."""
    handler, level = _PrintLines(), logger.level
    if verbose:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        if verbose:
            logger.removeHandler(handler)
            logger.setLevel(level)


def warn_caller(message: str) -> None:
    """Warn, pointing at the line that called into this package."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("gpuimpute."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, GpuImputeWarning, stacklevel=level)

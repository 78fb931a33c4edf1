"""Progress and warnings on standard error. Users' text is never markup or a control code."""

from __future__ import annotations

import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from gpuimpute.errors import GpuImputeWarning
from gpuimpute.progress import Pace

if TYPE_CHECKING:
    from rich.console import Console


def printable(text: object) -> str:
    """Spell out control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def make_console(stderr: bool = False) -> Console:
    """A rich console that prints strings as they are, and wraps them only on a terminal."""
    from rich.console import Console

    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 10_000
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


class _Forward(logging.Handler):
    def __init__(self, show: Callable[[logging.LogRecord], None]) -> None:
        super().__init__(logging.INFO)
        self.show = show

    def emit(self, record: logging.LogRecord) -> None:
        self.show(record)


@contextmanager
def progress(quiet: bool = False, without: str | None = None) -> Iterator[list[str]]:
    """Show the library's log as a live line on a terminal, and as plain lines elsewhere.

    `without` names a child logger whose lines are left out.
    Each distinct warning is printed once. Yields the list that collects them.
    """
    seen: list[str] = []
    started, pace = time.monotonic(), Pace()

    def warn(message: Warning | str, *_: object, **__: object) -> None:
        text = "\n  ".join(map(printable, str(message).splitlines()))
        if text not in seen:
            seen.append(text)
            print("warning:", text, file=sys.stderr, flush=True)

    def log_line(record: logging.LogRecord) -> None:
        if (line := pace.line(record)) is not None:
            seconds = time.monotonic() - started
            print(f"[{seconds:6.1f} s] {printable(line)}", file=sys.stderr, flush=True)

    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("always", GpuImputeWarning)
        warnings.showwarning = warn
        if not quiet:
            show = stack.enter_context(_live_line()) if sys.stderr.isatty() else log_line
            logger, handler = logging.getLogger("gpuimpute"), _Forward(show)
            handler.addFilter(lambda record: record.name != without)
            stack.callback(logger.setLevel, logger.level)
            stack.callback(logger.removeHandler, handler)
            logger.setLevel(logging.INFO)
            logger.addHandler(handler)
        yield seen


@contextmanager
def _live_line() -> Iterator[Callable[[logging.LogRecord], None]]:
    """One line that is redrawn several times a second, so the time left counts down."""
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    pace, spinner, started, message = Pace(), Spinner("dots"), time.monotonic(), "Starting"

    def show(record: logging.LogRecord) -> None:
        nonlocal message
        pace.follow(record)
        message = printable(record.getMessage())

    def draw() -> Spinner:
        elapsed = timedelta(seconds=int(time.monotonic() - started))
        parts = str(elapsed), pace.bar(time.time()), message
        spinner.text = Text(" ".join(filter(None, parts)))
        return spinner

    console = make_console(stderr=True)
    with Live(get_renderable=draw, console=console, transient=True, redirect_stdout=False):
        yield show

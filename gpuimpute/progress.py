"""Speaking to the caller: progress through the log, and warnings."""

import inspect
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from gpuimpute.errors import GpuImputeWarning

logger = logging.getLogger("gpuimpute.imputation")


@contextmanager
def show_progress(verbose: bool) -> Iterator[None]:
    """If `verbose`, print the log's progress lines during the block."""
    handler, level = logging.StreamHandler(), logger.level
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

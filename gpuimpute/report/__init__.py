"""Plots, and the HTML page that gathers them. Needs the `plot` extra."""

from importlib.util import find_spec

from gpuimpute.errors import GpuImputeError


class MissingExtraError(GpuImputeError, ImportError):
    """An optional dependency is not installed."""


for _package in ("matplotlib", "jinja2"):
    if find_spec(_package) is None:
        raise MissingExtraError(
            f"plots and reports need {_package}; install it with: pip install 'gpuimpute[plot]'"
        )

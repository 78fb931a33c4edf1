"""The ``gpuimpute`` command: arguments, progress and exit codes."""

from gpuimpute.cli.app import main

__all__ = ["main"]

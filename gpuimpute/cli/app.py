"""The list of subcommands, and the one place where a failure becomes an exit status.

Modules of this package import the rest of gpuimpute inside their functions, so that ``--help``
loads neither Numba, pandas nor scikit-learn.
"""

import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from gpuimpute._version import __version__
from gpuimpute.cli.apply import apply
from gpuimpute.cli.console import printable
from gpuimpute.cli.doctor import doctor
from gpuimpute.cli.evaluate import evaluate
from gpuimpute.cli.impute import impute
from gpuimpute.errors import GpuImputeError

BAD_INPUT = 2

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
# Subcommands, in the order of the help page.
app.command()(impute)
app.command()(apply)
app.command()(evaluate)
app.command()(doctor)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"gpuimpute {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Fill the gaps in tables with random forests, and estimate accuracy, on a GPU or a CPU."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command. Always ends by raising SystemExit."""
    try:
        app(args=arguments, prog_name="gpuimpute")
    except (GpuImputeError, OSError) as error:
        _fail(str(error))
    except MemoryError:
        _fail("Out of memory. Lower --max-fit-rows or --memory.")


def _fail(message: str) -> NoReturn:
    print("error:", printable(" ".join(message.splitlines())), file=sys.stderr)
    sys.exit(BAD_INPUT)

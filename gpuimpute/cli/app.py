"""The list of subcommands, and the one place where a failure becomes an exit status.

Modules of this package import the rest of gpuimpute inside their functions, so that ``--help``
loads neither Numba, pandas nor scikit-learn.
"""

import atexit
import gc
import sys
from collections.abc import Sequence
from typing import Annotated, Any, NoReturn

import typer

from gpuimpute._version import __version__
from gpuimpute.cli.apply import apply
from gpuimpute.cli.compile import compile_loops
from gpuimpute.cli.console import printable
from gpuimpute.cli.doctor import doctor
from gpuimpute.cli.evaluate import evaluate
from gpuimpute.cli.flags import as_flag, subcommand
from gpuimpute.cli.impute import draw, impute
from gpuimpute.cli.inspect import inspect
from gpuimpute.errors import GpuImputeError
from gpuimpute.settings import mentioned_as

BAD_INPUT = 2
# Typer does not export this class, which is Click's in older releases and its own in newer ones.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
# Subcommands, in the order of the help page.
app.command()(subcommand(impute, draws=draw))
app.command()(subcommand(inspect))
app.command()(subcommand(apply))
app.command()(subcommand(evaluate))
app.command()(doctor)
app.command("compile")(compile_loops)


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
    if arguments is None:
        arguments = sys.argv[1:]
        _collect_less_often()
    with mentioned_as(as_flag):
        _run(arguments)


def _collect_less_often() -> None:
    """Spare the process most searches for cycles among the objects that its imports create.

    Python would search them all several times while they are imported, and again at the exit.
    That is a fifth of the time of a small job.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 10 * old)
    atexit.register(gc.freeze)


def _run(arguments: Sequence[str]) -> None:
    try:
        sys.exit(
            app(args=arguments or ["--help"], prog_name="gpuimpute", standalone_mode=False) or 0
        )
    except _UsageError as error:
        command = error.ctx.command_path if error.ctx else "gpuimpute"
        _fail(f"{error.format_message().rstrip('.')} (see '{command} --help')")
    except typer.Abort as error:  # Typer's wrapping of EOFError
        _fail(f"The input ended early: {error.__cause__}")
    except (GpuImputeError, OSError) as error:
        _fail(str(error))
    except MemoryError:
        _fail("Out of memory. Lower --max-fit-rows or --memory.")


def _fail(message: str) -> NoReturn:
    print("error:", printable(" ".join(message.splitlines())), file=sys.stderr)
    sys.exit(BAD_INPUT)

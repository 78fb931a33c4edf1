"""The flags that several subcommands share, in groups. `flags.subcommand` makes each field one."""

from __future__ import annotations

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Annotated

from typer import Argument, Option

from gpuimpute.errors import InputError
from gpuimpute.settings import Setting

Input = Annotated[
    str,
    Argument(
        metavar="IN",
        help="A CSV, Parquet, Excel, Stata, SPSS or SAS file, a folder of Parquet files, "
        "a URL, or - for stdin.",
    ),
]
Categorical = Annotated[
    list[str] | None,
    Setting("COL", "A column of categories, even if they are numbers; repeat for several."),
]
Device = Annotated[str, Option(metavar="D", help="auto, cpu, cuda or cuda:N.")]
Stacked = Annotated[
    bool, Setting(None, "Write the input and its draws as one table, with .imp and .id.")
]
Seed = Annotated[
    int | None,
    Option(min=0, max=2**32 - 1, metavar="N", help="Seed. By default one is drawn and reported."),
]
Json = Annotated[bool, Option("--json", help="Print the summary as JSON.")]
Report = Annotated[str | None, Setting("F.html", "Write a one-page report with plots.")]


@dataclass(frozen=True)
class Roles:
    """Passed by name to every imputer and to `multiple_impute`. ``COL`` names are checked."""

    target: Annotated[
        str | None, Setting("COL", "The label column: it guides the fill, and its gaps are filled.")
    ] = None
    columns: Annotated[
        list[str] | None, Setting("COL", "Fill only this column; repeat for several.")
    ] = None
    predictors: Annotated[
        list[str] | None,
        Setting("COL", "Let only this column inform the fill; repeat for several."),
    ] = None
    categorical: Categorical = None
    group: Annotated[
        list[str] | None,
        Setting("COL", "Names a row's unit, such as a patient or a sensor; repeat for several."),
    ] = None
    time: Annotated[
        list[str] | None,
        Setting("COL", "Dates or numbers that order the rows; repeat for the parts of a time."),
    ] = None
    look_ahead: Annotated[
        bool, Setting(None, "Use only earlier rows as neighbours, as for a forecast.")
    ] = True
    ignore: Annotated[
        list[str] | None,
        Setting("COL", "Neither fill nor consult this column; repeat for several."),
    ] = None
    rules: Annotated[
        str | None,
        Setting("F.toml", "Rules that fills must obey; 'gpuimpute inspect' drafts them."),
    ] = None


@dataclass(frozen=True)
class AbsentRows:
    """Whether a series is completed before it is filled."""

    add_rows: Annotated[
        bool, Setting(None, "Add a row for each moment that a regular series lacks, and fill it.")
    ] = False
    step: Annotated[
        str | None,
        Setting("STEP", "The step for --add-rows, such as 1h. By default the usual one."),
    ] = None

    def __post_init__(self) -> None:
        if self.step is not None and not self.add_rows:
            raise InputError("--step needs --add-rows.")


@dataclass(frozen=True)
class Outputs:
    """Where the filled table goes."""

    output: Annotated[
        str,
        Option(
            "--output",
            "-o",
            metavar="OUT",
            help="A .csv, .csv.gz, .parquet, .xlsx, .dta or .sav file, a folder, a URL, "
            "or - for stdout.",
        ),
    ]
    mask: Annotated[
        str | None, Setting("FILE", "Also write a table with 1 at each filled cell.")
    ] = None
    highlight: Annotated[bool, Setting(None, "Colour the filled cells of an Excel output.")] = False
    strict: Annotated[
        bool, Setting(None, "Fail, writing no output, if a gap remains or a check fails.")
    ] = False


@dataclass(frozen=True)
class Display:
    """What is printed."""

    json: Json = False
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print no progress.")] = False


@dataclass(frozen=True)
class Machine:
    """Where to compute. None of these changes a result."""

    device: Device = "auto"
    jobs: Annotated[int | None, Setting("N", "CPU threads. By default all.", least=1)] = None
    memory: Annotated[
        str | None, Setting("SIZE", "Working memory, such as 2GB. Never changes a result.")
    ] = None


@dataclass(frozen=True)
class JobOptions:
    """Jobs that are spread over workers, or carried on after a kill."""

    resume: Annotated[
        bool, Setting(None, "Skip the files of a folder that an earlier run finished.")
    ] = False
    workers: Annotated[
        int | None, Setting("N", "Work on N local Dask workers, one for each GPU.", least=1)
    ] = None
    scheduler: Annotated[str | None, Setting("ADDRESS", "Work on this Dask cluster.")] = None

    def __post_init__(self) -> None:
        if self.workers and self.scheduler:
            raise InputError(
                "Pass --workers to start a cluster or --scheduler to join one, not both."
            )
        if self.on_cluster and find_spec("distributed") is None:
            raise InputError("--workers and --scheduler need Dask: install 'gpuimpute[dask]'.")

    @property
    def on_cluster(self) -> bool:
        return bool(self.workers or self.scheduler)

"""Arguments that several subcommands share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from gpuimpute.io import ReadOptions

Input = Annotated[
    str,
    Argument(
        metavar="IN",
        help="A CSV, TSV or Parquet file, a folder of Parquet files, a URL, or - for stdin.",
    ),
]

Sep = Annotated[
    str | None,
    Option(metavar="CHAR", help="CSV separator, or 'tab'. By default sniffed: , ; tab or |."),
]
Decimal = Annotated[str, Option(metavar="CHAR", help="CSV decimal mark.")]
Thousands = Annotated[str | None, Option(metavar="CHAR", help="CSV digit-grouping mark.")]
DateFormat = Annotated[
    str | None,
    Option(metavar="FORMAT", help="How CSV dates that are not ISO 8601 read, as in %d/%m/%Y."),
]
SkipRows = Annotated[int, Option(min=0, metavar="N", help="Lines above the CSV header.")]
NoHeader = Annotated[bool, Option("--no-header", help="The CSV has no header: use V1, V2, ...")]
Encoding = Annotated[str, Option(metavar="NAME", help="CSV text encoding, such as cp1252.")]
Na = Annotated[
    list[str] | None,
    Option(
        metavar="TEXT",
        help="What marks a gap besides an empty cell; repeat for several. "
        "Replaces NA, N/A, NaN, null, ?, #N/A and the like.",
    ),
]
Categorical = Annotated[
    list[str] | None,
    Option(
        metavar="COL", help="A column of categories, even if they are numbers; repeat for several."
    ),
]

Device = Annotated[str, Option(metavar="D", help="auto, cpu, cuda or cuda:N.")]
Seed = Annotated[
    int | None,
    Option(min=0, max=2**32 - 1, metavar="N", help="Seed. By default one is drawn and reported."),
]
Jobs = Annotated[int | None, Option(min=1, metavar="N", help="CPU threads. By default all.")]
Memory = Annotated[
    str | None,
    Option(metavar="SIZE", help="Working memory, such as 2GB. Never changes a result."),
]
Json = Annotated[bool, Option("--json", help="Print the summary as JSON.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print no progress.")]
Report = Annotated[str | None, Option(metavar="F.html", help="Write a one-page report with plots.")]

Out = Annotated[
    str,
    Option(
        "--output",
        "-o",
        metavar="OUT",
        help="A .csv, .tsv, .csv.gz or .parquet file, a folder, a URL, or - for stdout.",
    ),
]
Mask = Annotated[
    str | None, Option(metavar="FILE", help="Also write a table with 1 at each filled cell.")
]
Strict = Annotated[bool, Option("--strict", help="Fail, writing no output, if a gap remains.")]
Resume = Annotated[
    bool, Option("--resume", help="Skip the files of a folder that an earlier run finished.")
]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Work on this Dask cluster.")]
Workers = Annotated[
    int | None, Option(min=1, metavar="N", help="Work on N local Dask workers, one a GPU.")
]


def read_options(
    *,
    sep: str | None = None,
    decimal: str = ".",
    thousands: str | None = None,
    date_format: str | None = None,
    skip_rows: int = 0,
    no_header: bool = False,
    encoding: str = "utf-8",
    na: list[str] | None = None,
    categorical: list[str] | None = None,
) -> ReadOptions:
    """Gather the flags that say how a CSV file is read."""
    from gpuimpute.io import ReadOptions

    return ReadOptions(
        sep="\t" if sep in ("tab", "\\t") else sep,
        decimal=decimal,
        thousands=thousands,
        date_format=date_format,
        skip_rows=skip_rows,
        header=not no_header,
        encoding=encoding,
        na=None if na is None else tuple(na),
        categorical=tuple(categorical or ()),
    )

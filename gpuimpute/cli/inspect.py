"""``gpuimpute inspect``: say what is odd about a table, and draft the rules that answer it."""

import json
from dataclasses import replace
from typing import Annotated

from typer import Option

from gpuimpute.cli.console import make_console, printable, progress
from gpuimpute.cli.options import Display, Input
from gpuimpute.errors import InputError
from gpuimpute.io.options import ReadOptions

MOST_ROWS_READ = 500_000
Output = Annotated[
    str | None, Option("--output", "-o", metavar="F.toml", help="Write the rules, to edit.")
]


def inspect(input: Input, *, output: Output = None, display: Display, reading: ReadOptions) -> None:
    """Say what is odd about a table, and draft rules for it."""
    import pyarrow as pa

    from gpuimpute.inspection import checks
    from gpuimpute.inspection.finding import toml_lines
    from gpuimpute.io import access
    from gpuimpute.io.formats import open_reader

    if output is not None:
        access.check_writable(output)
        system, path = access.resolve(output)
        if not access.is_device(output) and system.exists(path):
            raise InputError(f"{output} exists, and may hold your edits. Name a new file.")
    reading = replace(reading, most_rows=MOST_ROWS_READ, lenient=True)
    with progress(display.quiet) as warnings, open_reader(input, reading) as reader:
        tables = []
        for chunk in reader.chunks():
            tables.append(chunk.table)
            if (n_read := sum(map(len, tables))) >= MOST_ROWS_READ:
                break
        found = checks.inspect(pa.concat_tables(tables))
    # In a file, a column's `missing` replaces the usual markers.
    usual = list(filter(None, reader.markers))
    for finding in found.found:
        if "missing" in finding.rule:
            finding.rule["missing"] = [*finding.rule["missing"], *usual]
    if output is not None:
        with access.atomic_write(output) as file:
            file.write(found.to_toml().encode())
    console = make_console(stderr=output == access.STREAM)
    if display.json:
        summary = {"input": reader.label, "n_rows_read": n_read, "n_rows_inspected": found.n_rows}
        summary |= {"findings": [each.as_dict() for each in found.found], "rules": found.rules}
        console.out(json.dumps(summary | {"warnings": warnings}, indent=2))
        return
    first = "the first " if n_read >= MOST_ROWS_READ else ""
    some = f"{found.n_rows:,} of " if found.n_rows < n_read else ""
    noun = "finding" if len(found.found) == 1 else "findings"
    lead = f"{len(found.found) or 'No'} {noun} in {some}{first}{n_read:,} rows of {reader.label}."
    console.print(printable(lead), style="bold")
    for finding in found.found:
        console.print(printable(f"{finding.column} ({finding.kind})"), style="bold")
        for line in (finding.full_message, *toml_lines(finding.rule)):
            console.print(printable(f"    {line}"), soft_wrap=True)
    if output not in (None, access.STREAM):
        console.print(printable(f"Wrote {output}. Edit it, then pass it to impute with --rules."))

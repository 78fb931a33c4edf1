"""The account of a run: one dictionary, printed as JSON or for a person."""

from __future__ import annotations

import math
import platform
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len

from gpuimpute._version import __version__
from gpuimpute.cli.console import make_console, printable

if TYPE_CHECKING:
    import pandas as pd

    from gpuimpute.io.base import Reader
    from gpuimpute.jobs.counts import FillCounts

MAX_LISTED = 30
MAX_NAMED = 8
MAX_WIDTH = 40
_LIBRARIES = ("numpy", "numba", "pandas", "pyarrow", "scikit-learn")
_OF_THE_TRIAL = ("method", "metric", "error", "error_low", "error_high", "baseline_error", "unlike")
_REASONS = {
    "empty": "no values",
    "identifier": "identifier or free text",
    "unsupported": "unsupported type",
    "excluded": "not chosen",
    "unknown": "not in the model",
}
# Both are by the summary's "errors_from", which only a run with a stored model has.
_HEADINGS = {
    None: {"error": "error", "baseline_error": "baseline"},
    "fit": {"error": "fit's error", "baseline_error": "fit's baseline"},
    "check": {
        "error": "error",
        "fitted_error": "fit's error",
        "baseline_error": "baseline",
        "holds": "holds",
    },
}
_SOURCES_OF_ERRORS = {
    None: "Errors come from known cells that were hidden the way the table lacks its own.",
    "fit": "These are the errors of the fit. To measure them on these rows, pass --check.",
    "check": "Errors come from known cells of these rows, which were hidden as their gaps fall.",
}


def summarise(
    reader: Reader, outputs: list[str], counts: FillCounts, imputer: Any = None
) -> dict[str, Any]:
    """Describe a run in JSON's types."""
    from gpuimpute.imputation.methods import baseline_name

    names = reader.schema.names
    columns: list[dict[str, Any]] = [
        {
            "name": name,
            "n_gaps": counts.gaps[name],
            "n_filled": counts.filled[name],
            "n_inapplicable": counts.inapplicable[name],
            "n_fallback": counts.fallback[name],
            "n_unseen": counts.unseen[name],
            "unseen": counts.examples.get(name, []),
            "n_outside": counts.outside[name],
            "long_gap": counts.long_gaps.get(name),
            **dict.fromkeys((*_OF_THE_TRIAL, "unit")),
            "passed_through": None,
        }
        for name in names
    ]
    summary: dict[str, Any] = {
        "input": reader.label,
        "outputs": outputs,
        "n_rows": reader.n_rows,
        "n_columns": len(names),
        "n_gaps": counts.gaps.total(),
        "n_filled": counts.filled.total(),
        "n_left": counts.left.total(),
        "n_added_rows": reader.n_added,
        "long_gaps_in_seconds": counts.counts_seconds,
        "n_empty_rows": counts.n_empty_rows,
        "n_inapplicable": counts.inapplicable.total(),
        "n_unplaced_rows": counts.n_unplaced,
        "rule_notes": dict(counts.notes),
        "n_files": counts.n_files,
        "n_files_skipped": counts.n_files_skipped,
        "markers": dict(reader.markers.most_common()),
        "columns": columns,
        "versions": {"gpuimpute": __version__, "python": platform.python_version()}
        | {name: version(name) for name in _LIBRARIES},
    }
    if imputer is not None:
        _add_model(columns, reader, imputer)
        summary |= {"baseline": baseline_name(imputer.errors_)}
        summary |= {"method": imputer.method, "seed": imputer.seed_}
        summary |= {"device": imputer.device_, "forest": imputer.forest_}
    return summary


def _add_model(columns: list[dict[str, Any]], reader: Reader, imputer: Any) -> None:
    from gpuimpute.imputation.unfamiliar import expected_to_move
    from gpuimpute.table import align, as_table

    places = align(as_table(reader.schema.empty_table()), imputer.schema_)
    errors = imputer.errors_.assign(unlike=imputer.unlike_.to_numpy()).to_dict("records")
    by_name = dict(zip(imputer.errors_.index, errors, strict=True))
    keys, moving = imputer.description_.keys, expected_to_move(imputer.description_)
    for entry in columns:
        entry["passed_through"] = "unknown"
    for column, place in zip(imputer.schema_.columns, places, strict=True):
        entry, row = columns[place], by_name.get(column.name, {})
        is_key = keys is not None and column.position in keys.positions
        entry["passed_through"] = None if is_key else column.reason or None
        entry["unit"] = column.unit or None
        if str(column.name) in moving:
            entry["n_outside"] = 0
        for key in _OF_THE_TRIAL:
            value = row.get(key)
            entry[key] = None if isinstance(value, float) and not math.isfinite(value) else value


def add_check(
    summary: dict[str, Any], reader: Reader, imputer: Any, found: pd.DataFrame | None
) -> None:
    """Say which rows a stored model's errors come from. `found` is its check, if it had one."""
    from gpuimpute.table import align, as_table

    summary |= {"errors_from": "fit" if found is None else "check", "holds": None}
    for entry in summary["columns"]:
        entry |= {"fitted_error": entry["error"], "holds": None}
    if found is None:
        return
    summary["baseline"] = "the fitted median or mode"
    places = align(as_table(reader.schema.empty_table()), imputer.schema_)
    for j, row in zip(imputer.description_.filled_columns, found.itertuples(), strict=True):
        entry = summary["columns"][places[imputer.schema_.modelled[j].position]]
        is_measured = math.isfinite(row.error)
        entry["error"] = row.error if is_measured else None
        entry["baseline_error"] = row.baseline_error if is_measured else None
        entry["error_low"] = entry["error_high"] = None  # They were the range of the fit's error.
        if is_measured and entry["fitted_error"] is not None:
            entry["holds"] = bool(row.holds)
    verdicts = [entry["holds"] for entry in summary["columns"] if entry["holds"] is not None]
    summary["holds"] = all(verdicts) if verdicts else None


def print_summary(summary: dict[str, Any], stderr: bool = False) -> None:
    """Print what was filled, how well, what was not, and on which device."""
    console = make_console(stderr)

    def say(text: str = "", style: str = "") -> None:
        console.print(printable(text), style=style, soft_wrap=True)

    shape = f"{_count(summary['n_rows'], 'row')} x {_count(summary['n_columns'], 'column')}"
    if summary["n_gaps"]:
        gaps = f"{summary['n_filled']:,} of {_count(summary['n_gaps'], 'gap')}"
        say(f"Filled {gaps} in {summary['input']} ({shape}).", "bold")
    else:
        say(f"Found no gaps in {summary['input']} ({shape}).", "bold")
        if summary["n_columns"] == 1:
            say("If it has more than one column, name the separator with --sep.")
    filled = [c for c in summary["columns"] if c["n_filled"] or c.get("holds") is False]
    if filled:
        filled.sort(key=lambda column: (column.get("holds") is not False, -column["n_filled"]))
        scored = any(c["error"] is not None or c.get("fitted_error") is not None for c in filled)
        say()
        heading, *rows = _table(filled[:MAX_LISTED], scored, summary.get("errors_from"))
        say(heading, "bold")
        for row in rows:
            say(row)
        if len(filled) > MAX_LISTED:
            say(f"... and {len(filled) - MAX_LISTED} more columns, which --json lists.")
        say()
        if scored:
            say(_SOURCES_OF_ERRORS[summary.get("errors_from")])
            if any(column["error_low"] is not None for column in filled):
                whose = "the fitted table's" if summary.get("errors_from") else "the real"
                say(f"The error on {whose} gaps is likely to lie within the range.")
            say(f"The baseline is {summary['baseline']}.")
            say("If a value is missing because of what it is, both are too low.")
    for line in _remarks(summary):
        say(line)


def _table(columns: list[dict[str, Any]], scored: bool, errors_from: str | None) -> Iterator[str]:
    headings = _HEADINGS[errors_from]
    has_ranges = any(column["error_low"] is not None for column in columns)
    numbers = ["filled", *headings.values()]
    if has_ranges:
        numbers.insert(2, "range")
    rows = [["column", *numbers, "measure", "method"]]
    for column in columns:
        figures = [_figure(column[key]) for key in headings]
        unit = ", seconds" * (column["unit"] == "s")
        words = [(column["metric"] or "") + unit, column["method"] or ""]
        if has_ranges:
            low, high = _figure(column["error_low"]), _figure(column["error_high"])
            figures.insert(1, "-" if column["error_low"] is None else f"{low} to {high}")
        rows.append([printable(column["name"]), f"{column['n_filled']:,}", *figures, *words])
    widths = [min(max(map(cell_len, cells)), MAX_WIDTH) for cells in zip(*rows, strict=True)]
    for row in rows:
        pads = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [
            pads[j] + cell if 1 <= j <= len(numbers) else cell + pads[j]
            for j, cell in enumerate(row)
        ]
        yield "  ".join(cells if scored else cells[:2]).rstrip()


def _remarks(summary: dict[str, Any]) -> Iterator[str]:
    from gpuimpute.imputation.filling import describe_long_gaps
    from gpuimpute.imputation.methods import NOTABLY_UNLIKE

    columns = summary["columns"]

    def counted(key: str) -> list[str]:
        return [f"{column['name']} ({column[key]:,})" for column in columns if column[key]]

    markers = [f"{marker or 'empty cell'} ({n:,})" for marker, n in summary["markers"].items()]
    passed = [
        f"{c['name']} ({_REASONS[c['passed_through']]})" for c in columns if c["passed_through"]
    ]
    left = [
        f"{c['name']} ({count:,})"
        for c in columns
        if (count := c["n_gaps"] - c["n_filled"] - c["n_inapplicable"]) > 0
    ]
    unlike = [
        f"{c['name']} ({c['unlike']:.0%})"
        for c in columns
        if c["n_filled"] and (c["unlike"] or 0) >= NOTABLY_UNLIKE
    ]
    unseen = [
        f"{c['name']} ({c['n_unseen']:,}: {', '.join(map(repr, c['unseen']))})"
        for c in columns
        if c["n_unseen"]
    ]
    fitted, rough = summary.get("n_rows_fitted"), summary["method"] == "rough"
    lists = {
        "Read as gaps": markers,
        "Passed through": passed,
        "Left empty by a rule": counted("n_inapplicable"),
        "Gaps that remain": left,
        "Gaps in rows unlike any that have the column, whose error is not known": unlike,
        "No donor, so filled with the median or mode": [] if rough else counted("n_fallback"),
        "Levels that the model has not seen, kept as they are": unseen,
        # A sample nearly always misses the extremes, and that is no news.
        "Values outside the fitted range": [] if fitted else counted("n_outside"),
    }
    for title, items in lists.items():
        if items:
            yield f"{title}: {_listed(items)}."
    if len(filled := {table["n_filled"] for table in summary.get("tables", ())}) > 1:
        yield (
            f"The tables differ, with {min(filled):,} to {max(filled):,} fills. Each column is "
            "counted here as in its emptiest table."
        )
    if summary["n_added_rows"]:
        yield f"Added {_count(summary['n_added_rows'], 'row')} that the series lacked."
    if long_gaps := {c["name"]: c["long_gap"] for c in columns if c["long_gap"]}:
        yield describe_long_gaps(long_gaps, summary["long_gaps_in_seconds"])
    if summary.get("errors_from") == "check":
        yield _verdict_of_check(columns)
        if unchecked := [c["name"] for c in columns if c["n_filled"] and c["holds"] is None]:
            yield f"Filled without a check, as too few cells could be hidden: {_listed(unchecked)}."
    if summary["n_empty_rows"]:
        yield f"{_count(summary['n_empty_rows'], 'row')} had no value at all to guide the fill."
    if not fitted or fitted < summary["n_rows"]:  # a fit on all rows has warned of these
        if summary["n_unplaced_rows"]:
            yield f"{_count(summary['n_unplaced_rows'], 'row')} lacked a group or a time."
        yield from (f"{note}: {count:,}." for note, count in summary["rule_notes"].items())
    if fitted and fitted < summary["n_rows"]:
        yield f"Fitted on a sample of {fitted:,} rows (see --max-fit-rows)."
    if summary["n_files_skipped"]:
        yield f"Kept {_count(summary['n_files_skipped'], 'file')} from an earlier run."
    forest = "" if rough else f", forest {summary['forest']}"
    yield (
        f"Method {summary['method']}{forest}, seed {summary['seed']}, "
        f"on {summary['device']}, in {summary['seconds']:.1f} s."
    )
    wrote_model = fitted or summary.get("remembered")
    extras = [summary.get(key) for key in ("mask", "report", *(["model"] if wrote_model else []))]
    written = ["standard output" if url == "-" else url for url in summary["outputs"]]
    yield f"Wrote {_listed([*written, *filter(None, extras)])}."


def _verdict_of_check(columns: list[dict[str, Any]]) -> str:
    if stale := [column["name"] for column in columns if column["holds"] is False]:
        return f"The model no longer holds for: {_listed(stale)}."
    if n_checked := sum(column["holds"] is True for column in columns):
        return f"The model holds in the {_count(n_checked, 'column')} that could be checked."
    return "The model could not be checked, because too few cells could be hidden."


def _listed(items: Iterable[str]) -> str:
    items = list(items)
    more = f" and {len(items) - MAX_NAMED} more" if len(items) > MAX_NAMED else ""
    return ", ".join(items[:MAX_NAMED]) + more


def _count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:,.0f}" if 100 <= value < 1e9 else f"{value:.3g}"

"""One self-contained HTML page about a fill, with the verdict first."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import jinja2
import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from gpuimpute._version import __version__
from gpuimpute.backend import get_backend
from gpuimpute.imputation.methods import NOTABLY_UNLIKE, baseline_name
from gpuimpute.io import access
from gpuimpute.proximity.tools import proximity_map
from gpuimpute.report import scores, tables
from gpuimpute.report.canvas import percent, visible
from gpuimpute.report.series import draw_series
from gpuimpute.table import Table, align, as_table, encode

_MAP_ROWS, _MAP_TREES = 3000, 200
_MOST_NAMED = 6
_GOOD, _USEFUL, _WEAK, _UNKNOWN = "good", "useful", "weak", "not measured"
_UNLIKE = "lie in rows unlike any that have a value"
_REASONS = {
    "empty": "no values",
    "identifier": "identifier or free text",
    "unsupported": "unsupported type",
}


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    figure: Figure | None = None
    rows: Sequence[dict[str, str]] = ()
    numbers: Sequence[str] = ()  # the headings of right-aligned columns


def impute_report(
    path: Any, original: Any, filled: Any, imputer: Any, *, sampled_from: int | None = None
) -> None:
    """Write a page on how a fitted `imputer` turned the table `original` into `filled`.

    If the two hold only a sample, `sampled_from` is the number of rows in the whole table.
    """
    errors = scores.fitted(imputer, "errors_")
    table, completed = as_table(original), as_table(filled)
    completed = completed.select(range(min(table.n_columns, completed.n_columns)))
    description, schema = imputer.description_, imputer.schema_
    findings = description.findings(table.select(align(table, schema)))
    table, completed = (description.rules.view(each, schema) for each in (table, completed))
    distributions = tables.draw_distributions(table, [completed], schema)
    rows = _describe_columns(table, completed, imputer)
    verdict = _verdict(table, completed, rows, errors)
    sections = findings_section(findings, verdict)
    if rows:
        sections += [
            Section(
                "Columns with gaps",
                "Some observed cells were hidden in the way that the table lacks its own, and "
                "filled. The error is their root mean squared error in the column's units, or the "
                f"share filled wrongly. The baseline is {baseline_name(errors)}. "
                f"A good fill has at most {percent(scores.GOOD)} "
                f"of its error, and a useful one at most {percent(scores.USEFUL)}.",
                scores.plot_errors(imputer) if errors["error"].notna().any() else None,
                rows,
                ("gaps", "share", "error", "baseline"),
            ),
            Section(
                "Where the gaps are",
                "Darker means more gaps. Bands, or columns that are missing together, suggest a "
                "common cause. Ask what it is, and whether those cells should be filled at all.",
                tables.plot_gaps(table),
            ),
            Section(
                "Observed and filled values",
                "Best single fills vary less than real values. A shift is expected when the rows "
                "with gaps differ from the others; ask whether it is plausible. The outer bars "
                "include the far tails.",
                distributions,
            ),
        ]
        if description.keys is not None and description.keys.time is not None:
            text = "Stretches with many fills. They should join the readings beside them."
            figure = draw_series(table, completed, schema, description.keys)
            sections.insert(-2, Section("Fills in time", text, figure))
    if imputer.history_["relative_error"].count() > 1:
        text = "Squared error and wrong levels on the hidden cells, relative to the rough fix's."
        sections.append(Section("Error by pass", text, scores.plot_passes(imputer)))
    if imputer.schema_.modelled and table.n_rows > 2:
        sections.append(_map(table, completed, imputer))
    footer = (
        f"{imputer.public_name}, forest {imputer.forest_}, seed {imputer.seed_}, "
        f"on {imputer.device_}."
    )
    if sampled_from is not None and sampled_from > table.n_rows:
        verdict.append(f"This page describes a sample of the table's {sampled_from:,} rows.")
    write_page(path, "Imputation report", verdict, sections, footer)


def findings_section(findings: list[str], verdict: list[str]) -> list[Section]:
    """What may spoil the fills comes first, in the sections and in the `verdict`."""
    if not findings:
        return []
    verdict.insert(0, f"Check {count(len(findings), 'finding')} below before you use these fills.")
    text = "No rule was applied for these. If one is true, pass its rule and fill the table again."
    return [
        Section("What may spoil the fills", text, None, [{"finding": visible(s)} for s in findings])
    ]


def _describe_columns(table: Table, completed: Table, imputer: Any) -> list[dict[str, str]]:
    """A row for each column with gaps, those with most first."""
    schema, errors = imputer.schema_, imputer.errors_
    places, counts = align(table, schema), table.gap_counts()
    positions = [schema.modelled[j].position for j in imputer.description_.filled_columns]
    scored = zip(errors.itertuples(), scores.error_ratios(errors), imputer.unlike_, strict=True)
    left, rules = completed.gap_counts(), imputer.description_.rules.columns
    conditional = {rule.position for rule in rules if rule.only_if or rule.max_gap}
    by_position, rows = dict(zip(positions, scored, strict=True)), []
    for column in sorted(schema.columns, key=lambda column: -counts[places[column.position]]):
        if not (n_gaps := counts[places[column.position]]):
            break
        row = {"column": visible(column.name), "gaps": f"{n_gaps:,}"}
        row |= {"share": percent(n_gaps / table.n_rows), "error": "", "baseline": ""}
        if column.position in by_position:
            found, ratio, unlike = by_position[column.position]
            row["error"] = scores.format_error(found.error, found.metric, column.unit)
            if row["error"] and "error_low" in errors:
                ends = (found.error_low, found.error_high)
                low, high = (scores.format_error(end, found.metric, column.unit) for end in ends)
                row["error"] += f" ({low} to {high})"
            row["baseline"] = scores.format_error(found.baseline_error, found.metric, column.unit)
            row |= {"fill": _grade(ratio, found.error), "method": found.method, "note": ""}
            if column.position in conditional and left[places[column.position]] == n_gaps:
                row |= {"fill": "left by its rule", "method": "", "error": "", "baseline": ""}
            elif unlike >= NOTABLY_UNLIKE:
                row["note"] = f"{unlike:.0%} of the gaps {_UNLIKE}"
            elif column.position in conditional and (n_left := left[places[column.position]]):
                row["note"] = f"{n_left:,} left empty by its rule"
        else:
            row |= {
                "fill": "not filled",
                "method": _REASONS.get(column.reason, "not chosen"),
                "note": "",
            }
        rows.append(row)
    return rows


def _grade(ratio: float, error: float) -> str:
    if np.isnan(ratio):
        return _UNKNOWN
    if ratio <= scores.GOOD or error == 0:
        return _GOOD
    return _USEFUL if ratio <= scores.USEFUL else _WEAK


def _verdict(
    table: Table, completed: Table, rows: list[dict[str, str]], errors: pd.DataFrame
) -> list[str]:
    n_gaps, n_left = int(table.gap_counts().sum()), int(completed.gap_counts().sum())
    shape = f"{count(table.n_rows, 'row')} and {count(table.n_columns, 'column')}"
    if not n_gaps:
        return [f"The {shape} have no gaps, so nothing was filled."]

    def graded(*grades: str) -> list[str]:
        return [row["column"] for row in rows if row["fill"] in grades]

    # A line is often a good fill, which the median never is.
    baseline = baseline_name(errors)
    weak = "Little" if "error_low" in errors else "Treat as placeholders, being little"
    n_better, n_scored = len(graded(_GOOD, _USEFUL)), len(graded(_GOOD, _USEFUL, _WEAK))
    if not n_scored:
        lead = "The error of the fills could not be measured." if graded(_UNKNOWN) else ""
    elif n_better == n_scored:
        lead = f"The fills clearly beat {baseline} in every column that was measured."
    elif n_better:
        lead = f"The fills clearly beat {baseline} in {n_better:,} of {n_scored:,} columns."
    else:
        lead = f"The fills are no better than {baseline}."
    sentences = [lead, f"Filled {n_gaps - n_left:,} of {count(n_gaps, 'gap')} in {shape}."]
    for grade, text in (
        (_WEAK, f"{weak} or no better than {baseline}"),
        (_UNKNOWN, "Filled, but with no measure of error"),
        ("not filled", "Gaps remain in"),
    ):
        if names := graded(grade):
            more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
            sentences.append(f"{text}: {', '.join(names[:_MOST_NAMED])}{more}.")
    if names := [row["column"] for row in rows if row["note"].endswith(_UNLIKE)]:
        sentences.append(
            f"Many gaps {_UNLIKE}, and their error is not known: {', '.join(names[:_MOST_NAMED])}."
        )
    if n_scored:
        sentences.append("If a value is missing because of what it is, the errors are too low.")
    return [sentence for sentence in sentences if sentence]


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'s' * (n != 1)}"


def _map(table: Table, completed: Table, imputer: Any) -> Section:
    rng, schema = np.random.default_rng(imputer.seed_), imputer.schema_
    rows = np.sort(rng.choice(table.n_rows, min(table.n_rows, _MAP_ROWS), replace=False))
    sample, host = table.take(rows), get_backend("cpu")
    values = encode(completed.take(rows), schema, host)
    points = proximity_map(
        values,
        categorical=np.flatnonzero(schema.n_levels).tolist(),
        n_estimators=_MAP_TREES,
        random_state=imputer.seed_,
        device=imputer.device,
        n_jobs=imputer.n_jobs,
    )
    touched = (np.isnan(encode(sample, schema, host)) & ~np.isnan(values)).any(axis=1)
    some = f"A random {len(rows):,} rows" if len(rows) < table.n_rows else "The rows"
    return Section(
        "Map of the rows",
        f"{some} of the filled table. Filled rows that lie apart have few complete rows like them.",
        tables.draw_map(points, np.where(touched, "has a fill", "as observed")),
    )


def _embed(figure: Figure) -> str:
    """Return the figure as an SVG address. Its text stays text, set in the browser's fonts."""
    image = io.BytesIO()
    settings = {"svg.fonttype": "none", "svg.hashsalt": "gpuimpute", "svg.image_inline": True}
    with matplotlib.rc_context(settings), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(image, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def write_page(
    path: Any, title: str, verdict: list[str], sections: list[Section], footer: str
) -> None:
    source = files("gpuimpute.report").joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    footer = f"{footer} Made by gpuimpute {__version__}."
    page = template.render(
        title=title, verdict=verdict, sections=sections, footer=footer, embed=_embed
    )
    with access.atomic_write(path) as file:
        file.write(page.encode())

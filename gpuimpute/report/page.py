"""One self-contained HTML page about a fill or an evaluation, with the verdict first."""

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
from matplotlib.figure import Figure

from gpuimpute._version import __version__
from gpuimpute.backend import get_backend
from gpuimpute.evaluation.results import AccuracyEstimate, ModelSelection, format_score
from gpuimpute.io import access
from gpuimpute.proximity.tools import proximity_map
from gpuimpute.report import scores, tables
from gpuimpute.report.canvas import percent, visible
from gpuimpute.table import Table, align, as_table, encode

_MAP_ROWS, _MAP_TREES = 3000, 200
_MOST_NAMED = 6
_GOOD, _USEFUL, _WEAK, _UNKNOWN = "good", "useful", "weak", "not measured"
_REASONS = {
    "empty": "no values",
    "identifier": "identifier or free text",
    "unsupported": "unsupported type",
}


@dataclass(frozen=True)
class _Section:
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
    distributions = tables.draw_distributions(table, [completed], imputer.schema_)
    rows = _describe_columns(table, completed, imputer)
    sections = []
    if rows:
        sections += [
            _Section(
                "Columns with gaps",
                "Some observed cells were hidden and filled. The error is their root mean squared "
                "error in the column's units (seconds for times), or the share filled wrongly. The "
                f"rough fix is the median or mode. A good fill has at most {percent(scores.GOOD)} "
                f"of its error, and a useful one at most {percent(scores.USEFUL)}.",
                scores.plot_errors(imputer) if errors["error"].notna().any() else None,
                rows,
                ("gaps", "share", "error", "rough fix"),
            ),
            _Section(
                "Where the gaps are",
                "Darker means more gaps. Bands, or columns that are missing together, suggest a "
                "common cause; the errors above may then be too low.",
                tables.plot_gaps(table),
            ),
            _Section(
                "Observed and filled values",
                "Best single fills vary less than real values. A shift is expected when the rows "
                "with gaps differ from the others; ask whether it is plausible. The outer bars "
                "include the far tails.",
                distributions,
            ),
        ]
    if imputer.history_["relative_error"].count() > 1:
        text = "Squared error and wrong levels on the hidden cells, relative to the rough fix's."
        sections.append(_Section("Error by pass", text, scores.plot_passes(imputer)))
    if imputer.schema_.modelled and table.n_rows > 2:
        sections.append(_map(table, completed, imputer))
    footer = (
        f"{type(imputer).__name__}, forest {imputer.forest_}, seed {imputer.seed_}, "
        f"on {imputer.device_}."
    )
    verdict = _verdict(table, completed, rows)
    if sampled_from is not None and sampled_from > table.n_rows:
        verdict.append(f"This page describes a sample of the table's {sampled_from:,} rows.")
    _write(path, "Imputation report", verdict, sections, footer)


def _describe_columns(table: Table, completed: Table, imputer: Any) -> list[dict[str, str]]:
    """A row for each column with gaps, those with most first."""
    schema, errors = imputer.schema_, imputer.errors_
    places, counts = align(table, schema), table.gap_counts()
    positions = [schema.modelled[j].position for j in imputer.description_.filled_columns]
    scored = zip(errors.itertuples(), scores.error_ratios(errors), strict=True)
    by_position, rows = dict(zip(positions, scored, strict=True)), []
    for column in sorted(schema.columns, key=lambda column: -counts[places[column.position]]):
        if not (count := counts[places[column.position]]):
            break
        row = {"column": visible(column.name), "gaps": f"{count:,}"}
        row |= {"share": percent(count / table.n_rows), "error": "", "rough fix": ""}
        if column.position in by_position:
            found, ratio = by_position[column.position]
            row["error"] = scores.format_error(found.error, found.metric)
            row["rough fix"] = scores.format_error(found.baseline_error, found.metric)
            row |= {"fill": _grade(ratio, found.error), "method": found.method}
        else:
            row |= {"fill": "not filled", "method": _REASONS.get(column.reason, "not chosen")}
        rows.append(row)
    return rows


def _grade(ratio: float, error: float) -> str:
    if np.isnan(ratio):
        return _UNKNOWN
    if ratio <= scores.GOOD or error == 0:
        return _GOOD
    return _USEFUL if ratio <= scores.USEFUL else _WEAK


def _verdict(table: Table, completed: Table, rows: list[dict[str, str]]) -> list[str]:
    n_gaps, n_left = int(table.gap_counts().sum()), int(completed.gap_counts().sum())
    shape = f"{_count(table.n_rows, 'row')} and {_count(table.n_columns, 'column')}"
    if not n_gaps:
        return [f"The {shape} have no gaps, so nothing was filled."]

    def graded(*grades: str) -> list[str]:
        return [row["column"] for row in rows if row["fill"] in grades]

    n_better, n_scored = len(graded(_GOOD, _USEFUL)), len(graded(_GOOD, _USEFUL, _WEAK))
    if not n_scored:
        lead = "The error of the fills could not be measured." if graded(_UNKNOWN) else ""
    elif n_better == n_scored:
        lead = "The fills clearly beat the median or mode in every column that was measured."
    elif n_better:
        lead = f"The fills clearly beat the median or mode in {n_better:,} of {n_scored:,} columns."
    else:
        lead = "The fills are no better than the median or mode."
    sentences = [lead, f"Filled {n_gaps - n_left:,} of {_count(n_gaps, 'gap')} in {shape}."]
    for grade, text in (
        (_WEAK, "Treat as placeholders, being little or no better than the median or mode"),
        (_UNKNOWN, "Filled, but with no measure of error"),
        ("not filled", "Gaps remain in"),
    ):
        if names := graded(grade):
            more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
            sentences.append(f"{text}: {', '.join(names[:_MOST_NAMED])}{more}.")
    if n_scored:
        sentences.append(_caveat(table.gaps()))
    return [sentence for sentence in sentences if sentence]


def _caveat(gaps: np.ndarray) -> str:
    """Hidden cells lie scattered, so their error is too low for gaps that come in groups."""
    by_column, by_row = gaps.sum(axis=0), gaps.sum(axis=1)
    found = by_row @ (by_row - 1) / by_column.sum()
    by_chance = by_column @ (by_column.sum() - by_column) / len(gaps) / by_column.sum()
    if found > 1.5 * by_chance + 0.5:
        return (
            f"Caution: the gaps come in groups. A gap shares its row with {found:.1f} others on "
            f"average, where chance would give {by_chance:.1f}. The errors below assume cells "
            "missing completely at random, and may be far too low for such rows."
        )
    return "The errors assume that cells are missing completely at random."


def _count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'s' * (n != 1)}"


def _map(table: Table, completed: Table, imputer: Any) -> _Section:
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
    return _Section(
        "Map of the rows",
        f"{some} of the filled table. Filled rows that lie apart have few complete rows like them.",
        tables.draw_map(points, np.where(touched, "has a fill", "as observed")),
    )


def evaluate_report(path: Any, result: AccuracyEstimate | ModelSelection) -> None:
    """Write a page on what `estimate_accuracy` or `select_model` returned."""
    named = scores.named_estimates(result)
    name, best = next(iter(named.items()))
    scoring, (low, high) = best.scoring.replace("_", " "), map(format_score, best.interval)
    verdict = [
        f"On new rows, expect {visible(name)} to score {format_score(best.score)} in {scoring} "
        f"(95% interval {low} to {high}).",
        f"Measured by {best.plan} on {_count(best.n_rows, 'row')}.",
    ]
    rows = [
        {
            "model": visible(name),
            scoring: format_score(estimate.score),
            "95% interval": " to ".join(map(format_score, estimate.interval)),
        }
        for name, estimate in named.items()
    ]
    if isinstance(result, ModelSelection) and len(named) > 1:
        verdict.insert(1, visible(result.verdict))
        for row, rank in zip(rows, result.ranking.itertuples(), strict=True):
            row["against the best"] = "" if row is rows[0] else format_score(rank.difference)
            row["p"] = "" if np.isnan(rank.p_value) else f"{rank.p_value:.2g}"
    if best.n_unlabelled:
        verdict.append(f"Not scored, for want of a label: {_count(best.n_unlabelled, 'row')}.")
    text = (
        f"Intervals: {best.interval_method}. They rest on the rows, so repeating the splits does "
        "not shrink them. They hold for new rows that come from the same source."
    )
    section = _Section("Estimates", text, scores.plot_accuracy(result), rows, list(rows[0])[1:])
    footer = f"Seed {best.seed}" + (f", on {best.device}." if best.device else ".")
    _write(path, "Evaluation report", verdict, [section], footer)


def _embed(figure: Figure) -> str:
    """Return the figure as an SVG address. Its text stays text, set in the browser's fonts."""
    image = io.BytesIO()
    settings = {"svg.fonttype": "none", "svg.hashsalt": "gpuimpute", "svg.image_inline": True}
    with matplotlib.rc_context(settings), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(image, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _write(
    path: Any, title: str, verdict: list[str], sections: list[_Section], footer: str
) -> None:
    source = files("gpuimpute.report").joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    footer = f"{footer} Made by gpuimpute {__version__}."
    page = template.render(
        title=title, verdict=verdict, sections=sections, footer=footer, embed=_embed
    )
    with access.atomic_write(path) as file:
        file.write(page.encode())

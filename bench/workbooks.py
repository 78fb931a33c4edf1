"""Filling a workbook against filling a CSV file, and files that would expand without end."""

from __future__ import annotations

import gzip
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bench import draw, synthetic
from bench.context import Context, Outcome, attempt, need
from bench.jobs import COMMAND

N_ROWS, N_NUMBERS, RATE = 50_000, 8, 0.05
LAST_ROW, LAST_COLUMN = 2**20 - 1, 2**14 - 1


def table(n_rows: int) -> pd.DataFrame:
    """Eight columns of numbers, one of words and one of dates."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(synthetic.complete(n_rows, N_NUMBERS, seed=0).round(3)).add_prefix("x")
    frame["site"] = rng.choice(["north", "south", "east", "west"], n_rows)
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 365, n_rows), "D")
    return frame.mask(rng.random(frame.shape) < RATE)


def fill(context: Context, source: Path, suffix: str) -> Outcome:
    """The rough method leaves nearly all the time to reading and writing."""
    flags = ("--method", "rough", "--seed", "0", "--device", "cpu")
    outcome = context.command(
        [COMMAND, "impute", source, "-o", source.with_name(f"out.{suffix}"), *flags]
    )
    return {key: value for key, value in outcome.items() if key not in ("stdout", "stderr")}


def save_small(path: Path, edit: Callable[[Any, Any], object] = lambda book, sheet: None) -> Path:
    with need("xlsxwriter").Workbook(path) as book:
        sheet = book.add_worksheet()
        for row, cells in enumerate([["a", "b"], [1.5, 2], [2.5], [3.5, 4]]):
            sheet.write_row(row, 0, cells)
        edit(book, sheet)
    return path


def format_last_column(book: Any, sheet: Any) -> None:
    two_decimals = book.add_format({"num_format": "0.00"})
    for row in range(3000):
        sheet.write_blank(row, LAST_COLUMN, None, two_decimals)


def write_in_last_cell(book: Any, sheet: Any) -> None:
    sheet.write(LAST_ROW, LAST_COLUMN, "x")


def endless_line(context: Context, folder: Path) -> Outcome:
    """Time the refusal of 8 GB on one line. The shell turns its exit status 2 into success."""
    path = folder / "endless.csv.gz"
    path.write_bytes(gzip.compress(b"1," * 2**25) * (2 if context.quick else 128))
    script = '"$0" impute "$1" -o "$1.csv"; test $? = 2'
    outcome = context.command(["sh", "-c", script, COMMAND, path])
    return {key: value for key, value in outcome.items() if key not in ("stdout", "stderr")}


def run(context: Context) -> dict[str, Any]:
    need("xlsxwriter")
    frame = table(500 if context.quick else N_ROWS)
    shape = f"{len(frame):,} x {frame.shape[1]}"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        text, book, small = (folder / each for each in ("in.csv", "in.xlsx", "small.xlsx"))
        frame.to_csv(text, index=False)
        frame.to_excel(book, index=False, engine="xlsxwriter")
        fill(context, save_small(small), "xlsx")  # These two fill the compilation cache.
        fill(context, text, "csv")
        jobs = {
            "A workbook of 3 rows, which is all start-up": lambda: fill(context, small, "xlsx"),
            f"{shape}, CSV to CSV": lambda: fill(context, text, "csv"),
            f"{shape}, workbook to workbook": lambda: fill(context, book, "xlsx"),
            f"{shape}, CSV to workbook": lambda: fill(context, text, "xlsx"),
            "3 rows, with column XFD formatted down to row 3,000": lambda: fill(
                context, save_small(small, format_last_column), "xlsx"
            ),
            "3 rows, with text in XFD1048576": lambda: fill(
                context, save_small(small, write_in_last_cell), "xlsx"
            ),
            "Refusing a gzipped CSV file of one endless line": lambda: endless_line(
                context, folder
            ),
        }
        results = {}
        for title, job in jobs.items():
            context.log(title)
            results[title] = attempt(job)
    return {"commands": results}


def render(result: dict[str, Any], folder: Path) -> str:
    rows = [
        [title, draw.seconds(outcome["wall_seconds"]), draw.size(outcome["peak_bytes"])]
        if outcome["status"] == "ok"
        else [title, draw.why(outcome), ""]
        for title, outcome in result["commands"].items()
    ]
    return draw.table(["Job", "Time", "Peak memory"], rows)

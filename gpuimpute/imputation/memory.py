"""Estimate the memory that a job needs, and refuse it before it starts if there is less."""

from __future__ import annotations

from gpuimpute.backend import Backend
from gpuimpute.errors import MemoryLimitError

# Traced peaks, rounded down: a job that would fit must not be refused.
FIT_BYTES_A_CELL = 40
FIT_BYTES_A_CELL_WITH_FORESTS = 110
FIT_BYTES_A_ROW_AND_TREE = 14
FILL_BYTES_A_CELL = 17  # the matrix, the fallback flags and the filled copy
NEIGHBOUR_BYTES_A_CELL = 70
DRAW_BYTES_A_CELL = 12  # of each table: its values, its bins, and some of its finished copy


def _check(backend: Backend, job: str, n_rows: int, needed: int, way_out: str) -> None:
    # Asking costs more than filling a small table does.
    if needed > 2**24:
        free, where = backend.free_memory(), "memory" if backend.name == "cpu" else "GPU memory"
        if needed > free:
            raise MemoryLimitError(
                f"{job} needs about {needed / 1e9:,.2f} GB of {where}, and {free / 1e9:,.2f} GB "
                f"is free; {way_out.format(rows=n_rows * free // needed // 2)}"
            )


def check_fit(backend: Backend, n_rows: int, n_columns: int, n_trees: int) -> None:
    cell = FIT_BYTES_A_CELL_WITH_FORESTS if n_trees else FIT_BYTES_A_CELL
    needed = n_rows * (n_columns * cell + n_trees * FIT_BYTES_A_ROW_AND_TREE)
    way_out = "lower max_fit_rows to about {rows:,}"
    _check(backend, f"Fitting on {n_rows:,} x {n_columns:,} cells", n_rows, needed, way_out)


def check_fill(backend: Backend, n_rows: int, n_columns: int, has_keys: bool) -> None:
    way_out = (
        "fit once and transform pieces of about {rows:,} rows, "
        "or give the file to `gpuimpute impute`, which does that"
    )
    if has_keys:
        way_out = "fit once, and transform pieces of about {rows:,} rows that hold whole groups"
    needed = n_rows * n_columns * (FILL_BYTES_A_CELL + has_keys * NEIGHBOUR_BYTES_A_CELL)
    _check(backend, f"Filling {n_rows:,} x {n_columns:,} cells", n_rows, needed, way_out)


def check_draws(backend: Backend, n_rows: int, n_columns: int, m: int) -> None:
    way_out = (
        "lower m, or fit on at most {rows:,} rows (max_fit_rows) and transform pieces of that "
        "size, as `gpuimpute impute --draws` does"
    )
    needed = n_rows * n_columns * m * DRAW_BYTES_A_CELL
    _check(
        backend, f"Drawing {m} tables of {n_rows:,} x {n_columns:,} cells", n_rows, needed, way_out
    )

"""A whole run over files: fit if need be, then write one file or a folder, here or on Dask."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from gpuimpute.backend import get_backend
from gpuimpute.backend.memory import free_host_memory
from gpuimpute.errors import MemoryLimitError
from gpuimpute.imputation.filling import INDICATOR, LONG_GAPS
from gpuimpute.imputation.sampling import FitSample
from gpuimpute.imputation.series.absent import add_absent_rows
from gpuimpute.io.base import Reader, locate
from gpuimpute.io.extended import ExtendedReader
from gpuimpute.io.styles import Style
from gpuimpute.jobs.counts import Codes, FillCounts, gaps_in
from gpuimpute.jobs.folders import FolderJob
from gpuimpute.jobs.series import PieceDealer, bounds_in, fill_pieces, read_series_sample
from gpuimpute.jobs.streaming import (
    ChunkFiller,
    Destination,
    fill_file,
    filler_from,
    filler_of,
    model_counts,
    read_sample,
)
from gpuimpute.settings import mention
from gpuimpute.table import Column

if TYPE_CHECKING:
    from gpuimpute.imputation.filling import Filled
    from gpuimpute.jobs.cluster import Workers

logger = logging.getLogger("gpuimpute")

COPIES_TO_FIT = 3  # as read, encoded and filled
COPIES_WITH_NEIGHBOURS = 11

_FRACTIONS = {"ms": ".000", "us": ".000000", "ns": ".000000000"}


@dataclass
class Fit:
    """A fitted imputer, the rows it saw, and their fills if those rows are the whole input."""

    imputer: Any
    rows: pa.Table
    filled: Filled | None


def fit_input(
    imputer: Any, reader: Reader, n_bytes: int, keep_model: bool, workers: Workers | None = None
) -> Fit:
    """Fit on all of an input, or on a sample if it has more than ``imputer.max_fit_rows`` rows."""
    sample: FitSample | None
    if imputer.has_keys and reader.n_rows > imputer.max_fit_rows:
        way_out = f"Lower {mention('max_fit_rows')}"
        check_room(reader, imputer.max_fit_rows, COPIES_WITH_NEIGHBOURS, way_out)
        rows, sample = read_series_sample(imputer, reader, n_bytes)
    else:
        rows, extra = read_to_fit(imputer, reader, n_bytes)
        sample = None if extra is None else FitSample(np.arange(len(rows)), extra)
    arguments = imputer, rows, sample, keep_model
    imputer, filled = workers.call(_fit, *arguments) if workers else _fit(*arguments)
    if sample is not None and imputer.has_keys and imputer.keep_last:
        for chunk in reader.chunks(n_bytes):
            imputer.remember(chunk.table)
    return Fit(imputer, rows, filled)


def read_to_fit(imputer: Any, reader: Reader, n_bytes: int) -> tuple[pa.Table, np.ndarray | None]:
    """Return the whole input and None, or a sample of it with its `extra`."""
    if imputer.has_keys or reader.n_rows <= imputer.max_fit_rows:
        return read_whole(reader, imputer), None
    check_room(reader, imputer.max_fit_rows, COPIES_TO_FIT, f"Lower {mention('max_fit_rows')}")
    declared = locate(reader.schema.names, imputer.categorical or (), "categorical")
    return read_sample(reader, imputer.max_fit_rows, imputer.random_state, declared, n_bytes)


def read_whole(reader: Reader, imputer: Any) -> pa.Table:
    if imputer.has_keys:
        way_out = (
            "A row's neighbours may be anywhere in the input, so split it by group or by period"
        )
        check_room(reader, reader.n_rows, COPIES_WITH_NEIGHBOURS, way_out)
    else:
        check_room(reader, reader.n_rows, COPIES_TO_FIT, f"Lower {mention('max_fit_rows')}")
    return reader.read()


def with_absent_rows(reader: Reader, roles: Mapping[str, Any]) -> Reader:
    """The input, with the rows that its series lack. `roles` holds an imputer's parameters."""
    check_room(reader, reader.n_rows, COPIES_TO_FIT, f"Split the input for {mention('add_rows')}")
    options = {name: roles.get(name) for name in ("time", "group", "rules")}
    table = add_absent_rows(reader.read(), **options, step=roles.get("step"))
    return ExtendedReader(reader, table) if len(table) > reader.n_rows else reader


def check_room(reader: Reader, n_rows: int, n_copies: int, way_out: str) -> None:
    """Refuse, before reading them, rows of which `n_copies` cannot be held in memory."""
    needed = 8 * n_rows * len(reader.schema) * n_copies
    if needed > (free := free_host_memory()):
        raise MemoryLimitError(
            f"{n_rows:,} rows of {len(reader.schema):,} columns need at least "
            f"{needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB is free. {way_out}."
        )


def _fit(
    imputer: Any, rows: pa.Table, sample: FitSample | None, keep_model: bool
) -> tuple[Any, Filled | None]:
    if sample is None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", LONG_GAPS)  # The summary names them.
            return imputer, imputer.fit_fill(rows, keep_model=keep_model)
    if imputer.has_keys:
        return imputer.fit_sample(rows, sample.extra, sample.has_all_groups), None
    return imputer.fit_sample(rows, sample.extra), None


def write_fit(
    fit: Fit, reader: Reader, target: Destination | FolderJob, workers: Workers | None = None
) -> FillCounts:
    """Write the input that `fit` came from, filled."""
    if fit.filled is None:
        return write_applied(fit.imputer, reader, target, workers)
    return _write_filled(fit.filled, reader, target, fit.imputer.seed_)


def _write_filled(
    filled: Filled, reader: Reader, target: Destination | FolderJob, seed: int
) -> FillCounts:
    counts = _write(reader, filler_from(filled.table, filled.inapplicable), target, seed)
    counts.add(model_counts(filled))
    return counts


def write_applied(
    imputer: Any, reader: Reader, target: Destination | FolderJob, workers: Workers | None = None
) -> FillCounts:
    """Stream an input through a fitted imputer."""
    if imputer.has_keys:
        return _write_series(imputer, reader, target, workers)
    if workers is None:
        return _write(reader, filler_of(imputer), target, imputer.seed_)
    with workers.holding(imputer):
        if isinstance(target, FolderJob):
            return target.run(imputer.seed_, workers.fill_files)
        return fill_file(reader, workers.fill_chunks, target)


def _write_series(
    imputer: Any, reader: Reader, target: Destination | FolderJob, workers: Workers | None
) -> FillCounts:
    """Fill an input with groups or times in pieces that hold whole groups, or else as a whole."""
    n_bytes = (target.output if isinstance(target, FolderJob) else target).n_bytes
    bounds = bounds_in(imputer, reader, n_bytes)
    way_out = "A series is filled as a whole, so split the input by period"
    if imputer.fills_groups_apart:
        way_out = "A group's rows are filled together, so sort or partition the input by group"
    check_room(reader, int(np.diff(bounds).max()), COPIES_WITH_NEIGHBOURS, way_out)
    with workers.holding(imputer) if workers else nullcontext():
        dealer = PieceDealer(fill_pieces(imputer, reader, bounds, n_bytes, workers))
        counts = _write(reader, dealer, target, imputer.seed_)
    counts.add(dealer.counts)
    return counts


def _write(
    reader: Reader, filler: ChunkFiller, target: Destination | FolderJob, seed: int
) -> FillCounts:
    logger.info("Writing %s", (target.output if isinstance(target, FolderJob) else target).url)
    if isinstance(target, Destination):
        return fill_file(reader, filler, target)
    return target.run(seed, lambda tasks: (task.run(filler) for task in tasks))


def indicator_names(reader: Reader, codes: Codes) -> list[str]:
    """The names of the columns of flags that a fit on this input would add."""
    has_gaps = np.any([gaps_in(chunk.table, codes).any(axis=0) for chunk in reader.chunks()], 0)
    return [INDICATOR + reader.schema.names[position] for position in np.flatnonzero(has_gaps)]


def describe_device(options: dict[str, Any]) -> str:
    """The device that the options of `get_backend` choose in this process."""
    return get_backend(**options).description


def expected_styles(imputer: Any) -> dict[str | int, Style]:
    """How a fitted imputer needs the columns of a CSV file to be read, and its fills spelled.

    They come from the model, not from the file, so that a row's fill does not depend on its batch.
    """
    stored = imputer.csv_styles_ or {}
    rules = {rule.position: rule for rule in imputer.description_.rules.columns}
    styles: dict[str | int, Style] = {}
    for column in imputer.schema_.modelled:
        name, rule = str(column.name), rules.get(column.position)
        if rule is not None and name not in stored and rule.format:
            continue
        if style := Style.from_dict(stored[name]) if name in stored else _style_of(column):
            styles[name if imputer.schema_.named else column.position] = style
    return styles


def _style_of(column: Column) -> Style | None:
    if column.kind == "datetime":
        clock = "2000-01-01 00:00:00" + _FRACTIONS.get(column.step, "")
        if column.zone:
            return Style("time", example=f"{clock}Z")
        return Style("time", example=clock[:10] if column.step == "D" else clock)
    if column.kind in ("time", "duration"):
        return Style("clock" if column.kind == "time" else "duration")
    types = set(map(type, column.levels))
    if column.kind == "integer" or types == {int}:
        return Style("integer")
    if column.kind == "float" or (types and types <= {int, float}):
        return Style("number")
    if types:
        return Style("boolean" if types == {bool} else "text")
    return None

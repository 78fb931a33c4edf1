"""From the filled matrix back to a copy of the caller's container."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from gpuimpute.backend.types import ArrayModule
from gpuimpute.errors import GpuImputeError, InputError
from gpuimpute.table.base import LABELS, NANOSECONDS, NUMBERS, Cells, Change, Table, portable
from gpuimpute.table.encoding import align, float_scales
from gpuimpute.table.schema import Column, Schema

if TYPE_CHECKING:
    from gpuimpute.backend import Backend


def restore(
    table: Table, schema: Schema, filled: Any, backend: "Backend", columns: Iterable[int]
) -> Any:
    """A copy of the container with its gaps taken from ``filled``, and nothing else changed.

    Parameters
    ----------
    table : Table
    schema : Schema
    filled : float64 array of shape (n, p) on the backend's device
        Free of NaN in the gaps that are to be written. Values are held to the fitted range.
    backend : Backend
    columns : indices into ``schema.modelled``
        The columns to write.
    """
    positions, changes, floats = align(table, schema), {}, None
    with backend.stage("restore"):
        scales, rest = float_scales(table, schema, positions, map(int, columns))
        if scales is not None and table.floats is not None:
            matrix, failed = backend.fill_floats(table.floats.matrix, scales, filled)
            _refuse_nan(schema, scales.columns[failed])
            floats = matrix, [table.floats.positions[source] for source in scales.sources]
        places = {j: positions[schema.modelled[j].position] for j in rest}
        read = {j: table.read(at) for j, at in places.items() if table.missing(at).any()}
        masks = [cells.missing for cells in read.values()]
        if table.xp is np and read:
            fills = backend.take_cells(filled, list(read), masks)
        else:
            filled = table.xp.asarray(filled) if read else filled
            fills = [filled[:, j][mask] for j, mask in zip(read, masks, strict=True)]
        for (j, cells), encoded in zip(read.items(), fills, strict=True):
            _refuse_nan(schema, [j] if table.xp.isnan(encoded).any() else [])
            changes[places[j]] = _change(table, cells, schema.modelled[j], encoded)
        return table.write(changes, floats)


def _refuse_nan(schema: Schema, columns: Iterable[int]) -> None:
    for j in columns:
        name = schema.modelled[j].name
        raise GpuImputeError(f"the model gave NaN for a gap in column {name!r}")


def widened(schema: Schema, filled: Any, written: Any, backend: "Backend") -> tuple[Schema, Any]:
    """A schema whose ranges hold the `written` cells of `filled`, and those cells encoded by it."""
    xp, columns = backend.xp, list(schema.columns)
    if not filled.size:
        return schema, filled
    lows = backend.to_host(xp.where(written, filled, np.inf).min(axis=0))
    highs = backend.to_host(xp.where(written, filled, -np.inf).max(axis=0))
    filled = xp.where(written, filled, 0.0)
    for j, old in enumerate(schema.modelled):
        if lows[j] < old.low or highs[j] > old.high:
            low, high = (float(end[j] / old.factor + old.offset) for end in (lows, highs))
            if old.kind != "float":
                low, high = max(math.floor(low), -(2**63)), min(math.ceil(high), 2**63 - 1)
            new = replace(old, minimum=min(old.minimum, low), maximum=max(old.maximum, high))
            columns[old.position] = new
            filled[:, j] = (filled[:, j] / old.factor + float(old.offset - new.offset)) * new.factor
    return Schema(tuple(columns), schema.named), filled


def _change(table: Table, cells: Cells, column: Column, encoded: Any) -> Change:
    xp = table.xp
    if column.levels:
        codes = encoded.astype(np.int64)
        if cells.kind in NUMBERS and not any(isinstance(level, str) for level in column.levels):
            all_flags = all(isinstance(level, bool) for level in column.levels)
            if not (all_flags and table.names is not None and cells.missing.all()):
                values = xp.asarray(pd.Index(column.levels).to_numpy(_level_dtype(column)))[codes]
                return Change(cells.missing, _fit_dtype(values, cells, column, xp))
        used, indices = xp.unique(codes, return_inverse=True)
        labels = [column.levels[code] for code in table.to_host(used).tolist()]
    elif column.kind in NUMBERS and cells.kind in NUMBERS:
        return Change(cells.missing, _fit_dtype(column.numbers(encoded, xp), cells, column, xp))
    elif column.kind == cells.kind:
        return Change(cells.missing, _ticks(column.numbers(encoded, xp), cells, column))
    else:
        used, indices = np.unique(column.decode(table.to_host(encoded)), return_inverse=True)
        indices, labels = xp.asarray(indices), _objects(used, column)
    own = {portable(label): label for label in cells.label_list()}
    strangers = [label for label in labels if label not in own]
    retype = not _can_hold(cells, strangers)
    if retype and not cells.missing.all():
        raise InputError(
            f"column {column.name!r} is {cells.kind} here, and cannot hold the fitted value "
            f"{strangers[0]!r}; convert it to the type that it had when fitted"
        )
    return Change(cells.missing, indices, [own.get(label, label) for label in labels], retype)


def _level_dtype(column: Column) -> Any:
    if any(isinstance(level, float) for level in column.levels):
        return np.float64
    return np.uint64 if max(column.levels) >= 2**63 else np.int64


def _can_hold(cells: Cells, labels: list[Any]) -> bool:
    """Whether labels that a column does not have can be written without changing its type."""
    if cells.kind not in LABELS:
        return False
    if cells.kind == "object" or not labels:
        return True
    if cells.kind == "boolean":
        return False
    known = cells.label_list()
    is_text = isinstance(known[0], str) if known else True
    if known and not isinstance(known[0], str | int | float):
        return False
    return all(isinstance(label, str) == is_text for label in labels)


def _objects(values: np.ndarray, column: Column) -> list[Any]:
    if column.kind == "datetime":
        times = pd.DatetimeIndex(values)
        return list(times.tz_localize("UTC").tz_convert(column.zone) if column.zone else times)
    if column.kind == "duration":
        return list(pd.TimedeltaIndex(values))
    if column.kind == "time":
        return list((pd.Timestamp(0) + pd.TimedeltaIndex(values)).time)
    return values.tolist()


def _refuse_overflow(low: Any, high: Any, dtype: np.dtype, column: Column) -> None:
    info: Any = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    bound = float if dtype.kind == "f" else int
    if low < bound(info.min) or high > bound(info.max):
        raise InputError(
            f"the fills of column {column.name!r} overflow its dtype here; "
            "convert it to the type that it had when fitted"
        )


def _fit_dtype(values: Any, cells: Cells, column: Column, xp: ArrayModule) -> Any:
    dtype = cells.values.dtype
    if values.dtype == dtype:
        return values
    if dtype.kind != "f" and values.dtype.kind == "f":
        values = xp.rint(values)
    _refuse_overflow(values.min().item(), values.max().item(), dtype, column)
    return values.astype(dtype)


def _ticks(steps: Any, cells: Cells, column: Column) -> Any:
    size = NANOSECONDS[column.step]
    if size % cells.tick:
        ratio = cells.tick // size
        return steps // ratio + (steps % ratio * 2 >= ratio).astype(np.int64)
    ratio = size // cells.tick
    _refuse_overflow(int(steps.min()) * ratio, int(steps.max()) * ratio, steps.dtype, column)
    return steps * ratio

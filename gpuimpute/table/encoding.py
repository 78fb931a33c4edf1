"""From a table to the encoded matrix, using the schema alone."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuimpute.backend.types import FARTHEST, ArrayModule, Scales
from gpuimpute.errors import InputError
from gpuimpute.table.base import LABELS, NANOSECONDS, NUMBERS, TIMES, Cells, Table, portable
from gpuimpute.table.inference import first_row, refuse_infinity
from gpuimpute.table.parsing import is_numeral
from gpuimpute.table.schema import Column, Schema, portable_name

if TYPE_CHECKING:
    from gpuimpute.backend import Backend


def align(table: Table, schema: Schema) -> list[int]:
    """Where each of ``schema.columns`` is in a table: by label if both have labels.

    Repeated labels are matched in order. Further labelled columns are allowed.
    """
    if table.names is None or not schema.named:
        if table.n_columns != len(schema.columns):
            absent = [repr(column.name) for column in schema.columns[table.n_columns :]]
            raise InputError(
                f"X has {table.n_columns} features, but the model is expecting "
                f"{len(schema.columns)} features as input, matched by position"
                + (f"; absent: column {', '.join(absent[:10])}" if absent else "")
            )
        return list(range(table.n_columns))
    places: dict[Any, deque[int]] = {}
    for position, name in enumerate(table.names):
        places.setdefault(portable_name(name), deque()).append(position)
    positions, absent = [], []
    for column in schema.columns:
        if place := places.get(portable_name(column.name)):
            positions.append(place.popleft())
        else:
            absent.append(repr(column.name))
    if absent:
        more = f" and {len(absent) - 10} more" if len(absent) > 10 else ""
        raise InputError(
            f"the table lacks the fitted column {', '.join(absent[:10])}{more}; "
            "add it, empty if its values are unknown"
        )
    return positions


def encode(table: Table, schema: Schema, backend: "Backend") -> Any:
    """The modelled columns as a float64 C-order matrix of shape (n, p) on the backend's device.

    A gap or an unseen level is NaN.
    """
    positions, (n, p), xp = align(table, schema), (table.n_rows, len(schema.modelled)), table.xp
    with backend.stage("encode"):
        scales, rest = float_scales(table, schema, positions, range(p))
        matrix = (xp if scales is None else backend.xp).empty((n, p))
        if scales is not None and table.floats is not None:
            for source in scales.sources[
                backend.encode_floats(table.floats.matrix, scales, matrix)
            ]:
                position = table.floats.positions[source]
                refuse_infinity(table, position, table.read(position))
        # Columns that stay on the host while the matrix is on a GPU go up together.
        apart = scales is not None and backend.name != "cpu"
        target = np.empty((len(rest), n)).T if apart else matrix
        for place, j in enumerate(rest):
            position = positions[schema.modelled[j].position]
            encoded = _encode_column(table, position, table.read(position), schema.modelled[j])
            target[:, place if apart else j] = encoded
        if apart and rest:
            matrix[:, backend.to_device(np.array(rest))] = backend.to_device(target.T).T
        return backend.to_device(matrix)


def float_scales(
    table: Table, schema: Schema, positions: list[int], columns: Iterable[int]
) -> tuple[Scales | None, list[int]]:
    """Part some modelled `columns` into those that `Table.floats` serves, and the rest."""
    places, found, rest = table.floats.places if table.floats else {}, [], []
    for j in columns:
        column = schema.modelled[j]
        if column.kind == "float" and (place := places.get(positions[column.position])) is not None:
            found.append((place, j, column.offset, column.factor, column.low, column.high))
        else:
            rest.append(j)
    if not found:
        return None, rest
    parts = np.array(found, np.float64).T.copy()
    return Scales(*parts[:2].astype(np.int64), *parts[2:]), rest


def _encode_column(table: Table, position: int, cells: Cells, column: Column) -> Any:
    xp = table.xp
    if cells.missing.all():
        return xp.full(table.n_rows, np.nan)
    if cells.kind == "float":
        refuse_infinity(table, position, cells)
    if column.levels and cells.kind in LABELS:
        code_of = {level: code for code, level in enumerate(column.levels)}
        codes = [code_of.get(portable(label), np.nan) for label in cells.label_list()]
        encoded = _look_up(codes, cells, xp)
    elif column.levels and cells.kind in NUMBERS:
        encoded = _match_numbers(cells.values, column.levels, xp)
    else:
        if column.kind in NUMBERS and cells.kind in NUMBERS:
            shifted = subtract(cells.values, column.offset)
        elif column.kind in NUMBERS and cells.kind in LABELS:
            shifted = _look_up(_label_numbers(table, position, cells), cells, xp) - column.offset
        elif column.kind in TIMES and cells.kind == column.kind:
            shifted = _steps(cells, column)
        else:
            raise InputError(
                f"column {column.name!r} was {column.kind} when fitted, but is {cells.kind} "
                "here; convert it to the type that it had"
            )
        with np.errstate(over="ignore"):
            encoded = xp.clip(shifted * column.factor, -FARTHEST, FARTHEST)
    return xp.where(cells.missing, np.nan, encoded)


def _look_up(by_label: list[Any], cells: Cells, xp: ArrayModule) -> Any:
    codes = xp.where(cells.missing, 0, cells.values)
    return xp.asarray(np.array(by_label, dtype=np.float64))[codes]


def _match_numbers(values: Any, levels: tuple[Any, ...], xp: ArrayModule) -> Any:
    """Level codes for a numeric column, compared in its own dtype so that nothing is rounded."""
    pairs = [(level, code) for code, level in enumerate(levels) if not isinstance(level, str)]
    if values.dtype.kind != "f":
        info = np.iinfo(values.dtype)
        pairs = [(int(v), code) for v, code in pairs if v == int(v) and info.min <= v <= info.max]
    if not pairs:
        return xp.full(values.shape, np.nan)
    pairs.sort()
    known = xp.asarray(np.array([level for level, _ in pairs], dtype=values.dtype))
    codes = xp.asarray(np.array([code for _, code in pairs], dtype=np.float64))
    nearest = xp.minimum(xp.searchsorted(known, values), len(pairs) - 1)
    return xp.where(known[nearest] == values, codes[nearest], np.nan)


def _label_numbers(table: Table, position: int, cells: Cells) -> list[float]:
    """The labels of a column that was numeric when fitted. Text is refused."""
    labels = [portable(label) for label in cells.label_list()]
    texts = [(code, label) for code, label in enumerate(labels) if isinstance(label, str)]
    # A stray word makes text of all the numbers around it, and it is the one to show.
    for code, text in sorted(texts, key=lambda pair: is_numeral(pair[1])):
        here = (cells.values == code) & ~cells.missing
        if here.any():
            raise InputError(
                f"column {table.name_of(position)!r} was numeric when fitted, but holds the text "
                f"{text!r} in row {first_row(table, here)} (counting from 0); "
                "convert the column to numbers"
            )
    return [float(label) if isinstance(label, int | float) else np.nan for label in labels]


def subtract(values: Any, offset: Any) -> Any:
    """``values - offset`` as float64, without first rounding integers past 2**53."""
    if values.dtype.kind == "f" or abs(offset) < 2**52 or abs(offset) >= 2**64:
        with np.errstate(over="ignore"):
            return values.astype(np.float64, copy=False) - float(offset)
    wide = values if values.dtype.itemsize == 8 else values.astype(np.int64)
    upper, lower = divmod(int(offset), 2**32)
    high = (wide >> 32).astype(np.float64) - upper
    return high * 2.0**32 + ((wide & 0xFFFFFFFF).astype(np.float64) - lower)


def _steps(cells: Cells, column: Column) -> Any:
    """Times as the number of the column's steps since its offset."""
    size = NANOSECONDS[column.step]
    if size % cells.tick == 0:
        ratio = size // cells.tick
        return subtract(cells.values // ratio, column.offset) + cells.values % ratio / ratio
    whole, rest = divmod(column.offset * size, cells.tick)
    return subtract(cells.values, whole) * (cells.tick / size) - rest / size


@dataclass(frozen=True)
class Novelty:
    """What one column of new rows holds that the fitted rows did not.

    Attributes
    ----------
    name : object
    unseen : dict
        The number of cells of each unseen level.
    n_below, n_above : int
        Cells outside the fitted range.
    """

    name: Any
    unseen: dict[Any, int]
    n_below: int
    n_above: int


def novelties(table: Table, schema: Schema) -> list[Novelty]:
    """One entry for each modelled column that has unseen levels or values out of range."""
    positions, found, floats = align(table, schema), [], table.floats
    for column in schema.modelled:
        position = positions[column.position]
        if floats and column.kind == "float" and position in floats.places:
            low, high = floats.ranges[floats.places[position]]
            if column.minimum <= low and high <= column.maximum:
                continue
        cells = table.read(position)
        encoded = _encode_column(table, position, cells, column)
        unseen: dict[Any, int] = {}
        strange = table.xp.isnan(encoded) & ~cells.missing
        if strange.any():
            values, counts = np.unique(table.to_host(cells.values[strange]), return_counts=True)
            labels = cells.label_list()
            levels = [portable(labels[v] if labels else v) for v in values]
            unseen = dict(zip(levels, counts.tolist(), strict=True))
        n_below, n_above = int((encoded < column.low).sum()), int((encoded > column.high).sum())
        if unseen or n_below or n_above:
            found.append(Novelty(column.name, unseen, n_below, n_above))
    return found

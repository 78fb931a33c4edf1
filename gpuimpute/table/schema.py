"""What was learned about each column: its levels, or the range that fixes its scaling."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from gpuimpute.backend.types import NUMPY, ArrayModule
from gpuimpute.errors import InputError
from gpuimpute.table.base import NANOSECONDS, NUMBERS, TIMES, portable
from gpuimpute.table.limits import MAX_COLUMNS, MAX_LEVELS
from gpuimpute.tags import stored

REASONS = ("empty", "identifier", "unsupported", "excluded")
_SCALARS = (str, bool, int, float)


@stored("column")
@dataclass(frozen=True)
class Column:
    """One column of the fitted table.

    Attributes
    ----------
    name : object
        The label, or the position in a plain array.
    position : int
    kind : str
        "float", "integer", "datetime", "duration", "time", "categorical" or "skipped".
    levels : tuple
        The observed values of a categorical column, by falling frequency and then by value.
    minimum, maximum : int or float
        The observed range, exactly. Times are counted in ``step``.
    step : str
        The coarsest of D, h, m, s, ms, us, ns that divides every observed time. Counting in it
        makes the encoding independent of the container's unit, and keeps dates at midnight.
    zone : str or None
    reason : str
        Why a column is skipped: one of REASONS.
    """

    name: Any
    position: int
    kind: str
    levels: tuple[Any, ...] = ()
    minimum: Any = 0
    maximum: Any = 0
    step: str = ""
    zone: str | None = None
    reason: str = ""

    @cached_property
    def offset(self) -> Any:
        """The end of the range nearest 0 where subtracting it is exact (Sterbenz), else 0."""
        if self.minimum > 0 and self.maximum <= 2 * self.minimum:
            return self.minimum
        if self.maximum < 0 and self.minimum >= 2 * self.maximum:
            return self.maximum
        return 0

    @cached_property
    def factor(self) -> float:
        """1 / scale. Unlike the scale, it is finite for a column that reaches 1e308."""
        reach = max(abs(self.minimum - self.offset), abs(self.maximum - self.offset))
        return math.ldexp(1.0, -max(math.frexp(reach)[1], -1022))

    @property
    def scale(self) -> float:
        """The power of two by which ``value - offset`` is divided."""
        return 1.0 / self.factor

    @property
    def low(self) -> float:
        """The least encoded value of the fitted rows."""
        return (self.minimum - self.offset) * self.factor

    @property
    def high(self) -> float:
        """The greatest encoded value of the fitted rows."""
        if self.levels:
            return len(self.levels) - 1.0
        return (self.maximum - self.offset) * self.factor

    @property
    def unit(self) -> str:
        """The unit of ``own_units``: seconds for times, else the column's own."""
        return "s" if self.step else ""

    def own_units(self, encoded_error: Any) -> Any:
        """A distance between encoded values, in ``unit``. A share of wrong levels is kept."""
        distance = encoded_error / self.factor
        return distance * (NANOSECONDS[self.step] / 1e9) if self.step else distance

    def numbers(self, encoded: Any, xp: ArrayModule = NUMPY) -> Any:
        """Encoded values, none NaN, as floats, integers or steps within the fitted range."""
        shifted = xp.clip(encoded, self.low, self.high) / self.factor
        if self.kind == "float":
            return shifted + self.offset
        low, high = self.minimum - self.offset, self.maximum - self.offset
        dtype = np.uint64 if self.maximum >= 2**63 else np.int64
        # Past 2**53 an end may have been rounded outwards, and then overflow the integer type.
        inner_low = float(low) if float(low) >= low else math.nextafter(low, math.inf)
        inner_high = float(high) if float(high) <= high else math.nextafter(high, -math.inf)
        return xp.clip(xp.rint(shifted), inner_low, inner_high).astype(dtype) + dtype(self.offset)

    def decode(self, encoded: Any) -> np.ndarray:
        """Encoded host values of any shape as levels, numbers, datetime64 (UTC) or timedelta64.

        NaN stays a gap, which turns integers into floats and levels into objects.
        """
        encoded = np.asarray(encoded, dtype=np.float64)
        missing = np.isnan(encoded)
        encoded = np.where(missing, self.low, encoded)
        gap: Any = np.nan
        if self.levels:
            uniform = len({type(level) for level in self.levels}) == 1
            numeric = uniform and not isinstance(self.levels[0], str) and not missing.any()
            levels = pd.Index(self.levels, dtype=None if numeric else object).to_numpy()
            values, gap = levels[encoded.astype(np.intp)], None
        elif self.step:
            dtype = np.dtype(f"{'M' if self.kind == 'datetime' else 'm'}8[{self.step}]")
            values, gap = self.numbers(encoded).astype(dtype), np.array("NaT", dtype)
        else:
            values = self.numbers(encoded)
        return np.where(missing, gap, values) if missing.any() else values


@stored("schema")
@dataclass(frozen=True)
class Schema:
    """The columns of the fitted table, by position, and whether they had labels."""

    columns: tuple[Column, ...]
    named: bool

    @cached_property
    def modelled(self) -> list[Column]:
        """The columns of the encoded matrix."""
        return [column for column in self.columns if not column.reason]

    @cached_property
    def skipped(self) -> list[Column]:
        """The columns that are passed through."""
        return [column for column in self.columns if column.reason]

    @property
    def n_levels(self) -> np.ndarray:
        """int32 of shape (p,): the levels of each modelled column, or 0 if it is numeric."""
        return np.array([len(column.levels) for column in self.modelled], dtype=np.int32)

    def to_dict(self) -> dict[str, Any]:
        """The schema in JSON's types."""
        columns = [
            {field.name: getattr(column, field.name) for field in fields(Column)}
            | {"name": portable_name(column.name), "levels": list(column.levels)}
            for column in self.columns
        ]
        return {"named": self.named, "columns": columns}

    @classmethod
    def from_dict(cls, data: Any) -> "Schema":
        """Undo ``to_dict``, refusing anything that it could not have written."""
        try:
            columns = tuple(
                Column(**{**item, "name": _tuples(item["name"]), "levels": tuple(item["levels"])})
                for item in data["columns"]
            )
            valid = (
                isinstance(data["named"], bool)
                and 0 < len(columns) <= MAX_COLUMNS
                and all(_is_valid(column, position) for position, column in enumerate(columns))
            )
        except (KeyError, TypeError) as error:
            raise InputError(f"the description of the columns is malformed: {error}") from error
        if not valid:
            raise InputError("the description of the columns is inconsistent")
        return cls(columns, data["named"])


def portable_name(name: Any) -> Any:
    """A column label as it is matched and stored. A MultiIndex keeps its tuples."""
    return tuple(map(portable, name)) if isinstance(name, tuple) else portable(name)


def _tuples(name: Any) -> Any:
    return tuple(name) if isinstance(name, list) else name


def _is_valid(column: Column, position: int) -> bool:
    hash(column.name)
    low, high, kind = column.minimum, column.maximum, column.kind
    if kind == "float":
        ranged = type(low) is type(high) is float and math.isfinite(low) and math.isfinite(high)
    elif kind == "integer" or kind in TIMES:
        ranged = type(low) is type(high) is int
        ranged = ranged and low >= -(2**63) and high < (2**64 if low >= 0 else 2**63)
    else:
        ranged = type(low) is type(high) is int and low == high == 0
    return (
        ranged
        and low <= high
        and type(column.position) is int
        and column.position == position
        and kind in (*NUMBERS, *TIMES, "categorical", "skipped")
        and column.reason in (REASONS if kind == "skipped" else ("",))
        and column.step in (NANOSECONDS if kind in TIMES else ("",))
        and isinstance(column.zone, str | None)
        and bool(column.levels) == (kind == "categorical")
        and all(type(level) in _SCALARS for level in column.levels)
        and len(set(column.levels)) == len(column.levels) <= MAX_LEVELS
    )

"""What every file format supplies: a reader of chunks, and perhaps a writer.

A writer is given each chunk as it was read, beside the filled table. It writes the cells that
`changed_rows` finds, and no others. A fill that a file could not take is undone before it is
counted (see `Chunk.locked` and `Reader.read_back_as_gaps`), so the counts describe the output.
"""

from __future__ import annotations

import difflib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuimpute.errors import InputError
from gpuimpute.io.options import ReadOptions
from gpuimpute.io.styles import Style
from gpuimpute.settings import mention
from gpuimpute.table.arrow import missing_in_arrow

CHUNK_BYTES = 32 * 2**20
MOST_NAMES_LISTED = 12

# The styles that a fitted model needs, by column name or position; None when there is no model.
Expected = Mapping[str | int, Style] | None


@dataclass
class Chunk:
    """Consecutive rows of an input.

    Attributes
    ----------
    table : pyarrow.Table
    block : TextBlock or None
        The text of the rows, if they come from a CSV file or a sheet.
    locked : dict of bool arrays, (n_rows,) each
        By column, the cells that must stay as they are, such as formulas.
    """

    table: pa.Table
    block: Any = None
    locked: dict[int, np.ndarray] = field(default_factory=dict)


class Reader(ABC):
    """A table in one or more files.

    Attributes
    ----------
    label : str
        What messages call it.
    markers : Counter
        The gaps that the file marks, by how they are spelled.
    """

    format: Format
    label: str
    schema: pa.Schema
    n_rows: int
    markers: Counter[str]
    n_added = 0  # the rows that the file does not hold, but that were added for it

    @abstractmethod
    def chunks(self, n_bytes: int = CHUNK_BYTES) -> Iterator[Chunk]:
        """Read all rows in order, about `n_bytes` of values at a time."""

    def read(self) -> pa.Table:
        """Read all rows at once."""
        return pa.concat_tables([chunk.table for chunk in self.chunks()])

    def read_back_as_gaps(
        self, position: int, before: pa.ChunkedArray, after: pa.ChunkedArray
    ) -> np.ndarray | None:
        """Which cells of a filled column the file would take for gaps, if it has such codes."""
        return None

    def markers_in(self, name: str) -> Collection[str]:
        """The spellings of the gaps that were met in one column."""
        return ()

    def labels_of_codes(self) -> Mapping[str, Mapping[Any, str]]:
        """For each column that has value labels but is read as codes, the label of each code."""
        return {}

    def is_category(self, name: str) -> bool:
        """Whether its value labels make a column a category."""
        return False

    def with_labels(self, table: pa.Table) -> pa.Table:
        """Rows of this input as a format without value labels should hold them."""
        return table


def changed_rows(before: pa.ChunkedArray, after: pa.ChunkedArray) -> np.ndarray:
    """The rows of a column that hold a new value: gaps that were filled, and replaced codes."""
    if before.equals(after):
        return np.empty(0, np.int64)
    was_gap, is_gap = missing_in_arrow(before), missing_in_arrow(after)
    changed = was_gap & ~is_gap
    if not was_gap.all() and _can_hold_codes(before.type):
        differs = pc.not_equal(_comparable(before), _comparable(after)).fill_null(False)
        changed |= np.asarray(differs) & ~is_gap
    return np.flatnonzero(changed)


def _can_hold_codes(dtype: pa.DataType) -> bool:
    types = pa.types
    if types.is_dictionary(dtype):
        return _can_hold_codes(dtype.value_type)
    is_text = dtype in (pa.string(), pa.large_string(), pa.string_view())
    is_interval = types.is_interval(dtype)
    return is_text or types.is_decimal(dtype) or (types.is_primitive(dtype) and not is_interval)


def _comparable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The column in a type for which Arrow has a comparison."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    wider = {pa.float16(): pa.float32(), pa.string_view(): pa.large_string()}
    return column.cast(wider.get(column.type, column.type))


# Takes a chunk as it was read, and the table to write in its place.
Write = Callable[[Chunk, pa.Table], None]


@dataclass(frozen=True)
class Writing:
    """What a format's writer is asked for.

    Attributes
    ----------
    url : str
    reader : Reader
        Where the chunks come from.
    as_typed : bool
        The tables are the reader's own rows, filled, so the rest of the input is to be kept.
    is_mask : bool
        The tables have the reader's column names, but hold flags in place of its values.
    footer : callable
        Gives notes to store in a Parquet file, after the last chunk.
    highlight : bool
        Colour the filled cells of a workbook.
    """

    url: str
    reader: Reader
    as_typed: bool = True
    is_mask: bool = False
    footer: Callable[[], Mapping[str, str]] = dict
    highlight: bool = False


@dataclass(frozen=True)
class Planned:
    """What a format will be asked to write, so that it can refuse before the fit.

    Attributes
    ----------
    reader : Reader
    added : callable
        Gives the names of the columns that will be added to the input's. It may read every row.
    n_copies : int
        How many times the input's rows will be written.
    is_mask : bool
        Only the names of the columns will be written, over flags.
    highlight : bool
    """

    reader: Reader
    added: Callable[[], Sequence[str]] = tuple
    n_copies: int = 1
    is_mask: bool = False
    highlight: bool = False

    @property
    def is_patch(self) -> bool:
        """Whether the output has the input's own rows, once."""
        return self.n_copies == 1 and not self.is_mask


@dataclass(frozen=True)
class Format:
    """A kind of file.

    Attributes
    ----------
    name : str
    suffixes : tuple of str
    magic : tuple of bytes
        How such a file starts, whatever its name.
    reader : callable
        Takes a URL, what messages call it, the options, and what a model expects.
    writer : callable or None
        Takes an open file, and gives the function that writes each chunk to it.
    check : callable
        Refuses, before any work, a table that the writer could not hold.
    renamed : dict
        The names that this format gives to the index columns of stacked draws.
    has_value_labels : bool
        The writer takes codes and stores their labels. Any other is given the labels.
    """

    name: str
    suffixes: tuple[str, ...]
    magic: tuple[bytes, ...]
    reader: Callable[[str, str, ReadOptions, Expected], Reader]
    writer: Callable[[IO[bytes], Writing], AbstractContextManager[Write]] | None
    check: Callable[[Planned], None] = lambda _: None
    renamed: Mapping[str, str] = field(default_factory=dict)
    has_value_labels: bool = False


def import_extra(module: str, format_name: str) -> ModuleType:
    """Import the library for a format."""
    try:
        return import_module(module)
    except ImportError:
        raise InputError(
            f"{format_name} files need {module}: install 'gpuimpute[formats]'."
        ) from None


def listed(names: Sequence[str]) -> str:
    """Names for a message, of which only the first few are spelled out."""
    n_more = len(names) - MOST_NAMES_LISTED
    shown = ", ".join(repr(name[:60]) for name in names[:MOST_NAMES_LISTED])
    return f"{shown} and {n_more:,} more" if n_more > 0 else shown


def locate(names: Sequence[str], wanted: Sequence[str], setting: str) -> list[int]:
    """The positions of the columns that a setting names."""
    for name in wanted:
        if name not in names:
            hint = _hint(names, name, setting)
            raise InputError(f"{mention(setting)}: there is no column {name!r}. {hint}")
    return [list(names).index(name) for name in wanted]


def _hint(names: Sequence[str], wrong: str, setting: str) -> str:
    if set(wrong.split(",")) <= set(names):
        return f"Repeat {mention(setting)} for each column."
    by_lower_case = {name.lower(): name for name in reversed(names)}
    if close := difflib.get_close_matches(wrong.lower(), by_lower_case, 1):
        return f"Did you mean {by_lower_case[close[0]]!r}?"
    return f"The columns are {listed(names)}."

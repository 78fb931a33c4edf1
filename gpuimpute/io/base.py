"""What every file format supplies: a reader of chunks, and perhaps a writer."""

from __future__ import annotations

import difflib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType
from typing import IO

import numpy as np
import pyarrow as pa

from gpuimpute.errors import InputError
from gpuimpute.io.options import ReadOptions
from gpuimpute.io.records import Block
from gpuimpute.io.styles import Style
from gpuimpute.settings import mention

CHUNK_BYTES = 32 * 2**20

# The styles that a fitted model needs, by column name or position; None when there is no model.
Expected = Mapping[str | int, Style] | None


@dataclass
class Chunk:
    """Consecutive rows of an input, with their text if it is a CSV file."""

    table: pa.Table
    block: Block | None = None
    locked: dict[int, np.ndarray] = field(default_factory=dict)  # by column, gaps that must stay


class Reader(ABC):
    """A table in one or more files.

    Attributes
    ----------
    label : str
        What messages call it.
    markers : Counter
        The gaps of a CSV file, by how they are spelled.
    """

    format: Format
    label: str
    schema: pa.Schema
    n_rows: int
    markers: Counter[str]

    @abstractmethod
    def chunks(self, n_bytes: int = CHUNK_BYTES) -> Iterator[Chunk]:
        """Read all rows in order, about `n_bytes` of values at a time."""

    def read(self) -> pa.Table:
        """Read all rows at once."""
        return pa.concat_tables([chunk.table for chunk in self.chunks()])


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
        The tables are the reader's own, filled: keep what the input has around the fills.
    footer : callable
        Gives notes to store in a Parquet file, after the last chunk.
    highlight : bool
        Colour the filled cells of a workbook.
    """

    url: str
    reader: Reader
    as_typed: bool = True
    footer: Callable[[], Mapping[str, str]] = dict
    highlight: bool = False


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
        Refuses, before any work, an input that the writer could not hold.
    """

    name: str
    suffixes: tuple[str, ...]
    magic: tuple[bytes, ...]
    reader: Callable[[str, str, ReadOptions, Expected], Reader]
    writer: Callable[[IO[bytes], Writing], AbstractContextManager[Write]] | None
    check: Callable[[Reader], None] = lambda _: None


def extra(module: str, kind: str) -> ModuleType:
    """Import the library for a format."""
    try:
        return import_module(module)
    except ImportError:
        raise InputError(f"{kind} files need {module}: install 'gpuimpute[formats]'.") from None


def locate(names: Sequence[str], wanted: Sequence[str], setting: str) -> list[int]:
    """The positions of the columns that a setting names."""
    flag = mention(setting)
    for name in wanted:
        if name not in names:
            close = difflib.get_close_matches(name.lower(), [n.lower() for n in names], 1)
            likely = [n for n in names if [n.lower()] == close]
            listed = ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else ".")
            hint = f"Did you mean {likely[0]!r}?" if likely else f"The columns are {listed}"
            if set(name.split(",")) <= set(names):
                hint = f"Repeat {flag} for each column."
            raise InputError(f"{flag}: there is no column {name!r}. {hint}")
    return [list(names).index(name) for name in wanted]

"""Rows whose cells are still text, as a CSV file and a sheet both give them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa


@dataclass
class TextBlock:
    """Consecutive rows.

    Attributes
    ----------
    lines : int array, (n_rows,)
        The line of the file on which each row starts, or its row in the sheet, counted from 1.
    cells : list of string arrays, (n_rows,) each
        The columns, without their quotes.
    """

    lines: np.ndarray
    cells: list[pa.Array]

    def are_quoted(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Whether these cells are typed in quotes that they do not need."""
        return np.zeros(len(rows), bool)


class TextSource(Protocol):
    """A table of text that can be read any number of times."""

    names: list[str]
    sep: str

    def blocks(self, n_characters: int) -> Iterator[TextBlock]:
        """The rows below the header, about `n_characters` at a time."""

    def doubts(self) -> Iterator[str]:
        """After all blocks have been read, warnings about what was or was not taken as a row."""

"""Read one sheet of a workbook. The value of a formula is the one that the workbook has stored."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gpuimpute.io.base import CHUNK_BYTES, Chunk, Expected
from gpuimpute.io.delimited.reader import TextReader
from gpuimpute.io.excel.grid import open_grid, refusing_damage
from gpuimpute.io.excel.table import SheetTable
from gpuimpute.io.limits import read_whole
from gpuimpute.io.options import ReadOptions
from gpuimpute.progress import warn_caller


class WorkbookReader(TextReader):
    """The table in a sheet, held in memory."""

    def __init__(self, url: str, label: str, options: ReadOptions, expected: Expected) -> None:
        with refusing_damage(label):
            grid, has_others = open_grid(read_whole(url, label), label, options.sheet)
            label = f"{label} [{grid.name}]" if has_others else label
            self.table = SheetTable(grid, label, options)
        options = replace(options, sep=",", decimal=self.table.decimal_mark)
        super().__init__(self.table, label, options, expected)
        self._causes_told: set[bool] = set()  # the values of `has_formulas` that were warned of

    def rows_of(self, chunk: Chunk) -> np.ndarray:
        """Which of the table's rows a chunk holds."""
        return np.asarray(self.table.rows.searchsorted(chunk.block.lines - 1))

    def chunks(self, n_bytes: int = CHUNK_BYTES) -> Iterator[Chunk]:
        """Yield the rows with their formulas and merged cells locked, so no fill replaces them."""
        for chunk in super().chunks(n_bytes):
            rows = self.rows_of(chunk)
            is_formula = self.table.is_formula[rows]
            is_locked = is_formula | self.table.is_merged[rows]
            for position in np.flatnonzero(is_locked.any(axis=0)).tolist():
                is_gap = np.asarray(chunk.table[position].is_null())
                chunk.locked[position] = is_locked[:, position]
                if (is_locked[:, position] & is_gap).any():
                    self._warn_once(position, bool((is_formula[:, position] & is_gap).any()))
            yield chunk

    def _warn_once(self, position: int, has_formulas: bool) -> None:
        """Say why locked gaps stay empty, for the first column that has each cause."""
        if has_formulas in self._causes_told:
            return
        self._causes_told.add(has_formulas)
        name = self.table.names[position]
        warn_caller(
            f"Formulas that have no value, as in column {name!r}, are kept and not filled. "
            "If they should have one, open the workbook in a spreadsheet and save it."
            if has_formulas
            else f"Gaps in merged cells, as in column {name!r}, are not filled. Unmerge them."
        )

"""Write CSV. The text of a CSV input is copied, and only its filled gaps are changed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpuimpute.errors import InputError
from gpuimpute.io import access
from gpuimpute.io.base import Chunk, Format, Planned, Write, Writing, changed_rows
from gpuimpute.io.delimited.reader import CsvReader
from gpuimpute.io.delimited.records import quote
from gpuimpute.io.styles import spell_durations


@contextmanager
def _write(file: IO[bytes], writing: Writing) -> Iterator[Write]:
    reader, has_tabs = writing.reader, access.suffix(writing.url) in (".tsv", ".tab")
    with access.compressed(file, writing.url) as file:
        if not isinstance(reader, CsvReader):
            yield _new_csv(file, "\t" if has_tabs else ",")
        elif writing.as_typed:
            yield _Splicer(file, reader).write
        else:
            yield _new_csv(file, "\t" if has_tabs else reader.file.sep)


def _new_csv(file: IO[bytes], sep: str) -> Write:
    has_header = False

    def write(_: Chunk, table: pa.Table) -> None:
        nonlocal has_header
        for position, field in enumerate(table.schema):
            if pa.types.is_duration(field.type):  # Arrow would write a count with no unit.
                table = table.set_column(position, field.name, spell_durations(table[position]))
        buffer = pa.BufferOutputStream()
        options = pyarrow.csv.WriteOptions(include_header=not has_header, delimiter=sep)
        try:
            pyarrow.csv.write_csv(table, buffer, options)
        except pa.ArrowException as error:
            raise InputError(f"CSV cannot hold this table ({error}). Write Parquet.") from error
        file.write(memoryview(buffer.getvalue()))
        has_header = True

    return write


class _Splicer:
    """Copies a CSV file's text, changing only the gaps that were filled."""

    def __init__(self, file: IO[bytes], reader: CsvReader) -> None:
        self.file, self.reader = file, reader
        self.encoder = reader.file.encoder()
        self.has_header = False

    def write(self, chunk: Chunk, filled: pa.Table) -> None:
        n_columns = chunk.table.num_columns
        if not self.has_header:
            self._emit(self.reader.file.preamble + self._header(filled.column_names[n_columns:]))
            self.has_header = True
        if chunk.block is None:
            self._emit(self._new_lines(filled, n_columns))
            return
        fills = {}
        for position in range(n_columns):
            before, after = chunk.table.column(position), filled.column(position)
            if len(rows := changed_rows(before, after)):
                gaps = chunk.block.cells[position].take(rows)
                fills[position] = rows, self._cells(position, after.take(rows), gaps)
        flags = [
            column.combine_chunks().cast(pa.int8()).cast(pa.string())
            for column in filled.columns[n_columns:]
        ]
        self._emit(chunk.block.splice(fills, flags))

    def _new_lines(self, table: pa.Table, n_columns: int) -> str:
        """Rows that have no text of their own, in the file's spelling. Flags follow `n_columns`."""
        reader, file, columns = self.reader, self.reader.file, []
        for position in range(n_columns):
            is_value = pc.is_valid(table[position]).combine_chunks()
            texts = reader.spell(position, table[position].filter(is_value))
            cells = np.full(len(table), "", object)
            cells[np.asarray(is_value)] = quote(
                texts, file.sep, reader.quoted[position]
            ).to_pylist()
            columns.append(cells)
        if file.header_tail:
            columns[-1] += file.header_tail
        columns += [
            flags.cast(pa.int8()).cast(pa.string()).to_numpy()
            for flags in table.columns[n_columns:]
        ]
        ending = "\r\n" if file.header and file.header[0].endswith("\r\n") else "\n"
        return "".join(file.sep.join(row) + ending for row in zip(*columns, strict=True))

    def _cells(self, position: int, values: pa.ChunkedArray, gaps: pa.Array) -> pa.Array:
        """The text that takes the place of some gaps, with the quotes that it needs."""
        reader = self.reader
        # A file that puts a space after each separator keeps it.
        indents = pc.if_else(pc.starts_with(gaps, " "), " ", "")
        texts = pc.binary_join_element_wise(indents, reader.spell(position, values), "")
        quoted = quote(texts, reader.file.sep, always=reader.quoted[position])
        # Behind a space, quotes were read as part of the value, so they are already there.
        return pc.if_else(pc.match_substring_regex(texts, r'^ "[^",;|\t\r\n]*"$'), texts, quoted)

    def _header(self, added: list[str]) -> str:
        """The header's rows. Added columns are named in the first, and are empty in the others."""
        file = self.reader.file
        if not (file.header and added):
            return "".join(file.header)
        names = quote(pa.array(added), file.sep, always=file.header[0].startswith('"')).to_pylist()
        cells = [file.header_tail + file.sep + file.sep.join(names)]
        cells += [file.sep * len(added)] * (len(file.header) - 1)
        bodies = [row.rstrip("\r\n") for row in file.header]
        rows = zip(bodies, cells, file.header, strict=True)
        return "".join(body + more + row[len(body) :] for body, more, row in rows)

    def _emit(self, text: str) -> None:
        try:
            self.file.write(self.encoder.encode(text))
        except UnicodeEncodeError as error:
            raise InputError(
                f"A fill holds {text[error.start : error.end]!r}, which {error.encoding} cannot "
                "encode. Save the input as UTF-8, or write Parquet."
            ) from error


def _check(planned: Planned) -> None:
    for field in () if planned.is_mask else planned.reader.schema:
        if pa.types.is_nested(field.type) or isinstance(field.type, pa.BaseExtensionType):
            raise InputError(
                f"Column {field.name!r} is {field.type}, which CSV cannot hold. "
                "Name a .parquet output."
            )


CSV = Format("CSV", (".csv", ".tsv", ".txt", ".tab"), (), CsvReader, _write, _check)

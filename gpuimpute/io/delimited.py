"""CSV files: typed from all their cells, and written back with only the gaps changed."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpuimpute.errors import GpuImputeWarning, InputError
from gpuimpute.io import access
from gpuimpute.io.base import CHUNK_BYTES, Chunk, Expected, Format, Reader, Write, Writing, locate
from gpuimpute.io.options import ReadOptions
from gpuimpute.io.records import CsvFile, quote
from gpuimpute.io.styles import styled_schema, trim_cells
from gpuimpute.io.survey import ColumnSurvey
from gpuimpute.settings import mention


class CsvReader(Reader):
    """A CSV file. Opening it reads it through once, to type each column from all its cells."""

    def __init__(self, url: str, label: str, options: ReadOptions, expected: Expected) -> None:
        self.label, self.options = label, options
        self.file = CsvFile(url, label, options)
        names = self.file.names
        locate(names, options.categorical, "categorical")
        patterns = [style.pattern for style in (expected or {}).values() if style.pattern]
        if patterns and not options.date_format:
            options = replace(options, date_format=patterns[0])
        surveys = [ColumnSurvey(name, position, options) for position, name in enumerate(names)]
        self.n_rows, last_label = 0, ""
        for block in self.file.blocks(CHUNK_BYTES // 4):
            self.n_rows += len(block.lines)
            last_label = block.cells[0][-1].as_py() if len(block.lines) else last_label
            for survey in surveys:
                survey.add(block)
        if not self.n_rows:
            raise InputError(f"{label} has a header but no rows.")
        self.styles = []
        for survey in surveys:
            fitted = expected and expected.get(survey.name, expected.get(survey.position))
            used = (expected is None or bool(fitted)) and survey.name not in options.unused
            self.styles.append(survey.style(fitted or None, used=used))
        self.quoted = [survey.quoted for survey in surveys]
        self.markers = sum((survey.markers for survey in surveys), Counter())
        self.schema = styled_schema(names, self.styles)
        if last_label.strip(" :").lower() in ("total", "totals", "grand total"):
            message = (
                f"The last row of {label} is named {last_label!r}. Remove it if it holds sums."
            )
            warnings.warn(message, GpuImputeWarning, stacklevel=2)
        one_word = options.header and names[0].isalnum()  # so it holds no separator at all
        if not (options.sep or one_word) and [style.kind for style in self.styles] == ["text"]:
            message = (
                f"{label} was read as one column of text. If it has more, pass {mention('sep')}."
            )
            warnings.warn(message, GpuImputeWarning, stacklevel=2)
        if options.header:
            self._doubt_header()

    def _doubt_header(self) -> None:
        columns = zip(self.file.names, self.styles, strict=True)
        names = [name for name, style in columns if style.kind in ("integer", "number")]
        if names and all(
            name.lstrip("-").replace(".", "").replace(",", "").isdigit() for name in names
        ):
            warnings.warn(
                f"The first row of {self.label} was taken as the header, though it holds numbers "
                f"such as {names[0]}. If it is data, pass {mention('header', False)}.",
                GpuImputeWarning,
                stacklevel=2,
            )

    def chunks(self, n_bytes: int = CHUNK_BYTES) -> Iterator[Chunk]:
        # A cell of two characters becomes eight bytes.
        for block in self.file.blocks(max(n_bytes // 4, 1)):
            columns = []
            for cells, style in zip(block.cells, self.styles, strict=True):
                trimmed, is_gap = trim_cells(cells, self.options)
                columns.append(style.parse(pc.if_else(is_gap, None, trimmed), self.options))
            yield Chunk(pa.Table.from_arrays(columns, schema=self.schema), block)


@contextmanager
def _write(file: IO[bytes], writing: Writing) -> Iterator[Write]:
    reader, tabs = writing.reader, access.suffix(writing.url) in (".tsv", ".tab")
    with access.compressed(file, writing.url) as file:
        if not isinstance(reader, CsvReader):
            yield _new_csv(file, "\t" if tabs else ",")
        elif writing.as_typed:
            yield _Splicer(file, reader).write
        else:
            yield _new_csv(file, "\t" if tabs else reader.file.sep)


def _new_csv(file: IO[bytes], sep: str) -> Write:
    started = False

    def write(_: Chunk, table: pa.Table) -> None:
        nonlocal started
        buffer = pa.BufferOutputStream()
        options = pyarrow.csv.WriteOptions(include_header=not started, delimiter=sep)
        try:
            pyarrow.csv.write_csv(table, buffer, options)
        except pa.ArrowException as error:
            raise InputError(f"CSV cannot hold this table ({error}). Write Parquet.") from error
        file.write(memoryview(buffer.getvalue()))
        started = True

    return write


class _Splicer:
    """Copies a CSV file's text, changing only the gaps that were filled."""

    def __init__(self, file: IO[bytes], reader: CsvReader) -> None:
        self.file, self.reader = file, reader
        self.encoder = reader.file.encoder()
        self.started = False

    def write(self, chunk: Chunk, filled: pa.Table) -> None:
        assert chunk.block is not None
        n_columns = chunk.table.num_columns
        if not self.started:
            self._emit(self.reader.file.preamble + self._header(filled.column_names[n_columns:]))
            self.started = True
        fills = {}
        for position in range(n_columns):
            before, after = chunk.table.column(position), filled.column(position)
            if after.null_count < before.null_count:
                rows = np.flatnonzero(pc.and_(before.is_null(), after.is_valid()).to_numpy())
                gaps = chunk.block.cells[position].take(rows)
                fills[position] = rows, self._spell(position, after.take(rows), gaps)
        flags = [
            c.combine_chunks().cast(pa.int8()).cast(pa.string()) for c in filled.columns[n_columns:]
        ]
        self._emit(chunk.block.splice(fills, flags))

    def _spell(self, position: int, values: pa.ChunkedArray, gaps: pa.Array) -> pa.Array:
        reader = self.reader
        texts = reader.styles[position].format(values.combine_chunks(), reader.options)
        # A file that puts a space after each separator keeps it.
        indents = pc.if_else(pc.starts_with(gaps, " "), " ", "")
        texts = pc.binary_join_element_wise(indents, texts, "")
        quoted = quote(texts, reader.file.sep, always=reader.quoted[position])
        # Behind a space, quotes were read as part of the value, so they are already there.
        return pc.if_else(pc.match_substring_regex(texts, r'^ "[^",;|\t\r\n]*"$'), texts, quoted)

    def _header(self, added: list[str]) -> str:
        header, sep = self.reader.file.header, self.reader.file.sep
        if not (header and added):
            return header
        body = header.rstrip("\r\n")
        names = quote(pa.array(added), sep, always=body.startswith('"')).to_pylist()
        return sep.join([body, *names]) + header[len(body) :]

    def _emit(self, text: str) -> None:
        try:
            self.file.write(self.encoder.encode(text))
        except UnicodeEncodeError as error:
            raise InputError(
                f"A fill holds {text[error.start : error.end]!r}, which {error.encoding} cannot "
                "encode. Save the input as UTF-8, or write Parquet."
            ) from error


CSV = Format("CSV", (".csv", ".tsv", ".txt", ".tab"), (), CsvReader, _write)

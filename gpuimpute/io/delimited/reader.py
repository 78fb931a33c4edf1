"""CSV files: typed from all their cells, and written back with only the gaps changed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpuimpute.errors import InputError
from gpuimpute.io import access
from gpuimpute.io.base import (
    CHUNK_BYTES,
    Chunk,
    Expected,
    Format,
    Planned,
    Reader,
    Write,
    Writing,
    locate,
)
from gpuimpute.io.delimited.inference import Verdicts
from gpuimpute.io.delimited.profile import Survey, are_markers
from gpuimpute.io.delimited.records import Block, CsvFile, quote
from gpuimpute.io.options import ReadOptions
from gpuimpute.io.styles import Style, styled_schema
from gpuimpute.progress import logger, warn_caller
from gpuimpute.settings import mention


class CsvReader(Reader):
    """A CSV file. Opening it reads it through once, to type each column from all its cells."""

    def __init__(
        self,
        url: str,
        label: str,
        options: ReadOptions,
        expected: Expected,
        text: str | None = None,
    ) -> None:
        self.label, self.options = label, options
        self.file = CsvFile(url, label, options, text)
        names = self.file.names
        locate(names, options.categorical, "categorical")
        survey, short = Survey(names, options, expected), list[int]()
        for block in self.file.blocks(CHUNK_BYTES // 4):
            if survey.n_rows:
                logger.info("Read %s rows of %s", f"{survey.n_rows:,}", label)
            survey.add(block)
            short += block.short
        if not survey.n_rows:
            raise InputError(f"{label} has a header but no rows.")
        self._doubt_title()
        verdicts = Verdicts(survey, self.file.sep, expected)
        self.n_rows, self.styles, self.quoted = survey.n_rows, verdicts.styles, survey.quoted
        self._markers_met = dict(
            zip(names, map(survey.markers.__getitem__, range(len(names))), strict=True)
        )
        self.markers, self.schema = verdicts.markers, styled_schema(names, self.styles)
        # Columns that read alike are converted together, or a wide file would take minutes.
        self._alike: dict[tuple[Style, tuple[str, ...]], list[int]] = defaultdict(list)
        for position, style in enumerate(self.styles):
            reading = style if style.precision else replace(style, decimals=None, padding=0)
            self._alike[reading, verdicts.own_markers[position]].append(position)
        for doubt in self._doubts(block, short):
            warn_caller(doubt)

    def _doubt_title(self) -> None:
        if self.file.n_title_lines and all(map(_is_numeral, self.file.names)):
            raise InputError(
                f"{self.label}: line {self.file.n_title_lines + 1} has more cells than the line "
                f"above, and holds numbers. If the file has one column with decimal commas, pass "
                f"{mention('sep', ';')}. Otherwise pass over the title with {mention('skip_rows')}."
            )

    def _doubts(self, last: Block, short: list[int]) -> Iterator[str]:
        """What was read in one way, but may have been meant in another."""
        label, names, options = self.label, self.file.names, self.options
        if short:
            yield (
                f"{len(short):,} row(s) of {label} end early, first at line {short[0]}. "
                "Their last cells are read as gaps."
            )
        if last.footer:
            yield f"The notes below the table, from {last.footer[:60]!r}, are not read as rows."
        first, *others = (cells[-1].as_py().strip() if len(cells) else "" for cells in last.cells)
        if first.strip(" :").lower() in ("total", "totals", "grand total"):
            yield f"The last row of {label} is named {first!r}. Remove it if it holds sums."
        elif first and len(others) > 1 and not any(others) and self.styles[0].kind == "text":
            yield f"The last row of {label} has only {first[:60]!r}. Remove it if it is a note."
        one_word = options.header and names[0].isalnum()  # so it holds no separator at all
        if not (options.sep or one_word) and [style.kind for style in self.styles] == ["text"]:
            yield f"{label} was read as one column of text. If it has more, pass {mention('sep')}."
        columns = zip(names, self.styles, strict=True)
        numeric = [name for name, style in columns if style.kind in ("integer", "number")]
        if options.header and numeric and all(map(_is_numeral, numeric)):
            yield (
                f"The first row of {label} was taken as the header, though it holds numbers "
                f"such as {numeric[0]}. If it is data, pass {mention('header', False)}."
            )

    def markers_in(self, name: str) -> Collection[str]:
        return self._markers_met[name]

    def chunks(self, n_bytes: int = CHUNK_BYTES) -> Iterator[Chunk]:
        # A cell of two characters becomes eight bytes.
        for block in self.file.blocks(max(n_bytes // 4, 1)):
            columns, n_rows = list(block.cells), len(block.lines)
            for (style, markers), positions in self._alike.items():
                cells = pc.utf8_trim_whitespace(pa.concat_arrays([columns[j] for j in positions]))
                cells = pc.if_else(are_markers(cells, markers, self.options), None, cells)
                try:
                    values = style.parse(cells)
                except pa.ArrowInvalid as error:
                    raise InputError(f"{self.label}: {error}") from error
                for k, position in enumerate(positions):
                    columns[position] = values.slice(k * n_rows, n_rows)
            yield Chunk(pa.Table.from_arrays(columns, schema=self.schema), block)


def _is_numeral(text: str) -> bool:
    return text.lstrip("-").replace(".", "").replace(",", "").isdigit()


@contextmanager
def _write(file: IO[bytes], writing: Writing) -> Iterator[Write]:
    reader, tabs = writing.reader, access.suffix(writing.url) in (".tsv", ".tab")
    with access.compressed(file, writing.url) as file:
        if type(reader) is not CsvReader:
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
        texts = reader.styles[position].format(values.combine_chunks())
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
        return sep.join([body + self.reader.file.header_tail, *names]) + header[len(body) :]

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

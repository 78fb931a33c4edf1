"""Write filled chunks: a CSV file back in its own style, or a new CSV or Parquet file."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from gpuimpute.errors import InputError
from gpuimpute.io import access
from gpuimpute.io.records import quote
from gpuimpute.io.sources import PARQUET_SUFFIXES, Chunk, CsvSource, Source

CSV_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
_UNWRITABLE = (".xlsx", ".xls", ".ods", ".json", ".jsonl", ".feather", ".arrow", ".pkl", ".zst")

# Takes a chunk as it was read, and the table to write in its place.
Write = Callable[[Chunk, pa.Table], None]


def names_a_file(url: str) -> bool:
    """Whether an output is one file, rather than a folder."""
    return access.is_device(url) or access.suffix(url) in PARQUET_SUFFIXES + CSV_SUFFIXES


def is_parquet(url: str, source: Source) -> bool:
    """Whether an output is Parquet: by its suffix, or failing that like the input."""
    suffix = access.suffix(url)
    if suffix in PARQUET_SUFFIXES + CSV_SUFFIXES:
        return suffix in PARQUET_SUFFIXES
    return not isinstance(source, CsvSource)


def check_format(url: str, source: Source | None = None) -> None:
    """Refuse, before any work is done, an output format that cannot be written."""
    if access.suffix(url) in _UNWRITABLE:
        raise InputError(f"Cannot write {url}: name a .csv, .tsv, .csv.gz or .parquet file.")
    if source is not None and not is_parquet(url, source):
        for field in source.schema:
            if pa.types.is_nested(field.type) or isinstance(field.type, pa.BaseExtensionType):
                raise InputError(
                    f"Column {field.name!r} is {field.type}, which CSV cannot hold. "
                    "Name a .parquet output."
                )


@contextmanager
def open_writer(
    url: str,
    source: Source,
    *,
    as_typed: bool = True,
    footer: Callable[[], Mapping[str, str]] = dict,
) -> Iterator[Write]:
    """Open an output for the chunks of `source`, in order. It appears only once complete.

    Parameters
    ----------
    as_typed : bool
        The tables are the source's own, filled: keep the text of a CSV source around the fills.
    footer : callable
        Gives notes to store in a Parquet file, after the last chunk.
    """
    with access.atomic_write(url) as file, ExitStack() as stack:
        if is_parquet(url, source):
            yield stack.enter_context(_parquet(file, source, footer))
            return
        file = stack.enter_context(access.compressed(file, url))
        if isinstance(source, CsvSource) and as_typed:
            yield _Splicer(file, source).write
        else:
            own = source.file.sep if isinstance(source, CsvSource) else ","
            yield _new_csv(file, "\t" if access.suffix(url) in (".tsv", ".tab") else own)


@contextmanager
def _parquet(
    file: IO[bytes], source: Source, footer: Callable[[], Mapping[str, str]]
) -> Iterator[Write]:
    codec = getattr(source, "codec", "SNAPPY")
    codec = codec if codec in ("GZIP", "BROTLI", "ZSTD") else "SNAPPY"
    writers: list[pq.ParquetWriter] = []
    with ExitStack() as stack:

        def write(_: Chunk, table: pa.Table) -> None:
            # The first chunk sets the types: a column of untyped nulls gains one when filled.
            if not writers:
                writer = pq.ParquetWriter(file, table.schema, compression=codec)
                writers.append(stack.enter_context(writer))
            schema = writers[0].schema
            writers[0].write_table(table if table.schema == schema else table.cast(schema))

        yield write
        if notes := footer():
            writers[0].add_key_value_metadata(dict(notes))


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

    def __init__(self, file: IO[bytes], source: CsvSource) -> None:
        self.file, self.source = file, source
        self.encoder = source.file.encoder()
        self.started = False

    def write(self, chunk: Chunk, filled: pa.Table) -> None:
        assert chunk.block is not None
        n_columns = chunk.table.num_columns
        if not self.started:
            self._emit(self.source.file.preamble + self._header(filled.column_names[n_columns:]))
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
        source = self.source
        texts = source.styles[position].format(values.combine_chunks(), source.options)
        # A file that puts a space after each separator keeps it.
        indents = pc.if_else(pc.starts_with(gaps, " "), " ", "")
        texts = pc.binary_join_element_wise(indents, texts, "")
        quoted = quote(texts, source.file.sep, always=source.quoted[position])
        # Behind a space, quotes were read as part of the value, so they are already there.
        return pc.if_else(pc.match_substring_regex(texts, r'^ "[^",;|\t\r\n]*"$'), texts, quoted)

    def _header(self, added: list[str]) -> str:
        header, sep = self.source.file.header, self.source.file.sep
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

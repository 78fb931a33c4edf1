"""An input, whatever its format and size, as a schema and a repeatable series of chunks."""

from __future__ import annotations

import difflib
import os
import shutil
import sys
import tempfile
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from gpuimpute.errors import GpuImputeWarning, InputError
from gpuimpute.io import access
from gpuimpute.io.options import ReadOptions
from gpuimpute.io.records import Block, CsvFile
from gpuimpute.io.styles import Style, trim_cells
from gpuimpute.io.survey import ColumnSurvey

CHUNK_BYTES = 32 * 2**20
PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")

# The styles that a fitted model needs, by column name or position; None when there is no model.
Expected = Mapping[str | int, Style] | None

_FOREIGN = {
    b"PK\x03\x04": "a workbook or a zip archive. Save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook. Save the sheet as CSV",
    b"\x1f\x8b": "gzip data. Decompress it, or give it a name that ends in .gz",
    b"\x28\xb5\x2f\xfd": "Zstandard data. Install zstandard, and give it a name that ends in .zst",
    b"ARROW1": "an Arrow file. Save it as Parquet",
    b"SQLite format": "a database. Export the table as CSV or Parquet",
    b'[{"': "JSON. Save the table as CSV or Parquet",
    b'{"': "JSON. Save the table as CSV or Parquet",
}


@dataclass
class Chunk:
    """Consecutive rows of an input, with their text if it is a CSV file."""

    table: pa.Table
    block: Block | None = None


class Source(ABC):
    """A table in one or more files.

    Attributes
    ----------
    label : str
        What messages call it.
    markers : Counter
        The gaps of a CSV file, by how they are spelled.
    """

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


class CsvSource(Source):
    """A CSV file. Opening it reads it through once, to type each column from all its cells."""

    def __init__(self, url: str, label: str, options: ReadOptions, expected: Expected) -> None:
        self.label, self.options = label, options
        self.file = CsvFile(url, label, options)
        names = self.file.names
        locate(names, options.categorical, "--categorical")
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
        self.schema = pa.schema(zip(names, (style.type for style in self.styles), strict=True))
        if last_label.strip(" :").lower() in ("total", "totals", "grand total"):
            message = (
                f"The last row of {label} is named {last_label!r}. Remove it if it holds sums."
            )
            warnings.warn(message, GpuImputeWarning, stacklevel=2)
        one_word = options.header and names[0].isalnum()  # so it holds no separator at all
        if not (options.sep or one_word) and [style.kind for style in self.styles] == ["text"]:
            message = f"{label} was read as one column of text. If it has more, pass --sep."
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
                f"such as {names[0]}. If it is data, pass --no-header.",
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


class ParquetSource(Source):
    """One Parquet file.

    Attributes
    ----------
    stored : pyarrow.Schema
        The columns in the file. `schema` may add those that its folders name, as in ``year=2024``.
    """

    def __init__(self, url: str, label: str) -> None:
        self.url, self.label, self.markers = url, label, Counter()
        self.keys: Mapping[str, object] = {}
        with self._open() as file:
            self.schema = self.stored = file.schema_arrow
            self.n_rows = file.metadata.num_rows
            groups = [file.metadata.row_group(k) for k in range(file.num_row_groups)]
            stored_bytes = sum(group.total_byte_size for group in groups)
            self._row_bytes = max(8 * len(self.schema), stored_bytes // max(self.n_rows, 1), 1)
            self.codec = groups[0].column(0).compression if self.n_rows else "SNAPPY"

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        try:
            with access.open_bytes(self.url) as raw:
                # Without a buffer size, a whole row group is read at once, however large.
                yield pq.ParquetFile(raw, buffer_size=2**18, pre_buffer=False)
        except (pa.ArrowException, *access.READ_FAILURES) as error:
            raise InputError(f"Cannot read {self.label}: {access.reason(error)}") from error

    def chunks(self, n_bytes: int = CHUNK_BYTES) -> Iterator[Chunk]:
        with self._open() as file:
            if not self.n_rows:
                yield Chunk(self.schema.empty_table())
            for batch in file.iter_batches(max(n_bytes // self._row_bytes, 1), use_threads=False):
                table = pa.Table.from_batches([batch])
                if self.schema is not self.stored:
                    columns = [self._column(table, field) for field in self.schema]
                    table = pa.Table.from_arrays(columns, schema=self.schema)
                yield Chunk(table)

    def as_stored(self, table: pa.Table) -> pa.Table:
        """A chunk with this file's own columns, in its order, followed by any that were added."""
        if self.schema is self.stored:
            return table
        names = self.stored.names + table.column_names[len(self.schema) :]
        return table.select(names).replace_schema_metadata(self.stored.metadata)

    def _column(self, table: pa.Table, field: pa.Field) -> pa.Array:
        if field.name in table.column_names:
            return table[field.name].cast(field.type)
        return pa.repeat(pa.scalar(self.keys[field.name], field.type), len(table))


class FolderSource(Source):
    """The Parquet files below a folder, as one table in the order of their names.

    Attributes
    ----------
    parts : dict
        Each file, by its path relative to the folder.
    """

    def __init__(self, url: str) -> None:
        self.url, self.label, self.markers = url, url, Counter()
        names = list_parquet(url)
        if not names:
            raise InputError(f"{url} holds no Parquet files. A CSV file must be named by itself.")
        root = access.identity(url)  # workers may have another working directory
        self.parts = {n: ParquetSource(access.join(root, n), access.join(url, n)) for n in names}
        self.n_rows = sum(part.n_rows for part in self.parts.values())
        first, *others = self.parts.values()
        for part in others:
            if odd := set(part.stored.names) ^ set(first.stored.names):
                raise InputError(
                    f"Only one of {first.label} and {part.label} has the column {min(odd)!r}. "
                    "All files in a folder need the same columns."
                )
        try:
            schemas = [part.stored for part in self.parts.values()]
            self.schema = pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise InputError(f"The files in {url} differ in a column's type: {error}") from error
        self._add_partition_columns()
        for part in self.parts.values():
            part.schema = self.schema

    def _add_partition_columns(self) -> None:
        if not any("=" in name for name in self.parts):
            return
        system, root = access.resolve(self.url)
        paths = [access.join(root, name) for name in self.parts]
        found = ds.dataset(paths, filesystem=system, partitioning="hive", partition_base_dir=root)
        added = [field for field in found.schema if field.name not in self.schema.names]
        self.schema = pa.schema([*self.schema, *added], self.schema.metadata)
        for part, fragment in zip(self.parts.values(), found.get_fragments(), strict=True):
            keys = ds.get_partition_keys(fragment.partition_expression)
            part.keys = {field.name: keys.get(field.name) for field in added}

    def chunks(self, n_bytes: int = CHUNK_BYTES) -> Iterator[Chunk]:
        for part in self.parts.values():
            yield from part.chunks(n_bytes)


def list_parquet(url: str) -> list[str]:
    """The relative paths of the Parquet files below a folder, without hidden ones."""
    system, root = access.resolve(url)
    names = (path[len(root) :].lstrip("/") for path in system.find(root))
    return sorted(
        name
        for name in names
        if name.lower().endswith(PARQUET_SUFFIXES)
        and not any(step.startswith((".", "_")) for step in name.split("/"))
    )


@contextmanager
def open_source(
    url: str | os.PathLike[str],
    options: ReadOptions | None = None,
    expected: Expected = None,
) -> Iterator[Source]:
    """Open a CSV or Parquet file, a folder of Parquet files, or ``-`` for standard input."""
    url, options = os.fspath(url), options or ReadOptions()
    if not access.is_device(url):
        yield _open_stored(url, url, options, expected)
        return
    if url == access.STREAM and sys.stdin.isatty():
        raise InputError("Nothing is piped to standard input. Name a file instead of '-'.")
    # The rows are read more than once, and a pipe cannot be.
    with tempfile.TemporaryDirectory(prefix="gpuimpute-") as folder:
        copy = os.path.join(folder, "input")
        with open(copy, "wb") as spool:
            if url == access.STREAM:
                shutil.copyfileobj(sys.stdin.buffer, spool)
            else:
                with open(url, "rb") as pipe:
                    shutil.copyfileobj(pipe, spool)
        label = "standard input" if url == access.STREAM else url
        yield _open_stored(copy, label, options, expected)


def _open_stored(url: str, label: str, options: ReadOptions, expected: Expected) -> Source:
    system, path = access.resolve(url)
    source: Source
    try:
        # A web server cannot list folders, yet fsspec takes any page for one.
        is_folder = not url.startswith("http") and system.isdir(path)
        if not is_folder:
            with access.open_bytes(url) as file:
                start = file.read(16)
    except access.READ_FAILURES as error:
        raise InputError(f"Cannot read {label}: {access.reason(error)}.") from error
    if is_folder:
        source = FolderSource(url)
    elif start.startswith(b"PAR1") or access.suffix(url) in PARQUET_SUFFIXES:
        source = ParquetSource(url, label)
    else:
        for magic, kind in _FOREIGN.items():
            if start.startswith(magic):
                raise InputError(f"{label} is {kind}.")
        source = CsvSource(url, label, options, expected)
    if not source.n_rows:
        raise InputError(f"{label} has no rows.")
    return source


def read_file(url: str | os.PathLike[str], options: ReadOptions | None = None) -> pa.Table:
    """Read a whole input into memory, with nulls at the gaps."""
    with open_source(url, options) as source:
        return source.read()


def locate(names: Sequence[str], wanted: Sequence[str], flag: str) -> list[int]:
    """The positions of the columns that a flag names."""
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

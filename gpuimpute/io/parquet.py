"""Parquet files, and folders of them."""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuimpute.errors import InputError
from gpuimpute.io import access
from gpuimpute.io.base import CHUNK_BYTES, Chunk, Format, Reader, Write, Writing
from gpuimpute.io.styles import styles_in
from gpuimpute.progress import warn_caller

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# What a file calls its compression, and what the writer does. Any other becomes Snappy.
_CODECS = {"UNCOMPRESSED": "NONE", "GZIP": "GZIP", "BROTLI": "BROTLI", "ZSTD": "ZSTD", "LZ4": "LZ4"}
# These formats keep superseded rows in their files, and a log of which files are current.
_TABLE_LOGS = {
    "a Delta Lake": (r"(^|/)_delta_log/", "deltalake's DeltaTable(path).to_pyarrow_table()"),
    "an Iceberg": (r"(^|/)metadata/[^/]+\.metadata\.json", "pyiceberg's table.scan().to_arrow()"),
    "a Hudi": (r"(^|/)\.hoodie/", "Spark's Hudi reader"),
}


class ParquetReader(Reader):
    """One Parquet file.

    Attributes
    ----------
    stored : pyarrow.Schema
        The columns in the file. `schema` may add those that its folders name, as in ``year=2024``.
    partition : dict
        The values of those added columns.
    has_int96 : bool
        The timestamps are stored as INT96, as Spark, Hive and Impala write them.
    """

    def __init__(self, url: str, label: str, *_: object) -> None:
        self.url, self.label, self.markers = url, label, Counter()
        self.partition: Mapping[str, object] = {}
        # Microseconds reach the years 1 to 9999. Nanoseconds wrap around outside 1677 to 2262.
        self._int96_unit = "us"
        with self._open() as file:
            leaves = [file.schema.column(k) for k in range(len(file.schema))]
            int96 = [leaf.path for leaf in leaves if leaf.physical_type == "INT96"]
            others = [leaf for leaf in leaves if leaf.logical_type.type == "TIMESTAMP"]
            self.has_int96 = bool(int96) and not others
            by_spark = any(b"apache.spark" in key for key in file.metadata.metadata or ())
            flat = [name for name in int96 if name in file.schema_arrow.names]
        if flat and not by_spark and self._needs_nanoseconds(flat):  # Spark has none.
            self._int96_unit = "ns"
        with self._open() as file:
            self.schema = self.stored = file.schema_arrow
            self.n_rows = file.metadata.num_rows
            groups = [file.metadata.row_group(k) for k in range(file.num_row_groups)]
            stored_bytes = sum(group.total_byte_size for group in groups)
            self._row_bytes = max(8 * len(self.schema), stored_bytes // max(self.n_rows, 1), 1)
            self.codec = groups[0].column(0).compression if self.n_rows else "SNAPPY"

    @contextmanager
    def _open(self, int96_unit: str | None = None) -> Iterator[pq.ParquetFile]:
        try:
            with access.open_bytes(self.url) as raw:
                # Without a buffer size, a whole row group is read at once, however large.
                yield pq.ParquetFile(
                    raw,
                    buffer_size=2**18,
                    pre_buffer=False,
                    coerce_int96_timestamp_unit=int96_unit or self._int96_unit,
                )
        except (pa.ArrowException, *access.READ_FAILURES) as error:
            raise InputError(f"Cannot read {self.label}: {access.reason(error)}") from error

    def _needs_nanoseconds(self, names: list[str]) -> bool:
        """Whether some INT96 time has digits below the microsecond."""
        has_fine_digits = has_far_dates = False
        for coarse, fine in zip(self._ticks(names, "us"), self._ticks(names, "ns"), strict=True):
            # Both sides wrap around alike, so the difference is right even for far dates.
            has_fine_digits |= bool((fine - coarse * 1000).any())
            has_far_dates |= bool((np.abs(coarse) > 2**63 // 1000).any())
        if has_fine_digits and has_far_dates:
            raise InputError(
                f"{self.label} has both nanoseconds and dates outside 1677 to 2262, which no Arrow "
                "type can hold together. Round its times to microseconds."
            )
        return has_fine_digits

    def _ticks(self, names: list[str], unit: str) -> Iterator[np.ndarray]:
        with self._open(unit) as file:
            for batch in file.iter_batches(columns=names, use_threads=False):
                for column in batch.columns:
                    yield column.view(pa.int64()).fill_null(0).to_numpy()

    def chunks(self, n_bytes: int = CHUNK_BYTES) -> Iterator[Chunk]:
        # A partition's value is in the name of its folder, where no fill can be written.
        added = [self.schema.get_field_index(name) for name in self.partition]
        for table in self.tables(n_bytes):
            yield Chunk(table, locked={position: np.ones(len(table), bool) for position in added})

    def tables(self, n_bytes: int) -> Iterator[pa.Table]:
        """Read the rows in the types of `schema`."""
        with self._open() as file:
            if not self.n_rows:
                yield self.schema.empty_table()
            for batch in file.iter_batches(max(n_bytes // self._row_bytes, 1), use_threads=False):
                table = pa.Table.from_batches([batch])
                if self.schema is not self.stored:
                    columns = [self._column(table, field) for field in self.schema]
                    table = pa.Table.from_arrays(columns, schema=self.schema)
                yield table

    def typed_schema(self) -> pa.Schema:
        """`stored`, without the types of columns that are all null: those may be anything."""
        n_nulls = Counter[str]()
        with self._open() as file:
            for group in map(file.metadata.row_group, range(file.num_row_groups)):
                for part in map(group.column, range(group.num_columns)):
                    n_nulls[part.path_in_schema] += getattr(part.statistics, "null_count", 0) or 0
        fields = [
            field.with_type(pa.null()) if n_nulls[field.name] == self.n_rows else field
            for field in self.stored
        ]
        return pa.schema(fields, self.stored.metadata)

    def as_stored(self, table: pa.Table) -> pa.Table:
        """A chunk with this file's own columns, in its order, followed by any that were added."""
        if self.schema is self.stored:
            return table
        names = self.stored.names + table.column_names[len(self.schema) :]
        metadata = self.stored.metadata if table.schema.metadata else None
        return table.select(names).replace_schema_metadata(metadata)

    def _column(self, table: pa.Table, field: pa.Field) -> pa.Array:
        if field.name not in table.column_names:
            return pa.repeat(pa.scalar(self.partition[field.name], field.type), len(table))
        column = table[field.name]
        if column.null_count == len(column):
            return pa.nulls(len(column), field.type)
        return column.cast(field.type)


class FolderReader(Reader):
    """The Parquet files below a folder, as one table in the order of their names.

    Attributes
    ----------
    parts : dict
        Each file, by its path relative to the folder.
    """

    def __init__(self, url: str) -> None:
        self.url, self.label, self.markers = url, url, Counter()
        _refuse_logged_table(url)
        names, skipped = list_folder(url)
        if not names:
            raise InputError(f"{url} holds no Parquet files. A CSV file must be named by itself.")
        if skipped:
            more = f" and {len(skipped) - 1:,} more" if len(skipped) > 1 else ""
            warn_caller(f"Not read from {url}, as it is not Parquet: {skipped[0]}{more}.")
        root = access.identity(url)  # Workers may have another working directory.
        self.parts = {
            name: ParquetReader(access.join(root, name), access.join(url, name)) for name in names
        }
        self.n_rows = sum(part.n_rows for part in self.parts.values())
        self.codec = self.parts[names[0]].codec
        self.has_int96 = all(part.has_int96 for part in self.parts.values())
        self.schema = self._common_schema()
        self._add_partition_columns()
        for part in self.parts.values():
            part.schema = self.schema

    def _common_schema(self) -> pa.Schema:
        first, *others = self.parts.values()
        for part in others:
            if odd := set(part.stored.names) ^ set(first.stored.names):
                raise InputError(
                    f"Only one of {first.label} and {part.label} has the column {min(odd)!r}. "
                    "All files in a folder need the same columns."
                )
        schemas = [part.stored for part in self.parts.values()]
        if any(schema != first.stored for schema in schemas):
            schemas = [part.typed_schema() for part in self.parts.values()]
        try:
            return pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise InputError(
                f"The files in {self.url} differ in a column's type: {error}"
            ) from error

    def _add_partition_columns(self) -> None:
        partitions = [_partition_of(name) for name in self.parts]
        names = dict.fromkeys(name for partition in partitions for name in partition)
        for name in (name for name in names if name not in self.schema.names):
            values = _typed([partition.get(name) for partition in partitions])
            self.schema = self.schema.append(pa.field(name, values.type))
            for part, value in zip(self.parts.values(), values.to_pylist(), strict=True):
                part.partition = {**part.partition, name: value}

    def chunks(self, n_bytes: int = CHUNK_BYTES) -> Iterator[Chunk]:
        for part in self.parts.values():
            yield from map(Chunk, part.tables(n_bytes))


def _partition_of(path: str) -> dict[str, str | None]:
    """The values that the folders in a path name, as in ``year=2024/part.parquet``."""
    pairs = (step.split("=", 1) for step in path.split("/")[:-1] if "=" in step)
    return {
        unquote(name): None if text == _NULL_PARTITION else unquote(text) for name, text in pairs
    }


def _typed(texts: Sequence[str | None]) -> pa.Array:
    """Partition values as integers, unless that would change one, as it would ``00501``."""
    values = pa.array(texts, pa.string())
    known = [text for text in texts if text is not None]
    fit = (re.fullmatch(r"0|-?[1-9][0-9]{0,9}", text) and abs(int(text)) < 2**31 for text in known)
    return values.cast(pa.int32()) if known and all(fit) else values


def _refuse_logged_table(url: str) -> None:
    """Refuse a folder that is, holds or lies inside a Delta Lake, Iceberg or Hudi table."""
    system, root = access.resolve(url)
    paths = [path[len(root) :] for path in access.walk(url)]
    while re.fullmatch(r"data|.+=.*", posixpath.basename(root)):
        root = posixpath.dirname(root)
        for folder in ("_delta_log", "metadata", ".hoodie"):
            if system.isdir(f"{root}/{folder}"):
                paths += system.ls(f"{root}/{folder}", detail=False)
    for kind, (pattern, tool) in _TABLE_LOGS.items():
        if any(re.search(pattern, path) for path in paths):
            raise InputError(
                f"{url} is part of {kind} table, whose files also hold deleted and superseded "
                f"rows. Read it with {tool}, and save the result as plain Parquet."
            )


def list_folder(url: str) -> tuple[list[str], list[str]]:
    """Return the sorted relative paths below a folder: of Parquet files, and of other files.

    A file is Parquet by its suffix or by its first bytes. Neither list has a file whose name or
    folder starts with "." or "_", as writers name their own records, such as ``_SUCCESS``.
    """
    system, root = access.resolve(url)
    parquet, others = list[str](), list[str]()
    for name in sorted(path[len(root) :].lstrip("/") for path in access.walk(url)):
        if any(step.startswith((".", "_")) for step in name.split("/")):
            continue
        has_suffix = name.lower().endswith(PARQUET.suffixes)
        is_parquet = has_suffix or system.cat_file(f"{root}/{name}", 0, 4) in PARQUET.magic
        (parquet if is_parquet else others).append(name)
    return parquet, others


@contextmanager
def _write(file: IO[bytes], writing: Writing) -> Iterator[Write]:
    reader, options = writing.reader, dict[str, object]()
    if isinstance(reader, ParquetReader | FolderReader):
        options["compression"] = _CODECS.get(reader.codec, "SNAPPY")
        options["use_deprecated_int96_timestamps"] = reader.has_int96
    writer: pq.ParquetWriter | None = None
    with ExitStack() as stack:

        def write(_: Chunk, table: pa.Table) -> None:
            nonlocal writer
            if isinstance(reader, ParquetReader):
                table = reader.as_stored(table)
            # The first chunk sets the types: a column of untyped nulls gains one when filled.
            if writer is None:
                schema = table.schema.remove_metadata() if styles_in(table) else table.schema
                writer = stack.enter_context(pq.ParquetWriter(file, schema, **options))
            same_types = table.schema == writer.schema
            writer.write_table(table if same_types else table.cast(writer.schema))

        yield write
        if writer is not None and (notes := writing.footer()):
            writer.add_key_value_metadata(dict(notes))


PARQUET = Format("Parquet", (".parquet", ".parq", ".pq"), (b"PAR1",), ParquetReader, _write)

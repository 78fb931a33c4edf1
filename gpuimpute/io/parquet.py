"""Parquet files, and folders of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import IO

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from gpuimpute.errors import InputError
from gpuimpute.io import access
from gpuimpute.io.base import CHUNK_BYTES, Chunk, Format, Reader, Write, Writing
from gpuimpute.io.styles import styles_in
from gpuimpute.progress import warn_caller


class ParquetReader(Reader):
    """One Parquet file.

    Attributes
    ----------
    stored : pyarrow.Schema
        The columns in the file. `schema` may add those that its folders name, as in ``year=2024``.
    """

    def __init__(self, url: str, label: str, *_: object) -> None:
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

    def typed_schema(self) -> pa.Schema:
        """`stored`, without the types of columns that are all null: those may be anything."""
        with self._open() as file:
            nulls = Counter[str]()
            for group in map(file.metadata.row_group, range(file.num_row_groups)):
                for part in map(group.column, range(group.num_columns)):
                    nulls[part.path_in_schema] += getattr(part.statistics, "null_count", 0) or 0
        fields = [
            f.with_type(pa.null()) if nulls[f.name] == self.n_rows else f for f in self.stored
        ]
        return pa.schema(fields, self.stored.metadata)

    def as_stored(self, table: pa.Table) -> pa.Table:
        """A chunk with this file's own columns, in its order, followed by any that were added."""
        if self.schema is self.stored:
            return table
        names = self.stored.names + table.column_names[len(self.schema) :]
        return table.select(names).replace_schema_metadata(self.stored.metadata)

    def _column(self, table: pa.Table, field: pa.Field) -> pa.Array:
        if field.name in table.column_names:
            column = table[field.name]
            empty = column.null_count == len(column)
            return pa.nulls(len(column), field.type) if empty else column.cast(field.type)
        return pa.repeat(pa.scalar(self.keys[field.name], field.type), len(table))


class FolderReader(Reader):
    """The Parquet files below a folder, as one table in the order of their names.

    Attributes
    ----------
    parts : dict
        Each file, by its path relative to the folder.
    """

    def __init__(self, url: str) -> None:
        self.url, self.label, self.markers = url, url, Counter()
        names, skipped = list_folder(url)
        if names and skipped:
            more = f" and {len(skipped) - 1:,} more" * (len(skipped) > 1)
            warn_caller(f"Not read from {url}, as it is not Parquet: {skipped[0]}{more}.")
        if not names:
            raise InputError(f"{url} holds no Parquet files. A CSV file must be named by itself.")
        root = access.identity(url)  # workers may have another working directory
        self.parts = {n: ParquetReader(access.join(root, n), access.join(url, n)) for n in names}
        self.n_rows = sum(part.n_rows for part in self.parts.values())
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


def list_folder(url: str) -> tuple[list[str], list[str]]:
    """The relative paths of the Parquet files below a folder, and of the others but hidden ones."""
    system, root = access.resolve(url)
    found: tuple[list[str], list[str]] = [], []
    for name in sorted(path[len(root) :].lstrip("/") for path in access.walk(url)):
        if not any(step.startswith((".", "_")) for step in name.split("/")):
            named = name.lower().endswith(PARQUET.suffixes)
            is_parquet = named or system.cat_file(f"{root}/{name}", 0, 4) in PARQUET.magic
            found[not is_parquet].append(name)
    return found


@contextmanager
def _write(file: IO[bytes], writing: Writing) -> Iterator[Write]:
    codec = getattr(writing.reader, "codec", "SNAPPY")
    codec = codec if codec in ("GZIP", "BROTLI", "ZSTD") else "SNAPPY"
    writers: list[pq.ParquetWriter] = []
    with ExitStack() as stack:

        def write(_: Chunk, table: pa.Table) -> None:
            # The first chunk sets the types: a column of untyped nulls gains one when filled.
            if not writers:
                first = table.schema.remove_metadata() if styles_in(table) else table.schema
                writer = pq.ParquetWriter(file, first, compression=codec)
                writers.append(stack.enter_context(writer))
            schema = writers[0].schema
            writers[0].write_table(table if table.schema == schema else table.cast(schema))

        yield write
        if notes := writing.footer():
            writers[0].add_key_value_metadata(dict(notes))


PARQUET = Format("Parquet", (".parquet", ".parq", ".pq"), (b"PAR1",), ParquetReader, _write)

"""An input to which rows have been added, held in memory.

Its rows no longer match the file's own, so an output cannot be a patched copy of that file. A CSV
file is written anew in its own spelling, and any other format as a plain table.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import pyarrow as pa

from gpuimpute.io.base import CHUNK_BYTES, Chunk, Reader


class ExtendedReader(Reader):
    """The rows of `table`, which are those of `source` and some more."""

    def __init__(self, source: Reader, table: pa.Table) -> None:
        self.source, self.table = source, table
        self.format, self.label, self.markers = source.format, source.label, source.markers
        self.schema, self.n_rows = table.schema, len(table)
        self.n_added = self.n_rows - source.n_rows

    def chunks(self, n_bytes: int = CHUNK_BYTES) -> Iterator[Chunk]:
        size = max(1, n_bytes // (8 * len(self.schema)))
        return (Chunk(self.table[first : first + size]) for first in range(0, self.n_rows, size))

    def markers_in(self, name: str) -> Collection[str]:
        return self.source.markers_in(name)

    def labels_of_codes(self) -> Mapping[str, Mapping[Any, str]]:
        return self.source.labels_of_codes()

    def is_category(self, name: str) -> bool:
        return self.source.is_category(name)

    def with_labels(self, table: pa.Table) -> pa.Table:
        return self.source.with_labels(table)

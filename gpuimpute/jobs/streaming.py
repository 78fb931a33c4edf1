"""Fit on a sample of an input, and fill all of it one chunk at a time."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from gpuimpute.backend import parse_memory
from gpuimpute.backend.base import stage
from gpuimpute.errors import GpuImputeError
from gpuimpute.io.base import CHUNK_BYTES, Chunk, Reader, listed
from gpuimpute.io.formats import open_writer
from gpuimpute.jobs.counts import Codes, FillCounts, by_name
from gpuimpute.rules.view import holds
from gpuimpute.settings import mention
from gpuimpute.table import as_table
from gpuimpute.table.arrow import read_arrow
from gpuimpute.table.sample import choose_rows, find_rare_rows, merge_rare_rows

if TYPE_CHECKING:
    from gpuimpute.imputation.filling import Filled
from gpuimpute.progress import share_done

logger = logging.getLogger("gpuimpute")

# A chunk is alive many times over: as text, values, encoded matrix, fills and output.
COPIES_OF_A_CHUNK = 32

# Takes chunks and the number of their first row in the whole input. Gives each chunk back, in
# order, with its filled table and what only the model can count.
ChunkFiller = Callable[[Iterator[Chunk], int], Iterator[tuple[Chunk, pa.Table, FillCounts]]]


@dataclass(frozen=True)
class Destination:
    """Where and how to write.

    Attributes
    ----------
    url : str
    mask : str or None
        Where to write a table of ones at the cells that were filled, and zeros elsewhere.
    strict : tuple of str
        Columns in which a remaining gap is an error.
    n_bytes : int
        The size of a chunk.
    codes : dict
        The values that stand for gaps in each column.
    highlight : bool
        Colour the filled cells of a workbook.
    """

    url: str
    mask: str | None = None
    strict: tuple[str, ...] = ()
    n_bytes: int = CHUNK_BYTES
    codes: Codes = field(default_factory=dict)
    highlight: bool = False

    @property
    def urls(self) -> list[str]:
        return [self.url] if self.mask is None else [self.url, self.mask]


class GapsRemainError(GpuImputeError):
    """Worded when it is shown, because a worker does not know how its user spells settings."""

    def __str__(self) -> str:
        columns, url = self.args
        return (
            f"{mention('strict')}: gaps remain in {listed(columns)}, so {url} was "
            "not written. Empty columns and identifiers are never filled. In the fit, leave "
            f"them out with {mention('ignore')}, or name the columns that must be complete with "
            f"{mention('columns')}."
        )


def chunk_bytes(memory: int | str | None) -> int:
    """How much to read at a time under a memory budget."""
    if memory is None:
        return CHUNK_BYTES
    return min(parse_memory(memory) // COPIES_OF_A_CHUNK, 4 * CHUNK_BYTES)


def read_sample(
    reader: Reader, max_rows: int, seed: int, categorical: Collection[int], n_bytes: int
) -> tuple[pa.Table, np.ndarray]:
    """Read the rows that `sample_rows` would choose from the whole input, with its `extra`."""
    logger.info("Choosing %s of %s rows to fit on", f"{max_rows:,}", f"{reader.n_rows:,}")
    with stage("sample"):
        covers = merge_rare_rows(
            find_rare_rows(as_table(table), start, seed, categorical)
            for start, table in numbered(reader, n_bytes)
        )
        rows, extra = choose_rows(covers, reader.n_rows, max_rows, seed)
        pieces = (take_rows(table, start, rows) for start, table in numbered(reader, n_bytes))
        return pa.concat_tables(pieces).combine_chunks(), extra


def take_rows(piece: Any, start: int, rows: np.ndarray) -> Any:
    """Of a table's sorted `rows`, those in the piece of it that begins at row `start`."""
    first, last = np.searchsorted(rows, [start, start + len(piece)])
    return as_table(piece).take(rows[first:last] - start).native


def numbered(reader: Reader, n_bytes: int) -> Iterator[tuple[int, pa.Table]]:
    """The chunks of an input, each with the number of its first row."""
    start = 0
    for chunk in timed_chunks(reader, n_bytes):
        yield start, chunk.table
        start += len(chunk.table)


def model_counts(filled: Filled) -> FillCounts:
    """What only the model can count."""
    return FillCounts(
        n_unplaced=filled.n_unplaced,
        fallback=by_name(list(map(str, filled.n_fallback.index)), filled.n_fallback),
        notes=Counter(filled.notes),
        long_gaps={str(name): length for name, length in filled.long_gaps.items()},
        counts_seconds=filled.counts_seconds,
    )


def count_inapplicable(rows: Mapping[Any, np.ndarray], start: int, stop: int) -> Counter[str]:
    """Count the rows of `Filled.inapplicable` from `start` up to `stop`."""
    counts = (np.diff(np.searchsorted(found, [start, stop]))[0] for found in rows.values())
    return by_name(list(map(str, rows)), counts)


def fill_table(imputer: Any, table: pa.Table) -> tuple[pa.Table, FillCounts]:
    """Fill one chunk with a fitted imputer."""
    filled = imputer.fill(table)
    counts = model_counts(filled)
    counts.inapplicable = count_inapplicable(filled.inapplicable, 0, len(table))
    count_novelties(counts, imputer, table)
    return filled.table, counts


def count_novelties(counts: FillCounts, imputer: Any, table: pa.Table) -> None:
    view = imputer.description_.rules.view(as_table(table), imputer.schema_)
    counts.count_novelties(view, imputer.schema_)


def timed_chunks(reader: Reader, n_bytes: int) -> Iterator[Chunk]:
    chunks = reader.chunks(n_bytes)
    while True:
        with stage("read"):
            chunk = next(chunks, None)
        if chunk is None:
            return
        yield chunk


def filler_of(imputer: Any) -> ChunkFiller:
    """Fill chunks in this process."""
    return lambda chunks, _: ((c, *fill_table(imputer, c.table)) for c in chunks)


def filler_from(filled: pa.Table, inapplicable: Mapping[Any, np.ndarray]) -> ChunkFiller:
    """Deal out the rows of an input that has been filled as a whole."""

    def deal(chunks: Iterator[Chunk], start: int) -> Iterator[tuple[Chunk, pa.Table, FillCounts]]:
        for chunk in chunks:
            stop = start + len(chunk.table)
            counts = FillCounts(inapplicable=count_inapplicable(inapplicable, start, stop))
            yield chunk, filled[start:stop], counts
            start = stop

    return deal


def undo_unwritable(reader: Reader, chunk: Chunk, filled: pa.Table, codes: Codes) -> pa.Table:
    """Put back the gaps that the file cannot take a fill for, so that they count as remaining.

    Those are the locked cells, and the cells whose fill would itself be read as a gap.
    """
    for position, name in enumerate(chunk.table.column_names):
        before, after = chunk.table[position], filled[position]
        masks = [chunk.locked.get(position), reader.read_back_as_gaps(position, before, after)]
        if codes.get(name):
            masks.append(holds(read_arrow(after), codes[name], np))
        if undone := [mask for mask in masks if mask is not None and mask.any()]:
            both = pa.chunked_array([*after.chunks, *before.cast(after.type).chunks])
            rows = np.arange(len(after)) + len(after) * np.any(undone, axis=0)
            filled = filled.set_column(position, filled.field(position), both.take(rows))
    return filled


# Gives what a file is to record about its job, from its counts.
Footer = Callable[[FillCounts], dict[str, str]]


@dataclass
class OpenOutput:
    """One file that is being written, with its mask, and the counts of what it holds so far."""

    reader: Reader
    output: Destination
    footer: Footer = lambda _: {}
    counts: FillCounts = field(default_factory=lambda: FillCounts(n_files=1))

    @contextmanager
    def writing(self) -> Iterator[Callable[[Chunk, pa.Table, FillCounts], None]]:
        """Yield a function that takes each item of a `ChunkFiller`, in order."""
        reader, output, counts = self.reader, self.output, self.counts
        with ExitStack() as stack:
            # The output is finished last, so that its presence vouches for the mask.
            footer = partial(self.footer, counts)
            write = stack.enter_context(
                open_writer(output.url, reader, footer=footer, highlight=output.highlight)
            )
            write_mask = output.mask and stack.enter_context(
                open_writer(output.mask, reader, as_typed=False, is_mask=True)
            )

            def add(chunk: Chunk, filled: pa.Table, counted: FillCounts) -> None:
                table, filled = chunk.table, undo_unwritable(reader, chunk, filled, output.codes)
                counts.add(counted)
                marks = counts.count_fills(table, filled, output.codes)
                if unfilled := sorted(set(counts.left) & set(output.strict)):
                    raise GapsRemainError(unfilled, output.url)
                write(chunk, filled)
                if write_mask:
                    write_mask(chunk, pa.table(list(marks.T.astype(np.int8)), table.column_names))

            yield add

    def log_progress(self) -> None:
        if self.counts.n_rows < self.reader.n_rows:
            done = f"{self.counts.n_rows:,} of {self.reader.n_rows:,}"
            share = share_done("rows", self.counts.n_rows, self.reader.n_rows)
            logger.info("Written %s rows of %s", done, self.reader.label, extra=share)


def fill_file(
    reader: Reader,
    filler: ChunkFiller,
    output: Destination,
    *,
    first_row: int = 0,
    footer: Footer = lambda _: {},
) -> FillCounts:
    """Fill `reader` into one file."""
    file = OpenOutput(reader, output, footer)
    with stage("write"), file.writing() as write:
        for chunk, filled, counted in filler(timed_chunks(reader, output.n_bytes), first_row):
            write(chunk, filled, counted)
            file.log_progress()
    return file.counts

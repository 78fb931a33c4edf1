"""Sample and fill an input with groups or times, without holding all its rows.

One pass gathers each row's group and time, at 16 bytes a row. That is enough to choose the sample,
and to find the *cuts*: the places between rows that no group spans. The pieces between cuts are
then filled one at a time. If the model compares groups, a pass before that adds up their readings
at each time (see `imputation/series/shared.py`).
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuimpute.backend.base import stage
from gpuimpute.imputation.sampling import FitSample, sample_series
from gpuimpute.imputation.series.absent import warn_of_absent_rows
from gpuimpute.imputation.series.shared import TimeTotals
from gpuimpute.io.base import Chunk, Reader
from gpuimpute.jobs.counts import FillCounts
from gpuimpute.jobs.streaming import (
    count_inapplicable,
    count_novelties,
    model_counts,
    numbered,
    take_rows,
)
from gpuimpute.rules.binding import Binding
from gpuimpute.table import align, as_table
from gpuimpute.table.base import TIMES, Cells
from gpuimpute.table.keys import NO_GROUP, KeyColumns
from gpuimpute.table.sample import RareRows, find_rare_rows, merge_rare_rows
from gpuimpute.table.times import MICROSECOND, in_microseconds

if TYPE_CHECKING:
    from gpuimpute.jobs.cluster import Workers

logger = logging.getLogger("gpuimpute")

# The fill of a series holds many more copies of its rows than other fills do, so its pieces are
# smaller than a chunk of the file.
_PIECES_A_CHUNK = 4


class Scan(NamedTuple):
    """What a pass learns of some consecutive rows, before there is a model."""

    groups: np.ndarray
    times: Cells | None
    covers: list[RareRows]


def scan(imputer: Any, piece: Any, columns: KeyColumns, first_row: int) -> Scan:
    """Read the keys of a piece of a table, and the rows that cover what is rare in it."""
    table, roles = as_table(piece), imputer._roles
    view = Binding(roles.rules, table, roles.locate(table, "ignore") or ()).view
    times = None if columns.time is None else columns.time_cells(view)
    declared = roles.locate(table, "categorical") or ()
    covers = find_rare_rows(table, first_row, imputer.random_state, declared)
    return Scan(columns.group_hashes(view), times, covers)


def sample_scanned(imputer: Any, columns: KeyColumns, scans: Iterable[Scan]) -> FitSample:
    """Choose the rows that a fit in memory would, and warn of absent rows as it would."""
    all_groups, all_times, covers = [], [], list[RareRows]()
    for one in scans:
        all_groups.append(one.groups)
        all_times += [] if one.times is None else [one.times]
        covers = merge_rare_rows([covers, one.covers])
    groups, times = np.concatenate(all_groups), _joined(all_times) if all_times else None
    del all_groups, all_times
    if times is not None:
        warn_of_absent_rows(groups, times)
        columns = columns.starting_at(times)
    keys = columns.row_keys(groups, times)
    return sample_series(columns, keys, covers, imputer.max_fit_rows, imputer.random_state)


def _joined(pieces: Sequence[Cells]) -> Cells:
    """One column of times from its pieces. A piece of only gaps may not know its type."""
    pattern = next((piece for piece in pieces if not piece.missing.all()), pieces[0])
    parts = [piece.values for piece in pieces]
    if pattern.kind in TIMES and len({piece.tick for piece in pieces}) > 1:
        parts, pattern = list(map(in_microseconds, pieces)), replace(pattern, tick=MICROSECOND)
    missing = np.concatenate([piece.missing for piece in pieces])
    return replace(pattern, values=np.concatenate(parts), missing=missing)


def read_series_sample(imputer: Any, reader: Reader, n_bytes: int) -> tuple[pa.Table, FitSample]:
    """Read the rows to fit on."""
    logger.info(
        "Choosing %s of %s rows to fit on", f"{imputer.max_fit_rows:,}", f"{reader.n_rows:,}"
    )
    with stage("sample"):
        columns = imputer._roles.key_columns(as_table(next(reader.chunks(n_bytes)).table))
        scans = (scan(imputer, rows, columns, start) for start, rows in numbered(reader, n_bytes))
        sample = sample_scanned(imputer, columns, scans)
        pieces = (take_rows(rows, start, sample.rows) for start, rows in numbered(reader, n_bytes))
        return pa.concat_tables(pieces).combine_chunks(), sample


def group_hashes(imputer: Any, piece: Any) -> np.ndarray:
    """The groups of a piece of a table, as a fitted imputer reads them."""
    description = imputer.description_
    view = description.rules.view(as_table(piece), description.schema)
    return description.keys.group_hashes(view, align(view, description.schema))


def piece_bounds(pieces: Iterable[np.ndarray], wanted: Iterable[int]) -> list[int]:
    """Return 0, the first cut at or after each of the `wanted` rows, and the number of rows.

    `pieces` holds the rows' group hashes. A row that has no group may lie in any piece.
    """
    starts, hashes, n_rows = [], [], 0
    for groups in pieces:  # A stretch of one group is held as one entry.
        firsts = np.flatnonzero(np.diff(groups, prepend=groups[:1] - 1))
        starts.append(firsts + n_rows)
        hashes.append(groups[firsts])
        n_rows += len(groups)
    stops, groups = np.append(np.concatenate(starts)[1:], n_rows), np.concatenate(hashes)
    distinct, group_of_stretch = np.unique(groups, return_inverse=True)
    ends = np.zeros(len(distinct), np.int64)
    np.maximum.at(ends, group_of_stretch, stops)
    reached = np.maximum.accumulate(np.where(groups == NO_GROUP, stops, ends[group_of_stretch]))
    cuts = np.append(stops[reached == stops], n_rows)
    return np.unique([0, *cuts[np.searchsorted(cuts, list(wanted))], n_rows]).tolist()


def bounds_in(imputer: Any, reader: Reader, n_bytes: int) -> list[int]:
    """The first row of each piece in which an input is to be filled, and the number of rows."""
    size = max(1, n_bytes // (8 * len(reader.schema) * _PIECES_A_CHUNK))
    if reader.n_rows <= size or not imputer.fills_groups_apart:
        return [0, reader.n_rows]
    hashes = (group_hashes(imputer, rows) for _, rows in numbered(reader, n_bytes))
    return piece_bounds(hashes, range(size, reader.n_rows, size))


def _pieces(reader: Reader, bounds: list[int], n_bytes: int) -> Iterator[pa.Table]:
    chunks, held, n_held = numbered(reader, n_bytes), list[pa.Table](), 0
    for size in np.diff(bounds).tolist():
        while n_held < size:
            held.append(next(chunks)[1])
            n_held += len(held[-1])
        rows = pa.concat_tables(held)
        held, n_held = [rows[size:]], n_held - size
        yield rows[:size]


class FilledPiece(NamedTuple):
    table: pa.Table
    inapplicable: Any  # as in `Filled`
    counts: FillCounts  # what only the model can count


def _time_totals(imputer: Any, rows: pa.Table) -> TimeTotals:
    return imputer.time_totals(rows)


def _fill_piece(imputer: Any, rows: pa.Table, totals: TimeTotals | None) -> FilledPiece:
    filled = imputer.fill(rows, totals)
    counts = model_counts(filled)
    count_novelties(counts, imputer, rows)
    return FilledPiece(filled.table, filled.inapplicable, counts)


def fill_pieces(
    imputer: Any, reader: Reader, bounds: list[int], n_bytes: int, workers: Workers | None
) -> Iterator[FilledPiece]:
    """Fill the pieces of an input, in order. Any `workers` must be holding the imputer."""

    def for_each_piece(function: Any, *arguments: Any) -> Iterator[Any]:
        pieces = _pieces(reader, bounds, n_bytes)
        if workers is None:
            return (function(imputer, piece, *arguments) for piece in pieces)
        return workers.map_in_order(function, pieces, *arguments)

    totals = None
    if len(bounds) > 2 and imputer.compares_groups:
        logger.info("Adding up the groups at each time")
        for own in for_each_piece(_time_totals):
            totals = own if totals is None else TimeTotals.merge([totals, own])
    return for_each_piece(_fill_piece, totals)


@dataclass
class PieceDealer:
    """A `ChunkFiller` that deals out filled pieces, whose bounds are not those of the chunks."""

    pieces: Iterator[FilledPiece]

    def __post_init__(self) -> None:
        self.counts = FillCounts()  # of all the pieces so far
        self._held: deque[tuple[int, FilledPiece]] = deque()  # each with its first row
        self._n_filled = 0

    def __call__(
        self, chunks: Iterator[Chunk], start: int
    ) -> Iterator[tuple[Chunk, pa.Table, FillCounts]]:
        for chunk in chunks:
            stop = start + len(chunk.table)
            self._advance(start, stop)
            tables, counts = [], FillCounts()
            for first, piece in self._held:
                low, high = max(start - first, 0), stop - first
                tables.append(piece.table[low:high])
                counts.inapplicable += count_inapplicable(piece.inapplicable, low, high)
            yield chunk, pa.concat_tables(tables, promote_options="permissive"), counts
            start = stop

    def _advance(self, start: int, stop: int) -> None:
        """Hold the pieces that overlap these rows. A resumed job passes over those before."""
        while True:
            while len(self._held) > 1 and self._held[1][0] <= start:
                self._held.popleft()
            if self._held and self._n_filled >= stop:
                return
            piece = next(self.pieces)
            self._held.append((self._n_filled, piece))
            self._n_filled += len(piece.table)
            self.counts.add(piece.counts)

"""Write the m tables of a multiple imputation, in one pass over the input's chunks.

Each chunk is drawn once for all the tables. The files of a run take their names together, so that
an interrupted run leaves no new file among those of an earlier one.
"""

from __future__ import annotations

import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuimpute.backend.base import stage
from gpuimpute.io import access
from gpuimpute.io.base import Chunk, Reader
from gpuimpute.io.formats import open_writer, output_format
from gpuimpute.jobs.counts import FillCounts, gaps_in
from gpuimpute.jobs.files import read_to_fit, read_whole
from gpuimpute.jobs.folders import FileTask, FolderJob, run_together
from gpuimpute.jobs.streaming import (
    COPIES_OF_A_CHUNK,
    Destination,
    GapsRemainError,
    OpenOutput,
    count_inapplicable,
    count_novelties,
    timed_chunks,
)
from gpuimpute.uncertainty.draws import Draws, check_stackable, worst_notes
from gpuimpute.uncertainty.engine import MultipleEngine, warn_of_draws

if TYPE_CHECKING:
    from gpuimpute.jobs.cluster import Workers

logger = logging.getLogger("gpuimpute")

_COPIES_OF_A_DRAW = 4  # Each further table is held as values, bins, Arrow columns and output.

# For each table: its rows of one chunk, and what only the model can count.
Drawn = list[tuple[pa.Table, FillCounts]]
# Takes chunks and the number of their first row in the whole input, and gives each back with those.
ChunkDrawer = Callable[[Iterator[Chunk], int], Iterator[tuple[Chunk, Drawn]]]
# One for each table, or a single file in which they are stacked.
Targets = Sequence[Destination | FolderJob]


class DrawsFit(NamedTuple):
    """A fitted engine, the rows it saw, and their draws if those rows are the whole input."""

    engine: MultipleEngine
    rows: pa.Table
    draws: Draws | None


def chunk_bytes_for(m: int, n_bytes: int) -> int:
    """Shrink a chunk, so that its m tables take the memory that a single fill would."""
    return n_bytes * COPIES_OF_A_CHUNK // (COPIES_OF_A_CHUNK + _COPIES_OF_A_DRAW * (m - 1))


def fit_draws(
    engine: MultipleEngine, reader: Reader, n_bytes: int, keep_model: bool, workers: Workers | None
) -> DrawsFit:
    """Fit on all of an input, or on a sample if it has more than ``engine.max_fit_rows`` rows."""
    rows, extra = read_to_fit(engine, reader, n_bytes)
    arguments = engine, rows, extra, keep_model
    engine, draws = workers.call(_fit, *arguments) if workers else _fit(*arguments)
    return DrawsFit(engine, rows, draws)


def _fit(
    engine: MultipleEngine, rows: pa.Table, extra: np.ndarray | None, keep_model: bool
) -> tuple[MultipleEngine, Draws | None]:
    if extra is not None:
        return engine.fit_sample(rows, extra), None
    draws = engine.fit_draw(rows, keep_model=keep_model)
    warn_of_draws(draws)
    return engine, draws


def write_draws(
    engine: MultipleEngine,
    reader: Reader,
    targets: Targets,
    workers: Workers | None,
    *,
    stacked: bool,
    draws: Draws | None = None,
) -> list[FillCounts]:
    """Write the tables of an input, and count each. `draws` holds them if they are made already."""
    write = partial(_write, reader, targets, engine.seed_, stacked)
    if draws is not None:
        counts = write(partial(_deal, draws))
    elif engine.has_keys:  # A row's neighbours may be anywhere, so the input is drawn as a whole.
        rows = read_whole(reader, engine)
        draws = workers.call(engine.draw, rows) if workers else engine.draw(rows)
        counts = write(partial(_deal, draws))
        for own in counts:
            count_novelties(own, engine, rows)
    elif workers is None:
        return write(partial(_draw_chunks, engine))
    else:
        with workers.holding(engine):
            if jobs := [target for target in targets if isinstance(target, FolderJob)]:
                return run_together(jobs, engine.seed_, partial(workers.map, _draw_file))
            return write(partial(workers.map_chunks, _draw_table))
    for own, notes in zip(counts, draws.notes, strict=True):
        own.add(FillCounts(n_unplaced=draws.n_unplaced, notes=Counter(notes)))
    return counts


def worst_counts(by_table: list[FillCounts]) -> FillCounts:
    """Count each column as in the table that fills the fewest of its gaps, or leaves the most."""
    worst = FillCounts.from_dict(vars(by_table[0]))
    worst.notes = worst_notes(one.notes for one in by_table)
    left = [one.left for one in by_table]
    for name in worst.gaps:
        place = max(range(len(left)), key=lambda k: (left[k][name], -by_table[k].filled[name]))
        worst.filled[name] = by_table[place].filled[name]
        worst.inapplicable[name] = by_table[place].inapplicable[name]
    return worst


def _draw_table(engine: MultipleEngine, table: pa.Table, first_row: int) -> Drawn:
    draws, drawn = engine.draw(table, first_row, is_chunk=True), []
    novelties = FillCounts()
    count_novelties(novelties, engine, table)
    for one, left, notes in zip(draws, draws.inapplicable, draws.notes, strict=True):
        counts = FillCounts(inapplicable=count_inapplicable(left, 0, len(table)))
        counts.notes.update(notes)
        counts.add(novelties)
        drawn.append((one, counts))
    return drawn


def _draw_chunks(
    engine: MultipleEngine, chunks: Iterator[Chunk], start: int
) -> Iterator[tuple[Chunk, Drawn]]:
    for chunk in chunks:
        yield chunk, _draw_table(engine, chunk.table, start)
        start += len(chunk.table)


def _deal(draws: Draws, chunks: Iterator[Chunk], start: int) -> Iterator[tuple[Chunk, Drawn]]:
    """Deal out the rows of an input that has been drawn as a whole."""
    for chunk in chunks:
        stop = start + len(chunk.table)
        counts = (count_inapplicable(left, start, stop) for left in draws.inapplicable)
        pairs = zip(draws, counts, strict=True)
        yield chunk, [(one[start:stop], FillCounts(inapplicable=left)) for one, left in pairs]
        start = stop


def _write(
    reader: Reader, targets: Targets, seed: int, stacked: bool, drawer: ChunkDrawer
) -> list[FillCounts]:
    logger.info("Writing the tables")
    if jobs := [target for target in targets if isinstance(target, FolderJob)]:
        return run_together(jobs, seed, partial(map, partial(_run_tasks, drawer)))
    files = [target for target in targets if isinstance(target, Destination)]
    if stacked:
        return _write_stacked(reader, drawer, files[0])
    return _write_files(reader, drawer, [OpenOutput(reader, file) for file in files], first_row=0)


def _draw_file(engine: MultipleEngine, tasks: Sequence[FileTask]) -> list[FillCounts]:
    return _run_tasks(partial(_draw_chunks, engine), tasks)


def _run_tasks(drawer: ChunkDrawer, tasks: Sequence[FileTask]) -> list[FillCounts]:
    """Draw one file of a folder. There is a task for each table's folder."""
    for task in tasks:
        task.make_folders()
    outputs = [OpenOutput(task.part, task.output, task.footer) for task in tasks]
    return _write_files(tasks[0].part, drawer, outputs, tasks[0].first_row)


def _write_files(
    reader: Reader, drawer: ChunkDrawer, outputs: list[OpenOutput], first_row: int
) -> list[FillCounts]:
    with stage("write"), access.appearing_together(), ExitStack() as stack:
        writers = [stack.enter_context(output.writing()) for output in outputs]
        for chunk, drawn in drawer(timed_chunks(reader, outputs[0].output.n_bytes), first_row):
            for write, (table, counted) in zip(writers, drawn, strict=True):
                write(chunk, table, counted)
            outputs[0].log_progress()
    return [output.counts for output in outputs]


def _write_stacked(reader: Reader, drawer: ChunkDrawer, target: Destination) -> list[FillCounts]:
    """Write what `Draws.to_long` holds, in the input's types.

    The tables follow each other, but are drawn side by side. They wait in a temporary file.
    """
    check_stackable(reader.schema.names)
    counts: list[FillCounts] = []
    with stage("write"), tempfile.TemporaryFile(prefix="gpuimpute-") as file:
        spool = _Spool(file)
        for chunk, drawn in drawer(timed_chunks(reader, target.n_bytes), 0):
            counts = counts or [FillCounts(n_files=1) for _ in drawn]
            spool.put(0, _blanked(chunk.table, target))
            for number, (own, (table, counted)) in enumerate(zip(counts, drawn, strict=True), 1):
                own.add(counted)
                own.count_fills(chunk.table, table, target.codes)
                if unfilled := sorted(set(own.left) & set(target.strict)):
                    raise GapsRemainError(unfilled, target.url)
                spool.put(number, table)

        renamed = output_format(target.url, reader).renamed
        with open_writer(target.url, reader, as_typed=False) as write:
            for number, first_row, table in spool.in_order():
                ids = np.arange(len(table)) + first_row + 1
                for name, values in ((".id", ids), (".imp", np.full(len(ids), number))):
                    table = table.add_column(0, renamed.get(name, name), pa.array(values))
                write(Chunk(table), table)
    return counts


def _blanked(table: pa.Table, target: Destination) -> pa.Table:
    """Put true gaps in place of the codes that the rules list as missing."""
    if not target.codes:
        return table
    gaps = gaps_in(table, target.codes)
    columns = [pc.if_else(gaps[:, j], None, column) for j, column in enumerate(table.columns)]
    return pa.table(columns, table.schema)


class _Spool:
    """Keeps the pieces of some numbered tables in a file, as Arrow streams."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._places: dict[int, list[int]] = {}
        self._schemas: set[pa.Schema] = set()

    def put(self, number: int, piece: pa.Table) -> None:
        piece = piece.replace_schema_metadata()
        self._places.setdefault(number, []).append(self._file.tell())
        self._schemas.add(piece.schema)
        with pa.ipc.new_stream(self._file, piece.schema) as stream:
            stream.write_table(piece)

    def in_order(self) -> Iterator[tuple[int, int, pa.Table]]:
        """Yield each piece's table number, first row and rows, in types that hold all pieces."""
        schema = pa.unify_schemas(list(self._schemas), promote_options="permissive")
        for number, places in self._places.items():
            first_row = 0
            for place in places:
                self._file.seek(place)
                piece = pa.ipc.open_stream(self._file).read_all()
                yield number, first_row, piece.cast(schema)
                first_row += len(piece)

"""A CSV file as blocks of records that keep their text, so that it can be written back as typed."""

import codecs
import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpuimpute.errors import InputError
from gpuimpute.io.access import READ_FAILURES, open_bytes, reason
from gpuimpute.io.delimited.dialect import BLANK, HEAD_LINES, find_dialect, unique_names
from gpuimpute.io.options import ReadOptions
from gpuimpute.settings import mention
from gpuimpute.table.limits import MAX_COLUMNS, check_limit

BOM = "\ufeff"
MAX_CELL_LENGTH = 2**26
MOST_NOTES = 20  # lines of a footer

_CREDIT = re.compile(r'(?i)"?(data )?(sources?|notes?) ?:')
_REMARK = re.compile(r'"?[*#©]|.*[^\W\d]: ')


@dataclass
class Block:
    """Consecutive records of a CSV file.

    Attributes
    ----------
    records : string array, (n_records,)
        The text of each record with its line end, blank lines included.
    is_row : bool array, (n_records,)
        False for blank lines and for a footer.
    lines : int array, (n_rows,)
        The line of the file on which each row starts, from 1.
    cells : list of string arrays, (n_rows,) each
        The columns, without their quotes.
    short : list of int
        The lines of rows that ended early. Their records have gained the separators.
    footer : str
        The first line of the notes below the table.
    """

    sep: str
    records: pa.Array
    is_row: np.ndarray
    lines: np.ndarray
    cells: list[pa.Array]
    short: Sequence[int] = ()
    footer: str = ""

    @cached_property
    def _bodies(self) -> pa.Array:
        return pc.ascii_rtrim(self.records, "\r\n")

    @cached_property
    def _pieces(self) -> pa.ListArray:
        return pc.split_pattern(self._bodies, self.sep)

    @cached_property
    def _spans(self) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's first piece between separators, and how many it has: (n_columns, n_rows).

        A quoted cell that holds k separators spans k + 1 pieces, so no second parser is needed.
        """
        offsets, shape = self._pieces.offsets.to_numpy(), (len(self.cells), len(self.lines))
        sizes = np.ones(shape, np.int32)
        if (np.diff(offsets)[self.is_row] > len(self.cells)).any():
            inner = pc.count_substring(pa.concat_arrays(self.cells), self.sep)
            sizes += inner.to_numpy().reshape(shape)
        return offsets[:-1][self.is_row] + np.cumsum(sizes, axis=0, dtype=np.int32) - sizes, sizes

    def are_quoted(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Whether these cells are typed in quotes that they do not need."""
        distinct, rows = np.unique(rows, return_inverse=True)
        records = self.records.take(np.flatnonzero(self.is_row)[distinct])
        if not pc.any(pc.match_substring(records, '"')).as_py():
            return np.zeros(len(rows), bool)
        places = np.arange(len(self.cells))[:, None] * len(self.lines) + distinct
        cells, n = pa.concat_arrays(self.cells).take(places.ravel()), len(distinct)
        split = [cells[start : start + n] for start in range(0, len(cells), n)]
        few = Block(self.sep, records, np.ones(n, bool), distinct, split)
        typed = pc.starts_with(few._pieces.values.take(few._spans[0][columns, rows]), '"')
        needed = _need_quotes(cells.take(columns * n + rows), self.sep)
        return np.asarray(pc.and_not(typed, needed))

    def splice(
        self, fills: Mapping[int, tuple[np.ndarray, pa.Array]], extra: Sequence[pa.Array] = ()
    ) -> str:
        """Return the block's text with some gaps replaced, and with `extra` columns appended.

        `fills` maps a column's position to its rows and their new text.
        """
        records = self.records
        if fills or extra:
            bodies = self._replace(fills) if fills else self._bodies
            if extra:
                rows = pc.binary_join_element_wise(bodies.filter(self.is_row), *extra, self.sep)
                bodies = pc.replace_with_mask(bodies, self.is_row, rows)
            tails = pc.utf8_slice_codeunits(records, -2)
            ends = pc.replace_substring_regex(tails, r"[^\r\n]", "")
            ends = pc.if_else(pc.match_substring_regex(tails, r"[\r\n]$"), ends, "")
            records = pc.binary_join_element_wise(bodies, ends, "")
        whole = pa.ListArray.from_arrays([0, len(records)], records)
        return str(pc.binary_join(whole, "")[0].as_py())

    def _replace(self, fills: Mapping[int, tuple[np.ndarray, pa.Array]]) -> pa.Array:
        texts, (starts, sizes) = [self._pieces.values], self._spans
        picks = np.arange(len(texts[0]))
        kept, end = np.ones(len(picks), bool), len(picks)
        for column, (rows, text) in fills.items():
            picks[starts[column, rows]] = np.arange(end, end + len(rows))
            texts.append(text)
            end += len(rows)
            for row in rows[sizes[column, rows] > 1]:
                kept[starts[column, row] + 1 :][: sizes[column, row] - 1] = False
        offsets = self._pieces.offsets.to_numpy()
        offsets = offsets - np.searchsorted(np.flatnonzero(~kept), offsets).astype(np.int32)
        pieces = pa.ListArray.from_arrays(offsets, pa.concat_arrays(texts).take(picks[kept]))
        return pc.binary_join(pieces, self.sep)


def _need_quotes(texts: pa.Array, sep: str) -> pa.Array:
    return pc.match_substring_regex(texts, f'["\\r\\n\\x{ord(sep):02x}]')


def quote(texts: pa.Array, sep: str, always: bool = False) -> pa.Array:
    """Put cells in quotes: all of them, or those that would break a record."""
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(texts, '"', '""'), '"', "")
    return quoted if always else pc.if_else(_need_quotes(texts, sep), quoted, texts)


class CsvFile:
    """The dialect and header of a CSV file, which can then be read any number of times.

    Parameters
    ----------
    text : str, optional
        The content, if it is not to be read from `url`.

    Attributes
    ----------
    preamble, header : str
        The text above the header, and the header's own (empty if the file has none).
    names : list of str
        Column names, made unique.
    """

    def __init__(self, url: str, label: str, options: ReadOptions, text: str | None = None) -> None:
        self.url, self.label, self.options, self._text = url, label, options, text
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_LENGTH))
        with self._open() as file:
            above = list(islice(file, options.skip_rows))
            while (line := file.readline()) and not line.strip(BLANK + BOM):
                above.append(line)
            if not line:
                rest = (
                    f" below {mention('skip_rows')} {options.skip_rows}"
                    if options.skip_rows
                    else ""
                )
                raise InputError(f"{label} is empty{rest}.")
            if "\0" in line:
                raise InputError(
                    f"{label} is not {options.encoding} text: it holds NUL bytes. "
                    f"If it is UTF-16, pass {mention('encoding')} utf-16-le or utf-16-be."
                )
            bom = BOM if line.startswith(BOM) else ""
            head = [line.removeprefix(BOM), *islice(file, HEAD_LINES)]
            titled = options.header and not options.skip_rows
            dialect = find_dialect(head, options.sep, titled=titled, label=label)
            self.sep, self.n_title_lines = dialect.sep, dialect.n_above
            title, head = head[: dialect.n_above], head[dialect.n_above :] or [""]
            n_above = len(above) + len(title)
            first = self._join_quoted(head[:1], chain(head[1:], file), n_above + 1)
        cells = next(csv.reader(first[0], delimiter=self.sep))
        check_limit(len(cells), MAX_COLUMNS, "the table has {} columns", "pass fewer at a time")
        self.preamble, self._bom = "".join([*above, bom, *title]), "" if title else bom
        self.header, self.header_line = first[0][0] if options.header else "", n_above + 1
        self._lines_above = n_above + (int(first[1][0]) if options.header else 0)
        if options.header:
            self.names = unique_names([""] * dialect.n_before + cells + [""] * dialect.n_after)
            self.header_tail = self.sep * dialect.n_after
        else:
            self.names = [
                f"V{j + 1}" for j in range(max(map(len, csv.reader(head, delimiter=self.sep))))
            ]

    @contextmanager
    def _open(self) -> Iterator[IO[str]]:
        encoding = self.options.encoding
        if self._text is not None:
            yield io.StringIO(self._text, newline="")
            return
        try:
            with open_bytes(self.url) as raw:
                yield io.TextIOWrapper(raw, encoding, newline="")
        except UnicodeError as error:
            raise InputError(
                f"{self.label} is not {encoding} text. Name its encoding, as in "
                f"{mention('encoding')} cp1252 (Western Windows) or {mention('encoding')} utf-16."
            ) from error
        except READ_FAILURES as error:
            raise InputError(f"Cannot read {self.label}: {reason(error)}.") from error

    def encoder(self) -> codecs.IncrementalEncoder:
        """Turns text back into this file's encoding."""
        return codecs.getincrementalencoder(self.options.encoding)()

    def _join_quoted(
        self, lines: list[str], following: Iterator[str], first_line: int
    ) -> tuple[list[str], np.ndarray]:
        """Group lines into records, reading on if the last is open. Also count their lines."""
        n_given = len(lines)

        def read_on() -> Iterator[str]:
            for line in following:
                lines.append(line)
                yield line

        reader = csv.reader(chain(lines[:], read_on()), delimiter=self.sep, strict=True)
        ends = [0]
        try:
            for _ in reader:
                ends.append(reader.line_num)
                if reader.line_num >= n_given:
                    break
        except csv.Error as error:
            raise InputError(
                f"{self.label}, line {first_line + ends[-1]}: a quoted cell is not closed "
                f'properly ({error}). Double any " inside it, or check {mention("sep")}.'
            ) from error
        if len(ends) <= len(lines):
            lines = ["".join(lines[ends[k] : ends[k + 1]]) for k in range(len(ends) - 1)]
        return lines, np.diff(ends)

    def blocks(self, n_characters: int) -> Iterator[Block]:
        """Read the records below the header, about `n_characters` at a time."""
        with self._open() as file:
            for _ in range(self._lines_above):
                file.readline()
            if not self.header:
                file.read(len(self._bom))
            line, ahead = self._lines_above + 1, list(islice(file, MOST_NOTES))
            while ahead and line <= (self.options.most_rows or line):
                # The last block has all the lines of a footer.
                texts = ahead + file.readlines(n_characters)
                ahead, heights = list(islice(file, MOST_NOTES)), None
                if len(ahead) < MOST_NOTES:
                    texts, ahead = texts + ahead, []
                if any('"' in text for text in texts):
                    following = chain(rest := iter(ahead), file)
                    texts, heights = self._join_quoted(texts, following, line)
                    ahead = [*rest] or list(islice(file, MOST_NOTES))
                heights = np.ones(len(texts), np.int64) if heights is None else heights
                yield self._block(texts, line + np.cumsum(heights) - heights, is_last=not ahead)
                line += int(heights.sum())

    def _block(self, texts: list[str], lines: np.ndarray, is_last: bool) -> Block:
        records, short = pa.array(texts, pa.string()), []
        is_row = pc.binary_length(pc.ascii_trim(records, BLANK)).to_numpy() > 0
        end = self._footer_start(texts) if is_last else len(texts)
        is_row[end:] = False
        try:
            cells = self._split(records.filter(is_row))
        except pa.ArrowInvalid:
            short = self._pad(texts, np.flatnonzero(is_row), lines)
            records = pa.array(texts, pa.string())
            cells = self._split(records.filter(is_row))
        footer = next(filter(None, (text.strip(BLANK + self.sep) for text in texts[end:])), "")
        return Block(self.sep, records, is_row, lines[is_row], cells, short, footer)

    def _footer_start(self, texts: list[str]) -> int:
        """Where the notes below the table begin. Most lines of them have one cell of words."""
        start, bare = len(texts), [text.rstrip(BLANK + self.sep) for text in texts[-MOST_NOTES:]]
        for back, text in enumerate(reversed(bare) if len(self.names) > 1 else (), 1):
            if len(next(csv.reader([text], delimiter=self.sep))) > 1 and not _CREDIT.match(text):
                break
            set_apart = " " in text and bare[-back - 1 : -back] == [""]
            if _CREDIT.match(text) or _REMARK.match(text) or set_apart:
                start = len(texts) - back
            elif not text and start == len(texts) - back + 1 < len(texts):
                start -= 1
        return start

    def _split(self, rows: pa.Array) -> list[pa.Array]:
        if not len(rows):
            return [rows] * len(self.names)
        whole = pa.ListArray.from_arrays([0, len(rows)], rows)
        text = pc.binary_join(whole, "")[0].as_buffer()
        table = pyarrow.csv.read_csv(
            text,
            pyarrow.csv.ReadOptions(
                column_names=self.names, use_threads=False, block_size=len(text) + 1
            ),
            pyarrow.csv.ParseOptions(delimiter=self.sep, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(self.names, pa.string())),
        )
        return [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]

    def _pad(self, texts: list[str], rows: np.ndarray, lines: np.ndarray) -> list[int]:
        """Give short rows their last separators, and return their lines. A long row is refused."""
        short, reader = [], csv.reader([texts[row] for row in rows], delimiter=self.sep)
        for row, cells in zip(rows, reader, strict=True):
            if (lacking := len(self.names) - len(cells)) < 0:
                raise InputError(
                    f"{self.label}, line {lines[row]}: {len(cells)} cells separated by "
                    f"{self.sep!r}, but the first row has {len(self.names)}. Correct the line, "
                    f"name the separator with {mention('sep')}, or pass over a title with "
                    f"{mention('skip_rows')}."
                )
            if lacking:
                body = texts[row].rstrip("\r\n")
                texts[row] = body + self.sep * lacking + texts[row][len(body) :]
                short.append(int(lines[row]))
        return short

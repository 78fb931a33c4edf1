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
from gpuimpute.io.delimited.block import TextBlock
from gpuimpute.io.delimited.dialect import (
    BLANK,
    HEAD_LINES,
    MOST_NOTES,
    count_footer_lines,
    find_dialect,
    unique_names,
)
from gpuimpute.io.limits import open_lines
from gpuimpute.io.options import ReadOptions
from gpuimpute.settings import mention
from gpuimpute.table.limits import MAX_COLUMNS, check_limit

BOM = "\ufeff"
MAX_CELL_LENGTH = 2**26


@dataclass
class CsvBlock(TextBlock):
    """Consecutive records of a CSV file.

    Attributes
    ----------
    records : string array, (n_records,)
        The text of each record with its line end. A short row has gained its last separators.
    is_row : bool array, (n_records,)
        False for blank lines, and for what lies below the table.
    """

    sep: str
    records: pa.Array
    is_row: np.ndarray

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
        # Only the records that are asked about are split into pieces.
        distinct, rows = np.unique(rows, return_inverse=True)
        records = self.records.take(np.flatnonzero(self.is_row)[distinct])
        if not pc.any(pc.match_substring(records, '"')).as_py():
            return np.zeros(len(rows), bool)
        places = np.arange(len(self.cells))[:, None] * len(self.lines) + distinct
        cells, n = pa.concat_arrays(self.cells).take(places.ravel()), len(distinct)
        split = [cells[start : start + n] for start in range(0, len(cells), n)]
        few = CsvBlock(distinct, split, self.sep, records, np.ones(n, bool))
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
        """The records without their line ends, joined again from their pieces and the fills.

        `picks` says which text stands in the place of each piece. A gap that spans several pieces,
        because it holds a quoted separator, keeps only the first.
        """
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

    Attributes
    ----------
    preamble : str
        The text above the header.
    header : list of str
        The text of the header's rows. It is empty if the file has none.
    header_tail : str
        The separator that the header lacks, if every row ends in one.
    names : list of str
        Column names, made unique.
    """

    def __init__(self, url: str, label: str, options: ReadOptions) -> None:
        self.url, self.label, self.options = url, label, options
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_LENGTH))
        self._encoding = self._exact_encoding()
        self._short_lines, self._below = list[int](), list[str]()
        with self._open() as file:
            above, line = self._skip_to_first_line(file)
            bom = BOM if line.startswith(BOM) else ""
            head = [line.removeprefix(BOM), *islice(file, HEAD_LINES)]
            may_have_title = options.header and not options.skip_rows
            dialect = find_dialect(head, options.sep, titled=may_have_title, label=label)
            self.sep, self.n_title_lines = dialect.sep, dialect.n_above
            title, head = head[: dialect.n_above], head[dialect.n_above :] or [""]
            n_above = len(above) + len(title)
            top, n_top_lines = self._first_records(chain(head, file), n_above + 1)
        cells = next(csv.reader(top[:1], delimiter=self.sep))
        check_limit(len(cells), MAX_COLUMNS, "the table has {} columns", "pass fewer at a time")
        self.preamble, self._bom = "".join([*above, bom, *title]), "" if title else bom
        self.header = top if options.header else []
        self._lines_above = n_above + (n_top_lines if options.header else 0)
        if options.header:
            self.names = unique_names([""] * dialect.n_before + cells + [""] * dialect.n_after)
            self.header_tail = self.sep * dialect.n_after
        else:
            width = max(map(len, csv.reader(head, delimiter=self.sep)))
            self.names = [f"V{position + 1}" for position in range(width)]

    def _exact_encoding(self) -> str:
        """An encoding that keeps the file's byte order, and reads its mark as a character."""
        encoding = codecs.lookup(self.options.encoding).name
        if encoding not in ("utf-16", "utf-32"):
            return encoding.removesuffix("-sig")
        with open_bytes(self.url) as raw:
            start = raw.read(4)
        ordered = (f"{encoding}-{order}" for order in ("le", "be"))
        return next((each for each in ordered if start.startswith(BOM.encode(each))), encoding)

    def _skip_to_first_line(self, file: IO[str]) -> tuple[list[str], str]:
        """The lines that are skipped or blank, and the first line after them."""
        options = self.options
        above = list(islice(file, options.skip_rows))
        while (line := file.readline()) and not line.strip(BLANK + BOM):
            above.append(line)
        if not line:
            where = f" below {mention('skip_rows', options.skip_rows)}" if options.skip_rows else ""
            raise InputError(f"{self.label} is empty{where}.")
        if "\0" in line:
            raise InputError(
                f"{self.label} is not {options.encoding} text: it holds NUL bytes. "
                f"If it is UTF-16, pass {mention('encoding')} utf-16-le or utf-16-be."
            )
        return above, line

    def _first_records(self, lines: Iterator[str], first_line: int) -> tuple[list[str], int]:
        """Read as many records as the header has rows, and count the lines that they take.

        A quoted cell may span lines. `first_line` is the number of the next line, for messages.
        """
        records, n_lines = list[str](), 0
        for line in islice(lines, self.options.header_rows):
            (record,), heights = self._join_quoted([line], lines, first_line + n_lines)
            records.append(record)
            n_lines += int(heights[0])
        return records, n_lines

    @contextmanager
    def _open(self) -> Iterator[IO[str]]:
        try:
            with open_lines(self.url, self.label) as raw:
                yield io.TextIOWrapper(raw, self._encoding, newline="")
        except UnicodeError as error:
            flag = mention("encoding")
            raise InputError(
                f"{self.label} is not {self.options.encoding} text. Name its encoding, as in "
                f"{flag} cp1252 (Western Windows) or {flag} utf-16."
            ) from error
        except READ_FAILURES as error:
            raise InputError(f"Cannot read {self.label}: {reason(error)}.") from error

    def encoder(self) -> codecs.IncrementalEncoder:
        """Turns text back into this file's encoding."""
        return codecs.getincrementalencoder(self._encoding)()

    def doubts(self) -> Iterator[str]:
        if self._short_lines:
            yield (
                f"{len(self._short_lines):,} row(s) of {self.label} end early, first at line "
                f"{self._short_lines[0]}. Their last cells are read as gaps."
            )
        if notes := [text for text in map(self._content, self._below) if text]:
            kind = "totals" if re.match(self._total_pattern, notes[0] + self.sep) else "notes"
            yield f"The {kind} below the table, from {notes[0][:60]!r}, are not read as rows."
        elif n_empty := sum(self.sep in text for text in self._below):
            yield f"The {n_empty:,} empty row(s) at the end of {self.label} are not filled."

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

    def blocks(self, n_characters: int) -> Iterator[CsvBlock]:
        """Read the records below the header, about `n_characters` at a time."""
        self._short_lines, self._n_totals = [], 0
        with self._open() as file:
            for _ in range(self._lines_above):
                file.readline()
            if not self.header:
                file.read(len(self._bom))
            line, (ahead, _) = self._lines_above + 1, self._look_ahead(file)
            while ahead and line <= (self.options.most_rows or line):
                texts = ahead + file.readlines(n_characters)
                ahead, is_end = self._look_ahead(file)
                if is_end:
                    texts, ahead = texts + ahead, []
                heights = np.ones(len(texts), np.int64)
                if any('"' in text for text in texts):
                    unread = iter(ahead)
                    texts, heights = self._join_quoted(texts, chain(unread, file), line)
                    ahead = list(unread) or self._look_ahead(file)[0]
                yield self._block(texts, line + np.cumsum(heights) - heights, is_last=not ahead)
                line += int(heights.sum())

    def _look_ahead(self, file: IO[str]) -> tuple[list[str], bool]:
        """Read enough lines that the last block holds a whole footer. Say if the file has ended."""
        lines, n_with_content = [], 0
        for line in file:
            lines.append(line)
            n_with_content += bool(self._content(line))
            if n_with_content > MOST_NOTES:
                return lines, False
        return lines, True

    def _content(self, record: str) -> str:
        """A record without its last separators. A row of empty cells has no content."""
        content = record.rstrip(BLANK + self.sep)
        if len(self.names) > 1 and not content.strip(BLANK + self.sep + '"'):
            is_empty = all(cell.strip(BLANK) in ("", '""') for cell in content.split(self.sep))
            return "" if is_empty else content
        return content

    def _block(self, texts: list[str], lines: np.ndarray, is_last: bool) -> CsvBlock:
        records = pa.array(texts, pa.string())
        is_row = pc.binary_length(pc.ascii_trim(records, BLANK)).to_numpy() > 0
        self._n_totals += pc.match_substring_regex(records, self._total_pattern).true_count
        if is_last:
            end = self._end_of_table(texts)
            is_row[end:], self._below = False, texts[end:]
        try:
            cells = self._split(records.filter(is_row))
        except pa.ArrowInvalid:
            self._short_lines += self._pad(texts, np.flatnonzero(is_row), lines)
            records = pa.array(texts, pa.string())
            cells = self._split(records.filter(is_row))
        return CsvBlock(lines[is_row], cells, self.sep, records, is_row)

    def _end_of_table(self, texts: list[str]) -> int:
        """How many of the last block's records come before its totals, notes and empty rows."""

        def without_empty_rows(end: int) -> int:
            while end and not self._content(texts[end - 1]):
                end -= 1
            return end

        end = without_empty_rows(len(texts))
        if len(self.names) > 1:
            last = [self._content(text) for text in texts[max(end - MOST_NOTES - 1, 0) : end]]
            end -= count_footer_lines(last, self.sep)
        end = without_empty_rows(end)
        # A label that also occurs higher up is a level, as in Male, Female and Total.
        if end and self._n_totals == 1 and re.match(self._total_pattern, texts[end - 1]):
            end = without_empty_rows(end - 1)
        return end

    @property
    def _total_pattern(self) -> str:
        """A record whose first cell with content calls it a total, and that has further cells."""
        sep = f"\\x{ord(self.sep):02x}"
        return f'(?i)^{sep}*"?(grand )?totals? ?:?"? ?{sep}'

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

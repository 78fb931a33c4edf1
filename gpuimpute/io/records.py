"""A CSV file as blocks of records that keep their text, so that it can be written back as typed."""

import codecs
import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpuimpute.errors import InputError
from gpuimpute.io.access import READ_FAILURES, open_bytes, reason
from gpuimpute.io.options import ReadOptions
from gpuimpute.settings import mention

SEPARATORS = ",;\t|"
BOM = "\ufeff"
BLANK = " \r\n\x1a"
MAX_CELL_LENGTH = 2**26
SNIFFED_CHARACTERS = 8192


@dataclass
class Block:
    """Consecutive records of a CSV file.

    Attributes
    ----------
    records : string array, (n_records,)
        The text of each record with its line end, blank lines included.
    is_row : bool array, (n_records,)
        False for blank lines.
    lines : int array, (n_rows,)
        The line of the file on which each row starts, from 1.
    cells : list of string arrays, (n_rows,) each
        The columns, without their quotes.
    """

    sep: str
    records: pa.Array
    is_row: np.ndarray
    lines: np.ndarray
    cells: list[pa.Array]

    @cached_property
    def _bodies(self) -> pa.Array:
        return pc.ascii_rtrim(self.records, "\r\n")

    @cached_property
    def _pieces(self) -> pa.ListArray:
        return pc.split_pattern(self._bodies, self.sep)

    def _first_pieces(self) -> Iterator[np.ndarray]:
        """For each column, where its cells start among the pieces between separators.

        A quoted cell that holds k separators spans k + 1 pieces, so no second parser is needed.
        """
        offsets = self._pieces.offsets.to_numpy()
        starts = offsets[:-1][self.is_row].astype(np.int64)
        spanning = (np.diff(offsets)[self.is_row] > len(self.cells)).any()
        for cells in self.cells:
            yield starts
            starts = starts + 1
            if spanning:
                starts += pc.count_substring(cells, self.sep).to_numpy()

    def is_quoted(self, row: int, column: int) -> bool:
        """Whether a cell is typed in quotes that it does not need."""
        record = self.records[int(np.flatnonzero(self.is_row)[row])].as_py()
        if (
            '"' not in record
            or quote(self.cells[column][row : row + 1], self.sep)[0] != (self.cells[column][row])
        ):
            return False
        start = next(islice(self._first_pieces(), column, None))[row]
        return bool(self._pieces.values[int(start)].as_py().startswith('"'))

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
        texts = [self._pieces.values]
        picks = np.arange(len(texts[0]))
        end = len(picks)
        for column, starts in enumerate(self._first_pieces()):
            if column in fills:
                rows, text = fills[column]
                picks[starts[rows]] = np.arange(end, end + len(rows))
                texts.append(text)
                end += len(rows)
        pieces = pa.ListArray.from_arrays(self._pieces.offsets, pa.concat_arrays(texts).take(picks))
        return pc.binary_join(pieces, self.sep)


def quote(texts: pa.Array, sep: str, always: bool = False) -> pa.Array:
    """Put cells in quotes: all of them, or those that would break a record."""
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(texts, '"', '""'), '"', "")
    if always:
        return quoted
    return pc.if_else(pc.match_substring_regex(texts, f'["\\r\\n\\x{ord(sep):02x}]'), quoted, texts)


class CsvFile:
    """The dialect and header of a CSV file, which can then be read any number of times.

    Attributes
    ----------
    preamble, header : str
        The text above the header, and the header's own (empty if the file has none).
    names : list of str
        Column names, made unique.
    """

    def __init__(self, url: str, label: str, options: ReadOptions) -> None:
        self.url, self.label, self.options = url, label, options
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
            self._bom = BOM if line.startswith(BOM) else ""
            head = [line.removeprefix(BOM), *file.readlines(SNIFFED_CHARACTERS)]
            self.sep = options.sep or self._sniff(head)
            first = self._join_quoted(head[:1], chain(head[1:], file), len(above) + 1)
        cells = next(csv.reader(first[0], delimiter=self.sep))
        self.preamble = "".join(above) + self._bom
        self.header = first[0][0] if options.header else ""
        self._lines_above = len(above) + (int(first[1][0]) if options.header else 0)
        self.names = (
            self._name(cells) if options.header else [f"V{j + 1}" for j in range(len(cells))]
        )

    @contextmanager
    def _open(self) -> Iterator[io.TextIOWrapper]:
        encoding = self.options.encoding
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

    def _sniff(self, head: list[str]) -> str:
        offered = [sep for sep in SEPARATORS if sep in head[0]]
        if len(offered) == 1:
            return offered[0]
        sample = "".join(line.rstrip("\r\n") + "\n" for line in head[:20] if line.strip(BLANK))
        if not offered:
            # One column, or a title: then the rows' separator exposes it as too short a header.
            return max(SEPARATORS.replace(self.options.decimal, ""), key=sample.count)
        fitting = [sep for sep in offered if _sniffer_accepts(sample, sep)]
        if len(fitting) != 1:
            raise InputError(
                f"{self.label}: the separator could be {' or '.join(map(repr, offered))}. "
                f"Name it with {mention('sep')}, or pass over a title with {mention('skip_rows')}."
            )
        return fitting[0]

    def _name(self, cells: list[str]) -> list[str]:
        cells = [cell.strip() for cell in cells]
        if len(cells) > 2 and not any(cells[1:]):
            raise InputError(
                f"{self.label}: line {self._lines_above} ({cells[0]!r}) looks like a title, not a "
                f"header. Pass {mention('skip_rows')} with the number of lines above the header."
            )
        names: dict[str, None] = {}
        for position, cell in enumerate(cells):
            name, copies = cell or f"Unnamed: {position}", 0
            while name in names or (copies and name in cells):
                copies += 1
                name = f"{cell}.{copies}"
            names[name] = None
        return list(names)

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
            line = self._lines_above + 1
            while texts := file.readlines(n_characters):
                heights = np.ones(len(texts), np.int64)
                if any('"' in text for text in texts):
                    texts, heights = self._join_quoted(texts, file, line)
                records = pa.array(texts, pa.string())
                is_row = pc.binary_length(pc.ascii_trim(records, BLANK)).to_numpy() > 0
                lines = (line + np.cumsum(heights) - heights)[is_row]
                line += int(heights.sum())
                cells = self._split(records.filter(is_row), lines)
                yield Block(self.sep, records, is_row, lines, cells)

    def _split(self, rows: pa.Array, lines: np.ndarray) -> list[pa.Array]:
        if not len(rows):
            return [rows] * len(self.names)
        whole = pa.ListArray.from_arrays([0, len(rows)], rows)
        text = pc.binary_join(whole, "")[0].as_buffer()
        try:
            table = pyarrow.csv.read_csv(
                text,
                pyarrow.csv.ReadOptions(
                    column_names=self.names, use_threads=False, block_size=len(text) + 1
                ),
                pyarrow.csv.ParseOptions(delimiter=self.sep, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(self.names, pa.string())),
            )
        except pa.ArrowInvalid as error:
            raise self._ragged(rows, lines) or InputError(f"{self.label}: {error}") from error
        return [column.combine_chunks() for column in table.columns]

    def _ragged(self, rows: pa.Array, lines: np.ndarray) -> InputError | None:
        reader = csv.reader(rows.to_pylist(), delimiter=self.sep)
        for line, cells in zip(lines, reader, strict=True):
            if len(cells) != len(self.names):
                return InputError(
                    f"{self.label}, line {line}: {len(cells)} cell(s) separated by {self.sep!r}, "
                    f"but the first row has {len(self.names)}. Correct the line, name the "
                    f"separator with {mention('sep')}, or pass over a title with "
                    f"{mention('skip_rows')}."
                )
        return None


def _sniffer_accepts(sample: str, sep: str) -> bool:
    try:
        return csv.Sniffer().sniff(sample, sep).delimiter == sep
    except csv.Error:
        return False

"""Turn a table of text into typed columns. CSV files and sheets are both read in this way."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuimpute.errors import InputError
from gpuimpute.io.base import CHUNK_BYTES, Chunk, Expected, Reader, changed_rows, locate
from gpuimpute.io.delimited import inference
from gpuimpute.io.delimited.block import TextBlock, TextSource
from gpuimpute.io.delimited.forms import are_markers
from gpuimpute.io.delimited.profile import Profile
from gpuimpute.io.delimited.records import CsvFile
from gpuimpute.io.options import DEFAULT_MARKERS, ReadOptions
from gpuimpute.io.styles import Style, styled_schema
from gpuimpute.progress import logger, warn_caller
from gpuimpute.settings import mention

_BYTES_PER_CHARACTER = 4  # A cell of two characters becomes a value of eight bytes.


class TextReader(Reader):
    """Opening a table reads it through once, to type each column from all its cells.

    A column of numbers or dates may also hold words that a rule keeps, such as "never". It is then
    given as text, in which each value has its plain spelling: 1200.5 for ``$1,200.50``.

    Attributes
    ----------
    styles : list of Style
    quoted : (p,) bool array
        The columns whose cells are typed in quotes that they do not need.
    kept_words : dict
        Those words, by the position of each column of numbers or dates that may hold some.
    """

    def __init__(
        self, source: TextSource, label: str, options: ReadOptions, expected: Expected
    ) -> None:
        self.source, self.label, self.options = source, label, options
        names = source.names
        locate(names, options.categorical, "categorical")
        profile, last = Profile(names, options, expected), None
        for block in source.blocks(CHUNK_BYTES // _BYTES_PER_CHARACTER):
            if profile.n_rows:
                logger.info("Read %s rows of %s", f"{profile.n_rows:,}", label)
            profile.add(block)
            last = block if len(block.lines) else last
        if last is None:
            raise InputError(f"{label} has a header but no rows.")
        self.n_rows, self.quoted = profile.n_rows, profile.quoted
        self.styles = inference.infer_styles(profile, source.sep, expected)
        self.kept_words = {
            position: options.kept_words(name)
            for position, name in enumerate(names)
            if profile.has_kept_words[position] and self.styles[position].kind != "text"
        }
        self.schema = styled_schema(names, self.styles, as_text=self.kept_words)
        self._settle_markers(profile)
        for doubt in (*source.doubts(), *self._doubts(last)):
            warn_caller(doubt)

    def _settle_markers(self, profile: Profile) -> None:
        keeps_na = inference.columns_where_na_is_a_value(profile, self.styles)
        self.markers, self._markers_met = Counter(), {}
        # Columns that read alike are converted together, or a wide file would take minutes.
        self._alike: dict[tuple[Style, tuple[str, ...]], list[int]] = defaultdict(list)
        for position, (name, style) in enumerate(zip(profile.names, self.styles, strict=True)):
            markers, met = self.options.markers(name), profile.markers[position]
            if position in keeps_na:
                markers = tuple(marker for marker in markers if marker != "NA")
                del met["NA"]
            self._markers_met[name] = met
            self.markers.update(met)
            reading = style if style.precision else replace(style, decimals=None, padding=0)
            self._alike[reading, (*markers, *self.kept_words.get(position, ()))].append(position)
        inference.warn_of_unmet_markers(self.markers, profile)

    def _doubts(self, last: TextBlock) -> Iterator[str]:
        """What was read in one way, but may have been meant in another."""
        label, names, options = self.label, self.source.names, self.options
        kinds = [style.kind for style in self.styles]
        first, *others = (cells[-1].as_py().strip() for cells in last.cells)
        if first.strip(" :").lower() in ("total", "totals", "grand total"):
            yield f"The last row of {label} is named {first!r}. Remove it if it holds sums."
        elif first and len(others) > 1 and not any(others) and kinds[0] == "text":
            yield f"The last row of {label} has only {first[:60]!r}. Remove it if it is a note."
        is_one_word = options.header and names[0].isalnum()  # It then holds no separator at all.
        if not (options.sep or is_one_word) and kinds == ["text"]:
            yield f"{label} was read as one column of text. If it has more, pass {mention('sep')}."
        numeric = [n for n, kind in zip(names, kinds, strict=True) if kind in ("integer", "number")]
        if options.header and numeric and all(map(looks_numeric, numeric)):
            yield (
                f"The first row of {label} was taken as the header, though it holds numbers "
                f"such as {numeric[0]}. If it is data, pass {mention('header', False)}."
            )

    def markers_in(self, name: str) -> Collection[str]:
        return self._markers_met[name]

    def chunks(self, n_bytes: int = CHUNK_BYTES) -> Iterator[Chunk]:
        for block in self.source.blocks(max(n_bytes // _BYTES_PER_CHARACTER, 1)):
            yield Chunk(self._convert(block), block)

    def _convert(self, block: TextBlock) -> pa.Table:
        columns, n_rows = list(block.cells), len(block.lines)
        for (style, markers), positions in self._alike.items():
            cells = pc.utf8_trim_whitespace(pa.concat_arrays([columns[j] for j in positions]))
            cells = pc.if_else(are_markers(cells, markers, self.options.decimal_mark), None, cells)
            try:
                values = style.parse(cells)
            except pa.ArrowInvalid as error:
                raise InputError(f"{self.label}: {error}") from error
            for k, position in enumerate(positions):
                columns[position] = values.slice(k * n_rows, n_rows)
        for position, words in self.kept_words.items():
            cells = pc.utf8_trim_whitespace(block.cells[position])
            is_kept = pc.is_in(cells, pa.array(words))
            columns[position] = pc.if_else(is_kept, cells, columns[position].cast(pa.string()))
        return pa.Table.from_arrays(columns, schema=self.schema)

    def spell(self, position: int, fills: pa.ChunkedArray) -> pa.Array:
        """Fills of one column, spelled as its observed cells are."""
        style, values = self.styles[position], fills.combine_chunks()
        if position in self.kept_words:
            values = values.cast(style.type if style.kind == "time" else pa.float64())
        return style.format(values)

    def read_back_as_gaps(
        self, position: int, before: pa.ChunkedArray, after: pa.ChunkedArray
    ) -> np.ndarray | None:
        markers = self.options.listed(self.schema.field(position).name) or ()
        if set(markers) <= set(DEFAULT_MARKERS) or not len(rows := changed_rows(before, after)):
            return None
        found, texts = np.zeros(len(after), bool), self.spell(position, after.take(rows))
        found[rows] = are_markers(texts, markers, self.options.decimal_mark)
        return found


class CsvReader(TextReader):
    """A CSV file."""

    def __init__(self, url: str, label: str, options: ReadOptions, expected: Expected) -> None:
        self.file = file = CsvFile(url, label, options)
        if file.n_title_lines and all(map(looks_numeric, file.names)):
            raise InputError(
                f"{label}: line {file.n_title_lines + 1} has more cells than the line above, and "
                f"holds numbers. If the file has one column with decimal commas, pass "
                f"{mention('sep', ';')}. Otherwise pass over the title with {mention('skip_rows')}."
            )
        super().__init__(file, label, options, expected)


def looks_numeric(name: str) -> bool:
    return name.lstrip("-").replace(".", "").replace(",", "").isdigit()

"""Read a Stata, SPSS or SAS file as a table, and turn values back into what such a file stores.

pyreadstat gives the stored values. From those, a missing code becomes a gap, a number with a
format for times becomes a time, and a column with value labels becomes a category.
"""

from __future__ import annotations

import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from gpuimpute.errors import InputError
from gpuimpute.io.base import CHUNK_BYTES, Chunk, Expected, Reader, import_extra
from gpuimpute.io.limits import read_whole
from gpuimpute.io.options import ReadOptions
from gpuimpute.io.styles import Style
from gpuimpute.table.parsing import comparable

# With more values than this, a column with labels for only some of them is a quantity.
MOST_CODES = 30
LARGEST_EXACT_INTEGER = 2**53
_SECOND, _DAY = 10**6, 86_400 * 10**6  # Both are in microseconds.


@dataclass(frozen=True)
class Program:
    """How one statistics program stores times.

    Attributes
    ----------
    name : str
    suffix : str
        What pyreadstat calls its files, as in ``read_dta``.
    epoch : str
        The day from which dates are counted.
    date_unit, time_unit : int
        The microseconds in one count of a date, and in one count of any other time.
    formats : dict
        For each kind of time, a pattern for the display formats that mark it. The first wins.
    """

    name: str
    suffix: str
    epoch: str
    date_unit: int
    time_unit: int
    formats: dict[str, str]

    def time_kind(self, display_format: str | None) -> str | None:
        patterns = self.formats.items()
        return next((kind for kind, p in patterns if re.fullmatch(p, display_format or "")), None)

    def to_times(self, counts: np.ndarray, kind: str) -> pa.Array:
        """Read stored counts, which are NaN at the gaps."""
        gaps = np.isnan(counts)
        unit = self.date_unit if kind == "date" else self.time_unit
        # The whole part is scaled as an integer, since the product can be too long for a float.
        fractions, wholes = np.modf(np.where(gaps, 0, counts))
        ticks = wholes.astype(np.int64) * unit + np.rint(fractions * unit).astype(np.int64)
        if kind == "date":
            days = (ticks + self._epoch_ticks) // _DAY
            return pa.array(days.astype(np.int32), pa.date32(), mask=gaps)
        if kind == "datetime":
            return pa.array(ticks + self._epoch_ticks, pa.timestamp("us"), mask=gaps)
        is_clock = kind == "clock" and ((ticks >= 0) & (ticks < _DAY)).all()
        return pa.array(ticks, pa.time64("us") if is_clock else pa.duration("us"), mask=gaps)

    def to_counts(self, times: pa.ChunkedArray) -> np.ndarray:
        """The inverse of `to_times`."""
        types, dtype = pa.types, times.type
        if types.is_date(dtype) or types.is_timestamp(dtype):
            wanted, start = pa.timestamp("us", getattr(dtype, "tz", None)), self._epoch_ticks
        else:
            wanted, start = pa.time64("us") if types.is_time(dtype) else pa.duration("us"), 0
        ticks = times.cast(wanted, safe=False).cast(pa.int64()).fill_null(0).to_numpy() - start
        unit = self.date_unit if types.is_date(dtype) else self.time_unit
        wholes, rest = np.divmod(ticks, unit)
        return np.where(np.asarray(times.is_null()), np.nan, wholes + rest / unit)

    @property
    def _epoch_ticks(self) -> int:
        return int(np.datetime64(self.epoch, "us").astype(np.int64))


_SAS_FORMATS = {
    "datetime": r"(DATETIME|DATEAMPM|MDYAMPM|(E|B|IS)8601D[TN])[\d.]*",
    "date": r"(DATE|WEEKDATE|WORDDATE|(DDMMYY|MMDDYY|YYMMDD)[BCDNPS]?|(E|B|IS)8601DA)[\d.]*",
    "clock": r"(TIME|HHMM|TOD|TIMEAMPM|(E|B|IS)8601TM)[\d.]*",
}
_STATA_FORMATS = {
    "clock": r"%-?t[cC](HH|Hh|hh):MM(:SS(\.s+)?)?",
    "datetime": r"%-?t[cC].*",
    "date": r"%-?t?d.*",
}
_SPSS_FORMATS = {
    "datetime": r"(DATETIME|YMDHMS)[\d.]*",
    "date": r"[AEJS]?DATE[\d.]*",
    "clock": r"TIME[\d.]*",
    "duration": r"[DM]TIME[\d.]*",
}
STATA = Program("Stata", "dta", "1960-01-01", _DAY, _SECOND // 1000, _STATA_FORMATS)
SPSS = Program("SPSS", "sav", "1582-10-14", _SECOND, _SECOND, _SPSS_FORMATS)
SAS = Program("SAS", "sas7bdat", "1960-01-01", _DAY, _SECOND, _SAS_FORMATS)
SAS_TRANSPORT = Program("SAS", "xport", "1960-01-01", _DAY, _SECOND, _SAS_FORMATS)


class LabelledReader(Reader):
    """The whole file, in memory.

    Attributes
    ----------
    content : bytes
        The file itself, which a writer of the same format patches.
    raw : DataFrame
        The values as they are stored, with the codes of gaps, and with times as numbers.
    meta : object
        pyreadstat's account of the labels and formats.
    codes : dict
        For each column that is a category by its value labels, the stored value of each level.
    """

    def __init__(
        self, program: Program, url: str, label: str, options: ReadOptions, expected: Expected
    ) -> None:
        self.program, self.label, self.options, self.markers = program, label, options, Counter()
        self.content = read_whole(url, label)
        self.raw, self.meta = self._read_stored()
        self.value_labels = self.meta.variable_value_labels
        self.codes: dict[str, dict[str, Any]] = {}
        self._markers: dict[str, Counter[str]] = {}
        self._locked: dict[int, np.ndarray] = {}
        fitted = expected or {}
        self.table = pa.table({name: self._column(name, fitted.get(name)) for name in self.raw})
        self.schema, self.n_rows = self.table.schema, len(self.table)

    def _read_stored(self) -> tuple[pd.DataFrame, Any]:
        library = import_extra("pyreadstat", self.program.name)
        how: dict[str, Any] = {"disable_datetime_conversion": True}
        if self.program is not SAS_TRANSPORT:
            how["user_missing"] = True
        if self.options.encoding != "utf-8":  # These files name their own, except for old ones.
            how["encoding"] = self.options.encoding
        try:
            read = getattr(library, f"read_{self.program.suffix}")
            return tuple(read(io.BytesIO(self.content), **how))
        except (library.ReadstatError, library.PyreadstatError, ValueError, OverflowError) as error:
            raise InputError(f"Cannot read {self.label} as {self.program.name}: {error}") from error

    def is_text(self, name: str) -> bool:
        return bool(self.meta.readstat_variable_types[name] == "string")

    def are_missing_codes(self, name: str, stored: pd.Series) -> pd.Series:
        """Which stored values the file declares to be gaps: Stata's ``.a``, or SPSS's ranges."""
        found = stored.isin(self.meta.missing_user_values.get(name, ()))
        for span in self.meta.missing_ranges.get(name, ()):
            low, high = span["lo"], span["hi"]
            found |= stored == low if low == high else stored.between(low, high)
        return found

    def _column(self, name: str, fitted: Style | None) -> pa.Array:
        stored = self.raw[name]
        is_code = self.are_missing_codes(name, stored)
        if (is_kept := is_code & self._are_kept(name, stored)).any():
            if name in self.meta.missing_ranges:
                is_code &= ~is_kept
            else:  # Stata's .a has no number by which a table could hold it, so it stays a gap.
                self._locked[self.raw.columns.get_loc(name)] = is_kept.to_numpy()
        self._markers[name] = Counter(map(spell_code, stored[is_code]))
        self.markers.update(self._markers[name])
        if self.is_text(name):
            values = stored.mask(is_code | (stored == ""))
        else:
            values = stored.mask(is_code).astype(np.float64)
        fitted_on_numbers = fitted is not None and fitted.kind in ("integer", "number")
        time_kind = self.program.time_kind(self.meta.original_variable_types.get(name))
        if time_kind and not (self.is_text(name) or fitted_on_numbers):
            return self.program.to_times(values.to_numpy(), time_kind)
        distinct = values.dropna().unique()
        fitted_on_labels = fitted is not None and fitted.kind == "text"
        if name in self.value_labels and (fitted_on_labels or self._is_category(name, distinct)):
            self.codes[name] = _levels(sorted(distinct), self.value_labels[name])
            if not self._is_wanted_as_codes(name, fitted):
                return _as_category(values, self.codes[name])
        if self.is_text(name):
            return pa.array(values, pa.string(), from_pandas=True)
        column = pa.array(values, from_pandas=True)
        # SPSS and SAS have no integers, so whole numbers are recognised by their values.
        is_whole = (distinct == np.rint(distinct)) & (np.abs(distinct) <= LARGEST_EXACT_INTEGER)
        return column.cast(pa.int64()) if len(distinct) and is_whole.all() else column

    def _are_kept(self, name: str, stored: pd.Series) -> pd.Series:
        """Which stored values a `keep` rule names, by code or by label."""
        if not (kept := set(map(comparable, self.options.kept(name)))):
            return pd.Series(False, stored.index)
        labels = self.value_labels.get(name, {})
        names = {
            code: (code, f".{code}", labels.get(code, code)) for code in stored.dropna().unique()
        }
        return stored.isin(
            [code for code, own in names.items() if kept & set(map(comparable, own))]
        )

    def _is_wanted_as_codes(self, name: str, fitted: Style | None) -> bool:
        if fitted is None:
            return bool({name, "*"} & set(self.options.as_codes))
        # The codes of a text are text too. A model that was fitted on them has a rule for it.
        return fitted.kind != "text" or (self.is_text(name) and name in self.options.texts)

    def _is_category(self, name: str, distinct: np.ndarray) -> bool:
        """Codes that a rule sets aside do not count: a label for 99 alone makes no category."""
        labels = self.value_labels[name]
        if {name, "*"} & set(self.options.quantities):
            return False
        listed = [*(self.options.listed(name) or ()), *self.options.kept(name)]
        set_aside = set(map(comparable, listed))
        codes = [
            code
            for code in distinct.tolist()
            if set_aside.isdisjoint([comparable(code), comparable(labels.get(code, code))])
        ]
        n_labelled = sum(code in labels for code in codes)
        return n_labelled > 0 and (n_labelled == len(codes) or len(codes) <= MOST_CODES)

    def markers_in(self, name: str) -> Collection[str]:
        return [
            *self._markers[name],
            *(f".{code}" for code in self._markers[name] if code.isalpha()),
        ]

    def labels_of_codes(self) -> Mapping[str, Mapping[Any, str]]:
        named = set(self.options.as_codes)
        return {
            name: {_whole(code): label for code, label in labels.items()}
            for name, labels in self.value_labels.items()
            if {name, "*"} & named and not self._is_read_as_labels(name)
        }

    def is_category(self, name: str) -> bool:
        return name in self.codes

    def _is_read_as_labels(self, name: str) -> bool:
        return bool(pa.types.is_dictionary(self.schema.field(name).type))

    def chunks(self, n_bytes: int = CHUNK_BYTES) -> Iterator[Chunk]:
        step = max(n_bytes // (8 * len(self.schema)), 1)
        for start in range(0, self.n_rows, step):
            rows = slice(start, start + step)
            yield Chunk(
                self.table[rows], locked={at: own[rows] for at, own in self._locked.items()}
            )

    def to_stored(self, name: str, values: pa.ChunkedArray) -> pd.Series:
        """A column's values as this file stores them: labels as codes, and times as counts."""
        if pa.types.is_temporal(values.type):
            return pd.Series(self.program.to_counts(values))
        series = values.to_pandas()
        if self._is_read_as_labels(name):
            # A stored model may fill a level that has a label in this file, but no row.
            codes = {label: code for code, label in self.value_labels[name].items()}
            codes |= self.codes[name]
            if strangers := set(series.dropna()) - set(codes):
                raise InputError(
                    f"Column {name!r} of {self.label} has no code for the fill "
                    f"{min(strangers)!r}. Give it a value label, or write CSV or Parquet."
                )
            series = series.astype(object).map(codes)
        return series.astype(object) if self.is_text(name) else pd.to_numeric(series).astype(float)

    def read_back_as_gaps(
        self, position: int, before: pa.ChunkedArray, after: pa.ChunkedArray
    ) -> np.ndarray | None:
        name = self.schema.field(position).name
        if name not in self.meta.missing_ranges or pa.types.is_dictionary(after.type):
            return None
        return self.are_missing_codes(name, self.to_stored(name, after)).to_numpy()

    def with_labels(self, table: pa.Table) -> pa.Table:
        for position, name in enumerate(table.column_names):
            if name in self.codes and not self._is_read_as_labels(name):
                codes = table[position].to_pandas()
                known = sorted({*self.codes[name].values(), *codes.dropna()})
                labels = _as_category(codes, _levels(known, self.value_labels[name]))
                table = table.set_column(position, name, labels)
        return table


def _as_category(codes: pd.Series, levels: Mapping[str, Any]) -> pa.DictionaryArray:
    indices = pd.Index(list(levels.values())).get_indexer(codes)
    gaps = codes.isna().to_numpy()
    return pa.DictionaryArray.from_arrays(
        pa.array(indices, pa.int32(), mask=gaps), pa.array(list(levels), pa.string())
    )


def _levels(codes: list[Any], labels: Any) -> dict[str, Any]:
    """Name each code by its label. Codes that share a label are told apart by their number."""
    names = [labels.get(code) or spell_code(code) for code in codes]
    n_uses = Counter(names)
    return {
        name if n_uses[name] == 1 else f"{name} ({spell_code(code)})": code
        for name, code in zip(names, codes, strict=True)
    }


def _whole(code: Any) -> Any:
    return int(code) if isinstance(code, float) and code.is_integer() else code


def spell_code(code: Any) -> str:
    return code if isinstance(code, str) else f"{code:.15g}"

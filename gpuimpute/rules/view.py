"""A table as its rules read it: codes are gaps, and text or digits may be numbers or times."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from gpuimpute.errors import InputError
from gpuimpute.rules.rule import ColumnRule
from gpuimpute.rules.written import naming
from gpuimpute.table import Table
from gpuimpute.table.base import LABELS, NUMBERS, TIMES, Cells, Change, portable
from gpuimpute.table.inference import first_row
from gpuimpute.table.parsing import ISO_8601, as_number, format_like, has_date, parse_times

_TICK = 1000  # nanoseconds: times are read to the microsecond


class RuledTable(Table):
    """`read` hides the `keep` codes along with the gaps; `missing` gives only the gaps.

    `left` marks gaps that `write` is to leave empty. Both mappings are by position.
    """

    def __init__(
        self, table: Table, rules: Mapping[int, ColumnRule], left: Mapping[int, Any] | None = None
    ) -> None:
        super().__init__(table.native, (table.n_rows, table.n_columns), table.names)
        self.table, self.rules, self.left, self.xp = table, rules, left or {}, table.xp

    def read(self, position: int) -> Cells:
        cells, rule = self.table.read(position), self.rules.get(position)
        if rule is None or cells.kind == "unsupported":
            return cells
        if codes := (rule.missing or ()) + rule.keep:
            cells = replace(cells, missing=cells.missing | holds(cells, codes, self.xp))
        if _reads_times(cells, rule):
            with naming(rule.name, "format", rule.format):
                return self._times(cells, str(rule.format))
        if _reads_numbers(cells, rule):
            with naming(rule.name, "type", rule.type):
                return self._numbers(cells)
        return cells

    def missing(self, position: int) -> Any:
        rule = self.rules.get(position)
        if rule is None or not rule.missing:
            return self.table.missing(position)
        cells = self.table.read(position)
        return cells.missing | holds(cells, rule.missing, self.xp)

    def kept(self, position: int) -> dict[Any, Any]:
        """The rows that hold each of the column's kept codes."""
        if not (codes := self.rules[position].keep if position in self.rules else ()):
            return {}
        cells = self.table.read(position)
        return {code: holds(cells, [code], self.xp) for code in codes}

    def _distinct(self, cells: Cells) -> tuple[list[Any], Any]:
        """The values of a column, and each row's index among them."""
        values = self.xp.where(cells.missing, 0, cells.values)
        if cells.kind in LABELS:
            return [portable(label) for label in cells.label_list()] or [None], values
        distinct, indices = self.xp.unique(values, return_inverse=True)
        return self.table.to_host(distinct).tolist(), indices

    def _refuse(self, bad: np.ndarray, labels: list[Any], indices: Any, cells: Cells) -> None:
        if (rows := self.xp.asarray(bad)[indices] & ~cells.missing).any():
            row = first_row(self, rows)
            raise InputError(
                f"{labels[int(indices[row])]!r} in row {row} (counting from 0) does not fit it; "
                "list that under missing or keep"
            )

    def _numbers(self, cells: Cells) -> Cells:
        labels, indices = self._distinct(cells)
        numbers = np.array([as_number(label) for label in labels])
        self._refuse(np.isnan(numbers), labels, indices, cells)
        return Cells("float", self.xp.asarray(numbers)[indices], cells.missing)

    def _times(self, cells: Cells, pattern: str) -> Cells:
        labels, indices = self._distinct(cells)
        times = parse_times(labels, pattern)
        self._refuse(np.asarray(times.isna()), labels, indices, cells)
        dated = has_date(pattern)
        ticks = (times if dated else times - times.normalize()).as_unit("us").asi8
        kind = "datetime" if dated else "time"
        return Cells(kind, self.xp.asarray(ticks)[indices], cells.missing, tick=_TICK)

    def _write(self, changes: dict[int, Change]) -> Any:
        written = {}
        for position, change in changes.items():
            cells, rule = self.table.read(position), self.rules.get(position)
            where = self.missing(position)
            if position in self.left:
                where = where & ~self.left[position]
            if where.any():
                change = replace(change, where=where, values=change.values[where[change.where]])
                written[position] = change if rule is None else self._spell(change, cells, rule)
        return self.table.write(written)

    def _spell(self, change: Change, cells: Cells, rule: ColumnRule) -> Change:
        """Numbers or times in the form that the column holds them."""
        if not (_reads_times(cells, rule) or _reads_numbers(cells, rule)):
            return change
        distinct, indices = self.xp.unique(change.values, return_inverse=True)
        distinct = self.table.to_host(distinct)
        if rule.format:
            observed = cells.label_list() if cells.kind in LABELS else ()
            times = distinct.astype("M8[us]").tolist()
            labels: list[Any] = format_like(times, rule.format, observed)
        else:
            labels = [int(x) if rule.type == "integer" else x for x in distinct.tolist()]
        if cells.kind in NUMBERS and not np.isnan(numbers := list(map(as_number, labels))).any():
            values = self.xp.asarray(np.array(numbers).astype(cells.values.dtype))
            return Change(change.where, values[indices])
        if cells.kind != "object" or all(isinstance(x, str) for x in cells.label_list()):
            labels = list(map(str, labels))
        return Change(change.where, indices, labels, retype=cells.kind in NUMBERS)

    def _like(self, frame: Any) -> Self:
        return type(self)(self.table._like(frame), self.rules)

    def _take(self, rows: np.ndarray) -> Any:
        return self.table._take(rows)

    def select(self, positions: Iterable[int]) -> Self:
        chosen = list(positions)
        rules = {k: self.rules[j] for k, j in enumerate(chosen) if j in self.rules}
        return type(self)(self.table.select(chosen), rules)

    def _select(self, positions: list[int]) -> Any:
        return self.table._select(positions)

    def _append(self, names: list[Any], flags: list[Any]) -> Any:
        return self.table._append(names, flags)


def _reads_times(cells: Cells, rule: ColumnRule) -> bool:
    return rule.format is not None and cells.kind not in TIMES


def _reads_numbers(cells: Cells, rule: ColumnRule) -> bool:
    return rule.type in ("integer", "number") and cells.kind in LABELS and cells.kind != "boolean"


def holds(cells: Cells, codes: Iterable[Any], xp: Any) -> Any:
    """The rows whose value is one of `codes`, however either is spelled: 9, 9.0 or "9"."""
    found = xp.zeros(cells.missing.shape, bool)
    numbers = {number for code in codes if not np.isnan(number := as_number(code))}
    texts = {str(code).strip() for code in codes}
    if cells.kind in LABELS and len(cells.labels):
        labels = map(portable, cells.label_list())
        listed = [str(x).strip() in texts or as_number(x) in numbers for x in labels]
        found = xp.asarray(np.array(listed))[xp.where(cells.missing, 0, cells.values)]
    elif cells.kind in NUMBERS:
        with np.errstate(over="ignore"):
            for number in numbers:
                found |= cells.values == number
    elif cells.kind == "datetime":
        times = parse_times(texts, ISO_8601).dropna()
        for time in times.tz_localize(cells.zone).as_unit("us").asi8.tolist():
            found |= cells.values == time * _TICK // cells.tick
    return found & ~cells.missing

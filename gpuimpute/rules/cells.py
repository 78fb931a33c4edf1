"""The cells of one table as its rules see them: which are gaps, and what their values are."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array
from gpuimpute.models.order import Order
from gpuimpute.rules.formula_columns import FormulaColumns, own_units
from gpuimpute.rules.kinds.runs import Runs
from gpuimpute.rules.ruleset import Rules
from gpuimpute.rules.view import RuledTable
from gpuimpute.table import Schema, Table, align, encode
from gpuimpute.table.keys import RowKeys

# Takes the keys of some rows, and a column. Returns those keys followed by the keys of earlier
# readings of the column, and those readings, encoded and on the host.
EarlierReadings = Callable[[RowKeys, int], tuple[RowKeys, np.ndarray]]


class ColumnConstants(NamedTuple):
    """What is the same in every row, for each of some columns."""

    low: Array  # the least fill that the constant bounds allow, in the column's own units
    high: Array
    grid: Array  # as `FormulaColumns.grid` gives it
    offset: Array  # a value is encoded as (value - offset) * factor
    factor: Array


class RuledCells:
    """The p modelled columns of a table, read through its rules.

    Matrices are (n, p), encoded, and on the backend's device. Each is made when first needed.

    Attributes
    ----------
    view : Table
        The table as the rules read it.
    filled_columns : collection of int
        The columns of the matrix that are to be filled.
    find_order : function
        Returns the order of the rows, or None if they have no group or time.
    """

    def __init__(
        self,
        rules: Rules,
        schema: Schema,
        table: Table,
        backend: Backend,
        filled_columns: Collection[int],
        find_order: Callable[[], Order | None],
        earlier: EarlierReadings | None = None,
    ) -> None:
        self.rules, self.schema, self.backend, self.xp = rules, schema, backend, backend.xp
        self.view = rules.view(table, schema)
        self.filled_columns = dict.fromkeys(filled_columns).keys()
        self._find_order, self._earlier = find_order, earlier
        self.circles, self.one_of_sets = rules.circles(schema), rules.one_of_sets(schema)
        self._runs: dict[int, Runs] = {}

    @cached_property
    def given(self) -> Array:
        """The table's values, with NaN at the gaps and at the kept codes."""
        return encode(self.view, self.schema, self.backend)

    @cached_property
    def gaps(self) -> Array:
        """Bool: the cells that are gaps, and not kept codes."""
        gaps = self.xp.isnan(self.given)
        # NaN may also stand for a kept code or an unseen level. Only these rules must know which.
        rules = self.rules.by_column.items()
        exact = (j for j, rule in rules if rule.keep or any(rule.given(("one_of", "max_gap"))))
        for j in {*self.tied, *exact}:
            gaps[:, j] = self._to_backend(self.view.missing(self.positions[j]))
        return gaps

    @cached_property
    def quantities(self) -> Array:
        """What may be learned from: `given`, without the values that do not apply to their row."""
        values, columns = self.given.copy(), self.formula_columns(self.given)
        for j, rule in self.rules.by_column.items():
            if rule.only_if is not None:
                values[:, j] = self.xp.where(columns.does_not_apply(j), np.nan, values[:, j])
            if rule.equals is not None and rule.extremes[0] == rule.extremes[1]:
                # A computed column may be wholly empty, and a model needs some value in it.
                values[:, j] = self.schema.modelled[j].low
        return values

    def derived(self) -> list[Array]:
        """The values of `Rules.derived`, as matrices to be put side by side."""
        xp, found = self.xp, []
        for group in self.rules.condition_groups:
            has_value = ~xp.isnan(self.given[:, group])
            found.append(xp.asarray(has_value.any(axis=1, keepdims=True), dtype=np.float64))
        found += [circle.encode(self.quantities, xp) for circle in self.circles]
        return found + [one.encode(self.quantities, xp) for one in self.one_of_sets]

    @cached_property
    def order(self) -> Order | None:
        return self._find_order()

    def runs(self, j: int) -> Runs | None:
        """The runs of gaps in column `j`, or None if there are no rows.

        Their readings are in the column's own units, and negated if it is to decrease.
        """
        if j not in self._runs and self.order is not None:
            order, readings = self.order, self.quantities[:, j]
            if self._earlier is not None:
                keys, kept = self._earlier(order.keys, j)
                order = Order(self.backend, keys)
                readings = self.xp.concatenate([readings, self.backend.to_device(kept)])
            readings = own_units(self.schema.modelled[j], readings)
            self._runs[j] = Runs(order, self.rules.by_column[j].direction * readings)
        return self._runs.get(j)

    @cached_property
    def in_long_runs(self) -> dict[int, Array]:
        """For each column with a `max_gap`, (n,) bool: the gaps that it leaves empty."""
        found = {}
        for j in self.rules.having("max_gap"):
            found[j] = self.xp.zeros(len(self.given), bool)
            if (runs := self.runs(j)) is not None:
                found[j][runs.rows] = runs.longer_than(self.rules.by_column[j].longest_gap)
            found[j] &= self.gaps[:, j]
        return found

    @cached_property
    def positions(self) -> list[int]:
        """Where each column of the matrix is in this table."""
        positions = align(self.view, self.schema)
        return [positions[column.position] for column in self.schema.modelled]

    @cached_property
    def tied(self) -> list[int]:
        """The columns whose rules must be applied row by row, and the columns that those name.

        The rules of the other columns are constants, which can be applied to all of them at once.
        """
        found, index = set(), self.rules.index
        for j, rule in self.rules.by_column.items():
            bounds_levels = rule.is_bounded and self.schema.modelled[j].levels
            if rule.parts or rule.equals or bounds_levels:
                found |= {j, *(index[at] for _, at in rule.parts if at in index)}
        return sorted(found)

    def formula_columns(self, filled: Array, chosen: Iterable[int] | None = None) -> FormulaColumns:
        """The `chosen` columns and those that they name, with their gaps taken from `filled`.

        By default all the tied columns are chosen.
        """
        xp, columns = self.xp, FormulaColumns(self.rules, self.schema, self.xp)
        needed = (
            self.tied if chosen is None else {k for j in chosen for k in (j, *columns.parts(j))}
        )
        for j in needed:
            column, given = self.schema.modelled[j], self.given[:, j]
            columns.kept[j] = self._kept.get(j, {})
            columns.is_fill[j] = self.gaps[:, j] & (j in self.filled_columns)
            values = xp.where(columns.is_fill[j], filled[:, j], given)
            if column.levels:
                # A level that the fitted rows lacked is encoded as NaN, but it is no gap.
                is_unseen = xp.isnan(given) & ~self.gaps[:, j]
                for has_code in columns.kept[j].values():
                    is_unseen &= ~has_code
                columns.values[j] = xp.where(is_unseen, -1.0, values)
            else:
                columns.values[j] = own_units(column, values)
        return columns

    def constants(self, chosen: list[int]) -> ColumnConstants:
        """The constants of the `chosen` columns, on the device."""
        found = []
        for j in chosen:
            column, row = self.schema.modelled[j], self.blank_row(j)
            low, high = (end.item() for end in row.limits(j))
            found.append((low, high, row.grid(j), column.offset, column.factor))
        by_name = np.ascontiguousarray(np.array(found, np.float64).T)
        return ColumnConstants(*self.backend.to_device(by_name))

    def blank_row(self, j: int) -> FormulaColumns:
        return FormulaColumns.blank_row(self.rules, self.schema, j)

    @cached_property
    def _kept(self) -> dict[int, dict[Any, Array]]:
        assert isinstance(self.view, RuledTable)
        found = {j: self.view.kept(self.positions[j]) for j in self.tied}
        return {j: {code: self._to_backend(at) for code, at in found[j].items()} for j in found}

    def _to_backend(self, array: Array) -> Array:
        """Move an array from the table's device to the backend's."""
        on_host = self.backend.name == "cpu"
        return self.backend.to_device(self.view.to_host(array) if on_host else array)

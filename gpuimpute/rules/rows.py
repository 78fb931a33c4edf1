"""Encoded rows under their rules: what a model may learn from, and what becomes of its fills."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from threadpoolctl import threadpool_limits

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array
from gpuimpute.progress import warn_caller
from gpuimpute.rules.censoring import Censoring, fit_censoring
from gpuimpute.rules.formula import steps_a_day
from gpuimpute.rules.formula_columns import FormulaColumns, encoded, on_grid, own_units
from gpuimpute.rules.repair import constraints, settle
from gpuimpute.rules.ruleset import Rules
from gpuimpute.rules.view import RuledTable
from gpuimpute.table import Schema, Table, TableLike, align, encode, restore
from gpuimpute.table.restoring import widened

_SAMPLE_ROWS, _SAMPLE_CELLS = 2**13, 2**21
_MOST_NOTES = 5


def warn_of(notes: Mapping[str, int]) -> None:
    """Warn of `EncodedRows.notes`, or of their sum over chunks."""
    if lines := [f"{note}: {count:,}" for note, count in notes.items()]:
        more = [f"and {len(lines) - _MOST_NOTES:,} more like these"] * (len(lines) > _MOST_NOTES)
        warn_caller("\n".join(lines[:_MOST_NOTES] + more))


class EncodedRows:
    """A table under its rules. Without any, it only encodes and restores.

    Matrices are encoded, and on the backend's device. Those that are passed in may have further
    columns after the table's own p.

    Parameters
    ----------
    filled_columns : columns of the matrix
    informs : bool array of shape (p,) or longer
        The columns that may inform a fill.

    Attributes
    ----------
    view : Table
        The table as the rules read it.
    n_left : int array of shape (p,)
        The gaps that the latest `write` left empty.
    inapplicable : dict
        By column, the rows among those to which it does not apply.
    notes : Counter
        The cells that are at odds with a rule, as the latest `write` found them.
    """

    def __init__(
        self,
        rules: Rules,
        schema: Schema,
        table: Table,
        backend: Backend,
        filled_columns: Sequence[int],
        informs: np.ndarray,
    ) -> None:
        self.rules, self.schema, self.backend, self.xp = rules, schema, backend, backend.xp
        self.view, self._p = rules.view(table, schema), len(schema.modelled)
        self._to_fill, self._informs = dict.fromkeys(filled_columns), informs[: self._p]
        self.n_left, self.notes = np.zeros(self._p, np.int64), Counter[str]()
        self.inapplicable: dict[int, np.ndarray] = {}

    def values(self) -> Array:
        """What a model is to see: the columns, then a flag for each of `Rules.condition_groups`.

        It is NaN at gaps, at kept codes, and where a value does not apply. A censored gap has its
        fill.
        """
        if not self.rules:
            return encode(self.view, self.schema, self.backend)
        xp, values = self.xp, self._quantities.copy()
        if self.rules.censoring is not None:
            values = self._with_censored(values, self.rules.censoring.fill(*self._censored, xp))
        flags = [
            ~xp.isnan(self._given[:, group]).all(axis=1) for group in self.rules.condition_groups
        ]
        return xp.concatenate([values, *(flag[:, None] * 1.0 for flag in flags)], axis=1)

    def conditions(self) -> dict[int, tuple[int, float]]:
        """For each column with an `only_if`: its flag, and the share of its gaps to be left."""
        found = {}
        for flag, group in enumerate(self.rules.condition_groups, self._p):
            for j in group:
                n_left = int(self._excluded(self._sheet(self._given, [j]), j).sum())
                found[j] = flag, n_left / max(int(self.xp.isnan(self._quantities[:, j]).sum()), 1)
        return found

    @cached_property
    def gaps(self) -> Array:
        """(n, p) bool: the cells that are gaps, and not kept codes."""
        gaps = self.xp.isnan(self._given)
        for j in {*self._tied, *(j for j, rule in self.rules.by_column.items() if rule.keep)}:
            gaps[:, j] = self._to_backend(self.view.missing(self._positions[j]))
        return gaps

    def limits(self, filled: Array, j: int) -> tuple[Array, Array]:
        """The least and greatest fill of column `j` in each row, given the rest of `filled`."""
        xp, column, wide = self.xp, self.schema.modelled[j], self.xp.full(len(filled), np.inf)
        if column.levels or j not in self.rules.by_column:
            return -wide, wide
        with np.errstate(over="ignore"):
            low, high = (encoded(column, end) for end in self._sheet(filled, [j]).limits(j))
        return xp.maximum(low, -wide), xp.minimum(high, wide)

    def enforce(self, filled: Array, seed: int | None = None) -> Array:
        """(n, p): `filled` with no fill that breaks a rule, and NaN in the gaps that are to stay.

        With a `seed`, the censored gaps are drawn.
        """
        if not self.rules:
            return filled[:, : self._p]
        xp, modelled, rules = self.xp, self.schema.modelled, self.rules.by_column
        result = xp.where(self.gaps, filled[:, : self._p], self._given)
        if seed is not None and self.rules.censored:
            rng = np.random.default_rng(seed)
            result = self.draw_censored(result, self.fit_censoring(rng), rng)
        moves = np.zeros(self._p)
        for j, rule in rules.items():
            moves[j] = rule.shift * steps_a_day(modelled[j]) * modelled[j].factor
        result += self.gaps * self.backend.to_device(moves)
        sheet = self._sheet(result)
        for j, values in sheet.values.items():
            sheet.values[j] = xp.where(sheet.free[j], on_grid(values, sheet.grid(j), xp), values)
        with np.errstate(all="ignore"):
            settle(sheet)
        for j, values in sheet.values.items():
            result[:, j] = xp.where(self.gaps[:, j], encoded(modelled[j], values), result[:, j])
        if alone := [j for j, rule in rules.items() if rule.sets_values and j not in sheet.values]:
            low, high, grid, offset, factor = self._constants[:, alone]
            held = xp.clip(on_grid(result[:, alone] / factor + offset, grid, xp), low, high)
            held = xp.where(low <= high, (held - offset) * factor, np.nan)
            result[:, alone] = xp.where(self.gaps[:, alone], held, result[:, alone])
        return result

    def write(self, filled: Array, seed: int | None = None, widen: bool = False) -> TableLike:
        """A copy of the container, with the fills that `enforce` gives.

        Without rules, fills are held to the fitted range unless `widen`.
        """
        xp, table, to_fill = self.xp, self.view, list(self._to_fill)
        if not isinstance(table, RuledTable):
            schema, filled = self.schema, filled[:, : self._p]
            if widen:
                schema, filled = widened(schema, filled, ~xp.isnan(filled), self.backend)
            return restore(table, schema, filled, self.backend, to_fill)
        filled = self.enforce(filled, seed)
        left = self.gaps & xp.isnan(filled)
        self.n_left = self.backend.to_host(left.sum(axis=0))
        self.notes = self._notes(filled, left)
        schema, filled = widened(self.schema, filled, self.gaps & ~left, self.backend)
        staying = {
            self._positions[j]: table.xp.asarray(self.backend.to_host(left[:, j]))
            for j in np.flatnonzero(self.n_left)
        }
        writer = RuledTable(table.table, table.rules, staying)
        return restore(writer, schema, filled, self.backend, to_fill)

    def draw_censored(self, matrix: Array, model: Censoring, rng: np.random.Generator) -> Array:
        """Put a random value from beyond its limit into each censored gap of `matrix`."""
        values, limits, given = map(self.backend.to_host, self._censored)
        drawn = model.draw(values, limits, given, rng)
        return self._with_censored(matrix, self.backend.to_device(drawn))

    def fit_censoring(self, rng: np.random.Generator | None = None) -> Censoring:
        """Fit the censored columns on a sample. With `rng`, it is a Bayesian bootstrap sample."""
        (n, p), columns = self._given.shape, self.rules.censored
        size = min(n, _SAMPLE_ROWS, max(200, _SAMPLE_CELLS // p))
        rows = np.sort(np.random.default_rng(0).choice(n, size, replace=False))
        values, limits, matrix = (
            self.backend.to_host(part[self.backend.to_device(rows)]) for part in self._censored
        )
        rules, informs = [self.rules.by_column[j] for j in columns], self._informs.copy()
        informs[list(self.rules.filled_by_rule)] = False
        allowed = np.tile(informs, (len(columns), 1))
        for k, rule in enumerate(rules):
            if rule.predictors is not None:
                allowed[k] &= np.isin(self.rules.modelled, rule.predictors)
        weights = np.ones(size) if rng is None else rng.exponential(size=size)
        # One thread, because a sum that BLAS splits among threads depends on their number.
        with threadpool_limits(limits=1, user_api="blas"):
            return fit_censoring(
                values,
                limits,
                np.array([1.0 if rule.below is not None else -1.0 for rule in rules]),
                matrix,
                self.schema.n_levels,
                allowed,
                self._informs[columns] & np.array([rule.predictors is None for rule in rules]),
                weights / weights.mean(),
            )

    def _notes(self, filled: Array, left: Array) -> Counter[str]:
        notes, xp, modelled = Counter[str](), self.xp, self.schema.modelled
        for j, rule in self.rules.by_column.items():
            if set(rule.formulas) - {"below", "above"}:
                sheet = self._sheet(self._given, [j])
                broken = {key: xp.zeros(len(filled), bool) for key in rule.formulas}
                for constraint in constraints(sheet, j):
                    broken[constraint.key] |= constraint.is_broken(sheet)
                for key, rows in broken.items():
                    shown = f"{key} = {rule.shown(key)} for {rule.name!r}"
                    notes[f"Observed cells that break the rule {shown}, and stay"] = int(rows.sum())
        for j in np.flatnonzero(self.n_left).tolist():
            if j in self._to_fill:
                excluded = left[:, j] & self._excluded(self._sheet(filled, [j]), j)
                self.inapplicable[j] = self.backend.to_host(xp.nonzero(excluded)[0])
                rows = left[:, j] & ~excluded
                note = (
                    f"Gaps in {modelled[j].name!r} that stay, as no fill is sure to meet the rules"
                )
                notes[note] = int(rows.sum())
        return +notes

    @cached_property
    def _given(self) -> Array:
        return encode(self.view, self.schema, self.backend)

    @cached_property
    def _quantities(self) -> Array:
        """`_given` without the values that do not apply."""
        values, sheet = self._given.copy(), self._sheet(self._given)
        for j, rule in self.rules.by_column.items():
            if rule.only_if is not None:
                kept = self.xp.where(self._excluded(sheet, j), np.nan, values[:, j])
                values[:, j] = kept
            if rule.equals is not None and rule.extremes[0] == rule.extremes[1]:
                values[:, j] = self.schema.modelled[j].low  # there may be nothing to learn from
        return values

    def _with_censored(self, matrix: Array, found: Array) -> Array:
        columns = self.rules.censored
        *_, offset, factor = self._constants[:, columns]
        unknown = self.xp.isnan(self._quantities[:, columns])
        matrix[:, columns] = self.xp.where(unknown, (found - offset) * factor, matrix[:, columns])
        return matrix

    @cached_property
    def _censored(self) -> tuple[Array, Array, Array]:
        """The censored columns in their own units, their limits, and the matrix."""
        xp, columns, sheet = self.xp, self.rules.censored, self._sheet(self._given)
        *_, offset, factor = self._constants[:, columns]
        rules = [self.rules.by_column[j] for j in columns]
        is_below = np.array([rule.below is not None for rule in rules])
        keys = ["below" if below else "above" for below in is_below]
        fixed = np.array(
            [self._blank(j).bound(j, k).item() for j, k in zip(columns, keys, strict=True)]
        )
        # Where a row's own limit is unknown, the column's extreme stands in.
        extremes = [rule.extremes[key == "above"] for rule, key in zip(rules, keys, strict=True)]
        fixed = np.where(np.isnan(fixed), extremes, fixed)
        limits = xp.zeros((len(self._given), 1)) + self.backend.to_device(fixed)
        for k, j in enumerate(columns):
            if j in sheet.values:
                own = sheet.bound(j, keys[k])
                own = xp.where(xp.isnan(own), limits[:, k], own)
                limits[:, k] = xp.where(self._excluded(sheet, j), np.nan, own)
        limits = xp.where(self.gaps[:, columns], limits, np.nan)
        return self._quantities[:, columns] / factor + offset, limits, self._quantities

    @cached_property
    def _tied(self) -> list[int]:
        """The columns whose rules differ from row to row, or concern levels, and their parts."""
        modelled, index = self.schema.modelled, self.rules.index
        return sorted(
            {
                k
                for j, rule in self.rules.by_column.items()
                if rule.parts or rule.equals or (rule.is_bounded and modelled[j].levels)
                for k in (j, *(index[at] for _, at in rule.parts if at in index))
            }
        )

    @cached_property
    def _positions(self) -> list[int]:
        positions = align(self.view, self.schema)
        return [positions[column.position] for column in self.schema.modelled]

    @cached_property
    def _kept(self) -> dict[int, dict[object, Array]]:
        assert isinstance(self.view, RuledTable)
        found = {j: self.view.kept(self._positions[j]) for j in self._tied}
        return {j: {code: self._to_backend(at) for code, at in found[j].items()} for j in found}

    def _to_backend(self, array: Array) -> Array:
        on_host = self.backend.name == "cpu"
        return self.backend.to_device(self.view.to_host(array) if on_host else array)

    def _sheet(self, filled: Array, columns: list[int] | None = None) -> FormulaColumns:
        """`columns` and their parts, or by default all that are tied."""
        xp, sheet = self.xp, FormulaColumns(self.rules, self.schema, self.xp, {}, {}, {})
        for j in self._tied if columns is None else {*columns}.union(*map(sheet.parts, columns)):
            column, given = self.schema.modelled[j], self._given[:, j]
            sheet.kept[j] = self._kept.get(j, {})
            sheet.free[j] = self.gaps[:, j] & (j in self._to_fill)
            values = xp.where(sheet.free[j], filled[:, j], given)
            if column.levels:  # -1 is a level that the fit did not see
                unseen = xp.isnan(given) & ~self.gaps[:, j] & (sum(sheet.kept[j].values()) == 0)
                sheet.values[j] = xp.where(unseen, -1.0, values)
            else:
                sheet.values[j] = own_units(column, values)
        return sheet

    def _excluded(self, sheet: FormulaColumns, j: int) -> Array:
        """The rows to which column `j` is known not to apply."""
        if (formula := sheet.rule(j).formulas.get("only_if")) is None:
            return self.xp.zeros(len(self._given), bool)
        return sheet.evaluate(j, formula, condition=True) == 0

    def _blank(self, j: int) -> FormulaColumns:
        """One empty row on the host, in which only the constant bounds of column `j` are known."""
        sheet = FormulaColumns(self.rules, self.schema, np, {}, {}, {})
        for k in (j, *sheet.parts(j)):
            sheet.values[k] = np.full(1, np.nan)
            sheet.kept[k] = dict.fromkeys(sheet.rule(k).keep, np.zeros(1, bool))
        return sheet

    @cached_property
    def _constants(self) -> Array:
        """(5, p): the constant limits, the grid, the offset and the factor of each column."""
        found = []
        for j, column in enumerate(self.schema.modelled):
            sheet = self._blank(j)
            low, high = (end.item() for end in sheet.limits(j))
            found.append((low, high, sheet.grid(j), column.offset, column.factor))
        return self.backend.to_device(np.ascontiguousarray(np.array(found, np.float64).T))

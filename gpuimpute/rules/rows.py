"""The way from a table to the matrix that models see, and from their fills back to the table.

Single fills, draws and explanations all go this way, so the rules hold for each of them alike.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from weakref import proxy

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array
from gpuimpute.models.order import Order
from gpuimpute.progress import warn_caller
from gpuimpute.rules.cells import EarlierReadings, RuledCells
from gpuimpute.rules.censoring.gaps import CensoredGaps
from gpuimpute.rules.enforcement import DrawStream, count_conflicts, enforce, meant_to_stay
from gpuimpute.rules.formula_columns import encoded
from gpuimpute.rules.ruleset import Rules
from gpuimpute.rules.view import RuledTable
from gpuimpute.table import Schema, Table, TableLike, encode, restore
from gpuimpute.table.restoring import widened

_MOST_NOTES = 5  # A warning lists this many, so that it stays readable for a wide table.


def warn_of(notes: Mapping[str, int]) -> None:
    """Warn of `EncodedRows.notes`, or of their sum over chunks."""
    lines = [f"{note}: {count:,}" for note, count in notes.items()]
    if len(lines) > _MOST_NOTES:
        lines[_MOST_NOTES:] = [f"and {len(lines) - _MOST_NOTES:,} more like these"]
    if lines:
        warn_caller("\n".join(lines))


class EncodedRows:
    """The rows of one table under its rules. Without any rules, it only encodes and restores.

    Matrices are encoded, and on the backend's device. They begin with the table's own p columns.

    Parameters
    ----------
    filled_columns : collection of int
        The columns of the matrix that are to be filled.
    predictors_of : function
        Gives, for a column of the matrix, the bool mask of the columns that may inform it.
    order_of : function
        Gives the order of these rows by group and time, if they have one.
    earlier : function, optional
        Gives the readings from before these rows, if a model keeps them.

    Attributes
    ----------
    view : Table
        The table as the rules read it.
    n_left : int array of shape (p,)
        The number of gaps that the latest `write` left empty.
    inapplicable : dict
        By column, the rows among those that a rule asks to leave empty.
    notes : Counter
        The number of cells that are at odds with a rule, as the latest `write` found them.
    """

    def __init__(
        self,
        rules: Rules,
        schema: Schema,
        table: Table,
        backend: Backend,
        filled_columns: Collection[int],
        predictors_of: Callable[[int], np.ndarray],
        order_of: Callable[[EncodedRows], Order | None],
        earlier: EarlierReadings | None = None,
    ) -> None:
        self.rules, self.schema, self.backend, self.xp = rules, schema, backend, backend.xp
        # A strong reference would be a cycle, which keeps the matrices in memory after their use.
        self._cells = RuledCells(
            rules, schema, table, backend, filled_columns, partial(order_of, proxy(self)), earlier
        )
        self._predictors_of, self._p = predictors_of, len(schema.modelled)
        self.view = self._cells.view
        self.n_left, self.notes = np.zeros(self._p, np.int64), Counter[str]()
        self.inapplicable: dict[int, np.ndarray] = {}

    def values(self) -> Array:
        """Return the matrix that a model is to see, with NaN wherever there is no quantity.

        That is at gaps, at kept codes, and where a value does not apply. After the table's own
        columns come those of `Rules.derived`.
        """
        if not self.rules:
            return encode(self.view, self.schema, self.backend)
        xp, cells = self.xp, self._cells
        values = xp.concatenate([cells.quantities, *cells.derived()], axis=1)
        if self.rules.censoring is not None and self.censored is not None:
            # Only a model stored by the second release has `rules.censoring`. Its stages were
            # fitted on a matrix whose censored gaps were already filled, so they are filled here.
            model, gaps = self.rules.censoring, self.censored
            given = values[:, gaps.columns]
            fills = gaps.encoded(model.fill(gaps.own_units(values), gaps.limits, values, xp))
            values[:, gaps.columns] = xp.where(xp.isnan(given), fills, given)
        return values

    @property
    def gaps(self) -> Array:
        """(n, p) bool: the cells that are gaps, and not kept codes."""
        return self._cells.gaps

    def conditions(self) -> dict[int, tuple[int, float]]:
        """For each column with an `only_if`: its flag's column, and the share of gaps that stay."""
        cells, found = self._cells, {}
        for flag, group in enumerate(self.rules.condition_groups, self._p):
            for j in group:
                n_staying = int(cells.formula_columns(cells.given, [j]).does_not_apply(j).sum())
                n_gaps = int(self.xp.isnan(cells.quantities[:, j]).sum())
                found[j] = flag, n_staying / max(n_gaps, 1)
        replaced = self.rules.modelled_as(self.schema).items()
        return found | {derived: found[j] for j, derived in replaced if j in found}

    @cached_property
    def censored(self) -> CensoredGaps | None:
        """The gaps that lie beyond a limit, or None if no column is censored."""
        if not (columns := self.rules.censored):
            return None
        rules = [self.rules.by_column[j] for j in columns]
        derived = self.rules.derived(self.schema)
        all_columns = [*self.schema.modelled, *(one.column for one in derived.values())]
        # These would tell where the censored gaps are, and not what they hold.
        flags = [j for j, one in derived.items() if not one.replaces_sources]
        is_feature = ~np.isin(np.arange(len(all_columns)), [*self.rules.filled_by_rule, *flags])
        may_inform = np.array([self._predictors_of(j)[: len(all_columns)] for j in columns])
        mutual = may_inform[:, columns] & may_inform[:, columns].T
        constants = self._cells.constants(columns)
        return CensoredGaps(
            self.backend,
            columns,
            self._censoring_limits(),
            constants.offset,
            constants.factor,
            signs=np.array([1.0 if rule.below is not None else -1.0 for rule in rules]),
            n_levels=np.array([len(column.levels) for column in all_columns]),
            allowed=may_inform & is_feature,
            shares_factors=mutual.any(axis=1) & [rule.predictors is None for rule in rules],
        )

    def _censoring_limits(self) -> Array:
        """`CensoredGaps.limits`. Where a row's own is unknown, the observed extreme is taken."""
        xp, cells, columns = self.xp, self._cells, self.rules.censored
        rules = [self.rules.by_column[j] for j in columns]
        keys = ["below" if rule.below is not None else "above" for rule in rules]
        usual = []
        for j, rule, key in zip(columns, rules, keys, strict=True):
            constant = cells.blank_row(j).bound(j, key).item()
            usual.append(rule.observed_limit(key) if np.isnan(constant) else constant)
        limits = xp.where(self.gaps[:, columns], self.backend.to_device(np.array(usual)), np.nan)
        tied = cells.formula_columns(cells.given)
        for place, (j, key) in enumerate(zip(columns, keys, strict=True)):
            if j in tied.values:
                own = tied.bound(j, key)
                own = xp.where(xp.isnan(own), usual[place], own)
                limits[:, place] = xp.where(self.gaps[:, j] & ~tied.does_not_apply(j), own, np.nan)
        return limits

    def limits(self, filled: Array, j: int) -> tuple[Array, Array]:
        """The least and the greatest fill of column `j` in each row, given the rest of `filled`."""
        xp, infinity = self.xp, self.xp.full(len(filled), np.inf)
        if j not in self.rules.by_column or (column := self.schema.modelled[j]).levels:
            return -infinity, infinity
        low, high = self._cells.formula_columns(filled, [j]).limits(j)
        low, high, rule = (
            xp.maximum(low, -infinity),
            xp.minimum(high, infinity),
            self.rules.by_column[j],
        )
        if rule.monotone is not None and (runs := self._cells.runs(j)) is not None:
            rising = rule.direction > 0
            least, greatest = (runs.before, runs.after) if rising else (-runs.after, -runs.before)
            low[runs.rows] = xp.fmax(low[runs.rows], least)
            high[runs.rows] = xp.fmin(high[runs.rows], greatest)
        with np.errstate(over="ignore"):
            return encoded(column, low), encoded(column, high)

    def enforce(self, filled: Array, draw: DrawStream | None = None) -> Array:
        """Return (n, p) values in which no fill breaks a rule, with NaN in the gaps that stay.

        `draw` is given if `filled` is a random draw, and not a single fill.
        """
        return enforce(self._cells, filled, draw) if self.rules else filled[:, : self._p]

    def write(
        self, filled: Array, draw: DrawStream | None = None, widen: bool = False
    ) -> TableLike:
        """Return a copy of the container, with the fills that `enforce` gives.

        Without rules, fills are held to the fitted range unless `widen`.
        """
        table, schema, filled = self.view, self.schema, self.enforce(filled, draw)
        if isinstance(table, RuledTable):
            left = self.gaps & self.xp.isnan(filled)
            self._report(filled, left)
            schema, filled = widened(schema, filled, self.gaps & ~left, self.backend)
            staying = {
                self._cells.positions[j]: table.xp.asarray(self.backend.to_host(left[:, j]))
                for j in np.flatnonzero(self.n_left)
            }
            table = RuledTable(table.table, table.rules, staying)
        elif widen:
            schema, filled = widened(schema, filled, ~self.xp.isnan(filled), self.backend)
        return restore(table, schema, filled, self.backend, self._cells.filled_columns)

    def _report(self, filled: Array, left: Array) -> None:
        """Set `n_left`, `inapplicable` and `notes`, given the gaps that are `left` in `filled`."""
        self.n_left = self.backend.to_host(self.backend.count_cells(left))
        self.inapplicable, self.notes = {}, count_conflicts(self._cells, filled)
        for j in np.flatnonzero(self.n_left).tolist():
            if j in self._cells.filled_columns:
                as_asked = left[:, j] & meant_to_stay(self._cells, filled, j)
                self.inapplicable[j] = self.backend.to_host(self.xp.nonzero(as_asked)[0])
                if n_failed := int(self.n_left[j]) - len(self.inapplicable[j]):
                    name = self.schema.modelled[j].name
                    note = f"Gaps in {name!r} that stay, as no fill is sure to meet the rules"
                    self.notes[note] = n_failed

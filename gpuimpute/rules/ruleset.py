"""The rules of a fitted table, in the order in which they apply, and the columns that they add.

The encoded matrix begins with the table's own modelled columns. Rules add derived columns after
them: a flag for each `only_if`, a cosine and a sine for each `period`, and a category for each
`one_of` set.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpuimpute.rules.censoring.model import Censoring
from gpuimpute.rules.kinds.circle import COORDINATE, Circle
from gpuimpute.rules.kinds.one_of import OneOf
from gpuimpute.rules.rule import ColumnRule
from gpuimpute.rules.validation import check_rule, code_of_one
from gpuimpute.rules.view import RuledTable
from gpuimpute.rules.written import Written, read_rules
from gpuimpute.storage import checks
from gpuimpute.table import Column, Schema, Table, align
from gpuimpute.tags import stored

_FLAG = Column(None, -1, "categorical", (False, True))


class DerivedColumn(NamedTuple):
    column: Column
    sources: list[int]  # the columns of the matrix that it is computed from
    replaces_sources: bool  # models fill it, and learn from it, in their place


@stored("rules")
@dataclass(frozen=True)
class Rules:
    """A column's rule comes after the rules of the columns that its formulas name.

    A *position* counts the columns of the table, and `j` those of the encoded matrix.
    """

    columns: tuple[ColumnRule, ...] = ()
    modelled: tuple[int, ...] = ()  # the position of each of the matrix's own columns
    # Only models of the second release have this. Later ones fill censored gaps in a stage.
    censoring: Censoring | None = None

    def __bool__(self) -> bool:
        return bool(self.columns)

    @cached_property
    def index(self) -> dict[int, int]:
        """From a position in the table to a column of the matrix."""
        return {position: j for j, position in enumerate(self.modelled)}

    @cached_property
    def by_column(self) -> dict[int, ColumnRule]:
        """The rule of each column of the matrix that has one, in the order in which they apply."""
        return {self.index[r.position]: r for r in self.columns if r.position in self.index}

    def having(self, key: str) -> list[int]:
        """The columns of the matrix whose rule has `key`, in ascending order."""
        return sorted(j for j, rule in self.by_column.items() if getattr(rule, key) is not None)

    @cached_property
    def censored(self) -> list[int]:
        return sorted(j for j, rule in self.by_column.items() if rule.is_censored)

    @cached_property
    def filled_by_rule(self) -> dict[int, str]:
        """What fills the columns for which hidden cells say nothing of the error."""
        computed = dict.fromkeys(self.having("equals"), "formula")
        return dict.fromkeys(self.censored, "censored") | computed

    @cached_property
    def condition_groups(self) -> list[list[int]]:
        """The columns that share each `only_if`. A flag tells models whether any has a value."""
        return list(self._sharing("only_if").values())

    def circles(self, schema: Schema) -> list[Circle]:
        """The columns that have a `period`."""
        first = len(self.modelled) + len(self.condition_groups)
        return [
            Circle(j, first + 2 * number, schema.modelled[j], self.by_column[j])
            for number, j in enumerate(self.having("period"))
        ]

    def one_of_sets(self, schema: Schema) -> list[OneOf]:
        """The sets of columns that share a `one_of`."""
        first = len(self.modelled) + len(self.condition_groups) + 2 * len(self.having("period"))
        found = []
        for category, (name, members) in enumerate(self._sharing("one_of").items(), first):
            # Like those of any category, its levels are coded by falling frequency.
            members.sort(key=lambda j: (-self.by_column[j].share_of_ones, j))
            codes = tuple(code_of_one(schema.modelled[j]) for j in members)
            shares = tuple(self.by_column[j].share_of_ones for j in members)
            found.append(OneOf(name, members, category, codes, shares))
        return found

    def derived(self, schema: Schema) -> dict[int, DerivedColumn]:
        """The columns that the rules add to the matrix, by their place in it."""
        found = [DerivedColumn(_FLAG, group, False) for group in self.condition_groups]
        for circle in self.circles(schema):
            found += [DerivedColumn(COORDINATE, [circle.j], True)] * 2
        found += [DerivedColumn(one.column, one.members, True) for one in self.one_of_sets(schema)]
        return dict(enumerate(found, len(self.modelled)))

    def modelled_as(self, schema: Schema) -> dict[int, int]:
        """For each column that models do not see, the first derived column that replaces it."""
        found = {circle.j: circle.cosine for circle in self.circles(schema)}
        return found | {j: one.category for one in self.one_of_sets(schema) for j in one.members}

    def allowed(self, schema: Schema, width: int) -> np.ndarray | None:
        """`Layout.allowed` for a matrix that has at least the derived columns."""
        if not (restricted := self.having("predictors")):
            return None
        allowed, derived = np.ones((width, width), bool), self.derived(schema)
        for j in restricted:
            allowed[j] = False
            named = self.by_column[j].predictors or ()
            allowed[j, : len(self.modelled)] = np.isin(self.modelled, named)
        for k, (_, sources, replaces_sources) in derived.items():
            if replaces_sources:
                allowed[k] = allowed[sources].all(axis=0)
        for k, (_, sources, _) in derived.items():
            allowed[:, k] = allowed[:, sources].any(axis=1)
        for circle in self.circles(schema):
            pair = slice(circle.cosine, circle.cosine + 2)
            allowed[pair, pair] = True
        return allowed

    def view(self, table: Table, schema: Schema) -> Table:
        """`table`, whose columns may be in another order, as these rules read it."""
        if not self:
            return table
        positions = align(table, schema)
        return RuledTable(table, {positions[rule.position]: rule for rule in self.columns})

    def written(self, schema: Schema) -> Written:
        """A dict for ``rules=`` that means the same."""
        written = {str(rule.name): rule.written() for rule in self.columns}
        for keys in written.values():
            if "predictors" in keys:
                keys["predictors"] = [str(schema.columns[at].name) for at in keys["predictors"]]
        return written

    def check(self, schema: Schema) -> None:
        """Raise ValueError unless every rule can be applied to the columns of `schema`."""
        positions = [column.position for column in schema.modelled]
        checks.require(not self or list(self.modelled) == positions, "rules")
        if self.censoring is not None:
            checks.check_type(self.censoring, Censoring)
            self.censoring.check(len(self.censored), len(self.modelled))
        for rule in self.columns:
            checks.check_type(rule, ColumnRule)
            for at in (rule.position, *dict(rule.parts).values(), *(rule.predictors or ())):
                checks.check_positions([at], len(schema.columns), "columns of a rule")
            checks.require(np.isfinite(np.array(rule.extremes, float).reshape(2)).all(), "extremes")
            checks.require(0 <= rule.share_of_ones <= 1, "share of ones")
            # A loaded rule must be one that a user could have written.
            keys = read_rules({rule.name: rule.written()})[rule.name]
            checks.require(replace(rule, **keys) == rule, "rule")
        for rule in self.by_column.values():
            check_rule(rule, self.columns, schema)

    def _sharing(self, key: str) -> dict[str, list[int]]:
        """The columns that have each value of `key`."""
        groups: dict[str, list[int]] = {}
        for j, rule in self.by_column.items():
            if (value := getattr(rule, key)) is not None:
                groups.setdefault(value, []).append(j)
        return groups

"""The rules of a fitted table, in the order in which they apply."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gpuimpute.errors import InputError
from gpuimpute.rules.censoring.model import Censoring
from gpuimpute.rules.formula import Operand, holds_text, steps_a_day
from gpuimpute.rules.rule import FORMULAS, ColumnRule
from gpuimpute.rules.view import RuledTable
from gpuimpute.rules.written import OBSERVED, Written, naming, read_rules
from gpuimpute.storage import checks
from gpuimpute.table import Column, Schema, Table, align
from gpuimpute.tags import stored

_FOR_QUANTITIES = ("below", "above", "shift", "decimals")


@stored("rules")
@dataclass(frozen=True)
class Rules:
    """A column's rule comes after the rules of the columns that its formulas name."""

    columns: tuple[ColumnRule, ...] = ()
    modelled: tuple[int, ...] = ()  # the position of each column of the encoded matrix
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
        """By column of the matrix, in order."""
        return {self.index[r.position]: r for r in self.columns if r.position in self.index}

    @cached_property
    def censored(self) -> list[int]:
        return sorted(j for j, rule in self.by_column.items() if rule.is_censored)

    @cached_property
    def filled_by_rule(self) -> dict[int, str]:
        """What fills the columns for which hidden cells say nothing of the error."""
        computed = {j: "formula" for j, rule in self.by_column.items() if rule.equals}
        return dict.fromkeys(self.censored, "censored") | computed

    @cached_property
    def condition_groups(self) -> list[list[int]]:
        """The columns that share each `only_if`. Whether any has a value informs the model."""
        groups: dict[str, list[int]] = {}
        for j, rule in self.by_column.items():
            if rule.only_if is not None:
                groups.setdefault(rule.only_if, []).append(j)
        return list(groups.values())

    def view(self, table: Table, schema: Schema) -> Table:
        """`table`, whose columns may be in another order, as these rules read it."""
        if not self:
            return table
        positions = align(table, schema)
        return RuledTable(table, {positions[rule.position]: rule for rule in self.columns})

    def allowed(self, width: int) -> np.ndarray | None:
        """`Layout.allowed` for a matrix that has at least the flags of `condition_groups`."""
        named = {j: r.predictors for j, r in self.by_column.items() if r.predictors is not None}
        if not named:
            return None
        allowed, p = np.ones((width, width), bool), len(self.modelled)
        for j, positions in named.items():
            allowed[j] = False
            allowed[j, :p] = np.isin(self.modelled, positions)
        for flag, group in enumerate(self.condition_groups, p):
            allowed[:, flag] = allowed[:, group].any(axis=1)
        return allowed

    def written(self, schema: Schema) -> Written:
        """A dict for ``rules=`` that means the same."""
        written = {str(rule.name): rule.written() for rule in self.columns}
        for keys in written.values():
            if "predictors" in keys:
                keys["predictors"] = [str(schema.columns[at].name) for at in keys["predictors"]]
        return written

    def check(self, schema: Schema) -> None:
        """Raise ValueError unless every rule can be applied to the columns of `schema`."""
        checks.require(
            not self or list(self.modelled) == [c.position for c in schema.modelled], "rules"
        )
        if self.censoring is not None:
            checks.check_type(self.censoring, Censoring)
            self.censoring.check(len(self.censored), len(self.modelled))
        kept = {rule.position: rule.keep for rule in self.columns}
        for rule in self.columns:
            checks.check_type(rule, ColumnRule)
            for at in (rule.position, *dict(rule.parts).values(), *(rule.predictors or ())):
                checks.check_positions([at], len(schema.columns), "columns of a rule")
            checks.require(np.isfinite(np.array(rule.extremes, float).reshape(2)).all(), "extremes")
            keys = read_rules({rule.name: rule.written()})[rule.name]
            checks.require(replace(rule, **keys) == rule, "rule")
            if rule.position in self.index:
                _check_formulas(rule, schema, kept)


def _check_formulas(rule: ColumnRule, schema: Schema, kept: dict[int, tuple[Any, ...]]) -> None:
    """Try each formula on no rows, and compare the bounds that are the same in every row."""
    column, positions = schema.columns[rule.position], dict(rule.parts)
    is_text = holds_text(column)

    def look_up(name: str) -> Operand:
        codes = dict.fromkeys(kept.get(positions[name], ()), np.empty(0, bool))
        return Operand(schema.columns[positions[name]], np.empty(0), codes)

    bounds = {}
    for key, value in [
        *rule.given((*FORMULAS, "decimals")),
        *[("shift", rule.shift)] * bool(rule.shift),
    ]:
        with naming(rule.name, key, value):
            if key != "only_if" and (is_text or (column.levels and key in _FOR_QUANTITIES)):
                raise InputError(
                    "the column holds categories; if they are numbers, add type = 'number', and "
                    "if they are dates, their format"
                )
            if formula := rule.formulas.get(key):
                found = formula.evaluate(look_up, np, None if key == "only_if" else column)
                if key == "only_if" and not formula.used:
                    raise InputError("it names no column")
                if not formula.used:
                    bounds[key] = _constant(found, value, column)
            elif value == OBSERVED:
                bounds[key] = rule.observed_limit(key)
    for lower in {"min", "above"} & set(bounds):
        for upper in {"max", "below"} & set(bounds):
            room = bounds[upper] - bounds[lower]
            if room < 0 or (room == 0 and (lower, upper) != ("min", "max")):
                raise InputError(
                    f"the rules {lower} = {getattr(rule, lower)!r} and {upper} = "
                    f"{getattr(rule, upper)!r} for {rule.name!r} cross, so no value could be filled"
                )


def _constant(found: np.ndarray, value: object, column: Column) -> float:
    if np.isnan(found):
        raise InputError("it has no finite value")
    if column.kind == "datetime" and not (isinstance(value, str) and "-" in value):
        raise InputError("the column holds dates; write a date, such as '2020-01-31'")
    return float(found) * steps_a_day(column)

"""Refuse, before any work, a rule that does not suit its column or that contradicts itself."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

import numpy as np

from gpuimpute.backend.types import NUMPY
from gpuimpute.errors import InputError
from gpuimpute.rules.formula import Operand, holds_text, steps_a_day
from gpuimpute.rules.rule import BOUNDS, FORMULAS, ColumnRule
from gpuimpute.rules.view import as_number
from gpuimpute.rules.written import OBSERVED, naming
from gpuimpute.table import Column, Schema

# These keys need numbers or times. The second group also suits a category whose levels are numbers.
_FOR_QUANTITIES = ("below", "above", "shift", "decimals", "period", "monotone", "estimate")
_FOR_ORDERED_VALUES = ("min", "max", "equals")
_EXCLUDES = {
    "period": (*BOUNDS, "equals", "monotone", "estimate"),  # A circle has no least or greatest.
    "one_of": ("min", "max", "equals"),
    "estimate": ("below", "above", "equals"),  # These rules give the fill themselves.
}


def check_rule(rule: ColumnRule, all_rules: Sequence[ColumnRule], schema: Schema) -> None:
    """Raise InputError unless `rule` can be applied to its column of `schema`."""
    column, written = schema.columns[rule.position], rule.written()
    for key, value in written.items():
        with naming(rule.name, key, value):
            _check_kind(key, column)
            for other in _EXCLUDES.get(key, ()):
                if other in written:
                    raise InputError(f"it cannot be combined with {other}")
            if key == "one_of":
                _check_set(value, all_rules, schema)
    if rule.formulas or rule.is_censored:
        _check_bounds(rule, _constant_bounds(rule, all_rules, schema))


def clash(key: str, other: str) -> bool:
    """Whether no column can have both keys."""
    return other in _EXCLUDES.get(key, ()) or key in _EXCLUDES.get(other, ())


def code_of_one(column: Column) -> int:
    """The code of the level 1 in a column of 0 and 1, which may be spelled as text or booleans."""
    numbers = [as_number(level) for level in column.levels]
    if sorted(numbers) != [0, 1]:
        raise InputError(f"{column.name!r} must hold only 0 and 1, or only false and true")
    return numbers.index(1)


def _check_kind(key: str, column: Column) -> None:
    if (key in _FOR_QUANTITIES and column.levels) or (
        key in _FOR_ORDERED_VALUES and holds_text(column)
    ):
        raise InputError(
            "the column holds categories; if they are numbers, add type = 'number', and "
            "if they are dates, their format"
        )
    if key == "period" and column.kind == "datetime":
        raise InputError("the column holds dates, which do not go round")
    if key == "one_of":
        code_of_one(column)


def _check_set(name: str, all_rules: Sequence[ColumnRule], schema: Schema) -> None:
    members = [schema.columns[rule.position] for rule in all_rules if rule.one_of == name]
    if len(members) < 2:
        raise InputError("no other column has it; give it to every column of the set")
    if skipped := [column.name for column in members if column.reason]:
        raise InputError(f"{skipped[0]!r} is in the set, but it is empty or is left out")


def _constant_bounds(
    rule: ColumnRule, all_rules: Sequence[ColumnRule], schema: Schema
) -> dict[str, float]:
    """Try each formula on no rows, and return the bounds that are the same in every row."""
    column, positions = schema.columns[rule.position], dict(rule.parts)

    def look_up(name: str) -> Operand:
        kept = (code for one in all_rules if one.position == positions[name] for code in one.keep)
        no_rows = dict.fromkeys(kept, np.empty(0, bool))
        return Operand(schema.columns[positions[name]], np.empty(0), no_rows)

    bounds = {}
    for key, value in rule.given(FORMULAS):
        if key not in rule.formulas:
            assert value == OBSERVED
            bounds[key] = rule.observed_limit(key)
            continue
        formula, is_condition = rule.formulas[key], key == "only_if"
        with naming(rule.name, key, value):
            found = formula.evaluate(look_up, NUMPY, None if is_condition else column)
            if formula.used:
                continue
            if is_condition:
                raise InputError("it names no column")
            if np.isnan(found):
                raise InputError("it has no finite value")
            if column.kind == "datetime" and not (isinstance(value, str) and "-" in value):
                raise InputError("the column holds dates; write a date, such as '2020-01-31'")
        bounds[key] = float(found) * steps_a_day(column)
    return bounds


def _check_bounds(rule: ColumnRule, bounds: dict[str, float]) -> None:
    for lower, upper in product(("min", "above"), ("max", "below")):
        room = bounds.get(upper, np.inf) - bounds.get(lower, -np.inf)
        if room < 0 or (room == 0 and (lower, upper) != ("min", "max")):
            raise InputError(
                f"the rules {lower} = {getattr(rule, lower)!r} and {upper} = "
                f"{getattr(rule, upper)!r} for {rule.name!r} cross, so no value could be filled"
            )

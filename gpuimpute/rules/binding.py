"""From written rules to the columns of one table."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np

from gpuimpute.errors import InputError
from gpuimpute.io.styles import styles_in
from gpuimpute.progress import warn_caller
from gpuimpute.rules.formula import holds_text, steps_a_day
from gpuimpute.rules.rule import BOUNDS, FORMULAS, ColumnRule
from gpuimpute.rules.ruleset import Rules
from gpuimpute.rules.view import RuledTable, as_number, holds, parse_times
from gpuimpute.rules.written import EVERY, MAX_DECIMALS, RulesLike, naming, read_rules, suggest
from gpuimpute.table import Column, Schema, Table, infer_schema
from gpuimpute.table.base import LABELS, NUMBERS, TIMES, portable
from gpuimpute.table.inference import is_numeral
from gpuimpute.table.schema import portable_name

# Whether these suit a column is known once its type is.
_BY_TYPE = (*BOUNDS, "shift", "decimals")


class Binding:
    """Rules on their way to a table. Those that need its schema are checked by `finish`."""

    def __init__(self, rules: RulesLike, table: Table, ignored: Collection[int] = ()) -> None:
        written, self.table = read_rules(rules), table
        self.rules: dict[int, ColumnRule] = {}
        self._positions: dict[str, list[int]] = {}
        for position in range(table.n_columns * bool(written)):
            for name in {str(table.name_of(position)), *[f"x{position}"] * (table.names is None)}:
                self._positions.setdefault(name, []).append(position)
        self._every = written.pop(EVERY, {})
        if "equals" in self._every:
            raise InputError("the rule equals is for one column, and cannot be given for '*'")
        self._own = {at: keys for name, keys in written.items() for at in self._locate(name)}
        self._common = self._bind(EVERY, -1, self._every)
        general = set(range(table.n_columns)).difference(ignored) if self._every else set()
        for position in sorted({*self._own, *general}):
            shared = self._suiting(position) if position in general else {}
            keys = shared | self._own.get(position, {})
            self.rules[position] = self._read_as_numbers(self._bind(None, position, keys))
        self._in_order()

    @property
    def view(self) -> Table:
        return RuledTable(self.table, self.rules) if self.rules else self.table

    @cached_property
    def parts(self) -> set[int]:
        """The columns that formulas name."""
        return {at for rule in (self._common, *self.rules.values()) for _, at in rule.parts}

    def finish(
        self, ignore: Collection[int], keep: Collection[int], types: dict[int, bool], **options: Any
    ) -> tuple[Rules, Schema]:
        """Return the checked rules, and the schema. The arguments are those of `infer_schema`."""
        types = types | {at: r.type == "category" for at, r in self.rules.items() if r.type}
        ignore, keep = set(ignore) - self.parts, {*keep, *self.parts}
        schema = infer_schema(self.view, ignore=ignore, keep=keep, types=types, **options)
        if not self.rules:
            return Rules(), schema
        columns, named = list(schema.columns), {at for _, at in self._common.parts}
        for position in self.parts.difference(self.rules):
            self.rules[position] = self._bind(None, position, {})
        styles = styles_in(self.table.native) or {}
        for position, rule in self.rules.items():
            column = columns[position]
            if column.reason == "empty" and rule.equals is not None:
                column = Column(column.name, position, "float", minimum=0.0, maximum=0.0)
            if position not in named and (shared := self._suiting_type(column)):
                own = self._bind(None, position, shared | self._own.get(position, {}))
                added = {key: getattr(own, key) for key in shared}
                rule = replace(rule, **added, parts=tuple(dict(rule.parts + own.parts).items()))
            if column.kind == "float" and rule.decimals is None and rule.type == "integer":
                rule = replace(rule, decimals=0)
            elif column.kind == "float" and rule.decimals is None and column.name in styles:
                # A fill that is rounded only when it is written could end past a bound.
                typed, tied = styles[column.name]["decimals"], position in self.parts
                if (rule.sets_values or tied) and typed is not None and typed <= MAX_DECIMALS:
                    rule = replace(rule, decimals=typed)
            extremes = float(column.minimum), float(column.maximum)
            self.rules[position] = replace(rule, extremes=extremes)
            columns[position] = column
        modelled = tuple(column.position for column in columns if not column.reason)
        rules = Rules(self._in_order(), modelled)
        rules.check(Schema(tuple(columns), schema.named))
        for rule in rules.columns:
            self._warn_of_absent_levels(rule, columns)
            columns[rule.position] = _widened(columns[rule.position], rule)
        return rules, Schema(tuple(columns), schema.named)

    def _locate(self, name: Any, rule: bool = True) -> list[int]:
        if str(name) in self._positions:
            return self._positions[str(name)]
        if isinstance(name, int | np.integer) and 0 <= name < self.table.n_columns:
            return [int(name)]
        raise InputError(
            f"{'rules: ' * rule}there is no column {name!r}{suggest(name, self._positions)}; "
            f"{self.table._choices()}"
        )

    def _bind(self, name: Any, position: int, keys: dict[str, Any]) -> ColumnRule:
        name, keys = name or portable_name(self.table.name_of(position)), dict(keys)
        if both := set(keys.get("missing", ())) & set(keys.get("keep", ())):
            raise InputError(f"the rule for {name!r} lists {both.pop()!r} as missing and as keep")
        if "predictors" in keys:
            with naming(name, "predictors", list(keys["predictors"])):
                found = (at for item in keys["predictors"] for at in self._locate(item, False))
                keys["predictors"] = tuple(dict.fromkeys(found))
        texts = [keys[key] for key in FORMULAS if isinstance(keys.get(key), str)]
        whole = tuple(
            (text, 0) for text in texts if text in self._positions and not is_numeral(text)
        )
        rule, parts = ColumnRule(name, position, **keys, parts=whole), {}
        for key, formula in rule.formulas.items():
            with naming(name, key, keys[key]):
                for part in formula.used:
                    parts[part], *others = self._locate(part, False)
                    if others:
                        raise InputError(f"several columns are called {part!r}")
        return replace(rule, parts=tuple(parts.items()))

    def _suiting(self, position: int) -> dict[str, Any]:
        """The keys of "*" that suit a column, as far as its cells tell."""
        keys = {key: value for key, value in self._every.items() if key not in _BY_TYPE}
        own = self._own.get(position, {})
        for key, other in (("missing", "keep"), ("keep", "missing")):
            if key in keys:
                keys[key] = tuple(code for code in keys[key] if code not in own.get(other, ()))
        if position in dict(self._common.parts).values():
            keys.pop("only_if", None)
        if "type" in keys or "format" in keys:
            cells = self.table.read(position)
            if (
                cells.kind not in NUMBERS + LABELS * (keys.get("type") == "category")
                or "format" in own
            ):
                keys.pop("type", None)
            labels = self._labels(position, (keys | own).get("missing", ()))
            if "format" in keys and (
                not labels or parse_times(labels, keys["format"]).isna().any()
            ):
                del keys["format"]
        return keys

    def _suiting_type(self, column: Column) -> dict[str, Any]:
        if column.kind not in NUMBERS or "equals" in self._own.get(column.position, {}):
            return {}
        return {key: value for key, value in self._every.items() if key in _BY_TYPE}

    def _labels(self, position: int, codes: tuple[Any, ...]) -> list[Any]:
        """The distinct values of a column of text, but for `codes`."""
        cells, xp = self.table.read(position), self.table.xp
        if cells.kind not in ("text", "object"):
            return []
        used = xp.unique(cells.values[~(cells.missing | holds(cells, codes, xp))])
        labels = cells.label_list()
        return [portable(labels[code]) for code in self.table.to_host(used).tolist()]

    def _read_as_numbers(self, rule: ColumnRule) -> ColumnRule:
        """Numbers that only a code such as "n.d." had turned into text are numbers."""
        codes = (rule.missing or ()) + rule.keep
        if rule.type or rule.format or not any(np.isnan(as_number(code)) for code in codes):
            return rule
        labels = [str(label) for label in self._labels(rule.position, codes)]
        if not labels or not all(map(is_numeral, labels)):
            return rule
        whole = all(float(label).is_integer() for label in labels)
        return replace(rule, type="integer" if whole else "number")

    def _in_order(self) -> tuple[ColumnRule, ...]:
        graph = {at: [part for _, part in rule.parts] for at, rule in self.rules.items()}
        try:
            order = list(TopologicalSorter(graph).static_order())
        except CycleError as error:
            circle = " needs ".join(repr(self.table.name_of(at)) for at in error.args[1][::-1])
            raise InputError(
                f"the rules go in a circle: {circle}; state it once, for one of the columns"
            ) from error
        return tuple(self.rules[at] for at in order if at in self.rules)

    def _warn_of_absent_levels(self, rule: ColumnRule, columns: list[Column]) -> None:
        """A misspelt level would leave every gap empty."""
        parts = [columns[at] for _, at in rule.parts]
        if "only_if" not in rule.formulas or any(part.kind in TIMES for part in parts):
            return
        known = {level for part in parts if holds_text(part) for level in part.levels}
        known.update(*(self.rules[at].keep for _, at in rule.parts if at in self.rules))
        for text in rule.formulas["only_if"].constants:
            if isinstance(text, str) and text not in known:
                warn_caller(
                    f"The rule only_if = {rule.only_if!r} for {rule.name!r} names {text!r}, which "
                    f"no row holds{suggest(text, known)}"
                )


def _widened(column: Column, rule: ColumnRule) -> Column:
    """Let the model reach past the observed range, towards `min` and `max`."""
    if column.levels or column.reason:
        return column
    ends, width = [column.minimum, column.maximum], column.maximum - column.minimum
    for side, key in enumerate(("min", "max")):
        if (formula := rule.formulas.get(key)) and not formula.used and width < 2**53:
            bound = float(formula.evaluate(dict.__getitem__, np, column)) * steps_a_day(column)  # type: ignore[arg-type]
            # Further out, the observed values would be left too little of the encoded scale.
            reach = np.clip((bound - ends[side]) * (2 * side - 1), 0, width)
            ends[side] += type(ends[side])(reach) * (2 * side - 1)
    return replace(column, minimum=ends[0], maximum=ends[1])

"""Bind written rules to the columns of one table, and infer the table's schema under them."""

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
from gpuimpute.rules.validation import clash
from gpuimpute.rules.view import RuledTable, holds
from gpuimpute.rules.written import EVERY, MAX_DECIMALS, RulesLike, naming, read_rules, suggest
from gpuimpute.table import Column, Schema, Table, infer_schema
from gpuimpute.table.base import LABELS, NUMBERS, TIMES, portable
from gpuimpute.table.parsing import as_number, comparable, is_numeral, iso_pattern, parse_times
from gpuimpute.table.schema import portable_name

# "*" gives these keys only to columns of numbers, which are known once the schema is.
_FOR_NUMBERS = (*BOUNDS, "shift", "decimals", "period", "monotone", "estimate")
_NOT_FOR_EVERY = ("equals", "one_of")


class Binding:
    """Rules on their way to a table.

    The constructor finds the columns that the rules name. That is enough for `view`, through which
    the schema is inferred. `finish` then adds what needs the schema, and checks the rules.

    Attributes
    ----------
    rules : dict
        The rule of each position in the table that has one.
    """

    def __init__(self, rules: RulesLike, table: Table, ignored: Collection[int] = ()) -> None:
        written, self.table = read_rules(rules), table
        self._positions = _positions_by_name(table) if written else {}
        self._every = written.pop(EVERY, {})
        for key in _NOT_FOR_EVERY:
            if key in self._every:
                raise InputError(
                    f"the rule {key} is for named columns, and cannot be given for '*'"
                )
        self._own = {at: keys for name, keys in written.items() for at in self._locate(name)}
        # The columns that a formula of "*" names are exempt from it, or they would need themselves.
        self._named_by_every = {at for _, at in self._bind(EVERY, -1, self._every).parts}

        self.rules: dict[int, ColumnRule] = {}
        covered = set(range(table.n_columns)).difference(ignored) if self._every else set()
        for position in sorted({*self._own, *covered}):
            shared = self._suiting_cells(position) if position in covered else {}
            keys = shared | self._own.get(position, {})
            self.rules[position] = self._read_as_numbers(self._bind(None, position, keys))
        self._in_order()  # A circle is refused before any work.

    @property
    def view(self) -> Table:
        """The table as the rules read it."""
        return RuledTable(self.table, self.rules) if self.rules else self.table

    @cached_property
    def parts(self) -> set[int]:
        """The positions of the columns that formulas name."""
        return self._named_by_every | {at for rule in self.rules.values() for _, at in rule.parts}

    def finish(
        self, ignore: Collection[int], keep: Collection[int], types: dict[int, bool], **options: Any
    ) -> tuple[Rules, Schema]:
        """Return the checked rules, and the schema. The arguments are those of `infer_schema`."""
        types = types | {at: True for at, rule in self.rules.items() if rule.one_of}
        types |= {at: rule.type == "category" for at, rule in self.rules.items() if rule.type}
        ignore, keep = set(ignore) - self.parts, {*keep, *self.parts}
        schema = infer_schema(self.view, ignore=ignore, keep=keep, types=types, **options)
        if not self.rules:
            return Rules(), schema

        for position in self.parts.difference(self.rules):
            self.rules[position] = self._bind(None, position, {})
        columns = list(schema.columns)
        for position, rule in self.rules.items():
            columns[position] = column = _fillable(columns[position], rule)
            self.rules[position] = self._completed(rule, column)
        modelled = tuple(column.position for column in columns if not column.reason)
        rules = Rules(self._in_order(), modelled)
        rules.check(Schema(tuple(columns), schema.named))
        for rule in rules.columns:
            self._warn_of_absent_levels(rule, columns)
            _warn_of_several_turns(rule, columns[rule.position])
            columns[rule.position] = _widened(columns[rule.position], rule)
        return rules, Schema(tuple(columns), schema.named)

    def _completed(self, rule: ColumnRule, column: Column) -> ColumnRule:
        """Add to a rule what depends on its column's type and values."""
        if shared := self._suiting_numbers(column):
            both = self._bind(None, rule.position, shared | self._own.get(rule.position, {}))
            added = {key: getattr(both, key) for key in shared}
            rule = replace(rule, **added, parts=tuple(dict(rule.parts + both.parts).items()))
        if column.kind == "float" and rule.decimals is None:
            rule = replace(rule, decimals=self._implied_decimals(rule, column))
        if rule.one_of is not None and column.levels:
            cells = self.view.read(rule.position)
            n_ones = int(holds(cells, [1], self.table.xp).sum())
            rule = replace(rule, share_of_ones=n_ones / int((~cells.missing).sum()))
        return replace(rule, extremes=(float(column.minimum), float(column.maximum)))

    @cached_property
    def _styles(self) -> dict[str, dict[str, Any]]:
        return styles_in(self.table.native) or {}

    def _implied_decimals(self, rule: ColumnRule, column: Column) -> int | None:
        """A fill that was rounded only when a file is written could end past a bound."""
        if rule.type == "integer":
            return 0
        style = self._styles.get(column.name)
        if style is None or not (rule.sets_values or rule.position in self.parts):
            return None
        decimals: int | None = style["decimals"]
        return decimals if decimals is not None and decimals <= MAX_DECIMALS else None

    def _locate(self, name: Any, prefix: str = "rules: ") -> list[int]:
        """The positions of the columns that have this name, or else of the one at this number."""
        if str(name) in self._positions:
            return self._positions[str(name)]
        if isinstance(name, int | np.integer) and 0 <= name < self.table.n_columns:
            return [int(name)]
        raise InputError(
            f"{prefix}there is no column {name!r}{suggest(name, self._positions)}; "
            f"{self.table._choices()}"
        )

    def _bind(self, name: Any, position: int, keys: dict[str, Any]) -> ColumnRule:
        """Make the rule of a column, with the position of each column that it names."""
        name, keys = name or portable_name(self.table.name_of(position)), dict(keys)
        if both := set(keys.get("missing", ())) & set(keys.get("keep", ())):
            raise InputError(f"the rule for {name!r} lists {both.pop()!r} as missing and as keep")
        if "predictors" in keys:
            with naming(name, "predictors", list(keys["predictors"])):
                found = (at for item in keys["predictors"] for at in self._locate(item, ""))
                keys["predictors"] = tuple(dict.fromkeys(found))
        texts = [keys[key] for key in FORMULAS if isinstance(keys.get(key), str)]
        # A formula that is exactly a column's name needs no backticks, however odd the name is.
        bare_names = tuple(
            (text, 0) for text in texts if text in self._positions and not is_numeral(text)
        )
        rule, parts = ColumnRule(name, position, **keys, parts=bare_names), {}
        for key, formula in rule.formulas.items():
            with naming(name, key, keys[key]):
                for part in formula.used:
                    parts[part], *others = self._locate(part, "")
                    if others:
                        raise InputError(f"several columns are called {part!r}")
        return replace(rule, parts=tuple(parts.items()))

    def _suiting_cells(self, position: int) -> dict[str, Any]:
        """The keys of "*" that suit a column, as far as its cells tell."""
        keys = {key: value for key, value in self._every.items() if key not in _FOR_NUMBERS}
        own = self._own.get(position, {})
        for key, other in (("missing", "keep"), ("keep", "missing")):
            if key in keys:
                keys[key] = tuple(code for code in keys[key] if code not in own.get(other, ()))
        if position in self._named_by_every:
            keys.pop("only_if", None)
        if "type" in keys or "format" in keys:
            suited_kinds = NUMBERS + LABELS if keys.get("type") == "category" else NUMBERS
            if self.table.read(position).kind not in suited_kinds or "format" in own:
                keys.pop("type", None)
            labels = self._labels(position, (keys | own).get("missing", ()))
            if "format" in keys and (
                not labels or parse_times(labels, keys["format"]).isna().any()
            ):
                del keys["format"]
        return keys

    def _suiting_numbers(self, column: Column) -> dict[str, Any]:
        """The keys of "*" that suit a column of numbers, and that its own keys do not exclude."""
        own = self._own.get(column.position, {})
        if column.kind not in NUMBERS or "equals" in own or column.position in self._named_by_every:
            return {}
        keys = [key for key in self._every if key in _FOR_NUMBERS]
        return {
            key: self._every[key] for key in keys if not any(clash(key, other) for other in own)
        }

    def _labels(self, position: int, codes: tuple[Any, ...]) -> list[Any]:
        """The distinct texts of a column, without the `codes` that a rule lists, such as "n.d.".

        A column that is not text has none.
        """
        cells, xp = self.table.read(position), self.table.xp
        if cells.kind not in ("text", "object"):
            return []
        is_ordinary = ~(cells.missing | holds(cells, codes, xp))
        indices = xp.unique(cells.values[is_ordinary])
        labels = cells.label_list()
        return [portable(labels[index]) for index in self.table.to_host(indices).tolist()]

    def _read_as_numbers(self, rule: ColumnRule) -> ColumnRule:
        """Read as numbers or dates a column that only a code such as "n.d." had made text."""
        codes = (rule.missing or ()) + rule.keep
        if rule.type or rule.format or not any(np.isnan(as_number(code)) for code in codes):
            return rule
        labels = [str(label) for label in self._labels(rule.position, codes)]
        if pattern := iso_pattern(labels):
            return replace(rule, format=pattern)
        if not labels or not all(map(is_numeral, labels)):
            return rule
        whole = all(float(label).is_integer() for label in labels)
        return replace(rule, type="integer" if whole else "number")

    def _in_order(self) -> tuple[ColumnRule, ...]:
        """The rules, each after those of the columns that it names."""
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
            if isinstance(text, str) and comparable(text) not in set(map(comparable, known)):
                warn_caller(
                    f"The rule only_if = {rule.only_if!r} for {rule.name!r} names {text!r}, which "
                    f"no row holds{suggest(text, known)}"
                )


def _positions_by_name(table: Table) -> dict[str, list[int]]:
    """The columns of an array have no names, so formulas call them x0, x1 and so on."""
    found: dict[str, list[int]] = {}
    for position in range(table.n_columns):
        found.setdefault(str(table.name_of(position)), []).append(position)
        if table.names is None:
            found[f"x{position}"] = [position]
    return found


def _fillable(column: Column, rule: ColumnRule) -> Column:
    """Let a column take the fills that its rule can give, though no observed cell has them."""
    if column.reason == "empty" and rule.equals is not None:
        return Column(column.name, column.position, "float", minimum=0.0, maximum=0.0)
    if rule.one_of is not None and len(column.levels) == 1:
        (level,) = column.levels
        if as_number(level) in (0, 1):
            return replace(column, levels=(level, type(level)(1 - int(as_number(level)))))
    return column


def _warn_of_several_turns(rule: ColumnRule, column: Column) -> None:
    least, greatest = rule.extremes
    if rule.period is not None and greatest - least > rule.period * steps_a_day(column) * 1.001:
        warn_caller(
            f"The values of {rule.name!r} span more than one turn of {rule.describe('period')}. "
            "Check the period, and whether some of the values are codes"
        )


def _widened(column: Column, rule: ColumnRule) -> Column:
    """Let the model reach past the observed range, towards a constant `min` and `max`."""
    width = column.maximum - column.minimum
    if column.levels or column.reason or width >= 2**53:
        return column

    def room_towards(key: str, end: Any, direction: int) -> Any:
        if (formula := rule.formulas.get(key)) is None or formula.used:
            return 0
        bound = formula.constant_value(column) * steps_a_day(column)
        # Further out, the observed values would be left too little of the encoded scale.
        return type(end)(np.clip((bound - end) * direction, 0, width))

    return replace(
        column,
        minimum=column.minimum - room_towards("min", column.minimum, -1),
        maximum=column.maximum + room_towards("max", column.maximum, 1),
    )

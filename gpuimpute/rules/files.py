"""What rules mean for the reading of a file, before any table exists.

A rule may name a value of a Stata, SPSS or SAS file by its code or by its label. Each column that
a rule speaks of is therefore read as codes, and the labels in the rule are turned into codes.
"""

from __future__ import annotations

import ast
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpuimpute.errors import InputError
from gpuimpute.io.base import Reader
from gpuimpute.io.options import DEFAULT_MARKERS, ReadOptions
from gpuimpute.progress import warn_caller
from gpuimpute.rules.formula import Formula, parse
from gpuimpute.rules.rule import FORMULAS
from gpuimpute.rules.view import holds
from gpuimpute.rules.written import EVERY, Written
from gpuimpute.table.arrow import read_arrow
from gpuimpute.table.parsing import as_number, comparable

_LISTS_OF_CODES = ("missing", "keep")
_KEYS_WITHOUT_VALUES = {"fill", "predictors", "only_if"}  # They say nothing of the column's cells.
_MOST_CODES_NAMED = 8


def keys_for(rules: Written, name: str) -> dict[str, Any]:
    """A column's own keys over those of "*". A code that it keeps is not missing in it."""
    own, every = rules.get(name, {}), dict(rules.get(EVERY, {}))
    if "missing" in every:
        every["missing"] = [code for code in every["missing"] if code not in own.get("keep", ())]
    return every | own


def reading_under(options: ReadOptions, rules: Written) -> ReadOptions:
    """The options with which to read a file that these rules are for.

    In a CSV file, a column's `missing` replaces the usual markers, and a `keep` code is never one.
    """
    markers, kept, texts, quantities, as_codes = {}, {}, [], [], []
    for name in map(str, rules):
        keys = keys_for(rules, name)
        if "missing" in keys or "keep" in keys:
            kept[name] = tuple(map(str, keys.get("keep", ())))
            listed = map(str, keys.get("missing", options.markers()))
            markers[name] = tuple(marker for marker in listed if marker not in kept[name])
        if name != EVERY and (keys.get("format") or keys.get("type") == "category"):
            texts.append(name)
        if keys.get("type") in ("integer", "number"):
            quantities.append(name)
        if set(keys) - _KEYS_WITHOUT_VALUES:
            as_codes.append(name)
        as_codes += [part for _, formula in _formulas(keys) for part in formula.used]
    return replace(
        options,
        own_markers=markers,
        own_kept=kept,
        texts=texts,
        quantities=quantities,
        as_codes=as_codes,
    )


def in_codes(rules: Written, reader: Reader) -> Written:
    """The same rules for the columns that `reader` gives as codes, with no label left in them."""
    code_of = {
        name: {label: code for code, label in labels.items()}
        for name, labels in reader.labels_of_codes().items()
    }
    if not code_of:
        return rules
    coded = {name: dict(keys) for name, keys in rules.items()}
    for name, codes in code_of.items():
        keys = keys_for(rules, name)
        own = coded.setdefault(name, {})
        for key in _LISTS_OF_CODES:
            if key in keys:
                own[key] = [codes.get(value, value) for value in keys[key]]
        if reader.is_category(name):
            own.setdefault("type", "category")
    for keys in coded.values():
        for key, formula in list(_formulas(keys)):
            labels = [
                (name, at) for name, at in _compared(formula) if at.value in code_of.get(name, ())
            ]
            for name, constant in labels:
                constant.value = code_of[name][str(constant.value)]
            if labels:
                keys[key] = _spelled(formula)
    return coded


def warn_of_unmatched_codes(rules: Written, reader: Reader) -> None:
    """Name each code in the rules that no cell of the file holds, since it may be mistyped."""
    wanted: dict[str, list[Any]] = defaultdict(list)
    for name, keys in rules.items():
        codes = [code for key in _LISTS_OF_CODES for code in keys.get(key, ())]
        # The usual markers are listed only so that they stay gaps, wherever they may occur.
        wanted[str(name)] += [code for code in codes if code not in ("", *DEFAULT_MARKERS)]
        for _, formula in _formulas(keys):
            # Words in a formula are checked later, when the rules are bound to the table.
            numbers = [(part, at.value) for part, at in _compared(formula)]
            for part, value in numbers:
                if not math.isnan(as_number(value)):
                    wanted[part].append(value)
    for name, codes in _unmatched(wanted, reader).items():
        shown = ", ".join(map(repr, codes[:_MOST_CODES_NAMED]))
        place = "no cell" if name == EVERY else f"no cell of {name!r}"
        warn_caller(f"The rules name {shown}, which {place} holds.")


def _unmatched(wanted: Mapping[str, list[Any]], reader: Reader) -> dict[str, list[Any]]:
    """Read the file only until every code has been met."""
    names = reader.schema.names
    columns = {
        name: names if name == EVERY else [name] for name in wanted if name in (EVERY, *names)
    }
    unmet: dict[str, list[Any]] = {}
    for name, own in columns.items():
        markers = [marker for column in own for marker in reader.markers_in(column)]
        # A number may have been spelled with a decimal comma, as in -200,0.
        as_gaps = {comparable(text) for one in markers for text in (one, one.replace(",", "."))}
        unmet[name] = [
            code for code in dict.fromkeys(wanted[name]) if comparable(code) not in as_gaps
        ]
    for chunk in reader.chunks() if any(unmet.values()) else ():
        for name, own in columns.items():
            for column in own if unmet[name] else ():
                cells = read_arrow(chunk.table[names.index(column)])
                unmet[name] = [code for code in unmet[name] if not holds(cells, [code], np).any()]
        if not any(unmet.values()):
            break
    return {name: codes for name, codes in unmet.items() if codes}


def _formulas(keys: Mapping[str, Any]) -> Iterator[tuple[str, Formula]]:
    """The formulas of one rule. One that cannot be parsed is refused later, by its rule's name."""
    for key in FORMULAS:
        if isinstance(keys.get(key), str):
            try:
                yield key, parse(keys[key])
            except InputError:
                continue


def _compared(formula: Formula) -> Iterator[tuple[str, ast.Constant]]:
    """Each column that a formula compares by ``==``, ``!=`` or ``in``, with the constant."""
    for node in ast.walk(formula.tree):
        if not isinstance(node, ast.Compare) or len(node.ops) > 1:
            continue
        if not isinstance(node.ops[0], ast.Eq | ast.NotEq | ast.In | ast.NotIn):
            continue
        column, other = node.left, node.comparators[0]
        if isinstance(other, ast.Name):
            column, other = other, column
        for item in other.elts if isinstance(other, ast.List | ast.Tuple) else [other]:
            match item:  # Python parses -9 as a sign before a constant.
                case ast.UnaryOp(ast.USub(), ast.Constant(value=int() | float() as size)):
                    item = ast.Constant(-size)
            if isinstance(column, ast.Name) and isinstance(item, ast.Constant):
                yield formula.names[int(column.id[1:])], item


def _spelled(formula: Formula) -> str:
    """The text of a formula. This uses up its tree."""
    for node in ast.walk(formula.tree):
        if isinstance(node, ast.Name) and node.id.startswith("_"):
            node.id = f"`{formula.names[int(node.id[1:])]}`"
    return ast.unparse(formula.tree)

"""Formulas over columns. They are parsed with `ast` and interpreted here, so they run no code.

Every value is float64, with NaN for unknown. A condition is 1, 0 or NaN, by SQL's logic.
"""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pandas as pd

from gpuimpute.backend.types import Array
from gpuimpute.errors import InputError
from gpuimpute.table import Column
from gpuimpute.table.base import NANOSECONDS

MAX_LENGTH, MAX_DEPTH = 4000, 120

_ARITHMETIC = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "mod",
    ast.Pow: "power",
}
_ORDERS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_MATCHES = (ast.Eq, ast.NotEq, ast.In, ast.NotIn)
_FUNCTIONS = ("log", "exp", "sqrt", "abs", "isna")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`([^`]*)`|([^\W\d]\w*)""")
_WORDS = {*_FUNCTIONS, "and", "or", "not", "in", "True", "False"}


@dataclass
class Operand:
    """A column as a formula sees it.

    Attributes
    ----------
    values : array
        Numbers, times in days, or the codes of text levels. NaN where there is no quantity.
    kept : dict
        For each of the column's kept codes, the rows that hold it.
    """

    column: Column
    values: Array
    kept: dict[Any, Array] = field(default_factory=dict)

    @property
    def is_text(self) -> bool:
        return any(isinstance(level, str) for level in self.column.levels)


@dataclass(frozen=True)
class Formula:
    """A checked expression. The name ``_3`` in `tree` stands for ``names[3]``."""

    tree: ast.expr
    names: tuple[str, ...]

    @cached_property
    def used(self) -> list[str]:
        return list(dict.fromkeys(self.names[int(node.id[1:])] for node in _columns(self.tree)))

    @property
    def constants(self) -> list[Any]:
        return [node.value for node in ast.walk(self.tree) if isinstance(node, ast.Constant)]

    def clauses(self) -> Iterator[Formula]:
        """Conditions that all hold exactly when this one does."""
        tree, parts = self.tree, []
        if isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And):
            parts = tree.values
        elif isinstance(tree, ast.UnaryOp) and isinstance(tree.op, ast.Not):
            inner = tree.operand
            if isinstance(inner, ast.BoolOp) and isinstance(inner.op, ast.Or):
                parts = [ast.UnaryOp(ast.Not(), part) for part in inner.values]
        for part in parts:
            yield from Formula(part, self.names).clauses()
        if not parts:
            yield self

    def evaluate(self, look_up: Callable[[str], Operand], xp: Any, like: Column | None) -> Array:
        """The value in each row, or one for all rows. Text is read as a time of `like`."""
        with np.errstate(all="ignore"):
            reader = _Interpreter(lambda name: look_up(self.names[int(name[1:])]), xp)
            values = reader.number(reader.visit(self.tree), like)
            return xp.where(xp.isfinite(values), values, np.nan)


def parse(text: str) -> Formula:
    """Raise InputError unless `text` holds only what a formula may."""
    if len(text) > MAX_LENGTH:
        raise InputError(f"it has {len(text):,} characters, and the limit is {MAX_LENGTH:,}")
    names: list[str] = []

    def rename(match: re.Match[str]) -> str:
        in_number = match[2] and text[match.start() - 1 : match.start()].isdigit()  # the e of 1e3
        if match.lastindex is None or match[2] in _WORDS or in_number:
            return match[0]
        if match[2] in ("true", "false"):
            return match[2].title()
        names.append(match[match.lastindex])
        return f" _{len(names) - 1} "

    try:
        tree = ast.parse(" ".join(_QUOTED.sub(rename, text).strip().splitlines()), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(
            "it cannot be read; compare with ==, put text in quotes and odd names in `backticks`"
        ) from error
    _check(tree, 0, len(names))
    return Formula(tree, tuple(names))


def single(name: str) -> Formula:
    """The formula that is just one column."""
    return Formula(ast.Name("_0"), (name,))


def constant(value: Any) -> Formula:
    return Formula(ast.Constant(value), ())


def _columns(tree: ast.expr) -> Iterator[ast.Name]:
    return (n for n in ast.walk(tree) if isinstance(n, ast.Name) and n.id not in _FUNCTIONS)


def _check(node: ast.expr, depth: int, n_names: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"it is nested more than {MAX_DEPTH} deep")
    parts: list[ast.expr] = []
    match node:
        case ast.Name(id=name) if re.fullmatch("_[0-9]+", name) and int(name[1:]) < n_names:
            pass
        case ast.Constant(value=value) if isinstance(value, str) or (
            isinstance(value, int | float) and abs(value) < 1e308
        ):
            pass
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            parts = [left, right]
        case ast.UnaryOp(ast.Not() | ast.USub() | ast.UAdd(), operand):
            parts = [operand]
        case ast.BoolOp(_, values):
            parts = values
        case ast.Call(ast.Name(id=name), [argument], []) if name in _FUNCTIONS:
            parts = [argument]
        case ast.Compare(left, [ast.In() | ast.NotIn()], [ast.List(items) | ast.Tuple(items)]):
            parts = [left, *items]
        case ast.Compare(left, ops, others) if all(
            type(o) in (*_ORDERS, *_MATCHES[:2]) for o in ops
        ):
            parts = [left, *others]
        case _:
            raise InputError(
                "a formula holds only columns (odd names in `backticks`), constants, "
                "+ - * / // % **, "
                f"comparisons, and, or, not, in [...], {', '.join(_FUNCTIONS)}"
            )
    for part in parts:
        _check(part, depth + 1, n_names)


def in_days(text: str, column: Column) -> float:
    """A time, a clock time or a duration, written as text, on the scale of formulas."""
    try:
        if column.kind == "datetime":
            time = pd.Timestamp(text)
            time = time if time.tzinfo else time.tz_localize(column.zone or "UTC")
            span = time - pd.Timestamp("1970-01-01", tz="UTC")
        else:
            span = pd.Timedelta(f"{text}:00" if text.count(":") == 1 else text)
        return float(span / pd.Timedelta(1, "D"))
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{text!r} is not a {column.kind}, as {column.name!r} is") from error


def steps_a_day(column: Column) -> float:
    """What turns a formula's value into the column's own count; 1 unless it holds times."""
    return NANOSECONDS["D"] / NANOSECONDS[column.step] if column.step else 1.0


@dataclass
class _Interpreter:
    """`visit` gives an Operand for a column, a constant as it is, and an array for the rest."""

    look_up: Callable[[str], Operand]
    xp: Any

    def visit(self, node: Any) -> Any:
        xp = self.xp
        match node:
            case ast.Name(id=name):
                return self.look_up(name)
            case ast.Constant(value=value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(value=int() | float() as value)):
                return -value
            case ast.BinOp(left, op, right):
                return getattr(xp, _ARITHMETIC[type(op)])(
                    *self.numbers(*map(self.visit, (left, right)))
                )
            case ast.UnaryOp(ast.Not(), operand):
                return 1.0 - self.truth(operand)
            case ast.UnaryOp(op, operand):
                return self.number(self.visit(operand)) * (-1 if isinstance(op, ast.USub) else 1)
            case ast.BoolOp(op, values):
                return self.join([self.truth(value) for value in values], isinstance(op, ast.Or))
            case ast.Call(ast.Name(id="isna"), [argument]):
                return self.is_gap(self.visit(argument)).astype(np.float64)
            case ast.Call(ast.Name(id=name), [argument]):
                return getattr(xp, name)(self.number(self.visit(argument)))
        sides = [node.left, *node.comparators]
        return self.join(list(map(self.compare, sides, node.ops, sides[1:])), False)

    def number(self, item: Any, like: Column | None = None) -> Array:
        if isinstance(item, Operand):
            if item.is_text:
                raise InputError(
                    f"{item.column.name!r} holds text, which can only be compared by ==, != or in"
                )
            return item.values
        if isinstance(item, str):
            if like is None or not like.step:
                raise InputError(f"the text {item!r} stands where a number is needed")
            item = in_days(item, like)
        return self.xp.asarray(item, dtype=np.float64)

    def numbers(self, left: Any, right: Any) -> tuple[Array, Array]:
        like = next((side.column for side in (left, right) if isinstance(side, Operand)), None)
        return self.number(left, like), self.number(right, like)

    def truth(self, node: ast.expr) -> Array:
        values = self.number(self.visit(node))
        return self.known(values != 0, values)

    def known(self, holds: Array, *given: Array) -> Array:
        unknown = reduce(operator.or_, map(self.xp.isnan, given))
        return self.xp.where(unknown, np.nan, holds.astype(np.float64))

    def join(self, truths: list[Array], either: bool) -> Array:
        """One true part settles "or", and one false part "and", whatever else is unknown."""
        settled = reduce(operator.or_, (truth == float(either) for truth in truths))
        return self.xp.where(settled, float(either), self.known(settled == either, *truths))

    def is_gap(self, item: Any) -> Array:
        if not isinstance(item, Operand):
            return self.xp.isnan(self.number(item))
        return reduce(
            lambda gaps, rows: gaps & ~rows, item.kept.values(), self.xp.isnan(item.values)
        )

    def compare(self, left: ast.expr, op: ast.cmpop, right: Any) -> Array:
        first = self.visit(left)
        if type(op) in _ORDERS:
            pair = self.numbers(first, self.visit(right))
            return self.known(_ORDERS[type(op)](*pair), *pair)
        options = right.elts if isinstance(op, ast.In | ast.NotIn) else [right]
        matches = [self.equal(first, self.visit(option)) for option in options]
        found = self.join(matches or [self.number(0)], True)
        return found if isinstance(op, ast.Eq | ast.In) else 1.0 - found

    def equal(self, left: Any, right: Any) -> Array:
        xp = self.xp
        if isinstance(right, Operand) and not isinstance(left, Operand):
            left, right = right, left
        if isinstance(left, Operand) and isinstance(right, str | int | float):
            if right in left.kept:
                found = left.kept[right]
            elif left.is_text:
                found = left.values == _code(left.column, right)
            else:
                found = left.values == self.number(right, left.column)
            return xp.where(self.is_gap(left), np.nan, found.astype(np.float64))
        if all(isinstance(side, Operand) and side.is_text for side in (left, right)):
            # The last entry is for the code -1: a level that the fitted rows did not have.
            codes = [*(_code(left.column, level) for level in right.column.levels), -2.0]
            theirs = xp.asarray(np.array(codes))[xp.nan_to_num(right.values).astype(np.int64)]
            return self.known(left.values == theirs, left.values, right.values)
        pair = self.numbers(left, right)
        return self.known(pair[0] == pair[1], *pair)


def _code(column: Column, level: Any) -> float:
    """The code of a level, as written or as text, or one that no row holds."""
    found = (column.levels.index(form) for form in (level, str(level)) if form in column.levels)
    return float(next(found, -2))

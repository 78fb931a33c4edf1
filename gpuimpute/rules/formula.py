"""Formulas over columns. They are parsed with `ast` and interpreted here, so they run no code.

Every value is float64, and NaN stands for an unknown one. A condition is 1, 0 or NaN, and follows
SQL's logic of three values: "unknown or true" is true, and "unknown and true" is unknown.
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
from gpuimpute.table.parsing import comparable

MAX_LENGTH, MAX_DEPTH = 4000, 120  # Deeper formulas could pass Python's limit on recursion.

_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow)
_ORDERS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_COMPARISONS = (*_ORDERS, ast.Eq, ast.NotEq)
_FUNCTIONS = ("log", "exp", "sqrt", "abs", "isna")
# A token is text in either kind of quotes, a name in backticks (group 1), or a word (group 2).
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`([^`]*)`|([^\W\d]\w*)""")
_WORDS = {*_FUNCTIONS, "and", "or", "not", "in", "True", "False"}
_NO_CODE = -2.0  # No row holds it. The code -1 stands for a level that the fitted rows lacked.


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
        return holds_text(self.column)


def holds_text(column: Column) -> bool:
    """Whether a column is a category whose levels are not all numbers."""
    return any(isinstance(level, str) for level in column.levels)


@dataclass(frozen=True)
class Formula:
    """A checked expression. The name ``_3`` in `tree` stands for ``names[3]``."""

    tree: ast.expr
    names: tuple[str, ...]

    @cached_property
    def used(self) -> list[str]:
        """The names of the columns that it reads, each once."""
        return list(dict.fromkeys(self.names[int(node.id[1:])] for node in _columns(self.tree)))

    @property
    def constants(self) -> list[Any]:
        return [node.value for node in ast.walk(self.tree) if isinstance(node, ast.Constant)]

    def clauses(self) -> Iterator[Formula]:
        """Split "a and b", or "not (a or b)", into conditions that must all hold."""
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
        """Return the value in each row, or a single one if no column is named.

        `look_up` gives the column of a name. A formula that is only text, such as a date, is read
        as a time of the column `like`.
        """
        with np.errstate(all="ignore"):
            reader = _Interpreter(lambda name: look_up(self.names[int(name[1:])]), xp)
            values = reader.number(reader.visit(self.tree), like)
            return xp.where(xp.isfinite(values), values, np.nan)

    def constant_value(self, like: Column) -> float:
        """The value of a formula that names no column."""
        no_columns: dict[str, Operand] = {}
        return float(self.evaluate(no_columns.__getitem__, np, like))


def parse(text: str) -> Formula:
    """Return the formula that `text` spells. Raise InputError if it holds anything else."""
    if len(text) > MAX_LENGTH:
        raise InputError(f"it has {len(text):,} characters, and the limit is {MAX_LENGTH:,}")
    names: list[str] = []

    def rename(match: re.Match[str]) -> str:
        """Give each column a name that Python can parse, whatever its own is."""
        in_number = match[2] and text[match.start() - 1 : match.start()].isdigit()  # the e of 1e3
        if match.lastindex is None or match[2] in _WORDS or in_number:
            return match[0]
        if match[2] in ("true", "false"):
            return match[2].title()
        names.append(match[match.lastindex])
        return f" _{len(names) - 1} "

    one_line = " ".join(_TOKEN.sub(rename, text).strip().splitlines())
    try:
        tree = ast.parse(one_line, mode="eval").body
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
    """The formula that is just a number, or a time written as text."""
    return Formula(ast.Constant(value), ())


def _columns(tree: ast.expr) -> Iterator[ast.Name]:
    return (n for n in ast.walk(tree) if isinstance(n, ast.Name) and n.id not in _FUNCTIONS)


def _check(node: ast.expr, depth: int, n_names: int) -> None:
    """Raise InputError at the first node that the interpreter does not know."""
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
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            parts = [left, right]
        case ast.UnaryOp(ast.Not() | ast.USub() | ast.UAdd(), operand):
            parts = [operand]
        case ast.BoolOp(_, values):
            parts = values
        case ast.Call(ast.Name(id=name), [argument], []) if name in _FUNCTIONS:
            parts = [argument]
        case ast.Compare(left, [ast.In() | ast.NotIn()], [ast.List(items) | ast.Tuple(items)]):
            parts = [left, *items]
        case ast.Compare(left, ops, others) if all(type(op) in _COMPARISONS for op in ops):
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
    """Walks a formula's tree.

    `visit` returns an Operand for a column, a constant as it is, and an array for anything else.
    Columns and constants stay apart until they are used, since `==` may compare them as text.
    """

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
                return self.calculate(self.visit(left), op, self.visit(right))
            case ast.UnaryOp(ast.Not(), operand):
                return 1.0 - self.truth(operand)
            case ast.UnaryOp(op, operand):
                return self.number(self.visit(operand)) * (-1 if isinstance(op, ast.USub) else 1)
            case ast.BoolOp(op, values):
                truths = [self.truth(value) for value in values]
                return self.join(truths, either=isinstance(op, ast.Or))
            case ast.Call(ast.Name(id="isna"), [argument]):
                return self.is_gap(self.visit(argument)).astype(np.float64)
            case ast.Call(ast.Name(id="log" | "exp" as name), [argument]):
                return self.on_host(getattr(np, name), self.number(self.visit(argument)))
            case ast.Call(ast.Name(id=name), [argument]):
                return getattr(xp, name)(self.number(self.visit(argument)))
        # What remains is a comparison, which may be a chain such as a < b < c.
        sides = [node.left, *node.comparators]
        return self.join(list(map(self.compare, sides, node.ops, sides[1:])), either=False)

    def calculate(self, left: Any, op: ast.operator, right: Any) -> Array:
        first, second = self.numbers(left, right)
        match op:
            case ast.Add():
                return first + second
            case ast.Sub():
                return first - second
            case ast.Mult():
                return first * second
            case ast.Div():
                return first / second
            case ast.FloorDiv():
                return self.divide_with_remainder(first, second)[0]
            case ast.Mod():
                return self.divide_with_remainder(first, second)[1]
        is_square = isinstance(right, int | float) and right == 2
        return first * first if is_square else self.on_host(np.power, first, second)

    def divide_with_remainder(self, first: Array, second: Array) -> tuple[Array, Array]:
        """Python's `divmod`. CuPy's own starts from floor(x / y), and so makes 2.0 // 0.2 ten."""
        remainder = self.xp.fmod(first, second)
        quotient = self.xp.rint((first - remainder) / second)
        # fmod's remainder has the sign of the dividend, and Python's that of the divisor.
        other_sign = (remainder != 0) & ((remainder < 0) != (second < 0))
        return quotient - other_sign, self.xp.where(other_sign, remainder + second, remainder)

    def on_host(self, function: Callable[..., Any], *arguments: Array) -> Array:
        """Call a function that a GPU would round differently, so that both devices agree."""
        if self.xp is np:
            return np.asarray(function(*arguments))
        return self.xp.asarray(function(*map(self.xp.asnumpy, arguments)))

    def number(self, item: Any, like: Column | None = None) -> Array:
        """What `visit` returned, as numbers. Text is read as a time of the column `like`."""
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
        if isinstance(item, int | float):
            return self.xp.full((), float(item))  # Unlike `asarray`, this copies nothing to a GPU.
        return self.xp.asarray(item, dtype=np.float64)

    def numbers(self, left: Any, right: Any) -> tuple[Array, Array]:
        """Both sides of an operator. Text on one side is a time of the column on the other."""
        like = next((side.column for side in (left, right) if isinstance(side, Operand)), None)
        return self.number(left, like), self.number(right, like)

    def truth(self, node: ast.expr) -> Array:
        values = self.number(self.visit(node))
        return self.known(values != 0, values)

    def known(self, holds: Array, *given: Array) -> Array:
        """`holds` as 1 or 0, and NaN wherever one of the values `given` is unknown."""
        unknown = reduce(operator.or_, map(self.xp.isnan, given))
        return self.xp.where(unknown, np.nan, holds.astype(np.float64))

    def join(self, truths: list[Array], either: bool) -> Array:
        """Join conditions by "or" if `either`, and otherwise by "and".

        One true part settles "or", and one false part settles "and", whatever else is unknown.
        """
        settled = reduce(operator.or_, (truth == float(either) for truth in truths))
        return self.xp.where(settled, float(either), self.known(settled == either, *truths))

    def is_gap(self, item: Any) -> Array:
        """The rows without a value. A kept code has no quantity, but it is no gap."""
        if not isinstance(item, Operand):
            return self.xp.isnan(self.number(item))
        gaps = self.xp.isnan(item.values)
        for has_code in item.kept.values():
            gaps = gaps & ~has_code
        return gaps

    def compare(self, left: ast.expr, op: ast.cmpop, right: Any) -> Array:
        first = self.visit(left)
        if type(op) in _ORDERS:
            pair = self.numbers(first, self.visit(right))
            return self.known(_ORDERS[type(op)](*pair), *pair)
        options = right.elts if isinstance(op, ast.In | ast.NotIn) else [right]
        matches = [self.equal(first, self.visit(option)) for option in options]
        found = self.join(matches or [self.number(0)], either=True)
        return found if isinstance(op, ast.Eq | ast.In) else 1.0 - found

    def equal(self, left: Any, right: Any) -> Array:
        """Compare a column with a constant, two columns of text, or two numbers."""
        xp = self.xp
        if isinstance(right, Operand) and not isinstance(left, Operand):
            left, right = right, left
        if isinstance(left, Operand) and isinstance(right, str | int | float):
            kept = {comparable(code): rows for code, rows in left.kept.items()}
            if comparable(right) in kept:
                found = kept[comparable(right)]
            elif left.is_text:
                found = reduce(operator.or_, (left.values == c for c in _codes(left.column, right)))
            else:
                found = left.values == self.number(right, left.column)
            return xp.where(self.is_gap(left), np.nan, found.astype(np.float64))
        if all(isinstance(side, Operand) and side.is_text for side in (left, right)):
            # Translate the right column's codes into the left's. The last entry is for the code -1.
            own = {comparable(level): code for code, level in enumerate(left.column.levels)}
            codes = [
                *(own.get(comparable(level), _NO_CODE) for level in right.column.levels),
                _NO_CODE,
            ]
            theirs = xp.asarray(np.array(codes))[xp.nan_to_num(right.values).astype(np.int64)]
            return self.known(left.values == theirs, left.values, right.values)
        pair = self.numbers(left, right)
        return self.known(pair[0] == pair[1], *pair)


def _codes(column: Column, level: Any) -> list[float]:
    """The codes of the levels that a constant names. The number 1 names "1" and "1.0" alike."""
    if isinstance(level, str) and level in column.levels:
        return [float(column.levels.index(level))]
    wanted = comparable(level), str(level)
    codes = [float(k) for k, known in enumerate(column.levels) if comparable(known) in wanted]
    return codes or [_NO_CODE]

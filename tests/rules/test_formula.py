"""Formulas, against Python's arithmetic and SQLite's logic of unknown values."""

import itertools
import math
import sqlite3

import numpy as np
import pandas as pd
import pytest

import gpuimpute as gi
from gpuimpute.rules.formula import Operand, parse
from gpuimpute.table import Column


def evaluate(text, columns, xp=np):
    def look_up(name):
        return Operand(Column(name, 0, "float"), xp.asarray(columns[name]))

    found = parse(text).evaluate(look_up, xp, None)
    return np.broadcast_to(found if xp is np else found.get(), columns["a"].shape)


def random_sum(rng, depth):
    if not depth:
        return str(rng.choice(["a", "b", "c", "0.2", "3", "(-1.5)"]))
    first, second = (random_sum(rng, rng.integers(depth)) for _ in range(2))
    forms = [f"({first} {operator} {second})" for operator in ("+", "-", "*", "/", "//", "%")]
    forms += [f"(-{first})", f"abs({first})", f"sqrt({first})", f"{first} ** 2"]
    return str(rng.choice(forms))


def in_python(text, row):
    try:
        return eval(text, {"sqrt": math.sqrt, "log": math.log, "exp": math.exp}, row)
    except (ZeroDivisionError, ValueError):
        return None


@pytest.fixture
def numbers():
    rng = np.random.default_rng(0)
    columns = {name: rng.normal(0, 3, 40).round(1) for name in "abc"}
    columns["a"][0], columns["b"][0] = 2.0, 0.2
    return columns


def test_arithmetic_is_pythons(numbers):
    rng, rows = np.random.default_rng(1), pd.DataFrame(numbers).to_dict("records")
    texts = ["a // b", "a % b", "log(a) + exp(b)", "abs(a) ** b", "-a ** 2", "1e1 * a - b - c"]
    for text in texts + [random_sum(rng, 3) for _ in range(150)]:
        expected = np.array([in_python(text, row) for row in rows], float)
        known = ~np.isnan(expected)
        found = evaluate(text, numbers)
        np.testing.assert_allclose(found[known], expected[known], rtol=1e-12, err_msg=text)


@pytest.mark.parametrize("text", ["a / (b - b)", "log(-abs(a))", "sqrt(-1 - abs(a))", "a % 0"])
def test_what_has_no_finite_value_is_unknown(text, numbers):
    assert np.isnan(evaluate(text, numbers)).all()


def test_arithmetic_has_the_same_bits_on_both_devices(cuda):
    rng = np.random.default_rng(0)
    columns = {name: rng.normal(0, 3, 20_000).round(1) + 0.2 for name in "ab"}
    assert float(cuda.asarray(2.0) // 0.2) == 10  # which is why a formula may not use CuPy's own
    for text in ("a // b", "a % b", "log(a)", "exp(a / b)", "abs(a) ** b", "a ** 2", "sqrt(a)"):
        np.testing.assert_array_equal(evaluate(text, columns, cuda), evaluate(text, columns), text)


def random_condition(rng, depth):
    """Text that means the same in a formula and in SQL."""
    if not depth:
        return str(rng.choice(["a < b", "b >= 1", "a == c", "c != 2", "a in (0, 2)", "isna(b)"]))
    first, second = (random_condition(rng, rng.integers(depth)) for _ in range(2))
    return str(rng.choice([f"({first} and {second})", f"({first} or {second})", f"(not {first})"]))


def test_unknown_values_follow_the_logic_of_sql():
    rows = list(itertools.product([0, 1, 2, None], repeat=3))
    columns = dict(zip("abc", np.array(rows, float).T, strict=True))
    database, rng = sqlite3.connect(":memory:"), np.random.default_rng(0)
    database.execute("create table t (a, b, c)")
    database.executemany("insert into t values (?, ?, ?)", rows)
    for text in (random_condition(rng, 3) for _ in range(100)):
        found = database.execute(f"select {text.replace('isna(b)', '(b is null)')} from t")
        np.testing.assert_array_equal(evaluate(text, columns), np.array(list(found), float)[:, 0])
    database.close()


def test_times_are_counted_in_days_and_names_may_be_odd():
    start = pd.Series(pd.to_datetime(["2024-02-27", "2024-03-01", "2023-12-31"]))
    end = start + pd.to_timedelta([3, 10, 1.5], "D")
    table = pd.DataFrame({"came in": start, "left": end, "stay": [3, 10, None]})
    rules = {"stay": {"equals": "left - `came in`"}}
    assert gi.impute(table, rules=rules, method="rough").stay[2] == pytest.approx(1.5)

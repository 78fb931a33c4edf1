"""Fills that formulas tie together, against the answers of algebra and of a search."""

import itertools
import warnings

import numpy as np
import pandas as pd
import pytest

import gpuimpute as gi

SUM = {"total": {"equals": "a + b + c"}}


def fill(table, rules, **options):
    """The rough fill, whose first guesses are far off, and the text of its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        filled = gi.impute(table, rules=rules, method="rough", **options)
    return filled, "\n".join(str(warning.message) for warning in caught)


def parts_and_total(n=300, whole=False):
    rng = np.random.default_rng(0)
    truth = pd.DataFrame(rng.uniform(0, 20, (n, 3)), columns=["a", "b", "c"])
    truth = truth.round() if whole else truth
    truth["total"] = truth.sum(axis=1)
    table = truth.mask(rng.random(truth.shape) < 0.25)
    return truth, table.astype("Int64") if whole else table


@pytest.mark.parametrize("whole", [False, True])
def test_a_sum_holds_in_every_row_and_gives_back_a_single_gap(whole):
    truth, table = parts_and_total(whole=whole)
    filled, said = fill(table, SUM)
    filled, single = filled.astype(float), table.isna().sum(axis=1) == 1
    np.testing.assert_allclose(filled.a + filled.b + filled.c, filled.total, atol=1e-9)
    np.testing.assert_allclose(filled[single], truth[single], atol=1e-9)
    assert (filled >= 0).all().all() and "rule" not in said


@pytest.mark.parametrize("formula", ["a / b ** 2", "log(a) - sqrt(b)", "exp(a / 9) * b"])
def test_a_curved_formula_is_solved_for_either_part(formula):
    truth = pd.DataFrame(np.random.default_rng(0).uniform(1, 9, (60, 2)), columns=["a", "b"])
    truth["y"] = truth.eval(formula)
    table = truth.mask(np.arange(60)[:, None] % 6 == [0, 1, 2])
    np.testing.assert_allclose(fill(table, {"y": {"equals": formula}})[0], truth, rtol=1e-9)


def test_two_equations_are_met_at_once():
    truth = pd.DataFrame(np.random.default_rng(0).uniform(1, 9, (60, 2)), columns=["a", "b"])
    truth = truth.assign(s=truth.a + truth.b, d=truth.a - 2 * truth.b)
    table = truth.copy()
    table.loc[:9, ["a", "b"]] = np.nan
    filled, _ = fill(table, {"s": {"equals": "a + b"}, "d": {"equals": "a - 2 * b"}})
    np.testing.assert_allclose(filled, truth, atol=1e-6)


def test_gaps_are_filled_exactly_where_a_search_finds_that_bounds_allow_the_sum():
    complete = [(a, b, a + b) for a in range(2, 6) for b in range(1, 5)]
    cases = [(None, b, total) for b in (None, 1, 4) for total in range(13)]
    table = pd.DataFrame(complete + cases, columns=["a", "b", "total"], dtype="Int64")
    rules = {"a": {"min": 2, "max": 5}, "b": {"min": 1, "max": 4}, "total": {"equals": "a + b"}}
    filled, said = fill(table, rules)
    for (_, b, total), row in zip(cases, filled[len(complete) :].itertuples(), strict=True):
        options = itertools.product(range(2, 6), range(1, 5) if b is None else [b])
        solutions = [pair for pair in options if sum(pair) == total]
        assert (row.a, row.b) in solutions if solutions else pd.isna(row.a), row
    assert "Gaps in 'a' that stay" in said


def test_a_fill_that_a_bound_keeps_just_short_of_its_sum_is_reported():
    table = pd.DataFrame({"a": [10, 500, 990, None], "b": [1.0, 2, 3, 8], "s": [11, 502, 993, 17]})
    filled, said = fill(table, {"a": {"min": 10}, "s": {"equals": "a + b"}})
    assert filled.a[3] == 10 and "miss the rule equals = 'a + b' for 's' a little" in said


def test_a_remainder_is_not_negative_while_a_filled_part_can_give_way():
    table = parts_and_total(whole=True)[1]
    rules = {"c": {"equals": "total - a - b"}}
    filled, said = fill(table, rules)
    assert (filled >= 0).all().all() and (filled.a + filled.b + filled.c == filled.total).all()
    assert "rule" not in said
    table.iloc[0] = [5, 5, None, 8]
    filled, said = fill(table, rules)
    assert filled.c[0] == -2 and "makes negative" in said


def test_an_observed_end_pulls_a_filled_start_just_before_it():
    table = pd.DataFrame({"start": [10, 20, 30, None, None], "end": [15.0, 25, 35, 12.5, 40]})
    assert fill(table, {"end": {"min": "start"}})[0].start.tolist()[3:] == [12.5, 20]


def test_no_row_depends_on_the_rows_beside_it():
    table = parts_and_total(40)[1]
    imputer = gi.RoughImputer(rules=SUM | {"a": {"max": "b + 12"}})
    with warnings.catch_warnings(action="ignore"):
        together = imputer.fit_transform(table)
        alone = pd.concat(imputer.transform(table[i : i + 1]) for i in range(len(table)))
    pd.testing.assert_frame_equal(alone, together, check_exact=True)


def test_a_sum_takes_few_array_calls_on_a_gpu(counters):
    table = parts_and_total()[1]
    found = fill(table, SUM, device="cuda")[0]
    assert counters.operations < 4000, counters
    pd.testing.assert_frame_equal(found, fill(table, SUM, device="cpu")[0], check_exact=True)

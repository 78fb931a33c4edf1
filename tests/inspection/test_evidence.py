"""Findings follow from what the values show, whatever their digits or the columns' names."""

import tomllib

import numpy as np
import pandas as pd
import pytest

import gpuimpute as gi

N = 1000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def kinds_of(table):
    return {name: each.kind for each in gi.inspect(table).found for name in each.columns}


def with_code(values, code, n_rows=30):
    return np.where(np.arange(len(values)) < n_rows, code, np.round(values, 1))


@pytest.mark.parametrize("code", [-200, -(2**31), 888, 4711, -234.5])
def test_a_value_that_repeats_far_off_is_a_code_whatever_its_digits(rng, code):
    table = pd.DataFrame({"t": with_code(rng.normal(18, 9, N), code)})
    assert gi.inspect(table).rules == {"t": {"missing": [code]}}


def test_a_code_in_one_column_confirms_it_where_it_lies_nearer(rng):
    near = pd.DataFrame({"near": with_code(rng.uniform(-100, 200, N), -200)})
    assert not gi.inspect(near).rules
    both = near.assign(far=with_code(rng.normal(18, 9, N), -200))
    assert gi.inspect(both).rules == {name: {"missing": [-200]} for name in both}


def test_a_nine_after_a_scale_is_sure_once_several_items_share_it(rng):
    items = pd.DataFrame(rng.choice([1, 2, 3, 4, 5, 9], (N, 3)), columns=list("abc"))
    assert kinds_of(items[["a"]]) == {"a": "possible code"}
    assert kinds_of(items) == dict.fromkeys("abc", "code")


def test_real_values_that_repeat_are_no_codes(rng):
    table = pd.DataFrame(
        {
            "one_large_state": np.repeat([*rng.lognormal(10, 1, 49).round(), 2e6], 20),
            "capped": np.minimum(rng.normal(60, 20, N).round(), 90),
            "often_zero": np.where(rng.random(N) < 0.3, 0, rng.normal(900, 20, N).round()),
            "dose": rng.choice([1, 2, 5, 200], N),
        }
    )
    assert "code" not in kinds_of(table).values()


def test_one_cause_gives_one_finding_and_one_line_of_warning(rng):
    table = pd.DataFrame({f"s{k}": with_code(rng.normal(18, 9, N), -200) for k in range(9)})
    found = gi.inspect(table)
    assert found.findings["columns"].tolist() == [list(table)]
    assert (
        tomllib.loads(found.to_toml())
        == found.rules
        == {name: {"missing": [-200]} for name in table}
    )
    with pytest.warns(gi.GpuImputeWarning, match="7 more columns: 's2'") as caught:
        gi.impute(table, method="rough", rules={"s0": {"missing": [-200]}})
    assert len(str(caught[0].message).splitlines()) == 2


@pytest.mark.parametrize(
    ("label", "says_no"),
    [("No", True), ("never smoked", True), ("non-smoker", True), ("North", False), ("Nov", False)],
)
def test_only_a_whole_word_says_no(rng, label, says_no):
    answer = rng.choice([label, "b", "c"], N)
    table = pd.DataFrame({"q": answer, "v": np.where(answer == label, np.nan, rng.normal(size=N))})
    assert kinds_of(table) == {"v": "does not apply" if says_no else "missing by design"}


def test_a_dummy_for_a_period_is_no_answer_whatever_its_name(rng):
    def kind(flag, **more):
        table = pd.DataFrame({"q17": flag * 1, "v": np.where(flag, rng.normal(size=N), np.nan)})
        return kinds_of(table.assign(**more))["v"]

    year = rng.choice([1990, 1995, 2000], N)
    assert kind(year == 2000) == "does not apply"
    assert kind(year == 2000, when=year) == "missing by design"
    assert kind(np.arange(N) % 4 == 3) == "missing by design"


def test_an_order_with_a_few_exceptions_is_drafted_and_holds_for_the_fills(rng):
    part = rng.lognormal(4, 0.8, N).round()
    whole = (part * (1 + rng.exponential(0.4, N))).round()
    whole[:3] = 1
    table = pd.DataFrame({"a": part, "b": whole}).mask(rng.random((N, 2)) < 0.1)
    rules = gi.inspect(table).rules
    assert rules["b"]["min"] == "a"
    with pytest.warns(gi.GpuImputeWarning):
        filled = gi.impute(table, rules=rules, method="rough")[table.isna().any(axis=1)]
    assert (filled["a"] <= filled["b"]).all()


def test_columns_that_seldom_cross_by_chance_are_in_no_order(rng):
    size = rng.normal(100, 20, N)
    table = pd.DataFrame({"min": size, "max": size + rng.normal(8, 3, N)})
    assert not gi.inspect(table.mask(rng.random((N, 2)) < 0.1)).rules


@pytest.mark.parametrize("formula", ["a + b + c", "a - b", "a * c", "a / b ** 2"])
@pytest.mark.parametrize("mistyped", ["a", "result"])
def test_a_formula_survives_a_few_typing_errors(rng, formula, mistyped):
    table = pd.DataFrame(rng.uniform(1, 9, (N, 5)), columns=list("abcde"))
    table["result"] = table.eval(formula)
    table.loc[::125, mistyped] *= 100
    (found,) = (each for each in gi.inspect(table).found if each.kind == "formula")
    assert "all but 8 of" in found.message
    right = table.index % 125 > 0
    np.testing.assert_allclose(table.eval(found.rule["equals"])[right], table[found.column][right])


def test_a_subtotal_does_not_hide_the_total(rng):
    table = pd.DataFrame(rng.integers(1, 6, (N, 5)), columns=list("abcde"))
    table = table.eval("some = a + b + c").eval("every = a + b + c + d + e")
    assert gi.inspect(table).rules == {
        "some": {"equals": "a + b + c"},
        "every": {"equals": "a + b + c + d + e"},
    }


@pytest.mark.parametrize("n_items", [4, 30])
def test_a_total_of_the_answered_items_is_told_from_a_true_total(rng, n_items):
    answers = pd.DataFrame(rng.integers(1, 6, (N, n_items))).add_prefix("q")
    given = answers.mask(rng.random(answers.shape) < 0.2)
    found = gi.inspect(given.assign(score=given.sum(axis=1)))
    assert found.found[-1].kind == "total of answers" and "score" not in found.rules
    assert found.found[-1].rule == {"equals": " + ".join(answers)}
    if n_items == 4:
        assert kinds_of(given.assign(score=answers.sum(axis=1)))["score"] == "formula"


@pytest.mark.parametrize(
    ("effects", "is_offered"),
    [
        ([0, 3, -1, 2, 0], True),
        ([0, 1, 2, 3, 4], False),
        ([0, 2, 3, 2, 0], False),
        ([0] * 5, False),
    ],
)
def test_codes_are_offered_as_categories_only_if_they_behave_unordered(rng, effects, is_offered):
    code = rng.integers(5, size=N)
    table = pd.DataFrame({"v": code + 1.0, "y": np.take(effects, code) + rng.normal(size=N)})
    table.loc[::10, "v"] = np.nan
    found = gi.inspect(table)
    assert ("possible category" in set(found.findings["kind"])) == is_offered
    assert found.rules == {"v": {"type": "integer"}}


def test_the_result_is_short_and_its_html_keeps_names_as_text(rng):
    columns = {f"<i>{k}": with_code(rng.normal(size=N), -200 - k) for k in range(30)}
    found = gi.inspect(pd.DataFrame(columns))
    assert len(found.found) == 30 and len(repr(found).splitlines()) == 12
    assert "<i>" not in found._repr_html_() and "&lt;i&gt;29" in found._repr_html_()
    assert "the other values run from" in found._repr_html_()

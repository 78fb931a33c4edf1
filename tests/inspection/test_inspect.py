"""Each kind of finding, on a table built to have it, and none on tables that are in order."""

import tomllib
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpuimpute as gi
from tests.cli.conftest import command  # noqa: F401

N = 400
EXAMPLES = Path(__file__).parents[2] / "examples"
rng = np.random.default_rng(0)
GAPS, FEW = rng.random(N) < 0.1, np.arange(N) % 50 == 0
X, SIZE, OTHER = rng.normal(size=N), rng.uniform(1, 9, N), rng.uniform(2, 5, N)
AGE, SMOKES = rng.integers(18, 70, N), rng.random(N) < 0.4
DAYS = pd.Series(pd.date_range("2021-01-01", periods=N))
BASE = pd.DataFrame({"x": X, "size": SIZE, "other": OTHER, "smokes": np.where(SMOKES, "yes", "no")})

# The column's name and values, the kind of finding, its rule, and whether an ordinary run warns.
CASES = [
    ("v", np.where(FEW, -99, AGE), "code", {"missing": [-99]}, True),
    ("v", np.where(FEW, 99999, AGE), "code", {"missing": [99999]}, True),
    ("v", np.where(FEW, 999.9, X), "code", {"missing": [999.9]}, True),
    (
        "v",
        DAYS.astype("M8[s]").mask(FEW, np.datetime64("9999-12-31")),
        "code",
        {"missing": ["9999-12-31"]},
        True,
    ),
    ("v", np.where(FEW, 9, AGE % 5 + 1), "possible code", {"missing": [9]}, False),
    ("v", np.where(np.arange(N) == 5, 170.0, 1.7 + X / 10), "wild value", {"missing": [170]}, True),
    ("v", np.where(FEW, " ", rng.choice(list("abc"), N)), "stand-in", {"missing": [" "]}, True),
    (
        "v",
        np.where(FEW, "unknown", rng.choice(list("abc"), N)),
        "possible stand-in",
        {"missing": ["unknown"]},
        False,
    ),
    (
        "v",
        np.where(SMOKES, X + OTHER, np.nan),
        "does not apply",
        {"only_if": "smokes == 'yes'"},
        True,
    ),
    ("v", np.where(SIZE > 3, OTHER + X, np.nan), "missing by design", None, False),
    ("v", rng.integers(10**9, 10**10, N), "identifier", {"fill": False}, True),
    ("zip_code", rng.choice([67301, 10115, 80331], N), "identifier", {"type": "category"}, True),
    ("v", DAYS.dt.strftime("%Y%m%d").astype(int), "time as number", {"format": "%Y%m%d"}, True),
    (
        "v",
        rng.integers(24, size=N) * 100 + rng.integers(60, size=N),
        "time as number",
        {"format": "%H%M"},
        True,
    ),
    (
        "notes",
        pd.Series(rng.choice(["call back", "moved"], N)).where(X > 1),
        "notes",
        {"fill": False},
        True,
    ),
    ("v", (SIZE / OTHER**2).round(4), "formula", {"equals": "size / other ** 2"}, False),
    ("v", SIZE + OTHER, "formula", {"equals": "size + other"}, False),
    ("v", 2.54 * SIZE, "formula", {"equals": "2.54 * size"}, False),
    ("v", SIZE + rng.exponential(size=N), "order", {"min": "size"}, False),
    (
        "v",
        SIZE + np.where(np.arange(N) == GAPS.argmin(), 0, rng.gamma(9, 0.2, N)),
        "possible order",
        {"min": "size"},
        False,
    ),
    ("v", np.where(SMOKES, 0.5, 1.5), "two values", {"type": "category"}, False),
    ("v", np.where(SMOKES, np.nan, X + OTHER), "missing by design", None, False),
    ("v", AGE, "whole numbers", {"type": "integer"}, False),
]


def warnings_of(table, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        filled = gi.impute(table, random_state=0, **{"method": "rough"} | options)
    return filled, "\n".join(str(each.message) for each in caught)


@pytest.mark.parametrize(
    ("name", "values", "kind", "rule", "warns"), CASES, ids=[c[2] for c in CASES]
)
def test_a_finding_has_its_rule_and_the_rule_ends_the_warning(name, values, kind, rule, warns):
    table = BASE.assign(**{name: pd.Series(values).mask(GAPS)})
    found = gi.inspect(table)
    (row,) = found.findings.query("column == @name and kind == @kind").itertuples()
    assert rule in (None, row.rule)
    assert {
        name: keys for name, keys in tomllib.loads(found.to_toml()).items() if keys
    } == found.rules
    filled, said = warnings_of(table)
    assert (row.message in said) == warns and filled.notna().all().all()
    assert "may spoil" not in warnings_of(table, rules=found.rules)[1]


@pytest.mark.parametrize("dtype", ["float64", "Int64"])
@pytest.mark.parametrize("codes", [(0, 1), (1, 2), (-1, 1), (1, 5)])
def test_the_draft_keeps_a_column_of_two_codes_to_them(codes, dtype):
    table = BASE[["x"]].assign(arm=pd.Series(np.where(SMOKES, *codes), dtype=dtype).mask(GAPS))
    filled = gi.impute(table, rules=gi.inspect(table).rules, random_state=0)
    assert set(filled["arm"]) == set(codes)


def test_a_count_of_the_rows_is_no_identifier():
    found = gi.inspect(BASE.assign(t=np.arange(N), founded=1600 + np.arange(N))).findings
    assert found["kind"].tolist() == ["row number"] * 2


@pytest.mark.parametrize("labels", [("male", "female"), (1, 2)])
def test_a_question_for_one_sex_does_not_apply_to_the_other(labels):
    table = BASE[["x"]].assign(sex=np.where(SMOKES, *labels), births=np.where(SMOKES, np.nan, SIZE))
    assert gi.inspect(table).rules == {"births": {"only_if": f"sex == {labels[1]!r}"}}


def test_a_panel_shows_its_group_and_time():
    table = BASE.assign(shop=np.arange(N) // 10 * 7, year=2000 + np.arange(N) % 10)
    found = gi.inspect(table).findings.set_index("kind")["column"]
    assert (found["group"], found["time"]) == ("shop", "year")


@pytest.mark.parametrize("name", ["iris.csv", "penguins.csv", "spam.csv.gz"])
def test_the_examples_draw_no_warning(name):
    assert warnings_of(pd.read_csv(EXAMPLES / name), method="auto", n_estimators=4)[1] == ""


@pytest.mark.parametrize("seed", range(10))
def test_heavy_tails_counts_and_scattered_gaps_draw_no_warning(seed):
    rng = np.random.default_rng(seed)
    columns = [rng.lognormal(0, 2, N), rng.poisson(3, N), rng.zipf(2, N), rng.integers(-3, 4, N)]
    columns += [
        rng.integers(90, 100, N),
        rng.choice(["NA", "ZA", "US"], N),
        rng.integers(2, size=N),
    ]
    table = pd.DataFrame(dict(zip("abcdefg", columns, strict=True)))
    assert warnings_of(table.mask(rng.random(table.shape) < 0.3))[1] == ""


@pytest.mark.parametrize(
    "table", [[[1.0]], [[None, 1e308], [None, -1e308], [None, 0]], pd.DataFrame({"a": [[1], [2]]})]
)
def test_odd_shapes_have_no_findings(table):
    assert gi.inspect(table).findings.empty


def test_rules_for_a_plain_array_name_its_positions():
    values = np.column_stack([SIZE, OTHER, np.where(GAPS, np.nan, SIZE * OTHER)])
    filled = gi.impute(values, method="rough", rules=gi.inspect(values).rules)
    np.testing.assert_allclose(filled[:, 2], SIZE * OTHER)


def test_a_smooth_series_without_time_gets_a_hint_and_a_sorted_column_does_not():
    walk = pd.Series(np.random.default_rng(0).normal(size=N).cumsum()).mask(GAPS)
    table = BASE.assign(walk=walk, ranked=pd.Series(np.sort(X)).mask(GAPS), step=np.arange(N))
    said = warnings_of(table.drop(columns="step"), method="auto")[1]
    assert "Neighbouring rows predict 'walk' far" in said
    assert warnings_of(table.drop(columns="ranked"), method="auto", time="step")[1] == ""


def test_the_drafted_file_is_taken_back_whatever_the_names(command):  # noqa: F811
    name = 'a "b"\n[c].#'
    table = BASE.assign(**{name: np.where(FEW, -99, AGE), "per day": np.where(SMOKES, AGE, np.nan)})
    table.mask(GAPS[:, None] & (table.columns == name)).to_csv("in.csv", index=False, na_rep="NA")
    assert "-99" in command("inspect in.csv -o rules.toml").out
    assert "exists" in command("inspect in.csv -o rules.toml", status=2).err
    assert command("inspect in.csv --json").summary["rules"][name]["missing"] == [-99, "NA"]
    assert not command("impute in.csv -o out.csv --rules rules.toml --strict --json").summary[
        "warnings"
    ]
    filled = pd.read_csv("out.csv")
    assert filled[name].min() >= 18 and (filled["per day"].notna() == SMOKES).all()

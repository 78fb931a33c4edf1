"""No fill or draw breaks a rule, and no observed cell changes."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpuimpute as gi
from tests.cli.conftest import command  # noqa: F401
from tests.imputation.imputers import SETTINGS, every_imputer, maker

pytestmark = pytest.mark.filterwarnings("ignore::gpuimpute.GpuImputeWarning")


def survey(seed=0, n=300):
    rng = np.random.default_rng(seed)
    age, smokes = rng.integers(18, 80, n), rng.random(n) < 0.4
    table = pd.DataFrame(
        {
            "age": age.astype(float),
            "smoker": np.where(smokes, "yes", "no"),
            "a day": np.where(smokes, rng.integers(1, 30, n), np.nan),
            "began": np.where(smokes, age - rng.integers(0, 4, n), np.nan),
            "height": rng.normal(1.7, 0.1, n),
            "weight": rng.normal(75, 12, n),
            "income": rng.normal(75, 12, n),
            "item": rng.choice([1, 2, 3, 4, 5, 6, 9], n).astype(float),
        }
    )
    table["bmi"] = table.weight / table.height**2
    return table.mask(rng.random(table.shape) < 0.15)


# Each rule, with the rows of a filled table in which it holds.
RULES = {
    "a day": (
        {"only_if": "smoker == 'yes'", "type": "integer"},
        "(smoker == 'yes') & (`a day` % 1 == 0)",
    ),
    "began": ({"only_if": "smoker == 'yes'", "max": "age"}, "(smoker == 'yes') & (began <= age)"),
    "age": ({"min": 30, "max": 90}, "30 <= age <= 90"),
    "income": ({"above": 100}, "income > 100"),
    "height": ({"decimals": 1}, "abs(height * 10 - floor(height * 10 + 0.5)) < 1e-9"),
    "bmi": ({"equals": "weight / height ** 2"}, "abs(bmi - weight / height ** 2) < 1e-9"),
    "item": ({"missing": [9], "keep": [6]}, "1 <= item <= 5"),
}


def check(table, filled, names):
    gaps = table.isna() | ((table == 9) & (table.columns == "item") & ("item" in names))
    assert ((filled == table) | gaps).all().all()
    for name in names:
        is_fill = gaps[name] & filled[name].notna()
        assert is_fill.any() and filled.eval(RULES[name][1])[is_fill].all(), name
        applies = filled.smoker == "yes" if "only_if" in RULES[name][0] else True
        assert (filled[name].notna() | ~np.asarray(applies)).all(), name


@pytest.mark.parametrize("seed", range(8))
def test_random_rules_hold_in_fills_new_rows_and_draws(seed):
    rng, table = np.random.default_rng(seed), survey(seed)
    names = [name for name in RULES if rng.random() < 0.6]
    table = table[rng.permutation(table.columns)]
    rules = {name: RULES[name][0] for name in names}
    imputer = maker(list(SETTINGS)[seed % 4])(rules=rules)
    check(table, imputer.fit_transform(table), names)
    check(new := survey(seed + 100), imputer.transform(new), names)
    for drawn in gi.multiple_impute(table, 2, rules=rules, max_iter=2, random_state=seed):
        check(table, drawn, names)


def test_rules_hold_alike_on_both_devices(cuda):
    table, rules = survey(n=80), {name: rule for name, (rule, _) in RULES.items()}
    for run in (
        lambda **o: gi.impute(table, n_estimators=3, max_iter=1, **o),
        lambda **o: gi.multiple_impute(table, 2, n_estimators=2, max_iter=1, **o)[1],
    ):
        found, expected = (run(rules=rules, random_state=0, device=d) for d in ("cuda", "cpu"))
        pd.testing.assert_frame_equal(found, expected, check_exact=True)


def test_a_cupy_table_is_filled_and_drawn_under_rules_as_a_numpy_one(cuda):
    table = survey(n=60)[["age", "height", "weight", "bmi", "item"]].to_numpy()
    rules = {0: {"min": 30}, 3: {"equals": "x2 / x1 ** 2"}, 4: {"missing": [9], "keep": [6]}}
    rules[2] = {"below": "observed"}
    for run in (
        lambda X, **o: gi.impute(X, method="rough", **o),
        lambda X, **o: gi.multiple_impute(X, 2, n_estimators=1, max_iter=1, **o)[1],
    ):
        found = run(cuda.asarray(table), rules=rules, random_state=0, device="cuda")
        assert isinstance(found, cuda.ndarray)
        expected = run(table, rules=rules, random_state=0, device="cpu")
        np.testing.assert_array_equal(found.get(), expected)


def test_rules_hold_in_a_stored_model_in_chunks_and_on_dask(tmp_path):
    dd = pytest.importorskip("dask.dataframe")
    table, rules = survey(), {name: rule for name, (rule, _) in RULES.items()}
    imputer = maker("AutoImputer")(rules=rules, max_fit_rows=200).fit(table)
    imputer.save(tmp_path / "model")
    stored = gi.load(tmp_path / "model")
    pieces = pd.concat([stored.transform(table[:70]), stored.transform(table[70:])])
    pd.testing.assert_frame_equal(pieces, imputer.transform(table))
    lazy = gi.impute(dd.from_pandas(table, npartitions=3), rules=rules, method="rough")
    check(table, lazy.compute(), RULES)


def test_an_observed_answer_shows_that_its_condition_holds():
    table = survey()
    filled = gi.impute(table, rules={"a day": RULES["a day"][0]}, random_state=0)
    assert (filled.smoker[table["a day"].notna()] == "yes").all()


def test_a_kept_code_is_not_learned_from_as_a_quantity():
    rng = np.random.default_rng(0)
    x = rng.normal(size=400)
    table = pd.DataFrame({"x": x, "y": np.where(x > 1, 777, x + rng.normal(0, 0.1, 400))})
    table.loc[::9, "y"] = np.nan
    filled = gi.impute(table, rules={"y": {"keep": [777]}}, random_state=0)
    assert filled.y[::9].max() < 2 and (filled.y == 777).sum() == (table.y == 777).sum()


@every_imputer
def test_ignored_unfilled_and_barred_columns(make):
    table = survey()
    rules = {"age": {"fill": False}, "bmi": {"predictors": ["item"]}}
    filled = make(ignore=["height"], rules=rules).fit_transform(table)
    pd.testing.assert_frame_equal(filled[["age", "height"]], table[["age", "height"]])
    gaps = table.bmi.isna()
    assert abs(filled.bmi[gaps].corr(table.weight[gaps])) < 0.45


def test_intervals_keep_to_the_rules():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    truth = x + rng.normal(0, 0.5, 1000)
    table = pd.DataFrame(
        {
            "x": np.where(rng.random(1000) < 0.1, np.nan, x),
            "y": np.where(truth < -0.8, np.nan, truth),
        }
    )
    rules = {"y": {"below": -0.8}, "x": {"min": -0.5}}
    found = gi.explain_fills(table, rules=rules, random_state=0).intervals()
    xs, ys = (found[found.column == name] for name in "xy")
    assert xs.low.min() == -0.5 and ys.high.max() <= -0.8
    assert 0.83 < ((ys.low <= truth[ys.row]) & (truth[ys.row] <= ys.high)).mean() < 0.97


def test_shift_moves_each_draw():
    table = survey()[["height", "weight"]].dropna(subset="height")
    plain, moved = (
        gi.multiple_impute(table, 2, rules={"weight": {"shift": shift}}, random_state=0)[0].weight
        for shift in (0, 500)
    )
    np.testing.assert_allclose(moved - plain, 500 * table.weight.isna(), atol=1e-9)


@pytest.mark.parametrize(("rule", "shift"), [({"type": "integer"}, -0.25), ({"decimals": 1}, 0.03)])
def test_a_shift_smaller_than_a_step_moves_the_mean_of_the_draws(rule, shift):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=2000), "y": rng.integers(2, 9, 2000) * 1.0})
    table.loc[:999, "y"] = np.nan
    plain, moved = (
        gi.multiple_impute(table, 2, rules={"y": rule | {"shift": by}}, random_state=0)[0].y[:1000]
        for by in (0, shift)
    )
    assert (moved - plain).mean() == pytest.approx(shift, rel=0.15)
    assert (moved - plain).round(9).nunique() == 2


def test_each_draw_lists_only_its_own_inapplicable_rows():
    table = pd.DataFrame({"asked": [1, 0] * 10 + [None], "answer": [3.0, 4] * 10 + [None]})
    rules = {"answer": {"only_if": "asked"}}
    draws = gi.multiple_impute(table, 12, rules=rules, max_iter=1, random_state=0)
    left = [np.flatnonzero(one.answer.isna()).tolist() for one in draws]
    assert [list(found.get("answer", [])) for found in draws.inapplicable] == left
    assert [20] in left and [] in left


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"agee": {"min": 1}}, "'agee'.*'age'"),
        ({"age": {"least": 1}}, "unknown key 'least'"),
        ({"age": {"min": 50, "max": 40}}, "cross"),
        ({"age": {"min": "began"}, "began": {"min": "age"}}, "circle"),
        ({"age": {"min": "nothing + 1"}}, "nothing"),
        ({"smoker": {"min": 1}}, "categories"),
        ({"age": {"min": "__import__('os').getpid()"}}, "for 'age' is refused"),
        ({"age": {"min": "height.real"}}, "for 'age' is refused"),
        ({"age": {"min": "[x for x in height]"}}, "for 'age' is refused"),
        ({"age": {"min": "(lambda: 1)()"}}, "for 'age' is refused"),
        ({"age": {"min": "9 ** 9 ** 9 ** 9"}}, "no finite value"),
        ({"age": {"min": "(" * 1500 + "1" + ")" * 1500}}, "for 'age' is refused"),
        ({"age": {"min": "-" * 3000 + "1"}}, "for 'age' is refused"),
        ({"age": {"min": "1+" * 10**6 + "1"}}, "limit is"),
    ],
    ids=range(14),
)
def test_a_bad_rule_is_refused_by_name_before_any_work(rules, message, monkeypatch):
    monkeypatch.setattr("gpuimpute.imputation.base.fit_method", None)
    with pytest.raises(gi.InputError, match=message):
        gi.impute(survey(), rules=rules)


def test_the_command_takes_a_rules_file_through_fit_apply_and_draws(command):  # noqa: F811
    days = pd.date_range("2021-11-01", periods=300).strftime("%Y%m%d")
    table = survey().assign(
        day=pd.Series(days).mask(np.arange(300) % 7 == 0), land=["NA", "ZA", "-"] * 100
    )
    table.to_csv("in.csv", index=False)
    Path("rules.toml").write_text(
        '"a day" = { only_if = "smoker == \'yes\'" }\nitem = { missing = [9], keep = [6] }\n'
        'day = { format = "%Y%m%d" }\nland = { missing = ["-"] }\n'
    )
    flags = "--strict --seed 0 --json -q"
    fitted = command(
        f"impute in.csv -o a.csv --rules rules.toml --save-model m --report a.html {flags}"
    ).summary
    command("apply m in.csv -o b.csv --strict --memory 50KB")
    command(f"impute in.csv -o c.csv --rules rules.toml --draws 2 --report c.html {flags}")
    assert all("a day" in Path(page).read_text() for page in ("a.html", "c.html"))
    assert fitted["n_inapplicable"] > 100 and Path("a.csv").read_text() == Path("b.csv").read_text()
    for name in ("a.csv", "c-2.csv"):
        filled = pd.read_csv(
            name, keep_default_na=False, na_values=[""], float_precision="round_trip"
        )
        check(table.iloc[:, :9], filled.iloc[:, :9], ["item"])
        assert (filled["a day"].notna() == (filled.smoker == "yes")).all()
        assert set(filled.land) == {"NA", "ZA"}
        assert pd.to_datetime(filled.day.astype(str), format="%Y%m%d").notna().all()


def test_gaps_that_do_not_apply_have_no_say_in_the_error():
    rng = np.random.default_rng(0)
    x, asked = rng.normal(size=2000), rng.random(2000) < 0.3
    truth = pd.Series(x + 0.5 * rng.normal(size=2000))
    table = pd.DataFrame(
        {"x": x, "asked": asked, "y": truth.where(asked & (rng.random(2000) < 0.8))}
    )
    imputer = gi.AutoImputer(rules={"y": {"only_if": "asked"}}, random_state=0)
    misses = (imputer.fit_transform(table).y - truth)[table.y.isna()].dropna()
    assert imputer.unlike_["y"] < 0.1
    assert imputer.errors_.loc["y", "error"] == pytest.approx(np.sqrt((misses**2).mean()), rel=0.25)

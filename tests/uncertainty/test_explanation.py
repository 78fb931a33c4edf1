import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import gpuimpute as gi

PENGUINS = pd.read_csv("examples/penguins.csv")


@pytest.fixture(scope="module")
def simulated():
    """Noise in y grows with x, and the chance of "yes" is known."""
    rng = np.random.default_rng(0)
    x = rng.random(3000)
    truth = pd.DataFrame({"x": x, "y": 3 * x + x * rng.normal(size=3000)})
    truth["answer"] = np.where(rng.random(3000) < expit(6 * x - 3), "yes", "no")
    hidden = rng.random(truth.shape) < [0, 0.3, 0.3]
    return truth, gi.explain_fills(truth.mask(hidden), random_state=0)


@pytest.mark.parametrize("confidence", [0.5, 0.9])
def test_intervals_cover_and_follow_the_noise(simulated, confidence):
    truth, explanation = simulated
    found = explanation.intervals(confidence=confidence).join(truth, on="row")
    assert found["y"].between(found["low"], found["high"]).mean() == pytest.approx(
        confidence, abs=2.5 * np.sqrt(confidence * (1 - confidence) / 200)
    )
    assert found["fill"].between(found["low"], found["high"]).all()
    np.testing.assert_array_equal(found["fill"], explanation.table["y"][found["row"]])
    width = found["high"] - found["low"]
    assert width[found["x"] > 0.7].mean() > 3 * width[found["x"] < 0.3].mean()


def test_probabilities_are_near_the_true_ones_and_are_the_donors_votes(simulated):
    truth, explanation = simulated
    found = explanation.probabilities("answer")
    np.testing.assert_allclose(found.sum(axis=1), 1)
    assert (found["yes"] - expit(6 * truth["x"][found.index] - 3)).abs().mean() < 0.1
    donors = explanation.donors(found.index[0], "answer")
    assert donors["weight"].is_monotonic_decreasing and not donors["row"].isin(found.index).any()
    assert donors["value"].tolist() == truth["answer"][donors["row"]].tolist()
    votes = donors["weight"][donors["value"] == "yes"].sum()
    assert votes == pytest.approx(found["yes"].iloc[0])


def test_a_row_that_lacks_more_gets_a_wider_interval():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(1000, 1)) + 0.2 * rng.normal(size=(1000, 2))
    table[:100, 0] = table[:50, 1] = np.nan
    found = gi.explain_fills(table, random_state=0).intervals(0)
    width = found["high"] - found["low"]
    assert width[:50].mean() > 2 * width[50:].mean()


def test_intervals_cover_when_related_columns_are_missing_together():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(3000, 1)) + rng.normal(size=(3000, 4)) * [0.1, 0.1, 0.1, 2]
    table = truth.copy()
    table[:500, :3] = np.nan
    found = gi.explain_fills(table, random_state=0).intervals()
    true = truth[found["row"], found["column"]]
    assert 0.85 < ((found["low"] <= true) & (true <= found["high"])).mean() < 0.95


@pytest.mark.parametrize("usual", [0.0, 0.5, 1.0])
def test_intervals_cover_a_column_that_one_value_nearly_fills(usual):
    rng = np.random.default_rng(0)
    truth = rng.random((2000, 3))
    truth[rng.random(2000) < 0.97, 0] = usual
    table = truth.copy()
    table[:400, 0] = np.nan
    fills = gi.explain_fills(table, random_state=0)
    # The worst case: the trial gives that value exactly, and the real fill is the mean.
    fills._facts.calibration.outcomes[:, 1] = np.nanmedian(fills._values[:, 0])
    fills._fills[:400, 0] = np.nanmean(fills._values[:, 0])
    found = fills.intervals()
    assert ((found["low"] <= truth[:400, 0]) & (truth[:400, 0] <= found["high"])).mean() > 0.9


def test_the_table_is_imputes_and_types_are_kept():
    table = PENGUINS.astype({"body_mass_g": "Int64"})
    start = pd.Timestamp("2009-01-01", tz="Europe/Oslo")
    table["seen"] = start + pd.to_timedelta(table["flipper_length_mm"], "h")
    options = {"method": "proximity", "target": "species", "random_state": 3}
    explanation = gi.explain_fills(table, **options)
    pd.testing.assert_frame_equal(explanation.table, gi.impute(table, **options))
    assert explanation.intervals("body_mass_g")["low"].dtype.kind == "i"
    assert explanation.intervals("seen")["fill"].tolist() == list(
        explanation.table["seen"][[3, 271]]
    )
    assert len(explanation.intervals()) == 10


def test_too_few_rows_give_the_observed_range():
    found = gi.explain_fills(np.array([[1.5], [4.5], [2.5], [np.nan]])).intervals()
    assert found[["row", "low", "high"]].to_numpy().tolist() == [[3, 1.5, 4.5]]
    assert gi.explain_fills(np.eye(3)).intervals().empty


def test_devices_agree(cuda):
    table = PENGUINS.iloc[3::4, [0, 2, 5]]
    on_cpu, on_gpu = (
        gi.explain_fills(table, method="rough", device=d, random_state=0).intervals("body_mass_g")
        for d in ("cpu", "cuda")
    )
    pd.testing.assert_frame_equal(on_cpu, on_gpu, check_exact=True)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda e: e.intervals("sex"), "categorical; ask for its probabilities"),
        (lambda e: e.intervals(confidence=90), "confidence=90"),
        (lambda e: e.probabilities("body_mass_g"), "numeric; ask for its intervals"),
        (lambda e: e.probabilities("island"), "nothing was filled in column 'island'"),
        (lambda e: e.donors(0, "sex"), "was observed"),
        (lambda e: e.donors(999, "sex"), "row=999"),
        (lambda e: e.donors(3, "wing"), "no column 'wing'"),
    ],
)
def test_bad_questions_are_named(ask, message):
    with pytest.raises(gi.InputError, match=message):
        ask(gi.explain_fills(PENGUINS, method="rough"))


def covered(found, truth):
    true = np.asarray(truth)[found["row"]]
    return ((found["low"] <= true) & (true <= found["high"])).mean()


def test_a_loaded_imputer_explains_new_rows_and_one_record_alike(tmp_path):
    rng = np.random.default_rng(0)
    truth = pd.DataFrame(rng.normal(size=(3500, 1)) + rng.normal(0, 0.1, (3500, 3)))
    truth.columns = ["a", "b", "c"]
    gi.AutoImputer(random_state=0).fit(truth[:2500]).save(tmp_path / "model")
    imputer, new = gi.load(tmp_path / "model"), truth[2500:].assign(a=np.nan)
    explanation = imputer.explain(new[["c", "a", "b"]])
    pd.testing.assert_frame_equal(explanation.table[list(new)], imputer.transform(new))
    found = explanation.intervals("a")
    assert covered(found, truth.a[2500:]) == pytest.approx(0.9, abs=0.05)
    one = imputer.explain(new.iloc[0].dropna().to_dict())
    pd.testing.assert_frame_equal(one.intervals(), found[:1])
    donors = one.donors(0, "a")
    np.testing.assert_array_equal(donors["value"], truth.a[donors["row"]])
    # The fitted rows had no gaps, and these lack everything that tells their value.
    blank = imputer.explain(new * np.nan).intervals("a")
    assert covered(blank, truth.a[2500:]) == pytest.approx(0.9, abs=0.08)


def test_donors_of_a_sampled_fit_are_numbered_as_in_the_table():
    table = PENGUINS[["bill_length_mm", "body_mass_g"]]
    donors = gi.explain_fills(table, max_fit_rows=150, random_state=0).donors(3, "body_mass_g")
    np.testing.assert_array_equal(donors["value"], table.body_mass_g[donors["row"]])


def test_a_file_that_holds_no_rows_gains_none_and_says_so(tmp_path):
    imputer = gi.RoughImputer().fit(PENGUINS)
    assert len(imputer.explain(PENGUINS).intervals()) == 8
    imputer.save(tmp_path / "model")
    with pytest.raises(gi.InputError, match="holds no fitted rows"):
        gi.load(tmp_path / "model").explain(PENGUINS)


def test_probabilities_obey_bounds_predictors_and_sets():
    rng = np.random.default_rng(0)
    x = rng.normal(size=600)
    grade = pd.Series(np.digitize(x, [-0.5, 0.5]) + 1.0).mask(rng.random(600) < 0.2)
    table = pd.DataFrame({"x": x, "noise": rng.normal(size=600), "grade": grade})

    def explain(table, rules):
        return gi.explain_fills(table, rules=rules, random_state=0)

    bounded = explain(table, {"grade": {"type": "category", "max": 2}}).probabilities("grade")
    assert (bounded[3] == 0).all() and np.allclose(bounded.sum(axis=1), 1)
    blind = explain(table, {"grade": {"type": "category", "predictors": ["noise"]}})
    assert abs(blind.probabilities("grade")[3].corr(table.x)) < 0.25

    names = ["is_1", "is_2", "is_3"]
    table[names] = np.eye(3)[np.digitize(x + rng.normal(size=600), [-0.5, 0.5])]
    table.loc[:99, names[:2]] = np.nan
    in_set = explain(table.drop(columns="grade"), {key: {"one_of": "level"} for key in names})
    chances = sum(in_set.probabilities(name)[1] for name in names[:2])
    np.testing.assert_allclose(chances, 1 - table.is_3[:100])


def test_intervals_of_an_angle_go_across_north():
    rng = np.random.default_rng(0)
    x = rng.normal(size=2000)
    truth = (30 * x + rng.normal(0, 10, 2000)) % 360
    table = pd.DataFrame({"x": x, "bearing": np.where(np.arange(2000) < 500, np.nan, truth)})
    rules = {"bearing": {"period": 360}}
    found = gi.explain_fills(table, rules=rules, random_state=0).intervals()
    width = (found.high - found.low) % 360
    assert ((truth[:500] - found.low) % 360 <= width).mean() == pytest.approx(0.9, abs=0.06)
    assert width.mean() < 45 and (found.low > found.high).any()
    assert found[["low", "high"]].stack().between(0, 360).all()


def test_intervals_of_a_total_stay_between_its_readings_and_widen_in_long_runs():
    rng, day = np.random.default_rng(0), np.arange(3000)
    truth = pd.DataFrame({"total": rng.poisson(20, 3000).cumsum(), "walk": rng.normal(size=3000)})
    truth["walk"] = truth.walk.cumsum()
    in_run, alone = (day % 200 > 30) & (day % 200 < 55), rng.random(3000) < 0.05
    table = truth.mask(np.outer(in_run | alone, [True, True])).assign(day=day)
    rules = {"total": {"monotone": "increasing", "max_gap": 5}}
    fills = gi.explain_fills(table, time="day", rules=rules, random_state=0)
    total, walk = (fills.intervals(name).set_index("row", drop=False) for name in truth)
    assert not in_run[total.row].any()
    assert not (total.low < table.total.ffill()[total.row]).any()
    assert not (total.high > table.total.bfill()[total.row]).any()
    for cells in (in_run, ~in_run):
        assert 0.78 < covered(walk[cells[walk.row]], truth.walk) < 0.98
    width = walk.high - walk.low
    assert width[in_run[walk.row]].mean() > 1.8 * width[~in_run[walk.row]].mean()

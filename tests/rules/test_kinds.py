"""Angles, one-hot sets, medians, running totals and long gaps."""

import itertools
import warnings

import numpy as np
import pandas as pd
import pytest

import gpuimpute as gi
from gpuimpute.report.series import draw_series
from gpuimpute.rules.kinds.circle import Circle
from gpuimpute.rules.rule import ColumnRule
from gpuimpute.table import Column, as_table

pytestmark = pytest.mark.filterwarnings("ignore::gpuimpute.GpuImputeWarning")
QUICK = {"n_estimators": 8, "max_iter": 1, "random_state": 0}
JOBS = ["job_a", "job_b", "job_c"]
ONE_OF = {name: {"one_of": "job"} for name in JOBS}


def around(angles):
    return (angles + 180) % 360 - 180


def bearings(n=800):
    rng = np.random.default_rng(0)
    x = rng.normal(size=n)
    truth = (20 + 60 * x + 15 * rng.normal(size=n)) % 360
    return truth, pd.DataFrame({"x": x, "bearing": np.where(rng.random(n) < 0.3, np.nan, truth)})


def jobs(n=600):
    rng = np.random.default_rng(0)
    x = rng.normal(size=n)
    job = np.digitize(x + 0.3 * rng.normal(size=n), [-0.3, 0.8])
    return pd.DataFrame(np.eye(3)[job], columns=JOBS).assign(x=x)


def series(values, **more):
    return pd.DataFrame({"t": range(len(values)), "v": np.array(values, float), **more})


def test_the_circle_agrees_with_the_library_of_trigonometry():
    column = Column("a", 0, "float", minimum=0.0, maximum=359.0)
    circle = Circle(0, 0, column, ColumnRule("a", 0, period=360.0, extremes=(0.0, 359.0)))
    degrees = np.arange(-720, 720, 0.25)
    points = circle.encode(degrees[:, None] * column.factor, np)
    expected = np.column_stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])
    np.testing.assert_allclose(2 * points, expected, atol=1e-14)
    np.testing.assert_array_equal(circle.decode(0.3 * points, np) / column.factor, degrees % 360)


@pytest.mark.parametrize(
    ("values", "period", "expected"),
    [([350, 10, 0], 360, 0), ([11, 1, 12], 12, 12), ([170, -160, -175], 360, -175)],
)
def test_a_fill_counts_as_its_column_does(values, period, expected):
    table = pd.DataFrame({"a": pd.array([*values, None], "Int64")})
    assert gi.impute(table, rules={"a": {"period": period}}, method="rough").a[3] == expected


def test_a_clock_time_goes_round_in_one_day():
    table = pd.DataFrame({"bed": ["23:30", "00:10", "23:50", None]})
    rules = {"bed": {"format": "%H:%M", "period": 1}}
    assert gi.impute(table, rules=rules, method="rough").bed[3] == "23:50"


@pytest.mark.parametrize("make", [gi.AutoImputer, gi.ProximityImputer])
def test_an_angle_is_filled_and_scored_on_the_circle(make):
    """The noise is 15 degrees, and the whole spread 62."""
    truth, table = bearings()
    # With very few trees, some rows would find no donor by chance.
    imputer = make(rules={"bearing": {"period": 360}}, **QUICK | {"n_estimators": 40})
    filled = imputer.fit_fill(table)
    misses = around(filled.table.bearing - truth)[table.bearing.isna()]
    error, stated = np.sqrt((misses**2).mean()), imputer.errors_.loc["bearing"]
    assert error < 20 and stated.error == pytest.approx(error, rel=0.25)
    assert stated.baseline_error == pytest.approx(62, rel=0.25)
    assert filled.table.bearing.between(0, 360, "left").all()
    assert filled.n_fallback["bearing"] < 0.1 * filled.n_filled["bearing"]


def test_draws_of_an_angle_have_the_true_spread():
    table = bearings()[1]
    draws = gi.multiple_impute(table, 3, rules={"bearing": {"period": 360}}, random_state=0)
    noise = pd.concat(around(one.bearing - 20 - 60 * one.x)[table.bearing.isna()] for one in draws)
    assert noise.std() == pytest.approx(15, rel=0.15) and abs(noise.mean()) < 2


def test_a_set_is_one_category_in_fills_and_draws():
    truth, rng = jobs(), np.random.default_rng(1)
    table, whole = truth.mask(rng.random(truth.shape) < [0.1, 0.1, 0.1, 0]), rng.random(600) < 0.2
    table.loc[whole, JOBS] = np.nan
    imputer = gi.AutoImputer(rules=ONE_OF, **QUICK)
    filled, draws = imputer.fit_transform(table), gi.multiple_impute(table, 2, rules=ONE_OF)
    for one in (filled, *draws):
        assert (one[JOBS].sum(axis=1) == 1).all() and ((one == table) | table.isna()).all().all()
        assert one[JOBS].mean().tolist() == pytest.approx(truth[JOBS].mean().tolist(), abs=0.04)
    told = table[JOBS].isna().sum(axis=1) == 1
    pd.testing.assert_frame_equal(filled[told], truth[told])
    wrong = (filled != truth)[JOBS][whole].mean()
    assert wrong.mean() < 0.15
    assert imputer.errors_.error[JOBS].mean() == pytest.approx(wrong.mean(), abs=0.06)


def test_an_answer_that_only_one_member_allows_moves_the_whole_set():
    table = jobs(60).astype(dict.fromkeys(JOBS, "boolean"))
    table["pay"], table["extra"] = table.x.where(table.job_c), table.x.where(table.job_a)
    table.loc[table.job_c.idxmax(), JOBS] = None
    rules = ONE_OF | {"pay": {"only_if": "job_c"}, "extra": {"only_if": "job_a"}}
    filled = gi.impute(table, rules=rules, method="rough")
    assert (filled[JOBS] == jobs(60)[JOBS]).all().all()
    assert filled.extra.isna().equals(table.extra.isna())


def test_a_member_that_was_never_one_is_still_deduced():
    table = pd.DataFrame([[1, 0, 0], [0, 1, 0], [1, 1, 0], [0, 0, None]], columns=JOBS)
    with pytest.warns(gi.GpuImputeWarning, match="not exactly one 1 in the set 'job'.*: 1"):
        assert gi.impute(table, rules=ONE_OF, method="rough").job_c[3] == 1


def test_the_median_keeps_zeros_and_follows_a_skewed_amount():
    rng = np.random.default_rng(0)
    x, gaps = rng.normal(size=3000), rng.random(3000) < 0.2
    noise = rng.normal(size=(2, 3000))
    table = pd.DataFrame(
        {"rain": np.maximum(x + 0.5 * noise[0] - 0.8, 0), "pay": np.exp(x / 2 + noise[1])}
    )
    table = table.mask(np.c_[gaps, gaps]).assign(x=x)
    rules = {name: {"estimate": "median"} for name in ("rain", "pay")}
    imputer = gi.AutoImputer(rules=rules, random_state=0)
    filled = imputer.fit_transform(table)
    pd.testing.assert_frame_equal(imputer.transform(table), filled)
    assert (filled.rain[gaps & (x < 0.4)] == 0).mean() > 0.97
    rain, true_median = np.maximum(x + 0.5 * noise[0] - 0.8, 0), np.maximum(x - 0.8, 0)
    assert abs(filled.rain - rain)[gaps].mean() < 1.15 * abs(true_median - rain)[gaps].mean()
    over_true_median = (filled.pay / np.exp(x / 2))[gaps]  # The mean is 1.65 times the median.
    assert over_true_median.median() == pytest.approx(1, abs=0.2)


def test_only_a_method_that_gives_means_warns_of_too_few_values_for_a_median():
    table, rules = series([0, 0, None, 1.5]), {"v": {"estimate": "median"}}
    with pytest.warns(gi.GpuImputeWarning, match="its fills are means"):
        gi.impute(table, rules=rules, **QUICK)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert gi.RoughImputer(rules=rules).fit_transform(table).v[2] == 0


def test_the_plot_of_an_angle_draws_no_line_through_south():
    table = series([340, 350, None, 355, 5, 15, 20])
    imputer = gi.RoughImputer(time="t", rules={"v": {"period": 360}})
    filled, description = imputer.fit_transform(table), imputer.description_
    views = (description.rules.view(as_table(one), imputer.schema_) for one in (table, filled))
    line = draw_series(*views, imputer.schema_, description.keys).axes[0].lines[0].get_ydata()
    assert np.nanmax(abs(np.diff(line))) == 10 and np.isfinite(line).sum() == 6


@pytest.mark.parametrize(("direction", "sign"), [("increasing", 1), ("decreasing", -1)])
def test_no_fill_or_draw_of_a_total_turns_back(direction, sign):
    rng = np.random.default_rng(0)
    totals = sign * rng.poisson(np.exp(rng.normal(size=(4, 60))) * [[1], [5], [50], [900]]).cumsum(
        1
    )
    table = pd.DataFrame({"site": np.repeat(range(4), 60), "t": np.tile(range(60), 4)})
    table["v"] = pd.array(totals.ravel(), "Int64")
    table.loc[(table.t % 20 < 4) | (table.t > 56), "v"] = None
    table = table.sample(frac=1, random_state=0)
    roles = {"group": "site", "time": "t", "rules": {"v": {"monotone": direction}}}
    for one in (gi.impute(table, **roles, **QUICK), *gi.multiple_impute(table, 2, **roles)):
        steps = one.sort_values("t").groupby("site").v.diff().dropna()
        assert one.v.notna().all() and (sign * steps >= 0).all()


def test_a_gap_at_a_reset_of_a_total_stays_and_is_reported():
    table = series([1, 2, None, 8, None, 0, None, 3])
    with pytest.warns(
        gi.GpuImputeWarning, match="(?s)break the rule monotone.*: 1.*that stay.*: 1"
    ):
        filled = gi.impute(table, time="t", rules={"v": {"monotone": "increasing"}}, method="rough")
    assert filled.v.isna().tolist() == [row == 4 for row in range(8)]


def test_without_looking_ahead_no_later_row_changes_a_fill():
    values = np.random.default_rng(0).exponential(size=80).cumsum()
    table = series(np.where(np.arange(80) % 10 > 4, np.nan, values))
    rules = {"v": {"monotone": "increasing", "max_gap": 3}}
    imputer = gi.RoughImputer(time="t", look_ahead=False, rules=rules, random_state=0).fit(
        table[:40]
    )
    whole = imputer.transform(table[40:])
    assert whole.v.isna().equals(whole.t % 10 > 7)
    for stop in (47, 48, 69):
        pd.testing.assert_frame_equal(imputer.transform(table[40:stop]), whole[: stop - 40])
    assert (whole.v - table.v.ffill()).min() >= 0


def test_exactly_the_runs_longer_than_max_gap_stay_empty():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"site": np.repeat(range(6), 40), "v": rng.normal(size=240)})
    table["at"] = np.tile(pd.date_range("2024-03-30", periods=40, freq="h", tz="Europe/Rome"), 6)
    table["kind"] = np.where(table.v > 0, "up", "down")
    table.loc[(rng.random(240) < 0.6) | (table.site == 5), ["v", "kind"]] = None
    runs = itertools.groupby(zip(table.site, table.v.isna(), strict=True))
    lengths = [(is_gap, len(list(run))) for (_, is_gap), run in runs]
    expected = [is_gap and length > 3 for is_gap, length in lengths for _ in range(length)]
    imputer = gi.RoughImputer(group="site", time="at", rules={"*": {"max_gap": "3h"}})
    filled = imputer.fit_fill(table)
    for name in ("v", "kind"):
        assert filled.table[name].isna().tolist() == expected
        assert filled.inapplicable[name].tolist() == np.flatnonzero(expected).tolist()
    assert not filled.notes


def test_absent_rows_count_towards_a_run():
    table = series([1, 2, None, 4, None, 6]).assign(t=[0, 1, 2, 3, 4, 20])
    filled = gi.impute(table, time="t", rules={"v": {"max_gap": 2}}, method="rough")
    assert filled.v.isna().tolist() == [row == 4 for row in range(6)]


def test_the_stated_error_is_that_of_the_runs_that_are_filled():
    truth = np.random.default_rng(0).normal(size=3000).cumsum()
    gaps = (np.arange(3000) % 17 == 0) | (np.arange(3000) % 500 > 440)
    imputer = gi.AutoImputer(time="t", rules={"v": {"max_gap": 3}}, **QUICK)
    misses = (imputer.fit_transform(series(np.where(gaps, np.nan, truth))).v - truth)[gaps]
    assert imputer.errors_.error["v"] == pytest.approx(np.sqrt((misses**2).mean()), rel=0.3)


def test_gaps_at_a_fixed_period_have_a_stated_error_too():
    """Two readings lie between the gaps, so whatever is hidden touches a gap."""
    truth = np.random.default_rng(0).normal(size=900).cumsum()
    gaps = np.arange(900) % 3 == 1
    imputer = gi.RoughImputer(time="t", rules={"v": {"max_gap": 1}}, random_state=0)
    misses = (imputer.fit_transform(series(np.where(gaps, np.nan, truth))).v - truth)[gaps]
    assert imputer.errors_.error["v"] == pytest.approx(np.sqrt((misses**2).mean()), rel=0.35)


def test_kinds_are_filled_alike_on_both_devices_and_by_a_stored_model(cuda, tmp_path):
    rng = np.random.default_rng(0)
    table = jobs(260).assign(bearing=bearings(260)[0], total=rng.random(260).cumsum())
    table = table.mask(rng.random(table.shape) < 0.15).assign(t=range(260))
    rules = ONE_OF | {"bearing": {"period": 360}, "x": {"estimate": "median"}}
    rules["total"] = {"monotone": "increasing", "max_gap": 1}
    on_gpu, on_cpu = (
        gi.RoughImputer(time="t", rules=rules, random_state=0, device=d) for d in ("cuda", "cpu")
    )
    expected = on_cpu.fit_transform(table)
    pd.testing.assert_frame_equal(on_gpu.fit_transform(table), expected, check_exact=True)
    on_gpu.save(tmp_path / "model")
    stored = gi.load(tmp_path / "model", device="cpu")
    pd.testing.assert_frame_equal(stored.transform(table), expected, check_exact=True)


@pytest.mark.parametrize(
    ("rules", "time", "message"),
    [
        ({"v": {"period": 0}}, None, "positive"),
        ({"v": {"period": 360, "max": 5}}, None, "cannot be combined with max"),
        ({"word": {"period": 7}}, None, "categories"),
        ({"at": {"period": 7}}, None, "dates"),
        ({"v": {"monotone": "up"}}, "t", "'increasing', 'decreasing'"),
        ({"v": {"monotone": "increasing"}}, None, "needs time"),
        ({"v": {"max_gap": 6}}, "at", "write a duration"),
        ({"v": {"max_gap": "6h"}}, "t", "write a number"),
        ({"v": {"max_gap": "6"}}, "at", "such as '30min'"),
        ({"v": {"max_gap": "a while"}}, "at", "such as '30min'"),
        ({"v": {"max_gap": -1}}, "t", "negative"),
        ({"v": {"estimate": "mode"}}, None, "'mean', 'median'"),
        ({"flag": {"one_of": "set"}}, None, "no other column"),
        ({"flag": {"one_of": "set"}, "v": {"one_of": "set"}}, None, "only 0 and 1"),
        ({"*": {"one_of": "set"}}, None, "named columns"),
    ],
    ids=range(15),
)
def test_a_kind_that_cannot_hold_is_refused(rules, time, message):
    at = pd.date_range("2024-01-01", periods=4)
    table = series([1, None, 3, 4], word=list("abab"), flag=[0, 1, 0, 1], at=at)
    with pytest.raises(gi.InputError, match=message):
        gi.impute(table, rules=rules, time=time)


def station(n=400):
    rng = np.random.default_rng(0)
    table = jobs(n).assign(
        wind_dir=rng.uniform(0, 360, n),
        vane=(20 * rng.normal(size=n)) % 360,
        price=rng.uniform(0, 360, n),
        litres=rng.exponential(size=n).cumsum(),
        age=30 + np.arange(n) / 365,
        rain=np.maximum(rng.normal(-1, 1, n), 0),
    )
    table = table.mask(rng.random((n, 1)) < np.full(table.shape, 0.1))
    table.loc[100:160, "x"] = np.nan
    return table.assign(at=pd.date_range("2024-01-01", periods=n, freq="h"))


def test_inspect_drafts_the_plain_kinds_and_offers_the_others():
    found = gi.inspect(station())
    kinds = ("period", "monotone", "one_of", "estimate", "max_gap")
    drafted = {name: rule for name, rule in found.rules.items() if set(rule) & set(kinds)}
    angles = {name: {"period": 360} for name in ("wind_dir", "vane")}
    assert drafted == ONE_OF | angles | {"litres": {"monotone": "increasing"}}
    offered = {row.column: row.rule for row in found.findings.itertuples()}
    assert offered["rain"] == {"estimate": "median"} and offered["x"] == {"max_gap": "6h"}


def test_a_run_warns_of_the_kinds_that_no_rule_names():
    table = station()
    for rules, expected in ((None, True), (gi.inspect(table).rules, False)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            gi.impute(table, time="at", rules=rules, method="rough")
        said = " ".join(str(warning.message) for warning in caught)
        assert [f"{key} =" in said for key in ("period", "monotone", "one_of")] == [expected] * 3

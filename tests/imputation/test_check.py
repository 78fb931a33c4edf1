"""`imputer.check`, against errors that are known, and the warning of unfamiliar rows."""

import warnings

import numpy as np
import pandas as pd
import pytest

import gpuimpute as gi
from gpuimpute.imputation.holds import FALSE_ALARMS, FittedError, Losses, chance_for_column

FAST = {"effort": "fast", "random_state": 0}


def related(n, seed, rate=0.1):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(n, 1)) + 0.5 * rng.normal(size=(n, 3)), columns=[*"abc"])
    table["sign"] = np.where(table["b"] + table["c"] > 0, "up", "down")
    return table.mask(rng.random(table.shape) < rate)


@pytest.fixture(scope="module")
def imputer():
    return gi.AutoImputer(**FAST).fit(related(2000, 0))


def test_the_errors_are_the_true_ones(imputer):
    new = related(6000, 1)
    found = imputer.check(new)
    assert found["holds"].all() and found["fitted_error"].equals(imputer.errors_["error"])
    misses = imputer.transform(new.assign(a=np.nan))["a"] - new["a"]
    assert found.loc["a", "error"] == pytest.approx(np.sqrt((misses**2).mean()), rel=0.1)
    assert found.loc["a", "baseline_error"] == pytest.approx(new["a"].std(), rel=0.1)
    np.testing.assert_allclose(found["share_missing"], new.isna().mean())
    assert new.equals(related(6000, 1))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("a", lambda a: a + 1.2),
        ("a", lambda a: 1000 * a),  # Every value is wild now, which must not excuse it.
        ("sign", lambda sign: sign.map({"up": "down", "down": "up"})),
        ("sign", lambda sign: sign.str.upper()),  # No level has been seen.
    ],
)
def test_each_kind_of_change_is_caught(imputer, name, change):
    new = related(600, 2)
    assert not imputer.check(new.assign(**{name: change(new[name])})).loc[name, "holds"]


def test_a_drift_is_caught_in_a_column_with_rare_huge_misses():
    def table(seed):
        rng = np.random.default_rng(seed)
        a = rng.normal(size=1500)
        return pd.DataFrame({"a": a, "b": a + rng.normal(size=1500) * rng.lognormal(0, 1.2, 1500)})

    fitted, new = gi.RoughImputer(random_state=0).fit(table(0)), table(1)
    assert fitted.check(new)["holds"].all()
    drifted = new.assign(b=new["b"] + np.sqrt(3) * new["b"].std())  # This doubles the error.
    assert not fitted.check(drifted).loc["b", "holds"]


def test_a_few_wild_values_are_no_part_of_the_error(imputer):
    new = related(2000, 3)
    new.loc[:60, "a"] = 9999.0
    assert imputer.check(new)["holds"].all()


@pytest.mark.parametrize("n_rows", [0, 1, 8])
def test_too_few_rows_are_not_checked_and_say_so(imputer, n_rows):
    with pytest.warns(gi.GpuImputeWarning, match="Not checked.*'a'"):
        found = imputer.check(related(20, 1)[:n_rows])
    assert found["error"].isna().all() and not found["n_hidden"].any()


def test_a_stored_model_and_any_order_of_columns_give_the_same_check(imputer, tmp_path):
    imputer.save(tmp_path / "model")
    new = related(300, 4)
    found = gi.load(tmp_path / "model").check(new[new.columns[::-1]])
    pd.testing.assert_frame_equal(found, imputer.check(new))


def test_later_dates_are_stale_only_if_some_must_be_filled():
    table = related(600, 0).assign(day=pd.date_range("2020-01-01", periods=600))
    fitted, new = gi.RoughImputer(random_state=0).fit(table[:300]), table[300:]
    with warnings.catch_warnings(action="error"):
        assert fitted.check(new)["holds"].all()
    assert not fitted.check(new.assign(day=new["day"].shift())).loc["day", "holds"]


def test_both_devices_give_the_same_check(cuda):
    fitted = gi.RoughImputer(device="cpu", random_state=0).fit(related(300, 0))
    expected = fitted.check(related(200, 1))
    found = fitted.set_params(device="cuda").check(related(200, 1))
    pd.testing.assert_frame_equal(found, expected)


def test_a_series_is_checked_in_runs_and_an_angle_on_the_circle():
    def readings(seed, step, run):
        rng, at = np.random.default_rng(seed), np.arange(3000)
        walk = np.cumsum(rng.normal(0, step, len(at)))
        table = pd.DataFrame({"at": at, "bearing": (5 * walk) % 360})
        table.loc[at % (20 * run) < run, "bearing"] = np.nan
        return table

    rules = {"bearing": {"period": 360}}
    fitted = gi.AutoImputer(time="at", rules=rules, **FAST).fit(readings(0, 1, 1))
    same = fitted.check(readings(1, 1, 1)).loc["bearing"]
    # Between two known neighbours, a random walk is uncertain by its step over the root of 2.
    assert same["holds"] and same["error"] == pytest.approx(5 / np.sqrt(2), rel=0.3)
    assert not fitted.check(readings(1, 3, 1)).loc["bearing", "holds"]
    assert not fitted.check(readings(1, 1, 25)).loc["bearing", "holds"]


def test_the_rows_that_a_model_keeps_take_part_in_its_check():
    rng, n_sites, n_days = np.random.default_rng(0), 300, 9
    site, day = np.divmod(np.arange(n_sites * n_days), n_days)
    walks = np.cumsum(rng.normal(size=(n_sites, n_days)), axis=1) + rng.normal(0, 20, (n_sites, 1))
    table = pd.DataFrame({"site": site, "day": day, "level": walks.ravel()})
    table.loc[rng.random(len(table)) < 0.05, "level"] = np.nan
    options = {"group": "site", "time": "day", "look_ahead": False, "keep_last": 4}
    fitted = gi.AutoImputer(**options, **FAST).fit(table[day < n_days - 1])
    # Today's file has one row for each site, and yesterday's reading is one step of 1 away.
    assert fitted.check(table[day == n_days - 1]).loc["level", "error"] < 2


@pytest.mark.parametrize("kind", ["normal", "heavy", "mostly zero", "rare mistakes"])
def test_chance_alone_seldom_raises_an_alarm(kind):
    rng, is_squared = np.random.default_rng(0), kind != "rare mistakes"
    draw = {
        "normal": lambda n: rng.normal(size=n) ** 2,
        "heavy": lambda n: rng.lognormal(0, 1.5, n) ** 2,
        "mostly zero": lambda n: (rng.random(n) < 0.03) * rng.exponential(size=n) ** 2,
        "rare mistakes": lambda n: 1.0 * (rng.random(n) < 0.03),
    }[kind]
    chances = []
    for _ in range(400):
        old, power = draw(60), 0.5 if is_squared else 1
        cap = max(2 * np.sqrt(old).mean(), np.sqrt(old.mean()) / 2)
        fitted = FittedError(old.mean() ** power, 60, cap, np.sqrt(np.minimum(old, cap**2).mean()))
        new = Losses(draw(200), np.ones(200), np.arange(200), is_squared)
        chances.append(chance_for_column(new, fitted))
    assert np.mean(np.array(chances) < FALSE_ALARMS) <= FALSE_ALARMS


def test_transform_warns_only_when_many_values_are_unfamiliar(imputer):
    new = related(2000, 5)
    with warnings.catch_warnings(action="error"):
        imputer.transform(new)
        imputer.transform(new.assign(a=new["a"] + 9)[:3])
    for name, changed in (("a", new["a"] + 4), ("sign", new["sign"].str.upper())):
        with pytest.warns(gi.GpuImputeWarning, match=f"'{name}'.*outside.*check") as caught:
            imputer.transform(new.assign(**{name: changed}))
        assert caught[0].filename == __file__

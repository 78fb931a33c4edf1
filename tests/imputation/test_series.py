"""`group=` and `time=`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpuimpute as gi
from gpuimpute.imputation.imputers import make_imputer
from tests.cli.conftest import command  # noqa: F401
from tests.imputation.imputers import every_imputer, maker

KEYS = {"group": "unit", "time": "day"}
auto = maker("AutoImputer")


def panel(seed=0, n_units=8, n_days=120, run=1):
    """Random walks, a slow category, a copy of the walk with noise, and a trait of each unit."""
    rng, n = np.random.default_rng(seed), n_units * n_days
    walk = rng.normal(size=(n_units, n_days)).cumsum(axis=1).ravel()
    truth = pd.DataFrame(
        {
            "unit": np.repeat(np.arange(n_units) * 1001, n_days),
            "day": np.tile(pd.date_range("2024-01-01", periods=n_days), n_units),
            "walk": walk,
            "state": np.array(list("abc"))[(rng.random(n) < 0.05).cumsum() % 3],
            "echo": walk + rng.normal(0, 3, n),
            "trait": np.repeat(rng.normal(size=n_units), n_days),
        }
    )
    hidden = np.repeat(rng.random((n // run, 6)) < 0.15, run, axis=0) & (np.arange(6) > 1)
    return truth, truth.mask(hidden)


def error(filled, truth, table, name="walk"):
    return np.sqrt(((filled[name] - truth[name])[table[name].isna()] ** 2).mean())


@pytest.mark.parametrize("run", [1, 8])
def test_a_walk_is_filled_as_well_as_by_a_line_and_its_error_is_true(run):
    truth, table = panel(n_units=20, run=run)
    filled = (imputer := auto(**KEYS)).fit_transform(table.sample(frac=1, random_state=0))
    line = table.assign(
        walk=table.groupby("unit").walk.transform(lambda x: x.interpolate(limit_direction="both"))
    )
    found = error(filled, truth, table)
    assert found < 1.05 * error(line, truth, table)
    assert 1 / 1.5 < found / imputer.errors_.loc["walk", "error"] < 1.5
    assert (filled.state.sort_index() != truth.state)[table.state.isna()].mean() < 0.07 * run**0.7
    assert (filled.trait.sort_index() == truth.trait).all()


@every_imputer
def test_transform_repeats_the_fit_in_any_order_and_after_storing(make, tmp_path):
    _, table = panel(n_units=4, n_days=60)
    filled = (imputer := make(**KEYS)).fit_transform(table)
    imputer.save(tmp_path / "model")
    shuffled = table.sample(frac=1, random_state=1)[table.columns[::-1]]
    again = gi.load(tmp_path / "model").transform(shuffled)
    pd.testing.assert_frame_equal(again.sort_index()[table.columns], filled, check_exact=True)


def test_without_look_ahead_later_rows_change_no_earlier_fill():
    _, table = panel()
    imputer, early = auto(look_ahead=False, **KEYS).fit(table), table.day < "2024-03-01"
    changed = table.where(early, panel(seed=1)[1], axis=0)
    for other in (changed, table[early]):
        pd.testing.assert_frame_equal(
            imputer.transform(other).loc[early[early].index], imputer.transform(table)[early]
        )


def test_a_new_group_is_filled_from_its_own_rows():
    imputer, (truth, table) = auto(**KEYS).fit(panel()[1]), panel(seed=5)
    filled = imputer.transform(table.assign(unit=table.unit + 1))
    assert error(filled, truth, table) < 1.3 and (filled.trait == truth.trait).all()


def test_groups_alone_give_levels_and_one_value_each():
    rng, person = np.random.default_rng(0), np.repeat(np.arange(300), 8)
    truth = pd.DataFrame(
        {
            "y": rng.normal(size=300)[person] + rng.normal(0, 0.3, 2400),
            "blood": rng.choice(list("abcd"), 300)[person],
        }
    )
    table = truth.mask(
        (rng.random((2400, 2)) < 0.2) | ((person % 10 == 0)[:, None] & [False, True])
    )
    filled = auto(group="person").fit_transform(table.assign(person=[f"id{k}" for k in person]))
    assert error(filled, truth, table, "y") < 0.38
    assert filled.groupby("person").blood.nunique().max() == 1


def test_a_time_that_tells_nothing_does_not_spoil_the_levels_of_groups():
    rng, unit = np.random.default_rng(0), np.repeat(np.arange(12), 150)
    truth = pd.DataFrame({"y": rng.normal(0, 3, 12)[unit] + rng.normal(0, 0.5, 1800)})
    table = truth.mask(rng.random((1800, 1)) < 0.2).assign(unit=unit, day=np.arange(1800) % 150)
    by_group, with_time = (
        error(auto(**keys).fit_transform(table), truth, table, "y")
        for keys in ({"group": "unit"}, KEYS)
    )
    assert with_time < 1.05 * by_group < 0.6


def test_repeated_times_and_rows_without_keys_are_filled_and_counted():
    _, table = panel()
    table = table.assign(day=table.day.dt.floor("2D").mask(table.index % 40 == 0))
    with pytest.warns(gi.GpuImputeWarning, match="lack their group or time.*: 24"):
        filled = auto(**KEYS).fit_transform(table)
    assert filled.drop(columns="day").notna().all().all() and filled.day.isna().sum() == 24


def test_a_sample_keeps_neighbours_together():
    truth, table = panel(n_units=40)
    filled = (imputer := auto(max_fit_rows=1200, **KEYS)).fit_transform(table)
    # A step of the walk is 1. A random quarter of the rows would lie four steps apart.
    assert imputer.errors_.loc["walk", "error"] < 1 and error(filled, truth, table) < 1.2


@pytest.mark.parametrize("keys", [KEYS, {"group": "unit"}, {"time": "day", "look_ahead": False}])
def test_both_devices_agree(cuda, keys):
    _, table = panel(n_units=4, n_days=24, run=2)
    runs = [lambda **o: gi.impute(table, n_estimators=3, max_iter=1, **o)]
    if "look_ahead" not in keys:
        runs += [lambda **o: gi.multiple_impute(table, 2, n_estimators=2, max_iter=1, **o)[1]]
    for run in runs:
        found, expected = (run(**keys, random_state=0, device=d) for d in ("cuda", "cpu"))
        pd.testing.assert_frame_equal(found, expected, check_exact=True)


def test_files_and_dask_give_the_fills_of_memory_whatever_the_chunks(command):  # noqa: F811
    dd, table = (
        pytest.importorskip("dask.dataframe"),
        panel(n_units=4)[1].sample(frac=1, random_state=0),
    )
    table = table.reset_index(drop=True)
    table.to_parquet("in.parquet")
    expected = gi.impute(table, **KEYS, random_state=0)
    flags = "--group unit --time day --seed 0 --memory 100KB --save-model m --report r.html"
    command(f"impute in.parquet -o a.parquet {flags}")
    command("apply m in.parquet -o b.parquet --memory 50KB")
    lazy = gi.impute(dd.from_pandas(table, npartitions=5), **KEYS, random_state=0)
    for found in (pd.read_parquet("a.parquet"), pd.read_parquet("b.parquet"), lazy.compute()):
        pd.testing.assert_frame_equal(found, expected, check_dtype=False)
    assert "Fills in time" in Path("r.html").read_text()


@pytest.mark.parametrize("run", [1, 8])
def test_intervals_cover_in_runs(run):
    truth, table = panel(n_units=40, run=run)
    found = gi.explain_fills(table, **KEYS, n_estimators=8, random_state=0).intervals("walk")
    true = truth.walk.to_numpy()[found.row]
    assert 0.83 < ((found.low <= true) & (true <= found.high)).mean() < 0.97
    assert (found.high - found.low).median() < 3.5 * run**0.5


def test_draws_keep_a_series_smooth_and_a_trait_constant():
    truth, table = panel(run=4)
    for drawn in gi.multiple_impute(table, 2, **KEYS, random_state=0):
        steps = (each.groupby("unit").walk.diff().std() for each in (drawn, truth))
        assert next(steps) / next(steps) == pytest.approx(1, abs=0.12)
        assert (drawn.trait == truth.trait).all()


@pytest.mark.parametrize("method", ["auto", "proximity", "columnwise", "rough"])
@pytest.mark.parametrize("options", [{}, {"columns": ["y"], "predictors": ["x"]}])
def test_a_category_that_needs_no_model_leaves_the_blend_whole(method, options, tmp_path):
    rng = np.random.default_rng(0)
    x, kind = rng.normal(size=300), rng.choice(list("abc"), 300)
    y = np.where(rng.random(300) < 0.2, np.nan, x + (kind == "a") + rng.normal(size=300))
    table = pd.DataFrame({"unit": np.arange(300) // 6, "kind": kind, "x": x, "y": y})
    options = {"method": method, "group": "unit", "random_state": 0, **options}
    make_imputer(**options).fit(table).save(tmp_path / "model")
    filled = gi.impute(table, **options)
    assert filled.y.notna().all() and gi.load(tmp_path / "model").transform(table).equals(filled)

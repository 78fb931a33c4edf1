"""Gaps that come together and by group, large categories, and wild values."""

import numpy as np
import pandas as pd
import pytest

import gpuimpute as gi
from tests.imputation.imputers import SETTINGS, every_forest, maker

pytestmark = pytest.mark.filterwarnings("ignore::gpuimpute.GpuImputeWarning")


def rmse(found, truth):
    return np.sqrt(np.mean((np.asarray(found) - np.asarray(truth)) ** 2))


@every_forest
@pytest.mark.parametrize("n_twins", [2, 5])
def test_the_stated_error_holds_for_twins_that_are_missing_together(make, n_twins):
    rng = np.random.default_rng(n_twins)
    truth, hidden = rng.normal(130, 15, 2000), rng.random(2000) < 0.2
    twins = truth[:, None] + rng.normal(0, 0.3, (2000, n_twins))
    table = np.column_stack(
        [np.where(hidden[:, None], np.nan, twins), truth / 3 + rng.normal(0, 5, 2000)]
    )
    imputer = make()
    true = rmse(imputer.fit_transform(table)[hidden, 0], truth[hidden])
    assert true / imputer.errors_["error"].iloc[0] == pytest.approx(1, abs=0.25)
    assert true < 0.85 * truth.std()


def test_a_small_group_with_many_gaps_is_not_filled_like_the_large_ones():
    rng = np.random.default_rng(0)
    city = np.repeat(np.arange(30), 80)
    sales = np.exp(city / 5 + rng.normal(0, 0.2, len(city)))
    hidden = rng.random(len(city)) < np.where(city < 4, 0.6, 0.01)
    table = pd.DataFrame({"sales": sales, "volume": 100 * sales, "listings": 3 * sales})
    table = table.mask(hidden[:, None] & [True] * 3).assign(city=city.astype(str))
    filled = gi.impute(table, random_state=0, categorical=["city"])
    small = hidden & (city < 4)
    missed, by_median = (
        fill - sales[small] for fill in (filled.sales[small], table.sales.median())
    )
    assert missed.abs().mean() < np.abs(by_median).mean() / 5


def test_gaps_in_rows_unlike_any_observed_have_no_stated_error():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1500)
    table = pd.DataFrame({"x": x, "y": np.where(x > 0.5, np.nan, x**2), "z": rng.normal(size=1500)})
    imputer = gi.AutoImputer(random_state=0).fit(table)
    assert imputer.unlike_["y"] > 0.9 and np.isnan(imputer.errors_.loc["y", "error"])


def test_a_thousand_levels_inform_a_number_and_are_filled():
    rng = np.random.default_rng(0)
    code, hidden = rng.integers(1000, size=10_000), rng.random((10_000, 2)) < 0.1
    y = rng.normal(size=1000)[code] + rng.normal(0, 0.1, 10_000)
    truth = pd.DataFrame({"y": y, "town": [f"t{c // 2}" for c in code]})
    filled = maker("AutoImputer")().fit_transform(
        truth.mask(hidden).assign(code=[f"p{c}" for c in code])
    )
    assert rmse(filled.y[hidden[:, 0]], y[hidden[:, 0]]) < 0.15
    assert (filled.town != truth.town)[hidden[:, 1]].mean() < 0.02


@pytest.mark.parametrize("column", [0, 2])
@pytest.mark.parametrize("wild", [9999, -1e12])
def test_a_wild_value_spoils_no_other_fill(column, wild):
    rng = np.random.default_rng(0)
    z, hidden = rng.normal(size=1000), np.arange(1000) % 7 == 3
    table = np.column_stack(
        [z[:, None] + rng.normal(0, 0.5, (1000, 2)), np.where(hidden, np.nan, z)]
    )
    table[0, column] = wild
    filled = gi.impute(table, random_state=0)
    assert rmse(filled[hidden, 2], z[hidden]) < 0.42 and filled[0, column] == wild


def test_a_sample_that_keeps_rare_levels_keeps_its_proportions():
    rng = np.random.default_rng(0)
    shop = np.where(rng.random(30_000) < 0.95, 0, rng.integers(1, 900, 30_000))
    table = pd.DataFrame({"shop": [f"s{s}" for s in shop], "y": 100.0 * (shop > 0)})
    table["u"], hidden = rng.normal(size=30_000), rng.random(30_000) < 0.05
    table.loc[hidden, ["shop", "y"]] = None
    imputer = maker("AutoImputer")(max_fit_rows=2000, columns=["y"])
    assert imputer.fit_transform(table).y[hidden].mean() < 9
    assert imputer.errors_.loc["y", "baseline_error"] < 35


@pytest.mark.parametrize("seed", range(60))
def test_small_and_degenerate_tables_are_filled_within_their_range(seed):
    rng = np.random.default_rng(seed)
    n, p = rng.integers(2, 30), rng.integers(1, 6)
    base = rng.integers(3, size=(n, 1)).astype(float)
    makers = [
        lambda: base * rng.integers(3),
        lambda: rng.normal(size=(n, 1)),
        lambda: base**9 * 1e200,
    ]
    table = np.hstack([makers[rng.integers(3)]() for _ in range(p)])
    table[1:][rng.random((n - 1, p)) < rng.random()] = np.nan
    filled = maker(list(SETTINGS)[1 + seed % 3])(random_state=seed).fit_transform(table)
    assert ((np.nanmin(table, axis=0) <= filled) & (filled <= np.nanmax(table, axis=0))).all()


def test_comparing_by_patterns_finds_the_error_that_scattered_cells_hide():
    rng = np.random.default_rng(0)
    a = np.where(rng.random(600) < 0.2, np.nan, rng.normal(size=600))
    table, imputers = (
        np.column_stack([a, 2 * a, rng.normal(size=600)]),
        {"auto": maker("AutoImputer")()},
    )
    errors = [
        gi.compare_imputers(
            imputers, table, mechanism=name, columns=[0], n_repeats=2, random_state=0
        )
        for name in ("mcar", "patterns")
    ]
    scattered, patterns = (found.summary["relative_error"].item() for found in errors)
    assert scattered < 0.4 and patterns > 0.9
    with pytest.raises(gi.InputError, match="gaps of its own"):
        gi.compare_imputers(imputers, np.nan_to_num(table), mechanism="patterns")

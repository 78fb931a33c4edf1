import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.special import expit

import gpuimpute as gi
from gpuimpute.backend import get_backend
from gpuimpute.models.forest import fixed_point, make_batch

PENGUINS = pd.read_csv("examples/penguins.csv")


def test_fills_are_donors_values_and_the_rest_is_untouched():
    table = PENGUINS.astype({"body_mass_g": "Int64", "sex": "category"})
    table["seen"] = pd.Timestamp("2009-01-01") + pd.to_timedelta(table["body_mass_g"], "h")
    before = table.copy()
    draws = gi.multiple_impute(table, 3, random_state=0)
    pd.testing.assert_frame_equal(table, before)
    assert len(draws) == 3 and not draws[0].equals(draws[1])
    for draw in draws:
        assert draw.notna().all(axis=None)
        pd.testing.assert_frame_equal(draw.mask(table.isna()), table)
        assert all(draw[name].isin(table[name].dropna()).all() for name in table)


def test_a_seed_fixes_the_draws_for_any_container_threads_and_memory():
    first = gi.multiple_impute(PENGUINS, 2, random_state=1, n_jobs=1, memory="1MB")
    again = gi.multiple_impute(pl.read_csv("examples/penguins.csv"), 2, random_state=1)
    for one, other in zip(first, again, strict=True):
        assert one.to_numpy().tolist() == [list(row) for row in other.rows()]


def test_devices_agree(cuda):
    options = {"n_estimators": 2, "max_iter": 2, "random_state": 0}
    table = PENGUINS.iloc[3::4, [0, 2, 5, 6]]
    on_cpu, on_gpu = (gi.multiple_impute(table, 2, device=d, **options) for d in ("cpu", "cuda"))
    assert all(a.equals(b) for a, b in zip(on_cpu, on_gpu, strict=True))


def test_a_donor_is_a_random_member_of_the_leaf_in_a_random_tree():
    backend, rng = get_backend("cpu"), np.random.default_rng(0)
    bins, weights = rng.integers(0, 50, (40, 2), np.uint8), rng.integers(0, 2, 40)
    batch = make_batch(
        backend,
        n_levels=np.zeros(2),
        targets=fixed_point(backend, rng.random(40)),
        weights=weights,
        n_classes=0,
        seeds=[0],
        n_trees=6,
        max_features=1,
        bag=1.0,
        min_leaf=5,
        content="members",
    )
    forest = backend.grow(bins, batch)
    leaves = backend.apply(forest, bins)
    mates = (leaves == leaves[:, :1]) * weights
    expected = (mates / mates.sum(axis=1, keepdims=True)).mean(axis=0)
    drawn = backend.pick_members(forest, np.tile(bins[0], (50_000, 1)), rng.random((1, 50_000)))
    np.testing.assert_allclose(np.bincount(drawn[0], minlength=40) / 50_000, expected, atol=0.005)
    assert expected[drawn].min() > 0


def test_pooled_intervals_cover_a_slope_and_a_mean():
    covered, slopes = [], []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=300)
        y = x + rng.normal(size=300)
        table = np.column_stack([np.where(rng.random(300) < expit(y - 1), np.nan, x), y])
        estimates, variances = [], []
        for draw in gi.multiple_impute(table, 8, random_state=seed):
            line, covariance = np.polyfit(*draw.T, 1, cov=True)
            estimates.append([line[0], draw[:, 0].mean()])
            variances.append([covariance[0, 0], draw[:, 0].var(ddof=1) / 300])
        low, high = (pooled := gi.pool(estimates, variances, 298)).interval
        covered.append((low < [1, 0]) & (high > [1, 0]))
        slopes.append(pooled.estimate[0])
    assert (np.mean(covered, axis=0) >= 0.85).all()
    assert np.mean(slopes) == pytest.approx(1, abs=0.05)


def test_gaps_in_one_row_agree_and_rare_levels_are_drawn():
    rng = np.random.default_rng(0)
    level = rng.choice(3, 900, p=[0.6, 0.3, 0.1])
    table = pd.DataFrame({"level": np.array(list("abc"))[level], "size": level + rng.random(900)})
    table.iloc[:300] = np.nan
    drawn = pd.concat(draw[:300] for draw in gi.multiple_impute(table, 4, random_state=0))
    assert (drawn["level"].map("abc".index) == drawn["size"].astype(int)).mean() > 0.97
    assert (drawn["level"] == "c").mean() == pytest.approx(0.1, abs=0.04)


def test_columns_and_predictors_are_obeyed():
    rng = np.random.default_rng(0)
    x = rng.normal(size=400)
    table = pd.DataFrame({"x": x, "twin": x, "noise": rng.normal(size=400)})
    table.iloc[:150, 0] = table.iloc[-5:, 2] = np.nan
    (informed,) = gi.multiple_impute(table, 1, columns=["x"], random_state=0)
    (blind,) = gi.multiple_impute(table, 1, predictors=["noise"], random_state=0)
    assert informed["noise"].isna().sum() == 5
    assert np.corrcoef(informed["x"][:150], x[:150])[0, 1] > 0.95
    assert abs(np.corrcoef(blind["x"][:150], x[:150])[0, 1]) < 0.25


@pytest.mark.parametrize(
    "rows",
    [[[1.5], [np.nan]], [[1.5, np.nan], [np.nan, 2.5]], [[1.5, 2.5]], [[2.0], [2], [np.nan]]],
)
def test_tiny_tables(rows):
    rows = np.array(rows)
    draws = gi.multiple_impute(rows, 20)
    np.testing.assert_array_equal(draws, np.broadcast_to(np.nanmax(rows, 0), (20, *rows.shape)))


@pytest.mark.parametrize("options", [{"m": 0}, {"m": 2.5}, {"max_iter": 0}, {"columns": ["wing"]}])
def test_bad_options_are_named(options):
    with pytest.raises(gi.InputError, match=next(iter(options))):
        gi.multiple_impute(PENGUINS, **options)

"""Censored gaps, against SciPy's truncated normal and a Tobit model fitted by its optimiser."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import gpuimpute as gi
from gpuimpute.backend import get_backend
from gpuimpute.imputation.roles import ColumnRoles
from gpuimpute.rules.censoring.model import normal_below
from gpuimpute.table import as_table

pytestmark = pytest.mark.filterwarnings("ignore::gpuimpute.GpuImputeWarning")


def censored_rows(frame, rules):
    """The encoded matrix of `frame`, and its censored gaps."""
    table = as_table(frame)
    rows = ColumnRoles(rules=rules).describe(table).rows(table, get_backend("cpu"))
    return rows.values(), rows.censored


def tobit_means(x, y, limits):
    """The mean of each y below its limit, by maximum likelihood."""
    gaps = np.isnan(y)

    def cost(parameters):
        mean, deviation = parameters[0] + parameters[1] * x, np.exp(parameters[2])
        of_values = stats.norm.logpdf(y[~gaps], mean[~gaps], deviation).sum()
        return -of_values - stats.norm.logcdf(limits[gaps], mean[gaps], deviation).sum()

    intercept, slope, log_deviation = optimize.minimize(cost, [0, 0, 0]).x
    mean, deviation = intercept + slope * x[gaps], np.exp(log_deviation)
    distance = (limits[gaps] - mean) / deviation
    return mean - deviation * stats.norm.pdf(distance) / stats.norm.cdf(distance)


def correlated(n, q, seed=0):
    """Columns with one shared factor, and a copy that lacks every value under -0.3."""
    rng = np.random.default_rng(seed)
    truth = pd.DataFrame(0.9 * rng.normal(size=(n, 1)) + 0.45 * rng.normal(size=(n, q)))
    return truth, truth.mask(truth < -0.3)


@pytest.mark.parametrize("limit", [-30, -4, 0, 2.5, 1e6])
def test_draws_invert_the_truncated_normal(limit):
    uniforms = np.linspace(0.001, 0.999, 99)
    found = normal_below(np.full(99, float(limit)), uniforms, np)
    np.testing.assert_allclose(found, stats.truncnorm.ppf(uniforms, -np.inf, limit), atol=1e-3)


@pytest.mark.parametrize(("key", "sign"), [("below", 1), ("above", -1)])
def test_fills_are_those_of_a_tobit_regression_with_a_limit_in_each_row(key, sign):
    rng = np.random.default_rng(0)
    x, limits = rng.normal(size=800), rng.choice([-0.5, 0.7], 800)
    y = 0.3 + x + 0.8 * rng.normal(size=800)
    y[y < limits] = np.nan
    table = pd.DataFrame({"x": x, "limit": sign * limits, "y": sign * y})
    rules = {"y": {key: "limit", "predictors": ["x"]}}
    filled = gi.impute(table, rules=rules, method="rough").y[np.isnan(y)]
    np.testing.assert_allclose(sign * filled, tobit_means(x, y, limits), atol=0.02)


def test_a_skewed_column_is_filled_on_the_scale_of_its_logarithm():
    truth = np.exp(np.random.default_rng(0).normal(0, 1.5, 2000))
    filled = gi.impute(np.where(truth < 0.5, np.nan, truth)[:, None], rules={0: {"below": 0.5}})
    expected = np.log(truth[truth < 0.5]).mean()
    np.testing.assert_allclose(np.log(filled[truth < 0.5]), expected, atol=0.1)


def test_no_model_reads_a_column_back_from_a_censored_fill():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1500)
    y, gaps = x + rng.normal(size=1500), rng.random(1500) < 0.2
    table = pd.DataFrame({"x": np.where(gaps, np.nan, x), "y": np.where(y < 0.4, np.nan, y)})
    options = {"rules": {"y": {"below": 0.4}}, "random_state": 0}
    imputer = gi.AutoImputer(n_estimators=10, **options)
    filled = imputer.fit_transform(table)
    pd.testing.assert_frame_equal(imputer.transform(table), filled)
    error = np.sqrt(((filled.x - x)[gaps] ** 2).mean())
    assert imputer.errors_.loc["x", "error"] == pytest.approx(error, rel=0.15)
    # That y is below its limit still says something about x.
    both = table.isna().all(axis=1)
    assert filled.x[both].mean() == pytest.approx(x[y < 0.4].mean(), abs=0.15)
    drawn = pd.concat(one[both] for one in gi.multiple_impute(table, **options))
    assert drawn.x.std() == pytest.approx(x[y < 0.4].std(), rel=0.12)
    assert drawn.x.corr(drawn.y) == pytest.approx(
        np.corrcoef(x[y < 0.4], y[y < 0.4])[0, 1], abs=0.12
    )


def test_a_chain_of_draws_restores_the_spread_and_correlation_of_several_columns():
    truth, table = correlated(1500, 6)
    matrix, gaps = censored_rows(table, {"*": {"below": -0.3}})
    model, rng = gaps.fit(matrix), np.random.default_rng(0)
    for _ in range(30):
        uniforms = rng.random((len(matrix), model.n_uniforms))
        some = gaps.take(slice(100)).draws(model, matrix[:100], uniforms[:100])
        matrix[:, gaps.columns] = gaps.draws(model, matrix, uniforms)
        np.testing.assert_array_equal(some, matrix[:100])
    drawn = gaps.own_units(matrix)
    assert (drawn[table.isna()] <= -0.3).all() and ((drawn == table) | table.isna()).all().all()
    np.testing.assert_allclose(np.cov(drawn.T), truth.cov(), atol=0.1)


def test_several_censored_columns_are_filled_and_drawn_alike_on_both_devices(cuda):
    table = np.exp(correlated(80, 6)[1].to_numpy())
    options = {"rules": {"*": {"below": "observed"}}, "random_state": 0}
    for run in (
        lambda **o: gi.impute(table, method="rough", **o),
        lambda **o: gi.multiple_impute(table, 2, n_estimators=1, max_iter=1, **o)[1],
    ):
        np.testing.assert_array_equal(run(device="cuda", **options), run(device="cpu", **options))


def test_a_censored_matrix_keeps_its_fold_change():
    rng, group = np.random.default_rng(0), np.arange(100) % 2
    truth = rng.normal(size=(100, 8)) @ rng.normal(0, 0.2, (8, 400)) + rng.normal(
        0, 0.6, (100, 400)
    )
    truth += rng.normal(22, 2, 400) + group[:, None] * (np.arange(400) < 150)
    limit = np.quantile(truth, 0.2)
    share = (truth < limit).mean(axis=0)
    table = np.where(truth < limit, np.nan, truth)[:, share < 0.7]
    imputer = gi.AutoImputer(rules={"*": {"below": limit}}, random_state=0)
    filled = imputer.fit_transform(table)
    hit = ((share > 0.2) & (np.arange(400) < 150))[share < 0.7]
    changes = [
        (m[group == 1] - m[group == 0]).mean(axis=0)[hit].mean()
        for m in (filled, truth[:, share < 0.7])
    ]
    assert changes[0] == pytest.approx(changes[1], rel=0.1)
    assert (filled[np.isnan(table)] <= limit).all() and imputer.errors_["error"].isna().all()

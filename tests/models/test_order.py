"""The order of rows and the sums by group, against pandas, on both devices."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge

from gpuimpute.backend import get_backend
from gpuimpute.models.keyed import choose_prior_rows, shrunken_means
from gpuimpute.models.order import ObservedMoments, Order
from gpuimpute.table.keys import NO_GROUP, RowKeys


@pytest.fixture
def table():
    """Shuffled rows of seven groups at uneven times, with gaps."""
    rng = np.random.default_rng(0)
    found = pd.DataFrame({"g": 2 * rng.integers(7, size=200) + 1, "t": rng.random(200)})
    return found.assign(x=np.where(rng.random(200) < 0.4, np.nan, rng.normal(size=200)))


def order_of(table, device="cpu", look_ahead=True):
    keys = RowKeys(table["g"].to_numpy(np.int64), table["t"].to_numpy(float), look_ahead)
    return Order(get_backend(device, n_jobs=1), keys)


def test_rows_moments_and_groups_equal_pandas(table, device):
    table["t"] = table["t"].round(1)
    order = order_of(table, device)
    host, values = order.backend.to_host, order.backend.to_device(table[["x"]].to_numpy())
    ordered = table.sort_values(["g", "t"], kind="stable")
    assert_array_equal(host(order.rows), ordered.index)
    assert_array_equal(host(order.moment), table.groupby(["g", "t"]).ngroup())
    assert_array_equal(host(order.group_of_row), table.groupby("g").ngroup())
    by_group = ordered.groupby("g")[["x"]]
    assert_array_equal(host(order.first_observed(values)[0]), by_group.first())
    sums, counts = map(host, order.group_sums(values))
    assert_allclose(sums, by_group.sum(), atol=1e-7)
    assert_array_equal(counts, by_group.count())


@pytest.mark.parametrize("look_ahead", [True, False])
def test_the_line_between_neighbours_equals_pandas(table, device, look_ahead):
    order = order_of(table, device, look_ahead)
    backend, ordered = order.backend, table.sort_values(["g", "t"]).set_index("t")
    values = backend.to_device(ordered[["x"]].to_numpy())
    index = ObservedMoments(order, ~backend.xp.isnan(values))
    line = index.sides(backend.xp.arange(len(table))).near.line(backend.xp, values)
    by_group, gaps = ordered.groupby("g")["x"], ordered["x"].isna().to_numpy()
    expected = by_group.ffill()
    if look_ahead:
        expected = by_group.transform(lambda x: x.interpolate("index", limit_direction="both"))
    assert_allclose(backend.to_host(line)[gaps, 0], expected[gaps])


def test_a_row_without_a_key_is_alone_unless_only_its_time_is_missing():
    order = order_of(pd.DataFrame({"g": [1, NO_GROUP, 1, NO_GROUP, 1], "t": [2, 1, np.nan, 1, 1]}))
    assert order.n_groups == 4 and order.has_keys.sum() == 1
    groups = order.with_untimed_rows().group_of_row
    assert groups[0] == groups[2] == groups[4] and len(set(groups)) == 3


def test_an_empty_table_has_no_groups():
    assert order_of(pd.DataFrame({"g": [], "t": []})).n_groups == 0


def test_the_usual_step_ignores_outages_and_averages_months():
    days = (pd.date_range("2001", periods=49, freq="MS") - pd.Timestamp("2001")).days
    assert order_of(pd.DataFrame({"g": 1, "t": [*days, 5000]})).step == 365.25 / 12


def test_constant_within_groups_needs_evidence(table, device):
    by_group = table["g"].where(table["x"].notna()).astype(float)
    one_exception = by_group.where(table.index != by_group.last_valid_index(), 99)
    once_a_group = table["g"].where(~table["g"].duplicated())
    columns = [by_group, one_exception, once_a_group, np.ones(len(table)), table["x"]]
    order = order_of(table, device)
    found = order.constant_within_groups(order.backend.to_device(np.column_stack(columns)))
    assert found.tolist() == [True, False, False, False, False]


def test_shrunken_means_are_a_ridge_regression_on_the_groups(table):
    table = table.dropna()
    sums, counts = table.groupby("g")["x"].sum(), table.groupby("g")["x"].count()
    ridge = Ridge(4.0, fit_intercept=False).fit(pd.get_dummies(table["g"]), table["x"] - 0.3)
    assert_allclose(shrunken_means(sums, counts, 4.0, 0.3), ridge.coef_ + 0.3)
    assert_array_equal(shrunken_means(sums, counts, np.inf, 0.3), 0.3)


def test_the_chosen_shrinkage_is_the_ratio_of_the_variances():
    rng, ratios = np.random.default_rng(0), np.array([1.0, 10.0])
    values = rng.normal(size=(5000, 1, 2)) + rng.normal(size=(5000, 4, 2)) * np.sqrt(ratios)
    found = choose_prior_rows(values[:, 0], values[:, 1:].sum(axis=1), np.full((5000, 2), 3))
    assert_array_equal(found, ratios)

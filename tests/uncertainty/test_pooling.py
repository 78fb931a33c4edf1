"""Rubin's rules against values recorded from `pool.scalar` of R's mice 3.15.0."""

import numpy as np
import pandas as pd
import pytest

import gpuimpute as gi

ESTIMATES = [1.02, 0.87, 1.31, 0.95, 1.12]
VARIANCES = [0.041, 0.038, 0.052, 0.044, 0.040]

# (Q, U, n - k) and R's qbar, sqrt(t), df, fmi and qbar -+ qt(0.975, df) * sqrt(t).
RECORDED = [
    ((ESTIMATES, VARIANCES, None),
     (1.054, 0.27877589565814331, 20.045713138078469, 0.49472069523101592,
      0.47256867364360167, 1.6354313263563984)),
    ((ESTIMATES, VARIANCES, 23),
     (1.054, 0.27877589565814331, 7.406599410548921, 0.55303910114346133,
      0.4020652710077901, 1.70593472899221)),
    (([-250.5, -310.25], [12, 15], 498),
     (-280.375, 51.875301203944829, 0.71845743017571151, 0.99768159945607149,
      -2009.9533962200992, 1449.2033962200992)),
    (([3, 3, 3], [0.5, 0.6, 0.7], 49),
     (3, 0.7745966692414834, 47.110661979848103, 0.0399116659206038,
      1.4418091171269614, 4.5581908828730384)),
    (([3, 3, 3], [0.5, 0.6, 0.7], np.inf),
     (3, 0.7745966692414834, 200000000, 9.9999998500000026e-09,
      1.4818184165542412, 4.5181815834457586)),
    (([3, 3.001, 3.002], [0.5, 0.6, 0.7], 49),
     (3.001, 0.77459752990397102, 47.110661979848103, 0.039913799445493919,
      1.4428073858047201, 4.5591926141952799)),
]  # fmt: skip


@pytest.mark.parametrize(("arguments", "expected"), RECORDED)
def test_agrees_with_mice(arguments, expected):
    pooled = gi.pool(*arguments)
    found = (pooled.estimate, pooled.stderr, pooled.df, pooled.fmi, *pooled.interval)
    assert all(type(value) is float for value in found)
    assert found == pytest.approx(expected, rel=1e-9)


def test_vectors_and_covariance_matrices_pool_like_scalars():
    rng = np.random.default_rng(0)
    estimates, roots = rng.normal(size=(5, 3)), rng.normal(size=(5, 3, 3))
    matrices = roots @ roots.transpose(0, 2, 1)
    pooled = gi.pool(estimates, matrices, 40).to_frame()
    for k in range(3):
        alone = gi.pool(estimates[:, k], matrices[:, k, k], 40).to_frame()
        np.testing.assert_allclose(pooled.iloc[k], alone.iloc[0], rtol=1e-12)


def test_series_are_matched_by_label():
    estimates = [pd.Series({"a": 1.0, "b": 10.0}), pd.Series({"b": 12.0, "a": 2.0})]
    variances = [pd.Series({"b": 4.0, "a": 1.0})] * 2
    pooled = gi.pool(estimates, variances)
    assert pooled.to_frame()["estimate"].to_dict() == {"a": 1.5, "b": 11.0}
    np.testing.assert_allclose(pooled.stderr**2, [1 + 1.5 * 0.5, 4 + 1.5 * 2])
    assert "95% intervals" in repr(pooled)


def test_no_variance_at_all_gives_a_point():
    assert gi.pool([2, 2], [0, 0], 10).interval == (2, 2)
    assert gi.pool([1, 2], [0, 0], 10).interval == (-np.inf, np.inf)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1.0], [1.0]), "m >= 2"),
        (([1, 2], [1, 1, 1]), "variances has shape"),
        (([1, 2], [1, -1]), "squared standard errors"),
        (([1, np.nan], [1, 1]), "estimates holds a missing"),
        (([[1, 2], [1]], [1, 1]), "same length"),
        (([1, 2], [1, 1], 0), "df_complete=0"),
        (([pd.Series({"a": 1}), pd.Series({"b": 1})], [[1], [1]]), "same model"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(gi.InputError, match=message):
        gi.pool(*arguments)

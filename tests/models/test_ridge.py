"""The ridge solver and the ranking of columns, against scikit-learn and pandas."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge

from gpuimpute.models.correlation import correlation_strengths, most_correlated, strongest
from gpuimpute.models.ridge import fit_ridge, solve_ridge


def problem(seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(60, 5))
    return x, x @ rng.normal(size=(5, 3)) + rng.normal(size=(60, 3)), rng.random(60)


def reference(x, y, alpha, weights=None):
    return Ridge(alpha, fit_intercept=False).fit(x, y, weights).coef_.T


def test_weighted_ridge_equals_scikit_learns():
    x, y, weights = problem()
    assert_allclose(fit_ridge(x, y, 7.0, weights=weights), reference(x, y, 7.0, weights))


def test_a_batch_with_a_penalty_for_each_term_and_a_prior():
    problems = [problem(seed)[:2] for seed in range(2)]
    penalties, prior = np.arange(1.0, 11).reshape(2, 5), np.ones((5, 3))
    xtx = np.stack([x.T @ x for x, _ in problems])
    xty = np.stack([x.T @ y for x, y in problems])
    found = solve_ridge(xtx, xty, penalties, towards=prior)
    for (x, y), penalty, slopes in zip(problems, penalties, found, strict=True):
        scaled = reference(x / np.sqrt(penalty), y - x @ prior, 1.0)
        assert_allclose(slopes, prior + scaled / np.sqrt(penalty)[:, None])


def test_each_target_uses_only_its_own_terms():
    x, y, _ = problem()
    usable = np.array([[1, 1, 0, 1, 0], [0, 0, 0, 0, 0], [1, 1, 0, 1, 0]], bool).T
    expected = np.zeros((5, 3))
    expected[np.ix_([0, 1, 3], [0, 2])] = reference(x[:, [0, 1, 3]], y[:, [0, 2]], 2.0)
    assert_allclose(fit_ridge(x, y, 2.0, usable=usable), expected)


def test_strengths_are_absolute_correlations():
    x, y, _ = problem()
    expected = pd.DataFrame(np.hstack([y, x])).corr().abs().to_numpy()[:3, 3:]
    assert_allclose(correlation_strengths(y * 1e6 + 5, x), expected, atol=1e-8)
    assert_array_equal(most_correlated(y, x, 2), np.argsort(-expected)[:, :2])


def test_gaps_weaken_a_column_and_constants_have_no_strength():
    x = np.tile([1.0, -1.0], 50)
    halved = np.where(np.arange(100) < 50, x, np.nan)
    candidates = np.column_stack([np.full(100, 0.1), halved, np.full(100, np.nan), -x])
    assert_allclose(correlation_strengths(x[:, None], candidates), [[0, 0.5, 0, 1]])


def test_barred_columns_become_padding_and_the_first_wins_a_tie():
    allowed = np.array([True, False, True, True])
    assert strongest(np.array([0.5, 0.9, 0.7, 0.5]), None, allowed).tolist() == [2, 0, 3, -1]


def test_a_wide_table_finds_each_columns_twin():
    half = np.random.default_rng(0).normal(size=(40, 150))
    table = np.hstack([half, -2 * half])
    found = most_correlated(table, table, 1, ~np.eye(300, dtype=bool))
    assert_array_equal(found[:, 0], (np.arange(300) + 150) % 300)

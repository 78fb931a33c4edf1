"""Coverage where plain intervals fail, and warnings where none can be trusted."""

import warnings

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LinearRegression

import gpuimpute as gi
from tests.evaluation.test_scores import Fixed


def coverage(truth, estimate, n_tables=150):
    low, high = np.transpose([estimate(seed).interval for seed in range(n_tables)])
    return np.mean((low <= truth) & (truth <= high)), np.median(high - low)


@pytest.mark.parametrize(
    "options", [{}, {"stratify": False}, {"method": "bootstrap632", "n_resamples": 3}]
)
def test_the_auc_of_few_positives_is_covered_and_less_certain_than_of_many(options):
    rng = np.random.default_rng(0)

    def estimate(seed, n_positive=10):
        y = (np.arange(300) < n_positive).astype(int)
        X = norm.cdf(rng.normal(size=(300, 1)) + y[:, None])
        return gi.estimate_accuracy(Fixed(False), X, y, scoring="auc", random_state=seed, **options)

    covered, width = coverage(norm.cdf(0.5**0.5), estimate, 60)
    assert covered >= 0.9
    assert 2.5 < width / np.ptp(estimate(0, 150).interval) < 4.5


@pytest.mark.parametrize(
    "options", [{"n_splits": 2}, {"method": "bootstrap632+", "n_resamples": 5}]
)
def test_skewed_errors_are_covered(options):
    rng = np.random.default_rng(0)

    def estimate(seed):
        X, y = np.full((100, 1), np.exp(0.5)), rng.lognormal(size=100)
        return gi.estimate_accuracy(Fixed(True), X, y, scoring="rmse", random_state=seed, **options)

    assert coverage(np.sqrt(np.e * (np.e - 1)), estimate)[0] >= 0.9


@pytest.mark.parametrize("method", ["kfold", "loo"])
def test_a_tree_on_random_labels_is_covered(method):
    rng = np.random.default_rng(0)

    def estimate(seed):
        X, y, tree = rng.random((60, 3)), rng.integers(2, size=60), gi.DecisionTreeClassifier()
        return gi.estimate_accuracy(tree, X, y, method=method, random_state=seed)

    assert coverage(0.5, estimate)[0] >= 0.92


def test_the_calibration_slope_of_a_holdout_is_covered():
    rng, covered = np.random.default_rng(0), []
    options = {"method": "holdout", "scoring": "calibration_slope"}
    for seed in range(150):
        X = rng.normal(size=(300, 1))
        y = X[:, 0] + rng.uniform(-2, 2, 300)
        with warnings.catch_warnings(action="ignore"):
            found = gi.estimate_accuracy(LinearRegression(), X, y, random_state=seed, **options)
        # The true effect is 1, so a fitted effect of b has a slope of 1 / b on new rows.
        covered.append(found.interval[0] <= 1 / np.polyfit(X[:, 0], y, 1)[0] <= found.interval[1])
    assert 0.92 <= np.mean(covered) < 1


def test_each_interval_that_cannot_be_trusted_says_why():
    rng = np.random.default_rng(0)
    X, y, tree = rng.random((90, 2)), rng.integers(2, size=90), gi.DecisionTreeClassifier()
    one_rare = {"scoring": "balanced_accuracy", "cv": [(np.arange(45), np.arange(45, 90))]}
    for arguments, options, why in [
        ((tree, X, y), {"scoring": "log_loss"}, "probability of 0"),
        ((DummyClassifier(), X, np.arange(90) < 2), one_rare, "no row of the class True"),
        ((tree, X, y), {"groups": np.arange(90) % 4, "method": "loo"}, "4 groups, too few"),
        (
            (Fixed(True), X, rng.lognormal(0, 3, 90)),
            {"method": "holdout", "scoring": "rmse"},
            "skew",
        ),
    ]:
        with pytest.warns(gi.GpuImputeWarning, match=f"may not hold.*{why}") as caught:
            gi.estimate_accuracy(*arguments, random_state=0, **options)
        assert caught[0].filename == __file__


@pytest.mark.parametrize("scoring", ["accuracy", "balanced_accuracy", "log_loss", "auc"])
def test_an_ordinary_study_gives_no_warning(scoring, penguins):
    with warnings.catch_warnings(action="error"):
        gi.estimate_accuracy(gi.NaiveBayes(), *penguins, scoring=scoring, random_state=0)

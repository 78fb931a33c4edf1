"""Values that follow from the definitions in Kohavi (1995) and Efron and Tibshirani (1997)."""

import numpy as np
import pytest
from sklearn.dummy import DummyClassifier

import gpuimpute as gi
from gpuimpute.evaluation.bootstrap import rule_632_plus
from gpuimpute.evaluation.intervals import wilson_interval

# With no column to go by, our models are the majority rule too.
MAJORITY = [DummyClassifier(), gi.DecisionTreeClassifier(), gi.NaiveBayes()]
BLANK = np.zeros((150, 1))


def test_wilson_interval_of_80_in_100():
    expected = pytest.approx((0.711171, 0.866633), abs=1e-6)
    assert wilson_interval(0.8, 100) == expected
    y = np.arange(300) % 5 == 0
    result = gi.estimate_accuracy(DummyClassifier(), np.zeros((300, 1)), y, method="holdout")
    assert (result.score, result.interval) == (0.8, expected)
    assert result.interval_method == "Wilson, on 100 rows"


@pytest.mark.parametrize("model", MAJORITY, ids=type)
def test_majority_rule_on_iris(model, iris):
    assert gi.estimate_accuracy(model, BLANK, iris[1], method="loo").score == 0
    assert gi.estimate_accuracy(model, BLANK, iris[1]).score == 1 / 3


def test_majority_rule_on_random_holdouts_of_iris(iris):
    options = {"method": "subsampling", "stratify": False, "n_resamples": 20_000}
    result = gi.estimate_accuracy(gi.NaiveBayes(), BLANK, iris[1], random_state=0, **options)
    assert result.score == pytest.approx(0.2771, abs=0.001)
    assert result.scores.std() == pytest.approx(0.0314, abs=0.001)


def test_a_memoriser_on_random_labels():
    rng = np.random.default_rng(0)
    X, y = rng.random((2000, 8)), rng.permutation(2000) % 2
    tree, options = gi.DecisionTreeClassifier(), {"n_resamples": 30, "random_state": 0}
    with pytest.warns(gi.GpuImputeWarning, match="memorises.*too optimistic"):
        plain = gi.estimate_accuracy(tree, X, y, method="bootstrap632", **options)
    assert plain.resubstitution == 1
    assert plain.score == pytest.approx(0.684, abs=0.01)
    assert plain.score == pytest.approx(0.632 * plain.scores.mean() + 0.368)
    plus = gi.estimate_accuracy(tree, X, y, method="bootstrap632+", **options)
    assert plus.score == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ("errors", "expected"),
    [((0.05, 0.2, 0.5), 0.158055), ((0, 0.6, 0.5), 0.5632), ((0.2, 0.1, 0.5), 0.1368)],
)
def test_632_plus_rule(errors, expected):
    assert rule_632_plus(*errors) == pytest.approx(expected, abs=1e-6)


def test_k_fold_counts_rows_and_is_not_the_mean_of_folds(iris):
    X, y = iris
    result = gi.estimate_accuracy(gi.NaiveBayes(), X, y, n_splits=40, random_state=0)
    assert result.score == np.mean(result.predictions == y) != result.scores.mean()

"""Scores against scikit-learn's and against brute force, and what the intervals cover."""

import numpy as np
import pytest
from sklearn import metrics
from sklearn.datasets import make_classification, make_regression
from sklearn.linear_model import LinearRegression, RidgeClassifier
from sklearn.model_selection import KFold, ShuffleSplit, cross_val_predict, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import gpuimpute as gi
from gpuimpute.evaluation.bootstrap import rule_632_plus
from gpuimpute.evaluation.plans import draw_plan

FOLDS = KFold(4, shuffle=True, random_state=0)
REGRESSION = make_regression(90, 4, noise=40, random_state=0)


def classes(n_classes, n=150):
    shares = [0.6] + [0.4 / (n_classes - 1)] * (n_classes - 1)
    return make_classification(
        n, 6, n_informative=4, n_classes=n_classes, weights=shares, flip_y=0.1, random_state=0
    )


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("accuracy", "accuracy"),
        ("balanced_accuracy", "balanced_accuracy"),
        ("log_loss", "neg_log_loss"),
        ("auc", "roc_auc_ovr"),
    ],
)
def test_class_scores_match_scikit_learn(ours, theirs, n_classes):
    X, y = classes(n_classes)
    model = KNeighborsClassifier()  # its probabilities tie, and reach 0
    result = gi.estimate_accuracy(model, X, y, cv=FOLDS, scoring=ours)
    expected = abs(cross_val_score(model, X, y, cv=FOLDS, scoring=theirs))
    np.testing.assert_allclose(result.scores, expected)
    predicted = cross_val_predict(model, X, y, cv=FOLDS)
    np.testing.assert_array_equal(result.predictions, predicted)
    pooled = np.average(expected, weights=[len(test) for _, test in FOLDS.split(X)])
    if ours == "balanced_accuracy":
        pooled = metrics.balanced_accuracy_score(y, predicted)
    assert result.score == pytest.approx(pooled)
    assert result.interval[0] < result.score < result.interval[1]


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        ("r2", metrics.r2_score),
        ("rmse", metrics.root_mean_squared_error),
        ("mae", metrics.mean_absolute_error),
    ],
)
def test_numeric_scores_match_scikit_learn(name, metric):
    (X, y), model = REGRESSION, LinearRegression()
    result = gi.estimate_accuracy(model, X, y, cv=FOLDS, scoring=name)
    expected = cross_val_score(model, X, y, cv=FOLDS, scoring=metrics.make_scorer(metric))
    np.testing.assert_allclose(result.scores, expected)
    assert result.score == pytest.approx(metric(y, cross_val_predict(model, X, y, cv=FOLDS)))
    assert result.interval[0] < result.score < result.interval[1]


def test_auc_from_decision_values():
    (X, y), cv = classes(2), ShuffleSplit(3, test_size=40, random_state=0)
    result = gi.estimate_accuracy(RidgeClassifier(), X, y, cv=cv, scoring="roc_auc")
    expected = cross_val_score(RidgeClassifier(), X, y, cv=cv, scoring="roc_auc")
    np.testing.assert_allclose(result.scores, expected)
    assert result.probabilities is None


@pytest.mark.parametrize("scoring", ["accuracy", "log_loss", "mae", "rmse"])
def test_632_plus_equals_brute_force(scoring):
    numeric = scoring in ("mae", "rmse")
    X, y = REGRESSION if numeric else classes(3, 90)
    model = KNeighborsRegressor(3) if numeric else GaussianNB()

    def losses(rows):
        """The loss of row i's prediction against row j's label."""
        model.fit(X[rows], y[rows])
        if scoring == "log_loss":
            return -np.log(model.predict_proba(X)[:, y].clip(np.finfo(float).eps))
        errors = abs(model.predict(X)[:, None] - y)
        return {"accuracy": errors > 0, "mae": errors, "rmse": errors**2}[scoring]

    options = {"method": "bootstrap632+", "n_resamples": 6}
    result = gi.estimate_accuracy(model, X, y, scoring=scoring, random_state=3, **options)
    unused = {"n_splits": 2, "n_repeats": 1, "stratify": False, "test_size": 1}
    plan = draw_plan(labelled=y == y, classes=None, groups=None, seed=3, **options, **unused)
    left_out = np.ma.array(
        [losses(plan.rows(index)[0]).diagonal() for index in range(6)],
        mask=~plan.resamples(0, 6).test,
    )
    pairs = losses(np.arange(90))
    loss = rule_632_plus(pairs.diagonal().mean(), left_out.mean(axis=0).mean(), pairs.mean())
    expected = {"accuracy": 1 - loss, "rmse": loss**0.5}.get(scoring, loss)
    assert result.score == pytest.approx(expected)


@pytest.mark.parametrize("scoring", ["accuracy", "balanced_accuracy", "log_loss", "auc"])
def test_repeats_do_not_shrink_the_interval(scoring):
    X, y = classes(2)
    once, often = (
        gi.estimate_accuracy(gi.NaiveBayes(), X, y, n_repeats=n, scoring=scoring, random_state=0)
        for n in (1, 50)
    )
    assert np.ptp(often.interval) == pytest.approx(np.ptp(once.interval), rel=0.15)


def test_copies_within_groups_do_not_shrink_the_interval():
    X, y = classes(2)
    rows = np.repeat(np.arange(len(y)), 10)
    once = gi.estimate_accuracy(gi.NaiveBayes(), X, y, random_state=0)
    copied = gi.estimate_accuracy(gi.NaiveBayes(), X[rows], y[rows], groups=rows, random_state=0)
    assert np.ptp(copied.interval) == pytest.approx(np.ptp(once.interval), rel=0.05)
    assert "150 groups" in copied.interval_method


class Fixed:
    """Learns nothing, so its true score is known. It has no scikit-learn base class either."""

    classes_ = np.array([0, 1])

    def __init__(self, numeric):
        self.numeric = numeric

    def fit(self, X, y):
        return self

    def predict(self, X):
        return X[:, 0] if self.numeric else (X[:, 0] > 0.5).astype(int)

    def predict_proba(self, X):
        return np.column_stack([1 - X[:, 0], X[:, 0]])


@pytest.mark.parametrize(
    "scoring", ["accuracy", "balanced_accuracy", "log_loss", "auc", "r2", "rmse", "mae"]
)
def test_intervals_cover_the_truth(scoring):
    rng, numeric = np.random.default_rng(0), scoring in ("r2", "rmse", "mae")

    def estimate(n):
        x = rng.beta(1, 2, n)
        y = x + rng.normal(0, 0.2, n) if numeric else (rng.random(n) < x).astype(int)
        options = {"n_splits": 2, "scoring": scoring, "random_state": 0}
        return gi.estimate_accuracy(Fixed(numeric), x[:, None], y, **options)

    truth = estimate(100_000).score
    low, high = np.transpose([estimate(200).interval for _ in range(250)])
    assert 0.91 <= np.mean((low <= truth) & (truth <= high)) <= 0.985

"""Sample weights, against scikit-learn's metrics and against repeated rows."""

import warnings

import numpy as np
import pytest
from sklearn import metrics
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpuimpute as gi
from tests.evaluation.test_batched import assert_same
from tests.evaluation.test_scores import FOLDS, REGRESSION, Fixed, classes

pytestmark = pytest.mark.filterwarnings("ignore:the interval of")

FOR_CLASSES = [
    *("accuracy", "balanced_accuracy", "log_loss", "brier", "auc", "average_precision"),
    *("calibration_slope", "f1"),
]
FOR_NUMBERS = ["r2", "rmse", "mae", "calibration_slope"]


def test_a_weighted_fit_and_its_scores_equal_scikit_learns():
    X, y = classes(2)
    weights = np.random.default_rng(0).lognormal(size=len(y))
    model = make_pipeline(StandardScaler(), LogisticRegression())
    found = gi.estimate_accuracy(model, X, y, cv=FOLDS, sample_weight=weights, scoring=FOR_CLASSES)
    for fold, (train, test) in enumerate(FOLDS.split(X)):
        model.fit(X[train], y[train], logisticregression__sample_weight=weights[train])
        predicted, chances = model.predict(X[test]), model.predict_proba(X[test])[:, 1]
        for name, metric, answers in [
            ("accuracy", metrics.accuracy_score, predicted),
            ("balanced_accuracy", metrics.balanced_accuracy_score, predicted),
            ("f1", metrics.f1_score, predicted),
            ("log_loss", metrics.log_loss, chances),
            ("brier", metrics.brier_score_loss, chances),
            ("auc", metrics.roc_auc_score, chances),
            ("average_precision", metrics.average_precision_score, chances),
        ]:
            expected = metric(y[test], answers, sample_weight=weights[test])
            assert found[name].scores[fold] == pytest.approx(expected), name


@pytest.mark.parametrize(
    "model",
    [
        gi.NaiveBayes(var_smoothing=0),
        gi.DecisionTreeClassifier(min_samples_leaf=12, random_state=0),
        gi.RandomForestRegressor(2, bootstrap=False, min_samples_leaf=9, random_state=0),
        LinearRegression(),
    ],
    ids=lambda model: type(model).__name__,
)
def test_whole_weights_equal_repeated_rows(model):
    is_regressor = "Regress" in type(model).__name__
    X, y = REGRESSION if is_regressor else classes(2)
    X = X.round(1)  # With few distinct values, repeating a row moves no edge of a bin.
    copies = np.random.default_rng(0).integers(1, 4, len(y))
    origin = np.repeat(np.arange(len(y)), copies)
    splits = [[np.isin(origin, rows) for rows in split] for split in FOLDS.split(X)]
    scoring = FOR_NUMBERS if is_regressor else FOR_CLASSES
    weighted = gi.estimate_accuracy(model, X, y, cv=FOLDS, sample_weight=copies, scoring=scoring)
    repeated = gi.estimate_accuracy(model, X[origin], y[origin], cv=splits, scoring=scoring)
    for name in scoring:
        assert weighted[name].score == pytest.approx(repeated[name].score), name
        np.testing.assert_allclose(weighted[name].scores, repeated[name].scores, rtol=1e-6)


def test_uneven_weights_widen_an_interval_and_their_unit_does_not():
    rng = np.random.default_rng(0)
    X = rng.random((2000, 1))
    y, weights = (rng.random(2000) < X[:, 0]).astype(int), rng.exponential(size=2000)

    def width(weights):
        model, options = gi.NaiveBayes(), {"sample_weight": weights, "random_state": 0}
        return np.ptp(gi.estimate_accuracy(model, X, y, **options).interval)

    # Exponential weights halve the effective number of rows.
    assert width(weights) / width(None) == pytest.approx(np.sqrt(2), rel=0.1)
    assert width(1e6 * weights) == pytest.approx(width(weights), rel=0.02)


def test_a_row_of_no_weight_is_predicted_and_not_scored():
    X, y = classes(2)
    weights = 1.0 * (np.arange(len(y)) % 3 > 0)
    found = gi.estimate_accuracy(gi.NaiveBayes(), X, y, sample_weight=weights, random_state=0)
    assert found.score == pytest.approx(np.mean((found.predictions == y)[weights > 0]))
    assert np.isin(found.predictions, [0, 1]).all()


@pytest.mark.parametrize(
    ("model", "weights", "message"),
    [
        (gi.NaiveBayes(), [1.0] * 149 + [-1.0], "row 149"),
        (gi.NaiveBayes(), [np.nan] * 150, "finite"),
        (gi.NaiveBayes(), [0] * 150, "zero for every row"),
        (gi.NaiveBayes(), [1, 2], "sample_weight"),
        (KNeighborsClassifier(), [1] * 150, "cannot be fitted with sample_weight"),
        (Fixed(False), [1] * 150, "cannot be fitted with sample_weight"),
    ],
)
def test_weights_that_cannot_be_used_are_refused(model, weights, message):
    with pytest.raises(gi.InputError, match=message):
        gi.estimate_accuracy(model, *classes(2), sample_weight=weights)


@pytest.mark.parametrize("method", ["kfold", "optimism"])
def test_cuda_equals_the_cpu_with_weights_and_every_score(method, cuda):
    X, y = classes(3, 60)
    options = {"method": method, "n_splits": 3, "n_resamples": 3, "random_state": 0}
    options |= {"sample_weight": np.linspace(0.3, 2, 60), "scoring": FOR_CLASSES[:-1]}
    model = gi.RandomForestClassifier(3, max_depth=3)
    on_gpu, on_cpu = (
        gi.estimate_accuracy(model, X, y, device=one, **options) for one in ("cuda", "cpu")
    )
    for name in on_cpu:
        assert_same(on_gpu[name], on_cpu[name])


def test_an_inner_search_that_splits_the_groups_gets_a_warning():
    (X, y), groups = classes(2), np.arange(150) // 5

    def estimate(cv):
        search = GridSearchCV(LogisticRegression(), {"C": [1.0]}, cv=cv)
        gi.estimate_accuracy(make_pipeline(StandardScaler(), search), X, y, groups=groups, cv=2)

    with pytest.warns(gi.GpuImputeWarning, match="inner folds of GridSearchCV split the groups"):
        estimate(2)
    with warnings.catch_warnings(action="error"):
        estimate(GroupKFold(2))

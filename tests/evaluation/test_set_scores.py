"""Several scores at once, scikit-learn's scorers, and the optimism bootstrap."""

import logging

import numpy as np
import pytest
from scipy.special import logit
from sklearn import metrics
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.model_selection import cross_val_predict, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import gpuimpute as gi
from gpuimpute.evaluation import running
from gpuimpute.evaluation.plans import draw_plan
from tests.evaluation.test_batched import assert_same
from tests.evaluation.test_scores import FOLDS, REGRESSION, classes

pytestmark = pytest.mark.filterwarnings("ignore:the interval of")


@pytest.mark.parametrize("n_classes", [2, 3])
def test_brier_and_average_precision_equal_scikit_learns(n_classes):
    (X, y), model = classes(n_classes), KNeighborsClassifier()  # Its probabilities tie.
    found = gi.estimate_accuracy(model, X, y, cv=FOLDS, scoring=["brier", "average_precision"])
    chances = cross_val_predict(model, X, y, cv=FOLDS, method="predict_proba")
    indicators = np.eye(n_classes)[y]
    if n_classes == 2:
        brier = metrics.brier_score_loss(y, chances[:, 1])
        precision = metrics.average_precision_score(y, chances[:, 1])
    else:
        brier = n_classes * metrics.mean_squared_error(indicators, chances)
        precision = metrics.average_precision_score(indicators, chances)
    assert found["brier"].score == pytest.approx(brier)
    assert found["average_precision"].score == pytest.approx(precision)


def test_a_calibration_slope_is_that_of_a_regression_on_the_predictions():
    X, y = classes(2)
    found = gi.estimate_accuracy(GaussianNB(), X, y, cv=FOLDS, scoring="calibration_slope")
    unpenalised = LogisticRegression(C=1e12, tol=1e-10).fit(logit(found.probabilities[:, 1:]), y)
    assert found.score == pytest.approx(unpenalised.coef_[0, 0], rel=1e-5)

    X, y = REGRESSION
    found = gi.estimate_accuracy(LinearRegression(), X, y, cv=FOLDS, scoring="calibration_slope")
    assert found.score == pytest.approx(np.polyfit(found.predictions, y, 1)[0])


def test_a_slope_of_classes_that_are_fully_parted_is_not_defined(iris):
    X, y = iris[0][:100], iris[1][:100]
    with pytest.warns(gi.GpuImputeWarning, match="calibration_slope is not defined"):
        found = gi.estimate_accuracy(gi.NaiveBayes(), X, y, scoring="calibration_slope")
    assert np.isnan(found.score) and found.to_dict()["score"] is None


@pytest.mark.parametrize(
    ("model", "scoring"),
    [
        (GaussianNB(), "matthews_corrcoef"),
        (GaussianNB(), "neg_brier_score"),
        (RidgeClassifier(), metrics.get_scorer("roc_auc")),
        (GaussianNB(), metrics.make_scorer(metrics.fbeta_score, beta=2)),
        (GaussianNB(), lambda model, X, y: np.mean((model.predict(X) == y)[X[:, 0] > 0])),
    ],
    ids=["name", "probabilities", "decisions", "made", "function"],
)
def test_any_scorer_gives_what_it_gives_in_scikit_learn(model, scoring):
    X, y = classes(2)
    found = gi.estimate_accuracy(model, X, y, cv=FOLDS, scoring=scoring)
    np.testing.assert_allclose(
        found.scores, cross_val_score(model, X, y, cv=FOLDS, scoring=scoring)
    )
    assert found.interval[0] < found.score < found.interval[1]


@pytest.mark.parametrize(
    ("scoring", "message"),
    [
        ([], "scoring is empty"),
        (metrics.f1_score, "pass make_scorer"),
        ("f1", "cannot score the predictions"),  # It is for two classes.
        (["auc", "rmse"], "not defined for a classifier"),
    ],
)
def test_a_score_that_cannot_work_is_refused(scoring, message):
    with pytest.raises(gi.InputError, match=message):
        gi.estimate_accuracy(gi.NaiveBayes(), *classes(3), scoring=scoring)


def test_several_scores_share_one_set_of_fits():
    fitted = []

    class Counted(GaussianNB):
        def fit(self, X, y):
            fitted.append(len(y))
            return super().fit(X, y)

    X, y = classes(2)
    scoring = {"ranks": "auc", "loss": "brier", "f": "f1"}
    together = gi.estimate_accuracy(Counted(), X, y, scoring=scoring, random_state=0)
    assert len(fitted) == 10 and list(together) == list(scoring)
    for key, name in scoring.items():
        alone = gi.estimate_accuracy(GaussianNB(), X, y, scoring=name, random_state=0)
        assert_same(together[key], alone)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    ("model", "scorers"),
    [
        (gi.NaiveBayes(), {"auc": "roc_auc", "brier": "neg_brier_score", "f1": "f1"}),
        (LinearRegression(), {"r2": "r2", "rmse": "neg_root_mean_squared_error"}),
    ],
    ids=["batched", "looped"],
)
def test_optimism_equals_a_plain_loop(model, scorers, is_weighted):
    X, y = REGRESSION if "r2" in scorers else classes(2, 90)
    weights = 1.0 + is_weighted * (np.arange(90) % 3)
    options = {"method": "optimism", "n_resamples": 5}
    given = {"sample_weight": weights if is_weighted else None, "scoring": list(scorers)}
    found = gi.estimate_accuracy(model, X, y, random_state=3, **given, **options)

    unused = {"n_splits": 2, "n_repeats": 1, "stratify": False, "test_size": 1}
    plan = draw_plan(labelled=y == y, classes=None, groups=None, seed=3, **options, **unused)
    every_row = np.arange(90)

    def score(name, fitted_on, scored_on):
        model.fit(X[fitted_on], y[fitted_on], sample_weight=weights[fitted_on])
        scorer = metrics.get_scorer(scorers[name])
        return abs(scorer(model, X[scored_on], y[scored_on], sample_weight=weights[scored_on]))

    for name in scorers:
        samples = [plan.rows(index)[0] for index in range(5)]
        optimism = np.mean([score(name, one, one) - score(name, one, every_row) for one in samples])
        apparent = score(name, every_row, every_row)
        assert found[name].resubstitution == pytest.approx(apparent)
        assert found[name].optimism == pytest.approx(optimism, abs=1e-7)
        assert found[name].score == pytest.approx(apparent - optimism)


@pytest.mark.parametrize("scoring", ["auc", "f1"])
def test_optimism_warns_of_a_model_that_memorises(scoring):
    tree, options = gi.DecisionTreeClassifier(), {"method": "optimism", "n_resamples": 5}
    with pytest.warns(gi.GpuImputeWarning, match="memorises.*optimism bootstrap is too optimistic"):
        gi.estimate_accuracy(tree, *classes(2), scoring=scoring, **options)


def test_a_long_validation_reports_the_share_done(caplog, monkeypatch):
    monkeypatch.setattr(running, "_SECONDS_BETWEEN_REPORTS", -1)
    with caplog.at_level(logging.INFO, "gpuimpute"):
        gi.estimate_accuracy(GaussianNB(), *classes(2), n_splits=4)
    shares = [record.progress.share for record in caplog.records if hasattr(record, "progress")]
    assert shares == [0, 0.25, 0.5, 0.75, 1]


def test_held_out_groups_get_no_warning_of_unfamiliar_rows(penguins, recwarn):
    X, y = penguins
    pipeline = make_pipeline(gi.RoughImputer(), gi.NaiveBayes())
    gi.estimate_accuracy(pipeline, X, y, groups=X["island"], n_splits=3, stratify=False)
    assert not [one for one in recwarn if "imputer.check" in str(one.message)]

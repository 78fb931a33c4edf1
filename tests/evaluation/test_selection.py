"""`select_model`: the ranking, the corrected t-test, and when there is no test."""

import json

import numpy as np
import pytest
from scipy import stats
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import KFold, LeaveOneOut, TimeSeriesSplit

import gpuimpute as gi

CANDIDATES = {"tree": gi.DecisionTreeClassifier(), "bayes": gi.NaiveBayes()}


def test_ranking_and_test_follow_the_definition(iris):
    candidates = {"majority": DummyClassifier(), **CANDIDATES}
    found = gi.select_model(candidates, *iris, n_repeats=3, random_state=0)
    assert list(found.ranking.index) == ["bayes", "tree", "majority"]
    alone = gi.estimate_accuracy(CANDIDATES["tree"], *iris, n_repeats=3, random_state=0)
    differences = alone.scores - found.results["bayes"].scores
    np.testing.assert_array_equal(found.differences["tree"], differences)
    t = stats.ttest_1samp(differences, 0).statistic * np.sqrt((1 / 30) / (1 / 30 + 1 / 9))
    assert found.ranking.loc["tree", "p_value"] == pytest.approx(2 * stats.t.sf(abs(t), 29))
    assert (found.best, found.tied, found.distinguishable) == ("bayes", ["tree"], False)
    assert "not distinguishable from tree" in str(found)
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["best"] == "bayes"


def test_a_clear_winner_when_lower_is_better(iris):
    candidates = {"majority": DummyClassifier(), "bayes": gi.NaiveBayes()}
    found = gi.select_model(candidates, *iris, scoring="log_loss", random_state=0)
    assert (found.best, found.distinguishable) == ("bayes", True)
    assert found.ranking.loc["majority", "difference_low"] > 0


def test_equal_candidates_tie_without_a_seed(iris):
    found = gi.select_model(dict.fromkeys("ab", gi.RandomForestClassifier(3)), *iris)
    assert list(found.ranking["rank"]) == [1, 1]
    assert found.ranking.loc["b", "p_value"] == 1


@pytest.mark.parametrize(
    ("options", "tested"),
    [
        ({"method": "subsampling", "n_resamples": 10}, True),
        ({"cv": KFold(5, shuffle=True)}, True),
        ({"method": "holdout"}, False),
        ({"method": "loo"}, False),
        ({"n_splits": 150}, False),
        ({"method": "bootstrap632+", "n_resamples": 10}, False),
        ({"cv": LeaveOneOut()}, False),
        ({"cv": TimeSeriesSplit()}, False),
    ],
)
@pytest.mark.filterwarnings("ignore:.*fewer rows than the 150 folds")
def test_only_random_partitions_get_a_test(options, tested, iris):
    found = gi.select_model(CANDIDATES, *iris, **options)
    assert found.ranking["p_value"].notna().any() == tested
    assert (found.distinguishable is not None) == tested
    assert ("No significance test" not in found.verdict) == tested


def test_candidates_must_share_a_kind(iris):
    with pytest.raises(gi.InputError, match="mix classifiers and regressors"):
        gi.select_model({"a": gi.NaiveBayes(), "b": gi.RandomForestRegressor()}, *iris)
    with pytest.raises(gi.InputError, match="dict"):
        gi.select_model([gi.NaiveBayes()], *iris)


def test_results_are_short_and_keep_text_as_text(iris):
    candidates = {f"<b>{k}": gi.NaiveBayes(alpha=k + 1) for k in range(30)}
    selection = gi.select_model(candidates, *iris, n_splits=2, random_state=0)
    for result in (selection, selection.results["<b>0"]):
        assert len(repr(result).splitlines()) < 25 and len(repr(result)) < 2000
        assert "<b>" not in result._repr_html_() and "&lt;b&gt;0" in result._repr_html_()

"""`gpuimpute evaluate`."""

from pathlib import Path

import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline

import gpuimpute as gi

EVALUATE = "evaluate penguins.csv --trees 10 --seed 0 --target"


def test_the_command_equals_the_library(command):
    found = command(f"{EVALUATE} sex --json").summary
    X = pd.read_csv("penguins.csv")
    y = X.pop("sex")
    expected = gi.estimate_accuracy(gi.RandomForestClassifier(10), X, y, random_state=0)
    assert (found["score"], tuple(found["interval"])) == (expected.score, expected.interval)
    assert (found["n_unlabelled"], found["seed"]) == (y.isna().sum(), 0)


def test_weights_several_scores_and_optimism_equal_the_library(command):
    X = pd.read_csv("penguins.csv").dropna()
    X.to_csv("penguins.csv", index=False)
    flags = "--weights body_mass_g --scoring auc --scoring f1_macro --method optimism --resamples 5"
    found = command(f"{EVALUATE} sex --model naive-bayes {flags} --json").summary["by_score"]
    y, weights = X.pop("sex"), X.pop("body_mass_g")
    options = {"method": "optimism", "n_resamples": 5, "random_state": 0, "sample_weight": weights}
    expected = gi.estimate_accuracy(gi.NaiveBayes(), X, y, scoring=["auc", "f1_macro"], **options)
    for name, one in expected.items():
        assert (found[name]["score"], found[name]["optimism"]) == (one.score, one.optimism)
    printed = command(f"{EVALUATE} sex --model naive-bayes {flags}").out
    assert "weighted by body_mass_g" in printed and f"{expected['auc'].optimism:.4f}" in printed


def test_several_models_are_ranked_for_a_person(command):
    result = command(f"{EVALUATE} species --model baseline --model naive-bayes --repeats 2")
    assert result.out.index("naive-bayes") < result.out.index("baseline")
    assert "naive-bayes is better than every other" in result.out
    assert "2 x stratified 10-fold" in result.out and "Wilson" in result.out
    assert "naive-bayes: 2 x stratified" in result.err


@pytest.mark.parametrize(
    "method", ["holdout", "subsampling", "loo", "bootstrap632", "bootstrap632+"]
)
def test_each_method(command, method):
    found = command(f"{EVALUATE} species --resamples 5 --json --method {method}").summary
    assert found["method"] == method and found["score"] > 0.9
    assert bool(found["warnings"]) == (method == "bootstrap632")


def test_a_numeric_target_with_groups_and_an_imputer(command):
    line = f"{EVALUATE} body_mass_g --groups island --folds 3 --impute rough --scoring rmse --json"
    found = command(line).summary
    assert (found["task"], found["batched"]) == ("regression", False)
    assert "3 groups" in found["interval_method"]
    X = pd.read_csv("penguins.csv")
    y, island = X.pop("body_mass_g"), X.pop("island")
    model = make_pipeline(gi.RoughImputer(), gi.RandomForestRegressor(10))
    options = {"groups": island, "n_splits": 3, "scoring": "rmse", "random_state": 0}
    assert found["score"] == gi.estimate_accuracy(model, X, y, **options).score


def test_the_task_of_a_whole_valued_target(command):
    Path("t.csv").write_text("x,y\n" + "".join(f"{i},{i // 20}\n" for i in range(60)))
    for flags, task in [("", "class"), ("--scoring mae", "regr"), ("--task regression", "regr")]:
        assert command(f"evaluate t.csv --target y --json {flags}").summary["task"].startswith(task)


def test_a_spreadsheets_file_on_standard_input_gives_the_same_score(command):
    text = pd.read_csv("penguins.csv").to_csv(sep=";", decimal=",", index=False, na_rep="?")
    line = "evaluate - --trees 10 --seed 0 --target species --decimal , --json"
    found = command(line, stdin=text.encode("utf-8-sig")).summary
    assert found["scores"] == command(f"{EVALUATE} species --json").summary["scores"]


def test_report(command):
    assert "Wrote r.html" in command(f"{EVALUATE} species --report r.html").out
    assert "stratified 10-fold" in Path("r.html").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("Species", "Did you mean 'species'"),
        ("species --drop beak", "--drop: there is no column 'beak'"),
        ("species --model svm", "not 'svm'"),
        ("body_mass_g --model tree", "for regression, choose forest"),
        ("species --method jackknife", "choose from holdout"),
        ("species --method loo --scoring auc", "one row at a time"),
        ("species --scoring rmse", "not defined for a classifier"),
        ("species --task regression", "not a number"),
        ("species --folds 400", "344 labelled rows"),
        ("species --report penguins.csv", "also the input"),
    ],
)
def test_bad_requests_get_one_line(command, flags, message):
    result = command(f"{EVALUATE} {flags} --quiet", status=2)
    assert message in result.err and result.err.count("\n") == 1 and not result.out


def test_progress_leaves_out_the_imputers_passes(command):
    err = command(f"{EVALUATE} species --folds 2 --impute columnwise").err
    assert "2-fold" in err and "hidden cells" not in err and "Column forests" not in err
    assert "hidden cells" in command("impute penguins.csv -o out.csv --method columnwise").err


def test_too_many_classes(command):
    Path("t.csv").write_text("x,y\n" + "".join(f"{i},k{i % 300}\n" for i in range(900)))
    err = command("evaluate t.csv --target y", status=2).err
    assert "'y' has 300 classes" in err and "another label" in err


def test_a_dropped_column_need_not_be_readable(command):
    Path("t.csv").write_text(
        "x,share,y\n" + "".join(f"{i},{i or 'n.d.'},{i // 30}\n" for i in range(60))
    )
    assert "'share'" in command("evaluate t.csv --target y", status=2).err
    assert command("evaluate t.csv --target y --drop share --json").summary["score"] > 0.9

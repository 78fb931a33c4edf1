"""Pipelines: what each step may see, and what happens when an imputer sees too much."""

import numpy as np
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

import gpuimpute as gi


def numbered(n=60):
    """A table whose first column is the row's number, with random labels."""
    rng = np.random.default_rng(0)
    X = np.where(rng.random((n, 3)) < 0.2, np.nan, rng.random((n, 3)))
    X[:, 0] = np.arange(n)
    return X, rng.permutation(n) % 2.0


@pytest.fixture
def spy():
    """An imputer, and the rows, labels and row ids of each of its fits and transforms."""
    calls = []

    class Spy(gi.RoughImputer):
        def fit_transform(self, X, y=None, row_ids=None):
            calls.append({"fit": X[:, 0], "y": np.asarray(y, float), "row_ids": row_ids})
            return super().fit_transform(X, y, row_ids=row_ids)

        def transform(self, X):
            calls[-1]["transform"] = X[:, 0]
            return super().transform(X)

    return Spy(), calls


def test_supervised_imputation_leaks_unless_it_is_inside_the_folds():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(600, 10)), rng.permutation(600) % 2
    X[rng.random(X.shape) < 0.4] = np.nan
    # Best splits and repeated passes write the most of the label into the fills.
    greedy = {"splitter": "best", "n_neighbors": None, "early_stopping": False}
    imputer = gi.ProximityImputer(30, supervised=True, random_state=0, **greedy)
    forest, options = gi.RandomForestClassifier(50), {"n_splits": 5, "random_state": 0}
    inside = gi.estimate_accuracy(make_pipeline(imputer, forest), X, y, **options)
    before = gi.estimate_accuracy(forest, imputer.fit_transform(X, y), y, **options)
    assert inside.interval[0] < 0.5 < inside.interval[1]
    assert before.interval[0] > max(0.55, inside.interval[1])


@pytest.mark.parametrize("method", ["kfold", "bootstrap632+"])
def test_the_imputer_gets_unlabelled_rows_and_no_held_out_row(method, spy):
    (X, y), (imputer, calls) = numbered(), spy
    y[:15] = np.nan
    model = make_pipeline(StandardScaler(with_mean=False, with_std=False), imputer, GaussianNB())
    options = {"n_splits": 4, "n_resamples": 4, "groups": np.arange(60) // 3}
    result = gi.estimate_accuracy(model, X, y, method=method, **options)
    assert not result.batched and result.n_unlabelled == 15
    for call in calls[:4]:
        fitted, scored = set(call["fit"]), set(call["transform"])
        assert fitted >= set(range(15)) and fitted | scored == set(range(60))
        assert not fitted & scored
        np.testing.assert_array_equal(call["y"], y[call["fit"].astype(int)])
        np.testing.assert_array_equal(call["row_ids"], call["fit"])
    assert (len(set(calls[0]["fit"])) < len(calls[0]["fit"])) == (method != "kfold")


def test_an_imputer_inside_another_step_gets_no_copies(spy):
    imputer, calls = spy
    model = make_pipeline(make_column_transformer((imputer, [0, 1, 2])), GaussianNB())
    gi.estimate_accuracy(model, *numbered(), method="bootstrap632+", n_resamples=3)
    assert len(calls) == 4
    assert all(len(set(call["fit"])) == len(call["fit"]) for call in calls)


@pytest.mark.parametrize("groups", [None, np.arange(60) // 3])
def test_a_grid_search_never_splits_the_copies_of_a_row(groups):
    overlaps = []

    class Watcher(GaussianNB):
        def fit(self, X, y):
            self.units_ = X[:, 0] // (1 if groups is None else 3)
            return super().fit(X, y)

        def score(self, X, y):
            overlaps.append(np.isin(X[:, 0] // (1 if groups is None else 3), self.units_).sum())
            return super().score(X, y)

    cv = KFold(3, shuffle=True) if groups is None else GroupKFold(3)
    model = make_pipeline(SimpleImputer(), GridSearchCV(Watcher(), {"priors": [None]}, cv=cv))
    gi.estimate_accuracy(model, *numbered(), method="bootstrap632+", n_resamples=3, groups=groups)
    assert overlaps == [0] * 12


def test_a_plain_pipeline_scores_as_in_scikit_learn():
    (X, y), cv = numbered(), KFold(3, shuffle=True, random_state=0)
    prepare = make_pipeline(SimpleImputer(), StandardScaler())
    for final in (LogisticRegression(), RandomForestClassifier(5, random_state=0)):
        model = Pipeline([("prepare", prepare), ("nothing", "passthrough"), ("final", final)])
        found = gi.estimate_accuracy(model, X, y, cv=cv).scores
        np.testing.assert_array_equal(found, cross_val_score(model, X, y, cv=cv))


@pytest.mark.parametrize("target", ["species", "body_mass_g"])
def test_a_real_table_with_gaps_in_its_labels(target, penguins):
    X = penguins[0].assign(species=penguins[1])
    y = X.pop(target).mask(np.arange(len(X)) % 4 == 0)
    forest = gi.RandomForestClassifier if target == "species" else gi.RandomForestRegressor
    model = make_pipeline(gi.ProximityImputer(supervised=True, n_estimators=10), forest(20))
    one, again = (gi.estimate_accuracy(model, X, y, n_splits=3, random_state=0) for _ in range(2))
    assert one.score == again.score > 0.8
    assert one.model == f"ProximityImputer + {forest.__name__}"

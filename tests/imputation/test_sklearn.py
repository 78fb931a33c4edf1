"""The imputers among scikit-learn's own tools."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from tests.imputation.imputers import every_forest, every_imputer
from tests.table.tables import CONTAINERS, cells


@pytest.fixture(scope="module")
def penguins(request):
    frame = pd.read_csv(request.config.rootpath / "examples/penguins.csv").iloc[::3]
    X = frame.drop(columns="species")
    hidden = np.random.default_rng(0).random(X.shape) < 0.1
    hidden[:, X.columns == "island"] = False
    return X.mask(hidden), frame["species"]


@every_imputer
@pytest.mark.filterwarnings("ignore")
def test_check_estimator(make):
    results = check_estimator(make(), on_fail=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert failed == {}
    assert sum(result["status"] == "passed" for result in results) > 35


@every_imputer
def test_a_grid_search_over_a_mixed_pipeline(make, penguins):
    X, y = penguins
    text = ["island", "sex"]
    encoder = ColumnTransformer([("text", OneHotEncoder(), text)], remainder=StandardScaler())
    pipeline = make_pipeline(make(), encoder, LogisticRegression())
    grid = {f"{pipeline.steps[0][0]}__add_indicator": [False, True]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(X, y)
    assert search.best_score_ > 0.9
    assert "text__sex_male" in search.best_estimator_[:-1].get_feature_names_out()


@every_imputer
def test_inside_a_column_transformer(make, penguins):
    X, _ = penguins
    part = list(X.columns[1:4])
    outer = ColumnTransformer(
        [("fill", make(), part)], remainder="passthrough", verbose_feature_names_out=False
    ).set_output(transform="pandas")
    filled = outer.fit_transform(X)
    pd.testing.assert_frame_equal(filled[part], make().fit_transform(X[part]))
    assert sorted(filled.columns) == sorted(X.columns)


@every_forest
def test_y_is_ignored_unless_supervised(make, penguins):
    X, y = penguins
    plain = cells(make().fit_transform(X))
    assert cells(make().fit_transform(X, y)) == plain
    imputer = make(supervised=True)
    assert cells(imputer.fit_transform(X, y)) != plain
    assert imputer.transform(X).notna().all(axis=None)
    with pytest.raises(ValueError, match="y"):
        imputer.fit(X)
    with pytest.raises(ValueError, match="rows"):
        imputer.fit(X, y[:-1])


@every_imputer
def test_clone_and_pickle(make, penguins):
    X, _ = penguins
    imputer = make(categorical=["sex"]).fit(X)
    expected = cells(imputer.transform(X))
    assert cells(pickle.loads(pickle.dumps(imputer)).transform(X)) == expected
    fresh = clone(imputer)
    with pytest.raises(NotFittedError):
        fresh.transform(X)
    assert cells(fresh.fit(X).transform(X)) == expected


@every_imputer
def test_set_output(make, penguins):
    X, _ = penguins
    numbers = X.select_dtypes("number").to_numpy()
    framed = make().set_output(transform="pandas").fit_transform(numbers)
    assert list(framed.columns) == [f"x{j}" for j in range(numbers.shape[1])]
    np.testing.assert_array_equal(framed, make().fit_transform(numbers))
    expected = make().fit_transform(X)
    with sklearn.config_context(transform_output="pandas"):
        pd.testing.assert_frame_equal(make().fit_transform(X), expected)
    for container in ("pandas", "polars", "arrow"):
        for output, kind in (("pandas", pd.DataFrame), ("polars", pl.DataFrame)):
            filled = make().set_output(transform=output).fit_transform(CONTAINERS[container](X))
            assert isinstance(filled, kind) and cells(filled) == cells(expected)


@every_imputer
def test_set_output_labels_reordered_columns_rightly(make, penguins):
    X, _ = penguins
    imputer = make().fit(X)
    expected = imputer.transform(X)
    filled = imputer.set_output(transform="pandas").transform(X.iloc[:, ::-1].assign(extra=1))
    pd.testing.assert_frame_equal(filled[list(X.columns)], expected)


@every_imputer
def test_indicators_and_names_are_those_of_simple_imputer(make, penguins):
    X, _ = penguins
    X = X.select_dtypes("number").assign(complete=2.5)
    theirs = SimpleImputer(add_indicator=True).fit(X)
    ours = make(add_indicator=True).fit(X)
    names = theirs.get_feature_names_out()
    np.testing.assert_array_equal(ours.get_feature_names_out(), names)
    np.testing.assert_array_equal(ours.feature_names_in_, theirs.feature_names_in_)
    filled = ours.transform(X)
    assert list(filled.columns) == list(names)
    np.testing.assert_array_equal(
        filled.iloc[:, X.shape[1] :], theirs.transform(X)[:, X.shape[1] :]
    )
    array = make(add_indicator=True).fit_transform(X.to_numpy())
    np.testing.assert_array_equal(array[:, X.shape[1] :], filled.iloc[:, X.shape[1] :])
    with pytest.raises(ValueError, match="input_features"):
        ours.get_feature_names_out(["a"])

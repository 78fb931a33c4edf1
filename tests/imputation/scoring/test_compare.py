"""Comparing imputers by hiding known cells."""

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpuimpute as gi
from gpuimpute.imputation.scoring.masks import MECHANISMS, draw_mask
from tests.imputation.imputers import maker
from tests.table.tables import CONTAINERS, PORTABLE, make_frame


def mixed(n_rows=200, rate=0.05):
    names = ("float64", "float32", "text", "zero or one")
    return make_frame({name: PORTABLE[name] for name in names}, n_rows, rate)


def test_scores_equal_a_count_by_hand():
    X, seen = mixed(), []

    def guess(frame):
        seen.append(frame)
        return frame.fillna({"float64": 1.0, "text": "mid"})

    result = gi.compare_imputers({"guess": guess}, X, n_repeats=2, random_state=0)
    scores = result.scores.set_index(["repeat", "column"])
    for repeat, frame in enumerate(seen):
        hidden = frame.isna() & X.notna()
        assert hidden.sum().tolist() == (0.1 * X.count()).round().tolist()
        truth = X["float64"][hidden["float64"]]
        row = scores.loc[repeat, "float64"]
        assert row["error"] == pytest.approx(np.sqrt(((truth - 1) ** 2).mean()))
        median = frame["float64"].median()
        assert row["baseline_error"] == pytest.approx(np.sqrt(((truth - median) ** 2).mean()))
        assert scores.loc[(repeat, "text"), "error"] == (X["text"][hidden["text"]] != "mid").mean()
    unfilled = scores.query("column in ['float32', 'zero or one']")
    assert result.summary.loc["guess", "n_unfilled"] == unfilled["n_hidden"].sum()
    assert unfilled["error"].equals(unfilled["baseline_error"])


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_ours_and_scikit_learns_on_the_same_cells(mechanism):
    imputers = {
        "median": SimpleImputer(strategy="median"),
        "rough": gi.RoughImputer(),
        "knn": KNNImputer(),
        "forest": maker("ColumnwiseImputer")(random_state=None),
    }
    X = mixed().drop(columns="text")
    result, again = (
        gi.compare_imputers(imputers, X, mechanism=mechanism, n_repeats=3, random_state=1)
        for _ in range(2)
    )
    relative = result.summary["relative_error"]
    assert relative[["median", "rough"]].tolist() == pytest.approx([1, 1])
    assert relative[["knn", "forest"]].max() < 0.5
    assert result.best == relative.idxmin() and result.summary["behind_best"].iloc[0] == 0
    assert list(result.by_column.index) == list(X.columns)
    pd.testing.assert_frame_equal(result.by_column, again.by_column)
    assert mechanism in repr(result).lower() and mechanism in result._repr_html_().lower()
    assert not hasattr(imputers["knn"], "n_features_in_")


@pytest.mark.parametrize("container", ["pandas", "polars"])
@pytest.mark.filterwarnings("error")
def test_every_dtype_can_be_compared(container):
    X = CONTAINERS[container](make_frame(PORTABLE).assign(id=[f"r{i}" for i in range(80)]))
    imputers = {"mean": SimpleImputer(), "rough": gi.RoughImputer(), "none": lambda frame: frame}
    with pytest.warns(gi.GpuImputeWarning, match=r"Not scored: 'id' \(identifier\)"):
        result = gi.compare_imputers(imputers, X, n_repeats=2, rate=0.3, random_state=0)
    assert result.summary["relative_error"].between(0.9, 1.1).all()
    assert result.summary["n_unfilled"][["mean", "rough"]].sum() == 0
    assert 1000 < result.by_column.loc["duration", "baseline_error"] < 10_000  # seconds


def test_each_mechanism_depends_on_what_it_says():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(20000, 2))

    def shifts(mechanism):
        hidden = draw_mask(values, np.zeros(2, int), [0], mechanism, 0.2, rng)
        assert hidden.sum(axis=0).tolist() == [4000, 0]
        return [abs(shift) > 0.1 for shift in values[hidden[:, 0]].mean(axis=0)]

    assert [shifts(name) for name in MECHANISMS[:3]] == [
        [False, False],
        [False, True],
        [True, False],
    ]


def test_under_mar_no_hidden_value_decides_the_mask():
    values = np.random.default_rng(0).normal(size=(500, 4))

    def mask(values):
        return draw_mask(values, np.zeros(4, int), range(4), "mar", 0.3, np.random.default_rng(1))

    hidden = mask(values)
    np.testing.assert_array_equal(mask(np.where(hidden, 99.0, values)), hidden)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"imputers": {}}, "must be a dict"),
        ({"imputers": {"a": KNNImputer}}, "instance"),
        ({"imputers": {"a": lambda frame: frame.dropna()}}, "keep every row"),
        ({"imputers": {"a": make_pipeline(StandardScaler(), KNNImputer())}}, "own units"),
        ({"mechanism": "random"}, "mcar, mar, mnar"),
        ({"rate": 10}, "between 0 and 1"),
        ({"n_repeats": 0}, "at least 1"),
        ({"columns": ["absent"]}, "no column 'absent'"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(gi.InputError, match=message):
        gi.compare_imputers(**{"imputers": {"a": SimpleImputer()}, "X": mixed(), **options})

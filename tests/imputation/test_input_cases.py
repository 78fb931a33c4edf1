"""Kinds of in-memory input that break imputers, each put to every imputer."""

import copy
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import gpuimpute as gi
from gpuimpute.table import MAX_CLASSES, MAX_COLUMNS, MAX_FIT_ROWS, inference
from tests.imputation.imputers import every_forest, every_imputer, quietly
from tests.table.tables import (
    CONTAINERS,
    PANDAS_ONLY,
    PORTABLE,
    assert_filled,
    cells,
    layout,
    make_frame,
)

pytestmark = pytest.mark.filterwarnings("error")


def small(n_rows=80, seed=0, rate=0.2):
    makers = {name: PORTABLE[name] for name in ("float64", "text", "Int8", "float32")}
    return make_frame(makers, n_rows, rate, seed).set_axis(["x", "kind", "n", "f"], axis=1)


@every_imputer
@pytest.mark.parametrize("container", CONTAINERS)
def test_every_dtype_is_filled_and_the_input_is_untouched(make, container):
    X = CONTAINERS[container](make_frame(PORTABLE | (PANDAS_ONLY if container == "pandas" else {})))
    before = copy.deepcopy(cells(X))
    imputer = make()
    assert_filled(X, imputer.fit_transform(X))
    assert_filled(X, imputer.transform(X))
    assert cells(X) == before


@every_imputer
def test_every_container_gets_the_same_fills(make):
    frame = make_frame({name: PORTABLE[name] for name in ("float64", "text", "Int8", "zoned")})
    fills = [cells(make().fit_transform(convert(frame))) for convert in CONTAINERS.values()]
    assert all(fill == fills[0] for fill in fills)


@every_imputer
@pytest.mark.parametrize(
    ("there", "back"),
    [
        (lambda z: z + 1e12, lambda v: v - 1e12),
        (lambda z: z * 1e-30, lambda v: v / 1e-30),
        (lambda z: z * 1e300, lambda v: v / 1e300),
        (lambda z: (z * 1e4).round().astype("Int64") + 2**60, lambda v: (v - 2**60) / 1e4),
        (
            lambda z: pd.Timestamp("2024-05-01").as_unit("ns") + pd.to_timedelta(z, unit="ms"),
            lambda v: (v - pd.Timestamp("2024-05-01")) / pd.Timedelta("1ms"),
        ),
    ],
    ids=["offset", "tiny", "huge", "past 2**53", "timestamps"],
)
def test_fills_are_as_good_on_any_scale(make, there, back):
    truth = make_frame(dict.fromkeys("abc", lambda z: z), n_rows=400, rate=0)
    hidden = np.random.default_rng(1).random(truth.shape) < 0.2
    X = truth.mask(hidden)

    def error(filled):
        return np.median(np.abs(filled.to_numpy(float) - truth.to_numpy())[hidden])

    scaled = X.apply(there)
    imputer = make()
    filled = imputer.fit_transform(scaled)
    assert_filled(scaled, filled)
    assert error(filled.apply(back)) <= 1.15 * error(make().fit_transform(X))
    assert np.isfinite(imputer.errors_["error"]).all()


@every_imputer
def test_declared_codes_and_zero_one_columns_get_only_observed_values(make):
    X = make_frame(
        {"x": lambda z: z, "code": lambda z: np.array([3, 10, 40.0])[(z * 2.99).astype(int)]}
        | {"flag": PORTABLE["zero or one"]}
    ).to_numpy()
    assert set(make(categorical=[1]).fit_transform(X)[:, 1]) == {3, 10, 40}
    assert set(make().fit_transform(X)[:, 2]) == {0, 1}
    assert make(categorical=[1]).fit(X).schema_.n_levels.tolist() == [0, 3, 0]
    assert make(categorical=[]).fit(X).schema_.n_levels.tolist() == [0, 0, 0]


def peak_memory(function, *args):
    tracemalloc.start()
    try:
        return function(*args), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@every_imputer
def test_thousands_of_levels_take_about_the_usual_memory(make):
    def table(n_levels):
        shop = {"shop": lambda z: np.char.add("s", (z * n_levels).astype(int).astype(str))}
        return make_frame({"x": lambda z: z, "y": lambda z: -z} | shop, n_rows=6000)

    make().fit(small())
    _, usual = peak_memory(make().fit_transform, table(20))
    X = table(3000)
    filled, peak = peak_memory(make().fit_transform, X)
    assert X["shop"].nunique() > 2000
    assert set(filled["shop"]) == set(X["shop"].dropna())
    assert peak < 3 * usual


@every_imputer
def test_an_identifier_passes_through_unless_it_is_chosen(make):
    X = small().assign(id=[None, *(f"id{i}" for i in range(79))])
    imputer = make()
    with pytest.warns(gi.GpuImputeWarning, match="'id'.*identifier"):
        assert_filled(X, imputer.fit_transform(X), left=[4])
    assert [(c.name, c.reason) for c in imputer.schema_.skipped] == [("id", "identifier")]
    assert make(columns=["id"]).fit_transform(X)["id"].notna().all()
    assert make(categorical=["id"]).fit_transform(X)["id"].notna().all()


@every_imputer
def test_columns_chooses_what_is_filled(make):
    X = small()
    assert_filled(X, make(columns=["x", 2]).fit_transform(X), left=[1, 3])


@every_imputer
def test_a_column_that_is_no_predictor_informs_nothing(make):
    X = small()
    options = {"columns": ["x", "kind"], "predictors": ["x", "kind", "n"]}
    one = make(**options).fit_transform(X)
    other = make(**options).fit_transform(X.assign(f=np.inf))
    pd.testing.assert_frame_equal(one.iloc[:, :3], other.iloc[:, :3])


@every_imputer
@pytest.mark.parametrize(
    "labels",
    [
        ["a", "a", "b", "a"],
        [3, 2, 1, 0],
        ["größe", "種類", None, 1.5],
        pd.MultiIndex.from_product([["p", "q"], [1, 2]], names=["u", "v"]),
        pd.date_range("2020-01-01", periods=4),
    ],
    ids=["repeated", "integers", "mixed", "two levels", "dates"],
)
def test_any_labels_and_index_come_back(make, labels):
    plain = small()
    index = pd.MultiIndex.from_arrays([[7] * 80, list("ab") * 40], names=["i", "j"])
    X = plain.set_axis(labels, axis=1).set_axis(index)
    X.attrs["source"] = "survey"
    imputer = make()
    filled = imputer.fit_transform(X)
    pd.testing.assert_index_equal(filled.columns, X.columns)
    pd.testing.assert_index_equal(filled.index, X.index)
    assert filled.attrs == X.attrs
    assert cells(filled) == cells(make().fit_transform(plain))
    assert_filled(X, imputer.transform(X))


@every_imputer
def test_an_empty_column_is_kept_and_named(make):
    X = small().assign(nothing=np.nan)
    with pytest.warns(gi.GpuImputeWarning, match="'nothing'"):
        assert_filled(X, make().fit_transform(X), left=[4])
    with pytest.warns(gi.GpuImputeWarning, match="'nothing'"):
        assert_filled(X[["nothing"]], make().fit_transform(X[["nothing"]]), left=[0])


DEGENERATE = {
    "empty row": lambda X: X.reindex(range(len(X) + 1)),
    "constant column": lambda X: X.assign(x=X["x"] * 0 + 0.1, kind=X["kind"].str[:0] + "k"),
    "all constant": lambda X: X[["x", "f"]] * 0 + 7,
    "one number column": lambda X: X[["x"]],
    "one text column": lambda X: X[["kind"]],
    "one row": lambda X: X.dropna().iloc[:1],
    "two rows": lambda X: X.dropna().reset_index(drop=True).iloc[:1].reindex([0, 1]),
    "two donors": lambda X: X.assign(x=[1.5, 2.5] + [np.nan] * (len(X) - 2)),
    "no gap": lambda X: X.dropna(),
    "one gap": lambda X: X.dropna().assign(x=lambda X: X["x"].shift()),
    "no shared row": lambda X: pd.DataFrame({"a": [2, 3, None, None], "b": [None, None, 4, 5]}),
}


@every_imputer
@pytest.mark.parametrize("case", DEGENERATE)
def test_degenerate_tables(make, case):
    X = DEGENERATE[case](small())
    imputer = make()
    result = imputer.fit_fill(X)
    assert_filled(X, result.table)
    assert_filled(X, imputer.transform(X))
    assert list(result.n_filled) == X.isna().sum().tolist()
    assert (np.asarray(result.n_fallback) <= np.asarray(result.n_filled)).all()


@every_forest
def test_cells_that_fall_back_to_the_rough_fix_are_counted(make):
    X = small()[["x"]]
    result = make().fit_fill(X)
    assert list(result.n_fallback) == [X["x"].isna().sum()]
    assert (result.table["x"][X["x"].isna()] == X["x"].median()).all()


@every_imputer
def test_duplicate_rows_take_linear_memory(make):
    def peak(n_rows):
        X = small(n_rows)
        X.iloc[n_rows // 10 :] = X.iloc[[0] * (n_rows - n_rows // 10)].to_numpy()
        X.loc[::5, "x"] = np.nan
        filled, size = peak_memory(make().fit_transform, X)
        assert filled.notna().all(axis=None)
        return size

    make().fit(small())
    assert peak(8000) < 6 * peak(2000)


@every_imputer
def test_infinity_is_refused(make):
    X = small()
    bad = X.copy()
    bad.loc[5, "x"] = -np.inf
    with pytest.raises(gi.InputError, match=r"column 'x' holds infinity in row 5.*NaN"):
        make().fit(bad)
    with pytest.raises(gi.InputError, match="column 'x' holds infinity in row 5"):
        make().fit(X).transform(bad)


@every_imputer
@pytest.mark.parametrize("to_cell", [float, str])
def test_a_stray_word_among_numbers_is_refused(make, to_cell):
    X = small().assign(x=pd.Series([to_cell(i / 8) for i in range(80)], dtype=object))
    X.loc[17, "x"] = "n.d."
    with pytest.raises(gi.InputError, match=r"column 'x' holds numbers, but 'n\.d\.' in row 17"):
        make().fit(X)
    assert make(categorical=["x"]).fit(X).schema_.n_levels[0] == 80


def test_scales_and_codes_in_text_are_categories():
    X = pd.DataFrame({"doors": ["2", "3", "4", "5more", None] * 8, "zip": ["007", "010"] * 20})
    assert gi.RoughImputer().fit(X).schema_.n_levels.tolist() == [4, 2]


@every_imputer
def test_a_new_row_is_filled_alike_in_any_batch_and_column_order(make):
    imputer, new = make().fit(small()), small(25, seed=1, rate=0.4)
    whole = imputer.transform(new)
    assert whole.notna().all(axis=None)
    rows = [imputer.transform(new.iloc[[i]]) for i in range(len(new))]
    pd.testing.assert_frame_equal(pd.concat(rows), whole, check_exact=True)
    turned = new.iloc[::-1, ::-1].assign(extra=np.nan)
    expected = whole.iloc[::-1, ::-1].assign(extra=np.nan)
    pd.testing.assert_frame_equal(quietly(imputer.transform, turned), expected, check_exact=True)
    assert layout(imputer.transform(new.iloc[:0])) == layout(new.iloc[:0])


@every_imputer
def test_a_new_row_typed_by_hand(make):
    imputer = make().fit(small())
    typed = small().iloc[:0].reindex([0]).assign(x=6.5)
    untyped = pd.DataFrame([{"x": 6.5, "kind": np.nan, "n": None, "f": np.nan}])
    assert cells(imputer.transform(untyped))[:3] == cells(imputer.transform(typed))[:3]


@every_imputer
def test_levels_are_matched_by_value_and_unseen_ones_kept(make):
    imputer, new = make().fit(small()), small(30, seed=1)
    new = new[new["kind"] != "low"]
    recoded = new.astype({"kind": pd.CategoricalDtype(["mid", "other", "high"])})
    assert cells(imputer.transform(recoded)) == cells(imputer.transform(new))
    strange = new.assign(kind="never seen")
    filled = quietly(imputer.transform, strange)
    assert (filled["kind"] == "never seen").all() and filled.notna().all(axis=None)


@every_forest
def test_gaps_in_a_column_that_was_complete_are_filled_from_the_others(make):
    X, truth = small(300), small(60, seed=1, rate=0)
    X["x"] = small(300, rate=0)["x"]
    for fitted in (X, small(300, rate=0)):
        filled = make().fit(fitted).transform(truth.assign(x=np.nan))
        assert (filled["x"] - truth["x"]).std() < 0.4 * truth["x"].std()


@every_imputer
def test_new_rows_lacking_a_column_are_refused(make):
    with pytest.raises(gi.InputError, match="lacks the fitted column 'kind'"):
        make().fit(small()).transform(small().drop(columns="kind"))


@every_imputer
def test_a_read_only_array_is_not_written_to(make):
    X = small()[["x", "f"]].to_numpy()
    X.setflags(write=False)
    assert not np.shares_memory(make().fit_transform(X), X)


@every_imputer
def test_a_table_too_large_for_memory_is_refused(make):
    X = np.broadcast_to(np.array([np.nan, *range(9999)]), (MAX_FIT_ROWS, 10000))
    with pytest.raises(gi.MemoryLimitError, match=r"GB.*max_fit_rows"):
        make().fit(X)


@every_imputer
def test_the_stated_limits(make, monkeypatch):
    with pytest.raises(gi.InputError, match=f"{MAX_COLUMNS + 1:,} columns, and the limit is"):
        make().fit(np.zeros((2, MAX_COLUMNS + 1)))
    with pytest.raises(gi.InputError, match=f"the limit is {MAX_FIT_ROWS:,}.*max_fit_rows"):
        make(max_fit_rows=None).fit(np.broadcast_to(1.0, (MAX_FIT_ROWS + 1, 2)))
    classes = pd.DataFrame({"x": 1.5, "y": [f"c{i}" for i in range(MAX_CLASSES + 1)]})
    with pytest.raises(gi.InputError, match=f"'y' has {MAX_CLASSES + 1} classes"):
        make(target="y").fit(classes)
    monkeypatch.setattr(inference, "MAX_LEVELS", 2)
    with pytest.raises(gi.InputError, match="'kind' has 3 levels, and the limit is 2"):
        make().fit(small())


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.zeros((0, 3)), "0 sample"),
        (pd.DataFrame(index=[0, 1]), "0 feature"),
        (np.zeros(3), "Reshape your data"),
        ([[1, 2], [3]], "rows differ in length"),
        ({"a": [1]}, "X is a dict"),
        ("table.csv", "X is a str"),
    ],
)
def test_what_is_not_a_table_is_refused(X, message):
    with pytest.raises(gi.InputError, match=message):
        gi.impute(X)

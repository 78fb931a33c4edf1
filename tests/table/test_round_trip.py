"""Container to matrix and back, with no imputer in between."""

import copy
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from gpuimpute import InputError
from gpuimpute.backend import get_backend
from gpuimpute.table import (
    Schema,
    as_label_table,
    as_table,
    encode,
    infer_schema,
    novelties,
    restore,
)
from tests.table.tables import (
    CONTAINERS,
    PANDAS_ONLY,
    PORTABLE,
    assert_filled,
    cells,
    layout,
    make_frame,
)

CPU = get_backend("cpu")


def fill(X, fitted=None, wrap=as_table, **options):
    """Fill with the middle of the range, or the last level."""
    table = wrap(X)
    schema = infer_schema(table if fitted is None else as_table(fitted), **options)
    schema = Schema.from_dict(json.loads(json.dumps(schema.to_dict(), allow_nan=False)))
    matrix = encode(table, schema, CPU)
    middle = [c.high if c.levels else 0.37 * c.low + 0.63 * c.high for c in schema.modelled]
    matrix = np.where(np.isnan(matrix), middle, matrix)
    return restore(table, schema, matrix, CPU, range(len(middle)))


def matrix_of(X):
    return encode(as_table(X), infer_schema(as_table(X)), CPU)


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_dtype_comes_back(container):
    X = CONTAINERS[container](make_frame(PORTABLE))
    before = copy.deepcopy(cells(X))
    assert_filled(X, fill(X))
    assert cells(X) == before


@pytest.mark.parametrize("name", PANDAS_ONLY)
def test_pandas_dtypes_come_back(name):
    X = make_frame({name: PANDAS_ONLY[name]})
    assert_filled(X, fill(X))


@pytest.mark.parametrize("container", CONTAINERS)
def test_the_matrix_is_the_same_from_every_container(container):
    frame = make_frame(PORTABLE)
    X = CONTAINERS[container](frame)
    np.testing.assert_array_equal(matrix_of(X), matrix_of(frame))
    np.testing.assert_array_equal(as_table(X).gaps(), frame.isna())
    np.testing.assert_array_equal(as_table(X).gap_counts(), frame.isna().sum())


def test_the_matrix_does_not_depend_on_integer_or_time_storage():
    days = np.array(["2020-01-03", "NaT", "2020-03-01"], dtype="M8[D]")
    one = pa.table({"n": [100, None, 130], "t": days})
    other = pd.DataFrame({"n": [100.0, np.nan, 130.0], "t": days.astype("M8[ns]")})
    np.testing.assert_array_equal(matrix_of(one), matrix_of(other))
    assert (fill(other)["t"].dt.hour == 0).all()


@pytest.mark.parametrize(
    "values",
    [
        np.array([0.1, -7.3, 1e5]),
        np.array([0.1, 0.7, 0.3]) + 1e12,
        np.array([-0.1, -0.7, -0.3]) - 1e12,
        np.array([1e-30, 3e-30, 7e-29]),
        np.array([5e-324, 1e-323, 4e-323]),
        np.array([-1.7e308, 1.7e308, 1e300]),
        np.array([2**60 + 1, 2**60 + 7, 2**60 + 1001]),
        np.array([-(2**63), -(2**63) + 5]),
        np.array([2**64 - 1, 2**64 - 9], dtype=np.uint64),
        np.array(["2024-01-01T00:00:00.000000001", "2024-01-09"], dtype="M8[ns]"),
    ],
)
def test_decoding_an_observed_value_is_exact(values):
    (column,) = infer_schema(as_table(values[:, None])).modelled
    encoded = matrix_of(values[:, None])[:, 0]
    assert np.abs(encoded).max() <= 1
    assert (column.low, column.high) == (encoded.min(), encoded.max())
    np.testing.assert_array_equal(column.decode(encoded), values)


def test_the_widest_integers_do_not_overflow():
    (column,) = infer_schema(as_table(np.array([[-(2**63)], [2**63 - 1]]))).modelled
    low, high = column.decode([-5.0, 5.0]).tolist()
    assert low == -(2**63) and 2**63 - 2048 <= high < 2**63


def test_levels_are_ordered_by_frequency_then_value():
    schema = infer_schema(as_table(pd.DataFrame({"a": ["z", "b", "c", "c", "z", None, "a"]})))
    assert schema.modelled[0].levels == ("c", "z", "a", "b")


@pytest.mark.parametrize(
    "X",
    [
        np.array([[1.5, np.nan], [np.nan, 2], [3, 4]], dtype=np.float32),
        np.asfortranarray([[1.5, np.nan], [np.nan, 2], [3, 4]]),
        np.array([[1.5, "a"], [None, "b"], [3.0, np.nan]], dtype=object),
        np.array([["2020-01-01"], ["NaT"], ["2020-01-09"]], dtype="M8[D]"),
        np.array([[1, 2], [3, 4]]),
        np.array([[True], [False]]),
    ],
)
def test_arrays(X):
    filled = fill(X)
    assert_filled(X, filled)
    assert not np.shares_memory(X, filled)


def test_text_arrays_lists_and_masked_arrays():
    assert fill(np.array([["a"], [""], ["nan"], ["a"]])).tolist() == [["a"]] * 4
    assert fill(np.array([[""]]), fitted=np.array([["long"]])).tolist() == [["long"]]
    assert fill([[2, "a"], [None, "a"], [4, None]]).tolist() == [[2, "a"], [3, "a"], [4, "a"]]
    assert fill([[2, None], [None, 5]]).dtype == np.float64
    assert fill([[2**60 + 1], [None]]).tolist() == [[2**60 + 1]] * 2
    filled = fill(np.ma.masked_equal([[2, -9], [-9, -9], [4, -9]], -9))
    assert filled.tolist() == [[2, None], [3, None], [4, None]]


def test_arrow_only_types():
    X = pa.table(
        {
            "view": pa.array(["a", None, "a"], pa.string_view()),
            "half": pa.array([1, None, 2], pa.float32()).cast(pa.float16()),
            "nan": [1.5, float("nan"), 2.5],
            "date64": pa.array([0, None, 3 * 86_400_000], pa.date64()),
            "time32": pa.array([5, None, 9], pa.time32("s")),
            "list": [[1], None, [2]],
            "null": pa.nulls(3),
        }
    )
    assert_filled(X, fill(X), left=[5, 6])
    assert as_table(X).take([2, 0]).native["view"].to_pylist() == ["a", "a"]
    assert [c.reason for c in infer_schema(as_table(X)).skipped] == ["unsupported", "empty"]


def test_polars_only_types():
    X = pl.DataFrame(
        [
            pl.Series("enum", ["b", None, "b"], pl.Enum(["c", "b"])),
            pl.Series("nan", [1.5, float("nan"), None]),
            pl.Series("list", [[1], None, [2]]),
        ]
    )
    assert_filled(X, fill(X), left=[2])
    assert fill(X, fitted=X.with_columns(enum=pl.lit("a")))["enum"].to_list() == ["b", "a", "b"]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("blank", [None, np.nan])
def test_a_new_row_of_untyped_gaps_gets_the_fitted_types(container, blank):
    makers = {k: v for k, v in PORTABLE.items() if k not in ("date", "decimal", "UInt64")}
    fitted = make_frame(makers)
    typed = fitted.iloc[:0].reindex([0])
    untyped = CONTAINERS[container](pd.DataFrame({name: [blank] for name in makers}))
    for name, got, want in zip(
        makers, cells(fill(untyped, fitted)), cells(fill(typed, fitted)), strict=True
    ):
        close = isinstance(got[0], float) and got[0] == pytest.approx(want[0], rel=1e-6)
        assert got == want or close, name


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_level_absent_from_new_rows_is_added(container):
    fitted = pd.DataFrame({"a": ["x", "x", "y"]})
    new = CONTAINERS[container](pd.DataFrame({"a": pd.Categorical(["x", None, "new"])}))
    assert cells(fill(new, fitted)) == [["x", "y", "new"]]


def test_new_rows_in_another_time_unit_or_number_type():
    times = np.array(["2020-01-01T00:00:00.250", "2020-01-01T00:01:40"], dtype="M8[ms]")
    fitted = pd.DataFrame({"t": times, "n": [0.5, 1000.5], "i": [2, 9]})
    new = pd.DataFrame({"t": np.array(["NaT", times[1]], dtype="M8[s]")})
    new["n"], new["i"] = pd.array([None, 3]), [np.nan, 2.5]
    assert cells(fill(new, fitted)) == [
        [pd.Timestamp("2020-01-01T00:01:03"), pd.Timestamp(times[1])],
        [630, 3],
        [6.0, 2.5],
    ]
    schema = infer_schema(as_table(fitted))
    assert encode(as_table(new), schema, CPU)[1, 0] == schema.modelled[0].high
    with pytest.raises(InputError, match="'n' overflow"):
        fill(new.astype({"n": "Int8"}), fitted)
    with pytest.raises(InputError, match="'t' was datetime"):
        fill(new.assign(t=["a", "b"]), fitted)
    with pytest.raises(InputError, match=r"'n'.*'oops' in row 1"):
        fill(new.assign(n=["1.5", "oops"]), fitted)


def test_novelties():
    fitted = pd.DataFrame({"a": ["x", "y"], "b": [2.0, 5.0], "c": [0, 1], "d": [1.5, 2.5]})
    new = pd.DataFrame({"d": 2.0, "c": [0, 7, 1], "b": [1.0, 9.0, 6.0], "a": ["z", "z", None]})
    found = novelties(as_table(new), infer_schema(as_table(fitted)))
    assert [(n.name, n.unseen, n.n_below, n.n_above) for n in found] == [
        ("a", {"z": 2}, 0, 0),
        ("b", {}, 1, 2),
        ("c", {7: 1}, 0, 0),
    ]


@pytest.mark.parametrize(
    "y",
    [
        np.array([1.0, np.nan, 1.0]),
        pd.Series(["a", None, "a"], index=[5, 5, 1]),
        pd.Series(["a", None, "a"], name="y"),
        pd.Categorical(["a", None, "a"]),
        pl.Series("y", ["a", None, "a"]),
        pa.array(["a", None, "a"]),
        pa.chunked_array([["a", None], ["a"]]),
    ],
)
def test_labels_come_back_in_their_own_container(y):
    filled = fill(y, wrap=as_label_table, label=0)
    assert type(filled) is type(y)
    assert getattr(filled, "name", None) == getattr(y, "name", None)
    assert list(filled) == [next(iter(y))] * 3
    assert type(as_label_table(y).take([0, 2]).native) is type(y)


@pytest.mark.parametrize("container", CONTAINERS)
def test_take_select_and_indicators(container):
    X = CONTAINERS[container](make_frame(PORTABLE, n_rows=20))
    table, columns = as_table(X), cells(X)
    part = table.take(np.array([3, 3, 0])).select([8, 0]).native
    assert type(part) is type(X)
    assert cells(part) == [[columns[j][i] for i in (3, 3, 0)] for j in (8, 0)]
    marked = table.with_indicators([8], ["gap"], fill(X))
    assert cells(marked) == [*cells(fill(X)), [value is None for value in columns[8]]]
    assert layout(as_table(marked).select(range(len(columns))).native) == layout(X)


def test_locate():
    table = as_table(pd.DataFrame([[1, 2, 3, 4]], columns=["a", "b", "a", 0]))
    assert table.locate("a", "p") == [0, 2]
    assert table.locate([0, 1, "b", -2], "p") == [3, 1, 2]
    assert table.locate([True, False, False, True], "p") == [0, 3]
    with pytest.raises(InputError, match="p: there is no column 'c'; the columns are 'a'"):
        table.locate(["c"], "p")


@pytest.mark.parametrize(
    "damage",
    [{"minimum": 9e9}, {"kind": "x"}, {"levels": ["a"]}, {"position": 3}, {"extra": 1}],
)
def test_an_inconsistent_schema_is_refused(damage):
    data = infer_schema(as_table([[1.5], [2.5]])).to_dict()
    data["columns"][0].update(damage)
    with pytest.raises(InputError, match="description of the columns"):
        Schema.from_dict(data)

"""CuPy arrays, and cuDF frames where a real GPU and cuDF are at hand."""

import numpy as np
import pandas as pd
import pytest

from gpuimpute import InputError
from gpuimpute.backend import get_backend
from gpuimpute.table import as_label_table, as_table, encode, infer_schema, novelties, restore
from tests.imputation.imputers import every_imputer


def numbers(dtype, n_rows=200):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 4)) + np.array([0, 0, 0, 1000])
    X[:, 1] = X[:, 1] > 0
    X[:, 2] = rng.choice([3, 10, 40], n_rows)
    X[rng.random(X.shape) < 0.2] = np.nan
    return X.astype(dtype)


def round_trip(table, backend):
    schema = infer_schema(table, categorical=[1, 2])
    matrix = encode(table, schema, backend)
    filled = backend.xp.where(backend.xp.isnan(matrix), 0.0, matrix)
    return schema, backend.to_host(matrix), restore(table, schema, filled, backend, range(4))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_a_cupy_array_gives_what_numpy_gives(cuda, name, dtype):
    X = numbers(dtype)
    schema, matrix, filled = round_trip(as_table(X), get_backend("cpu"))
    on_device = cuda.asarray(X)
    got = round_trip(as_table(on_device), get_backend(name))
    assert got[0] == schema
    np.testing.assert_array_equal(got[1], matrix)
    assert isinstance(got[2], cuda.ndarray)
    np.testing.assert_array_equal(cuda.asnumpy(got[2]), filled, strict=True)
    np.testing.assert_array_equal(cuda.asnumpy(on_device), X)
    np.testing.assert_array_equal(round_trip(as_table(X), get_backend(name))[2], filled)


def test_cupy_rows_stay_on_the_device(cuda, counters):
    backend, copied = get_backend("cuda"), []
    for n_rows in (200, 2000):
        table = as_table(cuda.asarray(numbers(np.float64, n_rows)))
        counters.reset()
        schema = infer_schema(table, categorical=[1, 2])
        matrix = encode(table, schema, backend)
        restore(table, schema, cuda.where(cuda.isnan(matrix), 0.0, matrix), backend, range(4))
        table.gap_counts()
        copied.append((counters.bytes_to_host, counters.bytes_to_device))
    assert copied[0] == copied[1]


def test_the_other_operations_on_cupy_arrays(cuda):
    X = numbers(np.float64)
    host, table = as_table(X), as_table(cuda.asarray(X))
    np.testing.assert_array_equal(table.gaps(), np.isnan(X))
    part = table.take([5, 5, 1]).select([3, 0]).native
    np.testing.assert_array_equal(cuda.asnumpy(part), X[[5, 5, 1]][:, [3, 0]])
    marked = cuda.asnumpy(table.with_indicators([2], ["gap"]))
    np.testing.assert_array_equal(marked, host.with_indicators([2], ["gap"]))
    schema = infer_schema(host.take(range(3)), categorical=[2])
    assert novelties(table, schema) == novelties(host, schema) != []
    labels = np.array([2**60 + 1, 2**60 + 3, 2**60 + 1])
    for options in ({}, {"label": 0}):
        y = as_label_table(cuda.asarray(labels))
        schema = infer_schema(y, **options)
        encoded = cuda.asnumpy(encode(y, schema, get_backend("cuda")))[:, 0]
        np.testing.assert_array_equal(schema.modelled[0].decode(encoded), labels)
    with pytest.raises(InputError, match="column 0 holds infinity in row 1"):
        infer_schema(as_table(cuda.asarray(np.array([[1.0], [np.inf]]))))


def test_a_cudf_frame_gives_what_pandas_gives(cuda, request):
    if not request.config.getoption("--gpu"):
        pytest.skip("cuDF needs a real GPU")
    cudf = pytest.importorskip("cudf")
    frame = pd.DataFrame(
        {
            "x": [0.5, None, 2.5, 1.0],
            "text": ["a", "b", None, "a"],
            "level": pd.Categorical([None, "u", "v", "v"]),
            "time": pd.to_datetime(["2020-01-01", None, "2020-03-01", "2020-02-01"]),
        },
        index=[9, 9, 2, 4],
    )
    backend = get_backend("cuda")
    _, matrix, filled = round_trip(as_table(frame), backend)
    _, got_matrix, got = round_trip(as_table(cudf.from_pandas(frame)), backend)
    np.testing.assert_array_equal(got_matrix, matrix)
    pd.testing.assert_frame_equal(got.to_pandas(), filled)


@every_imputer
def test_every_imputer_returns_a_cupy_array(cuda, make):
    X = numbers(np.float32, 40)
    options = {"categorical": [1, 2], "add_indicator": True, "max_fit_rows": 30}
    expected = make(device="cpu", **options).fit_transform(X)
    imputer = make(**options)
    filled = imputer.fit_transform(cuda.asarray(X))
    assert isinstance(filled, cuda.ndarray)
    np.testing.assert_array_equal(cuda.asnumpy(filled), expected, strict=True)
    framed = imputer.set_output(transform="pandas").transform(cuda.asarray(X))
    np.testing.assert_array_equal(framed, expected)

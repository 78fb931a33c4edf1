"""Float columns are taken as one matrix. That must give what taking them one by one gives."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gpuimpute as gi
from gpuimpute.backend import get_backend, record_stages
from gpuimpute.table import as_table, base, encode, infer_schema, restore, sample


def numbers(seed=0, n=700):
    rng = np.random.default_rng(seed)
    scaled = rng.normal(size=(n, 4)) * [1, 1e-200, 1, 1e300] + [0, 0, 1e9, 0]
    values = np.column_stack([scaled, rng.random(n) < 0.3, np.full(n, np.nan)])
    return np.where(rng.random(values.shape) < 0.2, np.nan, values)


def mixed(values):
    frame = pd.DataFrame(values, index=np.arange(len(values)) // 2).add_prefix("x")
    frame.insert(1, "word", [["a", "b", None][i % 3] for i in range(len(frame))])
    return frame.assign(count=np.arange(len(frame)), single=frame.x0.astype("float32"))


CONTAINERS = {
    "rows": np.asarray,
    "columns": np.asfortranarray,
    "strided": lambda values: np.repeat(values, 2, axis=1)[::-1, ::2],
    "frame": pd.DataFrame,
    "plain frame": lambda values: pd.DataFrame(values[:, :4]),
    "mixed frame": mixed,
    "arrow": lambda values: pa.Table.from_pandas(mixed(values), preserve_index=False),
}


@pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)
def test_the_matrix_changes_no_result(make, device, monkeypatch):
    backend, outcomes = get_backend(device, memory=40_000), []
    for rows in (256, 10**6):
        monkeypatch.setattr(base, "MATRIX_ROWS", rows)
        table = as_table(make(numbers()))
        assert (table.floats is None) == (rows > 256)
        schema = infer_schema(table)
        values = backend.to_host(encode(table, schema, backend))
        fills = np.random.default_rng(0).normal(size=values.shape)
        fills = backend.to_device(np.where(schema.n_levels, fills > 0, fills))
        filled = restore(table, schema, fills, backend, range(1, values.shape[1]))
        filled = filled.to_pandas() if isinstance(filled, pa.Table) else pd.DataFrame(filled)
        outcomes.append((schema, table.gap_counts().tolist(), values, filled))
    one, other = outcomes
    assert one[:2] == other[:2]
    np.testing.assert_array_equal(one[2], other[2])
    pd.testing.assert_frame_equal(one[3], other[3], check_exact=True)


def test_infinity_and_a_missing_fill_name_their_column(device):
    backend, values = get_backend(device), numbers()[:, :3]
    schema = infer_schema(table := as_table(values))
    with pytest.raises(gi.GpuImputeError, match="NaN for a gap in column 1"):
        restore(table, schema, encode(table, schema, backend), backend, [1, 2])
    values[500, 2] = -np.inf
    with pytest.raises(gi.InputError, match="column 2 holds infinity in row 500"):
        encode(as_table(values), schema, backend)


@pytest.mark.parametrize("n_columns", [1, 70])
def test_medians_are_those_of_pandas(device, n_columns):
    backend, rng = get_backend(device), np.random.default_rng(0)
    values = rng.normal(size=(41, n_columns))
    cells = rng.random(values.shape) < np.linspace(1, 0, n_columns)
    found = backend.to_host(backend.medians(*map(backend.to_device, (values, cells))))
    np.testing.assert_array_equal(found, pd.DataFrame(values).where(cells).median())


def test_a_first_look_chooses_the_sample_that_reading_everything_does(monkeypatch):
    frame = mixed(numbers(n=20_000)).assign(lone=np.r_[np.nan, np.arange(19_999.0)])
    quick = sample.sample_rows(as_table(frame), 500, 0).rows
    monkeypatch.setattr(sample, "_FIRST_LOOK", 10**6)
    assert (
        0 in quick and quick.tolist() == sample.sample_rows(as_table(frame), 500, 0).rows.tolist()
    )


def test_the_work_on_the_host_has_named_stages():
    with record_stages() as seconds:
        gi.impute(numbers()[:, :3], max_fit_rows=300, n_estimators=2)
    assert {"sample", "schema", "encode", "bin edges", "fit mixture", "restore"} <= set(seconds)

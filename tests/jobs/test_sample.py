"""The sample is drawn from the whole input, misses nothing rare, and ignores chunking."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import stats

from gpuimpute.io.formats import open_reader
from gpuimpute.jobs.streaming import read_sample
from gpuimpute.table import as_table
from gpuimpute.table.sample import sample_rows

N = 20_000


@pytest.fixture(scope="module")
def frame():
    rows = np.arange(N)
    return pd.DataFrame(
        {
            "row": rows,
            "kind": np.where(rows == N - 1, "rare", np.where(rows % 2, "odd", "even")),
            "flag": (rows == 77).astype(float),
            "sparse": np.where(rows % 5000 == 3, rows / 7, np.nan),
            "one_gap": np.where(rows == 12_345, np.nan, rows / 3),
            "code": np.where(rows == 999, 999, rows % 40),
        }
    )


def test_a_sorted_table_is_sampled_evenly(frame):
    rows = sample_rows(as_table(frame), 1000, seed=0).rows
    assert len(set(rows)) == 1000
    assert stats.kstest(rows / N, "uniform").pvalue > 0.01
    assert len(set(rows) & set(sample_rows(as_table(frame), 1000, seed=1).rows)) < 120


def test_rare_levels_values_and_gaps_are_in_the_sample(frame):
    rows = sample_rows(as_table(frame), 200, seed=0, categorical=[5]).rows
    assert {N - 1, 77, 12_345, 999} <= set(rows)
    assert frame["sparse"].iloc[rows].notna().any()


def test_many_levels_do_not_enlarge_the_sample():
    frame = pd.DataFrame({"id": [f"r{k}" for k in range(3000)]})
    assert len(sample_rows(as_table(frame), 100, seed=0).rows) == 100


@pytest.mark.parametrize("n_bytes", [20_000, 10**8])
def test_chunks_of_a_file_give_the_sample_of_the_table_in_memory(frame, tmp_path, n_bytes):
    pq.write_table(pa.Table.from_pandas(frame), tmp_path / "in.parquet")
    with open_reader(tmp_path / "in.parquet") as source:
        sample, _ = read_sample(source, 300, 5, [5], n_bytes)
    assert sample["row"].to_pylist() == sample_rows(as_table(frame), 300, 5, [5]).rows.tolist()

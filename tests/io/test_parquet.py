"""Parquet as Spark and Hive write it."""

import datetime as dt
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

QUICK = "--method rough --seed 0 --json -q"
PART = pd.DataFrame({"x": [1.0, None, 3.0]})


def save_parts(*folders):
    for folder in folders:
        Path(folder).mkdir(parents=True)
        PART.to_parquet(f"{folder}/part.parquet")


@pytest.mark.parametrize(
    ("times", "unit"),
    [
        (["0001-01-01", "9999-12-31", "2021-01-01"], "us"),
        (["2020-01-01T00:00:00.000000001"] * 3, "ns"),
    ],
)
def test_int96_times_come_back_as_they_were(command, times, unit):
    table = pa.table({"end": np.array(times, f"M8[{unit}]"), "x": PART.x})
    pq.write_table(table, "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    command(f"impute in.parquet -o out.parquet {QUICK}")
    assert pq.read_table("out.parquet", coerce_int96_timestamp_unit=unit)["end"] == table["end"]
    assert pq.ParquetFile("out.parquet").schema.column(0).physical_type == "INT96"


def test_partition_values_keep_their_zeros_and_may_always_be_null(command):
    save_parts(*(f"in/zip={z}/day=__HIVE_DEFAULT_PARTITION__" for z in ("00501", "10001")))
    command(f"impute in -o out.parquet {QUICK}")
    found = pq.read_table("out.parquet")
    assert set(found["zip"].to_pylist()) == {"00501", "10001"} and found["day"].null_count == 6


def test_a_gap_in_a_folder_name_is_counted_as_remaining(command):
    save_parts("in/year=2024", "in/year=__HIVE_DEFAULT_PARTITION__")
    summary = command(f"impute in -o out --mask mask {QUICK}").summary
    assert (summary["n_filled"], summary["n_left"]) == (2, 3)
    assert pq.read_schema("out/year=2024/part.parquet").names == ["x"]
    assert command(f"impute in -o out.parquet --strict {QUICK}").summary["n_filled"] == 5


@pytest.mark.parametrize("log", ["_delta_log/0.json", "metadata/v1.metadata.json"])
@pytest.mark.parametrize("folder", ["in", "in/data/year=1"])
def test_a_table_with_a_log_is_not_read_as_loose_files(command, log, folder):
    save_parts("in/data/year=1")
    Path("in", log).parent.mkdir()
    Path("in", log).write_text("{}")
    assert "superseded" in command(f"impute {folder} -o out.parquet", status=2).err


def test_a_remote_name_may_hold_brackets(command):
    with fsspec.filesystem("memory").open("/brackets/a[1].parquet", "wb") as file:
        PART.to_parquet(file)
    command(f"impute memory://brackets/a[1].parquet -o memory://brackets/b[1].parquet {QUICK}")
    with fsspec.filesystem("memory").open("/brackets/b[1].parquet") as file:
        assert pd.read_parquet(file).x.tolist() == [1, 2, 3]


def test_dates_from_a_csv_file_are_dates_however_they_are_spelled(command):
    Path("in.csv").write_text("day,x\n18.10.2024,1\n,2\n20.10.2024,3\n")
    command(f"impute in.csv -o out.parquet {QUICK}")
    assert pq.read_table("out.parquet")["day"][1].as_py() == dt.date(2024, 10, 19)

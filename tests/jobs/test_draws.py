"""The command's draws equal those in memory, by every route, and appear together."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpuimpute as gi
from gpuimpute.io.delimited.reader import CsvReader
from gpuimpute.jobs import draws as jobs

FLAGS = "--draws 2 --max-fit-rows 300 --seed 4 -q"


@pytest.fixture(scope="module")
def expected(gappy):
    return gi.multiple_impute(gappy, 2, max_fit_rows=300, random_state=4)


def assert_written(pattern, expected):
    for k, table in enumerate(expected, 1):
        pd.testing.assert_frame_equal(pd.read_parquet(pattern.format(k)), table, check_exact=True)


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_chunks_a_stored_model_and_stacking_give_the_draws_of_memory(command, gappy, expected):
    gappy.to_parquet("in.parquet", index=False, row_group_size=500)
    found = command(f"impute in.parquet -o a.parquet {FLAGS} --save-model m --memory 500KB --json")
    assert_written("a-{}.parquet", expected)
    assert [one["n_filled"] for one in found.summary["tables"]] == [gappy.isna().sum().sum()] * 2
    command("apply m in.parquet -o b.parquet -q")
    assert_written("b-{}.parquet", expected)
    command("apply m in.parquet -o long.parquet --stacked --memory 500KB -q")
    pd.testing.assert_frame_equal(
        pd.read_parquet("long.parquet"), expected.to_long(), check_dtype=False
    )


def test_a_folder_resumes_with_the_same_draws(command, folder, expected):
    command(f"impute {folder} -o out {FLAGS}")
    for lost in ("out-1/2.parquet", "out-2/2.parquet", "out-2/4.parquet"):
        os.remove(lost)
    again = command(f"impute {folder} -o out --draws 2 --max-fit-rows 300 --resume --json")
    assert (again.summary["n_files_skipped"], again.summary["n_left"]) == (4, 0)
    assert_written("out-{}", expected)
    other = command(f"impute {folder} -o out --draws 3 --max-fit-rows 300 --resume", status=2)
    assert "other settings" in other.err


def test_a_stored_model_draws_a_series_as_a_whole(command, gappy):
    table = gappy[:200].assign(day=np.arange(200))
    table.to_parquet("in.parquet", index=False)
    imputer = gi.MultipleImputer(2, time="day", max_iter=1, random_state=0).fit(table)
    imputer.save("m")
    command("apply m in.parquet -o out.parquet --memory 200KB -q")
    assert_written("out-{}.parquet", imputer.transform(table))


@pytest.mark.parametrize("moment", ["drawing", "finishing", "renaming"])
def test_an_interrupted_run_leaves_the_earlier_files_alone(command, monkeypatch, moment):
    command("impute penguins.csv -o out.csv --draws 3 --mask mask.csv --seed 0 -q")
    owner, name, n_allowed = {
        "drawing": (jobs, "count_inapplicable", 1),
        "finishing": (os, "fsync", 2),
        "renaming": (os, "replace", 6),
    }[moment]
    before, real, calls = snapshot(), getattr(owner, name), []

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == n_allowed + 1:
            raise OSError("the disk is full")
        return real(*arguments)

    monkeypatch.setattr(owner, name, failing)
    command("impute penguins.csv -o out.csv --draws 3 --mask mask.csv --seed 1 -q", status=2)
    assert snapshot() == before


def test_more_tables_read_the_input_no_more_often_and_leftovers_are_named(command, monkeypatch):
    real, reads = CsvReader.chunks, []
    monkeypatch.setattr(CsvReader, "chunks", lambda *given: reads.append(1) or real(*given))
    command("impute penguins.csv -o out.csv --draws 4 -q")
    n_reads = len(reads)
    assert "out-3.csv is left from" in command("impute penguins.csv -o out.csv --draws 2").err
    assert len(reads) == 2 * n_reads


def test_counts_describe_every_table(command):
    rng = np.random.default_rng(0)
    smoker = rng.random(300) < 0.5
    table = pd.DataFrame({"smoker": np.where(smoker, "yes", "no"), "packs": rng.random(300)})
    table = table.mask(np.column_stack([np.arange(300) < 100, ~smoker | (np.arange(300) < 180)]))
    table.assign(x=rng.random(300)).to_csv("in.csv", index=False)
    Path("rules.toml").write_text("[packs]\nonly_if = \"smoker == 'yes'\"")
    found = command("impute in.csv -o out.csv --draws 4 --rules rules.toml --seed 0 --json")
    empty = [pd.read_csv(f"out-{k}.csv").packs.isna().sum() for k in range(1, 5)]
    assert [one["n_inapplicable"] for one in found.summary["tables"]] == empty
    assert len(set(empty)) > 1 and found.column("packs")["n_inapplicable"] == max(empty)

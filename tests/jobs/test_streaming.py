"""Files with more rows than are fitted on, folders, and resuming."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import gpuimpute as gi
from gpuimpute.jobs import folders

SAMPLED = "--method proximity --max-fit-rows 300 --seed 4"


def test_a_streamed_file_equals_the_table_filled_in_memory(command, gappy):
    gappy.to_parquet("in.parquet")
    result = command(f"impute in.parquet -o out.parquet {SAMPLED} --memory 300kB --json")
    filled = pd.read_parquet("out.parquet")
    expected = gi.impute(gappy, method="proximity", max_fit_rows=300, random_state=4)
    pd.testing.assert_frame_equal(filled, expected, check_exact=True)
    assert pq.ParquetFile("out.parquet").num_row_groups > 3
    assert result.summary["n_rows_fitted"] == 300
    assert result.summary["n_filled"] == gappy.isna().sum().sum()
    hidden = gappy["y"].isna() & gappy["x"].notna()
    assert np.sqrt(((filled["y"] - 3 * gappy["x"])[hidden] ** 2).mean()) < 0.3 * gappy["y"].std()


def test_the_budget_does_not_change_a_csv_file(command, gappy):
    gappy.to_csv("in.csv", index=False)
    command(f"impute in.csv -o small.csv {SAMPLED} --memory 1MB --indicators")
    command(f"impute in.csv -o large.csv {SAMPLED} --jobs 1 --indicators")
    assert Path("small.csv").read_bytes() == Path("large.csv").read_bytes()


@pytest.mark.parametrize("flags", ["--method rough", SAMPLED])
def test_a_folder_gives_a_folder_like_it(command, folder, gappy, flags):
    command(f"impute parts -o out --mask marks {flags}")
    command(f"impute parts -o one.parquet {flags}")
    assert sorted(os.listdir("out")) == [f"{k}.parquet" for k in range(6)]
    assert pd.read_parquet("out").equals(pd.read_parquet("one.parquet"))
    assert pd.read_parquet("marks").astype(bool).equals(gappy.isna())


def test_partition_folders_inform_the_fill_and_stay_folders(command):
    frame = pd.DataFrame({"site": ["a", "b"] * 50, "x": [1.0, 9.0] * 49 + [np.nan] * 2})
    frame.to_parquet("parts", partition_cols=["site"], index=False)
    command("impute parts -o out --seed 0")
    filled = pd.read_parquet("out").groupby("site", observed=True)["x"]
    assert (filled.max() - filled.min() < 1).all()
    assert filled.count().tolist() == [50, 50]
    assert pq.read_schema(next(Path("out/site=a").iterdir())).names == ["x"]


def test_a_file_without_rows_is_copied(command, folder, gappy):
    gappy.iloc[:0].to_parquet("parts/3a.parquet", index=False)
    command(f"impute parts -o out {SAMPLED} --indicators")
    assert pq.read_schema("out/3a.parquet").names == pq.read_schema("out/0.parquet").names
    assert len(pd.read_parquet("out")) == len(gappy)


def test_resume_skips_finished_files_and_ends_as_one_run_would(command, folder, monkeypatch):
    fill_file = folders.fill_file

    def stop_at_the_fourth(part, *arguments, **options):
        if part.url.endswith("3.parquet"):
            raise KeyboardInterrupt
        return fill_file(part, *arguments, **options)

    line = "impute parts --method proximity --max-fit-rows 300 --json"
    with monkeypatch.context() as patch:
        patch.setattr(folders, "fill_file", stop_at_the_fourth)
        command(f"{line} -o out", status=130)
    Path("out/.3.parquet.0123abcd.partial").write_text("left by a kill")
    first = os.stat("out/0.parquet")
    resumed = command(f"{line} -o out --resume").summary
    assert os.stat("out/0.parquet").st_ino == first.st_ino
    assert (resumed["n_files_skipped"], len(os.listdir("out"))) == (3, 6)
    whole = command(f"{line} -o whole --seed {resumed['seed']}").summary
    assert pd.read_parquet("out").equals(pd.read_parquet("whole"))
    assert resumed["columns"] == whole["columns"]


KILLED_IN_THE_FOURTH_FILE = """
import os, signal, sys
from gpuimpute.cli import main
from gpuimpute.jobs.counts import FillCounts

count_fills = FillCounts.count_fills

def count_or_die(*arguments):
    if os.path.exists("out/2.parquet"):
        os.kill(os.getpid(), signal.SIGKILL)
    return count_fills(*arguments)

FillCounts.count_fills = count_or_die
main(sys.argv[1:])
"""


def test_resume_after_a_kill(command, folder):
    line = "impute parts --method rough --max-fit-rows 300 --json"
    arguments = [sys.executable, "-c", KILLED_IN_THE_FOURTH_FILE, *line.split(), "-o", "out"]
    assert subprocess.run(arguments, capture_output=True).returncode == -signal.SIGKILL
    assert len(list(Path("out").glob(".3.parquet.*.partial"))) == 1
    resumed = command(f"{line} -o out --resume").summary
    assert (resumed["n_files_skipped"], len(os.listdir("out"))) == (3, 6)
    command(f"{line} -o whole --seed {resumed['seed']}")
    assert pd.read_parquet("out").equals(pd.read_parquet("whole"))


def test_resume_refuses_to_mix_two_jobs(command, folder, gappy):
    line = "impute parts -o out --method rough --resume"
    command(f"{line} --seed 1")
    assert "--seed 1" in command(f"{line} --seed 2", status=2).err
    assert "other settings" in command(f"{line} --columns x", status=2).err
    gappy.iloc[:50].to_parquet("parts/5.parquet", index=False)
    assert "other input" in command(line, status=2).err


def test_resume_refuses_the_files_of_another_release(command, folder, monkeypatch):
    line = "impute parts -o out --method rough --resume"
    with monkeypatch.context() as patch:
        patch.setattr(folders, "__version__", "0.0.1")
        command(line)
    assert "written by gpuimpute 0.0.1" in command(line, status=2).err


def test_apply_resumes_as_new_files_arrive(command, folder, gappy):
    command("impute parts -o first --method rough --save-model m")
    command("apply m parts -o out")
    gappy.iloc[:50].to_parquet("parts/6.parquet", index=False)
    summary = command("apply m parts -o out --resume --json").summary
    assert (summary["n_files"], summary["n_files_skipped"]) == (7, 6)


def test_an_output_can_be_the_input_of_a_resumed_job(command, folder):
    command("impute parts -o first --method rough --columns x")
    command("impute first -o second --method rough")
    assert (
        command("impute first -o second --method rough --resume --json").summary["n_files_skipped"]
        == 6
    )


def test_folders_that_do_not_fit_are_refused(command, folder, gappy):
    assert "inside the input" in command("impute parts -o parts/out", status=2).err
    Path("out").mkdir()
    gappy.to_parquet("out/old.parquet")
    assert "old.parquet" in command("impute parts -o out", status=2).err
    gappy.drop(columns="side").to_parquet("parts/6.parquet", index=False)
    assert "'side'" in command("impute parts -o new", status=2).err

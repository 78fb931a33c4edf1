"""``gpuimpute impute``, as a user runs it."""

import datetime as dt
import decimal
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpuimpute as gi

ROUGH = "impute penguins.csv --method rough"


def as_typed(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def test_the_main_job_fills_every_gap_and_says_how_well(command):
    result = command("impute penguins.csv -o filled.csv --seed 1")
    before, after = as_typed("penguins.csv"), as_typed("filled.csv")
    assert (after != "").all().all()
    assert after.where(before != "", "").equals(before)
    assert after["body_mass_g"].str.isdigit().all()
    for phrase in ("Filled 19 of 19 gaps", "both are too low", "empty cell (19)", "seed 1"):
        assert phrase in result.out
    assert "Reading penguins.csv" in result.err
    assert "\x1b" not in result.out + result.err


def test_the_command_and_the_function_give_the_same_fills(command):
    result = command("impute penguins.csv -o filled.parquet --method proximity --json")
    frame = pd.read_csv(
        "penguins.csv", dtype={"flipper_length_mm": "Int64", "body_mass_g": "Int64"}
    )
    expected = gi.impute(frame, method="proximity", random_state=result.summary["seed"])
    pd.testing.assert_frame_equal(pd.read_parquet("filled.parquet"), expected, check_dtype=False)
    mass = result.column("body_mass_g")
    assert mass["n_filled"] == 2
    assert 0 < mass["error"] < mass["baseline_error"]
    assert result.summary["versions"]["gpuimpute"] == gi.__version__


def test_a_spreadsheets_file_gets_the_fills_of_the_clean_one(command):
    def localise(text):
        return "\ufeffPinguine\r\n" + text.replace(",", ";").replace(".", ",").replace("\n", "\r\n")

    Path("de.csv").write_bytes(localise(Path("penguins.csv").read_text()).encode())
    flags = "--method proximity --seed 3"
    command(f"impute penguins.csv -o clean.csv {flags}")
    command(f"impute de.csv -o de-filled.csv {flags} --decimal , --skip-rows 1")
    assert Path("de-filled.csv").read_bytes() == localise(Path("clean.csv").read_text()).encode()


def test_a_pipe_carries_only_the_table(command):
    result = command("impute - -o - --method rough -q", stdin=b"a,b\n1,x\n,x\n3,\n")
    assert result.out == "a,b\n1,x\n2,x\n3,x\n"
    assert "Filled 2 of 2 gaps" in result.err


def test_mask_and_indicators_mark_the_fills(command):
    command(f"{ROUGH} -o out.csv --mask mask.csv --indicators")
    gaps = pd.read_csv("penguins.csv").isna()
    assert pd.read_csv("mask.csv").equals(gaps.astype("int64"))
    flags = pd.read_csv("out.csv").iloc[:, 7:]
    assert flags.equals(gaps.loc[:, gaps.any()].astype("int64").add_prefix("missingindicator_"))


def test_columns_chooses_what_is_filled(command):
    result = command(f"{ROUGH} -o out.csv --columns sex --strict --json")
    assert (result.summary["n_filled"], result.summary["n_left"]) == (11, 8)
    assert pd.read_csv("out.csv").isna().sum().to_dict()["sex"] == 0


def test_categorical_numbers_get_an_observed_value(command):
    Path("in.csv").write_text("code,k\n10,a\n10,a\n20,a\n40,a\n50,a\n,a\n")
    for flag, fill in (("", "20"), ("--categorical code", "10")):
        command(f"impute in.csv -o out.csv --method rough {flag}")
        assert as_typed("out.csv")["code"].iloc[-1] == fill


def test_what_is_not_filled_is_named_and_fails_strict(command):
    rows = "".join(f"id{k},{k % 3},NA\n" for k in range(30))
    Path("in.csv").write_text(f"who,n,void\n{rows}?,,NA\n")
    result = command("impute in.csv -o out.csv --method rough")
    assert Path("out.csv").read_text().endswith("\n?,1,NA\n")
    assert "who (identifier or free text), void (no values)" in result.out
    assert "Gaps that remain: who (1), void (31)" in result.out
    assert "void" in result.err
    result = command("impute in.csv -o strict.csv --method rough --strict", status=2)
    assert "'void', 'who'" in result.err
    assert not Path("strict.csv").exists()


def test_names_are_never_markup_or_control_codes(command):
    Path("in.csv").write_text("[/bold]:smile:,\x1b[31mred\n1,2\n,\n3,4\n")
    result = command("impute in.csv -o out.csv --method rough")
    assert "[/bold]:smile:" in result.out
    assert "\\x1b[31mred" in result.out
    assert "\x1b" not in result.out


def test_parquet_keeps_its_types_and_metadata(command):
    columns = {
        "small": pa.array([1, None, 3], pa.int8()),
        "single": pa.array([1, np.nan, 3], pa.float32()),
        "money": pa.array([decimal.Decimal("1.10"), None, decimal.Decimal("1.30")]),
        "kind": pa.array(["a", None, "a"]).dictionary_encode(),
        "day": [dt.date(2024, 1, 1), None, dt.date(2024, 1, 3)],
        "nested": [[1], None, [2, 3]],
    }
    pq.write_table(pa.table(columns, metadata={"owner": "me"}), "in.parquet")
    command("impute in.parquet -o out.parquet --method rough")
    filled = pq.read_table("out.parquet")
    assert filled.schema.equals(pq.read_schema("in.parquet"), check_metadata=True)
    middle = [2, 2.0, decimal.Decimal("1.20"), "a", dt.date(2024, 1, 2), None]
    assert list(filled.to_pylist()[1].values()) == middle
    assert "'nested'" in command("impute in.parquet -o out.csv", status=2).err


def test_parquet_can_be_written_as_tsv(command):
    pq.write_table(pa.table({"a": [1, None, 3], "b": ["x\ty", "x\ty", None]}), "in.parquet")
    command("impute in.parquet -o out.tsv --method rough")
    assert pd.read_csv("out.tsv", sep="\t").to_dict("list") == {"a": [1, 2, 3], "b": ["x\ty"] * 3}


def test_draws_differ_and_hold_donors_values(command):
    result = command("impute penguins.csv -o draw.csv --draws 2 --seed 0 --json")
    assert result.summary["outputs"] == ["draw-1.csv", "draw-2.csv"]
    first, second, before = map(pd.read_csv, ("draw-1.csv", "draw-2.csv", "penguins.csv"))
    assert not first.equals(second)
    assert all(first[name].isin(before[name].dropna()).all() for name in before)


def test_a_report_is_written(command):
    command(f"{ROUGH} -o out.csv --report report.html")
    assert "bill_length_mm" in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.csv -o out.csv", "absent.csv: no such file"),
        ("ragged.csv -o out.csv", "line 3"),
        ("penguins.csv -o ./penguins.csv", "is also the input"),
        ("penguins.csv -o out.csv --mask out.csv", "is also -o"),
        ("penguins.csv -o out.csv --save-model penguins.csv", "is also the input"),
        ("penguins.csv -o nowhere/out.csv", "does not exist"),
        ("penguins.csv -o out.xls", "name a .csv"),
        ("penguins.csv -o out.csv --target Species", "Did you mean 'species'?"),
        ("penguins.csv -o out.csv --columns sex,island", "Repeat --columns"),
        ("penguins.csv -o out.csv --method magic", "magic"),
        ("penguins.csv -o out.csv --method columnwise --forest cuml", "forest"),
        ("penguins.csv -o out.csv --device tpu", "tpu"),
        ("penguins.csv -o out.csv --memory lots", "lots"),
        ("penguins.csv -o out.csv --encoding klingon", "klingon"),
        ("penguins.csv -o out.csv --resume", "folder"),
        ("penguins.csv -o out.csv --draws 2 --save-model out-2.csv", "is also -o"),
        ("penguins.csv -o out.csv --draws 2 --forest cml", "--forest"),
        ("penguins.csv -o out.csv --draws 2 --mask out-2.csv", "is also -o"),
        ("penguins.csv -o out.csv --workers 2 --scheduler tcp://127.0.0.1:1", "not both"),
    ],
)
def test_bad_input_gets_one_line_and_loses_nothing(command, arguments, message):
    Path("ragged.csv").write_text("a,b\n1,2\n3,4,5\n")
    Path("out.csv").write_text("earlier")
    before = {name: Path(name).read_bytes() for name in os.listdir()}
    result = command(f"impute -q {arguments}", status=2)
    assert result.err.startswith("error: ")
    assert result.err.count("\n") == 1
    assert message in result.err
    assert {name: Path(name).read_bytes() for name in os.listdir()} == before


def test_rows_that_cannot_be_held_are_refused_before_the_fit(command, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=40_000))
    error = command(f"{ROUGH} -o out.csv", status=2).err
    assert all(part in error for part in ("344 rows", "GB", "--max-fit-rows"))


def test_help_loads_no_heavy_library():
    arguments = [sys.executable, "-X", "importtime", "-m", "gpuimpute", "impute", "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--save-model" in result.stdout
    assert "typer" in loaded
    assert not loaded & {"numpy", "numba", "pandas", "pyarrow", "sklearn"}


def test_version(command):
    assert command("--version").out == f"gpuimpute {gi.__version__}\n"


def test_an_unknown_separator_is_not_passed_over(command):
    Path("t.txt").write_text("a b\n1 2\nNA 2\n1 2\n")
    assert "pass --sep" in command("impute t.txt -o out.txt").err
    assert "warning" not in command("impute t.txt -o out.txt --sep", " ").err
    assert Path("out.txt").read_text() == "a b\n1 2\n1 2\n1 2\n"

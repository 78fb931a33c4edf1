"""Stata and SPSS files come back as they came, and rules may name codes or labels."""

import datetime as dt
import errno
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

pyreadstat = pytest.importorskip("pyreadstat")
QUICK = "--method rough --seed 0 --json -q"
LABELS = {"sex": {1: "male", 2: "female"}, "answer": {1: "no", 2: "yes", 8: "n/app", 9: "refused"}}


def save_survey(suffix):
    frame = pd.DataFrame(
        {
            "sex": [1.0, 2, 2, 2, 1],
            "births": [None, 1, None, 3, None],
            "answer": [2.0, 9, 8, 2, 1],
            "x": [1, -99, 2, 3.0, 2],
        }
    )
    labels = LABELS | {"x": {-99: "lost"}}
    getattr(pyreadstat, f"write_{suffix}")(frame, f"in.{suffix}", variable_value_labels=labels)


@pytest.mark.parametrize("suffix", ["dta", "sav"])
@pytest.mark.parametrize(
    ("condition", "refused", "kept", "lost"),
    [
        ("sex == 2", 9, 8, -99),
        ("sex in ['female']", "refused", "n/app", "lost"),
        ("sex > 1.0", 9.0, "8", -99.0),
    ],
)
def test_a_rule_may_name_a_code_or_a_label(command, suffix, condition, refused, kept, lost):
    save_survey(suffix)
    Path("rules.toml").write_text(
        f'births = {{only_if = "{condition}"}}\nx = {{missing = [{lost!r}]}}\n'
        f"answer = {{missing = [{refused!r}], keep = [{kept!r}]}}"
    )
    line = f"impute in.{suffix} -o out.{suffix} --rules rules.toml --strict --save-model m {QUICK}"
    summary = command(line).summary
    assert summary["n_filled"] == 3 and not [w for w in summary["warnings"] if "rules name" in w]
    found = getattr(pyreadstat, f"read_{suffix}")(f"out.{suffix}")[0]
    assert found.x.tolist() == [1, 2, 2, 3, 2] and found.answer.tolist() == [2, 2, 8, 2, 1]
    assert found.births.notna().tolist() == [False, True, True, True, False]
    command(f"apply m in.{suffix} -o again.{suffix} -q")
    assert Path(f"again.{suffix}").read_bytes() == Path(f"out.{suffix}").read_bytes()
    command(f"apply m in.{suffix} -o out.csv -q")
    assert pd.read_csv("out.csv").answer.tolist() == ["yes", "yes", "n/app", "yes", "no"]


def test_a_code_that_no_cell_holds_is_named(command):
    save_survey("sav")
    Path("rules.toml").write_text('births = {only_if = "sex == 3"}\nx = {missing = [-99, 999]}')
    said = command(f"impute in.sav -o out.sav --rules rules.toml {QUICK}").summary["warnings"]
    assert "The rules name 3, which no cell of 'sex' holds." in said
    assert "The rules name 999, which no cell of 'x' holds." in said


@pytest.mark.parametrize("version", [114, 117, 118, 119])
@pytest.mark.parametrize("order", ["<", ">"])
def test_a_stata_file_changes_only_in_the_bytes_of_its_gaps(command, version, order):
    frame = pd.DataFrame(
        {
            "small": pd.array([3, None, 5, 7], "Int8"),
            "single": np.array([0.1, 0.2, np.nan, 0.4], "f4"),
            "word": ["a", "bb", "bb", ""],
        }
    )
    frame.to_stata("in.dta", version=version, byteorder=order, write_index=False)
    command(f"impute in.dta -o out.dta --strict {QUICK}")
    before, after = (np.fromfile(name, np.uint8) for name in ("in.dta", "out.dta"))
    assert len(before) == len(after) and (before != after).sum() <= 1 + 4 + 2
    found = pd.read_stata("out.dta")
    assert found.dtypes.tolist()[:2] == [np.int8, np.float32]
    assert found.small.tolist() == [3, 5, 5, 7] and found.word[3] == "bb"
    command(f"impute in.dta -o flagged.dta --indicators {QUICK}")
    assert pd.read_stata("flagged.dta").missingindicator_single.tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("version", [117, 118, 119])
def test_a_long_text_with_an_empty_cell(command, version):
    notes = ["x" * 3000, "", "x" * 3000, "y"]
    frame = pd.DataFrame({"note": notes, "n": [1.0, 2, None, 4]})
    frame.to_stata("in.dta", version=version, convert_strl=["note"], write_index=False)
    command(f"impute in.dta -o out.dta {QUICK}")
    assert pd.read_stata("out.dta").note.tolist() == ["x" * 3000] * 3 + ["y"]


def test_spss_durations_long_texts_and_flags(command):
    frame = pd.DataFrame({"took": [90_000.0, None, 180_000], "note": ["é" * 300, "é" * 300, ""]})
    pyreadstat.write_sav(frame, "in.zsav", variable_format={"took": "TIME8"}, compress=True)
    command(f"impute in.zsav -o out.sav --indicators {QUICK}")
    found = pyreadstat.read_sav("out.sav", disable_datetime_conversion=True)[0]
    assert 90_000 <= found.took[1] <= 180_000 and found.took[2] == 180_000
    assert found.note[2] == "é" * 300 and found.missingindicator_note.tolist() == [0, 0, 1]
    command(f"impute in.zsav -o out.parquet {QUICK}")
    assert pd.read_parquet("out.parquet").took[2] == dt.timedelta(hours=50)


def test_kinds_of_missing_stay_apart_in_another_format(command):
    frame = pd.DataFrame({"a": [1.0, 98, 99, None], "b": [1.0, None, 3, 4]})
    labels = {"a": {98: "unsure", 99: "refused"}}
    pyreadstat.write_sav(
        frame, "in.sav", missing_ranges={"a": [98, 99]}, variable_value_labels=labels
    )
    command(f"impute in.sav -o out.dta --columns b {QUICK}")
    found, notes = pyreadstat.read_dta("out.dta", user_missing=True)
    assert [notes.variable_value_labels["a"][code] for code in found.a[1:3]] == [
        "unsure",
        "refused",
    ]
    assert b"<release>118" in Path("out.dta").read_bytes()
    command(f"impute out.dta -o back.sav --columns b {QUICK}")
    assert pyreadstat.read_sav("back.sav", user_missing=True)[0].a.nunique() == 3
    assert pyreadstat.read_sav("back.sav")[0].a.count() == 1


def test_a_fill_that_the_file_would_read_as_a_gap_is_not_counted(command):
    pyreadstat.write_sav(pd.DataFrame({"a": [4.0, None, 6]}), "in.sav", missing_ranges={"a": [5]})
    summary = command(f"impute in.sav -o out.sav {QUICK}").summary
    assert summary["n_filled"] == pyreadstat.read_sav("out.sav")[0].a.count() - 2 == 0
    assert "gaps remain" in command(f"impute in.sav -o o.sav --strict {QUICK}", status=2).err


@pytest.mark.parametrize(("suffix", "index"), [("dta", "_mj"), ("sav", "Imputation_")])
def test_stacked_draws_get_the_names_that_the_program_looks_for(command, suffix, index):
    save_survey(suffix)
    command(f"impute in.{suffix} -o long.{suffix} --draws 2 --stacked --seed 0 -q")
    found, notes = getattr(pyreadstat, f"read_{suffix}")(f"long.{suffix}")
    assert found.births.isna().groupby(found[index]).sum().tolist() == [3, 0, 0]
    assert notes.variable_value_labels["sex"] == LABELS["sex"]


def test_what_stata_cannot_hold_is_refused_before_the_fit(command, monkeypatch):
    monkeypatch.setattr("gpuimpute.jobs.files.fit_input", None)
    Path("long.csv").write_text("a,b\n" + "1,2\n" * 20_000 + "9007199254740993,\n")
    assert "column 'a' exactly" in command("impute long.csv -o out.dta", status=2).err
    assert "--mask" in command("impute penguins.csv -o out.dta --indicators", status=2).err


def test_a_full_disk_is_called_that(command, monkeypatch):
    def fail(*_, **__):
        raise pyreadstat.ReadstatError("Unable to write data", errno.ENOSPC)

    monkeypatch.setattr(pyreadstat, "write_dta", fail)
    said = command(f"impute penguins.csv -o out.dta {QUICK}", status=2).err
    assert "no space" in said and "cannot hold" not in said


@pytest.mark.parametrize(
    ("suffix", "code", "kept"), [("sav", 8, 8), ("sav", 8, "n/app"), ("dta", "a", ".a")]
)
def test_a_rule_may_keep_a_code_that_the_file_calls_missing(command, suffix, code, kept):
    declared = {"missing_ranges" if suffix == "sav" else "missing_user_values": {"x": [code]}}
    frame, labels = pd.DataFrame({"x": [1.0, code, None, 3.0]}), {"x": {code: "n/app"}}
    write, read = (getattr(pyreadstat, f"{verb}_{suffix}") for verb in ("write", "read"))
    write(frame, f"in.{suffix}", variable_value_labels=labels, **declared)
    Path("rules.toml").write_text(f"x = {{keep = [{kept!r}]}}")
    summary = command(f"impute in.{suffix} -o out.{suffix} --rules rules.toml {QUICK}").summary
    assert read(f"out.{suffix}", user_missing=True)[0].x.tolist() == [1, code, 2, 3]
    assert summary["n_filled"] == 1 and "rules name" not in str(summary["warnings"])

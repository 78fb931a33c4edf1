"""Workbooks, labelled files and folders: every row and observed cell survives the command."""

import datetime as dt
import shutil
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpuimpute.io.formats import read_table

openpyxl, pyreadstat = pytest.importorskip("openpyxl"), pytest.importorskip("pyreadstat")
HAVEN = Path(__file__).with_name("haven")
QUICK = "--method rough --seed 0 --json -q"


@pytest.mark.parametrize("kind", ["dta", "sav"])
def test_a_file_from_haven_keeps_its_cells_labels_and_formats(command, kind):
    shutil.copy(HAVEN / f"survey.{kind}", f"in.{kind}")
    summary = command(f"impute in.{kind} -o out.{kind} {QUICK}").summary
    assert summary["n_filled"] == summary["n_gaps"] == 7
    read = getattr(pyreadstat, f"read_{kind}")
    (before, was), (after, now) = read(f"in.{kind}"), read(f"out.{kind}")
    before = before.mask(before == "")
    assert after.notna().all().all() and (after.town != "").all()
    assert ((after == before) | before.isna()).all().all()
    for note in ("column_labels", "variable_value_labels", "original_variable_types", "file_label"):
        assert getattr(now, note) == getattr(was, note)
    assert set(after.smokes) == {1, 2}
    assert before.day.dropna().min() < after.day[4] < before.day.dropna().max()
    assert before.seen.min() < after.seen[5] < before.seen.max()


@pytest.mark.parametrize(("kind", "code"), [("dta", "a"), ("sav", 9)])
def test_a_missing_code_that_is_not_filled_stays(command, kind, code):
    command(f"impute {HAVEN}/survey.{kind} -o out.{kind} --columns weight {QUICK}")
    after, _ = getattr(pyreadstat, f"read_{kind}")(f"out.{kind}", user_missing=True)
    assert after.smokes[6] == code and pd.isna(after.smokes[7])


def test_labels_are_the_values_in_other_formats(command):
    command(f"impute {HAVEN}/survey.sav -o out.csv {QUICK}")
    assert set(pd.read_csv("out.csv").smokes) == {"no", "yes"}
    command(f"impute {HAVEN}/survey.sav -o out.dta {QUICK}")
    assert set(pd.read_stata("out.dta").smokes) == {"no", "yes"}


@pytest.mark.parametrize("name", ["survey.xpt", "survey.sas7bdat"])
def test_sas_is_read_but_not_written(command, name):
    assert command(f"impute {HAVEN / name} -o out.parquet {QUICK}").summary["n_filled"] == 5
    assert pd.read_parquet("out.parquet").day[0] > dt.date(2024, 1, 1)
    assert "name a .csv" in command(f"impute {HAVEN / name} -o {name}", status=2).err


def make_workbook():
    book = openpyxl.Workbook()
    book.active.title, book.active["A1"] = "About", "Only a remark"
    sheet = book.create_sheet("Data")
    sheet["B1"], sheet["B1"].font = "A title", openpyxl.styles.Font(bold=True)
    sheet.append([])
    sheet.append([None, "share", "day", "code", "word", "twice"])
    for k in range(30):
        row = [None, k / 100, dt.datetime(2024, 1, 1 + k), str(10 + k % 3), "=a\nb", f"=B{k + 4}*2"]
        sheet.append(row)
        sheet.cell(k + 4, 2).number_format, sheet.cell(k + 4, 5).data_type = "0%", "s"
    sheet["B6"] = sheet["C7"] = sheet["D8"] = sheet["E9"] = None
    sheet["B10"], sheet["B36"] = "NA", "Source: a survey"
    book.create_sheet("Sums")["A1"] = "=SUM(Data!B4:B33)"
    book.save("in.xlsx")


def test_a_workbook_changes_only_in_its_gaps(command):
    make_workbook()
    result = command(f"impute in.xlsx -o out.xlsx --highlight --indicators {QUICK}")
    assert result.summary["n_filled"] == 5 and "Formulas that have no value" in result.err
    before, after = map(openpyxl.load_workbook, ["in.xlsx", "out.xlsx"])
    changed = {
        cell.coordinate
        for sheet in before
        for row in sheet
        for cell in row
        if cell.value != after[sheet.title][cell.coordinate].value
    }
    sheet = after["Data"]
    assert changed == {"B6", "C7", "D8", "E9", "B10"}
    assert {c.coordinate for row in sheet for c in row if c.fill.fill_type} == changed
    assert sheet["B1"].font.bold and sheet["B6"].number_format == "0%"
    assert sheet["B6"].value == round(sheet["B6"].value, 2)
    assert isinstance(sheet["C7"].value, dt.datetime) and sheet["D8"].value in ("10", "11", "12")
    assert (sheet["E9"].value, sheet["E9"].data_type) == ("=a\nb", "s")
    assert (sheet["G3"].value, sheet["G6"].value) == ("missingindicator_share", 1)


def test_text_and_long_numbers_stay_as_they_are_in_a_new_workbook(command):
    Path("in.csv").write_text("=x,n\n=1+1,9007199254740993\n,9007199254740995\n=1+1,\n")
    command(f"impute in.csv -o out.xlsx {QUICK}")
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert {cell.data_type for cell in sheet["A"]} == {"s"}
    assert sheet["B2"].value == "9007199254740993"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("in.xlsx --sheet Dat -o out.csv", "no sheet 'Dat', only 'About', 'Data', 'Sums'"),
        ("penguins.csv --sheet Data -o out.csv", "needs a workbook"),
        ("penguins.csv --highlight -o out.csv", "needs an Excel output"),
        ("odd.csv -o out.dta", "Stata cannot hold"),
        ("odd.csv -o out.rds", "name a .csv"),
        ("odd.csv -o out.xlsx.gz", "name a .csv"),
        ("broken.dta -o out.csv", "Cannot read broken.dta as Stata"),
        ("broken.xlsx -o out.csv", "not an Excel workbook"),
    ],
)
def test_refusals_name_their_cause(command, line, message):
    make_workbook()
    for name in ("odd.csv", "broken.dta", "broken.xlsx"):
        Path(name).write_text("a b,c\n1,2\n,3\n")
    assert message in command(f"impute {line}", status=2).err
    assert not list(Path().glob("out*"))


@pytest.mark.parametrize(("module", "name"), [("python_calamine", "xlsx"), ("pyreadstat", "sav")])
def test_without_the_extra_the_message_names_it(command, monkeypatch, module, name):
    monkeypatch.setitem(sys.modules, module, None)
    Path(f"a.{name}").write_text("")
    assert "gpuimpute[formats]" in command(f"impute a.{name} -o b.csv", status=2).err


WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "dta": pyreadstat.write_dta,
    "sav": pyreadstat.write_sav,
}


@pytest.mark.parametrize("target", WRITERS)
@pytest.mark.parametrize("source", WRITERS)
def test_rows_out_equal_rows_in(command, source, target):
    rng = np.random.default_rng([len(source), *map(ord, source + target)])
    n = rng.integers(3, 80)
    frame = pd.DataFrame({"x": rng.normal(size=n).round(3), "t": rng.choice(["a,b", "é", 'q"'], n)})
    frame = frame.mask(rng.random(frame.shape) < 0.2).assign(row=np.arange(n))
    WRITERS[source](frame, f"in.{source}")
    command(f"impute in.{source} -o out.{target} --memory 20KB {QUICK}")
    found = read_table(f"out.{target}").to_pandas()
    assert found.notna().all().all() and ((found == frame) | frame.isna()).all().all()


def test_every_part_of_a_folder_is_read_or_named(command):
    table = pd.read_csv("penguins.csv")
    for folder in ("in/year=2024", "in/year=2025", "elsewhere"):
        Path(folder).mkdir(parents=True)
    table[:100].assign(sex=np.nan).to_parquet("in/year=2024/a.parquet")
    table[100:200].to_parquet("in/year=2025/000000_0")
    table[200:].to_parquet("elsewhere/a.parquet")
    Path("in/year=2023").symlink_to(Path("elsewhere").resolve())
    Path("in/notes.txt").write_text("not a part")
    for output in ("out.parquet", "out"):
        assert "notes.txt" in command(f"impute in -o {output} --strict {QUICK}").err
        assert len(pd.read_parquet(output).dropna()) == 344
    Path("in/year=2025/loop").symlink_to(Path("in").resolve())
    assert "read twice" in command("impute in -o again.parquet", status=2).err


def test_resume_writes_a_mask_that_is_missing(command):
    Path("in").mkdir()
    for name in "ab":
        pd.read_csv("penguins.csv").to_parquet(f"in/{name}.parquet")
    line = f"impute in -o out --mask mask --resume {QUICK}"
    command(line)
    Path("mask/b.parquet").unlink()
    assert command(line).summary["n_files_skipped"] == 1
    assert len(pd.read_parquet("mask")) == 2 * 344


@pytest.mark.parametrize(
    "cells",
    [
        ["9007199254740993.0", "9007199254740995"],
        ["0.12345678901234567890123", "1.5"],
        ["1" * 30 + "." + "2" * 20, "-3.25"],
    ],
)
def test_numbers_that_a_float_would_round_reach_parquet_whole(command, cells):
    Path("in.csv").write_text("n,x\n" + "".join(f"{cell},1\n" for cell in cells) + ",2\n")
    command(f"impute in.csv -o out.parquet {QUICK}")
    found = pq.read_table("out.parquet")["n"]
    assert found[:2].to_pylist() == list(map(Decimal, cells)) and not found.null_count
    command(f"impute in.csv -o out.csv --strict {QUICK}")


def test_floats_that_are_printed_in_full_stay_floats(tmp_path):
    (tmp_path / "in.csv").write_text("a,b\n0.10000000000000001,1.000000000000000056e-01\n1,2\n")
    assert read_table(tmp_path / "in.csv").schema.types == [pa.float64()] * 2

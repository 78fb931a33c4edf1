"""A workbook is patched: its filled cells change, and all its other bytes stay."""

import datetime as dt
import re
import shutil
import zipfile
from pathlib import Path

import pandas as pd
import pytest

from gpuimpute.io.formats import read_table

pytest.importorskip("python_calamine")
openpyxl, xlsxwriter = pytest.importorskip("openpyxl"), pytest.importorskip("xlsxwriter")
QUICK = "--method rough --seed 0 --json -q"
SHEET = "xl/worksheets/sheet1.xml"
SMALL = [["a", "b"], [1.5, 2], [2.5, None], [3.5, 4]]
LIBREOFFICE = Path(__file__).with_name("libreoffice")


def parts(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def save(rows, cells=(), merged=(), rewrite=lambda xml: xml):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for name, value in dict(cells).items():
        book.active[name] = value
    for area in merged:
        book.active.merge_cells(area)
    book.save("plain.xlsx")
    with zipfile.ZipFile("in.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts("plain.xlsx").items():
            archive.writestr(name, rewrite(content) if name == SHEET else content)


def changed_cells(before="in.xlsx", after="out.xlsx"):
    """By openpyxl's reading. Its cells are taken from its dict, as a sheet may be vast."""
    old, new = (
        {c.coordinate: c.value for c in openpyxl.load_workbook(path).worksheets[0]._cells.values()}
        for path in (before, after)
    )
    return {name: new.get(name) for name in {*old, *new} if old.get(name) != new.get(name)}


def save_report(path="in.xlsx", **options):
    """A table with a totals row, a column of formulas, a chart, a text box and a comment."""
    with xlsxwriter.Workbook(path, options) as book:
        sheet, chart = book.add_worksheet("Data"), book.add_chart({"type": "line"})
        formats = {"day": "yyyy-mm-dd", "start": "hh:mm", "took": "[h]:mm"}
        names = ["plot", "mass", *formats, "twice"]
        columns = [{"header": name} for name in names]
        columns[0]["total_string"], columns[1]["total_function"] = "All", "sum"
        sheet.add_table("A1:F7", {"columns": columns, "total_row": True})
        for k in range(1, 6):
            times = dt.date(2024, 1, 2 * k), dt.time(2 * k), dt.timedelta(hours=10 * k)
            sheet.write_formula(k, 5, f"=B{k + 1}*2", None, 0 if k == 3 else 20 * k)
            if k != 3:
                sheet.write_row(k, 0, ["north" if k > 1 else "south", 10 * k])
                for j, (code, time) in enumerate(zip(formats.values(), times, strict=True), 2):
                    sheet.write_datetime(k, j, time, book.add_format({"num_format": code}))
        chart.add_series({"values": "=Data!$B$2:$B$6"})
        sheet.insert_chart("A10", chart, {"x_scale": 0.7})
        sheet.insert_textbox("H2", "Weighed by hand")
        sheet.write_comment("B1", "grams")
        sheet.set_column("A:F", 11)
        book.add_worksheet("Sums").write_dynamic_array_formula("A1:A5", "=SORT(Data!B2:B6)")


REPORT_FILLS = {
    "A4": "north",
    "B4": 30,
    "C4": dt.datetime(2024, 1, 6),
    "D4": dt.time(6),
    "E4": dt.timedelta(hours=30),
}


@pytest.mark.parametrize("maker", ["XlsxWriter", "XlsxWriter with dates from 1904", "LibreOffice"])
def test_every_other_byte_of_a_workbook_stays(command, maker):
    if maker == "LibreOffice":
        shutil.copy(LIBREOFFICE / "report.xlsx", "in.xlsx")
    else:
        save_report(date_1904="1904" in maker)
    said = command(f"impute in.xlsx -o out.xlsx --strict {QUICK}").err
    assert changed_cells() == REPORT_FILLS and "row(s) 7" in said and "recalculat" in said
    before, after = parts("in.xlsx"), parts("out.xlsx")
    assert list(before) == list(after) and b'fullCalcOnLoad="1"' in after["xl/workbook.xml"]
    assert {name for name in before if before[name] != after[name]} <= {SHEET, "xl/workbook.xml"}
    filled = re.compile(rb'<c r="[A-E]4"[^>]*?(/>|>.*?</c>)')
    assert filled.sub(b"", before[SHEET]) == filled.sub(b"", after[SHEET])


@pytest.mark.parametrize("suffix", ["xls", "ods"])
def test_other_spreadsheets_are_read(command, suffix):
    command(f"impute {LIBREOFFICE}/report.{suffix} -o out.xlsx {QUICK}")
    found = openpyxl.load_workbook("out.xlsx").active
    assert {
        name: found[name].value for name in ("A4", "C4", "D4", "E4")
    }.items() <= REPORT_FILLS.items()


def with_prefix(xml):
    return re.sub(rb"<(/?)(?=\w)", rb"<\1x:", xml).replace(b"xmlns=", b"xmlns:x=")


@pytest.mark.parametrize(
    "rewrite",
    [
        with_prefix,
        lambda xml: re.sub(rb' r="\w+"', b"", xml),
        lambda xml: re.sub(rb'<c (r="\w+") ([^>/]+)', rb"<c \2 \1", xml).replace(b'"', b"'"),
        lambda xml: re.sub(rb"><(?=/?(c|row)\b)", b">\n  <", xml),
    ],
    ids=["prefixes", "no references", "attributes in another order", "indented"],
)
def test_the_xml_may_be_written_in_any_way(command, rewrite):
    save(SMALL, rewrite=rewrite)
    command(f"impute in.xlsx -o out.xlsx {QUICK}")
    assert changed_cells() == {"B3": 3}
    assert parts("out.xlsx")["xl/workbook.xml"] == parts("in.xlsx")["xl/workbook.xml"]


def test_the_17th_digit_survives_in_a_new_workbook(command):
    pd.DataFrame({"x": [0.1 + 0.2, None], "t": ["a\x01_x0041_", None], "k": 1}).to_parquet(
        "in.parquet"
    )
    command(f"impute in.parquet -o out.xlsx {QUICK}")
    assert openpyxl.load_workbook("out.xlsx").active["A2"].value == 0.1 + 0.2
    assert read_table("out.xlsx")["t"][1].as_py() == "a\x01_x0041_"


def test_a_merged_label_holds_for_its_rows_and_a_merged_gap_stays(command):
    rows = [["plot", "mass", "n"], ["p", 1, 1], [None, None, 2], ["q", 3, 3], [None, 5, None]]
    save(rows, merged=["A2:A3", "A4:A5", "B5:C5"])
    summary = command(f"impute in.xlsx -o out.xlsx {QUICK}").summary
    assert changed_cells() == {"B3": 3} and (summary["n_filled"], summary["n_left"]) == (1, 1)
    command(f"impute in.xlsx -o out.csv {QUICK}")
    assert pd.read_csv("out.csv")["plot"].tolist() == list("ppqq")


@pytest.mark.parametrize("element", [b"", rb'<row r="\1"/>'])
def test_a_row_with_only_a_merged_label_is_a_row(command, element):
    rows = [["plot", "mass"], ["p", 1], [], ["q", 3], []]
    empty_rows = re.compile(rb'<row r="([35])".*?</row>')
    save(rows, merged=["A2:A3", "A4:A5"], rewrite=lambda xml: empty_rows.sub(element, xml))
    command(f"impute in.xlsx -o out.xlsx {QUICK}")
    assert pd.read_excel("out.xlsx", engine="openpyxl").mass.tolist() == [1, 2, 3, 2]


@pytest.mark.parametrize(
    ("cells", "named"),
    [
        ({"A500": 7}, "A500"),
        ({"XFD1048576": "x"}, "XFD1048576"),
        ({"XFD1": "x"}, "XFD1"),
        ({"C3": "check this"}, "C3"),
        ({"D1": "Mean", "E1": 2.5}, "D1, E1"),
        ({"A5": "Total"}, "row(s) 5"),
        ({"A5": "=SUM(A2:A4)", "B5": 6}, "row(s) 5"),
        ({"A5": "Total", "B5": 6, "A7": "Source: us"}, "Source: us"),
    ],
    ids=str,
)
def test_what_lies_around_the_table_is_named_and_never_filled(command, cells, named):
    save(SMALL, cells)
    result = command(f"impute in.xlsx -o out.xlsx --strict {QUICK}")
    assert changed_cells() == {"B3": 3} and named in result.err and len(result.err) < 1000


@pytest.mark.parametrize(
    "rows",
    [
        [*SMALL[:3], [], [], [], [], SMALL[3]],
        [["a", None, "b"], [1.5, None, 2], [2.5], [3.5, None, 4]],
        [["A title"], [], *([None, *row] for row in SMALL)],
    ],
    ids=["blank rows", "a blank column", "a title and a margin"],
)
def test_blank_space_does_not_cut_the_table(command, rows):
    save(rows)
    command(f"impute in.xlsx -o out.xlsx {QUICK}")
    assert list(changed_cells().values()) == [3]


def test_errors_and_codes_are_gaps_but_a_formula_is_never_overwritten(command):
    days = [dt.date(2024, 1, 1), -99, dt.date(2024, 1, 3)]

    def as_excel_saves(xml):
        xml = re.sub(rb'<c r="B3"[^>]*>', b'<c r="B3" s="1">', xml)
        return re.sub(rb'<c r="C3">.*?</c>', b'<c r="C3" t="e"><f>NA()</f><v>#N/A</v></c>', xml)

    save(
        [["a", "day", "c"], *zip([1, "#N/A", 3], days, [1, "=NA()", 3], strict=True)],
        rewrite=as_excel_saves,
    )
    summary = command(f"impute in.xlsx -o out.xlsx --na=-99 --na #N/A {QUICK}").summary
    assert changed_cells() == {"A3": 2, "B3": dt.datetime(2024, 1, 2)} and summary["n_left"] == 1


def test_flags_do_not_overwrite_a_remark(command):
    save(SMALL, {"C3": "check this"})
    command(f"impute in.xlsx -o out.xlsx --indicators {QUICK}")
    assert changed_cells() == {"B3": 3, "D1": "missingindicator_b", "D2": 0, "D3": 1, "D4": 0}


def test_the_type_of_a_workbook_follows_its_suffix(command):
    save(SMALL)
    command(f"impute in.xlsx -o out.xlsm {QUICK}")
    assert b"macroEnabled" in parts("out.xlsm")["[Content_Types].xml"]
    with zipfile.ZipFile("out.xlsm", "a") as archive:
        archive.writestr("xl/vbaProject.bin", b"")
    assert "macros" in command(f"impute out.xlsm -o back.xlsx {QUICK}").err
    assert parts("back.xlsx").keys() == parts("in.xlsx").keys()
    assert b"macroEnabled" not in parts("back.xlsx")["[Content_Types].xml"]


def test_what_a_sheet_cannot_hold_is_refused_before_the_fit(command, monkeypatch):
    monkeypatch.setattr("gpuimpute.jobs.files.fit_input", None)
    pd.DataFrame({"a": ["x" * 40_000, None]}).to_parquet("long.parquet")
    pd.DataFrame({"a": [[1], None]}).to_parquet("lists.parquet")
    assert "40,000 characters" in command("impute long.parquet -o o.xlsx", status=2).err
    assert "cannot hold" in command("impute lists.parquet -o o.xlsx", status=2).err


def test_a_workbook_that_expands_too_far_is_refused(command, monkeypatch):
    monkeypatch.setattr("gpuimpute.io.limits.ALWAYS_ALLOWED_BYTES", 2**20)
    save(SMALL, rewrite=lambda xml: xml + b" " * 2**24)
    assert "500 times its size" in command("impute in.xlsx -o out.csv", status=2).err


def test_decimal_commas_that_were_pasted_as_text_stand_beside_real_numbers(command):
    save([["a", "b"], ["1.001,5", 1.125], [None, None], ["1.003,9", 3.375]], {"C1": "c", "C3": 1})
    command(f"impute in.xlsx -o out.xlsx {QUICK}")
    assert {"A3": "1.002,7", "B3": 2.25}.items() <= changed_cells().items()

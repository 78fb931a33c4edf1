"""CSV files under rules, with odd ends, and past the limits."""

import bz2
import gzip
from pathlib import Path

import pandas as pd
import pytest

from gpuimpute.io import limits

QUICK = "--method rough --seed 0 --json -q"


def fill(command, text, rules="", flags=""):
    Path("in.csv").write_text(text)
    Path("rules.toml").write_text(rules)
    result = command(f"impute in.csv -o out.csv --rules rules.toml --save-model m {flags} {QUICK}")
    command(f"apply m in.csv -o again.csv {flags} -q")
    assert Path("again.csv").read_text() == Path("out.csv").read_text()
    return Path("out.csv").read_text(), result.summary


def column(cells):
    return "k;v\n" + "".join(f"{k};{cell}\n" for k, cell in enumerate(cells))


@pytest.mark.parametrize("name", ["v", '"*"'])
@pytest.mark.parametrize(
    ("low", "high", "middle"),
    [
        ("1,5", "3,9", "2,7"),
        ("$1,000.50", "$3,000.10", "$2,000.30"),
        ("10%", "20%", "15%"),
        ("18.10.2024", "22.10.2024", "20.10.2024"),
        ("2024-01-01T10:00+02:00", "2024-01-01T10:02+02:00", "2024-01-01T10:01+02:00"),
    ],
)
def test_a_kept_word_leaves_its_column_a_quantity(command, name, low, high, middle):
    text, _ = fill(command, column([low, "never", "", high]), f'{name} = {{keep = ["never"]}}')
    assert text == column([low, "never", middle, high])


@pytest.mark.parametrize("level", ["1", "1.0", "'1'"])
def test_a_condition_matches_a_level_however_either_is_spelled(command, level):
    rules = f'b = {{type = "category"}}\nx = {{only_if = "b == {level}"}}'
    text, summary = fill(command, "b,x\n1.0,5\n1.0,\n2.0,\n", rules)
    assert text == "b,x\n1.0,5\n1.0,5\n2.0,\n" and not summary["warnings"]


@pytest.mark.parametrize(
    ("pattern", "low", "high", "middle"),
    [
        ("%H%M", "830.0", "1030.0", "930.0"),
        ("%H%M", "830", "1030", "930"),
        ("%H%M", "0830", "1030", "0930"),
        ("%-d/%-m/%Y", "1/2/2024", "5/2/2024", "3/2/2024"),
        (
            "%d.%m.%Y %H:%M%z",
            "01.02.2024 10:00+0200",
            "01.02.2024 12:00+0200",
            "01.02.2024 11:00+0200",
        ),
    ],
)
def test_a_format_rule_spells_a_fill_like_its_column(command, pattern, low, high, middle):
    text, _ = fill(command, column([low, "", high]), f'v = {{format = "{pattern}"}}')
    assert text == column([low, middle, high])


def test_a_fill_that_would_be_read_as_a_gap_is_not_written_or_counted(command):
    text, summary = fill(command, column(["4", "", "6", "5"]), "v = {missing = [5, 77]}")
    assert text == column(["4", "", "6", "5"]) and (summary["n_filled"], summary["n_left"]) == (
        0,
        2,
    )
    assert "The rules name 77, which no cell of 'v' holds." in summary["warnings"]


@pytest.mark.parametrize("test", ["q != {}", "{} != q", "q not in [-1, {}]"])
@pytest.mark.parametrize("code", [9, -9, -0.5])
def test_a_code_of_either_sign_that_no_cell_holds_is_named(command, test, code):
    _, summary = fill(command, "q,v\n-1,4\n2,\n2,6\n", f'v = {{only_if = "{test.format(code)}"}}')
    assert f"The rules name {code}, which no cell of 'q' holds." in summary["warnings"]


@pytest.mark.parametrize("memory", ["", "--memory 2KB"])
@pytest.mark.parametrize("tail", [",,\n" * 70, '"","",""\r\n', "Source: us,,\n" + ",,\n" * 30])
def test_empty_last_rows_are_copied_and_a_last_ticket_is_filled(command, tail, memory):
    rows = "ticket,a,b\n" + "#1,1,2\n" * 40
    Path("in.csv").write_text(f"{rows}#4,,\n{tail}")
    summary = command(f"impute in.csv -o out.csv {memory} {QUICK}").summary
    assert Path("out.csv").read_bytes().decode() == f"{rows}#4,1,2\n{tail}"
    assert summary["n_rows"] == 41


@pytest.mark.parametrize("codec", ["utf-16-be", "utf-16-le", "utf-32-be"])
def test_the_byte_order_is_kept(command, codec):
    Path("in.csv").write_bytes("\ufeffa,b\n1,é\n2,\n".encode(codec))
    command(f"impute in.csv -o out.csv --encoding {codec[:6]} {QUICK}")
    assert Path("out.csv").read_bytes() == "\ufeffa,b\n1,é\n2,é\n".encode(codec)


def test_the_advice_for_a_row_of_units_works(command):
    text = "mass,size\nkg,cm\n1,2\n,4\n3,6\n"
    Path("in.csv").write_text(text)
    assert "--header-rows 2" in command("impute in.csv -o out.csv", status=2).err
    command(f"impute in.csv -o out.csv --header-rows 2 --indicators {QUICK}")
    expected = "mass,size,missingindicator_mass\nkg,cm,\n1,2,0\n2,4,1\n3,6,0\n"
    assert Path("out.csv").read_text() == expected


def test_durations_pass_between_formats_as_durations(command):
    took = pd.to_timedelta(["27:15:00", None, "-00:00:01.5"])
    pd.DataFrame({"took": took, "k": 1}).to_parquet("in.parquet")
    for source, target in (("in.parquet", "a.csv"), ("a.csv", "b.xlsx"), ("b.xlsx", "c.parquet")):
        command(f"impute {source} -o {target} {QUICK}")
    assert pd.read_parquet("c.parquet").took[[0, 2]].tolist() == took[[0, 2]].tolist()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"a,b\n" + b"1" * 200_000, "has a line of over"),
        ("a.csv.gz", gzip.compress(b"1," * 2**22), "unpack it first"),
        ("a.dta.bz2", bz2.compress(bytes(2**22)), "unpack it first"),
    ],
    ids=["line", "gzip", "bzip2"],
)
def test_a_file_past_a_limit_is_refused(command, monkeypatch, name, content, message):
    monkeypatch.setattr(limits, "MAX_LINE_BYTES", 100_000)
    monkeypatch.setattr(limits, "ALWAYS_ALLOWED_BYTES", 2**20)
    Path(name).write_bytes(content)
    assert message in command(f"impute {name} -o out.csv", status=2).err


@pytest.mark.parametrize(
    ("code", "cells", "middle"),
    [
        ("9999", ["$10", "$9,999", "$30"], "$20"),
        ('"9999-12-31"', ["18.10.2024", "31.12.9999", "20.10.2024"], "19.10.2024"),
    ],
)
def test_a_missing_code_is_replaced_however_the_file_spells_it(command, code, cells, middle):
    text, summary = fill(command, column(cells), f"v = {{missing = [{code}]}}")
    assert text == column([cells[0], middle, cells[2]]) and summary["n_filled"] == 1


def test_a_totals_row_is_copied(command):
    assert fill(command, "k,a,b\nx,1,2\nx,,2\nx,3,2\nTotal,,6\n")[0].endswith(
        "x,2,2\nx,3,2\nTotal,,6\n"
    )

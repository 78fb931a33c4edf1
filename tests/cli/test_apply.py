"""``gpuimpute apply``: new rows through a stored model."""

from pathlib import Path

import pandas as pd
import pytest

import gpuimpute as gi

HEADER = "species,island,bill_length_mm,bill_depth_mm,flipper_length_mm,body_mass_g,sex\n"


@pytest.fixture
def apply(command):
    command("impute penguins.csv -o filled.csv --method proximity --seed 0 --save-model m")

    def apply(text, flags="", status=0):
        Path("new.csv").write_text(text)
        return command(f"apply m new.csv -o out.csv -q {flags}", status=status)

    return apply


def test_a_rows_fill_does_not_depend_on_its_batch(apply):
    rows = ["Gentoo,Biscoe,,15,220,,\n", "Adelie,Dream,39,,,3700,\n", ",,47.25,18.125,200,3900,\n"]
    apply(HEADER + "".join(rows))
    together = Path("out.csv").read_text().splitlines()[1:]
    for row, expected in zip(rows, together, strict=True):
        apply(HEADER + row)
        assert Path("out.csv").read_text().splitlines()[1] == expected
    assert 4500 < int(together[0].split(",")[5]) < 6000


def test_columns_match_by_name_and_novelties_are_reported(apply):
    names = ["note", *reversed(HEADER.strip().split(","))]
    result = apply(",".join(names) + "\nhello,,9999,220,15,47,Atlantis,Gentoo\n", "--json")
    row = pd.read_csv("out.csv").iloc[0]
    assert (row["note"], row["island"], row["sex"] in ("male", "female")) == (
        "hello",
        "Atlantis",
        1,
    )
    assert result.column("island")["unseen"] == ["Atlantis"]
    assert result.column("body_mass_g")["n_outside"] == 1
    assert result.column("note")["passed_through"] == "unknown"


def test_an_absent_column_and_a_stray_word_are_named(apply):
    assert "'island'" in apply("species\nAdelie\n", status=2).err
    error = apply(HEADER + "Adelie,Dream,long,,,3700,\n", status=2).err
    assert all(part in error for part in ("'bill_length_mm'", "row 1", "'long'"))


def test_a_model_fitted_in_python_reads_each_column_as_it_was_fitted(command):
    frame = pd.DataFrame(
        {
            "code": ["7", "7", "x"],
            "flag": [True, True, False],
            "day": pd.to_datetime(["2024-01-01", "2024-01-02", "2024-01-03"]),
            "size": [1.0, 1.25, 2.0],
        }
    )
    gi.RoughImputer().fit(frame).save("m")
    Path("new.csv").write_text("code,flag,day,size\n,,,\n7,false,,3\n")
    command("apply m new.csv -o out.csv")
    lines = Path("out.csv").read_text().splitlines()
    assert lines[1:] == ["7,true,2024-01-02,1.25", "7,false,2024-01-02,3"]


def test_a_model_fitted_on_an_array_matches_by_position(command):
    gi.RoughImputer().fit([[1.0, 1.0], [2.0, 2.0]]).save("m")
    Path("new.csv").write_text("a,b\n4,\n,4\n")
    command("apply m new.csv -o out.csv")
    assert Path("out.csv").read_text() == "a,b\n4,1.5\n1.5,4\n"


def test_a_column_that_the_model_ignores_may_hold_anything(command):
    gi.RoughImputer().fit(pd.DataFrame({"a": [1, 3]})).save("m")
    Path("new.csv").write_text("a,b\n,1\n1,2\n1,oops\n")
    command("apply m new.csv -o out.csv")
    assert Path("out.csv").read_text() == "a,b\n2,1\n1,2\n1,oops\n"


def test_a_foreign_model_is_refused(command):
    Path("m").write_bytes(b"not a model")
    assert command("apply m penguins.csv -o out.csv -q", status=2).err.count("\n") == 1
    assert "is also MODEL" in command("apply m penguins.csv -o m", status=2).err


@pytest.fixture
def heavier(apply):
    """The penguins, after their scales were changed from grams to ounces."""
    table = pd.read_csv("penguins.csv")
    return table.assign(body_mass_g=table["body_mass_g"] // 28).to_csv(index=False)


def test_without_a_check_the_errors_are_labelled_as_those_of_the_fit(apply, heavier):
    result = apply(heavier)
    assert "fit's error" in result.out and "pass --check" in result.out
    assert "'body_mass_g' (up to 100%) lie outside" in result.err
    summary = apply(heavier, "--json --strict").summary
    assert (summary["errors_from"], summary["holds"]) == ("fit", None)


def test_a_check_shows_both_errors_and_equals_that_of_python(apply, heavier):
    result = apply(heavier, "--check --json --memory 64KB")
    expected = gi.load("m").check(pd.read_csv("new.csv")).loc["body_mass_g"]
    for key in ("error", "fitted_error", "baseline_error", "holds"):
        assert result.column("body_mass_g")[key] == expected[key]
    assert result.summary["holds"] is False and "no longer holds" in result.summary["warnings"][0]
    assert "no longer holds for: body_mass_g" in apply(heavier, "--report page.html").out
    assert "no longer holds" in Path("page.html").read_text()


def test_a_check_names_a_column_that_arrived_empty(apply):
    new = pd.read_csv("penguins.csv").assign(body_mass_g=None).to_csv(index=False)
    assert "too few cells could be hidden: body_mass_g." in apply(new, "--check").out


def test_a_strict_run_fails_before_writing_only_if_the_model_is_stale(apply, heavier):
    error = apply(heavier, "--check --strict --mask mask.csv --report page.html", status=2).err
    assert "'body_mass_g'" in error and "Nothing was written" in error
    assert not any(Path(name).exists() for name in ("out.csv", "mask.csv", "page.html"))
    assert "The model holds" in apply(Path("penguins.csv").read_text(), "--check --strict").out
    assert "could not be checked" in apply(HEADER + "Adelie,,39,,,3700,\n", "--check").out

"""Mistakes in the command line itself."""

import pytest


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("impute penguins.csv", "-o"),
        ("impute penguins.csv -o out.csv --seed x", "--seed"),
        ("impute penguins.csv -o out.csv --seed", "--seed"),
        ("impute penguins.csv more.csv -o out.csv", "more.csv"),
        ("apply model penguins.csv -o out.csv --trees 1", "'gpuimpute apply --help'"),
        ("evaluate penguins.csv", "--target"),
        ("fill penguins.csv", "fill"),
        ("--bogus", "--bogus"),
    ],
)
def test_a_usage_error_gets_one_line(command, line, message):
    result = command(line, status=2)
    assert result.err.startswith("error: ") and result.err.count("\n") == 1
    assert message in result.err and not result.out


@pytest.mark.parametrize("line", ["", "-h", "impute --help"])
def test_help_is_not_an_error(command, line):
    assert command(line).out.startswith("Usage: gpuimpute")

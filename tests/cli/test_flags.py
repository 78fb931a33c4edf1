"""A flag is declared once, and a mode is given only the flags that it takes."""

import inspect
import pickle
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated

import pytest
import typer

import gpuimpute as gi
from gpuimpute.cli.flags import as_flag, given, named_columns, subcommand
from gpuimpute.cli.options import Roles
from gpuimpute.imputation.imputers import METHODS
from gpuimpute.io.options import ReadOptions
from gpuimpute.jobs.streaming import GapsRemainError
from gpuimpute.settings import Setting, mentioned_as

BELOW_THE_COMMAND = [
    path
    for folder in ("io", "jobs", "storage")
    for path in (Path(gi.__file__).parent / folder).rglob("*.py")
    if path.name != "cluster.py"
]


@dataclass(frozen=True)
class Toy:
    group: Annotated[list[str] | None, Setting("COL", "Repeats.")] = None
    look_ahead: Annotated[bool, Setting(None, "Is on unless it is turned off.")] = True
    no_flag: int = 3


def run_toy(line):
    calls = []

    def usual(toy: Toy):
        calls.append(toy)

    def other(draws: Annotated[int | None, Setting("M", "Chooses this mode.")] = None):
        calls.append(draws)

    app = typer.Typer()
    app.command()(subcommand(usual, draws=other))
    app(args=line.split(), standalone_mode=False)
    return calls[0]


def test_a_field_is_a_flag_and_arrives_in_its_group():
    toy = run_toy("--group a --group b --no-look-ahead")
    assert given(toy) == {"group": ["a", "b"], "look_ahead": False}
    assert named_columns(toy) == {"group": ["a", "b"]}
    assert run_toy("") == Toy()


@pytest.mark.parametrize("flag", ["--group a", "--no-look-ahead"])
def test_a_mode_refuses_the_flags_that_it_does_not_take(flag):
    assert run_toy("--draws 2") == 2
    with pytest.raises(gi.InputError, match=f"{flag.split()[0]} cannot be combined with --draws"):
        run_toy(f"--draws 2 {flag}")


@pytest.mark.parametrize("flag", ["--method rough", "--indicators"])
def test_draws_refuses_what_is_for_single_fills(command, flag):
    error = command(f"impute penguins.csv -o out.csv --draws 2 {flag}", status=2).err
    assert f"{flag.split()[0]} cannot be combined with --draws" in error


def test_whatever_is_passed_on_is_taken_by_every_method_and_by_draws():
    for taker in (*METHODS.values(), gi.multiple_impute):
        assert {field.name for field in fields(Roles)} <= set(inspect.signature(taker).parameters)


def test_lower_layers_spell_no_flag_and_mention_only_real_ones(command):
    text = "".join(path.read_text() for path in BELOW_THE_COMMAND)
    assert re.findall(r"--[a-z]+", text) == []
    offered = set(
        re.findall(
            r"--(?:no-)?([a-z-]+)", command("impute --help").out + command("apply --help").out
        )
    )
    mentioned = {name.replace("_", "-") for name in re.findall(r"mention\(.(\w+)['\"]", text)}
    assert "skip-rows" in mentioned
    assert mentioned <= offered


def test_a_setting_is_named_as_its_user_types_it():
    with pytest.raises(gi.InputError, match=r"^date_format takes"):
        ReadOptions(date_format="dd/mm")
    assert as_flag("na", ["-99", "no answer"]) == "--na -99 --na 'no answer'"
    from_a_worker = pickle.loads(pickle.dumps(GapsRemainError(["a"], "out.csv")))
    with mentioned_as(as_flag):
        assert str(from_a_worker).startswith("--strict: gaps remain in 'a'")

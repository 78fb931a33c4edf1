"""Build a subcommand from functions whose parameters are flags, or dataclasses of flags."""

from __future__ import annotations

import inspect
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from typer import Option

from gpuimpute.errors import InputError
from gpuimpute.settings import Setting

Mode = Callable[..., None]


def as_flag(name: str, value: object = None) -> str:
    """Spell a setting for the shell. Several values repeat the flag, and False is ``--no-``."""
    flag = name.replace("_", "-")
    if value is None or isinstance(value, bool):
        return f"--no-{flag}" if value is False else f"--{flag}"
    values = value if isinstance(value, list | tuple) else [value]
    return " ".join(f"--{flag} {shlex.quote(str(one))}" for one in values)


def subcommand(usual: Mode, **modes: Mode) -> Mode:
    """A function for Typer that has the flags of all the modes, and runs one of them.

    A mode runs in place of `usual` when the flag that it is named after is given. It can only be
    given flags that it takes: any other is refused.
    """
    offered = {flag.name: flag for mode in (usual, *modes.values()) for flag in _flags(mode)}

    def run(**values: Any) -> None:
        changed = [name for name, value in values.items() if value != offered[name].default]
        chosen = next((name for name in modes if name in changed), None)
        mode = modes[chosen] if chosen else usual
        taken = {flag.name for flag in _flags(mode)}
        for name in changed:
            if name not in taken:
                relation = "cannot be combined with" if chosen else "needs"
                others = as_flag(chosen) if chosen else " or ".join(map(as_flag, modes))
                raise InputError(f"{as_flag(name)} {relation} {others}.")
        mode(**_arguments(mode, values))

    run.__name__, run.__doc__ = usual.__name__, usual.__doc__
    run.__annotations__ = {name: flag.annotation for name, flag in offered.items()}
    run.__signature__ = inspect.Signature(list(offered.values()))  # type: ignore[attr-defined]
    return run


def given(group: Any) -> dict[str, Any]:
    """The fields of a dataclass of flags that differ from their defaults."""
    values = {field.name: (getattr(group, field.name), field.default) for field in fields(group)}
    return {name: value for name, (value, default) in values.items() if value != default}


def named_columns(group: Any) -> dict[str, Sequence[str]]:
    """The columns that each of a group's ``COL`` flags names."""
    hints = get_type_hints(type(group), include_extras=True)
    return {
        name: [value] if isinstance(value, str) else value
        for name, value in given(group).items()
        if get_args(hints[name])[1].metavar == "COL"
    }


def _declared(owner: Callable[..., Any]) -> Iterator[tuple[str, Any, Any]]:
    """The name, annotation and default of each parameter that is a flag or a group of them."""
    hints = get_type_hints(owner, include_extras=True)
    for name, parameter in inspect.signature(owner).parameters.items():
        if get_origin(hints[name]) is Annotated or is_dataclass(hints[name]):
            yield name, hints[name], parameter.default


def _flags(owner: Callable[..., Any]) -> Iterator[inspect.Parameter]:
    for name, hint, default in _declared(owner):
        if isinstance(hint, type):
            yield from _flags(hint)
            continue
        kind, note = get_args(hint)
        if default is True:  # offered as its opposite, such as --no-header
            name, default = f"no_{name}", False
        if isinstance(note, Setting):
            note = Option(as_flag(name), metavar=note.metavar, help=note.help, min=note.least)
        yield inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, note]
        )


def _arguments(owner: Callable[..., Any], values: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {}
    for name, hint, default in _declared(owner):
        if isinstance(hint, type):
            arguments[name] = hint(**_arguments(hint, values))
        else:
            arguments[name] = not values[f"no_{name}"] if default is True else values[name]
    return arguments

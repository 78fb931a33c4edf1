"""How a layer below the command declares a setting, and names one in a message."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

# Takes a setting's name, and a value or None.
Spelling = Callable[[str, object], str]


@dataclass(frozen=True)
class Setting:
    """In the annotation of a field of options, this has the command offer the field as a flag."""

    metavar: str | None
    help: str
    least: int | None = None


def _as_keyword(name: str, value: object) -> str:
    return name if value is None else f"{name}={value!r}"


_spelling: ContextVar[Spelling] = ContextVar("spelling", default=_as_keyword)


def mention(name: str, value: object = None) -> str:
    """A setting as the user would type it: ``skip_rows=2``, or a flag within the command."""
    return _spelling.get()(name, value)


@contextmanager
def mentioned_as(spelling: Spelling) -> Iterator[None]:
    """Have `mention` use another spelling."""
    token = _spelling.set(spelling)
    try:
        yield
    finally:
        _spelling.reset(token)

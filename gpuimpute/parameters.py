"""Checks of the settings that users pass. An error names the setting and its value."""

import functools
import inspect
import math
from collections.abc import Callable, Collection, Iterable
from numbers import Integral, Real
from typing import Any, ParamSpec, TypeVar

from gpuimpute.errors import InputError, UnknownOptionError

_P = ParamSpec("_P")
_R = TypeVar("_R")


def check_count(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    if isinstance(value, bool) or not (isinstance(value, Integral) and least <= int(value) <= most):
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise InputError(f"{name}={value!r} must be a whole number {bounds}")
    return int(value)


def check_choice(name: str, value: Any, *choices: Any) -> Any:
    if value not in choices:
        raise InputError(f"{name}={value!r} is not one of {', '.join(map(repr, choices))}")
    return value


def check_range(name: str, value: Any, low: float, high: float) -> None:
    if not isinstance(value, Real) or not low <= float(value) <= high:
        raise InputError(f"{name}={value!r} must be a number from {low:g} to {high:g}")


def check_options(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    """Refuse ``**options`` here, where Python's own error would name an internal class."""
    if unknown := sorted(set(given).difference(known)):
        raise UnknownOptionError(f"{owner} has no option {unknown[0]!r}; it has {', '.join(known)}")


def checking_options(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Have a public function refuse an unknown keyword as `check_options` does."""
    known = inspect.signature(function).parameters

    @functools.wraps(function)
    def checked(*arguments: _P.args, **options: _P.kwargs) -> _R:
        check_options(function.__name__, options, known)
        return function(*arguments, **options)

    return checked

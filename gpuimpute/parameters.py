"""Checks of the settings that users pass. An error names the setting and its value."""

import functools
import inspect
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ParamSpec, TypeVar, dataclass_transform

from gpuimpute.errors import InputError, UnknownOptionError

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Class = TypeVar("_Class", bound=type)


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


@dataclass_transform(eq_default=False)
def with_constructor(kind: _Class) -> _Class:
    """Give a class the constructor of a dataclass, which stores its arguments unchanged.

    The parameters are the class's annotated attributes and those of its decorated bases. The class
    does not become a dataclass, because Dask would then copy and hash it without its fitted state.
    """
    annotations = inspect.get_annotations(kind)
    defaults = {name: vars(kind)[name] for name in annotations if name in vars(kind)}
    namespace = {"__annotations__": annotations, "__module__": kind.__module__, **defaults}
    inherited = getattr(kind, "_parameters", object)
    parameters: Any = dataclass(type(kind.__name__, (inherited,), namespace))
    kind._parameters, kind.__init__ = parameters, parameters.__init__  # type: ignore[attr-defined,misc]
    return kind


def checking_options(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Have a public function refuse an unknown keyword as `check_options` does."""
    known = inspect.signature(function).parameters

    @functools.wraps(function)
    def checked(*arguments: _P.args, **options: _P.kwargs) -> _R:
        check_options(function.__name__, options, known)
        return function(*arguments, **options)

    return checked

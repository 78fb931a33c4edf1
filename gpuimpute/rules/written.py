"""Read rules as people write them: a dict, or a TOML file that holds one.

Each key has a reader in `_READERS`, which refuses a value of the wrong sort and returns the value
in JSON's types. Whether a rule suits its column is checked later, in `validation.py`.
"""

from __future__ import annotations

import datetime
import math
import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd

from gpuimpute.errors import InputError
from gpuimpute.io import access
from gpuimpute.table.base import portable

RulesLike = Mapping[Any, Mapping[str, Any]] | str | os.PathLike[str] | None
Written = dict[Any, dict[str, Any]]

EVERY = "*"
OBSERVED = "observed"
MAX_FILE_BYTES = 2**20
MAX_CODES, MAX_DECIMALS = 1000, 12
_SHORTEST_PERIOD = 1e-100  # Angles are rounded to a share of their period, which must not overflow.
_FARTHEST = 1e300  # stands for an infinite bound, which JSON cannot hold


def read_rules(rules: RulesLike) -> Written:
    """Return rules in JSON's types, refusing an unknown key or a value of the wrong sort."""
    given: Any = _load(os.fspath(rules)) if isinstance(rules, str | os.PathLike) else rules
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InputError(
            "rules must be a dict such as {'age': {'min': 18}}, or the path of a TOML file"
        )
    written: Written = {}
    for name, keys in given.items():
        if not isinstance(keys, Mapping):
            raise InputError(f"the rule for {name!r} must be a table of keys, such as {{min = 0}}")
        written[name] = {}
        for key, value in keys.items():
            if key not in _READERS:
                dotted = "; in TOML, quote a name that has a dot" * isinstance(value, Mapping)
                raise InputError(
                    f"the rule for {name!r} has the unknown key {key!r}{suggest(key, _READERS)}; "
                    f"the keys are {', '.join(_READERS)}{dotted}"
                )
            if value is not None:
                with naming(name, key, value):
                    written[name][key] = _READERS[key](value)
    return written


def suggest(wrong: Any, known: Collection[Any]) -> str:
    """A hint at the known name that is closest to a misspelt one, or nothing."""
    close = get_close_matches(str(wrong), [str(name) for name in known], 1)
    return f" (is it {close[0]!r}?)" if close else ""


@contextmanager
def naming(name: Any, key: str, value: Any) -> Iterator[None]:
    """Put the rule in front of an error about it."""
    try:
        yield
    except InputError as error:
        shown = repr(value) if len(repr(value)) <= 80 else f"{repr(value)[:77]}..."
        raise InputError(f"the rule {key} = {shown} for {name!r} is refused: {error}") from error


def _load(url: str) -> Any:
    with access.open_bytes(url) as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"the rules file {url} is larger than {MAX_FILE_BYTES >> 20} MB")
    try:
        return tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"the rules file {url} is not UTF-8; save it as that") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"the rules file {url} is not valid TOML: {error}") from error


def _scalar(value: Any) -> Any:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if not isinstance(value, str | int | float | np.generic | datetime.timedelta):
        raise InputError("it must be a number, text or a date")
    if isinstance(value, int) and abs(value) > _FARTHEST:
        raise InputError("the number is too large")
    return portable(value)


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set | range | np.ndarray) else [value]


def _codes(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Collection) and len(value) > MAX_CODES:
        raise InputError(f"it lists more than {MAX_CODES:,} values")
    # None and NaN are gaps already.
    return tuple(_scalar(code) for code in _items(value) if code is not None and code == code)


def _names(value: Any) -> tuple[Any, ...]:
    return tuple(_items(value))


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise InputError("it must be a formula in quotes")
    return value


def _bound(value: Any) -> float | str:
    if isinstance(value, float) and math.isinf(value):
        return math.copysign(_FARTHEST, value)
    if isinstance(value := _scalar(value), bool) or value == "nan":
        raise InputError("it must be a number, a date or a formula")
    return value if isinstance(value, str) else float(value)


def _number(value: Any) -> float:
    if isinstance(value := _scalar(value), str | bool):
        raise InputError("it must be a finite number")
    return float(value)


def _flag(value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError("it must be true or false")
    return bool(value)


def _choice(*options: str) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        if not isinstance(value, str) or value not in options:
            raise InputError(f"it must be one of {', '.join(map(repr, options))}")
        return value

    return read


def _period(value: Any) -> float:
    if not _SHORTEST_PERIOD <= (period := _number(value)) <= 1 / _SHORTEST_PERIOD:
        raise InputError("it must be a positive number, such as 360")
    return period


def _set_name(value: Any) -> str:
    if not (isinstance(value, str) and value):
        raise InputError("it must be a name in quotes, the same for every column of the set")
    return value


def _length_of_time(value: Any) -> float | str:
    if isinstance(value, datetime.timedelta | np.timedelta64):
        value = str(pd.Timedelta(value))
    length = in_seconds(value) if isinstance(value, str) else _number(value)
    if not length >= 0:
        raise InputError("it must not be negative")
    return value if isinstance(value, str) else length


def in_seconds(duration: str) -> float:
    """The length of a duration that is written as pandas reads it, such as "6h" or "2 days"."""
    try:
        if not re.search("[A-Za-z:]", duration):  # pandas would take a bare number for nanoseconds
            raise ValueError
        return float(pd.Timedelta(duration) / pd.Timedelta(1, "s"))
    except (ValueError, OverflowError) as error:
        raise InputError(
            "it must be a number, or a duration such as '30min', '6h' or '2 days'"
        ) from error


def _format(value: Any) -> str:
    if not (isinstance(value, str) and len(value) < 100 and re.search("%[A-Za-z]", value)):
        raise InputError("it must be in strftime's codes, such as '%Y%m%d'")
    return value


def _decimals(value: Any) -> int:
    if type(value) is not int or not 0 <= value <= MAX_DECIMALS:
        raise InputError(f"it must be a whole number from 0 to {MAX_DECIMALS}")
    return value


_READERS: dict[str, Callable[[Any], Any]] = {
    "missing": _codes,
    "keep": _codes,
    "only_if": _text,
    "min": _bound,
    "max": _bound,
    "below": _bound,
    "above": _bound,
    "equals": _text,
    "type": _choice("category", "integer", "number"),
    "format": _format,
    "decimals": _decimals,
    "fill": _flag,
    "predictors": _names,
    "shift": _number,
    "period": _period,
    "monotone": _choice("increasing", "decreasing"),
    "estimate": _choice("mean", "median"),
    "one_of": _set_name,
    "max_gap": _length_of_time,
}
KEYS = tuple(_READERS)

"""The names under which classes are stored, in model files and in pickles alike.

A stored item is its tag, the version of its fields, and the fields. So a class can be renamed or
moved freely. To change its fields, raise its version and give it a static method
``upgrade(version, fields)`` that turns the fields of an earlier version into today's.
"""

from __future__ import annotations

import copyreg
import dataclasses
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

from gpuimpute.errors import InputError

_Class = TypeVar("_Class", bound=type)
Fields = dict[str, Any]


class Tag(NamedTuple):
    name: str
    version: int


_TAGS: dict[type, Tag] = {}
_CLASSES: dict[str, type] = {}


def stored(name: str, version: int = 1) -> Callable[[_Class], _Class]:
    """Let a dataclass or an estimator be stored under `name`, which must never change."""

    def register(kind: _Class) -> _Class:
        _TAGS[kind], _CLASSES[name] = Tag(name, version), kind
        # Only its own module can register a class from elsewhere, so pickle must import that.
        if kind.__module__.startswith("gpuimpute."):
            copyreg.pickle(kind, _reduce)
        return kind

    return register


def tag_of(item: object) -> Tag:
    """The tag of exactly this class: a subclass has code of its own."""
    if type(item) not in _TAGS:
        raise InputError(f"a {type(item).__name__} has code of its own; store it with pickle")
    return _TAGS[type(item)]


def class_of(name: str) -> type:
    """The class of a tag. A class registers when its module loads, so this may import modules."""
    if name not in _CLASSES:  # The engines bring every stage, and spare a worker scikit-learn.
        import_module("gpuimpute.imputation.engines")
    if name not in _CLASSES:
        import_module("gpuimpute.uncertainty.engine")
    if name not in _CLASSES:
        package = import_module("gpuimpute")
        for public in package.__all__:
            getattr(package, public)
    if name not in _CLASSES:
        raise InputError(f"{name!r} is not known; import what defines it, or upgrade gpuimpute")
    return _CLASSES[name]


def fields_of(item: Any) -> Fields:
    if dataclasses.is_dataclass(item):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return dict(vars(item))


def upgraded(kind: Any, version: int, fields: Fields) -> Fields:
    """Turn the fields that were stored at `version` into those of today's class."""
    if version > _TAGS[kind].version:
        raise InputError(f"{_TAGS[kind].name!r} was stored by a later release; upgrade gpuimpute")
    return fields if version == _TAGS[kind].version else dict(kind.upgrade(version, fields))


def rebuild(name: str, version: int, fields: Fields) -> Any:
    """Make an item from its stored form. Pickles name this function, so it must stay here."""
    kind: Any = class_of(name)
    fields = upgraded(kind, version, fields)
    if dataclasses.is_dataclass(kind):
        return kind(**fields)  # type: ignore[operator]
    item = kind.__new__(kind)
    vars(item).update(fields)
    return item


def _reduce(item: Any) -> tuple[Any, ...]:
    return rebuild, (*_TAGS[type(item)], fields_of(item))

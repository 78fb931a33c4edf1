"""Between nests of stored classes, and JSON's types with a list of plain arrays."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from gpuimpute.table import Schema
from gpuimpute.tags import class_of, fields_of, rebuild, tag_of


class Packer:
    """Collects the arrays of what it packs. An array that is shared is kept once."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self._numbers: dict[int, int] = {}

    def pack(self, item: Any) -> Any:
        if isinstance(item, np.ndarray):
            if self._numbers.setdefault(id(item), len(self.arrays)) == len(self.arrays):
                self.arrays.append(item)
            return {"array": self._numbers[id(item)]}
        if isinstance(item, Schema):
            return {"schema": item.to_dict()}
        if isinstance(item, pd.Series):
            return {"series": self.pack(item.to_numpy()), "name": item.name}
        if isinstance(item, pd.DataFrame):
            columns = {
                k: c.to_numpy() if c.dtype.kind in "fi" else c.tolist() for k, c in item.items()
            }
            return {"frame": self._pack_each(columns)}
        if dataclasses.is_dataclass(item):
            name, version = tag_of(item)
            return {"tag": name, "version": version, "fields": self._pack_each(fields_of(item))}
        if isinstance(item, list | tuple):
            return [self.pack(part) for part in item]
        return item.item() if isinstance(item, np.generic) else item

    def _pack_each(self, items: dict[str, Any]) -> dict[str, Any]:
        return {name: self.pack(item) for name, item in items.items()}


def unpack(item: Any, arrays: list[np.ndarray]) -> Any:
    """Undo `Packer.pack`. Lists come back as tuples, and only stored dataclasses are built."""
    if isinstance(item, list):
        return tuple(unpack(part, arrays) for part in item)
    if not isinstance(item, dict):
        return item
    if "array" in item:
        return arrays[item["array"]]
    if "schema" in item:
        return Schema.from_dict(item["schema"])
    if "series" in item:
        return pd.Series(unpack(item["series"], arrays), name=item["name"])
    if "frame" in item:
        return pd.DataFrame({name: unpack(part, arrays) for name, part in item["frame"].items()})
    if not dataclasses.is_dataclass(class_of(item["tag"])):
        raise ValueError(f"{item['tag']!r} cannot be part of a model")
    fields = {name: unpack(part, arrays) for name, part in item["fields"].items()}
    return rebuild(item["tag"], item["version"], fields)

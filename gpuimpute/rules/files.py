"""What rules mean for the reading of a file, before any table exists."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpuimpute.io.options import ReadOptions
from gpuimpute.rules.view import as_number
from gpuimpute.rules.written import EVERY, Written


def keys_for(rules: Written, name: str) -> dict[str, Any]:
    """A column's own keys over those of "*". A code that it keeps is not missing in it."""
    own, every = rules.get(name, {}), dict(rules.get(EVERY, {}))
    if "missing" in every:
        every["missing"] = [code for code in every["missing"] if code not in own.get("keep", ())]
    return every | own


def reads_as_text(keys: Mapping[str, Any]) -> bool:
    """Whether the rule, and not the file's reader, is to say what the column's cells mean."""
    words = any(np.isnan(as_number(code)) for code in keys.get("keep", ()))
    return bool(words or keys.get("format") or keys.get("type") == "category")


def reading_under(options: ReadOptions, rules: Written) -> ReadOptions:
    """In a CSV file, a column's `missing` replaces the usual markers, and `keep` is never one."""
    markers, texts = {}, []
    for name in map(str, rules):
        keys = keys_for(rules, name)
        if "missing" in keys or "keep" in keys:
            kept = set(map(str, keys.get("keep", ())))
            listed = map(str, keys.get("missing", options.markers()))
            markers[name] = tuple(marker for marker in listed if marker not in kept)
        if name != EVERY and reads_as_text(keys):
            texts.append(name)
    return replace(options, own_markers=markers, texts=texts)

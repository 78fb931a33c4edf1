"""One column's rule, as a model stores it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from gpuimpute.rules.formula import Formula, constant, parse, single
from gpuimpute.rules.written import KEYS, OBSERVED, in_seconds, naming
from gpuimpute.tags import Fields, stored

BOUNDS = ("min", "max", "below", "above")
LOWER_BOUNDS, STRICT_BOUNDS = ("min", "above"), ("below", "above")
FORMULAS = ("only_if", "equals", *BOUNDS)
_SET_VALUES = (*BOUNDS, "equals", "decimals", "period", "monotone")
# A bound that looks like a date, a clock time or a duration is one, and not a formula.
_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:.+Z-]+)?|\d\d?:\d\d(:[\d.]+)?|\d+ days?( [\d:.]+)?")


@stored("column rule", version=2)
@dataclass(frozen=True)
class ColumnRule:
    """The keys that hold for the column at `position`, and what the fitted rows added.

    Attributes
    ----------
    parts : tuple of (str, int)
        The names in its formulas, each with the position of its column.
    predictors : tuple of int or None
        Positions too.
    extremes : (float, float)
        The observed range, in the column's own counts.
    share_of_ones : float
        For a member of a `one_of` set, the share of its observed cells that are 1.
    """

    name: Any
    position: int
    missing: tuple[Any, ...] | None = None
    keep: tuple[Any, ...] = ()
    only_if: str | None = None
    min: float | str | None = None
    max: float | str | None = None
    below: float | str | None = None
    above: float | str | None = None
    equals: str | None = None
    type: str | None = None
    format: str | None = None
    decimals: int | None = None
    fill: bool = True
    predictors: tuple[int, ...] | None = None
    shift: float = 0.0
    parts: tuple[tuple[str, int], ...] = ()
    extremes: tuple[float, float] = (0.0, 0.0)
    period: float | None = None
    monotone: str | None = None
    estimate: str | None = None
    one_of: str | None = None
    max_gap: float | str | None = None
    share_of_ones: float = 0.0

    @staticmethod
    def upgrade(version: int, stored: Fields) -> Fields:
        """Version 1 had no kinds of column, which the defaults say."""
        return stored

    @cached_property
    def formulas(self) -> dict[str, Formula]:
        """The parsed formula of each key that has one. A limit of "observed" has none."""
        found, names = {}, dict(self.parts)
        for key, value in self.given(FORMULAS):
            if value == OBSERVED and key in ("below", "above"):
                continue
            with naming(self.name, key, value):
                if value in names:
                    found[key] = single(value)
                elif isinstance(value, str) and not _TIME.fullmatch(value):
                    found[key] = parse(value)
                else:
                    found[key] = constant(value)
        return found

    @property
    def is_censored(self) -> bool:
        return self.below is not None or self.above is not None

    @property
    def is_bounded(self) -> bool:
        return any(self.given(BOUNDS))

    @property
    def sets_values(self) -> bool:
        """Whether the value of a fill may be the rule's doing."""
        return bool(self.shift) or any(self.given(_SET_VALUES))

    @property
    def direction(self) -> float:
        """The sign that makes a `monotone` column rise."""
        return -1.0 if self.monotone == "decreasing" else 1.0

    @property
    def longest_gap(self) -> float:
        """`max_gap` in the units in which times are compared, which are seconds for dates."""
        assert self.max_gap is not None
        return in_seconds(self.max_gap) if isinstance(self.max_gap, str) else self.max_gap

    def given(self, keys: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        """Those of `keys` that the rule has, each with its value."""
        return ((key, value) for key in keys if (value := getattr(self, key)) is not None)

    def written(self) -> dict[str, Any]:
        """The keys that differ from their defaults."""
        keys = (key for key in fields(self) if key.name in KEYS)
        return {k.name: value for k in keys if (value := getattr(self, k.name)) != k.default}

    def observed_limit(self, key: str) -> float:
        """What "observed" means for "below" or "above": the least or the greatest value."""
        least, greatest = self.extremes
        return greatest if key == "above" else least

    def describe(self, key: str) -> str:
        """Name one key of the rule, for a message."""
        value = getattr(self, key)
        shown = f"{value:.15g}" if isinstance(value, float) else repr(value)
        return f"the rule {key} = {shown} for {self.name!r}"

"""What a check reports, and what is done with each kind of finding.

To add a check, write a function that yields a `Finding` for each column, call it in `checks.py`,
and list its kind below if it is to warn or if its rule is doubtful.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

# These kinds harm the fills of every column, so an ordinary run always warns of them.
HARM_ANY_FILL = ("code", "wild value", "stand-in")
# These harm only the column's own fills, so a run warns when that column is filled.
HARM_OWN_FILL = (
    "does not apply",
    "identifier",
    "time as number",
    "notes",
    "angle",
    "one-hot set",
    "running total",
)
WARNED_OF = HARM_ANY_FILL + HARM_OWN_FILL
# Only someone who knows the data can confirm these kinds, so their rules are offered, not drafted.
DOUBTFUL = (
    "possible code",
    "possible stand-in",
    "possible order",
    "possible category",
    "missing by design",
    "total of answers",
    "possible running total",
    "mostly zero",
    "long outage",
)
_MOST_LISTED = 5


@dataclass(frozen=True)
class Finding:
    """Something odd, with its evidence and the rule that answers it.

    Attributes
    ----------
    column : hashable
        The column that `message` speaks of.
    rule : dict
        The keys of a rule. It is empty if an option answers the finding, or if nothing does.
    others : tuple
        The other columns that have the same cause, and get the same rule.
    """

    column: Any
    kind: str
    message: str
    rule: dict[str, Any] = field(default_factory=dict)
    others: tuple[Any, ...] = ()

    @property
    def columns(self) -> tuple[Any, ...]:
        return (self.column, *self.others)

    @property
    def full_message(self) -> str:
        """The message, followed by the other columns that it holds for."""
        if not self.others:
            return self.message
        count = f"{len(self.others):,} more columns: " if len(self.others) > _MOST_LISTED else ""
        text = f"{self.message} The same holds for {count}{listed(self.others)}"
        return text if text.endswith("...") else f"{text}."

    def as_dict(self) -> dict[str, Any]:
        """The finding as a row of `Inspection.findings`, or as an entry of the JSON summary."""
        return {
            "column": self.column,
            "kind": self.kind,
            "message": self.full_message,
            "rule": self.rule,
            "columns": list(self.columns),
        }

    def __str__(self) -> str:
        rule = f" Rule: {', '.join(toml_lines(self.rule))}" if self.rule else ""
        return f"{self.column!r}: {self.full_message}{rule}"


def merge_causes(findings: Iterable[Finding]) -> list[Finding]:
    """Make one finding of those that have the same kind and rule, as they share their cause."""
    merged: dict[object, Finding] = {}
    for number, finding in enumerate(findings):
        cause = (finding.kind, *toml_lines(finding.rule)) if finding.rule else number
        if cause in merged:
            first = merged[cause]
            merged[cause] = replace(first, others=first.others + finding.columns)
        else:
            merged[cause] = finding
    return list(merged.values())


def toml_lines(rule: dict[str, Any]) -> list[str]:
    return [f"{key} = {toml_value(value)}" for key, value in rule.items()]


def toml_value(value: Any) -> str:
    """JSON spells a value as TOML does, except that it leaves the control character DEL bare."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def listed(values: Iterable[Any]) -> str:
    """The first few of `values`, for a message."""
    shown = [repr(value) for value in values]
    ending = ", ..." if len(shown) > _MOST_LISTED else ""
    return ", ".join(shown[:_MOST_LISTED]) + ending

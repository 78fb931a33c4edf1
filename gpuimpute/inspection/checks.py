"""Run the checks: all of them for `inspect`, and the quick and sure ones for an ordinary run."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import pandas as pd

from gpuimpute.errors import InputError
from gpuimpute.inspection.absence import absences
from gpuimpute.inspection.meanings import odd_meanings
from gpuimpute.inspection.relations import relations
from gpuimpute.inspection.sample import Finding, Sampled, take_sample
from gpuimpute.inspection.series import keys
from gpuimpute.inspection.values import odd_values
from gpuimpute.parameters import checking_options
from gpuimpute.rules.formula import parse
from gpuimpute.rules.rule import ColumnRule
from gpuimpute.rules.ruleset import Rules
from gpuimpute.settings import mention
from gpuimpute.table import Column, Schema, Table, TableLike, as_table

# The kinds that an ordinary run warns of: those that spoil any fill, and those that spoil the
# column's own.
_FOR_ALL = ("code", "wild value", "stand-in")
_FOR_FILLED = ("does not apply", "identifier", "time as number", "notes")
WARNED_OF = _FOR_ALL + _FOR_FILLED
# The rules of these kinds are more often wrong than right, so they are offered and not applied.
DOUBTFUL = ("possible code", "possible stand-in", "possible order", "missing by design")
_NOT_QUANTITIES = ("identifier", "row number", "time as number", "stray word")
MOST_ROWS, _MOST_CELLS = 50_000, 2_000_000
_QUICK_ROWS, _QUICK_CELLS = 4000, 100_000
_MOST_LINES = 5


@dataclass(frozen=True)
class Inspection:
    """What `inspect` returns.

    Attributes
    ----------
    findings : DataFrame
        A row for each: its `column`, `kind`, `message` and `rule`.
    rules : dict
        The rules of the findings that are not doubtful, for ``rules=``. Read them before use.
    n_rows : int
        The rows that were looked at.
    """

    found: tuple[Finding, ...]
    n_rows: int

    @property
    def findings(self) -> pd.DataFrame:
        return pd.DataFrame(map(vars, self.found), columns=["column", "kind", "message", "rule"])

    @property
    def rules(self) -> dict[Any, dict[str, Any]]:
        rules: dict[Any, dict[str, Any]] = {}
        for finding in self.found:
            if finding.rule and finding.kind not in DOUBTFUL:
                rules.setdefault(finding.column, {}).update(finding.rule)
        return rules

    def to_toml(self) -> str:
        """The rules as a file to edit, each below its evidence. Doubtful ones are commented out."""
        lines = [
            "# Drafted by gpuimpute inspect. Keep the rules that are true, and delete the rest."
        ]
        for name in dict.fromkeys(finding.column for finding in self.found):
            lines += ["", f"[{_toml_key(name)}]"]
            for finding in (each for each in self.found if each.column == name):
                lines.append(
                    f"# {json.dumps(finding.message, ensure_ascii=False)[1:-1]}".replace("\x7f", "")
                )
                lines += [
                    "# " * (finding.kind in DOUBTFUL) + line for line in toml_lines(finding.rule)
                ]
        return "\n".join(lines) + "\n"

    def __repr__(self) -> str:
        lines = [describe(finding) for finding in self.found]
        return "\n".join(lines) or f"Nothing odd was found in {self.n_rows:,} rows."


def toml_lines(rule: dict[str, Any]) -> list[str]:
    return [f"{key} = {_toml(value)}" for key, value in rule.items()]


def _toml(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _toml_key(name: Any) -> str:
    return str(name) if re.fullmatch(r"[\w-]+", str(name), re.ASCII) else _toml(str(name))


def describe(finding: Finding) -> str:
    rule = f" Rule: {', '.join(toml_lines(finding.rule))}" if finding.rule else ""
    return f"{finding.column!r}: {finding.message}{rule}"


@checking_options
def inspect(X: TableLike) -> Inspection:
    """Say what is odd about a table, each finding with its evidence and the rule that answers it.

    Parameters
    ----------
    X : table
        At most 50,000 random rows of it are looked at, and fewer if it is wide.

    Returns
    -------
    Inspection
        It has `findings`, `rules` and `to_toml()`.

    Examples
    --------
    >>> import gpuimpute as gi, pandas as pd
    >>> gi.inspect(pd.DataFrame({"age": [34, 51, -99, 27, 63, -99]})).rules
    {'age': {'missing': [-99]}}
    """
    table = as_table(X)
    if not (table.n_rows and table.n_columns):
        raise InputError(f"the table has {table.n_rows} rows and {table.n_columns} columns")
    columns = take_sample(table, MOST_ROWS, _MOST_CELLS)
    found = [finding for column in columns for finding in odd_values(column)]
    columns = _without_codes(columns, found)
    found += [finding for column in columns for finding in odd_meanings(column)]
    labels = {f.column for f in found if f.kind in _NOT_QUANTITIES}
    found += absences(columns)
    found += relations([column for column in columns if column.name not in labels])
    found += keys(columns)
    places = {column.name: column.position for column in columns}
    found = sorted(_without_circles(found), key=lambda finding: places[finding.column])
    return Inspection(tuple(found), len(columns[0].values) if columns else table.n_rows)


def _without_codes(columns: list[Sampled], found: list[Finding]) -> list[Sampled]:
    """The codes would hide from the other checks what the real values are like."""
    codes = {f.column: f.rule["missing"] for f in found if f.kind in _FOR_ALL}

    def cleaned(column: Sampled) -> Sampled:
        ends = np.concatenate([column.tally[0][:20], column.tally[0][-20:]])
        odd = [value for value in ends if column.value(value) in codes[column.name]]
        return replace(column, values=np.where(np.isin(column.values, odd), np.nan, column.values))

    return [cleaned(column) if column.name in codes else column for column in columns]


def _without_circles(found: list[Finding]) -> Iterator[Finding]:
    needs: dict[str, set[str]] = {}
    for finding in found:
        formulas = (finding.rule.get(key) for key in ("only_if", "equals", "min", "max"))
        parts = {name for text in formulas if text for name in parse(text).used}
        tried = needs | {str(finding.column): needs.get(str(finding.column), set()) | parts}
        try:
            TopologicalSorter(tried if parts else {}).prepare()
        except CycleError:
            continue
        needs = tried if parts else needs
        yield finding


def spoilers(view: Table, schema: Schema, rules: Rules, filled: Collection[int]) -> list[str]:
    """What would spoil the fills of `view`, and is not answered by its rules or its columns' types.

    `filled` holds the columns of the matrix that are to be filled.
    """
    modelled = {column.position: (j, column) for j, column in enumerate(schema.modelled)}
    ruled = {rule.position: rule for rule in rules.columns}
    with np.errstate(all="ignore"):
        columns = [
            c for c in take_sample(view, _QUICK_ROWS, _QUICK_CELLS) if c.position in modelled
        ]
        found = [f for column in columns for f in odd_values(column) if f.kind in _FOR_ALL]
        gappy = [c for c in columns if c.n_gaps and modelled[c.position][0] in filled]
        found += [f for column in gappy for f in odd_meanings(column) if f.kind in _FOR_FILLED]
        names = {column.name for column in gappy}
        found += [f for f in absences(columns) if f.kind in _FOR_FILLED and f.column in names]
    places = {column.name: column.position for column in columns}
    return [
        describe(finding)
        for finding in found
        if not _is_answered(finding, modelled[at := places[finding.column]][1], ruled.get(at))
    ]


def _is_answered(finding: Finding, column: Column, rule: ColumnRule | None) -> bool:
    """Whether the user has said what the column means, in this respect."""
    about_type = finding.kind in ("identifier", "time as number")
    if column.levels and (about_type or finding.kind == "wild value"):
        return True
    keys = {*finding.rule, *["type"] * about_type} - {"fill"}
    return rule is not None and (rule.is_censored or not keys.isdisjoint(rule.written()))


def warning_of(lines: Sequence[str]) -> str:
    more = [f"And {len(lines) - _MOST_LINES:,} more."] * (len(lines) > _MOST_LINES)
    lead = (
        "These may spoil the fills. No rule was applied: pass the true ones in "
        f"{mention('rules')}, which inspect can draft."
    )
    return "\n".join([lead, *lines[:_MOST_LINES], *more])

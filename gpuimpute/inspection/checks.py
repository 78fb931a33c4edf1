"""Run the checks: all of them for `inspect`, and the quick and sure ones for an ordinary run."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

import numpy as np

from gpuimpute.errors import InputError
from gpuimpute.inspection.absence import absences
from gpuimpute.inspection.categories import unordered_codes
from gpuimpute.inspection.codes import missing_codes
from gpuimpute.inspection.finding import (
    DOUBTFUL,
    HARM_ANY_FILL,
    HARM_OWN_FILL,
    Finding,
    merge_causes,
)
from gpuimpute.inspection.formulas import formulas
from gpuimpute.inspection.kinds import (
    SortedRows,
    angles,
    mostly_zero,
    one_hot_sets,
    running_totals,
    series_kinds,
)
from gpuimpute.inspection.meanings import odd_meanings
from gpuimpute.inspection.orders import orders
from gpuimpute.inspection.result import Inspection
from gpuimpute.inspection.sample import SampledColumn, sample_rows, take_sample
from gpuimpute.inspection.series import propose_keys
from gpuimpute.inspection.values import odd_values
from gpuimpute.parameters import checking_options
from gpuimpute.rules.formula import parse
from gpuimpute.rules.rule import ColumnRule
from gpuimpute.rules.ruleset import Rules
from gpuimpute.settings import mention
from gpuimpute.table import Column, Schema, Table, TableLike, as_table
from gpuimpute.table.keys import KeyColumns

_NOT_QUANTITIES = ("identifier", "row number", "time as number", "stray word")
# A larger sample finds rarer things. An ordinary run takes a small one, as every fit pays for it.
MOST_ROWS, _MOST_CELLS = 50_000, 2_000_000
_QUICK_ROWS, _QUICK_CELLS = 4000, 100_000
_MOST_LINES = 5  # of a warning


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
    sample = sample_rows(table, MOST_ROWS, _MOST_CELLS)
    columns = take_sample(sample, MOST_ROWS, _MOST_CELLS)
    with np.errstate(all="ignore"):
        found = _all_findings(sample, columns)
    positions = {column.name: column.position for column in columns}
    found = sorted(_without_circles(found), key=lambda finding: positions.get(finding.column, -1))
    n_rows = len(columns[0].values) if columns else table.n_rows
    return Inspection(tuple(merge_causes(found)), n_rows)


def _all_findings(sample: Table, columns: list[SampledColumn]) -> list[Finding]:
    found = _value_findings(columns)
    columns = _without_codes(columns, found)
    found += [finding for column in columns for finding in odd_meanings(column)]

    not_quantities = {finding.column for finding in found if finding.kind in _NOT_QUANTITIES}
    quantities = [column for column in columns if column.name not in not_quantities]
    # An angle or a member of a set can have no bounds and no formula.
    with_kind = [*angles(quantities), *one_hot_sets(quantities)]
    found += with_kind
    names_with_kind = {finding.column for finding in with_kind}
    quantities = [column for column in quantities if column.name not in names_with_kind]
    found += unordered_codes(quantities)
    derived = list(formulas(quantities))
    found += derived
    # A total of answers is low because of its items' gaps, and does not cause them.
    totals = {finding.column for finding in derived if finding.kind == "total of answers"}
    found += absences([column for column in columns if column.name not in totals])
    # A column with a formula needs no bounds, and would only repeat those of its parts.
    derived_names = {finding.column for finding in derived}
    found += orders([column for column in quantities if column.name not in derived_names])
    found += mostly_zero([column for column in quantities if column.name not in derived_names])
    if proposed := propose_keys(sample, columns):
        found += [*proposed.findings(), *series_kinds(columns, proposed)]
    return found


def _value_findings(columns: list[SampledColumn]) -> list[Finding]:
    """The values that stand for gaps. A column gets one such finding, and a code comes first."""
    found = list(missing_codes(columns))
    coded = {finding.column for finding in found}
    for column in columns:
        if column.name not in coded:
            found += odd_values(column)
    return found


def _without_codes(columns: list[SampledColumn], found: list[Finding]) -> list[SampledColumn]:
    """Turn the codes into gaps, or they would hide what the real values are like."""
    codes = {each.column: each.rule["missing"] for each in found if each.kind in HARM_ANY_FILL}
    return [c.without(codes[c.name]) if c.name in codes else c for c in columns]


def _without_circles(found: list[Finding]) -> Iterator[Finding]:
    """Leave out each finding whose rule would make a column depend on itself, doubtful first."""
    depends_on: dict[str, set[str]] = {}
    for finding in sorted(found, key=lambda each: each.kind in DOUBTFUL):
        texts = (finding.rule.get(key) for key in ("only_if", "equals", "min", "max"))
        parts = {name for text in texts if text for name in parse(text).used}
        if parts:
            name = str(finding.column)
            extended = depends_on | {name: depends_on.get(name, set()) | parts}
            try:
                TopologicalSorter(extended).prepare()
            except CycleError:
                continue
            depends_on = extended
        yield finding


def unanswered_findings(
    view: Table,
    schema: Schema,
    rules: Rules,
    filled: Collection[int],
    key_columns: KeyColumns | None,
) -> list[str]:
    """Describe what would harm the fills of `view`, unless its rules or its types answer it.

    `filled` holds the columns of the encoded matrix that are to be filled.
    """
    modelled = {column.position: column for column in schema.modelled}
    filled_positions = {schema.modelled[j].position for j in filled}
    with np.errstate(all="ignore"):
        view = sample_rows(view, _QUICK_ROWS, _QUICK_CELLS)
        sample = take_sample(view, _QUICK_ROWS, _QUICK_CELLS)
        columns = [column for column in sample if column.position in modelled]
        to_fill = [c for c in columns if c.n_gaps and c.position in filled_positions]
        found = [each for each in _value_findings(columns) if each.kind in HARM_ANY_FILL]
        own = [finding for column in to_fill for finding in odd_meanings(column)]
        own += absences(columns)
        own += angles([column for column in to_fill if not modelled[column.position].levels])
        if any(column.n_distinct == 2 for column in to_fill):
            own += one_hot_sets(columns)
        if key_columns is not None and key_columns.time is not None:
            own += running_totals(to_fill, SortedRows(key_columns.read(view)))
    names_to_fill = {column.name for column in to_fill}
    found += [each for each in own if each.kind in HARM_OWN_FILL and each.column in names_to_fill]

    rule_at = {rule.position: rule for rule in rules.columns}
    positions = {column.name: column.position for column in columns}
    unanswered = []
    for finding in found:
        position = positions[finding.column]
        if not _is_answered(finding, modelled[position], rule_at.get(position)):
            unanswered.append(finding)
    return [str(finding) for finding in merge_causes(unanswered)]


def _is_answered(finding: Finding, column: Column, rule: ColumnRule | None) -> bool:
    """Whether the user has already said what the column means, in this respect."""
    is_about_type = finding.kind in ("identifier", "time as number")
    if column.levels and (is_about_type or finding.kind == "wild value"):
        return True
    if rule is None:
        return False
    answering_keys = set(finding.rule) - {"fill"}
    if is_about_type:
        answering_keys.add("type")
    return rule.is_censored or not answering_keys.isdisjoint(rule.written())


def warning_of(lines: Sequence[str]) -> str:
    """The text of an ordinary run's warning about the findings in `lines`."""
    shown = [
        "These may spoil the fills. No rule was applied: pass the true ones in "
        f"{mention('rules')}, which inspect can draft.",
        *lines[:_MOST_LINES],
    ]
    if len(lines) > _MOST_LINES:
        shown.append(f"And {len(lines) - _MOST_LINES:,} more.")
    return "\n".join(shown)

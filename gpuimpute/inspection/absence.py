"""Columns that are always missing where another has some value."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpuimpute.inspection.sample import Finding, Sampled, listed
from gpuimpute.table.base import LABELS

_FEWEST_ROWS, _MOST_LEVELS, _MOST_COLUMNS = 12, 12, 300
_ODDS = 14  # against chance, in logs: a million to one, since many pairs are tried
_EXPLAINED, _NEARLY_ALL = 0.5, 0.7  # of the column's gaps
_SEXES = {"sex", "gender", "male", "female", "man", "woman"}
_TIMES = {"year", "yr", "date", "wave", "month", "time", "day", "period", "season", "visit"}


@dataclass(frozen=True)
class _Cause:
    column: Sampled
    n_rows: int  # in which the other column is always missing
    where: str  # those rows, in words
    condition: str  # the others, as a formula
    is_answer: bool  # it reads like an answer that decides whether a question is put


def absences(columns: list[Sampled]) -> Iterator[Finding]:
    gappy = [c for c in columns if min(c.n_gaps, c.n_observed) >= _FEWEST_ROWS][:_MOST_COLUMNS]
    causes = sorted(filter(_may_decide, columns), key=lambda c: c.n_distinct)[:_MOST_COLUMNS]
    if not (gappy and causes):
        return
    # One product finds the few pairs that deserve a closer look.
    probes = [_probes(cause) for cause in causes]
    owners = np.repeat(np.arange(len(causes)), list(map(len, probes)))
    present = (
        np.concatenate(probes).astype(np.float32) @ np.array([~c.gaps for c in gappy], np.float32).T
    )
    for column, counts in zip(gappy, present.T, strict=True):
        suspects = (causes[k] for k in np.unique(owners[counts == 0]) if causes[k] is not column)
        found = [cause for suspect in suspects if (cause := _cause(column, suspect))]
        if found:
            best = max(found, key=lambda cause: (cause.n_rows, cause.is_answer))
            n_gaps = (column.gaps & ~best.column.gaps).sum()
            sure = best.is_answer and best.n_rows >= _NEARLY_ALL * n_gaps
            message = f"It may not apply where {best.where}: all {best.n_rows:,} such rows lack it."
            kind = "does not apply" if sure else "missing by design"
            yield Finding(column.name, kind, message, {"only_if": best.condition})


def _may_decide(column: Sampled) -> bool:
    has_few_labels = column.kind in LABELS and column.n_distinct <= _MOST_LEVELS
    nameable = "`" not in str(column.name)
    return nameable and column.n_distinct > 1 and (column.is_number or has_few_labels)


def _probes(cause: Sampled) -> np.ndarray:
    """(k, n) bool: sets of rows, of which one at least is all gaps if `cause` explains any."""
    values, counts = cause.tally
    if len(values) <= _MOST_LEVELS:
        return np.asarray(cause.values == values[counts >= _FEWEST_ROWS, None])
    low, high = np.searchsorted(np.cumsum(counts), [_FEWEST_ROWS, counts.sum() - _FEWEST_ROWS + 1])
    return np.array([cause.values <= values[low], cause.values >= values[high]])


def _cause(column: Sampled, cause: Sampled) -> _Cause | None:
    values, known, name = cause.tally[0], ~cause.gaps, cause.in_formula
    beside = np.unique(cause.values[known & ~column.gaps])
    if not len(beside):
        return None
    if len(values) <= _MOST_LEVELS:
        absent = np.setdiff1d(values, beside)
        rows, labels = np.isin(cause.values, absent), [cause.value(value) for value in absent]
        where = f"{cause.name!r} is {listed(labels)}"
        if len(beside) == 1:
            condition = f"{name} == {cause.value(beside[0])!r}"
        else:
            condition = (
                f"{name} != {labels[0]!r}" if len(labels) == 1 else f"{name} not in {labels!r}"
            )
        says_no = len(labels) == 1 and re.match(r"(?i)0$|no|never", str(labels[0])) is not None
        # Any other label as often marks a site or an arm in which a real value went unmeasured.
        is_sex = _SEXES.intersection([*cause.words, str(labels[0]).lower()] if labels else ())
        is_answer = says_no or bool(is_sex)
    else:
        below, above = cause.values < beside[0], cause.values > beside[-1]
        rows, is_low = (below, True) if below.sum() >= above.sum() else (above, False)
        edge = cause.value(beside[0 if is_low else -1])
        where = f"{cause.name!r} is {'below' if is_low else 'above'} {edge}"
        condition = f"{name} {'>=' if is_low else '<='} {edge}"
        is_answer = is_low and bool((cause.values[rows] == 0).all())
        if is_answer:
            where, condition = f"{cause.name!r} is 0", f"{name} > 0"
    n_rows, n_gaps = int(rows.sum()), int((column.gaps & known).sum())
    is_period = _TIMES.intersection(cause.words) or re.search(r"\d\d$", str(cause.name))
    n_rest = known.sum() - n_rows
    surprise = n_rows * np.log(known.sum() / max(n_gaps, 1))
    if (
        n_rows < max(_FEWEST_ROWS, _EXPLAINED * n_gaps)
        or surprise < _ODDS
        or 2 * (n_gaps - n_rows) > n_rest
    ):
        return None
    return _Cause(cause, n_rows, where, condition, is_answer and not is_period)

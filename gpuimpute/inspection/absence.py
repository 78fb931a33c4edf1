"""Find columns that are always missing where another column has some value.

Cigarettes a day are missing for everyone who does not smoke. Such a gap means "does not apply",
and a fill would be invented. The same pattern arises when one site or year did not measure a real
quantity, and then a fill is wanted. The data alone cannot always tell the two apart, so a run
warns only when the deciding value is an answer: a "no", a count of 0, or a person's sex.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpuimpute.inspection.finding import Finding, listed
from gpuimpute.inspection.sample import SampledColumn
from gpuimpute.table.base import LABELS

_FEWEST_ROWS = 12
_MOST_LEVELS = 12  # A number with more values decides by a threshold, not by its levels.
_MOST_COLUMNS = 300  # on each side of the product that tries all pairs
_LOG_ODDS = 14  # against chance: a million to one, since many pairs are tried
_EXPLAINED, _NEARLY_ALL = 0.5, 0.7  # shares of the gaps, for a finding and for a warning
_LONGEST_CYCLE = 50  # periods of a panel
# The label must start with the whole word: "No" and "Never smoked" say no, and "North" does not.
_SAYS_NO = re.compile(r"0$|(false|no|not|non|none|never)(?![a-z])", re.IGNORECASE)
_SEXES = {"sex", "gender", "male", "female", "man", "woman"}


@dataclass(frozen=True)
class _Cause:
    """Rows of the deciding `column` in which another column is always missing."""

    column: SampledColumn
    rows: np.ndarray  # (n,) bool
    where: str  # those rows, in words
    condition: str  # the other rows, as a formula
    is_answer: bool  # the value reads like an answer that decides whether a question is put

    @property
    def n_rows(self) -> int:
        return int(np.count_nonzero(self.rows))


def absences(columns: list[SampledColumn]) -> Iterator[Finding]:
    gappy = [c for c in columns if min(c.n_gaps, c.n_observed) >= _FEWEST_ROWS][:_MOST_COLUMNS]
    if not gappy:
        return
    deciders = sorted(filter(_may_decide, columns), key=lambda c: c.n_distinct)[:_MOST_COLUMNS]
    if not deciders:
        return
    # One matrix product counts each column's values in each set of rows. Only the few pairs with
    # a count of 0 deserve a closer look.
    row_sets = [_row_sets(decider) for decider in deciders]
    decider_of_set = np.repeat(np.arange(len(deciders)), [len(sets) for sets in row_sets])
    observed = np.array([~column.gaps for column in gappy], np.float32)
    n_observed = observed @ np.concatenate(row_sets).astype(np.float32).T
    for column, counts in zip(gappy, n_observed, strict=True):
        suspects = [deciders[k] for k in np.unique(decider_of_set[counts == 0])]
        tried = [_cause(column, suspect) for suspect in suspects if suspect is not column]
        if causes := [cause for cause in tried if cause and _explains(cause, column)]:
            best = max(causes, key=lambda cause: (cause.n_rows, cause.is_answer))
            yield _finding(column, best, columns)


def _finding(column: SampledColumn, cause: _Cause, columns: list[SampledColumn]) -> Finding:
    n_gaps = int(np.count_nonzero(column.gaps & ~cause.column.gaps))
    is_sure = cause.is_answer and cause.n_rows >= _NEARLY_ALL * n_gaps
    is_sure = is_sure and not _is_a_period(cause.rows, columns)
    kind = "does not apply" if is_sure else "missing by design"
    message = f"It may not apply where {cause.where}: all {cause.n_rows:,} such rows lack it."
    return Finding(column.name, kind, message, {"only_if": cause.condition})


def _may_decide(column: SampledColumn) -> bool:
    has_few_labels = column.kind in LABELS and column.n_distinct <= _MOST_LEVELS
    return column.can_be_named and column.n_distinct > 1 and (column.is_number or has_few_labels)


def _row_sets(decider: SampledColumn) -> np.ndarray:
    """(k, n) bool: sets of rows, of which at least one is all gaps if `decider` explains any."""
    values, counts = decider.tally
    if len(values) <= _MOST_LEVELS:
        return np.asarray(decider.values == values[counts >= _FEWEST_ROWS, None])
    low, high = np.searchsorted(np.cumsum(counts), [_FEWEST_ROWS, counts.sum() - _FEWEST_ROWS + 1])
    return np.array([decider.values <= values[low], decider.values >= values[high]])


def _cause(column: SampledColumn, decider: SampledColumn) -> _Cause | None:
    """The rows whose value of `decider` never occurs beside a value of `column`."""
    seen = np.unique(decider.values[~decider.gaps & ~column.gaps])
    if not len(seen):
        return None
    if decider.n_distinct <= _MOST_LEVELS:
        return _cause_by_level(decider, seen)
    return _cause_by_threshold(decider, seen)


def _cause_by_level(decider: SampledColumn, seen: np.ndarray) -> _Cause:
    unseen = np.setdiff1d(decider.tally[0], seen)
    rows, labels = np.isin(decider.values, unseen), [decider.value(value) for value in unseen]
    if len(seen) == 1:
        condition = f"{decider.in_formula} == {decider.value(seen[0])!r}"
    elif len(labels) == 1:
        condition = f"{decider.in_formula} != {labels[0]!r}"
    else:
        condition = f"{decider.in_formula} not in {labels!r}"
    label = str(labels[0]) if len(labels) == 1 else ""
    is_sex = not _SEXES.isdisjoint([*decider.words, label.lower()])
    says_no = _SAYS_NO.match(label) is not None
    is_answer = is_sex or says_no
    return _Cause(decider, rows, f"{decider.name!r} is {listed(labels)}", condition, is_answer)


def _cause_by_threshold(decider: SampledColumn, seen: np.ndarray) -> _Cause:
    name, formula = repr(decider.name), decider.in_formula
    below, above = decider.values < seen[0], decider.values > seen[-1]
    if below.sum() < above.sum():
        edge = decider.value(seen[-1])
        return _Cause(decider, above, f"{name} is above {edge}", f"{formula} <= {edge}", False)
    if (decider.values[below] == 0).all():
        return _Cause(decider, below, f"{name} is 0", f"{formula} > 0", True)
    edge = decider.value(seen[0])
    return _Cause(decider, below, f"{name} is below {edge}", f"{formula} >= {edge}", False)


def _is_a_period(rows: np.ndarray, columns: list[SampledColumn]) -> bool:
    """Whether `rows` are periods of a study, so that their 0 is a dummy's and not an answer."""
    for calendar in filter(_is_calendar, columns):
        if not np.isin(calendar.values[rows], calendar.values[~rows]).any():
            return True
    # In a panel without a calendar, the rows of one period recur at a fixed step. A step of 1
    # shows nothing, as a table may be sorted by an answer.
    lags = range(1, min(_LONGEST_CYCLE, len(rows) // 2))
    changes = [np.mean(rows[lag:] != rows[:-lag]) for lag in lags]
    hardly_any = 0.2 * rows.mean() * (1 - rows.mean())  # a tenth of what chance gives
    return bool(min(changes) < hardly_any <= changes[0])


def _is_calendar(column: SampledColumn) -> bool:
    """Whether the column holds dates or years, each for several rows."""
    values = column.tally[0]
    holds_years = column.is_whole and values[0] >= 1800 and values[-1] <= 2100
    is_shared = not column.n_gaps and 4 * column.n_distinct < column.n_observed
    return is_shared and (holds_years or column.kind == "datetime")


def _explains(cause: _Cause, column: SampledColumn) -> bool:
    """Whether the cause accounts for many of the column's gaps, and not by chance."""
    n_known = cause.column.n_observed
    n_gaps = int(np.count_nonzero(column.gaps & ~cause.column.gaps))
    if cause.n_rows < max(_FEWEST_ROWS, _EXPLAINED * n_gaps):
        return False
    log_odds = cause.n_rows * np.log(n_known / n_gaps)
    share_missing_elsewhere = (n_gaps - cause.n_rows) / (n_known - cause.n_rows)
    return log_odds >= _LOG_ODDS and share_missing_elsewhere <= 0.5

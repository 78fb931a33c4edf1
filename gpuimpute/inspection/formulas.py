"""Find columns that are a sum, a difference, a product or a ratio of others.

A sum is found by least trimmed squares: regress the column on the others, drop the rows that fit
worst, and repeat. If the coefficients come out as 0, 1 and -1, they are the formula. A product is
found in logarithms, where it leaves no variance. Either is then verified on all the rows that hold
its columns, of which a few may be exceptions, as typing errors are.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpuimpute.inspection.finding import Finding, listed
from gpuimpute.inspection.sample import SampledColumn
from gpuimpute.settings import mention

# The search costs about the rows times the cube of the columns.
_MOST_COLUMNS, _SEARCH_ROWS = 60, 600
_FEWEST_ROWS = 30
_FEWEST_VALUES = 8  # of a derived column. One with fewer is often a recoding of a category.
_CLOSE = 0.01  # of a column's spread: what the rounding of the parts may leave
_EXCEPTIONS = 0.02  # of the rows. With more, the formula is not the column's definition.
_TRIMMED, _TRIM_ROUNDS = 0.1, 4
_POWERS = {0: "{}", 1: "{} * {}", -1: "{} / {}", -2: "{} / {} ** 2"}


@dataclass(frozen=True)
class _Candidate:
    """A formula, and its value in every row of the sample."""

    text: str
    values: np.ndarray
    terms: tuple[SampledColumn, ...] = ()  # the columns that it adds up, if it is a plain total


def formulas(columns: list[SampledColumn]) -> Iterator[Finding]:
    """Yield the derived columns. One that has a formula is named in no later formula."""
    numbers = [c for c in columns if c.is_number and c.can_be_named and c.n_distinct > 1]
    numbers = [c for c in numbers if np.abs(c.tally[0]).max() < 1e100]  # squares stay finite
    numbers = sorted(numbers, key=lambda c: (c.n_distinct == 2, c.n_gaps))[:_MOST_COLUMNS]
    numbers.sort(key=lambda column: column.position)

    free = list(numbers)
    rows, searched = _complete_rows(numbers)
    # Totals come first, or a part would be given as the total less the other parts. Later columns
    # come first too, since a derived column usually stands after its parts.
    for find in (_total, _total_of_answers, _multiple, _product, _difference):
        pool = numbers if find is _total_of_answers else searched
        for target in pool[::-1]:
            if target.n_distinct < _FEWEST_VALUES or target not in free:
                continue
            parts = [column for column in pool if column is not target and column in free]
            candidate = find(target, parts, rows) if parts else None
            if candidate and (finding := _verified(target, candidate)):
                free.remove(target)
                yield finding


def _complete_rows(columns: list[SampledColumn]) -> tuple[np.ndarray, list[SampledColumn]]:
    """Some rows without a gap, and as many of the columns as leave enough such rows."""
    chosen: list[SampledColumn] = []
    complete = np.ones(len(columns[0].values) if columns else 0, bool)
    for column in sorted(columns, key=lambda c: c.n_gaps):
        remaining = complete & ~column.gaps
        if np.count_nonzero(remaining) >= max(_FEWEST_ROWS, 2 * len(chosen) + 2):
            chosen.append(column)
            complete = remaining
    return _thinned(complete), sorted(chosen, key=lambda column: column.position)


def _thinned(wanted: np.ndarray) -> np.ndarray:
    """The positions of at most `_SEARCH_ROWS` of the wanted rows, evenly spread."""
    rows = np.flatnonzero(wanted)
    return rows[:: 1 + len(rows) // (_SEARCH_ROWS + 1)]


def _matrix(columns: list[SampledColumn], rows: np.ndarray) -> np.ndarray:
    return np.column_stack([column.values[rows] for column in columns])


def _total(
    target: SampledColumn, parts: list[SampledColumn], rows: np.ndarray
) -> _Candidate | None:
    candidate = _difference(target, parts, rows)
    return candidate if candidate and candidate.terms else None


def _difference(
    target: SampledColumn, parts: list[SampledColumn], rows: np.ndarray
) -> _Candidate | None:
    return _signed_sum(parts, _signs(target.values[rows], _matrix(parts, rows)))


def _total_of_answers(
    target: SampledColumn, parts: list[SampledColumn], _complete: np.ndarray
) -> _Candidate | None:
    """A total that skips unanswered items is a plain sum once their gaps are read as 0.

    This finds it even in a questionnaire that hardly anyone completed.
    """
    rows = _thinned(~target.gaps)
    values = _matrix(parts, rows)
    if len(rows) < max(_FEWEST_ROWS, 2 * len(parts)) or not np.isnan(values).any():
        return None
    candidate = _signed_sum(parts, _signs(target.values[rows], np.nan_to_num(values)))
    return candidate if candidate and candidate.terms else None


def _signs(target: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """The rounded coefficients of `target` on `parts`, or zeros if they are far from a fit."""
    signs, spread = np.zeros(parts.shape[1]), _spread(target)
    kept = np.arange(len(target))
    n_kept = len(target) - int(_TRIMMED * len(target))
    for round_ in range(_TRIM_ROUNDS):
        coefficients, leverages = _least_squares(target[kept], parts[kept])
        misses = np.abs(target - parts @ coefficients)
        # Most columns are no sum, and show it once the worst rows have been dropped.
        if round_ and np.median(misses) > 0.2 * spread / round_:
            return signs
        if misses.max() <= 1e-9 * spread:
            break
        # A wrong part pulls the fit towards its row, so each row is judged as if left out.
        misses[kept] /= np.maximum(1 - leverages, 1e-6)
        kept = np.argsort(misses, kind="stable")[:n_kept]
    signs = np.rint(coefficients)
    if np.median(np.abs(target - parts @ signs)) > 1e-9 * spread:
        # A column of small values may get any coefficient, as it only fits the rounding.
        signs[np.abs(signs) * np.abs(parts).mean(axis=0) < _CLOSE * spread] = 0
    return signs


def _least_squares(target: np.ndarray, parts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients, and each row's leverage.

    A part that is a sum of earlier ones gets no weight. Otherwise a subtotal would share the
    weight of its own parts, and no coefficient would be whole.
    """
    q, r = np.linalg.qr(parts)
    independent = np.abs(np.diag(r)) > 1e-9 * np.linalg.norm(parts, axis=0)
    if not independent.all():
        q, r = np.linalg.qr(parts[:, independent])
    coefficients = np.zeros(parts.shape[1])
    coefficients[independent] = np.linalg.solve(r, q.T @ target)
    return coefficients, (q**2).sum(axis=1)


def _signed_sum(parts: list[SampledColumn], signs: np.ndarray) -> _Candidate | None:
    added = [part for part, sign in zip(parts, signs, strict=True) if sign == 1]
    subtracted = [part for part, sign in zip(parts, signs, strict=True) if sign == -1]
    if not added or np.abs(signs).max() > 1 or len(added) + len(subtracted) < 2:
        return None
    text = " + ".join(part.in_formula for part in added)
    text += "".join(f" - {part.in_formula}" for part in subtracted)
    values = sum(part.values for part in added) - sum(part.values for part in subtracted)
    return _Candidate(text, np.asarray(values), () if subtracted else tuple(added))


def _multiple(
    target: SampledColumn, parts: list[SampledColumn], rows: np.ndarray
) -> _Candidate | None:
    """A constant times one column, as in a change of units."""
    return _best_product(target, parts, rows, powers=(0,))


def _product(
    target: SampledColumn, parts: list[SampledColumn], rows: np.ndarray
) -> _Candidate | None:
    """A constant times a * b, a / b or a / b ** 2."""
    return _best_product(target, parts, rows, powers=(1, -1, -2))


def _best_product(
    target: SampledColumn, parts: list[SampledColumn], rows: np.ndarray, powers: tuple[int, ...]
) -> _Candidate | None:
    parts = [part for part in parts if part.n_distinct >= _FEWEST_VALUES]
    parts = [part for part in parts if (part.values[rows] > 0).all()]
    is_positive = target.values[rows] > 0
    if len(parts) < (2 if any(powers) else 1) or is_positive.mean() < 1 - _EXCEPTIONS:
        return None
    rows = rows[is_positive]
    first, second, power = _least_variance(np.log(_matrix([*parts, target], rows)), powers)
    product = parts[first].values * parts[second].values ** float(power)

    ratio = float(np.median(target.values[rows] / product[rows]))
    rounded = (float(f"{ratio:.{digits}g}") for digits in range(1, 5))
    constant = next((k for k in rounded if k and abs(k / ratio - 1) < 2e-4), None)
    # Two readings of one thing are nearly equal, yet neither is a formula of the other.
    is_twin = not power and abs(ratio - 1) < 0.05 and (target.values != product)[rows].any()
    if constant is None or is_twin:
        return None
    text = _POWERS[power].format(parts[first].in_formula, parts[second].in_formula)
    return _Candidate(text if constant == 1 else f"{constant:g} * {text}", constant * product)


def _least_variance(logs: np.ndarray, powers: tuple[int, ...]) -> tuple[int, int, int]:
    """The a, b and power for which log(last column) - log(a) - power * log(b) varies least."""
    covariances = np.cov(logs.T)
    among_parts, with_target = covariances[:-1, :-1], covariances[-1, :-1]
    variances = np.diag(among_parts)
    after_first = variances - 2 * with_target + covariances[-1, -1]
    tries: list[tuple[float, int, int, int]] = []
    for power in powers:
        left = after_first[:, None] + power**2 * variances + 2 * power * (among_parts - with_target)
        if power:
            np.fill_diagonal(left, np.inf)
        first, second = divmod(int(left.argmin()), len(left))
        tries.append((left.min(), first, second, power))
    return min(tries)[1:]


def _spread(values: np.ndarray) -> float:
    """The standard deviation, without the extremes that an exception may have put there."""
    low, high = np.quantile(values, [_EXCEPTIONS, 1 - _EXCEPTIONS])
    return float(np.clip(values, low, high).std())


def _exceptions(target: np.ndarray, computed: np.ndarray) -> np.ndarray | None:
    """(n,) bool: the rows that break a formula. None if it does not hold for nearly all rows."""
    if len(target) < _FEWEST_ROWS:
        return None
    misses, deviations = np.abs(target - computed), np.abs(target - np.median(target))
    is_exception = misses > 5 * _CLOSE * _spread(target)
    # In a column that is mostly 0, only the other rows are evidence.
    n_telling = min(len(target), 2 * int(np.count_nonzero(deviations)))
    is_close = np.median(misses) <= _CLOSE * np.median(deviations)
    return is_exception if is_close and is_exception.sum() <= _EXCEPTIONS * n_telling else None


def _verified(target: SampledColumn, candidate: _Candidate) -> Finding | None:
    rule = {"equals": candidate.text}
    if n_partial := _count_partial_totals(target, candidate.terms):
        message = (
            f"It adds up the answered ones of {listed(term.name for term in candidate.terms)}, so "
            f"it counts a gap as 0 in {n_partial:,} rows. If a gap does mean 0, use the rule. If "
            f"not, name it in {mention('ignore')}, and add it up again after the fill."
        )
        return Finding(target.name, "total of answers", message, rule)

    known = ~target.gaps & np.isfinite(candidate.values)
    exceptions = _exceptions(target.values[known], candidate.values[known])
    if exceptions is None:
        return None
    extent = f"all but {exceptions.sum():,} of the" if exceptions.any() else "all"
    message = (
        f"It equals {candidate.text}, up to rounding, in {extent} {len(exceptions):,} rows that "
        "were checked."
    )
    return Finding(target.name, "formula", message, rule)


def _count_partial_totals(target: SampledColumn, terms: tuple[SampledColumn, ...]) -> int:
    """The number of rows that lack a term, if `target` adds up just the terms that are there."""
    if not terms:
        return 0
    values = _matrix(list(terms), np.flatnonzero(~target.gaps))
    is_partial = np.isnan(values).any(axis=1)
    exceptions = _exceptions(target.values[~target.gaps], np.nansum(values, axis=1))
    if exceptions is None:
        return 0
    n_partial, n_agreeing = int(is_partial.sum()), int((is_partial & ~exceptions).sum())
    return n_partial if n_agreeing >= max(3, 0.9 * n_partial) else 0

"""Find columns that stay on one side of another, as an end does of its start.

Two columns may never cross simply because one is usually far larger. Their difference then thins
out gradually towards 0. A true bound cuts it off: there are many rows just on one side of 0, and
almost none on the other. That sharp edge is the evidence, and it survives a few exceptions.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from gpuimpute.inspection.finding import Finding
from gpuimpute.inspection.sample import SampledColumn

_MOST_COLUMNS = 60  # Every pair is tried.
_FEWEST_ROWS, _FEWEST_VALUES = 30, 8
_EXCEPTIONS = 0.01  # of the rows. With more, the columns are taken to be merely related.
_BY_CHANCE = 0.15  # of the rows would break the order if the columns were unrelated, at least
_EDGE_SHARE = 0.1  # of the rows, those nearest to the bound, in which the edge is looked for
_FEWEST_IN_BAND = 20
_SURE_EDGE = 20  # rows at the edge, which outweigh the doubt that exceptions raise


def orders(columns: list[SampledColumn]) -> Iterator[Finding]:
    """Bound a column by the nearest of the earlier columns that it does not cross."""
    varied = [c for c in columns if c.is_number or c.kind == "datetime"]
    varied = [c for c in varied if c.n_distinct >= _FEWEST_VALUES and c.can_be_named]
    varied = sorted(varied, key=lambda column: column.n_gaps)[:_MOST_COLUMNS]
    varied.sort(key=lambda column: column.position)

    best: dict[tuple[int, str], tuple[tuple[bool, float], Finding]] = {}
    for first, second in combinations(varied, 2):
        # Without gaps there is no fill to bound.
        if first.is_number != second.is_number or not (first.n_gaps or second.n_gaps):
            continue
        if found := _order(first, second):
            overlap, finding = found
            merit, (key,) = (finding.kind == "order", overlap), finding.rule
            if (second.position, key) not in best or merit > best[second.position, key][0]:
                best[second.position, key] = merit, finding
    yield from (finding for _, finding in best.values())


def _order(first: SampledColumn, second: SampledColumn) -> tuple[float, Finding] | None:
    """The bound that `first` sets on `second`, after the share of rows that chance would break."""
    both = ~(first.gaps | second.gaps)
    bound, bounded = first.values[both], second.values[both]
    n_below, n_above = np.count_nonzero(bounded < bound), np.count_nonzero(bounded > bound)
    n_exceptions, n_unequal = min(n_below, n_above), n_below + n_above
    if len(bound) < _FEWEST_ROWS or not n_unequal or n_exceptions > _EXCEPTIONS * n_unequal:
        return None
    is_lower_bound = n_below < n_above
    low, high = (bound, bounded) if is_lower_bound else (bounded, bound)

    overlap = 1 - np.searchsorted(np.sort(low), high, side="right").mean() / len(low)
    differences = (high - low)[high >= low]
    is_reached = differences.min() <= 0.05 * np.median(differences)
    if overlap <= _BY_CHANCE or not is_reached:
        return None
    n_at_edge = _rows_at_sharp_edge(low, high)
    if n_exceptions and not n_at_edge:
        return None
    # Dates that overlap and never cross are nearly always stages of one process.
    needed_at_edge = 1 if first.is_number else 0
    is_sure = n_at_edge >= (_SURE_EDGE if n_exceptions else needed_at_edge)

    side = "below" if is_lower_bound else "above"
    if n_exceptions:
        message = f"It is {side} {first.name!r} in only {n_exceptions:,} of {len(low):,} rows"
    else:
        message = f"It is never {side} {first.name!r} in {len(low):,} rows"
    kind = "order" if is_sure else "possible order"
    rule = {"min" if is_lower_bound else "max": first.in_formula}
    return overlap, Finding(second.name, kind, f"{message}, though they overlap.", rule)


def _rows_at_sharp_edge(low: np.ndarray, high: np.ndarray) -> int:
    """How many rows crowd up to the bound, with almost none just across it. 0 if they do not."""
    # Two zeros are equal whether or not one bounds the other.
    telling = (low != 0) | (high != 0)
    low, high = low[telling], high[telling]
    differences = high - low
    if np.mean(low >= 0) > 1 - _EXCEPTIONS:
        # Amounts are both small in many rows, which looks like an edge unless they are relative.
        differences = differences / (np.abs(high) + np.abs(low))
    inside = np.sort(differences[differences >= 0])
    n_wanted = max(_FEWEST_IN_BAND, int(_EDGE_SHARE * len(inside)))
    if len(inside) < 2 * n_wanted:
        return 0
    # The band is as wide as it takes to hold the nearest rows, and at least one step past ties.
    width = max(inside[n_wanted - 1], inside[inside > 0].min(initial=np.inf))
    n_in_band = np.count_nonzero(inside <= width)
    n_nearest = np.count_nonzero(inside <= width / 3)
    n_across = np.count_nonzero((differences < 0) & (differences >= -width / 3))
    # An even spread puts a third of the band's rows in its nearest third. A tail puts far fewer.
    is_sharp = n_nearest >= n_in_band / 5 and n_across <= n_nearest / 10
    return int(n_nearest) if is_sharp else 0

"""Find small whole numbers that behave as unordered codes, such as 1 to 5 for five regions.

On a real scale, rows with neighbouring numbers are more alike in the other columns than rows with
distant numbers are. With arbitrary codes they are not. This is von Neumann's ratio, taken over the
other columns' means for each number: the mean squared difference between neighbours, over that
between all pairs. It is near 1 for codes, and at most 0.5 for a straight trend.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpuimpute.inspection.finding import Finding
from gpuimpute.inspection.sample import SampledColumn
from gpuimpute.table.base import LABELS

_MOST_LEVELS = 20
_FEWEST_ROWS = 5  # of a level whose means are compared
_MOST_COLUMNS, _MOST_ROWS = 60, 5000  # which bound the time that one column takes
_UNORDERED = 0.9  # von Neumann's ratio. Lower finds more codes, and more scales that bend.
_LEAST_F = 8  # A column tells the levels apart if its F statistic is this far above chance's 1.


def unordered_codes(columns: list[SampledColumn]) -> Iterator[Finding]:
    # A tree can split codes apart, so they matter only in a column that is to be filled.
    suspects = [c for c in columns if c.is_whole and c.n_gaps and 3 <= c.n_distinct <= _MOST_LEVELS]
    suspects = [c for c in suspects if c.tally[0][0] >= 0 and c.tally[0][-1] < 100]
    if not suspects or len(columns) < 2:
        return
    rows = slice(None, None, 1 + len(columns[0].values) // _MOST_ROWS)
    profiles = [_standard_scores(column, rows) for column in columns[:_MOST_COLUMNS]]
    owners = np.repeat([c.position for c in columns[:_MOST_COLUMNS]], [len(p) for p in profiles])
    scores = np.concatenate(profiles).T
    for column in suspects:
        if _neighbour_ratio(column.values[rows], scores[:, owners != column.position]) > _UNORDERED:
            message = (
                f"Its {column.n_distinct} whole numbers behave as unordered codes: rows with "
                "neighbouring numbers are no more alike than others. If they are codes, use "
                "this type in place of any other."
            )
            yield Finding(column.name, "possible category", message, {"type": "category"})


def _standard_scores(column: SampledColumn, rows: slice) -> np.ndarray:
    """(k, n): a number's ranks, or flags for the commonest labels. A gap gets the mean, 0."""
    values, (distinct, counts) = column.values[rows], column.tally
    if column.kind in LABELS:
        commonest = distinct[np.argsort(-counts, kind="stable")[:5]]
        scores = (values == commonest[:, None]).astype(np.float64)
    else:
        mid_ranks = np.cumsum(counts) - counts / 2
        scores = np.interp(values, distinct, mid_ranks)[None]
    observed = ~np.isnan(values)
    means = scores[:, observed].sum(axis=1, keepdims=True) / max(observed.sum(), 1)
    scores = np.where(observed, scores - means, 0.0)
    spreads = scores.std(axis=1, keepdims=True)
    return scores / np.where(spreads > 0, spreads, 1)


def _neighbour_ratio(codes: np.ndarray, scores: np.ndarray) -> float:
    """Von Neumann's ratio over the columns of `scores` that tell the levels apart, or else 0."""
    levels, counts = np.unique(codes[~np.isnan(codes)], return_counts=True)
    levels, counts = levels[counts >= _FEWEST_ROWS], counts[counts >= _FEWEST_ROWS]
    if len(levels) < 3:
        return 0.0
    means = (codes == levels[:, None]) @ scores / counts[:, None]
    overall = counts @ means / counts.sum()
    f_statistics = counts @ (means - overall) ** 2 / (len(levels) - 1)
    means = means[:, f_statistics > _LEAST_F]
    if not means.size:
        return 0.0
    squared = ((means[:, None] - means[None]) ** 2).mean(axis=2)
    # The noise of a mean over few rows would make any two levels look different.
    squared -= 1 / counts[:, None] + 1 / counts[None]
    all_pairs = squared[np.triu_indices(len(levels), 1)].mean()
    return float(np.diag(squared, 1).mean() / all_pairs) if all_pairs > 0 else 0.0

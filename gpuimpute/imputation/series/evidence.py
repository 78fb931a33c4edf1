"""What the other rows of a table say about a cell, as terms of a linear correction.

A cell starts from the estimate that its own row gives. Each term is a possible correction, such as
the line between the neighbouring readings less that estimate. `stages/neighbours.py` weighs the
terms, with weights for each column and *kind* of gap. A stored model holds those weights by
position, so the order of the terms and the numbers of the kinds must not change.

The weights are learned on observed cells, the *examples*. An example's own value is kept out of
its terms, and it may look only as close as some real gap can.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.imputation.series.readings import (
    NUMBERS,
    RESIDUALS,
    Readings,
    Span,
    SumsAndCounts,
    mean_or_nan,
)
from gpuimpute.imputation.series.seasons import Season
from gpuimpute.models.keyed import pick, shrunken_means
from gpuimpute.models.order import Sides

# The kinds of gap. First come those between two readings, by distance, with these edges in steps.
# Then come those with a reading on one side. The last three have no, one or more other rows in
# their own moment.
_BETWEEN, _BEYOND = (0.6, 1.2, 2.5, 6.0), (1.5, 5.0)
_ALONE = len(_BETWEEN) + len(_BEYOND) + 2
N_KINDS = _ALONE + 3
N_TERMS_WITHOUT_TIME, N_TERMS_WITH_TIME = 5, 21
_FAR = 1e6  # the distance of a cell that has no neighbour, in steps
_WINDOW = 8  # moments on each side; a local mean of more would be steadier, but less local
_BLOCKS = 8  # An example leaves this share of its group out. Fewer would leave too few rows in.
_PRIOR_ROWS = (0.3, 5.0)  # A mix of a weakly and a strongly shrunken mean can stand for any.


class Visibility(NamedTuple):
    """What each of (m, p) cells may look at. By default that is everything but the cell itself."""

    back: Array | int = 1  # the nearest earlier moment
    ahead: Array | int = 1
    same_moment: Array | bool = True  # the other rows of its moment


class Evidence(NamedTuple):
    """For (m, p) cells."""

    terms: list[Array]
    kinds: Array
    level: Array  # the line between the neighbours, or without times the group's mean
    hints: list[Array]  # further features for the trees
    codes: Array  # (m, categories): the nearest observed level, or NaN


class Neighbourhood:
    """The surroundings of the cells in some `rows`. `is_example` is (m, p) bool."""

    def __init__(
        self, readings: Readings, rows: Array, is_example: Array, visibility: Visibility
    ) -> None:
        self.readings, self.order, self.xp = readings, readings.order, readings.xp
        self.moments, self.places = self.order.moment[rows], self.order.places[rows]
        self.is_example, self.visibility = is_example, visibility

    def without_time(self, start: Array) -> Evidence:
        """The evidence of the other rows of the same moment, which without times is the group."""
        xp, readings, moments = self.xp, self.readings, self.moments
        span = readings.moment_span(moments)
        is_visible = xp.asarray(self.visibility.same_moment & self.order.look_ahead)
        low, high = self._own_block(span)
        hidden = xp.where(is_visible, low, span[0][:, None])
        hidden_stop = xp.where(is_visible, high, span[1][:, None])
        totals = [
            readings.totals[k].over(span, (hidden, hidden_stop)) for k in (NUMBERS, RESIDUALS)
        ]
        if not self.order.timed:
            totals = [readings.with_known(k, moments, own) for k, own in enumerate(totals)]
        means, n_others = _shrunken_means(totals), totals[NUMBERS][1]
        codes = xp.where(n_others[:, readings.categories] > 0, readings.codes[moments], np.nan)
        kinds = _ALONE + xp.minimum(n_others, 2)
        return Evidence([-start, *means], kinds, means[0], [n_others.astype(np.float64)], codes)

    def with_time(self, start: Array, expected_departures: Array, season: Season) -> Evidence:
        """The evidence of the same moment, of the series, of the season and of other groups.

        `expected_departures` says how far from the line the rest of each row puts each cell.
        """
        xp, readings, same_moment = self.xp, self.readings, self.without_time(start)
        sides = readings.observed.sides(self.moments, self.visibility.back, self.visibility.ahead)
        has_side, spreads = sides.has_before | sides.has_after, readings.spreads[self.moments]

        line = xp.where(has_side, sides.near.line(xp, readings.numbers), start)
        of_series = [line - start, *self._along_series(sides, line), expected_departures * spreads]
        group_means = _shrunken_means(self._rest_of_group(sides))
        shared = [*self._of_season(sides, season), *self._of_other_groups(sides)]
        terms = [
            *same_moment.terms,
            *(xp.where(has_side, term, 0.0) for term in of_series),
            *group_means,
            *(spreads * term for term in shared),
        ]

        distance, by_distance = self._distances(sides, season.step)
        kinds = xp.where((same_moment.kinds == _ALONE) & has_side, by_distance, same_moment.kinds)
        earlier = pick(xp, readings.numbers, sides.near.before)
        later = pick(xp, readings.numbers, sides.near.after)
        rise = xp.where(has_side, later - earlier, 0.0)
        codes = same_moment.codes
        if len(categories := readings.categories):
            # For a category, the trees get the two neighbouring levels in place of line and rise.
            before, after, nearest = self._neighbouring_levels(sides)
            line[:, categories], rise[:, categories] = before, after
            codes = xp.where(xp.isnan(codes) & (nearest >= 0), nearest, codes)
        hints = [rise, group_means[0], xp.where(has_side, xp.minimum(distance, _FAR), _FAR)]
        return Evidence(terms, kinds, line, hints, codes)

    def _own_block(self, span: Span) -> Span:
        """The eighth of `span` that holds an example's own row. It is empty for a real gap.

        Leaving out the row alone would let a tree that knows the group work its value out.
        """
        xp, first, stop = self.xp, span[0][:, None], span[1][:, None]
        size = xp.maximum((stop - first + _BLOCKS - 1) // _BLOCKS, 1)
        low = first + (self.places[:, None] - first) // size * size
        return low, xp.where(self.is_example, xp.minimum(low + size, stop), low)

    def _rest_of_group(self, sides: Sides) -> list[SumsAndCounts]:
        """The group's totals, without what lies between an example's two readings."""
        xp, order, readings = self.xp, self.order, self.readings
        span = readings.group_span(self.moments)
        low = xp.where(sides.has_before, order.starts[sides.near.before + 1], span[0][:, None])
        high = xp.where(sides.has_after, order.starts[sides.near.after], span[1][:, None])
        if order.look_ahead:
            block = self._own_block(span)
            low, high = xp.minimum(low, block[0]), xp.maximum(high, block[1])
        hidden = low, xp.where(self.is_example, high, low)
        return [
            readings.with_known(k, self.moments, readings.totals[k].over(span, hidden))
            for k in (NUMBERS, RESIDUALS)
        ]

    def _along_series(self, sides: Sides, line: Array) -> list[Array]:
        """What the series suggests beside the line: its residuals, its bend and its local means."""
        xp, order, readings, near = self.xp, self.order, self.readings, sides.near
        nearest = near._replace(weight=xp.rint(near.weight))

        group = order.group[near.before]
        low = xp.where(sides.has_before, near.before - _WINDOW + 1, near.after)
        high = xp.where(sides.has_after, near.after + _WINDOW, near.before + 1)
        low, high = xp.maximum(low, order.firsts[group]), xp.minimum(high, order.firsts[group + 1])
        window = order.starts[low], order.starts[high]
        between = order.starts[xp.minimum(near.before + 1, near.after)], order.starts[near.after]
        return [
            near.line(xp, readings.residuals),
            sides.next.line(xp, readings.residuals),
            sides.next.line(xp, readings.numbers) - line,
            nearest.line(xp, readings.numbers) - line,
            mean_or_nan(xp, *readings.totals[NUMBERS].over(window, between)) - line,
            mean_or_nan(xp, *readings.totals[RESIDUALS].over(window, between)),
        ]

    def _of_season(self, sides: Sides, season: Season) -> list[Array]:
        """Two terms: the season's level now, and the part of it that a straight line misses.

        That line joins the season's levels at the cell's two readings.
        """
        xp, order, near = self.xp, self.order, sides.near
        # A row that lacks its group or its time has no place in the season.
        has_keys = order.has_keys[order.group[self.moments]][:, None]
        now = season.at(xp, order.times[self.moments])
        before = season.at(xp, order.times[near.before])
        after = season.at(xp, order.times[near.after])
        off_line = now - (before + (after - before) * near.weight)
        has_side = sides.has_before | sides.has_after
        return [xp.where(has_keys, now, 0.0), xp.where(has_side, off_line, 0.0)]

    def _of_other_groups(self, sides: Sides) -> list[Array]:
        """Two terms: the other groups' level now, and the part that a straight line misses."""
        xp, others = self.xp, self.readings.other_groups
        if others is None:
            return [xp.zeros(self.is_example.shape)] * 2
        now, has_side = others[self.moments], sides.has_before | sides.has_after
        off_line = xp.where(has_side, now - sides.near.line(xp, others), 0.0)
        return [xp.where(xp.isnan(term), 0.0, term) for term in (now, off_line)]

    def _distances(self, sides: Sides, step: float) -> tuple[Array, Array]:
        """Return each cell's distance from its readings, in steps, and the kind that this makes.

        The distance is the variance of a random walk that is pinned at one end, or at both.
        """
        xp, times = self.xp, self.order.times
        now, has_both = times[self.moments][:, None], sides.has_before & sides.has_after
        back = xp.abs(now - times[sides.near.before]) / step
        ahead = xp.abs(now - times[sides.near.after]) / step
        distance = xp.where(has_both, back * ahead / xp.where(has_both, back + ahead, 1.0), back)
        kind_between = sum(distance > edge for edge in _BETWEEN)
        kind_beyond = len(_BETWEEN) + 1 + sum(distance > edge for edge in _BEYOND)
        return distance, xp.where(has_both, kind_between, kind_beyond)

    def _neighbouring_levels(self, sides: Sides) -> tuple[Array, Array, Array]:
        """The levels of the categories before each cell, after it, and nearest to it, or -1."""
        xp, codes, categories = self.xp, self.readings.codes, self.readings.categories
        has_side = (sides.has_before | sides.has_after)[:, categories]
        before, after = (
            xp.where(has_side, pick(xp, codes, moments[:, categories]), -1.0)
            for moments in (sides.near.before, sides.near.after)
        )
        return before, after, xp.where(sides.near.weight[:, categories] > 0.5, after, before)


def _shrunken_means(totals: list[SumsAndCounts]) -> list[Array]:
    return [shrunken_means(*own, prior_rows) for own in totals for prior_rows in _PRIOR_ROWS]

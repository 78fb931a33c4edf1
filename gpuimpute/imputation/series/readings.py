"""All the readings of one table, and the corrections to a row's own estimate that they suggest."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.imputation.series.seasons import Season
from gpuimpute.models.keyed import Totals, modes, pick, spans
from gpuimpute.models.order import Anchors, ObservedMoments, Order, Sides
from gpuimpute.tags import stored

# Kinds of gap: by distance between two readings, or from one; with none; with rows of its moment.
_BETWEEN, _BEYOND = (0.6, 1.2, 2.5, 6.0), (1.5, 5.0)
_ALONE = len(_BETWEEN) + len(_BEYOND) + 2
N_KINDS = _ALONE + 3
N_TERMS = {False: 5, True: 21}  # without times, and with them
_FAR = 1e6  # the distance of a cell that has no neighbour, in steps
_WINDOW = 8  # moments on each side
_BLOCKS = 8
_PRIOR_ROWS = (0.3, 5.0)  # a mix of two shrunken means can stand for any shrinkage
_SPREAD_ROWS = 8
_CHUNK_CELLS = 2**20
_NUMBERS, _MISSES, _SPREADS = range(3)


@stored("known groups")
@dataclass(frozen=True)
class KnownGroups:
    """What the fitted rows showed of G groups. The arrays after the first end in a row of zeros."""

    hashes: Array  # (G,) int64, ascending
    latest: Array  # (G + 1,) float64: the time of the last row
    counts: Array  # (G + 1, p) int32
    means: Array  # (3, G + 1, p) float32: of the numbers, the linear model's misses, the spreads


class Reach(NamedTuple):
    """What each of (m, p) cells may look at. An example is given no more than a real gap has."""

    back: Array = 1  # in moments
    ahead: Array = 1
    mates: Array = True  # the other rows of its moment


class Evidence(NamedTuple):
    """For (m, p) cells."""

    terms: list[Array]
    kinds: Array
    hints: list[Array]  # the first is a level, for the estimate to be taken from
    levels: Array  # of the categories: the nearest, or NaN


class Readings:
    """The arguments are (n, p): the encoded table, `FillState.numbers` less their centres, and what
    the linear model misses of those. Other matrices have a row for each moment."""

    def __init__(
        self,
        order: Order,
        n_levels: np.ndarray,
        values: Array,
        numbers: Array,
        misses: Array,
        known: KnownGroups | None = None,
    ) -> None:
        self.order, self.known, backend = order, known, order.backend
        self.xp = xp = backend.xp
        self.found = None if known is None else order.find(known.hashes)
        self.totals = [Totals(backend, matrix[order.rows]) for matrix in (numbers, misses)]
        self.numbers, self.misses = (
            self._by_chunks(lambda m, one=totals: _mean(xp, *one.over(self._rows_of(m))))
            for totals in self.totals
        )
        self.seen = ObservedMoments(order, ~xp.isnan(self.numbers))
        self.categories = backend.to_device(np.flatnonzero(n_levels))
        codes = values[:, self.categories]
        if order.has_repeats:
            self.codes = modes(backend, order.moment, len(order.times), codes)[0]
        else:
            self.codes = codes[order.rows]

    def _by_chunks(self, function: Array) -> Array:
        """`function` of all the moments, without the temporaries of all at once."""
        xp, count, p = self.xp, len(self.order.times), self.totals[0].counts.shape[1]
        result, size = xp.empty((count, p)), max(1, _CHUNK_CELLS // p)
        for first in range(0, count, size):
            result[first : first + size] = function(xp.arange(first, min(first + size, count)))
        return result

    def _rows_of(self, moments: Array) -> tuple[Array, Array]:
        return self.order.starts[moments], self.order.starts[moments + 1]

    def _group_rows(self, moments: Array) -> tuple[Array, Array]:
        """The places of the rows of each moment's group that it may look at."""
        order, group = self.order, self.order.group[moments]
        stop = order.firsts[group + 1] if order.look_ahead else moments
        return order.starts[order.firsts[group]], order.starts[stop]

    def _with_known(
        self, which: int, moments: Array, sums: Array, counts: Array
    ) -> tuple[Array, Array]:
        """Take a group's fitted rows where they outnumber the call's, or all lie in its past."""
        if self.known is None or self.found is None:
            return sums, counts
        xp, found = self.xp, self.found[self.order.group[moments]]
        known = self.known.counts[found]
        total = self.known.means[which][found].astype(np.float64) * known
        if self.order.look_ahead:
            more = known > self.totals[_NUMBERS].over(self._group_rows(moments))[1]
            return xp.where(more, total, sums), xp.where(more, known, counts)
        past = (self.order.times[moments] > self.known.latest[found])[:, None]
        return sums + past * total, counts + past * known

    def _group_sums(self, which: int, moments: Array) -> tuple[Array, Array]:
        return self._with_known(which, moments, *self.totals[which].over(self._group_rows(moments)))

    def standardise(self, usual: Array | None = None) -> Array:
        """Measure each reading from its group's mean, in its group's mean absolute deviation.

        Small groups have the `usual` (p,) deviation. It is returned, and by default measured here.
        """
        xp, order = self.xp, self.order

        def level(moments: Array) -> Array:
            sums, counts = self._group_sums(_NUMBERS, moments)
            return sums / xp.maximum(counts, 1)

        self.scores = self._by_chunks(lambda m: self.numbers[m] - level(m))
        sizes = xp.abs(self.scores)[order.moment[order.rows]]
        self.totals.append(Totals(order.backend, sizes))
        if usual is None:
            sums, counts = self.totals[_SPREADS].over((order.starts[:1], order.starts[-1:]))
            usual = xp.maximum(sums / xp.maximum(counts, 1), 1e-9)[0]

        def spread(moments: Array) -> Array:
            sums, counts = self._group_sums(_SPREADS, moments)
            own = xp.maximum(sums / xp.maximum(counts, 1), 1e-3 * usual)
            return xp.where(counts >= _SPREAD_ROWS, own, usual)

        self.spreads = self._by_chunks(spread)
        self.scores /= self.spreads
        return usual

    def compare_groups(self, season: Season) -> None:
        """Replace the scores by their mean in the other groups at the same time."""
        xp, order, self.season = self.xp, self.order, season
        if not order.look_ahead or len(order.hashes) == 1:
            self.peers, self.scores = None, None
            return

        def completed(moments: Array) -> Array:
            """A gap in one group would otherwise pass for a change in all."""
            own = self.scores[moments]
            return xp.where(xp.isnan(own), self.seen.sides(moments).near.line(xp, self.scores), own)

        times = xp.where(order.hashes[order.group] % 2 == 1, order.times, np.inf)
        by_time, places = xp.argsort(times, kind="stable"), xp.empty(len(times), np.int64)
        places[by_time], ordered = xp.arange(len(times)), times[by_time]
        totals = Totals(order.backend, self._by_chunks(lambda m: completed(by_time[m])))
        self.scores = None

        def peers(moments: Array) -> Array:
            own = places[moments], places[moments] + 1
            found = _mean(xp, *totals.over(spans(xp, ordered, times[moments]), less=own))
            return xp.where(xp.isinf(times[moments])[:, None], np.nan, found)

        self.peers = self._by_chunks(peers)

    def summary(self) -> KnownGroups:
        xp, order = self.xp, self.order
        groups = xp.nonzero(order.hashes % 2 == 1)[0]
        first, stop = order.firsts[groups], order.firsts[groups + 1]
        found = [totals.over((order.starts[first], order.starts[stop])) for totals in self.totals]
        means = [sums / xp.maximum(counts, 1) for sums, counts in found]
        means += [xp.zeros(means[0].shape)] * (3 - len(means))
        return KnownGroups(
            order.hashes[groups],
            xp.pad(order.times[stop - 1], (0, 1)),
            xp.pad(found[0][1], ((0, 1), (0, 0))),
            xp.pad(xp.stack(means).astype(np.float32), ((0, 0), (0, 1), (0, 0))),
        )

    def departures(self, rows: Array, numbers: Array) -> Array:
        """How far the rows' `numbers` lie from the line between their neighbours, in spreads."""
        xp, moments = self.xp, self.order.moment[rows]
        sides = self.seen.sides(moments)
        found = (numbers - sides.near.line(xp, self.numbers)) / self.spreads[moments]
        return xp.where(sides.has_before | sides.has_after, found, np.nan)

    def evidence(
        self, rows: Array, start: Array, moves: Array, examples: Array, reach: Reach, step: float
    ) -> Evidence:
        """What the other rows say of the cells of `rows`, whose own estimate is `start`.

        `moves` are the departures that the rest of each row leads one to expect. `examples` is
        bool: the cells whose own value is among the readings, and must be kept from them.
        """
        xp, order, moments = self.xp, self.order, self.order.moment[rows]
        span = self._rows_of(moments)
        less = _block(xp, span, order.places[rows], examples, reach.mates & order.look_ahead)
        mates = [totals.over(span, less) for totals in self.totals[:2]]
        if not order.timed:
            mates = [self._with_known(k, moments, *pair) for k, pair in enumerate(mates)]
        n_mates = mates[0][1]
        levels = xp.where(n_mates[:, self.categories] > 0, self.codes[moments], np.nan)
        terms, kinds = [-start, *_shrunk(mates)], _ALONE + xp.minimum(n_mates, 2)
        if not order.timed:
            return Evidence(terms, kinds, [terms[1], n_mates.astype(np.float64)], levels)

        sides = self.seen.sides(moments, reach.back, reach.ahead)
        near, any_side = sides.near, sides.has_before | sides.has_after
        group = list(_shrunk(self._others_in_group(rows, sides, examples)))
        line = xp.where(any_side, near.line(xp, self.numbers), start)
        spread = self.spreads[moments]
        in_time = [line - start, *self._along(sides, line), moves * spread]
        terms += [xp.where(any_side, term, 0.0) for term in in_time]
        terms += [*group, *(spread * term for term in self._shared(moments, near, any_side))]

        now = order.times[moments][:, None]
        back, ahead = (xp.abs(now - order.times[at]) / step for at in (near.before, near.after))
        both = sides.has_before & sides.has_after
        # The variance of a random walk that is pinned at one end, or at both.
        distance = xp.where(both, back * ahead / xp.where(both, back + ahead, 1.0), back)
        by_distance = xp.where(
            both,
            sum(distance > edge for edge in _BETWEEN),
            len(_BETWEEN) + 1 + sum(distance > edge for edge in _BEYOND),
        )
        kinds = xp.where((n_mates == 0) & any_side, by_distance, kinds)
        earlier, later = (pick(xp, self.numbers, at) for at in (near.before, near.after))
        hints = [line, xp.where(any_side, later - earlier, 0.0), group[0]]
        hints.append(xp.where(any_side, xp.minimum(distance, _FAR), _FAR))
        if len(self.categories):
            codes = [pick(xp, self.codes, at[:, self.categories]) for at in near[:2]]
            codes = [xp.where(any_side[:, self.categories], one, -1.0) for one in codes]
            nearest = xp.where(near.weight[:, self.categories] > 0.5, codes[1], codes[0])
            levels = xp.where(xp.isnan(levels) & (nearest >= 0), nearest, levels)
            hints[0][:, self.categories], hints[1][:, self.categories] = codes
        return Evidence(terms, kinds, hints, levels)

    def _others_in_group(
        self, rows: Array, sides: Sides, examples: Array
    ) -> list[tuple[Array, Array]]:
        """A group's sums and counts, without what lies between an example's two readings."""
        xp, order, moments = self.xp, self.order, self.order.moment[rows]
        span = self._group_rows(moments)
        first, stop = span[0][:, None], span[1][:, None]
        low = xp.where(sides.has_before, order.starts[sides.near.before + 1], first)
        high = xp.where(sides.has_after, order.starts[sides.near.after], stop)
        if order.look_ahead:
            block = _block(xp, span, order.places[rows], examples, True)
            low, high = xp.minimum(low, block[0]), xp.maximum(high, block[1])
        less = low, xp.where(examples, high, low)
        return [self._with_known(k, moments, *self.totals[k].over(span, less)) for k in range(2)]

    def _along(self, sides: Sides, line: Array) -> Iterator[Array]:
        """What the series itself suggests: the misses nearby, its bends, and its local means."""
        xp, order, near = self.xp, self.order, sides.near
        yield near.line(xp, self.misses)
        yield sides.next.line(xp, self.misses)
        yield sides.next.line(xp, self.numbers) - line
        yield near._replace(weight=xp.rint(near.weight)).line(xp, self.numbers) - line
        group = order.group[near.before]
        low = xp.where(sides.has_before, near.before - _WINDOW + 1, near.after)
        high = xp.where(sides.has_after, near.after + _WINDOW, near.before + 1)
        window = xp.maximum(low, order.firsts[group]), xp.minimum(high, order.firsts[group + 1])
        between = xp.minimum(near.before + 1, near.after), near.after
        span, less = ((order.starts[a], order.starts[b]) for a, b in (window, between))
        yield _mean(xp, *self.totals[_NUMBERS].over(span, less)) - line
        yield _mean(xp, *self.totals[_MISSES].over(span, less))

    def _shared(self, moments: Array, near: Anchors, any_side: Array) -> Iterator[Array]:
        """The season and the other groups: now, and now against the cell's two readings."""
        xp, order = self.xp, self.order
        placed = (order.hashes[order.group[moments]] % 2 == 1)[:, None]
        now, before, after = (self.season.at(xp, order.times[m]) for m in (moments, *near[:2]))
        then = before + (after - before) * near.weight
        yield xp.where(placed, now, 0.0)
        yield xp.where(any_side, now - then, 0.0)
        if self.peers is None:
            yield from [xp.zeros(now.shape)] * 2
            return
        now = self.peers[moments]
        for term in (now, xp.where(any_side, now - near.line(xp, self.peers), 0.0)):
            yield xp.where(xp.isnan(term), 0.0, term)


def _mean(xp: Array, sums: Array, counts: Array) -> Array:
    return xp.where(counts > 0, sums / xp.maximum(counts, 1), np.nan)


def _shrunk(totals: list[tuple[Array, Array]]) -> Iterator[Array]:
    return (sums / (counts + prior) for sums, counts in totals for prior in _PRIOR_ROWS)


def _block(
    xp: Array, span: tuple[Array, Array], places: Array, examples: Array, allowed: Array
) -> tuple[Array, Array]:
    """The part of `span` to leave out: an example's own eighth, or all if none is `allowed`.

    Leaving out the row alone would let a tree that knows the group work its value out.
    """
    first, stop = span[0][:, None], span[1][:, None]
    size = xp.maximum(-((first - stop) // _BLOCKS), 1)
    low = first + (places[:, None] - first) // size * size
    high = xp.where(examples, xp.minimum(low + size, stop), low)
    allowed = xp.asarray(allowed)
    return xp.where(allowed, low, first), xp.where(allowed, high, stop)

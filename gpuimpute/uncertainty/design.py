"""The terms of the regression that gives a column its trend, and their values in the tables.

A number is one term, and a category has an indicator for each of its commonest levels. A column's
regression takes the terms that are most correlated with it, and products of the strongest. With
groups it also takes their means over the group, and with times their values at the neighbours.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import TERM_LIMIT, TERM_UNIT, Array, Terms
from gpuimpute.imputation.layout import Layout
from gpuimpute.models.correlation import correlation_strengths, strongest
from gpuimpute.storage import checks
from gpuimpute.tags import stored
from gpuimpute.uncertainty.completions import Completions, Purpose
from gpuimpute.uncertainty.steps import Step, Task
from gpuimpute.uncertainty.timeline import TimeNeighbours

# More of any of these would follow more relations, at a cost that grows with the square of their
# sum, and with more noise in a short table.
_MOST_TARGETS = 4  # a category has a trend for each of this many of its commonest levels
_MOST_LEVELS = 12  # and enters the trends of other columns with this many
_MOST_SIMPLE = 48
_N_SQUARED, _N_CUBED = 3, 2  # the strongest terms, which also enter in products of two and of three
_MOST_SHARED = 8  # the terms that also enter as group means, and at the neighbours in time
_ROWS_A_TERM = 8
_N_SPREAD_TERMS = 3  # the strongest terms, on which the size of the residuals may depend
_COLUMNS_AT_ONCE = 64  # whose correlations are computed together; more would take more memory
_CONSTANT = (-1, -1, -1)  # as a product of no terms


@stored("design plan")
@dataclass(frozen=True)
class DesignPlan:
    """The q columns of a design matrix, in this order.

    1. `terms`: the k targets, the simple predictors, their products, and the constant.
    2. The group's means of the first `n_averaged` predictors.
    3. The first `n_lagged` of `terms`, interpolated between the row's neighbours in time.
    4. If it `uses_network`, the estimate from the other groups, and that interpolated likewise.
    """

    terms: Terms
    n_targets: int
    n_averaged: int
    n_lagged: int
    # (r, 2) int64: how far the gaps of this step look for their neighbours. An observed row looks
    # as far as a random one of them, or it would have the easier task.
    distances: Array
    uses_network: bool = False

    @property
    def width(self) -> int:
        return self.terms.count + self.n_averaged + self.n_lagged + 2 * self.uses_network

    @property
    def constant(self) -> int:
        return self.terms.count - 1

    def simple_terms(self, start: int, stop: int) -> Terms:
        terms, part = self.terms, slice(start, stop)
        simple = terms.columns[part], terms.levels[part], terms.centres[part], terms.factors[part]
        return Terms(*simple, terms.products[:0])

    def check(self, n_columns: int) -> None:
        terms = self.terms
        checks.check_type(terms, Terms)
        n_simple = len(terms.columns)
        for array in (terms.columns, terms.levels):
            checks.check_array(array, np.int32, (n_simple,), "terms")
        for array in (terms.centres, terms.factors):
            checks.check_finite(array, (n_simple,), "terms")
        checks.check_array(terms.products, np.int32, (None, 3), "products")
        checks.check_indices(terms.columns, n_columns, "terms")
        checks.check_indices(terms.products + 1, n_simple + 1, "products")
        checks.check_whole(self.n_targets, 1, n_simple, "number of trends")
        checks.check_whole(self.n_averaged, 0, n_simple - self.n_targets, "number of means")
        checks.check_whole(self.n_lagged, 0, n_simple, "number of lags")
        checks.check_array(self.distances, np.int64, (None, 2), "distances")
        checks.check_indices(self.distances, 2**62, "distances")
        checks.require(bool(len(self.distances)) == bool(self.n_lagged), "distances")
        checks.check_type(self.uses_network, bool)
        checks.require(self.n_lagged or not self.uses_network, "network")


@dataclass(frozen=True)
class Choice:
    """A design, and what only fitting needs to know about it. The arrays are on the host."""

    plan: DesignPlan
    predictors: np.ndarray  # the design's columns on which the targets are regressed
    owners: np.ndarray  # for each of the simple terms, its column of the table
    target_scale: tuple[float, float]  # the centre and the factor of the first target
    quadratic: np.ndarray  # the strongest predictors and their products of two, if rows allow all
    cubic: np.ndarray  # the products of three

    @property
    def spread_terms(self) -> np.ndarray:
        return self.predictors[:_N_SPREAD_TERMS]


class TermCatalogue:
    """All the simple terms of a table, and how strongly they are related.

    Parameters
    ----------
    sample : host (n, p) float64, with NaN for gaps
    quantiles : for each column that is drawn, a host array that stands for its observed values

    Attributes
    ----------
    owners, levels : for each term, its column, and the level that it indicates or -1 for a number
    centres, factors : what standardises each term, so that a standard deviation is TERM_UNIT
    """

    def __init__(
        self,
        backend: Backend,
        layout: Layout,
        sample: np.ndarray,
        quantiles: dict[int, np.ndarray],
    ) -> None:
        self.backend, self.layout = backend, layout
        # A number has one term. So has a category of two levels, as a second would add nothing.
        widths = np.where(layout.n_levels > 2, np.minimum(layout.n_levels, _MOST_LEVELS), 1)
        self.owners = np.repeat(np.arange(layout.n_columns, dtype=np.int32), widths)
        self._starts = np.concatenate([[0], np.cumsum(widths)])
        places = np.arange(len(self.owners)) - self._starts[self.owners]
        self.levels = np.where(layout.n_levels[self.owners] > 0, places, -1).astype(np.int32)

        self.centres, deviations = np.zeros((2, len(self.owners)))
        for column, values in quantiles.items():
            own = self._terms_of(column)
            raw = _raw_terms(values[:, None], self.levels[own])
            self.centres[own], deviations[own] = raw.mean(axis=0), raw.std(axis=0)
        self.factors = TERM_UNIT / np.where(deviations > 1e-100, deviations, 1.0)
        self._sample = _raw_terms(sample[:, self.owners], self.levels)
        self._strengths: dict[int, np.ndarray] = {}

    def related_columns(self, step: Step) -> np.ndarray:
        """Return the columns that may inform a step, the most correlated first."""
        owners = self.owners[self._ranked(step)]
        return owners[np.sort(np.unique(owners, return_index=True)[1])]

    def choose(
        self,
        step: Step,
        n_donors: int,
        n_groups: int,
        distances: np.ndarray | None,
        has_network: bool = False,
    ) -> Choice:
        """Choose as many terms as `n_donors` rows can support. `distances` is for a series."""
        targets = self._terms_of(step.column)[:_MOST_TARGETS]
        most = n_donors // _ROWS_A_TERM
        simple = self._ranked(step)[: min(_MOST_SIMPLE, most)]
        k, n_simple = len(targets), len(simple)

        if step.whole_groups:
            products, n_averaged, n_lagged = [], n_simple, 0
        else:
            products = _products(k, n_simple)
            n_averaged = min(n_simple, _MOST_SHARED, n_groups // _ROWS_A_TERM)
            n_lagged = 0 if distances is None else k + min(n_simple, _MOST_SHARED)

        # The design's columns, by kind. If the rows cannot support all, the first kinds are kept.
        uses_network = has_network and n_lagged > 0
        sizes = [k, n_simple, len(products), 1, n_averaged, n_lagged, 2 * uses_network]
        _, plain, multiplied, _, averaged, lagged, network = np.split(
            np.arange(sum(sizes)), np.cumsum(sizes)[:-1]
        )
        kinds = [lagged[:k], plain, network, averaged, lagged[k:], multiplied]
        predictors = averaged if step.whole_groups else np.concatenate(kinds)[:most]

        chosen, to_device = np.concatenate([targets, simple]), self.backend.to_device
        terms = Terms(
            columns=to_device(self.owners[chosen]),
            levels=to_device(self.levels[chosen]),
            centres=to_device(self.centres[chosen]),
            factors=to_device(self.factors[chosen]),
            products=to_device(np.array([*products, _CONSTANT], np.int32)),
        )
        distances = np.empty((0, 2), np.int64) if distances is None else distances
        plan = DesignPlan(terms, k, n_averaged, n_lagged, to_device(distances), uses_network)
        scale = float(self.centres[targets[0]]), float(self.factors[targets[0]])
        is_cubic = np.array([product[2] >= 0 for product in products], bool)
        quadratic = np.concatenate([plain[:_N_SQUARED], multiplied[~is_cubic]])
        if not set(quadratic.tolist()) <= set(predictors.tolist()):
            quadratic = quadratic[:0]
        owners = self.owners[chosen]
        return Choice(plan, predictors, owners, scale, quadratic, multiplied[is_cubic])

    def _terms_of(self, column: int) -> np.ndarray:
        return np.arange(self._starts[column], self._starts[column + 1])

    def _ranked(self, step: Step) -> np.ndarray:
        """Return the terms that may inform a step, the most correlated first."""
        if step.column not in self._strengths:
            self._measure_from(step.column)
        allowed = self.layout.may_inform(step.column, self.owners)
        for column in step.unknown:
            allowed = allowed & (self.owners != column)
        ranking = strongest(self._strengths[step.column], allowed=allowed)
        return ranking[ranking >= 0]

    def _measure_from(self, column: int) -> None:
        """Measure each term's strongest correlation with `column`, and with those around it."""
        first = column - column % _COLUMNS_AT_ONCE
        bounds = self._starts[first : first + _COLUMNS_AT_ONCE + 1]
        by_term = correlation_strengths(self._sample[:, bounds[0] : bounds[-1]], self._sample)
        by_column = np.maximum.reduceat(by_term, bounds[:-1] - bounds[0], axis=0)
        self._strengths.update(enumerate(by_column.astype(np.float32), first))


def _raw_terms(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """A number as it is, and the indicator of a level. A gap stays NaN."""
    return np.where((levels < 0) | np.isnan(values), values, values == levels)


def _products(first: int, n_simple: int) -> list[tuple[int, ...]]:
    """The products among the strongest of `n_simple` terms, which are numbered from `first`."""
    squared, cubed = (range(first, first + min(n_simple, n)) for n in (_N_SQUARED, _N_CUBED))
    pairs = [(*pair, -1) for pair in combinations_with_replacement(squared, 2)]
    triples = [three for three in combinations_with_replacement(cubed, 3) if len(set(three)) > 1]
    return [*pairs, *triples]


class Design:
    """The design matrices of the m tables for one task, computed for whichever rows are asked.

    `rows` is always (m, g) int64, or (1, g) if the tables share them. All terms are whole numbers.
    """

    def __init__(self, completions: Completions, task: Task, plan: DesignPlan) -> None:
        self.completions, self.plan = completions, plan
        self.backend, self.xp = completions.backend, completions.xp
        self._group_means = self._average_over_groups() if plan.n_averaged else None
        self.neighbours = self._find_neighbours(task) if plan.n_lagged else None
        self._from_network = self._network_term(task.step.column) if plan.uses_network else None

    def in_pieces(self, rows: Array) -> Iterator[Array]:
        """Yield the (m, g, q) design of `rows`, in pieces of rows that fit the memory budget."""
        bytes_a_row = 8 * self.completions.m * self.plan.width
        # Several arrays of this size are alive at once.
        step = max(1, self.backend.budget // (8 * bytes_a_row))
        for first in range(0, rows.shape[1], step):
            yield self._at(self.backend.to_device(rows[:, first : first + step]))

    def _at(self, rows: Array) -> Array:
        xp, completions = self.xp, self.completions
        parts = [self.backend.evaluate_terms(self.plan.terms, completions.tables, rows)]
        if self._group_means is not None:
            assert completions.groups is not None
            groups = completions.groups.group_of_row[rows]
            parts.append(self._group_means[completions.table_numbers, groups])
        if self.neighbours is not None:
            lagged = self.plan.simple_terms(0, self.plan.n_lagged)
            before, after = (
                self.backend.evaluate_terms(lagged, completions.tables, side[rows])
                for side in (self.neighbours.before, self.neighbours.after)
            )
            weight = self.neighbours.weight[rows][:, :, None]
            parts.append(before + xp.rint((after - before) * weight))
            if self._from_network is not None:
                now, before, after = (
                    self._from_network[completions.table_numbers, at][:, :, None]
                    for at in (rows, self.neighbours.before[rows], self.neighbours.after[rows])
                )
                parts += [now, before + xp.rint((after - before) * weight)]
        return parts[0] if len(parts) == 1 else xp.concatenate(parts, axis=2)

    def _network_term(self, column: int) -> Array:
        """Return the (m, n) estimates from the other groups, on the scale of the target's term."""
        xp, terms = self.xp, self.plan.terms
        estimates = self.completions.from_network[column].astype(np.float64)
        scaled = xp.nan_to_num((estimates - terms.centres[0]) * terms.factors[0])
        return xp.rint(xp.clip(scaled, -TERM_LIMIT, TERM_LIMIT))

    def _average_over_groups(self) -> Array:
        """Return the (m, G, n_averaged) means of each group."""
        groups, plan = self.completions.groups, self.plan
        assert groups is not None
        averaged = plan.simple_terms(plan.n_targets, plan.n_targets + plan.n_averaged)
        terms = self.backend.evaluate_terms(averaged, self.completions.tables, groups.rows[None])
        sizes = groups.group_starts[1:] - groups.group_starts[:-1]
        return self.xp.rint(
            sum_stretches(self.backend, terms, groups.group_starts) / sizes[:, None]
        )

    def _find_neighbours(self, task: Task) -> TimeNeighbours:
        completions, usual = self.completions, self.plan.distances
        assert completions.timeline is not None
        n_rows = len(completions.tables)
        chances = completions.shared_uniforms(n_rows, Purpose.DISTANCE, *task.step.stream)
        distances = usual[(chances * len(usual)).astype(np.int64)]
        if task.distances is not None:
            distances[task.rows] = task.distances
        return completions.timeline.neighbours(distances)


def sum_stretches(backend: Backend, terms: Array, starts: Array) -> Array:
    """Return the (m, G, q) sums of (m, n, q) whole `terms` between the (G + 1,) `starts`."""
    xp, (m, n_rows, width) = backend.xp, terms.shape
    running = xp.zeros((m, n_rows + 1, width), np.int64)
    running[:, 1:] = xp.cumsum(terms.astype(np.int64), axis=1)
    at_starts = running[:, starts]
    return (at_starts[:, 1:] - at_starts[:, :-1]).astype(np.float64)

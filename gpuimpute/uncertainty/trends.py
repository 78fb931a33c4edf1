"""Regressions for trees to split on. Without them, draws flatten slopes.

Every sum on the device is of whole numbers below 2**53, so its order cannot change it.
"""

from __future__ import annotations

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array
from gpuimpute.imputation.state import Layout
from gpuimpute.uncertainty.panel import Panel
from gpuimpute.uncertainty.steps import Step

N_TRENDS = 4  # a category has a trend for each of this many of its commonest levels

_LEVELS = 12  # and enters other columns' trends with this many
_MAX_TERMS = 48
_ROWS_A_TERM = 8
_N_MULTIPLIED = 3  # the strongest terms also enter as squares and products
_N_AVERAGED = 8  # and as their means over the group, and over the neighbours in time
_UNIT, _REACH = 2**10, 2**13  # terms count 1024ths of a standard deviation, up to 8 deviations
_SLOPE_UNIT = 2**20
_RIDGE = 0.1  # in rows; only there to keep collinear terms solvable
_SAMPLE_ROWS = 2**13
_LEAST_SPREAD = 0.3  # of the usual one
_CHANCE = 2.0  # times the rows' noise that each term explains by chance, in a bootstrap sample


class Terms:
    """How columns become terms: a standardised number, or an indicator for each common level.

    Parameters
    ----------
    values : host (n, p) float64 with NaN for gaps
    layout : says which columns may inform which.
    """

    def __init__(self, values: np.ndarray, layout: Layout) -> None:
        self.n_levels = n_levels = layout.n_levels
        widths = np.where(n_levels > 2, np.minimum(n_levels, _LEVELS), 1)
        self.starts = np.concatenate([[0], np.cumsum(widths)])
        self.owner = np.repeat(np.arange(len(widths)), widths)
        self.centres, self.spreads = np.zeros((2, len(self.owner)))
        for j, column in enumerate(values.T):
            if len(known := self._raw(np, j, column[~np.isnan(column)])):
                self.centres[self.of(j)], self.spreads[self.of(j)] = known.mean(0), known.std(0)
        self.spreads[self.spreads == 0] = 1
        sample = values[:: -(-len(values) // _SAMPLE_ROWS)]
        parts = [self.score(np, j, column) for j, column in enumerate(sample.T)]
        self._sample = np.concatenate(parts or [sample], axis=1).astype(np.float64)
        self._usable, self._allowed = layout.predictors[self.owner], layout.allowed
        self._rankings: dict[int, np.ndarray] = {}

    def of(self, column: int) -> slice:
        return slice(self.starts[column], self.starts[column + 1])

    def score(self, xp: Array, column: int, values: Array) -> Array:
        """Return the int16 terms of `values` along a new last axis. Those of a gap are 0."""
        centres, spreads = (xp.asarray(a[self.of(column)]) for a in (self.centres, self.spreads))
        scores = xp.clip(
            (self._raw(xp, column, values) - centres) / spreads * _UNIT, -_REACH, _REACH
        )
        return xp.where(xp.isnan(values)[..., None], 0.0, xp.rint(scores)).astype(np.int16)

    def ranked(self, step: Step) -> np.ndarray:
        """Return the terms that may inform a step, the most correlated first."""
        if (column := step.column) not in self._rankings:
            allowed = True if self._allowed is None else self._allowed[column, self.owner]
            others = np.flatnonzero(self._usable & (self.owner != column) & allowed)
            strength = np.abs(self._sample[:, self.of(column)].T @ self._sample).max(axis=0)
            self._rankings[column] = others[np.argsort(-strength[others], kind="stable")]
        ranking = self._rankings[column]
        return ranking[~np.isin(self.owner[ranking], step.unknown)] if step.unknown else ranking

    def related(self, step: Step) -> np.ndarray:
        """Return the columns that may inform a step, the most correlated first."""
        owners = self.owner[self.ranked(step)]
        return owners[np.sort(np.unique(owners, return_index=True)[1])]

    def _raw(self, xp: Array, column: int, values: Array) -> Array:
        if not self.n_levels[column]:
            return values[..., None]
        return values[..., None] == xp.arange(int(self.starts[column + 1] - self.starts[column]))


class Trends:
    """The terms of m copies of a table, and regressions of a column on the others' terms."""

    def __init__(self, backend: Backend, terms: Terms, panel: Panel | None, tables: Array) -> None:
        self.backend, self.terms, xp = backend, terms, backend.xp
        self.panel = panel if panel is not None and panel.n_groups > 1 else None
        parts = [terms.score(xp, j, tables[:, :, j]) for j in range(tables.shape[2])]
        self.scores = xp.concatenate(parts, axis=2)  # (m, n, all terms) int16

    def write(self, column: int, rows: Array, values: Array) -> None:
        """Note that (g,) `rows` now hold (m, g) `values`."""
        own = self.scores[:, :, self.terms.of(column)]
        own[:, rows] = self.terms.score(self.backend.xp, column, values)

    def fit(
        self,
        step: Step,
        donors: np.ndarray,
        weights: Array,
        neighbours: tuple[np.ndarray, np.ndarray] | None,
        rng: np.random.Generator,
    ) -> tuple[Array, Array]:
        """Return (m, n, k) trends, in encoded units for a number, and (m, n) spreads about them.

        They are fitted to host (n,) bool `donors`, with (m, n) `weights`.
        """
        xp = self.backend.xp
        target = self.scores[:, :, self.terms.of(step.column)][:, :, :N_TRENDS].astype(np.float64)
        n_donors = int(donors.sum())
        design = self._design(step, target, neighbours, n_donors // _ROWS_A_TERM)
        trends = self._regress(design, target, weights)[0]
        if self.panel is not None and not step.whole_groups:
            trends += self._group_effects(target - trends, donors, rng)
        # How large the misses are may depend on the row too, as it does beside an interaction.
        sizes = xp.minimum(xp.abs(target - trends)[:, :, :1], _REACH)
        few = xp.concatenate(
            [xp.clip(trends[:, :, :1], -_REACH, _REACH), design[:, :, :_N_MULTIPLIED]], axis=2
        )
        spreads, usual, trust = self._regress(few, sizes, weights)
        spreads = xp.maximum(usual + trust * (spreads - usual), _LEAST_SPREAD * usual) + 1
        unit = self.terms.spreads[self.terms.of(step.column)][0] / _UNIT
        return trends * unit, spreads[:, :, 0]

    def _regress(self, design: Array, target: Array, weights: Array) -> tuple[Array, Array, Array]:
        """Least squares for each table. Returns whole (m, n, k) estimates.

        Two (m, 1, k) arrays follow: the target's mean, and the share of the estimates' departures
        from it that is not noise.
        """
        backend, xp, q = self.backend, self.backend.xp, design.shape[2]
        both = xp.concatenate([design, target, xp.ones_like(target[:, :, :1])], axis=2)
        products = backend.to_host(xp.matmul((both * weights[:, :, None]).transpose(0, 2, 1), both))
        count = products[:, -1:, -1:]
        means = products[:, -1:] / count
        scatter = products - products[:, :, -1:] * means
        ridge = _RIDGE * _UNIT**2 * np.eye(q)
        slopes = np.linalg.solve(scatter[:, :q, :q] + ridge, scatter[:, :q, q:-1])
        explained = (slopes * scatter[:, :q, q:-1]).sum(axis=1, keepdims=True)
        noise = np.diagonal(scatter, axis1=1, axis2=2)[:, None, q:-1] / count
        trust = np.clip(1 - _CHANCE * q * noise / np.maximum(explained, 1e-300), 0, 1)
        intercepts = np.rint(means[:, :, q:-1] - means[:, :, :q] @ slopes)
        found = xp.rint(
            xp.matmul(design, backend.to_device(np.rint(slopes * _SLOPE_UNIT))) / _SLOPE_UNIT
        )
        return found + backend.to_device(intercepts), *map(
            backend.to_device, (means[:, :, q:-1], trust)
        )

    def _design(
        self, step: Step, target: Array, neighbours: tuple[np.ndarray, np.ndarray] | None, most: int
    ) -> Array:
        """Return (m, n, q) whole numbers, with q at most `most`."""
        backend, xp = self.backend, self.backend.xp
        chosen = self.terms.ranked(step)[: min(_MAX_TERMS, most)]
        plain = self.scores[:, :, backend.to_device(chosen)].astype(np.float64)
        if step.whole_groups:
            return self._group_means(plain)
        parts = [plain]
        if self.panel is not None:
            n_averaged = min(_N_AVERAGED, self.panel.n_groups // _ROWS_A_TERM)
            parts.append(self._group_means(plain[:, :, :n_averaged]))
        if neighbours is not None:
            rows, later = map(backend.to_device, neighbours)
            series = xp.concatenate([target, plain[:, :, :_N_AVERAGED]], axis=2)
            before, after = series[:, rows[:, 0]], series[:, rows[:, 1]]
            between = before + xp.rint((after - before) * later[:, None])
            parts = [between[:, :, : target.shape[2]], *parts, between[:, :, target.shape[2] :]]
        left, right = map(backend.to_device, np.triu_indices(min(_N_MULTIPLIED, len(chosen))))
        products = xp.rint(plain[:, :, left] * plain[:, :, right] / _UNIT)
        parts.append(xp.clip(products, -_REACH, _REACH))
        if len(chosen) > 1:
            one, other = plain[:, :, :1], plain[:, :, 1:2]
            cubes = [one * other * third / _UNIT**2 for third in (one, other)]
            parts += [xp.clip(xp.rint(cube), -_REACH, _REACH) for cube in cubes]
        return xp.concatenate(parts, axis=2)[:, :, :most]

    def _group_sums(self, terms: Array) -> Array:
        """Return (m, n_groups, q) float64 sums of (m, n, q) whole numbers."""
        assert self.panel is not None
        to_device, xp = self.backend.to_device, self.backend.xp
        running = xp.cumsum(terms[:, to_device(self.panel.order)].astype(np.int64), axis=1)
        ends = running[:, to_device(self.panel.starts[1:] - 1)].astype(np.float64)
        return xp.concatenate([ends[:, :1], ends[:, 1:] - ends[:, :-1]], axis=1)

    def _group_means(self, terms: Array) -> Array:
        assert self.panel is not None
        sizes = self.backend.to_device(np.diff(self.panel.starts)[:, None])
        means = self.backend.xp.rint(self._group_sums(terms) / sizes)
        return means[:, self.backend.to_device(self.panel.groups)]

    def _group_effects(
        self, residuals: Array, donors: np.ndarray, rng: np.random.Generator
    ) -> Array:
        """Draw each group's random intercept, given its donors' (m, n, k) `residuals`.

        With variances s within groups and t between, the intercept of a group whose c donors have
        the mean r is normal, with mean w r and variance (1 - w) t, where w = c t / (c t + s).
        """
        assert self.panel is not None
        backend, groups = self.backend, self.panel.groups
        residuals = backend.xp.clip(residuals, -4 * _REACH, 4 * _REACH)
        residuals *= backend.to_device(donors)[:, None]
        counts = np.bincount(groups[donors], minlength=self.panel.n_groups)[:, None]
        n, n_seen = counts.sum(), np.count_nonzero(counts)
        if not 1 < n_seen < n:
            return backend.xp.zeros_like(residuals)
        sums = backend.to_host(self._group_sums(residuals))
        squares = backend.to_host((residuals.astype(np.int64) ** 2).sum(axis=1))[:, None]
        means, centre = sums / np.maximum(counts, 1), sums.sum(axis=1, keepdims=True) / n
        # The analysis of variance, with chi-squared draws in place of its degrees of freedom.
        within = squares - (sums * means).sum(axis=1, keepdims=True)
        within = np.maximum(within, 1) / rng.chisquare(n - n_seen, within.shape)
        between = (counts * (means - centre) ** 2).sum(axis=1, keepdims=True)
        between = between / rng.chisquare(n_seen - 1, between.shape) - within
        between = np.maximum(between, 0) * (n_seen - 1) / (n - (counts**2).sum() / n)
        share = counts * between / (counts * between + within)
        effects = rng.normal(share * (means - centre), np.sqrt((1 - share) * between))
        return backend.to_device(np.rint(effects))[:, backend.to_device(groups)]

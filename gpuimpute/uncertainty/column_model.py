"""The model of one step in each of the m tables: a trend, and trees whose leaves hold donors.

Each table learns from its own bootstrap sample of the observed rows, so that the tables differ by
the model's uncertainty. A random half of the rows varies as much and is quicker, so it serves in
the earlier passes and in long tables.

A gap goes down a tree and takes a random member of its leaf as its donor, as in mice's `cart`. A
category takes the donor's level. A number keeps the donor's place about the trend, and then takes
the nearest observed value. Otherwise the width of a leaf would blur a close relation a little more
in each pass.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import N_BINS, Array, Forest
from gpuimpute.models.forest import class_codes, fixed_point, make_batch
from gpuimpute.storage import checks
from gpuimpute.tags import stored
from gpuimpute.uncertainty.completions import Completions, ObservedValues, Purpose
from gpuimpute.uncertainty.design import Choice, Design, DesignPlan
from gpuimpute.uncertainty.precision import divide, fit_ratio, predicts_well, with_target_products
from gpuimpute.uncertainty.steps import Step, Task
from gpuimpute.uncertainty.trends import (
    GroupResiduals,
    LeastSquares,
    RandomIntercepts,
    Spread,
    cross_products,
    least_squares,
    predict,
    whole_slopes,
)

_LEAST_LEAF = 5  # Smaller leaves follow the data more closely, and repeat their donors more often.
_BAG, _FEW_ROWS = 0.8, 50  # Each of several trees takes this share, or all of so few rows.
_EDGE_ROWS = 2**10  # A trend's bins are cut at the quantiles of this many donors.


class Estimates(NamedTuple):
    """What the regression says about g rows of each table."""

    trends: Array  # (m, g, k)
    terms: Array  # (m, g, r): the design's columns that `Trend.kept_terms` lists


@stored("trend")
@dataclass(frozen=True)
class Trend:
    """The regression of each of the m tables. Its estimates are in the units of the terms."""

    design: DesignPlan
    coefficients: Array  # (m, q, k)
    kept_terms: Array  # (r,) int64: what `Spread` reads, from the first target to the constant
    intercepts: RandomIntercepts | None
    denominators: Array | None = None  # (m, q, 1), if the trend is a ratio as in `precision.py`

    def estimates(self, design: Design, effects: Array | None, rows: Array) -> Estimates:
        """`effects` holds each group's (m, G, k) intercepts, and `rows` is as in `Design`."""
        xp, completions = design.xp, design.completions
        pieces = [
            (self._predict(design.backend, piece), piece.take(self.kept_terms, axis=2))
            for piece in design.in_pieces(rows)
        ]
        trends, terms = pieces[0]
        if len(pieces) > 1:
            trends, terms = (xp.concatenate(parts, axis=1) for parts in zip(*pieces, strict=True))
        if effects is not None:
            assert completions.groups is not None
            trends += effects[completions.table_numbers, completions.groups.group_of_row[rows]]
        return Estimates(trends, terms)

    def _predict(self, backend: Backend, design: Array) -> Array:
        if self.denominators is None:
            return predict(backend, design, self.coefficients)
        return divide(backend, design, self.coefficients, self.denominators)


@stored("donor residuals")
@dataclass(frozen=True)
class Residuals:
    """How far each donor of a number lies from its trend."""

    spread: Spread
    scaled: Array  # (m, s) float32: each donor's residual, over the spread of its row
    centre: float  # an encoded value is ``centre + term / factor``
    factor: float


@stored("column model")
@dataclass(frozen=True)
class ColumnModel:
    """All that is needed to draw the gaps of one step, in m tables that each have s donors.

    The trees read a matrix with the tables side by side. A table's part of it holds the bins of
    `split_columns`, then those of the k trends, and in a series those of the two neighbours.
    """

    step: Step
    trend: Trend
    split_columns: Array  # int64
    trend_edges: Array  # (m * k, 255) float64
    forest: Forest  # one for each table; a leaf lists its donors by their number, from 0 to s - 1
    ranks: Array  # (m, s) int32: each donor's value, as a place in `ObservedValues.distinct`
    residuals: Residuals | None  # for a number

    def prepare(self, completions: Completions, task: Task, number: int) -> Sampler:
        """Return a function that draws the task's gaps in pass `number`, from the tables as now."""
        design, effects = Design(completions, task, self.trend.design), None
        if (intercepts := self.trend.intercepts) is not None:
            residuals = GroupResiduals.of(design, self.step.column, self.trend.coefficients)
            effects = intercepts.draw(design, residuals, (number, *task.step.stream))
        return self.sampler(design, effects, task.rows)

    def sampler(self, design: Design, effects: Array | None, rows: Array) -> Sampler:
        """As `prepare`, when the design and the groups' effects are at hand."""
        backend, xp, completions = design.backend, design.xp, design.completions
        observed, tables = completions.observed_in(self.step.column), completions.table_numbers
        trends, terms = self.trend.estimates(design, effects, rows[None])
        bins = _tree_inputs(
            design, self.step, self.split_columns, self.trend_edges, rows[None], trends
        )
        residuals = self.residuals
        spreads = None if residuals is None else residuals.spread.at(backend, terms, trends)

        def draw(chances: Array) -> Array:
            donors = backend.pick_members(self.forest, bins, chances)
            ranks = self.ranks[tables, donors]
            if residuals is not None:
                moved = trends[:, :, 0] + residuals.scaled[tables, donors] * spreads
                values = residuals.centre + moved / residuals.factor
                nearest = backend.search_sorted(observed.midpoints, values)
                ranks = xp.where(observed.is_common[ranks], ranks, nearest)
            return observed.distinct[ranks]

        return draw

    def check(self, m: int, n_columns: int, observed: ObservedValues) -> None:
        """Raise ValueError unless drawing is safe."""
        trend, design = self.trend, self.trend.design
        checks.check_type(trend, Trend)
        checks.check_type(design, DesignPlan)
        design.check(n_columns)
        k = design.n_targets
        checks.check_finite(trend.coefficients, (m, design.width, k), "slopes")
        if trend.denominators is not None:
            checks.check_finite(trend.denominators, (m, design.width, 1), "slopes")
        for indices, limit in ((trend.kept_terms, design.width), (self.split_columns, n_columns)):
            checks.check_array(indices, np.int64, (None,), "columns of a model")
            checks.check_indices(indices, limit, "columns of a model")
        if trend.intercepts is not None:
            checks.check_type(trend.intercepts, RandomIntercepts)
            trend.intercepts.check(m, k)
        checks.check_finite(self.trend_edges, (m * k, N_BINS - 1), "edges of trends")
        checks.check_array(self.ranks, np.int32, (m, None), "donors")
        checks.check_indices(self.ranks, len(observed.distinct), "donors")

        forest, width = self.forest, len(self.split_columns) + k + 2 * bool(design.n_lagged)
        checks.check_forest(forest, m, m * width)
        checks.check_offsets(forest.entry_offsets, len(forest.nodes), len(forest.labels), "leaves")
        checks.require(np.diff(forest.entry_offsets).all(), "leaves: one has no donor")
        checks.check_indices(forest.labels, self.ranks.shape[1], "donors")
        if (residuals := self.residuals) is not None:
            checks.check_type(residuals, Residuals)
            checks.check_type(residuals.spread, Spread)
            residuals.spread.check(m, len(trend.kept_terms))
            checks.check_array(residuals.scaled, np.float32, self.ranks.shape, "residuals")
            checks.require(k == 1 and np.isfinite(residuals.centre + residuals.factor), "scale")


# Turns (m, g) random numbers in (0, 1) into (m, g) drawn values.
Sampler = Callable[[Array], Array]


class DonorPool(NamedTuple):
    """The rows that a column's model may learn from."""

    rows: Array  # (d,) int64, shuffled
    ranks: Array  # (n,) int32: for each row of the table, as in `ColumnModel.ranks`
    n_levels: np.ndarray  # host (p,): those of the table's columns


class FittedStep(NamedTuple):
    model: ColumnModel
    regression: LeastSquares
    effects: Array | None  # (m, G, k): the intercepts that were drawn for the groups


def fit_column_model(
    design: Design,
    step: Step,
    choice: Choice,
    split_columns: np.ndarray,
    pool: DonorPool,
    *,
    n_donors: int,
    n_trees: int,
    number: int,
    with_groups: bool,
    with_ratio: bool,
) -> FittedStep:
    """Fit the model of `step` in pass `number`, to `n_donors` rows of each table as it is now."""
    backend, completions, plan = design.backend, design.completions, design.plan
    stream = (number, *step.stream)
    donors = _sample_donors(completions, pool.rows, n_donors, stream)

    with backend.stage("trend"):
        is_plain_number = not (pool.n_levels[step.column] or with_groups or plan.n_lagged)
        if with_ratio and is_plain_number and len(choice.quadratic):
            fitted = _fit_ratio_trend(design, choice, donors)
        else:
            fitted = _fit_plain_trend(design, step, choice, donors, stream, with_groups)
        trend, regression, effects, (trends, terms) = fitted
        residuals = None
        if not pool.n_levels[step.column]:
            spread = Spread.fit(backend, terms, trends)
            centre, factor = choice.target_scale
            values = (completions.values[:, step.column][donors] - centre) * factor
            scaled = (values - trends[:, :, 0]) / spread.at(backend, terms, trends)
            residuals = Residuals(spread, scaled.astype(np.float32), centre, factor)

    with backend.stage("grow"):
        columns, edges = backend.to_device(split_columns), _trend_edges(completions, trends)
        bins = _tree_inputs(design, step, columns, edges, donors, trends)
        extra_levels = [0] * plan.n_targets + [pool.n_levels[step.column]] * 2 * bool(plan.n_lagged)
        n_levels = np.concatenate([pool.n_levels[split_columns], extra_levels])
        n_classes = int(pool.n_levels[step.column])
        targets = completions.values[:, step.column][donors]
        forest = _grow(completions, bins, n_levels, targets, n_classes, n_trees, stream)
    model = ColumnModel(step, trend, columns, edges, forest, pool.ranks[donors], residuals)
    return FittedStep(model, regression, effects)


class _FittedTrend(NamedTuple):
    trend: Trend
    regression: LeastSquares
    effects: Array | None
    at_donors: Estimates


def _plain_trend(design: Design, choice: Choice, regression: LeastSquares) -> Trend:
    to_device, plan = design.backend.to_device, design.plan
    kept_terms = to_device(np.array([0, *choice.spread_terms, plan.constant]))
    return Trend(plan, to_device(regression.coefficients()), kept_terms, None)


def _fit_plain_trend(
    design: Design,
    step: Step,
    choice: Choice,
    donors: Array,
    stream: tuple[int, ...],
    with_groups: bool,
) -> _FittedTrend:
    """Fit a linear trend, and an intercept for each group if `with_groups`."""
    plan, products = design.plan, cross_products(design.backend, design.in_pieces(donors))
    regression = least_squares(products, choice.predictors, plan.n_targets, plan.constant)
    trend, effects = _plain_trend(design, choice, regression), None
    if with_groups:
        by_group = GroupResiduals.of(design, step.column, trend.coefficients)
        if intercepts := RandomIntercepts.fit(design, by_group, stream):
            trend = replace(trend, intercepts=intercepts)
            effects = intercepts.draw(design, by_group, stream)
    return _FittedTrend(trend, regression, effects, trend.estimates(design, effects, donors))


def _fit_ratio_trend(design: Design, choice: Choice, donors: Array) -> _FittedTrend:
    """Fit a number's trend as a ratio in the tables that show need of one, and else as linear."""
    backend, plan = design.backend, design.plan
    terms = np.append(choice.quadratic, plan.constant)
    on_device = backend.to_device(terms)
    pieces = (with_target_products(backend, piece, on_device) for piece in design.in_pieces(donors))
    products, own = cross_products(backend, pieces), slice(plan.width)
    regression = least_squares(products[:, own, own], choice.predictors, 1, plan.constant)
    plain, variances = _plain_trend(design, choice, regression), regression.variances[:, 0, 0]
    ratio = fit_ratio(products, terms, np.setdiff1d(choice.predictors, choice.cubic), variances)

    def with_ratio_in(tables: np.ndarray) -> _FittedTrend:
        trend, chosen = plain, tables[:, None, None]
        if tables.any():
            one = whole_slopes(np.arange(plan.width)[:, None] == plan.constant)
            above = np.where(chosen, ratio.numerators, regression.coefficients())
            below = np.where(chosen, ratio.denominators, one)
            trend = replace(
                plain, coefficients=backend.to_device(above), denominators=backend.to_device(below)
            )
        return _FittedTrend(trend, regression, None, trend.estimates(design, None, donors))

    fitted = with_ratio_in(ratio.varies)
    if not ratio.varies.any():
        return fitted
    misses = fitted.at_donors.terms[:, :, 0] - fitted.at_donors.trends[:, :, 0]
    kept = ratio.varies & predicts_well(backend, misses, variances)
    return fitted if (kept == ratio.varies).all() else with_ratio_in(kept)


def _sample_donors(
    completions: Completions, rows: Array, size: int, stream: tuple[int, ...]
) -> Array:
    """Return (m, size) of the shuffled `rows`. If `size` is their number, it is a bootstrap sample.

    Otherwise the rows are cut into `size` stretches, and each table takes a random row from every
    stretch. That samples without replacement, and needs no sorting.
    """
    stretches = completions.xp.arange(size)
    chances = completions.uniforms(stretches, Purpose.SAMPLE, *stream)
    places = chances * size if size == len(rows) else (stretches + chances) * (len(rows) / size)
    return rows[places.astype(np.int64)]


def _trend_edges(completions: Completions, trends: Array) -> Array:
    """Return (m * k, 255) edges that cut each of the (m, s, k) `trends` at its quantiles."""
    xp, (m, _, k) = completions.xp, trends.shape
    ordered = xp.sort(trends[:, :_EDGE_ROWS].transpose(0, 2, 1).reshape(m * k, -1), axis=1)
    above = np.arange(1, N_BINS) * ordered.shape[1] // N_BINS
    sides = completions.backend.to_device(np.stack([np.maximum(above - 1, 0), above]))
    return (ordered.take(sides[0], axis=1) + ordered.take(sides[1], axis=1)) / 2


def _tree_inputs(
    design: Design, step: Step, split_columns: Array, edges: Array, rows: Array, trends: Array
) -> Array:
    """Return the (g, m * width) bins that the trees read. `rows` is as in `Design`."""
    backend, xp, completions = design.backend, design.xp, design.completions
    (m, n_rows, k), tables = trends.shape, completions.table_numbers.T
    own = completions.bins[rows[0]] if len(rows) == 1 else completions.bins[rows.T, tables]
    side_by_side = backend.to_device(trends.transpose(1, 0, 2).reshape(n_rows, m * k))
    trend_bins = backend.bin_values(side_by_side, edges, xp.zeros(m * k, np.uint8))
    parts = [own.take(split_columns, axis=2), trend_bins.reshape(n_rows, m, k)]
    if design.neighbours is not None:
        column = completions.bins[:, :, step.column]
        for side in (design.neighbours.before, design.neighbours.after):
            parts.append(column[side[rows.T], tables][:, :, None])
    return backend.to_device(xp.concatenate(parts, axis=2).reshape(n_rows, -1))


def _grow(
    completions: Completions,
    bins: Array,
    n_levels: np.ndarray,
    targets: Array,
    n_classes: int,
    n_trees: int,
    stream: tuple[int, ...],
) -> Forest:
    """Grow one forest for each table, all in one batch. `n_levels` describes one table's bins."""
    backend, (m, n_donors), width = completions.backend, targets.shape, len(n_levels)
    batch = make_batch(
        backend,
        n_levels=np.tile(n_levels, m),
        targets=(class_codes if n_classes else fixed_point)(backend, targets),
        n_classes=n_classes,
        seeds=completions.seeds(Purpose.TREES, *stream),
        n_trees=n_trees,
        columns=np.arange(m * width).reshape(m, width),
        # Trees that must take a weaker column at random flatten regression slopes.
        max_features=width,
        bag=1.0 if n_trees == 1 or n_donors < _FEW_ROWS else _BAG,
        # A long table has rows to spare, and larger leaves make its trees smaller and quicker.
        min_leaf=max(_LEAST_LEAF, round(n_donors ** (1 / 3) / 3)),
        splitter="best",
        content="members",
    )
    forest = backend.grow(bins, batch)
    # All donors weigh the same, so their shares need not be kept.
    return replace(
        forest, values=backend.xp.empty(0, np.float32), leaf_weights=backend.xp.empty(0, np.int32)
    )

"""Correct each cell's estimate by the other rows of its group, and its neighbours in time.

`series/evidence.py` lists the corrections, and `corrections.py` weighs them for each column and
kind of gap. They are learned on observed cells, each of which is kept as far from its neighbours as
some real gap of its column is. Unlike the smoother, this gives an honest estimate for observed
cells too, so the trees can learn to improve on it. It also serves uneven times, and forecasts.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from gpuimpute.backend.cpu.backend import CpuBackend
from gpuimpute.backend.types import Array
from gpuimpute.imputation.layout import Layout
from gpuimpute.imputation.series.evidence import (
    N_KINDS,
    N_TERMS_WITH_TIME,
    N_TERMS_WITHOUT_TIME,
    Evidence,
    Neighbourhood,
    Visibility,
)
from gpuimpute.imputation.series.grid import has_shared_movements
from gpuimpute.imputation.series.readings import KnownGroups, Readings, rows_at_once
from gpuimpute.imputation.series.seasons import Season, find_season
from gpuimpute.imputation.stages import corrections
from gpuimpute.imputation.stages.base import Learner, Stage, move
from gpuimpute.imputation.stages.linear import (
    LINEAR,
    ColumnGroup,
    check_groups,
    expect_by_groups,
    related_groups,
)
from gpuimpute.imputation.state import LINE, FillState, Source
from gpuimpute.imputation.training import Training
from gpuimpute.models.mixture import fit_mixture
from gpuimpute.models.ridge import one_thread
from gpuimpute.seeds import NEIGHBOURS as NEIGHBOURS_STREAM
from gpuimpute.seeds import spawn_seeds
from gpuimpute.storage import checks
from gpuimpute.tags import Fields, stored

IN_GROUP = Source("group", usual_weight=0.3, n_hints=3)
IN_TIME = Source("neighbours", usual_weight=0.3, n_hints=5)
_LEAST_GAIN = 0.01  # in squared error, or the column's hints would only distract its trees
_FARTHEST = 30.0  # root mean squares; a wilder departure counts as this one
_STRETCHES = 12  # Neighbours are alike, so cross-validation holds out whole stretches.
# The sizes of the samples that go to the host. Larger ones would hardly change the fits.
_DEPARTURE_ROWS, _SEASON_CELLS, _GAP_CELLS = 2**12, 2**18, 2**20

_NOWHERE = 2**31  # a distance past the end of any series
_N_SHAPES = 256  # that are kept of each column's gaps
# The gaps of new rows may be unlike the fitted ones. So some examples always stand for a gap
# between two readings, after the last reading, and with no reading at all.
_USUAL_SHAPES = [(1, 1, 1)] * 24 + [(1, _NOWHERE, 0)] * 12 + [(_NOWHERE, _NOWHERE, 0)] * 12


@stored("neighbours", version=2)
@dataclass(frozen=True)
class Neighbours(Stage):
    needs = (LINEAR,)

    known: KnownGroups
    centres: Array  # (p,) float64: the means of `FillState.numbers`
    weights: Array  # (terms, 2 * N_KINDS, p) float64: for a gap alone, and with partners
    partners: Array
    useful: Array  # (p,) bool: the columns whose estimates the corrections improve
    # The rest is only for rows with times.
    season: Season | None = None
    spreads: Array | None = None  # (p,) float64: the usual spread within a group
    # A mixture of how far the columns of a row depart from their lines, and (p,) scales for that.
    move_scales: Array | None = None
    moves: tuple[ColumnGroup, ...] = ()
    compares_groups: bool = True  # whether it looks at the other groups at the same time

    @staticmethod
    def upgrade(version: int, fields: Fields) -> Fields:
        """Version 1 always compared groups, which the default says."""
        return fields

    @property
    def provides(self) -> tuple[Source, ...]:  # type: ignore[override]
        return (IN_GROUP,) if self.season is None else (IN_TIME, LINE)

    def run(self, state: FillState) -> None:
        assert state.survey is not None and state.origins is not None
        with state.backend.stage("neighbours"):
            self.offer(state, state.survey.readings, state.origins, None)

    def check(self, layout: Layout, sources: set[Source]) -> None:
        p = layout.n_columns
        n_terms = N_TERMS_WITHOUT_TIME if self.season is None else N_TERMS_WITH_TIME
        checks.check_type(self.known, KnownGroups)
        self.known.check(p)
        checks.check_finite(self.centres, (p,), "centres")
        checks.check_finite(self.weights, (n_terms, 2 * N_KINDS, p), "weights of neighbours")
        checks.check_partners(self.partners, p)
        checks.check_array(self.useful, bool, (p,), "columns that neighbours inform")
        checks.check_type(self.compares_groups, bool)
        check_groups(self.moves, p)
        if self.season is not None:
            checks.check_type(self.season, Season)
            self.season.check(p)
            for scales in (self.spreads, self.move_scales):
                checks.check_finite(scales, (p,), "spreads")
                checks.require(scales is not None and (scales > 0).all(), "spreads")

    def evidence(
        self, state: FillState, some: Array, readings: Readings, rows: Array, masks: _Masks | None
    ) -> Evidence:
        """Return the evidence for `some` rows of `state`, which are the readings' `rows`."""
        xp, start = state.backend.xp, state.start[some] - self.centres
        if masks is None:
            around = Neighbourhood(readings, rows, xp.zeros(start.shape, bool), Visibility())
        else:
            is_example = masks.observed[rows]
            around = Neighbourhood(readings, rows, is_example, masks.visibility(some, is_example))
        if self.season is None:
            found = around.without_time(start)
        else:
            departures = readings.departures(rows, state.numbers[some] - self.centres)
            found = around.with_time(start, self._expect_departures(state, departures), self.season)
        lacks_partner = (state.gaps[some][:, self.partners] & (self.partners >= 0)).any(axis=2)
        return found._replace(kinds=found.kinds + N_KINDS * lacks_partner)

    def _expect_departures(self, state: FillState, departures: Array) -> Array:
        """Predict each cell's departure from its line by those of the rest of its row.

        A cell's line joins the readings before and after it. The mixtures in `moves` use every
        predictor, so a column that only some predictors may inform is expected to depart by 0.
        """
        backend, xp, layout = state.backend, state.backend.xp, state.layout
        assert self.move_scales is not None
        scores = xp.clip(departures / self.move_scales, -_FARTHEST, _FARTHEST)
        scores = xp.where(backend.to_device(layout.predictors), scores, np.nan)
        is_unrestricted = ~np.isin(np.arange(layout.n_columns), layout.restricted)
        expected = expect_by_groups(backend, self.moves, scores) * self.move_scales
        return expected * backend.to_device(is_unrestricted)

    def offer(
        self, state: FillState, readings: Readings, origins: Array, masks: _Masks | None
    ) -> None:
        """Add the estimates and hints to `state`, whose rows are the readings' `origins`."""
        xp, (n_rows, p), source = state.backend.xp, state.values.shape, self.provides[0]
        is_number = state.backend.to_device(state.layout.n_levels == 0)
        start = xp.empty((n_rows, p))
        plain = state.filled.copy()  # the line for a number, and the nearest level for a category
        hints = [xp.empty((n_rows, p)) for _ in range(source.n_hints - 1)]
        step = rows_at_once(state.backend, p)
        for first in range(0, n_rows, step):
            part, some = slice(first, first + step), xp.arange(first, min(first + step, n_rows))
            found = self.evidence(state, some, readings, origins[part], masks)
            start[part] = corrections.corrected(
                xp, state.start[part], found.terms, found.kinds, self.weights
            )
            if self.season is not None:
                plain[part] = xp.where(is_number, found.level + self.centres, plain[part])
            so_far = plain[part][:, readings.categories]
            plain[part][:, readings.categories] = xp.where(
                xp.isnan(found.codes), so_far, found.codes
            )
            level = found.level - xp.where(is_number, start[part] - self.centres, 0.0)
            for hint, own in zip(hints, [level, *found.hints], strict=True):
                hint[part] = xp.where(self.useful, own, 0.0)

        state.improve_start(source, start)
        state.estimates[source] = xp.where(is_number, state.start, plain)
        state.hints += [xp.where(self.useful, state.start, 0.0), *hints]
        if self.season is not None:
            state.estimates[LINE] = state.clip(plain)
            # A series that has left the fitted range is followed by the line alone.
            is_outside = state.gaps & (xp.abs(plain - state.estimates[LINE]) > 1e-9)
            state.overrides.append(xp.where(is_outside, plain, np.nan))


class _Masks:
    """Hides from each observed cell as much as a random real gap of its column cannot see.

    The *shape* of a gap is its distance to the reading before it, its distance to the one after
    it, and whether its own moment has another reading.
    """

    def __init__(self, state: FillState, readings: Readings, rng: np.random.Generator) -> None:
        backend, xp, p = state.backend, state.backend.xp, state.layout.n_columns
        self.xp, self.observed = xp, ~state.gaps
        rows = xp.nonzero(state.gaps.any(axis=1) & readings.order.placed)[0]
        most = min(len(rows), max(1000, _GAP_CELLS // p))
        rows = rows[backend.to_device(rng.choice(len(rows), most, replace=False))]

        moments = readings.order.moment[rows]
        sides = readings.observed.sides(moments)
        back = xp.where(sides.has_before, moments[:, None] - sides.near.before, _NOWHERE)
        ahead = xp.where(sides.has_after, sides.near.after - moments[:, None], _NOWHERE)
        same_moment = ~xp.isnan(readings.numbers[moments])
        real = np.stack([backend.to_host(part) for part in (back, ahead, same_moment)], axis=2)

        gaps, shapes = backend.to_host(state.gaps[rows]), np.ones((_N_SHAPES, p, 3), np.int64)
        for column in np.flatnonzero(gaps.any(axis=0)):
            shapes[:, column] = rng.choice(real[gaps[:, column], column], _N_SHAPES)
        shapes[: len(_USUAL_SHAPES)] = np.array(_USUAL_SHAPES)[:, None]
        self.shapes, self.seed = backend.to_device(shapes), int(rng.integers(2**31))

    def visibility(self, rows: Array, is_example: Array) -> Visibility:
        """Give each of the `rows` a shape, by a multiplicative hash of its number."""
        hashed = (rows + self.seed) * 2654435761 % 2**32
        hashed = (hashed ^ hashed >> 15) * 1540483477 % 2**32
        shapes = self.shapes[hashed * _N_SHAPES >> 32]
        back, ahead, same_moment = (self.xp.where(is_example, shapes[:, :, k], 1) for k in range(3))
        return Visibility(back, ahead, same_moment > 0)


def _fit_season(readings: Readings) -> Season:
    order, backend = readings.order, readings.order.backend
    steps = (order.times[1:] - order.times[:-1]) / order.step
    follows = (order.group[1:] == order.group[:-1]) & (backend.xp.abs(steps - 1) < 0.5)
    most = max(1000, _SEASON_CELLS // readings.n_columns)
    moments = backend.xp.nonzero(follows)[0][:most] + 1
    changes = backend.to_host(readings.scores[moments] - readings.scores[moments - 1])
    season = find_season(backend.to_host(order.times[moments]), changes, order.step)
    return move(season, backend.to_device)


def _fit_departures(
    training: Training, readings: Readings, rng: np.random.Generator
) -> tuple[Array, tuple[ColumnGroup, ...]]:
    """Return the scales of the columns' departures from their lines, and mixtures of them."""
    state, backend = training.state, training.backend
    rows = backend.to_device(training.some_rows(_DEPARTURE_ROWS, rng))
    sample = backend.to_host(readings.departures(rows, state.numbers[rows] - state.centres))
    counts = np.maximum((~np.isnan(sample)).sum(axis=0), 1)
    scales = np.maximum(np.sqrt(np.nansum(sample**2, axis=0) / counts), 1e-6)
    scores, is_category = (sample / scales).clip(-_FARTHEST, _FARTHEST), state.layout.n_levels > 0
    host, groups = CpuBackend(backend.n_jobs), []
    with one_thread():
        for columns in related_groups(scores, np.flatnonzero(state.layout.predictors)):
            own = np.ascontiguousarray(scores[:, columns])
            groups.append(ColumnGroup(columns, fit_mixture(host, own, is_category[columns], rng)))
    return move((scales, tuple(groups)), backend.to_device)


def _should_compare_groups(training: Training) -> bool:
    """A large table is spared the work of adding up its groups, unless they move together."""
    whole = training.whole or training
    assert whole.state.order is not None
    if whole.is_sample:
        return has_shared_movements(whole.state.order, whole.state.values, whole.numbers_to_fill)
    return whole.state.order.look_ahead


class NeighboursLearner(Learner):
    uses_copies = True

    def fit(self, training: Training, choices: None) -> list[Stage]:
        with training.backend.stage("neighbours"):
            seed = spawn_seeds(training.seed, 1, NEIGHBOURS_STREAM)[0]
            rng = np.random.default_rng(seed)
            stage, readings = self._index(training, rng)
            masks = _Masks(training.state, readings, rng)
            sets = corrections.training_sets(training, training.examples, seed)
            stage = self._weigh(stage, training.state, readings, masks, sets)
            for one in sets:
                stage.offer(one.state, readings, one.origins, masks)
        return [stage]

    def _index(self, training: Training, rng: np.random.Generator) -> tuple[Neighbours, Readings]:
        """Return a stage that has no weights yet, and the readings of the training rows."""
        state, backend, order = training.state, training.backend, training.state.order
        assert order is not None
        numbers, residuals = state.numbers - state.centres, state.numbers - state.start
        readings = Readings(order, state.layout.n_levels, state.values, numbers, residuals)
        spreads = readings.standardise() if order.timed else None
        partners, not_yet = backend.to_device(training.links.partners), backend.xp.zeros(0)
        stage = Neighbours(
            readings.summary(), state.centres, not_yet, partners, not_yet, compares_groups=False
        )
        if not order.timed:
            return stage, readings
        season = _fit_season(readings)
        scales, mixtures = _fit_departures(training, readings, rng)
        stage = replace(stage, season=season, spreads=spreads, move_scales=scales, moves=mixtures)
        if not _should_compare_groups(training):
            return stage, readings
        if order.n_groups > 1:
            readings.compare_groups()
        return replace(stage, compares_groups=True), readings

    def _weigh(
        self,
        stage: Neighbours,
        fitted: FillState,
        readings: Readings,
        masks: _Masks,
        sets: list[corrections.LearningRows],
    ) -> Neighbours:
        """Return `stage` with the weights of its corrections."""
        backend, parts = fitted.backend, []
        for one in sets:
            rows = one.origins[one.sample]
            found = stage.evidence(one.state, one.sample, readings, rows, masks)
            folds = readings.order.places[rows] * _STRETCHES // len(fitted.values)
            residuals = one.residuals(fitted.numbers)
            parts.append(corrections.examples(backend, residuals, found.terms, found.kinds, folds))
        weights, gains = corrections.fit_weights(parts, 2 * N_KINDS)
        useful = gains > _LEAST_GAIN
        weights = backend.to_device(weights * useful)
        return replace(stage, weights=weights, useful=backend.to_device(useful))

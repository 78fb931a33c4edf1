"""Correct each cell's estimate by the other rows of its group, and its neighbours in time.

The corrections are weighted for each column and kind of gap. They are learned on observed cells,
each of which is kept as far from its neighbours as some real gap of its column is.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from gpuimpute.backend.cpu.backend import CpuBackend
from gpuimpute.backend.types import Array
from gpuimpute.imputation.series.order import NOWHERE
from gpuimpute.imputation.series.readings import (
    N_KINDS,
    N_TERMS,
    Evidence,
    KnownGroups,
    Reach,
    Readings,
)
from gpuimpute.imputation.series.seasons import FOLDS, Season, find_season
from gpuimpute.imputation.stages import corrections
from gpuimpute.imputation.stages.base import Learner, Stage, move
from gpuimpute.imputation.stages.linear import (
    LINEAR,
    ColumnGroup,
    check_groups,
    expect_by_groups,
    one_thread,
    related_groups,
)
from gpuimpute.imputation.state import FillState, Layout, Source
from gpuimpute.imputation.training import Training
from gpuimpute.models.mixture import fit_mixture
from gpuimpute.seeds import NEIGHBOURS as NEIGHBOURS_STREAM
from gpuimpute.seeds import spawn_seeds
from gpuimpute.storage import checks
from gpuimpute.tags import stored

IN_GROUP = Source("group", usual_weight=0.3, n_hints=3)
IN_TIME = Source("neighbours", usual_weight=0.3, n_hints=5)
LINE = Source("interpolation", usual_weight=0.2, for_categories=False)
_REACHES = 256  # kept of each column's gaps
# Some examples stand for gaps of new rows: between two readings, after the last, and alone.
_STANDARD = [(1, 1, 1)] * 24 + [(1, NOWHERE, 0)] * 12 + [(NOWHERE, NOWHERE, 0)] * 12
_LEAST_GAIN = 0.01  # in squared error, or the column's hints would only distract its trees
_MOVE_ROWS, _SEASON_CELLS, _CHUNK_CELLS = 2**12, 2**18, 2**18
_FARTHEST, _STRETCHES = 30.0, 12


@stored("neighbours")
@dataclass(frozen=True)
class Neighbours(Stage):
    needs = (LINEAR,)

    known: KnownGroups
    centres: Array  # (p,) float64: the means of `FillState.numbers`
    weights: Array  # (terms, 2 * N_KINDS, p) float64: for a gap alone, and with partners
    partners: Array
    useful: Array  # (p,) bool
    # Only with times: the usual spread in a group, and how the columns of a row move together.
    season: Season | None = None
    spreads: Array = None
    move_scales: Array = None
    moves: tuple[ColumnGroup, ...] = ()

    @property
    def provides(self) -> tuple[Source, ...]:  # type: ignore[override]
        return (IN_GROUP,) if self.season is None else (IN_TIME, LINE)

    def run(self, state: FillState) -> None:
        assert state.survey is not None
        with state.backend.stage("neighbours"):
            self.offer(state, state.survey.readings, state.origins, None)

    def check(self, layout: Layout, sources: set[Source]) -> None:
        p, known, timed = len(layout.n_levels), self.known, self.season is not None
        checks.check_type(known, KnownGroups)
        checks.check_array(known.hashes, np.int64, (None,), "known groups")
        size = len(known.hashes) + 1
        checks.check_finite(known.latest, (size,), "known groups")
        checks.check_array(known.counts, np.int32, (size, p), "known groups")
        checks.check_array(known.means, np.float32, (3, size, p), "known groups")
        checks.require(np.isfinite(known.means).all() and known.counts.min() >= 0, "known groups")
        checks.check_finite(self.centres, (p,), "centres")
        checks.check_finite(self.weights, (N_TERMS[timed], 2 * N_KINDS, p), "weights of neighbours")
        checks.check_partners(self.partners, p)
        checks.check_array(self.useful, bool, (p,), "columns that neighbours inform")
        check_groups(self.moves, p)
        if self.season is not None:
            checks.check_type(self.season, Season)
            checks.check_finite(self.season.profiles, (FOLDS, None, p), "season")
            checks.require(self.season.profiles.size and 0 < self.season.step < np.inf, "season")
            for scales in (self.spreads, self.move_scales):
                checks.check_finite(scales, (p,), "spreads")
                checks.require((scales > 0).all(), "spreads")

    def evidence(
        self, state: FillState, some: Array, readings: Readings, origins: Array, lent: _Lent | None
    ) -> Evidence:
        """For `some` rows of `state`, whose rows are the `origins` among the readings."""
        backend, xp, layout, rows = state.backend, state.backend.xp, state.layout, origins[some]
        examples = (
            xp.zeros((len(rows), len(self.centres)), bool) if lent is None else lent.seen[rows]
        )
        reach, moves, step = Reach() if lent is None else lent.reach(some, examples), None, 1.0
        if self.season is not None:
            departures = readings.departures(rows, state.numbers[some] - self.centres)
            scores = xp.clip(departures / self.move_scales, -_FARTHEST, _FARTHEST)
            scores = xp.where(backend.to_device(layout.predictors), scores, np.nan)
            free = ~np.isin(np.arange(len(layout.lows)), layout.restricted)
            moves = expect_by_groups(backend, self.moves, scores) * self.move_scales
            moves, step = moves * backend.to_device(free), self.season.step
        start = state.start[some] - self.centres
        found = readings.evidence(rows, start, moves, examples, reach, step)
        together = (state.gaps[some][:, self.partners] & (self.partners >= 0)).any(axis=2)
        return found._replace(kinds=found.kinds + N_KINDS * together)

    def offer(
        self, state: FillState, readings: Readings, origins: Array, lent: _Lent | None
    ) -> None:
        xp, (n_rows, p), (source, *line) = state.backend.xp, state.values.shape, self.provides
        numeric = state.backend.to_device(state.layout.n_levels == 0)
        start, fills = xp.empty((n_rows, p)), state.filled.copy()
        hints = [xp.empty((n_rows, p)) for _ in range(source.n_hints - 1)]
        for first in range(0, n_rows, size := max(1, _CHUNK_CELLS // p)):
            part = slice(first, first + size)
            some = xp.arange(first, min(first + size, n_rows))
            found = self.evidence(state, some, readings, origins, lent)
            terms, kinds = found.terms, found.kinds
            start[part] = corrections.corrected(xp, state.start[part], terms, kinds, self.weights)
            if line:
                fills[part] = xp.where(numeric, found.hints[0] + self.centres, fills[part])
            found.hints[0] = found.hints[0] - xp.where(numeric, start[part] - self.centres, 0.0)
            for hint, own in zip(hints, found.hints, strict=True):
                hint[part] = xp.where(self.useful, own, 0.0)
            before = fills[part][:, readings.categories]
            fills[part][:, readings.categories] = xp.where(
                xp.isnan(found.levels), before, found.levels
            )
        state.improve_start(source, start)
        state.estimates[source] = xp.where(numeric, state.start, fills)
        state.estimates.update(dict.fromkeys(line, state.clip(fills)))
        if line:  # a series that has left the fitted range is followed by the line alone
            outside = state.gaps & (xp.abs(fills - state.estimates[LINE]) > 1e-9)
            state.overrides.append(xp.where(outside, fills, np.nan))
        state.hints += [xp.where(self.useful, state.start, 0.0), *hints]


class _Lent:
    """Lends each observed cell the reach of a random gap in its column."""

    def __init__(self, state: FillState, readings: Readings, rng: np.random.Generator) -> None:
        backend, xp, order = state.backend, state.backend.xp, readings.order
        self.seen, p, self.xp = ~state.gaps, state.values.shape[1], xp
        rows = xp.nonzero(state.gaps.any(axis=1) & order.placed)[0]
        most = min(len(rows), max(1000, 4 * _CHUNK_CELLS // p))
        rows = rows[backend.to_device(rng.choice(len(rows), most, replace=False))]
        moments = order.moment[rows]
        sides = readings.seen.sides(moments)
        real = (
            xp.where(sides.has_before, moments[:, None] - sides.near.before, NOWHERE),
            xp.where(sides.has_after, sides.near.after - moments[:, None], NOWHERE),
            ~xp.isnan(readings.numbers[moments]),
        )
        reaches, gaps = (
            np.stack([*map(backend.to_host, real)], 2),
            backend.to_host(state.gaps[rows]),
        )
        table = np.ones((_REACHES, p, 3), np.int64)
        for column in np.flatnonzero(gaps.any(axis=0)):
            table[:, column] = rng.choice(reaches[gaps[:, column], column], _REACHES)
        table[: len(_STANDARD)] = np.array(_STANDARD)[:, None]
        self.table, self.shift = backend.to_device(table), int(rng.integers(2**31))

    def reach(self, rows: Array, examples: Array) -> Reach:
        mixed = (rows + self.shift) * 2654435761 % 2**32
        drawn = self.table[(mixed ^ mixed >> 15) * 1540483477 % 2**32 * _REACHES >> 32]
        back, ahead, mates = (self.xp.where(examples, drawn[:, :, k], 1) for k in range(3))
        return Reach(back, ahead, mates > 0)


def _fit_season(readings: Readings) -> Season:
    order, backend, p = readings.order, readings.order.backend, readings.scores.shape[1]
    lengths = (order.times[1:] - order.times[:-1]) / order.step
    follows = (order.group[1:] == order.group[:-1]) & (backend.xp.abs(lengths - 1) < 0.5)
    moments = backend.xp.nonzero(follows)[0][: max(1000, _SEASON_CELLS // p)] + 1
    changes = backend.to_host(readings.scores[moments] - readings.scores[moments - 1])
    season = find_season(backend.to_host(order.times[moments]), changes, order.step)
    return move(season, backend.to_device)


def _fit_moves(
    training: Training, readings: Readings, rng: np.random.Generator
) -> tuple[Array, tuple[ColumnGroup, ...]]:
    state = training.state
    backend, host = state.backend, CpuBackend(state.backend.n_jobs)
    rows = backend.to_device(training.some_rows(_MOVE_ROWS, rng))
    sample = backend.to_host(readings.departures(rows, state.numbers[rows] - state.centres))
    counts = np.maximum((~np.isnan(sample)).sum(axis=0), 1)
    scales = np.maximum(np.sqrt(np.nansum(sample**2, axis=0) / counts), 1e-6)
    scores, is_category = (sample / scales).clip(-_FARTHEST, _FARTHEST), state.layout.n_levels > 0
    with one_thread():
        groups = [
            ColumnGroup(
                c, fit_mixture(host, np.ascontiguousarray(scores[:, c]), is_category[c], rng)
            )
            for c in related_groups(scores, np.flatnonzero(state.layout.predictors))
        ]
    return move((scales, tuple(groups)), backend.to_device)


class NeighboursLearner(Learner):
    uses_copies = True

    def fit(self, training: Training, choices: None) -> list[Stage]:
        state = training.state
        backend, xp, order, numbers = state.backend, state.backend.xp, state.order, state.numbers
        assert order is not None
        with backend.stage("neighbours"):
            seed = spawn_seeds(training.seed, 1, NEIGHBOURS_STREAM)[0]
            rng, partners = np.random.default_rng(seed), backend.to_device(training.links.partners)
            matrices = state.values, numbers - state.centres, numbers - state.start
            readings = Readings(order, state.layout.n_levels, *matrices)
            in_time: tuple[Array, ...] = ()
            if order.timed:
                spreads = readings.standardise()
                in_time = (_fit_season(readings), spreads, *_fit_moves(training, readings, rng))
                readings.compare_groups(in_time[0])
            stage = Neighbours(readings.summary(), state.centres, None, partners, None, *in_time)

            # Each state with its rows' origins, and the cells that it teaches.
            lessons = [(state, xp.arange(len(numbers)), training.examples)]
            if (copies := training.copies) is not None:
                lessons.append((copies.state, copies.origins, copies.hidden))
            lent, parts = _Lent(state, readings, rng), []
            for one, origins, taught in lessons:
                rows = corrections.rows_to_learn_from(training, one, seed)
                found = stage.evidence(one, rows, readings, origins, lent)
                missed = xp.where(taught[rows], numbers[origins[rows]] - one.start[rows], np.nan)
                # Neighbours are alike, so they must share a fold.
                folds = order.places[origins[rows]] * _STRETCHES // len(numbers)
                parts.append(corrections.examples(backend, missed, found.terms, found.kinds, folds))
            weights, gains = corrections.fit_weights(parts, 2 * N_KINDS)
            useful = gains > _LEAST_GAIN
            stage = replace(
                stage, weights=backend.to_device(weights * useful), useful=backend.to_device(useful)
            )
            for one, origins, _ in lessons:
                stage.offer(one, readings, origins, lent)
        return [stage]

"""A filled table that answers questions about each fill."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gpuimpute.backend import Backend, get_backend
from gpuimpute.backend.types import NUMPY
from gpuimpute.display import html_summary
from gpuimpute.errors import InputError
from gpuimpute.imputation.explaining.calibration import Calibration, remoteness
from gpuimpute.imputation.explaining.donors import DonorFinder, Donors
from gpuimpute.imputation.explaining.intervals import (
    can_vouch,
    censored_draws,
    half_widths,
    survey_cells,
)
from gpuimpute.imputation.roles import Description
from gpuimpute.rules.formula import steps_a_day
from gpuimpute.seeds import EXPLANATIONS, spawn_seeds
from gpuimpute.table import Column, Schema, Table, TableLike, align, encode
from gpuimpute.table.restoring import widened

_QUESTIONS = ".table, .intervals(), .probabilities(column), .donors(row, column)"


class FittedFacts(NamedTuple):
    """What an explanation needs of the imputer that filled its table."""

    description: Description
    calibration: Calibration
    seed: int
    backend: Backend


class Explanation:
    """What `explain_fills` and an imputer's `explain` return. Rows are positions, from 0.

    Attributes
    ----------
    table : the filled table, in the container of X.
    """

    def __init__(self, facts: FittedFacts, given: Table, table: TableLike, filled: Table) -> None:
        """`table` is the fill of `given`, and `filled` is the same as a `Table`."""
        self.table, self._facts, description = table, facts, facts.description
        self._schema, self._layout, self._rules = (
            description.schema,
            description.layout,
            description.rules,
        )
        self._given, host = given, get_backend("cpu")
        self._rows = rows = description.rows(given, host)
        self._order = description.order(rows)
        self._values = description.encode(rows, None)
        if rows.censored is not None and (censoring := facts.calibration.censoring) is not None:
            stand_ins = rows.censored.stand_ins(censoring, self._values)
            self._values[:, rows.censored.columns] = stand_ins
        self._fills = encode(self._rules.view(filled, self._schema), self._schema, host)
        self._is_fill = rows.gaps & ~np.isnan(self._fills)
        self._filled_columns = [j for j in description.filled_columns if self._is_fill[:, j].any()]

    def __repr__(self) -> str:
        return f"<{self._title()}: {_QUESTIONS}>"

    def _repr_html_(self) -> str:
        columns = [self._schema.modelled[j] for j in self._filled_columns]
        overview = pd.DataFrame(
            {
                "n_filled": self._is_fill[:, self._filled_columns].sum(axis=0),
                "ask for": ["probabilities" if c.levels else "intervals" for c in columns],
            },
            pd.Index([column.name for column in columns], tupleize_cols=False, name="column"),
        )
        return html_summary(self._title(), overview, [f"It has {_QUESTIONS}."])

    def _title(self) -> str:
        n_fills = int(self._is_fill.sum())
        return f"Explanation of {n_fills:,} fill{'s' * (n_fills != 1)}"

    def intervals(self, columns: Any = None, *, confidence: float = 0.9) -> pd.DataFrame:
        """Return a frame with `row`, `column`, `fill`, `low` and `high` for each numeric fill.

        An interval reaches as far to each side as the cell's donors do, times a factor for the
        column. The factor is the least that covers the share `confidence` of the cells which were
        hidden during the fit. In a column with a `period`, an interval runs upwards from `low` to
        `high`, so that one across north has ``low > high``.
        """
        if not (isinstance(confidence, Real) and 0 < float(confidence) < 1):
            raise InputError(f"confidence={confidence!r} must lie between 0 and 1, such as 0.9")
        if columns is None:
            chosen = [j for j in self._filled_columns if not self._layout.n_levels[j]]
        else:
            chosen = [self._modelled(at) for at in self._given.locate(columns, "columns")]
        if wrong := [self._schema.modelled[j].name for j in chosen if self._layout.n_levels[j]]:
            raise InputError(f"column {wrong[0]!r} is categorical; ask for its probabilities")
        parts = [self._intervals(j, confidence) for j in chosen]
        if not parts:
            return pd.DataFrame(columns=["row", "column", "fill", "low", "high"])
        return pd.concat(parts, ignore_index=True)

    def probabilities(self, column: Any) -> pd.DataFrame:
        """Return a row for each fill of a categorical column, with each level's share of weight.

        A level that a rule forbids in a row has the probability 0 there.
        """
        j = self._one_column(column)
        if not (levels := self._schema.modelled[j].levels):
            raise InputError(f"column {column!r} is numeric; ask for its intervals")
        rows = np.flatnonzero(self._is_fill[:, j])
        shares = np.zeros((len(rows), len(levels)))
        if self._has_donors(j):
            allowed = self._allowed_levels(j)
            for part, donors in self._finder.find(j, self._values[rows]):
                weights = self._lawful_weights(j, rows[part], donors, allowed)
                codes = self._finder.sample[donors.rows, j].astype(np.intp)
                np.add.at(shares[part], (np.arange(len(codes))[:, None], codes), weights)
        # Where the rules leave no donor, only the fill is known to meet them.
        certain = np.flatnonzero(~shares.any(axis=1))
        shares[certain, self._fills[rows[certain], j].astype(np.intp)] = 1
        shares /= shares.sum(axis=1, keepdims=True)
        return pd.DataFrame(shares, index=pd.Index(rows, name="row"), columns=list(levels))

    def donors(self, row: int, column: Any) -> pd.DataFrame:
        """Return the `row`, `value` and `weight` of a filled cell's donors, the closest first.

        A donor's `row` is its position in the table that was fitted.
        """
        j, n_rows = self._one_column(column), len(self._fills)
        if not (isinstance(row, Integral) and 0 <= row < n_rows):
            raise InputError(f"row={row!r} must be a position from 0 to {n_rows - 1}")
        if j in self._rules.filled_by_rule:
            raise InputError(f"the fills of column {column!r} come from its rule, not from donors")
        if not self._is_fill[row, j]:
            state = "left as it was" if np.isnan(self._values[row, j]) else "observed"
            raise InputError(f"row {row} of column {column!r} was {state}, so it has no donors")
        sample, weights = self._finder.sample, np.zeros(len(self._finder.sample))
        if self._has_donors(j):
            ((_, donors),) = self._finder.find(j, self._values[[row]])
            lawful = self._lawful_weights(j, np.array([row]), donors, self._allowed_levels(j))
            np.add.at(weights, donors.rows[0], lawful[0])
        closest = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
        return pd.DataFrame(
            {
                "row": self._facts.calibration.origins[closest],
                "value": _decode(self._schema.modelled[j], sample[closest, j]),
                "weight": weights[closest] / weights.sum(),
            }
        )

    @cached_property
    def _finder(self) -> DonorFinder:
        facts, sample = self._facts, self._facts.calibration.values.copy()
        for one in self._rules.one_of_sets(self._schema):  # A row's 1 tells its other members.
            is_open = np.isnan(sample[:, one.members]) & ~np.isnan(sample[:, [one.category]])
            sample[:, one.members] = one.decode(sample, sample, is_open, None, NUMPY)
        return DonorFinder(facts.backend, self._layout, sample, facts.seed)

    def _has_donors(self, j: int) -> bool:
        """A very sparse column may have no value among the rows that the fit kept."""
        (modelled,) = self._facts.description.modelled_as([j])
        return not np.isnan(self._facts.calibration.values[:, modelled]).all()

    def _one_column(self, column: Any) -> int:
        positions = self._given.locate(column, "column")
        if len(positions) != 1:
            raise InputError(f"column={column!r} must name one column, not {len(positions)}")
        return self._modelled(positions[0])

    def _modelled(self, position: int) -> int:
        """The column of the matrix for a position in the table, whose columns may be reordered."""
        positions = align(self._given, self._schema)
        for j in self._filled_columns:
            if positions[self._schema.modelled[j].position] == position:
                return j
        raise InputError(f"nothing was filled in column {self._given.name_of(position)!r}")

    def _allowed_levels(self, j: int) -> np.ndarray | None:
        """(n, levels) bool: the levels that the rules would leave as they are, or None for all."""
        rule, n_levels = self._rules.by_column.get(j), self._layout.n_levels[j]
        if rule is None or not n_levels or not (rule.is_bounded or rule.equals):
            return None
        tried, allowed = self._values.copy(), []
        tried[:, : self._fills.shape[1]] = self._fills
        for level in range(n_levels):
            tried[:, j] = level
            allowed.append(self._rows.enforce(tried)[:, j] == level)
        return np.column_stack(allowed)

    def _lawful_weights(
        self, j: int, rows: np.ndarray, donors: Donors, allowed: np.ndarray | None
    ) -> np.ndarray:
        """Return the donors' weights, with 0 for those whose level a rule forbids in the row."""
        sample, weights = self._finder.sample, donors.weights
        if allowed is not None:
            weights = weights * allowed[rows[:, None], sample[donors.rows, j].astype(np.intp)]
        for one in self._rules.one_of_sets(self._schema):
            for member in one.members if j in one.members else ():
                known = self._values[rows, member][:, None]
                weights = weights * (np.isnan(known) | (sample[donors.rows, member] == known))
        return weights

    def _intervals(self, j: int, confidence: float) -> pd.DataFrame:
        column, rows = self._schema.modelled[j], np.flatnonzero(self._is_fill[:, j])
        fills = self._fills[rows, j]
        if j in self._rules.censored:
            drawn = self._censored_draws[:, :, self._rules.censored.index(j)]
            ends = np.quantile(drawn, [(1 - confidence) / 2, (1 + confidence) / 2], axis=0)
            low, high = ends[:, np.searchsorted(self._censored_rows, rows)] + self._shift(j)
        else:
            below, above = self._half_widths(j, rows, confidence).T
            low, high = fills - below, fills + above
        if column.kind != "float":  # An end that rounding has left just short of a value takes it.
            low = np.ceil(low / column.factor - 1e-6) * column.factor
            high = np.floor(high / column.factor + 1e-6) * column.factor
        low, high = self._within_rules(j, rows, low, high)

        # The ends may lie outside the fitted range, which decoding would otherwise enforce.
        ends = np.concatenate([fills, low, high])[:, None]
        alone = Schema((replace(column, position=0),), True)
        wider, ends = widened(alone, ends, np.ones(ends.shape, bool), self._rows.backend)
        decoded = (_decode(wider.columns[0], part) for part in ends.reshape(3, -1))
        named = dict(zip(("fill", "low", "high"), decoded, strict=True))
        return pd.DataFrame({"row": rows, "column": [column.name] * len(rows)} | named)

    def _shift(self, j: int) -> float:
        """What a rule adds to the encoded fills of a column."""
        column, rule = self._schema.modelled[j], self._rules.by_column.get(j)
        return 0.0 if rule is None else (rule.shift or 0) * steps_a_day(column) * column.factor

    def _half_widths(self, j: int, rows: np.ndarray, confidence: float) -> np.ndarray:
        """(g, 2): how far the intervals reach below and above the fills of some `rows`."""
        column, hidden = self._schema.modelled[j], self._facts.calibration.hidden_in(j)
        if not (can_vouch(hidden, confidence) and self._has_donors(j)):
            return np.full((len(rows), 2), np.inf)
        finder, keys = self._finder, None if self._order is None else self._order.keys
        guesses = hidden.fills
        if column.kind != "float":
            guesses = np.rint(guesses / column.factor) * column.factor
        remote = remoteness(keys, np.isnan(self._values), rows, np.full(len(rows), j))
        fills = self._fills[rows, j] - self._shift(j)
        return half_widths(
            survey_cells(finder, j, self._values[rows], fills, remote),
            survey_cells(finder, j, finder.sample[hidden.rows], guesses, hidden.remoteness),
            self._layout.misses(j, hidden.truth, guesses),
            hidden.weights,
            confidence,
            in_series=keys is not None,
        )

    def _within_rules(
        self, j: int, rows: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Hold intervals within a rule's bounds, or else the observed range. They keep the fill."""
        column, fills = self._schema.modelled[j], self._fills[rows, j]
        for circle in self._rules.circles(self._schema):
            if circle.j == j:
                is_whole = high - low >= circle.period * column.factor
                low, high = (circle.wrap(np.where(is_whole, 0, end), NUMPY) for end in (low, high))
                return np.where(is_whole, column.low, low), np.where(is_whole, column.high, high)
        # A bound that rests on another gap of the row is as uncertain as that gap, and is left out.
        least, most = (end[rows] for end in self._rows.limits(self._values, j))
        if j not in self._rules.censored:
            # A series may move on past the fitted range, and its fills with it.
            lowest, highest = column.low + self._shift(j), column.high + self._shift(j)
            leaves_range = ((fills < lowest) | (fills > highest)) & np.isfinite(low)
            least = np.where(np.isinf(least) & ~leaves_range, lowest, least)
            most = np.where(np.isinf(most) & ~leaves_range, highest, most)
        return np.minimum(np.maximum(low, least), fills), np.maximum(np.minimum(high, most), fills)

    @cached_property
    def _censored_rows(self) -> np.ndarray:
        return np.flatnonzero(self._is_fill[:, self._rules.censored].any(axis=1))

    @cached_property
    def _censored_draws(self) -> np.ndarray:
        """(draws, `_censored_rows`, censored columns), from the model that filled them."""
        gaps, rows = self._rows.censored, self._censored_rows
        model = self._facts.calibration.censoring
        assert gaps is not None and model is not None
        random = np.random.default_rng(spawn_seeds(self._facts.seed, 1, EXPLANATIONS, 2))
        return censored_draws(gaps.take(rows), model, self._values[rows], random)


def _decode(column: Column, encoded: np.ndarray) -> Any:
    values = column.decode(encoded)
    if column.zone:
        return pd.DatetimeIndex(values).tz_localize("UTC").tz_convert(column.zone)
    return values

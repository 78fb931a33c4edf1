"""How far to trust each fill: an interval, class probabilities, and the donor rows behind them."""

from __future__ import annotations

import math
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from gpuimpute.backend import get_backend
from gpuimpute.backend.types import Array, Forest
from gpuimpute.errors import InputError
from gpuimpute.imputation.imputers import make_imputer
from gpuimpute.models.binning import fit_binning
from gpuimpute.seeds import spawn_seeds
from gpuimpute.table import Column, as_table, encode
from gpuimpute.uncertainty.donors import Donors, find_donors, grow_donor_forest
from gpuimpute.uncertainty.draws import DrawPlan, draw_tables
from gpuimpute.uncertainty.multiple import describe

# Hidden cells are gaps to the rest of their row, so hiding many would widen the intervals.
_HIDDEN_SHARE, _MOST_HIDDEN = 0.1, 1000
_FEW_HIDDEN, _FEW_HIDDEN_SHARE = 40, 0.25  # a small column hides more, to have this many
# Two columns are linked when a gap in one makes a gap in the other this much more likely.
_LINK_DEVIATIONS, _LEAST_LINK = 4, 0.1
_N_COMPLETIONS, _COMPLETION_TREES, _COMPLETION_PASSES = 8, 1, 3
_LEAST_REACH = 0.02  # in standard deviations of the column
_HIDING, _COMPLETIONS, _FORESTS = range(100, 103)  # random streams, apart from the imputers'


def explain_fills(X: Any, *, method: str = "auto", **options: Any) -> Explanation:
    """Fill `X` as `impute` does with the same arguments, and answer questions about each fill."""
    return Explanation(X, method, options)


class Explanation:
    """What `explain_fills` returns. Rows are counted by position, from 0.

    Attributes
    ----------
    table : the filled table, in the container of X.
    """

    def __init__(self, X: Any, method: str, options: dict[str, Any]) -> None:
        given = as_table(X)
        self._method, self._options = method, options
        imputer = make_imputer(method, **options)
        self.table = imputer.fit_fill(given, keep_model=False).table
        self._seed = imputer.seed_
        self._backend = get_backend(imputer.device, imputer.n_jobs, imputer.memory)
        described, self._with_gaps = describe(given, imputer._roles)
        self._schema, self._layout = described.schema, described.layout
        self._filled_columns = [j for j in self._with_gaps if j in described.filled_columns]
        self._header = given.take([])
        host = get_backend("cpu")
        self._values = encode(given, self._schema, host)
        self._fills = encode(
            as_table(self.table).select(range(given.n_columns)), self._schema, host
        )
        self._gaps = np.isnan(self._values)

    def __repr__(self) -> str:
        n_fills = np.count_nonzero(self._gaps[:, self._filled_columns])
        return (
            f"<Explanation of {n_fills:,} fills: .table, .intervals(), .probabilities(column), "
            ".donors(row, column)>"
        )

    def intervals(self, columns: Any = None, *, confidence: float = 0.9) -> pd.DataFrame:
        """Return a frame with `row`, `column`, `fill`, `low` and `high` for each numeric fill.

        An interval reaches as far to each side as the cell's donors do, times a factor for the
        column. The factor is the least that covers the share `confidence` of some observed cells,
        which are hidden and filled in a second run (split conformal prediction).
        """
        if not (isinstance(confidence, Real) and 0 < float(confidence) < 1):
            raise InputError(f"confidence={confidence!r} must lie between 0 and 1, such as 0.9")
        if columns is None:
            chosen = [j for j in self._filled_columns if not self._layout.n_levels[j]]
        else:
            chosen = [self._modelled(at) for at in self._header.locate(columns, "columns")]
        if wrong := [self._schema.modelled[j].name for j in chosen if self._layout.n_levels[j]]:
            raise InputError(f"column {wrong[0]!r} is categorical; ask for its probabilities")
        parts = [self._intervals(j, confidence) for j in chosen]
        if not parts:
            return pd.DataFrame(columns=["row", "column", "fill", "low", "high"])
        return pd.concat(parts, ignore_index=True)

    def probabilities(self, column: Any) -> pd.DataFrame:
        """Return a row for each fill of a categorical column, with each level's share of weight."""
        j = self._one_column(column)
        if not (levels := self._schema.modelled[j].levels):
            raise InputError(f"column {column!r} is numeric; ask for its intervals")
        rows = np.flatnonzero(self._gaps[:, j])
        donors, shares = self._donors(j, self._forest(j), rows), np.zeros((len(rows), len(levels)))
        codes = self._values[donors.rows, j].astype(np.intp)
        np.add.at(shares, (np.arange(len(rows))[:, None], codes), donors.weights)
        return pd.DataFrame(shares, index=pd.Index(rows, name="row"), columns=list(levels))

    def donors(self, row: int, column: Any) -> pd.DataFrame:
        """Return the `row`, `value` and `weight` of a filled cell's donors, the closest first."""
        j, n_rows = self._one_column(column), len(self._gaps)
        if not (isinstance(row, Integral) and 0 <= row < n_rows):
            raise InputError(f"row={row!r} must be a position from 0 to {n_rows - 1}")
        if not self._gaps[row, j]:
            raise InputError(f"row {row} of column {column!r} was observed, so it has no donors")
        donors = self._donors(j, self._forest(j), np.array([row]))
        rows, weights = donors.rows[donors.weights > 0], donors.weights[donors.weights > 0]
        values = _decode(self._schema.modelled[j], self._values[rows, j])
        return pd.DataFrame({"row": rows.astype(np.int64), "value": values, "weight": weights})

    def _one_column(self, column: Any) -> int:
        positions = self._header.locate(column, "column")
        if len(positions) != 1:
            raise InputError(f"column={column!r} must name one column, not {len(positions)}")
        return self._modelled(positions[0])

    def _modelled(self, position: int) -> int:
        for j in self._filled_columns:
            if self._schema.modelled[j].position == position:
                return j
        raise InputError(f"nothing was filled in column {self._header.name_of(position)!r}")

    def _intervals(self, j: int, confidence: float) -> pd.DataFrame:
        column, rows = self._schema.modelled[j], np.flatnonzero(self._gaps[:, j])
        hidden, fills = np.flatnonzero(self._hidden[:, j]), self._fills[rows, j]
        rank = math.ceil((len(hidden) + 1) * confidence)
        if rank > len(hidden):  # too few cells to vouch for less than the observed range
            low, high = np.full(len(rows), column.low), np.full(len(rows), column.high)
        else:
            forest, guesses = self._forest(j), self._guesses[hidden, j]
            if column.kind != "float":
                guesses = np.rint(guesses / column.factor) * column.factor
            below, above = self._reach(j, self._donors(j, forest, hidden, trial=True), guesses)
            misses = self._values[hidden, j] - guesses
            factor = np.sort(np.maximum(-misses / below, misses / above))[rank - 1]
            below, above = self._reach(j, self._donors(j, forest, rows), fills)
            low, high = fills - factor * below, fills + factor * above
            if column.kind != "float":
                low = np.ceil(low / column.factor) * column.factor
                high = np.floor(high / column.factor) * column.factor
        ends = {"fill": fills, "low": low, "high": high}
        return pd.DataFrame(
            {"row": rows, "column": [column.name] * len(rows)}
            | {name: _decode(column, encoded) for name, encoded in ends.items()}
        )

    def _reach(self, j: int, donors: Donors, fills: np.ndarray) -> list[np.ndarray]:
        """The donors' root mean squared distance below the fills, and above them."""
        distances = self._values[donors.rows, j] - fills[:, None]
        least = _LEAST_REACH * np.nanstd(self._values[:, j]) or 1.0
        # Each side borrows from the other: a fill at the edge of its donors can err outwards too.
        whole = (donors.weights * distances**2).sum(axis=1)
        sides = ((donors.weights * (sign * distances).clip(0) ** 2).sum(axis=1) for sign in (-1, 1))
        return [np.sqrt(side + whole / 4) + least for side in sides]

    def _forest(self, j: int) -> Forest:
        target = self._backend.to_device(np.where(self._hidden[:, j], np.nan, self._values[:, j]))
        seed = int(spawn_seeds(self._seed, 1, _FORESTS, j)[0])
        return grow_donor_forest(self._backend, self._bins[0][0], target, self._layout, j, seed)

    def _donors(self, j: int, forest: Forest, rows: np.ndarray, trial: bool = False) -> Donors:
        eligible = self._backend.to_device(~self._gaps[:, j] & ~(trial & self._hidden[:, j]))
        return find_donors(self._backend, forest, self._bins[trial], eligible, rows)

    @cached_property
    def _hidden(self) -> np.ndarray:
        """(n, p) bool: the observed cells on which intervals are calibrated."""
        rng = np.random.default_rng(spawn_seeds(self._seed, 1, _HIDING))
        numeric = [j for j in self._filled_columns if not self._layout.n_levels[j]]
        drawn = np.isin(np.arange(self._gaps.shape[1]), self._with_gaps)
        return _hide(self._gaps & drawn, numeric, rng)

    @cached_property
    def _guesses(self) -> np.ndarray:
        """(n, p): the encoded table, filled by the same method without its hidden cells."""
        layout = self._layout
        roles = {
            "categorical": np.flatnonzero(layout.n_levels).tolist(),
            "predictors": np.flatnonzero(layout.predictors).tolist(),
            "target": layout.label,
            "columns": None,
        }
        options = self._options | roles | {"random_state": self._seed, "add_indicator": False}
        trial = np.where(self._hidden, np.nan, self._values)
        return make_imputer(self._method, **options).fit_fill(trial, keep_model=False).table

    @cached_property
    def _bins(self) -> tuple[Array, Array]:
        """Two (m, n, p) uint8 sets of random completions: with the hidden cells known, and not."""
        backend, layout, xp = self._backend, self._layout, self._backend.xp
        values, hidden = backend.to_device(self._values), backend.to_device(self._hidden)
        binning = fit_binning(backend, values, layout.n_levels, even_share=0.5)
        sizes = _N_COMPLETIONS, _COMPLETION_TREES, _COMPLETION_PASSES
        plan = DrawPlan(layout.n_levels, self._with_gaps, layout.predictors, *sizes)
        seed = int(spawn_seeds(self._seed, 1, _COMPLETIONS)[0])
        tables = draw_tables(backend, xp.where(hidden, np.nan, values), plan, seed)
        drawn = xp.stack([binning(backend, table) for table in tables])
        return xp.where(hidden, binning(backend, values), drawn), drawn


def _hide(gaps: np.ndarray, columns: list[int], rng: np.random.Generator) -> np.ndarray:
    """Choose observed cells of `columns`, and with them those that tend to be missing together.

    A cell hidden alone is easier to fill than one whose related columns are missing too.
    """
    hidden, rates = np.zeros_like(gaps), gaps.mean(axis=0)
    for j in columns:
        real, rows = gaps[gaps[:, j]], np.flatnonzero(~gaps[:, j])
        noise = np.sqrt(rates * (1 - rates) / len(real))
        linked = real.mean(axis=0) - rates > np.maximum(_LINK_DEVIATIONS * noise, _LEAST_LINK)
        linked[j] = True
        wanted = np.clip(_HIDDEN_SHARE * len(rows), _FEW_HIDDEN, _MOST_HIDDEN)
        # Linked columns hide each other's cells too, so they divide the number among them.
        n_sharing = real[:, columns][:, linked[columns]].sum(axis=1).mean()
        count = math.ceil(min(wanted, int(_FEW_HIDDEN_SHARE * len(rows))) / n_sharing)
        hidden[rng.choice(rows, count, replace=False)] |= rng.choice(real, count) & linked
    hidden &= ~gaps
    return hidden & (2 * hidden.sum(axis=0) <= len(gaps) - gaps.sum(axis=0))  # donors must remain


def _decode(column: Column, encoded: np.ndarray) -> Any:
    values = column.decode(encoded)
    if column.zone:
        return pd.DatetimeIndex(values).tz_localize("UTC").tz_convert(column.zone)
    return values

"""How far to trust each fill: an interval, class probabilities, and the donor rows behind them."""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from gpuimpute.backend import get_backend
from gpuimpute.backend.types import Array, Forest
from gpuimpute.errors import GpuImputeWarning, InputError
from gpuimpute.imputation.engines import make_engine
from gpuimpute.models.binning import fit_binning
from gpuimpute.seeds import spawn_seeds
from gpuimpute.table import Column, Schema, TableLike, as_table, encode
from gpuimpute.table.keys import NO_GROUP
from gpuimpute.table.restoring import widened
from gpuimpute.uncertainty.calibration import hide_cells, hide_runs
from gpuimpute.uncertainty.donors import Donors, find_donors, grow_donor_forest
from gpuimpute.uncertainty.draws import Chains
from gpuimpute.uncertainty.multiple import columns_to_draw
from gpuimpute.uncertainty.panel import Panel

_N_COMPLETIONS, _COMPLETION_TREES, _COMPLETION_PASSES = 8, 1, 3
_LEAST_REACH = 0.02  # in standard deviations of the column
_CENSORED_DRAWS = 200
_HIDING, _COMPLETIONS, _FORESTS, _CENSORED = range(100, 104)  # random streams, not the imputers'


def explain_fills(X: TableLike, *, method: str = "auto", **options: Any) -> Explanation:
    """Fill `X` as `impute` does with the same arguments, and answer questions about each fill.

    Parameters
    ----------
    X : table
    method : "auto", "proximity", "columnwise" or "rough"
    **options
        As for `impute`, with `group`, `time` and `rules` among them.

    Returns
    -------
    Explanation
        It has the filled `table`, and `intervals`, `probabilities` and `donors`.

    Examples
    --------
    >>> import gpuimpute as gi
    >>> gi.explain_fills([[1.5, 10.0], [2.5, None], [3.5, 30.0]]).intervals()[["low", "high"]]
        low  high
    0  10.0  30.0
    """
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
        imputer = make_engine(method, **options)
        self.table = imputer.fit_fill(given, keep_model=False).table
        self._seed = imputer.seed_
        self._backend = get_backend(imputer.device, imputer.n_jobs, imputer.memory)
        described, host = imputer.description_, get_backend("cpu")
        self._schema, self._layout = described.schema, described.layout
        self._header, self._rows = given.take([]), described.rows(given, host)
        self._keys = None if described.keys is None else described.keys.read(self._rows.view)
        self._key_positions = [] if described.keys is None else described.keys.positions
        self._values = values = self._rows.values()
        if (censored := self._rows.censored) is not None:
            self._censoring = censored.fit(values)
            values[:, censored.columns] = censored.stand_ins(self._censoring, values)
        filled = described.rules.view(
            as_table(self.table).select(range(given.n_columns)), self._schema
        )
        self._fills = encode(filled, self._schema, host)
        self._is_fill = self._rows.gaps & ~np.isnan(self._fills)
        self._gaps = np.isnan(self._values)
        self._with_gaps = columns_to_draw(described, self._gaps)
        self._filled_columns = [j for j in described.filled_columns if self._is_fill[:, j].any()]

    def __repr__(self) -> str:
        n_fills = np.count_nonzero(self._is_fill)
        return (
            f"<Explanation of {n_fills:,} fills: .table, .intervals(), .probabilities(column), "
            ".donors(row, column)>"
        )

    def intervals(self, columns: Any = None, *, confidence: float = 0.9) -> pd.DataFrame:
        """Return a frame with `row`, `column`, `fill`, `low` and `high` for each numeric fill.

        An interval reaches as far to each side as the cell's donors do, times a factor for the
        column. The factor is the least that covers the share `confidence` of some observed cells,
        which are hidden and filled in a second run (split conformal prediction). The donors' median
        is always inside.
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
        rows = np.flatnonzero(self._is_fill[:, j])
        donors, shares = self._donors(j, self._forest(j), rows), np.zeros((len(rows), len(levels)))
        codes = self._values[donors.rows, j].astype(np.intp)
        np.add.at(shares, (np.arange(len(rows))[:, None], codes), donors.weights)
        return pd.DataFrame(shares, index=pd.Index(rows, name="row"), columns=list(levels))

    def donors(self, row: int, column: Any) -> pd.DataFrame:
        """Return the `row`, `value` and `weight` of a filled cell's donors, the closest first."""
        j, n_rows = self._one_column(column), len(self._gaps)
        if not (isinstance(row, Integral) and 0 <= row < n_rows):
            raise InputError(f"row={row!r} must be a position from 0 to {n_rows - 1}")
        if j in self._rows.rules.filled_by_rule:
            raise InputError(f"the fills of column {column!r} come from its rule, not from donors")
        if not self._is_fill[row, j]:
            state = "left as it was" if self._gaps[row, j] else "observed"
            raise InputError(f"row {row} of column {column!r} was {state}, so it has no donors")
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
        column, rows = self._schema.modelled[j], np.flatnonzero(self._is_fill[:, j])
        hidden, fills = np.flatnonzero(self._hidden[:, j]), self._fills[rows, j]
        rank = math.ceil((len(hidden) + 1) * confidence)
        if j in self._rows.rules.censored:
            drawn = self._censored_draws[:, self._censored_places[j]]
            low, high = np.quantile(drawn, [(1 - confidence) / 2, (1 + confidence) / 2], axis=0)
        elif rank > len(hidden):  # too few cells to vouch for less than the observed range
            low, high = np.full(len(rows), column.low), np.full(len(rows), column.high)
        else:
            forest, guesses = self._forest(j), self._guesses[hidden, j]
            if column.kind != "float":
                guesses = np.rint(guesses / column.factor) * column.factor
            below, above = self._reach(j, self._donors(j, forest, hidden, trial=True), guesses)
            misses = self._values[hidden, j] - guesses
            factor = np.sort(np.maximum(-misses / below, misses / above))[rank - 1]
            donors = self._donors(j, forest, rows)
            below, above = self._reach(j, donors, fills)
            # Where one value fills most of a column, the second run can hit it exactly and leave
            # a factor of 0, while the first run's fills are just beside it.
            middle = donors.medians(self._values[:, j])
            low = np.minimum(fills - factor * below, middle)
            high = np.maximum(fills + factor * above, middle)
        # A rule's bounds replace the observed range.
        least, most = (end[rows] for end in self._rows.limits(self._fills, j))
        if j not in self._rows.rules.censored:
            least = np.where(np.isinf(least), column.low, least)
            most = np.where(np.isinf(most), column.high, most)
        low, high = (
            np.minimum(np.maximum(low, least), fills),
            np.maximum(np.minimum(high, most), fills),
        )
        if column.kind != "float":
            low = np.ceil(low / column.factor) * column.factor
            high = np.floor(high / column.factor) * column.factor
        ends, alone = (
            np.concatenate([fills, low, high])[:, None],
            Schema((replace(column, position=0),), True),
        )
        wider, ends = widened(alone, ends, np.ones(ends.shape, bool), self._rows.backend)
        decoded = (_decode(wider.columns[0], part) for part in ends.reshape(3, -1))
        return pd.DataFrame(
            {"row": rows, "column": [column.name] * len(rows)}
            | dict(zip(("fill", "low", "high"), decoded, strict=True))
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
        numeric = [j for j in numeric if j not in self._rows.rules.censored]
        numeric = [j for j in numeric if j in self._with_gaps and self._gaps[:, j].any()]
        drawn = np.isin(np.arange(self._gaps.shape[1]), self._with_gaps)
        if self._keys is None or self._keys.times is None:
            return hide_cells(self._gaps & drawn, numeric, rng)
        return hide_runs(self._gaps & drawn, numeric, Panel.of(self._keys).order, rng)

    @cached_property
    def _censored_places(self) -> dict[int, np.ndarray]:
        """Where each column's fills are among those of `_censored_draws`."""
        owners = np.nonzero(self._is_fill)[1]
        return {j: np.flatnonzero(owners == j) for j in self._rows.rules.censored}

    @cached_property
    def _censored_draws(self) -> np.ndarray:
        """(draws, fills): values beyond a limit, from the model that filled them."""
        rng = np.random.default_rng(spawn_seeds(self._seed, 1, _CENSORED))
        gaps, table, found = self._rows.censored, self._fills.copy(), []
        assert gaps is not None
        for _ in range(_CENSORED_DRAWS):
            table[:, gaps.columns] = gaps.settled_draws(self._censoring, self._values, rng)
            found.append(table[self._is_fill])
        return np.array(found, np.float64)

    @cached_property
    def _guesses(self) -> np.ndarray:
        """(n, p): the encoded table, filled by the same method without its hidden cells."""
        layout, keys, p = self._layout, self._keys, self._values.shape[1]
        trial = np.where(self._hidden, np.nan, self._values)
        own = [j for j, c in enumerate(self._schema.modelled) if c.position in self._key_positions]
        roles: dict[str, Any] = dict.fromkeys(("columns", "group", "time", "ignore", "rules"))
        roles |= {
            "categorical": np.flatnonzero(layout.n_levels).tolist(),
            "predictors": np.setdiff1d(np.flatnonzero(layout.predictors), own).tolist(),
            "target": layout.label,
        }
        if layout.allowed is not None:
            named = np.flatnonzero(~layout.allowed.all(axis=1)).tolist()
            roles["rules"] = {
                j: {"predictors": np.flatnonzero(layout.allowed[j]).tolist()} for j in named
            }
        if keys is not None:
            groups = np.where(keys.groups == NO_GROUP, np.nan, Panel.of(keys).groups)
            added = {"group": groups} | ({} if keys.times is None else {"time": keys.times})
            trial = np.column_stack([trial, *added.values()])
            roles |= {name: p + k for k, name in enumerate(added)}
            roles["predictors"] += range(p, trial.shape[1])
        options = self._options | roles | {"random_state": self._seed, "add_indicator": False}
        with warnings.catch_warnings():  # the first run has said them, with the columns' names
            warnings.simplefilter("ignore", GpuImputeWarning)
            return make_engine(self._method, **options).fit_fill(trial, keep_model=False).table

    @cached_property
    def _bins(self) -> tuple[Array, Array]:
        """Two (m, n, p) uint8 sets of random completions: with the hidden cells known, and not."""
        backend, layout, xp = self._backend, self._layout, self._backend.xp
        values, hidden = backend.to_device(self._values), backend.to_device(self._hidden)
        binning = fit_binning(backend, values, layout.n_levels, even_share=0.5)
        seed = int(spawn_seeds(self._seed, 1, _COMPLETIONS)[0])
        chains = Chains(
            backend,
            xp.where(hidden, np.nan, values),
            layout,
            self._with_gaps,
            None if self._keys is None else Panel.of(self._keys),
            m=_N_COMPLETIONS,
            n_trees=_COMPLETION_TREES,
            seed=seed,
        )
        chains.advance(1 if chains.is_exact else _COMPLETION_PASSES)
        drawn = xp.stack([binning(backend, table) for table in chains.tables()])
        return xp.where(hidden, binning(backend, values), drawn), drawn


def _decode(column: Column, encoded: np.ndarray) -> Any:
    values = column.decode(encoded)
    if column.zone:
        return pd.DatetimeIndex(values).tz_localize("UTC").tz_convert(column.zone)
    return values

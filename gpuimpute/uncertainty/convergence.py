"""Whether the draws have forgotten their start: traces by pass, and Gelman and Rubin's R-hat."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import fdtri

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array
from gpuimpute.imputation.roles import Description
from gpuimpute.storage import checks
from gpuimpute.table import Column
from gpuimpute.tags import stored

LEAST_PASSES = 5  # one to leave the start, and two halves of two
_SETTLED = 1.1  # the customary bound, for long chains
_FALSE_ALARM = 0.01  # the chance that a table which has settled is taken not to have
# Draws are summed as whole multiples of one over this, so that both devices stop at the same pass.
_SUM_UNIT = 2.0**32


def summarise(backend: Backend, drawn: Array, n_levels: int, low: float, high: float) -> np.ndarray:
    """Return host (m, 2): the mean and the spread of each table's (m, g) draws in one column.

    The draws lie between `low` and `high`. For a category the two figures are the share of its
    commonest level, and the chance that two draws differ.
    """
    xp, (m, n_gaps) = backend.xp, drawn.shape
    if n_levels:
        cells = drawn.astype(np.int64) + n_levels * xp.arange(m)[:, None]
        counts = backend.to_host(xp.bincount(cells.ravel(), minlength=m * n_levels))
        shares = counts.reshape(m, n_levels) / n_gaps
        return np.column_stack([shares[:, 0], 1 - (shares**2).sum(axis=1)])
    width = (high - low) or 1.0
    # Measured from a table's first draw, equal draws have a spread of exactly 0.
    steps = (drawn - drawn[:, :1]) / width
    whole = xp.rint(xp.stack([steps, steps * steps]) * _SUM_UNIT).astype(np.int64)
    means, squares = backend.to_host(whole.sum(axis=2)) / (_SUM_UNIT * n_gaps)
    spreads = np.sqrt(np.maximum(squares - means**2, 0))
    return np.column_stack([backend.to_host(drawn[:, 0]) + means * width, spreads * width])


def rhat(traces: np.ndarray) -> tuple[np.ndarray, float]:
    """Return each column's split R-hat, and the most that chains which have settled would show.

    `traces` is (passes, m, columns, 2), and a column gets the worse of its two. The first fifth of
    the passes is dropped and the rest cut in two halves of h, so that a common drift shows too.
    R-hat = sqrt((h - 1 + F) / h), where F is the variance ratio between and within the halves.
    """
    n_passes, m, n_columns, _ = traces.shape
    if n_passes < LEAST_PASSES or not n_columns:
        return np.full(n_columns, np.nan), np.nan
    h = 2 * n_passes // 5
    halves = np.concatenate([traces[-2 * h : -h], traces[-h:]], axis=1)
    halves = halves - halves[0, 0]  # This keeps the variance of a constant at exactly 0.
    within = halves.var(axis=0, ddof=1).mean(axis=0)
    between = halves.mean(axis=0).var(axis=0, ddof=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.where(between > 0, h * between / within, 1).max(axis=1)
    by_chance = fdtri(2 * m - 1, 2 * m * (h - 1), 1 - _FALSE_ALARM / (2 * n_columns))
    # Chains that remember a little of the pass before have a ratio above 1 when settled.
    limit = np.sqrt((h - 1 + by_chance) / h) * _SETTLED
    return np.sqrt((h - 1 + ratios) / h), float(limit)


@stored("chain history")
@dataclass(frozen=True)
class ChainHistory:
    """How the fit of a chain went. It is on the host."""

    columns: tuple[int, ...]  # those that had gaps to draw
    n_donors: tuple[int, ...]  # the observed cells of each
    traces: np.ndarray  # (passes, m, columns, 2), as `summarise` gives them
    is_exact: bool  # no draw rested on the pass before, so that one pass was enough
    # Pairs of a column, and the columns from which it follows almost exactly.
    determined: tuple[tuple[int, tuple[int, ...]], ...]

    def unsettled(self) -> list[int]:
        found, limit = self._rhat()
        return [column for column, own in zip(self.columns, found, strict=True) if own > limit]

    def stuck(self) -> set[int]:
        """The columns that determine each other, so that more passes would not settle them."""
        return {one for column, causes in self.determined for one in (column, *causes)}

    def convergence(self, description: Description) -> pd.DataFrame:
        """Return `Draws.convergence`."""
        places, _, names = self._filled(description)
        found, limit = self._rhat()
        table = pd.DataFrame({"rhat": found[places], "limit": limit}, names)
        return table.assign(settled=found[places] <= limit, n_passes=len(self.traces))

    def trace_table(self, description: Description) -> pd.DataFrame:
        """Return `Draws.traces`, in the columns' own units."""
        places, columns, names = self._filled(description)
        traces = self.traces[:, :, places].transpose(2, 1, 0, 3)
        for own, column in zip(traces, columns, strict=True):
            own[...] = column.own_units(own)
            own[..., 0] += column.own_units(float(column.offset) * column.factor)
        of_column, tables, passes = np.indices(traces.shape[:3]).reshape(3, -1)
        means, spreads = traces.reshape(-1, 2).T
        labels = {"column": names[of_column], "table": tables + 1, "pass": passes + 1}
        return pd.DataFrame(labels | {"mean": means, "spread": spreads})

    def check(self, m: int, n_columns: int) -> None:
        checks.check_positions(self.columns, n_columns, "traced columns")
        checks.check_finite(self.traces, (None, m, len(self.columns), 2), "traces")

    def _rhat(self) -> tuple[np.ndarray, float]:
        return (np.ones(len(self.columns)), 1.0) if self.is_exact else rhat(self.traces)

    def _filled(self, description: Description) -> tuple[list[int], list[Column], pd.Index]:
        """The places, columns and names of those that are filled, and not only predictors."""
        filled = set(description.filled_columns)
        places = [place for place, j in enumerate(self.columns) if j in filled]
        columns = [description.schema.modelled[self.columns[place]] for place in places]
        names = [column.name for column in columns]
        return places, columns, pd.Index(names, tupleize_cols=False, name="column")

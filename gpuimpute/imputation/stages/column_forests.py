"""The stage that predicts each column from the others with a forest. `forest_growing.py` grows it.

A number's trees predict what its start misses. A category's trees predict class shares, which are
shrunk towards the column's overall shares.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuimpute.backend.types import Array, Forest
from gpuimpute.imputation.stages.base import Stage
from gpuimpute.imputation.stages.features import bin_features, check_features
from gpuimpute.imputation.state import ROUGH, FillState, Layout, Source
from gpuimpute.models.binning import Binning
from gpuimpute.models.forest import queries
from gpuimpute.storage import checks
from gpuimpute.tags import Fields, stored

COLUMNWISE = Source("columnwise", usual_weight=0.55, cost=2.0)
_ANSWER_BYTES = {"cpu": 2**23, "cuda": 2**30}  # This much at once keeps the device busy.


@stored("column forests", version=2)
@dataclass(frozen=True)
class ColumnForests(Stage):
    """Forests for numeric columns, or for categorical ones."""

    needs, provides = (ROUGH,), (COLUMNWISE,)

    columns: tuple[int, ...]
    binning: Binning
    forest: Forest
    # (F,) float64. For a number, the multiple of its start that the trees add to.
    # For a category, the weight of the trees' class shares against `priors`.
    slopes: Array
    priors: Array  # (F, most levels) float64; no columns for numbers
    scales: Array  # (F,) float64: what a number's leaves were divided by
    unfilled: tuple[int, ...]  # the columns whose gaps the trees see as gaps

    def run(self, state: FillState, bins: Array | None = None) -> None:
        """Predict the gaps of `columns`. A caller that has binned the features passes `bins`."""
        backend, xp = state.backend, state.backend.xp
        if bins is None:
            bins = bin_features(state, self.binning, self.unfilled)
        with backend.stage("predict"):
            columns = backend.to_device(np.array(self.columns))
            fills = xp.full(state.values.shape, np.nan)
            answer_width = max(1, self.priors.shape[1])
            row_bytes = 32 * answer_width * len(columns)  # An answer and three arrays made from it.
            rows_a_chunk = max(1, min(backend.budget, _ANSWER_BYTES[backend.name]) // row_bytes)
            for first in range(0, len(fills), rows_a_chunk):
                wanted = state.gaps[first : first + rows_a_chunk][:, columns].T
                rows, offsets = queries(backend, wanted)
                rows, forests = rows + np.int32(first), xp.nonzero(wanted)[0]
                answers = backend.predict(self.forest, bins, rows, offsets, answer_width)
                if self.priors.shape[1]:  # The columns are categories.
                    predicted = self._choose_levels(state, answers, forests, rows, columns[forests])
                else:
                    predicted = self.scales[forests] * answers[:, 0]
                    predicted += self.slopes[forests] * state.start[rows, columns[forests]]
                fills[rows, columns[forests]] = predicted
            state.offer(COLUMNWISE, fills)

    def _choose_levels(
        self, state: FillState, answers: Array, forests: Array, rows: Array, columns: Array
    ) -> Array:
        """Return each cell's likeliest level, and offer the probabilities where levels are few."""
        xp, priors = state.backend.xp, self.priors[forests]
        shares = (answers - priors) * self.slopes[forests][:, None] + priors
        if state.layout.few_levels[list(self.columns)].any():
            few = state.backend.to_device(state.layout.few_levels)[columns]
            state.offer_shares(COLUMNWISE, rows[few], columns[few], shares[few])
        likeliest = xp.where(xp.isnan(shares), 0.0, shares).argmax(axis=1)
        return xp.where(xp.isnan(answers[:, 0]), np.nan, likeliest)

    def check(self, layout: Layout, sources: set[Source]) -> None:
        p, n_forests = len(layout.n_levels), len(self.columns)
        checks.check_positions(self.columns, p, "columns of the forests")
        checks.require(n_forests, "number of forests")
        width = int(layout.n_levels[list(self.columns)].max())
        n_features = check_features(self.binning, self.unfilled, layout, sources)
        checks.check_finite(self.scales, (n_forests,), "scales")
        checks.check_finite(self.slopes, (n_forests,), "slopes")
        checks.check_finite(self.priors, (n_forests, width), "priors")
        checks.check_forest(self.forest, n_forests, n_features)
        checks.check_leaves(self.forest, width)

    @staticmethod
    def upgrade(version: int, fields: Fields) -> Fields:
        """Add the fields that version 1 lacked, with the values that give its old fills."""
        return fields | {"scales": np.full(len(fields["columns"]), 2.0), "unfilled": ()}

    def __setstate__(self, fields: Fields) -> None:  # only pickles of release 0.1.0 have a state
        vars(self).update(self.upgrade(1, fields))

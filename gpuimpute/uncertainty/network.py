"""What the other stations of a network say about each reading, as a term of its trend.

The chain's models see a cell's own row and its own series. In a long outage, similar stations know
much more. So for each table, the smoother of `imputation/series/smoother.py` first draws the gaps
of the whole network. Each cell is then estimated from the other stations alone, and the chain's
regression weighs that estimate. The estimates stay as they are during the passes. Stations that are
silent together would otherwise be redrawn from each other, and would never leave their start.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuimpute.backend.types import Array
from gpuimpute.imputation.layout import Layout
from gpuimpute.imputation.series.grid import has_shared_movements
from gpuimpute.imputation.series.smoother import Smoother
from gpuimpute.imputation.stages.smoothing import smoothers_of
from gpuimpute.imputation.training import Training
from gpuimpute.models.order import Order
from gpuimpute.seeds import SMOOTHING
from gpuimpute.storage import checks
from gpuimpute.tags import stored


@stored("network of draws")
@dataclass(frozen=True)
class NetworkModel:
    """The smoothers of some numeric columns."""

    columns: tuple[int, ...]  # those whose trends take the term
    across: Smoother  # It smooths all the groups together.
    weights: Array  # as `Smoother.weights_of_other_groups` gives them
    # A new group has no known peers. Its term is a draw from its own readings instead, or else its
    # draws would be as narrow as if peers had informed them.
    within: Smoother | None

    def estimates(self, order: Order, values: Array, seeds: np.ndarray) -> dict[int, Array]:
        """Estimate each cell of `columns` from the other groups, once for each of m tables.

        `seeds` has a seed for each table. A column's estimates are (m, n) float32, or NaN for none.
        """
        backend, xp = order.backend, order.backend.xp
        # `find` places a group that was not fitted after the last one that was.
        is_new = order.has_keys & (order.find(self.across.scaling.hashes) == self.n_groups)
        within = self.within if self.within is not None and is_new.any() else None
        by_column = xp.empty((len(self.across.columns), len(seeds), len(values)), np.float32)
        with backend.stage("smoother"):
            for table, seed in enumerate(seeds.tolist()):
                drawn = self.across.draw(order, values, seed, self.weights)
                if within is not None:
                    from_own_readings = within.draw(order, values, seed)
                    in_new_group = is_new[order.group_of_row][:, None]
                    drawn = xp.where(in_new_group, from_own_readings, drawn)
                by_column[:, table] = drawn.T
        smoothed = backend.to_host(self.across.columns).tolist()
        return {column: by_column[smoothed.index(column)] for column in self.columns}

    @property
    def n_groups(self) -> int:
        """The number of groups that were fitted."""
        return len(self.across.scaling.hashes)

    def check(self, layout: Layout) -> None:
        for smoother, across_groups in ((self.across, True), (self.within, False)):
            if across_groups or smoother is not None:
                checks.check_type(smoother, Smoother)
                assert smoother is not None
                smoother.check(layout)
                same_columns = np.array_equal(smoother.columns, self.across.columns)
                checks.require(same_columns and smoother.across_groups == across_groups, "network")
        checks.check_positions(self.columns, layout.n_columns, "columns of a network")
        checks.require(set(self.columns) <= set(self.across.columns.tolist()), "network")
        n_blocks, width = self.across.model.shape
        checks.check_finite(self.weights, (n_blocks, width, width), "weights of a network")


def fit_network(training: Training, row_columns: tuple[int, ...]) -> NetworkModel | None:
    """Fit the smoothers, if the groups are even series that rise and fall together."""
    state, backend = training.state, training.backend
    if state.order is None or not state.order.timed:
        return None
    if not has_shared_movements(state.order, state.values, training.numbers_to_fill):
        return None
    chosen = np.isin(np.arange(training.layout.n_columns), row_columns)
    chosen[list(training.key_columns)] = False
    rng = training.random(SMOOTHING)
    if not (smoothers := smoothers_of(training, chosen, across_groups=True, rng=rng)):
        return None
    across = smoothers[0]
    # A station that never shows a column would have no estimate there, and too narrow draws.
    is_known = ~np.isnan(backend.to_host(across.scaling.centres)).any(axis=0)
    columns = tuple(backend.to_host(across.columns)[is_known].tolist())
    within: tuple[Smoother, ...] = ()
    if training.for_new_rows:
        within = smoothers_of(training, chosen, across_groups=False, rng=rng)
    weights = across.weights_of_other_groups(backend)
    return NetworkModel(columns, across, weights, within[0] if within else None)

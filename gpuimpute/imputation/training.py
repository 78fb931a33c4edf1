"""What fitting needs beside the rows: the seed, the columns to model, and the gaps' patterns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpuimpute.backend import Backend
from gpuimpute.backend.types import Array
from gpuimpute.imputation.layout import Layout
from gpuimpute.imputation.patterns import Links, copy_patterns, find_links
from gpuimpute.imputation.state import FillState, Source
from gpuimpute.models.binning import EVEN_BINS, Binning, fit_binning, spaced_rows
from gpuimpute.models.boosting import BOOST_EDGES
from gpuimpute.models.correlation import most_correlated
from gpuimpute.seeds import LINEAR, MASKED_COPIES, spawn_seeds

# A column with fewer ordinary examples than this also learns from the extra rows.
_FEW_EXAMPLES = 32
_COPIES = 2  # Each row is copied this often. A third copy lowered the error by less than 1%.
_COPIED_CELLS = 2**21  # On long tables, four times as many lowered the error by less than 1%.

# A tree costs the same however wide the table is. With one hint, these are four vectors of 16.
_MOST_RELATED = 63
_RANKED_ROWS = 2**11  # Correlations are then known to about 0.02, which is enough to rank them.


class MaskedCopies(NamedTuple):
    """Copies of fitted rows, each with the gaps of an incomplete row added.

    They show a column's trees what can be known when the columns that go missing with it are gone.
    """

    origins: Array  # (m,) int64: the row that each one copies
    hidden: Array  # (m, p) bool: the gaps that were added
    state: FillState  # of the copies, on which only the stages that give hints are run


@dataclass(frozen=True)
class Training:
    """The rows that a method is fitted on. Arrays are on the host, unless they are `Array`s."""

    state: FillState
    seed: int
    wanted: np.ndarray  # (p,) bool: the columns whose fills are kept
    # (n,) bool: the rows that a sample holds only for a rare level. They would distort a model.
    extra: np.ndarray
    for_new_rows: bool = True  # The stages will be run again, on other rows.
    # Those rows may have gaps in the columns that are complete here, so these need models too.
    models_complete_columns: bool = True
    # For each column with an `only_if` rule: its flag's column, and the share of gaps that stay.
    conditions: Mapping[int, tuple[int, float]] = field(default_factory=dict)
    with_copies: bool = False  # some learner of the method learns from `copies`
    # For the sources that a blend weighed, (p,) bool: the columns in which each earned a weight.
    blended: Mapping[Source, np.ndarray] = field(default_factory=dict)
    key_columns: tuple[int, ...] = ()  # those that hold the group or the time
    is_sample: bool = False  # these rows were drawn from a larger table
    has_all_groups: bool = True  # false for a sample that leaves out some groups of its table
    tried: Training | None = None  # the trial's sample, once every learner has filled it
    whole: Training | None = None  # the table of which these rows are the trial's sample, if any

    @property
    def backend(self) -> Backend:
        return self.state.backend

    @property
    def layout(self) -> Layout:
        return self.state.layout

    @property
    def to_model(self) -> np.ndarray:
        """(p,) bool: the columns that need a model."""
        if self.whole is not None:
            return self.whole.to_model
        return (self.state.has_gaps | self.models_complete_columns) & self.wanted

    @property
    def complete(self) -> np.ndarray:
        """(p,) bool: the columns that have no gaps of their own among the fitted rows.

        They are modelled only for other rows, so their models must not change any other fill.
        """
        return ~(self.whole or self).state.has_gaps

    @property
    def numbers_to_fill(self) -> np.ndarray:
        """(p,) bool: the wanted numeric columns that have gaps, or all of them if none has."""
        numbers = self.wanted & (self.layout.n_levels == 0)
        with_gaps = numbers & self.state.has_gaps
        return with_gaps if with_gaps.any() else numbers

    def columns_for(self, source: Source) -> np.ndarray:
        """(p,) bool: the columns that need a model, and whose fill takes from `source`."""
        return self.to_model & self.blended.get(source, np.True_)

    def random(self, *stream: int) -> np.random.Generator:
        """A generator for one of the streams that `gpuimpute.seeds` lists."""
        return np.random.default_rng(spawn_seeds(self.seed, 1, *stream))

    @cached_property
    def examples(self) -> Array:
        """(n, p) bool: the cells to learn from."""
        observed = ~self.state.gaps
        if not self.extra.any():
            return observed
        ordinary = observed & self.backend.to_device(~self.extra)[:, None]
        return ordinary | (observed & (ordinary.sum(axis=0) < _FEW_EXAMPLES))

    def some_rows(self, most: int, rng: np.random.Generator) -> np.ndarray:
        """The numbers of at most `most` ordinary rows, in random order."""
        rows = np.flatnonzero(~self.extra)
        return rng.choice(rows, min(most, len(rows)), replace=False)

    def sample(self, most: int, rng: np.random.Generator, of: Array | None = None) -> np.ndarray:
        """At most `most` ordinary rows of the values, or of the matrix `of`, in random order."""
        matrix = self.state.values if of is None else of
        return self.backend.to_host(matrix[self.backend.to_device(self.some_rows(most, rng))])

    @cached_property
    def binning(self) -> Binning:
        """The bins of the columns and of all their hints. It is asked for after the last hint."""
        state, xp = self.state, self.backend.xp
        rows = self.backend.to_device(spaced_rows(len(state.values), self.layout.n_columns))
        features = xp.concatenate([part[rows] for part in (state.values, *state.hints)], axis=1)
        # A hint is a number, and has no gaps.
        padding = (0, features.shape[1] - self.layout.n_columns)
        n_levels, has_gaps = np.pad(self.layout.n_levels, padding), np.pad(state.has_gaps, padding)
        return fit_binning(self.backend, features, n_levels, EVEN_BINS, has_gaps, BOOST_EDGES)

    @cached_property
    def related_columns(self) -> np.ndarray:
        """(p, q): the columns that each column's trees may split on, padded with -1.

        The most correlated come first. It is asked for after the linear mixture has given the
        levels of categories their scores.
        """
        if self.tried is not None:
            return self.tried.related_columns
        return self.rank_columns(self.layout.predictors)

    def rank_columns(self, informing: np.ndarray) -> np.ndarray:
        """`related_columns`, among the columns in (p,) bool `informing`."""
        layout, candidates = self.layout, np.flatnonzero(informing)
        sample = self.sample(_RANKED_ROWS, self.random(LINEAR), self.state.numbers)
        allowed = layout.may_inform(np.arange(layout.n_columns)[:, None], candidates)
        ranking = most_correlated(sample, sample[:, candidates], _MOST_RELATED, allowed)
        return np.append(candidates, -1)[ranking]

    @cached_property
    def links(self) -> Links:
        """The columns that go missing together. Cells that a trial hides do not count."""
        return find_links(self.state) if self.whole is None else self.whole.links

    @cached_property
    def copies(self) -> MaskedCopies | None:
        """The masked copies, or None if no columns go missing together or no learner uses them."""
        if not (self.with_copies and self.links.n_blocks):
            return None
        state, backend, rng = self.state, self.backend, self.random(MASKED_COPIES)
        rows = self.some_rows(max(1000, _COPIED_CELLS // (_COPIES * self.layout.n_columns)), rng)
        gaps = backend.to_host(state.gaps[backend.to_device(rows)])
        added = copy_patterns(gaps, self.links, _COPIES, rng)
        copies, places = np.nonzero(added.any(axis=2))
        if not len(places):
            return None
        origins, hidden = backend.to_device(rows[places]), backend.to_device(added[copies, places])
        values = backend.xp.where(hidden, np.nan, state.values[origins])
        return MaskedCopies(origins, hidden, FillState(backend, self.layout, values))

"""The primitives that each device supplies. Both give equal results, bit for bit."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from gpuimpute.backend.types import (
    Array,
    ArrayModule,
    Batch,
    BoostingPlan,
    ClassRuns,
    Forest,
    LeafIndex,
    Mixture,
    Pruning,
    Scales,
    StretchRule,
    Terms,
)

_stage_seconds: ContextVar[dict[str, float] | None] = ContextVar("stage_seconds", default=None)
_outer_stage: ContextVar[str | None] = ContextVar("outer_stage", default=None)


@contextmanager
def record_stages() -> Iterator[dict[str, float]]:
    """Collect the seconds that this thread spends in each stage, less those of stages within it."""
    seconds: dict[str, float] = defaultdict(float)
    token = _stage_seconds.set(seconds)
    try:
        yield seconds
    finally:
        _stage_seconds.reset(token)


@contextmanager
def stage(name: str, wait: Callable[[], object] = tuple) -> Iterator[None]:
    """Name a stretch of work for `record_stages`. `wait` returns when a device has caught up."""
    if (seconds := _stage_seconds.get()) is None:
        yield
        return
    wait()
    outer, token, start = _outer_stage.get(), _outer_stage.set(name), time.perf_counter()
    try:
        yield
        wait()
    finally:
        _outer_stage.reset(token)
    spent = time.perf_counter() - start
    seconds[name] += spent
    if outer is not None:
        seconds[outer] -= spent


class Backend(ABC):
    """A device, its array module, and the primitives that run on it."""

    name: str  # "cpu" or "cuda"
    place: str  # "cpu" or "cuda:N": backends with one place can use each other's arrays
    description: str  # for people: the card's name, or the number of threads
    n_jobs: int | None  # CPU threads, which also bounds a GPU job's work on the host
    budget: int  # bytes that one workspace may take; it never changes a result

    @property
    @abstractmethod
    def xp(self) -> ArrayModule:
        """NumPy or CuPy."""

    @abstractmethod
    def to_device(self, array: Array) -> Array:
        """Return a C-ordered array on this device, copying only if need be."""

    @abstractmethod
    def to_host(self, array: Array | np.generic) -> np.ndarray:
        """Return the array as a NumPy array, copying only if need be."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the work that was queued on the device."""

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Name a stretch of work for profilers and `record_stages`."""
        with stage(name, self.synchronize):
            yield

    @abstractmethod
    def free_memory(self) -> int:
        """Return the bytes that new arrays can still take."""

    @abstractmethod
    def encode_floats(self, raw: np.ndarray, scales: Scales, out: Array) -> np.ndarray:
        """Encode some columns of the host float64 `raw` into (n, p) `out`, held within FARTHEST.

        Returns host (k,) bool: the columns that hold infinity.
        """

    @abstractmethod
    def fill_floats(
        self, raw: np.ndarray, scales: Scales, filled: Array
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a host copy of `raw` with the gaps of some columns decoded from `filled`.

        Also returns host (k,) bool: the columns in which a gap got NaN.
        """

    @abstractmethod
    def take_cells(
        self, values: Array, columns: list[int], masks: list[np.ndarray]
    ) -> list[np.ndarray]:
        """Return ``values[mask, column]`` on the host, for each column and its host mask."""

    @abstractmethod
    def count_cells(self, cells: Array) -> Array:
        """Return (p,) int64: how many of the (n, p) bool `cells` are set in each column."""

    @abstractmethod
    def find_stretches(self, values: Array, gaps: Array, rule: StretchRule) -> np.ndarray:
        """Walk outwards along each column's low tail and its high tail, to the first empty stretch.

        Returns host (2, 2, p): for each tail, the last tame value and the first far one, or NaN.
        """

    @abstractmethod
    def random_words(self, shape: tuple[int, int], seed: int) -> Array:
        """Return int64 numbers of 32 random bits: hashes of `seed` and of each cell's position."""

    @abstractmethod
    def medians(self, values: Array, cells: Array) -> Array:
        """Return the (p,) medians of (n, p) `values` over the bool `cells`; NaN for no cell."""

    @abstractmethod
    def bin_values(self, values: Array, edges: Array, gap_bins: Array) -> Array:
        """Return (n, p) uint8 bins: the number of a column's edges that lie below the value.

        `values` is (n, p) float64; `edges` is (p, 255) float64, ascending and padded with
        infinity; a NaN gets its column's entry of `gap_bins`, (p,) uint8.
        """

    @abstractmethod
    def grow(self, bins: Array, batch: Batch) -> Forest:
        """Grow the batch's trees on `bins`, (n, p) uint8. `cpu/growth.py` defines the result."""

    @abstractmethod
    def boost(self, bins: Array, plan: BoostingPlan) -> tuple[Forest, Array]:
        """Grow a round of boosted trees on `bins`, and add their predictions to `plan.scores`.

        Returns one forest of means for each output, and the (F, BOOST_COLUMNS) float64 gains of
        the splits on each of its columns. `cpu/boost.py` defines the result.
        """

    @abstractmethod
    def apply(self, forest: Forest, bins: Array, out_of_bag: Batch | None = None) -> Array:
        """Return the leaf of each of the m rows of `bins` in every tree, (all trees, m) int32.

        Given `out_of_bag`, the batch that grew the forest on the same rows (`bins` may hold only
        the first m of them), a row has leaf -1 in the trees that drew it.
        """

    @abstractmethod
    def predict(
        self,
        forest: Forest,
        bins: Array,
        rows: Array,
        row_offsets: np.ndarray,
        width: int,
        out_of_bag: Batch | None = None,
    ) -> Array:
        """Return each query's average leaf content, (len(rows), width) float64.

        Forest f answers for ``rows[row_offsets[f]:row_offsets[f + 1]]``; `rows` is int32 and
        `row_offsets` is host (F + 1,) int64. `width` is 1 for means, or above every label. Leaves
        are summed in float64 in tree order and divided by the number of trees that answered. A
        tree with no rows does not answer, nor does one that drew the row when `out_of_bag` is
        given. With no answer the result is NaN.
        """

    @abstractmethod
    def index_leaves(self, leaves: Array, offsets: Array, cap: int) -> LeafIndex:
        """Sort rows by leaf. `leaves` is (n_trees, n) int32, and -1 leaves a row out.

        A leaf of size > cap rows in tree t keeps an even sample: those of rank
        ``(j * size + mix(t) % size) // cap`` for j < cap.
        """

    @abstractmethod
    def nearest(
        self, leaves: Array, index: LeafIndex, k: int, by_size: bool
    ) -> tuple[Array, Array]:
        """Return the k closest donors of each query and their weights, both (m, k) int32.

        `leaves` is (n_trees, m) int32. Each shared leaf adds 1 to a donor's weight or, `by_size`,
        ``max(1, LEAF_UNIT // donors in the leaf)``. Donors are ranked by falling weight, then by
        rising row. Places beyond the last donor hold row -1 and weight 0.
        """

    @abstractmethod
    def fill_nearest(
        self,
        leaves: Array,
        index: LeafIndex,
        k: int,
        by_size: bool,
        donors: Array,
        n_levels: Array,
        wanted: Array,
    ) -> Array:
        """Fill cells from their k closest donors observed in that column, ranked as in `nearest`.

        `donors` is (n, p) float64 with NaN for gaps, `n_levels` (p,) int32, `wanted` (m, p) bool.
        A number is sum(weight * value) / sum(weight), summed in rank order. A category is the
        level with most weight, the lowest code on a tie. Returns (m, p) float64, NaN where a cell
        is not wanted or has no donor.
        """

    @abstractmethod
    def sum_leaf_mates(
        self, leaves: Array, index: LeafIndex, by_size: bool, features: Array
    ) -> Array:
        """Return the proximity-weighted sum of all donors' features, (m, w) float64.

        `features` is (n, w) float64. Each leaf is summed in the order of its members, then
        divided by their number if `by_size`; a query adds up its leaves in tree order.
        """

    @abstractmethod
    def expect(self, mixture: Mixture, scores: Array) -> Array:
        """Return each cell's expectation given the other observed cells of its row.

        `scores` is (n, d) float64 with NaN for gaps, and so is the result, without NaN. An observed
        cell plays no part in its own expectation. `cpu/mixture.py` defines the arithmetic.
        """

    @abstractmethod
    def uniforms(self, keys: Array, positions: Array) -> Array:
        """Return (m, g) float64 random numbers in (0, 1), which are hashes of their arguments.

        `keys` is (m,) uint32 and `positions` is (g,) int64.
        """

    @abstractmethod
    def evaluate_terms(self, terms: Terms, tables: Array, rows: Array) -> Array:
        """Return the (m, g, q) float64 `terms` of some rows in each of m tables.

        `tables` is (n, m, p) float64. `rows` is (m, g) int64, or (1, g) if the tables share them.
        """

    @abstractmethod
    def search_sorted(self, ascending: Array, values: Array) -> Array:
        """Return `searchsorted` of float64 arrays with no NaN. NumPy's own is far slower."""

    @abstractmethod
    def pick_members(self, forest: Forest, bins: Array, chances: Array) -> Array:
        """For each of m forests and g rows, return a random member of its leaf in a random tree.

        `bins` is (g, p) uint8, and `chances` is (m, g) float64 in (0, 1). Times the number of
        trees, a chance's whole part is the tree, and its fraction the place among the leaf's
        entries, of which there must be some. The result is (m, g) int64.
        """

    @abstractmethod
    def count_shared(self, leaves: Array) -> Array:
        """Return (n, n) int32: in how many trees two rows have the same leaf, other than -1."""

    @abstractmethod
    def prune(self, forest: Forest, n_classes: int, rule: Pruning) -> tuple[Array, Array]:
        """Return the nodes of a "shares" forest after pruning, and each leaf's class weights.

        The weights are (n_slots, n_classes) int32. `cpu/prune.py` defines the result.
        """

    @abstractmethod
    def add_in_order(self, totals: Array, places: Array, values: Array) -> None:
        """Do ``totals[places[i]] += values[i]`` for each i in turn.

        `totals` is (k,) float64, `places` is (m,) int64 and `values` is (m,) float64.
        """

    @abstractmethod
    def sum_by_class(
        self, values: Array, level_starts: np.ndarray, runs: ClassRuns, weights: Array
    ) -> tuple[Array, Array]:
        """Sum up (n, p) float64 `values`, gaps skipped, under each row of (r, n) int32 `weights`.

        `level_starts` is host (p + 1,) int64: where each column's levels start among all levels.
        Returns each run's weight, mean and sum of squared deviations in the numeric columns,
        (r, n_runs, p, 3) float64, and each level's weight, (r, n_classes, all levels) int32.
        """

    @abstractmethod
    def log_likelihood(
        self,
        values: Array,
        level_starts: np.ndarray,
        gaussians: Array,
        log_shares: Array,
        fits: Array,
        rows: Array,
    ) -> Array:
        """Return (m, n_classes) float64: the sum over the cells of `rows[i]` in model `fits[i]`.

        A level adds its entry of `log_shares`, (r, n_classes, all levels). A number x adds
        ``c - b * (x - a) ** 2`` from `gaussians`, (r, n_classes, p, 3). A gap adds nothing.
        """

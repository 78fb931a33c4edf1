"""The arrays that pass between the methods and a backend, and the constants both devices share.

Arrays are C-ordered. They live on the backend's device unless marked "host".
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, cast

import numpy as np

from gpuimpute.tags import stored

# An array on the backend's device. CuPy's arrays copy NumPy's interface and come without type
# annotations, so both are checked as NumPy's. `np.ndarray` is kept for arrays on the host.
Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Criterion = Literal["squared_error", "gini", "entropy"]
Splitter = Literal["best", "random"]
LeafContent = Literal["nothing", "means", "shares", "members"]

N_BINS = 256
MAX_DEPTH = 512
MAX_TREES = 2**15 - 1  # a forest; keeps a sum of proximity weights within 31 bits

# Numeric targets in [-1, 1] are summed as integers, so the order of a sum cannot matter.
# With the total weight of a forest's rows at most MAX_WEIGHT, no sum passes 63 bits.
TARGET_UNIT = 2**35
MAX_WEIGHT = 2**26

# With more classes than this, each tree hashes them into this many groups to score its splits.
# Leaves still hold the true classes.
SPLIT_CLASSES = 32

# A shared leaf of s donors counts LEAF_UNIT // s when proximities are weighted by leaf size.
LEAF_UNIT = 2**16

MIXTURE_COLUMNS = 64
MIXTURE_FREEDOM = 8.0  # degrees of freedom: heavy enough tails that an outlier claims no component
# Components' likelihoods are raised to this power, as they overstate what a row tells.
MIXTURE_TEMPER = 0.7
NO_COMPONENT = -1e30

# The fields of a node.
COLUMN, RULE, LEFT, RIGHT = range(4)
SUBSET_RULE = -1
ALWAYS_LEFT = 255 | 1 << 8
SUBSET_WORDS = N_BINS // 32
BAG_CUTS = 8


class ArrayModule(Protocol):
    """NumPy or CuPy, which the code calls `xp`.

    The functions that are used most are listed, so that mypy knows that they return arrays.
    """

    abs: Callable[..., Array]
    all: Callable[..., Array]
    any: Callable[..., Array]
    arange: Callable[..., Array]
    argsort: Callable[..., Array]
    asarray: Callable[..., Array]
    ascontiguousarray: Callable[..., Array]
    bincount: Callable[..., Array]
    broadcast_to: Callable[..., Array]
    ceil: Callable[..., Array]
    clip: Callable[..., Array]
    concatenate: Callable[..., Array]
    cumsum: Callable[..., Array]
    empty: Callable[..., Array]
    floor: Callable[..., Array]
    fmax: Callable[..., Array]
    fmin: Callable[..., Array]
    full: Callable[..., Array]
    isfinite: Callable[..., Array]
    isinf: Callable[..., Array]
    isnan: Callable[..., Array]
    maximum: Callable[..., Array]
    minimum: Callable[..., Array]
    ones: Callable[..., Array]
    ones_like: Callable[..., Array]
    repeat: Callable[..., Array]
    rint: Callable[..., Array]
    searchsorted: Callable[..., Array]
    sort: Callable[..., Array]
    stack: Callable[..., Array]
    tile: Callable[..., Array]
    where: Callable[..., Array]
    zeros: Callable[..., Array]
    zeros_like: Callable[..., Array]
    nonzero: Callable[..., tuple[Array, ...]]
    asnumpy: Callable[..., np.ndarray]  # Only CuPy has it.

    def __getattr__(self, name: str) -> Any: ...


NUMPY = cast(ArrayModule, np)  # the `xp` of arrays on the host


@dataclass(frozen=True)
class Batch:
    """F forests of `n_trees` trees each, to be grown on one binned matrix of n rows.

    A tree depends on its forest's entries here and on its number in that forest, never on the
    rest of the batch. `gpuimpute.models.forest.make_batch` builds one.
    """

    targets: Array  # (n_targets, n) int64: class codes, or numbers times TARGET_UNIT
    weights: Array  # (n_weightings, n) int32: how many copies of each row; 0 leaves it out
    unordered: np.ndarray  # host (p,) bool: columns that split into subsets, not at a threshold
    target_of: np.ndarray  # host (F,) int32: the forest's row of `targets`
    weights_of: np.ndarray  # host (F,) int32: its row of `weights`
    n_classes: np.ndarray  # host (F,) int32: 0 for a numeric target
    columns: np.ndarray  # host (F, q) int32: columns it may split on, padded at the end with -1
    max_features: np.ndarray  # host (F,) int32: candidate columns a node (on average, if random)
    min_leaf: np.ndarray  # host (F,) int32: least weight of a child
    min_split: np.ndarray  # host (F,) int32: least weight of a node that is split
    seeds: np.ndarray  # host (F,) uint32
    bags: np.ndarray  # host (F, BAG_CUTS) int64: a row is drawn once for each cut <= its hash
    n_trees: int
    max_depth: int
    criterion: Criterion  # "entropy" needs the best splitter
    splitter: Splitter
    content: LeafContent

    @property
    def n_forests(self) -> int:
        return len(self.seeds)


@stored("forest")
@dataclass(frozen=True)
class Forest:
    """The trees of a batch in flat arrays, forest after forest.

    A tree with L leaves owns L consecutive slots. Slot k describes both its leaf k, counted from
    the left, and the inner node that parts leaves k - 1 and k. The node in slot 0 is an entry
    point whose two links lead to the root. A link >= 1 is a slot of the same tree, and a negative
    link is ``~leaf``.

    A rule packs three bytes as ``cut | factor << 8 | shift << 16``. A row goes left when
    ``(bin * factor + shift) & 255 <= cut``. A threshold has factor 1 and shift 0; a random odd
    factor shuffles the levels of a category. Under SUBSET_RULE a row goes left when its bin's bit
    is set in the slot's row of `subsets`.
    """

    n_trees: int  # in each forest
    offsets: Array  # (F * n_trees + 1,) int64: each tree's first slot
    nodes: Array  # (n_slots, 4) int32: COLUMN, RULE, LEFT, RIGHT
    # (n_slots, SUBSET_WORDS) uint32, zero under other rules; no rows unless the splitter is
    # "best" and some column of the matrix is unordered
    subsets: Array
    # (n_entries,) float32. "means": one entry a slot, NaN for a tree with no rows.
    # "shares" and "members": the entry's share of its leaf's weight. "nothing": empty.
    values: Array
    # The rest is empty unless the content is "shares" or "members".
    labels: Array  # (n_entries,) int32: class codes or row numbers, ascending in each leaf
    entry_offsets: Array  # (n_slots + 1,) int64: each leaf's first entry
    leaf_weights: Array  # (n_slots,) int32

    @property
    def n_forests(self) -> int:
        return (len(self.offsets) - 1) // self.n_trees


@stored("leaf index")
@dataclass(frozen=True)
class LeafIndex:
    """The donor rows in each leaf of a forest: an inverted index."""

    offsets: Array  # (n_trees + 1,) int64: the forest's
    starts: Array  # (n_slots + 1,) int64: each leaf's first place in `members`
    members: Array  # (n_members,) int32: row numbers, ascending in each leaf
    n_rows: int


# A boosted tree splits on this many columns, and tells this many codes of each apart. Both keep a
# histogram in the first-level cache. Each round chooses its own columns and codes.
BOOST_COLUMNS, N_CODES = 16, 32
CODE_SHIFT = 3  # A code is the top five bits of a shuffled bin.
BOOST_LEAVES = 128  # the most in a tree
# Targets and scores are integers in this unit, and a residual must lie within [-1, 1].
BOOST_UNIT = 2**22
COUNT_BITS = 20  # A tree's bag must hold fewer than 2^20 rows.


class BoostingPlan(NamedTuple):
    """A round of `n_trees` boosted trees for each of F outputs, on one binned matrix.

    An output's trees depend on its own entries here, never on the other outputs.
    """

    # (m,) int32 each. An output's examples are the entries from its start up to its end.
    rows: Array
    targets: Array
    scores: Array  # the predictions so far, to which the round adds its own
    starts: np.ndarray  # host (F,) int64
    ends: np.ndarray
    # Host (F,) int32. A score is held within this range before its residual is taken.
    lows: np.ndarray
    highs: np.ndarray
    columns: np.ndarray  # host (F, BOOST_COLUMNS) int32, padded at the end with -1
    # Host (F, BOOST_COLUMNS) uint8. They shuffle each column's bins as in a rule of a `Forest`.
    # Padding has the factor 0.
    factors: np.ndarray
    shifts: np.ndarray
    seeds: np.ndarray  # host (F,) uint32
    halvings: np.ndarray  # host (F,) int32: a tree's bag takes each example with chance 2^-halvings
    n_trees: int
    max_leaves: int  # from 2 to BOOST_LEAVES
    min_leaf: int  # the fewest rows of the bag in a leaf
    rate: float  # the learning rate
    penalty: float  # > 0: a leaf's mean residual is shrunk as by this many more residuals of 0


def boosted_forest(nodes: Array, values: Array, to_device: Callable[[np.ndarray], Array]) -> Forest:
    """Describe (F, trees, slots, 4) `nodes` and their values as a `Forest`, without copying them.

    Every tree has the same number of slots. No link leads to those that it does not use.
    """
    n_outputs, n_trees, n_slots = values.shape
    return Forest(
        n_trees=n_trees,
        offsets=to_device(np.arange(n_outputs * n_trees + 1, dtype=np.int64) * n_slots),
        nodes=nodes.reshape(-1, 4),
        subsets=to_device(np.empty((0, SUBSET_WORDS), np.uint32)),
        values=values.reshape(-1),
        labels=to_device(np.empty(0, np.int32)),
        entry_offsets=to_device(np.empty(0, np.int64)),
        leaf_weights=to_device(np.empty(0, np.int32)),
    )


class ClassRuns(NamedTuple):
    """The labelled rows sorted by class, and cut into runs that each hold one class."""

    rows: Array  # (n_labelled,) int32
    starts: Array  # (n_runs + 1,) int64: each run's first place in `rows`
    first_run: Array  # (n_classes + 1,) int64


class Pruning(NamedTuple):
    """The constants of error-based pruning at a confidence factor c."""

    z: float  # the normal quantile of 1 - c
    surprise: float  # -ln(c)
    unit: float  # the weight that counts as one row


@stored("mixture")
@dataclass(frozen=True)
class Mixture:
    """Student-t components over d <= MIXTURE_COLUMNS standardised columns.

    Components lie along the last axis, in blocks of 16. Spare places hold an identity precision
    and the log weight NO_COMPONENT.
    """

    means: Array  # (blocks, d, 16) float64
    precisions: Array  # (blocks, d, d, 16) float64, symmetric
    log_weights: Array  # (blocks, 16) float64: twice the log of the share, plus log det precision

    @property
    def n_components(self) -> int:
        return int((self.log_weights > NO_COMPONENT).sum())


# A regression's terms are whole numbers, so that sums of their products are exact in any order.
# They count 1024ths of a standard deviation, up to 8 deviations.
TERM_UNIT, TERM_LIMIT = 2**10, 2**13


@stored("terms")
@dataclass(frozen=True)
class Terms:
    """The terms of a regression: s simple ones, and then r products of those.

    A simple term is ``(x - centre) * factor``, where x is a column's value, or the indicator of one
    of its levels. It is 0 for a gap. A product multiplies up to three simple terms, each in units
    of TERM_UNIT, so the product of none is the constant TERM_UNIT. Every term is held within
    TERM_LIMIT and rounded to a whole number.
    """

    columns: Array  # (s,) int32
    levels: Array  # (s,) int32: -1 for the column's value
    centres: Array  # (s,) float64
    factors: Array  # (s,) float64
    products: Array  # (r, 3) int32: numbers of simple terms, padded with -1

    @property
    def count(self) -> int:
        return len(self.columns) + len(self.products)


def entropy_table(max_weight: int) -> np.ndarray:
    """Return w * ln(w) in fixed point for w = 0..max_weight, as (max_weight + 1,) int64.

    Both devices read this one host table, because their logarithms differ in the last bit.
    """
    weight = np.arange(max_weight + 1, dtype=np.float64)
    return np.rint(weight * np.log(np.maximum(weight, 1)) * 2**20).astype(np.int64)


# New rows far outside the fitted range are held here, so that sums of squares stay finite.
FARTHEST = 2.0**64


class Scales(NamedTuple):
    """How k columns of a host matrix are encoded: (value - offset) * factor. Host (k,) arrays."""

    sources: np.ndarray  # int64: where they are in the host matrix
    columns: np.ndarray  # int64: and in the encoded one
    offsets: np.ndarray
    factors: np.ndarray
    lows: np.ndarray  # the encoded range, to which fills are held
    highs: np.ndarray


class StretchRule(NamedTuple):
    """What counts as an empty stretch between a column's tame values and its far ones."""

    n_ranges: float  # It is longer than this many times the range of the values inside it.
    tail_share: float  # At most this share of the values lies beyond it.
    n_few: int  # If the values inside the tails are all equal, at most so many lie beyond it.

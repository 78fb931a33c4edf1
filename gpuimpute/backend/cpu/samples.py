"""A tree's rows while it grows: two int64 arrays that are kept sorted by node.

``items`` packs ``weight << 32 | row``. ``targets`` holds a number in fixed point, or
``class << CLASS_SHIFT | group``, where the group is what splits are scored on.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuimpute.backend.cpu.compiler import inline
from gpuimpute.backend.types import SPLIT_CLASSES

CLASS_SHIFT = 5
GROUP_MASK = SPLIT_CLASSES - 1
NO_SPLIT = -1e9  # a score below that of any valid split


class Node(NamedTuple):
    """What both splitters know about the node that they split."""

    items: np.ndarray
    targets: np.ndarray
    key: int
    weight: int
    target_sum: int  # numeric targets only
    group_weights: np.ndarray  # (SPLIT_CLASSES,) int64; class targets only
    groups: np.ndarray  # the groups that are present, ascending; empty for a numeric target


@inline
def row_of(item: int) -> int:
    return item & 0xFFFFFFFF


@inline
def weight_of(item: int) -> int:
    return item >> 32

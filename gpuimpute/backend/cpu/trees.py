"""Hashes, bags and split rules.

Random numbers are hashes of (seed, tree, node, draw), so that no order of work can alter them:

tree key    derive(seed, tree's number in its forest)
bag key     derive(tree key, BAG_STREAM); a row's draw is derive(bag key, row)
class key   derive(tree key, CLASS_STREAM); a class's group is derive(class key, class) % 32
root key    derive(tree key, NODE_STREAM)
child keys  derive(node key, 0) on the left and derive(node key, 1) on the right
draw d      derive(node key, FIRST_DRAW + d)
"""

from __future__ import annotations

import numpy as np

from gpuimpute.backend.cpu.compiler import inline
from gpuimpute.backend.types import BAG_CUTS

BAG_STREAM, CLASS_STREAM, NODE_STREAM = range(3)
FIRST_DRAW = 2
STEP, MULTIPLIER_A, MULTIPLIER_B = 0x9E3779B9, 0x7FEB352D, 0x846CA68B
_WORD = 0xFFFFFFFF


@inline
def mix(word: int) -> int:
    """Scramble 32 bits, with the constants of Wellons's public-domain lowbias32."""
    word = ((word ^ word >> 16) * MULTIPLIER_A) & _WORD
    word = ((word ^ word >> 15) * MULTIPLIER_B) & _WORD
    return word ^ word >> 16


@inline
def derive(key: int, number: int) -> int:
    return mix((key + (number + 1) * STEP) & _WORD)


@inline
def times_drawn(bag_key: int, row: int, cuts: np.ndarray) -> int:
    draw = derive(bag_key, row)
    times = 0
    for cut in range(BAG_CUTS):
        times += draw >= cuts[cut]
    return times


@inline
def goes_left(rule: int, value: int) -> bool:
    return (value * (rule >> 8) + (rule >> 16)) & 255 <= rule & 255


@inline
def in_subset(subset: np.ndarray, value: int) -> bool:
    return (subset[value >> 5] >> (value & 31)) & 1 == 1

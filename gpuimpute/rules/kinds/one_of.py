"""A set of 0/1 columns of which each row has exactly one 1, as a single category.

Models see the category, whose level is the member that holds the 1. The members' fills are read off
the category's fill, so they cannot contradict each other.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpuimpute.backend.types import Array, ArrayModule
from gpuimpute.table import Column


@dataclass(frozen=True)
class OneOf:
    """The `members` are columns of the matrix, the commonest first. `category` is the added one."""

    name: str
    members: list[int]
    category: int
    code_of_one: tuple[int, ...]  # for each member, the code of its level 1; the other code is 0's
    shares: tuple[float, ...]  # for each member, how often it is 1 in the fitted rows

    @property
    def column(self) -> Column:
        return Column(None, -1, "categorical", tuple(range(len(self.members))))

    def ones(self, values: Array, xp: ArrayModule) -> Array:
        """(n, members) bool: the cells of the matrix `values` that hold a 1."""
        return xp.asarray(values[:, self.members] == xp.asarray(np.array(self.code_of_one)))

    def encode(self, values: Array, xp: ArrayModule) -> Array:
        """Return the (n, 1) category, which is NaN unless the row's members tell it."""
        ones, unknown = self.ones(values, xp), xp.isnan(values[:, self.members])
        # Where no member is 1, the 1 is among the unknown ones.
        possible = xp.where(ones.any(axis=1, keepdims=True), ones, unknown)
        return xp.where(possible.sum(axis=1) == 1, possible.argmax(axis=1), np.nan)[:, None]

    def decode(
        self, filled: Array, values: Array, is_open: Array, uniforms: Array | None, xp: ArrayModule
    ) -> Array:
        """Return the (n, members) `values`, with a 0 or a 1 in the cells that are `is_open`.

        The 1 goes to the member that the category in `filled` names. If that member is known to be
        0, it goes to the commonest open one, or with `uniforms` to one drawn by frequency.
        """
        places = xp.arange(len(self.members))
        named = (filled[:, self.category, None] == places) & is_open
        # Whole numbers, so that the running sum is the same on both devices.
        counts = np.ceil(np.array(self.shares) * 2**20).astype(np.int64) + 1
        running = xp.cumsum(is_open * xp.asarray(counts), axis=1)
        point = 0 if uniforms is None else uniforms[:, None] * running[:, -1:]
        second_choice = (running > point).argmax(axis=1)[:, None] == places
        is_one = xp.where(named.any(axis=1, keepdims=True), named, second_choice)
        is_one &= ~(self.ones(values, xp) & ~is_open).any(axis=1, keepdims=True)
        code_of_one = xp.asarray(np.array(self.code_of_one, np.float64))
        codes = xp.where(is_one, code_of_one, 1 - code_of_one)
        return xp.where(is_open, codes, values[:, self.members])

    def is_broken(self, values: Array, xp: ArrayModule) -> Array:
        """(n,) bool: the rows with several ones, or with zeros only."""
        n_ones = self.ones(values, xp).sum(axis=1)
        is_complete = ~xp.isnan(values[:, self.members]).any(axis=1)
        return xp.asarray((n_ones > 1) | (is_complete & (n_ones == 0)))

"""Sums whose order is fixed, so that a GPU can repeat them exactly."""

from __future__ import annotations

import numpy as np

from gpuimpute.backend.cpu.launcher import Threads


def add_in_order(
    threads: Threads, totals: np.ndarray, places: np.ndarray, values: np.ndarray
) -> None:
    np.add.at(totals, places, values)

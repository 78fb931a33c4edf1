"""What `effort` means: how much of each model a method fits. docs/filling.md has the trade-offs.

Work is counted in trees, rounds and rows, never in seconds, so a result does not depend on the
machine.
"""

from __future__ import annotations

from dataclasses import dataclass

from gpuimpute.backend.types import MAX_TREES
from gpuimpute.parameters import check_choice


@dataclass(frozen=True)
class Effort:
    # How many linear mixtures are averaged. The first is the trial's own, so it costs nothing more.
    n_mixtures: int
    mixture_rows: int  # A mixture is fitted on a sample of this many rows.
    mixture_components: int  # the most in the first mixture. The others may have twice as many.
    learning_rate: float  # of boosting. A lower rate is more accurate, and needs more trees.
    tree_share: float  # The column-wise methods grow this multiple of `n_estimators`.
    proximity_share: float  # The method "proximity" grows this multiple of it.
    proximity_rows: int | None  # A tree of the default method's proximity forest splits this many.
    with_forests: bool  # They try forests and proximities beside boosting.
    repeats_passes: bool  # The column forests may make more than one pass.
    # A source is fitted only where it lowers the squared error by this share times its cost.
    least_gain: float


EFFORTS = {
    "fast": Effort(
        n_mixtures=1,
        mixture_rows=2**10,
        mixture_components=16,
        learning_rate=0.3,
        tree_share=0.25,
        proximity_share=0.3,
        proximity_rows=2**14,
        with_forests=False,
        repeats_passes=False,
        least_gain=0.01,
    ),
    "balanced": Effort(
        n_mixtures=2,
        mixture_rows=2**12,
        mixture_components=32,
        learning_rate=0.22,
        tree_share=0.5,
        proximity_share=1.0,
        proximity_rows=2**15,
        with_forests=True,
        repeats_passes=False,
        least_gain=0.003,
    ),
    "best": Effort(
        n_mixtures=6,
        mixture_rows=2**13,
        mixture_components=32,
        learning_rate=0.07,
        tree_share=3.0,
        proximity_share=3.0,
        proximity_rows=None,
        with_forests=True,
        repeats_passes=True,
        least_gain=0.0,
    ),
}


def scaled_trees(n_estimators: int, share: float) -> int:
    return min(max(round(n_estimators * share), 1), MAX_TREES)


def effort_named(name: str) -> Effort:
    return EFFORTS[check_choice("effort", name, *EFFORTS)]

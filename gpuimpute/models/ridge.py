"""Ridge regression on the host, for one problem or a batch of them.

The slopes b minimise |y - X b|^2 + (b - b0)' D (b - b0), where D is a diagonal matrix of penalties
and b0 is what they pull the slopes towards. The solution is b = (X'X + D)^-1 (X'y + D b0).

The solver takes X'X and X'y, and not the rows. A caller can therefore sum them on the device, add
and subtract them for cross-validation, or add the expected terms of an EM step.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def one_thread() -> AbstractContextManager[object]:
    """Keep BLAS to one thread, because a sum split among threads would depend on their number."""
    return _thread_pools().limit(limits=1, user_api="blas")  # type: ignore[no-any-return]


def solve_ridge(
    xtx: np.ndarray,
    xty: np.ndarray,
    penalty: np.ndarray | float,
    *,
    towards: np.ndarray | None = None,
    usable: np.ndarray | None = None,
) -> np.ndarray:
    """Return the (..., k, t) slopes of t targets on k terms.

    Parameters
    ----------
    xtx, xty : (..., k, k) and (..., k, t)
        The products X'X and X'y. Leading axes hold separate problems.
    penalty : a number, or (..., k)
        The diagonal of D. It must be positive wherever terms may be collinear.
    towards : (..., k, t), optional
        The slopes b0 that the penalty favours. They are zero by default.
    usable : (k, t) bool, optional
        The terms that each target may use. The slopes of the others are zero.
    """
    n_terms = xtx.shape[-1]
    diagonal = (np.zeros(n_terms) + penalty)[..., None]
    left = xtx + diagonal * np.eye(n_terms)
    right = xty if towards is None else xty + diagonal * towards
    with one_thread():
        if usable is None:
            return np.linalg.solve(left, right)
        slopes = np.zeros(right.shape)
        # Targets that may use the same terms share one factorisation.
        patterns, pattern_of_target = np.unique(usable.T, axis=0, return_inverse=True)
        for number, pattern in enumerate(patterns):
            terms = np.flatnonzero(pattern)[:, None]
            targets = np.flatnonzero(pattern_of_target.ravel() == number)
            own_left, own_right = left[..., terms, terms.T], right[..., terms, targets]
            slopes[..., terms, targets] = np.linalg.solve(own_left, own_right)
        return slopes


def fit_ridge(
    design: np.ndarray,
    targets: np.ndarray,
    penalty: np.ndarray | float,
    *,
    weights: np.ndarray | None = None,
    usable: np.ndarray | None = None,
) -> np.ndarray:
    """Return the (k, t) slopes of (n, t) `targets` on the (n, k) `design`, with (n,) row `weights`.

    No intercept is added. The other arguments are those of `solve_ridge`.
    """
    weighted = design.T if weights is None else design.T * weights
    with one_thread():
        return solve_ridge(weighted @ design, weighted @ targets, penalty, usable=usable)

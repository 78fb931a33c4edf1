"""From a caller's `random_state` to independent streams of seeds."""

import numpy as np

from gpuimpute.errors import InputError

# The first number of each random stream that is spawned from an imputer's seed.
HIDING, LINEAR, COLUMN_FORESTS, PROXIMITY = range(4)
MASKED_COPIES, FENCES, BOOSTING, LEVELS, NEIGHBOURS, SMOOTHING = range(32, 38)
DRAWS, EXPLANATIONS = range(100, 102)

SeedLike = int | np.random.Generator | np.random.RandomState | None


def resolve_seed(random_state: SeedLike) -> int:
    """Return a 32-bit seed from None (a fresh one), an integer, a RandomState or a Generator."""
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**32))
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**32, dtype=np.uint32))
    if isinstance(random_state, int | np.integer) and 0 <= random_state < 2**32:
        return int(random_state)
    raise InputError(
        f"random_state={random_state!r} must be None, a NumPy generator, or an integer from 0 "
        f"to {2**32 - 1}"
    )


def spawn_seeds(seed: int, n: int, *stream: int) -> np.ndarray:
    """Return (n,) uint32 seeds for one named use of `seed`. Seed i does not depend on n."""
    return np.random.SeedSequence(int(seed), spawn_key=stream).generate_state(n)


def derive_seeds(seeds: np.ndarray, numbers: np.ndarray | int) -> np.ndarray:
    """Return a uint32 hash of each of the uint32 `seeds` with its number. The two are broadcast.

    It is the hash that the kernels use, so one call serves any number of trees or columns.
    """
    words = seeds + (np.atleast_1d(numbers) + 1).astype(np.uint32) * np.uint32(0x9E3779B9)
    words = (words ^ words >> 16) * np.uint32(0x7FEB352D)
    words = (words ^ words >> 15) * np.uint32(0x846CA68B)
    return np.asarray(words ^ words >> 16)

"""The E step of a mixture's fit. Only the host fits, so the GPU has no twin of this file."""

from __future__ import annotations

import math

import numpy as np

from gpuimpute.backend.cpu.compiler import inline, kernel
from gpuimpute.backend.cpu.lanes import (
    LANES,
    Vector,
    empty_vectors,
    get,
    greatest,
    lane_of,
    load,
    put,
    store,
    total,
    zeros_of,
)
from gpuimpute.backend.cpu.launcher import Threads
from gpuimpute.backend.cpu.mixture import (
    STRIP,
    Components,
    Scratch,
    eliminate,
    log_tail,
    make_components,
    make_scratch,
    order_columns,
    products,
    rough_exp,
    solve_gaps,
)
from gpuimpute.backend.types import NO_COMPONENT, Mixture

_PARTS, _PART_ROWS = 8, 512  # fixed parts of the rows are summed apart, whatever the threads
_LEAST_SHARE = 3e-3  # of a row, for it to count in a component. Most rows count in very few.


def sum_moments(threads: Threads, mixture: Mixture, scores: np.ndarray) -> np.ndarray:
    """Return the rows' expected moments about each of the K components' means, (K, 1 + d, 1 + d).

    They are the products of 1 and the d deviations, so the first row holds a count and d sums.
    """
    components, (n_rows, d) = make_components(mixture, scores), scores.shape
    n_parts, width = min(_PARTS, -(-n_rows // _PART_ROWS)), (d // LANES + 1) * LANES
    shape = n_parts, int((mixture.log_weights > NO_COMPONENT).sum()), 1 + d, width
    sums = empty_vectors(math.prod(shape), np.empty(0)).reshape(shape)
    sums[:] = 0

    def scratch() -> tuple[Scratch, np.ndarray, np.ndarray]:
        covariances = empty_vectors(len(components.precisions), components.precisions)
        return make_scratch(components), covariances, np.ones(width)

    cost = n_rows // n_parts * components.precisions.size // 4
    threads.run(sum_parts, n_parts, cost, components, scores, sums, scratch=scratch)
    lower = np.tril(sums.sum(axis=0)[..., : 1 + d])
    return lower + np.tril(lower, -1).transpose(0, 2, 1)


@inline
def _distance(d: int, g: int, components: Components, block: int, own: Scratch) -> Vector:
    """The observed cells' squared distance after `eliminate`, from half of P."""
    precision, deviations = components.precisions[block * d * d :], own.deviations[block]
    distance = zeros_of(precision)
    for at in range(g, d, STRIP):
        before = products(precision, own.order, deviations, at, g, at)
        within = products(precision, own.order, deviations, at, at, at + STRIP)
        for i in range(STRIP):
            distance = distance + (before[i] * 2.0 + within[i]) * get(deviations, at + i)
    for a in range(g):
        distance = distance - get(deviations, a) * get(own.residuals, a)
    return distance


@inline
def _invert(g: int, block: int, own: Scratch, covariances: np.ndarray) -> None:
    """Write the gaps' (g, g) covariance: the inverse of their block of P, last gap first."""
    factors = own.eliminated[block * g * g :]
    for a in range(g - 1, -1, -1):
        for c in range(a + 1, g):
            put(covariances, a * g + c, zeros_of(covariances))
        for k in range(a + 1, g):
            factor = get(factors, k * g + a)
            for c in range(a + 1, g):
                entry = get(covariances, a * g + c) - factor * get(covariances, k * g + c)
                put(covariances, a * g + c, entry)
        variance = get(own.inverses, block * g + a)
        for c in range(a + 1, g):
            put(covariances, c * g + a, get(covariances, a * g + c))
            variance = variance - get(factors, c * g + a) * get(covariances, a * g + c)
        put(covariances, a * g + a, variance)


@inline
def _add_point(point: np.ndarray, share: float, sums: np.ndarray) -> None:
    """Add its products with itself to the lower triangle, and to some places above it."""
    width = sums.shape[1]
    for first in range(0, width, LANES):
        weighted = load(point, first) * share
        for j in range(first, len(sums)):
            place = j * width + first
            store(sums, place, load(sums, place) + weighted * point[np.uint64(j)])


@kernel
def sum_parts(
    first: int,
    last: int,
    components: Components,
    scores: np.ndarray,
    sums: np.ndarray,
    own: Scratch,
    covariances: np.ndarray,
    point: np.ndarray,
) -> None:
    n_blocks, (n_rows, d), order = len(components.log_weights), scores.shape, own.order
    for part in range(first, last):
        for row in scores[part * n_rows // len(sums) : (part + 1) * n_rows // len(sums)]:
            g, weights, most, whole = order_columns(row, order), own.evidence, NO_COMPONENT, 0.0
            for block in range(n_blocks):
                log_weight = eliminate(row, g, components, block, own)
                tail = log_tail(_distance(d, g, components, block, own), d - g)
                put(weights, block, log_weight - tail)
                most = max(most, greatest(get(weights, block)))
            for block in range(n_blocks):
                put(weights, block, rough_exp((get(weights, block) - most) * 0.5))
                whole += total(get(weights, block))
            solved = -1
            for component in range(sums.shape[1]):
                block, number = component // LANES, component % LANES
                share, moments = lane_of(weights, block, number) / whole, sums[part, component]
                if share < _LEAST_SHARE:
                    continue
                if block != solved:
                    solved = block
                    solve_gaps(g, block, own)
                    _invert(g, block, own, covariances)
                for place in range(d):
                    point[1 + order[place]] = lane_of(own.deviations[block], place, number)
                _add_point(point, share, moments)
                for a in range(g):
                    for c in range(a + 1):
                        covariance = lane_of(covariances, a * g + c, number)
                        moments[1 + order[a], 1 + order[c]] += share * covariance

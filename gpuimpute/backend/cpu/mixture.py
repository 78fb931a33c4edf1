"""Condition a mixture on each row's observed cells, a lane to a component.

With precision P and the deviations x of a row (0 in its gaps), the gaps are eliminated from P one
by one. What remains is the precision of the observed cells, whose diagonal D and residual r give
every leave-one-out answer at once: cell j is expected at ``value - r[j] / D[j]``.

`expect_rows` uses only + - * / and takes each sum in the order of the columns. A GPU repeats that
exactly, and the fills of stored models rest on it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuimpute.backend.cpu.compiler import inline, kernel
from gpuimpute.backend.cpu.lanes import (
    LANES,
    Vector,
    convert,
    empty_vectors,
    get,
    greatest,
    put,
    reinterpret,
    total,
    where,
    zeros_of,
)
from gpuimpute.backend.cpu.launcher import Threads
from gpuimpute.backend.types import MIXTURE_FREEDOM, MIXTURE_TEMPER, NO_COMPONENT, Mixture

STRIP = 4  # columns whose sums advance together, so that no addition waits for the one before
Strip = tuple[Vector, Vector, Vector, Vector]
# Rows times columns squared. Kernels for a lone component give the same result as those for many.
# They take seconds to compile, and below this they would save a fraction of a millisecond.
LEAST_LONE_WORK = 2**16


class Components(NamedTuple):
    """A `Mixture` as flat arrays of vectors. A lone component has vectors of one lane."""

    means: np.ndarray
    precisions: np.ndarray
    log_weights: np.ndarray


class Scratch(NamedTuple):
    """A row's g gaps come first in `order`. The rest hold vectors in that order, mostly flat."""

    order: np.ndarray  # (d + STRIP,): the columns, and then the last one again
    deviations: np.ndarray  # (blocks, d + STRIP): 0 past the end; in gaps, the expected ones
    residuals: np.ndarray  # (d + STRIP,)
    diagonal: np.ndarray  # (d + STRIP,)
    # (blocks, g, g). From the diagonal on, a gap's row of P when its turn came. Before it, the
    # multiples of earlier rows that were taken from it.
    eliminated: np.ndarray
    inverses: np.ndarray  # (blocks, g): 1 / each pivot
    entries: np.ndarray  # (g, STRIP): the eliminated rows in some observed columns
    answers: np.ndarray  # (blocks, d)
    evidence: np.ndarray  # (blocks, d): twice the log weight of each answer


def make_components(mixture: Mixture, scores: np.ndarray) -> Components:
    is_small = scores.size * scores.shape[1] < LEAST_LONE_WORK
    is_lone = not is_small and (mixture.log_weights.ravel()[1:] == NO_COMPONENT).all()
    parts = []
    for part in (mixture.means, mixture.precisions, mixture.log_weights):
        vectors = part[0].reshape(-1, LANES)[:, 0] if is_lone else part.reshape(-1, LANES)
        parts.append(empty_vectors(len(vectors), vectors))
        parts[-1][:] = vectors
    return Components(*parts)


def make_scratch(components: Components) -> Scratch:
    blocks, places = len(components.log_weights), len(components.means)
    d = places // blocks
    sizes = places + blocks * STRIP, d + STRIP, d + STRIP, places * d, places, d * STRIP
    vectors = (empty_vectors(size, components.means) for size in (*sizes, places, places))
    deviations = next(vectors).reshape(blocks, d + STRIP, *components.means.shape[1:])
    return Scratch(np.empty(d + STRIP, np.int64), deviations, *vectors)


def expect(threads: Threads, mixture: Mixture, scores: np.ndarray) -> np.ndarray:
    components, result = make_components(mixture, scores), np.empty(scores.shape)
    threads.run(
        expect_rows,
        len(scores),
        components.precisions.size // 2,
        components,
        scores,
        result,
        scratch=lambda: (make_scratch(components),),
    )
    return result


@inline
def _log(positive: Vector) -> Vector:
    """The natural logarithm to 2e-4, from the exponent and a series in the mantissa."""
    bits = reinterpret(positive, np.uint64)
    mantissa = reinterpret(bits & 0xFFFFFFFFFFFFF | 0x3FF0000000000000, np.float64)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    exponent = convert(convert(bits >> 52, np.int32) - 1023, np.float64)
    return exponent * 0.6931471805599453 + ((square * 0.4 + 2 / 3) * square + 2.0) * ratio


@inline
def rough_exp(negative: Vector) -> Vector:
    """Roughly e to a power <= 0, as (1 + x / 256) ** 256; 0 below -30."""
    power = where(negative > -30.0, negative * (1 / 256) + 1.0, 0.0)
    for _ in range(8):
        power = power * power
    return power


@inline
def log_tail(distance: Vector, n_observed: int) -> Vector:
    distance = where(distance > 0.0, distance, 0.0)
    return _log(distance * (1 / MIXTURE_FREEDOM) + 1.0) * (MIXTURE_FREEDOM + n_observed)


@inline
def order_columns(row: np.ndarray, order: np.ndarray) -> int:
    """List the gaps and then the observed columns; count the gaps."""
    n_gaps = 0
    for j in range(len(row)):
        order[n_gaps] = j
        n_gaps += row[j] != row[j]
    place = n_gaps
    for j in range(len(row)):
        order[place] = j
        place += row[j] == row[j]
    for place in range(len(row), len(order)):
        order[place] = order[len(row) - 1]
    return n_gaps


@inline
def products(
    precision: np.ndarray, order: np.ndarray, deviations: np.ndarray, at: int, first: int, last: int
) -> Strip:
    """Multiply the strip of P's rows from place `at` by the deviations at places first..last."""
    d = len(order) - STRIP
    s0 = s1 = s2 = s3 = zeros_of(precision)
    r0, r1, r2, r3 = order[at] * d, order[at + 1] * d, order[at + 2] * d, order[at + 3] * d
    for place in range(first, last):
        k, deviation = order[np.uint64(place)], get(deviations, place)
        s0, s1 = s0 + get(precision, r0 + k) * deviation, s1 + get(precision, r1 + k) * deviation
        s2, s3 = s2 + get(precision, r2 + k) * deviation, s3 + get(precision, r3 + k) * deviation
    return s0, s1, s2, s3


@inline
def eliminate(row: np.ndarray, g: int, components: Components, block: int, own: Scratch) -> Vector:
    """Eliminate the gaps from their own block of P. Return the log weight, with its determinant.

    A gap's deviation is left holding its residual over its pivot.
    """
    d, order, residuals = len(row), own.order, own.residuals
    precision, deviations = components.precisions[block * d * d :], own.deviations[block]
    eliminated, zero = own.eliminated[block * g * g :], zeros_of(precision)
    for place in range(g, d + STRIP):
        deviation = zero + row[order[place]] - get(components.means, block * d + order[place])
        put(deviations, place, deviation if place < d else zero)
    for at in range(0, g, STRIP):
        for i, residual in enumerate(products(precision, order, deviations, at, g, d)):
            put(residuals, at + i, residual)
    for a in range(g):
        for b in range(a, g):
            put(eliminated, a * g + b, get(precision, order[a] * d + order[np.uint64(b)]))

    log_weight = get(components.log_weights, block)
    for c in range(g):
        pivot = get(eliminated, c * g + c)
        inverse = (zero + 1.0) / pivot
        step = get(residuals, c) * inverse
        log_weight = log_weight - _log(pivot)
        put(own.inverses, block * g + c, inverse)
        put(deviations, c, step)
        for a in range(c + 1, g):
            factor = get(eliminated, c * g + a) * inverse
            put(eliminated, a * g + c, factor)
            put(residuals, a, get(residuals, a) - step * get(eliminated, c * g + a))
            for b in range(a, g):
                entry = get(eliminated, a * g + b) - factor * get(eliminated, c * g + b)
                put(eliminated, a * g + b, entry)
    return log_weight


@inline
def solve_gaps(g: int, block: int, own: Scratch) -> None:
    """Give each gap its expected deviation, the last gap first."""
    deviations, eliminated = own.deviations[block], own.eliminated[block * g * g :]
    for a in range(g - 1, -1, -1):
        later = zeros_of(deviations)
        for c in range(a + 1, g):
            later = later - get(eliminated, a * g + c) * get(deviations, c)
        put(deviations, a, later * get(own.inverses, block * g + a) - get(deviations, a))


@inline
def _condition(d: int, g: int, components: Components, block: int, own: Scratch) -> Vector:
    """Carry the elimination into the observed columns; return their squared distance."""
    precision, deviations = components.precisions[block * d * d :], own.deviations[block]
    order, entries, factors = own.order, own.entries, own.eliminated[block * g * g :]
    for at in range(g, d, STRIP):
        j0, j1, j2, j3 = order[at], order[at + 1], order[at + 2], order[at + 3]
        for a in range(g):
            start = order[a] * d
            e0, e1 = get(precision, start + j0), get(precision, start + j1)
            e2, e3 = get(precision, start + j2), get(precision, start + j3)
            for c in range(a):
                factor, of = get(factors, a * g + c), c * STRIP
                e0, e1 = e0 - factor * get(entries, of), e1 - factor * get(entries, of + 1)
                e2, e3 = e2 - factor * get(entries, of + 2), e3 - factor * get(entries, of + 3)
            for i, entry in enumerate((e0, e1, e2, e3)):
                put(entries, a * STRIP + i, entry)
        for i, residual in enumerate(products(precision, order, deviations, at, g, d)):
            diagonal = get(precision, order[at + i] * (d + 1))
            for a in range(g):
                entry = get(entries, a * STRIP + i)
                residual = residual - get(deviations, a) * entry
                diagonal = diagonal - entry * entry * get(own.inverses, block * g + a)
            put(own.residuals, at + i, residual)
            put(own.diagonal, at + i, diagonal)
    distance = zeros_of(precision)
    for place in range(g, d):
        distance = distance + get(deviations, place) * get(own.residuals, place)
    return distance


@kernel
def expect_rows(
    first: int,
    last: int,
    components: Components,
    scores: np.ndarray,
    result: np.ndarray,
    own: Scratch,
) -> None:
    n_blocks, d, zero = len(components.log_weights), scores.shape[1], zeros_of(own.answers)
    for i in range(first, last):
        row = scores[i]
        g = order_columns(row, own.order)
        for block in range(n_blocks):
            log_weight = eliminate(row, g, components, block, own)
            distance = _condition(d, g, components, block, own)
            solve_gaps(g, block, own)
            whole_row = log_weight - log_tail(distance, d - g)
            for place in range(g):
                mean = get(components.means, block * d + own.order[place])
                put(own.answers, block * d + place, mean + get(own.deviations[block], place))
                put(own.evidence, block * d + place, whole_row)
            for place in range(g, d):
                residual, diagonal = get(own.residuals, place), get(own.diagonal, place)
                miss = residual / diagonal
                tail = log_tail(distance - residual * miss, d - g - 1)
                put(own.answers, block * d + place, zero + row[own.order[place]] - miss)
                put(own.evidence, block * d + place, log_weight - _log(diagonal) - tail)
        for place in range(d):
            most, weights, sums = NO_COMPONENT, zero, zero
            for at in range(place, n_blocks * d, d):
                most = max(most, greatest(get(own.evidence, at)))
            for at in range(place, n_blocks * d, d):
                weight = rough_exp((get(own.evidence, at) - most) * (MIXTURE_TEMPER / 2))
                weights, sums = weights + weight, sums + weight * get(own.answers, at)
            result[i, own.order[place]] = total(sums) / total(weights)

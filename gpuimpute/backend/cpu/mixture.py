"""Condition a mixture on each row's observed cells, 16 components at a time.

With precision P and the deviations x of a row (0 in its gaps), the gaps are eliminated from P one
by one. What remains is the precision of the observed cells, whose diagonal D and residual r give
every leave-one-out answer at once: cell j is expected at ``value - r[j] / D[j]``.

`expect_rows` uses only + - * / in a fixed order, so a GPU can repeat it exactly.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuimpute.backend.cpu.compiler import inline, kernel
from gpuimpute.backend.cpu.lanes import (
    LANES,
    Vector,
    convert,
    greatest,
    load,
    reinterpret,
    store,
    total,
    where,
    zeros,
)
from gpuimpute.backend.cpu.launcher import Threads
from gpuimpute.backend.types import MIXTURE_FREEDOM, MIXTURE_TEMPER, NO_COMPONENT, Mixture


class Components(NamedTuple):
    means: np.ndarray
    precisions: np.ndarray
    log_weights: np.ndarray


class Scratch(NamedTuple):
    """Every array but `gaps` ends in an axis of components."""

    gaps: np.ndarray  # (d,): the row's missing columns
    eliminated: np.ndarray  # (d, d): for each gap, its row of P when its turn came
    inverses: np.ndarray  # (d,): 1 / that row's pivot
    factors: np.ndarray  # (d,)
    residuals: np.ndarray  # (d,)
    diagonal: np.ndarray  # (d,)
    deviations: np.ndarray  # (blocks, d): gaps hold their expected deviations
    covariances: np.ndarray  # (blocks, d, d): between the gaps
    answers: np.ndarray  # (blocks, d)
    evidence: np.ndarray  # (blocks, d): twice the log weight of each answer


def make_scratch(mixture: Mixture) -> Scratch:
    blocks, d = mixture.means.shape[:2]
    shapes = [(d, d), (d,), (d,), (d,), (d,), (blocks, d), (blocks, d, d), (blocks, d), (blocks, d)]
    return Scratch(np.empty(d, np.uint8), *(np.empty((*shape, LANES)) for shape in shapes))


def expect(threads: Threads, mixture: Mixture, scores: np.ndarray) -> np.ndarray:
    result = np.empty(scores.shape)
    threads.run(
        expect_rows,
        len(scores),
        mixture.precisions.size // 8,
        Components(mixture.means, mixture.precisions, mixture.log_weights),
        scores,
        result,
        scratch=lambda: (make_scratch(mixture),),
    )
    return result


@inline
def _get(array: np.ndarray, place: int) -> Vector:
    return load(array, place * LANES)


@inline
def _put(array: np.ndarray, place: int, lanes: Vector) -> None:
    store(array, place * LANES, lanes)


@inline
def _log(positive: Vector) -> Vector:
    """The natural logarithm to 2e-4, from the exponent and a series in the mantissa."""
    bits = reinterpret(positive, np.int64)
    mantissa = reinterpret(bits & 0xFFFFFFFFFFFFF | 0x3FF0000000000000, np.float64)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    exponent = convert(convert(bits >> 52, np.int32) - 1023, np.float64)
    return exponent * 0.6931471805599453 + ((square * 0.4 + 2 / 3) * square + 2.0) * ratio


@inline
def _exp(negative: Vector) -> Vector:
    """Roughly e to a power <= 0, as (1 + x / 256) ** 256; 0 below -30."""
    power = where(negative > -30.0, negative * (1 / 256) + 1.0, 0.0)
    for _ in range(8):
        power = power * power
    return power


@inline
def _log_tail(distance: Vector, n_observed: int) -> Vector:
    distance = where(distance > 0.0, distance, 0.0)
    return _log(distance * (1 / MIXTURE_FREEDOM) + 1.0) * (MIXTURE_FREEDOM + n_observed)


@inline
def _list_gaps(row: np.ndarray, gaps: np.ndarray) -> int:
    n_gaps = 0
    for j in range(len(row)):
        gaps[n_gaps] = j
        n_gaps += row[j] != row[j]
    return n_gaps


@inline
def _condition(
    row: np.ndarray, gaps: np.ndarray, components: Components, block: int, scratch: Scratch
) -> tuple[Vector, Vector]:
    """Return the log weight with the observed cells' determinant, and their squared distance."""
    d, precision = len(row), components.precisions[block]
    eliminated, inverses, residuals = scratch.eliminated, scratch.inverses, scratch.residuals
    deviations = scratch.deviations[block]
    for j in range(d):
        deviation = zeros(np.float64) + row[j] - _get(components.means[block], j)
        _put(deviations, j, deviation if row[j] == row[j] else zeros(np.float64))
    for j in range(d):
        residual = zeros(np.float64)
        for k in range(d):
            residual = residual + _get(precision, j * d + k) * _get(deviations, k)
        _put(residuals, j, residual)
        _put(scratch.diagonal, j, _get(precision, j * d + j))

    log_weight = _get(components.log_weights, block)
    for a in range(len(gaps)):
        for c in range(a):
            _put(scratch.factors, c, _get(eliminated, c * d + gaps[a]) * _get(inverses, c))
        for j in range(d):
            entry = _get(precision, gaps[a] * d + j)
            for c in range(a):
                entry = entry - _get(scratch.factors, c) * _get(eliminated, c * d + j)
            _put(eliminated, a * d + j, entry)
        pivot = _get(eliminated, a * d + gaps[a])
        inverse = (zeros(np.float64) + 1.0) / pivot
        step = _get(residuals, gaps[a]) * inverse
        log_weight = log_weight - _log(pivot)
        _put(inverses, a, inverse)
        _put(deviations, gaps[a], step)
        for j in range(d):
            entry = _get(eliminated, a * d + j)
            _put(residuals, j, _get(residuals, j) - step * entry)
            _put(scratch.diagonal, j, _get(scratch.diagonal, j) - entry * entry * inverse)

    for a in range(len(gaps) - 1, -1, -1):
        later = zeros(np.float64)
        for c in range(a + 1, len(gaps)):
            later = later - _get(eliminated, a * d + gaps[c]) * _get(deviations, gaps[c])
        _put(deviations, gaps[a], later * _get(inverses, a) - _get(deviations, gaps[a]))
    distance = zeros(np.float64)
    for j in range(d):
        if row[j] == row[j]:
            distance = distance + _get(deviations, j) * _get(residuals, j)
    return log_weight, distance


@kernel
def expect_rows(
    first: int,
    last: int,
    components: Components,
    scores: np.ndarray,
    result: np.ndarray,
    scratch: Scratch,
) -> None:
    n_blocks, d = len(components.means), scores.shape[1]
    for i in range(first, last):
        row = scores[i]
        gaps = scratch.gaps[: _list_gaps(row, scratch.gaps)]
        for block in range(n_blocks):
            log_weight, distance = _condition(row, gaps, components, block, scratch)
            whole_row = log_weight - _log_tail(distance, d - len(gaps))
            for j in range(d):
                place = block * d + j
                if row[j] == row[j]:
                    residual, diagonal = _get(scratch.residuals, j), _get(scratch.diagonal, j)
                    miss = residual / diagonal
                    tail = _log_tail(distance - residual * miss, d - len(gaps) - 1)
                    answer = zeros(np.float64) + row[j] - miss
                    evidence = log_weight - _log(diagonal) - tail
                else:
                    answer = _get(components.means, place) + _get(scratch.deviations, place)
                    evidence = whole_row
                _put(scratch.answers, place, answer)
                _put(scratch.evidence, place, evidence)
        for j in range(d):
            most = NO_COMPONENT
            for block in range(n_blocks):
                most = max(most, greatest(_get(scratch.evidence, block * d + j)))
            weights, sums = zeros(np.float64), zeros(np.float64)
            for block in range(n_blocks):
                weight = _exp((_get(scratch.evidence, block * d + j) - most) * (MIXTURE_TEMPER / 2))
                weights = weights + weight
                sums = sums + weight * _get(scratch.answers, block * d + j)
            result[i, j] = total(sums) / total(weights)


@inline
def _gap_covariances(gaps: np.ndarray, d: int, covariances: np.ndarray, scratch: Scratch) -> None:
    """Invert the gaps' block of P from its elimination, last gap first."""
    for a in range(len(gaps) - 1, -1, -1):
        for c in range(len(gaps) - 1, a - 1, -1):
            entry = zeros(np.float64) + (a == c) * 1.0
            for k in range(a + 1, len(gaps)):
                link = _get(scratch.eliminated, a * d + gaps[k])
                entry = entry - link * _get(covariances, c * d + k)
            entry = entry * _get(scratch.inverses, a)
            _put(covariances, a * d + c, entry)
            _put(covariances, c * d + a, entry)


@kernel
def sum_moments(
    components: Components,
    scores: np.ndarray,
    counts: np.ndarray,
    firsts: np.ndarray,
    seconds: np.ndarray,
    scratch: Scratch,
) -> None:
    """Add the rows' expected moments about each component's mean: the E step of EM.

    `counts` is (blocks, 16), `firsts` (blocks, d, 16), and `seconds` (blocks, d, d, 16), of which
    the lower triangle is written.
    """
    n_blocks, d = len(components.means), scores.shape[1]
    for i in range(len(scores)):
        gaps = scratch.gaps[: _list_gaps(scores[i], scratch.gaps)]
        most, weights = NO_COMPONENT, 0.0
        for block in range(n_blocks):
            log_weight, distance = _condition(scores[i], gaps, components, block, scratch)
            _gap_covariances(gaps, d, scratch.covariances[block], scratch)
            evidence = log_weight - _log_tail(distance, d - len(gaps))
            _put(scratch.evidence, block, evidence)
            most = max(most, greatest(evidence))
        for block in range(n_blocks):
            _put(scratch.evidence, block, _exp((_get(scratch.evidence, block) - most) * 0.5))
            weights += total(_get(scratch.evidence, block))
        for block in range(n_blocks):
            share = _get(scratch.evidence, block) * (1 / weights)
            if total(share) < 1e-4:
                continue
            deviations, second = scratch.deviations[block], seconds[block]
            _put(counts, block, _get(counts, block) + share)
            for j in range(d):
                weighted = share * _get(deviations, j)
                _put(firsts, block * d + j, _get(firsts, block * d + j) + weighted)
                for k in range(j + 1):
                    _put(
                        second, j * d + k, _get(second, j * d + k) + weighted * _get(deviations, k)
                    )
            for a in range(len(gaps)):
                for c in range(a + 1):
                    place = gaps[a] * d + gaps[c]
                    covariance = _get(scratch.covariances[block], a * d + c)
                    _put(second, place, _get(second, place) + share * covariance)

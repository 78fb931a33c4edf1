"""A column that goes round, such as a bearing, as a point on the unit circle.

Models see the angle's cosine and sine, in which 359 degrees is next to 1 degree. The fill is the
direction of the two fills, which makes it the circular mean.

The trigonometric functions are Taylor series in + - * / and sqrt, because the libraries of the two
devices round theirs differently.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from gpuimpute.backend.types import Array, ArrayModule
from gpuimpute.rules.formula import steps_a_day
from gpuimpute.rules.rule import ColumnRule
from gpuimpute.table import Column

COORDINATE = Column(None, -1, "float", minimum=-1.0, maximum=1.0)  # a cosine or a sine

# With this many terms each series is exact to about 1e-15 on the range that it is used for.
_COSINE = [(-1) ** k / math.factorial(2 * k) for k in range(14)]
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in range(14)]
_ARC_TANGENT = [(-1) ** k / (2 * k + 1) for k in range(11)]
_DIGITS = 12  # A decoded angle is rounded to this many, so that 90 does not come back as 89.999...


@dataclass(frozen=True)
class Circle:
    """Column `j` of the matrix, whose cosine is the column `cosine`. Its sine comes next."""

    j: int
    cosine: int
    column: Column
    rule: ColumnRule

    @property
    def period(self) -> float:
        """In the column's own units."""
        assert self.rule.period is not None
        return self.rule.period * steps_a_day(self.column)

    def encode(self, values: Array, xp: ArrayModule) -> Array:
        """Return the (n, 2) encoded cosine and sine of column `j` of the matrix `values`."""
        turns = (values[:, self.j] / self.column.factor + float(self.column.offset)) / self.period
        radians = (turns - xp.rint(turns)) * (2 * math.pi)
        square = radians * radians
        pair = [_polynomial(_COSINE, square), radians * _polynomial(_SINE, square)]
        return xp.clip(xp.stack(pair, axis=1), -1.0, 1.0) * COORDINATE.factor

    def decode(self, filled: Array, xp: ArrayModule) -> Array:
        """Return the encoded angle towards which the cosine and the sine in `filled` point."""
        turns = _direction(filled[:, self.cosine], filled[:, self.cosine + 1], xp)
        scale = 10.0 ** (_DIGITS - math.ceil(math.log10(self.period)))
        angles = self._wrapped(xp.rint(turns * self.period * scale) / scale, xp)
        return (angles - float(self.column.offset)) * self.column.factor

    def wrap(self, encoded: Array, xp: ArrayModule) -> Array:
        """Move encoded angles by whole periods, into the range in which the column counts."""
        offset, factor = float(self.column.offset), self.column.factor
        return (self._wrapped(encoded / factor + offset, xp) - offset) * factor

    def _wrapped(self, angles: Array, xp: ArrayModule) -> Array:
        (least, greatest), period = self.rule.extremes, self.period
        if least > 0 and greatest == period:  # Months count from 1 to 12, and have no 0.
            return angles - (xp.ceil(angles / period) - 1) * period
        if least >= 0 and greatest <= period:
            start = 0.0
        elif -period / 2 <= least and greatest <= period / 2:  # as longitudes do
            start = -period / 2
        else:
            start = least
        return angles - xp.floor((angles - start) / period) * period


def _polynomial(coefficients: list[float], x: Array) -> Array:
    """Horner's scheme. The constant comes first among the `coefficients`."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def _direction(x: Array, y: Array, xp: ArrayModule) -> Array:
    """Return atan2(y, x) in turns, from -1/2 to 1/2. The point (0, 0) has the direction 0."""
    tangent = xp.minimum(abs(x), abs(y)) / xp.maximum(xp.maximum(abs(x), abs(y)), 1e-300)
    for _ in range(2):  # Halving the angle twice makes the series converge quickly.
        tangent = tangent / (1 + xp.sqrt(1 + tangent * tangent))
    turns = tangent * _polynomial(_ARC_TANGENT, tangent * tangent) * (4 / (2 * math.pi))
    # That was the angle to the nearest axis. Mirror it into the point's own eighth of the circle.
    turns = xp.where(abs(y) > abs(x), 0.25 - turns, turns)
    turns = xp.where(x < 0, 0.5 - turns, turns)
    return xp.where(y < 0, -turns, turns)

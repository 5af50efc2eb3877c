"""``exp`` on vectors, to within two units in the last place.

With ``x = n log 2 + r`` for a whole ``n``, it is ``2 ** n`` times a series in ``r``.
"""

from __future__ import annotations

from math import factorial, log

import numpy as np

from contractile.kernels.llvm.vectors import Code, Vector, filled

# Where |r| is at most log(2) / 2, the next term is below a tenth of a last place.
_DEGREE = {4: 7, 8: 13}
# log 2 in two parts. The first is so short that its product with n is exact.
_LOG_2 = {
    4: (355 / 512, -2.1219444005469057e-4),
    8: (22713 / 32768, 1.4286068203094173e-6),
}


def exp(code: Code, x: Vector) -> Vector:
    kind, integer = np.finfo(x.dtype), np.dtype(f"i{x.dtype.itemsize}")

    def number(value: float) -> Vector:
        return filled(x.dtype.type(value), x)

    def times_plus(a: Vector, b: Vector, c: Vector) -> Vector:
        return a._replace(name=code.intrinsic(f"fmuladd.{a.suffix}", a.type, a, b, c))

    def bits_as(dtype: np.dtype, y: Vector) -> Vector:
        other = y._replace(dtype=dtype)
        return code.like(other, f"bitcast {y} to {other.type}")

    def shifted(how: str, y: Vector, places: int) -> Vector:
        return code.like(y, f"{how} {y}, {filled(places, y).name}")

    # NaN fails both comparisons, and so goes through to the result.
    highest = number((kind.maxexp + 1) * log(2))
    vanishes = code.apply("less", x, number((kind.minexp - kind.nmant - 2) * log(2)))
    x = code.where(code.apply("greater", x, highest), highest, x)
    x = code.where(vanishes, number(0), x)  # Processors are slow to underflow.

    # Adding this rounds to a whole number. It leaves that number in the lowest bits,
    # with the exponent's bias for each of the two factors below.
    rounder = number(1.5 * 2**kind.nmant + 2 * (kind.maxexp - 1))
    rounded = times_plus(x, number(1 / log(2)), rounder)
    n, r = code.apply("subtract", rounded, rounder), x
    for part in _LOG_2[x.dtype.itemsize]:
        r = times_plus(n, number(-part), r)
    *terms, last = (1 / factorial(k) for k in range(_DEGREE[x.dtype.itemsize] + 1))
    result = number(last)
    for term in reversed(terms):
        result = times_plus(result, r, number(term))

    # Two factors, since 2 ** n itself may be out of range.
    whole = bits_as(integer, rounded)
    half = shifted("lshr", whole, 1)
    for biased in (half, code.apply("subtract", whole, half)):
        factor = bits_as(x.dtype, shifted("shl", biased, kind.nmant))
        result = code.apply("multiply", result, factor)
    return code.where(vanishes, number(0), result)

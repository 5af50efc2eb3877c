"""Elementary functions on vectors of floats.

``exp``, ``log`` and ``log1p`` are within two units in the last place, and ``tanh``
within four. NaN, infinities, subnormal numbers and signed zeros are as in NumPy.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from math import factorial, inf, log, nan, sqrt

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from contractile.kernels.llvm.vectors import Code, Vector, filled
from contractile.system.processor import has_avx512

# By itemsize, the terms of each series that leave a tenth of a last place or less.
_EXP_TERMS = {4: 5, 8: 10}
_LOG_TERMS = {4: 4, 8: 10}
# log 2 in two parts. The first is so short that its product with an exponent is exact.
_LOG_2 = {
    4: (355 / 512, -2.1219444005469057e-4),
    8: (22713 / 32768, 1.4286068203094173e-6),
}
_TANH_IS_ONE = 20
_ZMM_BYTES = 64

Operand = Vector | float


@cache
def _exp_series(terms: int) -> list[float]:
    """Fit a polynomial to ``(exp(r) - 1 - r) / r**2`` for ``|r| <= log(2) / 2``."""
    taylor = Polynomial([1 / factorial(k) for k in range(2, 18)])
    fitted = taylor.convert([-log(2) / 2, log(2) / 2], Chebyshev).truncate(terms)
    return list(fitted.convert(kind=Polynomial).coef)


class Elementary:
    """Emits the functions for vectors of the same type as ``like``."""

    def __init__(self, code: Code, like: Vector, register_bytes: int) -> None:
        self._code, self._like = code, like
        self._size = size = like.dtype.itemsize
        self._limits = np.finfo(like.dtype)
        self._bias = self._limits.maxexp - 1
        self._integer = np.dtype(f"i{size}")
        whole_registers = like.lanes * size % _ZMM_BYTES == 0
        self._has_scalef = (
            register_bytes == _ZMM_BYTES and whole_registers and has_avx512()
        )

    def exp(self, x: Vector) -> Vector:
        """With ``x = n log 2 + r`` for a whole ``n``, return ``2**n * exp(r)``."""
        apply, limits = self._apply, self._limits
        # NaN fails both comparisons, and so goes through to the result.
        vanishes = apply("less", x, (limits.minexp - limits.nmant - 2) * log(2))
        highest = (limits.maxexp + 1) * log(2)
        x = apply("where", apply("greater", x, highest), highest, x)
        if not self._has_scalef:  # Processors are slow to underflow.
            x = apply("where", vanishes, 0, x)
        rounded, n, r = self._reduced(x)
        result = self._polynomial([1, 1, *_exp_series(_EXP_TERMS[self._size])], r)
        if self._has_scalef:
            return self._scalef(result, n, vanishes)
        # Two factors, since 2 ** n itself may be out of range.
        whole = self._bits_as(self._integer, rounded)
        half = self._shifted("lshr", whole, 1)
        for biased in (half, apply("subtract", whole, half)):
            result = apply("multiply", result, self._power_of_two(biased))
        return apply("where", vanishes, 0, result)

    def tanh(self, x: Vector) -> Vector:
        """Return ``t / (t + 2)``, for ``t = exp(2|x|) - 1``, with the sign of ``x``."""
        apply = self._apply
        size = apply("absolute", x)
        size = apply("where", apply("greater", size, _TANH_IS_ONE), _TANH_IS_ONE, size)
        rounded, _, r = self._reduced(apply("add", size, size))
        series = self._polynomial(_exp_series(_EXP_TERMS[self._size]), r)
        less_one = self._fma(series, apply("multiply", r, r), r)
        whole = self._bits_as(self._integer, rounded)
        scale = self._power_of_two(apply("subtract", whole, filled(self._bias, whole)))
        t = self._fma(scale, less_one, apply("subtract", scale, 1))
        return self._intrinsic("copysign", apply("divide", t, apply("add", t, 2)), x)

    def log1p(self, x: Vector) -> Vector:
        """Return the logarithm of the rounded ``1 + x``, corrected for the rounding."""
        apply = self._apply
        rounded = apply("add", x, 1)
        lost = apply("subtract", x, apply("subtract", rounded, 1))
        result = self.log(rounded, apply("divide", lost, rounded))
        return apply("where", apply("equal", x, 0), x, result)

    def log(self, x: Vector, correction: Operand = 0) -> Vector:
        """With ``x = 2**n * (1 + f)``, return ``n log 2 + 2 atanh(f / (2 + f))``."""
        apply = self._apply
        n, f = self._split(x)
        s = apply("divide", f, apply("add", f, 2))
        square = apply("multiply", s, s)
        series = [-2 / (2 * k + 3) for k in range(_LOG_TERMS[self._size])]
        # Since 2 s = f - s f, the largest term of the series is the exact f.
        rest = self._fma(self._polynomial(series, square), square, f)
        high, low = _LOG_2[self._size]
        small = self._fma(apply("negative", s), rest, self._fma(n, low, correction))
        result = self._fma(n, high, apply("add", f, small))
        result = apply("where", apply("less", x, inf), result, x)
        result = apply("where", apply("equal", x, 0), -inf, result)
        return apply("where", apply("less", x, 0), nan, result)

    def _reduced(self, x: Vector) -> tuple[Vector, Vector, Vector]:
        """Return ``n`` in two forms, and ``r``, such that ``x = n log 2 + r``.

        The first form has ``n`` plus twice the exponent's bias in its lowest bits.
        """
        rounder = 1.5 * 2**self._limits.nmant + 2 * self._bias
        rounded = self._fma(x, 1 / log(2), rounder)
        n, r = self._apply("subtract", rounded, rounder), x
        for part in _LOG_2[self._size]:
            r = self._fma(n, -part, r)
        return rounded, n, r

    def _split(self, x: Vector) -> tuple[Vector, Vector]:
        """Return ``n`` and ``f``, where ``1 + f`` is within ``sqrt(2)`` times of 1."""
        apply, places, dtype = self._apply, self._limits.nmant, self._like.dtype
        subnormal = apply("less", x, self._limits.smallest_normal)
        x = apply("where", subnormal, apply("multiply", x, 2.0**places), x)
        bits = self._bits_as(self._integer, x)
        one, least, large = np.array([1, sqrt(0.5), 2**places], dtype).view(bits.dtype)
        bits = apply("add", bits, filled(one - least, bits))
        fraction = apply("bitwise_and", bits, filled(2**places - 1, bits))
        mantissa = self._bits_as(dtype, apply("add", fraction, filled(least, bits)))
        # In the lowest bits of 2 ** places, the exponent needs no conversion.
        biased = self._shifted("lshr", bits, places)
        raised = self._bits_as(dtype, apply("bitwise_or", biased, filled(large, bits)))
        offset = 2**places + self._bias
        n = apply(
            "subtract", raised, apply("where", subnormal, offset + places, offset)
        )
        return n, apply("subtract", mantissa, 1)

    def _scalef(self, x: Vector, n: Vector, vanishes: Vector) -> Vector:
        """Return ``x * 2**n``, or 0 where it ``vanishes``, by AVX-512's instruction."""
        code, count = self._code, _ZMM_BYTES // self._size
        name = f"x86.avx512.mask.scalef.{'ps' if self._size == 4 else 'pd'}.512"
        result, wanted = x, code.apply("invert", vanishes)
        for first in range(0, x.lanes, count):
            lanes = range(first, first + count)
            a, b, flags = (code.shuffle(each, lanes) for each in (x, n, wanted))
            mask = f"i{count} " + code.value(f"bitcast {flags} to i{count}")
            # The last argument asks for the current mode of rounding.
            scaled = code.intrinsic(name, a.type, a, b, filled(0, a), mask, "i32 4")
            spread = [lane % count for lane in range(x.lanes)]
            chosen = [lane + x.lanes * (lane in lanes) for lane in range(x.lanes)]
            part = code.shuffle(a._replace(name=scaled), spread)
            result = code.shuffle(result, chosen, part)
        return result

    def _polynomial(self, coefficients: Sequence[float], x: Vector) -> Vector:
        result = self._vector(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = self._fma(result, x, coefficient)
        return result

    def _power_of_two(self, biased: Vector) -> Vector:
        bits = self._shifted("shl", biased, self._limits.nmant)
        return self._bits_as(self._like.dtype, bits)

    def _vector(self, x: Operand) -> Vector:
        if isinstance(x, Vector):
            return x
        return filled(self._like.dtype.type(x), self._like)

    def _apply(self, name: str, *operands: Operand) -> Vector:
        return self._code.apply(name, *map(self._vector, operands))

    def _fma(self, a: Operand, b: Operand, c: Operand) -> Vector:
        return self._intrinsic("fmuladd", a, b, c)

    def _intrinsic(self, name: str, *operands: Operand) -> Vector:
        like, given = self._like, map(self._vector, operands)
        called = self._code.intrinsic(f"{name}.{like.suffix}", like.type, *given)
        return like._replace(name=called)

    def _bits_as(self, dtype: np.dtype, x: Vector) -> Vector:
        other = x._replace(dtype=dtype)
        return self._code.like(other, f"bitcast {x} to {other.type}")

    def _shifted(self, how: str, x: Vector, places: int) -> Vector:
        return self._code.like(x, f"{how} {x}, {filled(places, x).name}")

"""Emits each reducer that generated loops know, as one or two passes and an update."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from contractile.ir import Reducer
from contractile.ir.reducers import ArgExtreme, ArgMax, ArgMin, Max, Min, Sum, Variance
from contractile.ir.reducers.base import NO_INDEX
from contractile.kernels.llvm.bodies import part_dtype
from contractile.kernels.llvm.nests import Nest
from contractile.kernels.llvm.vectors import INDEX, Code, Vector, filled

Vectors = Sequence[Vector]
_DOUBLE = np.dtype(np.float64)
# A sum of no more terms than this may stay in single precision.
_FEW_TERMS = 64


class PlainTotal(NamedTuple):
    """A running total that a loop keeps in registers."""

    ufunc: str
    dtype: np.dtype
    identity: Any


def _total_of(reducer: Sum | Min | Max, dtype: np.dtype) -> PlainTotal:
    return PlainTotal(reducer.ufunc(dtype).__name__, dtype, *reducer.identity(dtype))


class Plain:
    """A sum, minimum or maximum.

    The others have the same methods. ``totals`` lists what each pass accumulates, and
    ``terms`` gives what goes into those. ``carry`` turns the first pass's totals into
    what the second knows. ``update`` gives the parts of each array of the new state.
    """

    def __init__(self, code: Code, nest: Nest, reducer: Sum | Min | Max) -> None:
        self._code, state = code, nest.dtypes[-1]
        dtype, terms = part_dtype(state), 1
        for loop in (*nest.outer, *nest.inner):
            terms *= (loop.length or _FEW_TERMS + 1) if loop.reduced else 1
        if reducer.adds and dtype.kind == "f" and terms > _FEW_TERMS:
            dtype = _DOUBLE
        self._total = _total_of(reducer, dtype)
        self.totals = [[self._total] * (1 + (state.kind == "c"))]

    def terms(self, values: Vectors, known: Vectors, index: Vector) -> Vectors:
        return values

    def carry(self, totals: Vectors) -> Vectors:
        return totals

    def update(self, old: list[list[Vector]], found: Vectors) -> list[list[Vector]]:
        code, (ufunc, dtype, _) = self._code, self._total
        pairs = zip(found, old[0], strict=True)
        return [[combine(code, ufunc, code.cast(y, dtype), x) for x, y in pairs]]


class Moments:
    """The corrected two-pass variance, and then Chan's update."""

    def __init__(self, code: Code, nest: Nest, reducer: Reducer) -> None:
        self._code, self._skip_nan = code, reducer.skip_nan
        self.totals = [[PlainTotal("add", _DOUBLE, 0)] * 2] * 2

    def terms(self, values: Vectors, known: Vectors, index: Vector) -> Vectors:
        code = self._code
        x = code.cast(values[0], _DOUBLE)
        missing = code.is_nan(values[0])

        def present(y: Vector) -> Vector:
            return code.where(missing, filled(0, y), y) if self._skip_nan else y

        if not known:
            return present(filled(1, x)), present(x)
        x = present(code.apply("subtract", x, known[1]))
        return x, code.apply("multiply", x, x)

    def carry(self, totals: Vectors) -> Vectors:
        return totals[0], self._share(totals[1], totals[0])

    def _share(self, x: Vector, count: Vector) -> Vector:
        apply = self._code.apply
        return apply("divide", x, apply("maximum", count, filled(1, count)))

    def update(self, old: list[list[Vector]], found: Vectors) -> list[list[Vector]]:
        code, apply = self._code, self._code.apply
        count, mean, deviations, squares = found
        error = self._share(deviations, count)
        excess = apply("multiply", error, deviations)
        finite = apply("less", excess, filled(np.inf, excess))
        mean = code.where(finite, apply("add", mean, error), mean)
        less = apply("subtract", squares, apply("minimum", excess, squares))
        squares = code.where(finite, less, squares)

        old_count, old_mean, old_squares = (code.cast(x[0], _DOUBLE) for x in old)
        both, delta = apply("add", old_count, count), apply("subtract", mean, old_mean)
        shift = apply("multiply", delta, self._share(count, both))
        between = apply("multiply", apply("multiply", shift, old_count), delta)
        squares = apply("add", old_squares, apply("add", between, squares))
        return [[both], [apply("add", old_mean, shift)], [squares]]


class Indexed:
    """The extreme value, and then the least index that has it."""

    def __init__(self, code: Code, nest: Nest, reducer: ArgExtreme) -> None:
        self._code, dtype = code, nest.dtypes[-2]
        self._beats = reducer.beats.__name__
        extreme = _total_of(reducer.extreme, dtype)
        self.totals = [[extreme], [PlainTotal("minimum", INDEX, NO_INDEX)]]

    def terms(self, values: Vectors, known: Vectors, index: Vector) -> Vectors:
        if not known:
            return values
        code, (x,) = self._code, values
        hit = code.apply("bitwise_or", code.apply("equal", x, known[0]), code.is_nan(x))
        return [code.where(hit, index, filled(NO_INDEX, index))]

    def carry(self, totals: Vectors) -> Vectors:
        return totals

    def update(self, old: list[list[Vector]], found: Vectors) -> list[list[Vector]]:
        code, apply = self._code, self._code.apply
        ((best,), (index,)), (value, place) = old, found
        is_nan, was_nan = code.is_nan(value), code.is_nan(best)
        wins = code.where(
            is_nan, apply("invert", was_nan), apply(self._beats, value, best)
        )
        ties = code.where(is_nan, was_nan, apply("equal", value, best))
        wins = code.where(ties, apply("less", place, index), wins)
        return [[code.where(wins, value, best)], [code.where(wins, place, index)]]


def passes_of(code: Code, nest: Nest) -> Plain | Moments | Indexed | None:
    """Return the emitter for the nest's reducer, or None if it has none."""
    if nest.reduction is None:
        return None
    name, skip_nan = nest.reduction
    if name == "var":
        return Moments(code, nest, Variance(skip_nan))
    if name in ("argmin", "argmax"):
        return Indexed(code, nest, ArgMin() if name == "argmin" else ArgMax())
    if name == "sum":
        return Plain(code, nest, Sum())
    return Plain(code, nest, Min(skip_nan) if name == "min" else Max(skip_nan))


def combine(code: Code, ufunc: str, total: Vector, term: Vector) -> Vector:
    """Combine in the order that tests the term for NaN, so the total need not wait."""
    return (
        code.apply(ufunc, term, total)
        if ufunc[0] != "f"
        else code.apply(ufunc, total, term)
    )


def across(code: Code, total: PlainTotal, x: Vector, lanes: int = 1) -> Vector:
    """Reduce a vector's lanes to the given number."""
    while x.lanes > lanes:
        half, spare = 1 << ((x.lanes - 1).bit_length() - 1), filled(total.identity, x)
        upper = code.shuffle(x, [min(n, x.lanes) for n in range(half, 2 * half)], spare)
        x = code.apply(total.ufunc, code.shuffle(x, range(half)), upper)
    return x

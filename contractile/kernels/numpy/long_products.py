"""Cuts a matrix product into calls that each return within a second.

Nothing can interrupt BLAS, so a task can stop only between its calls. A cut along
the sum is nearly free, since BLAS goes along it in blocks anyway, but needs a call that
adds to its result. Each cut of the rows or columns makes BLAS rearrange the other
factor once more, so those are kept as few and as even as they can be.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from contractile.contraction import Shape
from contractile.kernels import interrupts
from contractile.kernels.numpy.pieces import spans

# The most multiply-adds in one call. Other dtypes have no BLAS.
_MOST_POINTS = {"f": 2**35, "d": 2**34, "F": 2**33, "D": 2**32}
_MOST_POINTS_WITHOUT_BLAS = 2**26
# A sum is cut in preference while its parts stay as long as a few of BLAS's blocks.
_FEWEST_TERMS = 768
ROWS, COLUMNS, TERMS = -3, -2, -1


class Part(NamedTuple):
    """The factors and the result of one call, and where it lies in the whole."""

    a: np.ndarray
    b: np.ndarray
    out: np.ndarray
    stack: tuple[slice, ...]
    rows: slice
    columns: slice
    terms: slice


def is_long(a: np.ndarray, out: np.ndarray) -> bool:
    """Whether a product with this left factor and this result has to be cut."""
    return out.size * a.shape[-1] > _most_points(out.dtype)


def _most_points(dtype: np.dtype) -> int:
    return _MOST_POINTS.get(dtype.char, _MOST_POINTS_WITHOUT_BLAS)


def parts(
    a: np.ndarray, b: np.ndarray, out: np.ndarray, cut: Collection[int], square: bool
) -> Iterator[Part]:
    """Yield the parts of ``out = a @ b``, checking for an interrupt before each.

    A stack is cut first, since that costs nothing. Of the sides that ``cut`` names, a
    long sum is next, and then the longest. With ``square``, rows and columns are cut
    alike.
    """
    a, b = (np.broadcast_to(x, out.shape[:-2] + x.shape[-2:]) for x in (a, b))
    shape = (*out.shape, a.shape[-1])
    sides = _sides(shape, _most_points(out.dtype), cut, square)
    for *stack, rows, columns, terms in product(*map(spans, shape, sides)):
        interrupts.check()
        views = a[*stack, rows, terms], b[*stack, terms, columns]
        yield Part(*views, out[*stack, rows, columns], (*stack,), rows, columns, terms)


def _sides(shape: Shape, most: int, cut: Collection[int], square: bool) -> list[int]:
    """Return the sides of parts that have at most ``most`` multiply-adds."""
    sides, counts = list(shape), [1] * len(shape)
    while prod(sides) > most:
        stacked = [axis for axis in range(len(shape) + ROWS) if sides[axis] > 1]
        axis = max(stacked or cut, key=sides.__getitem__)
        long_sum = shape[TERMS] // (counts[TERMS] + 1) >= _FEWEST_TERMS
        if TERMS in cut and long_sum and not stacked:
            axis = TERMS
        if sides[axis] == 1:
            break
        for each in (ROWS, COLUMNS) if square and axis in (ROWS, COLUMNS) else (axis,):
            counts[each] += 1
            sides[each] = -(-shape[each] // counts[each])
    return sides

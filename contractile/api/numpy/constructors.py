"""Arrays that are made from a shape or a range, and take no memory at any size.

NumPy's functions of these names reach them through ``like=``.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from contractile.api.array import Array, as_array
from contractile.api.numpy.handlers import SCALARS, node_of
from contractile.api.numpy.table import composed, require
from contractile.dask_interop.inputs import from_node
from contractile.dask_interop.operands import load_range
from contractile.ir import Node, build

# NumPy itself makes a progression of up to this many values.
_LONGEST_HELD = 2**16


def _array(node: Node) -> Array:
    require(node.dtype.kind in "biufc")
    return as_array(from_node(node))


@composed(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Array:
    lengths = np.broadcast_to(False, shape).shape
    if isinstance(fill_value, SCALARS):
        fill = build.load(np.full((), fill_value, dtype, order))
    else:
        fill = node_of(fill_value)
        fill = fill if dtype is None else build.cast(fill, dtype)
        np.broadcast_to(np.broadcast_to(False, fill.shape), lengths)  # for its error
    return _array(build.broadcast_to(fill, lengths))


@composed(np.zeros, np.empty)
def zeros(shape: Any, dtype: Any = None, order: Any = "C") -> Array:
    return full(shape, 0, np.dtype(dtype), order)


@composed(np.ones)
def ones(shape: Any, dtype: Any = None, order: Any = "C") -> Array:
    return full(shape, 1, np.dtype(dtype), order)


def _compared(compare: np.ufunc, height: int, width: Any, k: int, dtype: Any) -> Array:
    """Make the matrix of ``compare(row, column - k)``."""
    height = operator.index(height)
    width = height if width is None else operator.index(width)
    if min(height, width) < 0:
        raise ValueError("negative dimensions are not allowed")
    k = max(-height, min(operator.index(k), width))
    rows = build.reshape(load_range(0, height), (height, 1))
    mask = build.elementwise(compare, rows, load_range(-k, width))
    return _array(build.cast(mask, np.dtype(dtype)))


@composed(np.eye)
def eye(
    N: int, M: int | None = None, k: int = 0, dtype: Any = None, order: Any = "C"
) -> Array:
    require(order in ("C", "F"))  # A lazy array has no layout for the order to set.
    return _compared(np.equal, N, M, k, dtype)


@composed(np.identity)
def identity(n: int, dtype: Any = None) -> Array:
    return eye(n, dtype=dtype)


@composed(np.tri)
def _tri(N: int, M: int | None = None, k: int = 0, dtype: Any = None) -> Array:
    require(N >= 0 and (M is None or M >= 0))
    return _compared(np.greater_equal, N, M, k, dtype)


@composed(np.arange)
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Array:
    if stop is None:
        start, stop = 0, start
    given = start, stop, step
    require(all(isinstance(x, SCALARS) and np.isrealobj(x) for x in given))
    length = (stop - start) / step
    if not _LONGEST_HELD < length < math.inf:
        return _array(build.load(np.arange(start, stop, step, dtype=dtype)))
    # As in NumPy, the first two values in the result's dtype decide all the others.
    if dtype is None:
        dtype = np.result_type(np.intp, *map(np.asarray, given))
    first, second = np.array([start, start + step], dtype)
    require(first.dtype.kind in "iufc")
    work = np.dtype("float32") if first.dtype == np.float16 else first.dtype
    first, delta = work.type(first), np.subtract(second, first, dtype=work)
    values = build.cast(load_range(0, math.ceil(length)), work)
    if delta != 1:
        values = build.elementwise(np.multiply, values, delta)
    if first != 0:
        values = build.elementwise(np.add, values, first)
    return _array(build.cast(values, dtype))


def linspace(
    start: Any, stop: Any, num: int, endpoint: bool = True, dtype: Any = None
) -> Array:
    """Make ``np.linspace`` of two scalars, with the same arithmetic."""
    if num <= _LONGEST_HELD:
        return _array(build.load(np.linspace(start, stop, num, endpoint, dtype=dtype)))
    work = np.linspace(start, stop, 1).dtype
    places = load_range(0, num)
    counts: Any = _array(build.cast(places, work))
    delta, steps = np.subtract(stop, start, dtype=work), num - 1 if endpoint else num
    step = delta / steps
    values = (counts * step if step else counts / steps * delta) + start
    if endpoint:
        values = np.where(_array(places) == steps, work.type(stop), values)
    if dtype is not None and np.issubdtype(dtype, np.integer):
        values = np.floor(values)
    return values if dtype is None else values.astype(dtype)

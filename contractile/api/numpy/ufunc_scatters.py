"""``ufunc.at`` and ``ufunc.reduceat``, as reductions into groups."""

from __future__ import annotations

from math import prod
from typing import Any

import dask.array as da
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from contractile import driver
from contractile.api.array import Array, lazy_if_possible
from contractile.api.numpy import aliases, index_items
from contractile.api.numpy.handlers import (
    SCALARS,
    as_planned,
    is_plain,
    node_of,
    result_of,
)
from contractile.api.numpy.index_items import ParsedIndex
from contractile.api.numpy.searching import searchsorted
from contractile.api.numpy.table import require
from contractile.dask_interop import as_lazy
from contractile.dask_interop.operands import load_range
from contractile.ir import Node, Reducer, build
from contractile.ir.ops.gather import checked_positions
from contractile.ir.ops.scatter import scatter
from contractile.ir.reducers import Max, Min, Product, Sum

_REDUCERS: dict[np.ufunc, Reducer] = {
    np.add: Sum(),
    np.multiply: Product(),
    np.minimum: Min(),
    np.maximum: Max(),
    np.fmin: Min(skip_nan=True),
    np.fmax: Max(skip_nan=True),
    np.logical_and: Min(),
    np.logical_or: Max(),
}
_LOGICAL = (np.logical_and, np.logical_or)


def at(ufunc: np.ufunc, a: Any, indices: Any, b: Any, /) -> None:
    """Combine each position of ``a`` with the reduction of all that goes there.

    A NumPy array is changed now, and a lazy one lazily.
    """
    reducer = Sum() if ufunc is np.subtract else _REDUCERS.get(ufunc)
    require(reducer is not None and (isinstance(a, Array) or is_plain(a)))
    require(a.dtype.kind in "biufc" and a.size and (is_plain(a) or as_planned(a) is a))
    values = as_planned(np.array(b) if isinstance(b, SCALARS) else b)
    # NumPy rounds to the array's dtype after each value. Adding them up first is the
    # same if that loses nothing, or only wraps integers or rounds floats.
    *_, dtype = ufunc.resolve_dtypes((a.dtype, values.dtype, None))
    kinds = {dtype.kind, a.dtype.kind}
    wraps = kinds <= set("iu") and not isinstance(reducer, Min | Max)
    require(dtype == a.dtype or wraps or kinds in ({"f"}, {"c"}))
    items = indices if type(indices) is tuple else (indices,)
    given = [lazy_if_possible(x) or x if isinstance(x, da.Array) else x for x in items]
    index = index_items.parse(given, a.shape)
    view = a[(*index.basic, ...)]
    reduced = _reduced(reducer, values.astype(dtype), index, view.shape)
    change = result_of(f"{ufunc.__name__}.at", reduced, values, *items)
    if isinstance(view, Array):
        aliases.write(view, ufunc(view, change).astype(a.dtype))
    else:
        ufunc(view, driver.compute(change), out=view, casting="unsafe")


def _reduced(
    reducer: Any, values: Array, index: ParsedIndex, shape: tuple[int, ...]
) -> Node:
    """Reduce the values into an array of the shape of the view that is indexed."""
    axes = [axis for each in index.arrays for axis in each.axes]
    require(axes and 0 not in (*shape, *index.shape))
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    order = [*kept[: index.place], *axes, *kept[index.place :]]
    before, after = (
        tuple(shape[n] for n in x) for x in (kept[: index.place], kept[index.place :])
    )
    spread = (*before, *index.shape, *after)
    if values.ndim > len(spread) or any(
        n not in (1, m) for n, m in zip(values.shape[::-1], spread[::-1], strict=False)
    ):
        raise ValueError("array is not broadcastable to correct shape")
    flat: Any = None
    for each in index.arrays:
        length = prod(shape[axis] for axis in each.axes)
        given = each.values if isinstance(each.values, Node) else node_of(each.values)
        places = checked_positions(given, length, each.named_axis)
        if flat is not None:
            start = build.elementwise(np.multiply, flat, length)
            places = build.elementwise(np.add, start, places)
        flat = places
    terms = build.broadcast_to(as_lazy(values, "b").node, spread)
    if not index.shape:  # A scatter needs an axis to reduce.
        flat, terms = (
            build.reshape(flat, (1,)),
            build.reshape(terms, (*before, 1, *after)),
        )
    size = prod(shape[axis] for axis in axes)
    reduced = scatter(terms, flat, size, index.place, reducer, terms.dtype)
    reduced = build.reshape(reduced, tuple(shape[axis] for axis in order))
    return build.transpose(reduced, np.argsort(order).tolist())


def reduceat(
    ufunc: np.ufunc, array: Any, indices: Any, /, axis: int = 0, dtype: Any = None
) -> Array:
    """Reduce the runs between rising indices, each of which is a group."""
    require(ufunc in _REDUCERS and not isinstance(indices, da.Array))
    values, starts = as_planned(array), np.asarray(indices)
    require(values.ndim and starts.ndim == 1 and starts.dtype.kind in "iu")
    axis = normalize_axis_index(axis, values.ndim)
    length = values.shape[axis]
    if len(outside := starts[(starts < 0) | (starts >= length)]):
        raise IndexError(
            f"index {outside[0]} out-of-bounds in {ufunc.__name__}.reduceat "
            f"[0, {length})"
        )
    require(len(starts) and (starts[:-1] < starts[1:]).all())
    dtype = ufunc.reduceat(np.ones(1, values.dtype), [0], dtype=dtype).dtype
    require(dtype.kind == "b" or (dtype.kind in "iufc" and ufunc not in _LOGICAL))
    table = build.load(starts.astype(np.intp))
    runs = searchsorted(table, load_range(0, length), "right")
    labels = build.elementwise(np.subtract, runs, 1)
    terms = build.cast(as_lazy(values, "array").node, dtype)
    node = scatter(terms, labels, len(starts), axis, _REDUCERS[ufunc], dtype)
    return result_of(f"{ufunc.__name__}.reduceat", node, values)

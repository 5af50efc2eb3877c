"""Functions of neighbouring values: ``diff``, ``ediff1d`` and ``trapezoid``."""

from __future__ import annotations

import operator
from typing import Any

import dask.array as da
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from contractile.api.numpy.handlers import SCALARS, Operation, Shared, function, node_of
from contractile.api.numpy.rearranging import along
from contractile.api.numpy.table import composed, require
from contractile.ir import Node, build

_ABSENT: Any = object()


def _combined(ufunc: np.ufunc, node: Node, axis: int, times: int = 1) -> Node:
    """Make ``ufunc(x[1:], x[:-1])`` along an axis, so many times over."""
    if times >= node.shape[axis] or not node.size:
        return along(node, axis, range(max(0, node.shape[axis] - times)))
    for _ in range(times):
        whole = range(node.shape[axis])
        later, earlier = along(node, axis, whole[1:]), along(node, axis, whole[:-1])
        node = build.elementwise(ufunc, later, earlier)
    return node


@function(np.diff)
def _diff(
    a: Any, n: int = 1, axis: int = -1, prepend: Any = _ABSENT, append: Any = _ABSENT
) -> Node | Shared:
    node = node_of(a)
    if operator.index(n) == 0:
        require(not isinstance(a, np.ndarray))
        return Shared(node)
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    if not node.ndim:
        raise ValueError("diff requires input that is at least one dimensional")
    axis = normalize_axis_index(axis, node.ndim)
    slab = (*node.shape[:axis], 1, *node.shape[axis + 1 :])
    parts = [node_of(x) for x in (prepend, a, append) if x is not _ABSENT]
    parts = [x if x.ndim else build.broadcast_to(x, slab) for x in parts]
    # NumPy checks the shapes, on arrays that are empty along the axis.
    emptied = ([m * (k != axis) for k, m in enumerate(x.shape)] for x in parts)
    np.concatenate([np.broadcast_to(False, shape) for shape in emptied], axis)
    node = build.concat(parts, axis)
    return _combined(np.not_equal if node.dtype == bool else np.subtract, node, axis, n)


@function(np.ediff1d)
def _ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Node:
    node = node_of(ary)
    require(node.dtype != bool)  # NumPy refuses to subtract them.
    parts = [_combined(np.subtract, build.reshape(node, (node.size,)), 0)]
    for place, given in (0, to_begin), (2, to_end):
        if given is not None:
            end = node_of(given)
            require(np.can_cast(end.dtype, node.dtype, "same_kind"))
            parts.insert(place, build.cast(build.reshape(end, (end.size,)), node.dtype))
    return build.concat(parts, 0)


def _sums_of_neighbours(y: Any, axis: int) -> Node:
    node = node_of(y)
    return _combined(np.add, node, normalize_axis_index(axis, node.ndim))


def _chunks_of_diff(y: da.Array, axis: int) -> da.Array:
    return da.diff(y, axis=axis)


@composed(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    sums = Operation("trapezoid", _sums_of_neighbours, _chunks_of_diff)(y, axis)
    if x is None:
        require(isinstance(dx, SCALARS) or hasattr(dx, "dtype"))
        widths = dx
    elif np.ndim(x) == 1:
        after = sums.ndim - 1 - axis % sums.ndim
        widths = np.diff(x)[(..., *[None] * after)]
    else:
        widths = np.diff(x, axis=axis)
    return (widths * sums / 2.0).sum(axis)

"""Sorts and partitions.

Every kind of sort is the stable one, and a partition is a sort. NumPy allows both, and
so a slice of a result is the same whether it is computed alone, as a top k, or not.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from contractile.api.numpy.axes import is_index, last_moved_to, moved_last, tiny
from contractile.api.numpy.handlers import function, node_of
from contractile.api.numpy.table import leaves, require
from contractile.dask_interop import Lazy
from contractile.ir import Node, build
from contractile.ir.along_axis import sorts
from contractile.ir.ops.apply import Output, apply


def _sorted(node: Node, axis: Any, positions: bool) -> Node:
    if axis is None or not node.ndim:
        node, axis = build.reshape(node, (node.size,)), 0
    axis = normalize_axis_index(axis, node.ndim)
    length, dtype = node.shape[axis], np.dtype(np.intp) if positions else node.dtype
    if not node.size or length == 1:
        return build.full(node.shape, 0, dtype) if positions else node
    how = sorts.argsort if positions else sorts.sort
    (rows,) = apply(how, [moved_last(node, [axis])], [1], [Output((length,), dtype)])
    return last_moved_to(rows, axis)


@function(np.sort)
def _sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Node:
    require(axis is None or is_index(axis))
    np.sort(tiny(node := node_of(a)), axis, kind, stable=stable)
    return _sorted(node, axis, positions=False)


@function(np.argsort)
def _argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Node:
    require(axis is None or is_index(axis))
    np.argsort(tiny(node := node_of(a)), axis, kind, stable=stable)
    return _sorted(node, axis, positions=True)


@function(np.partition)
def _partition(a: Any, kth: Any, axis: Any = -1) -> Node:
    _check_partition(np.partition, node := node_of(a), kth, axis)
    return _sorted(node, axis, positions=False)


@function(np.argpartition)
def _argpartition(a: Any, kth: Any, axis: Any = -1) -> Node:
    _check_partition(np.argpartition, node := node_of(a), kth, axis)
    return _sorted(node, axis, positions=True)


def _check_partition(target: Any, node: Node, kth: Any, axis: Any) -> None:
    """Raise NumPy's errors for the axis and the positions."""
    require(axis is None or is_index(axis))
    require(not any(isinstance(x, Lazy) for x in leaves(kth)))
    positions = np.asarray(kth)
    target(tiny(node), np.zeros_like(positions), axis)
    length = node.size if axis is None or not node.ndim else node.shape[axis]
    for position in positions.ravel().tolist() if node.size else ():
        if not -length <= position < length:
            raise ValueError(f"kth(={position}) out of bounds ({length})")

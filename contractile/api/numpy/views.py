"""Transposes, reshapes, diagonals and joins.

NumPy checks the arguments itself, on stand-ins that hold no data.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from dask.array.core import normalize_chunks
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from contractile.api.numpy.handlers import Shared, function, method, node_of
from contractile.api.numpy.table import leaves, require
from contractile.contraction import Shape
from contractile.dask_interop import Lazy
from contractile.ir import Node, Pick, build


def _hollow(shape: Shape) -> np.ndarray:
    return np.ndarray(shape, bool, b"\0", strides=(0,) * len(shape))


def _permuted(
    move: Callable[..., Any], a: Lazy, *arguments: Any, **more: Any
) -> Shared:
    """Permute axes as the NumPy function ``move`` does."""
    require(isinstance(a, Lazy))
    rank = a.node.ndim
    numbered = np.ndarray((1,) * rank, bool, b"\0", strides=tuple(range(rank)))
    require(not any(isinstance(x, Lazy) for x in leaves((arguments, more))))
    return Shared(build.transpose(a.node, move(numbered, *arguments, **more).strides))


for _move in (
    np.transpose,
    np.swapaxes,
    np.moveaxis,
    np.rollaxis,
    np.matrix_transpose,
    np.linalg.matrix_transpose,
):
    function(_move)(partial(_permuted, _move))
method("transpose")(partial(_permuted, np.ndarray.transpose))
method("swapaxes")(partial(_permuted, np.swapaxes))


@function(np.reshape)
def _reshape(
    a: Any, shape: Any, order: Any = "C", *, copy: bool | None = None
) -> Node | Shared:
    node = _reshaped(node_of(a), shape, order)
    return node if copy else Shared(node)


def _reshaped(node: Node, shape: Any, order: Any) -> Node:
    shape = _hollow(node.shape).reshape(shape).shape
    if order in ("C", "c", None):
        return build.reshape(node, shape)
    if order not in ("F", "f"):
        raise ValueError(
            f"order must be 'C' or 'F', not {order!r}: a lazy array has no layout in "
            "memory to follow"
        )
    turned = build.reshape(build.transpose(node, range(node.ndim)[::-1]), shape[::-1])
    return build.transpose(turned, range(turned.ndim)[::-1])


@method("reshape")
def _reshape_method(
    a: Lazy,
    *shape: Any,
    order: Any = "C",
    copy: bool | None = None,
    merge_chunks: bool = True,
    limit: Any = None,
) -> Node | Shared:
    return _reshape(a, shape[0] if len(shape) == 1 else shape, order, copy=copy)


@function(np.ravel)
@method("ravel")
def _ravel(a: Any, order: Any = "C") -> Shared:
    return Shared(_reshaped(node_of(a), -1, order), "view or copy")


@function(np.squeeze)
@method("squeeze")
def _squeeze(a: Any, axis: Any = None) -> Shared:
    node = node_of(a)
    return Shared(build.reshape(node, _hollow(node.shape).squeeze(axis).shape))


@function(np.expand_dims)
def _expand_dims(a: Any, axis: Any) -> Shared:
    node = node_of(a)
    return Shared(build.reshape(node, np.expand_dims(_hollow(node.shape), axis).shape))


@function(np.broadcast_to)
def _broadcast_to(array: Any, shape: Any) -> Shared:
    node = node_of(array)
    shape = np.broadcast_to(_hollow(node.shape), shape).shape
    return Shared(build.broadcast_to(node, shape), "read-only view")


@function(np.flip)
def _flip(m: Any, axis: Any = None) -> Node | Shared:
    node = node_of(m)
    axes = range(node.ndim) if axis is None else normalize_axis_tuple(axis, node.ndim)
    steps = [-1 if n in axes else 1 for n in range(node.ndim)]
    pairs = zip(node.shape, steps, strict=True)
    flipped = build.take(node, [range(length)[::step] for length, step in pairs])
    return Shared(flipped) if node.ndim else flipped


@function(np.diagonal)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Shared:
    node = node_of(a)
    shape = _hollow(node.shape).diagonal(offset, axis1, axis2).shape
    offset = operator.index(offset)
    starts = {axis1 % node.ndim: max(0, -offset), axis2 % node.ndim: max(0, offset)}
    places = iter(range(node.ndim))
    picks = [
        Pick(len(shape) - 1, range(starts[axis], starts[axis] + shape[-1]))
        if axis in starts
        else Pick(next(places), range(length))
        for axis, length in enumerate(node.shape)
    ]
    return Shared(build.view(node, picks, shape), "read-only view")


@method("rechunk")
def _rechunk(
    a: Lazy,
    chunks: Any = "auto",
    threshold: Any = None,
    block_size_limit: Any = None,
    balance: bool = False,
    method: Any = None,
) -> Node:
    """Validate the chunks and return the same node, since only Dask sees chunks.

    Bad chunks are left to Dask, which refuses them.
    """
    node = a.node
    require(method in (None, "tasks") and node.size)
    try:
        if isinstance(chunks, dict):
            by_axis = {normalize_axis_index(n, node.ndim): x for n, x in chunks.items()}
            chunks = [by_axis.get(axis) for axis in range(node.ndim)]
        if isinstance(chunks, tuple | list):
            chunks = tuple(-1 if x is None else x for x in chunks)
        found = normalize_chunks(chunks, node.shape, block_size_limit, node.dtype)
    except (ValueError, TypeError, ArithmeticError):
        found = None
    require(found is not None and tuple(map(sum, found)) == node.shape)
    return node


def _parts(arrays: Any, dtype: Any) -> list[Node]:
    # A single array is joined as the sequence of its rows.
    if isinstance(arrays, Lazy):
        whole = node_of(arrays)
        require(whole.ndim and whole.size)
        rest = [Pick(axis, range(n)) for axis, n in enumerate(whole.shape[1:])]
        rows = ([Pick(None, range(n, n + 1)), *rest] for n in range(whole.shape[0]))
        nodes = [build.view(whole, picks, whole.shape[1:]) for picks in rows]
    else:
        require(isinstance(arrays, list | tuple))
        nodes = list(map(node_of, arrays))
    if dtype is None:
        return nodes
    require(np.dtype(dtype).kind in "biufc")
    np.concatenate([np.empty(0, x.dtype) for x in nodes], dtype=dtype)
    return [build.cast(x, dtype) for x in nodes]


@function(np.concatenate)
def _concatenate(arrays: Sequence[Any], axis: Any = 0, *, dtype: Any = None) -> Node:
    nodes = _parts(arrays, dtype)
    if axis is None:
        nodes, axis = [build.reshape(x, (x.size,)) for x in nodes], 0
    if rank := nodes[0].ndim:
        axis = normalize_axis_index(axis, rank)
    emptied = (tuple(n * (a != axis) for a, n in enumerate(x.shape)) for x in nodes)
    np.concatenate(list(map(_hollow, emptied)), axis)
    return build.concat(nodes, axis)


@function(np.stack)
def _stack(arrays: Sequence[Any], axis: int = 0, *, dtype: Any = None) -> Node:
    nodes = _parts(arrays, dtype)
    if len(shapes := list(dict.fromkeys(x.shape for x in nodes))) > 1:
        raise ValueError(
            "all input arrays must have the same shape, but there are "
            f"{shapes[0]} and {shapes[1]}"
        )
    axis = normalize_axis_index(axis, nodes[0].ndim + 1)
    shape = (*shapes[0][:axis], 1, *shapes[0][axis:])
    return build.concat([build.reshape(x, shape) for x in nodes], axis)

"""Nodes in their simplest form, from arguments that have been checked."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from contractile.contraction import Contraction, Path, Shape
from contractile.ir.nodes import (
    Call,
    Concat,
    Contract,
    Load,
    Map,
    Node,
    Pick,
    Positions,
    Reduce,
    Reducer,
    Reshape,
    Slot,
    View,
    astype,
)

Index = range | Positions


def native(dtype: DTypeLike) -> np.dtype:
    return np.dtype(dtype).newbyteorder("=")


def load(origin: Any, key: Hashable = None) -> Node:
    """``origin`` has a shape and a dtype. An array and its transpose share a load."""
    if not isinstance(origin, np.ndarray):
        return Load(tuple(origin.shape), native(origin.dtype), (), origin, key)
    order = sorted(range(origin.ndim), key=lambda n: -abs(origin.strides[n]))
    laid = origin.transpose(order)
    node = Load(laid.shape, native(laid.dtype), (), laid)
    return transpose(node, [order.index(n) for n in range(origin.ndim)])


def full(shape: Shape, value: Any, dtype: DTypeLike) -> Node:
    return broadcast_to(load(np.array(value, dtype)), shape)


def as_index(positions: Any) -> Index:
    """Non-negative positions, as a range if they are evenly spaced."""
    if not isinstance(positions, range):
        steps = np.diff(positions := np.asarray(positions, np.int64))
        if len(steps) and (steps[0] == 0 or (steps != steps[0]).any()):
            return Positions(positions)
        start = int(positions[0]) if len(positions) else 0
        step = int(steps[0]) if len(steps) else 1
        positions = range(start, start + step * len(positions), step)
    if len(positions) > 1:
        return positions
    return range(positions[0], positions[0] + 1) if positions else range(0)


def as_array(index: Index) -> np.ndarray:
    if isinstance(index, Positions):
        return index.indices
    return np.arange(index.start, index.stop, index.step)


def compose(index: Index, within: Index) -> Index:
    """``index[within]``."""
    if isinstance(index, Positions):
        return as_index(index.indices[as_array(within)])
    if isinstance(within, Positions):
        return as_index(index.start + index.step * within.indices)
    start, step = index.start + index.step * within.start, index.step * within.step
    return as_index(range(start, start + step * len(within), step))


def view(node: Node, picks: Sequence[Pick], shape: Shape) -> Node:
    if not prod(shape):
        empty = np.empty(shape, node.dtype)
        return Load(empty.shape, node.dtype, (), empty)
    if isinstance(node, View):
        picks = [
            inner
            if inner.axis is None
            else Pick(
                picks[inner.axis].axis, compose(inner.index, picks[inner.axis][1])
            )
            for inner in node.picks
        ]
        node = node.operands[0]
    plain = tuple(
        Pick(axis if len(index) > 1 else None, as_index(index))
        if isinstance(index, range)
        else Pick(axis, index)
        for axis, index in picks
    )
    if shape == node.shape and all(
        pick.index == range(length) and (length == 1 or pick.axis == axis)
        for axis, (pick, length) in enumerate(zip(plain, shape, strict=True))
    ):
        return node
    return View(tuple(shape), node.dtype, (node,), plain)


def take(node: Node, indices: Sequence[Index]) -> Node:
    """One index for each axis. No axis is dropped."""
    picks = [Pick(axis, index) for axis, index in enumerate(indices)]
    return view(node, picks, tuple(map(len, indices)))


def move(node: Node, places: Sequence[int | None], shape: Shape) -> Node:
    """Each axis goes whole to its place in ``shape``; one of length 1 needs none."""
    if node.size and shape == node.shape and list(places) == list(range(node.ndim)):
        return node
    pairs = zip(places, node.shape, strict=True)
    return view(node, [Pick(place, range(length)) for place, length in pairs], shape)


def transpose(node: Node, axes: Sequence[int]) -> Node:
    if list(axes) == list(range(node.ndim)):
        return node
    places = [axes.index(axis) for axis in range(node.ndim)]
    return move(node, places, tuple(node.shape[axis] for axis in axes))


def broadcast_to(node: Node, shape: Shape) -> Node:
    return move(node, range(len(shape) - node.ndim, len(shape)), shape)


def reshape(node: Node, shape: Shape) -> Node:
    """A plain view if only axes of length 1 come or go."""
    if isinstance(node, Reshape):
        node = node.operands[0]
    if not node.size:
        return view(node, (), shape)
    if [n for n in shape if n > 1] != [n for n in node.shape if n > 1]:
        return Reshape(tuple(shape), node.dtype, (node,))
    places = iter(axis for axis, length in enumerate(shape) if length > 1)
    return move(node, [next(places) if n > 1 else None for n in node.shape], shape)


def elementwise(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Node:
    """Of nodes and scalars. NumPy gives the dtype, and raises what it would raise."""
    operands = tuple(dict.fromkeys(x for x in arguments if isinstance(x, Node)))
    given = (Slot(operands.index(x)) if isinstance(x, Node) else x for x in arguments)
    call = Call(function, tuple(given), tuple(sorted(keywords.items())))
    shapes = {x.shape for x in operands}
    shape = (
        shapes.pop()
        if len(shapes) == 1
        else np.broadcast_shapes(*(x.shape for x in operands))
    )
    with np.errstate(all="ignore"):
        dtype = call([np.ones(1, x.dtype) for x in operands]).dtype
    return Map(shape, native(dtype), operands, call)


def cast(node: Node, dtype: DTypeLike) -> Node:
    if (dtype := native(dtype)) == node.dtype:
        return node
    return Map(node.shape, dtype, (node,), Call(astype, (Slot(0), dtype)))


def concat(nodes: Sequence[Node], axis: int) -> Node:
    dtype = np.result_type(*{x.dtype for x in nodes})
    parts = [x for x in nodes if x.shape[axis]] or [nodes[0]]
    if len(parts) == 1:
        return cast(parts[0], dtype)
    shape = list(parts[0].shape)
    shape[axis] = sum(x.shape[axis] for x in parts)
    return Concat(tuple(shape), dtype, tuple(cast(x, dtype) for x in parts), axis)


def contract(
    contraction: Contraction,
    operands: Sequence[Node],
    paths: tuple[Path, ...] = (((0, 1),),),
    operation: str = "einsum",
) -> Node:
    shape, dtype = contraction.shape, contraction.dtype
    return Contract(shape, dtype, tuple(operands), contraction, paths, operation)


def reduce(node: Node, axes: Sequence[int], reducer: Reducer, dtype: DTypeLike) -> Node:
    """``dtype`` is the result's. Only a sum, product or variance may be of nothing,
    and a ``k`` is at most the length of its axis."""
    kept = tuple(n for axis, n in enumerate(node.shape) if axis not in axes)
    shape = kept + reducer.extra
    return Reduce(shape, native(dtype), (node,), tuple(sorted(axes)), reducer)


def separated(node: Node) -> Node:
    """A view that both selects and moves axes, as one that moves over a ``take``."""
    if not (isinstance(node, View) and node.selects):
        return node
    taken = take(node.operands[0], [pick.index for pick in node.picks])
    if taken is node:
        return node
    picks = tuple(Pick(axis, range(len(index))) for axis, index in node.picks)
    return View(node.shape, node.dtype, (taken,), picks)


def with_operands(node: Node, operands: Sequence[Node]) -> Node:
    """The same operation on other operands of the same shapes and dtypes."""
    if tuple(operands) == node.operands:
        return node
    if isinstance(node, View):
        return separated(view(operands[0], node.picks, node.shape))
    if isinstance(node, Reshape):
        return reshape(operands[0], node.shape)
    return replace(node, operands=tuple(operands))

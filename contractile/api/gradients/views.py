"""The gradient rules of views, reshapes, joins and windows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from contractile.api.gradients.backward import Cotangent, Rule, rule
from contractile.api.numpy.rearranging import along
from contractile.contraction import Shape
from contractile.dask_interop.operands import load_range
from contractile.ir import (
    Concat,
    Contract,
    Gather,
    Map,
    Node,
    Positions,
    Reshape,
    View,
    Window,
    build,
)
from contractile.ir.indices import Index
from contractile.ir.ops.scatter import scatter
from contractile.ir.ops.window import window
from contractile.ir.reducers import Sum
from contractile.ir.tracing import traced


def summed(node: Node, axes: Sequence[int]) -> Node:
    """Sum over some axes, which stay with a length of 1."""
    if not (axes := [axis for axis in axes if node.shape[axis] > 1]):
        return node
    shape = tuple(1 if axis in axes else n for axis, n in enumerate(node.shape))
    return build.reshape(build.reduce(node, axes, Sum(), node.dtype), shape)


def summed_to(node: Node, shape: Shape) -> Node:
    """Sum over the axes along which an array of this shape broadcasts to the node's."""
    aligned = (1,) * (node.ndim - len(shape)) + shape
    axes = [axis for axis, length in enumerate(aligned) if length == 1]
    return build.reshape(summed(node, axes), shape)


def positions_along(axis: int, shape: Shape) -> Node:
    """Make an array that broadcasts to ``shape``, and counts along one axis."""
    lengths = tuple(n if other == axis else 1 for other, n in enumerate(shape))
    return build.reshape(load_range(0, shape[axis]), lengths)


def unmoved(cotangent: Node, places: Sequence[int | None], shape: Shape) -> Node:
    """Return the cotangent of an array whose axes ``build.move`` took to ``places``.

    Axes that share a place are a diagonal, and the values off it get zero.
    """
    total = summed(cotangent, [n for n in range(cotangent.ndim) if n not in places])
    back = [places.index(n) if n in places else None for n in range(total.ndim)]
    spread = build.move(total, back, shape)
    pairs = [(places.index(x), n) for n, x in enumerate(places) if x is not None]
    tests = [
        build.elementwise(np.equal, *(positions_along(n, shape) for n in pair))
        for pair in pairs
        if pair[0] != pair[1]
    ]
    if not tests:
        return spread
    on_diagonal = reduce(partial(build.elementwise, np.logical_and), tests)
    return Cotangent(spread, on_diagonal).node


def flipped(node: Node, axis: int) -> Node:
    return along(node, axis, range(node.shape[axis])[::-1])


def padded(node: Node, axis: int, before: int, after: int) -> Node:
    """Add zeros at the ends of an axis."""

    def zeros(length: int) -> Node:
        shape = (*node.shape[:axis], length, *node.shape[axis + 1 :])
        return build.full(shape, 0, node.dtype)

    return build.concat([zeros(before), node, zeros(after)], axis)


def _placed(cotangent: Node, axis: int, index: Index, length: int) -> Node:
    """Return the cotangent of an axis of this length, given that at ``index``."""
    if isinstance(index, Positions):
        labels = build.load(index.indices)
        return scatter(cotangent, labels, length, axis, Sum(), cotangent.dtype)
    if index.step < 0:
        cotangent, index = flipped(cotangent, axis), index[::-1]
    if index.step > 1:  # Zeros follow each value, along a new axis that is then merged.
        before, after = cotangent.shape[:axis], cotangent.shape[axis + 1 :]
        spaced = build.reshape(cotangent, (*before, len(index), 1, *after))
        spaced = padded(spaced, axis + 1, 0, index.step - 1)
        merged = build.reshape(spaced, (*before, len(index) * index.step, *after))
        cotangent = along(merged, axis, range(index[-1] - index[0] + 1))
    return padded(cotangent, axis, index[0], length - 1 - index[-1])


def needs_mask(node: Node) -> bool:
    """Tell whether a derivative beneath the node could turn a zero into NaN, short of
    a product, where no mask helps."""
    while node.is_view:
        node = node.operands[0]
    is_variable = isinstance(node, Map) and node.call.function is traced
    return not (is_variable or isinstance(node, Contract))


def _filters(node: Node) -> bool:
    """Tell whether the node may come from indexing by a mask."""
    if isinstance(node, View):
        return node.selects  # Evenly spaced positions have become a slice.
    return isinstance(node, Gather) and node.lookup.rising


def with_mask(move: Callable[[Any, Cotangent, int], Node]) -> Rule:
    """Let a rule that only moves and adds values take their mask along."""

    def masked(node: Node, cotangent: Cotangent, position: int) -> Node | Cotangent:
        values = move(node, cotangent, position)
        mask, operand = cotangent.mask, node.operands[position]
        if mask is None and _filters(node):
            mask = build.full((), True, bool)
        if mask is None or not needs_mask(operand):
            return values
        uses = build.broadcast_to(build.cast(mask, np.float32), node.shape)
        uses = move(node, Cotangent(uses), position)
        return Cotangent(values, build.cast(uses, bool))

    return masked


@rule(View)
@with_mask
def _view(node: View, cotangent: Cotangent, position: int) -> Node:
    places, indices = zip(*node.picks, strict=True) if node.picks else ((), ())
    result = unmoved(cotangent.node, places, tuple(map(len, indices)))
    for axis, length in enumerate(node.operands[0].shape):
        if indices[axis] != range(length):
            result = _placed(result, axis, indices[axis], length)
    return result


@rule(Reshape)
@with_mask
def _reshape(node: Reshape, cotangent: Cotangent, position: int) -> Node:
    return build.reshape(cotangent.node, node.operands[0].shape)


@rule(Concat)
@with_mask
def _concat(node: Concat, cotangent: Cotangent, position: int) -> Node:
    start, stop = node.edges[position : position + 2]
    return along(cotangent.node, node.axis, range(start, stop))


@rule(Window)
@with_mask
def _window(node: Window, cotangent: Cotangent, position: int) -> Node:
    """Sum, for each position, what the windows that cover it have there."""
    result, starts = cotangent.node, list(node.operands[0].shape)
    for axis, width in zip(node.axes, node.shape[len(starts) :], strict=True):
        starts[axis] -= width - 1
    for axis, (count, step) in enumerate(zip(starts, node.steps, strict=True)):
        result = _placed(result, axis, range(0, count, step), count)
    for axis in reversed(node.axes):
        last, width = result.ndim - 1, result.shape[-1]
        # With the windows reversed, the terms for one position lie along a diagonal.
        wide = padded(flipped(result, last), axis, width - 1, width - 1)
        squares = window(wide, [width], [axis])
        diagonals = build.move(squares, [*range(last + 1), last], squares.shape[:-1])
        result = build.reduce(diagonals, [last], Sum(), result.dtype)
    return result

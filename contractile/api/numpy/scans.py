"""Cumulative sums and products, and ``ufunc.accumulate``."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from contractile.api.numpy.axes import is_index, tiny
from contractile.api.numpy.handlers import Operation, function, node_of
from contractile.api.numpy.table import require
from contractile.ir import Node, build
from contractile.ir.ops.scan import scan


def _operand(node: Node, axis: Any) -> tuple[Node, int]:
    """Flatten the operand if there is no axis, and number the axis from zero."""
    if axis is None or not node.ndim:
        return build.reshape(node, (node.size,)), 0
    return node, normalize_axis_index(axis, node.ndim)


def _cumulative(
    target: Any, ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None
) -> Node:
    require(axis is None or is_index(axis))
    node = node_of(a)
    dtype = target(tiny(node), axis, dtype).dtype
    require(dtype.kind in "biufc")
    if target.__name__.startswith("nan") and node.dtype.kind in "fc":
        missing = build.elementwise(np.isnan, node)
        node = build.elementwise(np.where, missing, ufunc.identity, node)
    return scan(ufunc, *_operand(build.cast(node, dtype), axis))


def _standard(
    target: Any,
    ufunc: np.ufunc,
    x: Any,
    /,
    *,
    axis: Any = None,
    dtype: Any = None,
    include_initial: bool = False,
) -> Node:
    """Plan a function of the array API standard."""
    require(axis is None or is_index(axis))
    node = node_of(x)
    dtype = target(tiny(node), axis=axis, dtype=dtype).dtype
    require(dtype.kind in "biufc")
    node, axis = _operand(build.cast(node, dtype), axis)
    if include_initial:  # Joined to the result, it would cost a stage.
        shape = (*node.shape[:axis], 1, *node.shape[axis + 1 :])
        node = build.concat([build.full(shape, ufunc.identity, dtype), node], axis)
    return scan(ufunc, node, axis)


for _target, _ufunc, _handler in (
    (np.cumsum, np.add, _cumulative),
    (np.nancumsum, np.add, _cumulative),
    (np.cumprod, np.multiply, _cumulative),
    (np.nancumprod, np.multiply, _cumulative),
    (np.cumulative_sum, np.add, _standard),
    (np.cumulative_prod, np.multiply, _standard),
):
    function(_target)(partial(_handler, _target, _ufunc))


def _accumulate(ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None) -> Node:
    require(is_index(axis) and getattr(np, ufunc.__name__, None) is ufunc)
    node = node_of(array)
    dtype = ufunc.accumulate(tiny(node), axis, dtype).dtype
    require(dtype.kind in "biufc")
    return scan(ufunc, *_operand(build.cast(node, dtype), axis))


accumulate = Operation("accumulate", _accumulate)
"""``ufunc.accumulate``, with the ufunc as its first argument."""

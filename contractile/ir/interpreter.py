"""What each node means, in plain NumPy on whole arrays. Tests hold the rest to it."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import singledispatch
from math import prod
from typing import Any

import numpy as np

from contractile.ir.build import as_array
from contractile.ir.nodes import (
    Concat,
    Contract,
    Load,
    Map,
    Node,
    Reduce,
    Reshape,
    Select,
    View,
)
from contractile.ir.walking import in_order


def evaluate(root: Node, read: Callable[[Any], Any] = np.asarray) -> np.ndarray:
    """``read`` gives the values of a load's origin."""
    values: dict[Node, np.ndarray] = {}
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        for node in in_order([root]):
            if isinstance(node, Load):
                found = read(node.origin)
            else:
                found = _value(node, *(values[x] for x in node.operands))
            values[node] = np.asarray(found, node.dtype)
    return values[root]


@singledispatch
def _value(node: Node, *operands: np.ndarray) -> Any:
    raise TypeError(f"{node} has no meaning")


@_value.register
def _view(node: View, operand: np.ndarray) -> Any:
    index = tuple(
        as_array(pick.index).reshape(
            [-1 if axis == pick.axis else 1 for axis in range(node.ndim)]
        )
        for pick in node.picks
    )
    return np.broadcast_to(operand[index], node.shape)


@_value.register
def _reshape(node: Reshape, operand: np.ndarray) -> Any:
    return operand.reshape(node.shape)


@_value.register
def _map(node: Map, *operands: np.ndarray) -> Any:
    return node.call(operands)


@_value.register
def _concat(node: Concat, *operands: np.ndarray) -> Any:
    return np.concatenate(operands, node.axis)


@_value.register
def _contract(node: Contract, *operands: np.ndarray) -> Any:
    stated = node.contraction
    number = {label: n for n, label in enumerate(stated.size)}
    arrays = [x.astype(stated.dtype).astype(stated.work_dtype) for x in operands]
    arguments: list[Any] = []
    for n, (array, term) in enumerate(zip(arrays, stated.inputs, strict=True)):
        arguments += [
            array.conj() if n in stated.conjugate else array,
            [number[label] for label in term],
        ]
    output = [number[x] for x in stated.output if stated.size[x] != 1]
    if stated.component is not None:
        i, j = number[stated.component], len(number)
        arguments[3] = [j if n == i else n for n in arguments[3]]
        rest = [n for n in output if n != i]
        outer = np.einsum(*arguments, [i, j, *rest])
        crossed = outer[[1, 2, 0], [2, 0, 1]] - outer[[2, 0, 1], [1, 2, 0]]
        return np.moveaxis(crossed, 0, output.index(i)).reshape(node.shape)
    return np.einsum(*arguments, output).reshape(node.shape)


@_value.register
def _reduce(node: Reduce, operand: np.ndarray) -> Any:
    reducer, axes = node.reducer, node.axes
    kept = [axis for axis in range(operand.ndim) if axis not in axes]
    shape = (*node.shape[: len(kept)], prod(operand.shape[axis] for axis in axes))
    rows = operand.transpose([*kept, *axes]).reshape(shape)
    function = "nan" * reducer.skip_nan + reducer.name
    if reducer.name in ("sum", "prod"):
        return getattr(np, function)(rows, -1, node.dtype)
    if reducer.name == "sumexp":
        return np.exp(rows - rows.max(-1, keepdims=True)).sum(-1)
    if reducer.name == "var":
        return getattr(np, function)(rows, -1, ddof=reducer.ddof)
    if not reducer.extra:
        return getattr(np, function)(rows, -1)
    if reducer.k < 0:
        order = np.argsort(rows, -1, stable=True)
    else:
        order = shape[-1] - 1 - np.argsort(rows[..., ::-1], -1, stable=True)[..., ::-1]
    order = order[..., : abs(reducer.k)]
    return order if reducer.name == "argtopk" else np.take_along_axis(rows, order, -1)


@_value.register
def _select(node: Select, mask: np.ndarray, *values: np.ndarray) -> Any:
    if node.form == "values":
        return values[0][mask]
    places = np.argwhere(mask)
    return places if node.form == "argwhere" else places[:, node.form]

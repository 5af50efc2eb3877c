"""Rules on one node at a time. Each gives an equal node, or None if it does not apply.

A rule may change the order in which a sum's terms are added, and so its rounding. It
changes no dtype and no term, so exact results stay exact and no term overflows.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod

import numpy as np

from contractile.contraction import Contraction
from contractile.ir import build
from contractile.ir.calls import Call, Slot
from contractile.ir.formula import in_place, through_moves
from contractile.ir.ops.base import Node
from contractile.ir.ops.contract import Contract
from contractile.ir.ops.map import Map
from contractile.ir.ops.reduce import Reduce
from contractile.ir.ops.scatter import Scatter, scatter
from contractile.ir.ops.view import View
from contractile.ir.reducers import Sum

# With fewer, it is better that a count can share a stage with its values.
_MANY_COLUMNS = 2**10
_SECOND_POWER = Call(np.power, (Slot(0), 2))
_MULTIPLY = Call(np.multiply, (Slot(0), Slot(1)))


def of_nothing(node: Node) -> Node | None:
    """Replace an empty array, or a reduction of nothing, by a constant."""
    if not node.operands or not node.has_known_shape:
        return None
    if not node.size:
        return build.view(node, (), node.shape)
    if all(x.size for x in node.operands) or (value := node.value_of_nothing()) is None:
        return None
    return build.full(node.shape, value, node.dtype)


def casts_first(node: Node) -> Node | None:
    """Turn a contraction's casts, conjugates and final rounding into maps.

    Those of a sparse factor are left to its kernel.
    """
    if not isinstance(node, Contract):
        return None
    stated, operands = node.contraction, list(node.operands)
    for n, operand in enumerate(operands):
        if not operand.is_sparse:
            for dtype in (stated.dtype, stated.work_dtype):
                operand = _beneath_moves(build.cast(operand, dtype))
            if n in stated.conjugate and operand.dtype.kind == "c":
                operand = _beneath_moves(build.elementwise(np.conjugate, operand))
            operands[n] = operand
    left = frozenset(n for n in stated.conjugate if operands[n].is_sparse)
    plain = replace(stated, dtype=stated.work_dtype, conjugate=left)
    if plain == stated and tuple(operands) == node.operands:
        return None
    product = build.contract(plain, operands, node.paths, node.operation)
    return build.cast(product, node.dtype)


def moves_last(node: Node) -> Node | None:
    """Rewrite ``f(x.T)`` as ``f(x).T``, so that it shares its work with ``f(x)``."""
    if not isinstance(node, Map) or len(node.operands) != 1:
        return None
    (moved,) = node.operands
    if not (isinstance(moved, View) and moved.size >= moved.operands[0].size):
        return None
    if moved.selects:
        return None
    mapped = replace(node, shape=moved.operands[0].shape, operands=moved.operands)
    return build.view(mapped, moved.picks, moved.shape)


def _beneath_moves(node: Node) -> Node:
    return moves_last(node) or node


def sums_cast_first(node: Node) -> Node | None:
    """Turn the cast that a sum or product makes of its values into a map."""
    if not isinstance(node, Reduce) or not node.reducer.casts_values:
        return None
    if node.operands[0].dtype == node.dtype:
        return None
    return node.with_operands([build.cast(node.operands[0], node.dtype)])


def sum_of_one_term(node: Node) -> Node | None:
    """Add a lone term to zero, as NumPy does, which turns -0.0 into 0.0."""
    if not isinstance(node, Reduce) or node.reducer != Sum():
        return None
    if node.dtype.kind not in "fc" or node.operands[0].size != node.size:
        return None
    return build.elementwise(np.add, build.reshape(node.operands[0], node.shape), 0)


def groups_of_a_constant(node: Node) -> Node | None:
    """Count the members of groups once, and not for each of many columns."""
    if not isinstance(node, Scatter) or node.reducer.needs_indices:
        return None
    (values, labels), axis = node.operands, node.axis
    is_constant = through_moves(*in_place(values))[0].size == 1
    if not is_constant or values.size < _MANY_COLUMNS * labels.size:
        return None
    shape = (1,) * axis + labels.shape + (1,) * (node.ndim - axis - 1)
    constant = build.take(values, [range(n) for n in shape])
    once = scatter(constant, labels, node.shape[axis], axis, node.reducer, node.dtype)
    return build.broadcast_to(once, node.shape)


def squares(node: Node) -> Node | None:
    """Rewrite ``x ** 2`` as a square, since ``power`` is several times slower."""
    if not isinstance(node, Map) or node.call != _SECOND_POWER:
        return None
    (operand,) = node.operands
    if operand.dtype != node.dtype or node.dtype.kind == "c":
        return None
    return build.elementwise(np.square, operand)


def sum_of_product(node: Node) -> Node | None:
    """Rewrite ``(a * b).sum()`` as a contraction for BLAS, if a factor is broadcast.

    Both factors must have each summed axis: summing one beforehand would move NaN.
    """
    if not isinstance(node, Reduce) or node.reducer != Sum():
        return None
    (product,) = node.operands
    if (
        not isinstance(product, Map)
        or product.call != _MULTIPLY
        or product.dtype != node.dtype
        or node.dtype.char not in "fdFD"
        or all(x.size == product.size for x in product.operands)
    ):
        return None
    labels = product.labels()
    summed = [labels.output[axis] for axis in node.axes]
    if prod(labels.size[x] for x in summed) == 1 or not all(
        x in term or labels.size[x] == 1 for x in summed for term in labels.inputs
    ):
        return None
    output = tuple(x for x in labels.output if x not in summed)
    stated = Contraction(labels.inputs, output, tuple(labels.size.items()), node.dtype)
    operands = [build.cast(x, node.dtype) for x in product.operands]
    return build.contract(stated, operands, operation="sum")

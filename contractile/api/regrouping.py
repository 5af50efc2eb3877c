"""Applies a matrix that is made of products to a block, one factor after another.

``(z @ z.T / n) @ v`` forms every entry of the matrix, as it is written. A solver asks
only for the matrix's action, so there it becomes ``z @ (z.T @ v) / n``.
"""

from __future__ import annotations

import numpy as np

from contractile.api.array import Array, as_array
from contractile.api.contractions.general import einsum
from contractile.dask_interop.inputs import from_node
from contractile.ir import Contract, Map, Node, build
from contractile.ir.calls import Slot

# A product is looked for beneath so many transposes, scalings and sums.
_DEEPEST = 8


def regrouped_product(matrix: Node, block: Array) -> Array | None:
    """Return ``matrix @ block`` regrouped, or None if the matrix has no product."""
    return _regrouped(matrix, block, False, _DEEPEST)


def _regrouped(node: Node, block: Array, turned: bool, depth: int) -> Array | None:
    """Apply a node or, if ``turned``, its transpose. Give None if it has no product.

    Integers are left as they are, since their products may wrap around, and so is half
    precision.
    """
    if not depth or node.ndim != 2 or node.dtype.char not in "fdgFDG":
        return None
    if isinstance(node, Contract):
        return _contracted(node, block, turned)
    if node.is_view and (operand := node.operands[0]).ndim == 2:
        is_transpose = node is build.transpose(operand, [1, 0])
        return _regrouped(operand, block, not turned, depth) if is_transpose else None
    if not (isinstance(node, Map) and _is_linear(node)):
        return None
    terms = {
        x: _regrouped(x, block, turned, depth - 1)
        for x in node.operands
        if x.shape == node.shape
    }
    if all(x is None for x in terms.values()):
        return None

    def applied(operand: Node) -> Array:
        if operand not in terms:
            return _array(operand).reshape(())
        plain = _array(operand).T if turned else _array(operand)
        return plain @ block if (found := terms[operand]) is None else found

    return node.call(list(map(applied, node.operands)))  # type: ignore[no-any-return]


def _is_linear(node: Map) -> bool:
    """Tell whether a map adds, subtracts or negates matrices, or scales one."""
    given = [node.operands[x] if type(x) is Slot else x for x in node.call.arguments]
    sizes = [x.size if isinstance(x, Node) else 1 for x in given]
    function, full = node.call.function, node.size
    if node.call.keywords or min(node.shape) == 1:
        return False
    if any(isinstance(x, Node) and x.dtype.kind not in "fc" for x in given):
        return False
    if function in (np.add, np.subtract, np.negative):
        return set(sizes) == {full}
    if function is np.multiply:
        return sorted(sizes) == [1, full]
    return function is np.divide and sizes == [full, 1]


def _contracted(node: Contract, block: Array, turned: bool) -> Array | None:
    """Make the block one more operand, so that the planner chooses the order."""
    stated = node.contraction
    if stated.component is not None or len(stated.output) != 2:
        return None
    number = {label: n for n, label in enumerate(stated.size)}
    arguments: list[Array | list[int]] = []
    for n, (operand, term) in enumerate(zip(node.operands, stated.inputs, strict=True)):
        factor = _array(operand).astype(node.dtype)
        factor = factor.conj() if n in stated.conjugate else factor
        arguments += [factor, [number[label] for label in term]]
    rows, columns = (number[x] for x in stated.output[:: -1 if turned else 1])
    own = [len(number)] * (block.ndim - 1)
    return einsum(*arguments, block, [columns, *own], [rows, *own])


def _array(node: Node) -> Array:
    return as_array(from_node(node))

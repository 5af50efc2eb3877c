"""Version 2's rewrite of scaled products, to find the work saved under its digests.

That version rewrote ``c * (a @ b)`` as ``(c * a) @ b``, and named accumulators and
scratch arrays by the rewritten nodes. Where ``c`` is a power of two, that changed no
rounding, so today's nodes can use the work. For any other ``c`` it is computed again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import frexp
from numbers import Real

import numpy as np

from contractile.ir import Contract, Map, Node, Slot, in_order, transform

# Version 2 folded scalars of these sizes, into operands this many times smaller than
# their products.
_SMALLEST, _LARGEST = 2.0**-12, 2.0**12
_SMALLER = 4


def with_scalars_folded(roots: Sequence[Node]) -> tuple[Node, ...]:
    """Rewrite the nodes as version 2 did, wherever that changes no value."""
    nodes = in_order(roots)
    if not any(map(_scales_by_a_power_of_two, nodes)):
        return tuple(roots)
    readers = Counter([*roots, *(x for node in nodes for x in node.operands)])

    def rule(old: Node, operands: tuple[Node, ...]) -> Node:
        node = old.with_operands(operands)
        if _scales_by_a_power_of_two(node) and readers[old.operands[0]] == 1:
            return _folded(node)
        return node

    return tuple(transform(roots, rule))


def _scales_by_a_power_of_two(node: Node) -> bool:
    """Tell whether a node scales a real product by a moderate power of two."""
    if not isinstance(node, Map) or len(node.operands) != 1 or node.call.keywords:
        return False
    (product,), function, arguments = (
        node.operands,
        node.call.function,
        node.call.arguments,
    )
    scalars = [x for x in arguments if type(x) is not Slot]
    divides = function is np.divide and type(arguments[0]) is Slot
    return (
        (function is np.multiply or divides)
        and isinstance(product, Contract)
        and product.dtype == node.dtype
        and node.dtype.kind == "f"
        and len(scalars) == 1
        and isinstance(scalars[0], Real)
        and _SMALLEST <= (size := abs(float(scalars[0]))) <= _LARGEST
        and frexp(size)[0] == 0.5
    )


def _folded(node: Node) -> Node:
    """Move a scaled product's scalar to its smallest operand, if version 2 did."""
    (product,) = node.operands
    operands = list(product.operands)
    beneath = [x.operands[0] if x.only_moves_axes else x for x in operands]
    n = min(range(len(operands)), key=lambda n: operands[n].size)
    if (
        _SMALLER * operands[n].size > node.size
        or beneath.count(beneath[n]) > 1
        or operands[n].is_sparse
    ):
        return node
    operands[n] = replace(node, shape=operands[n].shape, operands=(operands[n],))
    return product.with_operands(operands)

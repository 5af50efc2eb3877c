"""The nodes that stand for the arguments of a function while it is differentiated.

Equal nodes are one object, so an argument needs a node of its own: the function may
also use the same array as a constant. No job runs a variable. A value that is computed
from one would leave the program, and its share of the gradient would be lost.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from itertools import count
from typing import NoReturn
from weakref import WeakSet

import numpy as np

from contractile.ir.calls import Call, Slot
from contractile.ir.ops.apply import Apply
from contractile.ir.ops.base import Node
from contractile.ir.ops.map import Map
from contractile.ir.walking import in_order, transform

_VARIABLES: WeakSet[Node] = WeakSet()
_NUMBERS = count()


class NoGradientError(TypeError):
    """An operation on the way from an argument to the result has no gradient rule."""

    def __init__(self, operation: str, remedy: str = "") -> None:
        super().__init__(f"grad: {operation} has no gradient rule{remedy}")


def variable(node: Node) -> Node:
    """Make a new variable that has this node's values."""
    call = Call(traced, (Slot(0), next(_NUMBERS)))
    _VARIABLES.add(made := Map(node.shape, node.dtype, (node,), call))
    return made


def traced(values: np.ndarray, number: int) -> NoReturn:
    """Stand as a variable's function, which only Dask's own scheduler can reach."""
    raise NoGradientError("a computation by Dask")


def varying(roots: Iterable[Node], variables: Container[Node]) -> list[Node]:
    """List, operands first, the nodes that a small change in a variable can change."""
    found: dict[Node, None] = {}
    for node in in_order(roots):
        follows = _holds_floats(node) and any(x in found for x in node.operands)
        if follows or node in variables:
            found[node] = None
    return list(found)


def is_traced(node: Node) -> bool:
    """Tell whether a gradient may have to pass through this node."""
    return bool(_VARIABLES) and node in varying([node], _VARIABLES)


def _holds_floats(node: Node) -> bool:
    results = node.outputs if isinstance(node, Apply) else [node]
    return any(x.dtype.kind in "fc" for x in results)


def without(roots: Sequence[Node], variables: Container[Node]) -> list[Node]:
    """Put back the node that each of these variables stands for."""

    def rule(node: Node, operands: tuple[Node, ...]) -> Node:
        return operands[0] if node in variables else node.with_operands(operands)

    return transform(roots, rule)


def computable(roots: Sequence[Node], operation: str) -> list[Node]:
    """Return these nodes without variables, or raise if they vary with one.

    Booleans and integers do not vary, so a function may branch on them.
    """
    if not _VARIABLES:
        return list(roots)
    if set(roots).intersection(varying(roots, _VARIABLES)):
        raise NoGradientError(
            operation,
            ", since it computes values that depend on an argument of the function. "
            "Keep them lazy, or return them with has_aux=True",
        )
    return without(roots, _VARIABLES)

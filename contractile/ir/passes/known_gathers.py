"""Views at many known positions become gathers, once they have gone down to the loads.

A view is read in pieces of its operand, which suits positions that are few to a piece
or in order. A gather can read single rows, and the planner may shuffle it.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from contractile.ir import build
from contractile.ir.indices import Positions, is_rising
from contractile.ir.ops.base import Node
from contractile.ir.ops.gather import gather
from contractile.ir.ops.load import Load
from contractile.ir.ops.view import View
from contractile.ir.walking import in_order, transform

_SHORT_AXIS_BYTES, _FEW_POSITIONS = 2**20, 64


def as_gathers(roots: Sequence[Node]) -> list[Node]:
    if all(_axis_to_gather(x) is None for x in in_order(roots)):
        return list(roots)
    return transform(roots, _rule)


def _rule(node: Node, operands: tuple[Node, ...]) -> Node:
    axis, node = _axis_to_gather(node), node.with_operands(operands)
    if axis is None or axis != _axis_to_gather(node):
        return node
    assert isinstance(node, View)
    (table,), indices = node.operands, [pick.index for pick in node.picks]
    positions = build.as_array(indices[axis])
    indices[axis] = range(table.shape[axis])
    table = build.take(table, indices)
    return gather(table, build.load(positions), axis, rising=is_rising(positions))


def _axis_to_gather(node: Node) -> int | None:
    """Find an axis of a plain ``take`` that is long, and is better read by a gather."""
    if not (isinstance(node, View) and node.may_hold_data) or node.is_sparse:
        return None
    if node.shape != tuple(len(pick.index) for pick in node.picks):
        return None
    if any(pick.axis not in (None, n) for n, pick in enumerate(node.picks)):
        return None
    (table,) = node.operands
    in_plain_file = isinstance(table, Load) and getattr(table.origin, "streams", False)
    for axis, (_, index) in enumerate(node.picks):
        nbytes = prod(table.shape[axis:]) * table.dtype.itemsize
        if not isinstance(index, Positions) or nbytes <= _SHORT_AXIS_BYTES:
            continue
        if in_plain_file or (
            len(index) > _FEW_POSITIONS and not is_rising(index.indices)
        ):
            return axis
    return None

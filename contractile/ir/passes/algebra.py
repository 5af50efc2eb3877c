"""Rewrites that save a pass over a large array which nothing else reads.

No factor is moved into or out of a sum. ``(a @ b) / 10`` is not ``(a / 10) @ b``, which
rounds whole numbers and may underflow, and a softmax is normalised before it meets a
matrix, since the product of its unnormalised weights may overflow.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from contractile.ir import build
from contractile.ir.calls import Call, Slot
from contractile.ir.ops.base import Node
from contractile.ir.ops.map import Map
from contractile.ir.ops.reduce import Reduce
from contractile.ir.reducers import Max, Sum, SumExp
from contractile.ir.walking import in_order, transform

_EXP = Call(np.exp, (Slot(0),))
_SUBTRACT = Call(np.subtract, (Slot(0), Slot(1)))


def lighten(roots: Sequence[Node]) -> list[Node]:
    """Find the sum of each log-sum-exp in one pass, unless its terms are shared."""
    nodes = in_order(roots)
    if not any(isinstance(x, Map) and x.call == _EXP for x in nodes):
        return list(roots)
    readers = Counter([*roots, *(x for node in nodes for x in node.operands)])

    def rule(old: Node, operands: tuple[Node, ...]) -> Node:
        node = old.with_operands(operands)
        if isinstance(node, Reduce) and readers[old.operands[0]] == 1:
            return running_maximum(node) or node
        return node

    return transform(roots, rule)


def running_maximum(node: Reduce) -> Node | None:
    """Rewrite ``exp(s - s.max()).sum()`` so that it need not wait for the maximum."""
    found = _shifted(node.operands[0])
    if found is None or node.reducer != Sum() or found[1] != node.axes:
        return None
    scores = found[0]
    same = scores.dtype == node.dtype
    return build.reduce(scores, node.axes, SumExp(), node.dtype) if same else None


def _shifted(node: Node) -> tuple[Node, tuple[int, ...]] | None:
    """Return ``s`` and the axes, given ``exp(s - s.max(axes, keepdims=True))``."""
    if not isinstance(node, Map) or node.call != _EXP or node.dtype.char not in "fd":
        return None
    (shifted,) = node.operands
    if not isinstance(shifted, Map) or shifted.call != _SUBTRACT:
        return None
    scores, largest = shifted.operands
    axes = _axes_of_maximum(largest, scores)
    return None if axes is None else (scores, axes)


def _axes_of_maximum(node: Node, of: Node) -> tuple[int, ...] | None:
    """Return the axes if ``node`` is ``of.max(axes, keepdims=True)``, or else None."""
    reduced = node.operands[0] if node.is_view else node
    if not isinstance(reduced, Reduce) or reduced.operands != (of,):
        return None
    shape = tuple(1 if axis in reduced.axes else n for axis, n in enumerate(of.shape))
    lined_up = build.reshape(node, (1,) * (of.ndim - node.ndim) + node.shape)
    matches = reduced.reducer == Max()
    return (
        reduced.axes if matches and lined_up is build.reshape(reduced, shape) else None
    )

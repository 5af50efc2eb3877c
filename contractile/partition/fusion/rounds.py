"""Cuts an unrolled loop between its rounds, where it is narrowest.

A long chain of passes is too deep for fusion to weigh as a whole. Once the small arrays
that one round hands to the next are materialised, each round is fused by itself.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from contractile.ir import Node, in_order

# A pass is a reduction of at least so many points, to a result so many times smaller.
_LEAST_POINTS, _SHRINKING = 2**16, 8
_MOST_BYTES = 2**20
# Fusion weighs a chain of up to so many passes.
_LONGEST_CHAIN = 6


def between_rounds(roots: Sequence[Node]) -> set[Node]:
    """Return the smallest nodes that cut a program into short chains of passes.

    There are none if it has no long chain, or if small nodes do not break that.
    """
    nodes = in_order(roots)
    if _longest_chain(nodes, ()) <= _LONGEST_CHAIN:
        return set()
    handed_on = _handed_on(nodes) - set(roots)
    for nbytes in sorted({x.nbytes for x in handed_on}):
        cuts = {x for x in handed_on if x.nbytes <= nbytes}
        if _longest_chain(nodes, cuts) <= _LONGEST_CHAIN:
            return cuts
    return set()


def _is_pass(node: Node) -> bool:
    return node.reduces and node.points >= max(_LEAST_POINTS, _SHRINKING * node.size)


def _longest_chain(nodes: Sequence[Node], cuts: Collection[Node]) -> int:
    length: dict[Node, int] = {}
    for node in nodes:
        below = (length[x] for x in node.operands if x not in cuts)
        length[node] = max(below, default=0) + _is_pass(node)
    return max(length.values(), default=0)


def _handed_on(nodes: Sequence[Node]) -> set[Node]:
    """Find the small results of passes that a larger node reads, or several nodes."""
    small: set[Node] = set()
    readers: dict[Node, set[Node]] = defaultdict(set)
    for node in nodes:
        if node.is_view:
            continue
        operands = [x.operands[0] if x.is_view else x for x in node.operands]
        for operand in operands:
            readers[operand].add(node)
        follows = _is_pass(node) or not small.isdisjoint(operands)
        if follows and node.nbytes <= _MOST_BYTES and node.has_known_shape:
            small.add(node)
    return {
        node
        for node in small
        if len(readers[node]) > 1
        or any(_is_pass(x) or x.size > node.size for x in readers[node])
    }

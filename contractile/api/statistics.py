"""The small reductions beneath a matrix, which an iteration computes only once."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from contractile.ir import Node, build, in_order, transform


def small_reductions(matrix: Node, room: int) -> dict[int, Node]:
    """Find the uppermost reductions, with their epilogues, that fit in ``room`` bytes.

    Their keys are their places in ``in_order``, which are the same in every process.
    """
    nodes = in_order([matrix])
    largest: dict[Node, int] = {}
    """For each node, the size of the largest of the uppermost reductions beneath it."""
    for node in nodes:
        beneath = (largest[x] for x in node.operands)
        largest[node] = node.size if node.reduces else max(beneath, default=0)
    found, needed = {}, {matrix}
    for place, node in reversed(list(enumerate(nodes))):
        if node not in needed:
            continue
        if 0 < node.size <= largest[node] and node.nbytes <= room and not node.is_view:
            found[place] = node
            room -= node.nbytes
        else:
            needed.update(node.operands)
    return found


def with_values(matrix: Node, values: Mapping[int, np.ndarray]) -> Node:
    """Return the matrix with arrays instead of the nodes at some places."""
    nodes = in_order([matrix])
    loads = {nodes[place]: build.load(array) for place, array in values.items()}

    def rule(node: Node, operands: tuple[Node, ...]) -> Node:
        return loads.get(node) or node.with_operands(operands)

    return transform([matrix], rule)[0]

"""Cuts a program into as few passes over its rows as it allows.

``Fusion`` weighs each result by itself, a few levels deep. That misjudges a program in
which many results share many steps, as a loss and its gradients do. Here every step
that keeps the rows apart is fused, and only sums over the rows end a pass.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

from contractile.ir import Node, in_order
from contractile.ir.formula import formula_of, in_place, through_moves
from contractile.partition.lowering.op_builder import Ends

_FEW_ROWS = 2**12
"""With fewer, whatever is stored between stages is too small to matter."""


def cuts_between_passes(
    roots: Sequence[Node], required: Collection[Node]
) -> set[Node] | None:
    """Return the nodes to materialise, or None if the steps share too little to gain.

    The rows are the longest axis of the largest input.
    """
    ends = Ends(required.__contains__)
    nodes = in_order(roots, ends)
    inputs = [x for x in nodes if x in ends]
    rows = max(max(inputs, key=lambda x: x.nbytes).shape, default=0) if inputs else 0
    if rows < _FEW_ROWS or not all(x.has_known_shape for x in roots):
        return None
    uses = Counter(roots)
    for node in nodes:
        if not node.only_moves_axes:
            uses.update(through_moves(*in_place(x))[0] for x in node.operands)
    reductions = [x for x in nodes if x.reduces and x not in ends]
    by_row = [x for x in reductions if rows in x.shape]
    cuts = set(reductions) - set(by_row)
    over_rows = {x for x in cuts if _has_rows(x.operands, rows)}
    is_shared = len(by_row) > 1 and any(uses[x] > 1 for x in by_row)
    if not (is_shared or _meet_unlike_sums(by_row, over_rows, cuts.union(inputs))):
        return None
    for root in roots:  # A result's own sums need no stage before the result's.
        leaves = formula_of(in_place(root), lambda x: x not in ends)[1]
        sums = [x for x, _ in leaves if x in over_rows]
        if all(uses[x] == 1 and x.size == root.size for x in sums):
            cuts.difference_update(sums)
    return cuts.union(required)


def _meet_unlike_sums(
    steps: Sequence[Node], sums: Collection[Node], ends: Collection[Node]
) -> bool:
    """Tell whether one of the steps lies beneath sums of several shapes.

    Sums of one shape can be the accumulators of one result, and need no cuts for that.
    """
    shapes = {(y, x.shape) for x in sums for y in in_order([x], ends)}
    return any(n > 1 and x in steps for x, n in Counter(y for y, _ in shapes).items())


def _has_rows(nodes: Sequence[Node], rows: int) -> bool:
    return any(rows in x.shape for x in nodes)

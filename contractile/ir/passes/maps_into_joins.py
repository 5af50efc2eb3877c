"""Maps over a join of maps go into its pieces, which are then made in one pass."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from contractile.ir import build
from contractile.ir.ops.base import Node
from contractile.ir.ops.concat import MOST_PIECES, Concat
from contractile.ir.passes.slice_pushdown import push_slices
from contractile.ir.walking import in_order, transform

# A smaller piece would take longer to plan than its passes do.
_LEAST_PIECE = 2**20
# A reduction beside the join is then materialised, so it must be this much smaller.
_SMALL = 16


def into_pieces(roots: Sequence[Node], least: int = _LEAST_PIECE) -> list[Node]:
    """Move maps into a join's pieces, such as files that each have a decoding."""
    nodes = in_order(roots)
    joins = [x for x in nodes if isinstance(x, Concat) and _is_mapped(x, least)]
    if not joins:
        return list(roots)
    readers: dict[Node, list[Node | None]] = defaultdict(list)
    for root in roots:
        readers[root].append(None)
    for node in nodes:
        for operand in node.operands:
            readers[operand].append(node)
    tops = {top: x for x in joins if (top := _top(x, readers)) is not None}

    def rule(node: Node, operands: tuple[Node, ...]) -> Node:
        new = node.with_operands(operands)
        if node not in tops:
            return new
        return build.concat(list(_cut(new, tops[node])), tops[node].axis)

    return push_slices(transform(roots, rule)) if tops else list(roots)


def _is_mapped(join: Concat, least: int) -> bool:
    pieces = join.operands
    return (
        len(pieces) <= MOST_PIECES
        and join.size >= least * len(pieces)
        and all(x.is_elementwise for x in pieces)
    )


def _top(join: Concat, readers: Mapping[Node, Sequence[Node | None]]) -> Node | None:
    """Return the one map through which the rest of the program reads the join.

    There is none if several maps are read, since each would then read the pieces.
    """
    above, tops, waiting = set[Node]([join]), set[Node](), list[Node]([join])
    while waiting:
        node = waiting.pop()
        for reader in readers[node]:
            if (
                reader is None
                or not reader.is_elementwise
                or reader.shape != join.shape
            ):
                tops.add(node)
            elif reader not in above:
                above.add(reader)
                waiting.append(reader)
    if len(tops) != 1 or (top := tops.pop()) is join:
        return None
    beside = [x for node in above - {join} for x in node.operands if x not in above]
    return None if any(_is_costly(x, join.size) for x in beside) else top


def _is_costly(node: Node, size: int) -> bool:
    """Return whether the node holds a large reduction, which a stage could fuse.

    Beneath a piece of a join, that reduction would have to be materialised.
    """
    nodes = in_order([node])
    selected = {x for x in nodes if x.is_view and not x.only_moves_axes}
    return any(x.reduces and x.size * _SMALL > size for x in in_order([node], selected))


def _cut(node: Node, join: Concat) -> Iterator[Node]:
    part = [range(n) for n in node.shape]
    for span in pairwise(join.edges):
        part[join.axis] = range(*span)
        yield build.take(node, part)

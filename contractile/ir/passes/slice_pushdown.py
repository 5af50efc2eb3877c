"""Slices and gathers go down to the loads, so that only what they keep is computed."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from contractile.ir import build
from contractile.ir.indices import Part, as_slice
from contractile.ir.ops.base import Node
from contractile.ir.ops.concat import Concat
from contractile.ir.ops.load import Load
from contractile.ir.walking import in_order

# Parts that add up to so many times the whole must overlap much.
OVERLAPPING = 1.5


def push_slices(roots: Sequence[Node]) -> list[Node]:
    """Push each selection as far towards the loads as is worthwhile.

    A walk down collects the parts that are wanted of each node, and a walk up builds
    them. Afterwards a view either selects or moves axes, but never does both.
    """
    nodes = in_order(roots)
    if not any(x.is_view and not x.only_moves_axes for x in nodes):
        return list(roots)
    wanted: dict[Node, dict[Part, None]] = {node: {} for node in nodes}
    for root in roots:
        wanted[root][root.whole_part] = None
    made: dict[Node, dict[Part, list[tuple[Node, Part]]]] = {}
    for node in reversed(nodes):
        parts = list(wanted[node])
        if parts and not _computes_separately(node, parts):
            parts = [node.whole_part]
        made[node] = {part: node.operand_parts(part) for part in parts}
        for needs in made[node].values():
            for operand, part in needs:
                wanted[operand][part] = None
    new: dict[tuple[Node, Part], Node] = {}
    for node in nodes:
        for part, needs in made[node].items():
            found = node.part_from(part, [new[need] for need in needs])
            new[node, part] = build.separated(found)
        for part in wanted[node].keys() - made[node].keys():
            new[node, part] = _take(new[node, node.whole_part], part, node)
    return [new[root, root.whole_part] for root in roots]


def _computes_separately(node: Node, parts: Sequence[Part]) -> bool:
    """Return whether each part is computed alone, and not taken from the whole."""
    whole = node.whole_part
    if not all(part == whole or node.can_compute_part(part) for part in parts):
        return False
    total = sum(prod(map(len, part)) for part in parts)
    if total > OVERLAPPING * node.size and _is_sliced_join(node, parts):
        return False
    return not total or total <= node.recompute_limit * node.size


def _is_sliced_join(node: Node, parts: Sequence[Part]) -> bool:
    """Tell whether the parts are plain slices of a dense join.

    Overlapping slices of one join, as in a stencil on a padded array, share their
    reads. Joins of slices would each be read alone.
    """
    return (
        isinstance(node, Concat)
        and all(isinstance(index, range) for part in parts for index in part)
        and not node.is_sparse
    )


def _take(whole: Node, part: Part, original: Node) -> Node:
    """Take a part of a rewritten node. A load of a NumPy array is sliced at once."""
    if not (isinstance(original, Load) and isinstance(original.origin, np.ndarray)):
        return build.take(whole, part)
    slices = [as_slice(x) if isinstance(x, range) else slice(None) for x in part]
    index: tuple = (*slices, ...)
    sliced = build.load(original.origin[index])
    gathers = [range(len(x)) if isinstance(x, range) else x for x in part]
    return build.separated(build.take(sliced, gathers))

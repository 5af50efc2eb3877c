"""Slices and gathers go down to the loads, so that only what they keep is computed."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np

from contractile.ir import build
from contractile.ir.build import Index
from contractile.ir.labels import is_sparse, labels_of, resized
from contractile.ir.nodes import (
    Concat,
    Load,
    Map,
    Node,
    Positions,
    Reshape,
    Select,
    View,
)
from contractile.ir.walking import in_order

Part = tuple[Index, ...]

# The parts of a node may add up to so many times the whole. Beyond that it is
# computed once, and kept.
_MOST_FOR_MAPS = 16
_MOST_FOR_LARGE = 6
_MOST_FOR_SMALL = 1.5
_LARGE_BYTES = 2**26
MOST_PIECES = 64
"""Of a join that a rewrite takes apart."""


def push_slices(roots: Sequence[Node]) -> list[Node]:
    """Afterwards a view either selects or moves axes, but never does both."""
    nodes = in_order(roots)
    if not any(isinstance(x, View) and x.selects for x in nodes):
        return list(roots)
    wanted: dict[Node, dict[Part, None]] = {node: {} for node in nodes}
    for root in roots:
        wanted[root][_whole(root)] = None
    made: dict[Node, dict[Part, list[tuple[Node, Part]]]] = {}
    for node in reversed(nodes):
        parts = wanted[node]
        pushed = [x for x in parts if _can_push(node, x)]
        if len(pushed) < len(parts) or not _is_worth_pushing(node, pushed):
            pushed = [_whole(node)] if parts else []
        made[node] = {part: _needs(node, part) for part in pushed}
        for needs in made[node].values():
            for operand, part in needs:
                wanted[operand][part] = None
    new: dict[tuple[Node, Part], Node] = {}
    for node in nodes:
        for part, needs in made[node].items():
            found = _part(node, part, [new[need] for need in needs])
            new[node, part] = build.separated(found)
        for part in wanted[node].keys() - made[node].keys():
            new[node, part] = build.take(new[node, _whole(node)], part)
    return [new[root, _whole(root)] for root in roots]


def _whole(node: Node) -> Part:
    return tuple(map(range, node.shape))


def _can_push(node: Node, part: Part) -> bool:
    if isinstance(node, Load | View | Reshape) or part == _whole(node):
        return True
    if isinstance(node, Concat):
        if isinstance(index := part[node.axis], range):
            return index.step > 0
        changes = int(np.count_nonzero(np.diff(_owners(node, index))))
        return changes < min(MOST_PIECES, len(node.operands))
    labels = labels_of(node)
    fixed = set(labels.whole)
    for operand, term in zip(node.operands, labels.inputs, strict=True):
        fixed.update(term if is_sparse(operand) else ())
    pairs = zip(labels.output, part, strict=True)
    return all(x not in fixed or index == range(labels.size[x]) for x, index in pairs)


def _is_worth_pushing(node: Node, parts: Sequence[Part]) -> bool:
    if isinstance(node, Load | View | Reshape | Select):
        return True
    most = _MOST_FOR_LARGE if node.nbytes > _LARGE_BYTES else _MOST_FOR_SMALL
    most = _MOST_FOR_MAPS if isinstance(node, Map | Concat) else most
    return sum(prod(map(len, part)) for part in parts) <= most * node.size


def _needs(node: Node, part: Part) -> list[tuple[Node, Part]]:
    """The parts of its operands from which a part of a node is made."""
    if isinstance(node, Load | Reshape | Select):
        return [(x, _whole(x)) for x in node.operands]
    if isinstance(node, View):
        indices = (
            index if axis is None else build.compose(index, part[axis])
            for axis, index in node.picks
        )
        return [(node.operands[0], tuple(map(_once, indices)))]
    if isinstance(node, Concat):
        return _pieces(node, part)
    labels = labels_of(node)
    index = {x: range(length) for x, length in labels.size.items()}
    chosen = index | dict(zip(labels.output, part, strict=True))
    return [
        (operand, tuple(chosen[x] for x in term))
        for operand, term in zip(node.operands, labels.inputs, strict=True)
    ]


def _once(index: Index) -> Index:
    """A gather of one position again and again is a broadcast."""
    if isinstance(index, range) or np.ptp(index.indices):
        return index
    return build.as_index(index.indices[:1])


def _pieces(node: Concat, part: Part) -> list[tuple[Node, Part]]:
    axis, index, marks = node.axis, part[node.axis], _marks(node)
    runs: list[tuple[int, Any]] = []
    if isinstance(index, range):
        for n, edges in enumerate(pairwise(marks)):
            first, last = (len(range(index.start, x, index.step)) for x in edges)
            if x := index[first:last]:
                runs.append((n, range(x.start - marks[n], x.stop - marks[n], x.step)))
    else:
        owners = _owners(node, index)
        changes = (np.flatnonzero(np.diff(owners)) + 1).tolist()
        for first, last in pairwise([0, *changes, len(index)]):
            n = int(owners[first])
            runs.append((n, index.indices[first:last] - marks[n]))
    return [
        (node.operands[n], (*part[:axis], build.as_index(local), *part[axis + 1 :]))
        for n, local in runs
    ]


def _marks(node: Concat) -> list[int]:
    return list(accumulate((x.shape[node.axis] for x in node.operands), initial=0))


def _owners(node: Concat, index: Positions) -> np.ndarray:
    """The piece that each position lies in."""
    return np.searchsorted(_marks(node), index.indices, "right") - 1


def _part(node: Node, part: Part, operands: Sequence[Node]) -> Node:
    shape = tuple(map(len, part))
    if isinstance(node, View):
        return build.move(operands[0], [pick.axis for pick in node.picks], shape)
    if isinstance(node, Concat):
        return build.concat(operands, node.axis)
    if part == _whole(node):
        return build.with_operands(node, operands)
    if isinstance(node, Load) and isinstance(node.origin, np.ndarray):
        index: tuple = (*map(_as_slice, part), ...)
        sliced = node.origin[index]
        rest = [range(len(x)) if isinstance(x, range) else x for x in part]
        return build.take(build.load(sliced), rest)
    if isinstance(node, Load | Reshape):
        return build.take(build.with_operands(node, operands), part)
    labels = labels_of(node)
    size = {**labels.size, **dict(zip(labels.output, shape, strict=True))}
    return resized(node, operands, size)


def _as_slice(index: Index) -> slice:
    if not isinstance(index, range):
        return slice(None)
    stop = index[-1] + (1 if index.step > 0 else -1)
    return slice(index.start, stop if stop >= 0 else None, index.step)

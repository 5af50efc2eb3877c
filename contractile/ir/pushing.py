"""Slices and gathers go down to the loads, so that only what they keep is computed."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import prod

import numpy as np

from contractile.ir import build
from contractile.ir.build import Index
from contractile.ir.labels import is_sparse, labels_of, resized
from contractile.ir.nodes import Concat, Load, Map, Node, Reshape, Select, View
from contractile.ir.walking import in_order

Part = tuple[Index, ...]

# The parts of a node may add up to so many times the whole. Beyond that it is
# computed once, and kept.
_MOST_FOR_MAPS = 16
_MOST_FOR_LARGE = 6
_MOST_FOR_SMALL = 1.5
_LARGE_BYTES = 2**26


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
        return isinstance(index := part[node.axis], range) and index.step > 0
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
        return [(node.operands[0], tuple(indices))]
    if isinstance(node, Concat):
        return _pieces(node, part)
    labels = labels_of(node)
    index = {x: range(length) for x, length in labels.size.items()}
    chosen = index | dict(zip(labels.output, part, strict=True))
    return [
        (operand, tuple(chosen[x] for x in term))
        for operand, term in zip(node.operands, labels.inputs, strict=True)
    ]


def _pieces(node: Concat, part: Part) -> list[tuple[Node, Part]]:
    axis, index = node.axis, part[node.axis]
    assert isinstance(index, range)
    starts = accumulate((x.shape[axis] for x in node.operands), initial=0)
    pieces = []
    for operand, start in zip(node.operands, starts, strict=False):
        first, last = (
            len(range(index.start, edge, index.step))
            for edge in (start, start + operand.shape[axis])
        )
        if inside := index[first:last]:
            local = range(inside.start - start, inside.stop - start, inside.step)
            own = (*part[:axis], build.as_index(local), *part[axis + 1 :])
            pieces.append((operand, own))
    return pieces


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

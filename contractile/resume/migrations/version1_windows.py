"""Version 1 computed a small part of a product from the matching parts of operands."""

from __future__ import annotations

from math import prod

import numpy as np

from contractile.ir import Contract, Load, Node, Pick, View, build
from contractile.worker.arrays import index_of


def windowed(node: Node) -> Node | None:
    """Restate a part of a product as a view of a smaller one, as version 1 did."""
    whole = node.operands[0] if isinstance(node, View) else None
    if not isinstance(node, View) or not isinstance(whole, Contract):
        return None
    stated, spans, picks = whole.contraction, {}, []
    for label, (axis, index) in zip(stated.output, node.picks, strict=True):
        if not isinstance(index, range):
            return None
        low, high = sorted((index[0], index[-1]))
        spans[label] = range(low, high + 1)
        picks.append(Pick(axis, range(index.start - low, index.stop - low, index.step)))
    box = {label: range(length) for label, length in stated.sizes} | spans
    if (
        2 * prod(map(len, spans.values())) > whole.size
        or (stated.component is not None and len(box[stated.component]) < 3)
        or any(x.is_sparse for x in whole.operands)
    ):
        return None
    pairs = zip(whole.operands, stated.inputs, strict=True)
    operands = [_part(operand, [box[x] for x in term]) for operand, term in pairs]
    small = whole.resized(operands, {x: len(span) for x, span in box.items()})
    return build.view(small, picks, node.shape)


def _part(node: Node, spans: list[range]) -> Node:
    """Take a part of an operand. A part of an array in memory is its own load."""
    part = build.take(node, spans)
    load = part.operands[0] if isinstance(part, View) else None
    if not isinstance(load, Load) or not isinstance(load.origin, np.ndarray):
        return part
    assert isinstance(part, View)
    index = [x for _, x in part.picks if isinstance(x, range) and x.step == 1]
    if len(index) < load.ndim:
        return part
    array = load.origin[index_of(tuple((x.start, x.stop) for x in index))]
    return build.move(build.load(array), [x for x, _ in part.picks], part.shape)

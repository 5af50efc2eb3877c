"""Moves reshapes and joins out from between a large intermediate and its consumers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from contractile.contraction import Label, Shape
from contractile.ir import build
from contractile.ir.labels import Labels
from contractile.ir.ops.base import Node
from contractile.ir.ops.concat import MOST_PIECES, Concat
from contractile.ir.ops.load import Load
from contractile.ir.ops.reshape import Reshape
from contractile.ir.ops.view import View
from contractile.ir.walking import Recursion, in_order, unwind

# Smaller intermediates may as well be materialised.
_LARGE_BYTES = 2**20

Factors = tuple[Shape, ...]
"""For each axis of an array, the lengths of the axes that it becomes."""


def groups(before: Shape, after: Shape) -> Iterator[tuple[range, range]]:
    """Yield the shortest runs of axes that a reshape turns into each other."""
    old = new = 0
    while old < len(before) or new < len(after):
        first = old, new
        if before[old : old + 1] == (1,) or new == len(after):
            old += 1
        elif after[new] == 1:
            new += 1
        else:
            old, new = old + 1, new + 1
            while (a := prod(before[:old])) != (b := prod(after[:new])):
                old, new = old + (a < b), new + (a > b)
        yield range(first[0], old), range(first[1], new)


def untangle(roots: Sequence[Node], large: int = _LARGE_BYTES) -> list[Node]:
    """Move splits of axes down to the loads, and merges and joins up to the roots."""
    nodes = in_order(roots)
    if not any(isinstance(x, Reshape | Concat) for x in nodes):
        return list(roots)
    untangling = _Untangling(large)
    new: dict[Node, Node] = {}
    for node in nodes:
        changed = node.with_operands([new[x] for x in node.operands])
        new[node] = unwind(untangling.settled(changed))
    return [new[root] for root in roots]


class _Untangling:
    def __init__(self, large: int) -> None:
        self._large = large
        self._heavy: dict[Node, bool] = {}
        self._split: dict[tuple[Node, Factors], Node] = {}

    def settled(self, node: Node) -> Recursion[Node]:
        """Rewrite one node whose operands have already been rewritten."""
        if isinstance(node, Reshape):
            return (yield self._reshaped(node))
        if not (node.has_labels or node.is_view) or not node.has_known_shape:
            return node
        for position, operand in enumerate(node.operands):
            if isinstance(operand, Reshape | Concat) and (
                self._is_heavy(operand) or self._repeats_a_piece(operand)
            ):
                lift = self._merge if isinstance(operand, Reshape) else self._join
                if (lifted := (yield lift(node, position))) is not None:
                    return lifted
        return node

    def _is_heavy(self, node: Node) -> bool:
        """Return whether reading the node would materialise a large reduction."""
        for x in in_order([node], self._heavy):
            if x not in self._heavy:
                made = x.reduces or any(self._heavy[each] for each in x.operands)
                self._heavy[x] = made and x.nbytes >= self._large
        return self._heavy[node]

    def _repeats_a_piece(self, node: Node) -> bool:
        """Return whether a join has a large piece twice, and so would read it twice."""
        large = [x for x in node.operands if x.nbytes >= self._large]
        return len(set(large)) < len(large)

    def _reshaped(self, node: Reshape) -> Recursion[Node]:
        (operand,) = node.operands
        factors: list[tuple[int, ...]] = [(length,) for length in operand.shape]
        for old, new in groups(operand.shape, node.shape):
            if len(old) == 1 and len(new) > 1:
                factors[old[0]] = node.shape[new[0] : new[-1] + 1]
        if self._is_heavy(operand):
            operand = yield self._splitting(operand, tuple(factors))
        return _reshape(operand, node.shape)

    def _splitting(self, node: Node, factors: Factors) -> Recursion[Node]:
        """Split a node's axes by splitting those of its operands."""
        shape = sum(factors, ())
        if shape == node.shape:
            return node
        if (node, factors) not in self._split:
            found = None
            # Beneath a transpose, a split reads its operand in the order of storage.
            moved = build.separated(node)
            if isinstance(moved, View) and moved.only_moves_axes:
                found = yield self._split_view(moved, factors)
            elif node.has_labels:
                output = node.labels().output
                split = dict(zip(output, factors, strict=True))
                found = yield self._split_labels(node, split)
            self._split[node, factors] = found or _reshape(node, shape)
        return self._split[node, factors]

    def _split_view(self, node: View, factors: Factors) -> Recursion[Node]:
        starts = list(accumulate(map(len, factors), initial=0))
        axes = [pick.axis for pick in node.picks]
        below = tuple((1,) if axis is None else factors[axis] for axis in axes)
        places: list[int | None] = []
        for axis in axes:
            places += [None] if axis is None else range(*starts[axis : axis + 2])
        operand = yield self._splitting(node.operands[0], below)
        return build.move(operand, places, sum(factors, ()))

    def _split_labels(
        self, node: Node, split: dict[Label, Shape]
    ) -> Recursion[Node | None]:
        labels = node.labels()
        split = {x: lengths for x, lengths in split.items() if len(lengths) > 1}
        if split.keys() & set(labels.whole) or any(x.is_sparse for x in node.operands):
            return None
        factors = {x: (length,) for x, length in labels.size.items()} | split
        operands = []
        for operand, term in zip(node.operands, labels.inputs, strict=True):
            own = yield self._splitting(operand, tuple(factors[x] for x in term))
            operands.append(own)
        return node.split(operands, factors)

    def _merge(self, node: Node, position: int) -> Recursion[Node | None]:
        """Compute the node before its operand's axes are merged, then reshape it."""
        merged = node.operands[position]
        before = merged.operands[0].shape
        factors: list[tuple[int, ...]] = [(length,) for length in merged.shape]
        for old, new in groups(before, merged.shape):
            if len(old) > 1 and len(new) > 1:
                return None
            if len(old) > 1:
                factors[new[0]] = before[old[0] : old[-1] + 1]
        if isinstance(node, View) and node.only_moves_axes:
            own: list[tuple[int, ...]] = [(length,) for length in node.shape]
            for pick, lengths in zip(node.picks, factors, strict=True):
                if pick.axis is not None:
                    own[pick.axis] = lengths
            found = yield self._split_view(node, tuple(own))
        elif node.has_labels:
            term = node.labels().inputs[position]
            found = yield self._split_labels(
                node, dict(zip(term, factors, strict=True))
            )
        else:
            return None
        return found and build.reshape(found, node.shape)

    def _join(self, node: Node, position: int) -> Recursion[Node | None]:
        """Compute the node on each piece of a joined operand, then combine those."""
        joined = node.operands[position]
        assert isinstance(joined, Concat)
        if len(joined.operands) > MOST_PIECES:
            return None
        if isinstance(node, View):
            return _moved_pieces(node, joined)
        labels = node.labels()
        label = labels.inputs[position][joined.axis]
        pair = node.combining_ufunc()
        if (
            label in labels.whole
            or any(x.is_sparse for x in node.operands)
            or (label not in labels.output and pair is None)
        ):
            return None
        pieces = []
        for span in pairwise(joined.edges):
            pieces.append((yield self.settled(_between(node, labels, label, *span))))
        if label in labels.output:
            return build.concat(pieces, labels.output.index(label))
        assert pair is not None
        return reduce(lambda a, b: build.elementwise(pair, a, b), pieces)


def _reshape(node: Node, shape: Shape) -> Node:
    """Reshape a node. An array in memory is reshaped at once if that copies nothing."""
    array = node.origin if isinstance(node, Load) else None
    if isinstance(array, np.ndarray) and array.flags.c_contiguous:
        return build.load(array.reshape(shape))
    return build.reshape(node, shape)


def _between(node: Node, labels: Labels, label: Label, start: int, stop: int) -> Node:
    operands = []
    for operand, term in zip(node.operands, labels.inputs, strict=True):
        operands.append(_cut(operand, [x == label for x in term], start, stop))
    return node.resized(operands, {**labels.size, label: stop - start})


def _cut(node: Node, along: Sequence[bool], start: int, stop: int) -> Node:
    if isinstance(node, Concat) and along[node.axis] and sum(along) == 1:
        for piece, at in zip(node.operands, node.edges, strict=False):
            if (at, at + piece.shape[node.axis]) == (start, stop):
                return piece
    pairs = zip(along, node.shape, strict=True)
    return build.take(
        node, [range(start, stop) if cut else range(n) for cut, n in pairs]
    )


def _moved_pieces(node: View, joined: Concat) -> Node | None:
    places = [pick.axis for pick in node.picks]
    axis = places[joined.axis]
    if node.selects or axis is None or places.count(axis) > 1:
        return None
    pieces = [
        build.move(
            x,
            places,
            (*node.shape[:axis], x.shape[joined.axis], *node.shape[axis + 1 :]),
        )
        for x in joined.operands
    ]
    return build.concat(pieces, axis)

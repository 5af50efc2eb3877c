"""Reshapes and joins move out from between a large intermediate and its readers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from contractile.contraction import Label, Shape
from contractile.ir import build
from contractile.ir.labels import Labels, is_moving, is_sparse, labels_of, resized
from contractile.ir.nodes import (
    Concat,
    Contract,
    Load,
    Map,
    Node,
    Reduce,
    Reshape,
    View,
)
from contractile.ir.passes.slice_pushdown import MOST_PIECES
from contractile.ir.walking import Recursion, in_order, unwind

# Smaller intermediates may as well be kept.
_LARGE_BYTES = 2**20
_PAIRS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
_PAIRS_WITHOUT_NAN = {"min": np.fmin, "max": np.fmax}

Factors = tuple[Shape, ...]
"""For each axis of an array, the lengths of the axes that it becomes."""


def groups(before: Shape, after: Shape) -> Iterator[tuple[range, range]]:
    """The shortest runs of axes that a reshape turns into each other."""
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
    """Splits of axes go down to the loads. Merges and joins go up to the results."""
    nodes = in_order(roots)
    if not any(isinstance(x, Reshape | Concat) for x in nodes):
        return list(roots)
    untangling = _Untangling(large)
    new: dict[Node, Node] = {}
    for node in nodes:
        changed = build.with_operands(node, [new[x] for x in node.operands])
        new[node] = unwind(untangling.settled(changed))
    return [new[root] for root in roots]


class _Untangling:
    def __init__(self, large: int) -> None:
        self._large = large
        self._heavy: dict[Node, bool] = {}
        self._split: dict[tuple[Node, Factors], Node] = {}

    def settled(self, node: Node) -> Recursion[Node]:
        if isinstance(node, Reshape):
            return (yield self._reshaped(node))
        if isinstance(node, Load | Concat) or not node.operands:
            return node
        for position, operand in enumerate(node.operands):
            if isinstance(operand, Reshape | Concat) and self._is_heavy(operand):
                lift = self._merge if isinstance(operand, Reshape) else self._join
                if (lifted := (yield lift(node, position))) is not None:
                    return lifted
        return node

    def _is_heavy(self, node: Node) -> bool:
        """Whether reading it would need a large product or reduction to be kept."""
        for x in in_order([node], self._heavy):
            if x not in self._heavy:
                made = isinstance(x, Contract | Reduce)
                made = made or any(self._heavy[each] for each in x.operands)
                self._heavy[x] = made and x.nbytes >= self._large
        return self._heavy[node]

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
        """The node with its axes split, by splitting those of its operands."""
        shape = sum(factors, ())
        if shape == node.shape:
            return node
        if (node, factors) not in self._split:
            found = None
            if isinstance(node, View) and is_moving(node):
                found = yield self._split_view(node, factors)
            elif isinstance(node, Map | Contract | Reduce):
                output = labels_of(node).output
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
        labels = labels_of(node)
        split = {x: lengths for x, lengths in split.items() if len(lengths) > 1}
        if split.keys() & set(labels.whole) or any(map(is_sparse, node.operands)):
            return None
        factors = {x: (length,) for x, length in labels.size.items()} | split
        shape = sum((factors[x] for x in labels.output), ())
        operands = []
        for operand, term in zip(node.operands, labels.inputs, strict=True):
            own = yield self._splitting(operand, tuple(factors[x] for x in term))
            if isinstance(node, Map):  # Its operands line up at their last axes.
                ours = labels.output[len(labels.output) - len(term) :]
                lengths = (
                    factors[x] if x == y else (1,) * len(factors[y])
                    for x, y in zip(term, ours, strict=True)
                )
                own = build.reshape(own, sum(lengths, ()))
            operands.append(own)
        if isinstance(node, Contract):
            return _split_contraction(node, operands, factors)
        if not isinstance(node, Reduce):
            return replace(node, shape=shape, operands=tuple(operands))
        owners = [n for n, x in enumerate(labels.inputs[0]) for _ in factors[x]]
        axes = tuple(n for n, owner in enumerate(owners) if owner in node.axes)
        return replace(node, shape=shape, operands=tuple(operands), axes=axes)

    def _merge(self, node: Node, position: int) -> Recursion[Node | None]:
        """The node over the axes as they were before an operand merged them."""
        merged = node.operands[position]
        before = merged.operands[0].shape
        factors: list[tuple[int, ...]] = [(length,) for length in merged.shape]
        for old, new in groups(before, merged.shape):
            if len(old) > 1 and len(new) > 1:
                return None
            if len(old) > 1:
                factors[new[0]] = before[old[0] : old[-1] + 1]
        if isinstance(node, View) and is_moving(node):
            own: list[tuple[int, ...]] = [(length,) for length in node.shape]
            for pick, lengths in zip(node.picks, factors, strict=True):
                if pick.axis is not None:
                    own[pick.axis] = lengths
            found = yield self._split_view(node, tuple(own))
        elif isinstance(node, Map | Contract | Reduce):
            term = labels_of(node).inputs[position]
            found = yield self._split_labels(
                node, dict(zip(term, factors, strict=True))
            )
        else:
            return None
        return found and build.reshape(found, node.shape)

    def _join(self, node: Node, position: int) -> Recursion[Node | None]:
        """The node over each piece of a joined operand, and then those together."""
        joined = node.operands[position]
        assert isinstance(joined, Concat)
        if len(joined.operands) > MOST_PIECES:
            return None
        if isinstance(node, View):
            return _moved_pieces(node, joined)
        if not isinstance(node, Map | Contract | Reduce):
            return None
        labels = labels_of(node)
        label = labels.inputs[position][joined.axis]
        pair = _pair(node)
        if (
            label in labels.whole
            or any(map(is_sparse, node.operands))
            or (label not in labels.output and pair is None)
        ):
            return None
        lengths = (x.shape[joined.axis] for x in joined.operands)
        pieces = []
        for span in pairwise(accumulate(lengths, initial=0)):
            pieces.append((yield self.settled(_between(node, labels, label, *span))))
        if label in labels.output:
            return build.concat(pieces, labels.output.index(label))
        assert pair is not None
        return reduce(lambda a, b: build.elementwise(pair, a, b), pieces)


def _reshape(node: Node, shape: Shape) -> Node:
    """An array in memory is reshaped itself, if that takes no copy."""
    array = node.origin if isinstance(node, Load) else None
    if isinstance(array, np.ndarray) and array.flags.c_contiguous:
        return build.load(array.reshape(shape))
    return build.reshape(node, shape)


def _split_contraction(
    node: Contract, operands: Sequence[Node], factors: dict[Label, Shape]
) -> Node:
    names = {
        x: tuple(f"{x}.{n}" for n in range(len(lengths))) if len(lengths) > 1 else (x,)
        for x, lengths in factors.items()
    }
    stated = node.contraction
    split = replace(
        stated,
        inputs=tuple(sum((names[x] for x in term), ()) for term in stated.inputs),
        output=sum((names[x] for x in stated.output), ()),
        sizes=tuple(
            pair for x in factors for pair in zip(names[x], factors[x], strict=True)
        ),
        unroll=stated.unroll and names[stated.unroll][0],
        batch_limit=None,
    )
    return build.contract(split, operands, node.paths, node.operation)


def _pair(node: Node) -> np.ufunc | None:
    """What combines a reduction's results over two pieces, with no more rounding."""
    if node.dtype == np.float16:
        return None
    if isinstance(node, Reduce):
        if node.reducer.name == "prod" and node.dtype.kind in "fc":
            return None  # One piece's product may overflow where the whole does not.
        pairs = _PAIRS_WITHOUT_NAN if node.reducer.skip_nan else _PAIRS
        return pairs.get(node.reducer.name)
    return np.add


def _between(node: Node, labels: Labels, label: Label, start: int, stop: int) -> Node:
    operands = []
    for operand, term in zip(node.operands, labels.inputs, strict=True):
        operands.append(_cut(operand, [x == label for x in term], start, stop))
    return resized(node, operands, {**labels.size, label: stop - start})


def _cut(node: Node, along: Sequence[bool], start: int, stop: int) -> Node:
    if isinstance(node, Concat) and along[node.axis] and sum(along) == 1:
        starts = accumulate((x.shape[node.axis] for x in node.operands), initial=0)
        for piece, at in zip(node.operands, starts, strict=False):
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

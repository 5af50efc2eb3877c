"""The node for slices, gathers at known positions, transposes and diagonals."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf, prod
from typing import Any

import numpy as np

from contractile.contraction import Shape
from contractile.ir.indices import (
    Index,
    Part,
    Pick,
    Positions,
    as_array,
    as_index,
    compose,
    index_text,
)
from contractile.ir.ops.base import Describe, Node
from contractile.ir.ops.load import Load


@dataclass(frozen=True, eq=False, repr=False)
class View(Node):
    """An operand, indexed. Along an axis that no pick names, the values repeat."""

    picks: tuple[Pick, ...]
    """One for each axis of the operand."""

    is_view = True
    recompute_limit = inf

    def facts(self) -> Hashable:
        return self.picks

    def digest_facts(self, describe: Describe) -> Any:
        return "view", [(axis, _index_digest(index)) for axis, index in self.picks]

    def evaluate(self, *operands: np.ndarray) -> Any:
        index = tuple(
            as_array(pick.index).reshape(
                [-1 if axis == pick.axis else 1 for axis in range(self.ndim)]
            )
            for pick in self.picks
        )
        return np.broadcast_to(operands[0][index], self.shape)

    def text(self, operands: Sequence[str]) -> str:
        text = f"view {operands[0]}"
        if self.selects:
            text += f"[{', '.join(index_text(pick.index) for pick in self.picks)}]"
        places = [pick.axis for pick in self.picks]
        return text if places == list(range(self.ndim)) else f"{text} to axes {places}"

    @cached_property
    def selects(self) -> bool:
        """Whether it takes some axis of its operand other than whole and in order."""
        pairs = zip(self.picks, self.operands[0].shape, strict=True)
        return any(pick.index != range(length) for pick, length in pairs)

    @property
    def only_moves_axes(self) -> bool:
        return not self.selects

    @property
    def is_virtual_source(self) -> bool:
        return self.selects

    @property
    def is_one_to_one(self) -> bool:
        """Whether it neither repeats its operand along an axis nor takes a diagonal."""
        places = [pick.axis for pick in self.picks if pick.axis is not None]
        picked = prod(len(pick.index) for pick in self.picks)
        return self.size == picked and len(set(places)) == len(places)

    @cached_property
    def is_sparse(self) -> bool:
        (operand,) = self.operands
        is_possible = operand.is_sparse and self.is_one_to_one
        return is_possible and (operand.ndim == 2 or not self.selects)

    @property
    def may_hold_data(self) -> bool:
        return any(isinstance(pick.index, Positions) for pick in self.picks)

    def _rebuilt(self, operands: tuple[Node, ...]) -> Node:
        return separated(view(operands[0], self.picks, self.shape))

    def can_compute_part(self, part: Part) -> bool:
        return True

    def operand_parts(self, part: Part) -> list[tuple[Node, Part]]:
        indices = (
            index if axis is None else compose(index, part[axis])
            for axis, index in self.picks
        )
        if self.is_sparse:  # A broadcast would make it dense.
            return [(self.operands[0], tuple(indices))]
        return [(self.operands[0], tuple(map(_without_repeats, indices)))]

    def part_from(self, part: Part, operands: Sequence[Node]) -> Node:
        places = [pick.axis for pick in self.picks]
        return move(operands[0], places, tuple(map(len, part)))


def _index_digest(index: Index) -> Any:
    if isinstance(index, range):
        return index.start, index.step, len(index)
    return index.digest


def _without_repeats(index: Index) -> Index:
    """Shorten a gather that repeats one position to that one, which then broadcasts."""
    if isinstance(index, range) or np.ptp(index.indices):
        return index
    return as_index(index.indices[:1])


def view(node: Node, picks: Sequence[Pick], shape: Shape) -> Node:
    """Make a view in its simplest form. A view of a view becomes one view."""
    if not prod(shape):
        empty = np.empty(shape, node.dtype)
        return Load(empty.shape, node.dtype, (), empty)
    if isinstance(node, View):
        picks = [
            inner
            if inner.axis is None
            else Pick(
                picks[inner.axis].axis, compose(inner.index, picks[inner.axis][1])
            )
            for inner in node.picks
        ]
        node = node.operands[0]
    plain = tuple(
        Pick(axis if len(index) > 1 else None, as_index(index))
        if isinstance(index, range)
        else Pick(axis, index)
        for axis, index in picks
    )
    if shape == node.shape and all(
        pick.index == range(length) and (length == 1 or pick.axis == axis)
        for axis, (pick, length) in enumerate(zip(plain, shape, strict=True))
    ):
        return node
    return View(tuple(shape), node.dtype, (node,), plain)


def take(node: Node, indices: Sequence[Index]) -> Node:
    """Select with one index for each axis. No axis is dropped."""
    picks = [Pick(axis, index) for axis, index in enumerate(indices)]
    return view(node, picks, tuple(map(len, indices)))


def move(node: Node, places: Sequence[int | None], shape: Shape) -> Node:
    """Move each axis to its place in ``shape``. One of length 1 needs no place."""
    if node.size and shape == node.shape and list(places) == list(range(node.ndim)):
        return node
    pairs = zip(places, node.shape, strict=True)
    return view(node, [Pick(place, range(length)) for place, length in pairs], shape)


def transpose(node: Node, axes: Sequence[int]) -> Node:
    if list(axes) == list(range(node.ndim)):
        return node
    places = [axes.index(axis) for axis in range(node.ndim)]
    return move(node, places, tuple(node.shape[axis] for axis in axes))


def broadcast_to(node: Node, shape: Shape) -> Node:
    return move(node, range(len(shape) - node.ndim, len(shape)), shape)


def separated(node: Node) -> Node:
    """Turn a view that both selects and moves axes into a move of a ``take``."""
    if not (isinstance(node, View) and node.selects):
        return node
    taken = take(node.operands[0], [pick.index for pick in node.picks])
    if taken is node:
        return node
    picks = tuple(Pick(axis, range(len(index))) for axis, index in node.picks)
    return View(node.shape, node.dtype, (taken,), picks)

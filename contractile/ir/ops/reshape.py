"""The node that merges or splits axes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np

from contractile.contraction import Shape
from contractile.ir.indices import (
    Part,
)
from contractile.ir.ops.base import Describe, Node
from contractile.ir.ops.view import move, take, view


@dataclass(frozen=True, eq=False, repr=False)
class Reshape(Node):
    """An operand's values in C order, with another shape."""

    is_virtual_source = True
    may_hold_data = False
    recompute_limit = inf

    def facts(self) -> Hashable:
        return None

    def digest_facts(self, describe: Describe) -> Any:
        return "reshape"

    def evaluate(self, *operands: np.ndarray) -> Any:
        return operands[0].reshape(self.shape)

    def text(self, operands: Sequence[str]) -> str:
        return f"reshape {operands[0]}"

    def _rebuilt(self, operands: tuple[Node, ...]) -> Node:
        return reshape(operands[0], self.shape)

    def can_compute_part(self, part: Part) -> bool:
        return True

    def part_from(self, part: Part, operands: Sequence[Node]) -> Node:
        whole = self.with_operands(operands)
        return whole if part == self.whole_part else take(whole, part)


def reshape(node: Node, shape: Shape) -> Node:
    """Make a reshape, or a view if only axes of length 1 come or go."""
    if isinstance(node, Reshape):
        node = node.operands[0]
    if not node.size:
        return view(node, (), shape)
    if [n for n in shape if n > 1] != [n for n in node.shape if n > 1]:
        return Reshape(tuple(shape), node.dtype, (node,))
    places = iter(axis for axis, length in enumerate(shape) if length > 1)
    return move(node, [next(places) if n > 1 else None for n in node.shape], shape)

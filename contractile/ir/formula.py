"""Several maps as one straight run of elementwise operations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from contractile.ir.calls import Call, Slot
from contractile.ir.ops.base import Node
from contractile.ir.ops.map import Map
from contractile.ir.ops.view import View
from contractile.ir.walking import Recursion, unwind

Places = tuple[int | None, ...]
"""For each axis of an array, the axis of the iteration space that it lies along, or
None if its length is 1."""
Placed = tuple[Node, Places]


class Operation(NamedTuple):
    call: Call
    """Its slots number the formula's inputs first, and then its operations."""
    dtype: np.dtype


@dataclass(frozen=True)
class Formula:
    """Elementwise operations in order. The value is the last one's, or the input's."""

    inputs: tuple[np.dtype, ...]
    operations: tuple[Operation, ...] = ()

    @property
    def dtype(self) -> np.dtype:
        return self.operations[-1].dtype if self.operations else self.inputs[0]

    @cached_property
    def _hash(self) -> int:
        return hash((self.inputs, self.operations))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        """Leave out the cached hash, which is not portable."""
        return shared_formula, (self.inputs, self.operations)


@lru_cache(4096)
def shared_formula(
    inputs: tuple[np.dtype, ...], operations: tuple[Operation, ...]
) -> Formula:
    """Return one object for equal formulas, so that caches compare them quickly."""
    return Formula(inputs, operations)


def in_place(node: Node) -> Placed:
    """Place a node in the iteration space of its own axes."""
    return node, tuple(
        [n if length > 1 else None for n, length in enumerate(node.shape)]
    )


def through_moves(node: Node, places: Places) -> Placed:
    """Return the node beneath any views that only move axes, and its places."""
    while isinstance(node, View) and not node.selects:
        places = tuple([x if x is None else places[x] for x, _ in node.picks])
        node = node.operands[0]
    return node, places


def operands_of(node: Map, places: Places) -> list[Placed]:
    """Place a map's operands, looking through views that only move axes."""
    found = []
    for operand in node.operands:
        pairs = zip(places[node.ndim - operand.ndim :], operand.shape, strict=True)
        found.append(
            through_moves(operand, tuple([x if n > 1 else None for x, n in pairs]))
        )
    return found


def formula_of(
    top: Placed, inlined: Callable[[Node], bool]
) -> tuple[Formula, list[Placed]]:
    """Return the formula of a node and the ``inlined`` maps below, and its inputs."""
    walk = _Walk(inlined, [], [], {})
    unwind(walk.visit(through_moves(*top)))
    leaves, steps = walk.leaves, walk.steps
    operations = []
    for node, given in steps:
        slots = [Slot(~n if n < 0 else len(leaves) + n) for n in given]
        arguments = (slots[x] if type(x) is Slot else x for x in node.call.arguments)
        call = replace(node.call, arguments=tuple(arguments))
        operations.append(Operation(call, node.dtype))
    return shared_formula(tuple(x.dtype for x, _ in leaves), tuple(operations)), leaves


class _Walk(NamedTuple):
    """The maps of a formula and its inputs, as far as they have been found."""

    inlined: Callable[[Node], bool]
    leaves: list[Placed]
    steps: list[tuple[Map, list[int]]]
    slots: dict[Placed, int]

    def visit(self, placed: Placed) -> Recursion[int]:
        """Return a node's slot. Inputs are -1, -2, ... until all are counted."""
        if placed not in self.slots:
            node, places = placed
            if isinstance(node, Map) and self.inlined(node):
                given = []
                for operand in operands_of(node, places):
                    given.append((yield self.visit(operand)))
                self.slots[placed] = len(self.steps)
                self.steps.append((node, given))
            else:
                self.leaves.append(placed)
                self.slots[placed] = -len(self.leaves)
        return self.slots[placed]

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
"""For each axis of an array, the axis of a larger box that it lies along; None if
its length is 1."""
Placed = tuple[Node, Places]


class Operation(NamedTuple):
    call: Call
    """Its slots number the formula's inputs first, and then its operations."""
    dtype: np.dtype


@dataclass(frozen=True)
class Formula:
    """The last operation gives its value; if there is none, the only input does."""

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
        return _shared, (self.inputs, self.operations)  # A hash is a process's own.


@lru_cache(4096)
def _shared(inputs: tuple[np.dtype, ...], operations: tuple[Operation, ...]) -> Formula:
    """Equal formulas are one, so that caches need not compare their parts."""
    return Formula(inputs, operations)


def in_place(node: Node) -> Placed:
    return node, tuple(
        [n if length > 1 else None for n, length in enumerate(node.shape)]
    )


def through_moves(node: Node, places: Places) -> Placed:
    """What lies beneath the views that only move axes."""
    while isinstance(node, View) and not node.selects:
        places = tuple([x if x is None else places[x] for x, _ in node.picks])
        node = node.operands[0]
    return node, places


def operands_of(node: Map, places: Places) -> list[Placed]:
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
    """The formula for a node, through the maps that are ``inlined``, and its inputs."""
    leaves: list[Placed] = []
    steps: list[tuple[Map, list[int]]] = []
    known: dict[Placed, int] = {}

    def visit(placed: Placed) -> Recursion[int]:
        """Inputs are -1, -2, ... until it is known how many there are."""
        if placed not in known:
            node, places = placed
            if isinstance(node, Map) and inlined(node):
                given = []
                for operand in operands_of(node, places):
                    given.append((yield visit(operand)))
                known[placed] = len(steps)
                steps.append((node, given))
            else:
                leaves.append(placed)
                known[placed] = -len(leaves)
        return known[placed]

    unwind(visit(through_moves(*top)))
    operations = []
    for node, given in steps:
        slots = [Slot(~n if n < 0 else len(leaves) + n) for n in given]
        arguments = (slots[x] if type(x) is Slot else x for x in node.call.arguments)
        call = replace(node.call, arguments=tuple(arguments))
        operations.append(Operation(call, node.dtype))
    return _shared(tuple(x.dtype for x, _ in leaves), tuple(operations)), leaves

"""Find the nodes that are elementwise functions of one sparse array."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from contractile.ir.calls import Call, Slot
from contractile.ir.formula import Placed, in_place, operands_of
from contractile.ir.ops.base import Node
from contractile.ir.ops.concat import Concat
from contractile.ir.ops.gather import Gather
from contractile.ir.ops.map import Map
from contractile.ir.ops.view import View
from contractile.ir.walking import in_order

_PRODUCTS = (np.multiply, np.logical_and, np.bitwise_and)
_QUOTIENTS = (np.divide, np.floor_divide)


class Pattern(NamedTuple):
    """Says that a node is a function of a sparse array, and of scalars and vectors."""

    base: Placed
    """The sparse array, and where its axes lie among the node's."""
    absent: np.ndarray | None
    """The node's value at the absent entries, or None if it varies."""

    @property
    def is_zero(self) -> bool:
        return _is_zero(self.absent)


class Patterns:
    """Works out and remembers the patterns of nodes."""

    def __init__(self) -> None:
        self._known: dict[Node, Pattern | None] = {}

    def of(self, node: Node) -> Pattern | None:
        for each in () if node in self._known else in_order([node], self._known):
            if each not in self._known:
                self._known[each] = self._pattern(each)
        return self._known[node]

    def is_sparse(self, node: Node) -> bool:
        """Tell whether the node is zero wherever its sparse array has no entry."""
        pattern = self.of(node)
        return pattern is not None and pattern.is_zero

    def is_matrix(self, node: Node) -> bool:
        """Tell whether it is sparse, and its sparse array has two axes."""
        pattern = self.of(node)
        return pattern is not None and pattern.is_zero and pattern.base[0].ndim == 2

    def _pattern(self, node: Node) -> Pattern | None:
        if isinstance(node, Map):
            return self._of_map(node)
        if isinstance(node, View) and not node.selects:
            below = self._known[node.operands[0]]
            if below is None or not node.is_one_to_one:
                return None
            base, places = below.base
            moved = tuple(None if x is None else node.picks[x].axis for x in places)
            return below._replace(base=(base, moved))
        if isinstance(node, View | Concat):
            parts = all(x.ndim == 2 and self.is_matrix(x) for x in node.operands)
            if node.ndim != 2 or not parts:
                return None
        elif isinstance(node, Gather):
            (table, indices), lookup = node.operands, node.lookup
            is_take = (table.ndim, indices.ndim, node.ndim) == (2, 1, 2)
            if not (is_take and self.is_matrix(table)) or lookup.shared:
                return None
        elif node.operands or not node.is_sparse:
            return None
        return Pattern(in_place(node), np.zeros(1, node.dtype))

    def _of_map(self, node: Map) -> Pattern | None:
        placed = [self._within(node, x) for x in node.operands]
        found = [x for x in placed if x is not None]
        if not (found and node.call.is_stateless and node.call.known_name):
            return None
        base = max(found, key=lambda x: x.is_zero).base
        leaves = operands_of(node, in_place(node)[1])
        values = []
        for pattern, (_, places) in zip(placed, leaves, strict=True):
            if pattern is not None and pattern.base == base:
                values.append(pattern.absent)
            elif len(set(places) - {None}) > 1:
                return None
            else:
                values.append(None)
        return Pattern(base, _at_absent(node.call, values, node.dtype))

    def _within(self, node: Map, operand: Node) -> Pattern | None:
        """Return an operand's pattern along a map's axes, unless it is broadcast."""
        pattern, shift = self._known[operand], node.ndim - operand.ndim
        if pattern is None or operand.size != node.size or pattern.base[0].ndim != 2:
            return None
        base, places = pattern.base
        moved = tuple(None if x is None else x + shift for x in places)
        return pattern._replace(base=(base, moved))


def zeroing_slots(call: Call) -> list[Slot]:
    """List the operands whose absent entries stay zero, even where they meet NaN."""
    if call.function in _PRODUCTS:
        return [x for x in call.arguments if type(x) is Slot]
    first = call.arguments[:1] if call.function in _QUOTIENTS else ()
    return [x for x in first if type(x) is Slot]


def _at_absent(
    call: Call, values: list[np.ndarray | None], dtype: np.dtype
) -> np.ndarray | None:
    """Return a call's value for these operands, of which None stands for any."""
    given = [values[x] if type(x) is Slot else x for x in call.arguments]
    if any(_is_zero(values[n]) for n in zeroing_slots(call)):
        by_absent = type(call.arguments[-1]) is Slot and _is_zero(given[-1])
        if not (call.function in _QUOTIENTS and by_absent):
            return np.zeros(1, dtype)
    if call.function is np.where:
        chosen = given[1:] if given[0] is None else [given[1 if given[0] else 2]]
        if all(map(_is_zero, chosen)):
            return np.zeros(1, dtype)
    if any(x is None for x in values):
        return None
    with np.errstate(all="ignore"):
        try:
            return np.asarray(call(values))
        except (ValueError, ArithmeticError):  # The matrix may have no absent entry.
            return None


def _is_zero(value: Any) -> bool:
    return value is not None and not np.any(value)

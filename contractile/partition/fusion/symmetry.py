"""Finds results that equal their own transpose, so that only half is computed."""

from __future__ import annotations

from collections.abc import Container, Hashable

import numpy as np

from contractile.ir import Contract, Map, Node, Recursion, in_order, unwind
from contractile.ir.formula import in_place, through_moves

_COMMUTING = (np.add, np.multiply)
_MOST_VISITS = 2000


def mirrored_axes(root: Node, ends: Container[Node]) -> list[tuple[int, int]]:
    """Find pairs of axes whose exchange, all together, leaves the root as it is.

    Only a symmetry that comes from a product of an array with itself is looked for.
    """
    long = [length for length in root.shape if length > 1]
    if len(set(long)) == len(long) or not any(
        _is_square(x) for x in in_order([root], ends) if x not in ends
    ):
        return []
    forms = _Forms(ends)
    places = in_place(root)[1]
    try:
        plain = unwind(forms.of(root, places))
        for pairs in forms.exchanges:
            swap: dict[int | None, int] = dict([*pairs, *((y, x) for x, y in pairs)])
            swapped = tuple(swap.get(x, x) for x in places)
            if len(swap) == 2 * len(pairs) and unwind(forms.of(root, swapped)) == plain:
                return pairs
    except OverflowError:
        pass
    return []


def _is_square(node: Node) -> bool:
    if not isinstance(node, Contract) or node.contraction.component is not None:
        return False
    beneath = {through_moves(*in_place(x))[0] for x in node.operands}
    return len(node.operands) == 2 and len(beneath) == 1


class _Forms:
    """Numbers expressions so that equal ones get equal numbers. An axis of the root
    is an integer, and a reduced label a pair of its node and its name."""

    def __init__(self, ends: Container[Node]) -> None:
        self._ends = ends
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[Hashable, int] = {}
        self.exchanges: list[list[tuple[int, int]]] = []

    def of(self, node: Node, places: tuple) -> Recursion[int]:
        node, places = through_moves(node, places)
        if (node, places) not in self._known:
            if len(self._known) > _MOST_VISITS:
                raise OverflowError
            form = places if node in self._ends else (yield self._form(node, places))
            number = self._numbers.setdefault((node, form), len(self._numbers))
            self._known[node, places] = number
        return self._known[node, places]

    def _form(self, node: Node, places: tuple) -> Recursion[Hashable]:
        labels = node.labels()
        place = {x: (node, x) if n > 1 else None for x, n in labels.size.items()}
        place |= dict(zip(labels.output, places, strict=True))
        given: list[tuple] = [tuple(place[x] for x in term) for term in labels.inputs]
        numbers = []
        for operand, theirs in zip(node.operands, given, strict=True):
            numbers.append((yield self.of(operand, theirs)))
        if _is_square(node):
            self._note(*map(through_moves, node.operands, given))
            numbers.sort()
        elif isinstance(node, Map) and node.call.function in _COMMUTING:
            numbers.sort()
        return tuple(numbers), tuple(place[x] for x in labels.whole)

    def _note(self, left: tuple[Node, tuple], right: tuple[Node, tuple]) -> None:
        pairs = [(x, y) for x, y in zip(left[1], right[1], strict=True) if x != y]
        free = all(isinstance(x, int) for pair in pairs for x in pair)
        if pairs and free and len(self.exchanges) < 4:
            self.exchanges.append(pairs)

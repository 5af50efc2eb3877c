"""Finds the maxima that a program subtracts only to keep an exponential in range.

A softmax or a log-sum-exp has the same value whatever is subtracted, so the gradient
through its maximum is exactly zero. Leaving it out saves the search for the maximum's
place, and the rounding errors of terms that cancel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from contractile.ir import Map, Node, Reduce, Slot, View
from contractile.ir.formula import Places, in_place
from contractile.ir.reducers import Max, Sum


class _Response(NamedTuple):
    """How a node changes when an array ``c`` is added to the maximum."""

    multiple: int
    is_factor: bool
    """Whether the node is multiplied by ``exp(multiple * c)``. Otherwise
    ``multiple * c`` is added to it."""
    places: Places
    """For each axis of ``c``, the node's axis, counted from the end."""


# For each function: whether its operands change by a factor, their signs in the
# result, and whether the result changes by a factor.
_FUNCTIONS = {
    np.add: (False, (1, 1), False),
    np.subtract: (False, (1, -1), False),
    np.negative: (False, (-1,), False),
    np.exp: (False, (1,), True),
    np.log: (True, (1,), False),
    np.multiply: (True, (1, 1), True),
    np.divide: (True, (1, -1), True),
}


def cancelling_shifts(order: Sequence[Node]) -> set[Node]:
    """Return the maxima among these nodes on which the last node does not depend."""
    maxima = [
        n for n, x in enumerate(order) if isinstance(x, Reduce) and x.reducer == Max()
    ]
    last_use = {x: n for n, node in enumerate(order) for x in node.operands}
    return {order[n] for n in maxima if _cancels(order, n, last_use)}


def _cancels(order: Sequence[Node], start: int, last_use: dict[Node, int]) -> bool:
    top = order[start]
    places = tuple(x if x is None else x - top.ndim for x in in_place(top)[1])
    changed = {top: _Response(1, False, places)}
    position, end = start, last_use.get(top, start)
    while position < end:
        node = order[position := position + 1]
        if not any(x in changed for x in node.operands):
            continue
        if (response := _response(node, changed)) is None:
            return False
        if response.multiple:
            changed[node] = response
            end = max(end, last_use.get(node, position))
    return order[-1] not in changed


def _response(node: Node, changed: dict[Node, _Response]) -> _Response | None:
    """Return a node's response from its operands', or None if it has another form."""
    if isinstance(node, Map):
        return _of_map(node, changed)
    given = changed.get(node.operands[0])
    moved: list[int | None]
    if given and isinstance(node, View) and not node.selects:
        moved = [pick.axis for pick in node.picks]
    elif (
        given and isinstance(node, Reduce) and node.reducer == Sum() and given.is_factor
    ):
        kept = [n for n in range(node.operands[0].ndim) if n not in node.axes]
        axes = range(node.operands[0].ndim)
        moved = [kept.index(n) if n in kept else None for n in axes]
    else:
        return None
    places = []
    for place in given.places:
        if place is not None and (new := moved[place]) is None:
            return None  # Terms with different factors are summed.
        places.append(None if place is None or new is None else new - node.ndim)
    return given._replace(places=tuple(places))


def _of_map(node: Map, changed: dict[Node, _Response]) -> _Response | None:
    if node.call.function not in _FUNCTIONS:
        return None
    takes_factors, signs, gives_factor = _FUNCTIONS[node.call.function]
    terms = [
        (sign, changed[node.operands[x]])
        for sign, x in zip(signs, node.call.arguments, strict=True)
        if type(x) is Slot and node.operands[x] in changed
    ]
    places = terms[0][1].places
    if any(x.is_factor != takes_factors or x.places != places for _, x in terms):
        return None
    return _Response(sum(sign * x.multiple for sign, x in terms), gives_factor, places)

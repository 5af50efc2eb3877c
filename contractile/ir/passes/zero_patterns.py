"""Recognises arrays that are zero but for some diagonals, or but for one-hot entries.

Both come from comparing labels with a range of integers, as ``eye`` and ``diag`` do.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from contractile.ir import build
from contractile.ir.calls import Call, Slot
from contractile.ir.formula import Placed, in_place, operands_of, through_moves
from contractile.ir.indices import Pick
from contractile.ir.ops.base import Node
from contractile.ir.ops.gather import Gather, gather
from contractile.ir.ops.load import Load
from contractile.ir.ops.map import Map
from contractile.ir.ops.view import View

EQUAL = Call(np.equal, (Slot(0), Slot(1)))
_MOST_DIAGONALS, _DEEPEST = 16, 32
_KEEPING_NAN = (np.add, np.subtract, np.multiply, np.divide, np.negative)


class OneHot(NamedTuple):
    """An array that is 1 where ``labels == first + index``, along its hot axis."""

    labels: Placed
    first: int


def one_hot(placed: Placed, hot: int) -> OneHot | None:
    """Recognise a one-hot array, whose hot axis lies at this place."""
    node, places = through_moves(*placed)
    while isinstance(node, Map) and node.call.is_cast:
        ((node, places),) = operands_of(node, places)
    if isinstance(node, Gather):
        return _gathered_one_hot(node, places, hot)
    if not isinstance(node, Map) or node.call != EQUAL or len(node.operands) != 2:
        return None
    operands = operands_of(node, places)
    for labels, counted in operands, operands[::-1]:
        if (
            _axes(counted) == [hot]
            and hot not in labels[1]
            and labels[0].dtype.kind in "iu"
            and (first := _first_of_range(counted[0])) is not None
        ):
            return OneHot(labels, first)
    return None


def _gathered_one_hot(
    node: Gather, places: tuple[int | None, ...], hot: int
) -> OneHot | None:
    """Recognise ``eye[indices]``. The gather stays, and still checks its indices."""
    (table, indices), lookup = node.operands, node.lookup
    if table.ndim != 2 or lookup.shared:
        return None
    own = lookup.table[1 - lookup.axis]
    if own is None or places[own] != hot or places.count(hot) > 1:
        return None
    if (found := one_hot(in_place(table), 1 - lookup.axis)) is None:
        return None
    length = table.shape[lookup.axis]
    labels, theirs = found.labels
    labels = build.move(labels, [x if x is None else 0 for x in theirs], (length,))
    at = tuple(x if x is None else places[x] for x in lookup.indices)
    return OneHot((gather(labels, indices, 0, lookup.named_axis), at), found.first)


def _axes(placed: Placed) -> list[int]:
    return [place for place in placed[1] if place is not None]


def _first_of_range(node: Node) -> int | None:
    """Return the first value of an array with one long axis, if it counts up by 1."""
    if isinstance(node, View):
        (operand,), indices = node.operands, [x.index for x in node.picks]
        long = [x for x, n in zip(indices, operand.shape, strict=True) if n > 1]
        if len(long) != 1 or not isinstance(index := long[0], range):
            return None
        is_run = index.step == 1 and len(index) == node.size
        first = _first_of_range(operand) if is_run else None
        return None if first is None else first + index.start
    if not isinstance(node, Load) or node.dtype.kind not in "iu":
        return None
    if not isinstance(node.origin, np.ndarray):
        return getattr(node.origin, "counts_from", None)
    values = node.origin.reshape(-1)
    first = int(values[0])
    if int(values[-1]) - first != node.size - 1:
        return None
    return first if (values[1:] > values[:-1]).all() else None


class Band(NamedTuple):
    """A matrix that is zero except where ``column - row`` is among the ``offsets``."""

    offsets: frozenset[int]
    factors: frozenset[Placed] = frozenset()
    """Vectors and scalars that multiply its zeros, which are NaN where one of those is
    not finite."""


class Bands:
    """Finds the bands in one matrix, whose rows lie at place 0 and columns at 1."""

    def __init__(self) -> None:
        self._known: dict[Placed, Band | None] = {}

    def of(self, placed: Placed, depth: int = 0) -> Band | None:
        if placed not in self._known:
            band = self._find(placed, depth) if depth < _DEEPEST else None
            fits = band is not None and len(band.offsets) <= _MOST_DIAGONALS
            self._known[placed] = band if fits else None
        return self._known[placed]

    def diagonal(self, placed: Placed, rows: range, columns: range) -> Node:
        """Return a diagonal, in which only its own values are computed."""
        node, places = placed
        if isinstance(node, Map) and self._known.get(placed):
            given = (self.diagonal(x, rows, columns) for x in operands_of(node, places))
            return Map((len(rows),), node.dtype, tuple(given), node.call)
        picks = [
            Pick(None, range(1)) if place is None else Pick(0, (rows, columns)[place])
            for place in places
        ]
        return build.separated(build.view(node, picks, (len(rows),)))

    def _find(self, placed: Placed, depth: int) -> Band | None:
        node, places = placed
        if not isinstance(node, Map) or sorted(_axes(placed)) != [0, 1]:
            return None
        call, operands = node.call, operands_of(node, places)
        if call == EQUAL and (mask := one_hot(placed, 1)) and _axes(mask.labels) == [0]:
            first = _first_of_range(mask.labels[0])
            return None if first is None else Band(frozenset([first - mask.first]))
        if call.function is np.where and len(call.arguments) == 3:
            condition, _, otherwise = call.arguments
            if type(condition) is Slot and type(otherwise) is not Slot:
                band = self.of(operands[condition], depth + 1)
                return band if band and not band.factors and otherwise == 0 else None
        bands = [self.of(x, depth + 1) for x in operands]
        found = [band for band in bands if band]
        factors = frozenset(x for band in found for x in band.factors)
        if len(found) < len(bands):
            other = operands[bands.index(None)]
            if not found or call.function is not np.multiply or len(_axes(other)) > 1:
                return None
            factors |= {other} if other[0].dtype.kind in "fc" else set()
        keeps_nan = call.is_cast or call.function in _KEEPING_NAN
        if factors and not (keeps_nan and _holds_all_of(node)):
            return None
        offsets = frozenset(x for band in found for x in band.offsets)
        return Band(offsets, factors) if _keeps_zero(node) else None


def _holds_all_of(node: Map) -> bool:
    """Tell whether no operand of a map loses its NaN or its range by a cast."""
    return all(np.can_cast(x.dtype, node.dtype) for x in node.operands)


def _keeps_zero(node: Map) -> bool:
    if not node.call.is_stateless:
        return False
    with np.errstate(all="ignore"):
        return not node.call([np.zeros(1, x.dtype) for x in node.operands]).any()

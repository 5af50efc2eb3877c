"""Writing into part of an array, as a join of the new values with the rest."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from contractile.dask_interop.operands import load_range
from contractile.ir import Concat, Node, Pick, View, build

_MOST_PARTS, _NESTED_PARTS = 48, 8


def assigned(base: Node, picks: Sequence[Pick], values: Node) -> Node:
    """Build ``base`` with ``values`` in the place of the view that ``picks`` describe.

    The picks are ranges, and the view holds no element of the base twice.
    """
    places: list[int | None] = [None] * values.ndim
    for axis, pick in enumerate(picks):
        if pick.axis is not None:
            places[pick.axis] = axis
    ranges = [pick.index for pick in picks if isinstance(pick.index, range)]
    values = build.move(values, places, tuple(map(len, ranges)))
    signs = [1 if index.step > 0 else -1 for index in ranges]
    pairs = list(zip(ranges, signs, strict=True))
    values = build.take(values, [range(len(x))[::sign] for x, sign in pairs])
    return _replaced(base, [x[::sign] for x, sign in pairs], values, 0)


def viewed(base: Node, window: View) -> Node:
    """Apply a view's picks to ``base``, using only the parts of a join that it covers.

    A loop that updates one row after another then gives a flat program, where each
    row would otherwise depend on all the writes before it.
    """
    picks = list(window.picks)
    while isinstance(base, Concat):
        axis, index = picks[base.axis]
        assert isinstance(index, range)
        start, stop = min(index[0], index[-1]), max(index[0], index[-1]) + 1
        first, *others = _parts(base, base.axis, start, stop)
        if others:
            break
        local = range(index.start - start, index.stop - start, index.step)
        picks[base.axis], base = Pick(axis, local), first
    return build.view(base, picks, window.shape)


def _replaced(base: Node, ranges: Sequence[range], values: Node, axis: int) -> Node:
    """Put ``values`` into ``base`` at ascending ``ranges``, one for each axis.

    The ranges before ``axis`` cover their whole axes.
    """
    if axis == base.ndim:
        return values
    index = ranges[axis]
    start, stop = index[0], index[-1] + 1
    span = build.concat(_parts(base, axis, start, stop), axis)
    old = _along(span, axis, range(0, stop - start, index.step))
    new = _replaced(old, ranges, values, axis + 1)
    if len(index) < stop - start:
        new = _interleaved(span, new, axis, index.step)
    before = _parts(base, axis, 0, start)
    after = _parts(base, axis, stop, base.shape[axis])
    return _joined([*before, new, *after], axis)


def _interleaved(span: Node, values: Node, axis: int, step: int) -> Node:
    """Put ``values`` at every ``step``-th place of ``span``, its ends included."""
    before, after = span.shape[:axis], span.shape[axis + 1 :]
    count, length = values.shape[axis], span.shape[axis]
    repeated = build.reshape(values, (*before, count, 1, *after))
    repeated = build.broadcast_to(repeated, (*before, count, step, *after))
    repeated = build.reshape(repeated, (*before, count * step, *after))
    places = build.reshape(load_range(0, length), (length, *[1] * len(after)))
    skipped = build.elementwise(np.remainder, places, step)
    return build.elementwise(
        np.where, skipped, span, _along(repeated, axis, range(length))
    )


def _parts(node: Node, axis: int, start: int, stop: int) -> list[Node]:
    """Return a range of an axis as a list of nodes, reusing the pieces of a join."""
    if not (isinstance(node, Concat) and node.axis == axis):
        return [_along(node, axis, range(start, stop))] if start < stop else []
    parts, offset = [], 0
    for piece in node.operands:
        length = piece.shape[axis]
        first, last = max(0, start - offset), min(length, stop - offset)
        if last - first == length:
            parts.append(piece)
        elif first < last:
            parts += _parts(piece, axis, first, last)
        offset += length
    return parts


def _joined(parts: list[Node], axis: int) -> Node:
    """Concatenate parts. If there are many, nest the shortest run in an inner join.

    Joins then form a shallow tree, so a write costs little however many came before.
    """
    while len(parts) > _MOST_PARTS:
        ends = list(accumulate((x.shape[axis] for x in parts), initial=0))
        lengths = [b - a for a, b in zip(ends, ends[_NESTED_PARTS:], strict=False)]
        first = lengths.index(min(lengths))
        run = slice(first, first + _NESTED_PARTS)
        parts[run] = [build.concat(parts[run], axis)]
    return build.concat(parts, axis)


def _along(node: Node, axis: int, index: range) -> Node:
    return build.take(
        node, [index if n == axis else range(x) for n, x in enumerate(node.shape)]
    )

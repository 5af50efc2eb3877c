"""A slice at one end of a sort becomes a top k, which never holds the whole axis."""

from __future__ import annotations

import numpy as np

from contractile.ir import build
from contractile.ir.along_axis.sorts import argsort, sort
from contractile.ir.indices import Pick, as_array
from contractile.ir.ops.apply import Apply
from contractile.ir.ops.base import Node
from contractile.ir.ops.view import View
from contractile.ir.reducers import ArgTopK, TopK

# A top k is the faster way to at most this part of an axis.
_PARTS = 8


def top_of_sort(node: Node) -> Node | None:
    """Rewrite a view of the first or the last few values of a sort or an argsort."""
    if not (isinstance(node, View) and isinstance(ordered := node.operands[0], Apply)):
        return None
    if ordered.call.function is not sort and ordered.call.function is not argsort:
        return None
    (rows,), (*others, (place, index)) = ordered.operands, node.picks
    length, axis = rows.shape[-1], rows.ndim - 1
    if rows.dtype.kind == "c" or len(index) * _PARTS > length:
        return None
    ranks = as_array(index)
    from_start, from_end = int(ranks.max()) + 1, length - int(ranks.min())
    if min(from_start, from_end) * _PARTS > length:
        return None
    kind = ArgTopK if ordered.call.function is argsort else TopK
    if from_start <= from_end:
        top = build.reduce(rows, [axis], kind(-from_start), node.dtype)
    else:
        backwards = range(length - 1, -1, -1)
        index = build.compose(backwards, index)
        if kind is TopK:
            top = build.reduce(rows, [axis], kind(from_end), node.dtype)
        else:
            # Of equal values a stable sort ends with the last, but a top k takes the
            # first.
            rows = build.take(rows, [*map(range, rows.shape[:-1]), backwards])
            top = build.reduce(rows, [axis], kind(from_end), node.dtype)
            top = build.elementwise(np.subtract, length - 1, top)
    return build.view(top, [*others, Pick(place, index)], node.shape)

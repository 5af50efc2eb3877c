"""The gradient rule of gathers."""

from __future__ import annotations

from math import prod

import numpy as np

from contractile.api.gradients.backward import Cotangent, rule
from contractile.api.gradients.views import positions_along, unmoved, with_mask
from contractile.dask_interop.operands import load_range
from contractile.ir import Gather, Node, build
from contractile.ir.ops.gather import gather
from contractile.ir.ops.scatter import scatter
from contractile.ir.reducers import Sum

_FEW_INDICES = 16
"""Up to so many indices for each row of a table, each is compared with every position.
That keeps the rows apart, so that the gradient is fused with what follows."""


@rule(Gather)
@with_mask
def _gather(node: Gather, cotangent: Cotangent, position: int) -> Node:
    """Add each value of the cotangent to the place in the table that it came from."""
    lookup, (table, indices) = node.lookup, node.operands
    length = table.shape[lookup.axis]
    # This lookup counts negative indices from the end, and refuses those out of range.
    indices = gather(load_range(0, length), indices, 0, lookup.named_axis)
    indexed = [n for n in lookup.indices if n is not None]
    own = [n for n in range(node.ndim) if n not in indexed]
    shared = [n for n in indexed if n in lookup.table]
    shape = tuple(1 if n in own else size for n, size in enumerate(node.shape))
    indices = build.move(indices, lookup.indices, shape)
    if shared and indices.size <= _FEW_INDICES * prod(shape[n] for n in shared):
        places = [
            node.ndim if n == lookup.axis else x for n, x in enumerate(lookup.table)
        ]
        return unmoved(_one_hot(cotangent.node, indices, length), places, table.shape)
    totals = _scattered(cotangent.node, indices, length, shared, own)
    axes = [*shared, None, *own]
    places = [
        len(shared) if n == lookup.axis else None if x is None else axes.index(x)
        for n, x in enumerate(lookup.table)
    ]
    return unmoved(totals, places, table.shape)


def _one_hot(values: Node, indices: Node, length: int) -> Node:
    """Add a last axis, which has each value at its index, and zero elsewhere."""
    values, indices = (build.reshape(x, (*x.shape, 1)) for x in (values, indices))
    chosen = build.elementwise(np.equal, indices, load_range(0, length))
    return Cotangent(values, chosen).node


def _scattered(
    values: Node, indices: Node, length: int, shared: list[int], own: list[int]
) -> Node:
    """Sum values by index, into the shared axes, the indexed one and the own."""
    stride = length
    for axis in reversed(shared):  # Each row of the table gets groups of its own.
        offsets = positions_along(axis, indices.shape)
        offsets = build.elementwise(np.multiply, offsets, stride)
        indices = build.elementwise(np.add, indices, offsets)
        stride *= indices.shape[axis]
    rest = tuple(values.shape[n] for n in own)
    order = [*(n for n in range(values.ndim) if n not in own), *own]
    rows = build.reshape(build.transpose(values, order), (indices.size, *rest))
    labels = build.reshape(indices, (indices.size,))
    totals = scatter(rows, labels, stride, 0, Sum(), values.dtype)
    return build.reshape(totals, (*(values.shape[n] for n in shared), length, *rest))

"""Makes a join an op of its stage, where its pieces would each read the same file.

A join is usually a virtual source, which reads one piece after another. As an op along
a short axis, as in ``np.column_stack([x[:, 0], x[:, 1] ** 2])``, its pieces are values
of the stage, and share their reads.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from contractile.ir import Concat, Node, build, in_order, transform
from contractile.ir.ops.apply import Output, apply, costs
from contractile.kernels import Backend
from contractile.partition.lowering.virtual_inputs import layout_of
from contractile.partition.request import Layout

# The joined axis, which no slice may cut, has at most so many bytes.
_MOST_AXIS_BYTES, _MOST_PIECES = 2**13, 32
# Reading a smaller array again takes less time than planning another op.
_LEAST_BYTES = 2**22
_MOST_PASSES = 1.5


def with_fused_joins(
    roots: Sequence[Node], layouts: Mapping[Node, Layout], backend: Backend
) -> list[Node]:
    """Fuse the joins that gain by it. Beneath a virtual source a join stays virtual."""
    beneath, chosen = set[Node](), set[Node]()
    for node in reversed(in_order(roots)):
        is_free = isinstance(node, Concat) and node not in beneath
        if is_free and _reads_again(node, layouts.get, backend):  # type: ignore[arg-type]
            chosen.add(node)
        elif node.is_virtual_source or (node in beneath and not node.reduces):
            beneath.update(node.operands)

    def rule(old: Node, operands: tuple[Node, ...]) -> Node:
        if isinstance(old, Concat) and old in chosen:
            return _as_op(old, operands)
        return old.with_operands(operands)

    return transform(roots, rule) if chosen else list(roots)


def _reads_again(
    node: Concat, known: Callable[[Node], Layout | None], backend: Backend
) -> bool:
    """Tell whether a short join of maps and slices takes several passes over a file."""
    is_short = node.shape[node.axis] * node.dtype.itemsize <= _MOST_AXIS_BYTES
    if not is_short or len(node.operands) > _MOST_PIECES:
        return False
    nodes = in_order(node.operands)
    if any(x.is_sparse or (x.operands and not _only_indexes_or_maps(x)) for x in nodes):
        return False
    once = sum(x.nbytes for x in nodes if (y := known(x)) and y.home == "stored")
    return (
        once >= _LEAST_BYTES
        and layout_of(node, known, backend).spread * node.nbytes > _MOST_PASSES * once
    )


def _only_indexes_or_maps(node: Node) -> bool:
    return node.is_view or node.is_elementwise


def _as_op(node: Concat, pieces: Sequence[Node]) -> Node:
    order = sorted(range(node.ndim), key=lambda n: n == node.axis)
    given = [build.transpose(x, order) for x in pieces]
    output = Output((node.shape[node.axis],), node.dtype)
    (found,) = apply(joined, given, [1] * len(given), [output])
    return build.transpose(found, list(map(order.index, range(node.ndim))))


@costs(
    workspace=lambda *_: 0,
    seconds=lambda *pieces: sum(2e-6 + 6e-10 * x.size for x in pieces),
    takes_out=True,
)
def joined(*pieces: np.ndarray, out: np.ndarray) -> None:
    """Join along the last axis. Stored digests hold this function's name."""
    np.concatenate(pieces, -1, out=out)

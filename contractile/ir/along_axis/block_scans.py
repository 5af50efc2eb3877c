"""A scan of any length, as a scan of each block after a scan of the blocks' totals."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from contractile.ir import build
from contractile.ir.ops.apply import Output, apply, costs
from contractile.ir.ops.base import Node
from contractile.ir.ops.scan import Scan, scan
from contractile.ir.ops.window import window
from contractile.ir.reducers import Sum
from contractile.ir.reducers.base import double_of

_ASSOCIATIVE = frozenset(
    """add multiply maximum minimum fmax fmin logical_and logical_or logical_xor
    bitwise_and bitwise_or bitwise_xor logaddexp logaddexp2""".split()  # noqa: SIM905
)


def has_blocks(node: Scan) -> bool:
    """Return whether a scan's terms may be grouped in any way."""
    return node.ufunc.__name__ in _ASSOCIATIVE


def in_blocks(node: Scan, block: int, fitted: Callable[[Node], Node]) -> Node:
    """Rewrite a scan for blocks that are shorter than its axis.

    The scan of the totals may be too long as well, and so goes through ``fitted``.
    """
    (values,), axis, ufunc = node.operands, node.axis, node.ufunc
    steps = [block if n == axis else 1 for n in range(node.ndim)]
    blocks = window(values, [block], [axis], steps)
    dtype = node.dtype
    if dtype.kind in "fc" and ufunc in (np.add, np.multiply):
        dtype = double_of(dtype) if ufunc is np.add else np.promote_types(dtype, "g")
    if ufunc is np.add:
        totals = build.reduce(build.cast(blocks, dtype), [node.ndim], Sum(), dtype)
    else:
        arguments = [blocks, ufunc.__name__, dtype]
        (totals,) = apply(block_totals, arguments, [1], [Output((), dtype)])
    carries = fitted(scan(ufunc, totals, axis))
    return replace(node, operands=(values, carries), block=block)


def _workspace(blocks: Output, *_: object) -> int:
    """Count NumPy's buffers for casts, a mask, and the totals with their copies."""
    return 2**18 + blocks.size + 128 * (blocks.size // blocks.shape[-1])


@costs(workspace=_workspace, seconds=lambda blocks, *_: 2e-9 * blocks.size)
def block_totals(blocks: np.ndarray, ufunc: str, dtype: np.dtype) -> np.ndarray:
    """Reduce the last axis by the ufunc of this name."""
    totals = getattr(np, ufunc).reduce(blocks, -1, dtype)
    if ufunc != "multiply" or dtype.kind not in "fc":
        return totals  # type: ignore[no-any-return]
    # A product that only overflows stays finite, so that an earlier zero stays zero.
    finite = np.isfinite(blocks).all(-1)
    return np.where(finite, np.nan_to_num(totals), totals)

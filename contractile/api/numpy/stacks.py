"""NumPy's stacks, splits and grids, as joins, slices and broadcasts."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from contractile.api.array import Array
from contractile.api.numpy.handlers import as_planned
from contractile.api.numpy.table import composed, entry, leaves, replaced, require

_function: Callable[..., Any]


@composed(np.column_stack)
def _column_stack(tup: Any) -> Any:
    require(isinstance(tup, list | tuple))
    columns = [x if np.ndim(x) > 1 else np.atleast_2d(x).T for x in tup]
    return np.concatenate(columns, 1)


@composed(np.block)
def _block(arrays: Any) -> Any:
    # NumPy checks how the lists nest, and with that tells their depth.
    depth = np.block(replaced(arrays, lambda _: 0)).ndim
    rank = max(depth, *map(np.ndim, leaves(arrays)))

    def joined(part: Any, levels: int) -> Any:
        if levels:
            return np.concatenate([joined(x, levels - 1) for x in part], -levels)
        block = as_planned(part)
        return block[(*[None] * (rank - block.ndim), ...)].copy()

    return joined(arrays, depth)


@composed(np.meshgrid)
def _meshgrid(
    *xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Any, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    grids: Any = [
        as_planned(x).reshape([np.size(x) if n == axis else 1 for n in range(len(xi))])
        for x, axis in zip(xi, axes, strict=True)
    ]
    grids = grids if sparse else np.broadcast_arrays(*grids)
    return tuple(x.copy() if copy else x for x in grids)


def _split_along(axis: int, ary: Any, indices_or_sections: Any) -> list[Any]:
    require(isinstance(ary, Array) and ary.ndim >= (2, 1, 3)[axis])
    return np.split(ary, indices_or_sections, min(axis, ary.ndim - 1))


for _axis, _function in enumerate((np.vsplit, np.hsplit, np.dsplit)):
    entry(_function).planned = partial(_split_along, _axis)


@composed(np.unstack)
def _unstack(x: Any, /, *, axis: int = 0) -> tuple[Any, ...]:
    if not (x := as_planned(x)).ndim:
        raise ValueError("Input array must be at least 1-d.")
    return tuple(np.moveaxis(x, axis, 0))

"""NumPy's stacks, splits and grids, as joins, slices and broadcasts."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import dask.array as da
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from contractile.api.array import Array
from contractile.api.numpy.handlers import as_ours, as_planned
from contractile.api.numpy.table import composed, entry, leaves, replaced, require

_function: Callable[..., Any]


def _at_least(rank: int, *arrays: Any) -> Any:
    def raised(value: Any) -> Any:
        if not isinstance(value, da.Array):
            return getattr(np, f"atleast_{rank}d")(value)
        if value.ndim >= rank:
            return value
        # A third axis goes last, and the others first.
        leading = [None] * max(0, min(rank, 2) - value.ndim)
        return value[(*leading, ..., *[None] * (rank == 3))]

    results = tuple(map(raised, arrays))
    return results[0] if len(results) == 1 else results


for _rank, _function in enumerate((np.atleast_1d, np.atleast_2d, np.atleast_3d), 1):
    entry(_function).planned = partial(_at_least, _rank)


@composed(np.broadcast_arrays)
def _broadcast_arrays(*arrays: Any) -> tuple[Any, ...]:
    require(not any(np.isnan(x.size) for x in arrays if isinstance(x, da.Array)))
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    ours = map(as_ours, arrays)
    return tuple(x if x.shape == shape else np.broadcast_to(x, shape) for x in ours)


def _ranked(rank: int, arrays: Any) -> list[Any]:
    require(isinstance(arrays, list | tuple))
    return [_at_least(rank, x) for x in arrays]


@composed(np.hstack)
def _hstack(tup: Any, *, dtype: Any = None) -> Any:
    arrays = _ranked(1, tup)
    return np.concatenate(arrays, int(arrays[0].ndim > 1), dtype=dtype)


@composed(np.vstack)
def _vstack(tup: Any, *, dtype: Any = None) -> Any:
    return np.concatenate(_ranked(2, tup), 0, dtype=dtype)


@composed(np.dstack)
def _dstack(tup: Any) -> Any:
    return np.concatenate(_ranked(3, tup), 2)


@composed(np.append)
def _append(arr: Any, values: Any, axis: Any = None) -> Any:
    return np.concatenate([as_ours(arr), as_ours(values)], axis)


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


@composed(np.array_split)
def _array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    require(isinstance(ary, Array) and not np.isnan(ary.size))
    require(not isinstance(indices_or_sections, da.Array))
    axis = normalize_axis_index(axis, ary.ndim)
    if np.ndim(indices_or_sections):
        marks = [0, *indices_or_sections, ary.shape[axis]]
    else:
        line = np.broadcast_to(0, ary.shape[axis])
        lengths = map(len, np.array_split(line, indices_or_sections))
        marks = np.cumsum([0, *lengths]).tolist()
    return [ary[(*[slice(None)] * axis, slice(*ends))] for ends in pairwise(marks)]


@composed(np.split)
def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    parts = _array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and ary.shape[axis] % len(parts):
        raise ValueError("array split does not result in an equal division")
    return parts


def _split_along(axis: int, ary: Any, indices_or_sections: Any) -> list[Any]:
    require(isinstance(ary, Array) and ary.ndim >= (2, 1, 3)[axis])
    return _split(ary, indices_or_sections, min(axis, ary.ndim - 1))


for _axis, _function in enumerate((np.vsplit, np.hsplit, np.dsplit)):
    entry(_function).planned = partial(_split_along, _axis)


@composed(np.unstack)
def _unstack(x: Any, /, *, axis: int = 0) -> tuple[Any, ...]:
    if not (x := as_planned(x)).ndim:
        raise ValueError("Input array must be at least 1-d.")
    return tuple(np.moveaxis(x, axis, 0))

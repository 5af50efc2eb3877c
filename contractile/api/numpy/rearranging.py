"""Copies, flips, rolls, repeats, tilings, and matrices with a given diagonal."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from math import prod
from typing import Any

import dask.array as da
import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from contractile.api.array import Array
from contractile.api.numpy import by_numpy
from contractile.api.numpy.constructors import eye
from contractile.api.numpy.handlers import (
    Operation,
    Shared,
    as_ours,
    call_in_dask,
    function,
    node_of,
)
from contractile.api.numpy.searching import searchsorted
from contractile.api.numpy.table import composed, leaves, require
from contractile.api.numpy.views import diagonal
from contractile.dask_interop import Lazy, as_lazy
from contractile.dask_interop.operands import load_range
from contractile.ir import Load, Node, build, in_order
from contractile.ir.ops.gather import gather
from contractile.storage import Source

# Along a shorter axis, reading any slice of a file may cost as much as reading it all.
_SHORT_AXIS = 2**13
# The positions of a longer result are made as they are needed, and not held.
_MOST_POSITIONS = 2**18
# A tiling of more bytes than this is a join of copies, unless there are too many.
_JOINED_BYTES, _MOST_COPIES = 2**20, 2**12


def reads_storage(node: Node) -> bool:
    """Tell whether computing a node reads something other than arrays in memory."""
    loads = (x for x in in_order([node]) if isinstance(x, Load))
    return any(isinstance(x.origin, Source) for x in loads)


def along(node: Node, axis: int, index: build.Index) -> Node:
    """Take positions along one axis, and all of the others."""
    indices: list[build.Index] = [range(n) for n in node.shape]
    indices[axis] = index
    return build.take(node, indices)


def joined_parts(node: Node, axis: int, parts: Sequence[build.Index]) -> Node:
    """Put parts of an axis side by side, so that a file is read about once."""
    if node.shape[axis] <= _SHORT_AXIS and reads_storage(node):
        positions = np.concatenate(list(map(build.as_array, parts)))
        return along(node, axis, build.as_index(positions))
    return build.concat([along(node, axis, part) for part in parts], axis)


def _flat(node: Node) -> Node:
    return build.reshape(node, (node.size,))


def _integers(value: Any) -> np.ndarray:
    require(not any(isinstance(x, Lazy) for x in leaves(value)))
    require((values := np.asarray(value)).dtype.kind in "iu" and values.ndim <= 1)
    return values


@composed(np.copy)
def _copy(a: Array) -> Array:
    return a.copy()


@composed(np.fliplr)
def _fliplr(m: Array) -> Any:
    require(m.ndim >= 2)
    return m[:, ::-1]


@composed(np.flipud)
def _flipud(m: Array) -> Any:
    require(m.ndim >= 1)
    return m[::-1]


@composed(np.rot90)
def _rot90(m: Array, k: int = 1, axes: Any = (0, 1)) -> Any:
    require(len(axes) == 2 and all(-m.ndim <= axis < m.ndim for axis in axes))
    first, second = (axis % m.ndim for axis in axes)
    require(first != second)
    flipped = np.flip(m, [(), second, (first, second), first][k % 4])
    return np.swapaxes(flipped, first, second) if k % 2 else flipped


@function(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Node:
    node = node_of(a)
    if axis is None:
        return build.reshape(_rolled(_flat(node), _integers(shift), (0,)), node.shape)
    axes = normalize_axis_tuple(axis, node.ndim, allow_duplicate=True)
    return _rolled(node, _integers(shift), axes)


def _rolled(node: Node, shifts: np.ndarray, axes: tuple[int, ...]) -> Node:
    totals = [0] * node.ndim
    for shift, axis in np.broadcast(shifts, axes):
        totals[axis] += int(shift)
    for axis, (total, length) in enumerate(zip(totals, node.shape, strict=True)):
        if node.size and (first := -total % length):
            node = joined_parts(node, axis, [range(first, length), range(first)])
    return node


@composed(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    if isinstance(repeats, da.Array):  # The result's shape depends on its values.
        a = as_ours(a)
        repeats = by_numpy.call("np.repeat", np.array, (repeats,), {}, lazily=False)
    return _REPEAT(a, repeats, axis)


def _repeated(a: Any, repeats: Any, axis: Any = None) -> Node:
    node, counts = node_of(a), _integers(repeats)
    if axis is None or not node.ndim:
        node = _flat(node)
    axis = normalize_axis_index(0 if axis is None else axis, node.ndim)
    before, length, after = node.shape[:axis], node.shape[axis], node.shape[axis + 1 :]
    counts = counts.astype(np.intp, casting="safe", copy=False).reshape(-1)
    if len(counts) not in (1, length):
        raise ValueError(
            f"operands could not be broadcast together with shape ({length},) "
            f"({len(counts)},)"
        )
    if counts.min(initial=0) < 0:
        raise ValueError("repeats may not contain negative values.")
    if len(counts) == 1:
        node = build.reshape(node, (*before, length, 1, *after))
        node = build.broadcast_to(node, (*before, length, int(counts[0]), *after))
        return build.reshape(node, (*before, length * int(counts[0]), *after))
    if (total := int(counts.sum())) <= max(_MOST_POSITIONS, 2 * length):
        return along(node, axis, build.as_index(np.repeat(np.arange(length), counts)))
    ends = build.load(np.cumsum(counts))
    return gather(node, searchsorted(ends, load_range(0, total), "right"), axis)


_REPEAT = Operation("repeat", _repeated, lambda *x: call_in_dask(np.repeat, *x))


@function(np.tile)
def _tile(A: Any, reps: Any) -> Node:
    node, counts = node_of(A), _integers(reps).reshape(-1).tolist()
    if min(counts, default=0) < 0:
        raise ValueError("negative dimensions are not allowed")
    node = build.reshape(node, (1,) * (len(counts) - node.ndim) + node.shape)
    for axis, count in zip(reversed(range(node.ndim)), reversed(counts), strict=False):
        node = _tiled(node, axis, count)
    return node


def _tiled(node: Node, axis: int, count: int) -> Node:
    before, length, after = node.shape[:axis], node.shape[axis], node.shape[axis + 1 :]
    # Copies that lie far apart are read one by one. The planner knows that of a join.
    apart = length * prod(after) * node.dtype.itemsize
    if apart > _JOINED_BYTES and 0 < count <= _MOST_COPIES:
        return build.concat([node] * count, axis)
    node = build.reshape(node, (*before, 1, length, *after))
    node = build.broadcast_to(node, (*before, count, length, *after))
    return build.reshape(node, (*before, count * length, *after))


@function(np.resize)
def _resize(a: Any, new_shape: Any) -> Node:
    flat, shape = _flat(node_of(a)), np.broadcast_to(False, new_shape).shape
    if not flat.size:
        return build.full(shape, 0, flat.dtype)
    count, rest = divmod(prod(shape), flat.size)
    parts = [_tiled(flat, 0, count), along(flat, 0, range(rest))]
    return build.reshape(build.concat(parts, 0), shape)


@function(np.diag)
def _diag(v: Any, k: int = 0) -> Node | Shared:
    if (rank := node_of(v).ndim) not in (1, 2):
        raise ValueError("Input must be 1- or 2-d.")
    return _diagflat(v, k) if rank == 1 else diagonal(v, k)


@function(np.diagflat)
def _diagflat(v: Any, k: int = 0) -> Node:
    values, k = _flat(node_of(v)), operator.index(k)
    zeros = build.full((abs(k),), 0, values.dtype)
    row = build.concat([zeros, values] if k > 0 else [values, zeros], 0)
    mask = as_lazy(eye(row.size, k=k, dtype=bool), "a diagonal").node
    return build.elementwise(np.where, mask, row, row.dtype.type(0))

"""Inverting an array of positions: for each position, the last index to name it."""

from __future__ import annotations

import numpy as np

from contractile.dask_interop.operands import load_range
from contractile.ir import Node, build
from contractile.ir.ops.apply import Output, apply
from contractile.ir.ops.scatter import scatter
from contractile.ir.reducers import Max
from contractile.worker.ranges import PiecewiseSource

LONGEST_ROW = 2**15
"""The most positions that one call of a function may have to hold."""
_SEARCHED_AXIS = 2**18
"""Along a longer axis a few positions are searched, so that no array of it is held."""
_INDEX = np.dtype(np.intp)


def last_writes(positions: np.ndarray | Node, length: int) -> Node:
    """Invert the last axis of ``positions``, whose values lie in ``range(length)``.

    The result has ``length`` values in its place, which are -1 where no position is.
    Only a node may have further axes, and then one position or short rows.
    """
    if isinstance(positions, np.ndarray):
        return _of_known(positions, length)
    count, places = positions.shape[-1], load_range(0, length)
    if count == 1:
        is_named = build.elementwise(np.equal, places, positions)
        return build.elementwise(np.subtract, build.cast(is_named, _INDEX), 1)
    if positions.ndim > 1:
        row = Output((length,), _INDEX)
        return apply(invert_rows, [positions, length], [1], [row])[0]
    if count <= LONGEST_ROW and length > _SEARCHED_AXIS:
        order = apply(stable_order, [positions], [1], [Output((count,), _INDEX)])[0]
        given = [places, positions, order]
        return apply(search_last, given, [0, 1, 1], [Output((), _INDEX)])[0]
    last = scatter(load_range(0, count), positions, length, 0, Max(), _INDEX)
    return build.elementwise(np.maximum, last, -1)


def _of_known(positions: np.ndarray, length: int) -> Node:
    places, from_end = np.unique(positions[::-1], return_index=True)
    # Each place is a piece of its own, after one that holds -1 and may be empty.
    starts = np.zeros(2 * len(places) + 1, np.intp)
    starts[1::2], starts[2::2] = places, places + 1
    values = np.full(len(starts), -1, np.intp)
    values[1::2] = len(positions) - 1 - from_end
    source = PiecewiseSource(starts, values, 0, length)
    return build.load(source.values() if length <= LONGEST_ROW else source)


# Stored digests hold the names of the functions below.


def invert_rows(positions: np.ndarray, length: int) -> np.ndarray:
    rows = positions.reshape(-1, positions.shape[-1])
    last = np.full(len(rows) * length, -1, np.intp)
    flat = rows + np.arange(0, len(last), length)[:, None]
    np.maximum.at(last, flat.ravel(), np.tile(np.arange(rows.shape[1]), len(rows)))
    return last.reshape(*positions.shape[:-1], length)


def stable_order(positions: np.ndarray) -> np.ndarray:
    return np.argsort(positions, kind="stable")


def search_last(
    places: np.ndarray, positions: np.ndarray, order: np.ndarray
) -> np.ndarray:
    last = order[np.searchsorted(positions, places, "right", order) - 1]
    return np.where(positions[last] == places, last, -1)

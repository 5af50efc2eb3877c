"""NumPy's functions that index by another name: ``take``, ``choose``, ``delete``..."""

from __future__ import annotations

import operator
from math import prod
from typing import Any

import dask.array as da
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from contractile.api.array import Array, as_array
from contractile.api.numpy import index_items, selections
from contractile.api.numpy.handlers import (
    SCALARS,
    Operation,
    as_ours,
    function,
    node_of,
)
from contractile.api.numpy.table import composed, leaves, require
from contractile.dask_interop import Lazy
from contractile.dask_interop.inputs import from_node
from contractile.ir import Call, Map, Node, Slot, build
from contractile.ir.indices import require_inside
from contractile.ir.ops.gather import gather_along
from contractile.worker.ranges import PiecewiseSource

_MODES = ("raise", "wrap", "clip")
_LONGEST_HELD_INDEX = 2**17


@composed(np.take)
def _take(a: Any, indices: Any, axis: Any = None, *, mode: Any = "raise") -> Any:
    a, axis = _with_axis(a, axis)
    return a[_along(axis, within(integers(indices), a.shape[axis], mode))]


def integers(values: Any) -> Any:
    """Convert the indices of ``np.take`` and its like, for which True is 1."""
    if not isinstance(values, da.Array):
        require(not any(isinstance(x, da.Array) for x in leaves(values)))
        values = np.asarray(values if np.size(values) else np.array(values, np.intp))
    require(values.dtype.kind in "biu")
    return values.astype(np.intp) if values.dtype == bool else values


def within(indices: Any, length: int, mode: Any) -> Any:
    """Bring indices into an axis as ``mode`` says. With "raise", they are left."""
    require(isinstance(mode, str) and mode in _MODES)
    if mode == "raise" or not length:
        return indices
    indices = indices.astype(np.intp)
    return indices % length if mode == "wrap" else np.clip(indices, 0, length - 1)


@function(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Node:
    require(
        isinstance(arr, Lazy | np.ndarray) and isinstance(indices, Lazy | np.ndarray)
    )
    table, places = node_of(arr), node_of(indices)
    if axis is None:
        table, axis = build.reshape(table, (table.size,)), 0
    axis = normalize_axis_index(axis, table.ndim)
    require(places.dtype.kind in "iu" and places.ndim == table.ndim)
    pairs = enumerate(zip(table.shape, places.shape, strict=True))
    require(all(n == axis or a == b or 1 in (a, b) for n, (a, b) in pairs))
    if isinstance(indices, np.ndarray):
        require_inside(indices, axis, table.shape[axis])
    return gather_along(table, places, axis)


@composed(np.choose)
def _choose(a: Any, choices: Any, *, mode: Any = "raise") -> Any:
    require(isinstance(choices, list | tuple | da.Array | np.ndarray))
    require(np.ndim(choices) if not isinstance(choices, list | tuple) else True)
    require(count := len(choices))
    picks = within(integers(a), count, mode)
    picks = _in_range(as_ours(picks), count, "invalid entry in choice array")
    if not isinstance(choices, list | tuple):
        table = as_ours(choices)
        shape = np.broadcast_shapes(picks.shape, table.shape[1:])
        table = table[(slice(None), *[None] * (len(shape) + 1 - table.ndim))]
        return np.take_along_axis(table, np.broadcast_to(picks, (1, *shape)), 0)[0]
    given = [x if isinstance(x, SCALARS) else as_ours(x) for x in choices]
    samples: Any = [x if isinstance(x, SCALARS) else np.ones(1, x.dtype) for x in given]
    dtype = np.choose([0], samples).dtype
    result = np.zeros((), dtype)
    for number, choice in enumerate(given):
        result = np.where(picks == number, as_ours(choice).astype(dtype), result)
    return result


@composed(np.compress)
def _compress(condition: Any, a: Any, axis: Any = None) -> Any:
    a, axis = _with_axis(a, axis)
    mask = condition if isinstance(condition, da.Array) else np.asarray(condition)
    require(mask.ndim == 1 and mask.dtype.kind in "biufc")
    if len(mask) > a.shape[axis]:
        return a[_along(axis, np.flatnonzero(mask))]
    return a[_along(axis, slice(len(mask)))][_along(axis, mask.astype(bool))]


@composed(np.extract)
def _extract(condition: Any, arr: Any) -> Any:
    condition, arr = as_ours(condition), as_ours(arr)
    if condition.shape == arr.shape and arr.ndim:
        return arr[condition.astype(bool)]
    return np.compress(condition.ravel(), arr)


@composed(np.ix_)
def _ix(*args: Any) -> tuple[Any, ...]:
    def spread(axis: int, vector: Any) -> Any:
        if not isinstance(vector, da.Array):
            (vector,) = np.ix_(vector)
        require(vector.ndim == 1)
        vector = np.nonzero(vector)[0] if vector.dtype == bool else vector
        return vector[(*[None] * axis, slice(None), *[None] * (len(args) - axis - 1))]

    return tuple(spread(*each) for each in enumerate(args))


@composed(np.ravel_multi_index)
def _ravel_multi_index(
    multi_index: Any, dims: Any, mode: Any = "raise", order: Any = "C"
) -> Any:
    strides = _strides(dims, order)
    modes = [mode] * len(strides) if isinstance(mode, str) else mode
    require(len(multi_index) == len(strides) == len(modes))
    flat: Any = 0
    for places, (length, stride), each in zip(multi_index, strides, modes, strict=True):
        places = as_ours(within(integers(places), length, each))
        places = _in_range(places, length, "invalid entry in coordinates array")
        flat = flat + places * stride
    return flat


@composed(np.unravel_index)
def _unravel_index(indices: Any, shape: Any, order: Any = "C") -> tuple[Any, ...]:
    strides = _strides(shape, order)
    size = prod(length for length, _ in strides)
    problem = f"an index is out of bounds for array with size {size}"
    flat = _in_range(as_ours(integers(indices)), size, problem)
    return tuple(flat // stride % length for length, stride in strides)


def _strides(shape: Any, order: Any) -> list[tuple[int, int]]:
    """Return each axis's length, and its step in a flat index."""
    require(isinstance(shape, list | tuple) and order in ("C", "F") and len(shape))
    require(all(index_items.is_integer(x) and x > 0 for x in shape))
    lengths = list(map(operator.index, shape))
    require(prod(lengths) <= np.iinfo(np.intp).max)
    return [
        (length, prod(lengths[n + 1 :] if order == "C" else lengths[:n]))
        for n, length in enumerate(lengths)
    ]


def _in_range(values: Array, stop: int, problem: str) -> Array:
    """Cast integers to ``intp``, and make the job raise unless they lie in a range."""

    def checked(a: Lazy) -> Node:
        call = Call(require_in_range, (Slot(0), stop, problem))
        return Map(a.shape, np.dtype(np.intp), (a.node,), call)

    return Operation("checked", checked)(values)


def require_in_range(values: np.ndarray, stop: int, problem: str) -> np.ndarray:
    """Return the values as ``intp``. Stored digests hold this function's name."""
    values = np.asarray(values)
    if values.size and not 0 <= int(values.min()) <= int(values.max()) < stop:
        raise EntryError(
            f"{problem}: {values[(values < 0) | (values >= stop)].flat[0]}"
        )
    return values.astype(np.intp, copy=False)


class EntryError(ValueError, IndexError):
    """An index is out of range, in a function for which NumPy raises ValueError."""


@composed(np.delete)
def _delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    arr, axis = _with_axis(arr, axis)
    length = arr.shape[axis]
    if np.shape(obj) == (length,) and as_ours(obj).dtype.kind == "b":
        return arr[_along(axis, np.logical_not(obj))]
    places = _known_places(obj, length)
    require_inside(places, axis, length)
    gone = np.unique(places % max(1, length))
    # Each piece starts where a deleted position would be, and one further in ``arr``.
    starts, firsts = np.append(0, gone - np.arange(len(gone))), np.append(0, gone + 1)
    return arr[_along(axis, _counting(starts, firsts, length - len(gone)))]


@composed(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    arr, axis = _with_axis(arr, axis)
    length = arr.shape[axis]
    places = _known_places(obj, length)
    require(places.ndim <= 1 and length)
    require_inside(places[places != length], axis, length)
    if isinstance(values, SCALARS):
        values = np.array(values, arr.dtype)
    values = as_ours(values).astype(arr.dtype)
    at = np.where(places < 0, places + length, places).reshape(-1)
    if at.size == 1:  # All the values go to the one place.
        values = values[(*[None] * (arr.ndim - values.ndim), ...)]
        values = values if places.ndim else np.moveaxis(values, 0, axis)
        at = at.repeat(values.shape[axis])
    order = np.argsort(at, kind="stable")
    firsts = np.append(0, at[order])
    at[order] += np.arange(len(at))
    # A new position first takes the value before it, or -1, and is then overwritten.
    firsts[1:] -= 1
    spread = _counting(np.append(0, at[order]), firsts, length + len(at))
    result = arr[_along(axis, spread)]
    result[_along(axis, at)] = values
    return result


def _known_places(obj: Any, length: int) -> np.ndarray:
    """Return the positions that a slice, or integers, name. Lazy ones are computed."""
    if isinstance(obj, slice):
        return np.arange(*obj.indices(length))
    if isinstance(obj, da.Array):
        require(obj.dtype.kind in "iu")
        obj = selections.computed_now(as_ours(obj))
    require(not np.size(obj) or np.asarray(obj).dtype.kind in "iu")
    places = integers(obj)
    huge = places > np.iinfo(np.intp).max
    require_inside(places[huge], 0, length)
    return places.astype(np.intp)


def _counting(starts: np.ndarray, firsts: np.ndarray, length: int) -> Any:
    """Make an index that counts upwards from a new value at each of the ``starts``."""
    source = PiecewiseSource(starts, firsts, 1, length)
    if length <= _LONGEST_HELD_INDEX:
        return source.values()
    return as_array(from_node(build.load(source)))


def _with_axis(array: Any, axis: Any) -> tuple[Array, int]:
    """Return a copy of an array, flattened if there is no axis, and the axis."""
    array = as_ours(array).copy()
    require(not np.isnan(array.size))
    if axis is None:
        return array.flatten(), 0
    require(array.ndim)
    return array, normalize_axis_index(axis, array.ndim)


def _along(axis: int, item: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, item)

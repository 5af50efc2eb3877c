"""The second route: calls, operators and indexing that Dask answers as NumPy would."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from contractile.api.numpy.handlers import as_ours, is_plain
from contractile.api.numpy.table import (
    Function,
    Unsupported,
    call_if_it_fits,
    from_dask,
    leaves,
    replaced,
    require,
)
from contractile.dask_interop.internals import meta_of, plain
from contractile.dask_interop.snapshots import LARGEST_COPY

REFUSALS = (ValueError, TypeError, NotImplementedError, IndexError, AssertionError)
"""The errors with which Dask rejects a call. NumPy then answers, or raises its own."""


def call(adapter: Function, arguments: Any, keywords: Any) -> Any:
    """Call an adapter with plain Dask arrays, and wrap its results as `Array`."""
    arrays = [
        x for x in leaves((arguments, keywords)) if isinstance(x, da.Array | np.ndarray)
    ]
    require(not any(x.size == 0 or isinstance(x, np.matrix) for x in arrays))
    try:
        return from_dask(
            call_if_it_fits(adapter, *replaced((arguments, keywords), _for_dask))
        )
    except REFUSALS:
        raise Unsupported from None


def _for_dask(value: Any) -> Any:
    if isinstance(value, da.Array):
        return _without_empty_chunks(plain(value))
    if not isinstance(value, np.ndarray):
        return value
    # Dask holds some NumPy arguments by reference, so a later change would show.
    if not is_plain(value):
        return value.copy()
    if value.nbytes > LARGEST_COPY["all"] and value.dtype.kind in "biufc":
        return plain(as_ours(value))
    return np.array(value)


def _without_empty_chunks(array: da.Array) -> da.Array:
    """Drop the empty chunks that a selection can leave, which mislead Dask's scans."""
    if np.isnan(array.size) or all(map(all, array.chunks)):
        return array
    return array.rechunk(tuple(tuple(filter(None, axis)) for axis in array.chunks))


def is_concrete(*values: Any) -> bool:
    return not any(isinstance(x, da.Array) for x in leaves(values))


def aligned(operands: Sequence[Any]) -> tuple[Any, ...]:
    """Make elementwise operands of unknown length raise unless their blocks match.

    Dask pairs their blocks as they come, and would broadcast one of length 1.
    """
    unknown = [x for x in operands if isinstance(x, da.Array) and np.isnan(x.size)]
    require(len({(x.numblocks, tuple(np.isnan(x.shape))) for x in unknown}) <= 1)

    def checked(x: Any) -> Any:
        if not any(x is other for other in unknown[1:]):
            return x
        axes = tuple(range(x.ndim))
        check = partial(_of_equal_length, np.flatnonzero(np.isnan(x.shape)).tolist())
        pairs = x, axes, unknown[0], axes
        return da.blockwise(check, axes, *pairs, meta=meta_of(x), align_arrays=False)

    return tuple(map(checked, operands))


def _of_equal_length(axes: list[int], block: Any, other: Any) -> Any:
    if any(block.shape[axis] != other.shape[axis] for axis in axes):
        raise ValueError(
            "these selections differ in length, or in where their values lie: call "
            "compute_chunk_sizes() on each before you combine them"
        )
    return block


def operate(method: Function, *operands: Any) -> Any:
    return call(partial(_operator, method), operands, {})


def _operator(method: Function, *operands: Any) -> Any:
    require("matmul" not in method.__name__)
    return method(*aligned(operands))


def ufunc(function: np.ufunc, *inputs: Any) -> Any:
    require(function.signature is None)
    inputs = aligned(inputs)
    lazies = [x for x in inputs if isinstance(x, da.Array)]
    require(lazies)
    result = da.Array.__array_ufunc__(lazies[0], function, "__call__", *inputs)
    require(result is not NotImplemented)
    return result


def getitem(array: da.Array, items: Sequence[Any]) -> Any:
    """Index with slices, and with at most one lazy vector or mask.

    A vector of integers comes here only if it or the array has an unknown length, or
    if the array is a large one that Dask computes.
    """
    return call(_getitem, (array, _checked_index(array, items)), {})


def _getitem(array: da.Array, index: tuple[Any, ...]) -> da.Array:
    return array[index]


def index_to_assign(array: da.Array, items: Sequence[Any], value: Any) -> Any:
    """Convert an index for Dask, if Dask's assignment through it matches NumPy's."""
    require(array.size != 0 and not any(item is None for item in items))
    index = replaced(_checked_index(array, items), _for_dask)
    lazy_mask = any(isinstance(x, da.Array) and x.dtype == bool for x in index)
    require(not lazy_mask or not np.ndim(value))
    require(not (lazy_mask and np.isnan(array.size)))  # Blocks could broadcast.
    return index[0] if len(index) == 1 else index


def _checked_index(array: da.Array, items: Sequence[Any]) -> tuple[Any, ...]:
    """Validate an index, and raise `Unsupported` where Dask would differ from NumPy.

    Dask does not check the bounds of a lazy index. It also orders axes differently from
    NumPy when an array index is combined with another array, or with an integer that is
    not next to it.
    """
    items = [
        np.array(x) if isinstance(x, list) and is_concrete(x) else x for x in items
    ]
    places = [n for n, x in enumerate(items) if isinstance(x, da.Array | np.ndarray)]
    others = [x for n, x in enumerate(items) if n not in places]
    allowed = (slice, type(...), int, np.integer, *(() if places else [type(None)]))
    require(all(isinstance(x, allowed) and type(x) is not bool for x in others))
    require(
        is_concrete([(x.start, x.stop, x.step) for x in others if isinstance(x, slice)])
    )
    if not places:
        return tuple(items)
    (place, *more), index = places, items[places[0]]
    require(not more and index.dtype.kind in "biu" and len(items) <= array.ndim + 1)
    advanced = [
        n for n, x in enumerate(items) if n == place or isinstance(x, int | np.integer)
    ]
    require(advanced[-1] - advanced[0] < len(advanced))
    if index.ndim != 1:
        require(
            len(items) == 1 and index.dtype == bool and index.ndim == array.ndim > 0
        )
        return (index,)
    after_dots = any(x is ... for x in items[:place])
    axis = array.ndim - (len(items) - place) if after_dots else place
    require(0 <= axis < array.ndim)
    length = array.shape[axis]
    if index.dtype == bool:
        require(np.isnan([length, index.shape[0]]).any() or index.shape[0] == length)
    elif isinstance(index, da.Array):
        require(not np.isnan(length))
        items[place] = plain(index).map_blocks(_inside, length, axis, dtype=np.intp)
    return tuple(items)


def _inside(indices: np.ndarray, length: int, axis: int) -> np.ndarray:
    """Make a block of indices non-negative, or raise NumPy's error."""
    outside = indices[(indices >= length) | (indices < -length)]
    if outside.size:
        raise IndexError(
            f"index {outside[0]} is out of bounds for axis {axis} with size {length}"
        )
    return indices.astype(np.intp) % max(1, length)

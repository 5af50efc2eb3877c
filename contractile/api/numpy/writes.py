"""``x[...] = values``, and NumPy's functions that write into their first argument."""

from __future__ import annotations

from contextlib import suppress
from operator import setitem as numpys_setitem
from typing import Any

import dask.array as da
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from contractile.api.array import Array, as_array, lazy_if_possible
from contractile.api.numpy import (
    aliases,
    by_dask,
    by_numpy,
    index_items,
    selections,
    taking,
)
from contractile.api.numpy.elementwise import positions
from contractile.api.numpy.handlers import (
    SCALARS,
    Operation,
    as_ours,
    called_by_dask,
    is_plain,
    node_of,
)
from contractile.api.numpy.index_arrays import Indexing
from contractile.api.numpy.table import Unsupported, composed, for_dask, leaves, require
from contractile.dask_interop import Lazy
from contractile.dask_interop.internals import assigned_by_dask, meta_of
from contractile.dask_interop.operands import LONGEST_HELD_RANGE
from contractile.ir import Node, build
from contractile.ir.ops.gather import gather


def setitem(array: Array, index: Any, value: Any) -> None:
    """Set ``array[index] = value`` as NumPy does. No file or NumPy array is changed."""
    if called_by_dask():
        da.core.handle_out(array, assigned_by_dask(array, *for_dask((index, value))))
        return
    items = index if type(index) is tuple else (index,)
    for route in (_set_basic, _set_masked, _set_at_indices, _set_by_dask):
        with suppress(Unsupported):
            return route(array, items, value)
    by_numpy.call("this assignment", numpys_setitem, (array, index, value), {}, False)


def _set_basic(array: Array, items: tuple[Any, ...], value: Any) -> None:
    require(index_items.is_basic(items) and lazy_if_possible(array) is not None)
    aliases.require_array(array)
    aliases.refuse_swap(value)
    whole = any(item is ... for item in items)
    view, values = array[items if whole else (*items, ...)], _values(value, array.dtype)
    require(whole or view.ndim or not values.ndim)  # An element takes no sequence.
    aliases.write(view, _broadcast(values, view.shape))
    aliases.note_copy(view, value)


def _set_masked(array: Array, items: tuple[Any, ...], value: Any) -> None:
    """Set values wherever a mask of the first axes is true, without its places."""
    require(len(items) == 1 and _is_mask(items[0]))
    mask, values = as_ours(items[0]), _values(value, array.dtype)
    require(mask.ndim and mask.shape == array.shape[: mask.ndim])
    rest = array.shape[mask.ndim :]
    if values.ndim <= len(rest):
        values = _broadcast(values, rest)
    else:
        require(isinstance(items[0], da.Array) and values.ndim == len(rest) + 1)
        if len(values) == 1:
            values = _broadcast(values, (1, *rest))[0]
        else:
            count = int(selections.computed_now(mask.sum()))
            values = _broadcast(values, (count, *rest))
            values = (
                Operation("take", _at_ranks)(values, _ranks(mask)) if count else array
            )
    aliases.write(array, np.where(mask[(..., *[None] * len(rest))], values, array))


def _at_ranks(values: Lazy, ranks: Lazy) -> Node:
    return gather(values.node, ranks.node, 0, rising=True)


def _ranks(mask: Array) -> Any:
    """Number the true values of a mask from 0. Any other has that of a neighbour."""
    return np.maximum(np.cumsum(mask) - 1, 0).reshape(mask.shape)


def _set_at_indices(array: Array, items: tuple[Any, ...], value: Any) -> None:
    require((lazy := lazy_if_possible(array)) is not None)
    aliases.require_array(array)
    given = [lazy_if_possible(x) or x if isinstance(x, da.Array) else x for x in items]
    values = _values(value, array.dtype)
    parsed = index_items.parse(given, array.shape)
    indexing = Indexing(node_of(lazy), parsed, writing=True)
    if not parsed.arrays:  # Its only arrays had rank 0.
        return _set_basic(array, tuple(map(index_items.normalised, items)), value)
    if len(items) == 1 and _is_mask(items[0]) and items[0].shape == array.shape:
        require(values.ndim <= 1)
    require(indexing.shape or not values.ndim)
    _broadcast(values, indexing.shape)  # for NumPy's errors
    if 0 in indexing.shape:
        return None
    shape = ((1,) * len(indexing.shape) + values.shape)[values.ndim :]
    view = array[(*indexing.basic, ...)]

    def written(view: Lazy, values: Lazy, *_: Lazy) -> Node:
        return indexing.written(view.node, build.reshape(values.node, shape))

    indices = [x for x in given if isinstance(x, Lazy)]  # They may bring a budget.
    aliases.write(view, Operation("setitem", written)(view, values, *indices))
    return None


def _set_by_dask(array: Array, items: tuple[Any, ...], value: Any) -> None:
    """Leave masked values and unknown lengths to Dask."""
    if not (isinstance(value, np.ma.MaskedArray) or _is_masked(value)):
        value = _values(value, array.dtype)
    index = by_dask.index_to_assign(array, items, value)
    try:
        changed = assigned_by_dask(array, index, for_dask(value))
    except by_dask.REFUSALS:
        raise Unsupported from None
    aliases.write(array, as_array(changed))


@composed(np.copyto)
def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    require(isinstance(dst, Array) and (where is True or _is_mask(where)))
    if not isinstance(src, SCALARS):
        src = as_ours(src)
    sample = src if isinstance(src, SCALARS) else np.ones((), src.dtype)
    np.copyto(np.empty((), dst.dtype), sample, casting)  # for NumPy's errors
    require(lazy_if_possible(dst) is not None)
    values = _broadcast(_values(src, dst.dtype), dst.shape)
    if where is not True:
        values = np.where(np.broadcast_to(as_ours(where), dst.shape), values, dst)
    dst[...] = values


@composed(np.putmask)
def _putmask(a: Any, mask: Any, values: Any) -> None:
    a, mask = _with_flat_mask(a, mask)
    sample = np.ones(1, values.dtype) if isinstance(values, da.Array) else values
    np.putmask(np.empty(1, a.dtype), [True], sample)  # for NumPy's errors
    if (values := _values(values, a.dtype)).size:
        places = positions(a.size).reshape(a.shape)
        new = values if values.shape == a.shape else _cycled(values, places)
        aliases.write(a, np.where(mask, new, a))


@composed(np.place)
def _place(arr: Any, mask: Any, vals: Any) -> None:
    arr, mask = _with_flat_mask(arr, mask)
    sample = np.ones(1, vals.dtype) if isinstance(vals, da.Array) else vals
    np.place(np.empty(1, arr.dtype), [False], sample)  # for NumPy's errors
    require((values := _values(vals, arr.dtype)).size)
    aliases.write(arr, np.where(mask, _cycled(values, _ranks(mask)), arr))


def _with_flat_mask(array: Any, mask: Any) -> tuple[Array, Array]:
    """Check an array, and give its shape to a mask of as many values."""
    require(isinstance(array, Array) and lazy_if_possible(array) is not None)
    require((mask := as_ours(mask)).size == array.size and array.size)
    return array, mask.astype(bool).reshape(array.shape)


def _cycled(values: Array, places: Any) -> Any:
    """Look up places in the flattened values, which repeat without end."""
    flat = values.flatten()
    return flat[0] if flat.size == 1 else flat[places % flat.size]


@composed(np.put)
def _put(a: Any, ind: Any, v: Any, mode: Any = "raise") -> None:
    require(isinstance(a, Array) and lazy_if_possible(a) is not None and a.size)
    places = taking.within(taking.integers(ind), a.size, mode).reshape(-1)
    values, flat = _values(v, a.dtype).flatten(), a.flatten()
    if values.size and places.size:
        count = places.size
        new = (
            values[:count]
            if values.size >= count
            else _cycled(values, positions(count))
        )
        flat[places] = new
        aliases.write(a, flat.reshape(a.shape).copy())


@composed(np.put_along_axis)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    require(isinstance(arr, Array) and lazy_if_possible(arr) is not None)
    require(isinstance(indices, da.Array | np.ndarray) and axis is not None)
    require(indices.dtype.kind in "iu" and indices.ndim == arr.ndim)
    axis = normalize_axis_index(axis, arr.ndim)
    index = [
        _counted(length).reshape(length, *[1] * (arr.ndim - n - 1))
        for n, length in enumerate(arr.shape)
    ]
    arr[(*index[:axis], indices, *index[axis + 1 :])] = values


def _counted(length: int) -> Any:
    """Make ``np.arange(length)`` in a form that indexing recognises as a slice."""
    return np.arange(length) if length <= LONGEST_HELD_RANGE else positions(length)


@composed(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    require(isinstance(a, Array) and a.ndim == 2 and lazy_if_possible(a) is not None)
    (height, width), values = a.shape, _values(val, a.dtype)
    require(not (wrap and height > width) and values.shape in ((), (min(a.shape),)))
    if values.ndim and height < width:
        values = values[:, None]
    aliases.write(
        a, np.where(positions(height)[:, None] == positions(width), values, a)
    )


def _values(value: Any, dtype: np.dtype) -> Array:
    """Convert what is assigned to an array's dtype, with NumPy's errors."""
    if isinstance(value, (list, tuple, range, *SCALARS)):
        require(not any(isinstance(x, da.Array) for x in leaves(value)))
        converted = np.empty(np.shape(value), dtype)
        converted[...] = value
        return as_ours(converted)
    values = as_ours(value)
    require(lazy_if_possible(values) is not None)
    return values.astype(dtype)


def _broadcast(values: Array, shape: tuple[int, ...]) -> Any:
    extra = max(0, values.ndim - len(shape))
    with suppress(ValueError):
        if all(length == 1 for length in values.shape[:extra]):
            return np.broadcast_to(values.reshape(values.shape[extra:]), shape)
    raise ValueError(
        f"could not broadcast input array from shape {values.shape} into shape {shape}"
    )


def _is_mask(value: Any) -> bool:
    return (isinstance(value, da.Array) or is_plain(value)) and value.dtype == bool


def _is_masked(value: Any) -> bool:
    return isinstance(value, da.Array) and isinstance(meta_of(value), np.ma.MaskedArray)

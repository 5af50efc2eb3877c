"""``x[...] = values``, and NumPy's functions that write into their first argument."""

from __future__ import annotations

from contextlib import suppress
from operator import setitem as numpys_setitem
from typing import Any

import dask.array as da
import numpy as np

from contractile.api.array import Array, as_array, lazy_if_possible
from contractile.api.numpy import aliases, by_dask, by_numpy, indexing
from contractile.api.numpy.elementwise import positions
from contractile.api.numpy.handlers import SCALARS, as_ours, called_by_dask, is_plain
from contractile.api.numpy.table import Unsupported, composed, for_dask, leaves, require
from contractile.dask_interop.internals import assigned_by_dask, meta_of


def setitem(array: Array, index: Any, value: Any) -> None:
    """Set ``array[index] = value`` as NumPy does. No file or NumPy array is changed."""
    if called_by_dask():
        da.core.handle_out(array, assigned_by_dask(array, *for_dask((index, value))))
        return
    items = index if type(index) is tuple else (index,)
    for route in (_set_basic, _set_masked, _set_by_dask):
        with suppress(Unsupported):
            return route(array, items, value)
    by_numpy.call("this assignment", numpys_setitem, (array, index, value), {}, False)


def _set_basic(array: Array, items: tuple[Any, ...], value: Any) -> None:
    require(indexing.is_basic(items) and lazy_if_possible(array) is not None)
    aliases.require_array(array)
    aliases.refuse_swap(value)
    whole = any(item is ... for item in items)
    view, values = array[items if whole else (*items, ...)], _values(value, array.dtype)
    require(whole or view.ndim or not values.ndim)  # An element takes no sequence.
    aliases.write(view, _broadcast(values, view.shape))
    aliases.note_copy(view, value)


def _set_masked(array: Array, items: tuple[Any, ...], value: Any) -> None:
    """Set one value, or one row, wherever a mask of the first axes is true."""
    require(len(items) == 1 and _is_mask(items[0]))
    mask, values = as_ours(items[0]), _values(value, array.dtype)
    require(mask.ndim and mask.shape == array.shape[: mask.ndim])
    rest = array.shape[mask.ndim :]
    require(values.ndim <= len(rest))
    mask = mask[(..., *[None] * len(rest))]
    aliases.write(array, np.where(mask, _broadcast(values, rest), array))


def _set_by_dask(array: Array, items: tuple[Any, ...], value: Any) -> None:
    """Leave masked values, unknown lengths and one vector of indices to Dask."""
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
    require(isinstance(a, Array) and isinstance(values, SCALARS))
    require(_is_mask(mask) and mask.shape == a.shape)
    np.putmask(np.empty(1, a.dtype), [True], values)  # for NumPy's errors
    a[mask] = values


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

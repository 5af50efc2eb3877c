"""NumPy's functions that are a few planned operations, or that need no values."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import dask.array as da
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from contractile.api.array import Array
from contractile.api.numpy import aliases
from contractile.api.numpy.handlers import as_ours
from contractile.api.numpy.table import composed, entry, replaced, require
from contractile.dask_interop.internals import record_of
from contractile.ir import Load, View

_function: Callable[..., Any]


@composed(np.shape)
def _shape(a: Array) -> tuple[Any, ...]:
    require(not np.isnan(a.size))
    return a.shape


@composed(np.ndim)
def _ndim(a: Array) -> int:
    return a.ndim


def _by_dtype(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return function(*replaced(arguments, partial(_hollow, False)), **keywords)


def _by_shape(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return function(*replaced(arguments, partial(_hollow, True)), **keywords)


def _hollow(shaped: bool, value: Any) -> Any:
    """Replace a lazy array with a NumPy array that takes no memory."""
    if not isinstance(value, da.Array):
        return value
    require(not (shaped and np.isnan(value.size)))
    return np.broadcast_to(np.zeros((), value.dtype), value.shape if shaped else 1)


for _function in (
    np.result_type,
    np.can_cast,
    np.common_type,
    np.iscomplexobj,
    np.isrealobj,
):
    entry(_function).planned = partial(_by_dtype, _function)
for _function in (
    np.size,
    np.einsum_path,
    np.diag_indices_from,
    np.tril_indices_from,
    np.triu_indices_from,
):
    entry(_function).planned = partial(_by_shape, _function)


@composed(np.may_share_memory, np.shares_memory)
def _shares_memory(a: Any, b: Any, /, max_work: Any = None) -> bool:
    if a is b:
        return a.size > 0
    lazy, other = (a, b) if isinstance(a, Array) else (b, a)
    if isinstance(other, Array) and aliases.may_share_memory(lazy, other):
        related = True
    else:
        related = np.may_share_memory(_viewed_memory(lazy), _viewed_memory(other))
    if related:
        raise TypeError(
            "these arrays are views of one array, but a lazy array has no addresses "
            "that would tell whether they overlap"
        )
    return False


def _viewed_memory(value: Any) -> Any:
    """Find the NumPy array that a lazy array is a live view of, if there is one."""
    if not isinstance(value, da.Array):
        return value
    node = getattr(record_of(value), "node", None)
    node = node.operands[0] if isinstance(node, View) else node
    live = (
        isinstance(node, Load)
        and isinstance(node.origin, np.ndarray)
        and node.key is None
    )
    return node.origin if live else ()  # type: ignore[union-attr]


@composed(np.copy)
def _copy(a: Array) -> Array:
    return a.copy()


@composed(np.allclose)
def _allclose(
    a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Any:
    return np.all(np.isclose(a, b, rtol, atol, equal_nan))


@composed(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.subtract(
        np.max(a, axis, keepdims=keepdims), np.min(a, axis, keepdims=keepdims)
    )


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


@composed(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    require(isinstance(condlist, list | tuple) and isinstance(choicelist, list | tuple))
    # NumPy checks the arguments and gives the dtype, from one value of each.
    dtype = np.select(*replaced((condlist, choicelist, default), _one_value)).dtype
    result: Any = as_ours(default).astype(dtype)
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = np.where(as_ours(condition), as_ours(choice).astype(dtype), result)
    return result


def _one_value(value: Any) -> Any:
    return (
        np.ones(1, value.dtype) if isinstance(value, da.Array | np.ndarray) else value
    )

"""``x[...]``, and the selections whose length only the values decide."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import dask.array as da
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from contractile.api.array import Array, as_array
from contractile.api.numpy import aliases, by_dask, by_numpy
from contractile.api.numpy.elementwise import where
from contractile.api.numpy.handlers import (
    Operation,
    Shared,
    dasks_method,
    function,
    is_plain,
    node_of,
)
from contractile.api.numpy.table import (
    Unsupported,
    composed,
    for_dask,
    from_dask,
    require,
)
from contractile.callers import calling_module
from contractile.dask_interop import Lazy
from contractile.dask_interop.inputs import from_node
from contractile.dask_interop.lazy import adopted, least
from contractile.ir import Node, Pick, Select, build

_INDEX = np.dtype(np.intp)
_DASKS_GETITEM = dasks_method("__getitem__")


def getitem(array: Array, index: Any) -> Any:
    """Give ``array[index]`` as NumPy does."""
    if _expects_dasks_indexing(calling_module()):
        with suppress(Unsupported):
            return Operation("getitem", _outer_getitem, _DASKS_GETITEM)(array, index)
        return from_dask(_DASKS_GETITEM(*for_dask((array, index))))
    with suppress(Unsupported):
        return Operation("getitem", _getitem, _DASKS_GETITEM)(array, index)
    items = index if type(index) is tuple else (index,)
    with suppress(Unsupported):
        result = by_dask.getitem(array, items)
        if is_basic(items):
            aliases.link(result, array, "view or copy")
        return result
    return by_numpy.call("this indexing", operator.getitem, (array, index), {}, True)


def is_basic(items: Sequence[Any]) -> bool:
    """Tell whether an index has no array, list or boolean, and so gives a view."""
    return all(
        item is None or item is ... or isinstance(item, slice) or _is_integer(item)
        for item in items
    )


def _is_integer(item: Any) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


def _expects_dasks_indexing(module: str) -> bool:
    """Dask's functions and xarray's adapter for Dask arrays count on an index array's
    axis staying in its place, and on a refusal of two such arrays."""
    return module.startswith("dask.") or module == "xarray.core.indexing"


def _getitem(a: Lazy, index: Any, *, outer: bool = False) -> Node | Shared | Array:
    given = list(index) if type(index) is tuple else [index]
    if len(given) == 1 and _is_mask(given[0]):
        return _masked(a, given[0])
    node, items = node_of(a), list(map(_item, given))
    arrays = [n for n, item in enumerate(items) if isinstance(item, np.ndarray)]
    require(len(arrays) <= 1)
    picked, axis = _picked(node, _spelled_out(items, node.ndim))
    if not arrays:
        scalar = not picked.ndim and not any(item is ... for item in items)
        return Shared(picked) if is_basic(given) and not scalar else picked
    # Beside an array, integers count as arrays. If anything stands between them,
    # NumPy puts their axis first.
    advanced = [n for n, item in enumerate(items) if isinstance(item, int | np.ndarray)]
    if not outer and advanced[-1] - advanced[0] >= len(advanced):
        others = [n for n in range(picked.ndim) if n != axis]
        picked, axis = build.transpose(picked, [axis, *others]), 0
    if (indices := items[arrays[0]]).ndim == 1:
        return picked
    return build.reshape(
        picked, (*picked.shape[:axis], *indices.shape, *picked.shape[axis + 1 :])
    )


def _outer_getitem(a: Lazy, index: Any) -> Node | Shared | Array:
    return _getitem(a, index, outer=True)


def _picked(node: Node, items: Sequence[Any]) -> tuple[Node, int]:
    """Index each axis by itself. Also give the result's axis for an index array."""
    picks: list[Pick] = []
    shape: list[int] = []
    array_axis = 0
    for item in items:
        if item is None:
            shape.append(1)
            continue
        if isinstance(item, np.ndarray):
            item, array_axis = item.reshape(-1), len(shape)
        places = _places(item, len(picks), node.shape[len(picks)])
        picks.append(Pick(None if isinstance(item, int) else len(shape), places))
        shape += [] if isinstance(item, int) else [len(places)]
    return build.view(node, picks, tuple(shape)), array_axis


@composed(np.take)
def _take(a: Any, indices: Any, axis: Any = None) -> Any:
    require(isinstance(a, Array))
    if not isinstance(indices, da.Array):
        indices = np.asarray(_item(indices))
    require(indices.dtype.kind in "iu")
    if axis is None:
        a, axis = a.flatten(), 0
    return a[(*[slice(None)] * normalize_axis_index(axis, a.ndim), indices)]


def _item(item: Any) -> Any:
    """Give None, an ellipsis, a slice, an int, integers, or a vector of booleans."""
    if item is None or item is ...:
        return item
    if isinstance(item, slice):
        bounds = item.start, item.stop, item.step
        require(all(x is None or isinstance(x, int | np.integer) for x in bounds))
        return item
    if isinstance(item, list | tuple | range):
        require(all(isinstance(x, int | np.integer | np.bool) for x in item))
        item = np.array(item) if len(item) else np.zeros(0, _INDEX)
    if is_plain(item) and item.ndim:
        require(item.dtype.kind in "iu" or (item.dtype == bool and item.ndim == 1))
        return np.asarray(item)
    if is_plain(item):
        item = item[()]
    require(_is_integer(item))
    return operator.index(item)


def _spelled_out(items: list[Any], rank: int) -> list[Any]:
    """With an item for every axis."""
    dots = [n for n, item in enumerate(items) if item is ...]
    if len(dots) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    used = sum(item is not None for item in items) - len(dots)
    if used > rank:
        raise IndexError(
            f"too many indices for array: array is {rank}-dimensional, "
            f"but {used} were indexed"
        )
    at = dots[0] if dots else len(items)
    return [*items[:at], *[slice(None)] * (rank - used), *items[at + 1 :]]


def _places(item: Any, axis: int, length: int) -> build.Index:
    if isinstance(item, slice):
        return range(length)[item]
    if isinstance(item, int):
        _require_inside([item], axis, length)
        return range(item % length, item % length + 1)
    if item.dtype == bool:
        _require_mask_fits(len(item), axis, length)
        return build.as_index(np.flatnonzero(item))
    if len(item):
        _require_inside([int(item.min()), int(item.max())], axis, length)
    return build.as_index(item.astype(np.int64) % max(1, length))


def _require_inside(places: list[int], axis: int, length: int) -> None:
    for place in places:
        if not -length <= place < length:
            raise IndexError(
                f"index {place} is out of bounds for axis {axis} with size {length}"
            )


def _require_mask_fits(found: int, axis: int, length: int) -> None:
    if found != length:
        raise IndexError(
            f"boolean index did not match indexed array along axis {axis}; size of "
            f"axis is {length} but size of corresponding boolean axis is {found}"
        )


def _is_mask(item: Any) -> bool:
    """A NumPy vector is not one: it gives a view, whose length is known."""
    if isinstance(item, Lazy):
        return item.node.dtype == bool
    return is_plain(item) and item.dtype == bool and item.ndim > 1


def _masked(a: Lazy, given: Any) -> Array:
    mask = given if isinstance(given, Lazy) else from_node(node_of(given))
    require(mask.node.ndim)
    for axis, (found, length) in enumerate(zip(mask.shape, a.shape, strict=False)):
        _require_mask_fits(found, axis, length)
    require(mask.shape == a.shape and a.node.ndim and a.node.size)
    node = Select((a.node.size,), a.node.dtype, (mask.dense(), a.dense()), "values")
    return _selection(node, operator.getitem, a, mask)


def _selection(node: Node, in_dask: Callable[..., Any], *inputs: Lazy) -> Array:
    memory = least(x.memory for x in inputs)
    lazy = adopted(node, memory, lambda: in_dask(*(x.plain() for x in inputs)))
    return as_array(lazy)


def _as_mask(a: Lazy) -> Node:
    require(isinstance(a, Lazy) and a.node.ndim and a.node.size)
    return build.cast(a.dense(), bool)


@function(np.argwhere)
def _argwhere(a: Lazy) -> Array:
    mask = _as_mask(a)
    node = Select((mask.size, mask.ndim), _INDEX, (mask,), "argwhere")
    return _selection(node, da.argwhere, a)


@function(np.nonzero)
def _nonzero(a: Lazy) -> tuple[Array, ...]:
    mask = _as_mask(a)

    def along(axis: int) -> Array:
        node = Select((mask.size,), _INDEX, (mask,), axis)
        return _selection(node, lambda x: da.nonzero(x)[axis], a)

    return tuple(map(along, range(mask.ndim)))


@function(np.flatnonzero)
def _flatnonzero(a: Lazy) -> Array:
    mask = build.reshape(_as_mask(a), (a.node.size,))
    return _selection(Select(mask.shape, _INDEX, (mask,), 0), da.flatnonzero, a)


@function(np.where, maps=True)
def _where(condition: Any, *choices: Any) -> Any:
    require(len(choices) in (0, 2))
    return where(condition, *choices) if choices else _nonzero(condition)

"""``x[...]``, and the selections whose length only the values decide."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from contractile.api.array import Array, as_array
from contractile.api.numpy import aliases, by_dask, by_numpy
from contractile.api.numpy.elementwise import where
from contractile.api.numpy.handlers import (
    Operation,
    Shared,
    as_ours,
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
from contractile.dask_interop.operands import Blocks
from contractile.ir import Load, Node, Pick, Select, build, in_order
from contractile.ir.ops.gather import gather, gather_along

_INDEX = np.dtype(np.intp)
_LARGE_TABLE_BYTES = 2**22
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
    arrays = [n for n, item in enumerate(items) if getattr(item, "ndim", 0)]
    require(len(arrays) <= 1 and not _is_dasks_to_gather(node, items))
    picked, array = _picked(node, _spelled_out(items, node.ndim))
    if array is None:
        if not picked.ndim and not any(item is ... for item in items):
            return picked
        if is_basic([x for x in given if not isinstance(x, Lazy)]):
            # A lazy integer stands for a NumPy scalar, which gives a view, or for an
            # array of rank 0, which gives a copy.
            return Shared(picked, "view" if is_basic(given) else "view or copy")
        return picked
    # Beside an array, integers count as arrays. If anything stands between them,
    # NumPy puts their axis first.
    kinds = int | np.ndarray | Node
    advanced = [n for n, item in enumerate(items) if isinstance(item, kinds)]
    indices, axis, own_axis = array
    if not outer and advanced[-1] - advanced[0] >= len(advanced):
        others = [n for n in range(picked.ndim) if n != axis]
        picked, axis = build.transpose(picked, [axis, *others]), 0
    if isinstance(indices, Node):
        return gather(picked, indices, axis, own_axis)
    if indices.ndim == 1:
        return picked
    return build.reshape(
        picked, (*picked.shape[:axis], *indices.shape, *picked.shape[axis + 1 :])
    )


def _is_dasks_to_gather(table: Node, items: Sequence[Any]) -> bool:
    """Tell whether a lazy vector indexes a large array that Dask's tasks compute.

    Each of our tasks would hold all of those blocks, where Dask takes one at a time.
    """
    indices = [x for x in items if not (x is ... or isinstance(x, slice))]
    if len(indices) != 1 or not isinstance(indices[0], Node) or indices[0].ndim != 1:
        return False
    return table.nbytes > _LARGE_TABLE_BYTES and any(
        isinstance(x, Load) and isinstance(x.origin, Blocks) for x in in_order([table])
    )


def _outer_getitem(a: Lazy, index: Any) -> Node | Shared | Array:
    return _getitem(a, index, outer=True)


class _Indexed(NamedTuple):
    """An index, with its axis in the result so far and in the user's array."""

    indices: Any
    axis: int
    own_axis: int


def _picked(node: Node, items: Sequence[Any]) -> tuple[Node, _Indexed | None]:
    """Index each axis by itself, and return the result with any array among the items.

    A NumPy array is applied as a vector. A lazy one is not applied: its axis is whole.
    """
    picks: list[Pick] = []
    shape: list[int] = []
    array, lazy_scalars = None, list[_Indexed]()
    for item in items:
        if item is None:
            shape.append(1)
            continue
        if getattr(item, "ndim", 0):
            array = _Indexed(item, len(shape) - len(lazy_scalars), len(picks))
        elif isinstance(item, Node):
            lazy_scalars.append(_Indexed(item, len(shape), len(picks)))
        places = _places(item, len(picks), node.shape[len(picks)])
        picks.append(Pick(None if isinstance(item, int) else len(shape), places))
        shape += [] if isinstance(item, int) else [len(places)]
    node = build.view(node, picks, tuple(shape))
    for scalar in reversed(lazy_scalars):
        node = gather(node, *scalar)
    return node, array


@composed(np.take)
def _take(a: Any, indices: Any, axis: Any = None) -> Any:
    if not isinstance(indices, da.Array):
        indices = np.asarray(_item(indices))
    require(indices.dtype.kind in "iu")
    a = as_ours(a).copy()  # The result is never a view, even for a lazy scalar.
    if axis is None:
        a, axis = a.flatten(), 0
    return a[(*[slice(None)] * normalize_axis_index(axis, a.ndim), indices)]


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
    if isinstance(indices, np.ndarray) and indices.size:
        ends = [int(indices.min()), int(indices.max())]
        _require_inside(ends, axis, table.shape[axis])
    return gather_along(table, places, axis)


def _item(item: Any) -> Any:
    """Normalise one item of an index to None, an ellipsis, a slice, an int, a vector
    of booleans, or integers in an array or a node."""
    if item is None or item is ...:
        return item
    if isinstance(item, Lazy):
        require(item.node.dtype.kind in "iu")
        return item.dense()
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
    """Replace the ellipsis, or add one, so that there is an item for every axis."""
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
    if isinstance(item, Node):
        return range(length)
    if isinstance(item, int):
        _require_inside([item], axis, length)
        return range(item % length, item % length + 1)
    if item.dtype == bool:
        _require_mask_fits(len(item), axis, length)
        return build.as_index(np.flatnonzero(item))
    if len(item):
        _require_inside([int(item.min()), int(item.max())], axis, length)
    return build.as_index(item.reshape(-1).astype(np.int64) % max(1, length))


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
    """Tell whether an index gives a selection of unknown length. A NumPy vector of
    booleans does not: it gives a view."""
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

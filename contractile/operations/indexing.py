"""``x[...]``, and the selections whose length only the values decide."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from contractile.array import Array, as_array
from contractile.graph import Lazy
from contractile.graph.inputs import from_node
from contractile.graph.lazy import adopted, least
from contractile.ir import Node, Pick, Select, build
from contractile.operations.dispatch import function, method, node_of, require
from contractile.operations.elementwise import where

_INDEX = np.dtype(np.intp)


@method("__getitem__")
def _getitem(a: Lazy, index: Any) -> Node | Array:
    items = list(index) if type(index) is tuple else [index]
    if len(items) == 1 and _is_mask(items[0]):
        return _masked(a, items[0])
    node = node_of(a)
    items = _spelled_out([_item(x) for x in items], node.ndim)
    # With two arrays, NumPy pairs their entries; xarray counts on Dask's refusal.
    require(sum(isinstance(x, np.ndarray) for x in items) <= 1)
    picks: list[Pick] = []
    shape: list[int] = []
    for item in items:
        if item is None:
            shape.append(1)
            continue
        places = _places(item, len(picks), node.shape[len(picks)])
        # An array's axis stays in its place, as in Dask, even apart from an integer.
        picks.append(Pick(None if isinstance(item, int) else len(shape), places))
        shape += [] if isinstance(item, int) else [len(places)]
    return build.view(node, picks, tuple(shape))


@function(np.take)
def _take(a: Lazy, indices: Any, axis: int) -> Node | Array:
    require(isinstance(a, Lazy) and axis is not None)
    item = _item(indices)
    require(np.asarray(item).dtype.kind in "iu")
    before = normalize_axis_index(axis, a.node.ndim)
    return _getitem(a, (*[slice(None)] * before, item))


def _item(item: Any) -> Any:
    """None, an ellipsis, a slice, an int, or a vector of integers or booleans."""
    if item is None or item is ...:
        return item
    if isinstance(item, slice):
        bounds = item.start, item.stop, item.step
        require(all(x is None or isinstance(x, int | np.integer) for x in bounds))
        return item
    if isinstance(item, list | tuple | range):
        require(all(isinstance(x, int | np.integer | np.bool) for x in item))
        item = np.array(item) if len(item) else np.zeros(0, _INDEX)
    if type(item) is np.ndarray and item.ndim == 1:
        require(item.dtype.kind in "biu")
        return item
    if type(item) is np.ndarray and item.ndim == 0:
        item = item[()]
    require(isinstance(item, int | np.integer) and not isinstance(item, bool))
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
    return type(item) is np.ndarray and item.dtype == bool and item.ndim > 1


def _masked(a: Lazy, given: Any) -> Array:
    mask = given if isinstance(given, Lazy) else from_node(node_of(given))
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
@method("nonzero")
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

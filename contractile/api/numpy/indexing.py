"""``x[...]``, as a view, a gather or a selection."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from contractile.api.array import Array
from contractile.api.numpy import aliases, by_dask, by_numpy, index_items, selections
from contractile.api.numpy.elementwise import where
from contractile.api.numpy.handlers import (
    Operation,
    Shared,
    dasks_method,
    function,
    node_of,
)
from contractile.api.numpy.index_arrays import Indexing
from contractile.api.numpy.index_items import basic_view, is_basic
from contractile.api.numpy.table import Unsupported, for_dask, from_dask, require
from contractile.callers import calling_module
from contractile.dask_interop import Lazy
from contractile.dask_interop.lazy import least
from contractile.dask_interop.operands import Blocks
from contractile.ir import Load, Node, Select, in_order
from contractile.ir.tracing import is_traced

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


def _expects_dasks_indexing(module: str) -> bool:
    """Dask's functions and xarray's adapter for Dask arrays count on an index array's
    axis staying in its place, and on a refusal of two such arrays."""
    return module.startswith("dask.") or module == "xarray.core.indexing"


def _getitem(a: Lazy, index: Any, *, outer: bool = False) -> Node | Shared | Array:
    given = index if type(index) is tuple else (index,)
    node, items = node_of(a), list(map(index_items.normalised, given))
    arrays = [x for x in items if getattr(x, "shape", ())]
    if outer:
        require(len(arrays) <= 1 and not any(map(_is_dasks_mask, items)))
    # A gradient can follow the places of a selection, but not its search for values.
    if len(items) == 1 and _selects_values(node, items[0]) and not is_traced(node):
        mask = items[0]
        memory = least([a.memory, getattr(mask, "memory", None)])
        search = Select((node.size,), node.dtype, (node_of(mask), node), "values")
        return selections.selection(search, memory)
    require(not _is_dasks_to_gather(node, items))
    parsed = index_items.parse(items, node.shape, outer)
    if parsed.arrays:
        indexing = Indexing(node, parsed)
        picked = indexing.read(basic_view(node, indexing.basic))
    else:
        picked = basic_view(node, parsed.basic)
    if not picked.ndim and not any(item is ... for item in items):
        return picked
    if not parsed.shape and is_basic([x for x in given if not isinstance(x, Lazy)]):
        # A lazy integer stands for a NumPy scalar, which gives a view, or for an array
        # of rank 0, which gives a copy.
        return Shared(picked, "view" if is_basic(given) else "view or copy")
    return picked


def _outer_getitem(a: Lazy, index: Any) -> Node | Shared | Array:
    return _getitem(a, index, outer=True)


def _is_dasks_mask(item: Any) -> bool:
    """Tell whether an item is a mask whose result has an unknown length in Dask."""
    return index_items.is_mask(item) and (isinstance(item, Lazy) or item.ndim != 1)


def _selects_values(node: Node, item: Any) -> bool:
    """Tell whether an item is a mask of all the axes, whose values a search finds.

    A NumPy vector of booleans is not: it gives a view.
    """
    if not (_is_dasks_mask(item) and item.shape == node.shape):
        return False
    return bool(node.ndim and node.size)


def _is_dasks_to_gather(table: Node, items: Sequence[Any]) -> bool:
    """Tell whether a lazy vector indexes a large array that Dask's tasks compute.

    Each of our tasks would hold all of those blocks, where Dask takes one at a time.
    """
    indices = [x for x in items if not (x is ... or isinstance(x, slice))]
    if len(indices) != 1 or not isinstance(index := indices[0], Lazy):
        return False
    if index.node.ndim != 1 or index_items.is_mask(index):
        return False
    return table.nbytes > _LARGE_TABLE_BYTES and any(
        isinstance(x, Load) and isinstance(x.origin, Blocks) for x in in_order([table])
    )


@function(np.where, maps=True)
def _where(condition: Any, *choices: Any) -> Any:
    require(len(choices) in (0, 2))
    return where(condition, *choices) if choices else selections.nonzero(condition)

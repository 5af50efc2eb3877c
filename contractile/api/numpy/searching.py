"""Looking values up in a table: ``searchsorted``, ``digitize`` and ``isin``.

A call gets any part of the values and the whole table. A large table is cut into
blocks instead, and the answers for the blocks are reduced.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from math import log2
from typing import Any

import numpy as np

from contractile.api.numpy.handlers import function, is_plain, node_of
from contractile.api.numpy.table import require
from contractile.dask_interop import Lazy
from contractile.dask_interop.lazy import least
from contractile.ir import Node, build
from contractile.ir.ops.apply import Output, apply, costs
from contractile.ir.ops.gather import gather
from contractile.ir.reducers import Max, Reducer, Sum
from contractile.scheduler_config import find_resources

_INDEX, _BOOL = np.dtype(np.intp), np.dtype(bool)
_BLOCK = 2**16
# A task may hold a table whole if the budget is this many times larger.
_BUDGET_SHARES = 8
# With up to so many values in a set, comparing with each is faster than a search.
_FEW = 8


def _blocks_of(table: Output) -> int:
    return table.size // table.shape[-1]


def _search_bytes(table: Output, values: Output, *_: Any) -> int:
    return table.nbytes + values.size * (48 + 16 * _blocks_of(table))


def _search_seconds(table: Output, values: Output, *_: Any) -> float:
    return 4e-9 * values.size * _blocks_of(table) * log2(1 + table.shape[-1])


def _in_each_block(search: Callable[[np.ndarray], Any], table: np.ndarray) -> Any:
    if table.ndim == 1:
        return search(table)
    return np.stack(list(map(search, table.reshape(-1, table.shape[-1]))))


@costs(workspace=_search_bytes, seconds=_search_seconds)
def places_in(table: np.ndarray, values: np.ndarray, side: Any) -> Any:
    """Find where values belong in a sorted table, or in each block of one."""
    return _in_each_block(lambda block: np.searchsorted(block, values, side), table)


@costs(workspace=_search_bytes, seconds=_search_seconds)
def members_of(table: np.ndarray, values: np.ndarray) -> Any:
    """Tell which values occur in a sorted table, or in each block of one."""

    def search(block: np.ndarray) -> Any:
        return block.take(np.searchsorted(block, values), mode="clip") == values

    return _in_each_block(search, table)


@costs(workspace=_search_bytes, seconds=_search_seconds)
def bins_of(bins: np.ndarray, values: np.ndarray, right: bool) -> Any:
    return np.digitize(values, bins, right)


def _blocks(table: Node, values: Node, memory: int | None) -> list[Node]:
    """Return a table as it is, or as a matrix of its blocks and a vector of the rest.

    Each block is searched for every value. So a table that fits is cut only if there
    are fewer values than a block has, and those searches cost about one pass over it.
    """
    if table.size <= _BLOCK or (
        values.size > _BLOCK
        and table.nbytes * _BUDGET_SHARES <= find_resources(memory).memory
    ):
        return [table]
    count = table.size // _BLOCK
    head = build.take(table, [range(count * _BLOCK)])
    rest = build.take(table, [range(head.size, table.size)])
    blocks = build.reshape(head, (count, *[1] * values.ndim, _BLOCK))
    return [blocks, rest] if rest.size else [blocks]


def _merged(reducer: Reducer, answers: list[Node], rank: int) -> Node:
    """Reduce the answers for all blocks to one answer of this rank."""
    parts = [
        build.reduce(x, [0], reducer, x.dtype) if x.ndim > rank else x for x in answers
    ]
    merge: Any = reducer.ufunc(parts[0].dtype)
    return reduce(lambda a, b: build.elementwise(merge, a, b), parts)


def _budget(*operands: Any) -> int | None:
    return least(x.memory for x in operands if isinstance(x, Lazy))


def searchsorted(
    table: Node, values: Node, side: str, memory: int | None = None
) -> Node:
    """Make ``np.searchsorted`` of a vector, under a budget of ``memory`` if given."""
    if not (table.size and values.size):
        return build.full(values.shape, 0, _INDEX)
    dtype = np.promote_types(table.dtype, values.dtype)
    table, values = build.cast(table, dtype), build.cast(values, dtype)
    answers = [
        apply(places_in, [part, values, side], [1, 0], [Output((), _INDEX)])[0]
        for part in _blocks(table, values, memory)
    ]
    return _merged(Sum(), answers, values.ndim)


@function(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Node:
    table = node_of(a)
    np.searchsorted(np.zeros([1] * table.ndim), 0, side)  # for NumPy's errors
    if sorter is not None:
        order = node_of(sorter)
        require(order.dtype.kind in "iu" and order.shape == table.shape)
        table = gather(table, order, 0)
    return searchsorted(table, node_of(v), side, _budget(a, v))


@function(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Node:
    values, table = node_of(x), node_of(bins)
    # NumPy checks the arguments. Whether lazy bins are in order is checked by the job.
    sample = np.zeros([1] * table.ndim, table.dtype) if isinstance(bins, Lazy) else bins
    np.digitize(np.zeros(1, values.dtype), sample)
    if not (table.size and values.size):
        return build.full(values.shape, 0, _INDEX)
    return apply(bins_of, [table, values, bool(right)], [1, 0], [Output((), _INDEX)])[0]


@function(np.isin)
def _isin(
    element: Any,
    test_elements: Any,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: Any = None,
) -> Node:
    """``assume_unique`` and ``kind`` only choose among NumPy's methods."""
    values, table = node_of(element), node_of(test_elements)
    np.isin(np.zeros(1, values.dtype), np.zeros(1, table.dtype), kind=kind)
    dtype = np.promote_types(table.dtype, values.dtype)
    # NumPy compares uint64 with signed integers exactly, which floats would not.
    require(dtype.kind in "biu" or {table.dtype.kind, values.dtype.kind} & set("fc"))
    values = build.cast(values, dtype)
    if not (table.size and values.size):
        return build.full(values.shape, bool(invert), _BOOL)
    is_known = is_plain(test_elements) or isinstance(
        test_elements, list | tuple | range
    )
    if is_known and table.size <= _BLOCK:
        found = _among(values, np.unique(np.asarray(test_elements, dtype)))
    else:
        table = build.reshape(build.cast(table, dtype), (table.size,))
        parts = _blocks(table, values, _budget(element, test_elements))
        answers = [_searched_for(values, _sorted(part)) for part in parts]
        found = _merged(Max(), answers, values.ndim)
    return build.elementwise(np.invert, found) if invert else found


def _among(values: Node, members: np.ndarray) -> Node:
    if len(members) > _FEW:
        return _searched_for(values, build.load(members))
    matches = [build.elementwise(np.equal, values, member) for member in members]
    return reduce(lambda a, b: build.elementwise(np.logical_or, a, b), matches)


def _sorted(table: Node) -> Node:
    return apply(np.sort, [table], [1], [Output(table.shape[-1:], table.dtype)])[0]


def _searched_for(values: Node, table: Node) -> Node:
    return apply(members_of, [table, values], [1, 0], [Output((), _BOOL)])[0]

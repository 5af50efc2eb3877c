"""``np.unique`` and its relatives, in one pass at the line that calls them.

The values decide the results' length, so this cannot wait for a job. Each piece of the
array is computed by a job of its own, and merged into a sorted table.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from contractile import driver
from contractile.api.array import Array
from contractile.api.numpy.handlers import as_planned, result_of
from contractile.api.numpy.table import composed, require
from contractile.api.statistics import small_reductions, with_values
from contractile.dask_interop import as_lazy
from contractile.dask_interop.inputs import from_node
from contractile.driver import TooLargeError
from contractile.ir import Node, View, build
from contractile.partition import amount
from contractile.scheduler_config import find_resources
from contractile.storage.regions import batches, whole

# The shares of the budget for the table, and for the reductions beneath the array.
_TABLE_SHARE, _STATISTICS_SHARE = 0.3, 0.1
# Sorting and merging a piece take up to this many bytes for each value, beside six
# copies of it. They may take this share of the budget.
_BYTES_PER_VALUE, _PIECE_SHARE = 64, 0.3
_LONGEST_PIECE = 2**23


@composed(np.unique)
def _unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The values are sorted whatever ``sorted`` says, which NumPy allows."""
    array = as_planned(ar)
    require(axis is None or (array.ndim == 1 and axis in (0, -1)))
    table = _table_of(
        array, _Table(array.dtype, equal_nan, return_index, return_counts)
    )
    values, firsts, counts = (
        x if x is None else result_of("unique", build.load(x), array)
        for x in (table.values, table.firsts, table.counts)
    )
    inverse = _inverse(array, values, table) if return_inverse else None
    results = [x for x in (values, firsts, inverse, counts) if x is not None]
    return tuple(results) if len(results) > 1 else values


@composed(np.unique_values)
def _unique_values(x: Any) -> Any:
    return _unique(x, equal_nan=False)


@composed(np.unique_counts)
def _unique_counts(x: Any) -> Any:
    found = _unique(x, return_counts=True, equal_nan=False)
    return type(np.unique_counts(0))(*found)


@composed(np.unique_inverse)
def _unique_inverse(x: Any) -> Any:
    found = _unique(x, return_inverse=True, equal_nan=False)
    return type(np.unique_inverse(0))(*found)


@composed(np.unique_all)
def _unique_all(x: Any) -> Any:
    found = _unique(x, True, True, True, equal_nan=False)
    return type(np.unique_all(0))(*found)


class _Table:
    """The sorted distinct values so far, and any first places and counts."""

    def __init__(self, dtype: np.dtype, equal_nan: bool, firsts: bool, counts: bool):
        self.equal_nan = equal_nan
        self.values = np.empty(0, dtype)
        self.firsts = np.empty(0, np.intp) if firsts else None
        self.counts = np.empty(0, np.intp) if counts else None
        self.row_bytes = dtype.itemsize + 8 * (bool(firsts) + bool(counts))

    def add(self, piece: np.ndarray, start: int, room: int) -> None:
        """Merge the values whose flat positions begin at ``start``."""
        # NumPy's choice among complex values with NaN depends on their order.
        require(piece.dtype.kind != "c" or not np.isnan(piece).any())
        values, counts = np.unique(piece, return_counts=True, equal_nan=self.equal_nan)
        places = np.searchsorted(self.values, values, "right")
        known = np.zeros(len(values), bool)
        if len(self.values):
            before = self.values[places - 1]
            known = before == values
            if self.equal_nan:
                known |= (before != before) & (values != values)
        if self.counts is not None:
            self.counts[places[known] - 1] += counts[known]
        if known.all():
            return
        new, places = ~known, places[~known]
        if (nbytes := (len(self.values) + len(places)) * self.row_bytes) > room:
            raise TooLargeError(
                f"np.unique needs its distinct values in memory, but they take over "
                f"{amount(nbytes, 'B')}, and the budget leaves {amount(room, 'B')} "
                "for them. Raise the setting contractile.memory, or count the values "
                "in bins with np.histogram"
            )
        if self.firsts is not None:
            firsts = np.unique(piece, return_index=True, equal_nan=self.equal_nan)[1]
            self.firsts = np.insert(self.firsts, places, start + firsts[new])
        if self.counts is not None:
            self.counts = np.insert(self.counts, places, counts[new])
        self.values = np.insert(self.values, places, values[new])


def _table_of(array: Array, table: _Table) -> _Table:
    """Go through an array in C order, a piece at a time."""
    lazy = as_lazy(array, "ar")
    budget, node = find_resources(lazy.memory).memory, lazy.node
    if table.firsts is None and isinstance(node, View) and node.only_moves_axes:
        # Any order will do, so the transpose of a file is read in the file's order.
        axes = [pick.axis for pick in node.picks if pick.axis is not None]
        if len(set(axes)) == len(axes) and node.operands[0].size == node.size:
            node = node.operands[0]
    each = _BYTES_PER_VALUE + 6 * node.dtype.itemsize
    length = max(1, min(_LONGEST_PIECE, int(_PIECE_SHARE * budget) // each))
    if node.size > length:
        node, held = _with_statistics(node, budget)
    else:
        held = 0
    start, room = 0, int(_TABLE_SHARE * budget)
    for region in batches(whole(node.shape), (1,) * node.ndim, length):
        part = build.take(node, [range(*span) for span in region])
        left = budget - held - part.nbytes - len(table.values) * table.row_bytes
        (piece,) = driver.executable_for([from_node(part)], left).run(progress=False)
        table.add(piece.reshape(-1), start, room)
        start += piece.size
        del piece  # before the next job
    return table


def _with_statistics(node: Node, budget: int) -> tuple[Node, int]:
    """Compute the small reductions beneath a node, which every piece would repeat.

    Return the node that reads their values, and the bytes of those.
    """
    small = small_reductions(node, int(_STATISTICS_SHARE * budget))
    if not small:
        return node, 0
    lazies = list(map(from_node, small.values()))
    values = driver.executable_for(lazies, budget).run(progress=None)
    held = sum(x.nbytes for x in values)
    return with_values(node, dict(zip(small, values, strict=True))), held


def _inverse(array: Array, values: Any, table: _Table) -> Any:
    places = np.searchsorted(values, array)
    if table.equal_nan or not np.isnan(table.values[-2:]).sum() > 1:
        return places
    # Each NaN is a value of its own, and they stand in the order of their positions.
    missing = np.isnan(array)
    return places + np.where(missing, np.cumsum(missing).reshape(array.shape) - 1, 0)

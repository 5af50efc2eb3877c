"""Reducing the rows of an array into the groups that labels name, with NumPy.

The rows and the groups lie along the first axis of each array. The time depends on the
number of rows, and hardly on the number of groups.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from contractile.ir.reducers import Reducer
from contractile.ir.reducers.base import NO_INDEX

PIECE = 2**14
"""The elements that are scattered at once, so that their indices stay in cache."""
WIDE_ROW = 2**10
"""From this many elements on, a row repays a ufunc call of its own."""
_INDEXED_SECONDS, _IN_A_ROW_SECONDS, _ROW_SECONDS = 4e-9, 1e-9, 3e-6

ScatterRows = Callable[[np.ufunc, np.ndarray, np.ndarray, np.ndarray], None]


def require_below(labels: np.ndarray, size: int) -> None:
    """Raise IndexError if some label names a group that does not exist."""
    if labels.size and (largest := int(labels.max())) >= size:
        raise IndexError(
            f"group_reduce: a label is {largest}, but with size={size} each must be "
            f"less than {size}; give a negative label to what is to be left out"
        )


def as_rows(
    values: np.ndarray, labels: np.ndarray, axis: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return flat labels, after the values with the labels' axes as one first axis."""
    values = np.moveaxis(values, range(axis, axis + labels.ndim), range(labels.ndim))
    return values.reshape(labels.size, *values.shape[labels.ndim :]), labels.reshape(-1)


def scatter_into(
    reducer: Reducer,
    tables: Sequence[np.ndarray],
    labels: np.ndarray,
    values: np.ndarray,
    scatter_rows: ScatterRows,
) -> None:
    """Update the states of a reducer that has a ufunc, or else of a mean."""
    if (ufunc := reducer.ufunc(tables[0].dtype)) is not None:
        scatter_rows(ufunc, tables[0], labels, values)
        return
    present = np.broadcast_to(True, values.shape)
    if reducer.skip_nan:
        values, present = without_nan(values)
    scatter_rows(np.add, tables[0], labels, present)
    scatter_rows(np.add, tables[1], labels, values)


def sorted_update(
    reducer: Reducer,
    tables: Sequence[np.ndarray],
    labels: np.ndarray,
    values: np.ndarray,
    positions: np.ndarray,
) -> None:
    """Update the states of any reducer, by sorting the rows into their groups.

    The groups that have equally many rows make one dense block, and so one update. A
    reducer that needs ``positions`` must keep them in the last array of its state.
    """
    order = np.argsort(labels, kind="stable")
    labels = labels[order]
    starts = np.flatnonzero(np.diff(labels, prepend=-1))
    counts = np.diff(starts, append=len(labels))
    for count in np.unique(counts):
        firsts, columns = starts[counts == count], np.arange(count)
        rows, groups = order[firsts[:, None] + columns], labels[firsts]
        own = [np.empty((len(groups), *x.shape[1:]), x.dtype) for x in tables]
        reducer.reset(own)
        block = np.moveaxis(values[rows], 1, -1)
        reducer.update(own, block, columns if reducer.needs_indices else None)
        if reducer.needs_indices:  # Turn columns of the block into positions.
            found = own[-1].reshape(len(groups), -1)
            at = np.take_along_axis(positions[rows], np.minimum(found, count - 1), 1)
            np.copyto(found, at, where=found != NO_INDEX)
        state = [table[groups] for table in tables]
        reducer.merge(state, own)
        for table, updated in zip(tables, state, strict=True):
            table[groups] = updated


def without_nan(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the values with 0 in the place of NaN, and a mask of the others."""
    present = values == values
    if values.dtype.char not in "efd":
        return np.where(present, values, 0), present
    # Multiplying the bits is several times as fast as choosing.
    return (values.view(f"i{values.itemsize}") * present).view(values.dtype), present


def element_seconds(width: int) -> float:
    """Return the time of ``scatter_rows`` for an element of rows this long."""
    if width < WIDE_ROW:
        return _INDEXED_SECONDS
    return _IN_A_ROW_SECONDS + _ROW_SECONDS / width


def scatter_rows(
    ufunc: np.ufunc, table: np.ndarray, labels: np.ndarray, values: np.ndarray
) -> None:
    """Combine each row of ``values`` into the row of ``table`` that its label names.

    The labels have the dtype ``intp`` and are in range. The table's strides are not
    negative.
    """
    width = prod(table.shape[1:])
    if width >= WIDE_ROW and abs(values.strides[0]) > values.itemsize:
        for label, row in zip(labels.tolist(), values, strict=True):
            target = table[label]
            ufunc(target, row, out=target)
        return
    # ``ufunc.at`` has a fast loop only for one axis and one dtype, so the table is
    # addressed as the run of memory that it spans.
    steps = [stride // table.itemsize for stride in table.strides]
    span = 1 + sum((n - 1) * step for n, step in zip(table.shape, steps, strict=True))
    dtype = np.dtype(table.dtype.type)  # An equal dtype is not enough for that loop.
    flat = as_strided(table, (span,), (table.itemsize,)).view(dtype)
    columns = np.zeros((), np.intp)
    for length, step in zip(table.shape[1:], steps[1:], strict=True):
        columns = np.add.outer(columns, np.arange(length) * step)
    rows = max(1, PIECE // width)
    for start in range(0, len(labels), rows):
        piece = slice(start, start + rows)
        places = np.add.outer(labels[piece] * steps[0], columns)
        terms = values[piece].astype(dtype, order="C", copy=False)
        ufunc.at(flat, places.ravel(), terms.ravel().view(dtype))


def renumbered(labels: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct labels, and the position of each label among them.

    Unlike ``np.unique`` this does not sort, which would take most of an update's time.
    """
    position, rows = np.empty(size, np.intp), np.arange(len(labels))
    position[labels] = rows  # One row of each group is left standing.
    distinct = labels[position[labels] == rows]
    position[distinct] = rows[: len(distinct)]
    return distinct, position[labels]


def moments(
    tables: Sequence[np.ndarray],
    labels: np.ndarray,
    values: np.ndarray,
    skip_nan: bool,
    scatter_rows: ScatterRows,
) -> None:
    """Fill tables of zeros with each group's count, mean and squared deviations.

    Two passes keep a small variance about a large mean accurate.
    """
    count, mean, squares = tables
    if skip_nan:
        values, present = without_nan(values)
        scatter_rows(np.add, count, labels, present)
    else:
        count.T[...] = np.bincount(labels, minlength=len(count))
    values = values.astype(mean.dtype)
    scatter_rows(np.add, mean, labels, values)
    mean /= np.maximum(count, 1)
    values -= mean[labels]
    if skip_nan:
        np.copyto(values, 0, where=~present)
    values *= values.conj()
    scatter_rows(np.add, squares, labels, values.real)

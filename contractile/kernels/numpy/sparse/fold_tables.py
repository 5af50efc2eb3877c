"""Each reducer's state for one slice of a sparse matrix, as flat tables.

A *cell* is one element of the result's slice. The stored entries are combined into
their cells one by one, and the absent ones all at once, from their count.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from contractile.ir.entries import Entries
from contractile.ir.reducers import ArgExtreme, Mean, Reducer, Variance
from contractile.ir.reducers.base import INDEX, NO_INDEX, double_of

Offsets = tuple[np.ndarray | int, ...]
"""For each axis of a slice, its positions' offsets in a table, or else their stride.

That is 0 if the axis is reduced.
"""


class Target(NamedTuple):
    """Where the positions along one axis of a slice go in the result."""

    axis: int
    """The result's axis, if it has one for them."""
    length: int
    places: np.ndarray | int
    """Each position's place, or their stride. One of ``length`` leaves it out."""
    counts: np.ndarray
    """How many positions go to each place."""


class Table(NamedTuple):
    """A slice, and how its entries are combined into cells."""

    pieces: Iterable[Entries]
    targets: Sequence[Target]
    offsets: Offsets
    combine: Callable[[np.ufunc, np.ndarray, Entries], None]

    @property
    def cells(self) -> int:
        return len(self.targets[0].counts) * len(self.targets[1].counts)

    def sizes(self) -> np.ndarray:
        """Return for how many values, stored or not, each cell stands."""
        return np.multiply.outer(*(x.counts for x in self.targets)).reshape(-1)

    def batches(self) -> Iterator[tuple[Entries, np.ndarray]]:
        """Yield the entries a few at a time, with the cell of each."""
        for batch in (x for piece in self.pieces for x in piece.batches()):
            yield batch, cells_of(self.offsets, batch)

    def tally(self, counts: np.ndarray, piece: Entries, step: int) -> None:
        steps = np.full(len(piece.values), step, np.int8)
        self.combine(np.add, counts, piece._replace(values=steps))


def line_offsets(offsets: Offsets, piece: Entries) -> np.ndarray:
    return _at(offsets[piece.axis], piece.lines)


def is_by_line(offsets: Offsets, piece: Entries) -> bool:
    """Tell whether all entries of a line go to one cell."""
    return isinstance(across := offsets[1 - piece.axis], int) and not across


def cells_of(offsets: Offsets, piece: Entries) -> np.ndarray:
    cells = line_offsets(offsets, piece).repeat(piece.lengths)
    if not is_by_line(offsets, piece):
        cells += _at(offsets[1 - piece.axis], piece.indices)
    return cells


def _at(offsets: np.ndarray | int, positions: np.ndarray) -> np.ndarray:
    if isinstance(offsets, int):
        return positions if offsets == 1 else positions * np.int64(offsets)
    return offsets.take(positions, mode="wrap")


def combined(reducer: Reducer, table: Table, dtype: np.dtype) -> np.ndarray:
    """Return the sums or the extremes. Sums of floats are in double precision."""
    ufunc = reducer.ufunc(dtype)
    assert ufunc is not None
    dtype = double_of(dtype) if reducer.adds and dtype.kind in "fc" else dtype
    reducer.reset([total := np.empty(table.cells, dtype)])
    absent = None if reducer.adds else table.sizes()
    for piece in table.pieces:
        table.combine(ufunc, total, piece)
        if absent is not None:
            table.tally(absent, piece, -1)
    if absent is not None:
        ufunc(total, dtype.type(0), out=total, where=absent > 0)
    return total


def moments(
    reducer: Mean | Variance, table: Table, dtype: np.dtype
) -> list[np.ndarray]:
    """Return the state of a mean or of a variance, which takes a second pass."""
    sizes, total = table.sizes(), np.zeros(table.cells, dtype)
    absent = sizes.copy() if isinstance(reducer, Variance) else None
    for piece in table.pieces:
        if absent is not None:
            table.tally(absent, piece, -1)
        if reducer.skip_nan and (is_nan := np.isnan(piece.values)).any():
            table.tally(sizes, piece.only(np.flatnonzero(is_nan)), -1)
            piece = piece._replace(values=np.where(is_nan, 0, piece.values))
        table.combine(np.add, total, piece)
    if absent is None:
        return [sizes, total]
    mean = np.divide(total, sizes, out=total, where=sizes > 0)
    squares = np.square(abs(mean))
    # The square of a mean that is not finite must not count where nothing is absent.
    np.multiply(squares, absent, out=squares, where=absent > 0)
    squares[absent == 0] = 0
    for batch, cells in table.batches():
        terms = np.square(abs(batch.values - mean.take(cells)))
        if reducer.skip_nan:
            terms[np.isnan(batch.values)] = 0
        table.combine(np.add, squares, batch._replace(values=terms))
    return [sizes, mean, squares]


def best(
    reducer: ArgExtreme, table: Table, dtype: np.dtype, steps: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the extremes, and the flat index of the first of each.

    ``steps`` say how far each axis moves that index.
    """

    def indices_of(batch: Entries) -> np.ndarray:
        lines = (batch.lines * steps[batch.axis]).repeat(batch.lengths)
        return lines + batch.indices * np.int64(steps[1 - batch.axis])

    values = combined(reducer.extreme, table, dtype)
    first, nonzero = np.full(table.cells, NO_INDEX), np.zeros(table.cells, INDEX)
    for batch, cells in table.batches():
        wins = (batch.values == values.take(cells)) | (batch.values != batch.values)
        if wins.any():
            places = np.flatnonzero(wins)
            found = batch.only(places)._replace(values=indices_of(batch)[places])
            table.combine(np.minimum, first, found)
        table.combine(np.add, nonzero, batch._replace(values=batch.values != 0))
    # Where zero wins, search by halves for the end of the nonzeros at the start.
    low, high = np.zeros(table.cells, INDEX), np.where(values == 0, nonzero, 0)
    while (is_open := low < high).any():
        middle = (low + high) // 2
        nonzero[...] = 0
        for batch, cells in table.batches():
            before = (indices_of(batch) <= middle.take(cells)) & (batch.values != 0)
            table.combine(np.add, nonzero, batch._replace(values=before))
        is_full = nonzero > middle
        np.copyto(low, middle + 1, where=is_open & is_full)
        np.copyto(high, middle, where=is_open & ~is_full)
    np.copyto(first, low, where=values == 0)
    return values, first

"""Reading a gather whose table is too large to hold, or is mostly not wanted.

The indices are read a batch at a time and sorted. Then each stretch of the table that
they fall in is read once for that batch.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod

import numpy as np

from contractile.contraction import Region
from contractile.ir import Node
from contractile.ir.formula import Places, formula_of, in_place
from contractile.ir.ops.gather import Gather, Lookup
from contractile.kernels import Workspace
from contractile.partition.request import Layout
from contractile.partition.virtual.base import (
    IN_MEMORY_RATE,
    Virtual,
    VirtualRead,
    lowered,
    piece_bytes,
    pieces,
    values_of,
    view_of,
    virtual_read,
)
from contractile.recipe import PIECE_POINTS
from contractile.storage.base import Source
from contractile.storage.regions import batches, volume, whole, within

_log = logging.getLogger(__name__)
_BATCH = 2**17
# Sorting a batch takes up to six arrays of intp, and some masks.
_BYTES_PER_INDEX = 52
# Reading so many bytes that are not wanted costs about as much as one more call.
_GAP_BYTES = 2**16
# A table is read whole if it is small, or at most so many times the result's size.
_SMALL_TABLE_BYTES, _MOST_UNWANTED = 2**20, 4


@lowered.register
def _(node: Gather, room: int) -> Node:
    """Fuse a gather into its stage if what each index chooses from fits in ``room``."""
    node = node.without_transpose()
    (table, indices), shared = node.operands, node.lookup.shared
    _, leaves = formula_of(in_place(table), lambda x: x.is_elementwise)
    nbytes = sum(x.nbytes for x in {table, *(leaf for leaf, _ in leaves)})
    nbytes //= prod(indices.shape[n] for n in shared)
    if nbytes > room:
        _log.debug("do not fuse %s: its table has %d of %d bytes", node, nbytes, room)
        return node
    if nbytes > _SMALL_TABLE_BYTES and table.size > _MOST_UNWANTED * node.size:
        _log.debug("do not fuse %s: it wants little of its table", node)
        return node
    _log.debug("fuse %s: its table has %d of %d bytes", node, nbytes, room)
    return replace(node, fused=True)


@virtual_read.register
def _(node: Gather) -> VirtualRead:
    return GatherRead(node.lookup, node.operands[0].shape[node.lookup.axis])


@dataclass(frozen=True)
class _Scans:
    """The cost of a gather, which for many indices is a scan of the table per batch."""

    axes: tuple[int, ...]
    """The axes of the result that only the indices have."""
    length: int
    unit: int
    """How many positions of the table one index alone costs as much as."""

    def values_held(self, sides: Sequence[int]) -> int:
        return prod(sides)

    def read_factor(self, sides: Sequence[int]) -> float:
        count = min(_BATCH, prod(sides[axis] for axis in self.axes))
        return max(1, min(self.unit, self.length / count))


@dataclass(frozen=True)
class GatherRead(VirtualRead):
    lookup: Lookup
    length: int
    """That of the table's indexed axis."""

    def layout(
        self, node: Node, operands: Sequence[Node], layouts: Sequence[Layout]
    ) -> Layout:
        lookup, (table, indices), (ours, theirs) = self.lookup, operands, layouts
        places = (lookup.indices[axis] for axis in theirs.order)
        own = tuple(x for x in places if x is not None and x not in lookup.table)
        order, chunks = list[int](), [1] * node.ndim
        for axis in ours.order:
            if axis == lookup.axis:
                order += own
            elif (place := lookup.table[axis]) is not None:
                order.append(place)
                chunks[place] = ours.chunks[axis]
        overhead = ours.overhead + theirs.overhead + piece_bytes(table, ours)
        overhead += piece_bytes(indices, theirs, _BATCH)
        overhead += min(_BATCH, indices.size) * (_BYTES_PER_INDEX + 8 * indices.ndim)
        overhead += min(PIECE_POINTS, node.size) * node.dtype.itemsize
        # Any index may fall in any of Dask's blocks, so a task fetches them all.
        overhead += int(ours.fetched * table.nbytes)
        near = _near(table.shape, ours.order, lookup.axis, table.dtype)
        scans = _Scans(own, self.length, max(near, ours.chunks[lookup.axis]))
        share = indices.nbytes / node.nbytes
        return replace(
            ours,
            order=(*(n for n in range(node.ndim) if n not in order), *order),
            chunks=tuple(chunks),
            pieces=(),
            streams=0,
            overhead=overhead,
            read_rate=1
            / (1 / ours.read_rate + 1 / IN_MEMORY_RATE + share / theirs.read_rate),
            spread=ours.spread + share * theirs.spread,
            # A region that is narrow along the table's axes needs as many indices.
            fetched=theirs.fetched * indices.dtype.itemsize / node.dtype.itemsize,
            copies=ours.copies + theirs.copies,
            backend=ours.backend or theirs.backend,
            scaling=scans if ours.spread else None,
        )

    def needs(self, region: Region) -> Iterator[tuple[int, Region]]:
        yield 0, self._table_box(region, (0, self.length))
        yield 1, _box(self.lookup.indices, region)

    def read(
        self, of: Virtual, region: Region, out: np.ndarray, room: Workspace
    ) -> None:
        table, source, lookup = of.sources[0], of.sources[1], self.lookup
        for cell, width in self._cells(table, region):
            for piece in pieces(source, _box(lookup.indices, cell), _BATCH):
                held = values_of(source, piece, room, "indices")
                for batch in batches(piece, (1,) * len(piece), _BATCH):
                    indices = held[within(batch, piece)]
                    lookup.check(indices, self.length)
                    positions = np.array(indices, np.intp, order="C")
                    positions[positions < 0] += self.length
                    part = _narrowed(cell, lookup.indices, batch)
                    target = out[within(part, region)]
                    self._read_batch(table, part, positions, width, target, room)

    def _cells(self, table: Source, region: Region) -> Iterator[tuple[Region, int]]:
        """Cut a region along the table's own axes. Each part comes with the most
        positions of the indexed axis that can be held for it at once."""
        axis, box = self.lookup.axis, self._table_box(region, (0, self.length))
        if view_of(table, box) is not None:
            yield region, self.length
            return
        count = PIECE_POINTS // prod(table.chunks)
        for n in table.order[table.order.index(axis) + 1 :]:
            (start, stop), chunk = box[n], table.chunks[n]
            count //= (stop - 1) // chunk - start // chunk + 1
        width = min(self.length, max(1, count) * table.chunks[axis])
        for piece in pieces(table, self._table_box(region, (0, width))):
            yield _narrowed(region, self.lookup.table, piece), width

    def _read_batch(
        self,
        table: Source,
        part: Region,
        positions: np.ndarray,
        width: int,
        out: np.ndarray,
        room: Workspace,
    ) -> None:
        """Fill ``out`` with a part of the result, whose indices are ``positions``."""
        lookup = self.lookup
        # The indices are applied a few at a time, since each may stand for a long row.
        most = max(1, PIECE_POINTS * positions.size // volume(part))
        if width == self.length:
            first, last = int(positions.min()), int(positions.max())
            box = self._table_box(part, (first, last + 1))
            values = values_of(table, box, room, "table")
            positions -= first
            for some in batches(whole(positions.shape), (1,) * positions.ndim, most):
                piece = _narrowed(whole(out.shape), lookup.indices, some)
                held = _narrowed(whole(values.shape), _in_table(lookup), some)
                lookup.look_up(
                    values[within(held, whole(values.shape))],
                    positions[within(some, whole(positions.shape))],
                    out[within(piece, whole(out.shape))],
                )
            return
        target = lookup.result_view(out)
        order = np.argsort(positions, axis=None)
        rising = positions.reshape(-1)[order]
        for start, stop in self._stretches(table, rising, width):
            first, last = int(rising[start]), int(rising[stop - 1])
            box = self._table_box(part, (first, last + 1))
            values = lookup.table_view(values_of(table, box, room, "table"))
            for at in range(start, stop, most):
                chosen = slice(at, min(stop, at + most))
                places = np.unravel_index(order[chosen], positions.shape or (1,))
                index = (rising[chosen] - first, *(places[n] for n in lookup.shared))
                (target if positions.ndim else target[None])[places] = values[index]

    def _stretches(
        self, table: Source, rising: np.ndarray, width: int
    ) -> Iterator[tuple[int, int]]:
        """Divide sorted positions into the runs that are each served by one read."""
        axis = self.lookup.axis
        ends = np.diff(rising // width) != 0
        near = _near(table.shape, table.order, axis, table.dtype)
        ends |= np.diff(rising) > max(near, table.chunks[axis])
        marks = np.concatenate([[0], np.flatnonzero(ends) + 1, [len(rising)]])
        return pairwise(map(int, marks))

    def _table_box(self, region: Region, span: tuple[int, int]) -> Region:
        box, axis = _box(self.lookup.table, region), self.lookup.axis
        return (*box[:axis], span, *box[axis + 1 :])


def _near(
    shape: Sequence[int], order: Sequence[int], axis: int, dtype: np.dtype
) -> int:
    """Return the distance along an axis within which one read is cheaper than two."""
    row = prod(shape[n] for n in order[order.index(axis) + 1 :]) * dtype.itemsize
    return max(1, _GAP_BYTES // row)


def _in_table(lookup: Lookup) -> Places:
    """Return the table's axis for each axis of the indices, where they share one."""
    return tuple(
        lookup.table.index(place) if n in lookup.shared else None
        for n, place in enumerate(lookup.indices)
    )


def _box(places: Places, region: Region) -> Region:
    """Return the box of an operand that lies along a region of the result."""
    return tuple((0, 1) if place is None else region[place] for place in places)


def _narrowed(region: Region, places: Places, box: Region) -> Region:
    """Return the part of a region that lies along a box of an operand."""
    spans = dict(zip(places, box, strict=True))
    return tuple(spans.get(axis, span) for axis, span in enumerate(region))

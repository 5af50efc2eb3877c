"""Reading a gather whose table is too large to hold, or is mostly not wanted.

The indices are taken a batch at a time, and put in the table's order. A batch then
reads the stretches that it falls in, or else, from a plain file, just its own rows.
``gather_costs`` has the rule, and ``shuffles`` avoids both where they are slow.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from contractile.contraction import Region, Shape
from contractile.ir import Node
from contractile.ir.formula import Places, formula_of, in_place
from contractile.ir.ops.gather import Gather, Lookup
from contractile.kernels import Workspace
from contractile.partition.request import Layout
from contractile.partition.virtual import gather_costs as costs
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
from contractile.storage import strided
from contractile.storage.base import Source, Stream, extent
from contractile.storage.regions import batches, intersect, volume, whole, within

_log = logging.getLogger(__name__)
# Sorting a batch and finding its runs takes up to seven arrays of intp, and some masks.
_BYTES_PER_INDEX = 60
_INDEX_SECONDS = 2e-8
# A table is read whole if it is small, or at most so many times the result's size.
_SMALL_TABLE_BYTES, _MOST_UNWANTED = 2**20, 4
_BAND_BYTES = 2**11


@lowered.register
def _(node: Gather, room: int) -> Node:
    """Fuse a gather into its stage if what each index chooses from fits in ``room``."""
    if node.lookup.in_shuffle:
        return node
    node = node.without_transpose()
    (table, indices), shared = node.operands, node.lookup.shared
    _, leaves = formula_of(in_place(table), lambda x: x.is_elementwise)
    nbytes = sum(x.nbytes for x in {table, *(leaf for leaf, _ in leaves)})
    nbytes //= prod(indices.shape[n] for n in shared)
    if table.size <= node.size and any(leaf.reduces for leaf, _ in leaves):
        # The stage may compute a band of its columns at a time, and never store it.
        nbytes = min(nbytes, table.shape[node.lookup.axis] * _BAND_BYTES)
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
    length = node.operands[0].shape[node.lookup.axis]
    return GatherRead(node.lookup, length, _count(node))


def table_reads(node: Gather, layout: Layout) -> costs.TableReads:
    """Model the reads of a gather whose table has this layout."""
    lookup, table = node.lookup, node.operands[0]
    axis, itemsize = lookup.axis, lookup.itemsize
    stride = costs.stride_of(table.shape, layout.order, axis, itemsize)
    width = costs.cell_width(table.shape, layout.chunks, layout.order, lookup)
    seeks = layout.streams > 0 and width < table.shape[axis]
    if lookup.shared:  # Each index wants one of the shared positions.
        stride = costs.stride_of(_unshared(table, lookup), layout.order, axis, itemsize)
    return costs.TableReads(
        lookup, table.shape[axis], _count(node), stride, layout.chunks[axis], seeks
    )


def _count(node: Gather) -> int:
    """Count the indices that choose from the same positions."""
    indices = node.operands[1]
    return indices.size // prod(indices.shape[n] for n in node.lookup.shared)


def _unshared(table: Node, lookup: Lookup) -> Shape:
    shared = _in_table(lookup)
    return tuple(1 if n in shared else side for n, side in enumerate(table.shape))


@dataclass(frozen=True)
class GatherRead(VirtualRead):
    lookup: Lookup
    length: int
    """That of the table's indexed axis."""
    total: int
    """The number of indices that choose from the same positions."""

    def layout(
        self, node: Node, operands: Sequence[Node], layouts: Sequence[Layout]
    ) -> Layout:
        assert isinstance(node, Gather)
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
        points = lookup.cell
        overhead = max(ours.overhead, theirs.overhead)
        overhead += piece_bytes(table, ours, max(points, lookup.bucket))
        overhead += piece_bytes(indices, theirs, lookup.batch)
        overhead += min(lookup.batch, indices.size) * (
            _BYTES_PER_INDEX + 8 * indices.ndim
        )
        overhead += min(_taken_points(lookup), node.size) * node.dtype.itemsize
        # Any index may fall in any of Dask's blocks, so a task fetches them all.
        overhead += int(ours.fetched * table.nbytes)
        reads, share = table_reads(node, ours), indices.nbytes / node.nbytes
        count = min(lookup.batch, self.total)
        per_index = (
            _INDEX_SECONDS + bool(ours.spread) * reads.call_seconds(count) / count
        )
        seconds = 1 / ours.read_rate + 1 / IN_MEMORY_RATE + share / theirs.read_rate
        seconds += per_index * indices.size / node.nbytes
        if is_chunked := prod(ours.chunks) > 1:
            seconds += ours.request_seconds / (prod(ours.chunks) * lookup.itemsize)
        spread = ours.spread + share * theirs.spread
        tables = [x for x in lookup.table if x is not None and x not in lookup.indices]
        width = costs.cell_width(table.shape, ours.chunks, ours.order, lookup)
        scaling = costs.GatherScaling(
            reads,
            own,
            tuple(tables),
            prod(node.shape[n] for n in tables),
            max(points // width, prod(chunks)),
            1 - ours.spread / (spread or 1),
        )
        return replace(
            ours,
            order=(*(n for n in range(node.ndim) if n not in order), *order),
            chunks=tuple(chunks),
            pieces=(),
            repeats=(),
            streams=0,
            overhead=overhead,
            read_rate=1 / seconds,
            request_seconds=0.0 if is_chunked else ours.request_seconds,
            spread=spread,
            # A region that is narrow along the table's axes needs as many indices.
            fetched=theirs.fetched * indices.dtype.itemsize / node.dtype.itemsize,
            copies=ours.copies + theirs.copies,
            backend=ours.backend or theirs.backend,
            scaling=scaling if ours.spread else None,
        )

    def needs(self, region: Region) -> Iterator[tuple[int, Region]]:
        yield 0, _table_box(self.lookup, region, (0, self.length))
        yield 1, _box(self.lookup.indices, region)

    def read(
        self, of: Virtual, region: Region, out: np.ndarray, room: Workspace
    ) -> None:
        source, lookup = of.sources[1], self.lookup
        with ExitStack() as files:
            reader = _Reader(self, of.sources[0], room, files)
            for cell, width in self._cells(of.sources[0], region):
                for piece in pieces(source, _box(lookup.indices, cell), lookup.batch):
                    held = values_of(source, piece, room, "indices")
                    for batch in batches(piece, (1,) * len(piece), lookup.batch):
                        indices = held[within(batch, piece)]
                        part = _narrowed(cell, lookup.indices, batch)
                        reader.read(part, indices, width, out[within(part, region)])

    def _cells(self, table: Source, region: Region) -> Iterator[tuple[Region, int]]:
        """Cut a region along the table's own axes. Each part comes with the most
        positions of the indexed axis that can be held for it at once."""
        lookup = self.lookup
        box = _table_box(lookup, region, (0, self.length))
        if view_of(table, box) is not None:
            yield region, self.length
            return
        width = costs.cell_width(extent(box), table.chunks, table.order, lookup)
        # Each cell has all of the width, so that counts as one chunk.
        axis, order = lookup.axis, table.order
        cells = [1 if n == axis else table.chunks[n] for n in order]
        flat = _table_box(lookup, region, (0, 1))
        count = max(1, lookup.cell // (width * prod(cells)))
        for piece in batches(tuple(flat[n] for n in order), tuple(cells), count):
            cell = tuple(piece[order.index(n)] for n in range(len(order)))
            yield _narrowed(region, lookup.table, cell), width


class _Reader:
    """Reads batches from a table. It holds the last stretch, and any open file."""

    def __init__(
        self, how: GatherRead, table: Source, room: Workspace, files: ExitStack
    ) -> None:
        self._how, self._lookup = how, how.lookup
        self._table, self._room, self._files = table, room, files
        self._held: tuple[Region, np.ndarray] | None = None

    def read(
        self, part: Region, indices: np.ndarray, width: int, out: np.ndarray
    ) -> None:
        """Fill ``out`` with a part of the result, which has these indices."""
        how, lookup = self._how, self._lookup
        lookup.check(indices, how.length)
        positions = np.array(indices, np.intp, order="C")
        if (first := int(positions.min())) < 0:
            positions[positions < 0] += how.length
            first = int(positions.min())
        span = first, int(positions.max()) + 1
        if width >= how.length:
            return self._read_span(part, positions, span, out)
        flat = positions.reshape(-1)
        cells = flat // width
        in_order = bool((cells[1:] >= cells[:-1]).all())
        if self._stream is not None:
            shared = prod(positions.shape[n] for n in lookup.shared)
            count = flat.size // shared
            share = None if in_order else how.length * count / how.total
            stride = self._stream.strides[lookup.axis]
            if not costs.scans(lookup, span[1] - first, flat.size, stride, share):
                del cells
                return self._read_rows(self._stream, part, positions, out)
        if in_order and positions.ndim == 1 and (lookup.bucket or self._stream):
            marks = [0, *(np.flatnonzero(np.diff(cells)) + 1).tolist(), len(flat)]
            for start, stop in pairwise(marks):
                some, local = flat[start:stop], ((start, stop),)
                at = _narrowed(whole(out.shape), lookup.indices, local)
                span = int(some.min()), int(some.max()) + 1
                self._read_span(_moved(at, part), some, span, out[_index(at)])
        else:
            del cells
            self._read_stretches(part, positions, width, out)
        return None

    def _read_span(
        self,
        part: Region,
        positions: np.ndarray,
        span: tuple[int, int],
        out: np.ndarray,
    ) -> None:
        """Read one span that holds all the positions, and look them up in any order."""
        lookup, values = self._lookup, self._values(part, span)
        positions -= span[0]
        most = self._few(part, positions)
        for some in batches(whole(positions.shape), (1,) * positions.ndim, most):
            held = _narrowed(whole(values.shape), _in_table(lookup), some)
            target = out[_index(_narrowed(whole(out.shape), lookup.indices, some))]
            lookup.look_up(values[_index(held)], positions[_index(some)], target)

    def _read_stretches(
        self, part: Region, positions: np.ndarray, width: int, out: np.ndarray
    ) -> None:
        """Sort the positions, and read each stretch that they lie close in."""
        lookup, table = self._lookup, self._table
        rising, order = _sorted(positions.reshape(-1), self._how.length)
        ends = np.diff(rising // width) != 0
        near = costs.near(table.shape, table.order, lookup.axis, lookup.itemsize)
        ends |= np.diff(rising) > max(near, table.chunks[lookup.axis])
        marks = np.concatenate([[0], np.flatnonzero(ends) + 1, [len(rising)]])
        target, most = _target(lookup, out), self._few(part, positions)
        if lookup.runs and table.is_concurrent:
            for start, stop in pairwise(map(int, marks)):
                span = int(rising[start]), int(rising[stop - 1]) + 1
                table.expect(self._widened(part, span))
        for start, stop in pairwise(map(int, marks)):
            first, last = int(rising[start]), int(rising[stop - 1])
            values = lookup.table_view(self._values(part, (first, last + 1)))
            for at in range(start, stop, most):
                chosen = slice(at, min(stop, at + most))
                places = _unravelled(order[chosen], positions.shape)
                index = (rising[chosen] - first, *(places[n] for n in lookup.shared))
                target[places] = values[index]

    def _read_rows(
        self, stream: Stream, part: Region, positions: np.ndarray, out: np.ndarray
    ) -> None:
        """Read the bytes of each row alone, in the order of the file."""
        lookup, box = self._lookup, _table_box(self._lookup, part, (0, 1))
        corner = sum(
            start * n for (start, _), n in zip(box, stream.strides, strict=True)
        )
        offsets = positions
        offsets *= stream.strides[lookup.axis]
        grid: Any = np.indices(positions.shape, sparse=True)
        for places, axis in zip(grid, _in_table(lookup), strict=True):
            if axis is not None:
                offsets += places * stream.strides[axis]
        offsets, order = _sorted(offsets.reshape(-1), int(offsets.max()) + 1)
        own = lookup.own_axes
        sides = [box[n][1] - box[n][0] for n in own]
        rows = strided.Rows(sides, [stream.strides[n] for n in own], out.dtype)
        target, most = _target(lookup, out), self._few(part, positions)
        self._held = None  # The rows take its buffer.
        for at in range(0, len(offsets), most):
            some = offsets[at : at + most]
            is_new = np.append(True, some[1:] != some[:-1])
            repeats = not is_new.all()
            starts = (some[is_new] if repeats else some) + stream.offset + corner
            buffer = self._room.take("table", (len(starts) * prod(sides),), out.dtype)
            values = rows.read(stream.file, starts, buffer)
            places = _unravelled(order[at : at + most], positions.shape)
            _put(target, places, values[np.cumsum(is_new) - 1] if repeats else values)

    @cached_property
    def _stream(self) -> Stream | None:
        if (stream := self._table.stream()) is not None:
            self._files.enter_context(stream.file)
            self._files.callback(stream.check)
        return stream

    def _widened(self, part: Region, span: tuple[int, int]) -> Region:
        """Return the box of the whole chunks or buckets in which a span lies."""
        unit = self._lookup.bucket or self._table.chunks[self._lookup.axis]
        stop = min(self._how.length, -(-span[1] // unit) * unit)
        return _table_box(self._lookup, part, (span[0] // unit * unit, stop))

    def _values(self, part: Region, span: tuple[int, int]) -> np.ndarray:
        """Return a span of the table. Whole chunks or buckets are read, and held."""
        box = _table_box(self._lookup, part, span)
        if self._held is None or intersect(self._held[0], box) != box:
            wider, self._held = self._widened(part, span), None
            self._held = wider, values_of(self._table, wider, self._room, "table")
        return self._held[1][within(box, self._held[0])]

    def _few(self, part: Region, positions: np.ndarray) -> int:
        """Return how many indices to apply at once, as each may be for a long row."""
        return max(1, _taken_points(self._lookup) * positions.size // volume(part))


def _taken_points(lookup: Lookup) -> int:
    return min(lookup.cell // 2, PIECE_POINTS // 2)


def _sorted(values: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Return non-negative integers below ``limit`` in order, and where each one was."""
    bits = len(values).bit_length()
    if limit >= 2 ** (63 - bits):
        order = np.argsort(values)
        return values[order], order
    keys = values << bits  # To sort values is several times faster than an argsort.
    keys |= np.arange(len(values))
    keys.sort()
    return keys >> bits, np.bitwise_and(keys, 2**bits - 1, out=keys)


def _put(target: np.ndarray, places: tuple[np.ndarray, ...], rows: np.ndarray) -> None:
    """Set rows of an array. Dense ones move as single items, which is much faster."""
    if rows.ndim == 2 and rows.strides[1] == target.strides[-1] == rows.itemsize:
        item = np.dtype((np.void, rows.shape[1] * rows.itemsize))
        target, rows = target.view(item)[..., 0], rows.view(item)[:, 0]
    target[places] = rows


def _target(lookup: Lookup, out: np.ndarray) -> np.ndarray:
    """View a result with one or more axes of indices, and then the table's own."""
    target = lookup.result_view(out)
    return target if lookup.indices else target[None]


def _unravelled(order: np.ndarray, shape: Shape) -> tuple[np.ndarray, ...]:
    return np.unravel_index(order, shape) if len(shape) > 1 else (order,)


def _in_table(lookup: Lookup) -> Places:
    """Return the table's axis for each axis of the indices, where they share one."""
    return tuple(
        lookup.table.index(place) if n in lookup.shared else None
        for n, place in enumerate(lookup.indices)
    )


def _table_box(lookup: Lookup, region: Region, span: tuple[int, int]) -> Region:
    box, axis = _box(lookup.table, region), lookup.axis
    return (*box[:axis], span, *box[axis + 1 :])


def _box(places: Places, region: Region) -> Region:
    """Return the box of an operand that lies along a region of the result."""
    return tuple((0, 1) if place is None else region[place] for place in places)


def _narrowed(region: Region, places: Places, box: Region) -> Region:
    """Return the part of a region that lies along a box of an operand."""
    spans = dict(zip(places, box, strict=True))
    return tuple(spans.get(axis, span) for axis, span in enumerate(region))


def _moved(local: Region, region: Region) -> Region:
    """Return a part of a region, given relative to that region's corner."""
    pairs = zip(local, region, strict=True)
    return tuple((at + start, at + stop) for (start, stop), (at, _) in pairs)


def _index(region: Region) -> tuple[Any, ...]:
    return (*(slice(*span) for span in region), ...)

"""Reading a reshape, as the boxes of its operand that hold the same values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from contractile.contraction import Region, Shape
from contractile.ir import Node, Reshape
from contractile.ir.passes.reshapes import groups
from contractile.kernels import Workspace, copy
from contractile.partition.cost import rates
from contractile.partition.request import Layout
from contractile.partition.virtual.base import (
    Virtual,
    VirtualRead,
    piece_bytes,
    pieces,
    virtual_read,
)
from contractile.recipe import PIECE_POINTS
from contractile.storage.base import Source, Stream, extent
from contractile.storage.regions import batches, intersect, volume, within
from contractile.storage.strided import Strides

# Reading so many values that are not wanted costs about as much as one more call.
_SHORT_ROW = 2**13


class _Group(NamedTuple):
    """Axes that the reshape turns into each other, and a region of the new ones."""

    old: Shape
    new: Shape
    part: Region


class _Repeat(NamedTuple):
    """Values that come so many ``times``, a ``period`` apart along some new axes."""

    times: int
    period: int
    axes: range


@dataclass(frozen=True)
class _Repeats:
    """Only the repeats that lie within one box share a read, as in ``np.kron``."""

    repeats: tuple[_Repeat, ...]

    def read_factor(self, sides: Sequence[int]) -> float:
        return prod(
            times / min(times, max(1, prod(sides[n] for n in axes) / period))
            for times, period, axes in self.repeats
        )


@virtual_read.register
def _(node: Reshape) -> VirtualRead:
    return ReshapeRead(node.operands[0].shape, node.shape)


@dataclass(frozen=True)
class ReshapeRead(VirtualRead):
    before: Shape
    after: Shape

    def layout(
        self, node: Node, operands: Sequence[Node], layouts: Sequence[Layout]
    ) -> Layout:
        (layout,), chunks = layouts, [1] * node.ndim
        for old, new in groups(self.before, self.after):
            # Find the least run of the flattened axes that is made of whole chunks.
            cut = [axis for axis in old if layout.chunks[axis] > 1]
            if not cut:
                continue
            run = layout.chunks[cut[0]] * prod(self.before[cut[0] + 1 : old.stop])
            for axis in reversed(new):
                chunks[axis] = max(1, min(node.shape[axis], run))
                run //= chunks[axis]
        apart = tuple(
            _Repeat(self.before[axis], prod(self.before[axis + 1 : old.stop]), new)
            for old, new in groups(self.before, self.after)
            for axis in old[:-1]
            if axis in layout.repeats and self.before[axis] > 1
        )
        is_c = layout.order == tuple(range(len(self.before)))
        return replace(
            layout,
            order=tuple(range(node.ndim)),
            streams=node.size if is_c and layout.streams == node.size else 0,
            chunks=tuple(chunks),
            pieces=(),
            repeats=(),
            scaling=_Repeats(apart) if apart else None,
            overhead=layout.overhead
            + piece_bytes(node, replace(layout, chunks=()), self._piece_points),
            read_rate=layout.read_rate if is_c else min(layout.read_rate, 1e9),
            request_seconds=max(layout.request_seconds, rates.PYTHON),
        )

    @property
    def _piece_points(self) -> int:
        """A vector is nearly always read straight into place, with no buffer."""
        return PIECE_POINTS if len(self.after) > 1 else _SHORT_ROW

    def needs(self, region: Region) -> Iterator[tuple[int, Region]]:
        spans: list[tuple[int, int]] = []
        for group in self._groups(region):
            part = _with_whole_rows(group, _SHORT_ROW)
            first = _flat([start for start, _ in part], group.new)
            last = _flat([stop - 1 for _, stop in part], group.new)
            for ends in zip(*_boxes(first, last + 1, group.old), strict=True):
                spans.append((min(x for x, _ in ends), max(x for _, x in ends)))
        yield 0, tuple(spans)

    def read(
        self, of: Virtual, region: Region, out: np.ndarray, room: Workspace
    ) -> None:
        wider = self._widened(region)
        if wider == region and out.flags.c_contiguous:
            return self._read_dense(of.sources[0], region, out)
        if wider == region or prod(of.chunks) <= PIECE_POINTS:
            parts = pieces(of, wider, self._piece_points)
        else:  # A chunk of the wider region might be larger than ``out``.
            parts = batches(wider, (1,) * len(wider), PIECE_POINTS)
        for part in parts:
            if (wanted := intersect(part, region)) is not None:
                values = room.take(0, extent(part), out.dtype)
                self._read_dense(of.sources[0], part, values)
                copy(out[within(wanted, region)], values[within(wanted, part)])

    def stream(self, of: Virtual) -> Stream | None:
        if (found := of.sources[0].stream()) is None:
            return None
        old, new = (
            Strides.dense(0, x, of.dtype).strides for x in (self.before, self.after)
        )
        axes = zip(self.before, found.strides, old, strict=True)
        if all(length == 1 or stride == dense for length, stride, dense in axes):
            return found._replace(strides=new)
        found.file.close()  # It has been written anew, in another order.
        return None

    def _widened(self, region: Region) -> Region:
        """Extend a region to whole rows where those are short, since each part of a
        row would take a read of its own."""
        spans: list[tuple[int, int]] = []
        for group in self._groups(region):
            beside = volume(region) // volume(group.part)
            spans += _with_whole_rows(group, _SHORT_ROW // beside)
        return tuple(spans)

    def _read_dense(self, source: Source, region: Region, out: np.ndarray) -> None:
        """Read a region into a C-contiguous array, with a call for each run."""
        found = list(self._groups(region))
        flat = out.reshape([volume(group.part) for group in found])
        for each in product(*map(_runs, found)):
            box = sum((box for _, box in each), ())
            part = flat[tuple(place for place, _ in each)]
            source.read(box, part.reshape(extent(box), copy=False))

    def _groups(self, region: Region) -> Iterator[_Group]:
        for old, new in groups(self.before, self.after):
            ours = slice(new.start, new.stop)
            yield _Group(
                self.before[old.start : old.stop], self.after[ours], region[ours]
            )


def _with_whole_rows(group: _Group, most: int) -> Region:
    """Make whole the last axes of a group's region, up to ``most`` values together,
    unless the region has only one such row."""
    new, part = group.new, group.part
    for axis in range(1, len(new)):
        if prod(new[axis:]) <= most and volume(part[:axis]) > 1:
            return (*part[:axis], *((0, length) for length in new[axis:]))
    return part


def _flat(index: Sequence[int], shape: Shape) -> int:
    return sum(at * prod(shape[axis + 1 :]) for axis, at in enumerate(index))


def _runs(group: _Group) -> Iterator[tuple[slice, Region]]:
    """Yield the boxes of the old axes that make up a group's region, each after its
    place among that region's values."""
    old, new, part = group
    cut = max((n for n, span in enumerate(part) if span != (0, new[n])), default=0)
    length, done = volume(part[cut:]), 0
    for corner in product(*(range(*span) for span in part[:cut])):
        start = _flat([*corner, *(at for at, _ in part[cut:])], new)
        for box in _boxes(start, start + length, old):
            yield slice(done, done := done + volume(box)), box


def _boxes(start: int, stop: int, shape: Shape) -> Iterator[Region]:
    """Yield the boxes that make up a run of elements in C order."""
    if not shape:
        yield ()
        return
    row = prod(shape[1:])
    while start < stop:
        at, within_row = divmod(start, row)
        if within_row or stop - start < row:
            end = min(stop, (at + 1) * row)
            for box in _boxes(within_row, end - at * row, shape[1:]):
                yield ((at, at + 1), *box)
        else:
            end = stop // row * row
            yield ((at, end // row), *((0, length) for length in shape[1:]))
        start = end

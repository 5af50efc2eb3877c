"""Sources that are made from others as they are read, a bounded piece at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import isqrt, prod
from typing import Any

import numpy as np

from contractile.contraction import Region, Shape
from contractile.ir.build import Index, as_array, compose
from contractile.ir.formula import Formula, Places
from contractile.ir.passes.reshapes import groups
from contractile.kernels import Workspace, copy, formulas
from contractile.recipe import COMPILED_PIECE_POINTS, PIECE_POINTS, skips_between
from contractile.storage import Source, Stream, extent
from contractile.storage.regions import batches, within
from contractile.storage.strided import Strides
from contractile.worker.arrays import Viewable, bare_view

Sources = Mapping[int, Source]


class Reader(ABC):
    """Says how. Its operands are numbered, and a task is given those that it needs."""

    @abstractmethod
    def needs(self, region: Region) -> Iterator[tuple[int, Region]]:
        """For each operand that the region is made from, a box that holds enough."""

    @abstractmethod
    def read(
        self, of: VirtualSource, region: Region, out: np.ndarray, room: Workspace
    ) -> None: ...

    def stream(self, of: VirtualSource) -> Stream | None:
        """As ``Source.stream``."""
        return None


class VirtualSource(Source):
    def __init__(
        self,
        facts: tuple[Reader, Shape, np.dtype, Shape, tuple[int, ...]],
        numbers: Sequence[int],
        *sources: Source,
    ) -> None:
        self._reader, self.shape, self.dtype, self.chunks, self.order = facts
        self.sources: Sources = dict(zip(numbers, sources, strict=True))

    def read(
        self, region: Region, out: np.ndarray, room: Workspace | None = None
    ) -> None:
        self._reader.read(self, region, out, room or Workspace())

    def stream(self) -> Stream | None:
        return self._reader.stream(self)

    def pieces(self, region: Region, points: int = PIECE_POINTS) -> Iterator[Region]:
        """Unions of chunks, in the order of storage."""
        order, back = self.order, np.argsort(self.order)
        cells = tuple(self.chunks[axis] for axis in order)
        laid = tuple(region[axis] for axis in order)
        for piece in batches(laid, cells, max(1, points // prod(cells))):
            yield tuple(piece[axis] for axis in back)


def _values(source: Source, region: Region, room: Workspace, name: int) -> np.ndarray:
    values = source.view(region) if isinstance(source, Viewable) else None
    if values is None or values.dtype != source.dtype:
        values = room.take(name, extent(region), source.dtype, source.order)
        source.read(region, values)
    return values


@dataclass(frozen=True)
class Taking(Reader):
    """Slices and gathers, with an index for each axis."""

    indices: tuple[Index, ...]

    def needs(self, region: Region) -> Iterator[tuple[int, Region]]:
        yield 0, tuple(map(_ends, self._within(region)))

    def read(
        self, of: VirtualSource, region: Region, out: np.ndarray, room: Workspace
    ) -> None:
        source, indices = of.sources[0], self._within(region)
        for axis, index in enumerate(indices):
            if isinstance(index, range) and index.step < 0:
                indices[axis], out = index[::-1], np.flip(out, axis)
        if all(isinstance(index, range) and index.step == 1 for index in indices):
            return source.read(tuple(map(_ends, indices)), out)
        runs = map(_runs, indices, _widths(source, indices))
        for each in product(*runs):
            spans, theirs, ours = zip(*each, strict=True)
            values = _values(source, spans, room, 0)
            for axis, chosen in enumerate(theirs):
                values = values[(slice(None),) * axis + (chosen,)]
            if sum(isinstance(x, np.ndarray) for x in ours) > 1:
                pairs = zip(out.shape, ours, strict=True)
                ours = np.ix_(*(np.arange(n)[x] for n, x in pairs))
            out[ours] = values

    def stream(self, of: VirtualSource) -> Stream | None:
        is_box = all(isinstance(x, range) and x.step == 1 for x in self.indices)
        if not is_box or (whole := of.sources[0].stream()) is None:
            return None
        corner = zip(self.indices, whole.strides, strict=True)
        return whole._replace(
            offset=whole.offset + sum(_ends(x)[0] * n for x, n in corner)
        )

    def _within(self, region: Region) -> list[Index]:
        pairs = zip(self.indices, region, strict=True)
        return [compose(index, range(*span)) for index, span in pairs]


def _ends(index: Index) -> tuple[int, int]:
    if isinstance(index, range):
        return min(index[0], index[-1]), max(index[0], index[-1]) + 1
    return int(index.indices.min()), int(index.indices.max()) + 1


def _widths(source: Source, indices: Sequence[Index]) -> list[int]:
    """The sides of the pieces in which a gather reads its source."""
    widths, room = list(source.chunks), max(1, PIECE_POINTS // prod(source.chunks))
    for axis in reversed(source.order):
        (start, stop), chunk = _ends(indices[axis]), source.chunks[axis]
        apart = stop - start >= 2 * len(indices[axis]) and chunk == 1
        if not (
            apart and skips_between(source.shape, source.order, axis, source.dtype)
        ):
            count = min(
                room,
                max(-(-stop // chunk) - start // chunk, len(indices[axis]) // chunk),
            )
            widths[axis], room = count * chunk, room // count
    return widths


def _runs(index: Index, width: int) -> list[tuple[tuple[int, int], Any, Any]]:
    """For each piece along one axis: its span, what to take of it, and where to."""
    found: list[tuple[tuple[int, int], Any, Any]] = []
    if isinstance(index, range):
        at = 0
        while at < len(index):
            count = len(range(index[at], index[at] + width, index.step))
            part = index[at : at + count]
            found.append(
                (_ends(part), slice(None, None, index.step), slice(at, at + count))
            )
            at += count
        return found
    positions = as_array(index)
    order = np.argsort(positions, kind="stable")
    for same in np.split(order, np.flatnonzero(np.diff(positions[order] // width)) + 1):
        for at in range(0, len(same), width):
            places = same[at : at + width]
            first, last = positions[places[[0, -1]]].tolist()
            found.append(((first, last + 1), positions[places] - first, places))
    return found


@dataclass(frozen=True)
class Joining(Reader):
    axis: int
    marks: tuple[int, ...]
    """Where each operand begins, and where the last one ends."""

    def needs(self, region: Region) -> Iterator[tuple[int, Region]]:
        axis, marks, (start, stop) = self.axis, self.marks, region[self.axis]
        for n in range(bisect_right(marks, start) - 1, bisect_left(marks, stop)):
            span = max(start, marks[n]) - marks[n], min(stop, marks[n + 1]) - marks[n]
            yield n, (*region[:axis], span, *region[axis + 1 :])

    def read(
        self, of: VirtualSource, region: Region, out: np.ndarray, room: Workspace
    ) -> None:
        for n, part in self.needs(region):
            start, stop = (
                x + self.marks[n] - region[self.axis][0] for x in part[self.axis]
            )
            index = (slice(None),) * self.axis + (slice(start, stop),)
            if isinstance(piece := of.sources[n], VirtualSource):
                piece.read(part, out[index], room)  # New memory is slow to touch.
            else:
                piece.read(part, out[index])


@dataclass(frozen=True)
class Reshaping(Reader):
    before: Shape
    after: Shape

    def needs(self, region: Region) -> Iterator[tuple[int, Region]]:
        spans: list[tuple[int, int]] = []
        for old, new, part in self._groups(region):
            first, last = (_flat([x[n] - n for x in part], new) for n in (0, 1))
            boxes = list(_boxes(first, last + 1, old))
            for ends in zip(*boxes, strict=True):
                spans.append((min(x for x, _ in ends), max(x for _, x in ends)))
        yield 0, tuple(spans)

    def read(
        self, of: VirtualSource, region: Region, out: np.ndarray, room: Workspace
    ) -> None:
        whole = out.flags.c_contiguous
        for piece in [region] if whole else of.pieces(region):
            values = out if whole else room.take(0, extent(piece), out.dtype)
            runs = list(self._groups(piece))
            flat = values.reshape([prod(extent(part)) for _, _, part in runs])
            for each in product(*(list(_pieces(*run)) for run in runs)):
                box = sum((box for _, box in each), ())
                part = flat[tuple(place for place, _ in each)]
                of.sources[0].read(box, part.reshape(extent(box), copy=False))
            if not whole:
                copy(out[within(piece, region)], values)

    def stream(self, of: VirtualSource) -> Stream | None:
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

    def _groups(self, region: Region) -> Iterator[tuple[Shape, Shape, Region]]:
        for old, new in groups(self.before, self.after):
            ours = slice(new.start, new.stop)
            yield self.before[old.start : old.stop], self.after[ours], region[ours]


def _flat(index: Sequence[int], shape: Shape) -> int:
    return sum(at * prod(shape[axis + 1 :]) for axis, at in enumerate(index))


def _pieces(old: Shape, new: Shape, part: Region) -> Iterator[tuple[slice, Region]]:
    """The boxes of ``old`` that a part of ``new`` is, and their places in that part."""
    cut = max((n for n, span in enumerate(part) if span != (0, new[n])), default=0)
    length, done = prod(extent(part[cut:])), 0
    for corner in product(*(range(*span) for span in part[:cut])):
        start = _flat([*corner, *(at for at, _ in part[cut:])], new)
        for box in _boxes(start, start + length, old):
            yield slice(done, done := done + prod(extent(box))), box


def _boxes(start: int, stop: int, shape: Shape) -> Iterator[Region]:
    """The boxes that make up a run of elements in C order."""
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


@dataclass(frozen=True)
class Evaluating(Reader):
    """A formula of operands that lie along the given axes."""

    formula: Formula
    places: tuple[Places, ...]
    compiled: bool

    def needs(self, region: Region) -> Iterator[tuple[int, Region]]:
        for n, places in enumerate(self.places):
            yield n, tuple((0, 1) if x is None else region[x] for x in places)

    def read(
        self, of: VirtualSource, region: Region, out: np.ndarray, room: Workspace
    ) -> None:
        axes = range(len(region))
        long = [[x for x in places if x is not None] for places in self.places]
        diagonal = any(len(set(x)) < len(x) for x in long)
        points = COMPILED_PIECE_POINTS if self.compiled else PIECE_POINTS
        for piece in of.pieces(region, isqrt(isqrt(points)) if diagonal else points):
            arrays = []
            for (n, part), places in zip(self.needs(piece), self.places, strict=True):
                bare = bare_view(_values(of.sources[n], part, room, n), places)
                ours = list(dict.fromkeys(long[n]))
                bare = bare.transpose([ours.index(x) for x in axes if x in ours])
                arrays.append(
                    bare[(*(slice(None) if x in ours else None for x in axes), ...)]
                )
            target = out[within(piece, region)]
            formulas.evaluate(self.formula, arrays, target, room, self.compiled)

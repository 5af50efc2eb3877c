"""Reading what is made from a sparse array entry by entry: its slices, gathers, joins
and maps, which are sparse again, and its dense form."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, product

import numpy as np

from contractile.contraction import Region
from contractile.ir import Concat, Node, View
from contractile.ir.entries import (
    REWORKED_ENTRIES,
    Entries,
    Wanted,
    fill,
    reworking_bytes,
)
from contractile.ir.formula import Formula, Places
from contractile.ir.indices import Index, Positions, as_index, compose, require_inside
from contractile.ir.ops.sparse import Densify, SparseGather, SparseMap, density
from contractile.kernels import Backend, Workspace
from contractile.partition.request import Layout, Sparsity
from contractile.partition.virtual.base import (
    IN_MEMORY_RATE,
    Virtual,
    VirtualRead,
    values_of,
    virtual_read,
)
from contractile.partition.virtual.sparse_selections import BATCH, Selection
from contractile.storage.base import extent

# The seconds to write a zero's byte, and to put an entry in its place.
_ZERO_BYTE, _PLACED_ENTRY = 3e-11, 2e-9
# The seconds for each entry to select it, and to look a vector's value up for it.
_SELECTED_ENTRY, _VECTOR_ENTRY = 8e-9, 6e-10
_CALL_SECONDS = 6e-5
_MAPPED_ENTRIES = 2**18
# Reading so many entries that are not wanted costs about as much as one more call.
_CALL_ENTRIES = 2**15


def sparse_read(node: Node, backend: Backend) -> VirtualRead:
    """Return how a sparse node that is no load is made from its operands."""
    if isinstance(node, SparseMap):
        return EntryMap(node.formula, node.places, backend.for_formula(node.formula))
    if isinstance(node, Concat):
        lengths = (x.shape[node.axis] for x in node.operands)
        return EntryJoin(node.axis, tuple(accumulate(lengths, initial=0)))
    if isinstance(node, SparseGather):
        (matrix, _), facts = node.operands, (node.axis, node.named_axis, node.rising)
        return EntryGather(tuple(map(range, matrix.shape)), _count(matrix), *facts)
    assert isinstance(node, View)
    if node.selects:
        (matrix,), indices = node.operands, tuple(pick.index for pick in node.picks)
        return EntryTake(indices, _count(matrix))
    return EntryTranspose()


def _count(matrix: Node) -> int:
    return max(1, round(density(matrix) * matrix.size))


def _sparsity(layout: Layout) -> Sparsity:
    assert layout.sparsity is not None
    return layout.sparsity


class _EntryRead(VirtualRead):
    def needs(self, region: Region) -> Iterator[tuple[int, Region]]:
        yield 0, region

    def read(
        self, of: Virtual, region: Region, out: np.ndarray, room: Workspace
    ) -> None:
        fill(out, self.entries(of, region, Wanted()))


@virtual_read.register
def _(node: Densify) -> VirtualRead:
    return DenseRead()


@dataclass(frozen=True)
class _WholeLines:
    """The cost of a box of a sparse array, which is that of the lines that it meets."""

    shape: tuple[int, ...]
    axis: int

    def read_factor(self, sides: Sequence[int]) -> float:
        shares = np.divide(self.shape, sides)
        return float(shares.prod() / shares[self.axis])


@dataclass(frozen=True)
class DenseRead(_EntryRead):
    def layout(
        self, node: Node, operands: Sequence[Node], layouts: Sequence[Layout]
    ) -> Layout:
        (layout,), sparsity = layouts, _sparsity(layouts[0])
        seconds = sparsity.seconds + sparsity.entries * _PLACED_ENTRY
        filling = min(REWORKED_ENTRIES, sparsity.scanned) * sparsity.entry_bytes
        filling += reworking_bytes(sparsity.scanned, node.dtype)
        return replace(
            layout,
            home="stored",
            overhead=layout.overhead + filling,
            read_rate=1 / (seconds / node.nbytes + _ZERO_BYTE),
            request_seconds=0.0,
            spread=sparsity.stored_bytes / node.nbytes,
            scaling=_WholeLines(node.shape, layout.order[0]),
            sparsity=None,
        )

    def entries(self, of: Virtual, region: Region, wanted: Wanted) -> Iterator[Entries]:
        return of.sources[0].entries(region, wanted)


@dataclass(frozen=True)
class EntryTranspose(_EntryRead):
    def layout(
        self, node: Node, operands: Sequence[Node], layouts: Sequence[Layout]
    ) -> Layout:
        return replace(layouts[0], order=layouts[0].order[::-1])

    def needs(self, region: Region) -> Iterator[tuple[int, Region]]:
        yield 0, region[::-1]

    def entries(self, of: Virtual, region: Region, wanted: Wanted) -> Iterator[Entries]:
        for piece in of.sources[0].entries(region[::-1], wanted):
            yield piece._replace(axis=1 - piece.axis)


@dataclass(frozen=True)
class EntryJoin(_EntryRead):
    axis: int
    marks: tuple[int, ...]
    """Where each operand begins, and where the last one ends."""

    def layout(
        self, node: Node, operands: Sequence[Node], layouts: Sequence[Layout]
    ) -> Layout:
        each = list(map(_sparsity, layouts))
        largest = max(layouts, key=lambda x: _sparsity(x).entries)
        axis, calls = largest.order[0], [x.call_seconds for x in each]
        # An operand whose lines run the other way is read whole for any box.
        crossed = (
            x.seconds
            for x, at in zip(each, layouts, strict=True)
            if at.order[0] != axis
        )
        call_seconds = sum(crossed) + (max(calls) if axis == self.axis else sum(calls))
        sparsity = Sparsity(
            entries=sum(x.entries for x in each),
            scanned=sum(x.scanned for x in each),
            seconds=sum(x.seconds for x in each) + sum(calls),
            call_seconds=call_seconds,
            stored_bytes=sum(x.stored_bytes for x in each),
            entry_bytes=max(x.entry_bytes for x in each) + 8,
        )
        return replace(
            largest,
            overhead=max(x.overhead for x in layouts),
            backend=next((x.backend for x in layouts if x.backend), None),
            sparsity=sparsity,
        )

    def needs(self, region: Region) -> Iterator[tuple[int, Region]]:
        axis, marks, (start, stop) = self.axis, self.marks, region[self.axis]
        for n in range(bisect_right(marks, start) - 1, bisect_left(marks, stop)):
            span = max(start, marks[n]) - marks[n], min(stop, marks[n + 1]) - marks[n]
            yield n, (*region[:axis], span, *region[axis + 1 :])

    def entries(self, of: Virtual, region: Region, wanted: Wanted) -> Iterator[Entries]:
        for n, part in self.needs(region):
            shift = np.int64(part[self.axis][0] + self.marks[n] - region[self.axis][0])
            for piece in of.sources[n].entries(part, wanted):
                if piece.axis == self.axis:
                    yield piece._replace(lines=piece.lines + shift)
                else:
                    yield piece._replace(indices=piece.indices + shift)


@dataclass(frozen=True)
class EntryTake(_EntryRead):
    """Takes each axis of a matrix at an index of its own."""

    indices: tuple[Index, ...]
    count: int
    """About how many entries the matrix has."""

    def layout(
        self, node: Node, operands: Sequence[Node], layouts: Sequence[Layout]
    ) -> Layout:
        (matrix, *_), (layout, *others) = operands, layouts
        theirs, selections = _sparsity(layout), self._expected(node)
        lines, length = selections[layout.order[0]], matrix.shape[layout.order[0]]
        stretches = self._stretches(lines, length)
        share = sum(stop - start for start, stop in stretches) / length
        seconds = theirs.seconds * share + len(stretches) * theirs.call_seconds
        call_seconds = theirs.call_seconds
        overhead = layout.overhead + sum(x.overhead for x in others)
        for selection in (x for x in selections if not x.is_box):
            seconds += theirs.scanned * share * _SELECTED_ENTRY
            overhead += selection.workspace_bytes
            overhead += reworking_bytes(theirs.scanned, node.dtype) // 2
        if not lines.is_in_order:  # Any slice may want lines from all over the matrix.
            call_seconds += seconds / 2
            seconds *= max(1, node.shape[layout.order[0]] / BATCH)
        sparsity = Sparsity(
            entries=int(theirs.entries * node.size / matrix.size),
            scanned=int(theirs.scanned * max(share, node.size / matrix.size)),
            seconds=seconds,
            call_seconds=call_seconds,
            stored_bytes=int(theirs.stored_bytes * share),
            entry_bytes=theirs.entry_bytes + 8,
        )
        return replace(layout, overhead=overhead, sparsity=sparsity)

    def needs(self, region: Region) -> Iterator[tuple[int, Region]]:
        pairs = zip(self.indices, region, strict=True)
        yield 0, tuple(Selection(compose(x, range(*span))).span for x, span in pairs)

    def entries(self, of: Virtual, region: Region, wanted: Wanted) -> Iterator[Entries]:
        source, axis = of.sources[0], of.sources[0].order[0]
        for part in product(*map(self._batches, range(2), region)):
            selections = [Selection(self._index(of, *x)) for x in enumerate(part)]
            shifts = [part[n][0] - region[n][0] for n in range(2)]
            box = [x.span for x in selections]
            for stretch in self._stretches(selections[axis], source.shape[axis]):
                box[axis] = stretch
                for piece in source.entries(tuple(box), wanted):
                    line, other = piece.axis, 1 - piece.axis
                    given = piece, box[line][0], shifts[line]
                    for some in selections[line].of_lines(*given):
                        given = some, box[other][0], shifts[other]
                        yield from selections[other].of_indices(*given)

    def _expected(self, node: Node) -> list[Selection]:
        """Return the selections that the costs are estimated for."""
        return list(map(Selection, self.indices))

    def _is_listed(self, axis: int) -> bool:
        return not isinstance(self.indices[axis], range)

    def _batches(self, axis: int, span: tuple[int, int]) -> list[tuple[int, int]]:
        if not self._is_listed(axis):
            return [span]
        return [(n, min(span[1], n + BATCH)) for n in range(*span, BATCH)]

    def _index(self, of: Virtual, axis: int, span: tuple[int, int]) -> Index:
        return compose(self.indices[axis], range(*span))

    def _stretches(self, lines: Selection, length: int) -> list[tuple[int, int]]:
        return lines.stretches(_CALL_ENTRIES * length / (self.count + length))


@dataclass(frozen=True)
class EntryGather(EntryTake):
    """Takes one axis at the integers that its second operand holds."""

    axis: int
    named_axis: int
    rising: bool

    def needs(self, region: Region) -> Iterator[tuple[int, Region]]:
        box = list(region)
        box[self.axis] = 0, len(self.indices[self.axis])
        yield 0, tuple(box)
        yield 1, (region[self.axis],)

    def _expected(self, node: Node) -> list[Selection]:
        """The indices are taken to be spread over the whole axis."""
        count, length = min(BATCH, node.shape[self.axis]), len(self.indices[self.axis])
        spread = np.linspace(0, length - 1, count).astype(np.int64)
        selections = super()._expected(node)
        selections[self.axis] = Selection(
            Positions(spread[:: 1 if self.rising else -1])
        )
        return selections

    def _is_listed(self, axis: int) -> bool:
        return axis == self.axis

    def _index(self, of: Virtual, axis: int, span: tuple[int, int]) -> Index:
        if axis != self.axis:
            return range(*span)
        indices, length = (
            values_of(of.sources[1], (span,), Workspace(), 0),
            len(self.indices[axis]),
        )
        require_inside(indices, self.named_axis, length)
        return as_index(indices.astype(np.int64) % length)


@dataclass(frozen=True)
class EntryMap(_EntryRead):
    """Evaluates a formula of the entries, and of vectors at the entries' positions."""

    formula: Formula
    places: tuple[Places, ...]
    backend: Backend

    def layout(
        self, node: Node, operands: Sequence[Node], layouts: Sequence[Layout]
    ) -> Layout:
        (layout, *others), theirs, backend = (
            layouts,
            _sparsity(layouts[0]),
            self.backend,
        )
        vectors = [x for x in operands[1:] if x.size > 1]
        each = backend.element_seconds(self.formula) + len(vectors) * _VECTOR_ENTRY
        mapped = min(theirs.entries, _MAPPED_ENTRIES)
        sparsity = theirs._replace(
            seconds=theirs.seconds + theirs.entries * each,
            call_seconds=theirs.call_seconds + len(operands) * _CALL_SECONDS,
            entry_bytes=theirs.entry_bytes + 2 * node.dtype.itemsize,
        )
        overhead = layout.overhead + backend.formula_bytes(self.formula, mapped)
        overhead += mapped * sum(8 + x.dtype.itemsize for x in vectors)
        overhead += max((x.overhead for x in others), default=0)
        # A vector that is no array in memory is read for each slice.
        pairs = zip(operands[1:], others, strict=True)
        overhead += sum(x.nbytes for x, at in pairs if at.read_rate < IN_MEMORY_RATE)
        loaded = [
            backend if backend.load_bytes else None,
            *(x.backend for x in layouts),
        ]
        return replace(
            layout,
            dtype=node.dtype,
            overhead=overhead,
            backend=next(filter(None, loaded), None),
            sparsity=sparsity,
        )

    def needs(self, region: Region) -> Iterator[tuple[int, Region]]:
        yield 0, region
        for n, places in enumerate(self.places[1:], 1):
            yield n, tuple((0, 1) if x is None else region[x] for x in places)

    def entries(self, of: Virtual, region: Region, wanted: Wanted) -> Iterator[Entries]:
        room, vectors = Workspace(), []
        for n, part in list(self.needs(region))[1:]:
            values, places = values_of(of.sources[n], part, room, n), self.places[n]
            axis = next((x for x in places if x is not None), None)
            length = 1 if axis is None else extent(region)[axis]
            # Two axes along one of the matrix's give their diagonal.
            step = sum(
                x for x, y in zip(values.strides, places, strict=True) if y == axis
            )
            line = np.lib.stride_tricks.as_strided(values, (length,), (step,))
            vectors.append((axis, line))
        for piece in of.sources[0].entries(region, wanted._replace(distinct=True)):
            values, done = wanted.empty(len(piece.values), of.dtype), 0
            for batch in piece.batches(_MAPPED_ENTRIES):
                arrays = [batch.values, *(_at_entries(*x, batch) for x in vectors)]
                out = values[done : (done := done + len(batch.values))]
                self.backend.evaluate(self.formula, arrays, out, room)
            piece = piece._replace(values=values)
            del batch, arrays
            yield piece


def _at_entries(axis: int | None, vector: np.ndarray, piece: Entries) -> np.ndarray:
    """Return the value for each entry of a vector along ``axis``, or of a scalar."""
    if axis == piece.axis:
        return vector[piece.lines].repeat(piece.lengths)
    return vector if axis is None else vector.take(piece.indices, mode="wrap")

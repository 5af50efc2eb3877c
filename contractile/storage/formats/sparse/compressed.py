"""Read the entries of a sparse array from its offsets, indices and values.

Nothing that is stored is trusted: each offset and index is checked as it is read, since
the kernels use them as addresses.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from contractile.contraction import Region, Shape
from contractile.ir.entries import REWORKED_ENTRIES, Entries, Wanted, fill
from contractile.storage.base import Source, extent
from contractile.storage.checks import BadFileError

# The time to check an entry's index, and to go through a line.
_ENTRY_SECONDS, _LINE_SECONDS = 3e-10, 4e-9


class Reader(NamedTuple):
    """Reads a compressed matrix's arrays, each from a start up to a stop."""

    offsets: Callable[[int, int], np.ndarray]
    entries: Callable[[int, int], tuple[np.ndarray, np.ndarray]]
    """Gives the indices and the values."""


class SparseSource(Source):
    """An array whose entries are stored line by line along ``axis``.

    A subclass gives a ``reader``, and adds the costs of that to those here.
    """

    is_sparse = True

    def __init__(
        self, label: str, shape: Shape, dtype: np.dtype, axis: int, count: int
    ) -> None:
        self.label, self.shape, self.dtype, self.axis = label, shape, dtype, axis
        self.encoding = "compressed columns" if axis else "compressed rows"
        self.chunks = (1,) * len(shape)
        self.order = (1, 0) if axis else tuple(range(len(shape)))
        self.count = count
        """How many entries are stored, or a bound on that."""
        self.scan_seconds = count * _ENTRY_SECONDS + shape[axis] * _LINE_SECONDS
        """The time to read all entries once."""
        self.scan_bytes = 0
        """The bytes that then come from storage."""
        self.entry_bytes = 20 + 2 * dtype.itemsize
        """The memory for each entry of a piece, as it is stored and as it is given."""
        self.request_seconds = 5e-5

    def __str__(self) -> str:
        return self.label

    @abstractmethod
    def reader(self, wanted: Wanted) -> Reader:
        """Return a reader for one thread, and for one pass over a region."""

    def read(self, region: Region, out: np.ndarray) -> None:
        fill(out, self.entries(region, Wanted()))

    def entries(self, region: Region, wanted: Wanted) -> Iterator[Entries]:
        others = [n for n in range(len(region)) if n != self.axis]
        pieces = self._lines(self.reader(wanted), *region[self.axis], wanted)
        if any(region[n] != (0, self.shape[n]) for n in others):
            parts = (x for piece in pieces for x in piece.batches(REWORKED_ENTRIES))
            pieces = (self._cropped(x, region) for x in parts)
        return (x for x in pieces if len(x.values))

    def held(self) -> HeldSource:
        """Return a copy in memory, to send to workers that cannot read this source."""
        reader = self.reader(Wanted())
        starts = self._offsets(reader, 0, self.shape[self.axis])
        return HeldSource(self, starts, *reader.entries(0, int(starts[-1])))

    def damaged(self, cause: str) -> BadFileError:
        return BadFileError(f"{self} is not a valid sparse matrix: {cause}")

    @property
    def _names(self) -> tuple[str, str]:
        """What a line is called, and what an index counts."""
        return ("column", "row") if self.axis else ("row", "column")

    def _lines(
        self, reader: Reader, first: int, last: int, wanted: Wanted
    ) -> Iterator[Entries]:
        """Yield the pieces of some whole lines."""
        line, most, starts = first, wanted.most, np.zeros(1, np.int64)
        while line < last:
            if len(starts) == 1:
                starts = self._offsets(reader, line, min(last, line + most))
            count = int(starts[1 : most + 1].searchsorted(starts[0] + most, "right"))
            lines = np.arange(line - first, line - first + max(1, count))
            if not count:
                span = int(starts[0]), int(starts[1])
                yield from self._long_line(reader, lines, span, most, wanted.distinct)
            else:
                piece = self._piece(reader, lines, starts[: count + 1])
                if wanted.distinct and not piece.are_rising():
                    if len(piece.values) > REWORKED_ENTRIES:  # Sorting takes more room.
                        most = REWORKED_ENTRIES
                        continue
                    piece = piece.distinct()
                yield piece
            line, starts = line + len(lines), starts[len(lines) :]

    def _offsets(self, reader: Reader, first: int, last: int) -> np.ndarray:
        """Read where some lines start, and where the last of them ends."""
        stored = reader.offsets(first, last + 1)
        line = self._names[0]
        if stored.min() < 0 or stored.max() > self.count:
            at = int(np.argmax((stored < 0) | (stored > self.count)))
            raise self.damaged(
                f"the offset of {line} {first + at} is {stored[at]}, outside its "
                f"{self.count} entries"
            )
        if (falls := stored[1:] < stored[:-1]).any():
            at = int(np.argmax(falls))
            raise self.damaged(
                f"{line} {first + at} starts at the offset {stored[at]}, but ends at "
                f"{stored[at + 1]}"
            )
        if first == 0 and stored[0]:
            raise self.damaged(f"its first offset is {stored[0]}, and not 0")
        return stored.astype(np.int64)

    def _piece(self, reader: Reader, lines: np.ndarray, starts: np.ndarray) -> Entries:
        start, stop = int(starts[0]), int(starts[-1])
        stored, values = reader.entries(start, stop)
        width = prod(n for axis, n in enumerate(self.shape) if axis != self.axis)
        narrow = np.can_cast(stored.dtype, np.int32) and width < 2**31
        indices = np.ascontiguousarray(stored, np.int32 if narrow else np.int64)
        # Without its sign, a negative index is a very large one.
        unsigned = indices.view(f"u{indices.itemsize}")
        if len(indices) and unsigned.max() >= width:
            at = int(np.argmax(unsigned >= width))
            raise self.damaged(
                f"entry {start + at} has the {self._names[1]} index {stored[at]}, "
                f"outside its {width} {self._names[1]}s"
            )
        values = np.ascontiguousarray(values, self.dtype)
        return Entries(self.axis, lines, starts - start, indices, values)

    def _long_line(
        self,
        reader: Reader,
        line: np.ndarray,
        span: tuple[int, int],
        most: int,
        distinct: bool,
    ) -> Iterator[Entries]:
        """Yield the pieces of a line that has more than ``most`` entries."""

        def parts(size: int) -> Iterator[Entries]:
            for at in range(*span, size):
                yield self._piece(reader, line, np.array([at, min(at + size, span[1])]))

        if not distinct or _rise_throughout(parts(most)):
            yield from parts(most)
            return
        # Each pass over the line finds the lowest indices that are left.
        half, least = max(1, min(most, REWORKED_ENTRIES) // 2), 0
        while (piece := _lowest(parts(half), least, half)) is not None:
            yield piece
            least = int(piece.indices[-1]) + 1

    def _cropped(self, piece: Entries, region: Region) -> Entries:
        """Keep the entries that lie in the region along the other axes."""
        others = [n for n in range(len(region)) if n != self.axis]
        spans, shape = [region[n] for n in others], [self.shape[n] for n in others]
        axes = np.unravel_index(piece.indices, shape) if shape[1:] else [piece.indices]
        inside = np.ones(len(piece.indices), bool)
        for places, (start, stop) in zip(axes, spans, strict=True):
            inside &= (places >= start) & (places < stop)
        piece = piece.only(kept := np.flatnonzero(inside))
        if not shape[1:]:
            return piece._replace(indices=piece.indices - spans[0][0])
        within = [x[kept] - start for x, (start, _) in zip(axes, spans, strict=True)]
        indices = np.ravel_multi_index(within, extent(tuple(spans)))
        return piece._replace(indices=np.asarray(indices))


def _rise_throughout(parts: Iterator[Entries]) -> bool:
    last = -1
    for part in parts:
        if part.indices[0] <= last or not part.are_rising():
            return False
        last = part.indices[-1]
    return True


def _lowest(parts: Iterator[Entries], least: int, most: int) -> Entries | None:
    """Add up a line's entries at its ``most`` lowest indices from ``least`` on."""
    found = None
    for part in parts:
        wanted = part.indices >= least
        if found is not None and len(found.indices) == most:
            wanted &= part.indices <= found.indices[-1]
        if wanted.any():
            indices, values = part.indices[wanted], part.values[wanted]
            if found is not None:
                indices = np.concatenate([found.indices, indices])
                values = np.concatenate([found.values, values])
            starts = np.array([0, len(indices)])
            found = Entries(part.axis, part.lines, starts, indices, values).in_order()
            found = found.only(np.arange(min(most, len(found.indices))))
    return found


def array_reader(starts: np.ndarray, indices: np.ndarray, values: np.ndarray) -> Reader:
    """Return the reader of arrays in memory, which copies nothing."""
    return Reader(lambda a, b: starts[a:b], lambda a, b: (indices[a:b], values[a:b]))


class HeldSource(SparseSource):
    """Another source's entries, in memory."""

    portable = False

    def __init__(self, of: SparseSource, *arrays: np.ndarray) -> None:
        super().__init__(of.label, of.shape, of.dtype, of.axis, of.count)
        self._arrays = arrays

    def reader(self, wanted: Wanted) -> Reader:
        return array_reader(*self._arrays)


def matrix_shape(stated: object, label: str) -> tuple[int, int]:
    """Return the shape that a file states for a matrix, if it is one."""
    shape = np.asarray(stated)
    if shape.shape != (2,) or shape.dtype.kind not in "iu" or shape.min() < 0:
        raise BadFileError(
            f"{label} is not a valid sparse matrix: its shape is {shape}"
        )
    return int(shape[0]), int(shape[1])

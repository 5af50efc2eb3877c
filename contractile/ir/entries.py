"""The stored entries of a sparse array, in the form in which tasks pass them on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from contractile.contraction import Shape

PIECE_ENTRIES = 2**20
"""The most entries that are read at once."""
REWORKED_ENTRIES = 2**16
"""The most that are sorted, selected from or made dense at once."""
BATCH_ENTRIES = 2**15
"""NumPy works on so many at once, so that its temporary arrays stay in the cache."""
LEAST_ENTRIES = 2**12
"""So many are read at once even for a slice that should have fewer."""


def reworking_bytes(entries: int, dtype: np.dtype) -> int:
    """Return the memory for sorting or selecting so many entries, a part at a time."""
    return min(entries, REWORKED_ENTRIES) * (56 + 4 * dtype.itemsize)


class Wanted(NamedTuple):
    """Says in what pieces a region's entries are to be given."""

    most: int = REWORKED_ENTRIES
    """A piece has from 1 to so many entries, and at most as many lines."""
    distinct: bool = True
    """Whether the entries at one position must be added up."""
    empty: Callable[[int, np.dtype], np.ndarray] = np.empty
    """Allocates a vector for a piece."""


class Entries(NamedTuple):
    """A piece of a region of a sparse array, in compressed rows or columns.

    A *line* is a row if ``axis`` is 0, and otherwise a column. An array that is no
    matrix is flattened after its first axis. Positions count from the region's corner.
    A region's pieces come in any order, and a line may be spread over several.
    """

    axis: int
    lines: np.ndarray
    """The position of each line along ``axis``. None occurs twice."""
    starts: np.ndarray
    """Where each line's entries start, from 0, and then where the last line's end."""
    indices: np.ndarray
    """Each entry's position in its line, as int32 or int64, in any order."""
    values: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        return self.starts[1:] - self.starts[:-1]

    def coordinates(self, shape: Shape) -> tuple[np.ndarray, ...]:
        """Return the entries' positions along each axis of a region of this shape."""
        lines = self.lines.repeat(self.lengths)
        if len(shape) == 2:
            return (self.indices, lines) if self.axis else (lines, self.indices)
        return lines, *(np.unravel_index(self.indices, shape[1:]) if shape[1:] else ())

    def batches(self, most: int = BATCH_ENTRIES) -> Iterator[Entries]:
        """Cut the piece into smaller ones, in order."""
        count = len(self.values)
        for start in range(0, count, most):
            stop = min(count, start + most)
            first = int(np.searchsorted(self.starts, start, "right")) - 1
            last = int(np.searchsorted(self.starts, stop))
            starts = self.starts[first : last + 1] - start
            starts[0], starts[-1] = 0, stop - start
            given = self.indices[start:stop], self.values[start:stop]
            yield Entries(self.axis, self.lines[first:last], starts, *given)

    def of_lines(self, chosen: np.ndarray) -> Entries:
        """Return the lines for which a mask is true."""
        lengths = self.lengths
        starts, kept = np.append(0, lengths[chosen].cumsum()), chosen.repeat(lengths)
        given = self.indices[kept], self.values[kept]
        return Entries(self.axis, self.lines[chosen], starts, *given)

    def only(self, places: np.ndarray) -> Entries:
        """Return the entries that have these numbers, which rise."""
        return self._replace(
            starts=np.searchsorted(places, self.starts),
            indices=self.indices.take(places),
            values=self.values.take(places),
        )

    def are_rising(self) -> bool:
        """Tell whether the indices rise along each line, so that none is repeated."""
        rises = np.empty(len(self.indices) + 1, bool)
        np.greater(self.indices[1:], self.indices[:-1], out=rises[1:-1])
        rises[self.starts] = True
        return bool(rises.all())

    def distinct(self) -> Entries:
        """Return the entries with those at the same position added up."""
        # Sorting the keys alone is several times as fast as finding their order.
        keys = self._keys()
        keys.sort()
        return self.in_order() if (keys[1:] == keys[:-1]).any() else self

    def in_order(self) -> Entries:
        """Return the entries sorted along each line, with repeated ones added up."""
        keys = self._keys()
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        firsts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        del keys
        with np.errstate(all="ignore"):
            values = np.add.reduceat(self.values[order], firsts, 0, self.values.dtype)
        starts = np.searchsorted(firsts, self.starts)
        return Entries(
            self.axis, self.lines, starts, self.indices[order[firsts]], values
        )

    def _keys(self) -> np.ndarray:
        """Return a number for each position, which rises with the line and index."""
        indices, count = self.indices, len(self.lines)
        if (width := int(indices.max()) + 1) * count >= 2**63:
            width, indices = len(indices), np.unique(indices, return_inverse=True)[1]
        dtype: Any = np.int32 if width * count < 2**31 else np.int64
        keys = (np.arange(count, dtype=dtype) * width).repeat(self.lengths)
        keys += indices
        return keys


def fill(out: np.ndarray, pieces: Iterable[Entries]) -> None:
    """Write the dense form of a region, whose entries must be distinct."""
    out[...] = 0
    for piece in (x for each in pieces for x in each.batches()):
        lines = out.T if piece.axis else out
        if lines.flags.c_contiguous:  # One index is several times as fast as two.
            places = (piece.lines * (out.size // len(lines))).repeat(piece.lengths)
            places += piece.indices
            lines.reshape(-1)[places] = piece.values
        else:
            out[piece.coordinates(out.shape)] = piece.values

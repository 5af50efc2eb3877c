"""How much of its table a gather reads, by the rules that ``gathers`` follows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, expm1, prod

from contractile.contraction import Shape
from contractile.ir.ops.gather import Lookup

SEEK_SECONDS = 1.2e-6
"""The time to read one more run from a file that is open."""
_SEEK_BYTES = 2**12
"""Reading so many bytes that are not wanted costs about as much as that."""
_GAP_BYTES = 2**16
"""The same for one more call of a source's ``read``."""
_CALL_SECONDS = 1e-4
_MOST_SCANS = 1.25
"""How many times over the scattered batches of one gather may scan a table."""


def scans(
    lookup: Lookup, span: float, count: float, stride: int, share: float | None
) -> bool:
    """Tell whether a batch of indices reads a span of a file, and not each row alone.

    A position of the span has ``stride`` bytes. ``share`` is the positions that would
    be the batch's if all indices were sorted, and None if the batch seems to be.
    """
    if lookup.in_shuffle:
        return not lookup.runs
    is_dense = span * stride <= count * _SEEK_BYTES
    return is_dense and (share is None or span <= _MOST_SCANS * share)


def near(shape: Shape, order: Sequence[int], axis: int, itemsize: int) -> int:
    """Return the distance along an axis within which one read is cheaper than two."""
    return max(1, _GAP_BYTES // stride_of(shape, order, axis, itemsize))


def stride_of(shape: Shape, order: Sequence[int], axis: int, itemsize: int) -> int:
    return prod(shape[n] for n in order[order.index(axis) + 1 :]) * itemsize


def cell_width(
    sides: Shape, chunks: Shape, order: Sequence[int], lookup: Lookup
) -> int:
    """Return how many positions of the indexed axis to hold, of a box of the table.

    That is all if they fit beside the faster axes. Otherwise it is as many as fit
    beside all other axes, so that the indices are gone through once, or a short run.
    """
    axis, chunk = lookup.axis, chunks[lookup.axis]
    if lookup.bucket:
        return lookup.bucket
    whole = [-(-side // n) * n for side, n in zip(sides, chunks, strict=True)]
    faster = prod(whole[n] for n in order[order.index(axis) + 1 :])
    slower = prod(chunks[n] for n in order[: order.index(axis)])
    if sides[axis] * faster * slower <= lookup.cell or sides[axis] <= chunk:
        return sides[axis]
    beside_all = lookup.cell // (prod(whole) // whole[axis])
    short_run = _SEEK_BYTES // (faster * lookup.itemsize)
    return max(1, max(beside_all, short_run) // chunk) * chunk


@dataclass(frozen=True)
class TableReads:
    """The expected reads of a table, for indices that are in order or at random."""

    lookup: Lookup
    length: int
    """That of the indexed axis."""
    total: int
    """The number of indices that choose from the same positions."""
    stride: int
    """The bytes of one position, with the axes that are faster in storage."""
    chunk: int
    seeks: bool
    """Whether single rows can be read straight from a file."""

    def positions(self, count: int) -> float:
        """Return how many positions are read for a panel of so many indices."""
        return self._reads(count)[0]

    def call_seconds(self, count: int) -> float:
        """Return the time of the calls for such a panel, beside that of its bytes."""
        return self._reads(count)[1]

    def _reads(self, count: int) -> tuple[float, float]:
        lookup, length = self.lookup, self.length
        if lookup.rising:
            each = count  # What one batch has read is held for the next.
            span, share = length * count / self.total, None
            span = min(length, span + max(lookup.bucket, self.chunk) - 1)
        else:
            each = min(count, lookup.batch)
            span, share = length, length * each / self.total
        if self.seeks and not scans(lookup, span, each, self.stride, share):
            rows = min(each, span)
            read, seconds = rows, min(rows, lookup.runs or rows) * SEEK_SECONDS
        elif self.seeks or lookup.bucket:
            read, seconds = span, 0.0
        elif lookup.runs and self.chunk > 1:  # Each run ends within a chunk.
            read, seconds = min(span, each + min(each, lookup.runs) * self.chunk), 0.0
        elif self.chunk > 1:
            read, seconds = -span * expm1(-each * self.chunk / span), 0.0
        else:
            # The gaps between random positions are distributed exponentially.
            gaps = max(1, _GAP_BYTES // self.stride) * each / span
            apart = min(each, span) * exp(-gaps)
            read = min(span, span * (1 - (1 + gaps) * exp(-gaps)) + apart)
            read, seconds = max(read, min(each, span)), apart * _CALL_SECONDS
        return read * count / each, seconds * count / each


@dataclass(frozen=True)
class GatherScaling:
    """The reads of a gather's table and indices, relative to reading each once."""

    table: TableReads
    index_axes: tuple[int, ...]
    """The axes of the result that only the indices have."""
    own_axes: tuple[int, ...]
    """Those that only the table has."""
    own_size: int
    own_in_cell: int
    """The most values along the table's own axes for which indices are read once."""
    index_share: float
    """The indices' share of the bytes, if each array were read once."""

    def read_factor(self, sides: Sequence[int]) -> float:
        count = prod(sides[axis] for axis in self.index_axes)
        own = min(self.own_in_cell, prod(sides[axis] for axis in self.own_axes))
        of_table = (1 - self.index_share) * self.table.positions(count) / count
        return of_table + self.index_share * self.own_size / own

"""Sort a list of coordinates into compressed lines, through a temporary file."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from math import prod

import numpy as np

from contractile.contraction import Shape
from contractile.ir.entries import Wanted
from contractile.storage.checks import explained
from contractile.storage.formats.sparse.compressed import Reader, SparseSource
from contractile.storage.spools import IN_MEMORY_BYTES, Once, Spool

BATCH = 2**16
"""The most entries that are parsed or sorted at once."""
_DIGIT_BITS = 8
_ENTRY_SECONDS = 6e-9

Batch = tuple[np.ndarray, ...]
"""Some entries' positions along each axis, and then their values."""


class CoordinateSource(SparseSource):
    """An array whose entries lie in any order. Each process sorts them when it first
    reads some, and keeps the offsets in memory and the rest in a file."""

    def __init__(
        self, label: str, shape: Shape, dtype: np.dtype, axis: int, count: int
    ) -> None:
        super().__init__(label, shape, dtype, axis, count)
        self.scan_seconds += count * _ENTRY_SECONDS
        self.overhead = 2 * IN_MEMORY_BYTES + 8 * shape[axis]
        self.overhead += min(count, BATCH) * (64 + 4 * dtype.itemsize)

    @abstractmethod
    def batches(self) -> Iterator[Batch]:
        """Yield all entries, about ``BATCH`` at a time."""

    @abstractmethod
    def sorting(self) -> Once[Reader]:
        """Return where this process keeps the sorted entries."""

    def reader(self, wanted: Wanted) -> Reader:
        with explained(f"sort the entries of {self}"):
            return self.sorting().get(self._sorted)

    def _sorted(self) -> Reader:
        axis, shape = self.axis, self.shape
        others = [n for n in range(len(shape)) if n != axis]
        width = prod(shape[n] for n in others)
        index = np.int32 if max(shape[axis], width) < 2**31 else np.int64
        spool = Spool([("line", index), ("index", index), ("value", self.dtype)])
        starts, count = np.zeros(shape[axis] + 1, np.int64), 0
        in_order, last = True, 0
        for *places, values in (x for x in self.batches() if len(x[-1])):
            self._require_inside(places, count)
            records = np.zeros(len(values), spool.dtype)
            records["line"], records["value"] = places[axis], values
            for n in others:
                records["index"] *= shape[n]
                records["index"] += places[n].astype(index)
            lines = records["line"]
            in_order &= bool(lines[0] >= last and (lines[1:] >= lines[:-1]).all())
            np.add.at(starts[1:], lines, 1)
            spool.write(count, records)
            count, last = count + len(records), lines[-1]
        for shift in range(0, 0 if in_order else shape[axis].bit_length(), _DIGIT_BITS):
            spool = _by_digit(spool, starts[1:], count, shift)
        np.cumsum(starts, out=starts)

        def entries(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
            records = spool.read(start, stop)
            return records["index"], records["value"]

        return Reader(lambda start, stop: starts[start:stop], entries)

    def _require_inside(self, places: list[np.ndarray], before: int) -> None:
        for axis, (each, length) in enumerate(zip(places, self.shape, strict=True)):
            if each.min() < 0 or each.max() >= length:
                at = int(np.argmax((each < 0) | (each >= length)))
                raise self.damaged(
                    f"entry {before + at} has the index {each[at]} along axis {axis}, "
                    f"outside its length of {length}"
                )


def likely_axis(rows: np.ndarray, columns: np.ndarray) -> int:
    """Guess from its first entries along which axis a matrix needs no sorting."""
    steps = [np.diff(x.astype(np.int64)) for x in (rows, columns)]
    disorder = [(np.count_nonzero(x < 0), np.count_nonzero(x)) for x in steps]
    return int(disorder[1] < disorder[0])


def _by_digit(spool: Spool, lengths: np.ndarray, count: int, shift: int) -> Spool:
    """Do one pass of a radix sort by line. ``lengths`` counts each line's entries."""
    totals = np.zeros(2**_DIGIT_BITS, np.int64)
    for at in range(0, len(lengths), BATCH):
        some = lengths[at : at + BATCH]
        np.add.at(totals, (np.arange(at, at + len(some)) >> shift) % len(totals), some)
    ends, result = totals.cumsum() - totals, Spool(spool.dtype)
    for at in range(0, count, BATCH):
        records = spool.read(at, min(count, at + BATCH))
        digits = (records["line"] >> shift).astype(np.uint8)
        counts = np.bincount(digits, minlength=len(totals))
        records = records.take(np.argsort(digits, kind="stable"))
        for digit, run in enumerate(np.split(records, counts.cumsum()[:-1])):
            if len(run):
                result.write(int(ends[digit]), run)
        ends += counts
    return result

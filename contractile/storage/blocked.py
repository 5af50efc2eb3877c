"""An array in one file of scratch storage, as equal blocks that follow one another.

A box is then read in long runs whatever its sides, but there is no file for each chunk.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from contractile.contraction import Region, Shape
from contractile.storage import strided
from contractile.storage.base import Source, Target
from contractile.storage.checks import explained
from contractile.storage.places import Local
from contractile.storage.raw import LOCAL_GAP, RAW_OVERHEAD, RawTarget, filler
from contractile.storage.regions import cut, within
from contractile.storage.strided import Strides


@dataclass(frozen=True)
class Blocks:
    """Where the blocks lie: in C order, and those at the edges at their full size."""

    shape: Shape
    dtype: np.dtype
    cells: Shape

    @property
    def counts(self) -> Shape:
        return tuple(-(-n // x) for n, x in zip(self.shape, self.cells, strict=True))

    def parts(
        self, region: Region, values: np.ndarray
    ) -> Iterator[tuple[Strides, Region, np.ndarray]]:
        """Yield each block of a region, the region's part in it, and those values."""
        nbytes, counts = prod(self.cells) * self.dtype.itemsize, self.counts
        for piece in cut(region, self.cells):
            number, part = 0, []
            for (a, b), side, count in zip(piece, self.cells, counts, strict=True):
                number = number * count + a // side
                part.append((a % side, a % side + b - a))
            block = Strides.dense(number * nbytes, self.cells, self.dtype)
            yield block, tuple(part), values[within(piece, region)]


class BlockedTarget(Target):
    overhead = RAW_OVERHEAD

    def __init__(self, place: Local, blocks: Blocks) -> None:
        self._blocks = blocks
        self.shape, self.dtype, self.cells = blocks.shape, blocks.dtype, blocks.cells
        self._file = RawTarget(place, 0, blocks.counts + blocks.cells, blocks.dtype)

    def write(self, region: Region, values: np.ndarray) -> None:
        place, buffer = self._file.place, strided.new_buffer()
        with explained(f"write {place}"), open(place.path, "r+b", 0) as file:
            for block, part, cell in self._blocks.parts(region, values):
                strided.write(file.fileno(), block, part, cell, buffer)

    def flush(self, regions: Sequence[Region]) -> None:
        self._file.flush(regions)

    def check(self) -> None:
        self._file.check()


class BlockedSource(Source):
    place: Local
    overhead = RAW_OVERHEAD

    def __init__(self, place: Local, blocks: Blocks) -> None:
        self.place, self._blocks = place, blocks
        self.shape, self.dtype, self.chunks = blocks.shape, blocks.dtype, blocks.cells
        self.order = tuple(range(len(self.shape)))

    def __str__(self) -> str:
        return str(self.place)

    def read(self, region: Region, out: np.ndarray) -> None:
        buffer = strided.new_buffer()
        with explained(f"read {self}"), self.place.open() as file:
            fill = filler(self.place, file)
            for block, part, cell in self._blocks.parts(region, out):
                strided.read(fill, block, part, cell, LOCAL_GAP, buffer)

"""A task's source for an array that is made from others as it is read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from contractile.contraction import Region, Shape
from contractile.ir.entries import Entries, Wanted
from contractile.kernels import Workspace
from contractile.partition.virtual.base import Compact, VirtualRead
from contractile.storage import Source, Stream


class VirtualSource(Source):
    """Binds a way of reading to the sources of the operands that the task needs.

    ``facts`` are that way, and the array's shape, dtype, chunks and order. ``numbers``
    say which operand each source is.
    """

    def __init__(
        self,
        facts: tuple[VirtualRead, Shape, np.dtype, Shape, tuple[int, ...]],
        numbers: Sequence[int],
        *sources: Source,
    ) -> None:
        self._how, self.shape, self.dtype, self.chunks, self.order = facts
        self.sources: Mapping[int, Source] = dict(zip(numbers, sources, strict=True))

    def read(self, region: Region, out: np.ndarray) -> None:
        self.read_using(region, out, Workspace())

    def read_using(self, region: Region, out: np.ndarray, room: Workspace) -> None:
        """Read a region, with buffers from a workspace that the caller reuses."""
        self._how.read(self, region, out, room)

    def expect(self, region: Region) -> None:
        for number, box in self._how.needs(region):
            self.sources[number].expect(box)

    def entries(self, region: Region, wanted: Wanted) -> Iterator[Entries]:
        return self._how.entries(self, region, wanted)

    def compact(self, region: Region) -> Compact | None:
        return self._how.compact(self, region)

    def stream(self) -> Stream | None:
        return self._how.stream(self)

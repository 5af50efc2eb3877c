"""Reading sliding windows, as a strided view of their operand with its halo."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import gcd, prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from contractile.contraction import Region, Shape
from contractile.ir import Node
from contractile.ir.ops.window import Window
from contractile.kernels import Workspace, copy
from contractile.partition.request import Layout
from contractile.partition.virtual.base import (
    Compact,
    Virtual,
    VirtualRead,
    piece_bytes,
    values_of,
    virtual_read,
)
from contractile.recipe import PIECE_POINTS
from contractile.storage.base import extent
from contractile.storage.regions import volume, whole, within


@virtual_read.register
def _(node: Window) -> VirtualRead:
    return WindowRead(node.axes, node.steps)


@dataclass(frozen=True)
class WindowRead(VirtualRead):
    """A panel holds each value once, however many of its windows share that value."""

    axes: tuple[int, ...]
    steps: tuple[int, ...]

    def layout(
        self, node: Node, operands: Sequence[Node], layouts: Sequence[Layout]
    ) -> Layout:
        (operand,), (layout,) = operands, layouts
        within_window = list(enumerate(self.axes, operand.ndim))
        order: list[int] = []
        for axis in layout.order:
            order += [axis, *(n for n, along in within_window if along == axis)]
        sides = zip(layout.chunks, self.steps, node.shape, strict=False)
        chunks = [max(1, min(length, chunk // step)) for chunk, step, length in sides]
        return replace(
            layout,
            order=tuple(order),
            chunks=(*chunks, *[1] * len(self.axes)),
            strided=True,
            streams=0,
            overhead=layout.overhead + piece_bytes(operand, layout),
            halo=_Halo(self, operand.shape, layout),
        )

    def needs(self, region: Region) -> Iterator[tuple[int, Region]]:
        yield 0, self.covered(region)

    def compact(self, of: Virtual, region: Region) -> Compact:
        expand = partial(self._windows, extent(region))
        return Compact(of.sources[0], self.covered(region), expand)

    def read(
        self, of: Virtual, region: Region, out: np.ndarray, room: Workspace
    ) -> None:
        source, waiting = of.sources[0], [region]
        most = max(PIECE_POINTS, prod(source.chunks))
        while waiting:
            part = waiting.pop()
            covered = self.covered(part)
            if volume(covered) > most:
                waiting += self._halves(part, source.chunks, source.order)
                continue
            windows = self._windows(extent(part), values_of(source, covered, room, 0))
            copy(out[within(part, region)], windows)

    def covered(self, region: Region) -> Region:
        """Return the box of the operand that a region's windows cover."""
        pairs = zip(region, self.steps, strict=False)
        spans = [(start * step, (stop - 1) * step + 1) for (start, stop), step in pairs]
        for axis, (start, stop) in zip(self.axes, region[len(spans) :], strict=True):
            spans[axis] = spans[axis][0] + start, spans[axis][1] + stop - 1
        return tuple(spans)

    def _windows(self, shape: Shape, covered: np.ndarray) -> np.ndarray:
        strides = [x * n for x, n in zip(covered.strides, self.steps, strict=True)]
        strides += [covered.strides[axis] for axis in self.axes]
        return as_strided(covered, shape, strides, writeable=False)

    def _halves(self, part: Region, chunks: Shape, order: Shape) -> list[Region]:
        """Cut a region in two, across the operand's slowest axis that exceeds a chunk.
        The later half comes first."""
        covered, sides = extent(self.covered(part)), extent(part)
        axis = next(n for n in order if covered[n] > chunks[n])
        reach = {axis: (sides[axis] - 1) * self.steps[axis]}
        for n, along in enumerate(self.axes, len(self.steps)):
            if along == axis:
                reach[n] = sides[n] - 1
        cut = max(reach, key=reach.__getitem__)
        start, stop = part[cut]
        halves = ((start + stop) // 2, stop), (start, (start + stop) // 2)
        return [(*part[:cut], span, *part[cut + 1 :]) for span in halves]


@dataclass(frozen=True)
class _Halo:
    read: WindowRead
    shape: Shape
    layout: Layout

    def covered(self, sides: Sequence[int]) -> Shape:
        return extent(self.read.covered(whole(tuple(sides))))

    def strides(self, steps: Sequence[int]) -> Shape:
        found = [x * y for x, y in zip(steps, self.read.steps, strict=False)]
        for axis, step in zip(self.read.axes, steps[len(found) :], strict=True):
            found[axis] = gcd(found[axis], step)
        return tuple(found)

"""Reading several slices of one array as views of one panel, which holds their hull."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from contractile.contraction import Region, Shape
from contractile.ir import Node
from contractile.ir.indices import as_array, as_slice
from contractile.ir.ops.shared_slice import Reach, SharedSlice
from contractile.partition.request import Layout
from contractile.partition.virtual.base import (
    Compact,
    Virtual,
    VirtualRead,
    virtual_read,
)
from contractile.partition.virtual.slices import SliceRead
from contractile.storage.base import extent
from contractile.storage.regions import whole


@virtual_read.register
def _(node: SharedSlice) -> VirtualRead:
    return SharedSliceRead(node.indices, node.hull)


@dataclass(frozen=True)
class SharedSliceRead(SliceRead):
    """Without a panel, it is read as any other slice."""

    hull: tuple[Reach, ...]

    def layout(
        self, node: Node, operands: Sequence[Node], layouts: Sequence[Layout]
    ) -> Layout:
        (operand,), (layout,) = operands, layouts
        alone = super().layout(node, operands, layouts)
        return replace(
            layout,
            chunks=alone.chunks,
            overhead=alone.overhead,
            pieces=(),
            strided=True,
            streams=0,
            halo=_Hull(self.hull, operand.shape, layout),
        )

    def needs(self, region: Region) -> Iterator[tuple[int, Region]]:
        yield 0, _covered(self.hull, region)

    def compact(self, of: Virtual, region: Region) -> Compact:
        covered = _covered(self.hull, region)
        return Compact(of.sources[0], covered, partial(self._taken, region, covered))

    def _taken(self, region: Region, covered: Region, values: np.ndarray) -> np.ndarray:
        """View a region in its hull. Listed positions, of one axis, need a copy."""
        slices = []
        for axis, (index, (start, _)) in enumerate(
            zip(self._within(region), covered, strict=True)
        ):
            if isinstance(index, range):
                moved = range(index.start - start, index.stop - start, index.step)
                slices.append(as_slice(moved))
            else:
                slices.append(slice(None))
                order = np.argsort(values.strides, kind="stable")[::-1].tolist()
                laid = values.transpose(order)
                laid = laid.take(as_array(index) - start, order.index(axis))
                values = laid.transpose(np.argsort(order))
        return values[tuple(slices)]


def _covered(hull: Sequence[Reach], region: Region) -> Region:
    return tuple(x.covered(*span) for x, span in zip(hull, region, strict=True))


@dataclass(frozen=True)
class _Hull:
    reaches: tuple[Reach, ...]
    shape: Shape
    layout: Layout

    def covered(self, sides: Sequence[int]) -> Shape:
        return extent(_covered(self.reaches, whole(tuple(sides))))

    def strides(self, steps: Sequence[int]) -> Shape:
        # A hull that begins within a chunk may do so anywhere.
        return tuple(
            1 if x.first % chunk else x.step * step
            for x, step, chunk in zip(
                self.reaches, steps, self.layout.chunks, strict=True
            )
        )

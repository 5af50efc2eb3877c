"""Reading runs of consecutive integers, from the few rows that describe a region."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from contractile.contraction import Region, Shape
from contractile.ir import Node
from contractile.ir.ops.runs import Runs, counted
from contractile.kernels import Workspace
from contractile.partition.request import Layout
from contractile.partition.virtual.base import (
    Virtual,
    VirtualRead,
    values_of,
    virtual_read,
)
from contractile.storage.regions import whole

_PIECE = 2**14
_RATE = 1e9


@virtual_read.register
def _(node: Runs) -> VirtualRead:
    return RunsRead(node.operands[0].shape)


@dataclass(frozen=True)
class RunsRead(VirtualRead):
    shape: Shape
    """That of the matrices which describe the runs."""

    def layout(
        self, node: Node, operands: Sequence[Node], layouts: Sequence[Layout]
    ) -> Layout:
        rows, columns = self.shape
        overhead = 8 * (rows + 6 * max(_PIECE, columns) + 2 * _PIECE)
        overhead += max(x.overhead for x in layouts)
        pairs = list(zip(operands, layouts, strict=True))
        overhead += sum(int(layout.fetched * x.nbytes) for x, layout in pairs)
        return Layout(
            "stored",
            node.dtype,
            (0,),
            (1,),
            overhead=overhead,
            read_rate=_RATE,
            spread=sum(layout.spread * x.nbytes for x, layout in pairs) / node.nbytes,
            copies=sum(x.copies for x in layouts),
        )

    def needs(self, region: Region) -> Iterator[tuple[int, Region]]:
        yield from enumerate(
            [whole(self.shape), whole(self.shape), whole(self.shape[:1])]
        )

    def read(
        self, of: Virtual, region: Region, out: np.ndarray, room: Workspace
    ) -> None:
        ((start, stop),), (rows, columns) = region, self.shape
        marks = values_of(of.sources[2], ((0, rows),), room, 2)
        at = start
        while at < stop:
            end = min(stop, at + _PIECE)
            first, last = np.searchsorted(marks, [at, end - 1], "right").tolist()
            if last > (most := first - 1 + max(1, _PIECE // columns)):
                last, end = most, int(marks[most])
            box = (first - 1, last), (0, columns)
            starts, firsts = (values_of(of.sources[n], box, room, n) for n in (0, 1))
            out[at - start : end - start] = counted(
                starts.ravel(), firsts.ravel(), at, end
            )
            at = end

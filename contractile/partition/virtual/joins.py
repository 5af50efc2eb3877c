"""Reading a concatenation, straight from the operands that a region meets."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from contractile.contraction import Region
from contractile.ir import Concat, Node
from contractile.kernels import Workspace
from contractile.partition.cost import rates
from contractile.partition.request import Layout
from contractile.partition.virtual.base import Virtual, VirtualRead, virtual_read


@virtual_read.register
def _(node: Concat) -> VirtualRead:
    lengths = (x.shape[node.axis] for x in node.operands)
    return JoinRead(node.axis, tuple(accumulate(lengths, initial=0)))


@dataclass(frozen=True)
class JoinRead(VirtualRead):
    axis: int
    marks: tuple[int, ...]
    """Where each operand begins, and where the last one ends."""

    def layout(
        self, node: Node, operands: Sequence[Node], layouts: Sequence[Layout]
    ) -> Layout:
        shares = [x.size / node.size for x in operands]
        largest = layouts[shares.index(max(shares))]
        pairs = list(zip(shares, layouts, strict=True))
        along = tuple(len(layouts) if n == self.axis else 1 for n in range(node.ndim))
        # Each operand that a read meets costs a call.
        calls = len(layouts) * rates.READ_CALL / node.nbytes
        return replace(
            largest,
            pieces=along,
            streams=0,
            concurrent=any(x.concurrent for x in layouts),
            overhead=max(x.overhead for x in layouts),
            read_rate=1 / (calls + sum(share / x.read_rate for share, x in pairs)),
            spread=sum(share * x.spread for share, x in pairs),
            fetched=max(x.fetched for x in layouts),
            copies=sum(x.copies for x in layouts),
            backend=next((x.backend for x in layouts if x.backend), None),
        )

    def needs(self, region: Region) -> Iterator[tuple[int, Region]]:
        axis, marks, (start, stop) = self.axis, self.marks, region[self.axis]
        for n in range(bisect_right(marks, start) - 1, bisect_left(marks, stop)):
            span = max(start, marks[n]) - marks[n], min(stop, marks[n + 1]) - marks[n]
            yield n, (*region[:axis], span, *region[axis + 1 :])

    def read(
        self, of: Virtual, region: Region, out: np.ndarray, room: Workspace
    ) -> None:
        for n, part in self.needs(region):
            start, stop = (
                x + self.marks[n] - region[self.axis][0] for x in part[self.axis]
            )
            place = out[(slice(None),) * self.axis + (slice(start, stop),)]
            source = of.sources[n]
            if hasattr(source, "read_using"):
                # Virtual operands share buffers, since new memory is slow to touch.
                source.read_using(part, place, room)
            else:
                source.read(part, place)

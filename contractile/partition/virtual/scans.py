"""Reading a scan in blocks, each of which goes on from the carry of the one before."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from contractile.contraction import Region
from contractile.ir import Node
from contractile.ir.ops.scan import Scan, accumulate
from contractile.kernels import Workspace, copy
from contractile.partition.request import Layout
from contractile.partition.virtual.base import (
    Virtual,
    VirtualRead,
    piece_bytes,
    pieces,
    read_unit,
    values_of,
    virtual_read,
)
from contractile.storage.base import extent
from contractile.storage.regions import within

_ELEMENT_SECONDS = 2e-9
_PIECE_POINTS = 2**17
# A piece holds whole rows of up to so many bytes.
_UNCUT_BYTES = 2**14


@virtual_read.register
def _(node: Scan) -> VirtualRead:
    return ScanRead(node.ufunc, node.axis, node.block)


@dataclass(frozen=True)
class ScanRead(VirtualRead):
    """Every block is scanned from its start, so no plan changes a value's rounding."""

    ufunc: np.ufunc
    axis: int
    block: int

    def layout(
        self, node: Node, operands: Sequence[Node], layouts: Sequence[Layout]
    ) -> Layout:
        values, carries = layouts
        chunks = read_unit(node, values, {self.axis: self.block}, _UNCUT_BYTES)
        share = operands[1].nbytes / node.nbytes
        layout = replace(values, chunks=chunks)
        # A piece, its scan if only a part of that is wanted, and its carries.
        held = (2 + share) * piece_bytes(node, layout, _PIECE_POINTS)
        seconds = _ELEMENT_SECONDS / node.dtype.itemsize + share / carries.read_rate
        return replace(
            layout,
            streams=0,
            overhead=int(held) + max(values.overhead, carries.overhead),
            read_rate=1 / (seconds + 1 / values.read_rate),
            spread=values.spread + share * carries.spread,
            fetched=values.fetched + share * carries.fetched,
            copies=values.copies + carries.copies,
        )

    def needs(self, region: Region) -> Iterator[tuple[int, Region]]:
        start, stop = region[self.axis]
        first, last = start // self.block, (stop - 1) // self.block
        yield 0, self._along(region, first * self.block, stop)
        if last:
            yield 1, self._along(region, max(0, first - 1), last)

    def read(
        self, of: Virtual, region: Region, out: np.ndarray, room: Workspace
    ) -> None:
        axis, block = self.axis, self.block
        for piece in pieces(of, region, _PIECE_POINTS):
            needs = dict(self.needs(piece))
            values = room.take(0, extent(needs[0]), of.dtype, of.order)
            of.sources[0].read(needs[0], values)
            target = out[within(piece, region)]
            scanned = target if needs[0] == piece else room.like(1, values, of.dtype)
            with np.errstate(all="ignore"):
                if 1 in needs:
                    carries = values_of(of.sources[1], needs[1], room, 2)
                    skipped = 0 if needs[0][axis][0] else block
                    firsts = values[self._index(slice(skipped, None, block))]
                    self.ufunc(carries, firsts, out=firsts, casting="unsafe")
                self._scan_blocks(values, scanned)
            if scanned is not target:
                copy(target, scanned[within(piece, needs[0])])

    def _scan_blocks(self, values: np.ndarray, out: np.ndarray) -> None:
        axis, shape = self.axis, values.shape
        count, rest = divmod(shape[axis], self.block)
        if count:
            whole = self._index(slice(count * self.block))
            blocks = (*shape[:axis], count, self.block, *shape[axis + 1 :])
            given, target = (
                x[whole].reshape(blocks, copy=False) for x in (values, out)
            )
            accumulate(self.ufunc, given, axis + 1, target)
        if rest:
            last = self._index(slice(-rest, None))
            accumulate(self.ufunc, values[last], axis, out[last])

    def _along(self, region: Region, start: int, stop: int) -> Region:
        return (*region[: self.axis], (start, stop), *region[self.axis + 1 :])

    def _index(self, span: slice) -> tuple[slice, ...]:
        return (*[slice(None)] * self.axis, span)

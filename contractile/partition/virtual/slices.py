"""Reading a view that selects: slices, and positions that are known beforehand."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Any

import numpy as np

from contractile.contraction import Region
from contractile.ir import Node, View
from contractile.ir.build import Index, as_array, compose
from contractile.kernels import Workspace
from contractile.partition.request import Layout
from contractile.partition.virtual.base import (
    IN_MEMORY_RATE,
    Virtual,
    VirtualRead,
    piece_bytes,
    values_of,
    virtual_read,
)
from contractile.recipe import PIECE_POINTS, skips_between
from contractile.storage.base import Source, Stream


@virtual_read.register
def _(node: View) -> VirtualRead:
    return SliceRead(tuple(pick.index for pick in node.picks))


@dataclass(frozen=True)
class SliceRead(VirtualRead):
    """Takes each axis of its operand at an index of its own."""

    indices: tuple[Index, ...]

    def layout(
        self, node: Node, operands: Sequence[Node], layouts: Sequence[Layout]
    ) -> Layout:
        (operand,), (layout,) = operands, layouts
        chunks, waste = [], 1.0  # So many values are read for each that is kept.
        for axis, index in enumerate(self.indices):
            chunk, length = layout.chunks[axis], operand.shape[axis]
            step = abs(index.step) if isinstance(index, range) else length / len(index)
            chunks.append(max(1, min(len(index), int(chunk / max(1, step)))))
            if chunk > 1:
                waste *= chunk / chunks[-1]
            elif not skips_between(operand.shape, layout.order, axis, node.dtype):
                if step > 1 and not isinstance(index, range):
                    widths = _widths(operand, layout, self.indices)
                    step = max(1, _spanned(index, widths[axis], chunk) / len(index))
                # Repeated positions are read once if a panel holds all of them.
                waste *= max(1, step) if axis == layout.order[0] else step
        waste *= _crossed(self.indices, operand, layout)
        run = int(_is_box(self.indices))
        for axis in reversed(layout.order):
            run *= len(self.indices[axis])
            if len(self.indices[axis]) < operand.shape[axis]:
                break
        overhead, seconds = layout.overhead, waste / layout.read_rate
        if not all(isinstance(x, range) and abs(x.step) == 1 for x in self.indices):
            overhead += 3 * piece_bytes(operand, layout)
            seconds += 1 / IN_MEMORY_RATE
        return replace(
            layout,
            streams=min(run, layout.streams),
            chunks=tuple(chunks),
            pieces=(),
            overhead=overhead,
            read_rate=1 / seconds,
            spread=layout.spread * waste,
            fetched=layout.fetched * waste,
        )

    def needs(self, region: Region) -> Iterator[tuple[int, Region]]:
        yield 0, tuple(map(span_of, self._within(region)))

    def read(
        self, of: Virtual, region: Region, out: np.ndarray, room: Workspace
    ) -> None:
        source, indices = of.sources[0], self._within(region)
        for axis, index in enumerate(indices):
            if isinstance(index, range) and index.step < 0:
                indices[axis], out = index[::-1], np.flip(out, axis)
        if _is_box(indices):
            return source.read(tuple(map(span_of, indices)), out)
        runs = map(_runs, indices, _widths(source, source, indices), source.chunks)
        for each in product(*runs):
            spans, theirs, ours = zip(*each, strict=True)
            values = values_of(source, spans, room, 0)
            for axis, chosen in enumerate(theirs):
                values = values[(slice(None),) * axis + (chosen,)]
            if sum(isinstance(x, np.ndarray) for x in ours) > 1:
                pairs = zip(out.shape, ours, strict=True)
                ours = np.ix_(*(np.arange(n)[x] for n, x in pairs))
            out[ours] = values

    def stream(self, of: Virtual) -> Stream | None:
        if not _is_box(self.indices) or (whole := of.sources[0].stream()) is None:
            return None
        corner = zip(self.indices, whole.strides, strict=True)
        return whole._replace(
            offset=whole.offset + sum(span_of(x)[0] * n for x, n in corner)
        )

    def _within(self, region: Region) -> list[Index]:
        pairs = zip(self.indices, region, strict=True)
        return [compose(index, range(*span)) for index, span in pairs]


def _crossed(indices: Sequence[Index], operand: Node, layout: Layout) -> float:
    """Return how many times more is read because short gaps between rows are crossed.

    The gaps within the range of each axis are not counted.
    """
    if prod(layout.chunks) > 1:
        return 1.0
    factor, stride = 1.0, operand.dtype.itemsize
    run = spanned = stride
    for axis in reversed(layout.order):
        index, length = indices[axis], operand.shape[axis]
        if len(index) > 1:
            step = abs(index.step) if isinstance(index, range) else 1
            if step * stride - run > layout.gap:
                break
            factor = stride / spanned
            run += (span_of(index)[1] - span_of(index)[0] - 1) * stride
        if isinstance(index, range):
            spanned *= len(index) * abs(index.step)
        else:
            spanned *= min(length, max(len(index), len(range(*span_of(index)))))
        stride *= length
    return max(1.0, factor)


def _is_box(indices: Sequence[Index]) -> bool:
    return all(isinstance(x, range) and x.step == 1 for x in indices)


def span_of(index: Index) -> tuple[int, int]:
    """Return the start and stop of the shortest span that holds all the positions."""
    if isinstance(index, range):
        return min(index[0], index[-1]), max(index[0], index[-1]) + 1
    return int(index.indices.min()), int(index.indices.max()) + 1


def _widths(
    of: Node | Source, laid: Layout | Source, indices: Sequence[Index]
) -> list[int]:
    """Choose the sides of the pieces in which an array that is so ``laid`` is read."""
    widths, room = list(laid.chunks), max(1, PIECE_POINTS // prod(laid.chunks))
    for axis in reversed(laid.order):
        (start, stop), chunk = span_of(indices[axis]), laid.chunks[axis]
        apart = stop - start >= 2 * len(indices[axis]) and chunk == 1
        if apart and skips_between(of.shape, laid.order, axis, of.dtype):
            continue
        touched = (stop - 1) // chunk - start // chunk + 1
        count = min(room, max(touched, len(indices[axis]) // chunk))
        widths[axis], room = count * chunk, room // count
    return widths


def _spanned(index: Index, width: int, chunk: int) -> int:
    """Count the positions that `_runs` reads along one axis, wanted or not."""
    positions = np.sort(as_array(index))
    is_new = np.diff(_piece_numbers(positions, width, chunk))
    return 1 + int(np.where(is_new, 1, np.diff(positions)).sum())


def _piece_numbers(rising: np.ndarray, width: int, chunk: int) -> np.ndarray:
    """Number the pieces that positions fall in, from the chunk of the first of them."""
    return (rising - rising[0] // chunk * chunk) // width  # type: ignore[no-any-return]


def _runs(
    index: Index, width: int, chunk: int
) -> list[tuple[tuple[int, int], Any, Any]]:
    """List the pieces along one axis. Each has its span in the source, the index that
    selects from that span, and the index of its place in the result."""
    found: list[tuple[tuple[int, int], Any, Any]] = []
    if isinstance(index, range):
        at = 0
        while at < len(index):
            count = len(range(index[at], index[at] + width, index.step))
            part = index[at : at + count]
            found.append(
                (span_of(part), slice(None, None, index.step), slice(at, at + count))
            )
            at += count
        return found
    positions = as_array(index)
    order = np.argsort(positions, kind="stable")
    numbers = _piece_numbers(positions[order], width, chunk)
    for same in np.split(order, np.flatnonzero(np.diff(numbers)) + 1):
        for at in range(0, len(same), width):
            places = same[at : at + width]
            first, last = positions[places[[0, -1]]].tolist()
            found.append(((first, last + 1), positions[places] - first, places))
    return found

"""Read and write regions of an array without chunks, with few calls and no mapping."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import BinaryIO

import numpy as np

from contractile.contraction import Region, Shape
from contractile.storage.base import extent, slices
from contractile.storage.regions import cut, whole
from contractile.system.positioned import read_at, write_at

BUFFER_BYTES = 2**20
"""The most that passes through memory at a time: it should stay in the cache."""
_DIRECT_BYTES = 2**26
_MOST_RUNS = 4096

Fill = Callable[[memoryview, int], None]
"""Fills a buffer with the bytes at an offset. Offsets rise from call to call."""
ReadRuns = Callable[[int, int, int, list[int]], int]
"""Reads runs of one size from a descriptor to an address, and counts the whole ones."""
_read_runs: ReadRuns | None = None


def read_runs_with(function: ReadRuns) -> None:
    """Use this function, from now on in this process, to read many runs at once."""
    global _read_runs
    _read_runs = function


@dataclass(frozen=True)
class Strides:
    """Where each element of an array lies in a file, in bytes."""

    offset: int
    shape: Shape
    strides: tuple[int, ...]
    stored: np.dtype
    bfloat16: bool = False
    """Whether the stored 16-bit integers are the upper halves of float32 values."""

    def __reduce__(self) -> tuple[object, ...]:
        """Leave out what is cached, so that equal layouts have equal pickles."""
        given = self.offset, self.shape, self.strides, self.stored, self.bfloat16
        return Strides, given

    @classmethod
    def dense(
        cls, offset: int, shape: Shape, stored: np.dtype, fortran: bool = False
    ) -> Strides:
        strides = tuple(
            stored.itemsize * math.prod(shape[:axis] if fortran else shape[axis + 1 :])
            for axis in range(len(shape))
        )
        return cls(offset, shape, strides, stored)

    @cached_property
    def dtype(self) -> np.dtype:
        native = np.dtype(self.stored.newbyteorder("=").str)
        return np.dtype("float32") if self.bfloat16 else native

    @cached_property
    def order(self) -> tuple[int, ...]:
        axes = range(len(self.shape))
        return tuple(sorted(axes, key=lambda axis: -abs(self.strides[axis])))

    @cached_property
    def is_like_memory(self) -> bool:
        """Whether the bytes are those of a dense array of ``dtype``."""
        step = self.stored.itemsize
        for axis in reversed(self.order):
            if self.shape[axis] > 1 and self.strides[axis] != step:
                return False
            step *= self.shape[axis]
        return self.stored.isnative and not self.bfloat16

    @property
    def end(self) -> int:
        """The size that the file must have."""
        if 0 in self.shape:
            return 0
        steps = zip(self.shape, self.strides, strict=True)
        reach = sum((length - 1) * max(stride, 0) for length, stride in steps)
        return self.offset + reach + self.stored.itemsize


@dataclass(frozen=True)
class _Piece:
    """Equally long runs of a file that together fit the buffer, or need none."""

    values: np.ndarray
    offsets: list[int]
    run_bytes: int
    strides: tuple[int, ...]
    """Of the elements when the runs are laid end to end."""

    def is_verbatim(self, stored: np.dtype) -> bool:
        """Whether the runs, end to end, are exactly the memory of the values."""
        if self.values.dtype != stored or not self.values.flags.c_contiguous:
            return False
        axes = zip(self.values.shape, self.values.strides, self.strides, strict=True)
        return all(length == 1 or ours == theirs for length, ours, theirs in axes)

    def runs(
        self, memory: np.ndarray, first: int = 0
    ) -> Iterator[tuple[memoryview, int]]:
        flat, size = memory.reshape(-1).view(np.uint8).data, self.run_bytes
        for index, offset in enumerate(self.offsets[first:], first):
            yield flat[index * size : (index + 1) * size], offset


def new_buffer() -> np.ndarray:
    """Make a buffer for a series of calls: its first touch costs more than a copy."""
    return np.empty(BUFFER_BYTES, np.uint8)


def read(
    fill: Fill,
    layout: Strides,
    region: Region,
    out: np.ndarray,
    gap: int,
    buffer: np.ndarray | None = None,
    descriptor: int | None = None,
) -> None:
    """Fill ``out``, reading across unwanted stretches of up to ``gap`` bytes.

    If the bytes are those of an open ``descriptor``, they need pass through no buffer.
    """
    for piece in _pieces(layout, region, out, gap, descriptor is not None):
        verbatim = piece.is_verbatim(layout.stored)
        memory, done = piece.values, 0
        if not verbatim:
            memory = buffer = new_buffer() if buffer is None else buffer
        if _read_runs and descriptor is not None and len(piece.offsets) > 2:
            assert memory.flags.writeable and memory.nbytes >= piece.run_bytes * len(
                piece.offsets
            )
            address = memory.ctypes.data
            done = _read_runs(descriptor, address, piece.run_bytes, piece.offsets)
        for run, offset in piece.runs(memory, done):
            fill(run, offset)
        if verbatim:
            continue
        picked = np.ndarray(piece.values.shape, layout.stored, memory, 0, piece.strides)
        if layout.bfloat16:
            np.left_shift(picked, 16, out=piece.values.view(np.uint32), dtype=np.uint32)
        else:
            piece.values[...] = picked


def runs(
    layout: Strides, region: Region, out: np.ndarray, gap: int
) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of each run that ``read`` would ask its ``fill`` for."""
    for piece in _pieces(layout, region, out, gap):
        yield from ((offset, offset + piece.run_bytes) for offset in piece.offsets)


class Rows:
    """Reads equal boxes of a local file, each with these sides and strides in bytes."""

    def __init__(
        self, sides: Sequence[int], strides: Sequence[int], dtype: np.dtype
    ) -> None:
        self._order = sorted(range(len(sides)), key=lambda axis: -strides[axis])
        self._shape = [sides[axis] for axis in self._order]
        self._run_bytes, self._offsets = dtype.itemsize, np.zeros(1, np.intp)
        for axis in reversed(self._order):
            if len(self._offsets) == 1 and strides[axis] == self._run_bytes:
                self._run_bytes *= sides[axis]
            else:
                steps = np.arange(sides[axis]) * strides[axis]
                self._offsets = np.add.outer(steps, self._offsets).ravel()

    def read(self, file: BinaryIO, starts: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Read the boxes at these offsets into a vector, and view it box by box."""
        memory, count = out.view(np.uint8), len(self._offsets)
        step, box_bytes = max(1, 8 * _MOST_RUNS // count), count * self._run_bytes
        for at in range(0, len(starts), step):
            offsets = np.add.outer(starts[at : at + step], self._offsets).ravel()
            _read_at_offsets(file, offsets, self._run_bytes, memory[at * box_bytes :])
        axes = [1 + self._order.index(axis) for axis in range(len(self._order))]
        return out.reshape(len(starts), *self._shape).transpose(0, *axes)


def _read_at_offsets(
    file: BinaryIO, offsets: np.ndarray, size: int, memory: np.ndarray
) -> None:
    """Read runs of one size end to end. Those that follow each other take one call."""
    descriptor, flat = file.fileno(), memory.data
    firsts = np.append(0, np.flatnonzero(np.diff(offsets) != size) + 1)
    if _read_runs and 2 * len(firsts) > len(offsets):
        assert memory.flags.writeable and memory.nbytes >= size * len(offsets)
        counts = (
            _read_runs(descriptor, memory.ctypes.data + at * size, size, some.tolist())
            for at in range(0, len(offsets), _MOST_RUNS)
            for some in [offsets[at : at + _MOST_RUNS]]
        )
        if sum(counts) == len(offsets):
            return
    marks = np.append(firsts, len(offsets)) * size
    for at in range(0, len(firsts), _MOST_RUNS):
        places = offsets[firsts[at : at + _MOST_RUNS]].tolist()
        spans = pairwise(marks[at : at + _MOST_RUNS + 1].tolist())
        for offset, (start, stop) in zip(places, spans, strict=True):
            while start < stop:
                if not (done := read_at(descriptor, flat[start:stop], offset)):
                    raise OSError(f"cannot read {file.name}: it has been cut short")
                start, offset = start + done, offset + done


def write(
    descriptor: int,
    layout: Strides,
    region: Region,
    values: np.ndarray,
    buffer: np.ndarray,
) -> None:
    """Write ``values`` and no byte besides: the neighbours belong to other tasks."""
    for piece in _pieces(layout, region, values, gap=0):
        memory = piece.values
        if not piece.is_verbatim(layout.stored):
            memory = np.ndarray(memory.shape, layout.stored, buffer, 0, piece.strides)
            memory[...] = piece.values
        for run, offset in piece.runs(memory):
            write_at(descriptor, run, offset)


def _pieces(
    layout: Strides, region: Region, values: np.ndarray, gap: int, direct: bool = False
) -> Iterator[_Piece]:
    if values.shape != extent(region):
        raise ValueError(f"region {region} does not have the shape {values.shape}")
    if not values.size:
        return
    offset, strides, values = _in_file_order(layout, region, values)
    itemsize = layout.stored.itemsize
    outer = _outer_axes(values.shape, strides, itemsize, gap)
    verbatim = values.dtype == layout.stored and values.flags.c_contiguous
    verbatim &= strides[outer:] == values.strides[outer:]
    limit = _DIRECT_BYTES if direct and verbatim else BUFFER_BYTES
    if verbatim and not outer and values.nbytes <= limit:
        yield _Piece(values, [offset], values.nbytes, strides)
        return
    steps = _piece_shape(values.shape, strides, itemsize, outer, limit)
    for part in cut(whole(values.shape), steps):
        shape = extent(part)
        corner = sum(
            start * step for (start, _), step in zip(part, strides, strict=True)
        )
        offsets = np.array([offset + corner])
        for length, stride in zip(shape[:outer], strides, strict=False):
            offsets = np.add.outer(offsets, np.arange(length) * stride)
        inner = zip(shape[outer:], strides[outer:], strict=True)
        run = itemsize + sum((length - 1) * stride for length, stride in inner)
        packed = (run * math.prod(shape[axis + 1 : outer]) for axis in range(outer))
        yield _Piece(
            values[slices(part)],
            offsets.ravel().tolist(),
            run,
            (*packed, *strides[outer:]),
        )


def _in_file_order(
    layout: Strides, region: Region, values: np.ndarray
) -> tuple[int, tuple[int, ...], np.ndarray]:
    """View ``values`` so that C order walks the file forwards, with no idle axis."""
    offset = layout.offset
    for axis, (start, stop) in enumerate(region):
        stride = layout.strides[axis]
        offset += stride * (start if stride >= 0 else stop - 1)
        if stride < 0:
            values = np.flip(values, axis)
    order = layout.order
    strides = tuple(abs(layout.strides[a]) for a in order if values.shape[a] > 1)
    if not strides:
        return offset, (layout.stored.itemsize,), values.squeeze()[np.newaxis]
    return offset, strides, values.transpose(order).squeeze()


def _outer_axes(shape: Shape, strides: tuple[int, ...], itemsize: int, gap: int) -> int:
    """Count the leading axes that step from run to run. The others lie within one."""
    run = itemsize
    for axis in reversed(range(len(shape))):
        if strides[axis] - run > gap:
            return axis + 1
        run += (shape[axis] - 1) * strides[axis]
    return 0


def _piece_shape(
    shape: Shape, strides: tuple[int, ...], itemsize: int, outer: int, limit: int
) -> Shape:
    steps = [1] * len(shape)
    size, runs = itemsize, 1
    for axis in reversed(range(len(shape))):
        if axis >= outer:
            room = (limit - size) // max(strides[axis], 1) + 1
            steps[axis] = min(shape[axis], room)
            size += (steps[axis] - 1) * strides[axis]
        else:
            steps[axis] = min(shape[axis], limit // size, _MOST_RUNS // runs)
            size *= steps[axis]
            runs *= steps[axis]
        if steps[axis] < shape[axis]:
            break
    return tuple(steps)

"""A selection's values, whose number is not known until they have all been found.

Tasks find them in any order. They keep sorted runs, in memory up to a limit and then
in scratch storage, and the driver merges the runs.
"""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from contractile.contraction import Region, Shape
from contractile.kernels.numpy.selecting import picked
from contractile.storage.checks import explained
from contractile.storage.places import Local, Place
from contractile.storage.raw import filler

_SAMPLED = 256
"""A run in a file keeps one in this many of its indices in memory."""
_MERGED = 2**16

Columns = tuple[np.ndarray, ...]
"""Flat indices and, if they are wanted, the values there."""


class SelectionTooLargeError(ValueError, MemoryError):
    pass


@dataclass(frozen=True)
class Overflow:
    """What becomes of the values that a task has no room for."""

    folder: Place
    most: int | None = None
    """The job fails if it finds more values than this."""
    refusal: str = ""


@dataclass(frozen=True)
class _Spilled:
    """A sorted run in a file, one column after another."""

    file: Place
    dtypes: tuple[np.dtype, ...]
    count: int
    samples: np.ndarray

    def between(self, low: int, high: int) -> Columns:
        """Read the entries whose index is at least ``low`` and below ``high``."""
        first, last = np.searchsorted(self.samples, (low, high)).tolist()
        start, stop = max(0, first - 1) * _SAMPLED, min(self.count, last * _SAMPLED)
        columns, offset = [], 0
        with (
            explained(f"read scratch storage in {self.file}"),
            self.file.open() as file,
        ):
            fill = filler(self.file, file)
            for dtype in self.dtypes:
                columns.append(column := np.empty(stop - start, dtype))
                fill(column.view(np.uint8).data, offset + start * dtype.itemsize)
                offset += self.count * dtype.itemsize
        return _between(tuple(columns), low, high)


@dataclass
class Found:
    """The state of a selection. ``room`` is the bytes that it may hold."""

    sizes: Shape
    room: int
    overflow: Overflow
    count: int = 0
    held: list[Columns] = field(default_factory=list)
    held_bytes: int = 0
    spilled: list[_Spilled] = field(default_factory=list)

    def gather(self, region: Region, mask: np.ndarray, *values: np.ndarray) -> None:
        for columns in picked(region, self.sizes, mask, *values):
            self._take([columns], [], len(columns[0]))

    def with_more(self, other: Found) -> Found:
        both = Found(self.sizes, self.room, self.overflow)
        for each in (self, other):
            both._take(each.held, each.spilled, each.count)
        return both

    def in_order(self) -> Iterator[Columns]:
        """Yield all that has been found, in C order, a bounded number at a time."""
        held = _sorted(self.held) if self.held else None
        samples = [run.samples for run in self.spilled]
        samples += [] if held is None else [held[0][::_SAMPLED]]
        if not samples:
            return
        marks = np.sort(np.concatenate(samples))[:: _MERGED // _SAMPLED].tolist()
        for low, high in zip(marks, [*marks[1:], np.iinfo(np.int64).max], strict=True):
            parts = [x.between(low, high) for x in self.spilled if x.samples[0] < high]
            yield _sorted(parts + ([] if held is None else [_between(held, low, high)]))

    def _take(self, held: list[Columns], spilled: list[_Spilled], count: int) -> None:
        self.count += count
        if self.overflow.most is not None and self.count > self.overflow.most:
            raise SelectionTooLargeError(self.overflow.refusal)
        self.spilled += spilled
        self.held += held
        # Each small array costs a Python object too.
        self.held_bytes += sum(x.nbytes + 128 for columns in held for x in columns)
        if self.held_bytes > self.room:
            self.spilled.append(_spill(_sorted(self.held), self.overflow.folder))
            self.held, self.held_bytes = [], 0


def _sorted(parts: Sequence[Columns]) -> Columns:
    order = np.argsort(np.concatenate([x[0] for x in parts]), kind="stable")
    return tuple(np.concatenate(column)[order] for column in zip(*parts, strict=True))


def _between(columns: Columns, low: int, high: int) -> Columns:
    start, stop = np.searchsorted(columns[0], (low, high))
    return tuple(column[start:stop] for column in columns)


def _spill(columns: Columns, folder: Place) -> _Spilled:
    path = folder / f"selected-{uuid.uuid4().hex}"
    with explained(f"write scratch storage in {folder}"):
        if isinstance(path, Local):
            os.makedirs(folder.path, mode=0o700, exist_ok=True)
        with path.create(True) if isinstance(path, Local) else path.create() as file:
            for column in columns:
                file.write(column.view(np.uint8).data)
    dtypes = tuple(column.dtype for column in columns)
    return _Spilled(path, dtypes, len(columns[0]), columns[0][::_SAMPLED].copy())

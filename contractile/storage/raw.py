"""Arrays that lie uncut in one file, whatever header comes before them."""

from __future__ import annotations

import os
import time
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from typing import BinaryIO, NamedTuple

import numpy as np

from contractile.contraction import Region, Shape
from contractile.storage import strided
from contractile.storage.base import Source, Stream, Target
from contractile.storage.checks import BadFileError, changed, explained, truncated
from contractile.storage.places import Local, Place
from contractile.storage.strided import BUFFER_BYTES, Fill, Strides
from contractile.system.positioned import read_at

RAW_OVERHEAD = 2 * BUFFER_BYTES + 2**19
REMOTE_OVERHEAD = 16 * 2**20
"""What an HTTP client holds of requests in flight."""
REMOTE_RATE = 1e8
REMOTE_SECONDS = 2e-2
LOCAL_GAP = 2**13
_SETTLED_SECONDS = 2

Stamp = tuple[int, ...] | None


class Found(NamedTuple):
    """Where a reader found an array, and the file's stamp from before it looked."""

    stamp: Stamp
    layout: Strides


def filler(place: Place, file: BinaryIO) -> Fill:
    """The way to get an open file's bytes."""
    descriptor = file.fileno() if isinstance(place, Local) else None

    def fill(buffer: memoryview, offset: int) -> None:
        if descriptor is None:
            file.seek(offset)
            done = file.readinto(buffer)  # type: ignore[attr-defined]
        else:
            done = read_at(descriptor, buffer, offset)
        if not done:
            size = file.seek(0, os.SEEK_END)
            raise truncated(str(place), size, offset + len(buffer))
        if done < len(buffer):
            fill(buffer[done:], offset + done)

    return fill


def settled_stamp(place: Place, file: BinaryIO | None) -> Stamp:
    """Facts that any later write changes; None while the clock cannot tell."""
    if not isinstance(place, Local):
        return None
    stat = os.stat(place.path if file is None else file.fileno())
    if time.time() - stat.st_ctime < _SETTLED_SECONDS:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


class RawSource(Source):
    """A subclass says where in the file its array lies."""

    verbatim = True
    """Whether the array's bytes are the file's own."""

    def __init__(
        self, place: Place, name: str | None = None, found: Found | None = None
    ) -> None:
        self.place = place
        self.name = name
        if found is None:
            with explained(f"read {self}"), place.open() as file:
                found = Found(settled_stamp(place, file), self._checked_layout(file))
        self._stamp, self.layout = found
        self.shape, self.dtype = self.layout.shape, self.layout.dtype
        self.chunks = (1,) * len(self.shape)
        self.order = self.layout.order
        self.portable = place.portable
        self.overhead, self.gap = RAW_OVERHEAD, LOCAL_GAP
        if not isinstance(place, Local):
            self.overhead, self.gap = RAW_OVERHEAD + REMOTE_OVERHEAD, BUFFER_BYTES
            self.read_rate, self.request_seconds = REMOTE_RATE, REMOTE_SECONDS

    def __str__(self) -> str:
        return f"{self.place}:{self.name}" if self.name else str(self.place)

    @abstractmethod
    def locate(self, file: BinaryIO) -> Strides:
        """Find the array in the file as it is now."""

    def read(self, region: Region, out: np.ndarray) -> None:
        with explained(f"read {self}"), self.place.open() as file:
            layout = self._present_layout(file)
            fill = self.filler(file)
            direct = self.verbatim and isinstance(self.place, Local)
            descriptor = file.fileno() if direct else None
            strided.read(fill, layout, region, out, self.gap, None, descriptor)

    @property
    def streams(self) -> bool:  # type: ignore[override]
        local = self.verbatim and isinstance(self.place, Local)
        return local and self.layout.is_like_memory

    def stream(self) -> Stream | None:
        with explained(f"read {self}"), ExitStack() as opened:
            file = opened.enter_context(self.place.open())
            layout = self._present_layout(file)
            if not self.streams:
                return None
            opened.pop_all()
            return Stream(file, layout.offset, layout.strides)

    def locations(self) -> tuple[str, ...]:
        return (str(self.place),)

    def check(self) -> None:
        with explained(f"read {self}"), self.place.open() as file:
            self._present_layout(file)

    def fingerprint(self) -> str | None:
        with explained(f"read {self}"):
            return f"{self} {self.place.state()}"

    def size(self, file: BinaryIO) -> int:
        """How many bytes the layout may refer to."""
        return file.seek(0, os.SEEK_END)

    def filler(self, file: BinaryIO) -> Fill:
        """The way to get those bytes."""
        return filler(self.place, file)

    def _checked_layout(self, file: BinaryIO) -> Strides:
        layout = self.locate(file)
        if (size := self.size(file)) < layout.end:
            raise truncated(str(self), size, layout.end)
        return layout

    def _present_layout(self, file: BinaryIO) -> Strides:
        stamp = settled_stamp(self.place, file)
        if stamp is not None and stamp == self._stamp:
            return self.layout
        layout = self._checked_layout(file)
        if (layout.shape, layout.dtype) != (self.shape, self.dtype):
            raise changed(str(self))
        # Or a file that was new at opening would have its header read for every part.
        self.layout, self._stamp = layout, stamp
        return layout


class PlainSource(RawSource):
    """An array whose layout is known from elsewhere, for as long as the file lasts."""

    def __init__(self, place: Local, layout: Strides) -> None:
        self.layout = layout
        with explained(f"read {place}"):
            self._inode = os.stat(place.path).st_ino
        super().__init__(place)

    def locate(self, file: BinaryIO) -> Strides:
        if os.fstat(file.fileno()).st_ino != self._inode:
            raise self._gone()
        return self.layout

    def check(self) -> None:
        if not self.place.exists():
            raise self._gone()
        super().check()

    def _gone(self) -> BadFileError:
        return BadFileError(
            f"{self} has changed since its memory map became an operand: it was "
            "deleted or replaced. Keep the file until the job has run, or pass a copy"
        )

    def fingerprint(self) -> str | None:
        return f"{super().fingerprint()} {self._view()}"

    def identity(self) -> str:
        return f"{self} {self._view()}"

    def _view(self) -> str:
        # Two views of one file differ only here. Resume records hold this very text.
        view = self.layout
        return (
            f"Layout(offset={view.offset!r}, shape={view.shape!r}, "
            f"strides={view.strides!r}, stored={view.stored!r}, bfloat16=False)"
        )


class RawTarget(Target):
    """A C-ordered array in a file that only the processes of one host write to."""

    overhead = RAW_OVERHEAD

    def __init__(self, place: Local, offset: int, shape: Shape, dtype: np.dtype):
        self.place = place
        self.layout = Strides.dense(offset, shape, dtype)
        self.shape, self.dtype, self.cells = shape, dtype, (1,) * len(shape)

    def allocate(self) -> None:
        """Make the file at its full size, keeping what it holds."""
        with explained(f"write {self.place}"), open(self.place.path, "ab") as file:
            file.truncate(max(self.layout.end, self.layout.offset))

    def is_allocated(self) -> bool:
        place = self.place
        return place.exists() and os.path.getsize(place.path) >= self.layout.end

    def write(self, region: Region, values: np.ndarray) -> None:
        # Never create it here: a task that outlives its job must leave no trace.
        with explained(f"write {self.place}"), open(self.place.path, "r+b", 0) as file:
            strided.write(
                file.fileno(), self.layout, region, values, strided.new_buffer()
            )

    def flush(self, regions: Sequence[Region]) -> None:
        with explained(f"write {self.place}"):
            self.place.flush()

    def check(self) -> None:
        with explained(f"write {self.place}"):
            open(self.place.path, "r+b", 0).close()

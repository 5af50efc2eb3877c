"""Arrays that lie in one file without chunks, whatever header comes before them."""

from __future__ import annotations

import os
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import BinaryIO, NamedTuple, cast

import numpy as np

from contractile.contraction import Region, Shape
from contractile.storage import strided
from contractile.storage.base import Source, Stream, Target, extent
from contractile.storage.checks import BadFileError, changed, explained, truncated
from contractile.storage.places import Local, Place, Remote, arrivals, memo, prefetching
from contractile.storage.places.ranges import Span, read_spans, requests_for
from contractile.storage.places.remote_file import HEAD, RemoteFile
from contractile.storage.strided import BUFFER_BYTES, Fill, Strides
from contractile.system import page_cache
from contractile.system.positioned import read_at

RAW_OVERHEAD = 2 * BUFFER_BYTES + 2**19
LOCAL_GAP = 2**13
_SETTLED_SECONDS = 2

Stamp = tuple[object, ...] | None


class Found(NamedTuple):
    """The layout of an array, and the file's stamp from before its header was read."""

    stamp: Stamp
    layout: Strides


def filler(place: Place, file: BinaryIO) -> Fill:
    """Return a function that fills buffers with the bytes of an open file."""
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
    """Return facts about a file that any later write would change.

    A file that was just written has none: another write could get the same times.
    """
    if isinstance(file, RemoteFile):
        return file.version if file.version.etag else None
    if not isinstance(place, Local):
        return None
    stat = os.stat(place.path if file is None else file.fileno())
    if time.time() - stat.st_ctime < _SETTLED_SECONDS:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


class RawSource(Source):
    """An array without chunks in a local or remote file.

    A format needs to implement only ``locate``. This class reads regions, and notices
    a file that is truncated or no longer holds the same array.
    """

    place: Place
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
        self.overhead = RAW_OVERHEAD
        self.gap = LOCAL_GAP if isinstance(place, Local) else BUFFER_BYTES
        if isinstance(place, Remote):
            self.is_concurrent = self.verbatim and place.is_concurrent
        self.add_network_costs()

    def __str__(self) -> str:
        return f"{self.place}:{self.name}" if self.name else str(self.place)

    @abstractmethod
    def locate(self, file: BinaryIO) -> Strides:
        """Find the array in the file as it is now."""

    def read(self, region: Region, out: np.ndarray) -> None:
        with self.reading() as read:
            read(region, out)

    @contextmanager
    def reading(self) -> Iterator[Callable[[Region, np.ndarray], None]]:
        """Open the file once, and give a function like ``read`` for many regions."""
        with explained(f"read {self}"), self.place.open() as file:
            layout = self._present_layout(file)
            if self.is_concurrent:
                yield partial(self._read_concurrently, cast(RemoteFile, file), layout)
                return
            fill = self.filler(file)
            direct = self.verbatim and isinstance(self.place, Local)
            descriptor = file.fileno() if direct else None
            yield lambda region, out: strided.read(
                fill, layout, region, out, self.gap, None, descriptor
            )

    def _read_concurrently(
        self, file: RemoteFile, layout: Strides, region: Region, out: np.ndarray
    ) -> None:
        spans = (Span(*x, None) for x in strided.runs(layout, region, out, self.gap))
        with closing(read_spans(file.place, file.version, spans)) as runs:

            def fill(buffer: memoryview, offset: int) -> None:
                buffer[:] = next(runs)[1]
                arrivals.note(len(buffer))

            strided.read(fill, layout, region, out, self.gap)

    def expect(self, region: Region) -> None:
        if self.is_concurrent and isinstance(self.place, Remote):
            memo.expect(self.place, HEAD)
            spans = (Span(*x, None) for x in self._runs(region))
            prefetching.send(requests_for(self.place, spans))

    def advise(self, region: Region) -> None:
        if self.verbatim and isinstance(self.place, Local):
            with suppress(OSError), self.place.open() as file:
                for start, stop in self._runs(region):
                    page_cache.will_need(file.fileno(), start, stop)

    def _runs(self, region: Region) -> Iterator[tuple[int, int]]:
        like = np.broadcast_to(np.empty((), self.dtype), extent(region))
        return strided.runs(self.layout, region, like, self.gap)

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

    def check(self) -> None:
        with explained(f"read {self}"), self.place.open() as file:
            self._present_layout(file)

    def size(self, file: BinaryIO) -> int:
        """Count the bytes that the layout may refer to."""
        return file.seek(0, os.SEEK_END)

    def filler(self, file: BinaryIO) -> Fill:
        """Return a function that fills buffers with those bytes."""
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
        # Remember it, or a file that was new at opening has its header read each time.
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

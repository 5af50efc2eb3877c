"""Read parts of the members of zip files.

A compressed member is one stream, so reads continue the streams that earlier reads have
left. Starting each read from the first byte takes over three times the CPU time.
Expanding every member into a temporary file halves that of a product on two threads,
but takes four times as long for a job on its first rows. It would also put a whole
input into ``TMPDIR``, which is often in memory and outside the budget.
"""

from __future__ import annotations

import contextlib
import functools
import struct
import tempfile
import threading
import weakref
import zipfile
from typing import IO, BinaryIO

from contractile.storage.checks import BadFileError
from contractile.storage.places import Place
from contractile.storage.raw import settled_stamp
from contractile.storage.strided import Fill

EXPANSION_OVERHEAD = 8 * 2**20
"""The idle streams of a compressed member, and one step of the busy one."""
_STEP_BYTES = 2**18
_IDLE_STREAMS = 8
_WASTED_PASSES = 8
_LOCAL_HEADER = struct.Struct("<26xHH")


class Archive:
    """The directory of an open zip file."""

    def __init__(self, place: Place, file: BinaryIO) -> None:
        self.place, self.file = place, file
        self.stamp = settled_stamp(place, file)
        try:
            self._zip = zipfile.ZipFile(file)
        except zipfile.BadZipFile:
            raise BadFileError(
                f"{place} is truncated or is not a .npz or zip file"
            ) from None
        self.entries = {entry.filename: entry for entry in self._zip.infolist()}

    @classmethod
    def kept_open(cls, place: Place) -> Archive:
        """Open an archive with a handle of its own, which closes when it is dropped."""
        with contextlib.ExitStack() as stack:
            archive = cls(place, stack.enter_context(place.open()))
            weakref.finalize(archive, stack.pop_all().close)
        return archive

    def open(self, entry: zipfile.ZipInfo) -> IO[bytes]:
        return self._zip.open(entry)

    def start(self, entry: zipfile.ZipInfo, file: BinaryIO | None = None) -> int:
        """Find the offset of a member's bytes. Each thread passes its own ``file``."""
        file = file or self.file
        file.seek(entry.header_offset)
        lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        return entry.header_offset + _LOCAL_HEADER.size + sum(lengths)


def expander(place: Place, entry: zipfile.ZipInfo) -> Fill:
    """Return a function that reads a compressed member's bytes at any offset."""
    facts = (entry.header_offset, entry.file_size, entry.CRC)
    return _expansion(place, entry.filename, facts).fill


@functools.lru_cache(maxsize=8)
def _expansion(place: Place, name: str, facts: object) -> _Expansion:
    """Share one expansion among all reads, so that none starts from the first byte."""
    return _Expansion(Archive.kept_open(place), name)


class _Expansion:
    """Reads a compressed member at any offset, through streams that only run forwards.

    A read continues the nearest idle stream behind it, which serves passes in order.
    Any other order would take quadratic time, so once a few passes have been wasted on
    skipping, the member is expanded into a file.
    """

    def __init__(self, archive: Archive, name: str) -> None:
        self._archive, self._entry = archive, archive.entries[name]
        self._lock = threading.Lock()
        self._idle: list[IO[bytes]] = []
        self._skipped = 0
        self._copy: IO[bytes] | None = None

    def fill(self, buffer: memoryview, offset: int) -> None:
        try:
            self._fill(buffer, offset)
        except Exception:
            _expansion.cache_clear()  # The damaged file may be replaced by a sound one.
            raise

    def _fill(self, buffer: memoryview, offset: int) -> None:
        with self._lock:
            if self._skipped > _WASTED_PASSES * self._entry.file_size:
                self._copy = self._copy or self._expanded()
                self._copy.seek(offset)
                return _read_into(self._copy, buffer)
            stream = self._stream_before(offset)
            self._skipped += offset - stream.tell()
        while (distance := offset - stream.tell()) > 0:
            _read_into(stream, memoryview(bytearray(min(distance, _STEP_BYTES))))
        _read_into(stream, buffer)
        with self._lock:
            if stream.tell() < self._entry.file_size:
                self._idle = [*self._idle, stream][-_IDLE_STREAMS:]

    def _stream_before(self, offset: int) -> IO[bytes]:
        behind = [stream for stream in self._idle if stream.tell() <= offset]
        if not behind:
            return self._archive.open(self._entry)
        self._idle.remove(nearest := max(behind, key=lambda stream: stream.tell()))
        return nearest

    def _expanded(self) -> IO[bytes]:
        self._idle.clear()
        with contextlib.ExitStack() as stack, self._archive.open(self._entry) as stream:
            copy = stack.enter_context(tempfile.TemporaryFile(prefix="contractile-"))
            while data := stream.read(_STEP_BYTES):
                copy.write(data)
            weakref.finalize(self, stack.pop_all().close)
        return copy


def _read_into(stream: IO[bytes], buffer: memoryview) -> None:
    while len(buffer):
        if not (data := stream.read(min(len(buffer), _STEP_BYTES))):
            raise OSError("its compressed data is truncated")
        buffer[: len(data)] = data
        buffer = buffer[len(data) :]

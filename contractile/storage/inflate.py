"""Random access to a deflated member of a zip file."""

from __future__ import annotations

import functools
import zlib
from dataclasses import dataclass
from typing import Any, BinaryIO

_STEP_BYTES = 2**18
_INPUT_BYTES = 2**15
_MOST_BOOKMARKS = 64
INFLATE_OVERHEAD = 8 * 2**20
"""Mostly bookmarks, each with a 32 kB window and some input."""


@dataclass(frozen=True)
class Member:
    """Where the compressed bytes start, and the size and checksum they expand to."""

    path: str
    start: int
    size: int
    crc: int


@dataclass
class _Cursor:
    inflater: Any
    consumed: int = 0
    produced: int = 0
    crc: int = 0

    def copy(self) -> _Cursor:
        return _Cursor(self.inflater.copy(), self.consumed, self.produced, self.crc)


@functools.lru_cache(maxsize=4)
def _bookmarks(member: Member, file_size: int) -> dict[int, _Cursor]:
    """Shared by all reads, each of which would else start from the first byte."""
    return {0: _Cursor(zlib.decompressobj(-zlib.MAX_WBITS))}


class Inflater:
    """Fills buffers with the expanded bytes at any offset."""

    def __init__(self, file: BinaryIO, member: Member) -> None:
        self._file, self._member = file, member
        self._spacing = max(2**20, member.size // _MOST_BOOKMARKS)
        self._bookmarks = _bookmarks(member, file.seek(0, 2))
        self._cursor = self._bookmarks[0].copy()

    def __call__(self, buffer: memoryview, offset: int) -> None:
        index = offset // self._spacing
        while index not in self._bookmarks:
            index -= 1
        if not index * self._spacing <= self._cursor.produced <= offset:
            self._cursor = self._bookmarks[index].copy()
        while self._cursor.produced < offset:
            self._advance(offset - self._cursor.produced)
        while len(buffer):
            data = self._advance(len(buffer))
            buffer[: len(data)] = data
            buffer = buffer[len(data) :]

    def _advance(self, wanted: int) -> bytes:
        cursor, member = self._cursor, self._member
        packed = cursor.inflater.unconsumed_tail
        if not packed:
            self._file.seek(member.start + cursor.consumed)
            packed = self._file.read(_INPUT_BYTES)
            cursor.consumed += len(packed)
        to_bookmark = self._spacing - cursor.produced % self._spacing
        data = cursor.inflater.decompress(packed, min(wanted, _STEP_BYTES, to_bookmark))
        if not data and (cursor.inflater.eof or not packed):
            raise OSError("its compressed data is truncated")
        cursor.produced += len(data)
        cursor.crc = zlib.crc32(data, cursor.crc)
        if cursor.produced == member.size and cursor.crc != member.crc:
            raise OSError("its compressed data is damaged (wrong checksum)")
        if len(data) == to_bookmark:
            self._bookmarks.setdefault(cursor.produced // self._spacing, cursor.copy())
        return data

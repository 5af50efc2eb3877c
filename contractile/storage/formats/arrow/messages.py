"""The headers of an Arrow file's batches.

pyarrow tells a batch's length, and whether it is compressed, only by reading all of it.
The numbers of the fields below are those of Arrow's ``Message.fbs`` and ``File.fbs``.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

MAGIC = b"ARROW1"
_DICTIONARY, _RECORD_BATCH = 2, 3
_END_BYTES = 8


class Message(NamedTuple):
    offset: int
    end: int
    kind: int
    rows: int = 0
    is_compressed: bool = False

    @property
    def is_batch(self) -> bool:
        return self.kind == _RECORD_BATCH

    @property
    def is_dictionary(self) -> bool:
        return self.kind == _DICTIONARY


class _FlatTable(NamedTuple):
    """A table in the FlatBuffers format, at an offset of its buffer."""

    buffer: bytes
    at: int

    def number(self, code: str, at: int) -> int:
        return int(struct.unpack_from(f"<{code}", self.buffer, at)[0])

    def find(self, field: int) -> int | None:
        """Return where a field lies, or None if it has its default."""
        slots, slot = self.at - self.number("i", self.at), 4 + 2 * field
        offset = slot < self.number("H", slots) and self.number("H", slots + slot)
        return self.at + offset if offset else None

    def scalar(self, code: str, field: int) -> int:
        return 0 if (at := self.find(field)) is None else self.number(code, at)

    def child(self, field: int) -> _FlatTable | None:
        at = self.find(field)
        return None if at is None else self._replace(at=at + self.number("I", at))


def messages_of(file: BinaryIO) -> Iterator[Message]:
    """Yield the batches that a file's footer lists, or all of a stream's messages."""
    size = file.seek(0, os.SEEK_END)
    if _read(file, 0, len(MAGIC)) != MAGIC:
        offset = 0
        while offset < size and (message := _message(file, offset, size)):
            if offset and not (message.is_batch or message.is_dictionary):
                raise ValueError(
                    f"it has something other than a batch at byte {offset}"
                )
            yield message
            offset = message.end
        if size - offset > _END_BYTES:
            raise ValueError(f"it goes on after its stream ends, at byte {offset}")
        return
    length = int.from_bytes(_read(file, size - 10, 4), "little")
    if blocks := _root(_read(file, size - 10 - length, length)).child(3):
        for n in range(blocks.number("I", blocks.at)):
            message = _message(file, blocks.number("q", blocks.at + 4 + 24 * n), size)
            if message is None or not message.is_batch:
                raise ValueError(f"its batch {n} is damaged")
            yield message


def _message(file: BinaryIO, offset: int, size: int) -> Message | None:
    """Read one header, or return None at the mark that ends a stream."""
    start = offset + 4 if _read(file, offset, 4) == b"\xff" * 4 else offset
    if not (length := int.from_bytes(_read(file, start, 4), "little")):
        return None
    if (end := start + 4 + length) <= size:
        table = _root(_read(file, start + 4, length))
        end += table.scalar("Q", 3)
    if end > size:
        raise ValueError(f"it is truncated, or damaged at byte {offset}")
    message = Message(offset, end, table.scalar("B", 1))
    if not message.is_batch or (batch := table.child(2)) is None:
        return message
    rows, nodes = batch.scalar("Q", 0), batch.child(1)
    if nodes is None or nodes.number("q", nodes.at + 4) != rows:
        raise ValueError(f"its batch at byte {offset} and its columns differ in length")
    return message._replace(rows=rows, is_compressed=bool(batch.find(3)))


def _root(buffer: bytes) -> _FlatTable:
    return _FlatTable(buffer, int.from_bytes(buffer[:4], "little"))


def _read(file: BinaryIO, offset: int, length: int) -> bytes:
    file.seek(offset)
    return file.read(length)

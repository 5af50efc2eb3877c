"""An object on a store or a web server, as a file for the readers of headers."""

from __future__ import annotations

import io
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import closing
from typing import TYPE_CHECKING, Any

from contractile.storage.places import memo
from contractile.storage.places.answers import Answer
from contractile.storage.places.lookahead import Lookahead
from contractile.storage.places.ranges import MERGED_BYTES, Span, body_of, read_spans

if TYPE_CHECKING:
    from contractile.storage.places.remote import Remote

_BLOCK = 2**16
_MOST_BLOCKS = 16
_SHORT_READ = 4 * _BLOCK


def block(number: int) -> slice:
    return slice(number * _BLOCK, (number + 1) * _BLOCK)


HEAD = block(0)


class RemoteFile(io.RawIOBase):
    """Serves short reads from a few blocks that it keeps, and long ones by several
    requests at once. It raises if the object changes while it is open."""

    def __init__(self, place: Remote) -> None:
        self.place, self._position = place, 0
        self._blocks = OrderedDict({0: memo.ask(place, HEAD)})
        self._expected: dict[tuple[int, int], Future[Answer]] = {}
        self._ahead: Lookahead | None = None
        self.on_read: Callable[[memoryview], None] | None = None
        """Is shown the bytes of each read, from which it may foresee others."""
        self.version = self._blocks[0].result().version
        if self.version.size is None:
            self.version = place.version()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            if self.version.size is None:
                raise OSError("the server does not tell the size of the file")
            offset += self.version.size
        if offset < 0:
            raise OSError("the file is too short")
        self._position = offset
        return offset

    def expect(self, offsets: Iterable[int], length: int) -> None:
        """Send for ranges that are about to be read, each by one call."""
        for start in offsets:
            if start // _BLOCK not in self._blocks:
                part = slice(start, start + length)
                self._expected[start, length] = self.place.request(part)

    def stream(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Keep requests under way for ranges that will be read in this order."""
        self._ahead = Lookahead(self.place, self.version, ranges)

    def close(self) -> None:
        if self._ahead is not None:
            self._ahead.close()
        super().close()

    def readall(self) -> bytes:
        if self.version.size is not None:
            return self.read(max(0, self.version.size - self._position))
        return b"".join(iter(lambda: self.read(_SHORT_READ), b""))

    def readinto(self, buffer: Any) -> int:
        view, start = memoryview(buffer).cast("B"), self._position
        if self.version.size is not None:
            view = view[: max(0, self.version.size - start)]
        count = self._read_streamed(view, start)
        count += self._read(view[count:], start + count)
        self._position += count
        if self.on_read is not None:
            self.on_read(view[:count])
        return count

    def _read_streamed(self, view: memoryview, start: int) -> int:
        count = 0
        while self._ahead is not None and count < len(view):
            if (data := self._ahead.read(start + count, start + len(view))) is None:
                break
            view[count : count + len(data)] = data
            count += len(data)
        return count

    def _read(self, view: memoryview, start: int) -> int:
        if (future := self._expected.pop((start, len(view)), None)) is not None:
            body = self._body(future)
            view[: len(body)] = body
            return len(body)
        if len(view) > _SHORT_READ and self.version.size is not None:
            return self._read_long(view, start)
        return self._read_short(view[:_SHORT_READ], start) if view else 0

    def _read_long(self, view: memoryview, start: int) -> int:
        spans = (
            Span(start + at, start + min(at + MERGED_BYTES, len(view)), at)
            for at in range(0, len(view), MERGED_BYTES)
        )
        with closing(read_spans(self.place, self.version, spans)) as parts:
            for at, data in parts:
                view[at : at + len(data)] = data
        return len(view)

    def _read_short(self, view: memoryview, start: int) -> int:
        numbers = range(start // _BLOCK, (start + len(view) - 1) // _BLOCK + 1)
        count, skipped = 0, start % _BLOCK
        for future in [self._block(n) for n in numbers]:
            body = self._body(future)
            data = body[skipped : skipped + len(view) - count]
            view[count : count + len(data)] = data
            count, skipped = count + len(data), 0
            if len(body) < _BLOCK:
                break
        return count

    def _block(self, number: int) -> Future[Answer]:
        future = self._blocks.pop(number, None) or memo.ask(self.place, block(number))
        self._blocks[number] = future
        if len(self._blocks) > _MOST_BLOCKS:
            self._blocks.popitem(last=False)
        return future

    def _body(self, future: Future[Answer]) -> bytes:
        return body_of(future.result(), self.place, self.version)

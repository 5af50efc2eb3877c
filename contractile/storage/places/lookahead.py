"""Requests that run ahead of a library which reads a remote file a little at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from contractile.storage.places import prefetching
from contractile.storage.places.answers import Version
from contractile.storage.places.prefetching import Sent
from contractile.storage.places.ranges import (
    MERGED_BYTES,
    MOST_REQUESTS,
    Span,
    merged,
    part_of,
)

if TYPE_CHECKING:
    from contractile.storage.places.remote import Remote

_PIECE_BYTES = MERGED_BYTES // 2


class Lookahead:
    """Fetches the ranges that a reader has announced, a window of them at a time.

    The reader may skip some, and may read others, which it must then fetch itself.
    """

    def __init__(
        self, place: Remote, version: Version, ranges: Iterable[tuple[int, int]]
    ) -> None:
        self._place, self._version = place, version
        self._coming = deque((x.start, x.stop) for x in merged(_pieces(ranges)))
        self._sent: deque[Sent] = deque()
        self._room = prefetching.window()
        self._send()

    def read(self, start: int, stop: int) -> memoryview | None:
        """Return the first bytes of a range, unless they have not been announced."""
        while not (found := [x for x in self._sent if x.start <= start < x.stop]):
            if not any(a <= start < b for a, b in self._coming):
                return None
            self._drop()
            self._send()
        while self._sent[0] is not found[0]:
            self._drop()
        self._send()
        return part_of(self._place, self._version, Span(start, stop, None), found[0])

    def close(self) -> None:
        self._coming.clear()
        while self._sent:
            self._drop()

    def _drop(self) -> None:
        start, stop, answer = self._sent.popleft()
        answer.cancel()
        self._room += stop - start

    def _send(self) -> None:
        while self._coming and self._room > 0 and len(self._sent) < MOST_REQUESTS:
            start, stop = self._coming.popleft()
            self._sent.append(
                Sent(start, stop, self._place.request(slice(start, stop)))
            )
            self._room -= stop - start


def _pieces(ranges: Iterable[tuple[int, int]]) -> Iterator[Span[None]]:
    for start, stop in ranges:
        for at in range(start, stop, _PIECE_BYTES):
            yield Span(at, min(stop, at + _PIECE_BYTES), None)

"""The room that a read has for requests, and those that were sent before it asked.

A virtual source reads its operands one after another, and a piece at a time. So that it
does not wait for the network each time, all their bytes are sent for at the start.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from contractile.storage.places import memo
from contractile.storage.places.answers import WHOLE, Answer, Wanted

if TYPE_CHECKING:
    from contractile.storage.places.remote import Remote

LEAST_WINDOW = 2**23
"""The bytes that any read may have in flight, which its source's overhead covers."""
_REQUEST_BYTES = 2**14
"""About what a request holds besides its answer's bytes."""


class Sent(NamedTuple):
    start: int
    stop: int
    answer: Future[Answer]


class _Prefetched:
    def __init__(self, room: int) -> None:
        self.room = room
        self.objects: dict[Remote, Future[Answer]] = {}
        self.ranges: dict[Remote, list[Sent]] = defaultdict(list)
        """Those of each file, in the order of their starts."""


_CURRENT: ContextVar[_Prefetched | None] = ContextVar("prefetched", default=None)


@contextmanager
def room_for(nbytes: int) -> Iterator[None]:
    """Let the read in this block hold so many more bytes of answers than any may."""
    token = _CURRENT.set(held := _Prefetched(nbytes))
    try:
        with memo.remembering():
            yield
    finally:
        _CURRENT.reset(token)
        ranges = (x.answer for each in held.ranges.values() for x in each)
        for future in (*held.objects.values(), *ranges):
            future.cancel()


def window() -> int:
    """Return the bytes that the present read may have in flight."""
    held = _CURRENT.get()
    return LEAST_WINDOW + (held.room if held else 0)


def send(requests: Iterable[Wanted[object]]) -> None:
    """Send requests whose answers this read will want, if there is room for all."""
    if (held := _CURRENT.get()) is None:
        return
    listed, room = [], held.room
    for each in requests:
        if (room := room - each.nbytes - _REQUEST_BYTES) < 0:
            return
        listed.append(each)
    held.room = room
    for place, part, *_ in listed:
        if part != WHOLE:
            held.ranges[place].append(Sent(part.start, part.stop, place.request(part)))
        elif place not in held.objects:
            held.objects[place] = place.request()
    for place in {x.place for x in listed} & held.ranges.keys():
        held.ranges[place].sort(key=lambda x: x.start)


def whole(place: Remote) -> Future[Answer] | None:
    """Return the answer for a whole object, if it has been sent for."""
    held = _CURRENT.get()
    return held.objects.get(place) if held else None


def has_ranges_of(place: Remote) -> bool:
    held = _CURRENT.get()
    return held is not None and place in held.ranges


def covering(place: Remote, start: int, stop: int) -> list[Sent] | None:
    """Return answers that together hold a range of a file, if all were sent for."""
    held, found = _CURRENT.get(), []
    ranges = held.ranges.get(place, []) if held else []
    while start < stop:
        number = bisect_right(ranges, start, key=lambda x: x.start) - 1
        if number < 0 or ranges[number].stop <= start:
            return None
        found.append(ranges[number])
        start = ranges[number].stop
    return found

"""Many requests in flight at once, within a limit on the bytes that they hold."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from contractile.storage.checks import BadFileError, truncated
from contractile.storage.places import prefetching
from contractile.storage.places.answers import WHOLE, Answer, Version, Wanted
from contractile.storage.places.prefetching import Sent

if TYPE_CHECKING:
    from contractile.storage.places.remote import Remote

T = TypeVar("T")

MOST_REQUESTS = 64
"""The most requests that one read has in flight."""
MERGED_BYTES = 2**21
"""Ranges are merged up to this length. Longer ones would leave few to send at once."""
_GAP = 2**17
"""Unwanted bytes up to this many cost less than another request."""

Bytes = bytes | memoryview


class Span(NamedTuple, Generic[T]):
    """A range of bytes in a file."""

    start: int
    stop: int
    purpose: T


Group = list[Span[T]]


def answers(
    requests: Iterable[Wanted[T]],
) -> Generator[tuple[T, Future[Answer]], None, None]:
    """Yield each request's purpose and answer in turn, while later ones are under way.

    Closing the generator cancels those.
    """
    room = prefetching.window()
    sent: deque[tuple[Wanted[T], Future[Answer]]] = deque()
    try:
        for each in requests:
            while sent and (each.nbytes > room or len(sent) >= MOST_REQUESTS):
                yield sent[0][0].purpose, sent[0][1]
                room += sent.popleft()[0].nbytes
            held = prefetching.whole(each.place) if each.part == WHOLE else None
            sent.append((each, held or each.place.request(each.part)))
            room -= each.nbytes
        while sent:
            yield sent[0][0].purpose, sent[0][1]
            sent.popleft()
    finally:
        for each, future in sent:
            if future is not prefetching.whole(each.place):
                future.cancel()


def merged(spans: Iterable[Span[T]]) -> Iterator[Span[Group[T]]]:
    """Join each range to the one before it, if it follows closely.

    >>> [x[:2] for x in merged(Span(n, n + 9, None) for n in (0, 10, 10**6))]
    [(0, 19), (1000000, 1000009)]
    """
    group: list[Span[T]] = []
    for span in spans:
        if group and not (
            0 <= span.start - group[-1].stop <= _GAP
            and span.stop - group[0].start <= MERGED_BYTES
        ):
            yield Span(group[0].start, group[-1].stop, group)
            group = []
        group.append(span)
    if group:
        yield Span(group[0].start, group[-1].stop, group)


def requests_for(place: Remote, spans: Iterable[Span[T]]) -> Iterator[Wanted[Group[T]]]:
    """Yield the requests for ranges of a file, each with the ranges that it holds."""
    for start, stop, group in merged(spans):
        yield Wanted(place, slice(start, stop), stop - start, group)


def read_spans(
    place: Remote, version: Version, spans: Iterable[Span[T]]
) -> Generator[tuple[T, Bytes], None, None]:
    """Yield the purpose and the bytes of each range of a file, in the order given.

    Raises unless all the bytes are of this ``version``.
    """
    if prefetching.has_ranges_of(place):
        spans = list(spans)
        found = [prefetching.covering(place, x.start, x.stop) for x in spans]
        if None not in found:
            for span, sent in zip(spans, found, strict=True):
                parts = [part_of(place, version, span, x) for x in sent or ()]
                yield span.purpose, parts[0] if len(parts) == 1 else b"".join(parts)
            return
    yield from read_files([(place, version, spans)])


def read_files(
    files: Iterable[tuple[Remote, Version, Iterable[Span[T]]]],
) -> Generator[tuple[T, Bytes], None, None]:
    """Do as ``read_spans`` for one file after another, with no pause between them."""
    requests = (
        Wanted(place, x.part, x.nbytes, (x, version))
        for place, version, spans in files
        for x in requests_for(place, spans)
    )
    with closing(answers(requests)) as answered:
        for ((place, part, _, group), version), future in answered:
            for span in group:
                sent = Sent(part.start, part.stop, future)
                yield span.purpose, part_of(place, version, span, sent)


def part_of(place: Remote, version: Version, span: Span[T], sent: Sent) -> memoryview:
    """Return what an answer holds of a range."""
    body = body_of(sent.answer.result(), place, version)
    if len(body) < sent.stop - sent.start:
        raise truncated(str(place), version.size or sent.start + len(body), sent.stop)
    return memoryview(body)[max(0, span.start - sent.start) : span.stop - sent.start]


def body_of(answer: Answer, place: Remote, version: Version) -> bytes:
    """Return an answer's bytes, unless they are of another version than the others."""
    if answer.version.differs_from(version):
        raise BadFileError(
            f"{place} has changed since it was opened, so its parts do not fit "
            "together: open it again"
        )
    return answer.body

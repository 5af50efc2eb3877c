"""Saves round trips while files are opened or checked.

That code asks one small question at a time. Within ``remembering``, each is sent only
once, and may have been sent before it is asked: by ``expect``, or since an earlier file
of a series was asked the same. Nothing may be written meanwhile.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING

from contractile.storage.places.answers import Answer

if TYPE_CHECKING:
    from contractile.storage.places.listed_states import ListedState
    from contractile.storage.places.remote import Remote

_MOST_ANSWERS = 512
_FILES_AT_ONCE = 24


class _Memo:
    def __init__(self) -> None:
        self.series: Sequence[Remote] = ()
        self._lock = threading.Lock()
        self._answers: OrderedDict[object, Future[Answer]] = OrderedDict()
        self.listed: dict[Remote, ListedState] = {}

    def ask(self, place: Remote, part: slice) -> Future[Answer]:
        with self._lock:
            is_new = (place, part.start, part.stop) not in self._answers
            future = self._send(place, part)
            for other in self._alike(place) if is_new else ():
                self._send(other, part)
            return future

    def close(self) -> None:
        for future in self._answers.values():
            future.cancel()

    def _send(self, place: Remote, part: slice) -> Future[Answer]:
        key = place, part.start, part.stop
        future = self._answers.pop(key, None) or place.request(part)
        self._answers[key] = future
        if len(self._answers) > _MOST_ANSWERS:
            self._answers.popitem(last=False)
        return future

    def _alike(self, place: Remote) -> list[Remote]:
        """List what corresponds to a place in the next files of the series."""
        stem, stems = place.stem, enumerate(x.stem for x in self.series)
        found = [(len(x), n) for n, x in stems if stem.startswith(x)]
        if not found:
            return []
        length, number = max(found)
        later = self.series[number + 1 : number + _FILES_AT_ONCE]
        return [x.suffixed(stem[length:]) for x in later]


_CURRENT: ContextVar[_Memo | None] = ContextVar("memo", default=None)


@contextmanager
def remembering(series: Sequence[Remote] = ()) -> Iterator[None]:
    """Keep small answers during a block, which opens the ``series`` in that order."""
    outer = _CURRENT.get()
    token = _CURRENT.set(memo := outer or _Memo())
    before, memo.series = memo.series, series or memo.series
    try:
        yield
    finally:
        _CURRENT.reset(token)
        if series:
            memo.series = before
        if outer is None:
            memo.close()


@contextmanager
def afresh() -> Iterator[None]:
    """Send every request of this block, whatever is remembered."""
    token = _CURRENT.set(None)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def carried() -> Context:
    """Return a context in which another thread shares what this one remembers."""
    context = Context()
    context.run(_CURRENT.set, _CURRENT.get())
    return context


def ask(place: Remote, part: slice) -> Future[Answer]:
    """Send a request for a few bytes, unless its answer is remembered."""
    memo = _CURRENT.get()
    return place.request(part) if memo is None else memo.ask(place, part)


def expect(place: Remote, part: slice) -> None:
    """Send a request that is likely to be asked soon, if its answer can be kept."""
    if (memo := _CURRENT.get()) is not None:
        memo.ask(place, part)


def listed_once(place: Remote, list_it: Callable[[], ListedState]) -> ListedState:
    """List a place, unless the outcome is remembered."""
    known = {} if (memo := _CURRENT.get()) is None else memo.listed
    if place not in known:
        known[place] = list_it()
    return known[place]


def is_remembering() -> bool:
    return _CURRENT.get() is not None

"""What a job reads, and whether that has changed since the job began."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import compress

from contractile.storage.at_once import for_each
from contractile.storage.base import Source
from contractile.storage.checks import explained
from contractile.storage.pinning import can_pin
from contractile.storage.places import Local, Remote, Web, digest
from contractile.storage.states import contents_of, places_of, remote_state
from contractile.storage.urls import is_url
from contractile.system.writers import is_in_memory, may_have_a_writer

_MOST_LISTED_CHUNKS = 20_000
"""A store lists 1,000 objects in a request, and a job may read a few of millions."""


class Inputs:
    """Make it before the job's fingerprint, so that no change falls between them.

    Tasks read ``direct`` sources through ``pinned``. Dask reads ``indirect`` ones.
    """

    def __init__(self, direct: Iterable[Source], indirect: Iterable[Source] = ()):
        direct, indirect = list(direct), list(indirect)
        self.sources = direct + indirect
        self._hashed = set(filter(_may_change_unseen, self.sources))
        distinct = list(dict.fromkeys(self.sources))
        self._then = dict(zip(distinct, for_each(self._history, distinct), strict=True))
        unwatched = [x for x in direct if not can_pin(x) or x in self._hashed]
        self._unwatched = unwatched + indirect

    def unwatched(self) -> str:
        """Digest the starting state of the files whose change no task would notice."""
        return _joined(self._then[source] for source in self._unwatched)

    def formerly_unwatched(self, text: Callable[[Source], str | None]) -> str:
        """Return what ``unwatched`` gave up to version 2 of the record.

        ``text`` gives the fingerprint that a source had in that version.
        """

        def history(source: Source) -> str:
            where = source.place
            if not isinstance(where, Remote):
                return self._then[source]
            return (text(source) or "") if isinstance(where, Web) else where.history()

        with explained("check the inputs"):
            return _joined(history(x) for x in self._unwatched if x not in self._hashed)

    def spoilt(self) -> Source | None:
        """Find a source whose change may have gone into work that counts as done."""
        return self._first_changed(self._unwatched)

    def changed(self) -> Source | None:
        """Find a source that has changed, among those that the tasks check."""
        others = self._then.keys() - set(self._unwatched)
        return self._first_changed(list(others))

    def _first_changed(self, sources: list[Source]) -> Source | None:
        return next(compress(sources, for_each(self._has_changed, sources)), None)

    def _has_changed(self, source: Source) -> bool:
        try:
            return self._history(source) != self._then[source]
        except FileNotFoundError:
            return True

    def _history(self, source: Source) -> str:
        """Return a state that also changes if a file is removed and put back."""
        with explained(f"read {source}"):
            if source in self._hashed:
                return "".join(contents_of(Local(x)) for x in source.locations())
            if not any(map(is_url, source.locations())):
                return "".join(Local(path).history() for path in source.locations())
            if not isinstance(source.place, Remote):
                return source.fingerprint() or ""
            where = places_of(source)[0]
            if not isinstance(where, Web):
                return where.history()
            if source.fingerprint() is None:  # It is a folder, which nothing lists.
                return ""
            version = where.version()
            return digest(str(where), version, version.etag or remote_state(where))


@contextlib.contextmanager
def unchanged(direct: Iterable[Source], indirect: Iterable[Source]) -> Iterator[None]:
    """Raise after the body if an input has changed in a way that its tasks miss.

    This serves a job that stores nothing. The arguments are as for ``Inputs``.
    """
    unpinned = (x for x in direct if not can_pin(x) or _may_change_unseen(x))
    sources = list(filter(_is_quick_to_check, dict.fromkeys([*unpinned, *indirect])))
    pairs = zip(sources, for_each(_watch, sources), strict=True)
    watched = {source: inputs for source, inputs in pairs if inputs is not None}
    yield
    for changed in for_each(lambda source: watched[source].spoilt(), watched):
        if changed is not None:
            raise OSError(
                f"{changed} has changed during the job, so the result may mix old and "
                "new values"
            )


def _watch(source: Source) -> Inputs | None:
    # It may be readable but not listable. If it is gone, reading will say so.
    with contextlib.suppress(PermissionError, FileNotFoundError):
        return Inputs([], [source])
    return None


def _is_quick_to_check(source: Source) -> bool:
    if not source.locations():
        return False
    pairs = zip(source.shape, source.chunks, strict=True)
    count = math.prod(math.ceil(length / max(chunk, 1)) for length, chunk in pairs)
    return not source.has_a_file_per_chunk or count <= _MOST_LISTED_CHUNKS


def _may_change_unseen(source: Source) -> bool:
    """Tell whether it is a file in memory that someone may write through a map."""
    with contextlib.suppress(OSError):
        for path in source.locations() if can_pin(source) else ():
            if is_in_memory(os.stat(path).st_dev) and may_have_a_writer(path):
                return True
    return False


def _joined(histories: Iterable[str]) -> str:
    found = set(histories) - {""}
    return digest(sorted(found)) if found else ""

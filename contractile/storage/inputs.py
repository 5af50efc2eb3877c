"""What a job reads, and whether that has changed since the job began."""

from __future__ import annotations

from collections.abc import Iterable

from contractile.storage.base import Source
from contractile.storage.checks import explained
from contractile.storage.pinning import can_pin
from contractile.storage.places import Local, Remote, digest
from contractile.storage.urls import is_url


def is_opaque(source: Source) -> bool:
    """Whether it lies in a store of the user's, which might lead to any other."""
    return getattr(source, "place", True) is None


class Inputs:
    """Make it before the job's fingerprint, so that no change falls between them.

    Tasks read ``direct`` sources through ``pinned``. Dask reads ``indirect`` ones.
    """

    def __init__(self, direct: Iterable[Source], indirect: Iterable[Source] = ()):
        direct, indirect = list(direct), list(indirect)
        self.sources = direct + indirect
        self._then = {x: _history(x) for x in dict.fromkeys(self.sources)}
        self._unwatched = [x for x in direct if not can_pin(x)] + indirect

    def unwatched(self) -> str:
        """The state, at the start, of the files whose change no task would notice."""
        found = {self._then[source] for source in self._unwatched} - {""}
        return digest(sorted(found)) if found else ""

    def spoilt(self) -> Source | None:
        """A source whose change may have gone into work that counts as finished."""
        return next(filter(self._has_changed, self._unwatched), None)

    def changed(self) -> Source | None:
        """Any other source that has changed."""
        others = self._then.keys() - set(self._unwatched)
        return next(filter(self._has_changed, others), None)

    def _has_changed(self, source: Source) -> bool:
        try:
            return _history(source) != self._then[source]
        except FileNotFoundError:
            return True


def _history(source: Source) -> str:
    """Unlike a fingerprint, it also changes when a file is taken away and put back."""
    locations = source.locations()
    with explained(f"read {source}"):
        if not any(map(is_url, locations)):
            return "".join(Local(path).history() for path in locations)
        # Only the source's own place has the options that the user gave its store.
        where = getattr(source, "place", None)
        if isinstance(where, Remote) and not str(where).startswith("http"):
            return where.history()
        return source.fingerprint() or ""

"""Answers the many small questions about an output on a store from one listing.

Checking and publishing ask again and again what exists. While ``Listings`` are in use,
the first question about a folder that they cover lists all that lies beneath it. What
this thread writes and removes is noted. What others do is seen within about a second,
or after ``forget``.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from contractile.storage.places.remote import Remote

LIFETIME = 1.0
"""The seconds for which a listing is trusted, or as long as it took to make."""
_KEPT_BYTES = 2**20


class Listing:
    """All the objects whose paths start with ``prefix``."""

    def __init__(self, prefix: str, sizes: dict[str, int], began: float) -> None:
        self.prefix, self.sizes = prefix, sizes
        self.bodies: dict[str, bytes] = {}
        """The small objects that have since been read or written."""
        now = time.monotonic()
        self.expires = now + max(LIFETIME, now - began)

    def beneath(self, folder: str) -> dict[str, int]:
        return {x: n for x, n in self.sizes.items() if x.startswith(f"{folder}/")}

    def note(self, path: str, body: bytes | None) -> None:
        """Note what an object now holds, or with None that there is no such object."""
        self.sizes.pop(path, None)
        self.bodies.pop(path, None)
        if body is not None:
            self.sizes[path] = len(body)
            if len(body) <= _KEPT_BYTES:
                self.bodies[path] = body


class Listings:
    """The folders to list, and what has been found in them."""

    def __init__(self) -> None:
        self._prefixes: dict[Remote, bool] = {}
        """How the covered paths start, and whether to give that up if many do."""
        self._found: dict[Remote, Listing] = {}
        self._is_off = False

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        except BaseException:
            self.forget()  # A write that has failed may yet have happened.
            raise
        finally:
            _CURRENT.reset(token)

    def forget(self) -> None:
        self._found.clear()

    def _holding(self, place: Remote) -> list[Listing]:
        path, now = place.path, time.monotonic()
        self._found = {x: y for x, y in self._found.items() if now < y.expires}
        found = self._found.items()
        return [y for x, y in found if x.fs is place.fs and path.startswith(y.prefix)]

    def _listing(self, place: Remote) -> Listing | None:
        if self._is_off:
            return None
        if held := self._holding(place):
            return held[0]
        for start in self._prefixes:
            if start.fs is place.fs and place.path.startswith(start.path):
                began, is_optional = time.monotonic(), self._prefixes[start]
                sizes = start.few_sizes() if is_optional else start.listed_sizes()
                if sizes is not None:
                    self._found[start] = Listing(start.path, sizes, began)
                    return self._found[start]
                del self._prefixes[start]
                return self._listing(place)
        return None


_CURRENT: ContextVar[Listings | None] = ContextVar("listings", default=None)


def cover(stem: Remote, folders: Sequence[Remote]) -> None:
    """Cover these folders, whose paths start with that of ``stem``.

    If few objects' paths start so, one request lists them all, and all are covered.
    """
    if (listings := _CURRENT.get()) is not None and stem.is_concurrent:
        listings._prefixes |= {stem: True} | {x / "": False for x in folders}


def forget() -> None:
    if (listings := _CURRENT.get()) is not None:
        listings.forget()


def turn_off() -> None:
    """Ask the store every question from now on, since Zarr will write to it too."""
    if (listings := _CURRENT.get()) is not None:
        listings._is_off = True


def holding(place: Remote) -> Listing | None:
    """Return the listing that would have this object, making it if one is due."""
    listings = _CURRENT.get()
    return None if listings is None else listings._listing(place)


def note(place: Remote, body: bytes | None) -> None:
    """Tell the listings of an object that has been written, or removed."""
    if (listings := _CURRENT.get()) is not None:
        for listing in listings._holding(place):
            listing.note(place.path, body)

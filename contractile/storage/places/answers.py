"""Requests for an object or a part of one, and what a store answers to them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

if TYPE_CHECKING:
    from contractile.storage.places.remote import Remote

T = TypeVar("T", covariant=True)

WHOLE = slice(None)


class Version(NamedTuple):
    """What a store says of a whole object, in every answer about it."""

    size: int | None
    etag: str | None
    modified: str | None

    def differs_from(self, other: Version) -> bool:
        """Compare what both state. Copies on several servers differ in their times."""
        facts = 2 if self.etag and other.etag else 3
        pairs = zip(self[:facts], other[:facts], strict=True)
        return any(a != b for a, b in pairs if a is not None and b is not None)


UNKNOWN = Version(None, None, None)
"""It differs from no other version."""


class Answer(NamedTuple):
    version: Version
    body: bytes


class Wanted(NamedTuple, Generic[T]):
    """A request that is yet to be sent."""

    place: Remote
    part: slice
    nbytes: int
    """About the most that its answer will hold."""
    purpose: T


def range_header(part: slice) -> str:
    """Spell a range of bytes, whose start may count from the end, as HTTP does."""
    start = part.start or 0
    if start < 0:
        return f"bytes={start}"
    return f"bytes={start}-{'' if part.stop is None else part.stop - 1}"

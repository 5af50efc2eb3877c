"""What one listing of remote objects shows of their state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from contractile.storage.places.local import digest

_FACTS = ("size", "ETag", "etag", "generation", "mtime", "created")
_WRITING_TIMES = ("LastModified", "last_modified")
_CONTENT_TAGS = ("ETag", "etag", "generation", "sha", "blob_id", "md5", "checksum")
_TIMES = ("mtime", "modify", "created", *_WRITING_TIMES, "updated")


class ListedState(NamedTuple):
    """Digests of a listing. Resume records hold them, so their forms never change."""

    state: str
    history: str
    """It also changes if an object is written again with the same bytes."""
    version: str | None
    """From the best evidence of each object's contents; None if one has just a size."""


def listed_state(objects: Mapping[str, Mapping[str, Any]]) -> ListedState:
    """Digest what a store says of each object, by its path."""
    listed = sorted(objects.items())

    def digest_of(keys: Sequence[str]) -> str:
        return digest([(path, *map(facts.get, keys)) for path, facts in listed])

    marks = [(path, facts.get("size"), _best_mark(facts)) for path, facts in listed]
    version = None if any(x[2] is None for x in marks) else f"version {digest(marks)}"
    return ListedState(digest_of(_FACTS), digest_of(_FACTS + _WRITING_TIMES), version)


def _best_mark(facts: Mapping[str, Any]) -> str | None:
    return next((str(facts[x]) for x in _CONTENT_TAGS + _TIMES if facts.get(x)), None)

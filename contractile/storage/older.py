"""The other ways in which a record, or a finished output, may describe the same job."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from contractile.storage.staging import Record

Fingerprint = dict[str, str]


class Reading(NamedTuple):
    """A fingerprint that a record may hold for this job, and what follows from it."""

    fingerprint: Fingerprint
    taken_up: Fingerprint | None
    input_digests: dict[str, str] | None
    """These two become the fields of the same names in the record."""
    unwatched: str | None = None
    """What that run would have noted of the unwatched inputs as they are now."""


class Older:
    """Gives the fingerprints that earlier runs may have had; this one knows of none.

    ``job`` is the fingerprint that an output has in this run.
    """

    def stopped(self, job: Fingerprint, found: Record) -> Iterable[Reading]:
        return ()

    def finished(self, job: Fingerprint) -> Iterable[Fingerprint]:
        return ()


NO_OTHERS = Older()

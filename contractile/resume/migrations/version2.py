"""The texts by which versions 1 and 2 of the record described a job's inputs.

Each held a file's path or URL, with any secret in it, and a digest of its size and
time. The digests of nodes, which name the saved work, followed from those texts.
"""

from __future__ import annotations

import re

from contractile.storage import Source
from contractile.storage.older import Fingerprint
from contractile.storage.places import Remote
from contractile.storage.urls import redacted_url

_ON_THE_WEB = re.compile(r"(?:^|; )\([\d, ]*\) \w+, (https?://.*?)(?=; \(|$)")
_NO_FILE = re.compile(r"\([\d, ]*\) \w+, (values [0-9a-f]+|number \d+ of those)")


def with_recorded_program(ours: Fingerprint, recorded: Fingerprint) -> Fingerprint:
    """Describe a job as if it were made of the nodes that a record's job was made of.

    Version 2 left many of NumPy's functions to Dask, so its digest of a program that
    calls them cannot be found again. Only the user can say that the program is the
    same. The files that the record names must still be inputs, and unchanged.
    """
    inputs = {_alone(text) for key, text in ours.items() if key.startswith("input ")}
    taken = {"the program": recorded["the program"]}
    for key, text in recorded.items():
        if key.startswith("input ") and (
            _NO_FILE.match(text) or _alone(text) in inputs
        ):
            taken[key] = text
    return {key: x for key, x in ours.items() if not key.startswith("input ")} | taken


def _alone(text: str) -> str:
    """Return an input's text without that of the arithmetic on it."""
    return text.partition(", then arithmetic")[0]


class FormerTexts:
    """Rebuilds those texts, taking each URL's former credentials from ``recorded``."""

    def __init__(self, recorded: Fingerprint) -> None:
        self._urls = [
            x for text in recorded.values() for x in _ON_THE_WEB.findall(text)
        ]

    def of(self, source: Source, fingerprint: str | None) -> str | None:
        """Return the former text of a source that has this fingerprint today."""
        where = getattr(source, "place", None)
        if fingerprint is None or not isinstance(where, Remote):
            return fingerprint
        url = where.fs.unstrip_protocol(where.path)
        after = fingerprint.removeprefix(str(where))
        for text in self._urls:
            former, found, _ = text.rpartition(after)
            if found and redacted_url(former) == redacted_url(url):
                return former + after
        return url + after

"""Files that may or may not be gzipped."""

from __future__ import annotations

import contextlib
import gzip
import zlib
from collections.abc import Iterator
from typing import IO, cast

from contractile.storage.checks import explained
from contractile.storage.formats.file_format import HEAD_BYTES, Probe
from contractile.storage.places import Place

GZIP = b"\x1f\x8b"


@contextlib.contextmanager
def open_expanded(place: Place) -> Iterator[IO[bytes]]:
    """Open a file, to read the bytes that it has once expanded."""
    with explained(f"read {place}"), place.open() as file:
        is_gzipped = file.read(2) == GZIP
        file.seek(0)
        yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_gzipped else file


def expanded_head(probe: Probe) -> bytes:
    """Return the first bytes that a file has once expanded."""
    if probe.head.startswith(GZIP):
        probe.stream.seek(0)
        with contextlib.suppress(OSError, EOFError, zlib.error):
            return gzip.GzipFile(fileobj=probe.stream).read(HEAD_BYTES)
    return probe.head

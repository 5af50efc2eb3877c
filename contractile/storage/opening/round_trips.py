"""Opens remote files in few round trips, and many of them at once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from contractile.storage.formats.zarr.opening import expect_marks, expect_metadata
from contractile.storage.opening.detection import (
    format_with_suffix,
    is_named_as_zarr,
    suffix_of,
)
from contractile.storage.opening.locating import readings
from contractile.storage.outputs.unfinished import expect_records
from contractile.storage.places import Remote, is_url, memo, place
from contractile.storage.places.remote_file import HEAD, block

_HEADER_BLOCKS = 4


@contextlib.contextmanager
def opening(paths: Sequence[str]) -> Iterator[None]:
    """Send ahead for what a block will ask, which opens these paths in their order."""
    # A chain of URLs is not concurrent, and making its place may read.
    urls = [x for x in paths if is_url(x) and "::" not in x]
    found = [x for x in map(_readings, urls) if x]
    with memo.remembering([_likely_file(x) for x in found]):
        if found:  # The memo asks the same of the files that follow.
            _expect(found[0][0], _likely_file(found[0]))
        yield


def _readings(url: str) -> list[Remote]:
    """List the files that a URL may name, beginning with the whole of it."""
    places = (place(path) for path, _ in readings(url))
    return [x for x in places if isinstance(x, Remote) and x.is_concurrent]


def _likely_file(files: list[Remote]) -> Remote:
    return next((x for x in files if format_with_suffix(suffix_of(x))), files[0])


def _expect(whole: Remote, file: Remote) -> None:
    memo.expect(whole, HEAD)
    if is_named_as_zarr(file):
        expect_metadata(whole)
        expect_records(whole)
        return
    for number in range(_HEADER_BLOCKS):
        memo.expect(file, block(number))
    if whole != file and whole.is_on_the_web:  # It might be a folder.
        expect_marks(whole)

"""Recognise the output of a job that has not finished, which must not be read."""

from __future__ import annotations

import re

from contractile.storage.places import Local, Place, Remote, memo
from contractile.storage.places.remote_file import HEAD
from contractile.storage.staging import RECORD, SUFFIX

_ATTEMPT = re.compile(rf"{re.escape(SUFFIX)}/attempt-[0-9a-f]+(/|$)")


def is_in_staging(place: Place) -> bool:
    """Tell by its path whether it is a part of some job's staged work."""
    return bool(_ATTEMPT.search(place.path))


def has_staging(place: Place) -> bool:
    """Tell whether a job's staging folder lies beside this path."""
    return place.suffixed(SUFFIX).holds(RECORD)


def is_staged(folder: Place) -> bool:
    """Tell whether it is a staging folder, or a remote output that is not yet whole."""
    if folder.is_on_the_web:
        return False  # No job writes there.
    try:
        if folder.holds(RECORD):
            return True
        # On an object store, the chunks are written in place and the metadata last.
        return (
            not isinstance(folder, Local)
            and not folder.holds("zarr.json")
            and has_staging(folder)
        )
    except PermissionError:  # S3's answer for a missing key, to one who may not list.
        return False


def expect_records(folder: Remote) -> None:
    """Send at once for what ``is_staged`` asks."""
    for each in () if folder.is_on_the_web else (folder, folder.suffixed(SUFFIX)):
        memo.expect(each / RECORD, HEAD)


def unfinished(place: Place) -> str:
    """Word the refusal of an unfinished output."""
    return (
        f"{place} is the unfinished output of a job: run that job again with "
        "resume=True (--resume) to finish it"
    )

"""The marks that jobs leave in a Zarr array, which readers must respect.

Each function takes ``read``, which gives the contents of a file in the array's folder,
or None if there is no such file. Stored arrays hold these names, so they cannot change.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from contractile.storage.checks import BadFileError

JOB_ATTRIBUTE = "contractile_job"
"""The attribute that names the job which wrote a whole array."""
JOB_FILE = ".contractile-job"
"""The file that does so for a group's variable. A coordinate has an empty one."""
UNFINISHED_FILE = ".contractile-unfinished"
"""The file that an existing array holds while a job has written only a part of it."""
COPIED_FILE = ".contractile-copied"
"""The file that names the job whose staged result an existing array holds."""
APPENDED_FILE = ".contractile-appended"
"""The file that names the jobs which have appended to an array."""

_ZSTD = {"name": "zstd", "configuration": {"level": 1, "checksum": False}}
_Read = Callable[[str], bytes | None]


class UnfinishedError(BadFileError):
    """A job has written only a part of an array."""


def require_finished(read: _Read, name: str) -> None:
    """Raise if a job has begun to write into the array and has not finished."""
    if read(UNFINISHED_FILE) is not None:
        raise UnfinishedError(
            f"{name} is unfinished: a job has written only a part of it, so it mixes "
            "old and new values. Let that job finish, resume it, or start it again. To "
            f"read the array as it is, delete the file {UNFINISHED_FILE} in it"
        )


def stores_every_chunk(read: _Read, metadata: Mapping[str, Any]) -> bool:
    """Tell whether a job wrote the array, in which case an absent chunk is a lost one.

    ``metadata`` has the fields of the array's ``zarr.json`` or ``.zarray``.
    """
    # Attributes get copied to other arrays, which seldom have just these codecs too.
    attributes = metadata.get("attributes") or {}
    if has_usual_codecs(metadata) and JOB_ATTRIBUTE in attributes:
        return True
    return "codecs" in metadata and bool(read(JOB_FILE))


def has_usual_codecs(metadata: Mapping[str, Any]) -> bool:
    """Tell whether an array has the codecs that jobs use by default."""
    codecs = metadata.get("codecs") or [{}]
    first = codecs[0] if isinstance(codecs[0], dict) else {}
    return first.get("name") == "bytes" and list(codecs[1:]) in ([], [_ZSTD])


def lost_chunk(name: str, chunk: str) -> OSError:
    """Make the error for an absent chunk of an array that stores every chunk."""
    return OSError(
        f"cannot read {name}: its chunk {chunk} is missing, although the job that "
        "wrote it stored every chunk. Run that job again. If you have since changed "
        "the array with Zarr, which leaves out chunks of zeros, delete its attribute "
        f"{JOB_ATTRIBUTE} or its file {JOB_FILE}"
    )

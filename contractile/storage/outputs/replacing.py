"""What must hold before an old Zarr array is deleted, and after."""

from __future__ import annotations

import contextlib
import re

from contractile.storage.checks import listed
from contractile.storage.formats.zarr.marks import (
    APPENDED_FILE,
    COPIED_FILE,
    JOB_FILE,
    UNFINISHED_FILE,
)
from contractile.storage.places import DRAFT, Place, Remote

_METADATA = ("zarr.json", ".zarray", ".zattrs", ".zmetadata")
_MARKS = (JOB_FILE, UNFINISHED_FILE, COPIED_FILE, APPENDED_FILE)
_CHUNK = r"c|(c[./])?\d+([./]\d+)*"
_LEFT_BY_WRITERS = rf"{DRAFT.pattern}|.*\.[0-9a-f]{{32}}\.partial|\.attempt-[0-9a-f]+"
_LEFT_BY_SYSTEMS = r"\.DS_Store|\._.*|\.nfs[0-9a-f]+|"  # S3 marks a folder by no name.
_ZARR_FILE = re.compile(
    "|".join([*map(re.escape, _METADATA + _MARKS), _CHUNK])
    + rf"|(.*/)?({_LEFT_BY_WRITERS}|{_LEFT_BY_SYSTEMS})"
)


def check_only_zarr(array: Place) -> None:
    """Raise if the array's folder holds a file that is neither metadata nor a chunk."""
    names = (path[len(array.path) + 1 :] for path in array.sizes())
    if others := [name for name in names if not _ZARR_FILE.fullmatch(name)]:
        raise FileExistsError(
            f"cannot write {array}: replacing it would delete {listed(others)}, which "
            "is no part of the array. Move that away, or choose another output"
        )


def check_may_delete(array: Place) -> None:
    """Raise unless an object store allows deleting in the array's folder.

    A store checks the right before it looks for the object, so none need be harmed.
    """
    if isinstance(array, Remote):
        try:
            with contextlib.suppress(FileNotFoundError):
                array.fs.rm_file((array / ".contractile-probe").path)
        except PermissionError:
            raise _not_deleted(array) from None


def delete(array: Remote) -> None:
    """Delete an array on an object store, the metadata first, or raise."""
    objects = array.contents()
    metadata = [x for x in objects if x.name in ("zarr.json", ".zarray")]
    try:
        array.remove_objects(metadata)
        array.remove_objects([x for x in objects if x not in metadata])
    except PermissionError:
        raise _not_deleted(array) from None


def _not_deleted(array: Place) -> PermissionError:
    return PermissionError(
        f"cannot write {array}: the store refuses to delete the old objects, which "
        "would be mixed with the new. Get the right to delete them, or choose another "
        "output"
    )

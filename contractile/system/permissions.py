"""Whether other users of this machine can change a file, or what a folder holds."""

from __future__ import annotations

import os
import stat
from pathlib import Path

_ROOT = 0


def is_private(folder: str | os.PathLike[str]) -> bool:
    """Tell whether only this user, and root, can put anything at or in ``folder``.

    The folder must be this user's, and closed to writing by others. Whoever can write
    to a folder above it could put another in its place, so those are checked too. A
    symbolic link could be changed later and is not accepted: resolve the path first,
    and use the resolved path from then on.
    """
    path = Path(folder).absolute()
    try:
        own, *above = map(os.lstat, (path, *path.parents))
    except OSError:
        return False
    return (
        stat.S_ISDIR(own.st_mode) and is_own(own) and all(map(_protects_entries, above))
    )


def is_own(entry: os.stat_result) -> bool:
    """Tell whether a file or folder is this user's, and no other can write to it."""
    return entry.st_uid == os.geteuid() and not _others_can_write(entry)


def _protects_entries(folder: os.stat_result) -> bool:
    # In a sticky folder, such as /tmp, only an entry's owner can rename or remove it.
    return (
        stat.S_ISDIR(folder.st_mode)
        and folder.st_uid in (os.geteuid(), _ROOT)
        and (bool(folder.st_mode & stat.S_ISVTX) or not _others_can_write(folder))
    )


def _others_can_write(entry: os.stat_result) -> bool:
    # On Linux, the group's bits also cap what an access control list grants.
    return bool(entry.st_mode & (stat.S_IWGRP | stat.S_IWOTH))

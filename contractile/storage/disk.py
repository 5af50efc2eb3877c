"""What it takes for files to outlast a loss of power.

Until a file is flushed, any part of it may be lost. Until a folder is, any file that
was made, renamed or removed in it may be as before, whatever became of the others.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from contractile.system import flushing
from contractile.system.renaming import exchange

# Some file systems cannot flush a folder, and one may be writable but not readable.
_NOT_FOR_FOLDERS = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EACCES)


def flush(path: str) -> None:
    """Return once a file's contents, or a folder's list of names, are on the disk."""
    try:
        with _opened(path) as descriptor:
            flushing.flush(descriptor)
    except OSError as error:
        if not (error.errno in _NOT_FOR_FOLDERS and os.path.isdir(path)):
            raise


def flush_together(paths: Sequence[str]) -> None:
    """Flush many files, starting all the writes before waiting for the first."""
    for path in paths:
        with _opened(path) as descriptor:
            flushing.start_writing(descriptor)
    for path in paths:
        flush(path)


def move(source: str, target: str) -> None:
    """Rename, in place of a file or an empty folder that is there, and flush that."""
    os.replace(source, target)
    _flush_folders(target, source)


def swap_in(new: str, target: str, spare: str) -> None:
    """Put a folder in the place of another, which is left at ``new`` or ``spare``."""
    if not os.path.lexists(target):
        move(new, target)
    elif exchange(new, target):
        _flush_folders(target, new)
    else:  # As on NFS. For a moment, the target has no folder.
        move(target, spare)
        move(new, target)


def _flush_folders(*paths: str) -> None:
    for folder in dict.fromkeys(map(os.path.dirname, paths)):
        flush(folder)


@contextmanager
def _opened(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)

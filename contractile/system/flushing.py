"""Getting what was written to an open file or folder onto the disk."""

from __future__ import annotations

import errno
import fcntl
import os

# Each of these is how some file system of macOS, such as SMB or WebDAV, declines.
_NO_FULL_FLUSH = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY)


def flush(descriptor: int) -> None:
    """Return once the contents would outlast a loss of power.

    On macOS, ``fsync`` only hands them to the drive, which may keep them in its cache
    and reorder them. ``F_FULLFSYNC`` also empties that cache.
    """
    if hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _NO_FULL_FLUSH:
                raise
    os.fsync(descriptor)


def start_writing(descriptor: int) -> None:
    """Ask the system to begin writing a file out, if it can do so without waiting."""
    if hasattr(os, "posix_fadvise"):
        # Linux starts to write the dirty pages, and keeps those in its cache.
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

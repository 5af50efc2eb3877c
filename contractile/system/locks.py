"""Locks on files, which end when the file is closed or its process dies."""

from __future__ import annotations

import errno
import fcntl

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)


def lock(descriptor: int, *, wait: bool) -> bool:
    """Take an exclusive lock, and return False if the file system has no locks.

    Without ``wait``, a lock that another holds raises ``BlockingIOError``. For other
    hosts to see the lock on NFS, it must be on a regular file that is open for writing.
    """
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True

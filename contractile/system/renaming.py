"""Exchanging two files or folders, with no moment at which either name is missing."""

from __future__ import annotations

import errno
import os

from contractile.system import libc

_NO_EXCHANGE = (
    errno.EINVAL,
    errno.ENOSYS,
    errno.ENOTSUP,  # On macOS this is not the same number as the next.
    errno.EOPNOTSUPP,
    errno.EPERM,
)
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2  # Linux
_RENAME_SWAP = 2  # macOS


def exchange(first: str, second: str) -> bool:
    """Swap two names in one step, and tell whether the file system is able to."""
    old, new = os.fsencode(first), os.fsencode(second)
    if renameat2 := libc.function("renameat2"):
        status = renameat2(_AT_FDCWD, old, _AT_FDCWD, new, _RENAME_EXCHANGE)
    elif renamex_np := libc.function("renamex_np"):
        status = renamex_np(old, new, _RENAME_SWAP)
    else:
        return False
    if status == 0:
        return True
    error = libc.last_error(second)
    if error.errno in _NO_EXCHANGE:
        return False
    raise error

"""Locks that hold between the hosts of a shared file system, and leave no file."""

from __future__ import annotations

import contextlib
import os
import warnings

from contractile.system.locks import lock


class LockFile:
    """An exclusive lock on a file that exists while the lock is held.

    On NFS only the lock of a regular file, open for writing, reaches other hosts.
    """

    def __init__(self, path: str, descriptor: int) -> None:
        self._path, self._file = path, open(descriptor, "wb")  # noqa: SIM115

    @classmethod
    def take(cls, path: str, output: str, *, wait: bool) -> LockFile | None:
        """Lock ``path``, or return None if its last holder has just removed it.

        Without ``wait``, raise ``BlockingIOError`` if another job has the lock.
        """
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW
        held = cls(path, descriptor := os.open(path, flags, 0o666))
        with contextlib.ExitStack() as stack:
            stack.callback(held._file.close)
            with contextlib.suppress(OSError):  # All who may write here must open it.
                os.fchmod(descriptor, os.stat(os.path.dirname(path)).st_mode & 0o666)
            if not lock(descriptor, wait=wait):
                warnings.warn(
                    f"the file system has no locks: run one job at a time on {output}",
                    stacklevel=2,
                )
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    stack.pop_all()
                    return held
        return None

    def release(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path)
        self._file.close()

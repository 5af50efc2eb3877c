"""The files that this process has open."""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress

import psutil


def is_open_only_to_read(path: str) -> bool:
    """Tell whether this process has the file at ``path`` open, and never for writing.

    psutil tells an open file's mode only on Linux, so each descriptor is asked.
    """
    modes = set()
    for file in psutil.Process().open_files():
        with suppress(OSError):  # Another thread may have closed it since.
            if os.path.samestat(os.fstat(file.fd), os.stat(path)):
                modes.add(fcntl.fcntl(file.fd, fcntl.F_GETFL) & os.O_ACCMODE)
    return modes == {os.O_RDONLY}

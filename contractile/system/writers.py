"""Whether a file can be written without a change to its times.

A write through a memory map sets the times only if its page was clean. So a process
that keeps a file mapped can go on changing dirty pages unseen, until they are flushed.
A file system in memory has no clean pages, and may never set the times.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import signal
import time

import psutil

_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs", "hugetlbfs")
_LONGEST_DIRTY_SECONDS = 3600
"""Far longer than a kernel waits to write a page back, which is about 30 seconds."""


def make_writes_visible(path: str, stat: os.stat_result) -> None:
    """Make sure that the next write to a file on a disk sets its change time."""
    if time.time() - stat.st_ctime > _LONGEST_DIRTY_SECONDS:
        return
    # If the file cannot be opened, reading it gives the better message.
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        if _may_have_a_writer(file.fileno()):
            os.fsync(file.fileno())


def may_have_a_writer(path: str) -> bool:
    """Tell whether any process may have a file open, or mapped, for writing."""
    with open(path, "rb", buffering=0) as file:
        return _may_have_a_writer(file.fileno())


def _may_have_a_writer(descriptor: int) -> bool:
    """Linux grants a file's owner a read lease only while nobody can write the file."""
    try:
        # A writer that comes meanwhile sends this signal, which is ignored, for SIGIO.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except (AttributeError, OSError):
        return True
    return False


@functools.cache
def is_in_memory(device: int) -> bool:
    """Tell whether the file system with this ``st_dev`` keeps its files in memory."""
    for mount in psutil.disk_partitions(all=True):
        with contextlib.suppress(OSError):
            if (
                mount.fstype in _IN_MEMORY
                and os.stat(mount.mountpoint).st_dev == device
            ):
                return True
    return False

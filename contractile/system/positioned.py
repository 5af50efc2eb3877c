"""Reading and writing at a given offset of a file, which threads can do at once."""

from __future__ import annotations

import ctypes
import os
from functools import cache

from contractile.system import libc

# Asked for 2 GiB or more at once, Linux does a part, but macOS fails with EINVAL.
_MOST_BYTES = 2**30


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    """Read into the start of a buffer of bytes, and return how many came."""
    return os.preadv(descriptor, (buffer[:_MOST_BYTES],), offset)


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    """Write all of a buffer of bytes."""
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done : done + _MOST_BYTES], offset + done)


@cache
def pread_address() -> int:
    """Return the address of the C function ``pread``, for compiled code to call."""
    return ctypes.cast(libc.function("pread"), ctypes.c_void_p).value or 0

"""This process's memory: how it is paged, how much may be mapped, and what may run."""

from __future__ import annotations

import ctypes
import mmap

import psutil

from contractile.system import libc

_HUGE_PAGE_BYTES = 2**21
_madvise = libc.function("madvise")
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_mprotect = libc.function("mprotect")
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """Ask Linux to back a large map with huge pages, which are faster to fill."""
    if hasattr(mmap, "MADV_HUGEPAGE") and nbytes >= _HUGE_PAGE_BYTES:
        # mmap's own would hold the GIL while it waits for other threads' page faults.
        # A kernel that was built without huge pages refuses, which does no harm.
        _madvise(address, nbytes, mmap.MADV_HUGEPAGE)


def may_execute_new_code() -> bool:
    """Tell whether this process may make memory that it has written executable.

    ``PR_SET_MDWE``, systemd, SELinux and the hardened runtime of macOS can forbid it.
    """
    with mmap.mmap(-1, mmap.PAGESIZE, access=mmap.ACCESS_COPY) as page:
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        return _mprotect(address, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC) == 0


def address_space_left() -> int | None:
    """Return the bytes left under ``ulimit -v``, which some batch systems set."""
    if not hasattr(psutil, "RLIMIT_AS"):  # psutil has no limits on macOS.
        return None
    process = psutil.Process()
    limit, _ = process.rlimit(psutil.RLIMIT_AS)
    return None if limit == psutil.RLIM_INFINITY else limit - process.memory_info().vms

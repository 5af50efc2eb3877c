"""Arrays whose memory a budget can count on getting back."""

from __future__ import annotations

import ctypes
import mmap
from math import prod

import numpy as np
from numpy.typing import DTypeLike

# glibc keeps freed blocks of up to 32 MB in the heap of the thread that used them,
# where they still count as resident. Memory mapped by hand goes back at once.
_MAP_FROM = 2**18
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """A zeroed C-ordered array whose memory returns to the system when dropped."""
    nbytes = prod(shape) * np.dtype(dtype).itemsize
    if nbytes < _MAP_FROM:
        return np.zeros(shape, dtype)
    array = np.frombuffer(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), dtype)
    if hasattr(mmap, "MADV_HUGEPAGE") and nbytes >= 2**21:
        # mmap's own would hold the GIL while it waits for other threads' page faults.
        # A kernel that was built without huge pages refuses, which does no harm.
        _madvise(array.ctypes.data, nbytes, mmap.MADV_HUGEPAGE)
    return array.reshape(shape)

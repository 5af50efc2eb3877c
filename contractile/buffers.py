"""Allocation of arrays whose memory goes back to the system when they are freed."""

from __future__ import annotations

import mmap
from math import prod

import numpy as np
from numpy.typing import DTypeLike

from contractile.system.memory import prefer_huge_pages

# glibc keeps freed blocks of up to 32 MB in the heap of the thread that used them,
# where they still count as resident. Memory mapped by hand goes back at once.
_MAP_FROM = 2**18


def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Allocate a zeroed C-ordered array whose memory is released when it is freed."""
    nbytes = prod(shape) * np.dtype(dtype).itemsize
    if nbytes < _MAP_FROM:
        return np.zeros(shape, dtype)
    array = np.frombuffer(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), dtype)
    prefer_huge_pages(array.ctypes.data, nbytes)
    return array.reshape(shape)

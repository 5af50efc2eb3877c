"""Allocation of arrays whose memory goes back to the system when they are freed."""

from __future__ import annotations

import mmap
import weakref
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


class Recycler:
    """Allocates vectors from the memory of those that have been freed, for one thread.

    Touching new memory takes longer than reading a file into it. The recycler holds at
    most a third more than its vectors have had at once.
    """

    def __init__(self) -> None:
        self._free: list[np.ndarray] = []

    def empty(self, length: int, dtype: DTypeLike) -> np.ndarray:
        if (nbytes := length * np.dtype(dtype).itemsize) < _MAP_FROM:
            return np.empty(length, dtype)
        room = self._room(nbytes)
        # Views of the vector keep it alive, since it is not itself a view of an array.
        vector = np.frombuffer(room.data, dtype, length)
        weakref.finalize(vector, self._free.append, room).atexit = False
        return vector

    def _room(self, nbytes: int) -> np.ndarray:
        for n in reversed(range(len(self._free))):
            if nbytes <= len(self._free[n]) <= nbytes + nbytes // 3:
                return self._free.pop(n)
        size = needed = nbytes + nbytes // 8
        while self._free and needed > 0:
            needed -= len(self._free.pop(0))
        return allocate((size,), np.uint8)

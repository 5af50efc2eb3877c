"""Arrays between pages that cannot be touched, so that a stray access is a crash."""

import ctypes
import mmap

import numpy as np
from numpy.lib.array_utils import byte_bounds

_MPROTECT = ctypes.CDLL(None, use_errno=True).mprotect
_MPROTECT.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_NO_ACCESS = 0
_CANARY = 0xA5


class Guards:
    """Makes arrays that end at a guard page or, unless ``at_end``, begin at one.

    The bytes around their elements hold a pattern, which shows a stray write.
    """

    def __init__(self, at_end):
        self._at_end, self._made = at_end, []

    def copy(self, values):
        """Return a guarded copy with the same strides."""
        if not values.size:
            return values
        low, high = byte_bounds(values)
        room = _between_guard_pages(high - low)
        room[...] = _CANARY
        start = len(room) - (high - low) if self._at_end else 0
        offset = start + values.ctypes.data - low
        array = np.ndarray(values.shape, values.dtype, room, offset, values.strides)
        array[...] = values
        shape, strides = (*values.shape, values.itemsize), (*values.strides, 1)
        self._made.append((room, np.ndarray(shape, np.uint8, room, offset, strides)))
        return array

    def zeros(self, shape, dtype):
        return self.copy(np.zeros(shape, dtype))

    def check(self):
        """Assert that nothing but elements was written. This spoils the arrays."""
        for room, elements in self._made:
            elements[...] = _CANARY
            assert (room == _CANARY).all(), "a byte beside an array was written"


def _between_guard_pages(nbytes):
    page = mmap.PAGESIZE
    size = nbytes + -nbytes % page
    mapped = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in (0, page + size):
        if _MPROTECT(mapped.ctypes.data + offset, page, _NO_ACCESS):
            raise OSError(ctypes.get_errno(), "mprotect failed")
    return mapped[page : page + size]

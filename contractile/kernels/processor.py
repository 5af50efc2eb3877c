"""What kernels and the planner know of a processor: its vectors and its caches.

The figures are seconds on one core, and lie between those measured with AVX2 and with
AVX-512. Plans depend on their ratios, which differ little between machines, so nothing
is calibrated.
"""

from __future__ import annotations

from functools import lru_cache
from math import log2
from typing import NamedTuple

import numpy as np

CACHE_BYTES = 2**20
"""The size of the cache that a core has to itself."""
COPY_BYTE = 5e-11
"""Copying a byte within the cache."""
TRANSPOSE_ELEMENT = 7e-10
"""Moving an element between arrays whose fastest axes differ."""
CROSSED_ELEMENT = 4e-10
"""What a loop loses on each element of an array that it does not read in order."""
MEMORY_BYTE = 8e-11
"""Bringing a byte from main memory."""
SCATTER = 192
"""The bytes that could be read in the time that a jump to another place loses."""


class Processor(NamedTuple):
    """The vector unit that code is generated for, or that a plan expects."""

    register_bytes: int
    registers: int
    multiplies: bool
    """Whether generated matrix products are known to be fast on it."""

    @classmethod
    def of(cls, *, avx512: bool, avx2: bool = True) -> Processor:
        """Describe a processor by its features. ``avx2`` includes FMA."""
        return cls(64, 32, avx2) if avx512 else cls(32, 16, avx2)

    @property
    def is_wide(self) -> bool:
        """Whether it has AVX-512."""
        return self.register_bytes == 64


@lru_cache(64)
def multiply_add(dtype: np.dtype) -> float:
    """Return the time of one multiplication and addition in a large matrix product."""
    if dtype.char in "gG":
        return 4e-9
    width = dtype.itemsize if dtype.kind in "fc" else 8
    return width * (2 if dtype.kind == "c" else 1) / 1.8e11


def reach(nbytes: float) -> float:
    """Return the time for each byte of coming back to a buffer of this size.

    It grows as the buffer outgrows one cache after another.
    """
    if nbytes <= 2**18:
        return 0.0
    doublings = log2(nbytes) - 18
    return min(doublings * (doublings + 1) * 1.5e-12, MEMORY_BYTE + doublings * 2e-13)

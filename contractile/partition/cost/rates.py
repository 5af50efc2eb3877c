"""What one core costs, in seconds.

The figures lie between those measured on AVX2 and on AVX-512 cores. Plans depend
on their ratios, which differ little between machines, so nothing is calibrated.
"""

from __future__ import annotations

from functools import lru_cache
from math import log2

import numpy as np

PYTHON = 15e-6
"""Handling one array in one kernel call, with the GIL held."""
TAPED = 1e-7
"""The same in a call that is played from a command buffer."""
BLAS_CALL = 9e-8
LOCKING_BLAS_CALL = 4e-7
"""Without its direct kernel, OpenBLAS takes a buffer under a lock for each product."""
READ_BYTE = 2.5e-11
PACK_BYTE = 6e-11
"""BLAS rearranging its input, in cache."""
COPY_BYTE = 5e-11
TRANSPOSE_ELEMENT = 7e-10
LOOP_ELEMENT = 4e-10
SHORT_RUN = 8e-9
"""Starting one of NumPy's inner loops."""
EINSUM_RUN = 1e-8
GENERATED_PRODUCT = 2.5e-10
"""One multiplication and addition in a generated loop, of a scalar or a vector."""
GENERATED_RUN = 1e-9
MEMORY_BYTE = 8e-11
"""Bringing a byte from main memory."""
SCATTER = 192
"""Bytes' worth of time that jumping to another place in memory loses."""
FRESH_BYTE = 3e-10
"""The first touch of newly mapped memory."""
WRITE_BYTE = 1e-9
WRITE_RUN = 3e-6
WRITE_CALL = 3e-4
READ_CALL = 1.5e-4
STATE_ELEMENT = 1e-9
"""Combining one more slice's result into a reduction's state."""
NETWORK_BYTE = 2e-9
FETCH = 1e-2
"""What a task waits for another worker's blocks, however small they are."""
STORAGE_BYTE = 1 / 1.5e11
"""What a large parallel file system or object store gives all workers together."""
SLOW_STORAGE_BYTE = 2e-8
"""What one task gets from a busy disk."""
LOCAL_TASK = 2e-4
CLUSTER_TASK = 3e-3
SCHEDULER_TASK = 5e-4
"""A cluster's scheduler spends this on each task, however many workers there are."""


@lru_cache(64)
def multiply_add(dtype: np.dtype) -> float:
    """One multiplication and addition inside a large matrix product."""
    if dtype.char in "gG":
        return 4e-9
    width = dtype.itemsize if dtype.kind in "fc" else 8
    return width * (2 if dtype.kind == "c" else 1) / 1.8e11


def reach(nbytes: float) -> float:
    """The cost per byte of coming back to a buffer, which grows as caches fail."""
    if nbytes <= 2**18:
        return 0.0
    doublings = log2(nbytes) - 18
    return min(doublings * (doublings + 1) * 1.5e-12, MEMORY_BYTE + doublings * 2e-13)

"""The memory that persisted arrays take in this process, which every job counts."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable

import numpy as np

from contractile.ir import Load, Node

# Persisted arrays may take this share of a budget, but leave jobs so many bytes.
_MOST_SHARE, _LEAST_LEFT = 1 / 2, 32 * 10**6
# So many bytes fit in the margin of any plan.
_FEW_BYTES = 2**18
PERSISTED = "persisted"
"""The key of a load whose values never change."""

_LOCK = threading.RLock()  # An array may be freed while the lock is held.
_nbytes = 0


def hold(array: np.ndarray) -> Node:
    """Load an array that nobody else has, and count it until it is freed."""
    array.flags.writeable = False
    _add(array.nbytes)
    weakref.finalize(array, _add, -array.nbytes)
    return Load(array.shape, array.dtype, (), array, PERSISTED)


def held_bytes(budget: int, loads: Iterable[Load]) -> int:
    """Return the bytes of persisted arrays that a job with these loads must count.

    Those are all that are alive. If they were persisted under a larger budget, which
    this job cannot undo, they are only those that it reads.
    """
    if _nbytes <= _allowance(budget):
        return _nbytes
    return sum(x.nbytes for x in loads if x.key is PERSISTED)


def room(budget: int) -> int:
    """Return the bytes that may yet be persisted in memory."""
    return max(0, _allowance(budget) - _nbytes)


def _allowance(budget: int) -> int:
    return max(_FEW_BYTES, min(int(_MOST_SHARE * budget), budget - _LEAST_LEFT))


def _add(nbytes: int) -> None:
    global _nbytes
    with _LOCK:
        _nbytes += nbytes

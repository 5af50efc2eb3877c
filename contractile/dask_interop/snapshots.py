"""Loads that keep the values which an operand had at the line that used it.

A small operand is copied. Any other gets a checksum, and the job stops if that no
longer holds. Either way the nodes are the same, so a job's identity does not depend
on how much room there was.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, Literal

import numpy as np

from contractile.callers import callers_line
from contractile.dask_interop import checksums
from contractile.dask_interop.checksums import Checksum
from contractile.dask_interop.operands import Same
from contractile.ir import Load, Node, build
from contractile.scheduler_config.machine import memory_limit
from contractile.scheduler_config.resources import chosen_budget
from contractile.storage import Source
from contractile.storage.formats.numpy.memory_maps import memmap_beneath
from contractile.worker.arrays import ArraySource
from contractile.worker.sparse_arrays import arrays_of, scipy_source

Check = Literal["all", "sample"]
"""How much of an operand its checksum covers. Operators and NumPy's functions check
all; contractile's own functions, which may not cost a further pass, a sample."""

LARGEST_COPY: dict[Check, int] = {"all": 2**23, "sample": 2**20}
"""In bytes."""
# An operand this small weighs less than its node, and is always copied.
_NEGLIGIBLE_BYTES = 2**10
# The copies that are alive may take this share of the budget. If no budget is set,
# compute(memory=...) may yet bring a small one, so they stop at a fixed size too.
_BUDGET_SHARE = 1 / 8
_BYTES_WITHOUT_BUDGET = 2**25
_COPY = "copy"


class _Copies:
    """The copies that lazy arrays still hold, and the room that they take."""

    def __init__(self) -> None:
        self._latest = weakref.WeakValueDictionary[Hashable, np.ndarray]()
        self._nbytes = 0
        self._lock = threading.RLock()  # A copy may be freed while the lock is held.

    def of(self, array: np.ndarray) -> np.ndarray | None:
        """Copy an array in C order, or give None if there is no room.

        An array that has not changed gets the same copy again, and so the same load.
        """
        place = array.ctypes.data, array.shape, array.strides, array.dtype
        earlier, digest = self._latest.get(place), checksums.digest_of_array
        if earlier is not None and digest(earlier) == digest(array):
            return earlier
        if not self.has_room(array.nbytes, changes=earlier is not None):
            return None
        self._latest[place] = copy = np.array(array, order="C")
        self.count(copy, copy.nbytes)
        return copy

    def has_room(self, nbytes: int, changes: bool = False) -> bool:
        """Return whether there is room to copy an operand.

        One that ``changes`` between uses would surely fail its checksum, so it may take
        a share of the default budget.
        """
        if nbytes <= _NEGLIGIBLE_BYTES:
            return True
        if (budget := chosen_budget(None)) is not None:
            room = _BUDGET_SHARE * budget
        elif changes:
            room = _BUDGET_SHARE * memory_limit() / 2
        else:
            room = _BYTES_WITHOUT_BUDGET
        return self._nbytes + nbytes <= room

    def count(self, copy: object, nbytes: int) -> None:
        """Count a copy's bytes until it is freed."""
        if nbytes > _NEGLIGIBLE_BYTES:
            self._add(nbytes)
            weakref.finalize(copy, self._add, -nbytes)

    def _add(self, nbytes: int) -> None:
        with self._lock:
            self._nbytes += nbytes


_COPIES = _Copies()


class _MapCopy(ArraySource):
    """The copy of a writable memory map. Like the map, it needs a job_id to resume."""

    def fingerprint(self) -> None:
        return None


def copied_bytes(loads: Iterable[Load]) -> int:
    """Add up the memory that copies of operands take among these loads."""
    return sum(x.nbytes for x in loads if is_copy(x))


def is_copy(load: Load) -> bool:
    return load.key is _COPY or type(load.origin) is _MapCopy


def snapshot_of_array(array: np.ndarray, check: Check, what: str) -> Node:
    """Load an array in memory. An array and its transpose share the load."""
    # Stored digests depend on this order of axes: where an operator's operand is
    # small, it is that of NumPy's copy, which differs on axes of length 1.
    small = check == "all" and array.nbytes <= LARGEST_COPY[check]
    strides = (np.empty_like(array) if small else array).strides
    order = sorted(range(array.ndim), key=lambda axis: -abs(strides[axis]))
    laid = array.transpose(order)
    distinct = _without_repeats(laid)
    copy = _COPIES.of(distinct) if distinct.nbytes <= LARGEST_COPY[check] else None
    key: Hashable = _COPY
    if copy is None:
        key = Checksum(partial(_array_digest(check), distinct), _described(what, array))
    else:
        laid = copy if distinct is laid else np.broadcast_to(copy, laid.shape)
    node = Load(laid.shape, build.native(laid.dtype), (), laid, key)
    return build.transpose(node, [order.index(axis) for axis in range(array.ndim)])


def snapshot_of_map(array: np.ndarray, source: Source, check: Check, what: str) -> Node:
    """Load a memory map, whose file ``source`` reads without touching its pages."""
    mapped: Any = memmap_beneath(array)
    measure: Callable[[], bytes]
    if mapped.mode == "r":
        measure = partial(_digest_of_file, source, mapped.filename)
    elif (
        array.nbytes <= LARGEST_COPY[check] and (copy := _COPIES.of(array)) is not None
    ):
        return build.load(_MapCopy(copy), (_COPY, id(copy)))
    elif check == "all":
        measure = partial(checksums.digest_of_source, source)
    else:
        measure = partial(checksums.digest_of_source_sample, source)
    return build.load(source, Checksum(measure, _described(what, array), Same(array)))


def snapshot_of_sparse(matrix: Any, check: Check, what: str) -> Node:
    """Load a SciPy sparse array in COO, CSR or CSC format."""
    nbytes = sum(part.nbytes for part in arrays_of(matrix))
    if nbytes <= LARGEST_COPY[check] and _COPIES.has_room(nbytes):
        source = scipy_source(matrix.copy())
        _COPIES.count(source, nbytes)
        return build.load(source)

    def measure() -> bytes:
        # A change of structure gives the matrix new arrays, so they are looked up anew.
        digests = map(_array_digest(check), arrays_of(matrix))
        return b"".join([str(matrix.shape).encode(), *digests])

    checksum = Checksum(measure, _described(what, matrix), Same(matrix))
    return build.load(scipy_source(matrix), checksum)


def _array_digest(check: Check) -> Callable[[np.ndarray], bytes]:
    if check == "all":
        return checksums.digest_of_array
    return checksums.digest_of_array_sample


def _digest_of_file(source: Source, path: str) -> bytes:
    """Return the digest of a read-only map.

    It changes only with its file, whose time spares a pass over the values.
    """
    modified = os.stat(path).st_mtime_ns
    return str(modified).encode() + checksums.digest_of_source_sample(source)


def _without_repeats(array: np.ndarray) -> np.ndarray:
    """Shorten each broadcast axis to length 1."""
    repeats = [
        n > 1 and not step for n, step in zip(array.shape, array.strides, strict=True)
    ]
    if not any(repeats):
        return array
    return array[tuple(slice(1 if repeated else None) for repeated in repeats)]


def _described(what: str, array: Any) -> str:
    return f"{what}, a {array.dtype} array of shape {array.shape} at {callers_line()},"

"""Temporary files, for values that are costly to reach in their own file.

A process parses or decompresses such values once, and its tasks share the result.
"""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, Generic, TypeVar

import numpy as np
import numpy.typing as npt

from contractile.contraction import Region
from contractile.storage import strided
from contractile.storage.checks import explained
from contractile.storage.places import Place, is_url, local_path
from contractile.storage.raw import LOCAL_GAP
from contractile.storage.scratch_folders import chosen_scratch

IN_MEMORY_BYTES = 2**18
T = TypeVar("T")


class Spool:
    """Records in a temporary file, which goes with the last reference.

    It lies in the scratch folder if one on a file system is chosen, since ``TMPDIR`` is
    often in memory.
    """

    def __init__(self, dtype: npt.DTypeLike) -> None:
        self.dtype = np.dtype(dtype)
        folder = None
        if (chosen := chosen_scratch()) and not is_url(chosen):
            os.makedirs(folder := local_path(chosen), exist_ok=True)
        self._file = tempfile.SpooledTemporaryFile(  # noqa: SIM115
            IN_MEMORY_BYTES, prefix="contractile-", dir=folder
        )
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def write(self, at: int, records: np.ndarray) -> None:
        if (at + records.size) * self.dtype.itemsize > IN_MEMORY_BYTES:
            self._file.rollover()  # A write far ahead would fill the gap in memory.
        self._file.seek(at * self.dtype.itemsize)
        self._file.write(records.ravel().view(np.uint8).data)

    def read(self, start: int, stop: int) -> np.ndarray:
        records = np.empty(stop - start, self.dtype)
        self._fill(records.view(np.uint8).data, start * self.dtype.itemsize)
        return records

    def read_region(
        self, layout: strided.Strides, region: Region, out: np.ndarray
    ) -> None:
        """Fill ``out`` with part of the array that the records form."""
        strided.read(self._fill, layout, region, out, LOCAL_GAP)

    def _fill(self, buffer: memoryview, offset: int) -> None:
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(buffer)


class Once(Generic[T]):
    """Holds a value, which the first thread to ask for it makes. It pickles empty."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._value: T | None = None

    def get(self, make: Callable[[], T]) -> T:
        with self._lock:
            if self._value is None:
                self._value = make()
            return self._value

    def __reduce__(self) -> tuple[object, ...]:
        return Once, ()


class Shared:
    """What a process has made from files lately, for as long as they are unchanged."""

    def __init__(self, most: int) -> None:
        self._lock = threading.Lock()
        self._cell: Callable[[Hashable], Once[Any]] = lru_cache(most)(lambda _: Once())

    def of(self, place: Place, facts: Hashable) -> Once[Any]:
        """Return the holder of what ``facts`` describe, for the file as it is now."""
        with explained(f"read {place}"):
            history = place.history()
        with self._lock:
            return self._cell((place, history, facts))


WHOLE_FILES = Shared(64)

"""Sources over SciPy's sparse arrays."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from contractile.ir.entries import Wanted
from contractile.storage.formats.sparse.compressed import (
    Reader,
    SparseSource,
    array_reader,
)
from contractile.storage.formats.sparse.coordinates import (
    BATCH,
    Batch,
    CoordinateSource,
    likely_axis,
)
from contractile.storage.spools import Once
from contractile.worker.arrays import ArraySource


def scipy_source(matrix: Any) -> ScipySource:
    """Return the source for an array in COO, CSR or CSC format. It copies nothing."""
    is_listed = matrix.format == "coo" or matrix.ndim == 1
    return _Coordinates(matrix) if is_listed else _Compressed(matrix)


def arrays_of(matrix: Any) -> tuple[np.ndarray, ...]:
    if matrix.format == "coo":
        return matrix.data, *matrix.coords
    return matrix.data, matrix.indices, matrix.indptr


def _indices_of(matrix: Any) -> tuple[np.ndarray, ...]:
    return matrix.coords if matrix.format == "coo" else (matrix.indices,)


class ScipySource(SparseSource):
    """Reads the array as it is when the job runs."""

    portable = False

    def __init__(self, matrix: Any, axis: int) -> None:
        label = f"a {type(matrix).__name__} of shape {matrix.shape}"
        dtype, self.matrix = matrix.dtype.newbyteorder("="), matrix
        super().__init__(label, matrix.shape, dtype, axis, len(matrix.data))

    def fingerprint(self) -> str | None:
        prints = [ArraySource(part).fingerprint() for part in arrays_of(self.matrix)]
        return None if None in prints else f"{self.matrix.format} {prints}"

    def _update(self) -> None:
        """Follow a change of the array's entries, and refuse one of its shape."""
        matrix = self.matrix
        if matrix.shape != self.shape:
            raise ValueError(f"{self} has been resized since it became an operand")
        self.count = len(matrix.data)
        if any(len(x) != self.count for x in _indices_of(matrix)):
            raise self.damaged(f"its indices do not match its {self.count} values")


class _Compressed(ScipySource):
    def __init__(self, matrix: Any) -> None:
        super().__init__(matrix, int(matrix.format == "csc"))

    def reader(self, wanted: Wanted) -> Reader:
        self._update()
        matrix = self.matrix
        if len(matrix.indptr) != self.shape[self.axis] + 1:
            raise self.damaged(f"it has {len(matrix.indptr)} offsets")
        return array_reader(matrix.indptr, matrix.indices, matrix.data)


class _Coordinates(ScipySource, CoordinateSource):
    def __init__(self, matrix: Any) -> None:
        first = (x[:BATCH] for x in _indices_of(matrix))
        super().__init__(matrix, likely_axis(*first) if matrix.ndim == 2 else 0)
        self._sorting, self._checksum = Once[Reader](), self._digest()

    def batches(self) -> Iterator[Batch]:
        self._update()
        values, places = self.matrix.data, _indices_of(self.matrix)
        for at in range(0, len(values), BATCH):
            yield tuple(x[at : at + BATCH] for x in (*places, values))

    def sorting(self) -> Once[Reader]:
        return self._sorting

    def check(self) -> None:
        """Have the entries sorted again if they have changed since the last job."""
        if (checksum := self._digest()) != self._checksum:
            self._sorting, self._checksum = Once[Reader](), checksum

    def _digest(self) -> bytes:
        digest = xxhash.xxh3_128()
        for part in (x for batch in self.batches() for x in batch):
            digest.update(np.ascontiguousarray(part).view(np.uint8).data)
        return digest.digest()

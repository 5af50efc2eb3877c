"""A compressed matrix whose offsets, indices and values are three stored arrays."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from contractile.ir.entries import Wanted
from contractile.storage.base import REMOTE_OVERHEAD, Source
from contractile.storage.checks import BadFileError
from contractile.storage.formats.sparse.compressed import Reader, SparseSource
from contractile.storage.places import Place
from contractile.storage.places.prefetching import LEAST_WINDOW

PARTS = ("indptr", "indices", "data")
"""The names that SciPy, AnnData and 10x all give to the three arrays."""


class MatrixInParts(SparseSource):
    """``parts`` are the sources of the ``PARTS``, and ``place`` holds them all."""

    def __init__(
        self,
        label: str,
        place: Place | None,
        shape: tuple[int, int],
        axis: int,
        parts: Sequence[Source],
    ) -> None:
        require_vectors(label, dict(zip(PARTS, parts, strict=True)))
        offsets, _, values = self._parts = list(parts)
        super().__init__(label, shape, values.dtype, axis, values.shape[0])
        self.place, self.portable = place, all(x.portable for x in parts)
        self.is_opaque = values.is_opaque
        if offsets.shape[0] != shape[axis] + 1:
            raise self.damaged(
                f"it has {offsets.shape[0]} offsets, but its {shape[axis]} "
                f"{self._names[0]}s need one more than that"
            )
        if (last := Vector(offsets)(shape[axis], shape[axis] + 1)[0]) != self.count:
            raise self.damaged(
                f"its last offset is {last}, but it has {self.count} entries"
            )
        if parts[1].dtype in (np.int32, np.int64) and max(shape) < 2**31:
            self.entry_bytes = 4 + parts[1].dtype.itemsize + self.dtype.itemsize
        add_costs(self, parts)
        if values.is_concurrent:  # They are read while the indices are.
            self.overhead += values.overhead - REMOTE_OVERHEAD + LEAST_WINDOW
            self.request_seconds -= values.request_seconds

    def reader(self, wanted: Wanted) -> Reader:
        offsets, indices, values = (Vector(x, wanted.empty) for x in self._parts)
        if (stored := self._parts[2]).is_concurrent:
            return Reader(offsets, partial(_side_by_side, indices, Vector(stored)))
        return Reader(offsets, lambda a, b: (indices(a, b), values(a, b)))

    def with_parts(self, change: Callable[[Source], Source]) -> MatrixInParts:
        """Return the matrix with ``change(part)`` in the place of each part."""
        other = copy.copy(self)
        other._parts = list(map(change, self._parts))
        return other

    def locations(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(x for y in self._parts for x in y.locations()))

    def check(self) -> None:
        for part in self._parts:
            part.check()

    def verify(self) -> None:
        for part in self._parts:
            part.verify()

    def fingerprint(self) -> str | None:
        prints = [part.fingerprint() for part in self._parts]
        return None if None in prints else f"{self.shape} {self.encoding} {prints}"


def _side_by_side(
    indices: Vector, values: Vector, start: int, stop: int
) -> tuple[np.ndarray, np.ndarray]:
    """Read a run of both vectors, with the requests of both in flight at once."""
    with ThreadPoolExecutor(1, "contractile-reads") as pool:
        later = pool.submit(values, start, stop)
        return indices(start, stop), later.result()


def require_vectors(label: str, parts: dict[str, Source]) -> None:
    """Raise unless these are vectors of integers and then one of values, the last two
    of one length."""
    start, names = f"{label} is not a valid sparse matrix", list(parts)
    for name, part in parts.items():
        if len(part.shape) != 1:
            raise BadFileError(f"{start}: its {name!r} has the shape {part.shape}")
        if name != names[-1] and part.dtype.kind not in "iu":
            raise BadFileError(
                f"{start}: its {name!r} holds {part.dtype}, not integers"
            )
        if part.decoding is not None:
            raise BadFileError(f"{label} is not supported: its {name!r} is packed")
    indices, values = (parts[name].shape[0] for name in names[-2:])
    if indices != values:
        raise BadFileError(f"{start}: it has {indices} indices for {values} values")


def add_costs(matrix: SparseSource, parts: Sequence[Source]) -> None:
    """Add to a matrix the costs of reading these vectors through ``Vector``."""
    for part in parts:
        nbytes, chunk = (n * part.dtype.itemsize for n in (*part.shape, *part.chunks))
        chunks = nbytes / chunk if part.chunks[0] > 1 else 0
        matrix.scan_bytes += nbytes
        matrix.scan_seconds += nbytes / part.read_rate + chunks * part.request_seconds
        matrix.request_seconds += 5e-5 + part.request_seconds + chunk / part.read_rate
        matrix.overhead += 2 * chunk
    matrix.overhead += max(part.overhead for part in parts)


class Vector:
    """Reads runs of a stored vector. Read in order, it decodes no chunk twice."""

    def __init__(
        self, source: Source, empty: Callable[[int, np.dtype], np.ndarray] = np.empty
    ) -> None:
        self._source, self._empty = source, empty
        self._at, self._left = 0, np.empty(0, source.dtype)
        """The position and the values of what the last read's last chunk had more."""

    def __call__(self, start: int, stop: int) -> np.ndarray:
        source, left = self._source, self._left
        left = left[start - self._at :] if start >= self._at else left[:0]
        if stop - start <= len(left):
            return left[: stop - start].copy()
        (chunk,), (length,) = source.chunks, source.shape
        end = min(length, -(-stop // chunk) * chunk)
        values = self._empty(end - start, source.dtype)
        values[: len(left)] = left
        source.read(((start + len(left), end),), values[len(left) :])
        self._at, self._left = stop, values[stop - start :].copy()
        # A short run must not keep a whole chunk alive.
        is_short = len(self._left) > (stop - start) // 4
        return values[: stop - start].copy() if is_short else values[: stop - start]

"""An array of scratch storage on an object store.

An object is written whole, so each cell of the array has objects of its own. They hold
nothing but values in C order, so a reader asks for just the range that it needs.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from contractile.contraction import Region, Shape
from contractile.storage.base import REMOTE_OVERHEAD, Source, Target, extent
from contractile.storage.checks import explained
from contractile.storage.places import Remote, arrivals, prefetching
from contractile.storage.places.answers import UNKNOWN, WHOLE, Wanted
from contractile.storage.places.ranges import Bytes, Span, answers, read_spans
from contractile.storage.places.uploads import upload
from contractile.storage.regions import batches, cut, intersect, volume, within
from contractile.storage.strided import Strides

_OBJECT_BYTES = 2**22
"""A larger cell is cut into several objects, so that no upload holds more."""
_UPLOAD_BYTES = 2**23
OVERHEAD = REMOTE_OVERHEAD + _OBJECT_BYTES
"""The memory that a read or a write takes beside the values."""


class _Piece(NamedTuple):
    """What one object holds of a region."""

    place: Remote
    region: Region
    layout: Strides
    """Where those values lie in the object."""
    is_whole: bool


@dataclass(frozen=True)
class Objects:
    """Where the values lie. Each object is named after its first element."""

    folder: Remote
    shape: Shape
    dtype: np.dtype
    cells: Shape

    def pieces(self, region: Region) -> Iterator[_Piece]:
        ones, most = (1,) * len(self.shape), _OBJECT_BYTES // self.dtype.itemsize
        for part in cut(region, self.cells):
            cell = tuple(
                (a // side * side, min(a // side * side + side, length))
                for (a, _), side, length in zip(
                    part, self.cells, self.shape, strict=True
                )
            )
            for held in batches(cell, ones, most):
                if (wanted := intersect(held, part)) is not None:
                    yield self._piece(held, wanted)

    def _piece(self, held: Region, wanted: Region) -> _Piece:
        strides = Strides.dense(0, extent(held), self.dtype).strides
        axes = zip(wanted, held, strides, strict=True)
        offset = sum((a - origin) * stride for (a, _), (origin, _), stride in axes)
        name = ".".join(["at", *(str(start) for start, _ in held)])
        layout = Strides(offset, extent(wanted), strides, self.dtype)
        return _Piece(self.folder / name, wanted, layout, wanted == held)


class ObjectTarget(Target):
    """Writing fails, and leaves nothing, once ``guard`` has been removed."""

    overhead = OVERHEAD

    def __init__(self, objects: Objects, guard: Remote) -> None:
        self._objects, self._guard = objects, guard
        self.shape, self.dtype, self.cells = objects.shape, objects.dtype, objects.cells

    def write(self, region: Region, values: np.ndarray) -> None:
        pieces = list(self._objects.pieces(region))
        assert all(piece.is_whole for piece in pieces)

        def stored(piece: _Piece) -> tuple[Remote, bytes]:
            part = values[within(piece.region, region)]
            return piece.place, part.astype(self.dtype, copy=False).tobytes()

        with explained(f"write scratch storage in {self._objects.folder}"):
            upload(map(stored, pieces), _UPLOAD_BYTES)
        try:
            self.check()
        except FileNotFoundError:  # This task has outlived its job.
            for piece in pieces:
                piece.place.remove_file()
            raise

    def check(self) -> None:
        _require(self._guard, "write")

    def survey(self) -> Callable[[Region], bool]:
        """Return a test of whether all of a region's objects exist."""
        sizes = self._objects.folder.sizes()
        return lambda region: all(
            sizes.get(x.place.path) == volume(x.region) * self.dtype.itemsize
            for x in self._objects.pieces(region)
        )


class ObjectSource(Source):
    place: Remote
    has_a_file_per_chunk = True

    def __init__(self, objects: Objects, guard: Remote) -> None:
        self._objects, self._guard, self.place = objects, guard, objects.folder
        self.shape, self.dtype = objects.shape, objects.dtype
        self.chunks, self.order = objects.cells, tuple(range(len(self.shape)))
        self.portable, self.is_concurrent = guard.portable, guard.is_concurrent
        self.add_network_costs()
        self.overhead = OVERHEAD

    def __str__(self) -> str:
        return str(self.place)

    def read(self, region: Region, out: np.ndarray) -> None:
        with (
            explained(f"read scratch storage in {self}"),
            closing(self._fetched(region)) as fetched,
        ):
            for piece, data in fetched:
                layout = piece.layout
                if len(data) != layout.end - layout.offset:
                    raise OSError(f"its object {piece.place.name} is damaged")
                values = np.ndarray(layout.shape, self.dtype, data, 0, layout.strides)
                out[within(piece.region, region)] = values
                arrivals.note(values.nbytes)

    def expect(self, region: Region) -> None:
        if self.is_concurrent:
            pieces = self._objects.pieces(region)
            prefetching.send(_request(x, _range(x)) for x in pieces)

    def check(self) -> None:
        _require(self._guard, "read")

    def _fetched(self, region: Region) -> Generator[tuple[_Piece, Bytes], None, None]:
        """Yield each piece with its bytes, from its first value to its last."""
        requests = []
        for piece in self._objects.pieces(region):
            place, part = piece.place, _range(piece)
            if not self.is_concurrent:
                yield piece, place.fs.cat_file(place.path, part.start, part.stop)
            elif prefetching.covering(place, part.start, part.stop):
                span = Span(part.start, part.stop, piece)
                yield from read_spans(place, UNKNOWN, [span])
            else:
                # Some stores answer for a whole object in fewer round trips.
                requests.append(_request(piece, WHOLE if piece.is_whole else part))
        with closing(answers(requests)) as answered:
            for piece, future in answered:
                yield piece, future.result().body


def _range(piece: _Piece) -> slice:
    return slice(piece.layout.offset, piece.layout.end)


def _request(piece: _Piece, part: slice) -> Wanted[_Piece]:
    return Wanted(piece.place, part, piece.layout.end - piece.layout.offset, piece)


def _require(guard: Remote, action: str) -> None:
    action = f"{action} scratch storage in {guard.parent}"
    with explained(action):
        if guard.read() is None:
            raise FileNotFoundError(
                "it has been removed, or this process reaches another store at that URL"
            )

"""Read the chunks of a long vector straight from a local HDF5 file.

h5py lets one thread work at a time, also while it decompresses. A sparse matrix is all
such vectors, and reading them is most of a product's time.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from contractile.contraction import Region
from contractile.storage.base import Source
from contractile.storage.checks import BadFileError, explained
from contractile.storage.formats.hdf5.objects import Node, library
from contractile.storage.places import Local
from contractile.storage.raw import filler
from contractile.storage.strided import Fill

_DEFLATE, _SHUFFLE = 1, 2
_DEFLATE_BYTES = 64  # What deflating adds to the shortest chunk.
_KNOWN_FILTERS = ((), (_DEFLATE,), (_SHUFFLE, _DEFLATE))
# The table of more chunks would take too long to make, and too much memory.
_MOST_CHUNKS = 2**17

Opener = Callable[[], AbstractContextManager[Any]]
"""Gives the open ``h5py.Dataset``."""


class _Chunks(NamedTuple):
    length: int
    filters: tuple[int, ...]
    places: np.ndarray
    """Each chunk's offset in the file, and its bytes there."""


class ChunkedVector(Source):
    """Stands for a dataset's ``source``, to which it leaves whatever it cannot read."""

    place: Local

    def __init__(self, source: Source, opener: Opener, node: Node) -> None:
        assert isinstance(source.place, Local)
        self._source, self._opener, self.place = source, opener, source.place
        self.shape, self.dtype, self.order = source.shape, source.dtype, source.order
        self.decoding, self.chunks = source.decoding, (1,)
        self.overhead, self.read_rate = source.overhead, 4e9
        if _filters(node):
            self.chunks, self.read_rate = source.chunks, 3e8

    def __str__(self) -> str:
        return str(self._source)

    def check(self) -> None:
        self._source.check()

    def read(self, region: Region, out: np.ndarray) -> None:
        with explained(f"read {self}"), self.place.open() as file:
            facts = self.place.history(), str(self), self.shape, self.dtype
            if not (cell := _cell(facts)):
                self.check()
                with self._opener() as dataset:
                    cell.append(_chunks_of(Node(dataset.id)))
            if cell[0] is None or not out.flags.c_contiguous:
                return self._source.read(region, out)
            read = self._inflate if cell[0].filters else self._copy
            read(filler(self.place, file), cell[0], *region[0], out.view(np.uint8))

    def _copy(
        self, fill: Fill, chunks: _Chunks, start: int, stop: int, raw: np.ndarray
    ) -> None:
        """Read plain chunks, with one call for those that follow one another."""
        length, size = chunks.length, self.dtype.itemsize
        first = start // length
        offsets = chunks.places[first : -(-stop // length), 0]
        breaks = np.flatnonzero(np.diff(offsets) != length * size) + 1
        for a, b in pairwise([0, *breaks.tolist(), len(offsets)]):
            corner = (first + a) * length
            low, high = max(start, corner), min(stop, (first + b) * length)
            part = raw[(low - start) * size : (high - start) * size]
            fill(part.data, int(offsets[a]) + (low - corner) * size)

    def _inflate(
        self, fill: Fill, chunks: _Chunks, start: int, stop: int, raw: np.ndarray
    ) -> None:
        length, size = chunks.length, self.dtype.itemsize
        first = start // length
        places = chunks.places[first : -(-stop // length)].tolist()
        for number, (offset, nbytes) in enumerate(places, first):
            corner = number * length
            if nbytes > 2 * length * size + _DEFLATE_BYTES:
                raise self._damaged(corner)
            fill(stored := np.empty(nbytes, np.uint8).data, offset)
            inflater = zlib.decompressobj()
            chunk = np.frombuffer(inflater.decompress(stored, length * size + 1), "u1")
            if len(chunk) != length * size or not inflater.eof:
                raise self._damaged(corner)
            low, high = max(start, corner), min(stop, corner + length)
            part = raw[(low - start) * size : (high - start) * size]
            if _SHUFFLE in chunks.filters:
                for n, plane in enumerate(chunk.reshape(size, length)):
                    part[n::size] = plane[low - corner : high - corner]
            else:
                part[...] = chunk[(low - corner) * size : (high - corner) * size]

    def _damaged(self, position: int) -> BadFileError:
        return BadFileError(f"{self} has a damaged chunk at position {position}")


@functools.lru_cache(64)
def _cell(facts: object) -> list[_Chunks | None]:
    """Return the place for a dataset's chunks, while its file stays as it is."""
    return []


def is_chunked_vector(node: Node) -> bool:
    """Tell whether a ``ChunkedVector`` can decode the chunks of a dataset."""
    return (
        len(node.shape) == 1
        and node.properties.get_layout() == library().h5d.CHUNKED
        and node.types.verbatim
        and node.types.dtype.isnative
        and _filters(node) in _KNOWN_FILTERS
        and node.shape[0] <= _MOST_CHUNKS * node.properties.get_chunk()[0]
        # Versions of HDF5 disagree on whether offsets count a user block.
        and not node.dataset.file.userblock_size
    )


def _filters(node: Node) -> tuple[int, ...]:
    properties = node.properties
    return tuple(properties.get_filter(n)[0] for n in range(properties.get_nfilters()))


def _chunks_of(node: Node) -> _Chunks | None:
    """List a dataset's chunks, unless one is absent or has skipped a filter."""
    if not is_chunked_vector(node):
        return None
    (length,) = node.properties.get_chunk()
    places = np.zeros((-(-node.shape[0] // length), 2), np.int64)

    def note(chunk: Any) -> None:
        if not chunk.filter_mask and chunk.chunk_offset[0] < node.shape[0]:
            places[chunk.chunk_offset[0] // length] = chunk.byte_offset, chunk.size

    node.id.chunk_iter(note)
    return _Chunks(length, _filters(node), places) if places.all() else None

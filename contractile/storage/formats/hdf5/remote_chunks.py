"""Read the chunks of a remote HDF5 dataset by an index that is read only once.

The library would ask for one chunk at a time, and lets one thread work at a time.
"""

from __future__ import annotations

import math
import struct
import zlib
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from contractile.contraction import Region, Shape
from contractile.storage.base import extent, slices
from contractile.storage.cells import cell_of
from contractile.storage.formats.hdf5.objects import Node, library
from contractile.storage.places import arrivals, prefetching
from contractile.storage.places.answers import Version
from contractile.storage.places.ranges import Span, read_spans, requests_for
from contractile.storage.places.remote import Remote
from contractile.storage.places.remote_file import RemoteFile
from contractile.storage.regions import cut, within

# The index of more chunks would take too long to read, and too much memory.
_MOST_CHUNKS = 2**17
_TREE_OF_CHUNKS = b"TREE\1"
_TREE_HEADER = struct.Struct("<5sBH16x")
"""A node of a version 1 B-tree: its signature and type, level, and children."""


def _inflate(data: Any, chunk_bytes: int, itemsize: int) -> bytes:
    inflater = zlib.decompressobj()
    chunk = inflater.decompress(data, chunk_bytes + 8)  # It may end in a checksum.
    if not inflater.eof:
        raise OSError("a deflated chunk is damaged")
    return chunk


def _unshuffle(data: Any, chunk_bytes: int, itemsize: int) -> np.ndarray:
    stored = np.frombuffer(data, np.uint8)
    chunk, count = stored.copy(), stored.size // itemsize
    for n in range(itemsize):  # Bytes beyond the last element stay where they are.
        chunk[n : count * itemsize : itemsize] = stored[n * count : (n + 1) * count]
    return chunk


def _checked(data: Any, chunk_bytes: int, itemsize: int) -> Any:
    from numcodecs import Fletcher32

    return Fletcher32().decode(data)


_FILTERS: dict[int, Callable[[Any, int, int], Any]] = {
    1: _inflate,
    2: _unshuffle,
    3: _checked,
}
"""What undoes each of HDF5's own filters, by its number."""


@dataclass(frozen=True)
class ChunkIndex:
    """Where the chunks of a dataset lie in one version of its file."""

    version: Version
    chunks: Shape
    stored: np.dtype
    filters: tuple[int, ...]
    fill: Any
    entries: np.ndarray
    """For each chunk its offset, its bytes, and a bit for each filter that it skips.
    One that was never written has no bytes."""

    def read(self, place: Remote, region: Region, out: np.ndarray) -> None:
        spans = []
        for span in self._spans(region):
            if span.stop > span.start:
                spans.append(span)
            else:
                out[within(span.purpose[0], region)] = self.fill
        with closing(read_spans(place, self.version, spans)) as chunks:
            for (piece, skipped), data in chunks:
                part = cell_of(piece, self.chunks)[1]
                out[within(piece, region)] = self._decoded(data, skipped)[slices(part)]
                arrivals.note(math.prod(extent(piece)) * out.itemsize)

    def expect(self, place: Remote, region: Region) -> None:
        written = (x for x in self._spans(region) if x.stop > x.start)
        prefetching.send(requests_for(place, written))

    def _spans(self, region: Region) -> list[Span[tuple[Region, int]]]:
        """List a region's chunks in the file's order, each with its part of the region
        and the filters that it skips."""
        spans = []
        for piece in cut(region, self.chunks):
            cell = cell_of(piece, self.chunks)[0]
            offset, nbytes, skipped = self.entries[cell].tolist()
            spans.append(Span(offset, offset + nbytes, (piece, skipped)))
        return sorted(spans)

    def _decoded(self, data: Any, skipped: int) -> np.ndarray:
        itemsize = self.stored.itemsize
        nbytes = math.prod(self.chunks) * itemsize
        for position, number in reversed(list(enumerate(self.filters))):
            if not skipped >> position & 1:
                data = _FILTERS[number](data, nbytes, itemsize)
        if len(data) != nbytes:
            raise OSError("a chunk is damaged")
        return np.frombuffer(data, self.stored).reshape(self.chunks)


def chunk_index(node: Node, file: RemoteFile) -> ChunkIndex | None:
    """Read a dataset's index, or return None for one that is left to the library."""
    properties, dataset = node.properties, node.dataset
    if properties.get_layout() != library().h5d.CHUNKED or not node.types.verbatim:
        return None
    chunks, count = properties.get_chunk(), properties.get_nfilters()
    grid = [-(-size // n) for size, n in zip(node.shape, chunks, strict=True)]
    filters = tuple(properties.get_filter(n)[0] for n in range(count))
    # Versions of HDF5 disagree on whether offsets count a user block.
    has_user_block = dataset.file.userblock_size
    if math.prod(grid) > _MOST_CHUNKS or set(filters) - set(_FILTERS) or has_user_block:
        return None
    # HDF5 lists chunks at the wrong positions in some indexes if a later axis can grow.
    if dataset.maxshape[1:] != dataset.shape[1:]:
        return None
    entries = np.zeros((*grid, 3), np.int64)

    def note(chunk: Any) -> None:
        cell = tuple(a // n for a, n in zip(chunk.chunk_offset, chunks, strict=True))
        if all(a < n for a, n in zip(cell, grid, strict=True)):
            entries[cell] = chunk.byte_offset, chunk.size, chunk.filter_mask

    if (
        dataset.file.id.get_create_plist().get_sizes()[0] == 8
    ):  # The bytes of an offset.
        file.on_read = partial(_expect_children, file, len(chunks))
    try:
        node.id.chunk_iter(note)
    finally:
        file.on_read = None
    stored, fill = node.types.dtype, dataset.fillvalue
    index = ChunkIndex(file.version, chunks, stored, filters, fill, entries)
    return None if _may_have_unfiltered_edges(index, node.shape) else index


def _may_have_unfiltered_edges(index: ChunkIndex, shape: Shape) -> bool:
    """Look for a writer's option to skip the filters for chunks that cross an edge.

    h5py does not show it, but all those chunks then have their full size.
    """
    sizes, full = index.entries[..., 1], math.prod(index.chunks) * index.stored.itemsize
    ragged = [axis for axis, n in enumerate(index.chunks) if shape[axis] % n]
    edges = [sizes.take(-1, axis) for axis in ragged]
    is_full = (np.isin(edge, (0, full)).all() for edge in edges)
    return bool(index.filters and edges) and all(is_full)


def _expect_children(file: RemoteFile, rank: int, data: memoryview) -> None:
    """If these bytes are an inner node of the index, send for all its children.

    The library is about to read them one by one, and they lie all over the file.
    """
    if len(data) < _TREE_HEADER.size or data[: len(_TREE_OF_CHUNKS)] != _TREE_OF_CHUNKS:
        return
    _, level, count = _TREE_HEADER.unpack_from(data)
    entry = struct.Struct(f"<{8 * (rank + 2)}xQ")  # A key, and a child's offset.
    children = data[_TREE_HEADER.size :][: count * entry.size]
    if level and len(children) == count * entry.size:
        file.expect((offset for (offset,) in entry.iter_unpack(children)), len(data))

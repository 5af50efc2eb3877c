"""Read and write the chunk files of a local Zarr array in the common encodings.

Zarr allocates each chunk anew at every stage of decoding, and this module reuses two
buffers, which needs less than half the memory. Dask's workers hand freed memory back to
the system at once, so there it also saves 30% of the CPU time of a product or reduction
over Zstandard chunks. On threads it saves little of that, but 35% for small
uncompressed chunks.
"""

from __future__ import annotations

import os
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from contractile.buffers import allocate
from contractile.contraction import Region
from contractile.storage import strided
from contractile.storage.base import extent, slices
from contractile.storage.cells import cell_of
from contractile.storage.places import Local, Place
from contractile.storage.raw import LOCAL_GAP, RAW_OVERHEAD, filler
from contractile.storage.regions import cut, within
from contractile.storage.strided import Strides
from contractile.system import page_cache

# A codec's own buffers, and the rounding of ours to huge pages.
_CODEC_BYTES = 4 * 2**20
# Data that does not compress grows by less than one part in this, and a header.
_GROWTH = 128

OnAbsent = Callable[[str], None]
"""Takes the key of an absent chunk, and raises unless it may read as the fill value."""
_Decode = Callable[[np.ndarray, np.ndarray], bool]
"""Decodes bytes into a chunk's bytes, and tells whether they filled it exactly."""
_ReadPart = Callable[[BinaryIO, int, Region, np.ndarray], bool]
"""Reads part of a file of this size, and tells whether that holds one whole chunk."""


def _zstd(stored: np.ndarray, chunk: np.ndarray) -> bool:
    from numcodecs import zstd

    # Decoding too few bytes raises no error, so see whether the last was written.
    for mark in (0xA5, 0x5A):
        chunk[-1] = mark
        zstd.decompress(stored, chunk)
        if chunk[-1] != mark:
            return True
    return False


def _blosc_lengths(stored: np.ndarray) -> tuple[int, ...]:
    """Read the decoded and stored sizes, which Blosc trusts even past the end."""
    return struct.unpack_from("<4xI4xI", stored.data)


def require_whole_blosc(stored: np.ndarray) -> None:
    if stored.size < 16 or stored.size < _blosc_lengths(stored)[1]:
        raise OSError("a Blosc chunk is truncated")


def _blosc(stored: np.ndarray, chunk: np.ndarray) -> bool:
    from numcodecs import blosc

    if _blosc_lengths(stored) != (chunk.size, stored.size):
        return False
    blosc.decompress(stored, chunk)
    return True


_DECODERS: dict[str, _Decode] = {"zstd": _zstd, "blosc": _blosc}


@dataclass(frozen=True)
class ChunkFiles:
    folder: Local
    metadata: Any
    layout: Strides
    """Of one chunk, once it is decoded."""
    decode: _Decode | None

    @property
    def overhead(self) -> int:
        if self.decode is None:
            return RAW_OVERHEAD
        return self.layout.end + self._most_stored + _CODEC_BYTES

    @property
    def _most_stored(self) -> int:
        return self.layout.end + self.layout.end // _GROWTH + 1024

    def read(self, region: Region, out: np.ndarray, on_absent: OnAbsent) -> None:
        read_part = (
            self._plain() if self.decode is None else self._decoding(self.decode)
        )
        fill = self.metadata.fill_value
        for place, part, values in self._parts(region, out):
            try:
                file = place.open()
            except FileNotFoundError:
                on_absent(os.path.relpath(place.path, self.folder.path))
                values[...] = 0 if fill is None else fill
                continue
            with file:
                if not read_part(file, os.fstat(file.fileno()).st_size, part, values):
                    raise OSError(f"{place} does not hold one whole chunk")

    def advise(self, region: Region) -> None:
        sides = self.layout.shape
        for piece in cut(region, sides):
            if self.decode is None and extent(piece) != sides:
                continue  # Only a part of its file will be read.
            place = self.folder / self.metadata.encode_chunk_key(
                cell_of(piece, sides)[0]
            )
            with suppress(OSError), place.open() as file:
                page_cache.will_need(file.fileno(), 0, os.fstat(file.fileno()).st_size)

    def write(self, region: Region, values: np.ndarray) -> None:
        """Write whole chunks of an uncompressed array whose fill value is zero."""
        buffer = strided.new_buffer()
        for place, part, cell in self._parts(region, values):
            os.makedirs(os.path.dirname(place.path), exist_ok=True)
            with place.create(flush_later=True) as file:
                file.truncate(self.layout.end)  # A chunk at an edge is stored whole.
                strided.write(file.fileno(), self.layout, part, cell, buffer)

    def _plain(self) -> _ReadPart:
        layout, buffer = self.layout, strided.new_buffer()

        def read(file: BinaryIO, size: int, part: Region, out: np.ndarray) -> bool:
            if size != layout.end:
                return False
            strided.read(
                filler(self.folder, file), layout, part, out, LOCAL_GAP, buffer
            )
            return True

        return read

    def _decoding(self, decode: _Decode) -> _ReadPart:
        layout = self.layout
        room, chunk = (allocate((n,), "u1") for n in (self._most_stored, layout.end))
        decoded = np.ndarray(layout.shape, layout.stored, chunk, 0, layout.strides)

        def read(file: BinaryIO, size: int, part: Region, out: np.ndarray) -> bool:
            if not size:
                return False
            stored = room[:size] if size <= room.size else allocate((size,), "u1")
            filler(self.folder, file)(stored.data, 0)
            if not decode(stored, chunk):
                return False
            out[...] = decoded[slices(part)]
            return True

        return read

    def _parts(
        self, region: Region, values: np.ndarray
    ) -> Iterator[tuple[Local, Region, np.ndarray]]:
        """Yield each chunk's file, its part in the region, and that part's values."""
        sides = self.layout.shape
        for piece in cut(region, sides):
            index, part = cell_of(piece, sides)
            key = self.metadata.encode_chunk_key(index)
            yield self.folder / key, part, values[within(piece, region)]


def chunk_files(array: Any, place: Place) -> ChunkFiles | None:
    """Describe the chunk files, if they are local and in a common encoding."""
    if not isinstance(place, Local) or (encoding := chunk_encoding(array)) is None:
        return None
    return ChunkFiles(place, array.metadata, *encoding)


def chunk_encoding(array: Any) -> tuple[Strides, _Decode | None] | None:
    """Return the layout of a decoded chunk, and what decompresses it, if anything.

    An array with shards, filters or other codecs gives None, and is left to Zarr.
    """
    metadata, fortran = array.metadata, False
    if metadata.zarr_format == 2:
        if metadata.filters:
            return None
        stored, fortran = array.dtype, metadata.order == "F"
    else:
        first = metadata.codecs[0].to_dict()
        if first["name"] != "bytes":
            return None
        endian = first.get("configuration", {}).get("endian", sys.byteorder)
        stored = array.dtype.newbyteorder(endian)
    names = compressor_names(array)
    if len(names) > 1 or not set(names) <= set(_DECODERS):
        return None
    layout = Strides.dense(0, array.chunks, stored, fortran)
    return layout, _DECODERS[names[0]] if names else None


def compressor_names(array: Any) -> list[str]:
    if array.metadata.zarr_format == 2:
        return [codec.codec_id for codec in array.compressors]
    names = (codec.to_dict()["name"] for codec in array.compressors)
    return [name.removeprefix("numcodecs.") for name in names]

"""Read and write the chunks of a remote Zarr array, with many requests in flight.

Each chunk is decoded in the calling thread while later ones arrive. Zarr would wait for
ten chunks at a time, and would ask for those of a shard one after another.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from contractile.buffers import allocate
from contractile.contraction import Region, Shape
from contractile.storage.base import extent, slices
from contractile.storage.cells import cell_of
from contractile.storage.formats.zarr import transfers
from contractile.storage.formats.zarr.local_chunks import OnAbsent, chunk_encoding
from contractile.storage.places import Remote, arrivals, prefetching
from contractile.storage.places.answers import WHOLE, Answer, Version, Wanted
from contractile.storage.places.ranges import Span, answers, read_files
from contractile.storage.places.uploads import upload
from contractile.storage.regions import cut, whole, within

_ABSENT = 2**64 - 1
"""The offset and length that a shard's index gives for a chunk that it lacks."""
_CHECKSUM_BYTES = 4

_Decode = Callable[[Any, Region, np.ndarray], None]
"""Takes a chunk's stored bytes, and fills an array with a piece that lies in it."""


def can_read(array: Any) -> bool:
    """Tell whether each chunk is an object, or a range that a plain index gives."""
    codecs = array.metadata.to_dict().get("codecs", ())
    if not any(x["name"] == "sharding_indexed" for x in codecs):
        return True
    if len(codecs) > 1 or not array.ndim:
        return False
    names = [x["name"] for x in codecs[0]["configuration"]["index_codecs"]]
    return names in (["bytes"], ["bytes", "crc32c"])


class ChunkReader:
    """Makes one read of an array that ``can_read`` accepts."""

    def __init__(
        self, array: Any, folder: Remote, region: Region, out: np.ndarray
    ) -> None:
        self._array, self._folder, self._region, self._out = array, folder, region, out

    def read(self, on_absent: OnAbsent) -> None:
        if self._array.shards:
            self._read_shards(on_absent)
            return
        array, decode = self._array, _decoder(self._array)
        wanted = _chunks(array, self._folder, self._region)
        for piece, answer in self._objects(wanted, array.chunks, on_absent):
            decode(answer.body, piece, part := self._out[within(piece, self._region)])
            arrivals.note(part.nbytes)

    def _read_shards(self, on_absent: OnAbsent) -> None:
        array = self._array
        settings = array.metadata.to_dict()["codecs"][0]["configuration"]
        decode = _decoder(_with_chunks(array, array.chunks, settings["codecs"]))
        with closing(read_files(self._spans(settings, on_absent))) as chunks:
            for piece, data in chunks:
                decode(data, piece, part := self._out[within(piece, self._region)])
                arrivals.note(part.nbytes)

    def _spans(
        self, settings: dict[str, Any], on_absent: OnAbsent
    ) -> Iterator[tuple[Remote, Version, list[Span[Region]]]]:
        """Read the index of each shard, and yield where its wanted chunks lie."""
        array, codecs = self._array, settings["index_codecs"]
        counts = [n // m for n, m in zip(array.shards, array.chunks, strict=True)]
        index = np.empty((*counts, 2), np.uint64)
        facts = {"shape": index.shape, "data_type": "uint64", "fill_value": 0}
        decode = _decoder(_with_chunks(array, index.shape, codecs, **facts))
        nbytes = index.nbytes + _CHECKSUM_BYTES * (len(codecs) - 1)
        at_end = settings["index_location"] != "start"
        part = slice(-nbytes, None) if at_end else slice(0, nbytes)
        wanted = (
            Wanted(self._folder / _key(array, x, array.shards), part, nbytes, x)
            for x in cut(self._region, array.shards)
        )
        for shard, answer in self._objects(wanted, array.shards, on_absent):
            key = _key(array, shard, array.shards)
            if len(answer.body) != nbytes:
                raise OSError(f"{key} is truncated")
            decode(answer.body, whole(index.shape), index)
            spans = []
            for piece in cut(shard, array.chunks):
                position = np.mod(cell_of(piece, array.chunks)[0], counts)
                offset, length = index[tuple(position)].tolist()
                if offset == length == _ABSENT:
                    self._fill(piece)
                else:
                    spans.append(Span(offset, offset + length, piece))
            yield self._folder / key, answer.version, sorted(spans)

    def _objects(
        self, wanted: Iterator[Wanted[Region]], sides: Shape, on_absent: OnAbsent
    ) -> Iterator[tuple[Region, Answer]]:
        """Yield the answer for each chunk or shard that exists, and fill in others."""
        with closing(answers(wanted)) as answered:
            for piece, future in answered:
                if isinstance(future.exception(), FileNotFoundError):
                    on_absent(_key(self._array, piece, sides))
                    self._fill(piece)
                else:
                    yield piece, future.result()

    def _fill(self, piece: Region) -> None:
        fill = self._array.metadata.fill_value
        self._out[within(piece, self._region)] = 0 if fill is None else fill


def write_plain(array: Any, folder: Remote, region: Region, values: np.ndarray) -> None:
    """Write whole chunks of an array that has no codec but ``bytes``.

    Nothing is still under way when this returns or raises.
    """
    encoding = chunk_encoding(array)
    assert encoding is not None
    layout, fill = encoding[0], array.metadata.fill_value

    def encoded(piece: Region) -> tuple[Remote, bytes]:
        stored = bytearray(layout.end)
        chunk = np.ndarray(layout.shape, layout.stored, stored, 0, layout.strides)
        if extent(piece) != layout.shape:  # A chunk at an edge is stored whole.
            chunk[...] = 0 if fill is None else fill
        chunk[slices(cell_of(piece, layout.shape)[1])] = values[within(piece, region)]
        return folder / _key(array, piece, layout.shape), bytes(stored)

    room = transfers.upload_bytes(array.chunks, array.dtype)
    upload(map(encoded, cut(region, array.chunks)), room)


def write_encoded(
    array: Any, folder: Remote, region: Region, values: np.ndarray
) -> None:
    """Write whole chunks or shards, encoding each here while earlier ones are sent.

    Nothing is still under way when this returns or raises.
    """
    import zarr
    from zarr.storage import MemoryStore, StorePath

    files: dict[str, Any] = {}
    path, config = StorePath(MemoryStore(files)), array.async_array.config
    encoder = zarr.Array(zarr.AsyncArray(array.metadata, path, config))
    cells = array.shards or array.chunks

    def encoded(piece: Region) -> tuple[Remote, bytes]:
        transfers.write(encoder, piece, values[within(piece, region)])
        key, stored = files.popitem()
        return folder / key, stored.to_bytes()

    # The other half is for the stages of encoding.
    room = transfers.upload_bytes(cells, array.dtype) // 2
    upload(map(encoded, cut(region, cells)), room)


def expect(array: Any, folder: Remote, region: Region) -> None:
    """Send for a region's chunks, unless they lie in shards and so need an index."""
    if not array.shards:
        prefetching.send(_chunks(array, folder, region))


def _chunks(array: Any, folder: Remote, region: Region) -> Iterator[Wanted[Region]]:
    nbytes = math.prod(array.chunks) * array.dtype.itemsize
    for piece in cut(region, array.chunks):
        yield Wanted(folder / _key(array, piece, array.chunks), WHOLE, nbytes, piece)


def _key(array: Any, piece: Region, sides: Shape) -> str:
    return str(array.metadata.encode_chunk_key(cell_of(piece, sides)[0]))


def _with_chunks(array: Any, chunks: Shape, codecs: Any, **others: Any) -> Any:
    """Describe an array of format 3 like this one, but in other chunks."""
    import zarr

    grid = {"name": "regular", "configuration": {"chunk_shape": chunks}}
    fields = array.metadata.to_dict() | {"chunk_grid": grid, "codecs": codecs} | others
    fields.pop("dimension_names", None)
    return zarr.Array(zarr.AsyncArray(fields, array.store_path))


def _decoder(array: Any) -> _Decode:
    if (encoding := chunk_encoding(array)) is None:
        return _decoder_of_zarr(array)
    layout, decompress = encoding
    room = allocate((0 if decompress is None else layout.end,), "u1")

    def decode(data: Any, piece: Region, out: np.ndarray) -> None:
        chunk = np.frombuffer(data, "u1")
        if decompress is not None and chunk.size and decompress(chunk, room):
            chunk = room
        elif decompress is not None or chunk.size != layout.end:
            raise OSError(f"{_key(array, piece, layout.shape)} is not one whole chunk")
        values = np.ndarray(layout.shape, layout.stored, chunk, 0, layout.strides)
        out[...] = values[slices(cell_of(piece, layout.shape)[1])]

    return decode


def _decoder_of_zarr(array: Any) -> _Decode:
    import zarr
    from zarr.storage import StorePath

    from contractile.storage.formats.zarr.stores import OneChunkStore

    store = OneChunkStore()
    fetched = zarr.Array(zarr.AsyncArray(array.metadata, StorePath(store)))

    def decode(data: Any, piece: Region, out: np.ndarray) -> None:
        store.data = data
        transfers.read(fetched, piece, out, "a chunk")

    return decode

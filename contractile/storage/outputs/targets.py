"""Targets that several hosts can write to at once, each file having one writer."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from contractile.contraction import Region, Shape
from contractile.storage import disk
from contractile.storage.base import Target, extent
from contractile.storage.checks import explained
from contractile.storage.formats.zarr import remote_chunks, transfers
from contractile.storage.formats.zarr.chunk_names import ChunkNames, folders_of
from contractile.storage.formats.zarr.local_chunks import ChunkFiles, chunk_files
from contractile.storage.journal import BlockFile, write_block
from contractile.storage.outputs.layouts import OutputLayout
from contractile.storage.places import Local, Place, Remote, digest
from contractile.storage.raw import RAW_OVERHEAD, RawTarget
from contractile.storage.regions import batches, cut, whole
from contractile.storage.strided import BUFFER_BYTES

_CELL_BYTES = 2**21


def default_cells(shape: Shape, dtype: np.dtype) -> Shape:
    """Choose squarish cells of a few MB, with equal sides on axes of equal length."""
    cells = [1] * len(shape)
    growing = sorted({length for length in shape if length > 1})
    while growing:
        # Among equals the later axes go first, which lengthens the contiguous runs.
        axis = min(
            (axis for axis in range(len(shape)) if shape[axis] in growing),
            key=lambda axis: (cells[axis], -axis),
        )
        length, side = shape[axis], min(2 * cells[axis], shape[axis])
        grown = [side if n == length else c for n, c in zip(shape, cells, strict=True)]
        size = math.prod(cells) * dtype.itemsize
        limit = _CELL_BYTES if 2 * size >= _CELL_BYTES else 2 * _CELL_BYTES
        fits = math.prod(grown) * dtype.itemsize <= limit
        if fits:
            cells = grown
        if not fits or side == length:
            growing.remove(length)
    return tuple(cells)


def zarr_keywords(layout: OutputLayout) -> dict[str, Any]:
    """Return the keywords of ``zarr.create_array`` that a layout states."""
    given = {x: getattr(layout, x) for x in ("chunks", "shards", "compressors")}
    return {key: x for key, x in given.items() if x is not None} | dict(layout.options)


def zarr_metadata(
    shape: Shape,
    dtype: np.dtype,
    cells: Shape,
    compressed: bool,
    attributes: dict[str, Any] | None = None,
    dims: Sequence[str] | None = None,
    layout: OutputLayout | None = None,
) -> bytes:
    """Make the contents of ``zarr.json`` for a new array.

    What the ``layout`` states goes before ``cells`` and ``compressed``.
    """
    import zarr
    from zarr.buffer import default_buffer_prototype
    from zarr.codecs import ZstdCodec

    usual: dict[str, Any] = {
        "chunks": cells,
        "compressors": ZstdCodec(level=1) if compressed else None,
    }
    array = zarr.create_array(
        {},
        shape=shape,
        dtype=dtype,
        **usual | zarr_keywords(layout or OutputLayout()),
        attributes=attributes,
        dimension_names=dims,
        zarr_format=3,
    )
    files = array.metadata.to_buffer_dict(default_buffer_prototype())
    return files["zarr.json"].to_bytes()


@functools.lru_cache(maxsize=16)
def _unlisted_array(folder: Place, metadata: bytes) -> Any:
    """Make an array over chunks whose metadata need not be in the store yet."""
    import zarr
    from zarr.storage import StorePath

    from contractile.storage.formats.zarr.private_names import mark_open

    path = StorePath(transfers.store_at(folder, read_only=False))
    # Else each thread's first write opens the store, and all but one of them fail.
    mark_open(path.store)
    config: Any = {"write_empty_chunks": True}
    return zarr.Array(zarr.AsyncArray(json.loads(metadata), path, config))


def _is_plain(array: Any) -> bool:
    """Tell whether each file holds the bytes of one chunk, and nothing else."""
    if array.compressors or array.filters or array.shards:
        return False
    return array.serializer is None or array.serializer.to_dict()["name"] == "bytes"


def _plain_files(array: Any, folder: Place) -> ChunkFiles | None:
    return chunk_files(array, folder) if _is_plain(array) else None


def writing_overhead(folder: Place, metadata: bytes) -> int:
    """Estimate the memory that writing to a new array takes beside the values."""
    array = _unlisted_array(folder, metadata)
    if (files := _plain_files(array, folder)) is not None:
        return files.overhead
    cells = array.shards or array.chunks
    return transfers.overhead(cells, array.dtype, isinstance(folder, Local))


def require_guard(guard: Place, name: object) -> None:
    if not guard.exists():
        raise FileNotFoundError(
            f"cannot write {name}: {guard} is missing. Either this process does not "
            "see that storage, or another job has taken over the output"
        )


def is_taken_over(guard: Place) -> bool:
    """Tell whether another attempt is writing the output in place of the guard's own.

    A guard that is only missing may belong to an attempt that has finished.
    """
    if guard.exists():
        return False
    names = set(guard.parent.parent.names()) - {guard.parent.path.rpartition("/")[2]}
    return any(name.startswith("attempt-") for name in names)


def flush_chunks(folder: Local, names: ChunkNames, regions: Sequence[Region]) -> None:
    """Flush the regions' chunks that exist. Zarr omits those of fill values."""

    def present(paths: list[str]) -> list[str]:
        return [(folder / x).path for x in paths if (folder / x).exists()]

    with explained(f"write {folder}"):
        files = names.files(regions)
        disk.flush_together(present(files))
        for path in present(folders_of(files)):
            disk.flush(path)


class NewZarrTarget(Target):
    """The chunks of a new array. Writing fails once ``guard`` has been removed."""

    def __init__(self, folder: Place, metadata: bytes, guard: Place) -> None:
        self.folder, self.metadata, self.guard = folder, metadata, guard
        array = _unlisted_array(folder, metadata)
        self.shape, self.dtype = array.shape, array.dtype
        self.cells = array.shards or array.chunks
        self.overhead = writing_overhead(folder, metadata)

    def write(self, region: Region, values: np.ndarray) -> None:
        self.check()
        with explained(f"write {self.folder}"):
            array = _unlisted_array(self.folder, self.metadata)
            folder = self.folder
            if (files := _plain_files(array, folder)) is not None:
                files.write(region, values)
            elif isinstance(folder, Remote) and folder.is_concurrent:
                write = (
                    remote_chunks.write_plain
                    if _is_plain(array)
                    else remote_chunks.write_encoded
                )
                write(array, folder, region, values)
            else:
                transfers.write(array, region, values)
            if not isinstance(self.folder, Local) and is_taken_over(self.guard):
                # The chunks may have landed on those of the job that has taken over.
                # A missing chunk is noticed, and a wrong one is not.
                for cell in cut(region, self.cells):
                    chunk_file(array, self.folder, cell, self.cells).remove()
                self.check()

    def flush(self, regions: Sequence[Region]) -> None:
        if isinstance(self.folder, Local):
            flush_chunks(self.folder, ChunkNames.of(self.metadata), regions)

    def read(self, region: Region, out: np.ndarray) -> None:
        transfers.read(_unlisted_array(self.folder, self.metadata), region, out)

    def check(self) -> None:
        with explained(f"write {self.folder}"):
            require_guard(self.guard, self.folder)

    def survey(self) -> Callable[[Region], bool]:
        """Return a test of whether a region's chunks exist. If not, Zarr reads 0."""
        array, sizes = _unlisted_array(self.folder, self.metadata), self.folder.sizes()
        least = math.prod(self.cells) * self.dtype.itemsize if _is_plain(array) else 1

        def stored(cell: Region) -> bool:
            chunk = chunk_file(array, self.folder, cell, self.cells)
            return sizes.get(chunk.path, 0) >= least

        return lambda region: all(map(stored, cut(region, self.cells)))


def chunk_file(array: Any, folder: Place, cell: Region, cells: Shape) -> Place:
    index = tuple(a // n for (a, _), n in zip(cell, cells, strict=True))
    return folder / array.metadata.encode_chunk_key(index)


class TileTarget(Target):
    """Each region goes into a file of its own, for ``Assembly`` to collect."""

    overhead = RAW_OVERHEAD + 2 * BUFFER_BYTES

    def __init__(self, folder: Local, shape: Shape, dtype: np.dtype) -> None:
        self.folder = folder
        self.shape, self.dtype, self.cells = shape, dtype, (1,) * len(shape)

    def write(self, region: Region, values: np.ndarray) -> None:
        fields = {"region": region, "dtype": values.dtype.str}
        tile = self.folder / digest(region)
        with explained(f"write to {self.folder}"), tile.create() as file:
            write_block(file, fields, values)

    def check(self) -> None:
        require_guard(self.folder, "tiles")

    def survey(self) -> Callable[[Region], bool]:
        """Return a test of whether a region's tile exists, removing damaged tiles."""
        self.folder.make_folder()
        regions = set()
        for name in self.folder.names():
            try:
                regions.add(BlockFile(self.folder / name).region)
            except (FileNotFoundError, ValueError):
                (self.folder / name).remove()
        return regions.__contains__


@dataclass(frozen=True)
class Assembly:
    """Copies staged tiles into one file, a small piece at a time."""

    folder: Local
    target: RawTarget

    def __call__(self) -> None:
        require_guard(self.folder, self.target.place)
        count = BUFFER_BYTES // self.target.dtype.itemsize
        for name in self.folder.names():
            tile = BlockFile(self.folder / name)
            for part in batches(whole(tile.shape), tile.chunks, count):
                values = np.empty(extent(part), tile.dtype)
                tile.read(part, values)
                pairs = zip(part, tile.region, strict=True)
                moved = tuple((a + origin, b + origin) for (a, b), (origin, _) in pairs)
                self.target.write(moved, values)

"""How tasks write into a Zarr array of the user's, and what they note on the way."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from contractile.contraction import Region
from contractile.storage.base import Target
from contractile.storage.checks import explained
from contractile.storage.formats.zarr import transfers
from contractile.storage.formats.zarr.chunk_names import ChunkNames, metadata_file
from contractile.storage.formats.zarr.marks import UNFINISHED_FILE
from contractile.storage.journal import Journal
from contractile.storage.outputs.targets import (
    chunk_file,
    flush_chunks,
    is_taken_over,
    require_guard,
)
from contractile.storage.places import Local, Place
from contractile.storage.regions import cut, within
from contractile.system.access import Access

_EMPTY_CELLS = "empty-cells"
_NO_SUCH_KEYS = (KeyError, ValueError, NotImplementedError)
"""What a store may raise if it has room only for metadata and chunks."""


class UnfinishedMark:
    """The file in an existing array that makes readers refuse it.

    It is empty, unless a task has written after its job was taken over.
    """

    def __init__(self, array: Any) -> None:
        folder = transfers.place_of(array)
        self._file = None if folder is None else folder / UNFINISHED_FILE
        self._key = array.store_path / UNFINISHED_FILE

    def read(self) -> bytes | None:
        from contractile.storage.formats.zarr.private_names import read_key

        if self._file is not None:
            return self._file.read()
        with contextlib.suppress(*_NO_SUCH_KEYS):
            return read_key(self._key)
        return None

    def write(self, text: bytes) -> None:
        if self._file is None:
            self._write_key(text)
        else:
            self._file.write(text)

    def remove(self) -> None:
        if self._file is None:
            self._write_key(None)
        elif self._file.exists():
            self._file.remove()
            self._file.parent.flush()

    def _write_key(self, text: bytes | None) -> None:
        from contractile.storage.formats.zarr.private_names import write_key

        if self._key.store.supports_deletes:
            with contextlib.suppress(*_NO_SUCH_KEYS):
                write_key(self._key, text)


class ExistingZarrTarget(Target):
    """An array of the user's, with whole shards as cells."""

    def __init__(self, array: Any, guard: Place | None) -> None:
        self.array, self.guard = array, guard
        self.location = transfers.location_of(array)
        self.shape, self.cells = array.shape, array.shards or array.chunks
        self.dtype = array.dtype.newbyteorder("=")
        self.overhead = transfers.overhead(
            self.cells, self.dtype, transfers.is_local(array)
        )
        self.mark, self._is_marked = UnfinishedMark(array), False

    def write(self, region: Region, values: np.ndarray) -> None:
        self.check()
        with explained(f"write {self.location}"):
            if not self._is_marked and self.mark.read() is None:
                self.mark.write(b"")
            self._is_marked = True
            self._note_empty_cells(region, values)
            with self._keeping_permissions(region):
                transfers.write(self.array, region, values)
            if self.guard is not None and is_taken_over(self.guard):
                self.mark.write(b"written late")
                self.check()

    def flush(self, regions: Sequence[Region]) -> None:
        folder = transfers.place_of(self.array)
        if isinstance(folder, Local) and (file := metadata_file(folder)):
            flush_chunks(folder, ChunkNames.of(file.read() or b""), regions)

    def check(self) -> None:
        if self.guard is not None:
            with explained(f"write {self.location}"):
                require_guard(self.guard, self.location)

    def survey(self) -> Callable[[Region], bool]:
        """Make a test of whether a written region still has all its chunks."""
        from zarr.storage import FsspecStore, LocalStore

        folder = transfers.place_of(self.array)
        # Any other store may keep its chunks under names of its own.
        is_plain = type(self.array.store) in (FsspecStore, LocalStore)
        if folder is None or self.guard is None or not is_plain:
            return lambda _: True
        sizes = folder.sizes()
        empty = set(Journal(self.guard.parent / _EMPTY_CELLS).finished())

        def stored(cell: Region) -> bool:
            chunk = chunk_file(self.array, folder, cell, self.cells)
            return cell in empty or sizes.get(chunk.path, 0) > 0

        return lambda region: all(map(stored, cut(region, self.cells)))

    @contextlib.contextmanager
    def _keeping_permissions(self, region: Region) -> Iterator[None]:
        """Give the chunks their permissions back, as Zarr writes each as a new file."""
        folder, before = transfers.place_of(self.array), {}
        if isinstance(folder, Local) and (metadata := metadata_file(folder)):
            for cell in cut(region, self.cells):
                chunk = chunk_file(self.array, folder, cell, self.cells)
                before[chunk] = Access.of((chunk if chunk.exists() else metadata).path)
        yield
        for chunk, access in before.items():
            with contextlib.suppress(FileNotFoundError):
                access.give_to(chunk.path)

    def _note_empty_cells(self, region: Region, values: np.ndarray) -> None:
        """Record the cells that Zarr may leave out, which ``survey`` must not miss."""
        if self.guard is None:
            return
        fill = self.array.fill_value
        empty = [
            cell
            for cell in cut(region, self.cells)
            if _is_all(values[within(cell, region)], fill or 0)
        ]
        if empty:
            journal = Journal(self.guard.parent / _EMPTY_CELLS)
            journal.folder.make_folder()
            journal.mark(empty)


def _is_all(values: np.ndarray, fill: Any) -> bool:
    def matches(part: Any) -> bool:
        return bool(np.all(np.isnan(part) if np.isnan(fill) else part == fill))

    return matches(values.flat[:1]) and matches(values)

"""Stores that Zarr reads through: a strict one, and those of a URL and a zip file."""

from __future__ import annotations

import asyncio
import threading
import zipfile
from collections.abc import AsyncIterator
from functools import partial
from typing import Any, NoReturn

from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store

from contractile.storage.checks import explained
from contractile.storage.formats.zarr.local_chunks import OnAbsent, require_whole_blosc
from contractile.storage.formats.zip.archives import Archive
from contractile.storage.places import Local, Remote, Web
from contractile.storage.places.retries import retried
from contractile.storage.raw import filler

_CACHE_LOCK = threading.Lock()
"""fsspec's caches show one thread a file that another is still fetching."""


class ReadingStore(Store):
    """Has only ``get``, so that Zarr finds no other way to the bytes."""

    supports_writes = supports_deletes = supports_listing = False
    local = False
    """Whether it needs no network client."""

    def __init__(self) -> None:
        super().__init__(read_only=True)

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get_partial_values(self, prototype: Any, key_ranges: Any) -> Any:
        return [await self.get(key, prototype, part) for key, part in key_ranges]

    def _unsupported(self, *args: Any) -> NoReturn:
        raise NotImplementedError(f"{type(self).__name__} only reads by key")

    exists = set = delete = list = list_prefix = list_dir = _unsupported  # type: ignore[assignment]


class StrictStore(ReadingStore):
    """Tells failures to fetch a chunk, absent chunks and short chunks apart.

    Zarr takes an empty shard for one left out, and any bytes for those it wanted.
    """

    def __init__(
        self, array: Any, label: str, blosc: bool, on_absent: OnAbsent | None
    ) -> None:
        super().__init__()
        self._array, self._label = array.store_path, label
        self._blosc, self._on_absent = blosc, on_absent

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        get = partial((self._array / key).get, prototype, byte_range)
        with explained(f"read {self._label}"):
            is_ours = isinstance(self._array.store, ReadingStore)  # It retries itself.
            data = await (get() if is_ours else retried(get))
        if data is None:
            if self._on_absent is not None:
                self._on_absent(key)
            return None
        wanted = len(data) or 1
        if isinstance(byte_range, RangeByteRequest):
            wanted = byte_range.end - byte_range.start
        elif byte_range is not None and not isinstance(byte_range, OffsetByteRequest):
            wanted = byte_range.suffix
        if len(data) < wanted:
            raise OSError(f"{key} is truncated")
        if len(data) > wanted:
            raise OSError(f"the server does not give parts of {key} (range requests)")
        if self._blosc:
            require_whole_blosc(data.as_numpy_array())
        return data


class RemoteStore(ReadingStore):
    """Reads from an object store or a web server, or through one of fsspec's caches.

    Zarr's own store would start a second client, whose session nothing closes. It would
    put each key after the query of the URL, and would use the client beneath a cache on
    another event loop than the one that it is tied to.
    """

    supports_listing = True

    def __init__(self, place: Remote) -> None:
        super().__init__()
        self._place = place

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        file, part = self._place / key, _as_slice(byte_range)
        try:
            if file.is_concurrent:
                data = (await asyncio.wrap_future(file.request(part))).body
            else:
                data = await asyncio.to_thread(self._read, file, part)
        except FileNotFoundError:
            return None
        return prototype.buffer.from_bytes(data)

    @staticmethod
    def _read(file: Remote, part: slice) -> bytes:
        if isinstance(file, Web):
            return file.read_part(part)
        with _CACHE_LOCK:
            return file.fs.cat_file(file.path, part.start, part.stop)

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:  # type: ignore[override]
        folder = self._place / prefix if prefix else self._place
        for name in await asyncio.to_thread(folder.names):
            yield name


class OneChunkStore(ReadingStore):
    """Gives the same ``data`` for any key, so that Zarr decodes what is fetched."""

    local = True
    data: Any = b""

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        return prototype.buffer.from_bytes(self.data[_as_slice(byte_range)])


class ArchiveStore(ReadingStore):
    """Zarr's own store for zip files takes no URL, and reads up to each byte range."""

    def __init__(self, archive: Archive) -> None:
        super().__init__()
        self.archive, self.local = archive, isinstance(archive.place, Local)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if (entry := self.archive.entries.get(key)) is None:
            return None
        data = await asyncio.to_thread(self._read, entry, _as_slice(byte_range))
        return prototype.buffer.from_bytes(data)

    def _read(self, entry: zipfile.ZipInfo, part: slice) -> bytes | bytearray:
        archive = self.archive
        if part == slice(None) or entry.compress_type != zipfile.ZIP_STORED:
            with archive.open(entry) as member:
                return member.read()[part]
        wanted = range(entry.file_size)[part]
        data = bytearray(len(wanted))
        with archive.place.open() as file:
            if data:
                start = archive.start(entry, file) + wanted.start
                filler(archive.place, file)(memoryview(data), start)
        return data


def _as_slice(byte_range: Any) -> slice:
    if byte_range is None:
        return slice(None)
    if isinstance(byte_range, RangeByteRequest):
        return slice(byte_range.start, byte_range.end)
    if isinstance(byte_range, OffsetByteRequest):
        return slice(byte_range.offset, None)
    return slice(-byte_range.suffix, None)

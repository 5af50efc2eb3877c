"""Stores that Zarr reads through: a strict one, a web server's and a zip file's."""

from __future__ import annotations

import asyncio
import zipfile
from typing import Any, NoReturn

from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store

from contractile.storage.formats.archives import Archive
from contractile.storage.formats.zarr_chunks import require_whole_blosc
from contractile.storage.places import Local, Web
from contractile.storage.raw import filler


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
    """Zarr takes an empty shard for one left out, and any bytes for those it wanted."""

    def __init__(self, store: Store, blosc: bool) -> None:
        super().__init__()
        self._inner, self._blosc = store, blosc

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        data = await self._inner.get(key, prototype, byte_range)
        if data is None:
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


class WebStore(ReadingStore):
    """Zarr's own store would put each key after the query of the URL."""

    def __init__(self, place: Web) -> None:
        super().__init__()
        self._place = place

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        part, fs = _as_slice(byte_range), self._place.fs
        url = (self._place / key).path
        try:
            data = await asyncio.to_thread(fs.cat_file, url, part.start, part.stop)
        except FileNotFoundError:
            return None
        return prototype.buffer.from_bytes(data)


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

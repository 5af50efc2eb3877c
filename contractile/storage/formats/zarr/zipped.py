"""Zarr arrays in zip files."""

from __future__ import annotations

import functools
import posixpath
import zipfile
from collections.abc import Iterator
from typing import Any

from contractile.storage import checks
from contractile.storage.base import Address, Source
from contractile.storage.checks import explained
from contractile.storage.formats.zarr.metadata import MARKS, Opened, documents, opened
from contractile.storage.formats.zarr.zarr_source import ZarrSource
from contractile.storage.formats.zip.archives import Archive
from contractile.storage.places import Place


def zarr_root(archive: Archive) -> str | None:
    """Find the top of the Zarr hierarchy, if any. ``zip -r`` puts it in a folder."""
    nodes = set(_nodes(archive))
    return posixpath.commonpath(nodes) if nodes else None


def _nodes(archive: Archive) -> Iterator[str]:
    for key in archive.entries:
        folder, _, last = key.rpartition("/")
        if last in MARKS:
            yield folder


def open_zipped_zarr(address: Address, archive: Archive, root: str) -> Source:
    place, name = address.place, (address.name or "").strip("/")
    label = f"{place}:{name}" if name else str(place)
    with explained(f"read {label}"):
        folder = posixpath.join(root, name).rstrip("/")
        if (found := _open_member(archive, folder, label)) is None:
            arrays = [x for x in set(_nodes(archive)) if _documents(archive, x)]
            if arrays == [root]:
                raise checks.needless_name(str(place), name)
            names = (key.removeprefix(root).lstrip("/") for key in arrays)
            raise checks.unnamed(str(place), name, names)
        source = ZippedSource(found, label, archive, folder)
        if address.coordinates is not None:
            source.coordinates = source.read_coordinates()
    return source


class ZippedSource(ZarrSource):
    """An array in a zip archive, whose members are its chunks."""

    place: Place
    has_a_file_per_chunk = False

    def __init__(
        self, found: Opened, label: str, archive: Archive, folder: str
    ) -> None:
        self.portable, self._folder = archive.place.portable, folder
        super().__init__(found, label, archive.place)
        entries = archive.entries.values()
        self.overhead += 2**10 * len(entries)  # The directory stays in memory.
        packed = [x.file_size for x in entries if x.compress_type != zipfile.ZIP_STORED]
        if packed:
            self.read_rate = min(self.read_rate, 2e8)
            if found.array.shards:  # A shard is expanded whole, for any part of it.
                self.overhead += 3 * max(packed)

    def present(self) -> Opened | None:
        return _open_member(self._archive(), self._folder, self.location)

    def read_file(self, name: str) -> bytes | None:
        return _read_member(self._archive(), self._folder, name)

    def sibling(self, name: str) -> Opened | None:
        folder = posixpath.join(posixpath.dirname(self._folder), name)
        return _open_member(self._archive(), folder, f"{self.place}:{name}")

    def locations(self) -> tuple[str, ...]:
        return (str(self.place),)

    def _archive(self) -> Archive:
        return _kept_open(self.place, self.place.history())


@functools.lru_cache(maxsize=8)
def _kept_open(place: Place, state: str) -> Archive:
    """Read the directory, which has an entry for each chunk, once for each state."""
    return Archive.kept_open(place)


def _read_member(archive: Archive, folder: str, name: str) -> bytes | None:
    if (entry := archive.entries.get(posixpath.join(folder, name))) is None:
        return None
    with archive.open(entry) as member:
        return member.read()


def _documents(archive: Archive, folder: str) -> Any:
    return documents(functools.partial(_read_member, archive, folder))


def _open_member(archive: Archive, folder: str, label: str) -> Opened | None:
    from zarr.storage import StorePath

    from contractile.storage.formats.zarr.stores import ArchiveStore

    if (found := _documents(archive, folder)) is None:
        return None
    return opened(found, StorePath(ArchiveStore(archive), folder), label)

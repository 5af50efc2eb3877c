"""Zarr arrays, of format 2 or 3, as sources."""

from __future__ import annotations

import functools
import json
import math
import posixpath
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from contractile.contraction import Region
from contractile.storage import checks
from contractile.storage.base import Coordinate, Source
from contractile.storage.checks import BadFileError, explained
from contractile.storage.coordinates import coordinate
from contractile.storage.formats import zarr_io
from contractile.storage.formats.zarr_chunks import chunk_files
from contractile.storage.formats.zarr_metadata import (
    MARKS,
    Documents,
    Opened,
    documents,
    opened,
)
from contractile.storage.places import Local, Place, Remote, Web
from contractile.storage.raw import REMOTE_RATE, REMOTE_SECONDS
from contractile.storage.regions import whole


def open_zarr(
    place: Place, name: str | None = None, coordinates: bool = False
) -> Source:
    with explained(f"read {place}"):
        if name and is_zarr(inner := place / name.strip("/")):
            place, name = inner, None
        if (found := _open_stored(place)) is None:
            if not is_zarr(place):
                raise BadFileError(
                    f"{place} is not a Zarr array or group: it has no zarr.json, "
                    ".zarray or .zgroup"
                )
            raise _unnamed(place, name)
        if name:
            raise checks.needless_name(str(place), name)
        source = StoredZarrSource(found, place)
        if coordinates:
            source.coordinates = source.read_coordinates()
    return source


def is_zarr(place: Place) -> bool:
    return any((place / mark).exists() for mark in MARKS)


def wrap_zarr(array: Any) -> Source:
    from zarr.storage import FsspecStore, LocalStore

    place = zarr_io.place_of(array)
    # As from da.from_zarr. Our own way of reading a folder needs less memory.
    if isinstance(place, Local) and type(array.store) in (FsspecStore, LocalStore):
        return open_zarr(place)
    return HeldZarrSource(zarr_io.anchored(array), place)


def _unnamed(group: Place, name: str | None) -> BadFileError:
    names = list(_consolidated(group)) if isinstance(group, Web) else []
    names = names or list(_array_names(group))
    if isinstance(group, Web) and not names:
        return BadFileError(
            f"{group} is a group, and its server lists no arrays in it. Name one, as "
            f"in '{group / 'name'}'"
        )
    has_query = isinstance(group, Web) and "?" in group.path
    return checks.unnamed(str(group), name, names, ":" if has_query else "/")


def _array_names(group: Place, prefix: str = "") -> Iterator[str]:
    for name in group.names():
        if name in (*MARKS, ".zattrs", ".zmetadata", "..") or "?" in name:
            continue
        child = group / name
        if _documents(child):
            yield prefix + name
        elif is_zarr(child):
            yield from _array_names(child, f"{prefix}{name}/")


def _consolidated(group: Place) -> Iterator[str]:
    """The arrays that a group's own metadata lists."""
    newer = json.loads((group / "zarr.json").read() or "{}")
    for key, x in (
        (newer.get("consolidated_metadata") or {}).get("metadata", {}).items()
    ):
        if x.get("node_type") == "array":
            yield key
    for key in json.loads((group / ".zmetadata").read() or "{}").get("metadata", ()):
        if key.endswith("/.zarray"):
            yield posixpath.dirname(key)


class ZarrSource(Source):
    """A subclass says how to get at the array's metadata."""

    def __init__(self, found: Opened, location: str, place: Place | None) -> None:
        array, self.location, self.place = found.array, location, place
        self.shape, self.chunks, self.dtype = array.shape, array.chunks, found.dtype
        self.decoding, self.dimensions = found.decoding, found.dimensions
        self.format = array.metadata.zarr_format
        fortran = self.format == 2 and array.metadata.order == "F"
        self.order = tuple(range(array.ndim))[:: -1 if fortran else 1]
        local = zarr_io.is_local(array)
        self.overhead = zarr_io.overhead(self.chunks, self.dtype, local)
        if array.shards:
            # Each request holds a shard's index, and a copy of what it takes.
            entries = math.prod(array.shards) // math.prod(self.chunks)
            self.overhead += self.overhead // 4 + 48 * entries
        self.read_rate = 8e8 if array.compressors else 2e9
        self.request_seconds = 3e-4
        if isinstance(place, Remote):
            self.read_rate, self.request_seconds = REMOTE_RATE, REMOTE_SECONDS

    def __str__(self) -> str:
        return self.location

    @abstractmethod
    def present(self) -> Opened | None:
        """The array with its metadata as it is now, unless it has gone."""

    def sibling(self, name: str) -> Opened | None:
        """Another array of its group."""
        return None

    def read(self, region: Region, out: np.ndarray) -> None:
        found = self._verified()
        with explained(f"read {self}, which may have a truncated or damaged chunk"):
            if found.bfloat16:
                self._read(found.array, region, bits := out.view(np.uint32))
                bits <<= 16
            else:
                self._read(found.array, region, out)
        self._verified()  # Had it gone meanwhile, its chunks would read as absent.

    def _read(self, array: Any, region: Region, out: np.ndarray) -> None:
        zarr_io.read(array, region, out)

    def read_coordinates(self) -> dict[int, Coordinate]:
        coordinates = {}
        for axis, name in enumerate(self.dimensions or ()):
            try:
                found = self.sibling(name)
            except checks.BadDtypeError:
                continue  # Labels that are text are not compared.
            if found and found.array.shape == (self.shape[axis],):
                values = np.empty(found.array.shape, found.array.dtype)
                zarr_io.read(found.array, whole(values.shape), values)
                coordinates[axis] = coordinate(values, found.attributes, str(self))
        return coordinates

    def locations(self) -> tuple[str, ...]:
        return (self.location,)

    def check(self) -> None:
        self._verified()

    def fingerprint(self) -> str | None:
        if self.place is None or isinstance(self.place, Web):
            return None  # Without a listing, nothing tells that a chunk has changed.
        with explained(f"read {self}"):
            return f"{self} {self.place.state()}"

    def _verified(self) -> Opened:
        with explained(f"read {self}"):
            if (found := self.present()) is None:
                raise FileNotFoundError("there is no such Zarr array")
        now = (found.array.shape, found.array.chunks, found.dtype, found.decoding)
        if now != (self.shape, self.chunks, self.dtype, self.decoding):
            raise checks.changed(self.location)
        return found


class StoredZarrSource(ZarrSource):
    """An array whose metadata each read looks at, since lost chunks raise no error."""

    place: Place

    def __init__(self, found: Opened, place: Place) -> None:
        super().__init__(found, str(place), place)
        self.portable = place.portable
        if (files := chunk_files(found.array, place)) is not None:
            self.overhead, self.request_seconds = files.overhead, 6e-5

    def _read(self, array: Any, region: Region, out: np.ndarray) -> None:
        if (files := chunk_files(array, self.place)) is None:
            zarr_io.read(array, region, out)
        else:
            files.read(region, out)

    def present(self) -> Opened | None:
        return _open_stored(self.place, self.format)

    def sibling(self, name: str) -> Opened | None:
        path, mark, query = self.place.path, "", ""
        if isinstance(self.place, Web):
            path, mark, query = path.partition("?")
        group = replace(self.place, path=posixpath.dirname(path) + mark + query)
        return _open_stored(group / name, self.format)


def _documents(place: Place, zarr_format: int | None = None) -> Documents | None:
    return documents(lambda name: (place / name).read(), zarr_format)


def _open_stored(place: Place, zarr_format: int | None = None) -> Opened | None:
    found = _documents(place, zarr_format)
    return None if found is None else _parsed(place, found)


@functools.lru_cache(maxsize=64)
def _parsed(place: Place, found: Documents) -> Opened:
    """Open an array once for each content of its metadata files."""
    from zarr.storage import StorePath

    store = zarr_io.store_at(place, read_only=True)
    return opened(found, StorePath(store), str(place))


class HeldZarrSource(ZarrSource):
    """An array in a store that the user has set up, with its options."""

    def __init__(self, array: Any, place: Place | None) -> None:
        self._path, self.format = array.store_path, array.metadata.zarr_format
        self.location = str(place) if place else zarr_io.location_of(array)
        with explained(f"read {self}"):
            if (found := self.present()) is None:
                raise FileNotFoundError("there is no such Zarr array")
        super().__init__(found, self.location, place)
        self.portable = zarr_io.is_portable(array)

    def present(self) -> Opened | None:
        from contractile.storage.formats.zarr_internals import read_key

        found = documents(lambda name: read_key(self._path / name), self.format)
        return None if found is None else opened(found, self._path, self.location)

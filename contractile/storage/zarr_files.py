"""Zarr arrays, of format 2 or 3, as sources."""

from __future__ import annotations

import functools
from abc import abstractmethod
from typing import Any

import numpy as np

from contractile.contraction import Region
from contractile.storage import checks, zarr_io
from contractile.storage.base import Source
from contractile.storage.checks import BadFileError, explained
from contractile.storage.places import Local, Place, Remote
from contractile.storage.raw import REMOTE_RATE, REMOTE_SECONDS
from contractile.storage.zarr_chunks import chunk_files

_METADATA = {2: (".zarray", ".zattrs"), 3: ("zarr.json",)}


def open_zarr(place: Place, name: str | None = None) -> Source:
    import zarr

    if name and (inner := place / name.strip("/")).exists():
        place, name = inner, None
    with explained(f"read {place}"):
        try:
            node = zarr.open(zarr_io.store_at(place, read_only=True), mode="r")
        except FileNotFoundError:
            raise BadFileError(
                f"{place} is not a Zarr array or group: it has no zarr.json, .zarray "
                "or .zgroup"
            ) from None
        if isinstance(node, zarr.Group):
            members = node.members(max_depth=None)
            arrays = (path for path, item in members if isinstance(item, zarr.Array))
            raise checks.unnamed(str(place), name, arrays, separator="/")
        if name:
            raise checks.needless_name(str(place), name)
        return StoredZarrSource(node, place)


def wrap_zarr(array: Any) -> Source:
    from zarr.storage import FsspecStore, LocalStore

    place = zarr_io.place_of(array)
    if isinstance(place, Local) and type(array.store) is FsspecStore:
        return open_zarr(place)  # as from da.from_zarr; our own store needs less memory
    if place is not None and type(array.store) is LocalStore:
        return StoredZarrSource(array, place)
    return HeldZarrSource(array, place)


def _check(array: Any, name: str) -> np.dtype:
    dtype = checks.numeric(array.dtype, name)
    attributes = dict(array.attrs)
    # In format 2, xarray keeps _FillValue where Zarr keeps its own fill value.
    by_xarray = array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attributes
    if by_xarray and array.metadata.fill_value is not None:
        attributes.setdefault("_FillValue", array.metadata.fill_value)
    checks.refuse_packed(attributes, name)
    return dtype


class _ZarrSource(Source):
    def __init__(self, array: Any, place: Place | None) -> None:
        self.place = place
        self.location = str(place) if place else zarr_io.location_of(array)
        self.shape, self.chunks = array.shape, array.chunks
        self.dtype = _check(array, self.location)
        self.format = array.metadata.zarr_format
        fortran = self.format == 2 and array.order == "F"
        self.order = tuple(range(array.ndim))[:: -1 if fortran else 1]
        local = zarr_io.is_local(array)
        self.overhead = zarr_io.overhead(self.chunks, self.dtype, local)
        if array.shards:
            # Each request holds a shard's index, and a copy of what it takes.
            entries = np.prod(array.shards) // np.prod(self.chunks)
            self.overhead += self.overhead // 4 + 48 * int(entries)
        self.read_rate = 8e8 if array.compressors else 2e9
        self.request_seconds = 3e-4
        if isinstance(place, Remote):
            self.read_rate, self.request_seconds = REMOTE_RATE, REMOTE_SECONDS

    def __str__(self) -> str:
        return self.location

    @abstractmethod
    def present(self) -> Any:
        """The array, with its metadata as it is now."""

    def read(self, region: Region, out: np.ndarray) -> None:
        array = self._verified()
        with explained(f"read {self}, which may have a truncated or damaged chunk"):
            self._read(array, region, out)
        self._verified()  # Had it gone meanwhile, its chunks would read as absent.

    def _read(self, array: Any, region: Region, out: np.ndarray) -> None:
        zarr_io.read(array, region, out)

    def locations(self) -> tuple[str, ...]:
        return (self.location,)

    def check(self) -> None:
        self._verified()

    def fingerprint(self) -> str | None:
        if self.place is None:
            return None
        with explained(f"read {self}"):
            return f"{self} {self.place.state()}"

    def _verified(self) -> Any:
        with explained(f"read {self}"):
            array = self.present()
        now = (array.shape, array.chunks, _check(array, self.location))
        if now != (self.shape, self.chunks, self.dtype):
            raise checks.changed(self.location)
        return array


class StoredZarrSource(_ZarrSource):
    """An array whose metadata each read looks at, since lost chunks raise no error."""

    place: Place

    def __init__(self, array: Any, place: Place) -> None:
        super().__init__(array, place)
        self.portable = place.portable
        if (files := chunk_files(array, place)) is not None:
            self.overhead, self.request_seconds = files.overhead, 6e-5

    def _read(self, array: Any, region: Region, out: np.ndarray) -> None:
        if (files := chunk_files(array, self.place)) is None:
            zarr_io.read(array, region, out)
        else:
            files.read(region, out)

    def present(self) -> Any:
        metadata = tuple((self.place / name).read() for name in _METADATA[self.format])
        if metadata[0] is None:
            raise FileNotFoundError("there is no such Zarr array")
        return _open_array(self.place, self.format, metadata)


@functools.lru_cache(maxsize=64)
def _open_array(place: Place, zarr_format: Any, metadata: object) -> Any:
    """Open an array once for each content of its ``metadata`` files."""
    import zarr

    store = zarr_io.store_at(place, read_only=True)
    return zarr.open_array(store, mode="r", zarr_format=zarr_format)


class HeldZarrSource(_ZarrSource):
    """An array in a store that the user has set up, with its options."""

    def __init__(self, array: Any, place: Place | None) -> None:
        super().__init__(array, place)
        self.array = array
        self.portable = zarr_io.is_portable(array)

    def present(self) -> Any:
        import zarr

        if isinstance(self.place, Local) and not self.place.exists():
            raise FileNotFoundError("there is no such Zarr array")
        return zarr.Array.open(self.array.store_path)

"""Zarr arrays, of format 2 or 3, as sources."""

from __future__ import annotations

import contextlib
import functools
import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from contractile.contraction import Region
from contractile.storage import checks
from contractile.storage.base import (
    CONCURRENT_RATE,
    REMOTE_OVERHEAD,
    REMOTE_RATE,
    REMOTE_SECONDS,
    Coordinate,
    Source,
)
from contractile.storage.checks import BadFileError, explained
from contractile.storage.coordinates import coordinate, text_coordinate
from contractile.storage.decoding import Decoding, text
from contractile.storage.formats.zarr import marks, remote_chunks, transfers
from contractile.storage.formats.zarr.chunk_sizes import sampled_share
from contractile.storage.formats.zarr.local_chunks import chunk_files
from contractile.storage.formats.zarr.metadata import (
    Documents,
    Opened,
    documents,
    opened,
    optional,
)
from contractile.storage.places import Local, Place, Remote, Web, memo
from contractile.storage.places.answers import WHOLE
from contractile.storage.regions import whole

_SHARD_ENTRY_BYTES = 1536
_REFUSED_CHUNK = (
    "A store that may not be listed answers so for an absent chunk too. If this array "
    "leaves out chunks, reading it needs the right to list"
)


def require_existing(found: Opened | None) -> Opened:
    if found is None:
        raise FileNotFoundError("there is no such Zarr array")
    return found


class ZarrSource(Source):
    """A Zarr array. A subclass says how to get at the array's metadata.

    ``config`` is that of an array which the user has opened, and None for a path.
    """

    has_a_file_per_chunk = True

    def __init__(
        self, found: Opened, location: str, place: Place | None, config: Any = None
    ) -> None:
        array, self.location, self.place = found.array, location, place
        self.is_opaque = place is None
        checks.numeric(found.dtype, location)
        self._is_from_path = config is None
        # Refusing an open array here would only leave it to Dask or xarray to read.
        self._was_unfinished = (
            optional(self.read_file)(marks.UNFINISHED_FILE) is not None
        )
        if self._was_unfinished and self._is_from_path:
            self._require_finished()
        self._is_our_output = marks.stores_every_chunk(
            optional(self.read_file), found.fields
        )
        self._may_lack_chunks = _reads_missing_chunks(config)
        self.shape, self.chunks, self.dtype = array.shape, array.chunks, found.dtype
        self.decoding, self.dimensions = self._decoding_of(found), found.dimensions
        self.units = text(found.attributes.get("units"))
        self.format = array.metadata.zarr_format
        fortran = self.format == 2 and array.metadata.order == "F"
        self.order = tuple(range(array.ndim))[:: -1 if fortran else 1]
        local = transfers.is_local(array)
        self.overhead = transfers.overhead(self.chunks, self.dtype, local)
        if array.shards:
            # Each request holds a shard's index, and a copy of what it takes.
            entries = math.prod(array.shards) // math.prod(self.chunks)
            self.overhead += self.overhead // 4 + 48 * entries
        self.read_rate = 8e8 if array.compressors else 2e9
        self.request_seconds = 3e-4
        if isinstance(place, Remote):  # The overhead counts its requests already.
            self.read_rate, self.request_seconds = REMOTE_RATE, REMOTE_SECONDS

    def __str__(self) -> str:
        return self.location

    @abstractmethod
    def present(self) -> Opened | None:
        """Open the array with its metadata as it is now, unless it has gone."""

    @abstractmethod
    def read_file(self, name: str) -> bytes | None:
        """Read a small file in the array's folder, or return None if there is none."""

    def sibling(self, name: str) -> Opened | None:
        """Open another array of its group, if there is one."""
        return None

    def read(self, region: Region, out: np.ndarray) -> None:
        found = self._verified()
        if self._was_unfinished:
            self._require_finished()
        self._read_as(found, region, out)
        self._verified()  # Had it gone meanwhile, its chunks would read as absent.

    def _read_as(self, found: Opened, region: Region, out: np.ndarray) -> None:
        with self._explaining_chunks():
            if found.bfloat16:
                self._read(found.array, region, bits := out.view(np.uint32))
                bits <<= 16
            else:
                self._read(found.array, region, out)

    def _read(self, array: Any, region: Region, out: np.ndarray) -> None:
        transfers.read(array, region, out, self.location, self._on_absent)

    @contextlib.contextmanager
    def _explaining_chunks(self) -> Iterator[None]:
        """Blame the chunk for a codec's error, but not for a failure to fetch it."""
        try:
            yield
        except Exception as error:
            action = f"read {self}"
            if isinstance(error, OSError):
                if isinstance(error, PermissionError) and isinstance(
                    self.place, Remote
                ):
                    raise PermissionError(f"{error}. {_REFUSED_CHUNK}") from None
                if (error.strerror or str(error)).startswith("cannot "):
                    raise
            if getattr(error, "errno", None) is None:
                action += ", which may have a truncated or damaged chunk"
            with explained(action):
                raise

    def _on_absent(self, key: str) -> None:
        """Raise unless the absent chunk may be read as the fill value."""
        original = self.place.original if isinstance(self.place, Remote) else None
        # A cache reports any failure on the web as absence, but ``exists`` raises.
        if isinstance(original, Web) and (original / key).exists():
            raise OSError(f"cannot read {self}: the request for its chunk {key} failed")
        if self._is_our_output:
            raise marks.lost_chunk(self.location, key)
        if not self._may_lack_chunks:
            raise OSError(
                f"cannot read {self}: its chunk {key} is missing, and Zarr's setting "
                "read_missing_chunks is False"
            )

    def read_coordinates(self) -> dict[int, Coordinate]:
        coordinates = {}
        for axis, name in enumerate(self.dimensions or ()):
            try:
                found = self.sibling(name)
            except PermissionError:
                continue  # A store that may not be listed says so of an absent array.
            if found is None or found.array.shape != (self.shape[axis],):
                continue
            if found.dtype.kind in "OSUT":
                coordinates[axis] = text_coordinate(found.array[...])
            elif found.dtype.kind in "biufc":
                values = np.empty(found.array.shape, found.array.dtype)
                label = f"the coordinate {name} of {self}"
                transfers.read(found.array, whole(values.shape), values, label)
                coordinates[axis] = coordinate(values, found.attributes, str(self))
        return coordinates

    def locations(self) -> tuple[str, ...]:
        return (self.location,)

    def check(self) -> None:
        self._verified()
        self._require_finished()

    def _require_finished(self) -> None:
        with explained(f"read {self}"):
            marks.require_finished(optional(self.read_file), self.location)

    def fingerprint(self) -> str | None:
        if self.has_a_file_per_chunk and self.place and self.place.is_on_the_web:
            return None  # Without a listing, nothing tells that a chunk has changed.
        return super().fingerprint()

    def _verified(self) -> Opened:
        with explained(f"read {self}"):
            found = require_existing(self.present())
        array = found.array
        now = (array.shape, array.chunks, found.dtype, self._decoding_of(found))
        if now != (self.shape, self.chunks, self.dtype, self.decoding):
            raise checks.changed(self.location)
        return found

    def _decoding_of(self, found: Opened) -> Decoding | None:
        """Find the decoding. An open array's zeros stay zeros, as Zarr gives them."""
        return found.path_decoding if self._is_from_path else found.decoding


def _reads_missing_chunks(config: Any) -> bool:
    """Look up a setting that Zarr has only in its later versions."""
    import zarr

    if config is None:
        return bool(zarr.config.get("array.read_missing_chunks", True))
    return bool(getattr(config, "read_missing_chunks", True))


class StoredZarrSource(ZarrSource):
    """An array whose metadata each read looks at, since lost chunks raise no error."""

    place: Place

    def __init__(self, found: Opened, place: Place, config: Any = None) -> None:
        super().__init__(found, str(place), place, config)
        self.portable = place.portable
        if (files := chunk_files(found.array, place)) is not None:
            self.overhead, self.request_seconds = files.overhead, 6e-5

    def _read(self, array: Any, region: Region, out: np.ndarray) -> None:
        if (files := chunk_files(array, self.place)) is None:
            super()._read(array, region, out)
        else:
            files.read(region, out, self._on_absent)

    def advise(self, region: Region) -> None:
        if isinstance(self.place, Local):
            with contextlib.suppress(OSError, BadFileError):
                if files := chunk_files(self._verified().array, self.place):
                    files.advise(region)

    def read_file(self, name: str) -> bytes | None:
        return (self.place / name).read()

    def present(self) -> Opened | None:
        return open_stored(self.place, self.format)

    def sibling(self, name: str) -> Opened | None:
        return open_stored(self.place.parent / name, self.format)


class RemoteZarrSource(StoredZarrSource):
    """An array on a store that takes many requests at once.

    A read asks for the metadata beside its chunks, and so waits no longer for it.
    """

    place: Remote
    is_concurrent = reads_check = True

    def __init__(self, found: Opened, place: Place) -> None:
        super().__init__(found, place)
        self._documents, array = found.documents, found.array
        self.overhead = transfers.overhead(self.chunks, self.dtype, local=True)
        self.overhead += REMOTE_OVERHEAD
        self.read_rate = CONCURRENT_RATE
        if array.shards:  # The indexes in flight, and the ranges that one gives.
            entries = math.prod(array.shards) // math.prod(self.chunks)
            self.overhead += _SHARD_ENTRY_BYTES * entries

    def read(self, region: Region, out: np.ndarray) -> None:
        held = self._documents
        with memo.remembering():
            self._expect_documents()
            try:
                self._read_as(_parsed(self.place, held), region, out)
            except (OSError, BadFileError):
                self.check()
                if self._documents == held:
                    raise
            else:
                self.check()
        if self._documents != held:  # It may have been rewritten with other codecs.
            self._read_as(_parsed(self.place, self._documents), region, out)

    def _read(self, array: Any, region: Region, out: np.ndarray) -> None:
        if not remote_chunks.can_read(array):
            raise checks.changed(self.location)
        absent = []

        def on_absent(key: str) -> None:
            self._on_absent(key)
            absent.append(key)

        remote_chunks.ChunkReader(array, self.place, region, out).read(on_absent)
        if absent:  # The whole array may have gone since its metadata was asked for.
            with memo.afresh():
                self._verified()

    def stored_share(self) -> float:
        array = _parsed(self.place, self._documents).array
        return sampled_share(array, self.place) if array.compressors else 1.0

    def expect(self, region: Region) -> None:
        self._expect_documents()
        array = _parsed(self.place, self._documents).array
        remote_chunks.expect(array, self.place, region)

    def check(self) -> None:
        with memo.remembering():
            self._expect_documents()
            super().check()
            self._documents = self._verified().documents

    def _expect_documents(self) -> None:
        names = ["zarr.json"] if self.format == 3 else [".zarray", ".zattrs"]
        for name in (*names, marks.UNFINISHED_FILE):
            memo.expect(self.place / name, WHOLE)


def stored_documents(place: Place, zarr_format: int | None = None) -> Documents | None:
    return documents(lambda name: (place / name).read(), zarr_format)


def open_stored(place: Place, zarr_format: int | None = None) -> Opened | None:
    found = stored_documents(place, zarr_format)
    return None if found is None else _parsed(place, found)


@functools.lru_cache(maxsize=64)
def _parsed(place: Place, found: Documents) -> Opened:
    """Open an array once for each content of its metadata files."""
    from zarr.storage import StorePath

    store = transfers.store_at(place, read_only=True)
    return opened(found, StorePath(store), str(place))


class HeldZarrSource(ZarrSource):
    """An array in a store that the user has set up, with its options."""

    def __init__(self, array: Any, place: Place | None) -> None:
        self._path, self.format = array.store_path, array.metadata.zarr_format
        self.location = str(place) if place else transfers.location_of(array)
        with explained(f"read {self}"):
            found = require_existing(self.present())
            super().__init__(found, self.location, place, array.async_array.config)
        self.portable = transfers.is_portable(array)

    def read_file(self, name: str) -> bytes | None:
        from contractile.storage.formats.zarr.private_names import read_key

        with explained(f"read {self}"):
            return read_key(self._path / name)

    def present(self) -> Opened | None:
        found = documents(self.read_file, self.format)
        return None if found is None else opened(found, self._path, self.location)

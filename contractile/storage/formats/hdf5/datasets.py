"""Datasets in HDF5 files, and so variables in NetCDF-4 files."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO, cast

import numpy as np

from contractile.contraction import Region, Shape
from contractile.storage import checks
from contractile.storage.base import Address, slices
from contractile.storage.checks import BadFileError, explained
from contractile.storage.decoding import Decoding, decoding_of
from contractile.storage.formats.hdf5 import links
from contractile.storage.formats.hdf5.library_source import BATCH_BYTES, LibrarySource
from contractile.storage.formats.hdf5.objects import Node, library
from contractile.storage.formats.hdf5.remote_chunks import ChunkIndex, chunk_index
from contractile.storage.formats.netcdf import netcdf4 as netcdf
from contractile.storage.formats.sparse import groups
from contractile.storage.formats.sparse.in_parts import PARTS
from contractile.storage.places import Local, Remote
from contractile.storage.places.remote_file import RemoteFile
from contractile.storage.raw import (
    Found,
    RawSource,
)
from contractile.storage.regions import intersect, whole, within
from contractile.storage.strided import Strides


@dataclass(frozen=True)
class _Header:
    """What is known of a dataset. If an equal one replaces it, the plan still holds."""

    shape: Shape
    dtype: np.dtype
    decoding: Decoding | None
    dimensions: tuple[str, ...] | None = field(compare=False)
    padding: Any = field(compare=False)
    """The number beyond the dataset's own end, if ``shape`` reaches there."""


def _open_file(address: Address, stream: BinaryIO) -> Any:
    """Open an ``h5py.File``. If it is not local, h5py reads it through ``stream``."""
    return library().File(open_handle(address, stream))


def open_handle(address: Address, stream: BinaryIO | None) -> Any:
    """Open the file, and return HDF5's identifier of it."""
    h5py, place = library(), address.place
    try:
        if not isinstance(place, Local):
            return h5py.File(stream, "r", rdcc_nbytes=BATCH_BYTES).id
        # HDF5 looks for other files beside the name that it was given.
        link = address.link or place.path
        same = link == place.path or os.path.realpath(link) == place.path
        path = os.fsencode(link if same else place.path)
        return h5py.h5f.open(path, h5py.h5f.ACC_RDONLY, _access())
    except OSError as error:
        if error.errno is not None:
            raise
        raise BadFileError(
            f"{place} is truncated or is not an HDF5 or NetCDF-4 file: {error}"
        ) from None


@functools.cache
def _access() -> Any:
    """Make access properties with a small cache, as a read takes each chunk once."""
    h5p = library().h5p
    access = h5p.create(h5p.FILE_ACCESS)
    unused, slots, _, policy = access.get_cache()
    access.set_cache(unused, slots, BATCH_BYTES, policy)
    return access


@contextlib.contextmanager
def reading(address: Address) -> Iterator[Any]:
    """Give the open ``h5py.File``, and explain any failure while it is open."""
    with (
        explained(f"read {address}"),
        address.place.open() as stream,
        _open_file(address, stream) as file,
    ):
        yield file


@contextlib.contextmanager
def open_dataset(address: Address) -> Iterator[Any]:
    with reading(address) as file:
        yield find_dataset(file.id, address).dataset


def find_dataset(identifier: Any, address: Address) -> Node:
    name = address.name or "/"
    remote = not isinstance(address.place, Local)
    if not remote and (node := _array_at(identifier, name)) is not None:
        return node
    file = library().File(identifier)
    if remote and (link := links.external_link(file, name)):
        raise links.not_followed(str(address), link.filename)
    group, slash, last = name.rstrip("/").rpartition("/")
    for candidate in (name, f"{group}{slash}{netcdf.RENAMED}{last}"):
        if (node := _array_at(identifier, candidate)) is not None:
            return node
    if file.get(name) is None and (link := links.external_link(file, name)):
        raise BadFileError(
            f"{address} is a link to {link.filename}:{link.path}, which is missing"
        )
    raise checks.unnamed(str(address.place), address.name, _array_names(file, remote))


def _array_at(file: Any, name: str) -> Node | None:
    h5py = library()
    try:
        item = h5py.h5o.open(file, name.encode(errors="surrogateescape"))
    except KeyError:
        return None
    if not isinstance(item, h5py.h5d.DatasetID):
        return None
    return None if netcdf.is_only_a_dimension(node := Node(item)) else node


def _array_names(file: Any, remote: bool) -> Iterator[str]:
    """Yield the name of each array, and of each link that cannot be followed."""
    for name, is_lost in links.leaves(file, remote):
        group, _, last = name.rpartition("/")
        if group and last in PARTS and groups.is_matrix(file[group].attrs, file[group]):
            yield from [group] if last == PARTS[0] else []
        elif is_lost or _array_at(file.id, name) is not None:
            yield name.replace(netcdf.RENAMED, "")


def describe_dataset(
    node: Node, label: str, suffix: str
) -> tuple[_Header, netcdf.Scales]:
    """Read a dataset's header, and find the dimension scale of each axis."""
    if (shape := node.shape) is None:
        raise BadFileError(f"{label} has a null dataspace: it holds no array")
    try:
        stored: Any = node.types.dtype
    except (TypeError, ValueError) as error:
        raise checks.not_numbers(label, f"a type that NumPy lacks ({error})") from None
    inner: Shape = ()
    while stored.subdtype:  # Each element is an array, whose axes come last.
        stored, inner = stored.subdtype[0], (*inner, *stored.subdtype[1])
    dtype = checks.numeric(stored, label)
    attributes = node.some_attributes(netcdf.OF_DECODING)
    scales = netcdf.scales_of(node)
    is_netcdf = netcdf.is_netcdf(node, scales, suffix)
    full = netcdf.full_shape(node, scales) if is_netcdf else shape
    header = _Header(
        (*full, *inner),
        dtype,
        decoding_of(attributes, dtype, label, is_netcdf),
        None if inner else netcdf.dimension_names(scales),
        None if full == shape else netcdf.padding(attributes, dtype),
    )
    return header, scales


def other_files_of(file: Any, node: Node, address: Address) -> list[str] | None:
    """List the other files that hold values. None means neither linked nor virtual."""
    others = links.other_files(node, str(address))
    if node.id.fileno != file.fileno:
        others.append(os.path.realpath(node.dataset.file.filename))
    is_virtual = node.properties.get_layout() == library().h5d.VIRTUAL
    return list(dict.fromkeys(others)) if others or is_virtual else None


def remote_index_of(node: Node, header: _Header, stream: Any) -> ChunkIndex | None:
    """Read the index of a remote dataset whose chunks can be read without HDF5."""
    if not isinstance(stream, RemoteFile) or header.shape != node.shape:
        return None
    return chunk_index(node, stream)


def plain_layout_of(file: Any, node: Node, header: _Header) -> Strides | None:
    """Return the layout, if this very file holds the dataset just as NumPy would."""
    h5py, identifier = library(), node.id
    if (offset := identifier.get_offset()) is None or header.shape != node.shape:
        return None
    properties = node.properties
    plain = (
        node.types.verbatim
        and properties.get_layout() == h5py.h5d.CONTIGUOUS
        and not properties.get_external_count()
        and identifier.fileno == file.fileno
        and not file.get_intent() & h5py.h5f.ACC_RDWR
        and identifier.get_storage_size()
        == math.prod(node.shape) * header.dtype.itemsize
        > 0
    )
    return Strides.dense(offset, header.shape, node.types.dtype) if plain else None


class ContiguousSource(RawSource):
    """A dataset that is read without h5py, which lets one thread work at a time."""

    def __init__(self, header: _Header, address: Address, found: Found) -> None:
        super().__init__(address.place, address.name, found)
        self._header, self._address = header, address
        self.decoding, self.dimensions = header.decoding, header.dimensions

    def locate(self, file: BinaryIO) -> Strides:
        address = self._address
        with _open_file(address, file) as opened:
            node = find_dataset(opened.id, address)
            header, _ = describe_dataset(node, str(self), address.suffix)
            layout = plain_layout_of(opened.id, node, header)
        if layout is None or header != self._header:
            raise checks.changed(str(self))
        return layout


class _DatasetSource(LibrarySource):
    def __init__(self, node: Node, header: _Header, label: str, suffix: str) -> None:
        super().__init__(label, header.shape, header.dtype)
        self._header, self._suffix = header, suffix
        self.decoding, self.dimensions = header.decoding, header.dimensions
        properties, rank, chunks = node.properties, len(node.shape), None
        if properties.get_layout() == library().h5d.CHUNKED:
            chunks = properties.get_chunk()
        if inner := header.shape[rank:]:
            chunks = (*(chunks or (1,) * rank), *inner)
        self.stored_in(chunks, properties.get_nfilters() > 0)

    def _copy(self, dataset: Any, region: Region, out: np.ndarray) -> None:
        header, rank = self._verify(dataset, region), dataset.ndim
        written: Region | None = region
        if header.padding is not None:
            out[...] = header.padding
            written = intersect(region, whole((*dataset.shape, *self.shape[rank:])))
        for part in self.parts(written) if written is not None else ():
            values: Any = np.asarray(dataset[slices(part[:rank])])
            out[within(part, region)] = values[(..., *slices(part[rank:]))]

    def _verify(self, dataset: Any, region: Region | None = None) -> _Header:
        header, _ = describe_dataset(node := Node(dataset.id), self.label, self._suffix)
        if header != self._header:
            raise checks.changed(self.label)
        links.other_files(node, self.label, region)
        return header


class DatasetSource(_DatasetSource):
    """A dataset whose file each read opens for itself."""

    def __init__(
        self, node: Node, header: _Header, address: Address, others: list[str] | None
    ) -> None:
        self._address, self._others = address, others
        self.place, self.portable = address.place, address.place.portable
        super().__init__(node, header, str(address), address.suffix)

    def read(self, region: Region, out: np.ndarray) -> None:
        with open_dataset(self._address) as dataset:
            self._copy(dataset, region, out)

    def locations(self) -> tuple[str, ...]:
        return (str(self._address.place), *(self._others or ()))

    def check(self) -> None:
        with open_dataset(self._address) as dataset:
            self._verify(dataset)

    def fingerprint(self) -> str | None:
        return super().fingerprint() if self._others is None else None


class IndexedSource(DatasetSource):
    """A remote dataset whose chunks are fetched many at a time, by a kept index."""

    place: Remote
    is_concurrent = True

    def __init__(
        self, node: Node, header: _Header, address: Address, index: ChunkIndex
    ) -> None:
        super().__init__(node, header, address, None)
        self._index = index

    def read(self, region: Region, out: np.ndarray) -> None:
        with explained(f"read {self}"):
            self._index.read(self.place, region, out)

    def expect(self, region: Region) -> None:
        self._index.expect(self.place, region)

    def check(self) -> None:
        """Read the index again, unless the file is known to be the same."""
        with explained(f"read {self}"), self.place.open() as stream:
            version = self._index.version
            if version.etag and cast(RemoteFile, stream).version == version:
                return
            with _open_file(self._address, stream) as file:
                node = find_dataset(file.id, self._address)
                index = remote_index_of(node, self._verify(node.dataset), stream)
        if index is None or index.chunks != self.chunks:
            raise checks.changed(self.label)
        self._index = index


class HeldDatasetSource(_DatasetSource):
    """A dataset that only its open handle gives, as in a file open for writing."""

    portable = False

    def __init__(self, dataset: Any, suffix: str) -> None:
        label = f"{dataset.file.filename}:{dataset.name}"
        header, _ = describe_dataset(node := Node(dataset.id), label, suffix)
        links.other_files(node, label)
        super().__init__(node, header, label, suffix)
        self.dataset = dataset

    def read(self, region: Region, out: np.ndarray) -> None:
        self._require_open()
        with explained(f"read {self}"):
            self._copy(self.dataset, region, out)

    def check(self) -> None:
        self._require_open()
        self._verify(self.dataset)

    def _require_open(self) -> None:
        if not self.dataset.id.valid:
            raise ValueError(f"{self} was closed before the result was computed")

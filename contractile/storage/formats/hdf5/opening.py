"""Recognises an HDF5 file, and chooses the source for a dataset or a sparse matrix."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any, BinaryIO

from contractile.extras import require
from contractile.storage.base import Address, Source
from contractile.storage.checks import explained
from contractile.storage.decoding import text
from contractile.storage.formats.file_format import (
    Format,
    Probe,
    Wrapper,
)
from contractile.storage.formats.hdf5 import links
from contractile.storage.formats.hdf5.chunked_vectors import (
    ChunkedVector,
    is_chunked_vector,
)
from contractile.storage.formats.hdf5.datasets import (
    ContiguousSource,
    DatasetSource,
    HeldDatasetSource,
    IndexedSource,
    describe_dataset,
    find_dataset,
    open_dataset,
    open_handle,
    other_files_of,
    plain_layout_of,
    remote_index_of,
)
from contractile.storage.formats.hdf5.objects import library
from contractile.storage.formats.netcdf import netcdf4 as netcdf
from contractile.storage.formats.sparse import groups
from contractile.storage.places import Local
from contractile.storage.raw import (
    Found,
    Stamp,
    settled_stamp,
)

_EXTRAS = {".nc": "netcdf", ".nc4": "netcdf", ".h5ad": "anndata"}


_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def open_hdf5(address: Address) -> Source:
    place = address.place
    require("h5py", _EXTRAS.get(address.suffix, "hdf5"))
    local = isinstance(place, Local)
    with (
        explained(f"read {place}"),
        contextlib.nullcontext() if local else place.open() as stream,
    ):
        stamp = settled_stamp(place, stream)
        file = open_handle(address, stream)
        try:
            source = _source(file, address, stamp, stream)
        except BaseException:
            library().File(file).close()
            raise
        # Closing looks for the objects that are still open, and none is: a local file
        # closes sooner as its last reference goes.
        if not local:
            library().File(file).close()
    return source


def _source(
    file: Any, address: Address, stamp: Stamp, stream: BinaryIO | None
) -> Source:
    if (group := _matrix_at(file, address)) is not None:
        return _matrix(file, group, address, stamp, stream)
    node = find_dataset(file, address)
    header, scales = describe_dataset(node, str(address), address.suffix)
    kept = Address(address.place, address.name, address.link, address.suffix)
    source: Source
    if (layout := plain_layout_of(file, node, header)) is None:
        others = other_files_of(file, node, address)
        if (index := remote_index_of(node, header, stream)) is None:
            source = DatasetSource(node, header, kept, others)
        else:
            source = IndexedSource(node, header, kept, index)
    else:
        source = ContiguousSource(header, kept, Found(stamp, layout))
    if (expected := address.coordinates) is not None:
        source.coordinates = netcdf.coordinates_of(scales, str(address.place), expected)
        source.units = text(node.attribute(b"units"))
    return source


def _matrix_at(file: Any, address: Address) -> Any:
    """Return the ``h5py.Group`` that the address names, if it is a sparse matrix."""
    h5py, name = library(), address.name or "/"
    if not isinstance(address.place, Local) and links.external_link(
        h5py.File(file), name
    ):
        return None
    try:
        item = h5py.h5o.open(file, name.encode(errors="surrogateescape"))
    except KeyError:
        return None
    if not isinstance(item, h5py.h5g.GroupID):
        return None
    return group if groups.is_matrix((group := h5py.Group(item)).attrs, group) else None


def _matrix(
    file: Any, group: Any, address: Address, stamp: Stamp, stream: BinaryIO | None
) -> Source:
    def member(name: str) -> Source:
        path = f"{address.name or ''}/{name}"
        inner = Address(address.place, path, address.link, address.suffix)
        source, node = _source(file, inner, stamp, stream), find_dataset(file, inner)
        is_here = isinstance(inner.place, Local) and len(source.locations()) == 1
        if not (is_here and is_chunked_vector(node)):
            return source
        return ChunkedVector(source, functools.partial(open_dataset, inner), node)

    return groups.open_matrix(str(address), address.place, group.attrs, group, member)


def wrap_group(group: Any) -> Source | None:
    """Return the source of an ``h5py.Group`` that is a sparse matrix."""
    if not group.id.valid:
        raise ValueError("the file of this h5py group is closed")
    if not groups.is_matrix(group.attrs, group):
        return None
    if (address := _address_of(group, None)) is not None:
        return open_hdf5(address)
    label = f"{group.file.filename}:{group.name}"
    return groups.open_matrix(
        label, None, group.attrs, group, lambda name: wrap_dataset(group[name])
    )


def wrap_dataset(dataset: Any, suffix: str | None = None) -> Source:
    if not dataset.id.valid:
        raise ValueError("the file of this h5py dataset is closed")
    if (address := _address_of(dataset, suffix)) is not None:
        return open_hdf5(address)
    return HeldDatasetSource(dataset, suffix or _suffix_of(dataset))


def _address_of(item: Any, suffix: str | None) -> Address | None:
    """Return where an open dataset or group lies, if any process can open it there."""
    file = item.file
    if item.name and file.mode == "r" and file.driver == "sec2":
        place = Local(os.path.realpath(file.filename))
        opened = os.fstat(file.id.get_vfd_handle())
        if place.exists() and os.path.samestat(opened, os.stat(place.path)):
            link = os.path.join(os.getcwd(), file.filename)
            return Address(place, item.name, link, suffix or _suffix_of(item))
    return None


def _suffix_of(item: Any) -> str:
    return str(os.path.splitext(item.file.filename)[1].lower())


def _recognises(probe: Probe) -> bool:
    """Look for the signature at the start, at 512 bytes, and at each double of that."""
    if probe.head.startswith(_SIGNATURE):
        return True
    size, offset = probe.stream.seek(0, os.SEEK_END), 512
    while offset < size:
        probe.stream.seek(offset)
        if probe.stream.read(len(_SIGNATURE)) == _SIGNATURE:
            return True
        offset *= 2
    return False


HDF5 = Format(
    "HDF5",
    open_hdf5,
    likely_suffixes=(".h5", ".hdf5", ".hdf", ".he5", ".nc", ".nc4"),
    recognises=_recognises,
    has_names=True,
    wrappers=(
        Wrapper("h5py", "Dataset", wrap_dataset),
        Wrapper("h5py", "Group", wrap_group),
    ),
)

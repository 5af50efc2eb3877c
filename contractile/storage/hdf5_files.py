"""Datasets in HDF5 files, and so variables in NetCDF-4 files."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from contractile.contraction import Region
from contractile.extras import require
from contractile.storage import checks
from contractile.storage.base import Source, slices
from contractile.storage.checks import BadFileError, explained
from contractile.storage.places import Local, Place
from contractile.storage.raw import (
    REMOTE_OVERHEAD,
    REMOTE_RATE,
    REMOTE_SECONDS,
    RawSource,
)
from contractile.storage.regions import batches, within
from contractile.storage.strided import Strides

_BATCH_BYTES = 2**20
_BATCH_CHUNKS = 128
_LIBRARY_BYTES = 8 * 2**20
"""HDF5's cache of chunk indexes, its conversion buffer and its free lists."""
_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
_RENAMED = "_nc4_non_coord_"
"""NetCDF puts this before a variable that has the name of a dimension."""


def open_hdf5(place: Place, name: str | None) -> Source:
    with explained(f"read {place}"), _open_dataset(place, name) as dataset:
        if _plain_layout(dataset, place) is None:
            return DatasetSource(dataset, place, name)
    return ContiguousSource(place, name)


def open_netcdf(place: Place, name: str | None) -> Source:
    with explained(f"read {place}"), place.open() as file:
        classic = file.read(3) == b"CDF"
    if classic:
        raise BadFileError(
            f"{place} is a NetCDF-3 file, and only NetCDF-4 is read directly: pass "
            "xarray.open_dataset(path, chunks={})[name].data, or convert it with "
            "'nccopy -k nc4'"
        )
    require("h5py", "netcdf")
    return open_hdf5(place, name)


def wrap_dataset(dataset: Any) -> Source:
    if not dataset.id.valid:
        raise ValueError("the file of this h5py dataset is closed")
    file = dataset.file
    if dataset.name and file.mode == "r" and file.driver == "sec2":
        place = Local(os.path.realpath(file.filename))
        opened = os.fstat(file.id.get_vfd_handle())
        if place.exists() and os.path.samestat(opened, os.stat(place.path)):
            return open_hdf5(place, dataset.name)
    return HeldDatasetSource(dataset)


@contextlib.contextmanager
def _open_dataset(place: Place, name: str | None) -> Iterator[Any]:
    h5py = require("h5py", "hdf5")
    with place.open() as stream:
        try:
            # Each read takes a chunk once, so a larger cache would only cost memory.
            what = place.path if isinstance(place, Local) else stream
            file = h5py.File(what, "r", rdcc_nbytes=_BATCH_BYTES)
        except OSError as error:
            if error.errno is not None:
                raise
            raise BadFileError(
                f"{place} is truncated or is not an HDF5 or NetCDF-4 file: {error}"
            ) from None
        with file:
            dataset = _find(file, name or "/")
            if dataset is None:
                raise checks.unnamed(str(place), name, _array_names(file))
            _check(dataset, f"{place}:{name}")
            yield dataset


def _find(file: Any, name: str) -> Any:
    group, slash, last = name.rstrip("/").rpartition("/")
    for candidate in (name, f"{group}{slash}{_RENAMED}{last}"):
        if _is_array(item := file.get(candidate)):
            return item
    return None


def _is_array(item: Any) -> bool:
    if not isinstance(item, require("h5py", "hdf5").Dataset):
        return False
    label = item.attrs.get("NAME")
    return not (isinstance(label, bytes) and label.startswith(_DIMENSION))


def _array_names(file: Any) -> list[str]:
    names: list[str] = []
    file.visit(names.append)
    return [name.replace(_RENAMED, "") for name in names if _is_array(file[name])]


def _check(dataset: Any, name: str) -> None:
    if dataset.shape is None:
        raise BadFileError(f"{name} has a null dataspace: it holds no array")
    checks.numeric(dataset.dtype, name)
    checks.refuse_packed(dataset.attrs, name)
    for axis, length in enumerate(dataset.shape):
        if length < (full := _dimension_length(dataset, axis)):
            raise BadFileError(
                f"{name} has only {length} of the {full} steps of its unlimited "
                "dimension. Let xarray fill in the others: pass "
                "xarray.open_dataset(path, chunks={})[name].data"
            )


def _dimension_length(dataset: Any, axis: int) -> int:
    """An unlimited dimension of NetCDF is as long as its longest variable. Else 0."""
    if dataset.maxshape[axis] is not None:
        return 0
    own = dataset.is_scale and axis == 0
    for scale in [dataset] if own else dataset.dims[axis].values():
        if "_Netcdf4Dimid" in scale.attrs or "_NCProperties" in scale.file.attrs:
            users = scale.attrs.get("REFERENCE_LIST", ())
            return max([len(scale), *(scale.file[x].shape[n] for x, n in users)])
    return 0


def _lies_in(dataset: Any, place: Place) -> bool:
    """Whether the values are in this file, and not in others that it links to."""
    linked = isinstance(place, Local) and not os.path.samefile(
        dataset.file.filename, place.path
    )
    return not (linked or dataset.is_virtual or dataset.external)


def _plain_layout(dataset: Any, place: Place) -> Strides | None:
    """The layout, if the file holds the dataset just as NumPy would."""
    usual = require("h5py", "hdf5").h5t.py_create(dataset.dtype, logical=True)
    plain = (
        dataset.file.mode == "r"
        and _lies_in(dataset, place)
        and dataset.chunks is None
        and dataset.id.get_type() == usual
        and dataset.id.get_storage_size() == dataset.nbytes > 0
        and dataset.id.get_offset() is not None
    )
    if not plain:
        return None
    return Strides.dense(dataset.id.get_offset(), dataset.shape, dataset.dtype)


class ContiguousSource(RawSource):
    """Read past h5py, which lets only one thread of a process work at a time."""

    def locate(self, file: BinaryIO) -> Strides:
        with _open_dataset(self.place, self.name) as dataset:
            layout = _plain_layout(dataset, self.place)
        if layout is None:
            raise checks.changed(str(self))
        return layout


class _LibrarySource(Source):
    """A dataset that is read through h5py, a few chunks at a time."""

    def __init__(self, dataset: Any, label: str) -> None:
        self.label = label
        self.shape = dataset.shape
        self.dtype = checks.numeric(dataset.dtype, label)
        self.chunks = dataset.chunks or (1,) * dataset.ndim
        self.order = tuple(range(dataset.ndim))
        chunk_bytes = math.prod(self.chunks) * self.dtype.itemsize
        self._batch = max(1, _BATCH_BYTES // chunk_bytes)
        if dataset.chunks:
            self._batch = min(self._batch, _BATCH_CHUNKS)
            self.request_seconds = 2e-5
        self.overhead = _LIBRARY_BYTES + 5 * max(chunk_bytes, _BATCH_BYTES)
        self.read_rate = 2e8 if dataset.compression else 1e9

    def __str__(self) -> str:
        return self.label

    def _copy(self, dataset: Any, region: Region, out: np.ndarray) -> None:
        for part in batches(region, self.chunks, self._batch):
            out[within(part, region)] = dataset[slices(part)]

    def _verify(self, dataset: Any) -> None:
        dtype = checks.numeric(dataset.dtype, self.label)
        if (dataset.shape, dtype) != (self.shape, self.dtype):
            raise checks.changed(self.label)


class DatasetSource(_LibrarySource):
    """A dataset whose file each read opens for itself."""

    def __init__(self, dataset: Any, place: Place, name: str | None) -> None:
        super().__init__(dataset, f"{place}:{name}")
        self.place, self.name, self.portable = place, name, place.portable
        self._elsewhere = not _lies_in(dataset, place)
        if not isinstance(place, Local):
            self.overhead += REMOTE_OVERHEAD
            self.read_rate, self.request_seconds = REMOTE_RATE, REMOTE_SECONDS

    def read(self, region: Region, out: np.ndarray) -> None:
        with explained(f"read {self}"), _open_dataset(self.place, self.name) as dataset:
            self._verify(dataset)
            self._copy(dataset, region, out)

    def locations(self) -> tuple[str, ...]:
        return (str(self.place),)

    def check(self) -> None:
        with explained(f"read {self}"), _open_dataset(self.place, self.name) as dataset:
            self._verify(dataset)

    def fingerprint(self) -> str | None:
        if self._elsewhere:
            return None
        with explained(f"read {self}"):
            return f"{self} {self.place.state()}"


class HeldDatasetSource(_LibrarySource):
    """A dataset that only its open handle gives, as in a file open for writing."""

    portable = False

    def __init__(self, dataset: Any) -> None:
        label = f"{dataset.file.filename}:{dataset.name}"
        _check(dataset, label)
        super().__init__(dataset, label)
        self.dataset = dataset

    def read(self, region: Region, out: np.ndarray) -> None:
        self.check()
        with explained(f"read {self}"):
            self._copy(self.dataset, region, out)

    def check(self) -> None:
        if not self.dataset.id.valid:
            raise ValueError(f"{self} was closed before the result was computed")
        self._verify(self.dataset)

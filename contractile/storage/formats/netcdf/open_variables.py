"""The format NetCDF, and the variables that netCDF4 or h5netcdf has opened."""

from __future__ import annotations

import os
import sys
import threading
from typing import Any

import numpy as np

from contractile.contraction import Region
from contractile.storage import checks
from contractile.storage.base import Address, Source, slices
from contractile.storage.checks import explained
from contractile.storage.decoding import Decoding, decoding_of
from contractile.storage.formats.file_format import (
    Format,
    Wrapper,
    starts_with,
)
from contractile.storage.formats.hdf5.library_source import LibrarySource
from contractile.storage.formats.hdf5.opening import open_hdf5, wrap_dataset
from contractile.storage.formats.netcdf.classic import open_netcdf3
from contractile.storage.places import Local
from contractile.storage.regions import within
from contractile.system.open_files import is_open_only_to_read

_LOCK = threading.Lock()
"""The NetCDF library serves one thread at a time, and leaves that to its callers."""


def wrap_h5netcdf(variable: Any) -> Source:
    dataset = variable._h5ds  # There is no public way to the file or the dataset.
    if not isinstance(dataset, getattr(sys.modules.get("h5py"), "Dataset", ())):
        raise TypeError(
            f"the h5netcdf variable {variable.name} is not read through h5py: pass "
            "its path instead, as in 'a.nc:variable'"
        )
    return wrap_dataset(dataset, ".nc")


def wrap_netcdf4(variable: Any) -> Source:
    """Wrap a variable. Tasks read its file, if that holds just what it gives."""
    if not _root(variable).isopen():
        raise ValueError("the file of this netCDF4 variable is closed")
    source = by_its_path(variable) if variable.mask and variable.scale else None
    return source or HeldVariableSource(variable)


def by_its_path(variable: Any) -> Source | None:
    """Open a netCDF4 variable by its path, unless that file may have other numbers."""
    group = variable.group()
    path = os.path.realpath(group.filepath())
    name = f"{group.path}/{variable.name}".lstrip("/")
    opener = {"NETCDF3": open_netcdf3, "HDF5": open_hdf5}.get(group.disk_format)
    # netCDF4 does not tell its mode, nor whether it works on a copy in memory.
    if opener is None or not is_open_only_to_read(path):
        return None
    link = os.path.join(os.getcwd(), group.filepath())
    return opener(Address(Local(path), name, link, ".nc"))


def _root(variable: Any) -> Any:
    group = variable.group()
    while group.parent is not None:
        group = group.parent
    return group


def _decoding(variable: Any, dtype: np.dtype, label: str) -> Decoding | None:
    """Find the decoding, less what ``set_auto_mask`` and its like have turned off."""
    attributes = {name: variable.getncattr(name) for name in variable.ncattrs()}
    unwanted = [] if variable.scale else ["scale_factor", "add_offset", "_Unsigned"]
    unwanted += [] if variable.mask else ["_FillValue", "missing_value"]
    wanted = {name: x for name, x in attributes.items() if name not in unwanted}
    return decoding_of(wanted, dtype, label, variable.mask)


class HeldVariableSource(LibrarySource):
    """A variable that only its open handle gives, as in a file open for writing."""

    portable = False

    def __init__(self, variable: Any) -> None:
        label = f"{variable.group().filepath()}:{variable.name}"
        if type(variable.datatype).__name__ == "VLType":
            raise checks.not_numbers(label, "strings or ragged arrays")
        super().__init__(label, variable.shape, checks.numeric(variable.dtype, label))
        self.variable, self.dimensions = variable, variable.dimensions or None
        self.decoding = _decoding(variable, self.dtype, label)
        chunks = variable.chunking()
        chunks = tuple(chunks) if isinstance(chunks, list) else None
        self.stored_in(chunks, any((variable.filters() or {}).values()))
        if chunks:
            self.overhead += variable.get_var_chunk_cache()[0]

    def read(self, region: Region, out: np.ndarray) -> None:
        self.check()
        variable = self.variable
        with _LOCK, explained(f"read {self}"):
            mask, scale = variable.mask, variable.scale
            variable.set_auto_maskandscale(False)
            try:
                for part in self.parts(region):
                    out[within(part, region)] = variable[slices(part) or ...]
            finally:
                variable.set_auto_mask(mask)
                variable.set_auto_scale(scale)

    def check(self) -> None:
        with _LOCK:
            if not _root(self.variable).isopen():
                raise ValueError(f"{self} was closed before the result was computed")
            if self.variable.shape != self.shape:
                raise checks.changed(self.label)


# A NetCDF-4 file is an HDF5 file, so that format recognises and opens it.
NETCDF = Format(
    "NetCDF",
    open_netcdf3,
    likely_suffixes=(".nc",),
    recognises=starts_with(b"CDF\1", b"CDF\2", b"CDF\5"),
    has_names=True,
    wrappers=(
        Wrapper("netCDF4", "Variable", wrap_netcdf4),
        Wrapper("h5netcdf.core", "BaseVariable", wrap_h5netcdf),
    ),
)

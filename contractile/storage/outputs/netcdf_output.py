"""NetCDF-4 outputs.

HDF5 allows one writer. So the driver alone makes the file, with each variable in one
contiguous run of bytes, and tasks fill those runs as they would a ``.npy`` file.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from contractile.extras import require
from contractile.storage.checks import BadDtypeError
from contractile.storage.labels import Attributes, Shared, Variable
from contractile.storage.outputs.destinations import Destination
from contractile.storage.outputs.file_output import OneFile
from contractile.storage.places import Local, Place


class NetcdfFile(OneFile):
    """One variable. The first of a file makes and publishes it for all."""

    def __init__(self, place: Local, variable: Variable, tiled: bool) -> None:
        require("h5py", "netcdf")
        require("h5netcdf", "netcdf")
        dtype = variable.dtype
        if dtype.kind == "c" or (dtype.kind == "f" and dtype.itemsize not in (4, 8)):
            raise BadDtypeError(
                f"cannot write {place}: NetCDF has no dtype {dtype}. Write a .npy or "
                ".zarr output, or cast the result with astype"
            )
        super().__init__(place, variable.shape, dtype, tiled)
        self.variable, self._members = variable, [self]

    def admit(self, other: Destination) -> bool:
        if not (isinstance(other, NetcdfFile) and other.place == self.place):
            return False
        other.tiles = f"tiles-{len(self._members)}"
        self._members.append(other)
        Shared.of(self._variables)
        return True

    def identity(self) -> str:
        return f"NetCDF of {'; '.join(x.identity() for x in self._variables)}"

    def needed(self) -> int:
        return sum(map(OneFile.needed, self._members))

    def make(self, data: Local) -> None:
        shared = Shared.of(self._variables)
        # The staging has a lock of its own, and HDF5 fails where there are none.
        h5netcdf = require("h5netcdf", "netcdf")
        with h5netcdf.File(data.path, "w", locking=False) as file:
            file.dimensions = shared.lengths
            file.attrs.update(shared.attributes)
            for name, x in shared.coordinates.items():
                stored = _create(file, name, x.dims, x.values.dtype, x.attributes)
                if x.values.size:
                    stored[...] = (
                        x.values.astype("i1") if x.values.dtype == bool else x.values
                    )
            for variable in self._variables:
                _reserve(file, variable)
        data.flush()

    def intact(self, work: Place) -> bool:
        try:
            return all(OneFile.intact(member, work) for member in self._members)
        except (OSError, KeyError):  # HDF5 refuses a file that has been cut short.
            return False

    def offset(self, data: Local) -> int:
        h5py = require("h5py", "netcdf")
        with h5py.File(data.path, "r", locking=False) as file:
            # NetCDF renames a variable that is named like a dimension but is not one.
            renamed = f"_nc4_non_coord_{self.variable.name}"
            dataset = file[renamed if renamed in file else self.variable.name]
            return dataset.id.get_offset() if dataset.size else 0

    @property
    def _variables(self) -> list[Variable]:
        return [member.variable for member in self._members]


def _reserve(file: Any, variable: Variable) -> None:
    name, dims, dtype = variable.name, variable.dims, variable.dtype
    stored = _create(file, name, dims, dtype, variable.attributes, fill_time="never")
    if 0 not in variable.shape:
        # HDF5 gives a dataset its place in the file at the first write.
        stored[tuple(length - 1 for length in variable.shape)] = 0


def _create(
    file: Any,
    name: str,
    dims: tuple[str, ...],
    dtype: np.dtype,
    attributes: Attributes,
    **options: Any,
) -> Any:
    attributes = dict(attributes)
    if dtype.kind == "b":  # As xarray stores them.
        dtype, attributes["dtype"] = np.dtype("i1"), "bool"
    elif dtype.kind == "O":
        dtype = require("h5py", "netcdf").string_dtype()
    fill = attributes.pop("_FillValue", None)
    stored = file.create_variable(name, dims, dtype, fillvalue=fill, **options)
    stored.attrs.update(attributes)
    return stored

"""What a NetCDF file holds, and how a variable is made in one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from contractile.extras import require
from contractile.storage.formats.netcdf.classic import classic_data_names
from contractile.storage.outputs.hdf5_chunks import Chunked
from contractile.storage.outputs.output_labels import Attributes, StoredCoordinate
from contractile.storage.places import Local, Place

_POINTING_ATTRIBUTES = ("coordinates", "bounds", "climatology", "grid_mapping")


@contextlib.contextmanager
def reading(place: Place) -> Iterator[Any]:
    """Open a NetCDF-4 file with h5netcdf, whatever locks others have on it."""
    h5netcdf = require("h5netcdf", "netcdf")
    with (
        place.open() as stream,
        h5netcdf.File(stream, "r", decode_vlen_strings=True) as file,
    ):
        yield file


def is_classic(place: Place) -> bool:
    """Tell whether the file has one of NetCDF-3's formats."""
    with place.open() as stream:
        return stream.read(3) == b"CDF"


def is_hdf5(place: Place) -> bool:
    return bool(require("h5py", "netcdf").is_hdf5(place.path))


def dataset_of(hdf5: Any, name: str) -> Any:
    """Give a variable's dataset in a file that h5py has opened."""
    # NetCDF renames a variable that is named like a dimension but is not one.
    renamed = f"_nc4_non_coord_{name}"
    return hdf5[renamed if renamed in hdf5 else name]


def detach_scales(dataset: Any) -> None:
    """Make the dimension scales forget a dataset that is about to be deleted."""
    for axis in dataset.dims:
        for scale in axis.values():
            axis.detach_scale(scale)


def coordinate_names(file: Any) -> set[str]:
    """Find the variables that only describe others."""
    names = {x for x in file.dimensions if x in file and file[x].dimensions == (x,)}
    for owner in (file, *file.variables.values()):
        for key in _POINTING_ATTRIBUTES:
            names.update(str(owner.attrs.get(key, "")).split())
    return names & set(file.variables)


def data_names(file: Any) -> set[str]:
    """Find the groups, and the variables that are not coordinates."""
    return set(file) - coordinate_names(file)


def data_names_at(place: Local) -> set[str]:
    """Find the same in a file of any format. One that is not NetCDF has none."""
    if is_classic(place):
        return classic_data_names(place)
    if not is_hdf5(place):
        return set()
    with reading(place) as file:
        return data_names(file)


def written_by_jobs(place: Place, names: set[str]) -> bool:
    """Tell whether all these variables are laid out as only our jobs lay them out."""
    h5py = require("h5py", "netcdf")
    if not is_hdf5(place):
        return False
    with place.open() as stream, h5py.File(stream, "r") as hdf5:
        is_ours = "h5netcdf" in str(hdf5.attrs.get("_NCProperties"))
        return is_ours and all(
            isinstance(x := dataset_of(hdf5, name), h5py.Dataset)
            and x.id.get_create_plist().get_fill_time() == h5py.h5d.FILL_TIME_NEVER
            for name in names
        )


def read_coordinate(variable: Any) -> StoredCoordinate:
    values = np.asarray(variable[...])
    if values.dtype.kind == "U":
        values = values.astype(object)
    # h5netcdf gives a text of one character as bytes.
    attributes = {
        key: x.decode(errors="replace") if isinstance(x, bytes) else x
        for key, x in variable.attrs.items()
    }
    return StoredCoordinate(variable.dimensions, values, attributes)


def create_coordinate(file: Any, name: str, coordinate: StoredCoordinate) -> None:
    values = coordinate.values
    # Text is stored outside its dataset, so no filter applies to it.
    is_text = values.dtype.kind == "O"
    chunked = (
        None if is_text else Chunked.of(coordinate.layout, values.shape, values.dtype)
    )
    options = chunked.creation() if chunked else {}
    stored = create(
        file, name, coordinate.dims, values.dtype, coordinate.attributes, **options
    )
    if values.size:
        stored[...] = values.astype("i1") if values.dtype == bool else values


def create(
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

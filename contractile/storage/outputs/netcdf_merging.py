"""Adding variables to a NetCDF-4 file, or replacing some, while all else stays.

The old file is never written to. The variables go into a copy of it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from contractile.extras import require
from contractile.storage.base import slices
from contractile.storage.checks import BadFileError
from contractile.storage.outputs import netcdf_contents as contents
from contractile.storage.outputs.dataset_files import check_closed
from contractile.storage.outputs.hdf5_chunks import copy_chunks, creation_of
from contractile.storage.outputs.output_labels import Shared
from contractile.storage.places import Local
from contractile.storage.regions import batches, whole
from contractile.storage.strided import BUFFER_BYTES

_DIMENSION_NUMBER = "_Netcdf4Dimid"
_CLASSIC_DTYPES = ("b1", "i1", "i2", "i4", "f4", "f8")


@dataclass(frozen=True)
class Addition:
    """The variables to put into a file, and their dimensions and coordinates."""

    dtypes: Mapping[str, np.dtype]
    shared: Shared


@dataclass(frozen=True)
class _Obsolete:
    """What must leave a file to make room for an addition."""

    variables: set[str]
    dimensions: set[str]


def check_fits(old: Local, addition: Addition) -> None:
    """Raise unless the variables can join the rest of the file."""
    if contents.is_classic(old):
        raise BadFileError(
            f"cannot write a variable into {old}: it is a NetCDF-3 file, and only "
            "NetCDF-4 is written. Convert it, as with 'nccopy -4', or choose another "
            "file"
        )
    if not contents.is_hdf5(old):
        raise BadFileError(
            f"cannot write a variable into {old}: it is not a NetCDF file. Remove it, "
            "or choose another file"
        )
    check_closed(old)
    with contents.reading(old) as file:
        _obsolete(old, file, addition)


def merge(old: Local, staged: Local, names: Sequence[str], merged: Local) -> None:
    """Put the named variables of ``staged`` into ``merged``, a copy of ``old``."""
    h5py, h5netcdf = require("h5py", "netcdf"), require("h5netcdf", "netcdf")
    with contents.reading(staged) as new, h5py.File(staged.path, locking=False) as raw:
        addition = _addition_in(new, names)
        check_fits(old, addition)
        with contents.reading(merged) as file:
            obsolete = _obsolete(old, file, addition)
        # HDF5 reuses the space of what is deleted only until the file is closed.
        with h5py.File(merged.path, "r+", locking=False) as hdf5:
            _delete(hdf5, obsolete)
            with h5netcdf.File(hdf5, "r+") as file:
                _add_shared(file, addition.shared)
                for name in names:
                    dataset = contents.dataset_of(raw, name)
                    _copy(new.variables[name], dataset, file, hdf5, name)


def _addition_in(staged: Any, names: Sequence[str]) -> Addition:
    lengths = {name: x.size for name, x in staged.dimensions.items()}
    coordinates = {
        name: contents.read_coordinate(x)
        for name, x in staged.variables.items()
        if name not in names
    }
    dtypes = {name: staged.variables[name].dtype for name in names}
    return Addition(dtypes, Shared(lengths, coordinates, dict(staged.attrs)))


def _obsolete(place: Local, file: Any, addition: Addition) -> _Obsolete:
    """Find the replaced variables, and the labels of theirs alone that have changed.

    Raise if anything else in the file disagrees with the addition.
    """
    _check_names(place, file, addition)
    _check_data_model(place, file, addition)
    replaced = set(addition.dtypes) & set(file.variables)
    others = contents.data_names(file) - replaced
    used = {dim for name in others for dim in _dimensions_in(file[name])}
    theirs = {dim for name in replaced for dim in file[name].dimensions} - used
    # These are the names that we give to the dimensions of an unlabelled result.
    made_up = {f"{x}_{axis}" for x in replaced for axis in range(file[x].ndim)}
    variables, dimensions = set(replaced), (theirs & made_up) - set(file.variables)
    for name, length in addition.shared.lengths.items():
        if name in file.dimensions and (size := file.dimensions[name].size) != length:
            if name not in theirs:
                problem = f"its dimension {name} has length {size}, not {length}"
                raise _conflict(place, addition, problem)
            dimensions.add(name)
    for name, ours in addition.shared.coordinates.items():
        if name not in file.variables:
            continue
        if not ours.agrees_with(contents.read_coordinate(file[name])):
            dims = set(file[name].dimensions)
            is_theirs = dims & theirs or (replaced and not others)
            if name in others or not is_theirs or name in dims - theirs:
                problem = f"it has another coordinate {name}, which is never replaced"
                raise _conflict(place, addition, problem)
            variables.add(name)
            dimensions |= dims & {name}
    variables |= {x for x in file.variables if dimensions & set(file[x].dimensions)}
    return _Obsolete(variables, dimensions)


def _check_names(place: Local, file: Any, addition: Addition) -> None:
    shared, coordinates = addition.shared, contents.coordinate_names(file)
    for name in (*addition.dtypes, *shared.coordinates, *shared.lengths):
        if name in file.groups:
            raise _conflict(place, addition, f"it has a group named {name}")
    for name in addition.dtypes:
        if name in file.dimensions and name in coordinates:
            raise _conflict(place, addition, f"{name} is the coordinate of a dimension")
    for name in shared.lengths.keys() - {*file.dimensions, *addition.dtypes}:
        if name in file.variables:
            problem = f"it has a variable {name}, which is no dimension"
            raise _conflict(place, addition, problem)


def _check_data_model(place: Local, file: Any, addition: Addition) -> None:
    if file.data_model == "NETCDF4":
        return
    if 0 in addition.shared.lengths.values():
        raise _conflict(place, addition, "its classic data model has no empty arrays")
    coordinates = addition.shared.coordinates.items()
    new = {name: x.values.dtype for name, x in coordinates if name not in file}
    for name, dtype in {**addition.dtypes, **new}.items():
        if dtype.str[1:] not in _CLASSIC_DTYPES:
            problem = f"its classic data model has no dtype {dtype}, as {name} needs"
            raise _conflict(place, addition, problem)


def _conflict(place: Local, addition: Addition, problem: str) -> BadFileError:
    return BadFileError(
        f"cannot write {', '.join(addition.dtypes)} into {place}: {problem}. Choose "
        "another file, or other names"
    )


def _dimensions_in(item: Any) -> Iterator[str]:
    """Give the dimensions of a variable, or of all variables beneath a group."""
    if isinstance(item, Mapping):
        for inner in item.values():
            yield from _dimensions_in(inner)
    else:
        yield from item.dimensions


def _delete(hdf5: Any, obsolete: _Obsolete) -> None:
    """Delete with h5py what NetCDF itself has no way to delete."""
    datasets = [contents.dataset_of(hdf5, name) for name in obsolete.variables]
    for dataset in datasets:
        contents.detach_scales(dataset)
    for name in {x.name.lstrip("/") for x in datasets} | obsolete.dimensions:
        del hdf5[name]
    if obsolete.dimensions:
        _renumber_dimensions(hdf5)


def _renumber_dimensions(hdf5: Any) -> None:
    """Close the gaps in the dimensions' numbers, which classic readers count on."""
    items: list[Any] = []
    hdf5.visititems(lambda _, item: items.append(item))
    scales = [x for x in items if getattr(x, "is_scale", False)]
    if not all(_DIMENSION_NUMBER in x.attrs for x in scales):
        return  # NetCDF then numbers them as it reads.
    numbers = sorted(int(x.attrs[_DIMENSION_NUMBER]) for x in scales)
    for item in items:
        for key in (_DIMENSION_NUMBER, "_Netcdf4Coordinates"):
            if key in item.attrs:
                item.attrs.modify(key, np.searchsorted(numbers, item.attrs[key]))


def _add_shared(file: Any, shared: Shared) -> None:
    for name, length in shared.lengths.items():
        if name not in file.dimensions:
            file.dimensions[name] = length
        elif file.dimensions[name].size != length:
            # An unlimited dimension had its length from a variable that is deleted.
            file.resize_dimension(name, length)
    for name, coordinate in shared.coordinates.items():
        if name not in file.variables:
            contents.create_coordinate(file, name, coordinate)
    for key, value in shared.attributes.items():
        if key not in file.attrs:
            file.attrs[key] = value


def _copy(variable: Any, dataset: Any, file: Any, hdf5: Any, name: str) -> None:
    """Copy a variable into a file. ``dataset`` and ``hdf5`` are the two in h5py."""
    dims, dtype, shape = variable.dimensions, variable.dtype, variable.shape
    options = {"fill_time": "never", **creation_of(dataset)}
    stored = contents.create(file, name, dims, dtype, variable.attrs, **options)
    if dataset.chunks is not None:
        copy = contents.dataset_of(hdf5, name)
        if copy.shape != shape:  # It has an unlimited dimension.
            copy.resize(shape)
        copy_chunks(dataset, copy)
        return
    count = BUFFER_BYTES // dtype.itemsize
    for part in batches(whole(shape), (1,) * len(shape), count):
        stored[slices(part)] = variable[slices(part)]

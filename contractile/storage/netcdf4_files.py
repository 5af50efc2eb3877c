"""How NetCDF-4 keeps its variables and dimensions in HDF5."""

from __future__ import annotations

import posixpath
from typing import Any

import numpy as np

from contractile.extras import require
from contractile.storage.base import Coordinate
from contractile.storage.coordinates import coordinate
from contractile.storage.decoding import ATTRIBUTES, default_fill

RENAMED = "_nc4_non_coord_"
"""NetCDF puts this before a variable that has the name of a dimension."""
_SUFFIXES = (".nc", ".nc4", ".cdf", ".netcdf")
_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
_OF_FILES = ("_NCProperties", "_nc3_strict")
_OF_VARIABLES = ("_Netcdf4Dimid", "_Netcdf4Coordinates")


def attribute_names(item: Any) -> set[str]:
    """Several times as fast as going through ``item.attrs``, which sorts them."""
    names: list[bytes] = []
    require("h5py", "hdf5").h5a.iterate(item.id, names.append)
    return {name.decode(errors="replace") for name in names}


def decoding_attributes(dataset: Any, names: set[str]) -> dict[str, Any]:
    """Those that have a value: an attribute may be empty."""
    attributes, empty = dataset.attrs, require("h5py", "hdf5").Empty
    values = {name: attributes[name] for name in names}
    return {name: x for name, x in values.items() if not isinstance(x, empty)}


def is_only_a_dimension(dataset: Any) -> bool:
    label = dataset.attrs["NAME"] if "NAME" in dataset.attrs else None  # noqa: SIM401
    return isinstance(label, bytes) and label.startswith(_DIMENSION)


def scales_of(dataset: Any, names: set[str]) -> list[Any]:
    """The dataset that stands for the dimension of each axis, or None."""
    scales: list[Any] = [None] * len(dataset.shape)
    if "DIMENSION_LIST" in names:
        file = dataset.file
        for axis, references in enumerate(
            dataset.attrs["DIMENSION_LIST"][: len(scales)]
        ):
            scales[axis] = _followed(file, references)
    elif scales and "CLASS" in names and dataset.is_scale:
        scales[0] = dataset
        if len(scales) > 1 and "_Netcdf4Coordinates" in names:
            numbers = dataset.attrs["_Netcdf4Coordinates"]
            scales[1:] = [_numbered(dataset.parent, n) for n in numbers[1:]]
    return scales


def _followed(file: Any, references: Any) -> Any:
    """The last of several counts. Copying a dataset leaves its references dangling."""
    try:
        scale = file[references[-1]]
    except (IndexError, KeyError, OSError, RuntimeError, TypeError, ValueError):
        return None
    return scale if isinstance(scale, require("h5py", "hdf5").Dataset) else None


def _numbered(group: Any, number: int) -> Any:
    """A dimension scale cannot have scales, so it gives its other axes by number."""
    for item in filter(None, group.values()):
        if item.attrs.get("_Netcdf4Dimid") == number and "CLASS" in item.attrs:
            return item
    return None if group.name == "/" else _numbered(group.parent, number)


def is_netcdf(dataset: Any, names: set[str], scales: list[Any], suffix: str) -> bool:
    return (
        suffix in _SUFFIXES
        or not names.isdisjoint(_OF_VARIABLES)
        or any("_Netcdf4Dimid" in scale.attrs for scale in filter(None, scales))
        or not attribute_names(dataset.file["/"]).isdisjoint(_OF_FILES)
    )


def dimension_names(scales: list[Any]) -> tuple[str, ...] | None:
    paths = [scale.name for scale in filter(None, scales)]
    if not scales or len(paths) < len(scales) or not all(paths):
        return None
    return tuple(map(posixpath.basename, paths))


def full_shape(dataset: Any, scales: list[Any]) -> tuple[int, ...]:
    """An unlimited dimension is as long as its longest variable."""
    shape, file = list(dataset.shape), dataset.file
    for axis, (scale, most) in enumerate(zip(scales, dataset.maxshape, strict=True)):
        if scale is None or most is not None or scale.maxshape[:1] != (None,):
            continue
        lengths = [shape[axis], scale.shape[0]]
        for reference, n in scale.attrs.get("REFERENCE_LIST", ()):
            if (user := _followed(file, [reference])) is not None:
                lengths += user.shape[n : n + 1]
        shape[axis] = max(lengths)
    return tuple(shape)


def padding(attributes: dict[str, Any], dtype: np.dtype) -> Any:
    """What NetCDF gives beyond the end of a variable that is short."""
    fills = np.ravel(attributes.get("_FillValue", default_fill(dtype) or 0))
    return fills.astype(dtype)[0]


def coordinates_of(scales: list[Any], label: str) -> dict[int, Coordinate]:
    found = {}
    for axis, scale in enumerate(scales):
        if scale is None or scale.ndim != 1 or scale.dtype.kind not in "iuf":
            continue
        if not is_only_a_dimension(scale):
            names = attribute_names(scale) & (ATTRIBUTES | {"units", "calendar"})
            attributes = decoding_attributes(scale, names)
            found[axis] = coordinate(scale[...], attributes, label)
    return found

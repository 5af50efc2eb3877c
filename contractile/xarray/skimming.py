"""The labels of a NetCDF-4 file that is like one which xarray has read already.

xarray takes several times as long over a file as opening its values does. The files of
an archive mostly differ in their times alone, which HDF5's own calls show quickly.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from contractile.storage.decoding import ATTRIBUTES, text
from contractile.storage.formats.hdf5.objects import Node, library
from contractile.storage.formats.netcdf import netcdf4
from contractile.storage.places import Local, Place
from contractile.xarray.joining import Labelled
from contractile.xarray.variables import xr

_OF_VARIABLES = frozenset((b"coordinates", b"dtype", b"units"))
"""The attributes by which xarray finds a variable's coordinates and its kind."""
_OF_COORDINATES = _OF_VARIABLES | netcdf4.OF_DECODING | {b"calendar"}


class _Stored(NamedTuple):
    """A variable as it lies in the file. Only a coordinate has its values here."""

    dims: tuple[str, ...] | None
    shape: tuple[int, ...]
    dtype: np.dtype
    attributes: dict[str, str]
    """Those that bear on decoding, as text that can be compared."""
    values: np.ndarray | None


class _Contents(NamedTuple):
    layout: Hashable
    """The names in the group, and those of them that the group calls coordinates."""
    stored: dict[Hashable, _Stored]


class _UnlikeError(Exception):
    """The file differs from the first in some way that needs xarray."""


class Skimmer:
    """Reads the labels of files by their differences from a first file."""

    def __init__(self, file: Place, group: str, variables: Sequence[Labelled]) -> None:
        self._group, self._variables = group, variables
        self._coordinates = {k: x for v in variables for k, x in v.coordinates.items()}
        self._first = self._contents(file)

    def read(self, file: Place, group: str) -> list[Labelled] | None:
        """Return the first file's variables with this file's sizes and coordinates.

        Their other attributes stay the first file's. None means that xarray must read.
        """
        if self._first is None or group != self._group:
            return None
        contents = self._contents(file)
        if contents is None or contents.layout != self._first.layout:
            return None
        first, own = self._first.stored, contents.stored
        try:
            coordinates = {
                name: _coordinate(x, first[name], own[name])
                for name, x in self._coordinates.items()
            }
            return [
                _variable(x, first[x.name], own[x.name], coordinates)
                for x in self._variables
            ]
        except _UnlikeError:
            return None

    def _contents(self, file: Place) -> _Contents | None:
        h5py = library()
        try:
            if isinstance(file, Local):
                path = os.fsencode(file.path)
                return self._contents_of(h5py.h5f.open(path, h5py.h5f.ACC_RDONLY))
            with file.open() as stream, h5py.File(stream, "r") as opened:
                return self._contents_of(opened.id)
        except (OSError, KeyError, TypeError, ValueError, _UnlikeError):
            return None  # xarray either manages, or says what is wrong.

    def _contents_of(self, file: Any) -> _Contents:
        group = library().h5g.open(file, f"/{self._group}".encode())
        names: list[bytes] = []
        group.links.iterate(names.append)
        listed = Node(group).some_attributes(frozenset([b"coordinates"]))
        stored = {x.name: _stored(group, x.name, False) for x in self._variables}
        stored |= {x: _stored(group, x, True) for x in self._coordinates}
        return _Contents((frozenset(names), text(listed.get("coordinates"))), stored)


def _stored(group: Any, name: Hashable, is_coordinate: bool) -> _Stored:
    node = Node(library().h5d.open(group, str(name).encode()))
    scales = netcdf4.scales_of(node)
    values = node.numbers() if is_coordinate else None
    if is_coordinate and values is None:
        raise _UnlikeError
    found = node.some_attributes(_OF_COORDINATES if is_coordinate else _OF_VARIABLES)
    attributes = {k: text(x) or f"{x.dtype}{x.tolist()}" for k, x in found.items()}
    dims, dtype = netcdf4.dimension_names(scales), node.types.dtype
    shape = node.shape if is_coordinate else netcdf4.full_shape(node, scales)
    return _Stored(dims, shape, dtype, attributes, values)


def _coordinate(decoded: xr.Variable, first: _Stored, own: _Stored) -> xr.Variable:
    """Decode a coordinate, given what xarray made of the first file's."""
    assert own.values is not None and first.values is not None
    if own[:-1] == first[:-1] and own.values.tobytes() == first.values.tobytes():
        return decoded
    units = own.attributes.get("units", "")
    is_time = " since " in units and " since " in decoded.encoding.get("units", "")
    expected = first.attributes | ({"units": units} if is_time else {})
    fill = decoded.encoding.get("_FillValue", np.nan)
    if (
        (own.dims, own.dtype, own.attributes) != (first.dims, first.dtype, expected)
        or own.attributes.keys() & ATTRIBUTES - {"_FillValue"}
        or not (np.isfinite(own.values) & (own.values != fill)).all()
        or not own.values.size
    ):
        raise _UnlikeError
    values, encoding = own.values, decoded.encoding
    if is_time:
        calendar = own.attributes.get("calendar")
        try:
            values = xr.coding.times.decode_cf_datetime(values, units, calendar)
        except (ValueError, OverflowError):
            raise _UnlikeError from None
        encoding = encoding | {"units": units}
    if values.dtype != decoded.dtype:
        raise _UnlikeError
    return xr.Variable(decoded.dims, values, decoded.attrs, encoding, fastpath=True)


def _variable(
    labelled: Labelled,
    first: _Stored,
    own: _Stored,
    coordinates: dict[Hashable, xr.Variable],
) -> Labelled:
    if own._replace(shape=first.shape) != first or own.dims != labelled.dims:
        raise _UnlikeError
    sizes = dict(zip(labelled.dims, own.shape, strict=True))
    chosen = {name: coordinates[name] for name in labelled.coordinates}
    if any(x.shape != tuple(sizes[dim] for dim in x.dims) for x in chosen.values()):
        raise _UnlikeError
    return replace(labelled, sizes=sizes, coordinates=chosen, is_skimmed=True)

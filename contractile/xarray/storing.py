"""Labelled arrays computed into files, with their labels and encodings."""

from __future__ import annotations

import os
import warnings
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np

from contractile import driver
from contractile.api.array import as_array
from contractile.api.contractions.arguments import Memory
from contractile.dask_interop import as_lazy
from contractile.dask_interop.lazy import derived
from contractile.ir import build
from contractile.storage import Labels, StoredCoordinate
from contractile.storage.decoding import ATTRIBUTES, DEFAULT_FILLS
from contractile.storage.outputs import choosing
from contractile.storage.outputs.layouts import OutputLayout
from contractile.storage.outputs.output_labels import LabelledPath
from contractile.storage.places import using_options
from contractile.xarray.appending import Group
from contractile.xarray.encodings import Encoding, encodings_of, layout_of
from contractile.xarray.packing import Packing
from contractile.xarray.results import require_labelled
from contractile.xarray.variables import unloaded, xr

_FILLS = {"_FillValue", "missing_value"}
_Variables = dict[Hashable, xr.Variable]


def store(
    obj: xr.DataArray | xr.Dataset,
    target: str | os.PathLike[str],
    *,
    encoding: Mapping[Any, Mapping[str, Any]] | None = None,
    append_dim: Hashable | None = None,
    chunks: Any = None,
    shards: Any = None,
    compression: Any = "auto",
    memory: Memory = None,
    overwrite: bool = False,
    resume: bool = False,
    job_id: str | None = None,
    progress: bool | None = None,
    report: str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """`contractile.store` for a DataArray or a Dataset, with all its labels.

    Parameters
    ----------
    obj
        A DataArray without a name is stored as ``result``.
    target
        ``name.nc`` or ``group.zarr``. For a DataArray also ``name.nc:variable``, or
        ``group.zarr/variable``, which adds it to the group.
    encoding
        As for ``to_zarr`` and ``to_netcdf``: by name, a variable's packing, chunks and
        compression, in place of its own ``.encoding``. A value that the packing cannot
        hold is an error.
    append_dim
        The dimension along which to lengthen a Zarr group, whose encodings are used.
    chunks, shards, compression
        As for `contractile.store`, for every data variable and before its encoding.
        Lengths may be given by dimension, as in ``{"lat": 10}``, and others are whole.
    memory, overwrite, resume, job_id, progress, report, storage_options
        As for `contractile.store`.
    """
    require_labelled("store", obj)
    with (
        using_options(storage_options, [target], "store"),
        driver.reporting("store", report, [target]),
    ):
        layout = chunks, shards, compression
        driver.store(
            *outputs_of(obj, target, encoding, append_dim, *layout, memory),
            memory=memory,
            overwrite=overwrite,
            resume=resume,
            job_id=job_id,
            progress=progress,
        )


def outputs_of(
    obj: xr.DataArray | xr.Dataset,
    target: object,
    encoding: Mapping[Any, Mapping[str, Any]] | None,
    append_dim: Hashable | None,
    chunks: Any,
    shards: Any,
    compression: Any,
    memory: Memory,
) -> tuple[list[Any], list[LabelledPath]]:
    """Return the arrays that ``store`` writes for these arguments, with targets."""
    if not isinstance(target, str | os.PathLike):
        raise TypeError(
            f"store: needs a .zarr or .nc path, not {type(target).__name__}"
        )
    path = os.fsdecode(target)
    place, suffix, named = choosing.split(path)
    # No format has a place for a MultiIndex, but its levels are plain coordinates.
    stacked = [x for x in obj.dims if x in obj.xindexes and obj.xindexes.is_multi(x)]
    obj = obj.reset_index(stacked)
    arguments = _layout_arguments(obj, chunks, shards, compression)
    given = dict(encoding or {})
    if isinstance(obj, xr.DataArray):
        name = named or ("result" if obj.name is None else obj.name)
        given = {name if key == obj.name else key: x for key, x in given.items()}
        data, attributes = {name: obj.variable}, {}
    else:
        data = {name: x.variable for name, x in obj.data_vars.items()}
        attributes = dict(obj.attrs)
    group = None
    if append_dim is not None:
        _check_append(suffix, bool(given or arguments))
        group = Group(place, str(append_dim))
    coordinates = dict(obj.coords.variables)
    outputs = _Outputs(data, coordinates, given, suffix == ".zarr", group, memory)
    return outputs.at(path, attributes, arguments)


def _layout_arguments(obj: Any, chunks: Any, shards: Any, compression: Any) -> Encoding:
    given = {"chunks": chunks, "shards": shards}
    given = {key: x for key, x in given.items() if x is not None}
    for key, sides in given.items():
        if isinstance(sides, Mapping) and (unknown := sides.keys() - set(obj.dims)):
            raise ValueError(
                f"store: {key} names {unknown.pop()!r}, which is no dimension"
            )
    return given if compression == "auto" else given | {"compression": compression}


def _check_append(suffix: str, has_layout: bool) -> None:
    if suffix != ".zarr":
        raise ValueError(
            "store: append_dim needs a Zarr group. A NetCDF file cannot be lengthened "
            "so that it outlasts a crash: write the new part to a file of its own"
        )
    if has_layout:
        raise ValueError(
            "store: with append_dim the group's own encoding, chunks and compression "
            "are used, so none can be given"
        )


class _Outputs:
    """The numeric variables, which tasks write, and the labels of each.

    Variables of times or text are stored with the coordinates.
    """

    def __init__(
        self,
        data: _Variables,
        coordinates: _Variables,
        given: Mapping[Any, Mapping[str, Any]],
        is_zarr: bool,
        group: Group | None,
        memory: Memory,
    ) -> None:
        self._is_zarr, self._group, self._memory = is_zarr, group, memory
        self._numeric = [name for name, x in data.items() if x.dtype.kind in "biufc"]
        if not self._numeric:
            raise TypeError("store: needs a variable that holds numbers or booleans")
        if twice := data.keys() & coordinates.keys():
            raise ValueError(f"two arrays of one file or group are named {twice.pop()}")
        self._coordinates, self._has_text = coordinates, len(self._numeric) < len(data)
        variables = coordinates | data
        variables |= {name: unloaded(data[name]) for name in self._numeric}
        if group is None:
            self._encodings = encodings_of(variables, given, is_zarr)
            # A coordinate is small, so it gets only the layout that is asked for now.
            self._laid_out = {*self._numeric, *given}
        else:
            variables = {name: group.fitted(name, x) for name, x in variables.items()}
            self._encodings = {k: group.encoding(k, x) for k, x in variables.items()}
            self._laid_out = set()
        self._variables = variables

    def at(
        self, path: str, attributes: dict[str, Any], arguments: Encoding
    ) -> tuple[list[Any], list[LabelledPath]]:
        """Return the arrays to store, and their targets."""
        small = (name for name in self._variables if name not in self._numeric)
        shared = {str(name): self._coordinate(name) for name in small}
        # As in xarray's files, the group lists the coordinates that no variable lists.
        others = {
            str(k): set(x.dims) for k, x in self._coordinates.items() if x.dims != (k,)
        }
        group, arrays, targets, unlisted = self._group, [], [], dict(others)
        dim = None if group is None else group.dim
        for name in self._numeric:
            x = self._variables[name]
            array, own = self._packed(name)
            if group is not None and group.dim not in _dims(x):
                group.check_unchanged(name, array, self._memory)
                continue
            listed = [key for key, dims in others.items() if dims <= set(x.dims)]
            unlisted = {
                key: dims for key, dims in unlisted.items() if key not in listed
            }
            if listed or self._has_text:
                own["coordinates"] = " ".join(listed)
            labels = Labels(str(name), _dims(x), own, shared, attributes)
            layout = self._layout(name, arguments)
            arrays.append(array)
            targets.append(LabelledPath(path, labels, layout, dim))
        if group is not None and not arrays:
            raise ValueError(
                f"store: no variable of numbers has the dimension {group.dim}"
            )
        if unlisted:
            attributes["coordinates"] = " ".join(unlisted)
        return arrays, targets

    def _layout(self, name: Hashable, arguments: Encoding) -> OutputLayout:
        if name not in self._laid_out:
            return OutputLayout()
        variable, encoding = self._variables[name], self._encodings[name]
        return layout_of(variable, encoding, self._is_zarr, arguments)

    def _packing(self, name: Hashable, dtype: np.dtype) -> Packing:
        packing = Packing.of(str(name), dtype, self._encodings[name])
        is_masked = packing.is_scaled and packing.dtype.itemsize > 1
        if self._is_zarr or not is_masked or "_FillValue" in packing.attributes:
            return packing
        default = DEFAULT_FILLS.get(packing.dtype.str[1:])
        return packing if default is None else replace(packing, reserved=(default,))

    def _packed(self, name: Hashable) -> tuple[Any, dict[str, Any]]:
        """Return a variable's stored numbers, and its attributes."""
        variable = self._variables[name]
        packing = self._packing(name, variable.dtype)
        lazy = as_lazy(variable.data, f"store: {name}")
        node = packing.of_node(lazy.node)
        if self._group is not None:  # Its integers may be meant with the other sign.
            node = build.cast(node, self._group.dtype(name))
        attributes = _attributes(variable) | packing.attributes
        if node is lazy.node:
            return variable.data, attributes
        packed = derived("pack", node, lazy.chunking, lazy.memory, lazy.cells)
        return as_array(packed), attributes

    def _coordinate(self, name: Hashable) -> StoredCoordinate:
        variable = self._variables[name].to_base_variable().copy(deep=False)
        variable.encoding = self._encodings[name]
        if isinstance(variable.data, da.Array):
            values = driver.compute(variable.data, memory=self._memory)
            variable = variable.copy(data=values)
        is_number = variable.dtype.kind in "biuf"
        if variable.dtype.kind in "MmO":
            variable = _times_as_numbers(variable)
        values, attributes = variable.values, _attributes(variable)
        if values.dtype.kind == "S":
            values = np.char.decode(values)
        is_asked = name in self._laid_out and values.dtype.kind in "biuf"
        if is_asked or (is_number and self._group is not None):
            packing = self._packing(name, values.dtype)
            values, attributes = (
                packing.of_values(values),
                attributes | packing.attributes,
            )
        return StoredCoordinate(
            _dims(variable), values, attributes, self._layout(name, {})
        )


def _dims(variable: xr.Variable) -> tuple[str, ...]:
    return tuple(map(str, variable.dims))


def _attributes(variable: xr.Variable) -> dict[str, Any]:
    """Return the attributes, less any that would decode the values a second time."""
    attributes = {str(k): x for k, x in variable.attrs.items() if k != "coordinates"}
    packed = not attributes.keys().isdisjoint(("scale_factor", "add_offset"))
    as_stored = packed and variable.encoding.get("dtype", "O") == variable.dtype
    if variable.dtype.kind in "iu" or as_stored:
        return attributes
    stale = ATTRIBUTES if packed else ATTRIBUTES - _FILLS
    return {key: x for key, x in attributes.items() if key not in stale}


def _times_as_numbers(variable: xr.Variable) -> xr.Variable:
    given = variable.encoding.get("units", "")
    with warnings.catch_warnings():
        # xarray takes finer units, or floats, if the times need them.
        warnings.filterwarnings("ignore", ".* can't be serialized faithfully")
        encoded = xr.coders.CFDatetimeCoder().encode(variable)
        encoded = xr.coders.CFTimedeltaCoder().encode(encoded)
    # xarray reformats the reference date, and the units would then not match those of
    # an existing group with these times.
    step, since, _ = given.partition(" since ")
    if since and encoded.attrs.get("units", "").startswith(step + since):
        encoded.attrs["units"] = given
    return encoded

"""From what a user gives as a target to the kind of output."""

from __future__ import annotations

import os
import re
from dataclasses import replace

import numpy as np

from contractile.contraction import Shape
from contractile.storage.outputs import destinations, group_output
from contractile.storage.outputs.destinations import Destination
from contractile.storage.outputs.existing_output import ExistingZarr
from contractile.storage.outputs.file_output import NpyFile
from contractile.storage.outputs.hdf5_output import Hdf5File
from contractile.storage.outputs.layouts import OutputLayout
from contractile.storage.outputs.netcdf_output import NetcdfFile
from contractile.storage.outputs.output_labels import Labels, Variable
from contractile.storage.outputs.targets import default_cells
from contractile.storage.outputs.zarr_appending import Appended
from contractile.storage.places import Local, Place, Web, place
from contractile.storage.regions import largest_divisor
from contractile.storage.urls import redacted_url

_SUFFIXES = (".npy", ".zarr", ".nc", ".h5", ".hdf5", ".hdf", ".he5")
_NAMED = re.compile(
    r"(.*\.nc):/?([^/]+)|(.*\.zarr)/+([^/]+)|(.*?\.(?:h5|hdf5?|he5)):(.+)", re.I | re.S
)


def at_path(
    text: str,
    shape: Shape,
    dtype: np.dtype,
    several_hosts: bool,
    cells: Shape | None,
    labels: Labels | None,
    layout: OutputLayout,
    append_dim: str | None,
) -> Destination:
    """``cells`` are the chunks of a Zarr array whose ``layout`` states none."""
    where, suffix, name = split(text)
    shown = redacted_url(text)
    if append_dim is not None:
        return Appended(where, Variable.of(labels, name, shape, dtype), append_dim)
    if suffix == ".zarr":
        layout = _with_chunks(layout, shape, dtype, cells)
        if labels is not None or name is not None:
            return _in_group(
                where, Variable.of(labels, name, shape, dtype), name, layout
            )
        if isinstance(where, Local):
            _check_writable(where)
            return destinations.ZarrFolder(where, shape, dtype, layout)
        return destinations.ZarrObjects(where, shape, dtype, layout)
    if not isinstance(where, Local):
        raise ValueError(
            f"the output {shown} is on an object store, where tasks cannot write "
            "parts of one file: use .zarr"
        )
    _check_writable(where)
    if suffix == ".nc":
        variable = Variable.of(labels, name, shape, dtype)
        return NetcdfFile(where, variable, several_hosts, name is not None, layout)
    if labels is not None:
        raise ValueError(f"the output {shown} cannot hold labels: use .zarr or .nc")
    if suffix != ".npy":
        return Hdf5File(where, name or "result", shape, dtype, several_hosts, layout)
    if layout.chunks or layout.shards or layout.compressors:
        raise ValueError(
            f"the output {shown} can have no chunks, shards or compression: use .zarr, "
            ".h5 or .nc"
        )
    return NpyFile(where, shape, dtype, several_hosts)


def in_array(
    target: object,
    shape: Shape,
    dtype: np.dtype,
    labels: Labels | None,
    layout: OutputLayout,
) -> Destination:
    import zarr

    if not isinstance(target, zarr.Array):
        raise TypeError(
            "the target must be a .npy, .zarr, .nc or .h5 path or a Zarr array, not "
            f"{type(target).__name__}"
        )
    if labels is not None:
        raise ValueError("an open Zarr array keeps its own labels: pass a path")
    if not layout.is_default:
        raise ValueError(
            "an open Zarr array keeps its own chunks, shards and compression: pass "
            "a path"
        )
    return ExistingZarr(target, shape, dtype)


def split(text: str) -> tuple[Place, str, str | None]:
    """Split a target into the file or group, its suffix, and a variable's name."""
    where, path, name = place(text), text.rstrip("/"), None
    if isinstance(where, Web):
        raise ValueError(
            f"the output {where} is on a web server, which can only be read: name a "
            "path, or a .zarr on an object store"
        )
    if not path.lower().endswith(_SUFFIXES) and (named := _NAMED.fullmatch(path)):
        path, name = filter(None, named.groups())
        where = place(path)
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in _SUFFIXES:
        raise ValueError(
            f"the output {redacted_url(text)} must end in .npy or .zarr or .nc or .h5, "
            "or name a variable, as in group.zarr/variable, a.nc:variable or a.h5:/name"
        )
    return where, suffix, name


def _in_group(
    group: Place, variable: Variable, name: str | None, layout: OutputLayout
) -> Destination:
    if not isinstance(group, Local):  # There a whole group cannot be put in place.
        return group_output.MemberObjects(group, variable, layout)
    if name is None:
        _check_writable(group)
        return group_output.NewGroup(group, variable, layout)
    _check_writable(group / name if os.path.isdir(group.path) else group)
    return group_output.MemberFolder(group, variable, layout)


def _with_chunks(
    layout: OutputLayout, shape: Shape, dtype: np.dtype, cells: Shape | None
) -> OutputLayout:
    """Choose a Zarr array's chunks, if the user has not. They divide any shards."""
    if layout.chunks is not None:
        return layout
    if cells is not None and len(cells) != len(shape):
        raise ValueError(f"chunks {cells} do not fit the shape {shape}")
    chunks = tuple(max(1, int(x)) for x in cells or default_cells(shape, dtype))
    if layout.shards is not None:
        chunks = tuple(map(largest_divisor, layout.shards, chunks))
    return replace(layout, chunks=chunks)


def _check_writable(where: Local) -> None:
    parent = os.path.dirname(where.path)
    if not os.path.isdir(parent):
        raise FileNotFoundError(
            f"cannot write {where}: the folder {parent} does not exist"
        )
    if os.path.ismount(where.path):
        raise OSError(
            f"cannot write {where}: it is a mount point, which no finished output can "
            "be renamed to. Name a path inside it"
        )
    if not os.access(parent, os.W_OK | os.X_OK):
        raise PermissionError(
            f"cannot write {where}: no permission to write in the folder {parent}"
        )

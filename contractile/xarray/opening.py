"""Files as labelled arrays. xarray reads the labels, and tasks read the values."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np

from contractile.api.creation import open_array
from contractile.storage import expand_paths, valid_ranges
from contractile.storage.checks import BadFileError, ContainerError, explained
from contractile.storage.formats.hdf5.opening import HDF5
from contractile.storage.formats.zarr import transfers
from contractile.storage.formats.zarr.opening import group_format, is_zarr
from contractile.storage.opening import Path, listed_paths, split
from contractile.storage.opening.detection import format_of, suffix_of
from contractile.storage.opening.round_trips import opening
from contractile.storage.places import Local, Place, place, using_options
from contractile.storage.urls import is_url, redacted, redacted_url
from contractile.xarray.encodings import shared_compression, shared_packing
from contractile.xarray.joining import Labelled, common_packing, joined, ordered
from contractile.xarray.skimming import Skimmer
from contractile.xarray.variables import xr

# CF's attributes by which one variable names another that only describes it.
_POINTERS = ("bounds", "climatology", "grid_mapping")
# Splits a URL into its path and what follows: a query, or the rest of an fsspec chain.
_URL_PARTS = re.compile(r"(.*?://(?:\[.*?\])?.*?)/*(\?.*=.*|::.*|)", re.DOTALL)


@overload
def open_labelled(
    paths: Path | Iterable[Path],
    variable: str | None = None,
    *,
    concat_dim: str | None = None,
    decode: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> xr.DataArray: ...
@overload
def open_labelled(
    paths: Path | Iterable[Path],
    variable: list[str],
    *,
    concat_dim: str | None = None,
    decode: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> xr.Dataset: ...
def open_labelled(
    paths: Path | Iterable[Path],
    variable: str | list[str] | None = None,
    *,
    concat_dim: str | None = None,
    decode: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> xr.DataArray | xr.Dataset:
    """A variable of NetCDF files or Zarr groups, with its coordinates and attributes.

    Its data is a `contractile.Array`, decoded as by `contractile.open`.

    Parameters
    ----------
    paths
        A path, a pattern such as ``months/*.nc``, or a list of those. Several files
        are ordered by their coordinate along ``concat_dim``, if they have one.
    variable
        Its name, unless the paths have it, as in ``a.nc:sst``, or there is only one.
        A list of names gives a Dataset.
    concat_dim
        The dimension along which files are joined, which may be a new one. By default
        the one whose coordinate differs between them.
    decode
        As for `contractile.open`. With False, the attributes say how the stored
        numbers are packed. Coordinates are always decoded.
    storage_options
        As for `contractile.open`.
    """
    several = isinstance(variable, list | tuple)
    names: Any = list(variable or ()) if several else [variable]
    if not names:
        raise ValueError("open: the list of variables is empty")
    given = listed_paths(paths)
    with using_options(storage_options, given, "open"):
        expanded = expand_paths(given)
        with opening(expanded):
            arrays, attributes = _open(expanded, names, concat_dim, decode)
    return (
        xr.Dataset({x.name: x for x in arrays}, attrs=attributes)
        if several
        else arrays[0]
    )


def _open(
    paths: list[str], names: list[Any], concat_dim: str | None, decode: bool | None
) -> tuple[list[xr.DataArray], dict[Any, Any]]:
    """Return each variable, and the attributes of the first file."""
    first, *others = [_located(path, names) for path in paths]
    files = [_read(first, None)]
    skimmer = None
    # Undecoded numbers need every file's packing, which only xarray's reading gives.
    if others and first.is_hdf5 and (decode or decode is None):
        skimmer = Skimmer(place(first.file), first.group, files[0].variables)
    files += [_skim(x, files[0], skimmer) or _read(x, files[0]) for x in others]
    arrays = [
        _array([x.variables[n] for x in files], concat_dim, decode)
        for n in range(len(names))
    ]
    return arrays, files[0].attributes


@dataclass(frozen=True)
class _File:
    variables: list[Labelled]
    attributes: dict[Any, Any]


@dataclass(frozen=True)
class _Location:
    """Where some variables lie. A name is empty if the user has left it out."""

    shown: str
    file: str
    group: str
    names: list[str]
    is_zarr: bool

    @property
    def is_hdf5(self) -> bool:
        where = place(self.file)
        return not self.is_zarr and format_of(where, suffix_of(where), False) is HDF5

    def path_of(self, variable: Hashable) -> str:
        name = posixpath.join(self.group, str(variable))
        if not self.is_zarr:
            return f"{self.file}:{name}"
        path, tail = _split_url(self.file)
        return f"{posixpath.join(path, name)}{tail}"


def _array(
    parts: Sequence[Labelled], concat_dim: str | None, decode: bool | None
) -> xr.DataArray:
    first = parts[0]
    dims, coordinates = first.dims, first.coordinates
    if len(parts) == 1 and concat_dim in (None, *dims):
        data = open_array(first.path, decode=decode)
    else:
        dim, parts = ordered(parts, concat_dim)
        if parts[0].is_skimmed:  # The first in their order gives the attributes.
            parts[0] = _read(_located(parts[0].path, [None]), None).variables[0]
        coordinates, stack = joined(parts, dim), dim not in dims
        dims = (dim, *dims) if stack else dims
        paths = [x.path for x in parts]
        data = open_array(paths, axis=dims.index(dim), stack=stack, decode=decode)
    data = data.astype(bool) if all(x.is_boolean for x in parts) else data
    array = xr.DataArray(data, coordinates, dims, first.name, parts[0].attributes)
    array.encoding |= shared_compression(parts[0].storage)
    if decode is not None and not decode:
        array.attrs |= common_packing(parts)
        array.encoding["dtype"] = data.dtype  # So that storing keeps the packing.
    elif data.dtype.kind == "f":
        array.encoding |= shared_packing(data, parts[0].storage.get("dtype"))
        # Results inherit attributes, and other programs would mask a result such as an
        # anomaly by the input's valid range.
        for key in array.attrs.keys() & valid_ranges.ATTRIBUTES:
            array.encoding[key] = array.attrs.pop(key)
    return array


def _located(path: str, names: Sequence[str | None]) -> _Location:
    if (found := split(path)) is None:
        open_array(path)  # This raises the error for a missing file.
    assert found is not None
    file, where, inner, _ = found
    zarr = is_zarr(where) if is_url(file) else os.path.isdir(where.path)
    shown = redacted_url(path)
    if zarr and inner is None and group_format(where) is None:
        file, inner = _parent(file, where), where.name
        if not is_zarr(where := place(file)):
            # This raises a better error if it is no array.
            open_array(path, decode=False)
            raise ValueError(
                f"{shown} is a Zarr array outside any group, so it has no labels: open "
                "it with contractile.open"
            )
    if inner is not None and names != [None]:
        inner = f"{inner}/"  # The path names a group, and the variables lie in it.
    typed = [(inner or "") + (name or "") for name in names]
    groups = {name.strip("/").rpartition("/")[0] for name in typed}
    if len(groups) > 1:
        raise ValueError(
            f"open: the variables {', '.join(typed)} lie in different groups"
        )
    last = [name.rpartition("/")[2] for name in typed]
    return _Location(shown, file, groups.pop(), last, zarr)


def _read(at: _Location, first: _File | None) -> _File:
    with _dataset(at.file, at.group, at.is_zarr) as dataset:
        chosen = [_chosen(dataset, x, at.shown) for x in at.names]
        variables = [Labelled.of(dataset[x], at.path_of(x)) for x in chosen]
        if first is not None:
            variables = list(map(Labelled.sharing, variables, first.variables))
        return _File(variables, dict(dataset.attrs))


def _skim(at: _Location, first: _File, skimmer: Skimmer | None) -> _File | None:
    """Read a file's labels without xarray, if it is enough like the first."""
    where, pairs = place(at.file), zip(at.names, first.variables, strict=True)
    if skimmer is None:
        return None
    if any(name not in ("", x.name) for name, x in pairs):
        return None
    if (found := skimmer.read(where, at.group)) is None:
        return None
    variables = [replace(x, path=at.path_of(x.name)) for x in found]
    return _File(list(map(Labelled.sharing, variables, first.variables)), {})


def _parent(typed: str, where: Place) -> str:
    """Return the path of the folder above, with any credentials that were typed."""
    if isinstance(where, Local):
        return where.parent.path
    path, tail = _split_url(typed)
    return path.removesuffix(where.name) + tail


def _split_url(text: str) -> tuple[str, str]:
    """Split a path or URL where the name of a file inside it would go.

    >>> _split_url("http://host/g.zarr/?key=1"), _split_url("zip://g.zarr::a.zip")
    (('http://host/g.zarr', '?key=1'), ('zip://g.zarr', '::a.zip'))
    """
    found = _URL_PARTS.fullmatch(text) if is_url(text) else None
    return (found[1], found[2]) if found else (text.rstrip("/"), "")


@contextmanager
def _dataset(file: str, group: str, zarr: bool) -> Iterator[xr.Dataset]:
    where = place(file)
    with ExitStack() as stack:
        try:
            if zarr:
                dataset = _open_group(where, group)
            else:
                is_local = isinstance(where, Local)
                given: Any = (
                    where.path if is_local else stack.enter_context(where.open())
                )
                options: dict[str, Any] = {"group": group} if group else {}
                # Indexes would be made for every dimension of each file.
                dataset = xr.open_dataset(
                    given, create_default_indexes=False, **options
                )
        except (OSError, ValueError, KeyError) as error:
            is_status = isinstance(error, OSError) and str(error).startswith("cannot ")
            if is_status or isinstance(error, BadFileError):
                raise
            with suppress(ContainerError):
                # Our own error names the damage, or the extra to install.
                open_array(file, decode=False)
            raise ValueError(
                f"xarray cannot read the labels of {redacted_url(file)}: "
                f"{redacted(str(error))}"
            ) from None
        yield stack.enter_context(dataset)


def _open_group(where: Place, group: str) -> xr.Dataset:
    with explained(f"read {where}"):
        zarr_format = group_format(where)
    is_local = isinstance(where, Local)
    dataset = xr.open_dataset(
        where.path if is_local else transfers.store_at(where, read_only=True),
        engine="zarr",
        group=group or None,
        zarr_format=zarr_format,
        # A web server may not list folders, so allow consolidated metadata there.
        consolidated=False if is_local else None,
        create_default_indexes=False,
        decode_cf=zarr_format != 2,
    )
    if where.is_on_the_web and not dataset.variables:
        raise BadFileError(
            f"{where} is a group whose server lists no arrays in it: consolidate its "
            "metadata, or open one array without labels with contractile.open"
        )
    if zarr_format != 2:
        return dataset
    # xarray would treat Zarr's default fill value, 0, as missing, and so mask
    # coordinates such as the equator and the first time.
    for variable in dataset.variables.values():
        if np.array_equal(variable.attrs.get("_FillValue", 1), 0):
            del variable.attrs["_FillValue"]
    return xr.decode_cf(dataset)


def _chosen(dataset: xr.Dataset, name: str, path: str) -> str:
    if name in dataset.variables:
        return name
    described = {
        str(x.attrs[key])
        for x in dataset.variables.values()
        for key in _POINTERS
        if key in x.attrs
    }
    found = [str(x) for x in dataset.data_vars if x not in described]
    if not name and len(found) == 1:
        return found[0]
    problem = f"has no variable {name}" if name else "needs variable= to name one"
    raise ValueError(
        f"{path} {problem}; its variables are: {', '.join(found) or 'none'}"
    )

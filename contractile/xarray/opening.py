"""Files as labelled arrays. xarray reads the labels, and tasks read the values."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, overload

from contractile.operations.creation import open_array
from contractile.storage import expand_paths
from contractile.storage.checks import ContainerError
from contractile.storage.formats.zarr_files import is_zarr
from contractile.storage.joining import Path
from contractile.storage.opening import split
from contractile.storage.places import Local, is_url, place
from contractile.xarray.joining import Labelled, joined, ordered
from contractile.xarray.variables import xr

# CF's attributes by which one variable names another that only describes it.
_POINTERS = ("bounds", "climatology", "grid_mapping")


@overload
def open_labelled(
    paths: Path | Iterable[Path],
    variable: str | None = None,
    *,
    concat_dim: str | None = None,
) -> xr.DataArray: ...
@overload
def open_labelled(
    paths: Path | Iterable[Path], variable: list[str], *, concat_dim: str | None = None
) -> xr.Dataset: ...
def open_labelled(
    paths: Path | Iterable[Path],
    variable: str | list[str] | None = None,
    *,
    concat_dim: str | None = None,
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
    """
    several = isinstance(variable, list | tuple)
    names: Any = list(variable or ()) if several else [variable]
    if not names:
        raise ValueError("open: the list of variables is empty")
    files: list[_File] = []
    for path in expand_paths(paths):
        files.append(_read(path, names, files[0] if files else None))
    arrays = [
        _array([x.variables[n] for x in files], concat_dim) for n in range(len(names))
    ]
    if several:
        return xr.Dataset({x.name: x for x in arrays}, attrs=files[0].attributes)
    return arrays[0]


@dataclass(frozen=True)
class _File:
    variables: list[Labelled]
    attributes: dict[Any, Any]


def _array(parts: Sequence[Labelled], concat_dim: str | None) -> xr.DataArray:
    first = parts[0]
    dims, coordinates = first.dims, first.coordinates
    if len(parts) == 1 and concat_dim in (None, *dims):
        data = open_array(first.path)
    else:
        dim, parts = ordered(parts, concat_dim)
        stack = dim not in dims
        dims = (dim, *dims) if stack else dims
        paths = [x.path for x in parts]
        data = open_array(paths, axis=dims.index(dim), stack=stack)
        coordinates = joined(parts, dim)
    data = data.astype(bool) if first.is_boolean else data
    return xr.DataArray(data, coordinates, dims, first.name, parts[0].attributes)


def _read(path: str, names: Sequence[str | None], first: _File | None) -> _File:
    if (found := split(path)) is None:
        open_array(path)  # Says what is known of a missing file.
    assert found is not None
    file, where, inner, _ = found
    zarr = is_zarr(where) if is_url(file) else os.path.isdir(where.path)
    if zarr and inner is None and not _is_group(where):
        file, inner = os.path.split(str(where).rstrip("/"))
        if not is_zarr(place(file)):
            raise ValueError(
                f"{path} is a Zarr array outside any group, so it has no labels: open "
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
    group = groups.pop()
    prefix = (file.rstrip("/") + "/" if zarr else f"{file}:") + (group and f"{group}/")
    with _dataset(file, group, zarr) as dataset:
        chosen = [_chosen(dataset, x.rpartition("/")[2], path) for x in typed]
        variables = [Labelled.of(dataset[x], prefix + x) for x in chosen]
        if first is not None:
            variables = list(map(Labelled.sharing, variables, first.variables))
        return _File(variables, dict(dataset.attrs))


def _is_group(folder: Any) -> bool:
    metadata = (folder / "zarr.json").read()
    if metadata is None:
        return (folder / ".zgroup").exists()
    return json.loads(metadata).get("node_type") == "group"


@contextmanager
def _dataset(file: str, group: str, zarr: bool) -> Iterator[xr.Dataset]:
    where = place(file)
    options: dict[str, Any] = {"group": group} if group else {}
    with ExitStack() as stack:
        given: Any = where.path if isinstance(where, Local) else file
        if zarr:
            # A web server lists no folder, so there the group's own list must serve.
            options |= {
                "engine": "zarr",
                "consolidated": None if is_url(file) else False,
            }
        elif not isinstance(where, Local):
            given = stack.enter_context(where.open())
        try:
            # Indexes would be made for every dimension of the file, and for each file.
            dataset = xr.open_dataset(given, create_default_indexes=False, **options)
        except (OSError, ValueError, KeyError) as error:
            with suppress(ContainerError):
                open_array(file)  # Ours names the damage, or the extra to install.
            raise ValueError(
                f"xarray cannot read the labels of {file}: {error}"
            ) from None
        yield stack.enter_context(dataset)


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

"""Labelled arrays computed into memory or into files."""

from __future__ import annotations

import os
import warnings
from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import dask.array as da
import numpy as np

from contractile import driver
from contractile.api.contractions.arguments import Memory
from contractile.storage import Labels, StoredCoordinate
from contractile.storage.decoding import ATTRIBUTES
from contractile.storage.outputs.output_labels import LabelledPath
from contractile.xarray.variables import unloaded, xr

T = TypeVar("T", xr.DataArray, xr.Dataset)

_FILLS = {"_FillValue", "missing_value"}


def compute(obj: T, *, memory: Memory = None, progress: bool | None = None) -> T:
    """`contractile.compute` for a DataArray or a Dataset, which keeps its labels.

    The variables of a Dataset share their work and the budget.

    Examples
    --------
    >>> import xarray as xr
    >>> import contractile as ct
    >>> from contractile.xarray import compute
    >>> x = xr.DataArray(ct.asarray([1.0, 5.0]), coords={"site": ["a", "b"]})
    >>> compute(x - x.mean()).sel(site="b").data
    array(2.)
    """
    _require_labelled("compute", obj)
    result: Any = obj.copy(deep=False)
    variables = [*result.coords.variables.values()]
    if isinstance(result, xr.DataArray):
        variables.append(result.variable)
    else:
        variables += [x.variable for x in result.data_vars.values()]
    pairs = [(x, y.data) for x in variables if (y := unloaded(x)).chunks is not None]
    if pairs:
        arrays = driver.compute(
            *(x for _, x in pairs), memory=memory, progress=progress
        )
        for (variable, _), values in zip(
            pairs, arrays if len(pairs) > 1 else [arrays], strict=True
        ):
            variable.data = values
    return result.load()


def store(
    obj: xr.DataArray | xr.Dataset,
    target: str | os.PathLike[str],
    *,
    memory: Memory = None,
    overwrite: bool = False,
    resume: bool = False,
    job_id: str | None = None,
    progress: bool | None = None,
) -> None:
    """`contractile.store` for a DataArray or a Dataset, with all its labels.

    Parameters
    ----------
    obj
        Its values are stored as they are, without the packing of any file that they
        came from. A DataArray without a name is stored as ``result``.
    target
        ``name.nc`` or ``group.zarr``. For a DataArray also ``name.nc:variable``, or
        ``group.zarr/variable``, which adds it to the group.
    memory, overwrite, resume, job_id, progress
        As for `contractile.store`.
    """
    _require_labelled("store", obj)
    if not isinstance(target, str | os.PathLike):
        raise TypeError(
            f"store: needs a .zarr or .nc path, not {type(target).__name__}"
        )
    # No format has a place for a MultiIndex, but its levels are plain coordinates.
    stacked = [x for x in obj.dims if x in obj.xindexes and obj.xindexes.is_multi(x)]
    obj = obj.reset_index(stacked)
    variables, labels = _outputs(obj, memory)
    driver.store(
        [unloaded(x).data for x in variables],
        [LabelledPath(os.fsdecode(target), x) for x in labels],
        memory=memory,
        overwrite=overwrite,
        resume=resume,
        job_id=job_id,
        progress=progress,
    )


def _require_labelled(caller: str, obj: object) -> None:
    if not isinstance(obj, xr.DataArray | xr.Dataset):
        raise TypeError(
            f"{caller}: needs a DataArray or a Dataset, not {type(obj).__name__}; "
            f"contractile.{caller} takes arrays without labels"
        )


def _outputs(
    obj: xr.DataArray | xr.Dataset, memory: Memory
) -> tuple[list[xr.Variable], list[Labels]]:
    """Return the numeric variables, which tasks write, and the labels of each.

    Variables of times or text are stored with the coordinates.
    """
    data: Mapping[Hashable, xr.Variable]
    if isinstance(obj, xr.DataArray):
        data, attributes = {obj.name: obj.variable}, {}
    else:
        data = {name: x.variable for name, x in obj.data_vars.items()}
        attributes = dict(obj.attrs)
    numbers = {name: x for name, x in data.items() if x.dtype.kind in "biufc"}
    if not numbers:
        raise TypeError("store: needs a variable that holds numbers or booleans")
    small = {
        **obj.coords.variables,
        **{k: x for k, x in data.items() if k not in numbers},
    }
    shared = {str(name): _encoded(x, memory) for name, x in small.items()}
    # As in xarray's files, the group lists the coordinates that no variable lists.
    others = {
        str(k): set(x.dims) for k, x in obj.coords.variables.items() if x.dims != (k,)
    }
    labels, unlisted = [], dict(others)
    for name, x in numbers.items():
        listed = [key for key, dims in others.items() if dims <= set(x.dims)]
        unlisted = {key: dims for key, dims in unlisted.items() if key not in listed}
        own = _attributes(x)
        if listed or len(numbers) < len(data):
            own["coordinates"] = " ".join(listed)
        named = None if name is None else str(name)
        labels.append(Labels(named, _dims(x), own, shared, attributes))
    if unlisted:
        attributes["coordinates"] = " ".join(unlisted)
    return list(numbers.values()), labels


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


def _encoded(variable: xr.Variable, memory: Memory) -> StoredCoordinate:
    variable = variable.to_base_variable()
    if isinstance(variable.data, da.Array):
        variable = variable.copy(data=driver.compute(variable.data, memory=memory))
    if variable.dtype.kind in "MmO":
        variable = _times_as_numbers(variable)
    values = variable.values
    if values.dtype.kind == "S":
        values = np.char.decode(values)
    return StoredCoordinate(_dims(variable), values, _attributes(variable))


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

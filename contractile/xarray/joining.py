"""The order and the coordinates of a variable that several files hold."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from contractile.storage.decoding import ATTRIBUTES, PACKING
from contractile.storage.urls import redacted_url
from contractile.xarray.variables import xr


@dataclass(frozen=True, eq=False)
class Labelled:
    """One file's part of a variable, without its values."""

    path: str = field(repr=False)
    """The path to open. Messages use ``str(self)``, which hides a URL's secrets."""
    name: Hashable
    dims: tuple[Hashable, ...]
    sizes: dict[Hashable, int]
    is_boolean: bool
    """xarray stores booleans as bytes, with an attribute that says so."""
    coordinates: dict[Hashable, xr.Variable]
    attributes: dict[Any, Any]
    packing: dict[str, Any]
    """The decoding attributes, which xarray has moved into ``encoding``."""
    storage: dict[str, Any]
    """The rest of its ``encoding``."""
    is_skimmed: bool = False
    """Whether its attributes, and those of its coordinates, are another file's."""

    def __str__(self) -> str:
        return redacted_url(self.path)

    @classmethod
    def of(cls, array: xr.DataArray, path: str) -> Labelled:
        if array.dtype.kind not in "biufc":
            raise TypeError(
                f"{redacted_url(path)} has dtype {array.dtype}, but must hold numbers"
            )
        coordinates = {key: x.load() for key, x in array.coords.variables.items()}
        return cls(
            path,
            array.name,
            array.dims,
            dict(array.sizes),
            array.dtype == bool,
            coordinates,
            dict(array.attrs),
            {k: x for k, x in array.encoding.items() if k in ATTRIBUTES},
            {k: x for k, x in array.encoding.items() if k not in ATTRIBUTES},
        )

    def sharing(self, first: Labelled) -> Labelled:
        """Return a copy that reuses the first file's coordinates where they are equal.

        This avoids holding a grid for each file. Raises ValueError if the two parts
        differ in name, dimensions or the names of their coordinates.
        """
        names = [sorted(map(str, x.coordinates)) for x in (self, first)]
        facts: list[tuple[str, Any, Any]] = [
            ("variable is", self.name, first.name),
            ("dimensions are", self.dims, first.dims),
            ("coordinates are", names[0], names[1]),
        ]
        for what, ours, theirs in facts:
            if not np.array_equal(ours, theirs):
                raise _misfit(self, first, f"its {what} {ours}, not {theirs}")
        shared = {
            k: x for k, x in first.coordinates.items() if _alike(x, self.coordinates[k])
        }
        return replace(self, coordinates=self.coordinates | shared)


def ordered(
    parts: Sequence[Labelled], dim: Hashable
) -> tuple[Hashable, list[Labelled]]:
    """Return the dimension to join, inferred if None, and the parts sorted on it."""
    dim = _differing(parts) if dim is None else dim
    if dim not in parts[0].coordinates:
        return dim, list(parts)
    values = {x: x.coordinates[dim].values.ravel() for x in parts}
    seen: dict[Any, Labelled] = {}
    for part in parts:
        for label in values[part].tolist():
            if (other := seen.setdefault(label, part)) is not part:
                shown = values[part][values[part].tolist().index(label)]
                raise ValueError(f"{part} repeats the {dim} {shown} of {other}")
    filled = [x for x in parts if values[x].size] or [parts[0]]
    for part in filled[1:]:
        if (own := _kind(values[part])) != (kind := _kind(values[filled[0]])):
            raise _misfit(part, filled[0], f"its {dim} holds {own}, not {kind}")
    long = [x for x in values.values() if x.size > 1]
    falling = bool(long) and all((x[:-1] > x[1:]).all() for x in long)
    if len(filled) > 1:
        filled.sort(key=lambda x: values[x][0], reverse=falling)
    if falling or all((x[:-1] <= x[1:]).all() for x in long):
        for before, after in pairwise(filled):
            if (values[before][-1] > values[after][0]) != falling:
                raise ValueError(
                    f"{after} overlaps {before}: its {dim} starts at "
                    f"{values[after][0]}, and the other's ends at {values[before][-1]}"
                )
    return dim, filled


def joined(parts: Sequence[Labelled], dim: Hashable) -> dict[Hashable, xr.Variable]:
    """Join the parts' coordinates along ``dim``.

    A scalar that differs between the files becomes a coordinate along ``dim``.
    """
    found = {}
    for name, first in parts[0].coordinates.items():
        each = [x.coordinates[name].to_base_variable() for x in parts]
        odd = [x for x in parts if not _alike(x.coordinates[name], first)]
        if dim in first.dims or name == dim or (odd and not first.dims):
            if dim not in first.dims and dim in parts[0].dims:
                sizes = (x.sizes[dim] for x in parts)
                each = [x.set_dims({dim: n}) for x, n in zip(each, sizes, strict=True)]
            _require_same_units(parts, name)
            first = xr.Variable.concat(each, dim)
            first.encoding = _joined_encoding(each)
        elif odd:
            raise _misfit(odd[0], parts[0], f"its coordinate {name} differs")
        found[name] = first
    return found


def common_packing(parts: Sequence[Labelled]) -> dict[str, Any]:
    """Return the attributes that decode all parts, or raise if they differ."""
    first = parts[0]
    for part in parts:
        for key in sorted(first.packing.keys() | part.packing.keys()):
            ours, theirs = part.packing.get(key), first.packing.get(key)
            if str(ours) != str(theirs):
                raise _misfit(part, first, f"its {key} is {ours}, not {theirs}")
    return first.packing


def _require_same_units(parts: Sequence[Labelled], name: Hashable) -> None:
    stated = [(x, x.coordinates[name].attrs.get("units")) for x in parts]
    stated = [(part, units) for part, units in stated if units]
    for part, units in stated:
        if units != stated[0][1]:
            difference = f"the units of its {name} are {units}, not {stated[0][1]}"
            raise _misfit(part, stated[0][0], difference)


def _joined_encoding(variables: Sequence[xr.Variable]) -> dict[Any, Any]:
    """Adapt the first file's encoding of a coordinate to hold every file's values.

    Its packing, or a narrow dtype for times counted from its own start, may fit only
    its own values.
    """
    encoding = dict(variables[0].encoding)
    keys = ("dtype", "units", "scale_factor", "add_offset")
    if len({tuple(str(x.encoding.get(key)) for key in keys) for x in variables}) == 1:
        return encoding
    if "units" in encoding and "dtype" in encoding and PACKING.isdisjoint(encoding):
        is_float = np.dtype(encoding["dtype"]).kind == "f"
        return encoding | {"dtype": np.dtype("f8" if is_float else "i8")}
    return {k: x for k, x in encoding.items() if k != "dtype" and k not in ATTRIBUTES}


def _differing(parts: Sequence[Labelled]) -> Hashable:
    first = parts[0]
    differing = [
        name
        for name, x in first.coordinates.items()
        if any(part.coordinates[name] is not x for part in parts)
    ]
    found = [x for x in differing if x in first.dims]
    found = found or [x for x in differing if not first.coordinates[x].dims]
    # If the times differ, the files are a time series: any other difference is an
    # error.
    times = [x for x in found if first.coordinates[x].dtype.kind == "M" or x == "time"]
    if len(times or found) == 1:
        return (times or found)[0]
    names = " and ".join(map(str, found)) or "no coordinate of a dimension"
    raise ValueError(
        f"{first} and {parts[-1]} have no order, as the files differ "
        f"in {names}: name the dimension to join with concat_dim="
    )


def _kind(values: np.ndarray) -> str:
    if calendar := getattr(values[0], "calendar", None):
        return f"dates of the {calendar} calendar"
    kinds = {"M": "NumPy's dates", "m": "durations"} | dict.fromkeys("biuf", "numbers")
    return kinds.get(values.dtype.kind, "text")


def _alike(one: xr.Variable, other: xr.Variable) -> bool:
    if one is other or (one.dims, one.shape) != (other.dims, other.shape):
        return one is other
    if one.dtype != other.dtype and one.dtype.kind == other.dtype.kind == "f":
        # One file may hold in single precision what another holds in double.
        return np.array_equal(
            np.float32(one.values), np.float32(other.values), equal_nan=True
        )
    return one.equals(other)


def _misfit(part: Labelled, first: Labelled, difference: str) -> ValueError:
    return ValueError(f"{part} does not fit {first}: {difference}")

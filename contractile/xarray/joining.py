"""The order and the coordinates of a variable that several files hold."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from contractile.xarray.variables import xr


@dataclass(frozen=True, eq=False)
class Labelled:
    """One file's part of a variable, without its values."""

    path: str
    name: Hashable
    dims: tuple[Hashable, ...]
    sizes: dict[Hashable, int]
    is_boolean: bool
    """xarray stores booleans as bytes, with an attribute that says so."""
    coordinates: dict[Hashable, xr.Variable]
    attributes: dict[Any, Any]

    @classmethod
    def of(cls, array: xr.DataArray, path: str) -> Labelled:
        if array.dtype.kind not in "biufc":
            raise TypeError(f"{path} has dtype {array.dtype}, but must hold numbers")
        coordinates = {key: x.load() for key, x in array.coords.variables.items()}
        return cls(
            path,
            array.name,
            array.dims,
            dict(array.sizes),
            array.dtype == bool,
            coordinates,
            dict(array.attrs),
        )

    def sharing(self, first: Labelled) -> Labelled:
        """With the first file's own coordinates where they are equal, which saves
        keeping a grid for each file. It raises if the two are not one variable."""
        names = [sorted(map(str, x.coordinates)) for x in (self, first)]
        facts: list[tuple[str, Any, Any]] = [
            ("variable is", self.name, first.name),
            ("dimensions are", self.dims, first.dims),
            ("units are", self.attributes.get("units"), first.attributes.get("units")),
            ("coordinates are", names[0], names[1]),
        ]
        for what, ours, theirs in facts:
            if not (ours is None or theirs is None or np.array_equal(ours, theirs)):
                raise _misfit(self, first, f"its {what} {ours}, not {theirs}")
        shared = {
            k: x for k, x in first.coordinates.items() if _alike(x, self.coordinates[k])
        }
        return replace(self, coordinates=self.coordinates | shared)


def ordered(
    parts: Sequence[Labelled], dim: Hashable
) -> tuple[Hashable, list[Labelled]]:
    """The dimension to join, found if it is None, and the parts in order along it."""
    dim = _differing(parts) if dim is None else dim
    if dim not in parts[0].coordinates:
        return dim, list(parts)
    values = {x: x.coordinates[dim].values.ravel() for x in parts}
    seen: dict[Any, Labelled] = {}
    for part in parts:
        for label in values[part].tolist():
            if (other := seen.setdefault(label, part)) is not part:
                shown = values[part][values[part].tolist().index(label)]
                raise ValueError(
                    f"{part.path} repeats the {dim} {shown} of {other.path}"
                )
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
                    f"{after.path} overlaps {before.path}: its {dim} starts at "
                    f"{values[after][0]}, and the other's ends at {values[before][-1]}"
                )
    return dim, filled


def joined(parts: Sequence[Labelled], dim: Hashable) -> dict[Hashable, xr.Variable]:
    """A scalar that differs between the files becomes a coordinate along ``dim``."""
    found = {}
    for name, first in parts[0].coordinates.items():
        each = [x.coordinates[name].to_base_variable() for x in parts]
        odd = [x for x in parts if not _alike(x.coordinates[name], first)]
        if dim in first.dims or name == dim or (odd and not first.dims):
            if dim not in first.dims and dim in parts[0].dims:
                sizes = (x.sizes[dim] for x in parts)
                each = [x.set_dims({dim: n}) for x, n in zip(each, sizes, strict=True)]
            first = xr.Variable.concat(each, dim)
        elif odd:
            raise _misfit(odd[0], parts[0], f"its coordinate {name} differs")
        found[name] = first
    return found


def _differing(parts: Sequence[Labelled]) -> Hashable:
    first = parts[0]
    differing = [
        name
        for name, x in first.coordinates.items()
        if any(part.coordinates[name] is not x for part in parts)
    ]
    found = [x for x in differing if x in first.dims]
    found = found or [x for x in differing if not first.coordinates[x].dims]
    # If times differ, so that the files follow each other, any other is a misfit.
    times = [x for x in found if first.coordinates[x].dtype.kind == "M" or x == "time"]
    if len(times or found) == 1:
        return (times or found)[0]
    names = " and ".join(map(str, found)) or "no coordinate of a dimension"
    raise ValueError(
        f"{first.path} and {parts[-1].path} have no order, as the files differ "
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
    return ValueError(f"{part.path} does not fit {first.path}: {difference}")

"""What must be arranged and checked before labelled values are appended to a group."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from contractile import driver
from contractile.api.array import as_array
from contractile.api.contractions.arguments import Memory
from contractile.dask_interop.inputs import from_node
from contractile.ir import build
from contractile.storage import wrap_source
from contractile.storage.checks import BadFileError, explained
from contractile.storage.outputs.existing_groups import StoredArray, arrays_of
from contractile.storage.places import Place
from contractile.xarray import packing
from contractile.xarray.encodings import Encoding
from contractile.xarray.variables import xr

_CALENDARS = {
    "gregorian": "standard",
    "proleptic_gregorian": "standard",
    "365_day": "noleap",
    "366_day": "all_leap",
}


class Group:
    """A Zarr group that is to be appended to along ``dim``."""

    def __init__(self, place: Place, dim: str) -> None:
        self._place, self.dim = place, dim
        with explained(f"read {place}"):
            self._arrays = arrays_of(place)
        if not any(dim in x.dims for x in self._arrays.values()):
            raise BadFileError(f"cannot append to {place}: it has no dimension {dim}")

    def fitted(self, name: Hashable, variable: xr.Variable) -> xr.Variable:
        """Return a variable with its dimensions in the order that the group has."""
        old = self._old(name)
        if sorted(old.dims) != sorted(map(str, variable.dims)):
            raise old.mismatch("dimensions", old.dims, variable.dims)
        return variable.transpose(*old.dims)

    def encoding(self, name: Hashable, variable: xr.Variable) -> Encoding:
        """Return the encoding that the group's array has, which new values must get."""
        old = self._old(name)
        found = old.attributes
        if old.dtype.kind not in "biufc":
            return {}
        encoding = {x: found[x] for x in packing.KEYS - {"dtype"} if x in found}
        if variable.dtype.kind in "MmO":
            _check_calendar(old, variable)
            times = {x: found[x] for x in ("units", "calendar") if x in found}
            return times | {"dtype": old.dtype}
        if " since " in str(found.get("units")) and "units" not in variable.attrs:
            raise old.mismatch("units", found["units"], "none")
        if not encoding and variable.dtype.kind == "f" and old.dtype.kind in "biu":
            raise old.mismatch("dtype", old.dtype, variable.dtype)
        if not packing.KEYS.isdisjoint(variable.attrs):  # The numbers are still packed.
            return {"dtype": old.dtype}
        return encoding | {"dtype": old.dtype}

    def dtype(self, name: Hashable) -> np.dtype:
        return self._old(name).dtype

    def check_unchanged(self, name: Hashable, stored: Any, memory: Memory) -> None:
        """Raise unless a variable that lacks the dimension is as the group has it."""
        old = self._old(name)
        if (shape := np.shape(stored)) != old.shape:
            raise old.mismatch("shape", old.shape, shape)
        theirs = as_array(from_node(build.load(wrap_source(old.array))))
        same = (theirs == stored) | ((theirs != theirs) & (stored != stored))
        if not driver.compute(same.all(), memory=memory):
            raise BadFileError(
                f"cannot append to {self._place}: it has other values of {name}, which "
                f"lacks the dimension {self.dim}"
            )

    def _old(self, name: Hashable) -> StoredArray:
        if str(name) not in self._arrays:
            raise BadFileError(
                f"cannot append to {self._place}: it has no array {name}"
            )
        return self._arrays[str(name)]


def _check_calendar(old: StoredArray, variable: xr.Variable) -> None:
    if variable.dtype.kind == "m" or not variable.size:
        return
    if " since " not in str(units := old.attributes.get("units")):
        raise old.mismatch("units", units, "dates")
    theirs = str(old.attributes.get("calendar", "standard")).lower()
    ours = getattr(variable.values.flat[0], "calendar", "standard")
    if _CALENDARS.get(theirs, theirs) != _CALENDARS.get(ours, ours):
        raise old.mismatch("calendar", theirs, ours)

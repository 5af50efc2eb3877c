"""NetCDF-4 outputs.

HDF5 allows one writer. So the driver alone makes the file, with each variable in one
contiguous run of bytes, and tasks fill those runs as they would a ``.npy`` file. If
the target names a variable of a file that exists, the driver then merges the two files.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
from typing import Any

from contractile.extras import require
from contractile.storage import disk
from contractile.storage.checks import BadDtypeError, listed
from contractile.storage.outputs import inherited_permissions, netcdf_merging
from contractile.storage.outputs import netcdf_contents as contents
from contractile.storage.outputs.destinations import Destination
from contractile.storage.outputs.file_output import Note, OneFile
from contractile.storage.outputs.output_labels import Shared, Variable
from contractile.storage.places import Local, Place, digest

_SEALED = "netcdf.json"


class NetcdfFile(OneFile):
    """One variable. The first of a file makes and publishes it for all.

    ``is_named`` says that the target names the variable, and not the whole file.
    """

    def __init__(
        self, place: Local, variable: Variable, tiled: bool, is_named: bool
    ) -> None:
        require("h5py", "netcdf")
        require("h5netcdf", "netcdf")
        dtype = variable.dtype
        if dtype.kind == "c" or (dtype.kind == "f" and dtype.itemsize not in (4, 8)):
            raise BadDtypeError(
                f"cannot write {place}: NetCDF has no dtype {dtype}. Write a .npy or "
                ".zarr output, or cast the result with astype"
            )
        super().__init__(place, variable.shape, dtype, tiled)
        self.variable, self._members = variable, [self]
        self.is_named = is_named
        self._ledger = Note(place, "jobs")

    def admit(self, other: Destination) -> bool:
        if not (isinstance(other, NetcdfFile) and other.place == self.place):
            return False
        other.tiles = f"tiles-{len(self._members)}"
        self._members.append(other)
        Shared.of(self._variables)
        return True

    def exists(self) -> bool:
        if not (self._adds and self.place.exists()):
            return super().exists()
        if not contents.is_hdf5(self.place):
            return False  # It is refused for what it is.
        with contents.reading(self.place) as file:
            return any(name in file.variables for name in self._names)

    def check_nothing_else_lost(self) -> None:
        if not self.place.exists():
            return
        if self._adds:
            dtypes = {x.name: x.dtype for x in self._variables}
            addition = netcdf_merging.Addition(dtypes, Shared.of(self._variables))
            netcdf_merging.check_fits(self.place, addition)
        elif (others := self._others()) and not contents.written_by_jobs(
            self.place, others
        ):
            raise FileExistsError(
                f"cannot write {self.place}: it holds {listed(others)}, which no job "
                "has written, so it is never replaced. Remove it, or add to it with "
                f"the output {self.place}:{self.variable.name}"
            )

    def replaced(self) -> str:
        if self._adds:
            return f"only {listed(self._names)} in it"
        if not (others := self._others()):
            return "it"
        return (
            f"the whole file, with {listed(others)}, or add to it with the output "
            f"{self.place}:{self.variable.name}"
        )

    def holds(self, job: str) -> bool:
        if super().holds(job):
            return True
        receipts = self._receipts() if self._adds and self.place.exists() else {}
        entries = (receipts.get(name, ("", "")) for name in self._names)
        return all(digest(job, state) == receipt for state, receipt in entries)

    def identity(self) -> str:
        return f"NetCDF of {'; '.join(x.identity() for x in self._variables)}"

    def needed(self) -> int:
        staged = sum(map(OneFile.needed, self._members))
        if not (self._adds and self.place.exists()):
            return staged
        added = sum(math.prod(x.shape) * x.dtype.itemsize for x in self._variables)
        return staged + os.path.getsize(self.place.path) + added

    def make(self, data: Local) -> None:
        shared = Shared.of(self._variables)
        # The staging has a lock of its own, and HDF5 fails where there are none.
        h5netcdf = require("h5netcdf", "netcdf")
        with h5netcdf.File(data.path, "w", locking=False) as file:
            file.dimensions = shared.lengths
            file.attrs.update(shared.attributes)
            for name, x in shared.coordinates.items():
                contents.create_coordinate(file, name, x)
            for variable in self._variables:
                _reserve(file, variable)
        data.flush()

    def intact(self, work: Place) -> bool:
        try:
            return all(OneFile.intact(member, work) for member in self._members)
        except (OSError, KeyError):  # HDF5 refuses a file that has been cut short.
            return False

    def offset(self, data: Local) -> int:
        h5py = require("h5py", "netcdf")
        with h5py.File(data.path, "r", locking=False) as file:
            dataset = contents.dataset_of(file, self.variable.name)
            return dataset.id.get_offset() if dataset.size else 0

    def seal(self, work: Place, job: str) -> None:
        # A later job, with other variables, may be the one that has to publish this.
        added = self._names if self._adds else []
        (work / _SEALED).write(json.dumps({"job": job, "added": added}).encode())
        if not (added and self.place.exists()):
            super().seal(work, job)
        (work / "data").flush()

    def publish(self, work: Place) -> None:
        data, merged = Local(work.path) / "data", Local(work.path) / "merged"
        # A release that wrote no such file may have sealed the work.
        sealed = json.loads((work / _SEALED).read() or b"{}")
        added = sealed.get("added", self._names if self._adds else [])
        if not (added and data.exists() and self.place.exists()):
            super().publish(work)
            return
        merged.remove()
        receipts = self._receipts()
        netcdf_merging.merge(self.place, data, added, merged)
        state = merged.state()
        receipts |= dict.fromkeys(added, (state, digest(sealed.get("job"), state)))
        ledger = {"state": state, "variables": receipts}
        self._ledger.write(merged, json.dumps(ledger).encode())
        inherited_permissions.inherit(merged, self.place)
        disk.move(merged.path, self.place.path)
        data.remove()

    def _receipts(self) -> dict[str, tuple[str, str]]:
        """Give, by variable, the state in which its job left the file, and the digest
        of that job and that state. Adding another variable keeps them valid."""
        state = self.place.state()
        for text in self._ledger.read():
            with contextlib.suppress(ValueError, KeyError, TypeError):
                if (ledger := json.loads(text))["state"] == state:
                    return {x: (a, b) for x, (a, b) in ledger["variables"].items()}
        if not (found := self._receipt.read()) or not contents.is_hdf5(self.place):
            return {}
        with contents.reading(self.place) as file:
            entry = (state, found[0].decode(errors="replace"))
            return dict.fromkeys(contents.data_names(file), entry)

    def _others(self) -> set[str]:
        """Find the data in the old file that the new one has nothing in place of."""
        ours = {*self._names, *Shared.of(self._variables).coordinates}
        return contents.data_names_at(self.place) - ours

    @property
    def _adds(self) -> bool:
        """Whether the rest of an old file is to stay."""
        return all(member.is_named for member in self._members)

    @property
    def _names(self) -> list[str]:
        return [variable.name for variable in self._variables]

    @property
    def _variables(self) -> list[Variable]:
        return [member.variable for member in self._members]


def _reserve(file: Any, variable: Variable) -> None:
    name, dims, dtype = variable.name, variable.dims, variable.dtype
    stored = contents.create(
        file, name, dims, dtype, variable.attributes, fill_time="never"
    )
    if 0 not in variable.shape:
        # HDF5 gives a dataset its place in the file at the first write.
        stored[tuple(length - 1 for length in variable.shape)] = 0

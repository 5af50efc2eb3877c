"""NetCDF-4 outputs: a new file, or variables that are added to one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from contractile.extras import require
from contractile.storage.checks import BadDtypeError, listed
from contractile.storage.outputs import netcdf_contents as contents
from contractile.storage.outputs import netcdf_merging
from contractile.storage.outputs.dataset_files import DatasetFile
from contractile.storage.outputs.layouts import OutputLayout
from contractile.storage.outputs.output_labels import Shared, Variable
from contractile.storage.places import Local


class NetcdfFile(DatasetFile):
    """One variable. ``is_named`` says that the target names it, not the whole file."""

    def __init__(
        self,
        place: Local,
        variable: Variable,
        tiled: bool,
        is_named: bool,
        layout: OutputLayout,
    ) -> None:
        require("h5py", "netcdf")
        require("h5netcdf", "netcdf")
        dtype = variable.dtype
        if dtype.kind == "c" or (dtype.kind == "f" and dtype.itemsize not in (4, 8)):
            raise BadDtypeError(
                f"cannot write {place}: NetCDF has no dtype {dtype}. Write a .npy or "
                ".zarr output, or cast the result with astype"
            )
        super().__init__(place, variable.name, variable.shape, dtype, tiled, layout)
        self.variable, self.is_named = variable, is_named

    def check_members(self) -> None:
        Shared.of(self._variables)

    def exists(self) -> bool:
        if not (self.adds and self.place.exists()):
            return super().exists()
        if not contents.is_hdf5(self.place):
            return False  # It is refused for what it is.
        with contents.reading(self.place) as file:
            return any(name in file.variables for name in self.names)

    def check_nothing_else_lost(self) -> None:
        if not self.place.exists():
            return
        if self.adds:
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
        if self.adds:
            return f"only {listed(self.names)} in it"
        if not (others := self._others()):
            return "it"
        return (
            f"the whole file, with {listed(others)}, or add to it with the output "
            f"{self.place}:{self.variable.name}"
        )

    def identity(self) -> str:
        texts = (x.variable.identity() + x.storage() for x in self.members)
        return f"NetCDF of {'; '.join(texts)}"

    def make(self, data: Local) -> None:
        shared = Shared.of(self._variables)
        # The staging has a lock of its own, and HDF5 fails where there are none.
        h5netcdf = require("h5netcdf", "netcdf")
        with h5netcdf.File(data.path, "w", locking=False) as file:
            file.dimensions = shared.lengths
            file.attrs.update(shared.attributes)
            for name, x in shared.coordinates.items():
                contents.create_coordinate(file, name, x)
            for member in self.members:
                ours = member.variable
                given = ours.name, ours.dims, ours.dtype, ours.attributes
                member.reserve(contents.create(file, *given, **member.creation()))
        data.flush()

    def data_names(self) -> set[str]:
        return contents.data_names_at(self.place)

    def dataset_in(self, file: Any) -> Any:
        return contents.dataset_of(file, self.name)

    def merge(self, staged: Local, names: Sequence[str], merged: Local) -> None:
        netcdf_merging.merge(self.place, staged, names, merged)

    def _others(self) -> set[str]:
        """Find the data in the old file that the new one has nothing in place of."""
        ours = {*self.names, *Shared.of(self._variables).coordinates}
        return self.data_names() - ours

    @property
    def _variables(self) -> list[Variable]:
        return [member.variable for member in self.members]

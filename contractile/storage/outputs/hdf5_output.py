"""Outputs that are datasets of a plain HDF5 file, whose other contents always stay."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from contractile.contraction import Shape
from contractile.escaping import printable
from contractile.extras import require
from contractile.storage.checks import BadFileError, listed
from contractile.storage.outputs import netcdf_contents as contents
from contractile.storage.outputs.dataset_files import DatasetFile, check_closed
from contractile.storage.outputs.layouts import OutputLayout
from contractile.storage.places import Local


class Hdf5File(DatasetFile):
    """One dataset, whose ``name`` is its path in the file."""

    def __init__(
        self,
        place: Local,
        name: str,
        shape: Shape,
        dtype: np.dtype,
        tiled: bool,
        layout: OutputLayout,
    ) -> None:
        self._h5py = require("h5py", "hdf5")
        parts = name.strip("/").split("/")
        if {"", ".", ".."} & set(parts) or printable(name) != name:
            raise BadFileError(f"{name!r} cannot name a dataset")
        super().__init__(place, "/".join(parts), shape, dtype, tiled, layout)

    def check_members(self) -> None:
        *others, new = self.names
        for name in others:
            if f"{new}/".startswith(f"{name}/") or name.startswith(f"{new}/"):
                raise ValueError(
                    f"store: the targets {self.place}:/{name} and {self.place}:/{new} "
                    "overlap, so writing one would destroy the other"
                )

    def exists(self) -> bool:
        if not (self.place.exists() and contents.is_hdf5(self.place)):
            return False  # Any other file is refused for what it is.
        with self.place.open() as stream, self._h5py.File(stream, "r") as file:
            self._check_names(file, self.names)
            return any(file.get(x, getlink=True) is not None for x in self.names)

    def check_nothing_else_lost(self) -> None:
        if self.place.exists():
            self._check_fits(self.names)

    def replaced(self) -> str:
        return f"only {listed(self.names)} in it"

    def identity(self) -> str:
        texts = (f"{x.name} {x.shape} {x.dtype}{x.storage()}" for x in self.members)
        return f"HDF5 of {'; '.join(texts)}"

    def make(self, data: Local) -> None:
        with self._h5py.File(data.path, "w", locking=False) as file:
            for x in self.members:
                x.reserve(file.create_dataset(x.name, x.shape, x.dtype, **x.creation()))
        data.flush()

    def data_names(self) -> set[str]:
        names: set[str] = set()
        with self.place.open() as stream, self._h5py.File(stream, "r") as file:
            file.visit(names.add)
        return names

    def dataset_in(self, file: Any) -> Any:
        return file[self.name]

    def merge(self, staged: Local, names: Sequence[str], merged: Local) -> None:
        self._check_fits(names)
        with (
            self._h5py.File(staged.path, "r", locking=False) as new,
            self._h5py.File(merged.path, "r+", locking=False) as file,
        ):
            for name in names:
                if (link := file.get(name, getlink=True)) is not None:
                    if isinstance(link, self._h5py.HardLink):
                        contents.detach_scales(file[name])
                    del file[name]
                folder, _, last = f"/{name}".rpartition("/")
                new.copy(name, file.require_group(folder or "/"), last)

    def _check_fits(self, names: Sequence[str]) -> None:
        if not contents.is_hdf5(self.place):
            raise BadFileError(
                f"cannot write a dataset into {self.place}: it is not an HDF5 file. "
                "Remove it, or choose another file"
            )
        check_closed(self.place)
        with self.place.open() as stream, self._h5py.File(stream, "r") as file:
            self._check_names(file, names)

    def _check_names(self, file: Any, names: Sequence[str]) -> None:
        for name in names:
            if problem := self._obstacle(file, name):
                raise BadFileError(
                    f"cannot write /{name} into {self.place}: {problem}. Choose "
                    "another name"
                )

    def _obstacle(self, file: Any, name: str) -> str | None:
        """Say what other data lies in the way of a dataset, if any does."""
        h5py, path = self._h5py, ""
        for part in name.split("/"):
            path = f"{path}/{part}"
            if (link := file.get(path, getlink=True)) is None:
                return None
            is_last = path == f"/{name}"
            if not isinstance(link, h5py.HardLink):
                return None if is_last else f"{path} is a link"
            if not is_last and not isinstance(file[path], h5py.Group):
                return f"{path} is not a group"
        if not isinstance(file[path], h5py.Dataset):
            return "that is a group, which is never replaced"
        return "that labels other datasets' axes" if file[path].is_scale else None

"""Read a dataset's header through h5py's low-level API.

This layer exists for speed: h5py's high-level objects take longer than HDF5 itself.
Against them it saves 11% of the CPU time of a product over 48 NetCDF files of 1 MB,
and 30% of a sum over 300 small ones. On a job over one large file it saves nothing.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from contractile.extras import require


class Types(NamedTuple):
    dtype: np.dtype
    in_memory: Any
    """HDF5's type for an array of that dtype."""
    verbatim: bool
    """Whether the stored bytes are such an array's."""


class Node:
    """An open dataset. HDF5 closes it when the last reference goes."""

    __slots__ = ("_attributes", "_properties", "_space", "_types", "id")

    def __init__(self, identifier: Any) -> None:
        self.id = identifier
        self._attributes: set[bytes] | None = None
        self._types: Types | None = None
        self._space: tuple[Any, Any] | None = None
        self._properties = None

    @property
    def attributes(self) -> set[bytes]:
        """The names of its attributes."""
        if self._attributes is None:
            self._attributes = set()
            library().h5a.iterate(self.id, self._attributes.add)
        return self._attributes

    def attribute(self, name: bytes, least: int = 1) -> np.ndarray | None:
        """Read an attribute as a vector, if it exists and has ``least`` values."""
        if name not in self.attributes:
            return None
        attribute = library().h5a.open(self.id, name)
        if (count := attribute.get_space().get_simple_extent_npoints()) < least:
            return None
        dtype, in_memory, _ = _types(attribute.get_type())
        values = np.zeros(count, dtype)
        attribute.read(values, in_memory)
        return values.ravel()

    def some_attributes(self, names: frozenset[bytes]) -> dict[str, np.ndarray]:
        found = {}
        for name in self.attributes & names:
            if (values := self.attribute(name)) is not None:
                found[name.decode()] = values
        return found

    @property
    def shape(self) -> Any:
        """Its shape, or None for a null dataspace."""
        return self._extent()[1]

    def _extent(self) -> tuple[Any, Any]:
        if self._space is None:
            space = self.id.get_space()
            self._space = space, space.get_simple_extent_dims()
        return self._space

    @property
    def types(self) -> Types:
        self._types = self._types or _types(self.id.get_type())
        return self._types

    @property
    def properties(self) -> Any:
        """The properties with which it was created."""
        if self._properties is None:
            self._properties = self.id.get_create_plist()
        return self._properties

    @property
    def dataset(self) -> Any:
        """The same dataset in h5py's high-level API."""
        return library().Dataset(self.id, readonly=True)

    def is_unlimited(self, axis: int) -> bool:
        most = self._extent()[0].get_simple_extent_dims(True) or ()
        return most[axis : axis + 1] == (library().h5s.UNLIMITED,)

    @property
    def name(self) -> str:
        """Its name without its groups, which is empty if no link leads to it."""
        path = library().h5i.get_name(self.id) or b""
        return path.rpartition(b"/")[2].decode(errors="replace")

    def numbers(self) -> np.ndarray | None:
        """Read its values, if they are real numbers."""
        dtype, in_memory, _ = self.types
        if dtype.kind not in "iuf":
            return None
        values, everything = np.empty(self.shape, dtype), library().h5s.ALL
        self.id.read(everything, everything, values, in_memory)
        return values

    def follow(self, reference: Any) -> Any:
        """Open the dataset that a reference names. Those in a copy may dangle."""
        h5py = library()
        try:
            target = h5py.h5r.dereference(reference, self.id)
        except (KeyError, OSError, RuntimeError, TypeError, ValueError):
            return None
        return target if isinstance(target, h5py.h5d.DatasetID) else None


@functools.cache
def library() -> ModuleType:
    return require("h5py", "hdf5")


def _types(stored: Any) -> Types:
    """Translate an HDF5 type, through a cache because translating is slow."""
    if not (cell := _translated(stored.encode())):
        dtype, create = stored.dtype, library().h5t.py_create
        verbatim = dtype.kind in "biufc" and stored == create(dtype, logical=True)
        cell.append(Types(dtype, create(dtype), verbatim))
    return cell[0]


@functools.lru_cache(256)
def _translated(encoded: bytes) -> list[Types]:
    return []

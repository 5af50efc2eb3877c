"""A dataset's header through h5py's low-level API.

Its high-level objects take several times as long as HDF5 itself, which shows when
thousands of small files are opened.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np


class Node:
    """An open dataset or group. Whoever makes one has found that h5py is installed."""

    def __init__(self, identifier: Any) -> None:
        import h5py

        self.id, self._h5py = identifier, h5py
        names: list[bytes] = []
        h5py.h5a.iterate(identifier, names.append)
        self.attributes = {name.decode(errors="replace") for name in names}
        """Their names."""

    def attribute(self, name: str) -> np.ndarray | None:
        """The values in one dimension; None if it is absent or empty."""
        if name not in self.attributes:
            return None
        attribute = self._h5py.h5a.open(self.id, name.encode())
        if (shape := attribute.shape) is None:
            return None
        values = np.zeros(shape, dtype := attribute.dtype)
        attribute.read(values, _memory_type(dtype))
        return values.ravel()

    def some_attributes(self, names: frozenset[str]) -> dict[str, np.ndarray]:
        values = {name: self.attribute(name) for name in self.attributes & names}
        return {name: x for name, x in values.items() if x is not None}

    @functools.cached_property
    def _space(self) -> Any:
        return self.id.get_space()

    @functools.cached_property
    def shape(self) -> Any:
        return self._space.get_simple_extent_dims()

    def is_unlimited(self, axis: int) -> bool:
        most = self._space.get_simple_extent_dims(True) or ()
        return most[axis : axis + 1] == (self._h5py.h5s.UNLIMITED,)

    @property
    def name(self) -> str:
        """Without its groups; empty if no link leads to it."""
        path = self._h5py.h5i.get_name(self.id) or b""
        return path.rpartition(b"/")[2].decode(errors="replace")

    def values(self, dtype: np.dtype) -> np.ndarray:
        values, everything = np.empty(self.shape, dtype), self._h5py.h5s.ALL
        self.id.read(everything, everything, values, _memory_type(dtype))
        return values

    def follow(self, reference: Any) -> Any:
        """A dataset's identifier; None if the reference dangles, as a copy's do."""
        try:
            target = self._h5py.h5r.dereference(reference, self.id)
        except (KeyError, OSError, RuntimeError, TypeError, ValueError):
            return None
        return target if isinstance(target, self._h5py.h5d.DatasetID) else None


def _memory_type(dtype: np.dtype) -> Any:
    import h5py

    if dtype.kind in "iuf" and not dtype.metadata:
        return _number_type(dtype.str)
    return h5py.h5t.py_create(
        dtype
    )  # The metadata counts, and a cache would not see it.


@functools.cache
def _number_type(dtype: str) -> Any:
    import h5py

    return h5py.h5t.py_create(np.dtype(dtype))

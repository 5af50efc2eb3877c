"""A dataset's header through h5py's low-level API.

Its high-level objects take several times as long as HDF5 itself, which shows when
thousands of small files are opened.
"""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

import numpy as np


class Types(NamedTuple):
    dtype: np.dtype
    in_memory: Any
    """HDF5's type for an array of that dtype."""
    verbatim: bool
    """Whether the stored bytes are such an array's."""


_RECENT: deque[tuple[object, Any, Types]] = deque(maxlen=16)
"""Types of numbers, which are compared far faster than they are translated."""


class Node:
    """An open dataset. Whoever makes one has found that h5py is installed."""

    def __init__(self, identifier: Any) -> None:
        import h5py

        self.id, self._h5py = identifier, h5py
        names: list[bytes] = []
        h5py.h5a.iterate(identifier, names.append)
        self.attributes = {name.decode(errors="replace") for name in names}
        """Their names."""
        self._types: Types | None = None
        self._space = identifier.get_space()
        self.shape: Any = self._space.get_simple_extent_dims()

    def attribute(self, name: str) -> np.ndarray | None:
        """The values in one dimension; None if it is absent or empty."""
        if name not in self.attributes:
            return None
        attribute = self._h5py.h5a.open(self.id, name.encode())
        if (shape := attribute.shape) is None:
            return None
        dtype, in_memory, _ = _types(attribute.get_type())
        values = np.zeros(shape, dtype)
        attribute.read(values, in_memory)
        return values.ravel()

    def some_attributes(self, names: frozenset[str]) -> dict[str, np.ndarray]:
        found = ((name, self.attribute(name)) for name in self.attributes & names)
        return {name: x for name, x in found if x is not None}

    @property
    def types(self) -> Types:
        self._types = self._types or _types(self.id.get_type())
        return self._types

    @property
    def dataset(self) -> Any:
        """Through the high-level API."""
        return self._h5py.Dataset(self.id, readonly=True)

    def is_unlimited(self, axis: int) -> bool:
        most = self._space.get_simple_extent_dims(True) or ()
        return most[axis : axis + 1] == (self._h5py.h5s.UNLIMITED,)

    @property
    def name(self) -> str:
        """Without its groups; empty if no link leads to it."""
        path = self._h5py.h5i.get_name(self.id) or b""
        return path.rpartition(b"/")[2].decode(errors="replace")

    def numbers(self) -> np.ndarray | None:
        """Its values, if they are real numbers."""
        dtype, in_memory, _ = self.types
        if dtype.kind not in "iuf":
            return None
        values, everything = np.empty(self.shape, dtype), self._h5py.h5s.ALL
        self.id.read(everything, everything, values, in_memory)
        return values

    def follow(self, reference: Any) -> Any:
        """A dataset's identifier; None if the reference dangles, as a copy's do."""
        try:
            target = self._h5py.h5r.dereference(reference, self.id)
        except (KeyError, OSError, RuntimeError, TypeError, ValueError):
            return None
        return target if isinstance(target, self._h5py.h5d.DatasetID) else None


def _types(stored: Any) -> Types:
    import h5py

    kind = type(stored), stored.get_size()
    for other, known, types in tuple(_RECENT):
        if other == kind and stored.equal(known):
            return types
    dtype, create = stored.dtype, h5py.h5t.py_create
    verbatim = dtype.kind in "biufc" and stored == create(dtype, logical=True)
    types = Types(dtype, create(dtype), verbatim)
    if isinstance(stored, h5py.h5t.TypeIntegerID | h5py.h5t.TypeFloatID):
        _RECENT.append((kind, stored.copy(), types))
    return types

"""Buffers that one task reuses from slice to slice."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from contractile.buffers import Recycler, allocate
from contractile.contraction import Shape

_LINE = 64


def memory_order(array: np.ndarray) -> list[int]:
    """Return the axes from slowest to fastest."""
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


class Workspace:
    """Named buffers. Asking for a name again invalidates what it last gave."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, np.ndarray] = {}
        self._arrays: dict[Hashable, Any] = {}
        self._forms: dict[Hashable, object] = {}
        """What each buffer was last taken as."""
        self._spans: dict[Hashable, range] = {}
        # It does not refer to the workspace, so that no cycle keeps the buffers alive.
        self.holds = partial(_holds, self._spans)
        """Tells whether an address lies in one of the buffers."""
        self.recycler = Recycler()
        """For the vectors whose number and lifetimes the data decide."""
        self.before_freeing: list[Callable[[], None]] = []
        """What to call before a buffer is replaced by a larger one."""

    @property
    def nbytes(self) -> int:
        """The bytes of the named buffers."""
        return sum(map(len, self._spans.values()))

    def take(
        self,
        name: Hashable,
        shape: Shape,
        dtype: DTypeLike,
        order: Sequence[int] | None = None,
    ) -> np.ndarray:
        """Return an uninitialised array, with axes slowest to fastest by ``order``."""
        if self._forms.get(name) != (shape, dtype, order):
            self._forms[name] = self._arrays[name] = None
            self._arrays[name] = self._carve(name, shape, dtype, order)
            self._forms[name] = shape, dtype, order
        return self._arrays[name]

    def _carve(
        self,
        name: Hashable,
        shape: Shape,
        dtype: DTypeLike,
        order: Sequence[int] | None,
    ) -> np.ndarray:
        nbytes = prod(shape) * np.dtype(dtype).itemsize
        if name not in self._buffers or self._buffers[name].size < nbytes:
            if name in self._buffers:
                for warn in self.before_freeing:
                    warn()
                del self._buffers[name]
            room = allocate((nbytes + _LINE,), np.uint8)
            start = room.ctypes.data + -room.ctypes.data % _LINE
            self._buffers[name] = room[start - room.ctypes.data :][:nbytes]
            self._spans[name] = range(start, start + nbytes)
        flat = self._buffers[name][:nbytes].view(dtype)
        if order is None:
            return flat.reshape(shape)
        laid = flat.reshape([shape[axis] for axis in order])
        return laid.transpose([order.index(axis) for axis in range(len(shape))])

    def like(self, name: Hashable, array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
        """Return an uninitialised array with the shape and order of ``array``."""
        return self.take(name, array.shape, dtype, memory_order(array))


def _holds(spans: Mapping[Hashable, range], address: int) -> bool:
    return any(address in span for span in spans.values())

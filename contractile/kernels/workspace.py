"""Buffers that one task reuses from slice to slice."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from math import prod

import numpy as np
from numpy.typing import DTypeLike

from contractile.buffers import allocate
from contractile.contraction import Shape


def memory_order(array: np.ndarray) -> list[int]:
    """The axes from slowest to fastest."""
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


class Workspace:
    """Named buffers. Asking for a name again invalidates what it last gave."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, np.ndarray] = {}

    def take(
        self,
        name: Hashable,
        shape: Shape,
        dtype: DTypeLike,
        order: Sequence[int] | None = None,
    ) -> np.ndarray:
        """An uninitialised array, its axes laid out slowest to fastest by ``order``."""
        nbytes = prod(shape) * np.dtype(dtype).itemsize
        if name not in self._buffers or self._buffers[name].size < nbytes:
            self._buffers.pop(name, None)
            self._buffers[name] = allocate((nbytes,), np.uint8)
        flat = self._buffers[name][:nbytes].view(dtype)
        if order is None:
            return flat.reshape(shape)
        laid = flat.reshape([shape[axis] for axis in order])
        return laid.transpose([order.index(axis) for axis in range(len(shape))])

    def like(self, name: Hashable, array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
        """An uninitialised array with the shape and memory order of ``array``."""
        return self.take(name, array.shape, dtype, memory_order(array))

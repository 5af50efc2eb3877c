"""Consecutive integers as a source, which takes no memory at any length."""

from __future__ import annotations

import numpy as np

from contractile.contraction import Region
from contractile.worker.arrays import Viewable


class RangeSource(Viewable):
    """Gives the values of ``start + np.arange(length)``, and has their fingerprint."""

    portable = True
    _PIECE = 2**16
    overhead = 8 * _PIECE

    def __init__(self, start: int, length: int) -> None:
        self._start = start
        self.shape, self.dtype = (length,), np.dtype(np.int64)
        self.chunks, self.order = (1,), (0,)

    def view(self, region: Region) -> None:
        return None

    def read(self, region: Region, out: np.ndarray) -> None:
        first = self._start + region[0][0]
        for offset in range(0, len(out), self._PIECE):
            piece = out[offset : offset + self._PIECE]
            piece[:] = np.arange(first + offset, first + offset + len(piece))

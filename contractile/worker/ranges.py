"""Runs of integers as sources, whose memory does not grow with their length."""

from __future__ import annotations

import hashlib

import numpy as np

from contractile.contraction import Region
from contractile.worker.arrays import Viewable, read_block


class RangeSource(Viewable):
    """Gives the values of ``start + np.arange(length)``, and has their fingerprint."""

    portable = ascends = True
    _PIECE = 2**16
    overhead = 8 * _PIECE

    def __init__(self, start: int, length: int) -> None:
        self.counts_from = start
        """The first value. Rewrites know a range by this attribute."""
        self.shape, self.dtype = (length,), np.dtype(np.int64)
        self.chunks, self.order = (1,), (0,)

    @property
    def values(self) -> range:
        return range(self.counts_from, self.counts_from + self.shape[0])

    def view(self, region: Region) -> None:
        return None

    def read(self, region: Region, out: np.ndarray) -> None:
        first = self.counts_from + region[0][0]
        for offset in range(0, len(out), self._PIECE):
            piece = out[offset : offset + self._PIECE]
            piece[:] = np.arange(first + offset, first + offset + len(piece))


class PiecewiseSource(Viewable):
    """Gives integers that begin anew at each of some ascending ``starts``, the first of
    which is 0. A piece begins with its entry of ``firsts``, and goes on by ``step``."""

    _PIECE = 2**15
    overhead = 40 * _PIECE

    def __init__(
        self, starts: np.ndarray, firsts: np.ndarray, step: int, length: int
    ) -> None:
        self._starts, self._offsets, self._step = starts, firsts - step * starts, step
        self.ascends = step > 0
        self.shape, self.dtype = (length,), np.dtype(np.intp)
        self.chunks, self.order = (1,), (0,)

    def values(self) -> np.ndarray:
        return read_block(self, ((0, self.shape[0]),))

    def view(self, region: Region) -> None:
        return None

    def read(self, region: Region, out: np.ndarray) -> None:
        for offset in range(0, len(out), self._PIECE):
            piece, start = out[offset : offset + self._PIECE], region[0][0] + offset
            ends = [start, start + len(piece) - 1]
            first, last = np.searchsorted(self._starts, ends, "right")
            marks = np.concatenate([[start], self._starts[first:last], [ends[1] + 1]])
            piece[:] = np.repeat(self._offsets[first - 1 : last], np.diff(marks))
            if self._step:
                piece += self._step * np.arange(start, start + len(piece))

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self._starts.data)
        digest.update(self._offsets.data)
        return f"pieces {digest.hexdigest()} by {self._step}"

"""The costs and batches of reading through the HDF5 library, for any format on it."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from contractile.contraction import Region, Shape
from contractile.storage.base import Source
from contractile.storage.regions import batches

BATCH_BYTES = 2**20
_BATCH_CHUNKS = 128
_LIBRARY_BYTES = 8 * 2**20
"""HDF5's cache of chunk indexes, its conversion buffer and its free lists."""


class LibrarySource(Source):
    """An array that is read through HDF5, a few chunks at a time."""

    def __init__(self, label: str, shape: Shape, dtype: np.dtype) -> None:
        self.label, self.shape, self.dtype = label, shape, dtype
        self.order = tuple(range(len(shape)))

    def __str__(self) -> str:
        return self.label

    def stored_in(self, chunks: Shape | None, filtered: bool) -> None:
        """Set the chunks and the costs of reading. ``place`` must be set before."""
        self.chunks = chunks or (1,) * len(self.shape)
        chunk_bytes = math.prod(self.chunks) * self.dtype.itemsize
        self._batch = max(1, BATCH_BYTES // chunk_bytes)
        if chunks:
            self._batch = min(self._batch, _BATCH_CHUNKS)
            self.request_seconds = 2e-5
        self.overhead = _LIBRARY_BYTES + 5 * max(chunk_bytes, BATCH_BYTES)
        self.read_rate = 2e8 if filtered else 1e9
        self.add_network_costs()

    def parts(self, region: Region) -> Iterator[Region]:
        """Cut a region into the batches that one call of the library reads."""
        return batches(region, self.chunks, self._batch)

"""Sources that refuse to mix the values of a file from before and after a change."""

from __future__ import annotations

import os

import numpy as np

from contractile.contraction import Region
from contractile.storage.base import Source
from contractile.storage.checks import explained
from contractile.storage.places import is_url


def pinned(source: Source) -> Source:
    """A local file as it is now. Of a Zarr array, only the metadata is watched."""
    for location in source.locations() if source.portable else ():
        for path in (location, f"{location}/zarr.json", f"{location}/.zarray"):
            if not is_url(path) and os.path.isfile(path):
                return _Pinned(source, path)
    return source


class _Pinned(Source):
    def __init__(self, source: Source, path: str) -> None:
        self._source, self._path = source, path
        self.shape, self.dtype = source.shape, source.dtype
        self.chunks, self.order = source.chunks, source.order
        self._then = self._stamp()

    def read(self, region: Region, out: np.ndarray) -> None:
        self._source.read(region, out)
        if self._stamp() != self._then:
            raise OSError(f"cannot read {self._source}: it has changed during the job")

    def _stamp(self) -> tuple[int, int]:
        # Opening makes an NFS client ask the server, where stat may use its cache.
        with explained(f"read {self._source}"), open(self._path, "rb", 0) as file:
            stat = os.fstat(file.fileno())
        return stat.st_size, stat.st_mtime_ns

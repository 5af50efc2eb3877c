"""What the rest of the package needs of a place that holds an array."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from contractile.contraction import Region, Shape


class Source(ABC):
    """An array that tasks read by region, from many threads or processes at once.

    A source over a file pickles as its path, and holds no data and no open handle.
    """

    shape: Shape
    dtype: np.dtype
    """Always in native byte order."""
    chunks: Shape
    """The unit of storage: reading any part costs the whole. All ones if uncut."""
    order: tuple[int, ...]
    """The axes from slowest to fastest in storage."""
    overhead: int = 0
    """Resident bytes that one ``read`` needs beside ``out``, whatever the region."""
    read_rate: float = 2e9
    """Rough bytes per second that one thread decodes."""
    request_seconds: float = 2e-6
    """Rough cost of each chunk or, if uncut, each contiguous run that is read."""
    portable: bool = True
    """Whether a worker process can read it from a small pickle."""

    @abstractmethod
    def read(self, region: Region, out: np.ndarray) -> None:
        """Fill ``out``, which has the region's shape and this dtype.

        Any strides work; an array contiguous in ``order`` is the fastest.
        """

    def locations(self) -> tuple[str, ...]:
        """The absolute paths or URLs that reading touches."""
        return ()

    def check(self) -> None:
        """Raise if this process cannot read the array as it was opened."""
        return

    def fingerprint(self) -> str | None:
        """Text that changes when the values may have; None if nothing tells."""
        return None


class Target(ABC):
    """An array that tasks write by region, from many threads or processes at once."""

    shape: Shape
    dtype: np.dtype
    cells: Shape
    """Each region written is a union of cells of this shape."""
    overhead: int = 0
    """Resident bytes that one ``write`` needs beside the values."""

    @abstractmethod
    def write(self, region: Region, values: np.ndarray) -> None:
        """Store ``values``, of any strides. Writing a region twice does no harm."""

    def flush(self, regions: Sequence[Region]) -> None:
        """Return once what this host wrote to ``regions`` would outlast its crash."""
        return

    def check(self) -> None:
        """Raise if this process does not see the target that the driver made."""
        return


def slices(region: Region) -> tuple[slice, ...]:
    return tuple(slice(start, stop) for start, stop in region)


def extent(region: Region) -> Shape:
    return tuple(stop - start for start, stop in region)

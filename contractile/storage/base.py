"""The interfaces through which tasks read an array and write one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import BinaryIO, Literal, NamedTuple

import numpy as np

from contractile.contraction import Region, Shape
from contractile.ir.entries import Entries, Wanted
from contractile.storage.checks import explained
from contractile.storage.decoding import Decoding
from contractile.storage.places import Place, Remote

REMOTE_OVERHEAD = 16 * 2**20
"""The bytes that an HTTP client holds of requests in flight."""
REMOTE_RATE = 1e8
CONCURRENT_RATE = 4e8
"""The bytes per second that one thread gets with many requests in flight."""
REMOTE_SECONDS = 5e-2

Encoding = Literal["dense", "compressed rows", "compressed columns"]


@dataclass(frozen=True)
class Address:
    """The file, and the array within it, that a format is asked to open."""

    place: Place
    name: str | None = None
    """The name of the array, in a file that holds several."""
    link: str | None = None
    """The absolute path of a local file, before symbolic links were followed."""
    suffix: str = ""
    """The file's suffix in lower case, which tells NetCDF-4 from other HDF5."""
    coordinates: Expected | None = None
    """If given, the coordinates are read too, while the file is open."""

    def __str__(self) -> str:
        return f"{self.place}:{self.name}" if self.name else str(self.place)


@dataclass(frozen=True)
class Coordinate:
    """The decoded numbers that label one axis."""

    values: np.ndarray
    units: str | None = None
    calendar: str | None = None


Expected = Mapping[int, Coordinate]
"""By axis, the coordinates of another file that this one should repeat."""


class Stream(NamedTuple):
    """An open file, and where in it an array lies, in bytes."""

    file: BinaryIO
    offset: int
    strides: tuple[int, ...]
    check: Callable[[], None] = lambda: None
    """Raises if what has been read so far is not to be trusted."""


class Source(ABC):
    """An array that tasks read by region, from many threads or processes at once.

    It gives the numbers that are stored, and its ``str`` names it in messages.
    A source over a file pickles as its path, and holds no data and no open handle.
    Its attributes tell the planner where it lies, how it is encoded and what reading
    costs, so that nothing else needs to know its format.
    """

    shape: Shape
    dtype: np.dtype
    """Always in native byte order."""
    chunks: Shape
    """The unit of storage: reading any part costs the whole. All ones if none."""
    order: tuple[int, ...]
    """The axes from slowest to fastest in storage."""
    dimensions: tuple[str, ...] | None = None
    """The names of the axes, where the format has them."""
    units: str | None = None
    """The attribute of that name, at least if the address asked for coordinates."""
    coordinates: dict[int, Coordinate] | None = None
    """The labels of each axis that has them, if the address asked for them."""
    join_axis: int = 0
    """The axis along which several such files are joined, unless the user says."""

    # Where it lies.
    place: Place | None = None
    """The file or folder that holds it, if there is one."""
    has_a_file_per_chunk: bool = False
    """Whether checking it for changes means listing as many files as it has chunks."""
    is_opaque: bool = False
    """Whether it reads through the user's code, which may read even the output."""
    reads_check: bool = False
    """Whether every ``read`` raises wherever ``check`` would."""
    values_digest: str | None = None
    """If it is scratch storage that a resumed job makes anew elsewhere, a hash of its
    values or of what made them, which then names it in records."""
    portable: bool = True
    """Whether a worker process can read it from a small pickle."""

    # How it is encoded.
    encoding: Encoding = "dense"
    """Which entries are stored. ``read`` fills a dense array in any case."""
    decoding: Decoding | None = None
    """How to get the values from the stored numbers, if they differ."""
    ascends: bool = False
    """Whether it is a vector of integers that are known to ascend, or nearly."""
    streams: bool = False
    """Whether its values lie in a local file just as they would in memory."""

    # What reading costs.
    overhead: int = 0
    """Resident bytes that one ``read`` needs beside ``out``, whatever the region."""
    read_rate: float = 2e9
    """Rough bytes per second that one thread decodes."""
    request_seconds: float = 2e-6
    """Rough cost of each chunk or, without chunks, each contiguous run that is read."""
    is_concurrent: bool = False
    """Whether a read has many requests in flight, so that their costs overlap."""
    gap: int = 0
    """Without chunks, the longest run of unwanted bytes that ``read`` reads across."""
    note: str | None = None
    """A sentence for the plan, where reading costs what one would not expect."""

    @abstractmethod
    def read(self, region: Region, out: np.ndarray) -> None:
        """Fill ``out``, which has the region's shape and this dtype.

        Any strides work; an array contiguous in ``order`` is the fastest.
        """

    def expect(self, region: Region) -> None:
        """Send for the bytes of a region whose parts are about to be read, if it
        ``is_concurrent`` and the read that asks has room for them."""
        return

    def stored_share(self) -> float:
        """Estimate the bytes in remote storage for each byte of values, which are fewer
        if they are compressed. That may take a round trip."""
        return 1.0

    def advise(self, region: Region) -> None:
        """Have the system bring a region of a local file into its cache meanwhile.

        It is a hint, which raises nothing.
        """
        return

    def entries(self, region: Region, wanted: Wanted) -> Iterator[Entries]:
        """Yield a region's stored entries, unless the ``encoding`` is dense."""
        raise NotImplementedError(f"{self} is not sparse")

    def stream(self) -> Stream | None:
        """Open its file for a task to read by itself, if it ``streams``."""
        return None

    def locations(self) -> tuple[str, ...]:
        """List the absolute paths or URLs that reading touches."""
        return () if self.place is None else (str(self.place),)

    def check(self) -> None:
        """Raise if this process cannot read the array as it was opened."""
        return

    def verify(self) -> None:
        """Raise on damage that only a checksum of the whole array shows.

        It may read every byte, so it is for a job that reads all of them anyway.
        """
        return

    def fingerprint(self) -> str | None:
        """Return text that changes when the values may have, or None if nothing tells.

        Records of jobs depend on this text, so its form must never change. For a file
        it is only part of the evidence, and ``storage.states`` adds the rest.
        """
        if self.place is None:
            return None
        with explained(f"read {self}"):
            return f"{self} {self.place.state()}"

    def labels_differ(self, first: Source, axis: int) -> str | None:
        """Say how its names along an axis differ from those of a file that it joins."""
        return None

    def identity(self) -> str:
        """Return text that tells this array from any other, in its file or not."""
        return str(self)

    def add_network_costs(self) -> None:
        """Turn the costs of reading a local file into those of its place, if remote."""
        if isinstance(self.place, Remote):
            self.overhead += REMOTE_OVERHEAD
            rate = CONCURRENT_RATE if self.is_concurrent else REMOTE_RATE
            self.read_rate = min(self.read_rate, rate)
            self.request_seconds = REMOTE_SECONDS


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

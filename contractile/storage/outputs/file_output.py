"""Outputs that are one file, which tasks fill without the format's library."""

from __future__ import annotations

import errno
import math
import os
import shutil
from abc import abstractmethod
from collections.abc import Callable

import numpy as np

from contractile.contraction import Shape
from contractile.storage import disk
from contractile.storage.base import Target
from contractile.storage.formats.numpy.npy import npy_header
from contractile.storage.journal import DONE, DONE_AS_TILE, Journal
from contractile.storage.outputs import inherited_permissions, targets
from contractile.storage.outputs.destinations import Destination
from contractile.storage.places import Local, Place, digest
from contractile.storage.raw import RawTarget
from contractile.system.attributes import read_attribute, write_attribute


class Note:
    """A note on an output whose format has no room for it.

    It is an extended attribute, or where that cannot be set, a hidden file beside it.
    """

    def __init__(self, output: Local, name: str) -> None:
        self._output, self._attribute = output, f"user.contractile.{name}"
        self._file = output.parent / f".{os.path.basename(output.path)}.{name}"

    def read(self) -> list[bytes]:
        """Give what is in either place. It may describe an output that has gone."""
        found = (read_attribute(self._output.path, self._attribute), self._file.read())
        return [x for x in found if x is not None]

    def write(self, new: Place, text: bytes) -> None:
        """Write the note for the file ``new``, which is about to become the output."""
        if not write_attribute(new.path, self._attribute, text):
            inherited_permissions.write_like(self._file, text, self._output)


class OneFile(Destination):
    """An array in C order without chunks, in a file that is renamed into place."""

    place: Local
    contiguous = True
    tiles = "tiles"
    """The folder for what several hosts write."""

    def __init__(self, place: Local, shape: Shape, dtype: np.dtype, tiled: bool):
        self.place, self.shape, self.dtype, self.tiled = place, shape, dtype, tiled
        self.marks = DONE_AS_TILE if tiled else DONE
        self.cells = (1,) * len(shape)
        # Even on one host, tiles that an earlier run staged may have to be assembled.
        self.overhead = targets.TileTarget.overhead
        self._receipt = Note(place, "job")

    def exists(self) -> bool:
        return self.place.exists()

    def check_replaceable(self) -> None:
        if self.exists() and not os.path.isfile(self.place.path):
            raise IsADirectoryError(f"cannot write {self.place}: it is not a file")

    def holds(self, job: str) -> bool:
        if not self.exists():
            return False
        return digest(job, self.place.state()).encode() in self._receipt.read()

    def needed(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize * (1 + self.tiled)

    @abstractmethod
    def make(self, data: Local) -> None:
        """Make the file at its full size."""

    @abstractmethod
    def offset(self, data: Local) -> int:
        """Return where in the file the values start."""

    def begin(self, work: Place) -> None:
        needed, free = self.needed(), shutil.disk_usage(work.path).free
        if needed > free:
            raise OSError(
                errno.ENOSPC,
                f"no space left on device: it needs {needed:,} bytes, and {free:,} "
                "are free",
            )
        self.make(Local(work.path) / "data")

    def intact(self, work: Place) -> bool:
        return self._raw(work).is_allocated()

    def forget_lost(self, work: Place, journal: Journal) -> bool:
        return journal.forget_lost(self._tiles(work).survey(), DONE_AS_TILE)

    def target(self, work: Place) -> Target:
        return self._tiles(work) if self.tiled else self._raw(work)

    def assembly(self, work: Place) -> Callable[[], None] | None:
        tiles = self._tiles(work).folder
        if self.tiled or tiles.names():
            return targets.Assembly(tiles, self._raw(work))
        return None

    def seal(self, work: Place, job: str) -> None:
        data = work / "data"
        self._receipt.write(data, digest(job, data.state()).encode())
        data.flush()

    def publish(self, work: Place) -> None:
        if (work / "data").exists():
            inherited_permissions.inherit(work / "data", self.place)
            disk.move((work / "data").path, self.place.path)

    def _tiles(self, work: Place) -> targets.TileTarget:
        return targets.TileTarget(Local(work.path) / self.tiles, self.shape, self.dtype)

    def _raw(self, work: Place) -> RawTarget:
        data = Local(work.path) / "data"
        offset = self.offset(data) if data.exists() else 0
        return RawTarget(data, offset, self.shape, self.dtype)


class NpyFile(OneFile):
    """It gets its header last, so that nothing opens it before."""

    def make(self, data: Local) -> None:
        RawTarget(data, self.offset(data), self.shape, self.dtype).allocate()

    def offset(self, data: Local) -> int:
        return len(npy_header(self.shape, self.dtype))

    def seal(self, work: Place, job: str) -> None:
        with open((work / "data").path, "r+b") as file:
            file.write(npy_header(self.shape, self.dtype))
        super().seal(work, job)

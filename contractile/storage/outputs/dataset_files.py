"""What HDF5 and NetCDF-4 outputs have in common.

HDF5 allows one writer. So the driver alone makes the file. Tasks fill a dataset without
chunks as they would a ``.npy`` file, and stage the chunks of any other beside it. If
the target names a dataset of a file that exists, the driver then merges the two files.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import shutil
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from contractile.contraction import Shape
from contractile.extras import require
from contractile.storage import disk
from contractile.storage.base import Target
from contractile.storage.journal import DONE, Journal
from contractile.storage.outputs import inherited_permissions, targets
from contractile.storage.outputs.destinations import GUARD, Destination
from contractile.storage.outputs.file_output import Note, OneFile
from contractile.storage.outputs.hdf5_chunks import Chunked
from contractile.storage.outputs.layouts import RECHUNKED, OutputLayout
from contractile.storage.outputs.netcdf_contents import is_hdf5
from contractile.storage.places import Local, Place, digest
from contractile.system.shared_locks import is_locked_for_writing

_SEALED = "netcdf.json"


class DatasetFile(OneFile):
    """One dataset. The first of a file makes and publishes it for all its members."""

    is_named = True
    """Whether the target names the dataset, and not the whole file."""

    def __init__(
        self,
        place: Local,
        name: str,
        shape: Shape,
        dtype: np.dtype,
        tiled: bool,
        layout: OutputLayout,
    ) -> None:
        super().__init__(place, shape, dtype, tiled)
        self.name, self._layout = name, layout
        self.members: list[Any] = [self]
        self._ledger = Note(place, "jobs")
        self._chunked = chunked = Chunked.of(layout, shape, dtype)
        if chunked is not None:
            self.cells, self.contiguous, self.marks = chunked.chunks, False, DONE
            self.overhead = targets.writing_overhead(place, chunked.metadata())

    @abstractmethod
    def check_members(self) -> None:
        """Raise if the last member cannot share a file with the others."""

    @abstractmethod
    def dataset_in(self, file: Any) -> Any:
        """Give the dataset in a file that h5py has opened."""

    @abstractmethod
    def merge(self, staged: Local, names: Sequence[str], merged: Local) -> None:
        """Put these datasets of ``staged`` into ``merged``, a copy of the old file."""

    @abstractmethod
    def data_names(self) -> set[str]:
        """List the datasets of a file that one of our jobs has written whole."""

    @property
    def adds(self) -> bool:
        """Whether the rest of an old file is to stay."""
        return all(member.is_named for member in self.members)

    @property
    def names(self) -> list[str]:
        return [member.name for member in self.members]

    def storage(self) -> str:
        """Return the part of the identity that is about chunks."""
        text = f", {self._chunked.identity()}" if self._chunked else ""
        return text + (RECHUNKED if self._layout.is_rechunked else "")

    def creation(self) -> dict[str, Any]:
        """Return the keywords with which h5py makes the dataset."""
        chunks = self._chunked.creation() if self._chunked else {}
        return {"fill_time": "never", **chunks}

    def reserve(self, dataset: Any) -> None:
        """Give a new dataset its place in the file, which takes a first write."""
        if self._chunked is None and 0 not in self.shape:
            dataset[tuple(length - 1 for length in self.shape)] = 0

    def admit(self, other: Destination) -> bool:
        if not (isinstance(other, type(self)) and other.place == self.place):
            return False
        other.tiles = f"tiles-{len(self.members)}"
        self.members.append(other)
        self.check_members()
        return True

    def holds(self, job: str) -> bool:
        if super().holds(job):
            return True
        receipts = self._receipts() if self.adds and self.place.exists() else {}
        entries = (receipts.get(name, ("", "")) for name in self.names)
        return all(digest(job, state) == receipt for state, receipt in entries)

    def needed(self) -> int:
        """Leave out chunks, whose size is not known before they are compressed."""
        plain = [x for x in self.members if x._chunked is None]
        staged = sum(map(OneFile.needed, plain))
        if not (self.adds and self.place.exists()):
            return staged
        added = sum(math.prod(x.shape) * x.dtype.itemsize for x in plain)
        return staged + os.path.getsize(self.place.path) + added

    def intact(self, work: Place) -> bool:
        try:
            return all(member._is_intact(work) for member in self.members)
        except (OSError, KeyError):  # HDF5 refuses a file that has been cut short.
            return False

    def offset(self, data: Local) -> int:
        with _opened(data, "r") as file:
            return self.dataset_in(file).id.get_offset() or 0

    def forget_lost(self, work: Place, journal: Journal) -> bool:
        if self._chunked is None:
            return super().forget_lost(work, journal)
        (work / self.tiles).make_folder()
        return journal.forget_lost(self._chunks(work, self._chunked).survey())

    def target(self, work: Place) -> Target:
        if self._chunked is None:
            return super().target(work)
        return self._chunks(work, self._chunked)

    def assembly(self, work: Place) -> Callable[[], None] | None:
        return None if self._chunked else super().assembly(work)

    def seal(self, work: Place, job: str) -> None:
        self._copy_chunks_in(Local(work.path))
        # A later job, with other variables, may be the one that has to publish this.
        added = self.names if self.adds else []
        (work / _SEALED).write(json.dumps({"job": job, "added": added}).encode())
        if not (added and self.place.exists()):
            super().seal(work, job)
        (work / "data").flush()

    def publish(self, work: Place) -> None:
        data, merged = Local(work.path) / "data", Local(work.path) / "merged"
        # A release that wrote no such file may have sealed the work.
        sealed = json.loads((work / _SEALED).read() or b"{}")
        added = sealed.get("added", self.names if self.adds else [])
        if not (added and data.exists() and self.place.exists()):
            super().publish(work)
            return
        merged.remove()
        receipts, before = self._receipts(), self.place.stamp()
        shutil.copyfile(self.place.path, merged.path)
        self.merge(data, added, merged)
        if self.place.stamp() != before:
            raise OSError(
                "it was changed while it was being copied. Pass resume=True (--resume) "
                "to add the finished variable again"
            )
        merged.flush()
        state = merged.state()
        receipts |= dict.fromkeys(added, (state, digest(sealed.get("job"), state)))
        ledger = {"state": state, "variables": receipts}
        self._ledger.write(merged, json.dumps(ledger).encode())
        inherited_permissions.inherit(merged, self.place)
        disk.move(merged.path, self.place.path)
        data.remove()

    def _receipts(self) -> dict[str, tuple[str, str]]:
        """Give, by dataset, the state in which its job left the file, and the digest
        of that job and that state. Adding another dataset keeps them valid."""
        state = self.place.state()
        for text in self._ledger.read():
            with contextlib.suppress(ValueError, KeyError, TypeError):
                if (ledger := json.loads(text))["state"] == state:
                    return {x: (a, b) for x, (a, b) in ledger["variables"].items()}
        if not (found := self._receipt.read()) or not is_hdf5(self.place):
            return {}
        entry = (state, found[0].decode(errors="replace"))
        return dict.fromkeys(self.data_names(), entry)

    def _is_intact(self, work: Place) -> bool:
        if self._chunked is None:
            return OneFile.intact(self, work)
        with _opened(Local(work.path) / "data", "r") as file:
            return bool(self.dataset_in(file).chunks)

    def _chunks(self, work: Place, chunked: Chunked) -> targets.NewZarrTarget:
        return targets.NewZarrTarget(
            work / self.tiles, chunked.metadata(), work / GUARD
        )

    def _copy_chunks_in(self, work: Local) -> None:
        """Fill a copy of the staged file, as a crash may break one that is open."""
        if not any(member._chunked for member in self.members):
            return
        data, filled = work / "data", work / "filled"
        shutil.copyfile(data.path, filled.path)
        with _opened(filled, "r+") as file:
            for x in self.members:
                if x._chunked is not None:
                    x._chunked.copy_in(work / x.tiles, x.dataset_in(file))
        filled.flush()
        disk.move(filled.path, data.path)


def check_closed(old: Local) -> None:
    """Raise if some program has the file open for writing."""
    if is_locked_for_writing(old.path):
        raise BlockingIOError(
            f"cannot write a variable into {old}: it is open for writing, and what is "
            "written there would be lost. Close it, and pass resume=True (--resume)"
        )


def _opened(file: Local, mode: str) -> Any:
    # The staging has a lock of its own, and HDF5 fails where there are none.
    return require("h5py", "hdf5").File(file.path, mode, locking=False)

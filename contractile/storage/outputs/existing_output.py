"""A Zarr array of the user's, which tasks write in place."""

from __future__ import annotations

from typing import Any

import numpy as np

from contractile.contraction import Shape
from contractile.storage.checks import BadFileError
from contractile.storage.formats.zarr import transfers
from contractile.storage.formats.zarr.chunk_names import metadata_file
from contractile.storage.formats.zarr.marks import COPIED_FILE, JOB_ATTRIBUTE, JOB_FILE
from contractile.storage.journal import Journal
from contractile.storage.outputs.destinations import GUARD, Destination
from contractile.storage.outputs.existing_target import ExistingZarrTarget
from contractile.storage.outputs.inherited_permissions import write_like
from contractile.storage.outputs.replacing import check_may_delete
from contractile.storage.places import Local, Place, Remote, digest
from contractile.system.access import Access


class ExistingZarr(Destination):
    """The array is marked as unfinished from its first new chunk until ``publish``."""

    in_place = True

    def __init__(self, array: Any, shape: Shape, dtype: np.dtype) -> None:
        self.array, self.place = array, transfers.place_of(array)
        probe = ExistingZarrTarget(array, None)
        self.cells, self.overhead = probe.cells, probe.overhead
        name = f"the Zarr array {probe.location}"
        if array.shape != shape:
            raise BadFileError(
                f"{name} has shape {array.shape}, but the result {shape}"
            )
        if probe.dtype != dtype:
            raise TypeError(
                f"{name} has dtype {array.dtype}, but the result {dtype}: pass dtype= "
                "to the operation, or cast the result with astype"
            )
        if array.read_only:
            raise PermissionError(f"{name} is read-only: open it with mode='r+'")

    def disown(self) -> None:
        if self.place is not None and (job := self.place / JOB_FILE).exists():
            write_like(job, b"", job)
        if JOB_ATTRIBUTE not in self.array.attrs:
            return
        file = metadata_file(self.place) if isinstance(self.place, Local) else None
        access = file and Access.of(file.path)
        del self.array.attrs[JOB_ATTRIBUTE]
        if file and access:
            access.give_to(file.path)
            file.flush()
            file.parent.flush()

    def identity(self) -> str:
        """Add the metadata's state, since an array made anew has lost the tiles."""
        if self.place is None:
            return super().identity()
        name = "zarr.json" if self.array.metadata.zarr_format == 3 else ".zarray"
        return f"{super().identity()}, metadata {(self.place / name).state()}"

    def check_may_begin(self) -> None:
        # Zarr stores a chunk of fill values by deleting the old one.
        if self.place is not None:
            check_may_delete(self.place)

    def begin(self, work: Place) -> None:
        self.check_may_begin()

    def forget_lost(self, work: Place, journal: Journal) -> bool:
        target = self.target(work)
        if target.mark.read():  # Nothing tells which chunks the late task has spoilt.
            journal.forget_lost(lambda _: False)
            target.mark.write(b"")
            return True
        return journal.has_work() and journal.forget_lost(target.survey())

    def target(self, work: Place) -> ExistingZarrTarget:
        guard = None if self.place is None else work / GUARD
        return ExistingZarrTarget(transfers.anchored(self.array), guard)

    def seal(self, work: Place, job: str) -> None:
        (work / JOB_FILE).write(job.encode())

    def publish(self, work: Place) -> None:
        self.target(work).mark.remove()

    def note_copied_in(self, work: Place) -> None:
        """Leave a receipt. The job may have read the array, so must not run twice."""
        job = (work / JOB_FILE).read()
        if job and self.place is not None and (model := metadata_file(self.place)):
            receipt = _receipt(self.place, job.decode())
            write_like(self.place / COPIED_FILE, receipt, model)

    def holds(self, job: str) -> bool:
        if self.place is None or not (found := (self.place / COPIED_FILE).read()):
            return False
        return found == _receipt(self.place, job)


def _receipt(array: Place, job: str) -> bytes:
    """Digest a job with the state of every file of the array, but for the receipt."""
    states: dict[str, object]
    if isinstance(array, Remote):
        keys = ("size", "ETag", "etag", "generation", "mtime", "created")
        states = {path: [*map(x.get, keys)] for path, x in array.objects().items()}
    else:
        stamps = {path: Local(path).stamp() for path in array.sizes()}
        states = {path: x and (x.size, x.modified) for path, x in stamps.items()}
    states.pop((array / COPIED_FILE).path, None)
    return digest(job, sorted(states.items())).encode()

"""The steps by which any kind of output is built and published, and Zarr's kinds."""

from __future__ import annotations

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from contractile.contraction import Shape
from contractile.storage import disk
from contractile.storage.base import Target
from contractile.storage.formats.zarr.marks import (
    JOB_ATTRIBUTE,
    JOB_FILE,
    has_usual_codecs,
)
from contractile.storage.journal import DONE, Journal
from contractile.storage.outputs import inherited_permissions, replacing, targets
from contractile.storage.outputs.layouts import OutputLayout
from contractile.storage.places import DRAFT, Local, Place, Remote
from contractile.storage.regions import whole

GUARD = "alive"
"""A file of each attempt. Tasks that no longer find it must not write."""


class Destination(ABC):
    """One kind of output, as the steps that build and publish it.

    ``work`` is the folder of one attempt, and ``job`` names its fingerprint.
    """

    place: Place | None
    cells: Shape
    overhead: int
    contiguous = False
    in_place = False
    """Whether tasks write over what is there."""
    is_repeatable = True
    """Whether a job that has just been published may be done again without harm."""
    marks = DONE
    """How this run's entries in the journal are named."""

    @property
    def direct(self) -> Destination:
        """The same output, without any staging that is not its own kind's."""
        return self

    def admit(self, other: Destination) -> bool:
        """Take ``other`` into the same file or group, if that is where it belongs.

        It works in this one's attempts, and is begun, sealed and published with it.
        """
        return False

    def prepare(self) -> None:
        """Make the folder that the staging is to lie in."""
        return

    def tidy(self) -> None:
        """Undo ``prepare`` if nothing has come of it."""
        return

    def exists(self) -> bool:
        """Tell whether there is an output that only ``overwrite`` may replace."""
        return False

    def check_replaceable(self) -> None:
        """Raise if what is there is not an output of this kind."""
        return

    def check_nothing_else_lost(self) -> None:
        """Raise if publishing would harm data that the target does not name."""
        return

    def replaced(self) -> str:
        """Say what overwriting would replace, for the advice to do so."""
        return "it"

    def check_may_begin(self) -> None:
        """Raise if ``begin`` is sure to fail, for when it is put off until the end."""
        return

    def holds(self, job: str) -> bool:
        """Whether the output is there, whole, from that job."""
        return False

    def disown(self) -> None:
        """Stop passing for an earlier job's output, before writing in place."""
        return

    def identity(self) -> str:
        """Return text that must stay the same for finished tiles to count."""
        return f"chunks {self.cells}"

    def begin(self, work: Place) -> None:
        """Set up a new attempt."""
        return

    def intact(self, work: Place) -> bool:
        """Whether what ``begin`` set up is still there."""
        return True

    def forget_lost(self, work: Place, journal: Journal) -> bool:
        """Remove from the journal what has been purged, and tell if anything was."""
        return False

    @abstractmethod
    def target(self, work: Place) -> Target: ...

    def assembly(self, work: Place) -> Callable[[], None] | None:
        return None

    def seal(self, work: Place, job: str) -> None:
        """Turn the written values into a whole array, still out of sight."""
        return

    def publish(self, work: Place) -> None:
        """Put it in place. After an interruption, calling again finishes that."""
        return

    def note_copied_in(self, work: Place) -> None:
        """Make ``holds`` true after a staged result is published, if it is not yet."""
        return


def stored_metadata(folder: Place) -> dict[str, Any]:
    """Read the fields of a folder's ``zarr.json``, or none if it has no such file."""
    try:
        stored = json.loads((folder / "zarr.json").read() or b"{}")
    except ValueError:
        return {}
    return stored if isinstance(stored, dict) else {}


class NewZarr(Destination):
    place: Place

    def __init__(
        self, place: Place, shape: Shape, dtype: np.dtype, layout: OutputLayout
    ) -> None:
        """The ``layout`` must have its chunks."""
        assert layout.chunks is not None
        if dtype.kind in "fc" and np.finfo(dtype).bits > 64:
            raise TypeError(
                f"cannot write {place}: Zarr has no dtype {dtype}. Write a .npy file, "
                "or cast the result with astype"
            )
        self.place, self.shape, self.dtype, self.layout = place, shape, dtype, layout
        self.cells = layout.shards or layout.chunks
        # Sums of floats hardly compress, and trying costs as much as a fast kernel.
        self.compressed = dtype.kind in "biu"
        self.overhead = targets.writing_overhead(place, self.metadata())

    def identity(self) -> str:
        return super().identity() + self.layout.identity()

    def check_replaceable(self) -> None:
        is_array = stored_metadata(self.place).get("node_type") == "array"
        if self.exists() and not (is_array or (self.place / ".zarray").exists()):
            raise FileExistsError(
                f"cannot write {self.place}: it exists and is not a Zarr array, so it "
                "is never replaced. Remove it, or choose another output"
            )

    def check_nothing_else_lost(self) -> None:
        replacing.check_only_zarr(self.place)

    def holds(self, job: str) -> bool:
        if stored_metadata(self.place).get("attributes", {}).get(JOB_ATTRIBUTE) != job:
            return False
        published = targets.NewZarrTarget(self.place, self.metadata(), self.place)
        return published.survey()(whole(self.shape))

    @abstractmethod
    def target(self, work: Place) -> targets.NewZarrTarget: ...

    def forget_lost(self, work: Place, journal: Journal) -> bool:
        return journal.forget_lost(self.target(work).survey())

    def metadata(self, job: str | None = None) -> bytes:
        attributes = {JOB_ATTRIBUTE: job} if job else None
        return targets.zarr_metadata(
            self.shape,
            self.dtype,
            self.cells,
            self.compressed,
            attributes,
            None,
            self.layout,
        )

    def needs_job_file(self) -> bool:
        """Tell whether the attribute alone would not show that all chunks exist."""
        return not has_usual_codecs(json.loads(self.metadata()))


class ZarrFolder(NewZarr):
    """Built under another name, and renamed."""

    def exists(self) -> bool:
        return os.path.isfile(self.place.path) or bool(self.place.names())

    def begin(self, work: Place) -> None:
        (work / "data").make_folder()

    def intact(self, work: Place) -> bool:
        return (work / "data").exists()

    def target(self, work: Place) -> targets.NewZarrTarget:
        return targets.NewZarrTarget(work / "data", self.metadata(), work / GUARD)

    def seal(self, work: Place, job: str) -> None:
        for folder, _, names in os.walk((work / "data").path):
            for name in names:
                # A chunk whose writer was killed.
                if name.endswith(".partial") or DRAFT.fullmatch(name):
                    (Local(folder) / name).remove()
                    Local(folder).flush()
        self.describe(work, job)

    def describe(self, work: Place, job: str) -> None:
        """Write the metadata, without which nothing opens the chunks."""
        if self.needs_job_file():
            (work / "data" / JOB_FILE).write(job.encode())
        (work / "data" / "zarr.json").write(self.metadata(job))

    def publish(self, work: Place) -> None:
        # After an exchange both names are still there. This file tells which is new.
        tag = f".{os.path.basename(work.path)}"
        data, new = work / "data", work / "new"
        if (data / "zarr.json").exists() and self.place.exists():
            (data / tag).write(b"")
            inherited_permissions.inherit(data, self.place)
            disk.move(data.path, new.path)
        elif (data / "zarr.json").exists():
            disk.move(data.path, self.place.path)
        if (new / tag).exists():
            disk.swap_in(new.path, self.place.path, (work / "old").path)
        if (self.place / tag).exists():
            (self.place / tag).remove()
            self.place.flush()


class ZarrObjects(NewZarr):
    """On an object store, which has no rename: built in place, the metadata last."""

    place: Remote
    in_place = True

    def exists(self) -> bool:
        # Without metadata, these are what an unfinished attempt leaves.
        return bool(set(self.place.names()) - {"c", JOB_FILE})

    def check_may_begin(self) -> None:
        if self.place.names():
            replacing.check_may_delete(self.place)

    def begin(self, work: Place) -> None:
        replacing.delete(self.place)

    def target(self, work: Place) -> targets.NewZarrTarget:
        return targets.NewZarrTarget(self.place, self.metadata(), work / GUARD)

    def seal(self, work: Place, job: str) -> None:
        # A later job, of another shape, may be the one that has to publish this.
        if self.needs_job_file():
            (work / JOB_FILE).write(job.encode())
        (work / "zarr.json").write(self.metadata(job))

    def publish(self, work: Place) -> None:
        for name in (JOB_FILE, "zarr.json"):
            if (contents := (work / name).read()) is not None:
                (self.place / name).write(contents)

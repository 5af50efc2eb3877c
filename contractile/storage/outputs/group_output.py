"""Outputs that are variables of a Zarr group: all of a new one, or one more of any."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from contractile.storage.checks import BadFileError, listed
from contractile.storage.formats.zarr.marks import JOB_FILE
from contractile.storage.outputs import group_metadata, replacing, targets
from contractile.storage.outputs.destinations import (
    GUARD,
    Destination,
    NewZarr,
    ZarrFolder,
    ZarrObjects,
    stored_metadata,
)
from contractile.storage.outputs.layouts import OutputLayout
from contractile.storage.outputs.output_labels import Shared, Variable
from contractile.storage.places import Local, Place, listings
from contractile.storage.places.lock_files import LockFile
from contractile.storage.regions import whole
from contractile.storage.staging import SUFFIX

_ADDITIONS = "group.json"
_LOCK = ".contractile-lock"


class _Labelled(NewZarr):
    """Its job is named in a file, since xarray would show an attribute to the user."""

    def __init__(self, place: Place, variable: Variable, layout: OutputLayout) -> None:
        self.variable = variable
        super().__init__(place, variable.shape, variable.dtype, layout)

    def identity(self) -> str:
        return f"{super().identity()}, {self.variable.identity()}"

    def metadata(self, job: str | None = None) -> bytes:
        attributes = group_metadata.encoded(self.variable.attributes, self.dtype)
        return targets.zarr_metadata(
            self.shape,
            self.dtype,
            self.cells,
            self.compressed,
            attributes,
            self.variable.dims,
            self.layout,
        )

    def needs_job_file(self) -> bool:
        return True

    def _is_whole(self, folder: Place, job: str) -> bool:
        if (folder / JOB_FILE).read() != job.encode() or not stored_metadata(folder):
            return False
        published = targets.NewZarrTarget(folder, self.metadata(), folder)
        return published.survey()(whole(self.shape))


class NewGroup(_Labelled, ZarrFolder):
    """One variable. The first of a group makes and publishes it for all."""

    def __init__(self, place: Local, variable: Variable, layout: OutputLayout) -> None:
        super().__init__(place, variable, layout)
        self._members = [self]

    def admit(self, other: Destination) -> bool:
        if not (isinstance(other, NewGroup) and other.place == self.place):
            return False
        self._members.append(other)
        Shared.of([member.variable for member in self._members])
        return True

    def check_replaceable(self) -> None:
        if stored_metadata(self.place).get("node_type") != "group":
            super().check_replaceable()
            return
        for name in self._old_arrays():
            if not (self.place / name / JOB_FILE).exists():
                raise FileExistsError(
                    f"cannot write {self.place}: it is a group in which no job has "
                    f"written {name}, so it is never replaced. Remove it, or add to it "
                    f"with the output {self.place / self.variable.name}"
                )

    def check_nothing_else_lost(self) -> None:
        if stored_metadata(self.place).get("node_type") != "group":
            super().check_nothing_else_lost()
        for name in self._old_arrays():
            replacing.check_only_zarr(self.place / name)

    def replaced(self) -> str:
        if not (arrays := self._old_arrays()):
            return "it"
        return (
            f"the whole group, with {listed(arrays)}, or add to it with the "
            f"output {self.place / self.variable.name}"
        )

    def _old_arrays(self) -> list[str]:
        if stored_metadata(self.place).get("node_type") != "group":
            return []
        return [x for x in self.place.names() if x not in ("zarr.json", _LOCK)]

    def identity(self) -> str:
        return f"group of {'; '.join(map(_Labelled.identity, self._members))}"

    def holds(self, job: str) -> bool:
        return all(
            x._is_whole(self.place / x.variable.name, job) for x in self._members
        )

    def begin(self, work: Place) -> None:
        super().begin(work)
        for member in self._members:
            member.target(work).folder.make_folder()
        (work / "data").flush()

    def intact(self, work: Place) -> bool:
        return all(member.target(work).folder.exists() for member in self._members)

    def target(self, work: Place) -> targets.NewZarrTarget:
        folder = work / "data" / self.variable.name
        return targets.NewZarrTarget(folder, self.metadata(), work / GUARD)

    def describe(self, work: Place, job: str) -> None:
        for member in self._members:
            folder = member.target(work).folder
            (folder / JOB_FILE).write(job.encode())
            (folder / "zarr.json").write(member.metadata())
        variables = [member.variable for member in self._members]
        group_metadata.add(work / "data", group_metadata.additions(variables))
        group_metadata.consolidate(work / "data")


class _Member(_Labelled):
    """The group's other arrays stay as they are."""

    def __init__(self, group: Place, variable: Variable, layout: OutputLayout) -> None:
        super().__init__(group / variable.name, variable, layout)
        self.group, self._is_new = (
            group,
            isinstance(group, Local) and not group.exists(),
        )

    def admit(self, other: Destination) -> bool:
        if isinstance(other, _Member) and other.group == self.group:
            Shared.of([self.variable, other.variable])
        return False

    def check_replaceable(self) -> None:
        super().check_replaceable()
        if stored_metadata(self.group).get("node_type") != "group":
            if (self.group / ".zgroup").exists():
                raise BadFileError(
                    f"cannot write {self.place}: the group has Zarr's format 2, and "
                    "only format 3 is written. Make the array with Zarr, and pass that"
                )
            # The first jobs of a new group have only their staging in it.
            others = [x for x in self.group.names() if not x.endswith((SUFFIX, _LOCK))]
            unfinished = not isinstance(self.group, Local) and all(
                _is_begun(self.group / x) for x in others
            )
            if (others and not unfinished) or os.path.isfile(self.group.path):
                raise BadFileError(
                    f"cannot write {self.place}: {self.group} is not a Zarr group"
                )
        group_metadata.check_fits(self.group, self.variable)

    def holds(self, job: str) -> bool:
        return self._is_whole(self.place, job)

    def prepare(self) -> None:
        self.group.make_folder()
        self.group.parent.flush()

    def tidy(self) -> None:
        if self._is_new and isinstance(self.group, Local):
            with contextlib.suppress(OSError):
                os.rmdir(self.group.path)

    def seal(self, work: Place, job: str) -> None:
        (work / _ADDITIONS).write(group_metadata.additions([self.variable]))
        super().seal(work, job)

    def publish(self, work: Place) -> None:
        with taking_turns(self.group):
            if (additions := (work / _ADDITIONS).read()) is not None:
                group_metadata.add(self.group, additions)
            # The old array's metadata must never describe the new one's chunks.
            group_metadata.consolidate(self.group, without=self.variable.name)
            super().publish(work)
            listings.forget()  # On a store, other jobs add their variables meanwhile.
            group_metadata.consolidate(self.group)


class MemberFolder(_Member, ZarrFolder):
    """A variable of a group on a file system."""


class MemberObjects(_Member, ZarrObjects):
    def begin(self, work: Place) -> None:
        self.check_may_begin()
        group_metadata.consolidate(self.group, without=self.variable.name)
        try:
            super().begin(work)
        except OSError:  # The old array may still be whole.
            group_metadata.consolidate(self.group)
            raise


def _is_begun(variable: Place) -> bool:
    """Tell whether a job is writing a variable on a store, or has left only chunks."""
    return variable.suffixed(SUFFIX).exists() or variable.names() == ["c"]


@contextlib.contextmanager
def taking_turns(group: Place) -> Iterator[None]:
    """Lock the group, since jobs that add any variable all rewrite its metadata."""
    if not isinstance(group, Local):
        yield
        return
    held = None
    while held is None:
        held = LockFile.take((group / _LOCK).path, str(group), wait=True)
    try:
        yield
    finally:
        held.release()

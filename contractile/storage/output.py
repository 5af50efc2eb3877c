"""The life of an output: checked, locked, staged, perhaps resumed, and published."""

from __future__ import annotations

import contextlib
import os
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from contractile.contraction import Shape
from contractile.storage import destinations, zarr_io
from contractile.storage.base import Source, Target
from contractile.storage.checks import BadFileError, explained, numeric
from contractile.storage.copied_in import COPY, CopiedIn
from contractile.storage.destinations import GUARD, Destination
from contractile.storage.journal import Journal
from contractile.storage.places import Local, Remote, digest, lies_in, place
from contractile.storage.regions import subtract, whole
from contractile.storage.scratch import Scratch
from contractile.storage.staging import SCRATCH, SUFFIX, Record, Staging
from contractile.storage.targets import default_cells

if TYPE_CHECKING:
    import zarr

_LAYOUT = "output layout"
_UNWATCHED = "unwatched-inputs"


class Output:
    """Where one result goes. Nothing is touched before ``open``.

    ``hidden_inputs`` says that the job may read more than its sources tell, as a Dask
    operand may. What would be written in place is then staged, and copied in last.
    """

    target: Target
    journal: Journal
    attempt: str
    """Names the staged work; it stays the same when the job is resumed."""
    assemble: Callable[[], None] | None = None
    """What one task must run after all writes, before ``commit``."""
    complete = False
    """Whether ``open`` found that this job has already published the output."""

    def __init__(
        self,
        target: str | os.PathLike[str] | zarr.Array[Any],
        shape: Shape,
        dtype: npt.DTypeLike,
        *,
        overwrite: bool,
        resume: bool,
        several_hosts: bool = False,
        chunks: Shape | None = None,
        hidden_inputs: bool = False,
    ) -> None:
        self.shape = tuple(int(length) for length in shape)
        self.dtype = numeric(np.dtype(dtype), "the result")
        self._overwrite, self._resume = overwrite, resume
        self._staging: Staging | None = None
        self._record: Record | None = None
        if isinstance(target, str | os.PathLike):
            self._kind = self._at_path(os.fsdecode(target), several_hosts, chunks)
            self._name = str(self._kind.place)
            self.portable = self._kind.place is not None and self._kind.place.portable
        else:
            self._kind = self._in_array(target)
            self._name = zarr_io.location_of(target)
            self.portable = zarr_io.is_portable(target)
        where = self._kind.place
        self._kinds = [self._kind]
        if self._kind.in_place:
            self._kinds.append(CopiedIn(self._kind, self.shape, self.dtype))
            is_new = isinstance(target, str | os.PathLike) and not self._kind.exists()
            if hidden_inputs and not is_new:
                self._kind = self._kinds[-1]
                self.portable = self.portable and where is not None
        self.cells, self.overhead = self._kind.cells, self._kind.overhead
        self.contiguous = self._kind.contiguous
        self.location = None if where is None else str(where)
        self.default_scratch: str | None = None
        if isinstance(where, Local):
            self.default_scratch = (where.suffixed(SUFFIX) / SCRATCH).path
        self._check_free(allowed=overwrite or resume)

    def __str__(self) -> str:
        return self._name

    def touches(self, source: Source) -> bool:
        """Whether writing this output would change what ``source`` reads."""
        return any(map(self._claims, source.locations()))

    def overlaps(self, other: Output) -> bool:
        """Whether writing one of them could change the other."""
        return any(map(self._claims, (other._name, other._name + SUFFIX)))

    def open(self, fingerprint: dict[str, str], unwatched: str = "") -> None:
        """Take the lock, and start the job with this fingerprint or continue it.

        ``unwatched`` is the state of inputs that can change without a task noticing.
        Until ``vouch`` is called, later runs use this one's work only in that state.
        """
        where = self._kind.place
        with explained(f"write {self}"):
            if where is None:
                staging = Staging(Local(tempfile.mkdtemp(prefix="contractile-")))
            else:
                staging = Staging(where.suffixed(SUFFIX))
            staging.acquire(self._name)
            self._staging = staging
            try:
                self._kind.disown()
                self._attach(staging, fingerprint, unwatched.encode())
            except BaseException:
                self.close()
                raise

    def use_scratch(self, scratch: Scratch) -> None:
        """Have ``scratch`` removed if the staged work is ever discarded."""
        if self._staging is not None and self._record is not None:
            with explained(f"write {self}"):
                self._staging.use_scratch(scratch.folder)

    def vouch(self) -> None:
        """Note that no input has changed unnoticed since ``open``."""
        if self._staging is not None and self._record is not None:
            with explained(f"write {self}"):
                (self._staging.work(self._record.attempt) / _UNWATCHED).remove()

    def discard(self) -> None:
        """Close, and throw the staged work away."""
        if self._staging is not None and self._record is not None:
            with explained(f"write {self}"):
                if self._staging.load() == self._record:
                    self._staging.clear()
        self.close()

    def seal(self) -> None:
        """Make the output whole, still out of sight. Any later run will publish it."""
        staging, record = self._staging, self._record
        if staging is None or record is None or record.state == "publishing":
            return
        with explained(f"write {self}"):
            if staging.load() != record:
                raise OSError("another job has taken over the output")
            self._check_free(allowed=record.overwrite)
            work = staging.work(record.attempt)
            if self._kind.forget_lost(work, self.journal):
                raise OSError(
                    "some of its files were removed during the run. Pass "
                    "resume=True (--resume) to compute them again"
                )
            # What the driver has fetched and written is in no journal.
            self.target.flush(subtract(whole(self.shape), self.journal.finished()))
            self._kind.seal(work, _job(record.fingerprint))
            self._record = replace(record, state="publishing")
            staging.save(self._record)

    def publish(self) -> None:
        """Put the output in place, all of which must have been written."""
        self.seal()
        if self._staging is not None and self._record is not None:
            if not self.complete:
                with explained(f"write {self}"):
                    self._publish(self._staging, self._record)
        elif not self.complete:
            raise ValueError(f"{self} is not open")
        self.complete = True

    def commit(self) -> None:
        """Publish the output, remove the staging, and close."""
        self.publish()
        self.discard()

    def close(self, keep: bool = False) -> None:
        """Unlock. The staging stays if it holds finished work, or with ``keep``."""
        staging, record = self._staging, self._record
        self._staging = self._record = None
        if staging is None:
            return
        # This runs after errors, which a failure to tidy up must not hide.
        with contextlib.suppress(OSError, ValueError), explained(f"close {self}"):
            if self._kind.place is None or (
                record is not None
                and record.state == "writing"
                and not keep
                and staging.load() == record
                and not staging.has_work(record.attempt)
            ):
                staging.clear()
        staging.release()

    def _claims(self, location: str) -> bool:
        ours = (self._name, self._name + SUFFIX)
        return any(lies_in(location, x) or lies_in(x, location) for x in ours)

    def _layout(self, kind: Destination) -> str:
        return f"{self.shape} {self.dtype}, {kind.identity()}"

    def _at_path(
        self, text: str, several_hosts: bool, chunks: Shape | None
    ) -> Destination:
        where = place(text)
        suffix = os.path.splitext(text.rstrip("/"))[1].lower()
        if suffix not in (".npy", ".zarr"):
            raise ValueError(f"the output {text} must end in .npy or .zarr")
        if isinstance(where, Local):
            _check_writable(where)
            if suffix == ".npy":
                return destinations.NpyFile(
                    where, self.shape, self.dtype, several_hosts
                )
        elif suffix == ".npy":
            raise ValueError(
                f"the output {text} is on an object store, where tasks cannot write "
                "parts of one file: use .zarr"
            )
        cells = default_cells(self.shape, self.dtype)
        if chunks is not None:
            if len(chunks) != len(self.shape):
                raise ValueError(f"chunks {chunks} do not fit the shape {self.shape}")
            cells = tuple(max(1, int(side)) for side in chunks)
        if isinstance(where, Remote):
            return destinations.ZarrObjects(where, self.shape, self.dtype, cells)
        return destinations.ZarrFolder(where, self.shape, self.dtype, cells)

    def _in_array(self, target: object) -> Destination:
        import zarr

        if not isinstance(target, zarr.Array):
            raise TypeError(
                "the target must be a .npy or .zarr path or a Zarr array, not "
                f"{type(target).__name__}"
            )
        return destinations.ExistingZarr(target, self.shape, self.dtype)

    def _check_free(self, allowed: bool) -> None:
        with explained(f"write {self}"):
            self._kind.check_replaceable()
            if not allowed and self._kind.exists():
                other = ", and is not this job's output" if self._resume else ""
                raise FileExistsError(
                    f"cannot write {self}: it already exists{other}. Pass "
                    "overwrite=True (--overwrite) to replace it"
                )

    def _attach(
        self, staging: Staging, fingerprint: dict[str, str], unwatched: bytes
    ) -> None:
        record = self._load(staging)
        preferred, self._kind = self._kind, self._kind_of(record) or self._kind
        ours = {**fingerprint, _LAYOUT: self._layout(self._kind)}
        if record is not None and self._finish_publishing(staging, record):
            # An array of the user's does not tell which job wrote it.
            self.complete = self._resume and record.fingerprint == ours
            self.complete &= isinstance(self._kinds[0], destinations.ExistingZarr)
            record = None
        if record is not None and self._can_continue(staging, record, ours, unwatched):
            record = replace(record, overwrite=record.overwrite or self._overwrite)
            self._check_free(allowed=record.overwrite)
            staging.save(record)
            self._record = record
            self._kind.forget_lost(
                staging.work(record.attempt), staging.journal(record.attempt)
            )
        else:
            self._kind = preferred
            jobs = [{**fingerprint, _LAYOUT: self._layout(x)} for x in self._kinds]
            ours = jobs[self._kinds.index(preferred)]
            record = Record(uuid.uuid4().hex[:16], ours, self._overwrite)
            self.complete |= self._resume and any(map(preferred.holds, map(_job, jobs)))
            self._check_free(allowed=self._overwrite or self.complete)
            staging.clear()
            if not self.complete:
                self._begin(staging, record)
        work = staging.work(record.attempt)
        if unwatched and not self.complete:
            (work / _UNWATCHED).write(unwatched)
        self.attempt = record.attempt
        self.target = self._kind.target(work)
        self.journal = staging.journal(record.attempt, self._kind.marks, self.target)
        self.assemble = None if self.complete else self._kind.assembly(work)

    def _load(self, staging: Staging) -> Record | None:
        try:
            return staging.load()
        except BadFileError:
            if self._overwrite and not self._resume:
                return None
            raise

    def _kind_of(self, record: Record | None) -> Destination | None:
        """An attempt goes on as it began, in place or staged."""
        layout = record and record.fingerprint.get(_LAYOUT)
        return next((x for x in self._kinds if self._layout(x) == layout), None)

    def _finish_publishing(self, staging: Staging, record: Record) -> bool:
        if record.state != "publishing":
            return False
        if (staging.work(record.attempt) / COPY).exists() and not self._kind_of(record):
            return False  # It is not meant for the array that is here now.
        self._publish(staging, record)
        staging.folder.parent.flush()  # The last run may have ended just before that.
        staging.clear()
        return True

    def _can_continue(
        self,
        staging: Staging,
        record: Record,
        fingerprint: dict[str, str],
        unwatched: bytes,
    ) -> bool:
        """False if the staging may be cleared."""
        if self._resume:
            self._check_same(record.fingerprint, fingerprint)
            work = staging.work(record.attempt)
            return (
                (work / _UNWATCHED).read() in (None, unwatched)
                and (work / GUARD).exists()
                and self._kind.intact(work)
            )
        if not self._overwrite and staging.has_work(record.attempt):
            raise FileExistsError(
                f"cannot write {self}: {staging.folder} holds an unfinished job. Pass "
                "resume=True (--resume) to continue it, or overwrite=True "
                "(--overwrite) to start again"
            )
        return False

    def _check_same(self, before: dict[str, str], now: dict[str, str]) -> None:
        changes = [
            f"{key} has changed from {before.get(key)!r} to {now.get(key)!r}"
            for key in {**now, **before}
            if before.get(key) != now.get(key)
        ]
        if changes:
            raise BadFileError(
                f"cannot resume {self}, since it is not the same job: "
                f"{'; '.join(changes)}. The finished work is kept; to discard it, pass "
                "overwrite=True (--overwrite) without resume"
            )

    def _begin(self, staging: Staging, record: Record) -> None:
        work = staging.work(record.attempt)
        try:
            work.make_folder()
            staging.journal(record.attempt).folder.make_folder()
            self._kind.begin(work)
            (work / GUARD).write(b"")
            staging.save(record)
            staging.folder.parent.flush()
        except BaseException:
            staging.clear()
            raise
        self._record = record

    def _publish(self, staging: Staging, record: Record) -> None:
        work = staging.work(record.attempt)
        (work / GUARD).remove()
        self._kind.publish(work)


def _job(fingerprint: dict[str, str]) -> str:
    return digest(sorted(fingerprint.items()))


def _check_writable(where: Local) -> None:
    parent = os.path.dirname(where.path)
    if not os.path.isdir(parent):
        raise FileNotFoundError(
            f"cannot write {where}: the folder {parent} does not exist"
        )
    if os.path.ismount(where.path):
        raise OSError(
            f"cannot write {where}: it is a mount point, which no finished output can "
            "be renamed to. Name a path inside it"
        )
    if not os.access(parent, os.W_OK | os.X_OK):
        raise PermissionError(
            f"cannot write {where}: no permission to write in the folder {parent}"
        )

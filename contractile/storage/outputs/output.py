"""The life of an output: checked, locked, staged, perhaps resumed, and published."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from contractile.contraction import Shape
from contractile.storage.base import Source, Target
from contractile.storage.checks import BadFileError, explained, numeric
from contractile.storage.formats.zarr import transfers
from contractile.storage.journal import Journal
from contractile.storage.older import NO_OTHERS, Older
from contractile.storage.outputs import choosing
from contractile.storage.outputs.attempts import LAYOUT, Attempt, check_free
from contractile.storage.outputs.copied_in import CopiedIn
from contractile.storage.outputs.destinations import Destination, ZarrObjects
from contractile.storage.outputs.group_output import MemberObjects
from contractile.storage.outputs.inherited_permissions import Readers
from contractile.storage.outputs.layouts import OutputLayout
from contractile.storage.outputs.output_labels import Labels
from contractile.storage.places import Place, Remote, lies_in, listings
from contractile.storage.regions import subtract, whole
from contractile.storage.staging import SCRATCH, SUFFIX, Staging

if TYPE_CHECKING:
    import zarr


class Output:
    """Where one result goes. Nothing is touched before ``open``.

    ``hidden_inputs`` says that the job may read more than its sources tell, as a Dask
    operand may. What would be written in place is then staged, and copied in last.
    With ``labels``, a ``.zarr`` target is a group that holds the result as a variable.
    ``chunks`` are those of a new Zarr array whose ``layout`` states none.
    """

    target: Target
    journal: Journal
    attempt: str
    """Names the staged work; it stays the same when the job is resumed."""
    is_new = True
    """Whether this run has begun the attempt."""
    assemble: Callable[[], None] | None = None
    """What one task must run after all writes, before ``commit``."""
    readers: Readers | None = None
    """Who may read the old output, if ``open`` found one."""
    complete = False
    """Whether ``open`` found that this job has already published the output."""
    taken_up: dict[str, str] | None = None
    """The fingerprint of version 1 under which the staged work began, if it did."""
    input_digests: dict[str, str] | None = None
    """As in the record, if the staged work began under version 2."""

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
        labels: Labels | None = None,
        layout: OutputLayout | None = None,
        append_dim: str | None = None,
    ) -> None:
        layout = layout or OutputLayout()
        self.shape = tuple(int(length) for length in shape)
        self.dtype = numeric(np.dtype(dtype), "the result")
        self._overwrite, self._resume = overwrite, resume
        self._attempt: Attempt | None = None
        # The variables of one file or group all work in the attempt of the first.
        self._first, self._number, self._joined = self, 0, 0
        if isinstance(target, str | os.PathLike):
            text = os.fsdecode(target)
            kind = choosing.at_path(
                text,
                self.shape,
                self.dtype,
                several_hosts,
                chunks,
                labels,
                layout,
                append_dim,
            )
            self._name = str(kind.place)
            self.portable = kind.place is not None and kind.place.portable
            staged = hidden_inputs and kind.in_place and kind.exists()
        else:
            kind = choosing.in_array(target, self.shape, self.dtype, labels, layout)
            self._name, staged = transfers.location_of(target), hidden_inputs
            private = staged and kind.place is None  # Staged in a temporary folder.
            self.portable = transfers.is_portable(target) and not private
        self._kinds = [kind]
        if kind.in_place:
            self._kinds.insert(
                0 if staged else 1, CopiedIn(kind, self.shape, self.dtype)
            )
        self._kind = kind = self._kinds[0]
        self.cells, self.overhead = kind.cells, kind.overhead
        self.contiguous = kind.contiguous
        self.location = None if kind.place is None else str(kind.place)
        self.is_remote = isinstance(kind.place, Remote)
        self.default_scratch: Place | None = None
        if kind.place is not None and kind.place.portable:
            self.default_scratch = kind.place.suffixed(SUFFIX) / SCRATCH
        self._is_marked = True
        _cover(kind)
        with explained(f"write {self}"):
            kind.check_replaceable()
            check_free(kind, self._name, overwrite or resume, resume)

    def __str__(self) -> str:
        return self._name

    def staged_layout(self) -> str | None:
        """Return the layout in the record of a job that was stopped here, if any."""
        if self._kind.place is None:
            return None
        with explained(f"write {self}"):
            record = Staging(self._kind.place.suffixed(SUFFIX)).load()
        return None if record is None else record.fingerprint.get(LAYOUT, "")

    def touches(self, source: Source) -> bool:
        """Whether writing this output would change what ``source`` reads."""
        return any(map(self._claims, source.locations()))

    def overlaps(self, other: Output) -> bool:
        """Whether writing one of them could change the other."""
        return any(map(self._claims, (other._name, other._name + SUFFIX)))

    def join(self, first: Output) -> bool:
        """Share a file or group with ``first``, if both are variables of it.

        Open this one after ``first``, and seal it before.
        """
        if not first._kind.direct.admit(self._kind.direct):
            return False
        first._joined += 1
        self._first, self._number = first, first._joined
        return True

    def check_nothing_else_lost(self) -> None:
        """Raise if writing would harm other data. Call it once all outputs are joined.

        A job that resumes may find that it has nothing to write, so ``open`` checks it.
        """
        if self._first is self and not self._resume:
            with explained(f"write {self}"):
                self._kind.check_nothing_else_lost()

    def open(
        self,
        fingerprint: dict[str, str],
        unwatched: str = "",
        older: Older = NO_OTHERS,
    ) -> None:
        """Take the lock, and start the job with this fingerprint or continue it.

        ``unwatched`` is the state of inputs that can change without a task noticing.
        Until ``vouch`` is called, later runs use this one's work only in that state.
        """
        with explained(f"write {self}"):
            try:
                if self._first is self:
                    self._start(fingerprint, unwatched, older)
                self._attach(self._opened())
            except BaseException:
                self.close()
                raise

    @property
    def is_in_objects(self) -> bool:
        """Whether tasks write the chunks of a new array straight to an object store."""
        return isinstance(self._kind, ZarrObjects)

    def journal_for_tasks(self, may_repeat: bool, is_one_write: bool) -> Journal:
        """Return the journal for this run's tasks, which Dask ``may_repeat``.

        ``is_one_write`` says that a brief job ends with the one task that writes this.
        A store is then spared the mark, which could save a later run next to nothing.
        """
        self._is_marked = not (is_one_write and self.is_new and self.is_in_objects)
        return self.journal.sparing(self.is_new, may_repeat, self._is_marked)

    def restrict(self, readers: Readers) -> None:
        """Close the staging to all but the readers of another output of the job."""
        if self._attempt is not None:
            with explained(f"write {self}"):
                readers.restrict(self._attempt.staging.folder, is_own=False)

    def use_scratch(self, folder: Place) -> None:
        """Have this scratch storage removed if the staged work is ever discarded."""
        if self._attempt is not None and self._attempt.is_writing:
            with explained(f"write {self}"):
                self._attempt.staging.use_scratch(folder)

    def vouch(self) -> None:
        """Note that no input has changed unnoticed since ``open``."""
        if self._attempt is not None:
            with explained(f"write {self}"):
                self._attempt.vouch()

    def seal(self, at_once: bool = False) -> None:
        """Make the output whole, still out of sight. Any later run will publish it.

        One that ``is_in_objects``, and is to be published ``at_once``, is only checked.
        """
        if self.complete or not (attempt := self._opened()).is_writing:
            return
        with explained(f"write {self}"):
            attempt.publishes_at_once = at_once
            attempt.check()
            if self._has_lost_work(attempt):
                raise OSError(
                    "some of its files were removed during the run, or written by "
                    "another job. Pass resume=True (--resume) to compute them again"
                )
            # What the driver has fetched and written is in no journal.
            self.target.flush(subtract(whole(self.shape), self.journal.finished()))
            if self._first is self:
                attempt.seal()

    def publish(self) -> None:
        """Put the output in place, all of which must have been written."""
        if self._attempt is None or not self._attempt.publishes_at_once:
            self.seal()
        if self._attempt is not None:
            with explained(f"write {self}"):
                self._attempt.publish()
        self.complete = True

    def commit(self) -> None:
        """Publish the output, remove the staging, and close."""
        self.publish()
        self.discard()

    def discard(self) -> None:
        """Throw the staged work away, and close."""
        if self._attempt is not None:
            with explained(f"write {self}"):
                self._attempt.discard()
        self.close()

    def close(self, keep: bool = False) -> None:
        """Unlock. The staging stays if it holds finished work, or with ``keep``."""
        attempt, self._attempt = self._attempt, None
        if attempt is None:
            return
        # This runs after errors, which a failure to tidy up must not hide.
        with contextlib.suppress(OSError, ValueError), explained(f"close {self}"):
            if self._kind.place is None or (
                attempt.is_writing
                and not keep
                and not attempt.staging.has_work(attempt.id)
            ):
                attempt.discard()
        attempt.staging.release()
        self._kind.direct.tidy()

    def _has_lost_work(self, attempt: Attempt) -> bool:
        kind, work = self._kind, attempt.work
        if isinstance(kind, ZarrObjects) and not self._is_marked:
            return not kind.target(work).survey()(whole(self.shape))
        return kind.forget_lost(work, self.journal)

    def _claims(self, location: str) -> bool:
        ours = (self._name, self._name + SUFFIX)
        return any(lies_in(location, x) or lies_in(x, location) for x in ours)

    def _opened(self) -> Attempt:
        if self._first._attempt is None:
            raise BadFileError(f"{self} is not open")
        return self._first._attempt

    def _start(self, fingerprint: dict[str, str], unwatched: str, older: Older) -> None:
        self._kind.direct.prepare()
        attempt = Attempt(self._name, self._kind, self._overwrite, self._resume)
        attempt.staging.acquire(self._name)
        self._attempt = attempt
        self.readers = Readers.of(self._kind.place)
        if self.readers is not None:
            self.readers.restrict(attempt.staging.folder, is_own=True)
        self._kind.direct.disown()
        kinds = {f"{self.shape} {self.dtype}, {x.identity()}": x for x in self._kinds}
        attempt.start(kinds, fingerprint, unwatched.encode(), older)
        self._kind = attempt.kind

    def _attach(self, attempt: Attempt) -> None:
        kind, work = self._kind, attempt.work
        self.attempt, self.complete = attempt.id, attempt.complete
        self.is_new = attempt.is_new
        self.taken_up = attempt.record.taken_up if attempt.record else None
        self.input_digests = attempt.record.input_digests if attempt.record else None
        self.target = kind.target(work)
        self.journal = attempt.staging.journal(
            attempt.id, kind.marks, self.target, self._number
        )
        if not self.complete:
            self.journal.folder.make_folder()
            kind.forget_lost(work, self.journal)
            work.flush()
            self.assemble = kind.assembly(work)


def _cover(kind: Destination) -> None:
    """Have one listing answer the questions about an output on an object store."""
    if isinstance(kind, ZarrObjects):
        stem = kind.group if isinstance(kind, MemberObjects) else kind.place
        assert isinstance(stem, Remote)
        listings.cover(stem, [kind.place, kind.place.suffixed(SUFFIX)])
    elif isinstance(kind.place, Remote):
        listings.turn_off()

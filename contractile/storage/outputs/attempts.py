"""The staged work on one file or folder: started or resumed, sealed, and published."""

from __future__ import annotations

import tempfile
import uuid
from collections.abc import Mapping
from dataclasses import replace

from contractile.storage.checks import BadFileError
from contractile.storage.older import Older
from contractile.storage.outputs.copied_in import COPY
from contractile.storage.outputs.destinations import GUARD, Destination, ZarrObjects
from contractile.storage.outputs.existing_output import ExistingZarr
from contractile.storage.places import Local, Place, digest, listings
from contractile.storage.staging import SUFFIX, VERSION, Record, Staging
from contractile.storage.urls import redacted

LAYOUT = "output layout"
_UNWATCHED = "unwatched-inputs"
_IF_REPLANNED = (
    "An earlier release began it, and may have left parts of the program to Dask that "
    "are now planned: if your program is unchanged, set contractile.trust-program. "
)
_KEPT = (
    "The finished work is kept; to discard it, pass overwrite=True (--overwrite) "
    "without resume"
)


def check_free(kind: Destination, name: str, allowed: bool, resume: bool) -> None:
    if not allowed and kind.exists():
        other = ", and is not this job's output" if resume else ""
        raise FileExistsError(
            f"cannot write {name}: it already exists{other}. Pass "
            f"overwrite=True (--overwrite) to replace {kind.replaced()}"
        )


class Attempt:
    id: str
    complete = False
    """Whether this job's output is in place."""
    publishes_at_once = False
    """Whether to save a store the requests of sealing. No other output may then
    replace an input before this one is published."""
    is_new = True
    """Whether this run has begun it, so that no other has left any work."""

    def __init__(
        self, name: str, kind: Destination, overwrite: bool, resume: bool
    ) -> None:
        self._name, self.kind = name, kind
        self._overwrite, self._resume = overwrite, resume
        if self.kind.place is None:
            self.staging = Staging(Local(tempfile.mkdtemp(prefix="contractile-")))
        else:
            self.staging = Staging(self.kind.place.suffixed(SUFFIX))
        self.record: Record | None = None
        """None unless there is staged work of this job's."""
        self._may_have_a_note = False

    @property
    def work(self) -> Place:
        return self.staging.work(self.id)

    @property
    def is_writing(self) -> bool:
        return self.record is not None and self.record.state == "writing"

    def start(
        self,
        kinds: Mapping[str, Destination],
        fingerprint: dict[str, str],
        unwatched: bytes,
        older: Older,
    ) -> None:
        """Continue what the locked staging holds if that is allowed, or begin anew.

        ``kinds`` are the ways to build the output, by layout, the preferred first.
        """
        jobs = {x: {**fingerprint, LAYOUT: x} for x in kinds}
        found = self._load()
        # An attempt goes on as it began, in place or staged.
        layout = found.fingerprint.get(LAYOUT, "") if found else ""
        kind, job = kinds.get(layout), jobs.get(layout, next(iter(jobs.values())))
        if found is not None and self._resume:
            found = self._taken_up(found, job, older, unwatched)
        if found is not None and self._resume and _has_published(found, kind, job):
            assert kind is not None
            _publish_at_once(kind, _job(job))  # A group may not list it yet.
            self.staging.clear(is_published=True)
            found, self.complete = None, True
        if found is not None and self._finish_publishing(found, kind):
            # Nothing else would tell which job has written an array of the user's.
            theirs = isinstance(self.kind.direct, ExistingZarr)
            is_final = (theirs and self._resume) or not self.kind.is_repeatable
            self.complete = is_final and found.fingerprint == job
            found = None
        if found is not None and self._can_continue(found, kind, job, unwatched):
            self.kind = kind or self.kind
            self._continue(found)
        else:
            self._begin(list(jobs.values()), older)
        self._may_have_a_note = bool(unwatched) or not self.is_new
        if unwatched and not self.complete:
            (self.work / _UNWATCHED).write(unwatched)

    def vouch(self) -> None:
        if self.record is not None and self._may_have_a_note:
            (self.work / _UNWATCHED).remove_file()

    def check(self) -> None:
        """Raise if the output can no longer be published."""
        if self.record is None or not self._is_ours():
            raise OSError("another job has taken over the output")
        self._check_may_replace(allowed=self.record.overwrite)

    def seal(self) -> None:
        if self.record is not None and not self.publishes_at_once:
            self.kind.seal(self.work, _job(self.record.fingerprint))
            self.record = replace(self.record, state="publishing")
            self.staging.save(self.record)

    def publish(self) -> None:
        if self.complete:
            return
        if self.record is not None and self.is_writing:
            _publish_at_once(self.kind, _job(self.record.fingerprint))
        else:
            _publish(self.kind, self.work)
        self.complete = True

    def discard(self) -> None:
        """Remove the staged work, unless it has become another job's."""
        if (is_ours := self._is_ours()) and self.complete and self.publishes_at_once:
            self.staging.clear(is_published=True)
        elif is_ours:
            self.staging.clear()
        self.record = None

    def _is_ours(self) -> bool:
        if self.record is None:
            return False
        # A job that takes over adds an attempt, which a listing has shown already.
        if self.publishes_at_once and self.staging.holds_only(self.id):
            return True
        return self.staging.load() == self.record

    def _check_may_replace(self, allowed: bool) -> None:
        self.kind.check_replaceable()
        self.kind.check_nothing_else_lost()
        check_free(self.kind, self._name, allowed, self._resume)

    def _load(self) -> Record | None:
        try:
            return self.staging.load()
        except BadFileError:
            if self._overwrite and not self._resume:
                return None
            raise

    def _taken_up(
        self, found: Record, job: dict[str, str], older: Older, unwatched: bytes
    ) -> Record:
        """Restate a record in this run's words, if it has this job in other words."""
        if found.version == VERSION and found.fingerprint == job:
            return found
        nearest: list[str] = []
        for each in older.stopped(job, found):
            worded = {**each.fingerprint, LAYOUT: job[LAYOUT]}
            if changes := _changes(found.fingerprint, worded):
                nearest = min(nearest or changes, changes, key=len)
                continue
            note = self.staging.work(found.attempt) / _UNWATCHED
            if each.unwatched and note.read() == each.unwatched.encode():
                note.write(unwatched)
            return replace(
                found,
                fingerprint=job,
                version=VERSION,
                taken_up=each.taken_up,
                input_digests=each.input_digests,
            )
        if found.state == "publishing":
            return found
        if found.version > 1:
            self._require_same(nearest, _IF_REPLANNED if found.version == 2 else "")
            return found
        raise BadFileError(
            f"cannot resume {self._name}: an earlier release began it, and its record "
            f"does not match this job{': ' * bool(nearest)}{'; '.join(nearest)}. If it "
            f"is the same job, finish it with that release. {_KEPT}"
        )

    def _finish_publishing(self, found: Record, kind: Destination | None) -> bool:
        work = self.staging.work(found.attempt)
        if found.state != "publishing":
            return False
        if kind is None and (work / COPY).exists():
            return False  # It is not meant for the array that is here now.
        try:
            _publish(kind or self.kind.direct, work)
        except BadFileError as error:  # The file to add it to has changed since.
            if self._overwrite and not self._resume:
                return False
            raise BadFileError(f"{error}. {_KEPT}") from None
        self.staging.folder.parent.flush()  # That run may have ended just before this.
        self.staging.clear()
        return True

    def _can_continue(
        self,
        found: Record,
        kind: Destination | None,
        job: dict[str, str],
        unwatched: bytes,
    ) -> bool:
        """Tell whether to continue the staged work. If not, it may be cleared."""
        if self._resume:
            self._require_same(_changes(found.fingerprint, job))
            work = self.staging.work(found.attempt)
            return (
                (work / _UNWATCHED).read() in (None, unwatched)
                and (work / GUARD).exists()
                and (kind or self.kind).intact(work)
            )
        if not self._overwrite and self.staging.has_work(found.attempt):
            raise FileExistsError(
                f"cannot write {self._name}: {self.staging.folder} holds an unfinished "
                "job. Pass resume=True (--resume) to continue it, or overwrite=True "
                "(--overwrite) to start again"
            )
        return False

    def _require_same(self, changes: list[str], remedy: str = "") -> None:
        if changes:
            raise BadFileError(
                f"cannot resume {self._name}, since it is not the same job: "
                f"{'; '.join(changes)}. {remedy}{_KEPT}"
            )

    def _continue(self, found: Record) -> None:
        record = replace(found, overwrite=found.overwrite or self._overwrite)
        self._check_may_replace(allowed=record.overwrite)
        self.staging.save(record)
        self.id, self.record, self.is_new = record.attempt, record, False

    def _is_finished(self, jobs: list[dict[str, str]], older: Older) -> bool:
        if any(self.kind.holds(_job(x)) for x in jobs):
            return True
        return self.kind.exists() and any(
            self.kind.holds(_job({**each, LAYOUT: job[LAYOUT]}))
            for each in older.finished(jobs[0])
            for job in jobs
        )

    def _begin(self, jobs: list[dict[str, str]], older: Older) -> None:
        self.complete |= self._resume and self._is_finished(jobs, older)
        if not self.complete:
            self._check_may_replace(allowed=self._overwrite)
        self.staging.clear()
        self.id = uuid.uuid4().hex[:16]
        if self.complete:
            return
        record = Record(self.id, jobs[0], self._overwrite)
        try:
            self.work.make_folder()
            # A late task of the job before looks for this, so it precedes the clearing.
            (self.work / GUARD).write(b"")
            self.kind.begin(self.work)
            self.staging.save(record)
            self.staging.folder.parent.flush()
        except BaseException:
            self.staging.clear()
            raise
        self.record = record


def _has_published(
    found: Record, kind: Destination | None, job: dict[str, str]
) -> bool:
    """Tell whether a run that published at once has ended before it could tidy up."""
    is_same = found.state == "writing" and found.fingerprint == job
    return is_same and isinstance(kind, ZarrObjects) and kind.holds(_job(job))


def _publish_at_once(kind: Destination, job: str) -> None:
    """Seal an output in a temporary folder, and publish it from there."""
    with tempfile.TemporaryDirectory(prefix="contractile-") as work:
        kind.seal(Local(work), job)
        kind.publish(Local(work))


def _publish(kind: Destination, work: Place) -> None:
    if not isinstance(kind, ZarrObjects):  # It may take long, and must see its guard.
        listings.turn_off()
    (work / GUARD).remove_file()
    kind.publish(work)


def _changes(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """Say what differs. Records up to version 2 may hold secrets."""
    return [
        redacted(f"{key} has changed from {before.get(key)!r} to {now.get(key)!r}")
        for key in {**now, **before}
        if before.get(key) != now.get(key)
    ]


def _job(fingerprint: dict[str, str]) -> str:
    return digest(sorted(fingerprint.items()))

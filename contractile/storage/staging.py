"""The folder beside an unfinished output: its lock, its record and its attempts."""

from __future__ import annotations

import contextlib
import json
import os
import re
from dataclasses import asdict, dataclass

from contractile.storage.base import Target
from contractile.storage.checks import BadFileError
from contractile.storage.journal import DONE, Journal
from contractile.storage.places import DRAFT, Local, Place, Remote, listings
from contractile.storage.places.lock_files import LockFile
from contractile.storage.scratch import holds_work, remove_scratch
from contractile.storage.scratch_folders import scratch_place

SUFFIX = ".partial"
RECORD = "contractile-record.json"
SCRATCH = "contractile-scratch"
VERSION = 3
_LOCK = "contractile-lock"
_POINTER = "contractile-scratch-at"
_SCRATCH_FOLDER = re.compile(r"(/|(?!http)\w+://).*/contractile-[0-9a-f]{16}", re.S)
_OURS = re.compile(rf"attempt-[0-9a-f]{{16}}|{SCRATCH}|{_POINTER}|{DRAFT.pattern}")


@dataclass(frozen=True)
class Record:
    """Which job the staged work belongs to."""

    attempt: str
    fingerprint: dict[str, str]
    overwrite: bool
    """Whether the job was allowed to replace an older output."""
    state: str = "writing"
    """``publishing`` once the output is whole and only has to be put in place."""
    version: int = VERSION
    taken_up: dict[str, str] | None = None
    """If the work began under a record of version 1, the fingerprint that it had."""
    input_digests: dict[str, str] | None = None
    """If it began under version 2, the digest that each input had there, by today's."""

    def __post_init__(self) -> None:
        if not (
            re.fullmatch("[0-9a-f]+", self.attempt)
            and isinstance(self.fingerprint, dict)
            and isinstance(self.taken_up, dict | None)
            and isinstance(self.input_digests, dict | None)
            and isinstance(self.overwrite, bool)
            and self.state in ("writing", "publishing")
        ):
            raise ValueError(f"{self} is not valid")


class Staging:
    def __init__(self, folder: Place) -> None:
        self.folder = folder
        self._lock: LockFile | None = None

    def acquire(self, output: str) -> None:
        """Make the folder and, on a file system, lock it until this process ends."""
        while isinstance(self.folder, Local) and self._lock is None:
            self.folder.make_folder()
            path = self.folder.path
            if not os.path.isdir(path) and os.path.lexists(path):
                raise NotADirectoryError(f"{path} is not a folder: move it away")
            try:
                self._lock = LockFile.take(f"{path}/{_LOCK}", output, wait=False)
            except FileNotFoundError:
                continue  # Its last holder has just removed the folder.
            except BlockingIOError:
                raise BlockingIOError(
                    f"cannot write {output}: another job is writing it. Wait for that "
                    "job, stop it, or choose another output"
                ) from None

    def release(self) -> None:
        """Unlock, and remove the folder if it holds nothing else."""
        if self._lock is None:
            return
        self._lock.release()
        self._lock = None
        with contextlib.suppress(OSError):
            os.rmdir(self.folder.path)

    def load(self) -> Record | None:
        data = (self.folder / RECORD).read()
        if data is None:
            return None
        remedy = "pass overwrite=True (--overwrite), without resume, to start again"
        try:
            fields = json.loads(data)
            if fields["version"] in range(1, VERSION + 1):
                return Record(**fields)
        except (ValueError, KeyError, TypeError):
            raise BadFileError(f"{self.folder / RECORD} is damaged: {remedy}") from None
        raise BadFileError(
            f"{self.folder / RECORD} has version {fields['version']}, but this "
            f"contractile reads versions up to {VERSION}: use the one that wrote it, "
            f"or {remedy}"
        )

    def save(self, record: Record) -> None:
        (self.folder / RECORD).write(json.dumps(asdict(record), indent=2).encode())

    def work(self, attempt: str) -> Place:
        return self.folder / f"attempt-{attempt}"

    def journal(
        self,
        attempt: str,
        prefix: str = DONE,
        target: Target | None = None,
        number: int = 0,
    ) -> Journal:
        """Open a variable's journal. ``number`` tells those of one output apart."""
        name = f"journal-{number}" if number else "journal"
        return Journal(self.work(attempt) / name, prefix, target)

    def has_work(self, attempt: str) -> bool:
        """Whether a task has finished something, of the output or on the way to it."""
        scratch, work = self.folder / SCRATCH, self.work(attempt)
        journals = (work / name for name in work.names() if name.startswith("journal"))
        return any(Journal(folder).has_work() for folder in journals) or any(
            holds_work(scratch / name) for name in scratch.names()
        )

    def use_scratch(self, folder: Place | None) -> None:
        """Note the attempt's scratch folder, and remove another that it used before."""
        before = (self.folder / _POINTER).read() or b""
        now = b"" if folder is None else os.fsencode(str(folder))
        if before != now:
            if _SCRATCH_FOLDER.fullmatch(path := os.fsdecode(before)):
                is_local = path.startswith("/")
                remove_scratch(
                    Local(path) if is_local else scratch_place(path, self.folder)
                )
            if now:
                (self.folder / _POINTER).write(now)

    def holds_only(self, attempt: str) -> bool:
        """Tell whether there is a record, and no attempt but this one."""
        names = self.folder.names()
        attempts = [x for x in names if x.startswith("attempt-")]
        return RECORD in names and attempts == [self.work(attempt).name]

    def clear(self, is_published: bool = False) -> None:
        """Remove the record first, so that nothing half removed is ever resumed.

        Once the output ``is_published``, a store may remove all in any order.
        """
        folder = self.folder
        at_once = is_published and isinstance(folder, Remote)
        if not at_once and (folder / RECORD).exists():
            (folder / RECORD).remove_file()
            folder.flush()
        self.use_scratch(None)
        if isinstance(folder, Remote):
            names = (path[len(folder.path) + 1 :] for path in folder.sizes())
            if ours := [x for x in names if _is_ours(x.partition("/")[0])]:
                folder.remove_files(ours)
                if not is_published:  # That job may have written more, until just now.
                    listings.forget()
            return
        for name in filter(_is_ours, os.listdir(folder.path)):
            (folder / name).remove()


def _is_ours(name: str) -> bool:
    return name == RECORD or _OURS.fullmatch(name) is not None

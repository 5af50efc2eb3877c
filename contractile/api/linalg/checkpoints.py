"""The folder in which a truncated SVD saves its arrays after each pass."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from contractile.driver.job import Job
from contractile.storage.places import Local, Place, Remote
from contractile.storage.places.local import DRAFT
from contractile.storage.scratch_folders import scratch_place
from contractile.storage.urls import is_url

Arrays = dict[str, np.ndarray]
Record = dict[str, str]
"""What must be the same for one call to continue another, under keys for a message."""

_VERSION = "1"
_RECORD = "truncated_svd.json"
_PARTS = ("statistics", "scale", "search", "result")


def record_of(job: Job, settings: Mapping[str, object], job_id: str | None) -> Record:
    """Describe a job by its program, its inputs' states and its settings."""
    try:
        identity, _ = job.identity(job_id, resume=True)
        (fingerprint,) = identity.fingerprints()
    except ValueError as error:
        raise ValueError(str(error).replace("store", job.caller, 1)) from None
    named = {name: str(value) for name, value in settings.items()}
    return {"the version": _VERSION, **fingerprint, **named}


class Checkpoint:
    """Saves named sets of arrays, each of them whole or not at all.

    Nothing is saved once a local input of the job has changed. Without a folder
    nothing is saved at all.
    """

    def __init__(self, folder: str | os.PathLike[str] | None, job: Job) -> None:
        self._folder = None if folder is None else _place_of(os.fspath(folder))
        self._inputs = {
            source: source.fingerprint()
            for source in job.sources
            if source.locations() and not any(map(is_url, source.locations()))
        }

    def claim(self, record: Record) -> None:
        """Make the folder this job's, unless it is another's."""
        folder = self._folder
        assert folder is not None
        if (text := (folder / _RECORD).read()) is None:
            if taken := [x for x in _PARTS if (folder / f"{x}.npz").exists()]:
                raise FileExistsError(
                    f"truncated_svd: {folder} has a {taken[0]}.npz that is no "
                    "checkpoint's: choose another folder"
                )
            folder.make_folder()
            (folder / _RECORD).write(json.dumps(record, indent=1).encode())
            return
        found = json.loads(text)
        if other := [x for x in record | found if record.get(x) != found.get(x)]:
            raise ValueError(
                f"truncated_svd: the checkpoint in {folder} is of another job, since "
                f"{other[0]} differs: remove it, or choose another folder"
            )

    def has_passes(self) -> bool:
        return self._folder is not None and (self._folder / "search.npz").exists()

    def load(self, part: str) -> Arrays | None:
        if self._folder is None or not (file := self._folder / f"{part}.npz").exists():
            return None
        with file.open() as opened, np.load(opened, allow_pickle=False) as arrays:
            return dict(arrays)

    def save(self, part: str, arrays: Mapping[str, Any]) -> None:
        if self._folder is not None:
            self.check_inputs()
            with (self._folder / f"{part}.npz").create() as file:
                np.savez(file, allow_pickle=False, **arrays)

    def check_inputs(self) -> None:
        for source, state in self._inputs.items():
            if source.fingerprint() != state:
                raise OSError(
                    f"truncated_svd: {source} has changed between passes, so the "
                    "result would mix old and new values"
                )

    def remove(self) -> None:
        """Remove the checkpoint's own files, and the folder if that leaves it empty."""
        if (folder := self._folder) is None or not (folder / _RECORD).exists():
            return
        drafts = filter(DRAFT.fullmatch, folder.names())
        folder.remove_files([*drafts, *(f"{x}.npz" for x in _PARTS)])
        (folder / _RECORD).remove_file()
        if isinstance(folder, Local) and not folder.names():
            os.rmdir(folder.path)


def _place_of(path: str) -> Place:
    if not is_url(path):
        return Local(os.path.abspath(os.path.expanduser(path)))
    folder = scratch_place(path, None)
    if isinstance(folder, Remote) and not folder.is_object_store:
        raise ValueError(
            "truncated_svd: checkpoint must be a folder or on an object store, not "
            f"{folder}"
        )
    return folder

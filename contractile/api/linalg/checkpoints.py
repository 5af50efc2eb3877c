"""The folder in which an iteration saves its arrays after each pass."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from contractile.dask_interop.program import source_of
from contractile.driver.job import Job
from contractile.resume.identity import Identity
from contractile.storage.input_changes import Inputs
from contractile.storage.places import Local
from contractile.storage.urls import is_url

_VERSION = "1"
_RECORD = "truncated_svd.json"
_PARTS = ("statistics", "scale", "search")


class Checkpoint:
    """Saves named sets of arrays, each of them whole or not at all.

    It refuses a folder that another job has used. Without a folder it saves nothing.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None,
        job: Job,
        settings: Mapping[str, object],
        job_id: str | None,
    ) -> None:
        self._folder = None
        if folder is None:
            return
        if is_url(path := os.fspath(folder)):
            raise ValueError("truncated_svd: checkpoint must be a folder, not a URL")
        self._folder = Local(os.path.abspath(os.path.expanduser(path)))
        inputs = Inputs(job.sources, job.read_by_dask)
        identity = Identity(
            job.results, inputs, source_of, job.describe, job.stand_ins, job_id, True
        )
        try:
            (fingerprint,) = identity.fingerprints()
        except ValueError as error:
            raise ValueError(str(error).replace("store", job.caller, 1)) from None
        named = {name: str(value) for name, value in settings.items()}
        self._claim(self._folder, {"the version": _VERSION, **fingerprint, **named})

    def load(self, part: str) -> dict[str, np.ndarray] | None:
        if self._folder is None or not (file := self._folder / f"{part}.npz").exists():
            return None
        with np.load(file.path, allow_pickle=False) as arrays:
            return dict(arrays)

    def save(self, part: str, arrays: Mapping[str, Any]) -> None:
        if self._folder is not None:
            with (self._folder / f"{part}.npz").create() as file:
                np.savez(file, allow_pickle=False, **arrays)

    @staticmethod
    def _claim(folder: Local, record: dict[str, str]) -> None:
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

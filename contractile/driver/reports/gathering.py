"""Gathering the jobs of one call, and writing their report where it harms nothing."""

from __future__ import annotations

import json
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from contractile.callers import callers_level
from contractile.driver.reports.figures import Figures
from contractile.driver.reports.page import document
from contractile.storage import Source
from contractile.storage.outputs import choosing
from contractile.storage.places import Local, Remote, lies_in
from contractile.storage.staging import SUFFIX
from contractile.storage.urls import is_url, redacted_url

_SUFFIXES = (".json", ".html", ".htm")
_ZARR_FILES = ("zarr.json", ".zarray", ".zgroup")


class Report(Figures):
    """The figures of one call, and the file that they will replace."""

    def __init__(self, caller: str, path: Any) -> None:
        super().__init__()
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"{caller}: report must be a path, not {path!r}")
        given = os.fsdecode(path)
        self._start = f"{caller}: the report {redacted_url(given)}"
        if is_url(given):
            raise ValueError(f"{self._start} must be a local file")
        self._is_json = given.lower().endswith(".json")
        self._path = Path(os.path.realpath(os.path.expanduser(given)))
        self._is_safe = False
        """Whether a job has shown that it neither reads nor writes that file."""
        # A link must not lead it to a file of another kind.
        if not all(x.lower().endswith(_SUFFIXES) for x in (given, self._path.name)):
            raise ValueError(f"{self._start} must be a file ending in .json or .html")
        if any(map(_is_zarr, self._path.parents)):
            raise ValueError(f"{self._start} cannot lie in a Zarr array or group")
        self._require_writable()

    def keep_from(self, targets: Iterable[Any]) -> None:
        """Refuse a report that would replace one of ``store``'s targets."""
        for target in targets:
            if isinstance(target, str | os.PathLike) and not is_url(
                os.fsdecode(target)
            ):
                output = str(choosing.split(os.fsdecode(target))[0])
                self._keep_from([output, output + SUFFIX], "writes")

    def admit(self, sources: Iterable[Source], files: Iterable[str]) -> None:
        """Take a job that is about to run, unless it reads the report's file."""
        self._keep_from((x for each in sources for x in _files_of(each)), "reads")
        self.files |= dict.fromkeys(files)
        self._is_safe = True

    def write(self, error: BaseException | None) -> None:
        """Write the report, unless the call has failed before any job began."""
        if error is not None and not self._is_safe:
            return
        found = self.as_dict(error)
        text = json.dumps(found, indent=1) + "\n" if self._is_json else document(found)
        try:
            Local(str(self._path)).write(text.encode())
        except OSError as failure:  # It must not cost the job its result or its error.
            message = f"{self._start} could not be written: {failure}"
            warnings.warn(message, RuntimeWarning, stacklevel=callers_level())

    def _keep_from(self, locations: Iterable[str], verb: str) -> None:
        for location in locations:
            if lies_in(str(self._path), location):
                self._is_safe = False
                raise ValueError(
                    f"{self._start} would overwrite {location}, which the job {verb}"
                )

    def _require_writable(self) -> None:
        if self._path.exists() and not self._path.is_file():
            raise IsADirectoryError(f"{self._start} exists, and is not a file")
        if self._path.exists() and not os.access(self._path, os.W_OK):
            raise PermissionError(f"{self._start} is read-only")
        try:
            tempfile.TemporaryFile(dir=self._path.parent).close()
        except OSError as error:
            message = f"{self._start} cannot be written: {error.strerror}"
            raise type(error)(message) from None


_CURRENT: ContextVar[Report | None] = ContextVar("report", default=None)
current_report = _CURRENT.get


def reporting(
    caller: str, path: Any, targets: Iterable[Any] = ()
) -> AbstractContextManager[None]:
    """Write a report of every job that this block runs, unless ``path`` is None.

    ``targets`` are those that the block will store to. The path is checked at the call.
    """
    if path is None:
        return nullcontext()
    report = Report(caller, path)
    report.keep_from(targets)
    return _gathering(report)


@contextmanager
def _gathering(report: Report) -> Iterator[None]:
    report.begin()
    token = _CURRENT.set(report)
    try:
        yield
    except BaseException as error:
        report.write(error)
        raise
    else:
        report.write(None)
    finally:
        _CURRENT.reset(token)


def _is_zarr(folder: Path) -> bool:
    is_named = folder.name.lower().removesuffix(SUFFIX).endswith(".zarr")
    return is_named or any(os.path.exists(folder / x) for x in _ZARR_FILES)


def _files_of(source: Source) -> Iterator[str]:
    """Yield a source's locations, and any JSON file of references that it is behind."""
    yield from source.locations()
    if isinstance(source.place, Remote) and source.place.is_references:
        fs = source.place.fs
        path = fs.storage_options.get("fo", next(iter(fs.storage_args), None))
        if isinstance(path, str | os.PathLike):
            yield os.fspath(path)

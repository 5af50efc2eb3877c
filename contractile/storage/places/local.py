"""What every place of a file or folder can do, and places on a file system."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO, NamedTuple, Self

from contractile.storage import disk
from contractile.storage.urls import WEB

DRAFT = re.compile(r"\.[0-9a-f]{32}\.draft")
"""The name of a file that is still being written."""
_SAMPLE_BYTES = 2**16


def digest(*parts: object) -> str:
    """Return a short name for ``parts`` that is the same in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def ends_of(file: BinaryIO) -> str:
    """Hash the first and the last 64 KiB of a file that has just been opened."""
    head = file.read(_SAMPLE_BYTES)
    file.seek(max(0, file.seek(0, os.SEEK_END) - _SAMPLE_BYTES))
    return hashlib.sha256(head + file.read(_SAMPLE_BYTES)).hexdigest()


class Stamp(NamedTuple):
    """What writing, moving or replacing a file changes. The times are in ns."""

    size: int
    modified: int
    changed: int


@dataclass(frozen=True)
class Place(ABC):
    """A file or folder that need not exist.

    Its ``str`` is its path, or its URL without secrets, which may not open it.
    """

    path: str

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=f"{self.path}/{name}")

    def __str__(self) -> str:
        return self.path

    @property
    def parent(self) -> Self:
        return replace(self, path=os.path.dirname(self.path))

    @property
    def name(self) -> str:
        """The last part of its path."""
        return self.path.rstrip("/").rpartition("/")[2]

    def suffixed(self, suffix: str) -> Self:
        return replace(self, path=self.path + suffix)

    @property
    def portable(self) -> bool:
        """Whether other processes see it too."""
        return True

    @property
    def is_on_the_web(self) -> bool:
        """Whether it lies on an HTTP server, even if it is read through a cache."""
        return self.path.startswith(WEB)

    def read(self) -> bytes | None:
        """Read a small file, or return None if there is none."""
        try:
            with self.open() as file:
                return file.read()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def holds(self, name: str) -> bool:
        """Tell whether the folder has a file of this name."""
        return (self / name).exists()

    def read_each(self, names: Sequence[str]) -> dict[str, bytes]:
        """Read those of these small files in the folder that exist."""
        return {x: data for x in names if (data := (self / x).read()) is not None}

    def write(self, data: bytes) -> None:
        with self.create() as file:
            file.write(data)

    def remove_file(self) -> None:
        """Do as ``remove`` for what is no folder, which may take fewer requests."""
        self.remove()

    def remove_files(self, names: Sequence[str]) -> None:
        """Remove those of these files in the folder that exist."""
        for name in names:
            (self / name).remove_file()

    @abstractmethod
    def open(self) -> BinaryIO:
        """Open for reading, with no buffer."""

    @abstractmethod
    def create(self) -> contextlib.AbstractContextManager[BinaryIO]:
        """Open for writing. The file appears, whole, only if no error is raised.

        It then outlasts a crash of the host.
        """

    def flush(self) -> None:
        """Make a file's contents, or a folder's list of names, outlast a crash."""
        return

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def names(self) -> list[str]:
        """List what the folder holds, without files that are still being written."""

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """Return the size of every file beneath the folder, by its whole path."""

    @abstractmethod
    def make_folder(self) -> None:
        """Make the folder in its parent, unless it is there."""

    @abstractmethod
    def remove(self) -> None:
        """Remove the file or the whole folder, if it is there."""

    @abstractmethod
    def state(self) -> str:
        """Return text that changes when the file, or any in the folder, does.

        Records of jobs hold it, so the way that it is derived must never change.
        """

    @abstractmethod
    def history(self) -> str:
        """Return a ``state`` that also changes if a file is removed and put back."""


@dataclass(frozen=True)
class Local(Place):
    """A place on a file system, which may be shared between hosts."""

    def open(self) -> BinaryIO:
        return open(self.path, "rb", buffering=0)

    @contextlib.contextmanager
    def create(self, flush_later: bool = False) -> Iterator[BinaryIO]:
        """Open for writing. With ``flush_later`` the caller flushes file and folder."""
        draft = os.path.join(os.path.dirname(self.path), f".{uuid.uuid4().hex}.draft")
        try:
            with open(draft, "wb") as file:
                yield file
            # A journal may already vouch for the file that this one replaces.
            if flush_later and not self.exists():
                os.replace(draft, self.path)
            else:
                disk.flush(draft)
                disk.move(draft, self.path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)

    def flush(self) -> None:
        disk.flush(self.path)

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def names(self) -> list[str]:
        try:
            names = os.listdir(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(name for name in names if not DRAFT.fullmatch(name))

    def sizes(self) -> dict[str, int]:
        sizes = {}
        for folder, _, names in os.walk(self.path):
            for path in (f"{folder}/{name}" for name in names):
                with contextlib.suppress(FileNotFoundError):
                    sizes[path] = os.path.getsize(path)
        return sizes

    def make_folder(self) -> None:
        with contextlib.suppress(FileExistsError):
            os.mkdir(self.path)

    def remove(self) -> None:
        if os.path.isdir(self.path) and not os.path.islink(self.path):
            # A task that is still running may add files; it must not fail the job.
            shutil.rmtree(self.path, ignore_errors=True)
        elif os.path.lexists(self.path):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.path)

    def state(self) -> str:
        if os.path.isdir(self.path):
            return self._folder_state()
        # The clock of a file system ticks too slowly to tell two quick writes apart.
        with self.open() as file:
            stat = os.fstat(file.fileno())
            return digest(stat.st_size, stat.st_mtime_ns, ends_of(file))

    def history(self) -> str:
        history = hashlib.sha256()
        for each in self.walk():
            history.update(repr((each.path, each.stamp())).encode())
        return history.hexdigest()

    def stamp(self) -> Stamp | None:
        """Return its stamp, or None if there is no such file or folder."""
        try:
            # Opening makes an NFS client ask the server, where stat may use its cache.
            with contextlib.suppress(PermissionError):
                os.close(os.open(self.path, os.O_RDONLY | os.O_NONBLOCK))
            stat = os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return Stamp(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    def walk(self) -> Iterator[Local]:
        """Yield this place, and every file and folder beneath it."""
        yield self
        for folder, subfolders, names in os.walk(self.path, followlinks=True):
            subfolders.sort()
            yield from (Local(folder) / name for name in (*subfolders, *sorted(names)))

    def _folder_state(self) -> str:
        state = hashlib.sha256()
        for folder, subfolders, names in os.walk(self.path, followlinks=True):
            subfolders.sort()
            for name in sorted(names):
                stat = os.stat(os.path.join(folder, name))
                facts = (folder, name, stat.st_size, stat.st_mtime_ns, stat.st_ino)
                state.update(repr(facts).encode())
        return digest(state.hexdigest())

"""Files and folders, on a file system or on an object store."""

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
from typing import Any, BinaryIO, NamedTuple, Self, cast
from urllib.parse import unquote

from contractile.extras import require
from contractile.storage import disk, urls, web
from contractile.storage.checks import BadFileError, explained
from contractile.storage.urls import WEB, is_url

DRAFT = re.compile(r"\.[0-9a-f]{32}\.draft")
"""The name of a file that is still being written."""
_UPLOAD_BYTES = 5 * 2**20
_SAMPLE_BYTES = 2**16
_OBJECT_FACTS = ("size", "ETag", "etag", "generation", "mtime", "created")
_FILE_URL = re.compile(r"file://(localhost(?=/))?|file:(?=/)")
_LINK_IN_A_PAGE = re.compile(r"""(?i)href=["'](?:[^"'?#]*/)?([^"'?#/]+)/?["']""")
_CACHES = frozenset({"blockcache", "cached", "filecache", "simplecache"})
_ARCHIVES = frozenset({"libarchive", "reference", "tar", "zip"})


def digest(*parts: object) -> str:
    """A short name for ``parts`` that is the same in every process."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def place(path: str | os.PathLike[str]) -> Place:
    """The place for a path or URL as a user would type it."""
    text = os.fsdecode(path)
    if not text:
        raise ValueError("the path is empty")
    if not is_url(text):
        return Local(os.path.realpath(local_path(text)))
    scheme, mark, rest = text.partition("://")
    links = f"{scheme.lower()}{mark}{rest}".split("::")
    schemes = {link.partition("://")[0] for link in links}
    if schemes & {"s3", "s3a"}:
        require("s3fs", "s3")
    if schemes & {"http", "https"}:
        require("aiohttp", "http")
    text = "::".join(links)
    if "?" not in text:
        text = text.rstrip("/")
    if text.startswith(WEB):
        return Web(text, _web_file_system())
    if any(x.startswith(("s3", "gs", "gcs")) and urls.password_of(x) for x in links):
        raise ValueError(
            f"{urls.redacted_url(text)} has credentials in its URL, which an object "
            "store does not take: set them in the environment or fsspec's configuration"
        )
    return place_on(*_file_system(text, schemes))


def place_on(fs: Any, path: str) -> Place:
    """Return the place for a path on one of fsspec's file systems."""
    protocols = _protocols(fs)
    if "file" in protocols:
        return Local(os.path.realpath(fs._strip_protocol(path)))
    if "http" in protocols:
        return Web(path, fs)
    found = Remote(path, fs)
    return replace(found, archive_stamp=found.present_archive_stamp())


def local_path(text: str) -> str:
    """Expand ``~``, and turn a ``file:`` URL into a path.

    The escapes of a URL are decoded, unless only the path as typed exists.
    """
    if found := _FILE_URL.match(text):
        typed = text[found.end() :]
        text = unquote(typed, errors="surrogateescape")
        if not os.path.lexists(text) and os.path.lexists(typed):
            text = typed
    return os.path.expanduser(text)


def _protocols(fs: Any) -> tuple[str, ...]:
    return (fs.protocol,) if isinstance(fs.protocol, str) else tuple(fs.protocol)


def _web_file_system() -> Any:
    """Return fsspec's, as the user has set it up, but following redirects as given."""
    import fsspec

    options = fsspec.filesystem("http").client_kwargs
    options = {"requote_redirect_url": False, **options}
    return fsspec.filesystem("http", client_kwargs=options)


def _file_system(url: str, schemes: set[str]) -> tuple[Any, str]:
    from fsspec.core import get_filesystem_class, url_to_fs

    get_filesystem_class(url.partition(":")[0])  # Its errors name the scheme alone.
    urls.redact_fsspec_logs()
    options: dict[str, Any] = {}
    if "%" in url:
        options = {x: {"encoded": True} for x in schemes & {"http", "https"}}
    if "reference" in schemes:  # A cached instance has the references as they were.
        options["skip_instance_cache"] = True
    with explained(f"read {urls.redacted_url(url)}"):
        return url_to_fs(url, **options)


def lies_in(inner: str, outer: str) -> bool:
    """Whether one path or URL is the other, or something inside it."""
    inner, outer = (x if is_url(x) else str(place(x)) for x in (inner, outer))
    return f"{inner.rstrip('/')}/".startswith(f"{outer.rstrip('/')}/")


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
        """The contents of a small file, or None if there is none."""
        try:
            with self.open() as file:
                return file.read()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read_each(self, names: Sequence[str]) -> dict[str, bytes]:
        """The contents of those of this folder's small files that exist."""
        return {x: data for x in names if (data := (self / x).read()) is not None}

    def write(self, data: bytes) -> None:
        with self.create() as file:
            file.write(data)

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
        """What the folder holds, without files still being written."""

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """The size of every file beneath the folder, by its whole path."""

    @abstractmethod
    def make_folder(self) -> None:
        """Make the folder in its parent, unless it is there."""

    @abstractmethod
    def remove(self) -> None:
        """Remove the file or the whole folder, if it is there."""

    @abstractmethod
    def state(self) -> str:
        """Text that changes when the file, or any file in the folder, does.

        Records of jobs hold it, so the way that it is derived must never change.
        """

    @abstractmethod
    def history(self) -> str:
        """Like ``state``, but a file that is taken away and put back changes it."""


@dataclass(frozen=True)
class Local(Place):
    """A place on a file system, which may be shared between hosts."""

    def open(self) -> BinaryIO:
        return open(self.path, "rb", buffering=0)

    @contextlib.contextmanager
    def create(self, flush_later: bool = False) -> Iterator[BinaryIO]:
        """With ``flush_later`` the caller flushes a new file, and its folder."""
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
        """None if there is no such file or folder."""
        try:
            # Opening makes an NFS client ask the server, where stat may use its cache.
            with contextlib.suppress(PermissionError):
                os.close(os.open(self.path, os.O_RDONLY | os.O_NONBLOCK))
            stat = os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return Stamp(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    def walk(self) -> Iterator[Local]:
        """Itself, and every file and folder beneath it."""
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


@dataclass(frozen=True, repr=False)
class Remote(Place):
    """A place behind fsspec. Listings are never cached: other hosts write too."""

    fs: Any
    archive_stamp: tuple[int, int] | None = None
    """The size and time of the local archive whose directory ``fs`` has read."""

    def __str__(self) -> str:
        if (original := self.original) is not None:
            return str(original)
        url, options = self.fs.unstrip_protocol(self.path), self.fs.storage_options
        if host := options.get("host"):  # fsspec takes the server out of the path.
            port = f":{options['port']}" if options.get("port") else ""
            user = f"{options['username']}@" if options.get("username") else ""
            url = url.replace(":///", f"://{user}{host}{port}/", 1)
        url = urls.redacted_url(url)
        return url if self.archive is None else f"{url}::{self.archive}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        urls.redact_fsspec_logs()  # A worker has logs of its own.
        vars(self).update(state)

    def __truediv__(self, name: str) -> Self:
        return self.suffixed(f"/{name}")

    def suffixed(self, suffix: str) -> Self:
        path, query = self._split_query()
        return replace(self, path=f"{path.rstrip('/')}{suffix}{query}")

    @property
    def parent(self) -> Self:
        path, query = self._split_query()
        return replace(self, path=os.path.dirname(path.rstrip("/")) + query)

    @property
    def name(self) -> str:
        return self._split_query()[0].rstrip("/").rpartition("/")[2]

    def _split_query(self) -> tuple[str, str]:
        if not self.is_on_the_web:
            return self.path, ""
        path, mark, query = self.path.partition("?")
        return path, mark + query

    @property
    def original(self) -> Place | None:
        """The place that this one shows through a cache or another wrapper, if any."""
        protocols = _protocols(self.fs)
        if "dir" in protocols:
            return place_on(self.fs.fs, self.fs._join(self.path))
        if _CACHES.intersection(protocols):
            return place_on(self.fs.fs, self.path)
        return None

    @property
    def archive(self) -> Place | None:
        """The zip, tar or other file from which this one's file system is read."""
        import fsspec

        options = self.fs.storage_options
        path = options.get("fo", next(iter(self.fs.storage_args), None))
        is_archive = _ARCHIVES.intersection(_protocols(self.fs))
        if not is_archive or not isinstance(path, str | os.PathLike):
            return None
        if (protocol := options.get("target_protocol")) in (None, "file"):
            return place(path)
        inner = fsspec.filesystem(protocol, **options.get("target_options") or {})
        return place_on(inner, os.fspath(path))

    @property
    def is_references(self) -> bool:
        """Whether its files are lists of byte ranges in others, as kerchunk makes."""
        return "reference" in _protocols(self.fs)

    def present_archive_stamp(self) -> tuple[int, int] | None:
        stamp = self.archive.stamp() if isinstance(self.archive, Local) else None
        return stamp and (stamp.size, stamp.modified)

    def _require_same_archive(self) -> None:
        """fsspec keeps an archive open, so it would read one that has been replaced."""
        if self.archive_stamp not in (None, self.present_archive_stamp()):
            raise BadFileError(
                f"{self.archive} has changed since it was opened: open it again"
            )

    @property
    def portable(self) -> bool:
        return "memory://" not in str(self)

    def open(self) -> BinaryIO:
        self._require_same_archive()
        self.fs.invalidate_cache()
        return self.fs.open(self.path, "rb", cache_type="none")

    def read(self) -> bytes | None:
        self._require_same_archive()
        try:
            return self.fs.cat_file(self.path)
        except FileNotFoundError:
            return None

    def read_each(self, names: Sequence[str]) -> dict[str, bytes]:
        paths = [(self / name).path for name in names]
        whole = [None] * len(paths)
        results = self.fs.cat_ranges(paths, whole, whole) if paths else []
        for result in results:
            if not isinstance(result, bytes | FileNotFoundError):
                raise result
        pairs = zip(names, results, strict=True)
        return {name: data for name, data in pairs if isinstance(data, bytes)}

    def write(self, data: bytes) -> None:
        self.fs.pipe_file(self.path, data)

    @contextlib.contextmanager
    def create(self) -> Iterator[BinaryIO]:
        file = self.fs.open(self.path, "wb", block_size=_UPLOAD_BYTES, autocommit=False)
        try:
            with file:
                yield file
        except BaseException:
            file.discard()
            raise
        file.commit()

    def exists(self) -> bool:
        if isinstance(original := self.original, Web):
            try:
                return original.exists()
            except OSError:
                if not self.fs.exists(self.path):  # The cache lacks it too.
                    raise
        self.fs.invalidate_cache()
        return self.fs.exists(self.path)

    def is_file(self) -> bool:
        return self.fs.isfile(self.path)

    def names(self) -> list[str]:
        self.fs.invalidate_cache()
        try:
            paths = self.fs.ls(self.path, detail=False)
        except FileNotFoundError:
            return []
        inside = (path.rstrip("/") for path in paths)
        return sorted(path.rpartition("/")[2] for path in inside if path != self.path)

    def sizes(self) -> dict[str, int]:
        self.fs.invalidate_cache()
        files = self.fs.find(self.path, detail=True)
        return {path: facts["size"] for path, facts in files.items()}

    def make_folder(self) -> None:
        """An object store has no folders, only names with slashes."""

    def remove(self) -> None:
        self.fs.invalidate_cache()
        with contextlib.suppress(FileNotFoundError):
            if not set(self.path) & set("*?["):
                self.fs.rm(self.path, recursive=True)
            else:  # ``rm`` would take it for a pattern, and remove what that matches.
                for path in self.sizes():
                    self.fs.rm_file(path)

    def state(self) -> str:
        return self._listed(_OBJECT_FACTS)

    def history(self) -> str:
        return self._listed((*_OBJECT_FACTS, "LastModified", "last_modified"))

    def objects(self) -> dict[str, dict[str, Any]]:
        """Return what the store says of the object, or of each one in the folder."""
        self.fs.invalidate_cache()
        try:
            files = self.fs.find(self.path, detail=True)
        except PermissionError:  # The right to read an object is not the right to list.
            files = {self.path: self.fs.info(self.path)}
            if files[self.path]["type"] != "file":
                raise
        # ``find`` takes some failures for an empty folder, where ``info`` raises them.
        if not files:
            self.fs.info(self.path)
            raise FileNotFoundError("there is no such file")
        return files

    def _listed(self, keys: Sequence[str]) -> str:
        files = self.objects()
        return digest([(name, *map(files[name].get, keys)) for name in sorted(files)])


@dataclass(frozen=True, repr=False)
class Web(Remote):
    """A place on an HTTP server, which need not list folders. It may have a query.

    It counts as missing only if the server answers 404. Any other failure is raised.
    """

    def open(self) -> BinaryIO:
        return cast(BinaryIO, web.WebFile(self.fs, self.path))

    def read(self) -> bytes | None:
        try:
            return self.read_part(slice(None))
        except FileNotFoundError:
            return None

    def read_part(self, part: slice) -> bytes:
        """Get a range of bytes, whose start may count from the end."""
        return web.fetch(self.fs, self.path, part).body

    def version(self) -> web.Version:
        return web.version_of(self.fs, self.path)

    def exists(self) -> bool:
        try:
            self.version()
        except FileNotFoundError:
            return False
        return True

    def is_file(self) -> bool:
        return self.exists()

    def names(self) -> list[str]:
        """Return the names that the folder's page links to, if the server has one."""
        try:
            page = (self / "").read() or b""
        except PermissionError:
            return []
        links = _LINK_IN_A_PAGE.findall(page.decode(errors="replace"))
        return sorted(set(links) - {".", ".."})

    def state(self) -> str:
        return digest(*self.version())

    def history(self) -> str:
        return self.state()

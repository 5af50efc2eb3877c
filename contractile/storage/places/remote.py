"""Places behind fsspec: on object stores and web servers, and in archives."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, Self, cast

from contractile.storage import urls
from contractile.storage.checks import BadFileError, explained
from contractile.storage.places import listings, memo, object_stores, web
from contractile.storage.places.answers import WHOLE, Answer, Version, Wanted
from contractile.storage.places.listed_states import ListedState, listed_state
from contractile.storage.places.local import Local, Place, digest
from contractile.storage.places.ranges import answers
from contractile.storage.places.remote_file import HEAD, RemoteFile
from contractile.storage.places.retries import retried

_UPLOAD_BYTES = 5 * 2**20
_LINK_IN_A_PAGE = re.compile(r"""(?i)href=["'](?:[^"'?#]*/)?([^"'?#/]+)/?["']""")
_CACHES = frozenset({"blockcache", "cached", "filecache", "simplecache"})
_ARCHIVES = frozenset({"libarchive", "reference", "tar", "zip"})


def place_on(fs: Any, path: str) -> Place:
    """Return the place for a path on one of fsspec's file systems."""
    protocols = _protocols(fs)
    if "file" in protocols:
        return Local(os.path.realpath(fs._strip_protocol(path)))
    if "http" in protocols:
        return Web(path, fs)
    found = Remote(path, fs)
    return replace(found, archive_stamp=found.present_archive_stamp())


def _protocols(fs: Any) -> tuple[str, ...]:
    return (fs.protocol,) if isinstance(fs.protocol, str) else tuple(fs.protocol)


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

    @property
    def stem(self) -> str:
        """Its path without any query."""
        return self._split_query()[0]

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
            return place_on(*fsspec.core.url_to_fs(os.fspath(path)))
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
        """Raise if the archive was replaced, as fsspec would go on reading the old."""
        if self.archive_stamp not in (None, self.present_archive_stamp()):
            raise BadFileError(
                f"{self.archive} has changed since it was opened: open it again"
            )

    @property
    def portable(self) -> bool:
        return "memory://" not in str(self)

    @property
    def is_concurrent(self) -> bool:
        """Whether it takes ``request``: its client is asynchronous and no wrapper."""
        is_wrapper = {"dir", *_CACHES, *_ARCHIVES}.intersection(_protocols(self.fs))
        return self.fs.async_impl and not (is_wrapper or self.fs.asynchronous)

    @property
    def is_object_store(self) -> bool:
        """Whether it may be written: it is no web server, cache or archive."""
        is_wrapper = {*_CACHES, *_ARCHIVES}.intersection(_protocols(self.fs))
        return not (self.is_on_the_web or is_wrapper)

    def has_scheme_of(self, url: str) -> bool:
        return url.partition("://")[0].lower() in _protocols(self.fs)

    @property
    def _is_on_s3(self) -> bool:
        return "s3" in _protocols(self.fs) and self.is_concurrent

    def send(self, data: bytes) -> Future[None]:
        """Start to write the object of a concurrent place."""
        listings.note(self, data)
        put = retried(functools.partial(self.fs._pipe_file, self.path, data))
        return asyncio.run_coroutine_threadsafe(put, self.fs.loop)

    def request(self, part: slice = WHOLE) -> Future[Answer]:
        """Start to get the object, or a range whose start may count from the end."""
        return asyncio.run_coroutine_threadsafe(self._get(part), self.fs.loop)

    async def _get(self, part: slice) -> Answer:
        get: Callable[..., Awaitable[Answer]] = object_stores.get
        if isinstance(self, Web):
            get = web.get
        elif self._is_on_s3:
            get = object_stores.get_from_s3
        try:
            return await retried(functools.partial(get, self.fs, self.path, part))
        except Exception:
            with explained(f"read {self}"):
                raise

    def version(self) -> Version:
        """Ask a concurrent place for the version of its object."""
        return memo.ask(self, HEAD).result().version

    def open(self) -> BinaryIO:
        if self.is_concurrent:
            return cast(BinaryIO, RemoteFile(self))
        self._require_same_archive()
        self.fs.invalidate_cache()
        return self.fs.open(self.path, "rb", cache_type="none")

    def read(self) -> bytes | None:
        if (listing := listings.holding(self)) is None:
            return self._fetch()
        if self.path in listing.sizes and self.path not in listing.bodies:
            listing.note(self.path, body := self._fetch())
            return body
        return listing.bodies.get(self.path)

    def _fetch(self) -> bytes | None:
        self._require_same_archive()
        try:
            if self.is_concurrent:
                return memo.ask(self, WHOLE).result().body
            return self.fs.cat_file(self.path)
        except FileNotFoundError:
            return None

    def read_each(self, names: Sequence[str]) -> dict[str, bytes]:
        if not self.is_concurrent:
            return super().read_each(names)
        listing = listings.holding(self / "")
        known = listing.bodies if listing else {}
        found = {x: known[path] for x in names if (path := (self / x).path) in known}
        names = [x for x in names if x not in found]
        wanted = (Wanted(self / name, WHOLE, 0, name) for name in names)
        with contextlib.closing(answers(wanted)) as answered:
            for name, future in answered:
                with contextlib.suppress(FileNotFoundError):
                    found[name] = future.result().body
                    listings.note(self / name, found[name])
        return found

    def write(self, data: bytes) -> None:
        if self.is_concurrent:
            self.send(data).result()
        else:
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
        listings.forget()

    def exists(self) -> bool:
        if (listing := listings.holding(self)) is not None:
            return self.path in listing.sizes or bool(listing.beneath(self.path))
        if isinstance(original := self.original, Web):
            try:
                return original.exists()
            except OSError:
                if not self.fs.exists(self.path):  # The cache lacks it too.
                    raise
        if self.is_concurrent and memo.is_remembering():
            # The first bytes will be wanted next, and may have been sent for already.
            with contextlib.suppress(FileNotFoundError, PermissionError):
                self.version()
                return True
        self.fs.invalidate_cache()
        return self.fs.exists(self.path)

    def holds(self, name: str) -> bool:
        file = self / name
        if self.is_concurrent and memo.is_remembering() and not listings.holding(file):
            # ``exists`` would go on to look for a folder if there is no such object.
            try:
                file.version()
            except FileNotFoundError:
                return False
            except PermissionError:
                pass
        return file.exists()

    def is_file(self) -> bool:
        return self.fs.isfile(self.path)

    def names(self) -> list[str]:
        if (listing := listings.holding(self / "")) is not None:
            inner = (x[len(self.path) + 1 :] for x in listing.beneath(self.path))
            return sorted({x.partition("/")[0] for x in inner} - {""})
        self.fs.invalidate_cache()
        try:
            if self._is_on_s3:
                listed = object_stores.list_s3(self.fs, self.path, recursive=False)
                paths = [x["name"] for x in listed]
            else:
                paths = self.fs.ls(self.path, detail=False)
        except FileNotFoundError:
            return []
        inside = (path.rstrip("/") for path in paths)
        return sorted(path.rpartition("/")[2] for path in inside if path != self.path)

    def sizes(self) -> dict[str, int]:
        listing = listings.holding(self / "")
        return self.listed_sizes() if listing is None else listing.beneath(self.path)

    def few_sizes(self) -> dict[str, int] | None:
        """Return the size of each object whose path starts with this one, if the store
        tells that in one request."""
        if not self._is_on_s3:
            return None
        return object_stores.first_page_of_s3(self.fs, self.path)

    def listed_sizes(self) -> dict[str, int]:
        """Ask the store for the ``sizes``, whatever is known of them."""
        folder = self.path.rstrip("/")
        if self._is_on_s3:
            listed = object_stores.list_s3(self.fs, folder, recursive=True)
            return {x["name"]: x["size"] for x in listed}
        self.fs.invalidate_cache()
        files = self.fs.find(folder, detail=True)
        return {path: facts["size"] for path, facts in files.items()}

    def make_folder(self) -> None:
        """Do nothing: an object store has no folders, only names with slashes."""

    def remove(self) -> None:
        if self.is_concurrent:
            listings.forget()
        self.fs.invalidate_cache()
        with contextlib.suppress(FileNotFoundError):
            if not set(self.path) & set("*?["):
                self.fs.rm(self.path, recursive=True)
            else:  # ``rm`` would take it for a pattern, and remove what that matches.
                for path in self.fs.find(self.path):
                    self.fs.rm_file(path)

    def remove_file(self) -> None:
        self.parent.remove_files([self.name])

    def remove_files(self, names: Sequence[str]) -> None:
        objects = [self / name for name in names]
        if (listing := listings.holding(self / "")) is not None:
            objects = [x for x in objects if x.path in listing.sizes]
        # On S3, ``remove`` does not report a refusal either.
        with contextlib.suppress(PermissionError):
            self.remove_objects(objects)

    def contents(self) -> list[Self]:
        """List every object beneath the folder."""
        return [replace(self, path=path) for path in self.sizes()]

    def remove_objects(self, objects: Sequence[Remote]) -> None:
        """Remove those of this store's objects that exist, or raise."""
        paths = [x.path for x in objects]
        if self.is_concurrent:
            remove = (
                object_stores.remove_from_s3 if self._is_on_s3 else object_stores.remove
            )
            asyncio.run_coroutine_threadsafe(
                remove(self.fs, paths), self.fs.loop
            ).result()
            for each in objects:
                listings.note(each, None)
            return
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                self.fs.rm_file(path)

    def state(self) -> str:
        return self.listed().state

    def history(self) -> str:
        return self.listed().history

    def listed(self) -> ListedState:
        """List the object or the folder, but only once while answers are remembered."""
        return memo.listed_once(self, lambda: listed_state(self.objects()))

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


@dataclass(frozen=True, repr=False)
class Web(Remote):
    """A place on an HTTP server, which need not list folders. It may have a query.

    It counts as missing only if the server answers 404. Any other failure is raised.
    """

    def read_part(self, part: slice) -> bytes:
        """Get a range of bytes, whose start may count from the end."""
        return self.request(part).result().body

    def version(self) -> Version:
        if (version := super().version()).size is None:
            return memo.ask(self, web.HEADERS_ONLY).result().version
        return version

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

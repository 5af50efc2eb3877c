"""Requests to web servers, through the session and options of fsspec's file system.

fsspec's own methods report every failure as a missing file, change the escapes in a
query, and put the whole URL into errors and logs.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
from typing import Any, NamedTuple
from urllib.parse import quote

from contractile.storage.checks import explained, status_error
from contractile.storage.urls import redacted_url

_LEGAL_IN_A_URL = "%/:?#[]@!$&'()*+,;="
_RANGE_NOT_SATISFIABLE = 416
_NOTHING = slice(0, 0)
"""Stands for a request for the whole file, of which only the headers are read."""


class Version(NamedTuple):
    """What a server says of a whole file, in every answer about it."""

    size: int | None
    etag: str | None
    modified: str | None


class Answer(NamedTuple):
    version: Version
    body: bytes


def fetch(fs: Any, url: str, part: slice = slice(None)) -> Answer:
    """Get a file, or the bytes in ``part``, whose start may count from the end.

    Only the status 404 raises FileNotFoundError. 401 and 403 raise PermissionError.
    """
    from fsspec.asyn import sync

    with explained(f"read {redacted_url(url)}"):
        return sync(fs.loop, _fetch, fs, url, part)


def version_of(fs: Any, url: str) -> Version:
    """Ask with GET, since a signature is good for one method alone."""
    version = fetch(fs, url, slice(0, 1)).version
    return fetch(fs, url, _NOTHING).version if version.size is None else version


async def _fetch(fs: Any, url: str, part: slice) -> Answer:
    options = dict(fs.kwargs)
    headers = dict(options.pop("headers", {}))
    if is_part := part != slice(None):
        headers["Accept-Encoding"] = "identity"
    if is_part and part != _NOTHING:
        headers["Range"] = _range(part)
    session = await fs.set_session()
    async with session.get(_as_given(url), headers=headers, **options) as response:
        status, version = response.status, _version(response)
        if status == _RANGE_NOT_SATISFIABLE:
            return Answer(version, b"")
        if status >= 300:
            raise status_error(status, f"read {redacted_url(url)}")
        if not is_part or status == 206 or "Content-Range" in response.headers:
            return Answer(version, await response.read())
        if part.start:
            raise OSError("the server does not give parts of files (range requests)")
        # The server sends the whole file, of which only the start is wanted.
        body = b""
        while part.stop is None or len(body) < part.stop:
            if not (more := await response.content.readany()):
                break
            body += more
        return Answer(version, body[part])


def _range(part: slice) -> str:
    start = part.start or 0
    if start < 0:
        return f"bytes={start}"
    return f"bytes={start}-{'' if part.stop is None else part.stop - 1}"


def _as_given(url: str) -> Any:
    """Escape what a URL may not hold, and keep the escapes that a signature covers."""
    from yarl import URL

    server, rest = re.findall(r"(.*?://[^/?#]*)(.*)", url, re.DOTALL)[0]
    rest = re.sub("%(?![0-9A-Fa-f]{2})", "%25", rest)
    with contextlib.suppress(ValueError):  # Its message may hold part of a password.
        escaped = quote(os.fsencode(rest), _LEGAL_IN_A_URL)
        return URL(str(URL(server)) + escaped, encoded=True)
    raise OSError(
        "the URL is not valid. In a password, write / as %2F, ? as %3F and # as %23"
    )


def _version(response: Any) -> Version:
    headers = response.headers
    size = headers.get("Content-Range", "").rpartition("/")[2]
    if response.status == 200 and not size:
        size = headers.get("Content-Length", "")
    return Version(
        int(size) if size.isdigit() else None,
        headers.get("ETag"),
        headers.get("Last-Modified"),
    )


class WebFile(io.RawIOBase):
    """A file on a web server that makes one range request for each read."""

    def __init__(self, fs: Any, url: str) -> None:
        self._fs, self._url, self._position = fs, url, 0
        self.version = version_of(fs, url)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            if self.version.size is None:
                raise OSError("the server does not tell the size of the file")
            offset += self.version.size
        if offset < 0:
            raise OSError("the file is too short")
        self._position = offset
        return offset

    def readall(self) -> bytes:
        return self._read_up_to(self.version.size)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self._read_up_to(self._position + len(view))
        view[: len(data)] = data
        return len(data)

    def _read_up_to(self, stop: int | None) -> bytes:
        size = self.version.size
        if stop is not None and size is not None:
            stop = min(stop, size)
        if stop is not None and stop <= self._position:
            return b""
        body = fetch(self._fs, self._url, slice(self._position, stop)).body
        self._position += len(body)
        return body

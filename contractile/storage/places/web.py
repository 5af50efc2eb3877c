"""Requests to web servers, through the session and options of fsspec's file system.

fsspec's own methods report every failure as a missing file, change the escapes in a
query, and put the whole URL into errors and logs.
"""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any
from urllib.parse import quote

from contractile.storage.checks import status_error
from contractile.storage.places import retries
from contractile.storage.places.answers import WHOLE, Answer, Version, range_header
from contractile.storage.urls import redacted_url

_LEGAL_IN_A_URL = "%/:?#[]@!$&'()*+,;="
_RANGE_NOT_SATISFIABLE = 416
_SILENT_SECONDS = 30
"""A request is given up if the server sends nothing for so long."""
HEADERS_ONLY = slice(0, 0)
"""Stands for a GET of the whole file, since a signature is good for one method."""


async def get(fs: Any, url: str, part: slice) -> Answer:
    """Get a file, or the bytes in ``part``, whose start may count from the end.

    Only the status 404 raises FileNotFoundError. 401 and 403 raise PermissionError.
    """
    from aiohttp import ClientTimeout

    options = dict(fs.kwargs)
    headers = dict(options.pop("headers", {}))
    if is_part := part != WHOLE:
        headers["Accept-Encoding"] = "identity"
    if is_part and part != HEADERS_ONLY:
        headers["Range"] = range_header(part)
    if "timeout" not in fs.client_kwargs:
        limit = ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
        options.setdefault("timeout", limit)
    session = await fs.set_session()
    async with session.get(_as_given(url), headers=headers, **options) as response:
        status, version = response.status, _version(response)
        if status == _RANGE_NOT_SATISFIABLE:
            return Answer(version, b"")
        if status >= 300:
            raise _failure(response, url)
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


def _failure(response: Any, url: str) -> OSError:
    error = status_error(response.status, f"read {redacted_url(url)}")
    if not retries.may_pass(response.status):
        return error
    busy = retries.BusyError(str(error))
    if (asked := response.headers.get("Retry-After", "")).isdecimal():
        busy.wait = float(asked)
    return busy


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

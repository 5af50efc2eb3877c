"""Split a text such as ``a.h5:/x`` into a file that exists and a name within it."""

from __future__ import annotations

import os
import posixpath
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from contractile.storage.checks import (
    explained,
)
from contractile.storage.formats.zarr.opening import is_zarr
from contractile.storage.opening.detection import (
    folder_format,
    format_with_suffix,
    is_file,
    is_named_as_zarr,
    suffix_of,
)
from contractile.storage.places import Local, Place, Remote, local_path, place
from contractile.storage.urls import is_url

_BEFORE_NAME = re.compile(r":|(?<=\.zip)/", re.IGNORECASE)
_WEB_LINK = re.compile(r"(^|::)https?://", re.IGNORECASE)
_NAMED_MEMBER = re.compile(r"(\w+://[^:]+):([^:]+)(::.+)")


class Located(NamedTuple):
    """A file or folder that exists, and what the user's text says about it."""

    typed: str
    """The path of the file, as it was given."""
    file: Place
    name: str | None
    """The name of an array, which came after that path."""
    is_regular: bool = False
    """Whether it is known to be a local file, and no link."""


def split(
    text: str, real_folder: Callable[[str], str] = os.path.realpath
) -> Located | None:
    """Return the first of the text's ``readings`` whose file exists, or None.

    Many servers answer 403 for what they lack, so an error counts only if no reading
    has a file.
    """
    failure = None
    for path, after in readings(text):
        name = after.rstrip("/") or None
        if path and not is_url(path):
            try:
                mode = os.lstat(absolute := absolute_path(path)).st_mode
            except (OSError, ValueError):
                continue
            if stat.S_ISREG(mode):  # Only its folder needs resolving, once for all.
                folder, _, last = absolute.rpartition("/")
                real = f"{real_folder(folder or '/').rstrip('/')}/{last}"
                return Located(path, Local(real), name, True)
        try:
            file = place(path)
            with explained(f"read {file}"):
                if _exists(file) and (path == text or _may_hold_names(file)):
                    return Located(path, file, name)
        except FileNotFoundError:
            continue  # The archive at the end of a chain is missing.
        except OSError as error:
            failure = failure or error
    if failure is not None:
        raise failure
    return None


def _exists(file: Place) -> bool:
    """Tell whether it exists. On the web, a folder shows only by the files in it."""
    if not file.is_on_the_web:
        return _has_zarr_metadata(file) or file.exists()
    try:
        if file.exists():
            return True
    except OSError:
        if not folder_format(file):
            raise
        return True
    return folder_format(file) is not None


def _has_zarr_metadata(file: Place) -> bool:
    """Tell whether a remote folder shows itself by Zarr's metadata files.

    Those have been sent for already, while ``exists`` would take two more round trips.
    """
    if isinstance(file, Remote) and file.is_concurrent and is_named_as_zarr(file):
        with suppress(PermissionError):
            return is_zarr(file)
    return False


def _may_hold_names(file: Place) -> bool:
    return format_with_suffix(suffix_of(file)) is not None or is_file(file)


def readings(text: str) -> Iterator[tuple[str, str]]:
    """Yield each way to split a text into a file and a name. Both may hold colons."""
    if "?" in text and _WEB_LINK.search(text):
        yield from _readings_with_query(text)
        return
    start = 0
    if is_url(text):
        # The colons of a chain, a password and a port start no name.
        last = text.rindex("://") + 3
        ends = (text.find("::", last) + 2, text.find("/", last))
        start = ends[0] if "::" in text[last:] else ends[1] % (len(text) + 1)
    elif text.startswith("file:"):
        start = len("file:")
    yield text, ""
    for mark in reversed([*_BEFORE_NAME.finditer(text, max(start, 1))]):
        yield text[: mark.start()], text[mark.end() :]
    # The name may also follow the member of an archive: zip://a.h5:x::b.zip
    if is_url(text) and (named := _NAMED_MEMBER.fullmatch(text)):
        yield named[1] + named[3], named[2]


def _readings_with_query(text: str) -> Iterator[tuple[str, str]]:
    """Yield the readings of a URL with a query, starting with a name after the query.

    The order matters, because a server ignores a query that it does not know.
    """
    url, _, query = text.partition("?")
    # The colons of a time, as in a signature's expiry, start no name.
    named = re.fullmatch(r"(.*):([^\d&=:][^&=:]*)", query)
    likely = format_with_suffix(posixpath.splitext(url)[1].lower())
    if named and likely and likely.has_names:
        yield f"{url}?{named[1]}", named[2]
    for path, name in readings(url):
        yield f"{path}?{query}", name


def absolute_path(path: str) -> str:
    """Make a path absolute without normalising it, which would misplace ``link/..``."""
    path = local_path(path).rstrip("/") or "/"
    return path if path.startswith("/") else os.path.join(os.getcwd(), path)

"""A folder of parts, as Spark and Dask write a table, stands for the files in it."""

from __future__ import annotations

import os
import posixpath
import re

from contractile.storage.checks import explained
from contractile.storage.formats.table import FORMATS
from contractile.storage.opening.detection import folder_format
from contractile.storage.opening.locating import Located, readings, split
from contractile.storage.places import Local, Place, local_path, place
from contractile.storage.urls import is_url

_OF_PARTS = tuple(x for each in FORMATS if each.comes_in_parts for x in each.suffixes)
_URL_OF_PARTS = re.compile(rf"({'|'.join(map(re.escape, _OF_PARTS))})/?(:[^/]*)?$")


def parts_of(text: str) -> list[str]:
    """List the parts in the folder that a text names, each with its array's name.

    A remote folder must have the suffix of its parts, since looking costs a request.
    """
    found = _located(text)
    if found is None or found.file.is_on_the_web:
        return []
    with explained(f"list {found.file}"):
        if folder_format(found.file):
            return []
        names = _names_beneath(found.file)
    after = f":{found.name}" if found.name else ""
    return [posixpath.join(found.typed, x) + after for x in names]


def _located(text: str) -> Located | None:
    if is_url(text):
        return split(text) if _URL_OF_PARTS.search(text) else None
    for path, name in readings(text):
        if os.path.isdir(local_path(path)):
            return Located(path, place(path), name or None)
        if os.path.lexists(local_path(path)):
            break
    return None


def _names_beneath(folder: Place) -> list[str]:
    """List the parts, less hidden ones such as those in ``_temporary``."""
    if isinstance(folder, Local):
        walk = os.walk(folder.path, onerror=_raise, followlinks=True)
        paths = [os.path.join(top, x) for top, _, names in walk for x in names]
    else:
        folder.fs.invalidate_cache()  # type: ignore[attr-defined]
        paths = folder.fs.find(folder.path)  # type: ignore[attr-defined]
    names = (posixpath.relpath(x, folder.path) for x in paths)
    shown = (x for x in names if not re.search(r"(^|/)[._][^=/]*(/|$)", x))
    return [x for x in shown if x.lower().endswith(_OF_PARTS)]


def _raise(error: OSError) -> None:
    raise error

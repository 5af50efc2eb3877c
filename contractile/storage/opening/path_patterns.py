"""Patterns such as ``months/*.nc:t``, expanded into paths."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from contractile.storage.checks import explained
from contractile.storage.opening.locating import readings, split
from contractile.storage.opening.part_folders import parts_of
from contractile.storage.places import Remote, local_path, place
from contractile.storage.staging import SUFFIX
from contractile.storage.urls import is_url, redacted_url

Path = str | os.PathLike[str]

_WEB_LINK = re.compile(r"(^|::)https?://.*", re.IGNORECASE)


def listed_paths(paths: Any) -> list[Any]:
    """Return one path or several as a list.

    The first item that is no path is refused, before the rest of an array is read.
    """
    found = []
    is_several = np.iterable(paths) and not isinstance(paths, str | bytes)
    for each in paths if is_several else [paths]:
        if not isinstance(each, str | bytes | os.PathLike):
            culprit = paths if hasattr(paths, "shape") else each
            raise TypeError(
                "open: needs a path or a list of paths, not "
                f"{type(culprit).__name__}. For an array, call ct.asarray"
            )
        found.append(each)
    return found


def expand_paths(paths: Path | Iterable[Path]) -> list[str]:
    """Replace each pattern, or folder of parts, by its files in natural order."""
    if not (given := listed_paths(paths)):
        raise ValueError("the list of paths is empty")
    return [path for each in given for path in _matches(os.fsdecode(each))]


def _matches(text: str) -> list[str]:
    if not _is_pattern(text) or split(text) is not None:
        return sorted(parts_of(text), key=_natural) or [text]
    for pattern, name in readings(text):
        if _is_pattern(pattern) and (found := _glob(pattern)):
            after = f":{name}" if name else ""
            return [path + after for path in sorted(found, key=_natural)]
    raise FileNotFoundError(f"no file matches {redacted_url(text)}")


def _is_pattern(text: str) -> bool:
    """Look for wildcards, but not in a web URL, where ``?`` starts a query."""
    return glob.has_magic(_WEB_LINK.sub("", text))


def _glob(pattern: str) -> list[str]:
    found = _glob_remote(pattern) if is_url(pattern) else _glob_local(pattern)
    return [path for path in found if not path.rstrip("/").endswith(SUFFIX)]


def _glob_local(pattern: str) -> list[str]:
    """Match a pattern, in which a folder that exists stands for itself."""
    folders, parts = [""], re.findall(r"[^/]*/+|[^/]+", local_path(pattern))
    while len(parts) > 1 and not parts[0].startswith("**/"):
        part = parts.pop(0)
        folders = [x for folder in folders for x in _subfolders(folder, part)]
    rest = "".join(parts)
    patterns = (glob.escape(folder) + rest for folder in folders)
    return [path for each in patterns for path in glob.glob(each, recursive=True)]


def _subfolders(folder: str, part: str) -> list[str]:
    if os.path.isdir(folder + part):
        return [folder + part]
    return glob.glob(glob.escape(folder) + part)


def _glob_remote(pattern: str) -> list[str]:
    try:
        where = place(pattern)
    except FileNotFoundError:  # The archive at the end of a chain is missing.
        return []
    if not isinstance(where, Remote):
        return _glob_local(where.path)
    with explained(f"list {where}"):
        folder, rest = "", where.path
        for part in re.findall(r"[^/]*/", where.path):
            where.fs.invalidate_cache()
            if glob.has_magic(part) and not where.fs.isdir(folder + part):
                break
            folder, rest = folder + part, rest.removeprefix(part)
        where.fs.invalidate_cache()
        if glob.has_magic(folder):  # fsspec has no way to escape a wildcard.
            found = _matching(where, folder, rest)
        else:
            found = where.fs.glob(where.path)
    # Each match keeps the server, the credentials and the chain that were typed.
    typed = where.path.lstrip("/")
    if typed not in pattern:
        return [where.fs.unstrip_protocol(path) for path in found]
    return [pattern.replace(typed, path.lstrip("/"), 1) for path in found]


def _matching(where: Remote, folder: str, pattern: str) -> list[str]:
    from fsspec.utils import glob_translate

    wanted = re.compile(glob_translate(pattern))
    depth = None if "**" in pattern else pattern.count("/") + 1
    paths = where.fs.find(folder, maxdepth=depth, withdirs=True)
    return [x for x in paths if x.startswith(folder) and wanted.match(x[len(folder) :])]


def _natural(path: str) -> tuple[list[int | str], str]:
    """Make a key that orders by the numbers in a name, not by their digits.

    >>> sorted(["a10.nc", "a2.nc", "a1.nc"], key=_natural)
    ['a1.nc', 'a2.nc', 'a10.nc']
    """
    parts = re.split(r"([0-9]+)", path)
    return [int(x) if index % 2 else x for index, x in enumerate(parts)], path

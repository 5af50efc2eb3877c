"""Open a path, or wrap an array that another library has opened, as a source."""

from __future__ import annotations

import contextlib
import functools
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from contractile.storage.base import Address, Expected, Source
from contractile.storage.checks import (
    BadDtypeError,
    BadFileError,
    ContainerError,
    explained,
)
from contractile.storage.formats.file_format import Opener
from contractile.storage.formats.table import FORMATS
from contractile.storage.opening.detection import (
    folder_format,
    format_of,
    format_with_suffix,
    suffix_of,
)
from contractile.storage.opening.locating import absolute_path, split
from contractile.storage.outputs.unfinished import has_staging, unfinished
from contractile.storage.places import Local, Place, place
from contractile.storage.urls import redacted_url


def open_source(path: str | os.PathLike[str]) -> Source:
    """Open just what ``a.npy``, ``a.zarr/group/array`` or ``a.h5:/dataset`` names."""
    opener, address = _resolve(os.fsdecode(path), os.path.realpath)
    return opener(address)


def open_arrays(path: str) -> Iterator[tuple[str, Source | Exception]]:
    """Open each array that a path stands for, or give the error that refuses it.

    Each comes with its name beneath the path, which is empty if the path names it.
    """
    opener, address = _resolve(path, os.path.realpath)
    waiting = [""]
    while waiting:
        name = waiting.pop()
        try:
            yield name, opener(_beneath(address, name))
        except ContainerError as container:
            waiting += [posixpath.join(name, x) for x in reversed(container.names)]
        except (ValueError, BadDtypeError, OSError, ImportError) as error:
            yield name, error


def _beneath(address: Address, name: str) -> Address:
    if not name:
        return address
    return replace(address, name=posixpath.join(address.name or "", name))


def source_openers(paths: Iterable[str]) -> list[Callable[[Expected | None], Source]]:
    """Find each file and its format now, and return a function that opens each."""
    real_folder = functools.cache(os.path.realpath)
    resolved = [_resolve(path, real_folder) for path in paths]
    implied: list[str] = []
    return [functools.partial(_open_array, *each, implied) for each in resolved]


def _open_array(
    opener: Opener, address: Address, implied: list[str], expected: Expected | None
) -> Source:
    """Open the array that the address names, or else the only one in its file.

    ``implied`` gets the first name that was left out, which other files must share.
    """
    address, name = replace(address, coordinates=expected), ""
    while True:
        try:
            source = opener(_beneath(address, name))
            break
        except ContainerError as container:
            if len(container.names) != 1:
                raise
            name = posixpath.join(name, container.names[0])
    if name and not implied:
        implied.append(name)
    elif name and name != implied[0]:
        raise BadFileError(
            f"the only array of {address} is {name!r}, but that of an earlier file is "
            f"{implied[0]!r}: to join them, name the array of each file"
        )
    return source


def _resolve(text: str, real_folder: Callable[[str], str]) -> tuple[Opener, Address]:
    """Find the file that a text names, and the function that opens its format."""
    if (found := split(text, real_folder)) is None:
        raise _missing(text)
    typed, file, name, is_regular = found
    suffix, link = suffix_of(file), None
    if isinstance(file, Local):
        link = absolute_path(typed)
        # Behind a symbolic link, as in a model cache, the name may say nothing.
        if format_with_suffix(suffix) is None:
            suffix = suffix_of(Local(typed))
    with explained(f"read {file}"):
        opener = format_of(file, suffix, is_regular).open
    return opener, Address(file, name, link, suffix)


def wrap_source(obj: object) -> Source | None:
    """Return a source for another library's open array, if some format wraps it."""
    for file_format in FORMATS:
        for wrapper in file_format.wrappers:
            if wrapper.accepts(obj):
                return wrapper.wrap(obj)
    return None


def _missing(text: str) -> Exception:
    """Make the error for a path that does not exist, with any hint as to why."""
    shown = redacted_url(text)
    # Where nothing more can be found out, the plain message still holds.
    with contextlib.suppress(OSError):
        file = place(text)
        with explained(f"read {file}"):
            if has_staging(file):
                return FileNotFoundError(unfinished(file))
            if listing := _listing_of_parent(file):
                return FileNotFoundError(f"{shown} does not exist. {listing}")
    return FileNotFoundError(f"{shown}: no such file or folder")


def _listing_of_parent(file: Place) -> str | None:
    """List the arrays beside a missing one, if its path leads into a group of them."""
    folders = file.path.lower().split("/")[:-1]
    suffixes = (posixpath.splitext(name)[1] for name in folders)
    if any(map(format_with_suffix, suffixes)) and (found := folder_format(file.parent)):
        try:
            found.open(Address(file.parent))
        except BadFileError as listing:
            return str(listing)
    return None

"""Find the format of a file or folder, by its suffix and its contents."""

from __future__ import annotations

import os

from contractile.storage.checks import BadFileError
from contractile.storage.formats.file_format import HEAD_BYTES, Format, Probe
from contractile.storage.formats.table import FORMATS
from contractile.storage.formats.zarr.opening import ZARR
from contractile.storage.outputs.unfinished import is_in_staging, is_staged, unfinished
from contractile.storage.places import Local, Place, Remote


def suffix_of(place: Place) -> str:
    return os.path.splitext(place.name)[1].lower()


def format_with_suffix(suffix: str) -> Format | None:
    """Return the first format whose files or folders may have this suffix."""
    return next((x for x in FORMATS if x.has_suffix(suffix)), None)


def is_named_as_zarr(place: Remote) -> bool:
    """Tell whether it, or a folder above it, has the suffix of a Zarr store."""
    suffixes = (os.path.splitext(x)[1].lower() for x in place.stem.split("/"))
    return any(format_with_suffix(x) is ZARR for x in suffixes)


def is_file(place: Place) -> bool:
    return place.is_file() if isinstance(place, Remote) else os.path.isfile(place.path)


def format_of(place: Place, suffix: str, is_regular: bool) -> Format:
    """Return the format of a file or folder that exists, or raise if it has none.

    ``is_regular`` says that it is known to be a regular local file.
    """
    likely = format_with_suffix(suffix)
    if isinstance(place, Local):
        surely_a_file = is_regular or is_file(place)
    else:  # The suffix saves a request.
        surely_a_file = likely is not None and not likely.recognises_folder
    if is_in_staging(place) or (not surely_a_file and is_staged(place)):
        raise BadFileError(unfinished(place))
    if not surely_a_file and (found := _format_of_folder(place, likely)):
        return found
    return _format_of_file(place, suffix)


def folder_format(place: Place) -> Format | None:
    """Return the format that recognises this place as one of its folders, if any."""
    likely = format_with_suffix(suffix_of(place))
    if likely is not None and not likely.recognises_folder:
        return None
    try:
        tests = ((x, x.recognises_folder) for x in FORMATS if x.recognises_folder)
        return next((x for x, recognises in tests if recognises(place)), None)
    except PermissionError:  # A store may say so of any file that it lacks.
        if likely is not None:
            raise
        return None


def _format_of_folder(place: Place, likely: Format | None) -> Format | None:
    """Return None if the place turns out to be a remote file."""
    if isinstance(place, Local) and not os.path.isdir(place.path):
        raise BadFileError(f"{place} is not a regular file")
    if likely is not None and likely.recognises_folder:
        return likely
    if (found := folder_format(place)) or is_file(place):
        return found
    # None recognises the folder, and opening it will say what it lacks.
    return next(x for x in FORMATS if x.recognises_folder)


def _format_of_file(place: Place, suffix: str) -> Format:
    """Choose by a suffix that decides, else by the bytes, else by a likely suffix."""
    if found := next((x for x in FORMATS if suffix in x.suffixes), None):
        return found
    of_files = [x for x in FORMATS if not x.recognises_folder]
    likely = [x for x in of_files if suffix in x.likely_suffixes]
    others = [x for x in of_files if suffix not in x.likely_suffixes]
    with place.open() as stream:
        probe = Probe(stream.read(HEAD_BYTES), stream)
        for candidate in likely + others:
            if candidate.recognises and candidate.recognises(probe):
                return candidate
    if likely:
        return likely[-1]  # The table has the more general formats later.
    *names, last = sorted((x.name for x in FORMATS if x.name), key=str.lower)
    raise BadFileError(
        f"{place} is truncated or is in no supported format: {', '.join(names)} or "
        f"{last}"
    )

"""Recognises and opens Zarr arrays and sparse matrices, and lists a group's arrays."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Iterator
from typing import Any

from contractile.storage import checks
from contractile.storage.base import (
    Address,
    Source,
)
from contractile.storage.checks import BadFileError, explained
from contractile.storage.formats.file_format import (
    Format,
    Wrapper,
)
from contractile.storage.formats.sparse import groups
from contractile.storage.formats.sparse.in_parts import PARTS
from contractile.storage.formats.zarr import marks, remote_chunks, transfers
from contractile.storage.formats.zarr.metadata import (
    MARKS,
    Opened,
    optional,
)
from contractile.storage.formats.zarr.zarr_source import (
    HeldZarrSource,
    RemoteZarrSource,
    StoredZarrSource,
    open_stored,
    require_existing,
    stored_documents,
)
from contractile.storage.places import Local, Place, Remote, Web, memo
from contractile.storage.places.answers import WHOLE
from contractile.storage.places.remote_file import HEAD


def open_zarr(address: Address) -> Source:
    place, name = address.place, address.name
    with explained(f"read {place}"):
        if name and is_zarr(inner := place / name.strip("/")):
            place, name = inner, None
        if (found := open_stored(place)) is None:
            if not is_zarr(place):
                raise BadFileError(
                    f"{place} is not a Zarr array or group: it has no zarr.json, "
                    ".zarray or .zgroup"
                )
            if not name and (matrix := _matrix_at(place)) is not None:
                return matrix
            raise _unnamed(place, name)
        if name:
            raise checks.needless_name(str(place), name)
        source = _source_at(place, found)
        if address.coordinates is not None:
            source.coordinates = source.read_coordinates()
    return source


def _source_at(place: Place, found: Opened) -> StoredZarrSource:
    is_concurrent = isinstance(place, Remote) and place.is_concurrent
    if is_concurrent and remote_chunks.can_read(found.array):
        return RemoteZarrSource(found, place)
    return StoredZarrSource(found, place)


def expect_marks(place: Remote) -> None:
    """Send at once for what ``is_zarr`` asks."""
    for name in MARKS:
        memo.expect(place / name, HEAD)


def expect_metadata(place: Remote) -> None:
    """Send at once for the small files that opening an array asks for one by one."""
    expect_marks(place)
    for name in (*MARKS, ".zattrs", marks.UNFINISHED_FILE, marks.JOB_FILE):
        memo.expect(place / name, WHOLE)


def _matrix_at(group: Place) -> Source | None:
    """Open a group if its attributes say that it is a sparse matrix."""
    if not groups.is_matrix(attributes := _attributes_of(group), ()):
        return None
    found = {name: open_stored(group / name) for name in PARTS}
    parts = {name: _source_at(group / name, x) for name, x in found.items() if x}
    return groups.open_matrix(str(group), group, attributes, parts, parts.__getitem__)


def _attributes_of(group: Place) -> dict[str, Any]:
    read = optional(lambda name: (group / name).read())
    newer = json.loads(read("zarr.json") or "{}").get("attributes")
    return dict(newer or json.loads(read(".zattrs") or "{}"))


def wrap_zarr_group(group: Any) -> Source | None:
    """Return the source of a ``zarr.Group`` that is a sparse matrix."""
    if not groups.is_matrix(group.attrs, ()):
        return None
    label, place = transfers.location_of(group), transfers.place_of(group)
    return groups.open_matrix(
        str(place or label), place, group.attrs, group, lambda x: wrap_zarr(group[x])
    )


def is_zarr(place: Place) -> bool:
    """Tell whether a folder is an array or a group, unless its store refuses to say."""
    if isinstance(place, Remote) and place.is_concurrent:
        expect_marks(place)
    refusals = []
    for mark in MARKS:
        try:
            if place.holds(mark):
                return True
        except PermissionError as error:  # It may be the answer for any absent file.
            refusals.append(error)
    if len(refusals) == len(MARKS):
        raise refusals[0]
    return False


def group_format(place: Place) -> int | None:
    """Return the version of Zarr that a group has, or None if there is no group."""
    read = optional(lambda name: (place / name).read())
    if (metadata := read("zarr.json")) is not None:
        return 3 if json.loads(metadata).get("node_type") == "group" else None
    return None if read(".zgroup") is None else 2


def wrap_zarr(array: Any) -> Source:
    from zarr.storage import FsspecStore, LocalStore

    place, config = transfers.place_of(array), array.async_array.config
    # As from da.from_zarr. Our own way of reading a folder needs less memory.
    if isinstance(place, Local) and type(array.store) in (FsspecStore, LocalStore):
        with explained(f"read {place}"):
            return StoredZarrSource(require_existing(open_stored(place)), place, config)
    return HeldZarrSource(transfers.anchored(array), place)


def _unnamed(group: Place, name: str | None) -> BadFileError:
    names = list(_consolidated(group)) if isinstance(group, Web) else []
    names = names or list(_array_names(group))
    if isinstance(group, Web) and not names:
        return BadFileError(
            f"{group} is a group, and its server lists no arrays in it. Name one, as "
            f"in '{group / 'name'}'"
        )
    has_query = isinstance(group, Web) and "?" in group.path
    return checks.unnamed(str(group), name, names, ":" if has_query else "/")


def _array_names(group: Place, prefix: str = "") -> Iterator[str]:
    for name in group.names():
        if name in (*MARKS, ".zattrs", ".zmetadata", "..") or "?" in name:
            continue
        child = group / name
        if stored_documents(child) or (
            is_zarr(child) and groups.is_matrix(_attributes_of(child), ())
        ):
            yield prefix + name
        elif is_zarr(child):
            yield from _array_names(child, f"{prefix}{name}/")


def _consolidated(group: Place) -> Iterator[str]:
    """Yield the arrays that a group's consolidated metadata lists."""
    read = optional(lambda name: (group / name).read())
    newer = json.loads(read("zarr.json") or "{}")
    for key, x in (
        (newer.get("consolidated_metadata") or {}).get("metadata", {}).items()
    ):
        if x.get("node_type") == "array":
            yield key
    for key in json.loads(read(".zmetadata") or "{}").get("metadata", ()):
        if key.endswith("/.zarray"):
            yield posixpath.dirname(key)


ZARR = Format(
    "Zarr",
    open_zarr,
    likely_suffixes=(".zarr",),
    recognises_folder=is_zarr,
    has_names=True,
    wrappers=(
        Wrapper("zarr", "Array", wrap_zarr),
        Wrapper("zarr", "Group", wrap_zarr_group),
    ),
)

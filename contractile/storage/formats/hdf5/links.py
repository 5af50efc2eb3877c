"""What an HDF5 dataset needs beside its own file: other files, and filters.

HDF5 gives the fill value for whatever a virtual dataset cannot find, and takes every
link out of a Python file object for a link into it. Both would pass for data.
"""

from __future__ import annotations

import os
import posixpath
from collections import deque
from collections.abc import Iterator
from typing import Any

from contractile.contraction import Region
from contractile.extras import require
from contractile.storage.checks import BadFileError
from contractile.storage.formats.hdf5.objects import Node, library
from contractile.storage.regions import intersect

_MOST_LINKS = 16
"""As in HDF5, which takes a longer chain for a circle."""
_FIRST_PLUGIN = 256
_LZF = 32000


def external_link(file: Any, name: str, depth: int = 0) -> Any:
    """Find the first link on the way to ``name`` that leads to another file."""
    h5py = library()
    parts = [part for part in name.split("/") if part not in ("", ".")]
    for count in range(1, len(parts) + 1):
        link = file.get("/".join(parts[:count]), getlink=True)
        if isinstance(link, h5py.ExternalLink):
            return link
        if isinstance(link, h5py.SoftLink) and depth < _MOST_LINKS:
            target = posixpath.join("/", *parts[: count - 1], link.path, *parts[count:])
            return external_link(file, target, depth + 1)
        if not isinstance(link, h5py.HardLink):
            break
    return None


def leaves(file: Any, remote: bool) -> Iterator[tuple[str, bool]]:
    """Yield the path of all but the groups, and whether it is a link to a lost file.

    Links to groups are followed, each once, unless they lead back to an enclosing one.
    """
    h5py = library()
    waiting = deque([("", file.id, {_address(file.id)})])
    followed = set()
    while waiting:
        prefix, group, enclosing = waiting.popleft()
        links: list[bytes] = []
        group.links.iterate(links.append)
        for link in links:
            name = prefix + link.decode(errors="surrogateescape")
            is_hard = group.links.get_info(link).type == h5py.h5l.TYPE_HARD
            may_open = is_hard or not (remote and _leaves_the_file(file, name))
            if (item := _linked(group, link) if may_open else None) is None:
                if _leaves_the_file(file, name):
                    yield name, True
            elif not isinstance(item, h5py.h5g.GroupID):
                yield name, False
            elif (step := (_address(group), link)) not in followed:
                followed.add(step)
                if (address := _address(item)) not in enclosing:
                    waiting.append((f"{name}/", item, enclosing | {address}))


def _linked(group: Any, link: bytes) -> Any:
    """Return None for a link that dangles, is user-defined, or is part of a circle."""
    try:
        return library().h5o.open(group, link)
    except (KeyError, OSError, RuntimeError, TypeError, ValueError):
        return None


def _leaves_the_file(file: Any, name: str) -> bool:
    try:
        return external_link(file, name) is not None
    except (RuntimeError, TypeError, UnicodeError):
        return False


def _address(item: Any) -> tuple[bytes, int]:
    """Identify an object, even if its file is closed and opened again."""
    h5py = library()
    return os.path.realpath(h5py.h5f.get_name(item)), h5py.h5o.get_info(item).addr


def not_followed(label: str, other: str) -> BadFileError:
    return BadFileError(
        f"{label} has its values in another file, {other}, and HDF5 follows such "
        "links only on a file system: open that file, or copy both to a local folder"
    )


def other_files(
    node: Node, label: str, region: Region | None = None, depth: int = 0
) -> list[str]:
    """List the other files with values in ``region``, or raise if one is lost."""
    properties = node.properties
    _load_filters(node, label)
    count = properties.get_external_count()
    names = [os.fsdecode(properties.get_external(n)[0]) for n in range(count)]
    if names and node.dataset.file.driver == "fileobj":
        raise not_followed(label, names[0])
    files = [os.path.abspath(name) for name in names]
    if properties.get_layout() != library().h5d.VIRTUAL:
        return files
    if depth > _MOST_LINKS:
        raise BadFileError(f"{label} is a virtual dataset that is its own source")
    mappings = {
        (properties.get_virtual_filename(n), properties.get_virtual_dsetname(n))
        for n in range(properties.get_virtual_count())
        if _maps_to(properties.get_virtual_vspace(n), region)
    }
    for file, name in sorted(mappings):
        files += _source_files(node.dataset.file, file, name, label, depth)
    return files


def _maps_to(space: Any, region: Region | None) -> bool:
    if region is None:
        return True
    try:
        bounds = space.get_select_bounds()
    except (RuntimeError, ValueError):  # An unlimited selection has none.
        return True
    if bounds is None:
        return False
    mapped = tuple((low, high + 1) for low, high in zip(*bounds, strict=True))
    return intersect(mapped, region[: len(mapped)]) is not None


def _source_files(home: Any, file: str, name: str, label: str, depth: int) -> list[str]:
    h5py = library()
    if file != "." and home.driver == "fileobj":
        raise not_followed(label, file)
    if "%b" in f"{file} {name}".replace("%%", ""):
        return []  # A numbered series, which by design ends where its files do.
    file, name = file.replace("%%", "%"), name.replace("%%", "%")

    def inside(source: Any) -> list[str]:
        if source.driver == "fileobj" and (link := external_link(source, name)):
            raise not_followed(label, link.filename)
        if not isinstance(dataset := source.get(name), h5py.Dataset):
            raise BadFileError(
                f"{label} is a virtual dataset, and {source.filename} lacks its source "
                f"{name!r}"
            )
        return other_files(Node(dataset.id), label, None, depth + 1)

    if file == ".":
        return inside(home)
    path = next(filter(os.path.isfile, _candidates(home.filename, file)), None)
    if path is None:
        raise BadFileError(
            f"{label} is a virtual dataset, and its source file {file} is missing"
        )
    try:
        source = h5py.File(path, home.mode)  # HDF5 opens it as its parent was opened.
    except OSError as error:
        raise BadFileError(
            f"{label} is a virtual dataset, and its source file {path} cannot be "
            f"opened: {error}"
        ) from None
    with source:
        return [os.path.realpath(path), *inside(source)]


def _candidates(parent: str, file: str) -> list[str]:
    """List where HDF5 looks for the source of a virtual dataset, in its order."""
    folder = os.path.dirname(os.path.abspath(parent))
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder)
    folders = [*filter(None, prefixes.split(os.pathsep)), folder, ""]
    folders.append(os.path.dirname(os.path.realpath(parent)))
    first, last = (
        ([file], os.path.basename(file)) if os.path.isabs(file) else ([], file)
    )
    return [*first, *(os.path.join(each, last) for each in folders)]


def _load_filters(node: Node, label: str) -> None:
    """Register the filter plugins that a dataset needs, as each process must."""
    for index in range(node.properties.get_nfilters()):
        code, _, _, name = node.properties.get_filter(index)
        if code < _FIRST_PLUGIN or code == _LZF:
            continue
        available = library().h5z.filter_avail
        try:
            require("hdf5plugin", "hdf5")
        except ImportError:
            if not available(code):  # It may be on the user's HDF5_PLUGIN_PATH.
                raise
        if not available(code) and _was_applied(node, index):
            raise BadFileError(
                f"{label} is compressed with the HDF5 filter {code} "
                f"({name.decode(errors='replace')}), which hdf5plugin lacks: put its "
                "plugin on HDF5_PLUGIN_PATH"
            )


def _was_applied(node: Node, index: int) -> bool:
    """Tell whether any chunk has the filter: a writer may list one that it lacks."""
    applied = node.id.chunk_iter(lambda x: not x.filter_mask >> index & 1 or None)
    return bool(applied)

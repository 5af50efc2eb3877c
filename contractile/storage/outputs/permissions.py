"""The permissions of an old output, passed on to its staging and its replacement."""

from __future__ import annotations

import os
import stat
from dataclasses import replace

from contractile.storage.chunk_names import metadata_file
from contractile.storage.places import Local, Place
from contractile.system.access import Access

_CLASSES = (stat.S_IRWXG, stat.S_IRWXO)
_READ = stat.S_IRGRP | stat.S_IROTH
_SEARCH = stat.S_IXGRP | stat.S_IXOTH


def restrict_staging(staging: Place, output: Place | None) -> None:
    """Close the staging folder to everyone who may not read the old output."""
    if not (isinstance(output, Local) and output.exists()):
        return
    old = Access.of((metadata_file(output) or output).path)
    is_folder = os.path.isdir(output.path)
    searchable = os.stat(output.path).st_mode if is_folder else _SEARCH
    now = Access.of(staging.path)
    mode = now.mode
    for bits in _CLASSES:
        reads = old.mode & bits & _READ and searchable & bits & _SEARCH
        if not reads or old.acl is not None:  # A list may shut out anyone by name.
            mode &= ~bits
    if mode & stat.S_IRWXG and not mode & stat.S_IROTH:  # Then the group matters.
        replace(now, mode=mode, group=old.group, acl=None).give_to(staging.path)
    else:
        replace(now, mode=mode).give_to(staging.path)


def inherit(new: Place, old: Place) -> None:
    """Give a new file, or a folder and all in it, the permissions of the old one."""
    if not old.exists():
        return
    before = Access.of(new.path)
    if os.path.isdir(old.path):
        _inherit_folder(new.path, old.path, old.path)
    else:
        Access.of(old.path).give_to(new.path)
    if Access.of(new.path) != before:
        new.flush()


def write_like(file: Place, data: bytes, model: Place) -> None:
    """Write a small file that has the permissions of ``model``, if that exists."""
    if not (isinstance(file, Local) and model.exists()):
        file.write(data)
        return
    with file.create() as draft:
        Access.of(model.path).give_to(draft.name)
        draft.write(data)


def _inherit_folder(new: str, old: str, array: str) -> None:
    """Treat each entry like its namesake in ``old``, or else like its surroundings.

    ``array`` is the nearest old folder with metadata, the model for other files.
    """
    array = old if metadata_file(Local(old)) else array
    if (metadata := metadata_file(Local(array))) is None:  # The old folder is empty.
        usual = None
    else:
        usual = Access.of(metadata.path)
    for entry in list(os.scandir(new)):
        namesake = os.path.join(old, entry.name)
        if entry.is_dir():
            inner = namesake if os.path.isdir(namesake) else old
            _inherit_folder(entry.path, inner, array)
        elif access := Access.of(namesake) if os.path.isfile(namesake) else usual:
            access.give_to(entry.path)
    folder = Access.of(old)
    # A folder that its owner cannot write could be neither renamed nor removed.
    replace(folder, mode=folder.mode | stat.S_IRWXU).give_to(new)

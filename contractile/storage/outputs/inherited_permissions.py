"""The permissions of an old output, passed on to its staging and its replacement."""

from __future__ import annotations

import os
import stat
from dataclasses import replace
from typing import NamedTuple

from contractile.storage.formats.zarr.chunk_names import metadata_file
from contractile.storage.places import Local, Place
from contractile.system.access import Access

_CLASSES = (stat.S_IRWXG, stat.S_IRWXO)
_READ = stat.S_IRGRP | stat.S_IROTH
_SEARCH = stat.S_IXGRP | stat.S_IXOTH


class Readers(NamedTuple):
    """Who, beside its owner, may read an old output."""

    closed: int
    """The permission bits of the group, the others or both, if they may not."""
    group: int

    @classmethod
    def of(cls, output: Place | None) -> Readers | None:
        """Return None unless the output exists on a file system."""
        if not (isinstance(output, Local) and output.exists()):
            return None
        old = Access.of((metadata_file(output) or output).path)
        is_folder = os.path.isdir(output.path)
        searchable = os.stat(output.path).st_mode if is_folder else _SEARCH
        closed = 0
        for bits in _CLASSES:
            reads = old.mode & bits & _READ and searchable & bits & _SEARCH
            if not reads or old.acl is not None:  # A list may shut out anyone by name.
                closed |= bits
        return cls(closed, old.group)

    def restrict(self, staging: Place, *, is_own: bool) -> None:
        """Close a staging folder to everyone else.

        The output's own staging takes its group, if the group decides who reads.
        """
        if not isinstance(staging, Local):
            return
        now, closed = Access.of(staging.path), self.closed
        if closed == stat.S_IRWXO and is_own:
            now = replace(now, group=self.group, acl=None)
        elif closed == stat.S_IRWXO and (now.group, now.acl) != (self.group, None):
            closed |= stat.S_IRWXG
        replace(now, mode=now.mode & ~closed).give_to(staging.path)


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

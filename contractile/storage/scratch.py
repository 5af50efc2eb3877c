"""Storage for intermediates that do not fit in memory."""

from __future__ import annotations

import json
import os
import stat
import uuid
import warnings
from collections.abc import Callable
from typing import Literal, Self

import numpy as np
import numpy.typing as npt

from contractile.contraction import Shape
from contractile.storage import object_arrays
from contractile.storage.base import Address, Source, Target
from contractile.storage.blocked import BlockedSource, BlockedTarget, Blocks
from contractile.storage.checks import explained
from contractile.storage.formats.zarr.opening import open_zarr
from contractile.storage.journal import Journal
from contractile.storage.object_arrays import Objects, ObjectSource, ObjectTarget
from contractile.storage.outputs.targets import (
    NewZarrTarget,
    default_cells,
    zarr_metadata,
)
from contractile.storage.places import Local, Place, Remote, digest, place
from contractile.storage.raw import RAW_OVERHEAD, PlainSource, RawTarget

_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH
_GUARD = "alive"
"""An object that tasks look for after they write, as no folder could be missing."""

Form = Literal["file", "chunks", "objects"]
"""How an array lies: in one file, in a file for each cell, or on an object store."""


def form_of(is_remote: bool, several_hosts: bool) -> Form:
    if is_remote:
        return "objects"
    return "chunks" if several_hosts else "file"


class Scratch:
    """The private folder ``folder/contractile-<name>``, made on first use.

    If it ``is_new``, no earlier run has used it, which saves asking the storage.
    """

    def __init__(self, folder: str | Place, name: str, is_new: bool = False) -> None:
        parent = place(folder) if isinstance(folder, str) else folder
        if isinstance(parent, Remote) and not parent.is_object_store:
            raise ValueError(
                f"scratch storage must be a folder or on an object store, not {parent}"
            )
        self.folder = parent / f"contractile-{name}"
        self._is_new = self._is_empty = is_new
        self._is_made = False
        self.before_use: Callable[[], None] = lambda: None
        """Is called before anything is put in a folder that is known to be empty."""

    @classmethod
    def new(cls, folder: Place) -> Self:
        """Return scratch storage that no later run will look for."""
        return cls(folder, uuid.uuid4().hex, is_new=True)

    def check(self) -> None:
        """Raise if a file stands where the folder would have to be made."""
        if not isinstance(self.folder, Local):
            return
        found = self.folder.parent
        while not os.path.lexists(found.path):
            found = found.parent
        if not os.path.isdir(found.path):
            raise NotADirectoryError(
                f"cannot write scratch storage in {self.folder.parent}: {found} is not "
                "a folder"
            )

    @staticmethod
    def layout(shape: Shape, dtype: npt.DTypeLike, form: Form) -> tuple[Shape, int]:
        """Return the cells and the overhead that ``array`` would give."""
        if form == "file":
            return (1,) * len(shape), RAW_OVERHEAD
        overhead = object_arrays.OVERHEAD if form == "objects" else RAW_OVERHEAD
        return default_cells(shape, np.dtype(dtype)), overhead

    def form(self, several_hosts: bool) -> Form:
        return form_of(isinstance(self.folder, Remote), several_hosts)

    def array(
        self,
        key: str,
        shape: Shape,
        dtype: npt.DTypeLike,
        several_hosts: bool,
        cells: Shape | None = None,
    ) -> tuple[Target, Source, Journal]:
        """Open an uncompressed array, with what an earlier run has put in it.

        ``cells`` are what its writers would like to own, unless it is one file.
        """
        shape, dtype = tuple(map(int, shape)), np.dtype(dtype)
        home = self.folder / self._name(key, shape, dtype, several_hosts)
        cells = cells or default_cells(shape, dtype)
        with explained(f"write scratch storage in {self.folder}"):
            self._make()
            home.make_folder()
            marks = home / "journal"
            marks.make_folder()
            if isinstance(data := home / "data", Remote):
                target, source = self._objects(
                    Objects(data, shape, dtype, cells), marks
                )
            elif several_hosts:
                target, source = _chunks(data, marks, shape, dtype, cells)
            else:
                assert isinstance(data, Local)
                target, source = _one_file(data, marks, shape, dtype)
            for folder in (home, self.folder, self.folder.parent):
                folder.flush()
        return target, source, Journal(marks, target=target)

    def in_cells(
        self, key: str, shape: Shape, dtype: np.dtype, several_hosts: bool, cells: Shape
    ) -> tuple[Target, Source, Journal]:
        """Open an array that has these cells. Only a run with the same cells takes up
        its work, so those that are not of ``layout`` are noted for ``begun_cells``."""
        form = self.form(several_hosts)
        if cells == self.layout(shape, dtype, form)[0]:
            return self.array(key, shape, dtype, several_hosts)
        note = self.folder / _note_name(key, shape, dtype)
        key = f"{key} in {cells}"
        if form != "file":
            opened = self.array(key, shape, dtype, several_hosts, cells)
            with explained(f"write scratch storage in {self.folder}"):
                note.write(json.dumps(cells).encode())
            return opened
        blocks = Blocks(shape, dtype, cells)
        file, _, journal = self.array(key, blocks.counts + cells, dtype, several_hosts)
        assert isinstance(file, RawTarget)
        target = BlockedTarget(file.place, blocks)
        marks = Journal(journal.folder, target=target)
        return target, BlockedSource(file.place, blocks), marks

    def begun(self, several_hosts: bool) -> Callable[..., Journal | None]:
        """Return a function that finds the journal of an array that has work."""
        names = set() if self._is_empty else set(self.folder.names())

        def find(key: str, shape: Shape, dtype: np.dtype) -> Journal | None:
            if (name := self._name(key, shape, dtype, several_hosts)) not in names:
                return None
            journal = Journal(self.folder / name / "journal")
            return journal if journal.has_work() else None

        return find

    def begun_cells(self, several_hosts: bool) -> Callable[..., Shape | None]:
        """Return a function that finds the cells of an array that has work, if they are
        not those of ``layout``."""
        find, names = self.begun(several_hosts), set(self.folder.names())

        def cells_of(key: str, shape: Shape, dtype: np.dtype) -> Shape | None:
            if (name := _note_name(key, shape, dtype)) not in names:
                return None
            try:
                cells = tuple(json.loads((self.folder / name).read() or b""))
            except (ValueError, TypeError):  # The array is then made again.
                return None
            return cells if find(f"{key} in {cells}", shape, dtype) else None

        return cells_of

    def journal(self, key: str, make: bool) -> Journal | None:
        """Open the journal for the checkpoints of an intermediate held in memory."""
        home = self.folder / digest(key)
        if make:
            with explained(f"write scratch storage in {self.folder}"):
                self._make()
                home.make_folder()
                (home / "journal").make_folder()
        elif self._is_empty or not (home / "journal").exists():
            return None
        return Journal(home / "journal")

    def use(self) -> Place:
        """Return the folder, in which tasks may then put files of their own."""
        if self._is_empty:
            self.before_use()
            self._is_empty = False
        return self.folder

    def has_work(self) -> bool:
        return not self._is_empty and holds_work(self.folder)

    def remove(self) -> None:
        """Remove the folder. A failure to do so is only warned of."""
        if not self._is_empty:
            remove_scratch(self.folder)
        self._is_empty, self._is_made = True, False

    def check_private(self) -> None:
        """Raise if someone else has made the folder, in a place such as ``/tmp``."""
        path = self.folder.path
        if not (isinstance(self.folder, Local) and os.path.lexists(path)):
            return
        found, parent = os.lstat(path), os.stat(self.folder.parent.path)
        is_ours = found.st_uid == os.geteuid() and not found.st_mode & _OTHERS_WRITE
        if parent.st_mode & stat.S_ISVTX and not is_ours:
            raise PermissionError(
                f"cannot use the scratch storage {path}: another user can write to it. "
                "Choose another folder with contractile.scratch (--scratch)"
            )

    def _make(self) -> None:
        was_empty = self._is_empty
        self.use()
        if isinstance(self.folder, Local):
            os.makedirs(self.folder.path, mode=0o700, exist_ok=True)
            self.check_private()
        elif not self._is_made:
            try:
                (self.folder / _GUARD).write(b"")
            except PermissionError:  # There is nothing to remove, and no right to.
                self._is_empty = was_empty
                raise
        self._is_made = True

    def _name(
        self, key: str, shape: Shape, dtype: np.dtype, several_hosts: bool
    ) -> str:
        """Name an array's folder. On an object store any hosts can continue it."""
        has_cells = self.form(several_hosts) != "file"
        return digest(key, shape, dtype.str, has_cells)

    def _objects(self, objects: Objects, marks: Place) -> tuple[Target, Source]:
        guard = objects.folder.parent.parent / _GUARD
        target = ObjectTarget(objects, guard)
        if not self._is_new:
            Journal(marks).forget_lost(target.survey())
        return target, ObjectSource(objects, guard)


def _note_name(key: str, shape: Shape, dtype: np.dtype) -> str:
    return f"{digest(key, shape, dtype.str)}.cells"


def _one_file(
    data: Local, marks: Place, shape: Shape, dtype: np.dtype
) -> tuple[Target, Source]:
    raw = RawTarget(data, 0, shape, dtype)
    if not raw.is_allocated():
        Journal(marks).forget_lost(lambda _: False)
    raw.allocate()
    return raw, PlainSource(data, raw.layout)


def _chunks(
    data: Place, marks: Place, shape: Shape, dtype: np.dtype, cells: Shape
) -> tuple[Target, Source]:
    metadata = zarr_metadata(shape, dtype, cells, False)
    data.make_folder()
    (data / "zarr.json").write(metadata)
    target = NewZarrTarget(data, metadata, guard=data / "zarr.json")
    Journal(marks).forget_lost(target.survey())
    return target, open_zarr(Address(data))


def remove_scratch(folder: Place) -> None:
    """Remove the folder of a ``Scratch``, or warn that a store has kept it.

    A job's result, or its own error, matters more than what it leaves behind.
    """
    if not isinstance(folder, Remote):
        folder.remove()
        return
    try:
        with explained(f"remove the scratch storage {folder}"):
            # Tasks that still run then remove what the listing has missed.
            folder.remove_objects([folder / _GUARD])
            folder.remove_objects(folder.contents())
    except OSError as error:
        warnings.warn(f"{error}. Remove it by hand", RuntimeWarning, stacklevel=1)


def holds_work(folder: Place) -> bool:
    """Whether a task has finished something in the folder of a ``Scratch``."""
    return any(Journal(folder / name / "journal").has_work() for name in folder.names())

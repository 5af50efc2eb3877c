"""Storage for intermediates that do not fit in memory."""

from __future__ import annotations

import os
import stat
import weakref
from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from contractile.contraction import Shape
from contractile.storage.base import Address, Source, Target
from contractile.storage.blocked import BlockedSource, BlockedTarget, Blocks
from contractile.storage.checks import explained
from contractile.storage.formats.zarr.opening import open_zarr
from contractile.storage.journal import Journal
from contractile.storage.outputs.targets import (
    NewZarrTarget,
    default_cells,
    zarr_metadata,
)
from contractile.storage.places import Local, Place, digest, place
from contractile.storage.raw import RAW_OVERHEAD, PlainSource, RawTarget

_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


class Scratch:
    """The private folder ``folder/contractile-<name>``, made on first use."""

    def __init__(self, folder: str, name: str) -> None:
        parent = place(folder)
        if not isinstance(parent, Local):
            raise ValueError(f"scratch storage must be a folder, not the URL {folder}")
        self.folder = parent / f"contractile-{name}"

    def check(self) -> None:
        """Raise if a file stands where the folder would have to be made."""
        found = self.folder.parent
        while not os.path.lexists(found.path):
            found = found.parent
        if not os.path.isdir(found.path):
            raise NotADirectoryError(
                f"cannot write scratch storage in {self.folder.parent}: {found} is not "
                "a folder"
            )

    @staticmethod
    def layout(
        shape: Shape, dtype: npt.DTypeLike, several_hosts: bool
    ) -> tuple[Shape, int]:
        """Return the cells and the overhead that ``array`` would give."""
        if not several_hosts:
            return (1,) * len(shape), RAW_OVERHEAD
        return default_cells(shape, np.dtype(dtype)), RAW_OVERHEAD

    def array(
        self,
        key: str,
        shape: Shape,
        dtype: npt.DTypeLike,
        several_hosts: bool,
        cells: Shape | None = None,
    ) -> tuple[Target, Source, Journal]:
        """Open an uncompressed array, with what an earlier run has put in it.

        ``cells`` are what its writers on several hosts would like to own.
        """
        shape, dtype = tuple(map(int, shape)), np.dtype(dtype)
        home = self.folder / digest(key, shape, dtype.str, several_hosts)
        with explained(f"write scratch storage in {self.folder}"):
            self._make()
            home.make_folder()
            marks = home / "journal"
            marks.make_folder()
            if several_hosts:
                cells = cells or default_cells(shape, dtype)
                target, source = _chunks(home / "data", marks, shape, dtype, cells)
            else:
                target, source = _one_file(home / "data", marks, shape, dtype)
            for folder in (home, self.folder, self.folder.parent):
                folder.flush()
        return target, source, Journal(marks, target=target)

    def in_cells(
        self, key: str, shape: Shape, dtype: np.dtype, several_hosts: bool, cells: Shape
    ) -> tuple[Target, Source, Journal]:
        """Open an array that has these cells. Unless they are those of ``layout``,
        only a run with the same cells takes up its work."""
        if cells == self.layout(shape, dtype, several_hosts)[0]:
            return self.array(key, shape, dtype, several_hosts)
        key = f"{key} in {cells}"
        if several_hosts:
            return self.array(key, shape, dtype, several_hosts, cells)
        blocks = Blocks(shape, dtype, cells)
        file, _, journal = self.array(key, blocks.counts + cells, dtype, several_hosts)
        assert isinstance(file, RawTarget)
        target = BlockedTarget(file.place, blocks)
        marks = Journal(journal.folder, target=target)
        return target, BlockedSource(file.place, blocks), marks

    def begun(self, several_hosts: bool) -> Callable[..., Journal | None]:
        """Return a function that finds the journal of an array that has work."""
        names = set(self.folder.names())

        def find(key: str, shape: Shape, dtype: np.dtype) -> Journal | None:
            if (name := digest(key, shape, dtype.str, several_hosts)) not in names:
                return None
            journal = Journal(self.folder / name / "journal")
            return journal if journal.has_work() else None

        return find

    def journal(self, key: str, make: bool) -> Journal | None:
        """Open the journal for the checkpoints of an intermediate held in memory."""
        home = self.folder / digest(key)
        if make:
            with explained(f"write scratch storage in {self.folder}"):
                self._make()
                home.make_folder()
                (home / "journal").make_folder()
        return Journal(home / "journal") if (home / "journal").exists() else None

    def has_work(self) -> bool:
        return holds_work(self.folder)

    def remove(self) -> None:
        self.folder.remove()

    def remove_with(self, owner: object) -> None:
        """Remove the folder when ``owner`` is freed, or else when this process ends."""
        weakref.finalize(owner, self._remove_in, os.getpid())

    def _remove_in(self, process: int) -> None:
        if os.getpid() == process:  # A forked child has only a copy of the owner.
            self.remove()

    def check_private(self) -> None:
        """Raise if someone else has made the folder, in a place such as ``/tmp``."""
        path = self.folder.path
        if not os.path.lexists(path):
            return
        found, parent = os.lstat(path), os.stat(self.folder.parent.path)
        is_ours = found.st_uid == os.geteuid() and not found.st_mode & _OTHERS_WRITE
        if parent.st_mode & stat.S_ISVTX and not is_ours:
            raise PermissionError(
                f"cannot use the scratch storage {path}: another user can write to it. "
                "Choose another folder with contractile.scratch (--scratch)"
            )

    def _make(self) -> None:
        os.makedirs(self.folder.path, mode=0o700, exist_ok=True)
        self.check_private()


def _one_file(
    data: Local, marks: Local, shape: Shape, dtype: np.dtype
) -> tuple[Target, Source]:
    raw = RawTarget(data, 0, shape, dtype)
    if not raw.is_allocated():
        Journal(marks).forget_lost(lambda _: False)
    raw.allocate()
    return raw, PlainSource(data, raw.layout)


def _chunks(
    data: Local, marks: Local, shape: Shape, dtype: np.dtype, cells: Shape
) -> tuple[Target, Source]:
    metadata = zarr_metadata(shape, dtype, cells, False)
    data.make_folder()
    (data / "zarr.json").write(metadata)
    target = NewZarrTarget(data, metadata, guard=data / "zarr.json")
    Journal(marks).forget_lost(target.survey())
    return target, open_zarr(Address(data))


def holds_work(folder: Place) -> bool:
    """Whether a task has finished something in the folder of a ``Scratch``."""
    return any(Journal(folder / name / "journal").has_work() for name in folder.names())

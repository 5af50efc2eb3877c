"""Sources that refuse to mix the values of a file from before and after a change.

Writing, moving or replacing a file sets its change time, which no program can set
back, and adding or removing one sets its folder's. So one moment stands for the state
of any number of files, and a task can check just those that it has read.
"""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from contractile.contraction import Region
from contractile.ir.entries import Entries, Wanted
from contractile.storage.base import Source, Stream
from contractile.storage.checks import explained
from contractile.storage.formats.sparse.in_parts import MatrixInParts
from contractile.storage.formats.zarr.chunk_names import (
    ChunkNames,
    folders_of,
    metadata_file,
)
from contractile.storage.places import Local, Stamp
from contractile.storage.regions import whole
from contractile.storage.urls import is_url
from contractile.system.writers import make_writes_visible

_MOST_LISTED = 2000
"""A job may read a few chunks of millions, and must not wait for a list of them."""
_TICK_NS = 10**7
_SECOND_NS = 10**9


def can_pin(source: Source) -> bool:
    """Whether ``pinned`` gives a source whose every read would notice a change."""
    locations = source.locations()
    return source.portable and bool(locations) and not any(map(is_url, locations))


def pinned(source: Source) -> Source:
    """Wrap a local source so that reading fails once its files have changed."""
    if not can_pin(source):
        return source
    if isinstance(source, MatrixInParts):
        return source.with_parts(pinned)
    with explained(f"read {source}"):
        return _Pinned(source, [_pin(Local(x), source) for x in source.locations()])


@dataclass(frozen=True)
class _File:
    file: Local
    then: Stamp | None

    def has_changed(self, region: Region) -> bool:
        return self.file.stamp() != self.then


@dataclass(frozen=True)
class _Folder:
    folder: Local
    then: Stamp | None
    moment: int
    """No file or folder in it had a later change time."""
    names: ChunkNames | None
    """None if nothing tells which of its files a region is read from."""

    def has_changed(self, region: Region) -> bool:
        if self.folder.stamp() != self.then:
            return True
        stamps = (place.stamp() for place in self._read_for(region))
        return any(x is not None and x.changed > self.moment for x in stamps)

    def _read_for(self, region: Region) -> Iterator[Local]:
        if self.names is None:
            return self.folder.walk()
        files = self.names.files([region])
        # Folders last, so that they show what became of a file that was not found.
        names = ["zarr.json", ".zarray", ".zattrs", *files, *folders_of(files)]
        return (self.folder / name for name in names)


def _pin(place: Local, source: Source) -> _File | _Folder:
    if not os.path.isdir(place.path):
        if (stamp := place.stamp()) is not None:
            make_writes_visible(place.path, os.stat(place.path))
            _wait_for_the_next_tick(stamp.changed)
        return _File(place, stamp)
    return _Folder(place, place.stamp(), _moment(place), _chunk_names(place, source))


def _chunk_names(folder: Local, source: Source) -> ChunkNames | None:
    file = metadata_file(folder)
    try:
        names = ChunkNames.of((file and file.read()) or b"")
    except (ValueError, KeyError):  # A group, or an extension of the format.
        return None
    alone = len(source.locations()) == 1
    return names if alone and names.shape == source.shape else None


def _moment(folder: Local) -> int:
    """Find the latest change so far, if possible by the file system's clock."""
    listed = list(itertools.islice(folder.walk(), _MOST_LISTED))
    latest = max((x.changed for place in listed if (x := place.stamp())), default=0)
    is_coarse = latest % _SECOND_NS == 0
    if len(listed) == _MOST_LISTED:
        latest = max(latest, time.time_ns())
    _wait_for_the_next_tick(latest, is_coarse)
    return latest


def _wait_for_the_next_tick(moment: int, is_coarse: bool = False) -> None:
    """Wait until the file system would give a change a later time than ``moment``."""
    tick = _SECOND_NS if is_coarse or moment % _SECOND_NS == 0 else _TICK_NS
    if (left := moment + tick - time.time_ns()) > 0:
        time.sleep(min(left, tick) / _SECOND_NS)


class _Pinned(Source):
    def __init__(self, source: Source, pins: list[_File | _Folder]) -> None:
        self._source, self._pins = source, pins
        self.shape, self.dtype = source.shape, source.dtype
        self.chunks, self.order = source.chunks, source.order

    def read(self, region: Region, out: np.ndarray) -> None:
        self._source.read(region, out)
        self._check(region)

    def advise(self, region: Region) -> None:
        self._source.advise(region)

    def entries(self, region: Region, wanted: Wanted) -> Iterator[Entries]:
        yield from self._source.entries(region, wanted)
        self._check(region)

    def stream(self) -> Stream | None:
        found = self._source.stream()
        return found and found._replace(check=partial(self._check, whole(self.shape)))

    def _check(self, region: Region) -> None:
        with explained(f"read {self._source}"):
            changed = any(pin.has_changed(region) for pin in self._pins)
        if changed:
            raise OSError(f"cannot go on: {self._source} has changed during the job")

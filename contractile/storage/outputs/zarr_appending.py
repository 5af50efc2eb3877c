"""Outputs that lengthen the arrays of a Zarr group along one dimension.

Tasks stage the new values beside the group. The driver then writes them past the end of
each array, where no reader looks, and lengthens the arrays last of all.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from contractile.contraction import Region
from contractile.storage.base import extent, slices
from contractile.storage.checks import BadFileError, listed
from contractile.storage.formats.zarr import marks, transfers
from contractile.storage.journal import Journal
from contractile.storage.outputs import targets
from contractile.storage.outputs.destinations import GUARD, Destination
from contractile.storage.outputs.existing_groups import StoredArray, arrays_of, grown
from contractile.storage.outputs.group_output import taking_turns
from contractile.storage.outputs.inherited_permissions import write_like
from contractile.storage.outputs.output_labels import Shared, StoredCoordinate, Variable
from contractile.storage.places import Local, Place
from contractile.storage.regions import cut, intersect, within

_SEALED = "append.json"
_Read = Callable[[Region, np.ndarray], None]


class Appended(Destination):
    """One variable. The first of a group appends all of them, and the coordinates."""

    place: Place
    is_repeatable = False

    def __init__(self, group: Place, variable: Variable, dim: str) -> None:
        self.place, self.variable, self.dim = group, variable, dim
        self._members = [self]
        old = self._old(arrays_of(group), variable.name)
        old.check_joins(variable.dims, variable.shape, variable.dtype, dim)
        self.cells = tuple(
            max(1, min(pair)) for pair in zip(old.cells, variable.shape, strict=True)
        )
        self._staged = targets.zarr_metadata(
            variable.shape, variable.dtype, self.cells, False
        )
        # The driver holds one of the array's chunks, as read, joined and encoded.
        local = isinstance(group, Local)
        self.overhead = transfers.overhead(old.cells, variable.dtype, local)
        self.overhead += math.prod(old.cells) * variable.dtype.itemsize

    def admit(self, other: Destination) -> bool:
        if not (isinstance(other, Appended) and other.place == self.place):
            return False
        self._members.append(other)
        self._coordinates()
        return True

    def identity(self) -> str:
        """Leave out the group's length, which this very job changes."""
        texts = (f"chunks {x.cells}, {x.variable.identity()}" for x in self._members)
        return f"appended along {self.dim}: {'; '.join(texts)}"

    def holds(self, job: str) -> bool:
        arrays = arrays_of(self.place)
        return all(
            _receipts(old).get(job, math.inf) <= old.length(self.dim)
            for old in (self._old(arrays, x.variable.name) for x in self._members)
        )

    def check_nothing_else_lost(self) -> None:
        arrays, dim = arrays_of(self.place), self.dim
        along = {name: x for name, x in arrays.items() if dim in x.dims}
        if len({x.length(dim) for x in along.values()}) > 1:
            raise self._refusal(
                f"its arrays differ in their length along {dim}. If an append was "
                "stopped, pass resume=True (--resume) to finish it"
            )
        coordinates = self._coordinates()
        given = {*coordinates, *(x.variable.name for x in self._members)}
        if lacking := along.keys() - given:
            raise self._refusal(f"nothing is appended to its {listed(lacking)}")
        for ours in (x.variable for x in self._members):
            old = self._old(arrays, ours.name)
            old.check_joins(ours.dims, ours.shape, ours.dtype, dim)
            old.check_meaning(ours.attributes)
            marks.require_finished(old.read_file, str(old.place))
        for name, coordinate in coordinates.items():
            self._check_coordinate(self._old(arrays, name), name, coordinate)

    def begin(self, work: Place) -> None:
        (work / "appended").make_folder()
        for member in self._members:
            member.target(work).folder.make_folder()
        (work / "appended").flush()

    def intact(self, work: Place) -> bool:
        folders = (member.target(work).folder for member in self._members)
        return not isinstance(work, Local) or all(x.exists() for x in folders)

    def forget_lost(self, work: Place, journal: Journal) -> bool:
        return journal.forget_lost(self.target(work).survey())

    def target(self, work: Place) -> targets.NewZarrTarget:
        folder = work / "appended" / self.variable.name
        return targets.NewZarrTarget(folder, self._staged, work / GUARD)

    def seal(self, work: Place, job: str) -> None:
        arrays, dim = arrays_of(self.place), self.dim
        parts: dict[str, tuple[int, _Read]] = {}
        for x in self._members:
            length = x.variable.shape[x.variable.dims.index(dim)]
            parts[x.variable.name] = length, x.target(work).read
        for name, each in self._coordinates().items():
            if dim in each.dims:
                parts[name] = each.values.shape[each.dims.index(dim)], _reader(each)
        changes = {}
        for name, (count, read) in parts.items():
            old = arrays[name]
            _write_past_the_end(old, old.dims.index(dim), count, read)
            changes[name] = old.length(dim), old.length(dim) + count
        variables = [x.variable.name for x in self._members]
        fields = {"job": job, "dim": dim, "lengths": changes, "variables": variables}
        (work / _SEALED).write(json.dumps(fields).encode())

    def publish(self, work: Place) -> None:
        if (text := (work / _SEALED).read()) is None:
            raise self._refusal("another job has yet to put its output there")
        sealed = json.loads(text)
        dim, lengths = sealed["dim"], sealed["lengths"]
        with taking_turns(self.place):
            arrays = arrays_of(self.place)
            for name, either in lengths.items():
                if self._old(arrays, name).length(dim) not in either:
                    raise self._refusal(f"its {name} has been resized meanwhile")
            ends = {name: end for name, (_, end) in lengths.items()}
            for file, contents in grown(self.place, arrays, dim, ends):
                write_like(file, contents, file)
            for name in sealed["variables"]:
                old = arrays[name]
                receipts = json.dumps(_receipts(old) | {sealed["job"]: ends[name]})
                write_like(old.place / marks.APPENDED_FILE, receipts.encode(), old.file)

    def _coordinates(self) -> dict[str, StoredCoordinate]:
        return Shared.of([x.variable for x in self._members]).coordinates

    def _check_coordinate(
        self, old: StoredArray, name: str, new: StoredCoordinate
    ) -> None:
        old.check_joins(new.dims, new.values.shape, None, self.dim)
        old.check_meaning(new.attributes)
        values = np.asarray(old.array[...])
        if not _same(new.values.astype(values.dtype), new.values):
            raise self._refusal(
                f"its {name}, of {values.dtype}, cannot hold the values"
            )
        if self.dim not in new.dims and not _same(values, new.values):
            raise self._refusal(f"it has another coordinate {name}")
        if name == self.dim and set(values.tolist()) & set(new.values.tolist()):
            raise self._refusal(
                f"it already has some of these values of {name}. To skip an append "
                "that has been made, pass resume=True (--resume)"
            )

    def _old(self, arrays: dict[str, StoredArray], name: str) -> StoredArray:
        if name not in arrays:
            raise self._refusal(f"it has no array {name}")
        return arrays[name]

    def _refusal(self, problem: str) -> BadFileError:
        return BadFileError(f"cannot append to {self.place}: {problem}")


def _receipts(array: StoredArray) -> dict[str, int]:
    """Give, for each job that has appended to an array, the length that it left."""
    return dict(json.loads(array.read_file(marks.APPENDED_FILE) or b"{}"))


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    if first.dtype.kind in "biuf" and second.dtype.kind in "biuf":
        return np.array_equal(first, second, equal_nan=True)
    return first.tolist() == second.tolist()


def _reader(coordinate: StoredCoordinate) -> _Read:
    def read(region: Region, out: np.ndarray) -> None:
        out[...] = coordinate.values[slices(region)]

    return read


def _write_past_the_end(old: StoredArray, axis: int, count: int, read: _Read) -> None:
    """Write ``count`` more positions, a file at a time, and leave the metadata alone.

    A last chunk that was partly filled is replaced in one step, with its old values.
    """
    start = old.shape[axis]
    shape = tuple(n + count * (a == axis) for a, n in enumerate(old.shape))
    new = tuple((start * (a == axis), n) for a, n in enumerate(shape))
    before = tuple((0, n) for n in old.shape)
    first = start - start % old.cells[axis]
    touched = tuple((first * (a == axis), n) for a, n in enumerate(shape))
    files: dict[str, Any] = {}
    encoder = old.in_memory(files, shape)
    for cell in cut(touched, old.cells) if count else ():
        values = np.empty(extent(cell), old.dtype)
        if kept := intersect(cell, before):
            values[within(kept, cell)] = old.array[slices(kept)]
        added = intersect(cell, new)
        assert added is not None
        shifted = tuple(
            (a - x, b - x) for (a, b), (x, _) in zip(added, new, strict=True)
        )
        read(shifted, values[within(added, cell)])
        transfers.write(encoder, cell, values)
        while files:
            key, stored = files.popitem()
            old.write_chunk(key, stored.to_bytes())

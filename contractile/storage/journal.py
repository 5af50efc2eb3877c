"""What tasks leave behind, so that a later run need not repeat their work."""

from __future__ import annotations

import contextlib
import copy
import json
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from contractile.contraction import Region
from contractile.storage.base import Source, Target, extent, slices
from contractile.storage.checks import BadFileError, changed, explained
from contractile.storage.places import Place, digest
from contractile.storage.raw import RawSource
from contractile.storage.regions import batches, volume, whole
from contractile.storage.strided import BUFFER_BYTES, Strides

DONE = "done-"
DONE_AS_TILE = "done-tile-"
"""Marks regions whose values lie in tile files, and not yet in the output."""


@dataclass(frozen=True)
class Partial:
    """The sum over ``boxes`` of the iteration space, for ``region`` of the output."""

    region: Region
    boxes: tuple[Region, ...]
    source: Source


class Journal:
    """A folder of small files, each written atomically by one task.

    Each instance, with its pickled copies, is one run. A run replaces and drops only
    its own partial sums, since its tasks may be reading those of earlier runs.

    ``target`` is the array whose regions it marks.
    """

    def __init__(
        self, folder: Place, prefix: str = DONE, target: Target | None = None
    ) -> None:
        self.folder, self._prefix, self._target = folder, prefix, target
        self._run = uuid.uuid4().hex[:12]
        self._was_empty, self._may_repeat, self._keeps_marks = False, True, True

    def next_run(self) -> Journal:
        return Journal(self.folder, self._prefix, self._target)

    def sparing(self, is_empty: bool, may_repeat: bool, keeps_marks: bool) -> Journal:
        """Return a copy for one run's tasks, which asks its storage for less.

        If it ``is_empty`` now, it lists nothing. Unless tasks ``may_repeat``, none
        looks for its own mark. Unless it ``keeps_marks``, sums are all that is saved.
        """
        spared = copy.copy(self)
        spared._was_empty, spared._keeps_marks = is_empty, keeps_marks
        spared._may_repeat = may_repeat
        return spared

    def has_work(self) -> bool:
        return any(name.startswith((DONE, "sum-")) for name in self._names())

    def mark(self, regions: Sequence[Region]) -> None:
        """Record that ``regions`` have been written, once they are on the disk.

        Call it on the host that wrote them, and for all regions of a task at once.
        """
        if regions and self._keeps_marks:
            if self._target is not None:
                self._target.flush(regions)
            file, contents = self._mark(regions)
            with explained(f"write to {self.folder}"):
                file.write(contents)

    def has_mark(self, regions: Sequence[Region]) -> bool:
        """Whether one call of ``mark`` has recorded just these regions."""
        if not (self._may_repeat and self._keeps_marks):
            return False
        file, contents = self._mark(regions)
        with explained(f"read {self.folder}"):
            return file.read() == contents

    def finished(self) -> list[Region]:
        return sorted({x for regions in self._marks(DONE).values() for x in regions})

    def forget_lost(self, kept: Callable[[Region], bool], prefix: str = DONE) -> bool:
        """Withdraw the marks whose values are gone, and tell if there were any."""
        marks = self._marks(prefix)
        lost = [name for name, regions in marks.items() if not all(map(kept, regions))]
        self.folder.remove_files(lost)
        if lost:  # Or a crash could bring them back, over values half written anew.
            self.folder.flush()
        return bool(lost)

    def save_partial(
        self,
        key: str,
        task: str,
        region: Region,
        boxes: Sequence[Region],
        values: np.ndarray,
    ) -> None:
        """Keep a task's running sum over ``boxes``, in place of its earlier one."""
        fields = {"region": region, "boxes": list(boxes), "dtype": values.dtype.str}
        with (
            explained(f"write to {self.folder}"),
            self._sum(key, task).create() as file,
        ):
            write_block(file, fields, values)

    def keys(self) -> set[str]:
        """Return the digests of the keys under which sums are saved."""
        return {x.split("-")[1] for x in self._names() if x.startswith("sum-")}

    def partials(self, key: str, others: Sequence[Partial] = ()) -> list[Partial]:
        """Choose disjoint sums among the saved ones and ``others``, largest first."""
        prefix = f"sum-{digest(key)}-"
        names = [name for name in self._names() if name.startswith(prefix)]
        saves = list(others)
        for name in names:
            try:
                source = BlockFile(self.folder / name)
            except (FileNotFoundError, ValueError):
                continue  # Dropped just now, or cut short by a crash of the host.
            boxes = tuple(map(_region, source.fields["boxes"]))
            saves.append(Partial(source.region, boxes, source))
        return _disjoint(saves)

    def drop_partials(self, key: str, tasks: Sequence[str]) -> None:
        """Remove the sums that a mark has made needless."""
        if self._keeps_marks:
            with explained(f"write to {self.folder}"):
                self.folder.remove_files([self._sum(key, x).name for x in tasks])

    def _names(self) -> list[str]:
        return [] if self._was_empty else self.folder.names()

    def _mark(self, regions: Sequence[Region]) -> tuple[Place, bytes]:
        text = json.dumps(list(regions), default=int)
        return self.folder / f"{self._prefix}{digest(text)}", text.encode()

    def _marks(self, prefix: str) -> dict[str, list[Region]]:
        marks = {}
        with explained(f"read {self.folder}"):
            names = [name for name in self._names() if name.startswith(prefix)]
            for name, data in self.folder.read_each(names).items():
                # A crash of the host can damage a file; its work is done again.
                with contextlib.suppress(ValueError, TypeError):
                    marks[name] = list(map(_region, json.loads(data)))
        return marks

    def _sum(self, key: str, task: str) -> Place:
        return self.folder / f"sum-{digest(key)}-{self._run}-{digest(task)}"


def write_block(file: BinaryIO, fields: dict[str, Any], values: np.ndarray) -> None:
    """Write the length of a JSON header, the header, and the values in C order."""
    header = json.dumps(fields, default=int).encode()
    file.write(len(header).to_bytes(8, "little") + header)
    count = BUFFER_BYTES // values.itemsize
    for part in batches(whole(values.shape), (1,) * values.ndim, count):
        piece = np.ascontiguousarray(values[slices(part)])
        file.write(piece.reshape(-1).view(np.uint8).data)


class BlockFile(RawSource):
    """The values that ``write_block`` wrote for one region."""

    fields: dict[str, Any]

    @property
    def region(self) -> Region:
        return _region(self.fields["region"])

    def locate(self, file: BinaryIO) -> Strides:
        size = self.size(file)
        file.seek(0)
        length = int.from_bytes(file.read(8), "little")
        try:
            fields = json.loads(file.read(length) if length < size else b"")
        except ValueError:
            raise BadFileError(f"{self} is truncated or damaged") from None
        if vars(self).setdefault("fields", fields) != fields:
            raise changed(str(self))
        return Strides.dense(8 + length, extent(self.region), np.dtype(fields["dtype"]))


def _region(pairs: Sequence[Sequence[int]]) -> Region:
    return tuple((start, stop) for start, stop in pairs)


def _disjoint(saves: list[Partial]) -> list[Partial]:
    saves = [save for save in saves if save.boxes]
    if not saves:
        return []
    rank = len(saves[0].boxes[0])
    taken = np.empty((sum(len(save.boxes) for save in saves), rank, 2), np.int64)
    chosen, count = [], 0
    for save in sorted(saves, key=lambda save: -sum(map(volume, save.boxes))):
        boxes = np.array(save.boxes, np.int64).reshape(len(save.boxes), rank, 2)
        starts, stops = taken[:count, :, 0], taken[:count, :, 1]
        meets = (((box[:, 0] < stops) & (starts < box[:, 1])).all(1) for box in boxes)
        if not any(meeting.any() for meeting in meets):
            chosen.append(save)
            taken[count : count + len(boxes)] = boxes
            count += len(boxes)
    return chosen

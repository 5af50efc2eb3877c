"""How the tasks that share a tile add up their totals, and where they run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dask.task_spec import List, Task, TaskRef

from contractile.partition import Stage
from contractile.recipe import Box
from contractile.resume.remaining_work import Earlier
from contractile.worker import tasks
from contractile.worker.tiles import Tile


class Seats:
    """Deals a stage's tiles out to the workers. Dask would give one worker as many
    tasks as it has threads, though a team's task needs them all."""

    def __init__(self, stage: Stage, workers: int) -> None:
        self._stage, self._at_once = stage, workers // stage.shares
        self._keys: list[Any] = []

    def take(self, key: Any) -> tuple[int, list[TaskRef]]:
        """The seat of the next tile's first task, and any tile that must end first,
        since a worker holds a share until the last band is written."""
        stage, number = self._stage, len(self._keys)
        self._keys.append(key)
        if not stage.band or number < self._at_once:
            return number * stage.shares, []
        before = TaskRef(self._keys[number - self._at_once])
        return number % self._at_once * stage.shares, [before]


def bands_of(tile: Tile, earlier: Earlier) -> list[Tile]:
    """Those that are left to write. A tile that is added at once is its own band."""
    bands = []
    for label, length in tile.stage.band.items():
        start, stop = tile.box[label]
        for at in range(start, stop, length):
            box = tile.box | {label: (at, min(at + length, stop))}
            if (left := earlier.left_of(box)) is not None:
                bands.append(replace(tile, box=box, left=left))
    return bands or [tile]


@dataclass(frozen=True)
class Adder:
    """Makes the tasks from a tile's shares to its ``key``, with keys under ``name``."""

    add: Callable[..., TaskRef]
    tile: Tile
    key: Any
    name: tuple[Any, ...]
    targets: List
    after: Callable[[Box], List]
    """The sources of the epilogues."""
    saved: Sequence[Box]
    """The shares whose checkpoints are dropped at the end."""

    def in_a_tree(self, parts: Sequence[TaskRef]) -> None:
        tile, level = self.tile, 0
        while len(parts) > 2:
            pairs = enumerate(zip(parts[::2], parts[1::2], strict=False))
            sums = [
                self.add((*self.name, level, n), tasks.add, tile, *x) for n, x in pairs
            ]
            parts, level = [*sums, *parts[2 * len(sums) :]], level + 1
        self._end(self.key, tile, self.saved, *parts)

    def in_bands(
        self, shares: Sequence[TaskRef], bands: Sequence[Tile]
    ) -> Iterator[tuple[Any, int]]:
        """Each band passes from share to share, and the bands are written in order.
        As many are under way as there are shares.

        Gives each task's key, with the number of the share beside which it must run.
        """
        count, ends = len(shares), list[TaskRef]()
        for n, band in enumerate(bands):
            names = [(*self.name, n, k) for k in range(count)]
            names[-1] = self.key if band is bands[-1] else names[-1]
            yield from zip(names, range(count), strict=True)
            part = tasks.band_of, self.tile, band.box
            total = self.add(names[0], *part, shares[0], *ends[-count : 1 - count])
            for name, share in zip(names[1:-1], shares[1:-1], strict=True):
                total = self.add(name, tasks.add, band, total, Task(None, *part, share))
            own = Task(None, *part, shares[-1], *ends[-1:])
            saved = self.saved if band is bands[-1] else ()
            ends.append(self._end(names[-1], band, saved, total, own))

    def _end(self, key: Any, tile: Tile, saved: Sequence[Box], *parts: Any) -> TaskRef:
        after = self.after(tile.box)
        return self.add(key, tasks.last_sum, tile, self.targets, after, saved, *parts)

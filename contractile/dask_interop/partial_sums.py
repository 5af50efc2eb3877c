"""How the tasks that share a tile add up their totals, and where they run."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from dask.task_spec import List, Task, TaskRef

from contractile.dask_interop.internals import NEVER_STOLEN
from contractile.partition import Stage
from contractile.partition.cost.grouped_sums import worker_of
from contractile.recipe import Box
from contractile.resume.remaining_work import Earlier
from contractile.worker import tasks
from contractile.worker.tiles import Tile


class Seats:
    """Assigns a stage's tasks to workers, each of which is a numbered seat.

    Dask would give one worker as many tasks as it has threads, though a team's task
    needs them all, and would part neighbours whose partial sums are added.
    """

    def __init__(self, stage: Stage, workers: int, tiles: int) -> None:
        self._workers, self._tasks = workers, tiles * stage.shares
        self._stage, self._at_once = stage, workers // stage.shares
        self._keys: list[Any] = []

    def take(self, key: Any) -> tuple[int, list[TaskRef]]:
        """Return the seat of the next tile's first task, and any tile that must end
        first, since a worker holds its partial until the last band is written."""
        stage, number = self._stage, len(self._keys)
        self._keys.append(key)
        if not stage.band or number < self._at_once:
            return number * stage.shares, []
        before = TaskRef(self._keys[number - self._at_once])
        return number % self._at_once * stage.shares, [before]

    def of(self, first: int, parts: Sequence[TaskRef]) -> dict[Any, int]:
        """Return the seats of a tile's tasks, if they have any, from the ``first``."""
        seats = {x.key: n for n, x in enumerate(parts, first)}
        if self._stage.grouped:
            return {
                x: worker_of(n, self._tasks, self._workers) for x, n in seats.items()
            }
        return seats if self._stage.seated else {}


def bands_of(tile: Tile, earlier: Earlier) -> list[Tile]:
    """Return the bands of a tile that are left to write.

    A band is the part of a tile that a ring or a reduce-scatter adds at once. In a
    tree, the tile is its only band.
    """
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
    """Makes the tasks that add a tile's partials.

    The last has the tile's ``key``, and the keys of the others begin with ``name``.
    """

    add: Callable[..., TaskRef]
    tile: Tile
    key: Any
    name: tuple[Any, ...]
    targets: List
    after: Callable[[Box], List]
    """The sources of the epilogues."""
    saved: Sequence[Box]
    """The partials whose checkpoints are dropped at the end."""

    def in_a_tree(self, parts: Sequence[TaskRef], seats: Mapping[Any, int]) -> None:
        """Add the partials in pairs, first those that have the same seat.

        A task takes up to the stage's ``fan_in`` of them.
        """
        numbers = iter(range(len(parts)))
        runs = [list(run) for _, run in groupby(parts, lambda x: seats.get(x.key))]
        if len(runs) > 1:
            parts = [self._added(run, 1, numbers)[0] for run in runs]
        last = self._added(parts, self.tile.stage.fan_in, numbers)
        self._end(self.key, self.tile, self.saved, *_halves(self.tile, last))

    def _added(
        self, parts: Sequence[TaskRef], left: int, numbers: Iterator[int]
    ) -> Sequence[TaskRef]:
        """Make tasks that add neighbours, until at most so many sums are ``left``."""

        def added(group: Sequence[TaskRef]) -> TaskRef:
            if len(group) == 1:
                return group[0]
            key = *self.name, next(numbers)
            return self.add(key, tasks.add, self.tile, *_halves(self.tile, group))

        width = self.tile.stage.fan_in
        while len(parts) > left:
            parts = [added(parts[n : n + width]) for n in range(0, len(parts), width)]
        return parts

    def in_a_ring(
        self, partials: Sequence[TaskRef], bands: Sequence[Tile]
    ) -> Iterator[tuple[Any, int]]:
        """Add the partials by a ring reduction, in which each band passes from partial
        to partial.

        The bands are written in order, and as many are under way as there are partials.

        Yields each task's key, with the number of the partial beside which it must run.
        """
        count, ends = len(partials), list[TaskRef]()
        for n, band in enumerate(bands):
            names = [(*self.name, n, k) for k in range(count)]
            names[-1] = self.key if band is bands[-1] else names[-1]
            yield from zip(names, range(count), strict=True)
            part = tasks.band_of, self.tile, band.box
            total = self.add(names[0], *part, partials[0], *ends[-count : 1 - count])
            for name, partial in zip(names[1:-1], partials[1:-1], strict=True):
                total = self.add(
                    name, tasks.add, band, total, Task(None, *part, partial)
                )
            own = Task(None, *part, partials[-1], *ends[-1:])
            saved = self.saved if band is bands[-1] else ()
            ends.append(self._end(names[-1], band, saved, total, own))

    def scattered(
        self, partials: Sequence[TaskRef], bands: Sequence[Tile]
    ) -> Iterator[tuple[Any, int]]:
        """Add the partials by a reduce-scatter, in which band ``n`` of them all goes to
        the worker of partial ``n``. Yields as ``in_a_ring`` does."""
        ends = []
        for owner, band in enumerate(bands):
            part, terms = (tasks.band_of, self.tile, band.box), list[Any]()
            # Small groups of this name stay beside their inputs, as pieces do.
            group = f"{NEVER_STOLEN}-{uuid.uuid4().hex}"
            for n, partial in enumerate(partials):
                if n == owner:
                    terms.append(Task(None, *part, partial))
                else:
                    terms.append(self.add((group, n), *part, partial))
                    yield terms[-1].key, n
            halves = _halves(band, terms)
            ends.append(self._end((*self.name, owner), band, (), *halves))
            yield ends[-1].key, owner
        self.add(self.key, tasks.drop_checkpoints, self.tile, self.saved, *ends)

    def _end(self, key: Any, tile: Tile, saved: Sequence[Box], *parts: Any) -> TaskRef:
        after = self.after(tile.box)
        return self.add(key, tasks.last_sum, tile, self.targets, after, saved, *parts)


def _halves(tile: Tile, parts: Sequence[Any]) -> Sequence[Any]:
    """Return two task arguments, which are sums of a tile's partials in pairs."""
    while len(parts) > 2:
        pairs = zip(parts[::2], parts[1::2], strict=False)
        sums = [Task(None, tasks.add, tile, *pair) for pair in pairs]
        parts = [*sums, *parts[2 * len(sums) :]]
    return parts

"""What a task is told: its tile, what earlier runs have left of it, and who watches."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from math import inf, prod
from typing import NamedTuple

import numpy as np

from contractile.contraction import Label, Region
from contractile.partition import Stage
from contractile.recipe import Box
from contractile.storage import Journal, Partial, Target, subtract
from contractile.storage.regions import volume
from contractile.worker.accumulators import spans_of


class Watch:
    """Connects a task to its driver. This base class, for an array's own graph under
    Dask, has no driver and does nothing."""

    interval: float = inf
    """Seconds between checkpoints."""
    spare_bytes: int = 0
    """The bytes of the budget that a task may use beyond its plan."""
    all_threads: int = 1
    """The threads of all workers that the plan counts on."""

    @property
    def idle_bytes(self) -> int:
        """The bytes of slice loops that the process may keep between tasks."""
        return 0

    def of_stage(self, number: int) -> Watch:
        """Return the watch for the tasks of one stage."""
        return self

    def running(
        self, threads: int, movable: bool = False
    ) -> AbstractContextManager[object]:
        """Wait until so many of the worker's threads are free, and hold them.

        Meanwhile the task's kernels are interrupted if the job is stopped. A task that
        is ``movable`` may leave for another worker instead of waiting long. If the job
        is measured, the task has a meter.
        """
        return nullcontext()

    def uploading(self, nbytes: int) -> None:
        """Say that the running task holds so many bytes, and now only waits for a
        store. If the budget has them to spare, another task gets its threads."""
        return

    def finishing(self) -> AbstractContextManager[object]:
        """Give this block a little longer to finish if the job is stopped."""
        return nullcontext()

    def await_room(self, hold: bool) -> None:
        """Wait until the driver has fetched enough of this worker's earlier tiles."""
        return

    def hold(self) -> None:
        """Count this task's value as a tile that waits for the driver to fetch it."""
        return

    def returned(self, nbytes: int) -> None:
        """Report bytes that go into arrays which the user gets."""
        return

    def stopping(self) -> bool:
        return False


class Checkpoints(NamedTuple):
    """Where a stage's tasks save their totals."""

    journal: Journal
    key: str
    """Equal for stages with the same accumulators and labels, under any tiling."""


class Left(NamedTuple):
    """What earlier runs have done of a tile."""

    parts: tuple[tuple[Region, ...], ...] | None = None
    """For each result, the regions that are left to write, without mirror images."""
    finished: tuple[Region, ...] = ()
    """Along the kept labels, where no result lacks anything."""
    partials: tuple[Partial, ...] = ()


@dataclass(frozen=True)
class Tile:
    stage: Stage
    box: Box
    """Its extent along the labels that are kept."""
    watch: Watch
    journals: tuple[Journal | None, ...]
    """For each result, where its finished regions are marked."""
    checkpoints: Checkpoints | None = None
    left: Left = Left()  # noqa: RUF009  (it is immutable)

    @property
    def parallel(self) -> Region:
        return spans_of(self.stage.stage_ir, self.stage.stage_ir.parallel, self.box)

    def region(self, result: int) -> Region:
        stage_ir = self.stage.stage_ir
        return spans_of(stage_ir, stage_ir.results[result].output, self.box)

    def parts(self, result: int) -> tuple[Region, ...]:
        parts = self.left.parts
        return (self.region(result),) if parts is None else parts[result]

    def marks(self, result: int) -> list[Region]:
        """Return the regions that the task marks as written in a result's journal."""
        parts, stage = self.parts(result), self.stage
        if not self.has_image:
            return list(parts)
        return [x for part in parts for x in (part, mirrored(stage, part))]

    @property
    def has_image(self) -> bool:
        return any(self.box[x] != self.box[y] for x, y in self.stage.stage_ir.mirror)

    @property
    def whole_box(self) -> Box:
        """Its extent along all labels, with the whole of those that are summed."""
        stage_ir = self.stage.stage_ir
        return self.box | {x: (0, stage_ir.size[x]) for x in stage_ir.summed}

    def done_before(self, box: Box) -> list[Region]:
        """Return what earlier runs have computed, along a box's sorted labels."""
        found = [part for saved in self.left.partials for part in saved.boxes]
        for region in self.left.finished:
            part = box | dict(zip(self.stage.stage_ir.parallel, region, strict=True))
            found.append(tuple(part[x] for x in sorted(box)))
        return found

    def point_share(self, labels: Iterable[Label]) -> float:
        """Return the share of the stage that each point along some labels stands for,
        with its mirror image."""
        return (1 + self.has_image) / prod(self.stage.stage_ir.size[x] for x in labels)

    def share_left(self) -> float:
        """Return the share of the stage's arithmetic that this tile has yet to do."""
        box = self.whole_box
        pieces = subtract(tuple(box[x] for x in sorted(box)), self.done_before(box))
        return self.point_share(box) * sum(map(volume, pieces))

    def is_written(self) -> bool:
        """Return whether all results are written. Dask reruns every task of a lost
        worker, even one that has written its tile."""
        return all(
            journal is not None
            and (not self.parts(n) or journal.has_mark(self.marks(n)))
            for n, journal in enumerate(self.journals)
        )


def mirrored(stage: Stage, region: Region) -> Region:
    """Return a region's mirror image. Only a stage of one result is symmetric."""
    if not stage.stage_ir.mirror:
        return region
    return tuple(region[axis] for axis in _mirror_axes(stage))


def mirror_block(stage: Stage, block: np.ndarray) -> np.ndarray:
    return block.transpose(_mirror_axes(stage))


def write_image(
    stage: Stage, target: Target, tile: Region, part: Region, values: np.ndarray
) -> None:
    """Write the mirror image of part of a tile, unless the tile is its own image."""
    if mirrored(stage, tile) != tile:
        target.write(mirrored(stage, part), mirror_block(stage, values))


def _mirror_axes(stage: Stage) -> list[int]:
    output, swap = stage.stage_ir.results[0].output, stage.stage_ir.swap
    return [output.index(swap[x]) if x in swap else n for n, x in enumerate(output)]

"""Saving a task's running totals, at intervals and when its job is stopped."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil, prod
from typing import Any

import numpy as np

from contractile.contraction import Region
from contractile.kernels.interrupts import StoppingError
from contractile.recipe import Box
from contractile.storage import subtract
from contractile.storage.places import Remote
from contractile.storage.regions import volume, whole
from contractile.worker import accumulators
from contractile.worker.panels import region_of
from contractile.worker.tiles import Tile

# Totals are copied before a panel if they are tiny, or if the copy takes under about
# 1% of the panel's time.
_TINY_BYTES = 2**16
_COPIED_BYTES_PER_SECOND = 2e7
# Where they are too large to copy, a panel is added in parts of this planned time.
# Each part of a sum costs one more pass over the totals, so shorter ones are slower.
_PART_SECONDS = 1.0
# A matrix product with sides of this length runs at full speed.
_LONG_SIDE = 512
# Finished totals go to remote storage only if that takes this share of the task's time.
_SENDING_SHARE = 0.1


def checkpoint_name(box: Box) -> str:
    """Return the name under which the task with this box saves its totals."""
    return str(sorted(box.items()))


class Checkpointer:
    """Saves a task's totals, with a record of the panels that they cover.

    An interrupt leaves a panel half added, and such totals must not be saved. Small
    totals are restored from a copy. With large ones, the panel is added in short parts,
    and a stop waits for the part under way. If that overruns the wait, the totals that
    it has touched are given up, back to their last checkpoint.
    """

    def __init__(
        self, tile: Tile, box: Box, pieces: list[Region], states: list[Any]
    ) -> None:
        """``pieces`` are the regions of ``box`` that earlier runs have left to do."""
        self._tile, self._box, self._pieces, self._states = tile, box, pieces, states
        self._began = self._saved = time.monotonic()
        self._panel_seconds = 0.0
        self._has_unsaved_panels = False
        self._saved_points = 0
        self._done: list[Region] = []

    def between_panels(self) -> None:
        """Save the totals if that is due, and raise StoppingError after a stop."""
        watch = self._tile.watch
        stopping = bool(self._done) and watch.stopping()
        if stopping or time.monotonic() - self._saved > watch.interval:
            self._save()
        if stopping:
            raise StoppingError

    def parts_of(self, panel: Box, first: bool) -> list[Box]:
        """Divide a panel into the parts between which the task can stop.

        The parts follow from the plan and not from the clock, so rounding repeats.
        """
        stage = self._tile.stage
        if first or self._tile.checkpoints is None:
            return [panel]
        seconds = self._planned_seconds(panel)
        fixed = stage.unbroken | set(stage.stage_ir.swap)
        lengths = {x: b - a for x, (a, b) in panel.items() if x not in fixed}
        if seconds <= _PART_SECONDS or not lengths or self._can_copy(panel, seconds):
            return [panel]
        count, kept = ceil(seconds / _PART_SECONDS), stage.stage_ir.parallel
        # Parts along a long kept label have totals of their own, and add no pass.
        long = [x for x in kept if lengths.get(x, 0) >= count * _LONG_SIDE]
        label = max(long or lengths, key=lengths.__getitem__)
        length = ceil(lengths[label] / count)
        for cut in stage.recipe.cuts:
            if cut.label == label and cut.length < length:
                length -= length % cut.length
        start, stop = panel[label]
        starts = range(start, stop, length)
        return [panel | {label: (at, min(at + length, stop))} for at in starts]

    @contextmanager
    def adding(self, panel: Box, first: bool) -> Iterator[None]:
        """Guard the earlier work while this block adds a panel, or a part of one.

        ``first`` says that nothing has been added yet to this part of the totals.
        """
        began = time.monotonic()
        if self._tile.checkpoints is None or not self._has_unsaved_panels:
            yield
        elif first or self._can_copy(panel, self._panel_seconds):
            with self._undone_if_interrupted(panel, first):
                yield
        else:
            with self._finished_or_given_up(panel):
                yield
        self._done.append(self._region(panel))
        self._panel_seconds = time.monotonic() - began
        self._has_unsaved_panels = True

    def _planned_seconds(self, panel: Box) -> float:
        stage = self._tile.stage
        at_once = max(1, self._tile.watch.all_threads // stage.threads)
        task_seconds = stage.seconds / ceil(stage.tasks / at_once)
        sides = ((b - a) / stage.tile[x] for x, (a, b) in panel.items())
        return task_seconds * prod(sides)

    def _can_copy(self, panel: Box, seconds: float) -> bool:
        """Return whether a panel of this duration can afford to copy its totals."""
        nbytes = sum(x.nbytes for state in self._totals_of(panel) for x in state)
        quick = seconds * _COPIED_BYTES_PER_SECOND
        return nbytes <= max(_TINY_BYTES, min(quick, self._tile.watch.spare_bytes / 2))

    @contextmanager
    def _undone_if_interrupted(self, panel: Box, first: bool) -> Iterator[None]:
        arrays = [] if first else [x for state in self._totals_of(panel) for x in state]
        before = [array.copy("K") for array in arrays]
        try:
            yield
        except StoppingError:
            if first:
                self._clear(panel)
            for array, values in zip(arrays, before, strict=True):
                np.copyto(array, values)
            self._save()
            raise

    @contextmanager
    def _finished_or_given_up(self, panel: Box) -> Iterator[None]:
        try:
            with self._tile.watch.finishing():
                yield
        except StoppingError:
            self._clear(panel)
            kept = {
                x: panel[x] for x in self._tile.stage.stage_ir.parallel if x in panel
            }
            lost = [self._region(self._box | kept)]
            self._done = [x for region in self._done for x in subtract(region, lost)]
            # A checkpoint replaces the last one, which may cover more.
            if sum(map(volume, self._done)) > self._saved_points:
                self._save()
            raise

    def _totals_of(self, panel: Box) -> list[Any]:
        tile = self._tile
        return accumulators.part_of(tile.stage.stage_ir, self._states, tile.box, panel)

    def _clear(self, panel: Box) -> None:
        stage_ir, states = self._tile.stage.stage_ir, self._totals_of(panel)
        accumulators.touch(stage_ir, states)
        accumulators.reset(stage_ir, states)

    def _region(self, box: Box) -> Region:
        return region_of(sorted(self._box), box)

    def end(self, alone: bool) -> None:
        """Save a slow task's finished totals, if only memory would hold them.

        That is so for a partial sum of a tile, and for a tile of an intermediate. A
        task that was cut finer for uneven workers counts as the one it was cut from.
        """
        tile = self._tile
        seconds = (time.monotonic() - self._began) * tile.stage.refinement
        if None in tile.journals:
            seconds = max(seconds, tile.stage.seconds)
        is_at_risk = None in tile.journals or not alone
        is_slow = seconds > tile.watch.interval / 30
        if is_at_risk and is_slow and self._is_worth_sending():
            self._save()

    def _is_worth_sending(self) -> bool:
        """Tell whether the totals would reach their journal far sooner than they could
        be computed again."""
        saves = self._tile.checkpoints
        if saves is None or not isinstance(saves.journal.folder, Remote):
            return True
        nbytes = sum(x.nbytes for state in self._states for x in state)
        sending = nbytes / self._tile.stage.link_rate
        return sending <= _SENDING_SHARE * (time.monotonic() - self._began)

    def _save(self) -> None:
        tile, done = self._tile, self._done
        if tile.checkpoints is not None and done:
            done[:] = [x for y in self._pieces for x in subtract(y, subtract(y, done))]
            values = accumulators.packed(tile.stage.stage_ir, self._states)
            region = tile.parallel + whole(values.shape[len(tile.parallel) :])
            journal, key = tile.checkpoints
            journal.save_partial(key, checkpoint_name(self._box), region, done, values)
            self._saved_points = sum(map(volume, done))
        self._saved, self._has_unsaved_panels = time.monotonic(), False

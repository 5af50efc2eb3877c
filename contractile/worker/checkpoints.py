"""Saving a task's running totals, at intervals and when its job is stopped."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from contractile.contraction import Region
from contractile.kernels import interrupts
from contractile.kernels.interrupts import StoppingError
from contractile.recipe import Box
from contractile.storage import subtract
from contractile.storage.regions import whole
from contractile.worker import accumulators
from contractile.worker.tiles import Tile

# Totals are copied before a panel if they are tiny, or if the copy takes under about
# 1% of the time that the previous panel took.
_TINY_BYTES = 2**16
_COPIED_BYTES_PER_SECOND = 2e7


def checkpoint_name(box: Box) -> str:
    """Return the name under which the task with this box saves its totals."""
    return str(sorted(box.items()))


class Checkpointer:
    """Saves a task's totals, with the panels that they cover."""

    def __init__(
        self, tile: Tile, box: Box, pieces: list[Region], states: list[Any]
    ) -> None:
        self._tile, self._box, self._pieces, self._states = tile, box, pieces, states
        self._began = self._saved = time.monotonic()
        self._panel_seconds = 0.0
        self._has_unsaved_panels = False
        self.done: list[Region] = []

    def between_panels(self) -> None:
        """Save the totals if that is due, and raise StoppingError after a stop."""
        watch = self._tile.watch
        stopping = bool(self.done) and watch.stopping()
        if stopping or time.monotonic() - self._saved > watch.interval:
            self._save()
        if stopping:
            raise StoppingError

    @contextmanager
    def adding(self, panel: Box, first: bool) -> Iterator[None]:
        """Guard the earlier panels' work while this block adds a panel to the totals.

        An interrupt leaves a panel half added, so it is undone before the totals are
        saved. That takes a copy of the panel's part of them, unless it is the ``first``
        to add to that part. If the copy costs too much, the panel is finished instead.
        """
        began = time.monotonic()
        if self._tile.checkpoints is None or not self._has_unsaved_panels:
            yield
        else:
            with self._undone_if_interrupted(panel, first):
                yield
        self._panel_seconds = time.monotonic() - began
        self._has_unsaved_panels = True

    @contextmanager
    def _undone_if_interrupted(self, panel: Box, first: bool) -> Iterator[None]:
        tile, stage_ir = self._tile, self._tile.stage.stage_ir
        states = accumulators.part_of(stage_ir, self._states, tile.box, panel)
        arrays = [] if first else [array for state in states for array in state]
        quick = self._panel_seconds * _COPIED_BYTES_PER_SECOND
        affordable = max(_TINY_BYTES, min(quick, tile.watch.spare_bytes / 2))
        if sum(array.nbytes for array in arrays) > affordable:
            with interrupts.current().deferred():
                yield
            return
        before = [array.copy("K") for array in arrays]
        try:
            yield
        except StoppingError:
            if first:
                accumulators.touch(stage_ir, states)
                accumulators.reset(stage_ir, states)
            for array, values in zip(arrays, before, strict=True):
                np.copyto(array, values)
            self._save()
            raise

    def end(self, alone: bool) -> None:
        """Save a slow task's finished totals, if only memory would hold them.

        That is so for a share of a tile, and for a tile of an intermediate.
        """
        tile, seconds = self._tile, time.monotonic() - self._began
        if None in tile.journals:
            seconds = max(seconds, tile.stage.seconds)
        if (None in tile.journals or not alone) and seconds > tile.watch.interval / 30:
            self._save()

    def _save(self) -> None:
        tile, done = self._tile, self.done
        if tile.checkpoints is not None and done:
            done[:] = [x for y in self._pieces for x in subtract(y, subtract(y, done))]
            values = accumulators.packed(tile.stage.stage_ir, self._states)
            region = tile.kept + whole(values.shape[len(tile.kept) :])
            journal, key = tile.checkpoints
            journal.save_partial(key, checkpoint_name(self._box), region, done, values)
        self._saved, self._has_unsaved_panels = time.monotonic(), False

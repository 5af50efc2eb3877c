"""The threads of one task. Several share its panels, which are then read only once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from functools import partial
from itertools import pairwise, product
from typing import Any

import numpy as np

from contractile.kernels import SliceLoop, TileState, Workspace, interrupts
from contractile.partition import Stage
from contractile.recipe import Box
from contractile.scheduler_config import single_threaded_blas
from contractile.scheduler_config.pools import borrowed_pool
from contractile.storage.strided import read_runs_with
from contractile.worker import accumulators
from contractile.worker.idle_loops import borrowed_loop
from contractile.worker.panels import Panels

Calls = Sequence[Callable[[], None]]


class Team:
    """The threads of one task, with a slice loop each and the panels that they share.

    ``together`` runs one call on each of the threads, and waits for them all.
    """

    def __init__(
        self,
        stage: Stage,
        panels: Panels,
        loops: Sequence[SliceLoop],
        together: Callable[[Calls], None],
    ) -> None:
        self._stage, self._together = stage, together
        self.panels, self._loops = panels, loops

    def run(self, panel: Box, out: Sequence[TileState], add: bool) -> None:
        """Run the kernels on the panel that has been read, or on a part of it.

        The threads divide it. If they do so along summed labels, all but the first
        work on totals of their own, which are then added to ``out``.
        """
        stage_ir, counts = self._stage.stage_ir, self._stage.team_parts
        spans = product(*(_divided(panel[x], count) for x, count in counts.items()))
        parts = [panel | dict(zip(counts, each, strict=True)) for each in spans]
        totals, own = [(out, add)] * len(parts), []
        if len(parts) > 1 and counts.keys().isdisjoint(stage_ir.parallel):
            states = [x.state for x in out]
            own = [accumulators.blank_like(stage_ir, states) for _ in parts[1:]]
            origins = [x.origin for x in out]
            totals[1:] = [(list(map(TileState, x, origins)), True) for x in own]
        fetch = self.panels.fetch
        self._together(
            [
                partial(loop.run, partial(fetch, loop.workspace), part, to, add=adds)
                for loop, part, (to, adds) in zip(
                    self._loops, parts, totals, strict=False
                )
            ]
        )
        for partial_states in own:
            accumulators.add_into(stage_ir, states, partial_states)
        self.panels.check()


@contextmanager
def team_for(stage: Stage, sources: Sequence[Any], idle_bytes: int) -> Iterator[Team]:
    """Give a task's team. Slice loops of ``idle_bytes`` may outlast their tasks."""
    if (read_runs := stage.backend.run_reader()) is not None:
        read_runs_with(read_runs)
    if stage.threads == 1:
        panels = Panels(stage.recipe, sources)
        with (
            panels.streaming() as streams,
            borrowed_loop(stage.recipe, streams, idle_bytes) as loop,
            panels.reading_ahead(stage.reads_ahead),
        ):
            yield Team(stage, panels, [loop], lambda calls: calls[0]())
        return
    interrupt = interrupts.current()
    with borrowed_pool(stage.threads) as pool:

        def together(calls: Calls) -> None:
            futures = [pool.submit(_as_in_a_task, [call], interrupt) for call in calls]
            wait(futures)
            for future in futures:
                future.result()

        panels = Panels(stage.recipe, sources, stage.threads, together)
        loops = [SliceLoop(stage.recipe, Workspace()) for _ in range(stage.threads)]
        with panels.reading_ahead(stage.reads_ahead):
            yield Team(stage, panels, loops, together)


def _as_in_a_task(
    held: list[Callable[[], None]], interrupt: interrupts.Interrupt
) -> None:
    """Take a call out of a list, and run it as a task would.

    A pool's thread still has its arguments when it answers, and would keep the task's
    buffers past the start of the next task.
    """
    with interrupt.heeded(), single_threaded_blas(), np.errstate(all="ignore"):
        held.pop()()


def _divided(span: tuple[int, int], count: int) -> list[tuple[int, int]]:
    start, stop = span
    marks = (start + (stop - start) * n // count for n in range(count + 1))
    return [(a, b) for a, b in pairwise(marks) if a < b]

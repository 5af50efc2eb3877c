"""The destination of results that are returned as NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from contractile.dask_interop.builder import Outlet
from contractile.driver import selection_results
from contractile.driver.job import Job
from contractile.driver.out_arrays import is_apart, is_dense
from contractile.driver.tiled import run_tiles
from contractile.driver.tiled_plans import TiledPlan
from contractile.ir import Node, Select
from contractile.partition import Sink, amount
from contractile.scheduler_config import available_memory
from contractile.scheduler_config.machine import memory_limit
from contractile.storage import Scratch
from contractile.storage.input_changes import unchanged
from contractile.worker.arrays import ArrayTarget

# Asking the system how much memory is left takes a millisecond, so it is not done for
# results under this share of all that the process may have.
_SURELY_FITS = 1 / 128


class TooLargeError(ValueError, MemoryError):
    """Something that must be whole in memory does not fit."""


class InMemory:
    """Gives each result a new array, or its entry of ``outs`` if tasks can write there.

    The caller copies any other result into its entry.
    """

    takes_arrays = True
    offers_scratch = False

    def __init__(self, outs: Sequence[Any] = ()) -> None:
        self._outs = outs

    def sinks(self, job: Job) -> list[Sink]:
        if job.resources.distributed:
            return [Sink("driver")] * len(job.goals)
        # Kernels cannot work in an array with gaps, so its tiles are copied in.
        copied = [n for n, out in self._direct_outs(job).items() if not is_dense(out)]
        kinds = range(len(job.goals))
        return [Sink("stored" if n in copied else "memory") for n in kinds]

    def fill(
        self, job: Job, plan: TiledPlan, progress: bool | None
    ) -> list[np.ndarray]:
        given = self._direct_outs(job)
        _require_room(job, [x for n, x in enumerate(job.goals) if n not in given])
        job.check_sources(stores=False)
        scratch = Scratch.new(job.scratch_folder)
        targets: list[Any] = []
        for number, goal in enumerate(job.goals):
            if not goal.has_known_shape:
                nodes, budget = job.selections(number), job.resources.memory
                targets.append(selection_results.overflow(scratch, nodes, budget))
            elif number in given:
                targets.append(ArrayTarget(np.asarray(given[number])))
            else:
                targets.append(ArrayTarget(np.empty(goal.shape, goal.dtype)))
        try:
            with unchanged(job.sources, job.read_by_dask):
                outlets = list(map(Outlet, targets))
                found = run_tiles(job, plan, outlets, scratch, progress)
            arrays = []
            for node, number in zip(job.results, job.numbers, strict=True):
                target = targets[number]
                if isinstance(node, Select):
                    shape = selection_results.shape_of(node, found.get(number))
                    target = ArrayTarget(np.empty(shape, node.dtype))
                    selection_results.write_selection(node, found.get(number), target)
                arrays.append(given.get(number, target.array))
        finally:
            scratch.remove()
        return arrays

    def _direct_outs(self, job: Job) -> dict[int, Any]:
        """Return the arrays that tasks may write into, by the number of their goal."""
        return {
            number: out
            for number, out in zip(job.numbers, self._outs, strict=False)
            if out is not None
            and job.goals[number].has_known_shape
            and is_apart(out, (x.origin for x in job.given))
        }


def _require_room(job: Job, goals: Sequence[Node]) -> None:
    nbytes = sum(x.nbytes for x in goals if x.has_known_shape)
    if nbytes > _SURELY_FITS * memory_limit() and nbytes > (left := available_memory()):
        raise TooLargeError(
            f"{job.caller}: the result takes {amount(nbytes, 'B')}, but this machine "
            f"has {amount(left, 'B')} of memory left: write it to a file with "
            "contractile.store"
        )

"""Computing arrays now, into memory or into scratch storage that lasts as they do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from contractile.dask_interop import Lazy
from contractile.dask_interop.builder import Outlet
from contractile.dask_interop.program import scratch_sink
from contractile.driver import held_memory
from contractile.driver.executable import Executable
from contractile.driver.history import note_computed
from contractile.driver.in_memory import InMemory
from contractile.driver.job import Job
from contractile.driver.lasting_scratch import lasting_array
from contractile.driver.searches import with_selections_found
from contractile.driver.tiled import run_tiles
from contractile.driver.tiled_plans import TiledPlan
from contractile.ir import Load, Node
from contractile.partition import Sink
from contractile.scheduler_config import find_resources
from contractile.storage import Scratch
from contractile.storage.input_changes import unchanged
from contractile.storage.scratch_folders import chosen_scratch
from contractile.worker.arrays import ArrayTarget


def can_persist() -> bool:
    """Tell whether every worker can be expected to see the scratch storage."""
    return bool(chosen_scratch()) or find_resources().hosts == 1


def persisted(
    caller: str,
    lazies: Sequence[Lazy],
    memory: int | str | None,
    progress: bool | None = None,
) -> list[Node]:
    """Compute arrays in one job, and return a load of each.

    The smallest go to memory, for as long as the budget has room.
    """
    job = Job(caller, lazies, memory)
    note_computed(caller, job.nodes)
    if all(x.has_known_shape for x in job.results):
        return _persisted(job, progress)
    scratch = Scratch.new(job.scratch_folder)
    try:
        found = with_selections_found(job, scratch, progress)
        return _persisted(Job(caller, found, job.budget), progress)
    finally:
        scratch.remove()


def _persisted(job: Job, progress: bool | None) -> list[Node]:
    room, spilled = held_memory.room(job.budget), set[int]()
    for number, goal in sorted(enumerate(job.goals), key=lambda x: x[1].nbytes):
        room -= goal.nbytes
        if room < 0 and goal.size:
            spilled.add(number)
    held = sum(x.nbytes for n, x in enumerate(job.goals) if n not in spilled)
    job.set_aside("persisted arrays", held)
    destination = _Persisted(spilled)
    arrays = Executable(job).run((), destination, progress)
    return destination.loads or [
        # An eager job may return a view, whose base would live on uncounted.
        held_memory.hold(np.require(x, requirements=["C", "OWNDATA"]))
        for x in arrays
    ]


@dataclass(frozen=True)
class _Persisted:
    """The destination of goals that stay in memory, unless they are ``spilled``."""

    spilled: set[int]
    loads: list[Node] = field(default_factory=list)
    """The load of each goal, once a tiled job has run."""
    offers_scratch = False

    @property
    def takes_arrays(self) -> bool:
        return not self.spilled

    def sinks(self, job: Job) -> list[Sink]:
        sinks = InMemory().sinks(job)
        for n in self.spilled:
            goal = job.goals[n]
            sinks[n] = scratch_sink(job.scratch_form, goal.shape, goal.dtype)
        return sinks

    def fill(
        self, job: Job, plan: TiledPlan, progress: bool | None
    ) -> list[np.ndarray]:
        job.check_sources()
        outlets = [
            _in_scratch(goal, job)
            if number in self.spilled
            else Outlet(ArrayTarget(np.empty(goal.shape, goal.dtype)))
            for number, goal in enumerate(job.goals)
        ]
        scratch = Scratch.new(job.scratch_folder)
        try:
            with unchanged(job.sources, job.read_by_dask):
                run_tiles(job, plan, outlets, scratch, progress)
        finally:
            scratch.remove()
        self.loads.extend(
            Load(goal.shape, goal.dtype, (), outlet.source)
            if outlet.source
            else held_memory.hold(outlet.target.array)
            for goal, outlet in zip(job.goals, outlets, strict=True)
        )
        return []


def _in_scratch(goal: Node, job: Job) -> Outlet:
    folder = job.scratch_folder
    target, source = lasting_array(folder, goal.shape, goal.dtype, job.several_hosts)
    return Outlet(target, source=source)

"""Running a job's selections first, for a destination that needs their lengths."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from contractile.dask_interop import Lazy
from contractile.dask_interop.builder import Outlet
from contractile.dask_interop.inputs import from_node
from contractile.driver import selection_results
from contractile.driver.executable import Executable
from contractile.driver.in_memory import InMemory
from contractile.driver.job import Job
from contractile.driver.tiled import run_tiles
from contractile.driver.tiled_plans import TiledPlan
from contractile.ir import Select, build
from contractile.partition import Sink
from contractile.storage import Scratch
from contractile.worker.arrays import ArrayTarget
from contractile.worker.selections import Found


def with_selections_found(
    job: Job, scratch: Scratch, offers_scratch: bool, progress: bool | None
) -> list[Lazy]:
    """Return the job's arrays, with each selection replaced by a load of its values.

    Those that outgrow the budget lie in ``scratch``.
    """
    chosen = [n for n, x in enumerate(job.results) if not x.has_known_shape]
    search = Job(job.caller, [job.lazies[n] for n in chosen], job.budget)
    lazies, searched = list(job.lazies), _Searched(scratch, offers_scratch)
    Executable(search).run((), searched, progress)
    for n, node, goal in zip(chosen, search.results, search.numbers, strict=True):
        assert isinstance(node, Select)
        values = searched.found.get(goal)
        shape = selection_results.shape_of(node, values)
        origin: Any
        if values is not None and values.spilled:
            room, origin, _ = scratch.array(f"selection {n}", shape, node.dtype, False)
        else:
            room = ArrayTarget(origin := np.empty(shape, node.dtype))
        selection_results.write_selection(node, values, room)
        lazies[n] = from_node(build.load(origin))
    return lazies


@dataclass(frozen=True)
class _Searched:
    """The destination of selections, which spill to scratch storage if they must."""

    scratch: Scratch
    offers_scratch: bool
    found: dict[int, Found] = field(default_factory=dict)
    """What has been found for each goal."""
    takes_arrays = False

    def sinks(self, job: Job) -> list[Sink]:
        return InMemory().sinks(job)

    def fill(
        self, job: Job, plan: TiledPlan, progress: bool | None
    ) -> list[np.ndarray]:
        job.check_sources()
        overflow = Outlet(selection_results.overflow(self.scratch, (), None))
        outlets = [overflow] * len(job.goals)
        self.found.update(run_tiles(job, plan, outlets, self.scratch, progress))
        return []

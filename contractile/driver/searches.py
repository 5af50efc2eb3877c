"""Running a job's selections first, for a destination that needs their lengths."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from contractile.dask_interop import Lazy
from contractile.dask_interop.builder import Outlet
from contractile.dask_interop.inputs import from_node
from contractile.driver import selection_results
from contractile.driver.executable import Executable
from contractile.driver.in_memory import InMemory
from contractile.driver.job import Job
from contractile.driver.lasting_scratch import remove_with
from contractile.driver.tiled import run_tiles
from contractile.driver.tiled_plans import TiledPlan
from contractile.ir import Load, Select, build
from contractile.partition import Sink
from contractile.storage import Scratch, Source
from contractile.storage.regions import batches, whole
from contractile.worker.arrays import ArrayTarget, read_block
from contractile.worker.selections import Found

_CELLS_HASHED_AT_ONCE = 4


def with_selections_found(
    job: Job, scratch: Scratch, progress: bool | None, most_held: int | None = None
) -> list[Lazy]:
    """Return the job's arrays, with each selection replaced by a load of its values.

    Those that outgrow the budget lie in ``scratch``. If ``most_held`` is given, just
    those of more bytes do.
    """
    chosen = [n for n, x in enumerate(job.results) if not x.has_known_shape]
    search = Job(job.caller, [job.lazies[n] for n in chosen], job.budget)
    search.default_scratch = job.default_scratch
    lazies, searched = list(job.lazies), _Searched(scratch, bool(job.default_scratch))
    Executable(search).run((), searched, progress)
    for n, node, goal in zip(chosen, search.results, search.numbers, strict=True):
        assert isinstance(node, Select)
        values = searched.found.get(goal)
        shape = selection_results.shape_of(node, values)
        origin: Any
        is_large = values is not None and bool(values.spilled)
        if most_held is not None:
            is_large = prod(shape) * node.dtype.itemsize > most_held
        if is_large:
            room, origin, _ = scratch.array(f"selection {n}", shape, node.dtype, False)
        else:
            room = ArrayTarget(origin := np.empty(shape, node.dtype))
        selection_results.write_selection(node, values, room)
        lazies[n] = from_node(build.load(origin))
    return lazies


def lasting_selection(
    selection: Any, most_held: int, memory: int | None
) -> np.ndarray | Source:
    """Run a search now. If its values take more than ``most_held`` bytes, return a
    source that holds them in scratch storage for as long as it lives."""
    job = Job("compute", [selection], memory)
    scratch = Scratch.new(job.scratch_folder)
    try:
        (lazy,) = with_selections_found(job, scratch, None, most_held)
        assert isinstance(lazy.node, Load)
        if isinstance(values := lazy.node.origin, Source):
            values.values_digest = _digest(values)
    except BaseException:
        scratch.remove()
        raise
    if isinstance(values, Source):
        remove_with(scratch, values)
    else:
        scratch.remove()
    return values


def _digest(source: Source) -> str:
    hashed = hashlib.sha256()
    for region in batches(whole(source.shape), source.chunks, _CELLS_HASHED_AT_ONCE):
        hashed.update(read_block(source, region).tobytes())
    return f"the selection {hashed.hexdigest()}"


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

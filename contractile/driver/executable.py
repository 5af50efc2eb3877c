"""The one object behind ``compute``, ``store``, ``expression`` and ``explain``."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from contractile.dask_interop.checksums import checksums_of, verify
from contractile.dask_interop.program import machine_of
from contractile.driver.eager import EagerProgram, eager_program
from contractile.driver.in_memory import InMemory
from contractile.driver.job import Job
from contractile.driver.monitor import Monitor
from contractile.driver.reports import current_report
from contractile.driver.tiled_plans import TiledPlan, plan_tiles
from contractile.driver.watching import JobWatch, new_job_name
from contractile.ir import Parameter
from contractile.partition import Pipeline, Plan, Sink, current_options
from contractile.partition.plan_cache import REPEATED, Recent
from contractile.worker import meters


class Destination(Protocol):
    """Where a job's results go."""

    @property
    def takes_arrays(self) -> bool:
        """Whether the results may simply be returned as new arrays."""

    @property
    def offers_scratch(self) -> bool:
        """Whether scratch storage that all workers see can lie beside an output."""

    def sinks(self, job: Job) -> list[Sink]:
        """Return what the planner must know of the place of each of the job's goals."""

    def fill(
        self, job: Job, plan: TiledPlan, progress: bool | None
    ) -> list[np.ndarray]:
        """Make room for the results, run the plan, and return any that are arrays."""


NEW_ARRAYS = InMemory()


class Executable:
    """A job, and the choice of how it runs. Threads can share it.

    A small job on NumPy arrays is eager: it runs as calls on whole arrays in the
    caller's thread. Any other is cut into tiles, whose tasks run on threads or on a
    cluster. ``explain`` and ``run`` make that choice in the same way, and take their
    plan from the same ``cache``.

    With ``threaded_blas``, eager calls may use BLAS's own threads, and larger products
    are then eager. That suits calls in a tight loop, where those threads stay awake.
    """

    def __init__(
        self, job: Job, cache: Recent = REPEATED, threaded_blas: bool = False
    ) -> None:
        self._job, self._cache = job, cache
        self._threads = job.resources.threads if threaded_blas else 1
        self._eager = self._eager_program(threaded_blas)
        self._checksums = checksums_of(job.given)
        loads = job.signature.loads
        scalars = job.signature.scalars
        self._values = [*(load.origin for load in loads), *scalars]
        self._places = [
            (place, load.number)
            for place, load in enumerate(loads)
            if isinstance(load, Parameter)
        ]
        """Where each of the job's parameters goes among those values."""

    def explain(self, destination: Destination = NEW_ARRAYS) -> Plan:
        """Describe what ``run`` would do. Parameters are taken to be in C order."""
        job, eager = self._job, self._eager
        if eager is None or not destination.takes_arrays:
            plan = self.tiled_plan(destination)
            notes = job.notes(plan.shipping.uncounted)
            if plan.pipeline.machine.threads < (threads := job.resources.threads):
                notes.append(f"the budget is too small for all {threads} threads")
            described = plan.pipeline.explain(job.files(), notes)
            sending = plan.shipping.seconds(plan.pipeline.machine.link_rate)
            return replace(described, seconds=described.seconds + sending)
        notes = [eager.description, *job.notes(())]
        without_stages = self._without_stages(eager).explain((), notes)
        return replace(without_stages, flops=eager.flops, seconds=eager.seconds)

    def run(
        self,
        parameters: Sequence[np.ndarray] = (),
        destination: Destination = NEW_ARRAYS,
        progress: bool | None = False,
    ) -> list[np.ndarray]:
        """Run the job, with ``parameters[n]`` as the values of its parameter ``n``."""
        if (report := current_report()) is not None:
            report.admit(self._job.sources + self._job.read_by_dask, self._job.files())
        if self._eager is None or not destination.takes_arrays:
            job = self._job.bound(parameters) if parameters else self._job
            plan = self._tiled_plan(job, destination)
            job.warn(plan.pipeline.peak_memory)
            return destination.fill(job, plan, progress)
        if self._checksums:
            verify(*self._checksums)
        values = self._values.copy()
        for place, number in self._places:
            values[place] = parameters[number]
        if progress or report is not None:
            return self._measured(self._eager, values, bool(progress))
        return self._eager(values, self._threads)

    def tiled_plan(self, destination: Destination = NEW_ARRAYS) -> TiledPlan:
        """Return the plan by which the job runs unless it is eager."""
        return self._tiled_plan(self._job, destination)

    def _tiled_plan(self, job: Job, destination: Destination) -> TiledPlan:
        sinks = destination.sinks(job)
        return plan_tiles(job, sinks, destination.offers_scratch, self._cache)

    def _eager_program(self, threaded_blas: bool) -> EagerProgram | None:
        job, signature = self._job, self._job.signature
        if (
            signature.holds_data
            or job.resources.distributed
            or not current_options().eager
        ):
            return None
        for load in signature.loads:
            if type(load.origin) is not np.ndarray and not isinstance(load, Parameter):
                return None
        program = self._cache.get(
            (signature.key, threaded_blas),
            lambda: eager_program(job.roots, signature, threaded_blas),
        )
        return program if program and program.memory <= job.resources.memory else None

    def _without_stages(self, eager: EagerProgram) -> Pipeline:
        machine = replace(machine_of(self._job.resources), threads=self._threads)
        return Pipeline((), (), machine, eager.memory)

    def _measured(
        self, eager: EagerProgram, values: list[object], progress: bool
    ) -> list[np.ndarray]:
        """Run an eager job as one measured task, for its summary or a report."""
        watch = JobWatch(new_job_name(), measuring=True, reporting=True)
        given = self._without_stages(eager), (), progress, eager
        with Monitor(lambda: {"": watch.status()}, *given), watch.running(1):
            meter = meters.CURRENT.get()
            meter.begin(1.0)
            results = eager(values, self._threads)
            watch.returned(sum(x.nbytes for x in results))
            meter.computed()
        return results

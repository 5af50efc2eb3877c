"""Planning a job's tiles for the resources at hand, or reusing an earlier plan."""

from __future__ import annotations

import os
import shutil
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from contractile.dask_interop.program import layout_of, machine_of, scratch_sink
from contractile.driver.job import Job
from contractile.driver.shipping import Shipping
from contractile.ir import Node
from contractile.ir.signatures import Signature
from contractile.partition import (
    Driver,
    Layout,
    Pipeline,
    Request,
    Sink,
    plan_for_budget,
)
from contractile.partition.plan_cache import Recent, Template, Timing, cache_for
from contractile.storage.places import Local, Place
from contractile.storage.scratch_folders import chosen_scratch

_ROOM_ON_A_STORE = 2**60


class TiledPlan(NamedTuple):
    """A pipeline, with the placement of the operands that it was planned for."""

    pipeline: Pipeline
    layouts: dict[Node, Layout]
    shipping: Shipping
    shares_scratch: bool
    """Whether all workers can be expected to see the scratch storage."""
    timing: Timing


def plan_tiles(
    job: Job,
    sinks: Sequence[Sink],
    offers_scratch: bool,
    cache: Recent | None = None,
    **earlier: Any,
) -> TiledPlan:
    """Plan a job that has a sink for each goal.

    ``earlier`` gives the fields of a ``Request`` that say what earlier runs have left.
    Such a plan suits no other job, so it takes no ``cache``.
    """
    planning = _Planning(job, tuple(sinks), offers_scratch, earlier)
    signature = job.signature
    if cache is None:
        pipeline, timing = planning.pipeline(job.roots), Timing()
    else:

        def template() -> Template:
            roots = signature.with_scalar_parameters(job.roots)
            return Template(planning.pipeline(roots), signature)

        found = cache_for(signature, cache).get(planning.key(signature), template)
        pipeline, timing = found.bound(signature), found.timing
    shipping, layouts = planning.placement(job.resources.memory, pipeline.frugal)
    shipping.put_in_tasks(pipeline)
    return TiledPlan(pipeline, layouts, shipping, planning.shares_scratch, timing)


class _Planning:
    def __init__(
        self,
        job: Job,
        sinks: tuple[Sink, ...],
        offers_scratch: bool,
        earlier: dict[str, Any],
    ) -> None:
        self._job, self._sinks, self._earlier = job, sinks, earlier
        self._machine = machine_of(job.resources)
        self._here = {load: layout_of(load) for load in job.loads}
        self.shares_scratch = (
            offers_scratch or not job.several_hosts or bool(chosen_scratch())
        )
        self._scratch_form, self._copy_room = job.scratch_form, 0
        if self.shares_scratch and any(x.concurrent for x in self._here.values()):
            self._copy_room = _room_for_copies(job.scratch_folder)

    def placement(
        self, budget: int, frugal: bool
    ) -> tuple[Shipping, dict[Node, Layout]]:
        """Decide how operands reach the workers, and return where each then lies."""
        resources = replace(self._job.resources, memory=budget)
        shipping = Shipping(
            self._here, resources, frugal, self.shares_scratch, self._scratch_form
        )
        return shipping, dict([*self._here.items(), *shipping.layouts.items()])

    def pipeline(self, roots: Sequence[Node]) -> Pipeline:
        scratch = partial(scratch_sink, self._scratch_form)

        def placed(budget: int, frugal: bool) -> tuple[Request, Driver]:
            shipping, layouts = self.placement(budget, frugal)
            request = Request(tuple(roots), self._sinks, layouts, **self._earlier)
            driver = Driver(
                scratch, shipping.resident, self.shares_scratch, frugal, self._copy_room
            )
            return request, driver

        try:
            return plan_for_budget(placed, self._machine)
        except ValueError as error:
            said = "; ".join([str(error), *self._job.notes_on_budget()])
            raise ValueError(f"{self._job.caller}: {said}") from None

    def key(self, signature: Signature) -> Hashable:
        """Return all that the planner is told, but for the data."""
        placements = []
        for frugal in (False, True) if self._machine.distributed else (False,):
            shipping, layouts = self.placement(self._machine.memory, frugal)
            placements.append((shipping.resident, *map(layouts.get, signature.loads)))
        scratch = self.shares_scratch, self._scratch_form, self._copy_room
        return signature.key, *placements, self._sinks, self._machine, scratch


def _room_for_copies(scratch: Place) -> int:
    """Return a quarter to a half of the free space, as a figure that seldom changes."""
    if not isinstance(scratch, Local):
        return _ROOM_ON_A_STORE
    folder = scratch.path
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    return 1 << max(0, shutil.disk_usage(folder).free.bit_length() - 2)

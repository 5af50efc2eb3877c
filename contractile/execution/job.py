"""The arrays that one call of the driver is asked for, planned together."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import dask

from contractile.execution.shipping import Shipping
from contractile.execution.workers import require_visible
from contractile.graph import as_operand
from contractile.graph.arrays import ArraySource
from contractile.graph.builder import Destination, Handle, direct_handle
from contractile.graph.operands import Blocks, Job, Operand, Readable, Result
from contractile.graph.program import (
    Program,
    copying,
    in_order,
    machine_of,
    scratch_sink,
)
from contractile.graph.windows import windowed
from contractile.partition import Driver, Plan, Request, Sink, plan_for_budget
from contractile.scheduler_config import active_client, find_resources
from contractile.storage import Scratch, Source
from contractile.storage.numpy_files import memmap_beneath
from contractile.storage.pinning import pinned


class Outputs:
    """Each output is a job of its own, which no other job reads."""

    shipping: Shipping
    """Set by ``plan``."""

    def __init__(
        self, caller: str, values: Sequence[Any], memory: int | str | None
    ) -> None:
        operands = [as_operand(x, f"{caller}: array {n}") for n, x in enumerate(values)]
        jobs = [
            x.job if isinstance(x, Result) else copying(windowed(x)) for x in operands
        ]
        read = {
            x.job
            for job in in_order(jobs)
            for x in job.leaves()
            if isinstance(x, Result)
        }
        self.jobs = [
            copying(operand) if job in read or jobs.count(job) > 1 else job
            for job, operand in zip(jobs, operands, strict=True)
        ]
        self.program = Program(in_order(self.jobs))
        self.leaves = list(
            dict.fromkeys(x for job in self.program.jobs for x in job.leaves())
        )
        if memory is None:
            memory = min(
                (x.memory for x in self.program.jobs if x.memory), default=None
            )
        try:
            self.resources = find_resources(memory)
        except ValueError as error:
            raise ValueError(f"{caller}: {error}") from None
        self.client = active_client() if self.resources.distributed else None
        self.several_hosts = self.resources.hosts > 1
        for leaf in self.leaves if self.client is None else ():
            if isinstance(leaf, Blocks) and leaf.held:
                raise ValueError(
                    f"{caller}: the operand {leaf.name} is persisted on a cluster "
                    "whose client is closed or is not Dask's current scheduler"
                )
        self.pinned: dict[Operand, Handle] = {}
        self._caller = caller

    @property
    def sources(self) -> list[Source]:
        return [leaf.source for leaf in self.leaves if isinstance(leaf, Readable)]

    def check_sources(self) -> None:
        """Raise unless every process that will read a source is able to, and hold
        the tasks to the files as they are now."""
        for leaf in self.leaves:
            if isinstance(leaf, Readable):
                leaf.source.check()
                if (source := pinned(leaf.source)) is not leaf.source:
                    self.pinned[leaf] = direct_handle(source)
        if self.client is not None:
            require_visible(self.client, [x for x in self.sources if x.portable])

    def plan(
        self, sinks: Sequence[Sink], *, resumable: bool = False, beside: bool = False
    ) -> Plan:
        """``beside`` says that scratch storage can lie beside an output."""
        shared = beside or not self.several_hosts or bool(_chosen_scratch())
        ends = dict(zip(self.jobs, sinks, strict=True))
        scratch = partial(scratch_sink, self.several_hosts)

        def placed(budget: int, frugal: bool) -> tuple[list[Request], Driver]:
            resources = replace(self.resources, memory=budget)
            self.shipping = Shipping(self.leaves, resources, frugal, shared)
            self.program.describe(ends, self.shipping.layout)
            driver = Driver(scratch, resumable, self.shipping.resident, shared, frugal)
            return self.program.requests, driver

        try:
            plan = plan_for_budget(placed, machine_of(self.resources))
        except ValueError as error:
            raise ValueError(f"{self._caller}: {error}") from None
        if self.client is not None:  # The last placing tried need not be the best.
            placed(self.resources.memory, plan._frugal)
        notes = [
            f"{describe(job, position, operand)} is outside the memory promise: {why}"
            for job in self.program.jobs
            for position, operand in enumerate(job.operands)
            for leaf in operand.leaves()
            if (why := self._unbounded(leaf))
        ]
        if plan._machine.threads < self.resources.threads:
            notes.append(
                f"the budget is too small for all {self.resources.threads} threads"
            )
        return replace(plan, _notes=tuple(notes))

    def _unbounded(self, leaf: Operand) -> str | None:
        if isinstance(leaf, Blocks) and not leaf.held:
            return f"Dask computes the blocks of {leaf.name}"
        if leaf in self.shipping.uncounted:
            return (
                "workers keep the blocks that they fetch, unless contractile.scratch "
                "names a folder that they share"
            )
        source = leaf.source if isinstance(leaf, Readable) else None
        if isinstance(source, ArraySource) and memmap_beneath(source.array) is not None:
            return "its memory map may differ from the file, so its pages are read"
        return None

    def stage_of(self, plan: Plan, job: Job) -> int:
        number = self.program.numbers[job]
        return max(n for n, stage in enumerate(plan._stages) if stage.request == number)

    def in_scratch(
        self, plan: Plan, scratch: Scratch, *, resumable: bool
    ) -> dict[int, Destination]:
        destinations = {}
        for number, stage in enumerate(plan._stages):
            if stage.keeping == "scratch":
                target, source, journal = scratch.array(
                    stage.key, stage.shape, stage.work.result_dtype, self.several_hosts
                )
                destinations[number] = Destination(
                    target, journal if resumable else None, source
                )
        return destinations


def describe(job: Job, position: int, operand: Operand) -> str:
    return f"operand {position} of {job.operation}, shape {operand.shape},"


def _chosen_scratch() -> Any:
    return dask.config.get("contractile.scratch", None)


def scratch_folder(default: str | None = None) -> str:
    chosen = _chosen_scratch() or default
    chosen = (
        chosen or dask.config.get("temporary-directory", None) or tempfile.gettempdir()
    )
    return os.fspath(chosen) if isinstance(chosen, os.PathLike) else str(chosen)

"""From the contractions of a job to its stages, inside the budget."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate
from math import ceil, prod

import numpy as np

from contractile.contraction import Shape
from contractile.partition import rates, search
from contractile.partition.facts import Layout, Machine, Request, Sink
from contractile.partition.fusion import Group, Tree, Weighing, in_memory
from contractile.partition.lowering import forget_options
from contractile.partition.order import forget_paths
from contractile.partition.plan import Keeping, Origin, Plan, Stage
from contractile.partition.tiling import Cutting, Estimate, TileModel
from contractile.partition.work import Work
from contractile.recipe import Recipe

# Python objects, library pages touched for the first time, and the driver's threads.
_FIXED_BYTES = 4 * 10**6
# Importing Numba and compiling one loop.
_NUMBA_BYTES = 240 * 10**6
# Below this many points of work, loading Numba takes longer than it can save.
_WORTH_COMPILING = 2**24
_KEPT_SHARE = 0.4
# An intermediate that took longer than this is worth keeping for a resumed run.
_WORTH_SAVING_SECONDS = 60


@dataclass(frozen=True)
class Driver:
    """What ``compute`` and ``store`` offer a plan, beyond a result's own graph."""

    scratch: Callable[[Shape, np.dtype], Sink]
    resumable: bool = False
    resident: int = 0
    """Bytes of operands that the driver puts on each worker."""


class _OverBudgetError(Exception):
    def __init__(self, needed: int) -> None:
        self.needed = needed


def plan_job(
    requests: Sequence[Request], machine: Machine, driver: Driver | None
) -> Plan:
    """Raises ValueError, with the smallest budget that would do, if none fits."""
    try:
        return _plan_on_any_threads(requests, machine, driver)
    except _OverBudgetError as over:
        needed = over.needed
    while True:
        needed = ceil(needed / 1e6) * 10**6
        try:
            _plan_on_any_threads(requests, replace(machine, memory=needed), driver)
        except _OverBudgetError as over:
            needed = max(over.needed, ceil(needed * 1.02))
        else:
            raise ValueError(
                f"the memory budget of {machine.memory / 1e6:g} MB is too small for "
                f"this job: the smallest that would do is memory='{needed // 10**6}MB'"
            )


def forget_plans() -> None:
    """Empty the caches, so that the next plan is made from nothing."""
    _cut.cache_clear()
    _rough_seconds.cache_clear()
    forget_options()
    forget_paths()


def _plan_on_any_threads(
    requests: Sequence[Request], machine: Machine, driver: Driver | None
) -> Plan:
    """A local job that does not fit on all threads runs on fewer."""
    while True:
        try:
            return _plan_with_numba(requests, machine, driver)
        except _OverBudgetError:
            if machine.distributed or machine.threads == 1:
                raise
            machine = replace(machine, threads=machine.threads // 2)


def _plan_with_numba(
    requests: Sequence[Request], machine: Machine, driver: Driver | None
) -> Plan:
    reserved = _FIXED_BYTES + (driver.resident if driver else 0)
    if machine.memory - reserved < 2 * _NUMBA_BYTES:
        machine = replace(machine, compiled=False)
    plan = _Planner(machine, driver, reserved).plan(requests)
    if not any(map(_loads_numba, plan._stages)):
        return plan
    if plan.peak_memory + _NUMBA_BYTES <= machine.memory:
        return replace(plan, peak_memory=plan.peak_memory + _NUMBA_BYTES)
    try:
        return _Planner(machine, driver, reserved + _NUMBA_BYTES).plan(requests)
    except _OverBudgetError:
        return _Planner(replace(machine, compiled=False), driver, reserved).plan(
            requests
        )


def _loads_numba(stage: Stage) -> bool:
    kernels = {step.kernel for step in stage.recipe.steps}
    return stage.recipe.compiled and bool(kernels & {"tiny", "cross", "skipna"})


class _Planner:
    """Plans stages in the order in which they run, counting what earlier ones keep."""

    def __init__(self, machine: Machine, driver: Driver | None, reserved: int) -> None:
        self._machine, self._driver, self._reserved = machine, driver, reserved
        self._allowance = int(_KEPT_SHARE * max(0, machine.memory - reserved))
        self._stages: list[Stage] = []
        self._results: dict[int, int] = {}
        self._kept: dict[int, int] = {}
        self._peak = 0

    def plan(self, requests: Sequence[Request]) -> Plan:
        machine = self._machine
        last_use = {
            used: number
            for number, request in enumerate(requests)
            for operand in request.operands
            for used in ((operand,) if isinstance(operand, int) else operand.after)
        }
        for number, request in enumerate(requests):
            self._request(number, request, alone=len(requests) == 1)
            self._release(
                [self._results[x] for x, n in last_use.items() if n == number]
            )
        stages = tuple(self._stages)
        if machine.distributed:  # Stages overlap there.
            busiest = max((stage.task_memory for stage in stages), default=0)
            self._peak = busiest + sum(self._kept.values())
        return Plan(
            flops=sum(stage.work.flops for stage in stages),
            tasks=sum(stage.tasks for stage in stages),
            bytes_moved=sum(stage.bytes_moved for stage in stages),
            peak_memory=self._peak + self._reserved,
            _stages=stages,
            _machine=machine,
        )

    def _request(self, number: int, request: Request, alone: bool) -> None:
        origins = {
            slot: Origin(self._results[x]) if isinstance(x, int) else Origin(None, slot)
            for slot, x in enumerate(request.operands)
        }
        layouts = [
            self._layout(self._results[x]) if isinstance(x, int) else x
            for x in request.operands
        ]
        tree, groups = self._grouped(request, layouts)
        bias = [] if request.contraction.bias is None else [origins[len(layouts) - 1]]
        made: dict[int, Layout] = {}
        for group in groups:
            slot, sources = group[-1], tree.sources(group)
            final = slot == tree.root
            keeping, sink = self._destination(
                tree, group, request.sink if final else None
            )
            work = tree.work(group, sink, made)
            held = sum(self._kept.values())
            if self._machine.distributed and self._driver is not None:
                held = 0 if alone and len(groups) == 1 else self._allowance
            recipe, cutting, estimate = self._cut(work, held, 1 / len(groups) ** 0.5)
            self._peak = max(self._peak, held + estimate.memory)
            blocked = (n for n, x in enumerate(work.inputs) if x.layout.edges)
            self._stages.append(
                Stage(
                    request=number,
                    final=final,
                    key=f"{number}: {tree.leaves(slot)} to {tree.terms[slot]}",
                    origins=(*(origins[x] for x in sources), *(bias if final else [])),
                    work=work,
                    shape=tree.shape(slot),
                    keeping=keeping,
                    recipe=recipe,
                    gathered=frozenset(blocked) - set(estimate.sliced.viewed),
                    tile=dict(zip(work.labels, cutting.tile, strict=True)),
                    panel=dict(zip(work.labels, cutting.panel, strict=True)),
                    tasks=estimate.tasks,
                    seconds=estimate.seconds,
                    task_memory=estimate.memory,
                    bytes_moved=estimate.bytes_moved,
                )
            )
            self._release([origins[x].stage for x in sources if x in made])
            if not final:
                origins[slot] = Origin(len(self._stages) - 1)
                made[slot] = self._layout(len(self._stages) - 1)
        self._results[number] = len(self._stages) - 1

    def _grouped(
        self, request: Request, layouts: list[Layout]
    ) -> tuple[Tree, list[Group]]:
        def keeping(nbytes: int) -> float:
            if self._fits(nbytes, 0):
                sent = self._machine.workers > 1
                return nbytes * (rates.FRESH_BYTE + sent * rates.NETWORK_BYTE / 2)
            return nbytes * 2 * rates.WRITE_BYTE

        weighing = Weighing(lambda x: _rough_seconds(x, self._for(x, 0)), keeping)
        choices = []
        for path in request.paths:
            tree = Tree(request.contraction, layouts, request.twins, path)
            chains = 4 if len(tree.steps) <= 12 else 2
            if len(request.paths) == 1 and all(
                tree.nbytes(slot) < 2**20 for slot in tree.steps if slot != tree.root
            ):
                chains = 1
            choices.append((*tree.groups(weighing, chains), tree))
        _, groups, tree = min(choices, key=lambda choice: choice[0])
        return tree, groups

    def _destination(
        self, tree: Tree, group: Group, sink: Sink | None
    ) -> tuple[Keeping, Sink]:
        machine, driver, slot = self._machine, self._driver, group[-1]
        if sink is not None:
            return "output", sink
        if driver is None:
            return "blocks", Sink("blocks")
        nbytes = tree.nbytes(slot)
        seconds = tree.flops * rates.multiply_add(tree.dtype(slot)) / 2
        seconds /= machine.workers * machine.threads
        precious = driver.resumable and seconds > _WORTH_SAVING_SECONDS
        if nbytes and (precious or not self._fits(nbytes, sum(self._kept.values()))):
            return "scratch", driver.scratch(tree.shape(slot), tree.dtype(slot))
        self._kept[len(self._stages)] = self._per_worker(nbytes)
        kind: Keeping = "blocks" if machine.distributed else "memory"
        return kind, Sink("blocks" if machine.distributed else "memory")

    def _per_worker(self, nbytes: int) -> int:
        return min(nbytes, 2 * nbytes // self._machine.workers)

    def _fits(self, nbytes: int, held: int) -> bool:
        return held + self._per_worker(nbytes) <= self._allowance

    def _release(self, stages: Sequence[int | None]) -> None:
        if not self._machine.distributed:
            self._kept = {n: x for n, x in self._kept.items() if n not in stages}

    def _layout(self, number: int) -> Layout:
        """Where a stage's result lies, for the stages that read it."""
        stage = self._stages[number]
        layout = in_memory(len(stage.shape), stage.work.result_dtype)
        if stage.keeping == "scratch":
            sink = stage.work.sink
            return replace(
                layout, home="stored", chunks=sink.cells, overhead=sink.overhead
            )
        if stage.keeping == "blocks":
            return in_blocks("tasks", stage.chunks, layout.dtype)
        return layout

    def _for(self, work: Work, held: int) -> Machine:
        """The machine as one stage sees it."""
        machine = self._machine
        return replace(
            machine,
            memory=max(1, machine.memory - self._reserved - held),
            compiled=machine.compiled
            and work.dtype.char in "fdFD"
            and prod(work.size.values()) >= _WORTH_COMPILING,
        )

    def _cut(
        self, work: Work, held: int, effort: float
    ) -> tuple[Recipe, Cutting, Estimate]:
        machine = self._for(work, held)
        recipe, cutting, estimate = _cut(work, machine, effort, search.rank.get())
        if estimate.memory > machine.memory:
            share = 1 - held / max(1, self._machine.memory - self._reserved)
            share = share if self._machine.distributed else 1
            raise _OverBudgetError(self._reserved + ceil(estimate.memory / share))
        return recipe, cutting, estimate


def in_blocks(home: str, chunks: Sequence[Sequence[int]], dtype: np.dtype) -> Layout:
    """The layout of C-ordered blocks with Dask's ``chunks``."""
    return Layout(
        "tasks" if home == "tasks" else "blocks",
        dtype,
        tuple(range(len(chunks))),
        chunks=tuple(max(1, *axis) for axis in chunks),
        edges=tuple(tuple(accumulate(axis[:-1], initial=0)) for axis in chunks),
    )


@lru_cache(512)
def _cut(
    work: Work, machine: Machine, effort: float, rank: int
) -> tuple[Recipe, Cutting, Estimate]:
    model = TileModel(work, machine)
    cutting = search.choose(model, effort)
    estimate = model.estimate(cutting)
    return model.slices.recipe(estimate.sliced), cutting, estimate


@lru_cache(512)
def _rough_seconds(work: Work, machine: Machine) -> float:
    return search.rough_seconds(TileModel(work, machine))

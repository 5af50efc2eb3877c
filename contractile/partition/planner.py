"""From the contractions of a job to its stages, for one budget and machine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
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
    shared: bool = True
    """Whether all workers can be expected to see the scratch storage."""
    frugal: bool = False
    """Whether a cluster's workers keep no intermediate, so that none is fetched."""


class OverBudgetError(Exception):
    def __init__(self, needed: int) -> None:
        self.needed = needed


def forget_plans() -> None:
    """Empty the caches, so that the next plan is made from nothing."""
    _cut.cache_clear()
    _rough_seconds.cache_clear()
    forget_options()
    forget_paths()


class Planner:
    """Plans stages in the order in which they run, counting what earlier ones keep."""

    def __init__(
        self, machine: Machine, driver: Driver | None, reserved: int, probing: bool
    ) -> None:
        """When ``probing``, it matters only whether a plan fits, not how fast it is."""
        self._probing = probing
        self._machine, self._driver, self._reserved = machine, driver, reserved
        share = 0 if driver is not None and driver.frugal else _KEPT_SHARE
        self._allowance = int(share * max(0, machine.memory - reserved))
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
            _frugal=self._driver is not None and self._driver.frugal,
        )

    def _request(self, number: int, request: Request, alone: bool) -> None:
        """Fuse by rough costs and, if the budget proves them wrong, by full ones."""
        layouts = [
            self._layout(self._results[x]) if isinstance(x, int) else x
            for x in request.operands
        ]
        count, kept, peak = len(self._stages), dict(self._kept), self._peak
        expected, tree, groups = _grouped(request, layouts, self._roughly)

        def add(*choices: list[Group]) -> None:
            """Add the stages of the first choice that fits."""
            for choice in choices:
                self._stages[count:], self._kept, self._peak = [], dict(kept), peak
                try:
                    return self._add_stages(number, request, tree, choice, alone)
                except OverBudgetError:
                    if choice is choices[-1]:
                        raise

        unfused: list[Group] = [(slot,) for slot in tree.steps]
        add(groups, unfused)
        seconds = sum(stage.seconds for stage in self._stages[count:])
        slots = self._machine.workers * self._machine.threads
        if expected and seconds > 3 * expected / slots + 0.5 and not self._probing:
            self._kept = dict(kept)
            _, better = tree.groups(partial(self._fully, request.sink), _chains(tree))
            add(better, groups, unfused)

    def _roughly(self, tree: Tree, group: Group) -> float:
        work, nbytes = tree.work(group, Sink("memory"), {}), tree.nbytes(group[-1])
        byte = rates.FRESH_BYTE + (self._machine.workers > 1) * rates.NETWORK_BYTE / 2
        byte = byte if self._fits(nbytes, 0) else 2 * rates.WRITE_BYTE
        return (
            _rough_seconds(work, self._for(work, 0)) + nbytes * byte + rates.LOCAL_TASK
        )

    def _fully(self, end: Sink | None, tree: Tree, group: Group) -> float:
        def sink(slot: int) -> Sink:
            return self._destination(tree, slot, end if slot == tree.root else None)[1]

        made = {
            slot: _read_back(sink(slot), len(tree.shape(slot)), tree.dtype(slot))
            for slot in tree.sources(group)
            if slot in tree.steps
        }
        work = tree.work(group, sink(group[-1]), made)
        machine = self._for(work, self._allowance if self._machine.distributed else 0)
        estimate = _cut(work, machine, 0.1, 0)[2]
        return estimate.seconds + 1e12 * max(0, estimate.memory - machine.memory)

    def _add_stages(
        self,
        number: int,
        request: Request,
        tree: Tree,
        groups: list[Group],
        alone: bool,
    ) -> None:
        origins = {
            slot: Origin(self._results[x]) if isinstance(x, int) else Origin(None, slot)
            for slot, x in enumerate(request.operands)
        }
        bias = [] if request.contraction.bias is None else [origins[len(origins) - 1]]
        made: dict[int, Layout] = {}
        for group in groups:
            slot, sources = group[-1], tree.sources(group)
            final = slot == tree.root
            keeping, sink = self._destination(
                tree, slot, request.sink if final else None
            )
            if keeping in ("memory", "blocks") and self._driver is not None:
                self._kept[len(self._stages)] = self._per_worker(tree.nbytes(slot))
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

    def _destination(
        self, tree: Tree, slot: int, sink: Sink | None
    ) -> tuple[Keeping, Sink]:
        machine, driver = self._machine, self._driver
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
        if stage.keeping == "blocks":
            layout = in_blocks("tasks", stage.chunks, stage.work.result_dtype)
            if self._driver is None:
                return layout
            return replace(layout, copies=stage.nbytes - self._per_worker(stage.nbytes))
        return _read_back(stage.work.sink, len(stage.shape), stage.work.result_dtype)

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
            raise OverBudgetError(self._reserved + ceil(estimate.memory / share))
        return recipe, cutting, estimate


def _grouped(
    request: Request, layouts: list[Layout], weighing: Weighing
) -> tuple[float, Tree, list[Group]]:
    """The best order and stages, and their seconds; 0 if there was no choice."""
    choices = []
    for path in request.paths:
        tree = Tree(request.contraction, layouts, request.twins, path)
        chains = _chains(tree)
        if len(request.paths) == 1 and all(
            tree.nbytes(slot) < 2**20 for slot in tree.steps if slot != tree.root
        ):
            chains = 1
        seconds, groups = tree.groups(weighing, chains)
        choices.append((seconds, tree, groups))
    return min(choices, key=lambda choice: choice[0])


def _chains(tree: Tree) -> int:
    """The most steps in a stage. With many operands, fewer choices are weighed."""
    return 4 if len(tree.steps) <= 12 else 2


def _read_back(sink: Sink, rank: int, dtype: np.dtype) -> Layout:
    layout = in_memory(rank, dtype)
    if sink.kind != "stored":
        return layout
    return replace(layout, home="stored", chunks=sink.cells, overhead=sink.overhead)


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

"""From a program to its stages, for one budget and machine."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from math import ceil, inf

from contractile.ir import Contract, Node, Select, build, in_order, transform
from contractile.ir.labels import reduces
from contractile.partition.cost import rates
from contractile.partition.cost.bounds import good_enough, is_near, least_for_products
from contractile.partition.fusion.materialisation import Cuts, Fusion, Weights
from contractile.partition.fusion.merging import Goal, Group, ends_of, merged, needs
from contractile.partition.lowering.gemm import forget_options
from contractile.partition.lowering.loop_nest import TangledError
from contractile.partition.lowering.stage_builder import Bindings, state
from contractile.partition.lowering.stage_ir import StageIR
from contractile.partition.lowering.virtual_inputs import (
    is_reader,
    layout_of,
    needing_stages,
    repays_compiling,
)
from contractile.partition.order.pairwise_steps import (
    in_one_pass,
    pairwise,
    reads_maps_once,
)
from contractile.partition.order.paths import forget_paths
from contractile.partition.plan import Plan
from contractile.partition.plan_cache import REPEATED
from contractile.partition.request import (
    Driver,
    Layout,
    Machine,
    Request,
    Sink,
    in_blocks,
    in_memory,
)
from contractile.partition.stage import Keeping, Stage
from contractile.partition.tiling.stage_costs import (
    best_stage,
    forget_stages,
    quick_estimate,
    rough_seconds,
)

_KEPT_SHARE = 0.4
# Scratch storage may be slow, small or shared, so it must save far more than it costs.
_SCRATCH_BYTE = 8 * rates.WRITE_BYTE
_SCRATCH_RELUCTANCE = 3
# Over the products' least time. Within it, another order seldom repays its planning.
_USUAL_EXCESS = 1.4

Stages = dict[tuple[StageIR, Machine], tuple[int, Stage]]
"""Those that were cut for one job, each with the room that it had. A stage that fits
in less room serves there too."""


class OverBudgetError(Exception):
    def __init__(self, needed: int, stage: str) -> None:
        self.needed, self.stage = needed, stage


def forget_plans() -> None:
    """Empty the caches, so that the next plan is made from nothing."""
    forget_stages()
    REPEATED.clear()
    forget_options()
    forget_paths()


class Planner:
    """Plans stages in the order in which they run, counting what earlier ones keep."""

    def __init__(
        self,
        request: Request,
        machine: Machine,
        driver: Driver | None,
        reserved: int,
        probing: bool,
        stages: Stages,
    ) -> None:
        """When ``probing``, it matters only whether a plan fits, not how fast it is."""
        self._request, self._probing = request, probing
        self._machine, self._driver, self._reserved = machine, driver, reserved
        share = 0 if driver is not None and driver.frugal else _KEPT_SHARE
        self._allowance = int(share * max(0, machine.memory - reserved))
        self._inner: set[Node] = set()
        """Intermediates of one contraction."""
        self._begun: Collection[Node] = ()
        self._sinks: dict[Node, Sink] = {}
        self._compiled = machine.compiled and repays_compiling(request.roots)
        """Whether readers run generated loops."""
        self._stages, self._slots = stages, machine.workers * machine.threads
        self._works: dict[object, tuple[StageIR, Bindings]] = {}
        marked = [*request.stored, *request.begun]
        nodes = transform([*request.roots, *marked], self._paired)
        count, stored = len(request.roots), len(request.stored)
        self._stored = set(nodes[count : count + stored])
        self._begun = set(nodes[count + stored :])
        self._marked = tuple(zip(marked, nodes[count:], strict=True))
        self._outputs = [
            Goal(x, n) for n, x in enumerate(nodes[:count]) if _has_work(x)
        ]
        self._roots = [goal.node for goal in self._outputs]
        self._sinks = {x: request.sinks[n] for x, n in self._outputs if n is not None}

    def plan(self) -> Plan:
        """Fuse by rough costs and, if the budget proves them wrong, by full ones."""
        kept = needing_stages(self._roots) | self._stored
        fusion = self._fusion(self._roots, kept, self._roughly)
        try:
            plan = self._planned(fusion, self._roughly)
        except TangledError:
            kept |= fusion.cuttable
            return self._planned(
                self._fusion(self._roots, kept, self._fully), self._fully
            )
        except OverBudgetError as first:
            if not fusion.cuttable:
                raise
            return self._fitting(kept, fusion.cuttable, first)
        if self._probing or not fusion.has_weighed:
            return plan
        expected = sum(map(fusion.seconds, {*self._roots, *kept})) / self._slots
        if plan._seconds < 1.6 * expected + 0.1:
            return plan
        try:
            other = self._planned(
                self._fusion(self._roots, kept, self._fully), self._fully
            )
        except (OverBudgetError, TangledError):
            return plan
        return min(plan, other, key=self._weight)

    def _fitting(
        self, kept: set[Node], cuttable: set[Node], over: OverBudgetError
    ) -> Plan:
        for cuts in (kept, kept | cuttable):
            try:
                fusion = self._fusion(self._roots, cuts, self._fully)
                return self._planned(fusion, self._fully)
            except OverBudgetError as error:
                over = min(over, error, key=lambda x: x.needed)
            except TangledError:
                continue
        raise over

    def _paired(self, node: Node, operands: tuple[Node, ...]) -> Node:
        is_new = node not in self._request.begun
        node = build.with_operands(node, operands)
        if not isinstance(node, Contract):
            return node
        fused = self._machine.compiled and is_new and reads_maps_once(node)

        def choices() -> Iterator[Node]:
            for path in node.paths:
                top = pairwise(node, path, self._order)
                if len(operands) > 2:
                    self._inner.update(in_order([top], operands)[:-1])
                    self._inner.difference_update(operands)
                yield top
            if fused:
                yield in_one_pass(node)

        first = next(tops := choices())
        if len(node.paths) == 1 and not fused:
            return first
        made = {x for x in in_order(operands) if reduces(x)}

        def seconds(top: Node) -> float:
            kept = made | needing_stages([top])
            return self._fusion([top], kept, self._roughly).seconds(top)

        least = least_for_products(first, operands, self._request.layouts)
        return good_enough(
            chain([first], tops), seconds, least * _USUAL_EXCESS, self._slots, True
        )

    def _order(self, node: Node) -> Sequence[int]:
        if node in self._request.layouts:
            return self._request.layouts[node].order
        if is_reader(node) and node.operands[0].ndim == node.ndim:
            return self._order(node.operands[0])
        return range(node.ndim)

    def _fusion(
        self,
        roots: Sequence[Node],
        kept: Collection[Node],
        weigh: Callable[[Group, Collection[Node]], float],
    ) -> Fusion:
        def stage(node: Node, cuts: Cuts) -> float:
            try:
                return weigh((Goal(node),), cuts.union(kept) if kept else cuts)
            except TangledError:
                return inf

        layouts = self._request.layouts
        scale = 1 if weigh == self._roughly else self._slots

        def keeping(node: Node) -> float:
            return self._keeping(node) / scale

        def least(node: Node, cuts: Cuts) -> float:
            return least_for_products(node, cuts.union(kept), layouts) / scale

        def suffice(node: Node, seconds: float) -> bool:
            return is_near(
                seconds * scale,
                least_for_products(node, kept, layouts),
                self._slots,
                rough=True,
            )

        weights = Weights(stage, keeping, self._reluctance, least, suffice)
        return Fusion(roots, kept, weights)

    def _keeping(self, node: Node) -> float:
        byte = rates.FRESH_BYTE + (self._machine.workers > 1) * rates.NETWORK_BYTE / 2
        if not self._fits(node.nbytes, 0):
            byte = 2 * rates.WRITE_BYTE if node in self._inner else _SCRATCH_BYTE
        return node.nbytes * byte + rates.LOCAL_TASK

    def _reluctance(self, node: Node) -> float:
        free = node in self._inner or self._fits(node.nbytes, 0)
        return 1 if free else _SCRATCH_RELUCTANCE

    def _weight(self, plan: Plan) -> float:
        """Its seconds, with those of scratch storage counted as fusion counts them."""
        seconds = 0.0
        for stage, bindings in zip(plan._stages, plan._bindings, strict=True):
            pairs = zip(bindings.results, stage.keepings, strict=True)
            stored = [node for node, keeping in pairs if keeping == "scratch"]
            seconds += stage.seconds * max(map(self._reluctance, stored), default=1)
            seconds += stage.scratch_bytes * rates.WRITE_BYTE / self._slots
        return seconds

    def _roughly(self, group: Group, kept: Collection[Node]) -> float:
        """One thread's time, as if all were in memory that is not in a file."""

        def known(node: Node) -> Layout | None:
            return in_memory(node.ndim, node.dtype) if node in kept else None

        stage_ir, _ = self._work(group, [Sink("memory")] * len(group), kept, known)
        return rough_seconds(stage_ir, self._for(0))

    def _fully(self, group: Group, kept: Collection[Node]) -> float:
        def known(node: Node) -> Layout | None:
            return _read_back(node, self._place(node, 0)[1]) if node in kept else None

        sinks = [
            self._sinks[node] if node in self._sinks else self._place(node, 0)[1]
            for node, _ in group
        ]
        stage_ir, _ = self._work(group, sinks, kept, known)
        machine = self._for(self._allowance if self._machine.distributed else 0)
        estimate = quick_estimate(stage_ir, machine)
        return estimate.seconds + 1e3 * max(0, estimate.memory - machine.memory)

    def _work(
        self,
        group: Group,
        sinks: Sequence[Sink],
        kept: Collection[Node],
        made: Callable[[Node], Layout | None],
    ) -> tuple[StageIR, Bindings]:
        roots = tuple(zip([goal.node for goal in group], sinks, strict=True))
        given = [(x, made(x)) for x in needs(group, kept)] if kept else []
        key = roots, *given, len(self._begun)
        if key in self._works:
            return self._works[key]
        own = {node for node, output in group if output is None}

        def known(node: Node) -> Layout | None:
            found = self._request.layouts.get(node)
            return found or (None if node in own else made(node))

        layout = partial(layout_of, known=known, compiled=self._compiled)
        stage_ir, bindings = state(roots, ends_of(group, kept), layout, self._begun)
        stage_ir = replace(stage_ir, ragged=True) if self._request.ragged else stage_ir
        return self._works.setdefault(key, (stage_ir, bindings))

    def _planned(
        self, fusion: Fusion, weigh: Callable[[Group, Collection[Node]], float]
    ) -> Plan:
        while True:
            kept = fusion.cuts()
            goals = (
                [Goal(x) for x in in_order(self._roots) if x in kept] if kept else []
            )
            groups = merged(
                [*goals, *self._outputs], kept, partial(self._together, kept)
            )
            if not (repeated := self._worth_keeping(groups, kept, fusion)):
                return self._in_turn(groups, kept)
            fusion = self._fusion(self._roots, kept | repeated, weigh)

    def _together(self, kept: Collection[Node], group: Group) -> float:
        shared = [x for x, _ in group] if self._begun and len(group) > 1 else []
        if any(x in self._begun for x in in_order(shared, kept)):
            return inf  # Saved sums fit only a stage of their own.
        try:
            return self._fully(group, kept)
        except TangledError:
            return inf

    def _worth_keeping(
        self, groups: Sequence[Group], kept: Collection[Node], fusion: Fusion
    ) -> set[Node]:
        """The uppermost reductions that several stages would each compute at a loss."""
        times: Counter[Node] = Counter()
        for group in groups if len(groups) > 1 else ():
            ends = ends_of(group, kept)
            roots = [node for node, _ in group if node not in ends]
            times.update(
                x for x in in_order(roots, ends) if reduces(x) and x not in ends
            )
        found = {
            node
            for node, count in times.items()
            if count > 1
            and not isinstance(node, Select)
            and (count - self._reluctance(node)) * fusion.seconds(node)
            > self._keeping(node)
        }
        return found - set(in_order([x for node in found for x in node.operands]))

    def _in_turn(self, groups: Sequence[Group], kept: Collection[Node]) -> Plan:
        machine, driver = self._machine, self._driver
        last_use = {x: n for n, group in enumerate(groups) for x in needs(group, kept)}
        layouts: dict[Node, Layout] = {}
        alive: dict[Node, int] = {}
        stages, all_bindings, peak, alone = [], [], 0, True
        effort = 1 / len(groups) ** 0.5 if groups else 1
        for number, group in enumerate(groups):
            places: list[tuple[Keeping, Sink]] = []
            for node, output in group:
                if output is not None:
                    places.append(("output", self._request.sinks[output]))
                    continue
                places.append(self._place(node, sum(alive.values())))
                if places[-1][0] != "scratch" and driver is not None:
                    alive[node] = self._per_worker(node.nbytes)
            held = sum(alive.values())
            if machine.distributed and driver is not None:
                held = self._allowance if kept else 0
            stage_ir, bindings = self._work(
                group, [x for _, x in places], kept, layouts.get
            )
            alone &= all(sink.kind == "stored" for _, sink in places)
            stage = self._cut(stage_ir, held, effort, alone, (number + 1, len(groups)))
            stage = replace(stage, keepings=tuple(x for x, _ in places))
            stages.append(stage)
            all_bindings.append(bindings._replace(outputs=tuple(x for _, x in group)))
            peak = max(peak, held + stage.task_memory)
            for n, (node, output) in enumerate(group):
                if output is None:
                    layouts[node] = self._made(node, stage, n)
            if not machine.distributed:  # Stages overlap there.
                alive = {x: n for x, n in alive.items() if last_use[x] > number}
        if machine.distributed:
            peak = max((x.task_memory for x in stages), default=0) + sum(alive.values())
        return Plan(
            flops=sum(stage.stage_ir.flops for stage in stages),
            tasks=sum(stage.tasks for stage in stages),
            bytes_moved=sum(stage.bytes_moved for stage in stages),
            peak_memory=peak + self._reserved,
            bytes_read=sum(stage.bytes_read for stage in stages),
            scratch_bytes=sum(stage.scratch_bytes for stage in stages),
            _stages=tuple(stages),
            _bindings=tuple(all_bindings),
            _machine=machine,
            _frugal=driver is not None and driver.frugal,
            _marked=self._marked,
        )

    def _place(self, node: Node, held: int) -> tuple[Keeping, Sink]:
        """Where an intermediate is kept, beside so many bytes of others."""
        if self._driver is None:
            return "blocks", Sink("blocks")
        if node in self._stored or not self._fits(node.nbytes, held):
            return "scratch", self._driver.scratch(node.shape, node.dtype)
        if self._machine.distributed:
            return "blocks", Sink("blocks")
        return "memory", Sink("memory")

    def _per_worker(self, nbytes: int) -> int:
        present = max(1, self._machine.workers - self._machine.on_demand)
        return min(nbytes, 2 * nbytes // present)

    def _fits(self, nbytes: int, held: int) -> bool:
        return held + self._per_worker(nbytes) <= self._allowance

    def _made(self, node: Node, stage: Stage, result: int) -> Layout:
        """Where a stage's result lies, for the stages that read it."""
        if stage.keepings[result] != "blocks":
            return _read_back(node, stage.stage_ir.results[result].sink)
        layout = in_blocks("tasks", stage.chunks(result), node.dtype)
        if self._driver is None:
            return layout
        return replace(layout, copies=node.nbytes - self._per_worker(node.nbytes))

    def _for(self, held: int) -> Machine:
        """The machine as one stage sees it."""
        room = max(1, self._machine.memory - self._reserved - held)
        return replace(self._machine, memory=room)

    def _cut(
        self,
        stage_ir: StageIR,
        held: int,
        effort: float,
        alone: bool,
        place: tuple[int, int],
    ) -> Stage:
        machine = self._for(held)
        key = stage_ir, replace(machine, memory=0, seated=alone)
        room, like = self._stages.get(key, (0, None))
        if like is not None and like.task_memory <= machine.memory <= room:
            return like
        stage = best_stage(stage_ir, machine, effort, self._driver is not None, alone)
        if stage.task_memory > machine.memory:
            share = 1 - held / max(1, self._machine.memory - self._reserved)
            share = share if self._machine.distributed else 1
            name = "stage {} of {}".format(*place) if place[1] > 1 else "its one stage"
            needed = self._reserved + ceil(stage.task_memory / share)
            raise OverBudgetError(needed, f"{name}, {stage.equation}")
        if not stage_ir.selects:  # A selection may fill all of its room.
            self._stages[key] = machine.memory, stage
        return stage


def _has_work(node: Node) -> bool:
    return bool((node.operands[0] if isinstance(node, Select) else node).size)


def _read_back(node: Node, sink: Sink) -> Layout:
    layout = in_memory(node.ndim, node.dtype)
    if sink.kind != "stored":
        return layout
    return replace(
        layout,
        home="stored",
        chunks=sink.cells,
        overhead=sink.overhead,
        gap=sink.gap,
        streams=node.size * sink.contiguous,
    )

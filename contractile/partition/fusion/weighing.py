"""Lowers the stages that a program might have, and estimates their times."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from math import inf

from contractile.ir import Node, in_order
from contractile.partition.cost.bounds import is_near, least_for_products
from contractile.partition.fusion.materialisation import Cuts, Fusion, Weights
from contractile.partition.fusion.merging import Goal, Group, ends_of, needs
from contractile.partition.lowering.loop_nest import TangledError
from contractile.partition.lowering.shared_reads import with_shared_reads
from contractile.partition.lowering.stage_builder import Bindings, state
from contractile.partition.lowering.stage_ir import StageIR
from contractile.partition.lowering.virtual_inputs import (
    Known,
    layout_of,
    repays_compiling,
)
from contractile.partition.placement import Placement, read_back
from contractile.partition.request import Layout, Machine, Request, Sink, in_memory
from contractile.partition.tiling.stage_costs import quick_estimate, rough_seconds

# A stage that does not fit must lose to any that does.
_SECONDS_PER_EXCESS_BYTE = 1e3


class Weigher:
    """Estimates stages in two ways.

    A *rough* estimate is one thread's time, with every intermediate in memory. A *full*
    one is the time on the whole machine, from a short tiling search under the budget.
    """

    def __init__(
        self, request: Request, machine: Machine, placement: Placement
    ) -> None:
        self._request, self._machine, self.placement = request, machine, placement
        self.slots = machine.workers * machine.threads
        self.begun: Collection[Node] = ()
        """The products of which an earlier run has left partial sums."""
        self.sinks: dict[Node, Sink] = {}
        """Where the program's results go."""
        self._input_backend = machine.backend
        if not (machine.backend.load_bytes and repays_compiling(request.roots)):
            self._input_backend = machine.backend.fallback
        """Whether virtual sources run generated loops."""
        self._lowered: dict[object, tuple[StageIR, Bindings]] = {}

    def fusion(
        self, roots: Sequence[Node], materialised: Collection[Node], rough: bool
    ) -> Fusion:
        """Prepare the choice of which other nodes to materialise."""
        weigh: Callable[[Group, Collection[Node]], float]
        weigh, scale = (self._roughly, 1) if rough else (self._fully, self.slots)
        layouts, placement = self._request.layouts, self.placement

        def stage(node: Node, cuts: Cuts) -> float:
            try:
                return weigh((Goal(node),), cuts.union(materialised))
            except TangledError:
                return inf

        def storing(node: Node) -> float:
            return placement.seconds(node) / scale

        def least(node: Node, cuts: Cuts) -> float:
            return least_for_products(node, cuts.union(materialised), layouts) / scale

        def suffice(node: Node, seconds: float) -> bool:
            bound = least_for_products(node, materialised, layouts)
            return is_near(seconds * scale, bound, self.slots, rough=True)

        weights = Weights(stage, storing, placement.penalty, least, suffice)
        return Fusion(roots, materialised, weights, self._machine.options.materialise)

    def group_seconds(self, materialised: Collection[Node], group: Group) -> float:
        """Estimate one stage in full. It is infinite if the goals cannot share one."""
        shared = [x for x, _ in group] if self.begun and len(group) > 1 else []
        if any(x in self.begun for x in in_order(shared, materialised)):
            return inf  # Saved sums fit only a stage of their own.
        try:
            return self._fully(group, materialised)
        except TangledError:
            return inf

    def lower(
        self,
        group: Group,
        sinks: Sequence[Sink],
        materialised: Collection[Node],
        made: Known,
    ) -> tuple[StageIR, Bindings]:
        """Lower one stage. ``made`` gives the layouts of other stages' results."""
        roots = tuple(zip([goal.node for goal in group], sinks, strict=True))
        read = needs(group, materialised) if materialised else []
        key = roots, *[(x, made(x)) for x in read], len(self.begun)
        if key in self._lowered:
            return self._lowered[key]
        own = {node for node, output in group if output is None}

        def known(node: Node) -> Layout | None:
            found = self._request.layouts.get(node)
            return found or (None if node in own else made(node))

        layout = partial(layout_of, known=known, backend=self._input_backend)
        ends = ends_of(group, materialised)
        lowered = state(roots, ends, layout, self.begun)
        stage_ir, bindings = with_shared_reads(*lowered, layout)
        stage_ir = replace(stage_ir, ragged=True) if self._request.ragged else stage_ir
        return self._lowered.setdefault(key, (stage_ir, bindings))

    def _roughly(self, group: Group, materialised: Collection[Node]) -> float:
        def made(node: Node) -> Layout | None:
            return in_memory(node.ndim, node.dtype) if node in materialised else None

        sinks = [Sink("memory")] * len(group)
        stage_ir, _ = self.lower(group, sinks, materialised, made)
        return rough_seconds(stage_ir, self.placement.machine_beside(0))

    def _fully(self, group: Group, materialised: Collection[Node]) -> float:
        placement = self.placement

        def made(node: Node) -> Layout | None:
            if node not in materialised:
                return None
            return read_back(node, placement.place(node, 0)[1])

        sinks = [self.sinks.get(x) or placement.place(x, 0)[1] for x, _ in group]
        stage_ir, _ = self.lower(group, sinks, materialised, made)
        held = placement.held_on_a_worker(materialised) * self._machine.distributed
        machine = placement.machine_beside(held)
        estimate = quick_estimate(stage_ir, machine)
        excess = max(0, estimate.memory - machine.memory)
        return estimate.seconds + _SECONDS_PER_EXCESS_BYTE * excess

"""Turns a program into its stages, for one budget and machine.

The planner orders the contractions (``order``), chooses which nodes are materialised
and which stages are merged (``fusion``), and then tiles each stage (``tiling``).
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import ceil, prod

from contractile.ir import Node, in_order, transform
from contractile.kernels.matrix_layouts import stackings
from contractile.partition import local_copies
from contractile.partition.cost import rates
from contractile.partition.cost.bounds import least_seconds, reading_seconds
from contractile.partition.fusion.materialisation import Fusion
from contractile.partition.fusion.merging import Goal, Group, ends_of, merged, needs
from contractile.partition.fusion.rounds import between_rounds
from contractile.partition.fusion.row_passes import cuts_between_passes
from contractile.partition.fusion.weighing import Weigher
from contractile.partition.long_axes import LongAxes
from contractile.partition.lowering.fused_joins import with_fused_joins
from contractile.partition.lowering.loop_nest import TangledError
from contractile.partition.lowering.shuffles import with_shuffles
from contractile.partition.lowering.stage_ir import StageIR
from contractile.partition.lowering.virtual_inputs import (
    needing_stages,
    with_fused_forms,
)
from contractile.partition.order.paths import forget_paths
from contractile.partition.order.selection import OrderSelection
from contractile.partition.pipeline import Pipeline
from contractile.partition.placement import Placement
from contractile.partition.plan_cache import REPEATED
from contractile.partition.rechunking import copy_of, intermediate_cells, rereads
from contractile.partition.request import Driver, Layout, Machine, Request, Sink
from contractile.partition.stage import Keeping, Stage
from contractile.partition.tiling.stage_costs import best_stage, forget_stages

_log = logging.getLogger(__name__)
# Rough estimates have misled the fusion if the plan takes so many times as long as
# they said, and longer by more than it costs to plan again.
_MISLED_FACTOR, _PLANNING_SECONDS = 1.6, 0.1

Stages = dict[tuple[StageIR, Machine], tuple[int, Stage]]
"""The stages that were tiled for one job, each after the bytes that it was allowed. A
stage that fits in fewer bytes is used for that smaller budget too."""


class OverBudgetError(Exception):
    """The stage with this description needs a budget of about ``needed`` bytes."""

    def __init__(self, needed: int, stage: str) -> None:
        self.needed, self.stage = needed, stage


def forget_plans() -> None:
    """Empty the caches, so that the next plan is made from nothing."""
    forget_stages()
    REPEATED.clear()
    stackings.cache_clear()
    forget_paths()


class Planner:
    """Plans stages in the order in which they run, counting what earlier ones leave.

    When ``probing``, it matters only whether a plan fits, and not how fast it is.
    """

    def __init__(
        self,
        request: Request,
        machine: Machine,
        driver: Driver | None,
        reserved: int,
        probing: bool,
        stages: Stages,
    ) -> None:
        self._request, self._probing, self._stages = request, probing, stages
        self._machine, self._driver, self._reserved = machine, driver, reserved
        self._placement = placement = Placement(machine, driver, reserved)
        self._weigher = weigher = Weigher(request, machine, placement)
        marked = [*request.stored, *request.begun]
        count, stored = len(request.roots), len(request.stored)
        fitted = LongAxes(
            [*request.roots, *marked],
            request.layouts,
            machine.backend.fallback,
            machine.options.whole_axes_room or placement.task_room(),
            copying=driver is not None,
        )
        self._layout_of = fitted.layout
        for root, sink in zip(fitted.roots, request.sinks, strict=False):
            fitted.stage_narrow_writes(root, sink)
        nodes = with_fused_joins(
            [*fitted.roots, *fitted.stages], request.layouts, machine.backend.fallback
        )
        nodes, given = (
            with_fused_forms(nodes, placement.operand_room()),
            len(fitted.roots),
        )
        nodes = with_shuffles(nodes, request.layouts, placement, machine)
        begun, steps = set(nodes[count + stored : given]), placement.pairwise
        selection = OrderSelection(request.layouts, begun, machine, weigher, steps)
        nodes = transform(nodes, selection)
        self._marked = tuple(zip(marked, nodes[count:given], strict=True))
        self._staged = set(nodes[given:])
        self._outputs = [
            Goal(x, n) for n, x in enumerate(nodes[:count]) if _has_work(x)
        ]
        self._roots = [goal.node for goal in self._outputs]
        placement.stored = set(nodes[count : count + stored])
        if marked:  # An earlier plan's own nodes may have no place in this one.
            used = in_order(self._roots)
            placement.stored.intersection_update(used)
            self._staged.intersection_update(used)
        weigher.begun = set(nodes[count + stored : given])
        weigher.sinks = {x: request.sinks[n] for x, n in self._outputs if n is not None}

    def plan(self) -> Pipeline:
        """Return the fastest plan found, or raise OverBudgetError if none fits."""
        plan = self._rechunked(self._plan())
        options = self._machine.options
        is_forced = options.tiling or options.materialise or self._weigher.begun
        if is_forced or self._probing or self._driver is None:
            return plan
        if not (again := local_copies.read_again(plan)):
            return plan
        self._placement.make_room_for_copies(nbytes := sum(x.nbytes for x in again))
        if nbytes > (room := max(self._driver.copy_room, self._placement.allowance)):
            _log.debug("do not copy %s: there are only %d bytes", list(again), room)
            return plan
        self._read_through_copies(again, plan)
        try:
            other = self._plan()
        except OverBudgetError:
            _log.debug("do not copy %s: no such plan fits", list(again))
            return plan
        added = other.scratch_bytes - plan.scratch_bytes
        writing = added * rates.WRITE_BYTE / self._weigher.slots
        seconds = other.seconds + writing, plan.seconds
        _log.debug("keep the faster: %.3g s with local copies, or %.3g s", *seconds)
        gains = seconds[0] < seconds[1]
        return other if gains and added <= self._driver.copy_room else plan

    def _rechunked(self, plan: Pipeline) -> Pipeline:
        """Give an intermediate to each output that is rechunked, if that reads less."""
        if self._probing or not (copies := self._output_copies(plan)):
            return plan
        before = self._outputs, self._roots, self._staged
        self._outputs = [Goal(copies.get(n, x), n) for x, n in self._outputs]
        self._roots = [goal.node for goal in self._outputs]
        self._staged = self._staged.union(copies.values())
        with suppress(OverBudgetError):
            other = self._plan()
            read = other.bytes_read, plan.bytes_read
            _log.debug("rechunk in two stages if %d bytes are fewer than %d", *read)
            if other.bytes_read < plan.bytes_read:
                return other
        self._outputs, self._roots, self._staged = before
        return plan

    def _output_copies(self, plan: Pipeline) -> dict[int | None, Node]:
        """Make a copy of each output whose chunks have its source read many times."""
        copies: dict[int | None, Node] = {}
        for node, number in self._outputs if self._driver is not None else ():
            assert number is not None
            sink, (stage, _) = self._request.sinks[number], plan.places[number]
            if prod(sink.cells) == 1 or not rereads(plan.stages[stage]):
                continue
            source = self._layout_of(self._request.roots[number])
            if source.home == "stored" and source.spread:
                copies[number] = copy = copy_of(node)
                cells = intermediate_cells(
                    node, source, sink, self._placement.task_room()
                )
                self._placement.cells[copy] = cells
        return copies

    def _read_through_copies(self, inputs: set[Node], plan: Pipeline) -> None:
        """Change the program so that stages of their own copy these slow inputs.

        What the ``plan`` without copies has materialised stays so.
        """
        placement, weigher = self._placement, self._weigher
        new = local_copies.with_copies(self._roots, inputs)

        def moved(nodes: Collection[Node]) -> set[Node]:
            return {new.get(x, x) for x in nodes}

        self._outputs = [Goal(new[x], n) for x, n in self._outputs]
        self._roots = [goal.node for goal in self._outputs]
        self._marked = tuple((x, new.get(y, y)) for x, y in self._marked)
        made = (zip(x.results, x.outputs, strict=True) for x in plan.bindings)
        cuts = {node for each in made for node, output in each if output is None}
        self._staged = moved(self._staged | inputs | cuts)
        placement.stored = moved(placement.stored)
        placement.pairwise = moved(placement.pairwise)
        placement.cells = {new.get(x, x): y for x, y in placement.cells.items()}
        weigher.sinks = {new[x]: sink for x, sink in weigher.sinks.items()}

    def _plan(self) -> Pipeline:
        """Return the faster of a plan in passes over rows and a weighed one."""
        required = needing_stages(self._roots) | self._placement.stored | self._staged
        in_passes = self._in_passes(required)
        if in_passes is None:
            return self._weighed(required)
        if self._probing or self._is_one_good_pass(in_passes):
            return in_passes
        try:
            weighed = self._weighed(required)
        except OverBudgetError:
            return in_passes
        weights = self._weight(weighed), self._weight(in_passes)
        _log.debug("keep the faster: %.3g s weighed, or %.3g s in passes", *weights)
        return weighed if weights[0] <= weights[1] else in_passes

    def _in_passes(self, required: set[Node]) -> Pipeline | None:
        """Plan as few passes over the rows as can be, if that applies and fits."""
        options = self._machine.options
        if options.materialise or options.merge or self._weigher.begun:
            return None
        if (cuts := cuts_between_passes(self._roots, required)) is None:
            return None
        groups = merged(self._goals(cuts), cuts, lambda _: 0.0, forced=lambda: True)
        try:
            return self._pipeline(groups, cuts)
        except (OverBudgetError, TangledError) as error:
            _log.debug("do not plan in passes over the rows: that raised %r", error)
            return None

    def _is_one_good_pass(self, plan: Pipeline) -> bool:
        """Tell whether one stage does nearly all the work, and near its lower bound."""
        stage_ir = max(plan.stages, key=lambda x: x.seconds).stage_ir
        least = least_seconds(stage_ir) + reading_seconds(stage_ir)
        return plan.seconds < _MISLED_FACTOR * least / self._weigher.slots

    def _goals(self, cuts: Collection[Node]) -> list[Goal]:
        """List what the stages must make, in an order in which they can run."""
        nodes = in_order(self._roots if cuts else ())
        return [*(Goal(x) for x in nodes if x in cuts), *self._outputs]

    def _weighed(self, required: set[Node]) -> Pipeline:
        """Fuse by rough estimates or, if the budget proves them wrong, by full ones."""
        required |= between_rounds(self._roots)
        fusion = self._weigher.fusion(self._roots, required, rough=True)
        try:
            plan = self._planned(fusion, rough=True)
        except TangledError:
            _log.debug("plan again without fusion: some ops cannot share a stage")
            return self._planned_fully(required | fusion.cuttable)
        except OverBudgetError as over:
            if not fusion.cuttable:
                raise
            return self._fitting(required, fusion.cuttable, over)
        if self._probing or not fusion.has_weighed:
            return plan
        rough = sum(map(fusion.seconds, {*self._roots, *required}))
        expected = rough / self._weigher.slots
        if plan.seconds < _MISLED_FACTOR * expected + _PLANNING_SECONDS:
            _log.debug("keep the plan of %.3g s, near %.3g s", plan.seconds, expected)
            return plan
        _log.debug("plan again in full: %.3g s, not %.3g s", plan.seconds, expected)
        try:
            other = self._planned_fully(required)
        except (OverBudgetError, TangledError) as error:
            _log.debug("keep the first plan: the second raised %r", error)
            return plan
        weights = self._weight(plan), self._weight(other)
        _log.debug("keep the faster of two plans, of %.3g s and %.3g s", *weights)
        return plan if weights[0] <= weights[1] else other

    def _fitting(
        self, required: set[Node], cuttable: set[Node], over: OverBudgetError
    ) -> Pipeline:
        """Try to fit the budget by full estimates, and then with no fusion at all."""
        for how, cuts in ("in full", required), ("without fusion", required | cuttable):
            _log.debug("plan again %s: %s needs %d bytes", how, over.stage, over.needed)
            try:
                return self._planned_fully(cuts)
            except OverBudgetError as error:
                over = min(over, error, key=lambda x: x.needed)
            except TangledError:
                continue
        raise over

    def _weight(self, plan: Pipeline) -> float:
        """Return a plan's seconds, with scratch storage penalised as in fusion."""
        seconds, penalty = 0.0, self._placement.penalty
        for stage, bindings in zip(plan.stages, plan.bindings, strict=True):
            pairs = zip(bindings.results, stage.keepings, strict=True)
            stored = [node for node, keeping in pairs if keeping == "scratch"]
            seconds += stage.seconds * max(map(penalty, stored), default=1)
            seconds += stage.scratch_bytes * rates.WRITE_BYTE / self._weigher.slots
        return seconds

    def _planned_fully(self, required: Collection[Node]) -> Pipeline:
        return self._planned(self._weigher.fusion(self._roots, required, False), False)

    def _planned(self, fusion: Fusion, rough: bool) -> Pipeline:
        """Merge and tile the stages, once none repeats another's work at a loss."""
        cuts = fusion.cuts()
        if fusion.has_weighed and fusion.misjudges(cuts):
            _log.debug("weigh again, with a node that several reductions read in place")
            fusion = self._weigher.fusion(self._roots, cuts, rough)
            cuts = fusion.cuts()
        while True:
            seconds = partial(self._weigher.group_seconds, cuts)
            forced = self._machine.options.merge
            groups = merged(self._goals(cuts), cuts, seconds, forced)
            if not (repeated := self._repeated(groups, cuts, fusion)):
                return self._pipeline(groups, cuts)
            fusion = self._weigher.fusion(self._roots, cuts | repeated, rough)
            cuts = fusion.cuts()

    def _repeated(
        self, groups: Sequence[Group], materialised: Collection[Node], fusion: Fusion
    ) -> set[Node]:
        """Find the uppermost reductions that several stages would compute at a loss."""
        times: Counter[Node] = Counter()
        for group in groups if len(groups) > 1 else ():
            ends = ends_of(group, materialised)
            roots = [node for node, _ in group if node not in ends]
            times.update(
                x for x in in_order(roots, ends) if x.reduces and x not in ends
            )
        found = set()
        for node, count in times.items():
            if count > 1 and node.has_known_shape:
                saved = (count - self._placement.penalty(node)) * fusion.seconds(node)
                cost = self._placement.seconds(node)
                if saved > cost:
                    found.add(node)
                _log.debug(
                    "%s %s, which %d stages need: storing it saves %.3g s for %.3g s",
                    "materialise" if saved > cost else "recompute",
                    *(node, count, saved, cost),
                )
        return found - set(in_order([x for node in found for x in node.operands]))

    def _pipeline(
        self, groups: Sequence[Group], materialised: Collection[Node]
    ) -> Pipeline:
        """Place the results of each stage in turn, and tile it in the room left."""
        machine, driver, placement = self._machine, self._driver, self._placement
        last_use = {
            x: n for n, group in enumerate(groups) for x in needs(group, materialised)
        }
        layouts: dict[Node, Layout] = {}
        alive: dict[Node, int] = {}
        stages, all_bindings, peak, alone = [], [], 0, True
        for number, group in enumerate(groups):
            places = [self._place(goal, alive) for goal in group]
            held = sum(alive.values())
            if machine.distributed and driver is not None:
                held = placement.allowance if materialised else 0
            sinks = [sink for _, sink in places]
            stage_ir, bindings = self._weigher.lower(
                group, sinks, materialised, layouts.get
            )
            alone &= all(sink.kind == "stored" for sink in sinks)
            stage = self._tiled(stage_ir, held, alone, number, len(groups))
            stage = replace(stage, keepings=tuple(x for x, _ in places))
            stages.append(stage)
            all_bindings.append(bindings._replace(outputs=tuple(x for _, x in group)))
            peak = max(peak, held + stage.task_memory)
            for n, (node, output) in enumerate(group):
                if output is None:
                    layouts[node] = placement.layout_of_result(node, stage, n)
            if not machine.distributed:  # On a cluster, stages overlap.
                alive = {x: n for x, n in alive.items() if last_use[x] > number}
        if machine.distributed:
            peak = max((x.task_memory for x in stages), default=0) + sum(alive.values())
        return Pipeline(
            tuple(stages),
            tuple(all_bindings),
            machine,
            peak + self._reserved,
            placement.frugal,
            self._marked,
        )

    def _place(self, goal: Goal, alive: dict[Node, int]) -> tuple[Keeping, Sink]:
        """Choose where a goal goes, and add any memory that it takes to ``alive``."""
        if goal.output is not None:
            return "output", self._request.sinks[goal.output]
        node, held, placement = goal.node, sum(alive.values()), self._placement
        keeping, sink = placement.place(node, held)
        _log.debug(
            "place %s in %s: it has %d bytes, beside %d of the %d allowed in memory",
            *(node, keeping, node.nbytes, held, placement.allowance),
        )
        if keeping != "scratch" and self._driver is not None:
            alive[node] = placement.per_worker(node)
        return keeping, sink

    def _tiled(
        self, stage_ir: StageIR, held: int, alone: bool, number: int, count: int
    ) -> Stage:
        """Tile one of ``count`` stages, beside ``held`` bytes of intermediates.

        ``alone`` says that it and all earlier stages leave their results in storage.
        """
        machine = self._placement.machine_beside(held)
        key = stage_ir, replace(machine, memory=0, seated=alone)
        room, like = self._stages.get(key, (0, None))
        if like is not None and like.task_memory <= machine.memory <= room:
            return like
        effort = 1 / count**0.5
        stage = best_stage(stage_ir, machine, effort, self._driver is not None, alone)
        if stage.task_memory > machine.memory:
            share = 1 - held / max(1, self._machine.memory - self._reserved)
            share = share if self._machine.distributed else 1
            name = f"stage {number + 1} of {count}" if count > 1 else "its one stage"
            needed = self._reserved + ceil(stage.task_memory / share)
            name += f", {stage.equation}{stage_ir.whole_axes_note}"
            raise OverBudgetError(needed, name)
        if not stage_ir.selects:  # A selection may fill all of its room.
            self._stages[key] = machine.memory, stage
        return stage


def _has_work(node: Node) -> bool:
    return bool((node if node.has_known_shape else node.operands[0]).size)

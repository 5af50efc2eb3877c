"""Turns a program into its stages, for one budget and machine.

The planner orders the contractions (``order``), chooses which nodes are materialised
and which stages are merged (``fusion``), and then places and tiles each stage
(``assembly`` and ``tiling``).
"""

from __future__ import annotations

import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from math import prod

from contractile.ir import Node, in_order, transform
from contractile.kernels.matrix_layouts import stackings
from contractile.partition import local_copies
from contractile.partition.assembly import Assembler, OverBudgetError, Stages
from contractile.partition.cost import rates
from contractile.partition.fusion.candidates import FusionCandidates
from contractile.partition.fusion.merging import Goal
from contractile.partition.fusion.weighing import Weigher
from contractile.partition.long_axes import LongAxes
from contractile.partition.lowering.fused_joins import with_fused_joins
from contractile.partition.lowering.shuffles import with_shuffles
from contractile.partition.lowering.virtual_inputs import (
    with_fused_forms,
)
from contractile.partition.order.paths import forget_paths
from contractile.partition.order.selection import OrderSelection
from contractile.partition.pipeline import Pipeline
from contractile.partition.placement import Placement
from contractile.partition.plan_cache import REPEATED
from contractile.partition.rechunking import (
    copy_of,
    intermediate_cells,
    is_bound_by_cells,
    rereads,
)
from contractile.partition.request import Driver, Machine, Request
from contractile.partition.scratch_cells import cells_in_scratch, fitted_cells
from contractile.partition.stage import Stage
from contractile.partition.tiling.refining import is_better_shared, is_capped
from contractile.partition.tiling.stage_costs import forget_stages

_log = logging.getLogger(__name__)
# Other cells take two more plans to find, and must save this much of a longer job.
_WORTH_FITTING, _GAIN_OF_CELLS = 2.0, 0.95


def forget_plans() -> None:
    """Empty the caches, so that the next plan is made from nothing."""
    forget_stages()
    REPEATED.clear()
    stackings.cache_clear()
    forget_paths()


class Planner:
    """Gives a program forms that suit the budget, and copies where they save reads.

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
        self._request, self._probing = request, probing
        self._machine, self._driver = machine, driver
        self._placement = placement = Placement(machine, driver, reserved)
        self._weigher = weigher = Weigher(request, machine, placement)
        self._assembler = Assembler(
            request.sinks, machine, driver, reserved, weigher, stages
        )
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
        placement.cells |= {
            y: request.cells[x] for x, y in self._marked if x in request.cells
        }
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
        plan = self._uncapped(self._in_fitted_cells(plan))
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

    def _in_fitted_cells(self, plan: Pipeline) -> Pipeline:
        """Give intermediates in scratch storage cells that suit their stages' tiles."""
        placement = self._placement
        settled = placement.stored.union(placement.cells)
        nodes = list(cells_in_scratch(plan))
        if any(rereads(x) and 2 * x.times.reading > plan.seconds for x in plan.stages):
            nodes += placement.pairwise  # The usual cells may be why they are fused.
        usual = (
            placement.place(x, placement.allowance)[1].cells
            for x in nodes
            if x not in settled
        )
        if plan.seconds < _WORTH_FITTING or all(prod(x) == 1 for x in usual):
            return plan
        before = self._staged, placement.cells
        with suppress(OverBudgetError):
            placement.any_cells = True
            free = self._plan()
            placement.any_cells = False
            cells = {x: y for x, y in fitted_cells(free).items() if x not in settled}
            self._staged = self._staged | _intermediates(free)
            placement.cells = placement.cells | cells
            other = self._plan()
            gains = other.seconds < _GAIN_OF_CELLS * plan.seconds
            _log.debug(
                "%s the cells %s: %.3g s, against %.3g s",
                *("chose" if gains else "refused", cells, other.seconds, plan.seconds),
            )
            if gains:
                return other
        placement.any_cells = False
        self._staged, placement.cells = before
        return plan

    def _uncapped(self, plan: Pipeline) -> Pipeline:
        """Give an intermediate to each output whose chunks are too few to share out, or
        make its tasks read too much.

        One task must write a whole chunk. The intermediate's tiles may be smaller, and
        a short last stage gathers them.
        """

        def is_held_back(stage: Stage) -> bool:
            on_a_cluster = self._machine.distributed
            return is_capped(stage, self._machine) or (
                on_a_cluster and is_bound_by_cells(stage)
            )

        capped = {
            node
            for node, number in self._outputs
            if number is not None
            and prod(self._request.sinks[number].cells) > 1
            and is_held_back(plan.stages[plan.places[number][0]])
        }
        if self._request.ragged or not capped - self._staged:
            return plan
        before, self._staged = self._staged, self._staged | capped
        with suppress(OverBudgetError):
            other = self._plan()
            gains = is_better_shared(other, plan)
            _log.debug(
                "%s tiles smaller than the output's chunks: %.3g s, against %.3g s",
                *("chose" if gains else "refused", other.seconds, plan.seconds),
            )
            if gains:
                return other
        self._staged = before
        return plan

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
        self._staged = moved(self._staged | inputs | _intermediates(plan))
        placement.stored = moved(placement.stored)
        placement.pairwise = moved(placement.pairwise)
        placement.cells = {new.get(x, x): y for x, y in placement.cells.items()}
        weigher.sinks = {new[x]: sink for x, sink in weigher.sinks.items()}

    def _plan(self) -> Pipeline:
        given = self._weigher, self._assembler, self._machine.options, self._probing
        plan = FusionCandidates(self._outputs, *given).best(self._staged)
        return replace(plan, marked=self._marked)


def _intermediates(plan: Pipeline) -> set[Node]:
    made = (zip(x.results, x.outputs, strict=True) for x in plan.bindings)
    return {node for each in made for node, output in each if output is None}


def _has_work(node: Node) -> bool:
    return bool((node if node.has_known_shape else node.operands[0]).size)

"""Turns groups of goals into a pipeline: places their results, and tiles them."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from math import ceil

from contractile.ir import Node
from contractile.partition.fusion.merging import Goal, Group, needs
from contractile.partition.fusion.weighing import Weigher
from contractile.partition.lowering.stage_ir import StageIR
from contractile.partition.pipeline import Pipeline
from contractile.partition.request import Driver, Layout, Machine, Sink
from contractile.partition.stage import Keeping, Stage
from contractile.partition.tiling.refining import (
    for_uneven_workers,
    is_affordable,
    is_long,
)
from contractile.partition.tiling.stage_costs import best_stage, stage_in_teams

_log = logging.getLogger(__name__)

Stages = dict[tuple[StageIR, Machine], tuple[int, Stage]]
"""The stages that were tiled for one job, each after the bytes that it was allowed. A
stage that fits in fewer bytes is used for that smaller budget too."""


class OverBudgetError(Exception):
    """The stage with this description needs a budget of about ``needed`` bytes."""

    def __init__(self, needed: int, stage: str) -> None:
        self.needed, self.stage = needed, stage


class Assembler:
    """Tiles stages in the order in which they run, counting what earlier ones leave."""

    def __init__(
        self,
        sinks: Sequence[Sink],
        machine: Machine,
        driver: Driver | None,
        reserved: int,
        weigher: Weigher,
        stages: Stages,
    ) -> None:
        self._sinks, self._weigher, self._stages = sinks, weigher, stages
        self._machine, self._driver, self._reserved = machine, driver, reserved
        self._placement = weigher.placement
        self._refines = machine.distributed and driver is not None
        self._finer = cache(for_uneven_workers)

    def pipeline(
        self, groups: Sequence[Group], materialised: Collection[Node]
    ) -> Pipeline:
        """Place the results of each stage in turn, and tile it in the room left.

        On a cluster, stages are cut finer for uneven workers. Finer blocks change the
        stages that read them, so they are kept only if the whole plan can afford them.

        An exchange has a piece for each pair of a writing and a reading task. If those
        hold up the scheduler, both sides are tried in teams, which have fewer tasks.
        """
        plan = self._assembled(groups, materialised, keeps_blocks=True)
        if self._refines and self._machine.threads > 1 and plan.waits_for_pieces:
            with suppress(OverBudgetError):
                other = self._assembled(groups, materialised, True, in_teams=True)
                seconds = other.seconds, plan.seconds
                _log.debug("keep the faster: %.3g s in teams, or %.3g s", *seconds)
                return other if seconds[0] < seconds[1] else plan
        if self._refines and any(map(self._may_have_finer_blocks, plan.stages)):
            with suppress(OverBudgetError):
                finer = self._assembled(groups, materialised, keeps_blocks=False)
                return finer if is_affordable(finer, plan) else plan
        return plan

    def _may_have_finer_blocks(self, stage: Stage) -> bool:
        """Tell whether a stage has blocks that take much longer to make than to move.

        If a worker has several, Dask may move one while the worker makes the next.
        """
        machine, kept = self._machine, enumerate(stage.keepings)
        nbytes = sum(stage.nbytes(n) for n, keeping in kept if keeping == "blocks")
        moving = nbytes / (machine.workers * machine.link_rate) * machine.several_hosts
        return nbytes > 0 and is_long(stage) and 2 * moving < stage.seconds

    def _assembled(
        self,
        groups: Sequence[Group],
        materialised: Collection[Node],
        keeps_blocks: bool,
        in_teams: bool = False,
    ) -> Pipeline:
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
                held = placement.held_on_a_worker(materialised)
            sinks = [sink for _, sink in places]
            stage_ir, bindings = self._weigher.lower(
                group, sinks, materialised, layouts.get
            )
            alone &= all(sink.kind == "stored" for sink in sinks)
            stage = self._tiled(stage_ir, held, alone, number, len(groups))
            keepings = tuple(x for x, _ in places)
            if in_teams and ("blocks" in keepings or stage.pieces):
                room = placement.machine_beside(held)
                other = stage_in_teams(stage_ir, room, 1 / len(groups) ** 0.5)
                stage = other if other.task_memory <= room.memory else stage
            if self._refines:
                keeps_tiles = keeps_blocks and "blocks" in keepings
                stage = self._finer(stage, placement.machine_beside(held), keeps_tiles)
            stage = replace(stage, keepings=keepings, held_bytes=sum(alive.values()))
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
        )

    def _place(self, goal: Goal, alive: dict[Node, int]) -> tuple[Keeping, Sink]:
        """Choose where a goal goes, and add any memory that it takes to ``alive``."""
        if goal.output is not None:
            return "output", self._sinks[goal.output]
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

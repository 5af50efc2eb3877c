"""Tries several ways to cut a program into stages, and keeps the fastest that fits."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial

from contractile.ir import Node, in_order
from contractile.partition.assembly import Assembler, OverBudgetError
from contractile.partition.cost import rates
from contractile.partition.cost.bounds import least_seconds, reading_seconds
from contractile.partition.fusion.materialisation import Fusion
from contractile.partition.fusion.merging import Goal, Group, ends_of, merged
from contractile.partition.fusion.repeated_totals import repeated_totals
from contractile.partition.fusion.rounds import between_rounds
from contractile.partition.fusion.row_passes import cuts_between_passes
from contractile.partition.fusion.weighing import Weigher
from contractile.partition.lowering.loop_nest import TangledError
from contractile.partition.lowering.virtual_inputs import (
    needing_stages,
)
from contractile.partition.options import Options
from contractile.partition.pipeline import Pipeline

_log = logging.getLogger(__name__)
# Rough estimates have misled the fusion if the plan takes so many times as long as
# they said, and longer by more than it costs to plan again.
_MISLED_FACTOR, _PLANNING_SECONDS = 1.6, 0.1
# A job that is long beside any planning is planned again for a smaller gain.
_LONG_MISLED_FACTOR, _LONG_SECONDS = 1.15, 60


class FusionCandidates:
    """Plans one set of outputs. If ``probing``, it matters only whether a plan fits."""

    def __init__(
        self,
        outputs: Sequence[Goal],
        weigher: Weigher,
        assembler: Assembler,
        options: Options,
        probing: bool,
    ) -> None:
        self._outputs, self._roots = outputs, [goal.node for goal in outputs]
        self._weigher, self._placement = weigher, weigher.placement
        self._assembler, self._options, self._probing = assembler, options, probing

    def best(self, staged: set[Node]) -> Pipeline:
        """Return the faster of a plan in passes over rows and a weighed one.

        The ``staged`` nodes are materialised in any case.
        """
        required = needing_stages(self._roots) | self._placement.stored | staged
        in_passes = self._in_passes(required)
        if in_passes is None:
            return self._weighed_with_totals(required)
        if self._probing or self._is_one_good_pass(in_passes):
            return in_passes
        try:
            weighed = self._weighed_with_totals(required)
        except OverBudgetError:
            return in_passes
        weights = self._weight(weighed), self._weight(in_passes)
        _log.debug("keep the faster: %.3g s weighed, or %.3g s in passes", *weights)
        return weighed if weights[0] <= weights[1] else in_passes

    def _in_passes(self, required: set[Node]) -> Pipeline | None:
        """Plan as few passes over the rows as can be, if that applies and fits."""
        options = self._options
        if options.materialise or options.merge or self._weigher.begun:
            return None
        if (cuts := cuts_between_passes(self._roots, required)) is None:
            return None
        groups = merged(self._goals(cuts), cuts, lambda _: 0.0, forced=lambda: True)
        try:
            return self._assembler.pipeline(groups, cuts)
        except (OverBudgetError, TangledError) as error:
            _log.debug("do not plan in passes over the rows: that raised %r", error)
            return None

    def _is_one_good_pass(self, plan: Pipeline) -> bool:
        """Tell whether one stage does nearly all the work, and near its lower bound."""
        stage_ir = max(plan.stages, key=lambda x: x.seconds).stage_ir
        least = least_seconds(stage_ir) + reading_seconds(stage_ir, plan.machine)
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
        if plan.seconds < min(
            _MISLED_FACTOR * expected + _PLANNING_SECONDS,
            _LONG_MISLED_FACTOR * expected + _LONG_SECONDS,
        ):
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

    def _weighed_with_totals(self, required: set[Node]) -> Pipeline:
        """Weigh a plan. If each of its tasks computes some total again, weigh one that
        stores the total too, and return the faster."""
        plan = self._weighed(required)
        if self._probing or self._options.materialise:
            return plan
        if not (totals := repeated_totals(plan) - required):
            return plan
        made = (zip(x.results, x.outputs, strict=True) for x in plan.bindings)
        cuts = {node for pairs in made for node, output in pairs if output is None}
        try:
            other = self._weighed(required | cuts | totals)
        except OverBudgetError:
            return plan
        weights = self._weight(plan), self._weight(other)
        _log.debug("keep the faster: %.3g s, or %.3g s with totals stored", *weights)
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
            forced = self._options.merge
            groups = merged(self._goals(cuts), cuts, seconds, forced)
            if not (repeated := self._repeated(groups, cuts, fusion)):
                return self._assembler.pipeline(groups, cuts)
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

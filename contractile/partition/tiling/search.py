"""The search for a stage's tiles, panels and slices.

It runs one ``Descent`` twice. The first run chooses the slices as if one thread ran the
whole stage, and the second chooses tiles and panels around them and may change them.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import inf, prod

from contractile.kernels import processor
from contractile.partition.cost import link, read_ahead
from contractile.partition.cost.bounds import (
    least_seconds,
    reading_seconds,
    repeated_seconds,
)
from contractile.partition.cost.tile_model import TileModel
from contractile.partition.cost.time import writing_seconds
from contractile.partition.lowering.loop_nest import LoopNest
from contractile.partition.tiling import tile_candidates
from contractile.partition.tiling.descent import Descent, Moves
from contractile.partition.tiling.grids import grid_tiles, repeated_bytes
from contractile.partition.tiling.moves import Neighbours
from contractile.partition.tiling.objectives import (
    MOST_PANEL_SECONDS,
    SYMMETRIC_SHARE,
    SliceObjective,
    TileObjective,
)
from contractile.partition.tiling.slice_candidates import candidate_slices
from contractile.partition.tiling.tile_shapes import PANEL, SLICE, TILE, Rules, Tiling

_log = logging.getLogger(__name__)

ROUGH_EFFORT = 0.1
"""The effort of a search whose result serves only to compare stages."""
_MOST_TRIALS = 1200
# A stage of more ops or loops than this is slower to estimate, and gets fewer trials.
_USUAL_OPS, _USUAL_LOOPS = 24, 10
# A stage this short is not worth a second task, unless it gathers many Dask blocks.
_ONE_TASK_SECONDS, _MOST_BLOCKS = 2.5e-3, 256
# Slices that have to be cut further than any candidate take so many times as long.
_UNFIT = 2
# A grid is good if no tiling could save more than this share of its time.
_NEAR_GRID = 0.25
# So many tilings in full waves get panels of their own before they are compared.
_RIVALS = 4
# To shorten panels of over so many bytes, a pass may lose this share of its time,
# divided by its threads, since each panel takes the GIL.
_LONG_PANEL_BYTES, _SHORT_PANEL_DELAY = 20 * 2**20, 0.06
# A step must leave at most this share of their bytes.
_SHORTER = 0.65


def choose(model: TileModel, effort: float) -> Tiling:
    """Return the fastest tiling found that fits the budget, or else the smallest."""
    if (forced := model.machine.options.tiling) is not None:
        rules = Rules(model.nest_builder)
        _log.debug("tiling: forced by the options")
        return rules.valid(Tiling(*forced(list(rules.sizes))))
    return _Search(model, effort).best()


def rough_seconds(model: TileModel) -> float:
    """Estimate one thread's time from candidate slices alone, to compare stages."""
    return _Search(model, ROUGH_EFFORT).rough_seconds()


class _Search:
    def __init__(self, model: TileModel, effort: float) -> None:
        self._model, self._stage_ir = model, model.stage_ir
        self._effort = effort
        self._rules = rules = Rules(model.nest_builder)
        self._neighbours = Neighbours(model, rules)
        self._whole = rules.valid(Tiling(rules.sizes, rules.sizes, rules.sizes))
        self._least = least_seconds(model.stage_ir) / model.machine.team
        ops, loops = len(model.nest_builder.reference.items), len(rules.sizes) or 1
        speed = min(1, _USUAL_OPS / ops, (_USUAL_LOOPS / loops) ** 2)
        self._for_one_task = self._is_for_one_task()
        most = _MOST_TRIALS * speed * min(1, 2 * effort)
        self._descent = partial(
            Descent,
            effort=effort * speed,
            most_trials=1 if self._for_one_task else most,
        )

    def rough_seconds(self) -> float:
        model, machine = self._model, self._model.machine
        objective = SliceObjective(model, self._least, rough=True)
        best = self._descent(objective).run(self._slice_candidates(objective))
        seconds = reading_seconds(self._stage_ir, machine) + objective.seconds(best)
        copies = 1 if machine.distributed else machine.threads  # A team has one.
        panels = model.slices.least_panel_bytes(model.sliced(best))
        fits = copies * panels <= machine.memory
        return seconds if fits else _UNFIT * seconds

    def best(self) -> Tiling:
        model = self._model
        start = self._best_slices()
        objective = TileObjective(model, self._ideal_seconds(start))
        stage_ir = self._stage_ir
        has_rings = model.machine.seated and not stage_ir.mirror
        has_rings &= bool(stage_ir.parallel and stage_ir.summed)
        if has_rings:  # The largest tiles are not given up to read ahead.
            objective = replace(objective, hidden_weight=1)
        descent = self._descent(objective)
        best = descent.run(self._tile_candidates(start, objective), self._all_moves)
        if not model.fits(best):  # The penalty may have been too weak to decide.
            fitting = list(filter(model.fits, model.estimates))
            best = min(fitting or [best], key=objective.cost)
        if not model.fits(best):
            best = min(model.estimates, key=lambda x: model.estimate(x).memory)
        elif has_rings and self._effort > ROUGH_EFFORT:
            best = self._with_rings(best, objective)
        elif not (model.machine.distributed or self._rereads(best)):
            best = self._with_short_panels(best, objective)
        if _log.isEnabledFor(logging.DEBUG):
            self._log_outcome(best, objective, descent)
            self._log_kernels(best)
        return best

    def _with_short_panels(self, found: Tiling, objective: TileObjective) -> Tiling:
        """Halve a pass's long panels, while that reads no more and costs little.

        Longer ones always gain a trifle, so its memory would grow with its length.
        """
        model = self._model
        most = objective.cost(found) + _SHORT_PANEL_DELAY / max(
            2, model.machine.threads
        )
        while (now := model.estimate(found)).panel_bytes > _LONG_PANEL_BYTES:
            knobs = ((PANEL, n) for n in self._rules.open(found, PANEL))
            shorter = [
                tiling
                for knob in knobs
                for tiling in self._neighbours.scaled(knob, [0.5], found)
                if model.estimate(tiling).panel_bytes <= _SHORTER * now.panel_bytes
                and model.estimate(tiling).bytes_read <= now.bytes_read
                and model.fits(tiling)
                and objective.cost(tiling) <= most
            ]
            if not shorter:
                break
            found = min(shorter, key=objective.cost)
        return found

    def _with_rings(self, found: Tiling, objective: TileObjective) -> Tiling:
        """Return the fastest tiling that moves no more bytes, with reading ahead.

        The best tiles in full waves take part, each with panels that suit it.
        """
        model, steps = self._model, partial(self._neighbours.steps, [PANEL])
        if objective.possible_gain(found) <= 0:
            return found
        most = model.estimate(found).bytes_moved

        def is_allowed(tiling: Tiling) -> bool:
            return model.fits(tiling) and model.estimate(tiling).bytes_moved <= most

        waves = tile_candidates.in_full_waves(model, self._rules, found)
        rivals = [
            found,
            *sorted(filter(is_allowed, waves), key=objective.cost)[:_RIVALS],
        ]
        goal = replace(objective, hidden_weight=0)
        rivals += [self._descent(goal).run([x], lambda _: [steps]) for x in rivals]
        return min(filter(is_allowed, rivals), key=goal.cost)

    def _best_slices(self) -> Tiling:
        objective = SliceObjective(self._model, self._least)
        moves = self._neighbours.slice_moves
        best = self._descent(objective).run(self._slice_candidates(objective), moves)
        # Repeating a product may cease only when several loops are whole at once.
        fewest = self._products(self._model.nest_builder.of(frozenset()))
        repeats = self._products(self._model.sliced(best).nest) > fewest
        if repeats and objective.possible_gain(best) > 0:
            from_whole = self._descent(objective).run([self._whole], moves)
            return min(best, from_whole, key=objective.cost)
        return best

    def _products(self, nest: LoopNest) -> int:
        ops = (self._stage_ir.op(x.slot) for x in nest.items if x.operands)
        return sum(op.kind == "product" for op in ops)

    def _slice_candidates(self, objective: SliceObjective) -> Iterator[Tiling]:
        """Yield the heuristic slices, but for those that cannot beat an earlier one."""
        model, fastest = self._model, inf
        if self._for_one_task:
            yield self._whole
        for shrinking in candidate_slices(model.slices):
            for lengths in shrinking:
                tiling = self._rules.valid(self._whole._replace(slice=lengths))
                if fastest < inf and repeated_seconds(
                    model.nest_builder, tiling.slice
                ) > (fastest * model.machine.team):
                    break
                yield tiling
                fastest = min(fastest, objective.seconds(tiling))
                if model.sliced(tiling).seconds > 2 * fastest:
                    break  # Smaller slices of the same shape would lose more.

    def _tile_candidates(
        self, start: Tiling, objective: TileObjective
    ) -> Iterator[Tiling]:
        """Yield tilings around the slices of ``start``, the likeliest first."""
        model, rules = self._model, self._rules
        if self._for_one_task:
            yield start
        tried = [start]
        seconds = objective.least / model.machine.slots
        for tile, panels in tile_candidates.for_threads(model, start, seconds):
            tilings = (rules.valid(Tiling(tile, x, start.slice)) for x in panels)
            tried.append(min(tilings, key=objective.cost))
            yield tried[-1]
        if model.machine.distributed:
            yield tile_candidates.within_blocks(model, rules, start)
            tried.append(self._on_a_grid(start, objective))
            yield tried[-1]
        yield start
        best = min(tried, key=objective.cost)
        suffices = model.fits(best) and not self._rereads(best)
        if not suffices:
            yield from tile_candidates.for_halos(model, rules)
        if model.machine.distributed:
            suffices = self._is_good_grid(best, objective)
        if not (suffices or model.fits(start)):
            shrunk = self._shrunk(start, replace(objective, smooth=True))
            yield min([shrunk, *self._neighbours.recounts(shrunk)], key=objective.cost)

    def _on_a_grid(self, start: Tiling, objective: TileObjective) -> Tiling:
        """Return the best grid of tiles, with panels that have grown from the slices.

        It stays inside the budget on the way, so no slice is given up to get there.
        """
        model, rules = self._model, self._rules
        tilings = [
            rules.valid(Tiling(tile, panel, start.slice))
            for tile in grid_tiles(model, rules, start.slice)
            for panel in tile_candidates.least_panels(model, tile, start.slice)
        ]
        steps = partial(self._neighbours.steps, [PANEL])
        return self._descent(objective).run(tilings, lambda _: [steps])

    def _is_good_grid(self, tiling: Tiling, objective: TileObjective) -> bool:
        """Tell whether a descent from far over the budget is not worth its time."""
        share = objective.possible_gain(tiling) / self._model.estimate(tiling).seconds
        if self._effort <= ROUGH_EFFORT:
            return share < inf
        return share < _NEAR_GRID and not self._model.machine.seated

    def _shrunk(self, start: Tiling, objective: TileObjective) -> Tiling:
        """Return a good tiling inside the budget, from one that is far over it."""
        model = self._model

        def stepped(
            tiling: Tiling, *levels: int, goal: TileObjective = objective
        ) -> Tiling:
            steps = partial(self._neighbours.steps, levels)
            return Descent(goal, inf, inf).run([tiling], lambda _: [steps])

        best = stepped(start, TILE, PANEL)
        if self._rereads(best):  # Tiles were cut first, perhaps across the rows.
            by_panels = stepped(stepped(start, PANEL), TILE, PANEL)
            best = min(best, by_panels, key=objective.cost)
        for strictness in (3, 18, 108, 648, 3888):
            if not model.fits(best):
                goal = replace(objective, strictness=strictness)
                best = stepped(best, TILE, PANEL, SLICE, goal=goal)
        squares = tile_candidates.squares(model, self._rules, start)
        best = min(best, *squares, key=objective.cost)
        return self._descent(objective).run([best], self._all_moves)

    def _all_moves(self, tiling: Tiling) -> Iterator[Moves]:
        """Yield the sets of moves for one pass, those that gain most often first."""
        model, rules = self._model, self._rules
        stored = any(x.layout.home == "stored" for x in self._stage_ir.inputs)
        one_panel = model.sliced(self._whole._replace(slice=tiling.slice))
        long = one_panel.seconds > MOST_PANEL_SECONDS
        levels = [TILE, PANEL] if stored or long or not model.fits(tiling) else [TILE]
        yield partial(self._neighbours.steps, levels)
        if model.machine.seated and model.fits(tiling):
            yield partial(tile_candidates.in_full_waves, model, rules)
        yield from self._neighbours.slice_moves(tiling)
        yield from self._neighbours.trades(tiling)

    def _ideal_seconds(self, start: Tiling) -> float:
        """Return one thread's time to compute with these slices, and to read and write
        everything once, or on a cluster as often as its workers must."""
        model, stage_ir, machine = self._model, self._stage_ir, self._model.machine
        seconds = model.sliced(start).seconds
        seconds *= SYMMETRIC_SHARE if stage_ir.mirror else 1
        reading = reading_seconds(stage_ir, machine) / machine.team
        if machine.workers > 1 and link.carries_reads(stage_ir, machine):
            nbytes = repeated_bytes(model, self._rules)
            reading += nbytes * link.byte_seconds(machine, machine.slots)
            reading -= read_ahead.HIDDEN_SHARE * min(seconds, reading)
        for result in stage_ir.results:
            nbytes = prod(stage_ir.shape(result)) * result.dtype.itemsize
            seconds += writing_seconds(result.sink, nbytes, 1, machine, machine.slots)
        fetching = link.fetching_seconds(stage_ir, machine)
        return seconds + reading + fetching * machine.slots

    def _rereads(self, tiling: Tiling) -> bool:
        """Whether the tiling reads much more than one pass over each input would."""
        stored = (x for x in self._stage_ir.inputs if x.layout.home == "stored")
        once = sum(x.nbytes * max(1, x.layout.spread) for x in stored)
        return self._model.estimate(tiling).bytes_read > 1.5 * once

    def _is_for_one_task(self) -> bool:
        """Whether the stage is so short that it runs whole, if that fits."""
        stage_ir = self._stage_ir
        if self._least > _ONE_TASK_SECONDS:
            return False
        sizes = ((x.layout.sparsity, prod(x.shape)) for x in stage_ir.inputs)
        points = sum(sparsity.scanned if sparsity else n for sparsity, n in sizes)
        seconds = 0.0
        for op in stage_ir.ops:
            points += prod(op.sizes[: op.rank]) * 2
            rate = processor.multiply_add(op.dtype) / 2
            seconds += stage_ir.op_flops(op) * (rate if op.formula is None else 5e-10)
        return seconds + points * 2e-9 < _ONE_TASK_SECONDS and all(
            prod(map(len, each.layout.edges)) <= _MOST_BLOCKS
            for each in stage_ir.inputs
            if each.layout.home == "tasks"
        )

    def _log_kernels(self, best: Tiling) -> None:
        """Log the kernel of each op on the chosen slices, and those that it beat."""
        sliced, backend = self._model.sliced(best), self._model.slices.steps.backend
        for index, estimate in sliced.steps.items():
            slot = sliced.nest.items[index].slot
            offered = backend.kernels_for(self._stage_ir.op(slot))
            others = [type(x).__name__ for x in offered if x != estimate.kernel]
            _log.debug(
                "chose %s of the back end %s for %%%d, at %.3g s a slice; %s",
                *(type(estimate.kernel).__name__, backend.name, slot, estimate.seconds),
                f"slower or unfit: {', '.join(others)}"
                if others
                else "no other takes it",
            )

    def _log_outcome(
        self, best: Tiling, objective: TileObjective, descent: Descent
    ) -> None:
        """Log the chosen tiling, why the search ended, and the nearest that lost."""
        model = self._model
        if not model.fits(best):
            why = "nothing fits, so it is the smallest"
        elif descent.stopped:
            why = "further trials would cost more than they could save"
        else:
            why = "no move improves it"
        ideal = objective.least / model.machine.slots
        _log.debug(
            "chose %s, against an ideal of %.3g s, of %d tried: %s",
            *(model.describe(best), ideal, len(model.estimates), why),
        )
        others = [x for x in model.estimates if x != best]
        slower = sorted(filter(model.fits, others), key=objective.cost)
        for tiling in slower[:2]:
            _log.debug("refused %s: no better", model.describe(tiling))
        over = [x for x in others if not model.fits(x)]
        for tiling in sorted(over, key=lambda x: model.estimate(x).seconds)[:1]:
            _log.debug(
                "refused %s: over the %.3g MB that the stage has",
                *(model.describe(tiling), model.machine.memory / 1e6),
            )

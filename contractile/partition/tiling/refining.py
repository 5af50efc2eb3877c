"""Cuts a stage's tiles finer, so that Dask can share them out on a cluster.

The search finds the tiling that is fastest on even workers, which has about one task
for each thread. A slow worker would then hold up the whole stage, and one that joins
would get nothing. Finer tasks insure against both, at the price of reading inputs again
or of adding more partial sums. The time model gives that price, and a few percent is
the most that is paid.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import permutations, product
from math import ceil, inf, log, prod

from contractile.contraction import Label
from contractile.partition.cost import link
from contractile.partition.cost.slice_model import SliceModel
from contractile.partition.cost.tile_model import Estimate, TileModel
from contractile.partition.lowering.stage_ir import StageIR
from contractile.partition.pipeline import Pipeline
from contractile.partition.request import Machine
from contractile.partition.stage import Stage, stage_of
from contractile.partition.tiling.descent import Descent, Moves
from contractile.partition.tiling.moves import Neighbours
from contractile.partition.tiling.tile_shapes import PANEL, SLICE, TILE, Rules, Tiling

_log = logging.getLogger(__name__)

# This share of the time on even workers may be given up for finer tasks.
_MOST_DELAY = 0.025
# Rereading weighs more in a short job, which may lose these seconds instead, up to this
# share of its time.
_TRIFLING_SECONDS, _MOST_TRIFLING = 0.6, 0.16
# The bytes that finer tasks add to the links may fill them for this share of the time.
_MOST_LINK_TIME = 0.04
# Dask gives a thread its next task early, so a worker at a quarter of the speed may
# still have eight tasks' time to go when the others run out.
_ENOUGH_WAVES = 20
# On uneven workers, a stage is taken to end the time of so many tasks late.
_LATE_TASKS = 2.0
# The model knows less well what starting a task costs, so none is cut shorter. One that
# reads remote storage waits for its first panel, and leaves the link idle at its last.
_LEAST_TASK_SECONDS, _LEAST_REMOTE_TASK_SECONDS = 0.05, 3.0
# A plan with a further stage must bring the time down to this share.
_WORTH_A_STAGE = 0.9
_MOST_TRIALS, _EFFORT = 200, 2.0
# Blocks may travel this much more, and by this share of all that is read or written.
_MORE_SENT, _TRIFLE_OF_MOVED = 1.1, 0.01
# A task need not run beside blocks that have up to this share of the bytes it reads.
_LIGHT_BLOCKS = 1 / 16

Costs = Estimate | Pipeline | Stage


def for_uneven_workers(stage: Stage, machine: Machine, keeps_tiles: bool) -> Stage:
    """Return the stage with more tasks if that costs little, and queued if it can be.

    With ``keeps_tiles``, only summed loops are cut, so the results keep their blocks.
    """
    blocks = stage.stage_ir.block_bytes
    # What a function makes as it is read is not among the bytes that come from storage.
    made = sum(x.nbytes for x in stage.stage_ir.inputs if x.layout.home == "stored")
    is_light = blocks <= _LIGHT_BLOCKS * max(made, stage.bytes_read)
    queued = (
        is_light and not stage.band and stage.task_memory + blocks <= machine.memory
    )
    # Queued tasks run anywhere, so each worker may come to hold all of their blocks.
    copies = blocks if queued else 0
    if stage.threads > 1:
        machine = replace(machine, threads=1, team=stage.threads)
    machine = replace(machine, memory=machine.memory - copies)
    if is_long(stage) and not (stage.band or machine.options.tiling):
        stage = _refined(stage, machine, keeps_tiles, queued)
    return replace(stage, queued=queued, task_memory=stage.task_memory + copies)


def is_long(stage: Stage) -> bool:
    """Tell whether a stage has time for more than one task on each thread."""
    return _enough_waves(stage) > 1


def is_affordable(fine: Costs, coarse: Costs) -> bool:
    """Tell whether a finer plan takes little more time, and sends little more."""
    most = _MORE_SENT * coarse.bytes_sent + _TRIFLE_OF_MOVED * coarse.bytes_moved
    return _is_quick(fine, coarse) and fine.bytes_sent <= most


def is_capped(stage: Stage, machine: Machine) -> bool:
    """Tell whether a stage lacks tasks, and its results have too few cells for more.

    One that has a task for each thread is not, if the links cannot afford to gather its
    results from smaller tiles.
    """
    stage_ir = stage.stage_ir
    gathered = sum(map(stage.nbytes, range(len(stage_ir.results))))
    gathered -= gathered // machine.workers
    is_busy = _task_count(stage_ir, stage.tile) >= machine.slots
    if is_busy and not _spares_links(gathered, stage, machine):
        return False
    wanted = machine.slots * (_enough_waves(stage) if machine.distributed else 1)
    cells = prod(ceil(stage_ir.size[x] / stage_ir.cell(x)) for x in stage_ir.parallel)
    most = max(cells, _task_count(stage_ir, stage.tile))
    return stage.seconds > 2 * _LEAST_TASK_SECONDS and 2 * most <= wanted


def is_better_shared(plan: Pipeline, capped: Pipeline) -> bool:
    """Tell whether a plan's further tasks are worth a further stage."""
    if plan.seconds < _WORTH_A_STAGE * capped.seconds:
        return True
    return (
        _late_seconds(plan) < _WORTH_A_STAGE * _late_seconds(capped)
        and _is_quick(plan, capped)
        and _spares_links(plan.bytes_sent - capped.bytes_sent, capped, plan.machine)
    )


def _enough_waves(stage: Stage) -> int:
    """Return the number of tasks for each thread beyond which a stage gains nothing."""
    is_remote = any(x.layout.concurrent for x in stage.stage_ir.inputs)
    least = _LEAST_REMOTE_TASK_SECONDS if is_remote else _LEAST_TASK_SECONDS
    return max(1, min(_ENOUGH_WAVES, int(stage.seconds / least)))


def _late_seconds(plan: Pipeline) -> float:
    """Return a plan's time, with the allowance for a cluster's uneven workers."""
    seconds = plan.seconds
    for stage in plan.stages if plan.machine.distributed else ():
        threads = _task_count(stage.stage_ir, stage.tile) * stage.threads
        seconds += _LATE_TASKS * stage.seconds / max(1, threads / plan.machine.slots)
    return seconds


def _task_count(stage_ir: StageIR, tile: Mapping[Label, int]) -> int:
    """Count the tasks that read inputs. A symmetric result has about half its tiles."""
    labels = stage_ir.parallel + stage_ir.summed
    parts = {x: ceil(stage_ir.size[x] / tile[x]) for x in labels}
    side = prod(parts[x] for x, _ in stage_ir.mirror)
    return prod(parts.values()) // side * (side + 1) // 2


def _spares_links(nbytes: float, coarse: Costs, machine: Machine) -> bool:
    """Tell whether the links have room for further bytes, even if the model hides their
    time behind the kernels'."""
    seconds = nbytes / (machine.workers * machine.link_rate)
    return seconds <= _MOST_LINK_TIME * coarse.seconds


def _is_quick(fine: Costs, coarse: Costs) -> bool:
    trifle = min(_TRIFLING_SECONDS, _MOST_TRIFLING * coarse.seconds)
    return fine.seconds <= coarse.seconds + max(_MOST_DELAY * coarse.seconds, trifle)


def _refined(stage: Stage, machine: Machine, keeps_tiles: bool, queued: bool) -> Stage:
    model = TileModel(SliceModel(stage.stage_ir, machine), machine)
    goal = _Refinement(model, stage, keeps_tiles, queued)
    best = Descent(goal, _EFFORT, _MOST_TRIALS).run([stage.tiling], goal.moves)
    refinement = goal.tasks(best) / goal.tasks(stage.tiling)
    if refinement <= 1:
        _log.debug("refused finer tasks for uneven workers: they would cost too much")
        return stage
    _log.debug("chose finer tasks for uneven workers: %s", model.describe(best))
    return replace(stage_of(model, best), refinement=refinement)


class _Refinement:
    """The objective and the moves of the descent from a stage's own tiling."""

    def __init__(
        self, model: TileModel, stage: Stage, keeps_tiles: bool, queued: bool
    ) -> None:
        self._model, self._queued = model, queued
        self._rules = rules = Rules(model.nest_builder)
        self._neighbours = Neighbours(model, rules)
        self._coarse = self._estimate(stage.tiling)
        self._enough = _enough_waves(stage) * model.machine.slots
        knobs, summed = model.nest_builder.knobs, model.stage_ir.summed
        self._loops = {n for n in rules.tiled if not keeps_tiles or knobs[n] in summed}
        stored = (x for x in model.stage_ir.inputs if x.layout.home == "stored")
        self._reads_cross = any(
            link.read_share(x.layout, model.machine) for x in stored
        )

    def cost(self, tiling: Tiling) -> float:
        fine, coarse = self._estimate(tiling), self._coarse
        crossing = fine.bytes_sent - coarse.bytes_sent
        if self._reads_cross:
            crossing += fine.bytes_read - coarse.bytes_read
        # Tasks that are not queued go to large blocks, which must not travel more.
        check = _is_quick if self._queued else is_affordable
        if (
            self._model.fits(tiling)
            and (coarse.sums.grouped or not fine.sums.grouped)  # They leave the queue,
            and not fine.sums.band  # and so do these.
            and check(fine, coarse)
            and _spares_links(crossing, coarse, self._model.machine)
        ):
            return log(fine.seconds * (1 + self._lateness(self.tasks(tiling))))
        return inf

    def possible_gain(self, tiling: Tiling) -> float:
        late = self._lateness(self.tasks(tiling)) - self._lateness(self._enough)
        delay = self._estimate(tiling).seconds - self._coarse.seconds
        return late * self._coarse.seconds + max(0.0, delay)

    def tasks(self, tiling: Tiling) -> int:
        return _task_count(self._model.stage_ir, self._model.named(tiling.tile))

    def moves(self, tiling: Tiling) -> Iterator[Moves]:
        yield self._cuts
        yield self._reshapes
        yield partial(self._neighbours.steps, [PANEL])
        yield self._shorter_slices

    def _cuts(self, tiling: Tiling) -> Iterator[Tiling]:
        """Cut one loop into enough tiles at once, or into somewhat more than it has."""
        lacking = ceil(self._enough / self.tasks(tiling))
        for factor in (lacking, 4, 2, 1.5, 1.3, 1.2):
            for n in self._open(tiling) if 1 < lacking >= factor else ():
                yield from self._neighbours.scaled((TILE, n), [1 / factor], tiling)

    def _reshapes(self, tiling: Tiling) -> Iterator[Tiling]:
        """Trade cuts of one loop for cuts of another, since square tiles read least."""
        scaled = self._neighbours.scaled
        for factor, (a, b) in product((2, 1.4), permutations(self._open(tiling), 2)):
            for longer in scaled((TILE, a), [factor], tiling):
                yield from scaled((TILE, b), [1 / factor], longer)

    def _shorter_slices(self, tiling: Tiling) -> Iterator[Tiling]:
        """Smaller tiles may leave room for another kernel, on much shorter slices."""
        for n in self._rules.open(tiling, SLICE):
            yield from self._neighbours.scaled((SLICE, n), [1 / 4, 1 / 6], tiling)

    def _open(self, tiling: Tiling) -> list[int]:
        return [n for n in self._rules.open(tiling, TILE) if n in self._loops]

    def _estimate(self, tiling: Tiling) -> Estimate:
        """Add to the model's time what each task spends on starting its reductions."""
        model, tile = self._model, self._model.named(tiling.tile)
        length, starting = prod(tile[x] for x in model.stage_ir.summed), 0.0
        for each in model.stage_ir.accumulators:
            if each.reducer is not None:
                rows = prod(tile.get(x, model.stage_ir.size[x]) for x in each.labels)
                starting += rows * each.reducer.starting_seconds(length)
        estimate = model.estimate(tiling)
        waves = ceil(self.tasks(tiling) / model.machine.slots)
        seconds = estimate.seconds + waves * starting / model.machine.team
        return estimate._replace(seconds=seconds)

    def _lateness(self, tasks: int) -> float:
        """Return by what share of its time the stage ends late on uneven workers."""
        return _LATE_TASKS * self._model.machine.slots / min(tasks, self._enough)

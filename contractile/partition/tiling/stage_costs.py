"""The planner's questions about one stage on one machine, with cached answers."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import lru_cache

from contractile.partition.cost.slice_model import SliceModel
from contractile.partition.cost.teams import team_labels
from contractile.partition.cost.tile_model import Estimate, TileModel
from contractile.partition.lowering.stage_ir import StageIR
from contractile.partition.request import Machine
from contractile.partition.stage import Stage, stage_of
from contractile.partition.tiling import search
from contractile.partition.tiling.objectives import TRAFFIC_WEIGHT
from contractile.partition.tiling.tile_shapes import Tiling

_log = logging.getLogger(__name__)

# Teams are tried for a stage that reads its inputs more often than this.
_MOST_PASSES = 3
# On a cluster it may read them less often, if it waits this share of its time for them.
_FEW_PASSES, _WAITING_SHARE = 1.2, 0.1


def best_stage(
    stage_ir: StageIR, machine: Machine, effort: float, teams: bool, alone: bool
) -> Stage:
    """Tile a stage as well as possible. The result may still be over the budget.

    With ``teams``, a worker's threads may share each task. ``alone`` says that this
    stage and all earlier ones leave their results in storage.
    """
    stage, forced = _stage(stage_ir, machine, effort), machine.options.teams
    if teams and (
        forced() if forced else _may_gain_from_teams(stage_ir, machine, effort)
    ):
        seated = alone and machine.distributed and machine.all_running
        seated &= not (stage_ir.selects or stage_ir.fetches)
        together = replace(machine, threads=1, team=machine.threads, seated=seated)
        other = _stage(stage_ir, together, effort)
        better = _seconds_with_traffic(other) < _seconds_with_traffic(stage)
        better |= stage.task_memory > machine.memory
        chosen = other.task_memory <= machine.memory and (better or bool(forced))
        _log.debug(
            "%s teams: %.3g s, %d bytes moved and %d held, against %.3g s, %d and %d",
            "chose" if chosen else "refused",
            *(other.seconds, other.bytes_moved, other.task_memory),
            *(stage.seconds, stage.bytes_moved, stage.task_memory),
        )
        stage = other if chosen else stage
    _log.debug("tiled %s", stage)
    return stage


def stage_in_teams(stage_ir: StageIR, machine: Machine, effort: float) -> Stage:
    """Tile a stage so that a worker's threads share each task."""
    return _stage(stage_ir, replace(machine, threads=1, team=machine.threads), effort)


def quick_estimate(stage_ir: StageIR, machine: Machine) -> Estimate:
    """Estimate a stage's time and memory, using a quick tiling search."""
    effort = search.ROUGH_EFFORT
    estimate = _estimate(stage_ir, machine, effort)
    if machine.distributed and _may_gain_from_teams(stage_ir, machine, effort):
        together = replace(machine, threads=1, team=machine.threads)
        both = estimate, _estimate(stage_ir, together, effort)
        return min(both, key=lambda x: (max(x.memory, machine.memory), x.seconds))
    return estimate


def forget_stages() -> None:
    for cache in (_slices, _model, _tiling, _stage, rough_seconds):
        cache.cache_clear()


def _may_gain_from_teams(stage_ir: StageIR, machine: Machine, effort: float) -> bool:
    """Whether a stage reads its inputs again and again, for want of larger tiles, or on
    a cluster has no room for each thread's own panels."""
    if machine.threads == 1:
        return False
    if not team_labels(_model(stage_ir, machine).nest_builder, machine.threads):
        return False
    estimate = _estimate(stage_ir, machine, effort)
    stored = sum(x.nbytes * x.layout.spread for x in stage_ir.inputs)
    passes: float = _MOST_PASSES
    if machine.distributed and estimate.memory > machine.memory:
        return True
    if machine.distributed and 2 * estimate.tasks <= machine.slots:
        return estimate.seconds > 1  # Its cells or its pieces leave threads idle.
    if machine.distributed:
        waits = estimate.times.reading > _WAITING_SHARE * estimate.seconds
        passes = _FEW_PASSES if waits else passes
    elif stage_ir.mirror:  # A team computes both halves of a tile on the diagonal.
        return False
    return estimate.bytes_read > passes * stored and estimate.seconds > 1


def _estimate(stage_ir: StageIR, machine: Machine, effort: float) -> Estimate:
    return _model(stage_ir, machine).estimate(_tiling(stage_ir, machine, effort))


def _seconds_with_traffic(stage: Stage) -> float:
    return stage.seconds * max(1, stage.bytes_moved) ** TRAFFIC_WEIGHT


@lru_cache(32)
def _slices(stage_ir: StageIR, machine: Machine) -> SliceModel:
    return SliceModel(stage_ir, machine)


@lru_cache(32)
def _model(stage_ir: StageIR, machine: Machine) -> TileModel:
    """Return a stage's model. Those for different budgets share their slices' costs."""
    return TileModel(_slices(stage_ir, replace(machine, memory=0)), machine)


@lru_cache(512)
def _tiling(stage_ir: StageIR, machine: Machine, effort: float) -> Tiling:
    return search.choose(_model(stage_ir, machine), effort)


@lru_cache(512)
def _stage(stage_ir: StageIR, machine: Machine, effort: float) -> Stage:
    return stage_of(_model(stage_ir, machine), _tiling(stage_ir, machine, effort))


@lru_cache(512)
def rough_seconds(stage_ir: StageIR, machine: Machine) -> float:
    """Estimate one thread's time for a stage without tiling it, to compare stages."""
    return search.rough_seconds(_model(stage_ir, machine))

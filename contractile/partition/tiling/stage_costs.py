"""One stage's work on one machine: its best tiling and its cost, each found once."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from contractile.partition.cost.slice_model import SliceModel
from contractile.partition.cost.tile_model import Estimate, TileModel
from contractile.partition.lowering.stage_ir import StageIR
from contractile.partition.request import Machine
from contractile.partition.stage import Stage, stage_of
from contractile.partition.tiling import search
from contractile.partition.tiling.objectives import TRAFFIC_WEIGHT
from contractile.partition.tiling.tile_shapes import Tiling

_MOST_PASSES = 3


def best_stage(
    stage_ir: StageIR, machine: Machine, effort: float, teams: bool, alone: bool
) -> Stage:
    """It may not fit. With ``teams``, a worker's threads may share each task.
    ``alone`` says that it and all earlier stages leave their results in storage."""
    stage = _stage(stage_ir, machine, effort)
    forced = machine.options.teams
    possible = teams and not stage_ir.mirror
    if possible and (forced() if forced else _may_gain_from_teams(stage, machine)):
        seated = alone and machine.distributed and not machine.on_demand
        seated &= not (stage_ir.selects or stage_ir.fetches)
        together = replace(machine, threads=1, team=machine.threads, seated=seated)
        other = _stage(stage_ir, together, effort)
        if other.task_memory <= machine.memory:
            return other if forced else min(stage, other, key=_seconds_with_traffic)
    return stage


def quick_estimate(stage_ir: StageIR, machine: Machine) -> Estimate:
    """Of the tiling that a short search finds."""
    return _model(stage_ir, machine).estimate(
        _tiling(stage_ir, machine, search.ROUGH_EFFORT)
    )


def forget_stages() -> None:
    for cache in (_slices, _model, _tiling, _stage, rough_seconds):
        cache.cache_clear()


def _may_gain_from_teams(stage: Stage, machine: Machine) -> bool:
    """Whether it reads its inputs again and again, for want of larger tiles."""
    stage_ir = stage.stage_ir
    stored = sum(x.nbytes * x.layout.spread for x in stage_ir.inputs)
    rereads = stage.bytes_read > _MOST_PASSES * stored and stage.seconds > 1
    return rereads and machine.threads > 1 and bool(stage.team_parts)


def _seconds_with_traffic(stage: Stage) -> float:
    return stage.seconds * max(1, stage.bytes_moved) ** TRAFFIC_WEIGHT


@lru_cache(32)
def _slices(stage_ir: StageIR, machine: Machine) -> SliceModel:
    return SliceModel(stage_ir, machine)


@lru_cache(32)
def _model(stage_ir: StageIR, machine: Machine) -> TileModel:
    """What slices cost is the same under any budget."""
    return TileModel(_slices(stage_ir, replace(machine, memory=0)), machine)


@lru_cache(512)
def _tiling(stage_ir: StageIR, machine: Machine, effort: float) -> Tiling:
    return search.choose(_model(stage_ir, machine), effort)


@lru_cache(512)
def _stage(stage_ir: StageIR, machine: Machine, effort: float) -> Stage:
    return stage_of(_model(stage_ir, machine), _tiling(stage_ir, machine, effort))


@lru_cache(512)
def rough_seconds(stage_ir: StageIR, machine: Machine) -> float:
    return search.rough_seconds(_model(stage_ir, machine))

"""The best of a stage's obvious slices. The search starts there, and stages are
compared by it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import inf

from contractile.contraction import Shape
from contractile.partition.cost import rates
from contractile.partition.cost.bounds import (
    good_enough,
    least_seconds,
    repeated_seconds,
)
from contractile.partition.cost.tile_model import TileModel
from contractile.partition.lowering.stage_ir import StageIR
from contractile.partition.tiling.candidates import candidate_slices
from contractile.partition.tiling.tile_shapes import Rules, Tiling

_FEWEST_CANDIDATES, _CANDIDATES_PER_SECOND = 3, 25
_FAR_BEHIND = 2.0
# Multiples of a stage's least time.
_FAIR, _HOPELESS = 1.4, 5.0
# Slices that have to be cut further than the obvious ones take so many times as long.
_UNFIT = 2


def rough_seconds(model: TileModel) -> float:
    """One thread's time with the best of a few obvious slices, to compare stages."""
    stage_ir, machine = model.stage_ir, model.machine
    candidate = best_candidate(
        model, Rules(model.unrolling), least_seconds(stage_ir), rough=True
    )
    fits = model.sliced(candidate).least_panels * machine.threads <= machine.memory
    return (reading_seconds(stage_ir) + slice_cost(model, candidate)) * (
        1 if fits else _UNFIT
    )


def reading_seconds(stage_ir: StageIR) -> float:
    """To read each stored input once."""
    stored = (x for x in stage_ir.inputs if x.layout.home == "stored")
    return sum(x.nbytes / x.layout.read_rate for x in stored)


def slice_cost(model: TileModel, tiling: Tiling) -> float:
    """One thread's time, before there are tiles; buffers get a part of its room."""
    machine, sliced = model.machine, model.sliced(tiling)
    excess = max(1.0, 3 * sliced.memory * machine.threads / machine.memory)
    fresh = sliced.memory * rates.FRESH_BYTE * machine.threads
    return (sliced.seconds * (0.55 if sliced.halved else 1) + fresh) * excess**0.2


def best_candidate(model: TileModel, rules: Rules, least: float, rough: bool) -> Tiling:
    """Choose the initial slices for the search from a few heuristic candidates."""
    slots = model.machine.workers * model.machine.threads
    candidates = _worth_trying(model, rules, least, least / slots, rough)
    return good_enough(candidates, partial(slice_cost, model), least, slots, rough)


def first_slices(model: TileModel) -> Shape:
    """The likeliest of the obvious ones."""
    return next(_ways(model))[0]


def _ways(model: TileModel) -> Iterator[list[Shape]]:
    slices = model.slices
    return candidate_slices(
        model.unrolling, slices.steps.replayable, slices.streaming.slots
    )


def _worth_trying(
    model: TileModel, rules: Rules, least: float, seconds: float, rough: bool
) -> Iterator[Tiling]:
    """Yield candidate slices: the more ``seconds`` a stage takes, the more."""
    best, seen = inf, set[Tiling]()
    most = _FEWEST_CANDIDATES + seconds * (1 if rough else _CANDIDATES_PER_SECOND)
    whole = rules.valid(Tiling(rules.sizes, rules.sizes, rules.sizes))
    for way in _ways(model):
        for lengths in way:
            candidate = rules.valid(whole._replace(slice=lengths))
            if best < inf and repeated_seconds(model.unrolling, candidate.slice) > best:
                break
            if candidate not in seen:
                seen.add(candidate)
                yield candidate
            best = min(best, slice_cost(model, candidate))
            hopeless = rough and best > _HOPELESS * least
            fair = len(model.stage_ir.ops) > 2 and best < _FAIR * least
            settled = len(seen) > 1 and seconds < 1 and (hopeless or fair)
            if settled or len(seen) + 1 > most:
                return
            if model.sliced(candidate).seconds > _FAR_BEHIND * best:
                break  # Such a way would lose more by smaller slices.

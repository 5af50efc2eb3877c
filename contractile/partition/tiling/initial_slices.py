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
from contractile.partition.lowering.stage_ir import Work
from contractile.partition.tiling.candidates import seed_slices
from contractile.partition.tiling.tile_shapes import Cutting, Rules

_FEWEST_SEEDS, _SEEDS_PER_SECOND = 3, 25
_FAR_BEHIND = 2.0
# Multiples of a stage's least time.
_FAIR, _HOPELESS = 1.4, 5.0
# Slices that have to be cut further than the obvious ones take so many times as long.
_UNFIT = 2


def rough_seconds(model: TileModel) -> float:
    """One thread's time with the best of a few obvious slices, to compare stages."""
    work, machine = model.work, model.machine
    seed = best_seed(model, Rules(model.unrolling), least_seconds(work), rough=True)
    fits = model.sliced(seed).least_panels * machine.threads <= machine.memory
    return (reading_seconds(work) + slice_cost(model, seed)) * (1 if fits else _UNFIT)


def reading_seconds(work: Work) -> float:
    """To read each stored input once."""
    stored = (x for x in work.inputs if x.layout.home == "stored")
    return sum(x.nbytes / x.layout.read_rate for x in stored)


def slice_cost(model: TileModel, cutting: Cutting) -> float:
    """One thread's time, before there are tiles; buffers get a part of its room."""
    machine, sliced = model.machine, model.sliced(cutting)
    excess = max(1.0, 3 * sliced.memory * machine.threads / machine.memory)
    fresh = sliced.memory * rates.FRESH_BYTE * machine.threads
    return (sliced.seconds * (0.55 if sliced.halved else 1) + fresh) * excess**0.2


def best_seed(model: TileModel, rules: Rules, least: float, rough: bool) -> Cutting:
    """``least`` is the work's least time. A ``rough`` seed serves to compare stages."""
    slots = model.machine.workers * model.machine.threads
    seeds = _worth_trying(model, rules, least, least / slots, rough)
    return good_enough(seeds, partial(slice_cost, model), least, slots, rough)


def first_slices(model: TileModel) -> Shape:
    """The likeliest of the obvious ones."""
    return next(_ways(model))[0]


def _ways(model: TileModel) -> Iterator[list[Shape]]:
    slices = model.slices
    return seed_slices(model.unrolling, slices.steps.taped, slices.streaming.slots)


def _worth_trying(
    model: TileModel, rules: Rules, least: float, seconds: float, rough: bool
) -> Iterator[Cutting]:
    """A stage of more ``seconds`` gets more seeds. A short one ends with two if it is
    only being weighed and both are hopeless, or is slow to estimate and one is fair."""
    best, seen = inf, set[Cutting]()
    most = _FEWEST_SEEDS + seconds * (1 if rough else _SEEDS_PER_SECOND)
    whole = rules.valid(Cutting(rules.sizes, rules.sizes, rules.sizes))
    for way in _ways(model):
        for lengths in way:
            seed = rules.valid(whole._replace(slice=lengths))
            if best < inf and repeated_seconds(model.unrolling, seed.slice) > best:
                break
            if seed not in seen:
                seen.add(seed)
                yield seed
            best = min(best, slice_cost(model, seed))
            hopeless = rough and best > _HOPELESS * least
            fair = len(model.work.links) > 2 and best < _FAIR * least
            settled = len(seen) > 1 and seconds < 1 and (hopeless or fair)
            if settled or len(seen) + 1 > most:
                return
            if model.sliced(seed).seconds > _FAR_BEHIND * best:
                break  # Such a way would lose more by smaller slices.

"""Plans that the planner would not choose, which must give the same values."""

import random
from contextlib import ExitStack, contextmanager
from math import prod
from unittest import mock

from contractile.driver import prepared
from contractile.partition import forget_plans
from contractile.partition.cost import memory
from contractile.partition.fusion import materialisation, merging
from contractile.partition.lowering import compiled_ops, stage_builder
from contractile.partition.tiling import search, stage_costs
from contractile.partition.tiling.tile_shapes import Rules, Tiling

MOST_TILES = 24
MOST_SLICES = 300


@contextmanager
def planning_with(lengths, *patches):
    """``lengths(sizes)`` gives every stage's tile, panel and slice."""

    def choose(model, effort):
        rules = Rules(model.unrolling)
        return rules.valid(Tiling(*lengths(list(rules.sizes))))

    forget_plans()
    try:
        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(prepared, "SMALL_SECONDS", 0))
            for patch in (mock.patch.object(search, "choose", choose), *patches):
                stack.enter_context(patch)
            yield
    finally:
        forget_plans()


def coarsened(lengths, sizes, most):
    """Long enough to keep a test quick."""
    lengths = list(lengths)
    while (
        prod(counts := [-(-n // x) for n, x in zip(sizes, lengths, strict=True)]) > most
    ):
        lengths[counts.index(max(counts))] *= 2
    return tuple(lengths)


def forced_plans(seed):
    """Random tiles, panels and slices, and stages fused and merged at random."""
    rng = random.Random(seed)

    def drawn(limits):
        return [rng.choice([1, n, rng.randint(1, n)]) for n in limits]

    def lengths(sizes):
        tile = coarsened(drawn(sizes), sizes, MOST_TILES)
        panel = coarsened(drawn(tile), sizes, MOST_SLICES)
        return tile, panel, coarsened(drawn(panel), sizes, MOST_SLICES)

    def choices(self, root):
        def cuts(share):
            cone = self._cone(root, None, 2, lambda _: rng.random() < share)
            return frozenset(node for node, cut in cone if cut)

        return [cuts(rng.choice([0, 0.5]))]

    def gains(group, goal, seconds):
        return rng.random() < 0.8 and seconds((*group, goal)) < float("inf")

    def teams(stage, machine):
        return machine.threads > 1 and not stage.stage_ir.mirror and rng.random() < 0.3

    return planning_with(
        lengths,
        mock.patch.object(stage_costs, "_may_gain_from_teams", teams),
        mock.patch.object(stage_costs, "_seconds_with_traffic", lambda x: -x.threads),
        mock.patch.object(materialisation.Fusion, "choices", choices),
        mock.patch.object(merging, "_gains", gains),
        mock.patch.object(stage_builder, "_LARGE_RESULT", rng.choice([0, 2**18])),
        mock.patch.object(stage_builder, "_LONG_SUM", rng.choice([8, 2**16])),
    )


@contextmanager
def in_teams(bands):
    """Wherever it can be, with no room to add whole shares if there are ``bands``."""
    usual = memory.worker_bytes

    def worker_bytes(task, received, machine, busy, tasks, shares):
        tight = bands and machine.seated and shares > 1
        return usual(task, received, machine, busy, tasks, shares) + tight * 2**50

    with (
        mock.patch.object(
            stage_costs, "_may_gain_from_teams", lambda x, _: not x.stage_ir.mirror
        ),
        mock.patch.object(stage_costs, "_seconds_with_traffic", lambda x: -x.threads),
        mock.patch.object(memory, "worker_bytes", worker_bytes),
    ):
        yield


def smallest_tiles():
    def lengths(sizes):
        return (coarsened([1] * len(sizes), sizes, MOST_TILES),) * 3

    return planning_with(lengths)


@contextmanager
def all_compiled():
    """However short the job."""
    forget_plans()
    with (
        mock.patch.object(compiled_ops, "_WORTH_COMPILING_SECONDS", 0),
        mock.patch.object(prepared, "SMALL_SECONDS", 0),
    ):
        yield
    forget_plans()

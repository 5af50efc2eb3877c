"""Plans that the planner would not choose, which must give the same values."""

import random
from contextlib import contextmanager
from math import prod
from unittest import mock

from contractile.partition import forget_plans, fusion, search
from contractile.partition.tiling import Cutting

MOST_TILES = 24
MOST_SLICES = 300


@contextmanager
def planning_with(lengths, groups=None):
    """``lengths(sizes)`` gives every stage's tile, panel and slice."""

    def choose(model, effort):
        sizes = [model.work.size[label] for label in model.work.labels]
        return search.Search(model, effort).valid(Cutting(*lengths(sizes)))

    forget_plans()
    try:
        with (
            mock.patch.object(search, "choose", choose),
            mock.patch.object(fusion.Tree, "groups", groups or fusion.Tree.groups),
        ):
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
    """Random tiles, panels and slices, and steps fused at random."""
    rng = random.Random(seed)

    def drawn(limits):
        return [rng.choice([1, n, rng.randint(1, n)]) for n in limits]

    def lengths(sizes):
        tile = coarsened(drawn(sizes), sizes, MOST_TILES)
        panel = coarsened(drawn(tile), sizes, MOST_SLICES)
        return tile, panel, coarsened(drawn(panel), sizes, MOST_SLICES)

    def groups(tree, weighing, chains):
        stages = {}
        for slot, step in tree.steps.items():
            fusable = [] if tree._kernel else [x for x in step.slots if x in stages]
            fused = [x for x in fusable if rng.random() < 0.5]
            stages[slot] = (*sorted(x for n in fused for x in stages.pop(n)), slot)
        return 0.0, list(stages.values())

    return planning_with(lengths, groups)


def smallest_tiles():
    def lengths(sizes):
        return (coarsened([1] * len(sizes), sizes, MOST_TILES),) * 3

    return planning_with(lengths)

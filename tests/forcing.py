"""Plans that the planner would not choose, which must give the same values."""

import random
from contextlib import ExitStack, contextmanager
from math import prod
from unittest import mock

import contractile as ct
from contractile.partition import Pipeline, forget_plans, using_options

MOST_TILES = 24
MOST_SLICES = 300


@contextmanager
def forced(**options):
    """Plan afresh, with these fields of ``contractile.partition.options.Options``."""
    forget_plans()
    try:
        with using_options(**options):
            yield
    finally:
        forget_plans()


def stages_of(*arrays, memory=None):
    """The stages that ``ct.compute`` would run."""
    return ct.driver.executable_for(arrays, memory).tiled_plan().pipeline.stages


def pipeline_behind(explain, *arguments, **keywords):
    """The pipeline that a call of ``ct.plan`` or ``ct.explain`` describes."""
    usual = Pipeline.explain
    with mock.patch.object(
        Pipeline, "explain", autospec=True, side_effect=usual
    ) as spy:
        explain(*arguments, **keywords)
    return spy.call_args.args[0]


@contextmanager
def planning_with(lengths, *contexts, **options):
    """``lengths(sizes)`` gives every stage's tile, panel and slice."""
    with forced(eager=False, tiling=lengths, **options), ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


def coarsened(lengths, sizes, most):
    """Lengthen the parts until there are few enough to keep a test quick."""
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

    return planning_with(
        lengths,
        large_result=rng.choice([0, 2**18]),
        long_sum=rng.choice([8, 2**16]),
        teams=lambda: rng.random() < 0.3,
        materialise=lambda node: rng.random() < 0.25,
        merge=lambda: rng.random() < 0.8,
    )


def in_teams(bands):
    """Use teams wherever they can be, and with ``bands`` ring reductions too."""
    return forced(teams=lambda: True, ring_reduction=bands)


def in_bands(method):
    """Add partial sums in a "ring" or by a "scatter", wherever that can be done."""
    return in_teams(bands=True) if method == "ring" else forced(reduce_scatter=True)


def smallest_tiles():
    def lengths(sizes):
        return (coarsened([1] * len(sizes), sizes, MOST_TILES),) * 3

    return planning_with(lengths)


def all_compiled():
    """Use generated code however short the job."""
    return forced(eager=False, compile_seconds=0)

"""How far the planner's choice is from the best of its first four plans."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean

import numpy as np

from benchmarks import cases, peers
from benchmarks.measure import Agreement, ours, race
from benchmarks.options import Options
from benchmarks.report import Row
from contractile.partition import runner_up

PLANS = ("chosen", "second", "third", "fourth")


def rows(options: Options) -> Iterator[Row]:
    for case in cases.select(cases.workloads(), options):
        yield _measure(case, options)


def _measure(case: cases.Case, options: Options) -> Row:
    arrays = case.arrays()
    operands = case.persisted(arrays)
    check = Agreement()
    check(next(peers.in_memory(case, arrays, options)).run())

    def run(rank: int) -> np.ndarray:
        with runner_up(rank):
            return case.contractile(operands)

    sides = [ours(partial(run, k), options, name) for k, name in enumerate(PLANS)]
    timings = race(sides, check, options.rounds)
    best = min(timing.seconds for timing in timings.values())
    return {
        "name": case.name,
        "chosen over best": timings["chosen"].seconds / best,
        **{f"{name} s": timings[name].seconds for name in PLANS},
    }


def summary(rows: list[Row]) -> Row:
    ratios = [row["chosen over best"] for row in rows]
    return {"geometric mean": geometric_mean(ratios), "worst": max(ratios)}

"""Time per unit of work at ten times a workload's work, in the same chunks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchmarks import cases, peers
from benchmarks.cases import Case
from benchmarks.measure import Side, assert_close, ours, race
from benchmarks.options import Options
from benchmarks.report import Row

# The labels that grow, and the operands that have the result's first axis.
GROWTH = {"square": ("ijk", [0]), "bilinear": ("b", [0, 2]), "cross": ("n", [0, 1])}


def rows(options: Options) -> Iterator[Row]:
    for name in filter(options.wants, GROWTH):
        yield _measure(cases.workloads()[name].scaled(options.scale), options)


def _measure(small: Case, options: Options) -> Row:
    large = _tenfold(small)
    sides = [_side("1x", small, options), _side("10x", large, options)]
    timings = race(sides, lambda pair: assert_close(*pair), options.rounds)
    growth = timings["10x"].seconds / timings["1x"].seconds
    return {
        "name": small.name,
        "1x s": timings["1x"].seconds,
        "10x s": timings["10x"].seconds,
        "time per unit of work, 10x over 1x": growth * small.flops / large.flops,
    }


def _tenfold(case: Case) -> Case:
    labels = GROWTH[case.name][0]
    sizes = case.sizes
    sizes |= {label: round(sizes[label] * 10 ** (1 / len(labels))) for label in labels}
    terms = case.equation.split("->")[0].split(",")
    return replace(case, shapes=[tuple(map(sizes.get, term)) for term in terms])


def _side(name: str, case: Case, options: Options) -> Side:
    """A side that gives 200 rows of its result, and NumPy's values for them."""
    picks = np.linspace(0, case.shapes[0][0] - 1, 200).astype(int)
    operands, samples = [], []
    # One at a time: whole copies of the large operands would not all fit.
    for i, (shape, chunks) in enumerate(zip(case.shapes, case.chunks, strict=True)):
        array = cases.random(shape, case.dtype)
        samples.append(array[picks] if i in GROWTH[case.name][1] else array)
        operands.append(cases.persist(array, chunks))
        del array
    expected = next(peers.in_memory(case, samples, options)).run()
    return ours(lambda: (case.contractile(operands)[picks], expected), options, name)

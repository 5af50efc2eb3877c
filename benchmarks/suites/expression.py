"""Calls in an inner loop, beside opt_einsum's ``contract_expression``."""

from __future__ import annotations

import math
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import opt_einsum

import contractile as ct
from benchmarks import cases
from benchmarks.measure import assert_close, settle
from benchmarks.options import Options
from benchmarks.report import Row

BATCH_SECONDS = 0.05


def rows(options: Options) -> Iterator[Row]:
    for name, (equation, shapes) in cases.inner_loops().items():
        if options.wants(name):
            yield {"name": name, **_measure(equation, shapes, options)}


def _measure(equation: str, shapes: list[cases.Shape], options: Options) -> Row:
    arrays = [cases.random(shape, "float64") for shape in shapes]
    theirs = opt_einsum.contract_expression(equation, *shapes)
    planned = ct.expression(equation, *shapes)
    sides: dict[str, Callable[[], Any]] = {
        "opt_einsum": lambda: np.asarray(theirs(*arrays), order="C"),
        "expression": lambda: planned(*arrays),
        "plain call": lambda: ct.compute(ct.einsum(equation, *arrays)),
    }
    best = dict.fromkeys(sides, math.inf)
    for run in sides.values():
        assert_close(run(), sides["opt_einsum"]())
    for _ in range(5 * options.rounds):
        for name, run in sides.items():
            settle()
            count = math.ceil(BATCH_SECONDS / timeit.timeit(run, number=1))
            best[name] = min(best[name], timeit.timeit(run, number=count) / count)
    return {
        "ratio": best["expression"] / best["opt_einsum"],
        **{f"{name} ms": 1e3 * seconds for name, seconds in best.items()},
    }

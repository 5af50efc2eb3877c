"""What contractile itself costs: a tiny job, many operands and many chunks."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import dask.array as da
import numpy as np
import opt_einsum

import contractile as ct
from benchmarks.cases import persist, random
from benchmarks.measure import Side, assert_close, ours
from benchmarks.options import Options
from benchmarks.report import Row


def rows(options: Options) -> Iterator[Row]:
    for name, measure in [
        ("10x10", _tiny),
        ("100_operands", _many_operands),
        ("10000_chunks", _many_chunks),
    ]:
        if options.wants(name):
            times = measure(options)
            yield {
                "name": name,
                "best ms": 1e3 * min(times),
                "median ms": 1e3 * median(times),
            }


def _times(side: Side, rounds: int) -> list[float]:
    times = []
    for _ in range(rounds):
        side.prepare()
        start = time.perf_counter()
        side.run()
        times.append(time.perf_counter() - start)
    return times


def _tiny(options: Options) -> list[float]:
    """From the call to the NumPy result."""
    a, b = random((10, 10), "float64"), random((10, 10), "float64")
    side = ours(lambda: ct.compute(ct.matmul(a, b)), options)
    assert_close(side.run(), a @ b)
    return _times(side, 100 * options.rounds)


def _many_operands(options: Options) -> list[float]:
    matrices = [np.linalg.qr(random((64, 64), "float64")).Q for _ in range(100)]
    labels = "".join(map(opt_einsum.get_symbol, range(101)))
    terms = ",".join(labels[i : i + 2] for i in range(100))
    equation = f"{terms}->{labels[0]}{labels[-1]}"
    expected = np.linalg.multi_dot(matrices)
    return _building(lambda: ct.einsum(equation, *matrices), expected, options)


def _many_chunks(options: Options) -> list[float]:
    a, b = random((3200, 3200), "float32"), random((3200, 256), "float32")
    chunked = persist(a, (32, 32))
    return _building(lambda: ct.matmul(chunked, b), a @ b, options)


def _building(
    call: Callable[[], da.Array], expected: Any, options: Options
) -> list[float]:
    """Planning and building the whole graph, with nothing computed."""
    times = _times(ours(lambda: len(dict(call().dask)), options), options.rounds)
    assert_close(ct.compute(call()), expected)
    return times

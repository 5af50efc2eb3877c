"""What contractile itself costs: a tiny job, many operands or chunks, and a round."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import count
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import dask.array as da
import numpy as np
import opt_einsum
from scipy.special import expit

import contractile as ct
from benchmarks.cases import persist, random
from benchmarks.measure import Side, assert_close, ours
from benchmarks.options import Options
from benchmarks.report import Row
from contractile.scheduler_config import single_threaded_blas
from contractile.scheduler_config.resources import local_resources

_BLOCK_ROWS, _ROUNDS_IN_A_TURN = 1250, 10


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
    for name, gradient in [
        ("logistic_round", _by_hand),
        ("logistic_round_by_grad", _by_grad),
    ]:
        if options.wants(name):
            mine, floor = _logistic_rounds(gradient, options)
            yield {
                "name": name,
                "best ms": 1e3 * (min(mine) - min(floor)),
                "median ms": 1e3 * (median(mine) - median(floor)),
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


def _by_hand(x: Any, y: Any, w: np.ndarray) -> ct.Array:
    return x.T @ (expit(x @ w) - y)


def _by_grad(x: Any, y: Any, w: np.ndarray) -> ct.Array:
    def loss(w: Any) -> Any:
        scores = x @ w
        return (np.logaddexp(0, scores) - y * scores).sum()

    return ct.grad(loss)(w)


def _logistic_rounds(
    gradient: Callable[..., ct.Array], options: Options
) -> tuple[list[float], list[float]]:
    """Time our rounds on a 50 MB file, and in turn those of a loop that only reads the
    file and runs NumPy's kernels, on the same threads."""
    x, y = random((125_000, 100), "float32"), random((125_000,), "float32")
    threads, steps = local_resources().threads, count()

    def weights() -> np.ndarray:
        return np.full(100, next(steps) / 1e4, "float32")

    with (
        TemporaryDirectory() as folder,
        ThreadPoolExecutor(threads) as pool,
        single_threaded_blas(),
    ):
        np.save(path := f"{folder}/x.npy", x)
        np.save(f"{folder}/y.npy", y)
        lazy = ct.open(path), ct.open(f"{folder}/y.npy")
        rooms = np.empty((threads, _BLOCK_ROWS, 100), "float32")
        header = os.path.getsize(path) - x.nbytes

        def share(w: np.ndarray, thread: int) -> np.ndarray:
            total, room = np.zeros(100), rooms[thread]
            with open(path, "rb", buffering=0) as file:
                for row in range(thread * _BLOCK_ROWS, len(x), threads * _BLOCK_ROWS):
                    os.preadv(file.fileno(), [room], header + row * x.strides[0])
                    errors = expit(np.dot(room, w)) - y[row : row + _BLOCK_ROWS]
                    total += np.dot(errors, room)
            return total

        def loop(w: np.ndarray) -> np.ndarray:
            return sum(pool.map(partial(share, w), range(threads)))

        w = weights()
        assert_close(ct.compute(gradient(*lazy, w)), loop(w).astype("float32"))
        side = ours(
            lambda: ct.compute(gradient(*lazy, weights())),
            replace(options, cached_plans=True),
        )
        mine, floor = [], []
        for _ in range(10 * options.rounds):
            floor += _times(Side("loop", lambda: loop(weights())), _ROUNDS_IN_A_TURN)
            mine += _times(side, _ROUNDS_IN_A_TURN)
        return mine, floor


def _building(
    call: Callable[[], da.Array], expected: Any, options: Options
) -> list[float]:
    """Planning and building the whole graph, with nothing computed."""
    times = _times(ours(lambda: len(dict(call().dask)), options), options.rounds)
    assert_close(ct.compute(call()), expected)
    return times

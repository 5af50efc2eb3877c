"""Run one side of a long job several times, in a process of its own."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import psutil

from benchmarks.measure import peak_memory

ENOUGH_SECONDS = 20
"""A side that has run for so long gets no further round."""


class Round(NamedTuple):
    seconds: float
    peak: int
    """Beside the result."""
    read: int
    written: int


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a new process, which inherits no heap and no threads."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run_rounds(
    run: Callable[[], Any], most: int, prepare: Callable[[], None] = lambda: None
) -> tuple[list[Round], Any]:
    """Measure up to ``most`` calls, and return them with the last one's result."""
    done: list[Round] = []
    while len(done) < most and sum(x.seconds for x in done) < ENOUGH_SECONDS:
        result = None
        prepare()
        with peak_memory() as peak:
            before, start = psutil.Process().io_counters(), time.perf_counter()
            result = run()
            seconds, after = time.perf_counter() - start, psutil.Process().io_counters()
            held = max(0, peak() - np.asarray(result).nbytes)
        read = after.read_chars - before.read_chars
        done.append(Round(seconds, held, read, after.write_chars - before.write_chars))
    return done, result

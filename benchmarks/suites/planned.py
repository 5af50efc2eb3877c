"""Programs that would take 8,000 cores ten minutes, planned and not run.

Efficiency is the expected time on one core, with the same budget, over 8,000 times that
on the cluster. The inputs are files that take no room.
"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import contractile as ct
from benchmarks.options import Options
from benchmarks.programs import JOBS
from benchmarks.report import Row
from contractile.partition.planner import forget_plans

CLUSTERS = (250, 32), (1000, 8), (8000, 1)
"""Workers and the threads of each."""
MEMORY = "16GB"


class Case(NamedTuple):
    program: str
    shapes: list[tuple[int, ...]]

    def lazy(self, folder: Path) -> Any:
        job = JOBS[self.program]
        for (name, (_, dtype)), shape in zip(
            job.lengths.items(), self.shapes, strict=True
        ):
            np.lib.format.open_memmap(folder / f"{name}.npy", "w+", dtype, shape)
        return job.lazy(folder)


def _mp2(occupied: int, virtual: int) -> Case:
    return Case("mp2", [(occupied, virtual, 3 * virtual), (occupied,), (virtual,)])


CASES = {
    "attention": Case("attention", [(2048, 2**19, 128)] * 3),
    "search": Case("neighbours", [(1_600_000, 128), (10**9, 128)]),
    "kinship": Case("kinship", [(2_000_000, 450_000)]),
    "mp2": _mp2(1100, 3000),
    "kmeans": Case("kmeans", [(10**10, 128), (160_000, 128)]),
    "perceptron": Case("perceptron", [(10**9, 1024), (2**17, 1024), (1024, 2**17)]),
    # One row of scores, or one pair's integrals, is a large part of a thread's memory.
    "attention of long rows": Case("attention", [(32, 2**22, 128)] * 3),
    "mp2 of large pairs": _mp2(500, 5000),
}


def rows(options: Options) -> Iterator[Row]:
    for name in filter(options.wants, CASES):
        with tempfile.TemporaryDirectory() as folder:
            lazy = CASES[name].lazy(Path(folder))
            alone = explained(lazy, Path(folder), 1, 1)
            for workers, threads in CLUSTERS:
                forget_plans()
                began = time.perf_counter()
                plan = explained(lazy, Path(folder), workers, threads)
                yield {
                    "name": f"{name}, {workers} x {threads}",
                    "expected s": plan.seconds,
                    "efficiency": alone.seconds / (workers * threads * plan.seconds),
                    "planning s": time.perf_counter() - began,
                    "read TB": plan.bytes_read / 1e12,
                    "sent TB": plan.bytes_sent / 1e12,
                }


def explained(lazy: Any, folder: Path, workers: int, threads: int) -> ct.Plan:
    cluster = {"workers": workers, "threads": threads, "memory": MEMORY}
    return ct.explain(lazy, target=folder / "result.zarr", **cluster)


def summary(rows: list[Row]) -> Row:
    return {
        "lowest efficiency": min(x["efficiency"] for x in rows),
        "longest planning s": max(x["planning s"] for x in rows),
    }

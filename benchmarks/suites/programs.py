"""Whole programs from files, each beside an expert's block loop.

Each side runs in a process of its own. ``--scale 10`` gives ten times the rows.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np

import contractile as ct
from benchmarks.measure import ours
from benchmarks.options import Options
from benchmarks.programs import JOBS, Job
from benchmarks.report import Row
from benchmarks.rounds import Round, apart, run_rounds


def rows(options: Options) -> Iterator[Row]:
    for job in JOBS.values():
        if options.wants(job.name) or options.wants(job.group):
            with tempfile.TemporaryDirectory() as folder:
                yield _measure(job, Path(folder), options)


def summary(rows: list[Row]) -> Row:
    found: Row = {}
    for group in dict.fromkeys(row["group"] for row in rows):
        ratios = {row["name"]: row["ratio"] for row in rows if row["group"] == group}
        worst = max(ratios, key=ratios.get)
        found[f"{group}: geometric mean of ratio"] = geometric_mean(ratios.values())
        found[f"{group}: worst ratio"] = f"{ratios[worst]:.2f} ({worst})"
    return found


def _measure(job: Job, folder: Path, options: Options) -> Row:
    apart(job.write, folder, options.scale)
    loop = apart(_peer, job.loop, job, folder, options)
    products = apart(_peer, job.products, job, folder, options)
    rounds, plan = apart(_ours, job, folder, options)
    _check(job, *(np.load(folder / f"{side}.out.npy") for side in ("ours", "loop")))
    seconds = rounds[0].seconds if options.cold else min(x.seconds for x in rounds)
    last = rounds[-1]  # The first also reads the modules that it imports.
    return {
        "name": job.name,
        "group": job.group,
        "ratio": seconds / loop,
        "contractile s": seconds,
        "first call s": rounds[0].seconds,
        "loop s": loop,
        "products s": products,
        "peak MB": round(max(x.peak for x in rounds) / 1e6),
        "planned MB": round(plan["peak_memory"] / 1e6),
        "read over planned": last.read / plan["bytes_read"],
        "written MB": round(last.written / 1e6),
    }


def _check(job: Job, actual: np.ndarray, expected: np.ndarray) -> None:
    wrong = f"{job.name} gave a wrong result"
    assert actual.shape == expected.shape, f"{wrong}: shape {actual.shape}"
    assert actual.dtype == expected.dtype, f"{wrong}: dtype {actual.dtype}"
    tolerance = {"float32": 1e-3, "float64": 1e-9}.get(expected.dtype.name, 0)
    error = np.abs(actual - expected).max(initial=0)
    assert error <= tolerance * np.abs(expected).max(initial=0), f"{wrong}: {error} off"


def _peer(way: Callable[..., Any], job: Job, folder: Path, options: Options) -> float:
    saved = folder / f"{way.__name__}.out.npy"
    rounds = _rounds(lambda: way(*job.mapped(folder)), lambda: None, saved, options)
    return min(x.seconds for x in rounds)


def _ours(job: Job, folder: Path, options: Options) -> tuple[list[Round], Row]:
    if options.cold:
        os.environ["DASK_CONTRACTILE__CACHE"] = str(folder / "compiled")

    def run() -> np.ndarray:
        return ct.compute(job.lazy(folder), memory=job.memory, progress=False)

    side = ours(run, options)
    rounds = _rounds(side.run, side.prepare, folder / "ours.out.npy", options)
    plan = ours(lambda: ct.explain(job.lazy(folder), memory=job.memory), options).run()
    return rounds, {"peak_memory": plan.peak_memory, "bytes_read": plan.bytes_read}


def _rounds(
    run: Callable[[], Any], prepare: Callable[[], None], saved: Path, options: Options
) -> list[Round]:
    done, result = run_rounds(run, options.rounds, prepare)
    if result is not None:
        np.save(saved, result)
    return done

"""The share of thread time that holds the GIL, which bounds the use of many cores.

py-spy samples whether some thread holds the GIL, in a process that repeats the job. It
needs permission to attach to that process. It does not pause it, which on two busy
cores gave erratic shares. A sample that it fails to read counts as free.
"""

from __future__ import annotations

import gc
import multiprocessing
import subprocess
import tempfile
import timeit
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

import contractile as ct
from benchmarks import cases
from benchmarks.measure import ours
from benchmarks.options import Options
from benchmarks.programs import JOBS
from benchmarks.report import Row

SECONDS_A_ROUND = 2
SAMPLES_A_SECOND = 400


def rows(options: Options) -> Iterator[Row]:
    for suite, every in (("programs", JOBS), ("workloads", cases.workloads())):
        for name, each in every.items():
            if any(map(options.wants, (suite, name, each.group))):
                with tempfile.TemporaryDirectory() as folder:
                    found = _measure(suite, name, Path(folder), options)
                yield {"name": f"{suite}: {name}", **found}


def summary(rows: list[Row]) -> Row:
    worst = max(rows, key=lambda row: row["% with the GIL"])
    return {"worst": f"{worst['% with the GIL']:.1f}% ({worst['name']})"}


def _measure(suite: str, name: str, folder: Path, options: Options) -> Row:
    context = multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    child = context.Process(target=_repeat, args=(suite, name, folder, options, there))
    child.start()
    there.close()
    try:
        seconds = here.recv()
        span = round(max(SECONDS_A_ROUND, seconds) * options.rounds)
        (process := psutil.Process(child.pid)).cpu_percent()
        held = _samples(child.pid, span, folder)
        running = round(span * SAMPLES_A_SECOND * process.cpu_percent() / 100)
    finally:
        child.kill()
        child.join()
    return {
        "seconds": seconds,
        "% with the GIL": 100 * held / running,
        "samples": running,
    }


def _samples(pid: int, seconds: int, folder: Path) -> int:
    stacks = folder / "stacks.txt"
    command = ["py-spy", "record", "--pid", pid, "--format", "raw", "--output", stacks]
    command += ["--duration", seconds, "--rate", SAMPLES_A_SECOND]
    command += ["--gil", "--nonblocking"]
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    found = (line.rsplit(" ", 1) for line in stacks.read_text().splitlines())
    return sum(int(count) for stack, count in found if _is_the_jobs(stack))


def _is_the_jobs(stack: str) -> bool:
    """Between two runs, the last one's result and plans are freed."""
    return "forget_plans" not in stack and not stack.split(";")[-1].startswith(
        "_repeat"
    )


def _repeat(
    suite: str, name: str, folder: Path, options: Options, parent: Connection
) -> None:
    side = ours(_job(suite, name, folder, options), options)
    side.run()  # Imports and compiles.
    gc.freeze()  # Or a collection would walk all that was imported.
    parent.send(
        min(timeit.repeat(side.run, side.prepare, repeat=options.rounds, number=1))
    )
    while not parent.poll():  # True also once the parent has gone.
        side.prepare()
        side.run()


def _job(suite: str, name: str, folder: Path, options: Options) -> Callable[[], Any]:
    if suite == "programs":
        job = JOBS[name]
        job.write(folder, options.scale)
        return lambda: ct.compute(job.lazy(folder), memory=job.memory, progress=False)
    case = cases.workloads()[name].scaled(options.scale)
    operands = case.persisted(case.arrays())
    return lambda: case.contractile(operands)

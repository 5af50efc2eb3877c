"""This checkout beside another installation of contractile, such as the last release.

Each side is a process that takes the same jobs, and the two run a round each in turn.
Run as a module, this is one such process: it reads requests from standard input.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import contractile as ct
from benchmarks import cases
from benchmarks.measure import ours, settle
from benchmarks.options import Options
from benchmarks.programs import JOBS
from benchmarks.report import Row
from benchmarks.suites.tccg import WORK

CONTRACTIONS = {"workloads": cases.workloads, "field": cases.field, "tccg": cases.tccg}


def rows(options: Options) -> Iterator[Row]:
    if options.against is None:
        sys.exit("against: pass --against, the Python of the other installation")
    names = {"programs": [name for name, job in JOBS.items() if job.group == "main"]}
    names |= {suite: list(every()) for suite, every in CONTRACTIONS.items()}
    with ExitStack() as stack:
        # From here both sides import these benchmarks, and their own contractile.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (home / "benchmarks").symlink_to(Path(__file__).resolve().parents[1])
        sides = [
            stack.enter_context(_start(python, home))
            for python in (sys.executable, os.path.abspath(options.against))
        ]
        for suite in names:
            for name in names[suite]:
                if options.wants(suite) or options.wants(name):
                    yield _measure(sides, suite, name, options)


def summary(rows: list[Row]) -> Row:
    return {
        f"{suite}: geometric mean of ratio": geometric_mean(
            row["ratio"] for row in rows if row["suite"] == suite
        )
        for suite in dict.fromkeys(row["suite"] for row in rows)
    }


def _start(python: str, home: Path) -> subprocess.Popen[str]:
    pipe = subprocess.PIPE
    command = [python, "-m", "benchmarks.suites.against"]
    return subprocess.Popen(command, cwd=home, stdin=pipe, stdout=pipe, text=True)


def _measure(sides: list[Any], suite: str, name: str, options: Options) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        if suite == "programs":
            JOBS[name].write(Path(folder), options.scale)
        request = [suite, name, folder, options.scale]
        # The first round also makes the operands, imports and compiles.
        rounds = [[_ask(x, request) for x in sides] for _ in range(options.rounds + 1)]
    here, there = map(min, zip(*rounds[1:], strict=True))
    return {
        "suite": suite,
        "name": name,
        "ratio": here / there,
        "s": here,
        "other s": there,
    }


def _ask(side: Any, request: list[Any]) -> float:
    print(json.dumps(request), file=side.stdin, flush=True)
    return float(side.stdout.readline())


def _job(suite: str, name: str, folder: str, scale: float) -> Callable[[], Any]:
    if suite == "programs":
        job = JOBS[name]
        return lambda: ct.compute(
            job.lazy(Path(folder)), memory=job.memory, progress=False
        )
    case = CONTRACTIONS[suite]()[name].scaled(scale * (WORK if suite == "tccg" else 1))
    operands = case.persisted(case.arrays()) if suite == "workloads" else case.arrays()
    return lambda: case.contractile(operands)


def _serve() -> None:
    last = side = None
    for request in sys.stdin:
        if request != last:
            last, side = request, None  # The last job's operands go first.
            side = ours(_job(*json.loads(request)), Options())
        side.prepare()
        start = time.perf_counter()
        result = side.run()
        seconds = time.perf_counter() - start
        del result
        settle()  # The other side is next, and must not meet spinning threads.
        print(seconds, flush=True)


if __name__ == "__main__":
    _serve()

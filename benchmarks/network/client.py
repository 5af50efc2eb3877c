"""What runs on a cluster's head host: ``write`` the inputs, or ``measure`` the jobs.

The argument is JSON, with the function's name and its keywords. The answers and the
measurements are files in the working folder, which all hosts share.
"""

from __future__ import annotations

import json
import os
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

import dask.array as da
import fsspec
import numpy as np
import psutil
import zarr
from distributed import Client

import contractile as ct
from benchmarks.hosts import wait_until
from benchmarks.network.jobs import JOBS, check
from benchmarks.report import Row
from contractile.dask_interop.builder import Builder
from contractile.partition import Pipeline, forget_plans

BUCKET = "s3://benchmark"
# A job first runs on so small a share of its data, and its workers import what it uses.
_WARM_UP_SCALE = 0.01


def write(names: list[str], scale: float) -> None:
    fsspec.filesystem("s3").mkdir(BUCKET)
    for name in names:
        for size, share in {"small": _WARM_UP_SCALE, "full": scale}.items():
            inputs = JOBS[name].inputs(share)
            for array, (values, chunks) in inputs.items():
                url = f"{BUCKET}/{name}/{size}/{array}.zarr"
                zarr.create_array(url, data=values, chunks=chunks, compressors=None)
        arrays = {array: values for array, (values, _) in inputs.items()}
        nbytes = max(x.nbytes for x in arrays.values())
        np.savez(f"{name}.npz", answer=JOBS[name].answer(arrays), nbytes=nbytes)


def measure(
    names: list[str], sides: list[str], workers: int, rounds: int, scheduler: str
) -> None:
    """Run the sides in turn, and save the best round of each in a file."""
    with Client(scheduler, timeout=120) as client:
        client.wait_for_workers(workers, timeout=120)
        if "contractile" in sides:  # A small job is not compiled.
            client.run(exec, "import contractile.kernels.llvm.backend", {})
            client.run(exec, "import llvmlite.binding", {})
        for name, side in product(names, sides):
            _run(name, side, "small", workers)
        ready = Path(f"{os.getpid()}.ready")
        ready.touch()
        wait_until(lambda: not ready.exists(), "the clusters beside this one", 600)
        for name in names:
            runs = [[timed(client, name, x) for x in sides] for _ in range(rounds)]
            for side, own in zip(sides, zip(*runs, strict=True), strict=True):
                best = min(own, key=lambda run: run["seconds"])
                Path(f"{name}-{side}-{workers}.json").write_text(json.dumps(best))


def timed(client: Client, name: str, side: str) -> Row:
    forget_plans()
    before = client.run(_link_bytes)
    with _expected_seconds() as expected:
        busy, start = _busy_seconds(), time.perf_counter()
        result = _run(name, side, "full", len(before))
        seconds, busy = time.perf_counter() - start, _busy_seconds() - busy
    moved = np.array([x - before[at] for at, x in client.run(_link_bytes).items()])
    if isinstance(url := result, str):
        result = zarr.open_array(url, mode="r")[...]
        fsspec.filesystem("s3").rm(url, recursive=True)
    saved = np.load(f"{name}.npz")
    check(name, result, saved["answer"])
    return {
        "seconds": seconds,
        "expected": sum(expected),
        "least bytes": JOBS[name].least_bytes(int(saved["nbytes"]), len(before)),
        "received": int(moved[:, 0].max()),
        "sent": int(moved[:, 1].max()),
        "busy": busy / seconds / psutil.cpu_count(),
    }


def _run(name: str, side: str, size: str, workers: int) -> np.ndarray | str:
    """Run a job, and return its result or the URL where that is stored."""
    job, base = JOBS[name], f"{BUCKET}/{name}/{size}"
    url = f"{BUCKET}/results/{uuid.uuid4().hex}.zarr"
    if side == "contractile":
        x = job.ours(base)
        if job.chunks is None:
            return ct.compute(x, progress=False)
        ct.store(x, url, chunks=job.chunks(len(x)), compression=None, progress=False)
    else:
        x = job.dask(base, workers)
        if job.chunks is None:
            return x.compute()
        layout = {"shape": x.shape, "chunks": x.chunksize, "dtype": x.dtype}
        da.store(x, zarr.create_array(url, **layout, compressors=None), lock=False)
    return url


@contextmanager
def _expected_seconds() -> Iterator[list[float]]:
    """Collect the expected time of each plan that runs. A truncated SVD has several."""
    seconds, build = [], Builder.__init__

    def noting(builder: Builder, plan: Pipeline, *others: Any) -> None:
        seconds.append(plan.seconds)
        build(builder, plan, *others)

    with mock.patch.object(Builder, "__init__", noting):
        yield seconds


def _link_bytes() -> np.ndarray:
    link = psutil.net_io_counters(pernic=True)["eth0"]
    return np.array([link.bytes_recv, link.bytes_sent])


def _busy_seconds() -> float:
    """Return the processor time that the whole machine has used."""
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.irq + times.softirq


if __name__ == "__main__":
    keywords: dict[str, Any] = json.loads(sys.argv[1])
    {"write": write, "measure": measure}[keywords.pop("function")](**keywords)

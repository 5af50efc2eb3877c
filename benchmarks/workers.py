"""Time a job on two one-thread workers, and count the bytes that it moves."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import dask.config
import numpy as np
import psutil
from distributed import Client, Future, LocalCluster

from benchmarks.measure import status_bytes
from benchmarks.report import Row

STALL_SECONDS = 30


@contextmanager
def two_workers(limit: str) -> Iterator[Client]:
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            memory_limit=limit,
            host="127.0.0.1",
            protocol="tcp",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster) as client,
    ):
        client.run(exec, "import contractile, dask.array, zarr", {})
        yield client


def counters(dask_worker=None) -> np.ndarray:
    """Bytes that this process has read, written and sent to other workers."""
    files = psutil.Process().io_counters()  # Includes children that have ended.
    sent = dask_worker.transfer_outgoing_bytes_total if dask_worker else 0
    return np.array([files.read_chars, files.write_chars, sent])


def row(seconds: float, moved: np.ndarray, peak: int | None, note: str = "") -> Row:
    columns = ("read GB", "written GB", "between workers GB")
    return {
        "seconds": seconds,
        **{c: round(n / 1e9, 2) for c, n in zip(columns, moved.tolist(), strict=True)},
        "peak MB": peak and round(peak / 1e6),
        "note": note,
    }


def measured(client: Client, run: Callable[[], None], note: str = "") -> Row:
    before = sum(client.run(counters).values())
    start = time.perf_counter()
    run()
    seconds = time.perf_counter() - start
    moved = sum(client.run(counters).values()) - before
    return row(seconds, moved, max(client.run(status_bytes, "VmHWM").values()), note)


def wait_unless_stalled(client: Client, future: Future) -> None:
    """Workers that are paused at their memory limit would wait for ever."""
    started = None
    while True:
        try:
            future.result(timeout=STALL_SECONDS)
        except TimeoutError:
            earlier, started = started, client.cluster.scheduler.n_tasks
            if started == earlier:
                raise
        else:
            return

"""A product and a search on two workers, of which one is slow or joins late.

The slow worker's process is stopped for three quarters of the time. The ideal is then
one worker's pace for that time, and the pace of two even workers for the rest. That is
one worker's time over 1.25 if the cores share nothing, and more if they slow each other
down.

The late one joins when a twentieth of one worker's time has passed, which is within the
first tenth of the job. The scheduler queues tasks as that of ``ct.cluster`` does; with
DASK_DISTRIBUTED__SCHEDULER__WORKER_SATURATION=1.2 it hands them out early, as Dask's
default does.

Where a slow worker stands when the tasks run out is a matter of luck, so the figures
for uneven workers are medians of the rounds. The times behind the ideal are the best.
"""

from __future__ import annotations

import logging
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import dask
import numpy as np
import psutil
from distributed import Client, LocalCluster

import contractile as ct
from benchmarks.cases import random
from benchmarks.measure import Side, assert_close, ours
from benchmarks.options import Options
from benchmarks.report import Row
from benchmarks.standby_worker import join, standby_worker
from contractile.scheduler_config.scheduler import queue_settings

LIMIT = "1GB"
SIDE = 7200
QUERIES, POINTS, FEATURES = 3000, 1_200_000, 128
SPEED, PERIOD_SECONDS = 0.25, 0.1
LATENESS = 0.05

Case = tuple[Callable[[], object], Callable[[object], None]]
"""A job, and a check of what it returns."""


def rows(options: Options) -> Iterator[Row]:
    for name, case in {"product": _product, "search": _search}.items():
        if options.wants(name):
            with tempfile.TemporaryDirectory() as folder, _scheduler() as client:
                run, check = case(Path(folder), options.scale)
                figures = _measured(client, ours(run, options), check, options.rounds)
            yield {"name": name, **figures}


def summary(rows: list[Row]) -> Row:
    return {
        "most over the ideal": max(row["over the ideal"] for row in rows),
        "least share of a late worker": min(row["late worker's share"] for row in rows),
    }


def _product(folder: Path, scale: float) -> Case:
    side = round(SIDE * scale ** (1 / 3))
    a, b = (random((side, side), "float32") for _ in range(2))
    np.save(folder / "a.npy", a)
    np.save(folder / "b.npy", b)
    picks = np.linspace(0, side - 1, 48).astype(int)
    expected, target = a[picks] @ b, folder / "c.npy"

    def run() -> None:
        product = ct.matmul(folder / "a.npy", folder / "b.npy")
        ct.store(product, target, progress=False)

    def check(_: object) -> None:
        assert_close(np.load(target, mmap_mode="r")[picks], expected)
        target.unlink()

    return run, check


def _search(folder: Path, scale: float) -> Case:
    queries = random((QUERIES, FEATURES), "float32")
    points = random((round(POINTS * scale), FEATURES), "float32")
    np.save(folder / "queries.npy", queries)
    np.save(folder / "points.npy", points)
    picks = np.linspace(0, QUERIES - 1, 16).astype(int)
    expected = np.sort(queries[picks] @ points.T)[:, :-11:-1]

    def run() -> np.ndarray:
        scores = ct.open(folder / "queries.npy") @ ct.open(folder / "points.npy").T
        return ct.compute(scores.topk(10, axis=1), progress=False)

    return run, lambda found: assert_close(found[picks], expected)


def _measured(
    client: Client, side: Side, check: Callable[[object], None], rounds: int
) -> Row:
    def seconds() -> float:
        side.prepare()
        start = time.perf_counter()
        result = side.run()
        elapsed = time.perf_counter() - start
        check(result)
        return elapsed

    address, alone, even, uneven, shares = client.scheduler.address, [], [], [], []
    with standby_worker(address, LIMIT) as first:
        join(first)
        client.wait_for_workers(1)
        for _ in range(rounds):
            with standby_worker(address, LIMIT) as second:
                alone.append(seconds())
                before = _processor_seconds(first, second)
                threading.Timer(LATENESS * min(alone), join, [second]).start()
                seconds()
                used = _processor_seconds(first, second) - before
                shares.append(float(used[1] / used.sum()))
                client.wait_for_workers(2)
                even.append(seconds())
                with _slowed(second):
                    uneven.append(seconds())
            while len(client.nthreads()) > 1:
                time.sleep(0.01)
    ideal = 1 / ((1 - SPEED) / min(alone) + SPEED / min(even))
    return {
        "one worker, s": min(alone),
        "two even ones, s": min(even),
        "with a slow one, s": median(uneven),
        "ideal, s": ideal,
        "over the ideal": median(uneven) / ideal,
        "over one worker's / 1.25": median(uneven) * (1 + SPEED) / min(alone),
        "in the worst round": max(uneven) / ideal,
        "late worker's share": median(shares),
    }


@contextmanager
def _scheduler() -> Iterator[Client]:
    with (
        dask.config.set(queue_settings()),
        LocalCluster(
            n_workers=0,
            host="127.0.0.1",
            protocol="tcp",
            dashboard_address="127.0.0.1:0",
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def _processor_seconds(*processes: subprocess.Popen[str]) -> np.ndarray:
    times = (psutil.Process(x.pid).cpu_times() for x in processes)
    return np.array([x.user + x.system for x in times])


@contextmanager
def _slowed(process: subprocess.Popen[str]) -> Iterator[None]:
    """Stop and continue a process, so that it runs for ``SPEED`` of the time."""
    done = threading.Event()

    def alternate() -> None:
        while not done.is_set():
            process.send_signal(signal.SIGSTOP)
            time.sleep((1 - SPEED) * PERIOD_SECONDS)
            process.send_signal(signal.SIGCONT)
            time.sleep(SPEED * PERIOD_SECONDS)

    thread = threading.Thread(target=alternate)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()

"""A 12288 x 12288 float32 product, Zarr to Zarr, on two workers of 600 MB.

The inputs are random, so they are stored without compression. Starting workers is
outside the timing, except for Cubed, which starts its own. Every side runs once, or
contractile ``--rounds`` times if that is more than three.
"""

from __future__ import annotations

import logging
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dask.array as da
import dask.config
import numpy as np
import psutil
import zarr
from distributed import Client, KilledWorker, LocalCluster

import contractile as ct
from benchmarks.cases import random
from benchmarks.measure import assert_close, ours, peak_memory, status_bytes
from benchmarks.options import Options
from benchmarks.report import Row

LIMIT = "600MB"
RAISED_LIMIT = "4GB"
STALL_SECONDS = 15


def rows(options: Options) -> Iterator[Row]:
    chunk = max(16, round(2048 * options.scale ** (1 / 3)))
    picks = np.linspace(0, 6 * chunk - 1, 48).astype(int)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        expected = _write_inputs(folder, chunk, picks)
        sides = {"numpy": _numpy, "contractile": _ours, "dask": _dask, "cubed": _cubed}
        for side, run in sides.items():
            if side == "contractile" or side in options.peers:
                target = folder / f"{side}.zarr"
                row = run(folder, target, options)
                assert_close(zarr.open_array(target, mode="r")[picks], expected)
                yield {"name": side, **row}


def summary(rows: list[Row]) -> Row:
    seconds = {row["name"]: row["seconds"] for row in rows}
    targets = {"numpy": 1.25, "dask": 0.5, "cubed": None}
    return {
        f"contractile over {peer}" + (f" (target {target})" if target else ""): (
            seconds["contractile"] / seconds[peer]
        )
        for peer, target in targets.items()
        if peer in seconds
    }


def _write_inputs(folder: Path, chunk: int, picks: np.ndarray) -> np.ndarray:
    a, b = (random((6 * chunk, 6 * chunk), "float32") for _ in range(2))
    for name, data in [("a.zarr", a), ("b.zarr", b)]:
        zarr.create_array(
            folder / name, data=data, chunks=(chunk, chunk), compressors=None
        )
    return a[picks] @ b


def _inputs(folder: Path) -> list[zarr.Array]:
    return [zarr.open_array(folder / f"{name}.zarr", mode="r") for name in "ab"]


def _empty(target: Path, like: zarr.Array) -> zarr.Array:
    layout = {"shape": like.shape, "chunks": like.chunks, "dtype": like.dtype}
    return zarr.create_array(target, **layout, compressors=None, overwrite=True)


def _counters(dask_worker=None) -> np.ndarray:
    """Bytes that this process has read, written and sent to other workers."""
    files = psutil.Process().io_counters()  # Includes children that have ended.
    sent = dask_worker.transfer_outgoing_bytes_total if dask_worker else 0
    return np.array([files.read_chars, files.write_chars, sent])


def _row(seconds: float, moved: np.ndarray, peak: int | None, note: str) -> Row:
    columns = ("read GB", "written GB", "between workers GB")
    return {
        "seconds": seconds,
        **{c: round(n / 1e9, 2) for c, n in zip(columns, moved.tolist(), strict=True)},
        "peak MB": peak and round(peak / 1e6),
        "note": note,
    }


def _numpy(folder: Path, target: Path, options: Options) -> Row:
    a, b = _inputs(folder)
    before = _counters()
    with peak_memory() as peak:
        start = time.perf_counter()
        left, right = a[...], b[...]
        loaded = time.perf_counter()
        product = left @ right
        note = f"all in memory; the product alone {time.perf_counter() - loaded:.1f} s"
        _empty(target, a)[...] = product
        return _row(time.perf_counter() - start, _counters() - before, peak(), note)


@contextmanager
def _two_workers(limit: str) -> Iterator[Client]:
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
        yield client


def _on_workers(client: Client, run, note: str) -> Row:
    before = sum(client.run(_counters).values())
    start = time.perf_counter()
    run()
    seconds = time.perf_counter() - start
    moved = sum(client.run(_counters).values()) - before
    return _row(seconds, moved, max(client.run(status_bytes, "VmHWM").values()), note)


def _ours(folder: Path, target: Path, options: Options) -> Row:
    def run() -> None:
        product = ct.matmul(folder / "a.zarr", folder / "b.zarr")
        ct.store(product, target, overwrite=True, progress=False)

    side, found = ours(run, options), []
    with _two_workers(LIMIT) as client:
        for _ in range(options.rounds if options.rounds > 3 else 1):
            side.prepare()
            found.append(_on_workers(client, side.run, f"limit {LIMIT}"))
    return min(found, key=lambda row: row["seconds"])


def _dask(folder: Path, target: Path, options: Options) -> Row:
    try:
        return _dask_within(LIMIT, folder, target, f"limit {LIMIT}")
    except (KilledWorker, TimeoutError):
        note = f"limit {RAISED_LIMIT}; did not finish in {LIMIT}"
        return _dask_within(RAISED_LIMIT, folder, target, note)


def _dask_within(limit: str, folder: Path, target: Path, note: str) -> Row:
    a, b = _inputs(folder)

    def run() -> None:
        product = da.matmul(da.from_zarr(a), da.from_zarr(b))
        writes = da.store(product, _empty(target, a), lock=False, compute=False)
        _wait_unless_stalled(client, client.compute(writes))

    with _two_workers(limit) as client:
        return _on_workers(client, run, note)


def _wait_unless_stalled(client: Client, future) -> None:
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


def _cubed(folder: Path, target: Path, options: Options) -> Row:
    import cubed
    import cubed.array_api

    spec = cubed.Spec(
        work_dir=str(folder / "cubed"),
        allowed_mem=LIMIT,
        zarr_compressor=None,
        executor_name="processes",
        executor_options={"max_workers": 2},
    )
    before, start = _counters(), time.perf_counter()
    a, b = (cubed.from_zarr(str(folder / f"{n}.zarr"), spec=spec) for n in "ab")
    cubed.to_zarr(cubed.array_api.matmul(a, b), _empty(target, _inputs(folder)[0]))
    seconds = time.perf_counter() - start
    psutil.wait_procs(psutil.Process().children(), timeout=2)
    return _row(seconds, _counters() - before, None, f"allowed_mem {LIMIT}")

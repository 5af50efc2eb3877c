"""A 12288 x 12288 float32 product, Zarr to Zarr, on two workers of 600 MB.

Dask's time depends on how the inputs are chunked, so there are several layouts, and
beside ``da.matmul`` on the stored chunks there is one on chunks tuned by hand.
Starting workers and importing is outside the timing, except for Cubed, which starts
its own. No side compresses its output.
"""

from __future__ import annotations

import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import psutil
import zarr
from distributed import KilledWorker

import contractile as ct
from benchmarks import workers
from benchmarks.cases import random
from benchmarks.measure import assert_close, ours, peak_memory
from benchmarks.options import Options
from benchmarks.report import Row

SIDE = 12288
LIMIT = "600MB"
RAISED_LIMIT = "4GB"
# Chunks along each axis, and their compression. The first is what Zarr chooses.
LAYOUTS = {"768-zstd": (16, "auto"), "1024": (12, None), "2048": (6, None)}
# Blocks along the rows, the summed axis and the columns. The best of these counts.
TUNINGS = [(6, 6, 6), (4, 4, 4), (6, 2, 6)]
RIVALS = ("numpy", "dask", "dask, tuned", "cubed")

Run = Callable[[Path], Row]


def rows(options: Options) -> Iterator[Row]:
    side = 48 * max(1, round(SIDE / 48 * options.scale ** (1 / 3)))
    for layout, (count, compressors) in LAYOUTS.items():
        if options.wants(layout):
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                check = _write_inputs(folder, side, side // count, compressors)
                best = _race(_sides(options), folder, check, options.rounds)
            for name, row in best.items():
                yield {"name": f"{layout}: {name}", **row}


def summary(rows: list[Row]) -> Row:
    seconds = {row["name"]: row["seconds"] for row in rows}
    return {
        f"{layout}: contractile over {peer}": (
            seconds[f"{layout}: contractile"] / seconds[f"{layout}: {peer}"]
        )
        for layout in LAYOUTS
        for peer in RIVALS
        if f"{layout}: {peer}" in seconds
    }


def _sides(options: Options) -> list[tuple[str, Run]]:
    sides = [
        ("numpy", _numpy),
        ("contractile", partial(_ours, options)),
        ("dask", partial(_dask, None)),
        *(("dask, tuned", partial(_dask, counts)) for counts in TUNINGS),
        ("cubed", _cubed),
    ]
    wanted = ("contractile", *options.peers)
    return [(name, run) for name, run in sides if name.startswith(wanted)]


def _race(
    sides: list[tuple[str, Run]], folder: Path, check: Callable[[], None], rounds: int
) -> dict[str, Row]:
    """After the first round, Cubed and all but the best variant of a side drop out."""
    best: dict[str, tuple[Row, Run]] = {}
    for _ in range(rounds):
        for name, run in sides:
            row = run(folder)
            check()
            shutil.rmtree(folder / "c.zarr")
            if name not in best or row["seconds"] < best[name][0]["seconds"]:
                best[name] = row, run
        sides = [(name, run) for name, (_, run) in best.items() if name != "cubed"]
    return {name: row for name, (row, _) in best.items()}


def _write_inputs(
    folder: Path, side: int, chunk: int, compressors: str | None
) -> Callable[[], None]:
    """Gives a check of the output."""
    a, b = (random((side, side), "float32") for _ in range(2))
    for name, data in [("a.zarr", a), ("b.zarr", b)]:
        zarr.create_array(
            folder / name, data=data, chunks=(chunk, chunk), compressors=compressors
        )
    picks = np.linspace(0, side - 1, 48).astype(int)
    expected = a[picks] @ b
    return lambda: assert_close(zarr.open_array(folder / "c.zarr")[picks], expected)


def _inputs(folder: Path) -> list[zarr.Array]:
    return [zarr.open_array(folder / f"{name}.zarr", mode="r") for name in "ab"]


def _output(folder: Path, chunks: tuple[int, ...] | None = None) -> zarr.Array:
    like = _inputs(folder)[0]
    layout = {"shape": like.shape, "chunks": chunks or like.chunks, "dtype": like.dtype}
    path = folder / "c.zarr"
    return zarr.create_array(path, **layout, compressors=None, overwrite=True)


def _numpy(folder: Path) -> Row:
    a, b = _inputs(folder)
    before = workers.counters()
    with peak_memory() as peak:
        start = time.perf_counter()
        left, right = a[...], b[...]
        loaded = time.perf_counter()
        product = left @ right
        note = f"the product alone {time.perf_counter() - loaded:.1f} s"
        _output(folder)[...] = product
        seconds = time.perf_counter() - start
        return workers.row(seconds, workers.counters() - before, peak(), note)


def _ours(options: Options, folder: Path) -> Row:
    def run() -> None:
        product = ct.matmul(folder / "a.zarr", folder / "b.zarr")
        ct.store(product, folder / "c.zarr", progress=False)

    side = ours(run, options)
    with workers.two_workers(LIMIT) as client:
        side.prepare()
        return workers.measured(client, side.run)


def _dask(counts: tuple[int, int, int] | None, folder: Path) -> Row:
    try:
        return _dask_within(LIMIT, counts, folder)
    except (KilledWorker, TimeoutError):
        return _dask_within(RAISED_LIMIT, counts, folder)


def _dask_within(limit: str, counts: tuple[int, int, int] | None, folder: Path) -> Row:
    a, b = _inputs(folder)
    i, k, j = (a.shape[0] // n for n in counts) if counts else a.chunks[:1] * 3

    def run() -> None:
        with warnings.catch_warnings(action="ignore", category=da.PerformanceWarning):
            product = da.from_zarr(a, chunks=(i, k)) @ da.from_zarr(b, chunks=(k, j))
        writes = da.store(product, _output(folder, (i, j)), lock=False, compute=False)
        workers.wait_unless_stalled(client, client.compute(writes))

    with workers.two_workers(limit) as client:
        return workers.measured(client, run, f"blocks {i} x {k} x {j}, limit {limit}")


def _cubed(folder: Path) -> Row:
    import cubed
    import cubed.array_api

    spec = cubed.Spec(
        work_dir=str(folder / "cubed"),
        allowed_mem=LIMIT,
        zarr_compressor=None,
        executor_name="processes",
        executor_options={"max_workers": 2},
    )
    before, start = workers.counters(), time.perf_counter()
    a, b = (cubed.from_zarr(str(folder / f"{n}.zarr"), spec=spec) for n in "ab")
    cubed.to_zarr(cubed.array_api.matmul(a, b), _output(folder))
    seconds = time.perf_counter() - start
    psutil.wait_procs(psutil.Process().children(), timeout=2)
    return workers.row(seconds, workers.counters() - before, None)

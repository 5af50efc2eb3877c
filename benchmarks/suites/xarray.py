"""contractile.xarray beside xarray, and a sparse regrid inside a budget."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse
import xarray as xr
import zarr

import contractile as ct
import contractile.xarray as cx
from benchmarks import cases, comparison
from benchmarks.measure import Agreement, Side, assert_close, chosen, ours, race
from benchmarks.options import Options
from benchmarks.peers import on_one_blas_thread
from benchmarks.report import Row

GRID = ["y", "x"]
FINE, STEP = (720, 1440), 4
BUDGET_MB = 500


def rows(options: Options) -> Iterator[Row]:
    for name, measure in [("dot", _dot), ("weighted_mean", _mean), ("regrid", _regrid)]:
        if options.wants(name):
            yield {"name": name, **measure(options)}


def _field(options: Options, missing: float) -> tuple[xr.DataArray, xr.DataArray]:
    case = cases.workloads()["weighted_sum"].scaled(options.scale)
    data, weights = case.arrays()
    if missing:
        for step in data:
            step[cases.random(step.shape, "float32") < missing - 0.5] = np.nan
    data, weights = case.persisted([data, weights + 1])
    return xr.DataArray(data, dims=["t", *GRID]), xr.DataArray(weights, dims=GRID)


def _dot(options: Options) -> Row:
    data, weights = _field(options, missing=0)
    theirs = [
        partial(xr.dot, data, weights, dim=GRID, optimize=optimize)
        for optimize in (False, True)
    ]
    return _compare(partial(cx.dot, data, weights, dim=GRID), theirs, 1, options)


def _mean(options: Options) -> Row:
    data, weights = _field(options, missing=0.3)
    mine = partial(cx.weighted_mean, data, weights, dim=GRID)
    return _compare(mine, [lambda: data.weighted(weights).mean(GRID)], 4, options)


def _compare(mine, theirs, target: int, options: Options) -> Row:
    def run() -> np.ndarray:
        return ct.compute(mine().data)

    others = [
        Side("xarray", on_one_blas_thread(lambda w=w: w().values)) for w in theirs
    ]
    sides = chosen([*others, ours(run, options, "plain")], options)
    timings = race([*sides, ours(run, options)], Agreement(), options.rounds)
    return {
        "times as fast": timings["xarray"].seconds / timings["contractile"].seconds,
        "target": target,
        **comparison.seconds(timings),
        **comparison.peaks(timings),
    }


def _regrid(options: Options) -> Row:
    """Means of 4x4 cells, 0.25 to 1 degree, from a .npy file to a Zarr store."""
    steps, cells = max(2, round(484 * options.scale)), FINE[0] * FINE[1]
    weights = _regrid_weights()
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "fine.npy"), Path(folder, "coarse.zarr")
        data = np.lib.format.open_memmap(source, "w+", "float32", (steps, cells))
        for step in data:
            step[...] = cases.random(step.shape, "float32")
        picks = np.unique(np.linspace(0, steps - 1, 12).astype(int))
        expected = data[picks] @ weights.T
        del data, step

        def run() -> None:
            coarse = ct.einsum("tn,mn->tm", source, weights)
            ct.store(coarse, target, memory=f"{BUDGET_MB}MB", overwrite=True)

        def check(_: None) -> None:
            assert_close(zarr.open_array(target, mode="r")[picks], expected)

        timings = race([ours(run, options)], check, rounds=1)
    return {
        "data MB": round(4 * steps * cells / 1e6),
        "budget MB": BUDGET_MB,
        **comparison.peaks(timings),
        **comparison.seconds(timings),
    }


def _regrid_weights() -> scipy.sparse.csr_array:
    y, x = np.indices(FINE).reshape(2, -1)
    coarse = y // STEP * (FINE[1] // STEP) + x // STEP
    values = np.full(y.size, 1 / STEP**2, "float32")
    return scipy.sparse.csr_array((values, (coarse, np.arange(y.size))))

"""contractile.xarray beside xarray and a loop, a sparse regrid, and many files."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import netCDF4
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
from cluster_examples.make_months import write_months
from cluster_examples.monthly_covariance import covariance

GRID = ["y", "x"]
FINE, STEP = (720, 1440), 4
BUDGET_MB = 500
MONTHS_BUDGET_MB = 250
BAND_ROWS = 24
"""Of 1080 cells and 731 days: 76 MB, and a few temporaries."""


def rows(options: Options) -> Iterator[Row]:
    measures = {
        "dot": _dot,
        "weighted_mean": _mean,
        "regrid": _regrid,
        "monthly_covariance": _covariance,
        "open_many": partial(_open_many, "NETCDF4", False),
        "open_many_records": partial(_open_many, "NETCDF4", True),
        "open_many_classic": partial(_open_many, "NETCDF3_CLASSIC", True),
    }
    for name, measure in measures.items():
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
    return _compare(partial(cx.dot, data, weights, dim=GRID), theirs, options)


def _mean(options: Options) -> Row:
    data, weights = _field(options, missing=0.3)
    mine = partial(cx.weighted_mean, data, weights, dim=GRID)
    return _compare(mine, [lambda: data.weighted(weights).mean(GRID)], options)


def _compare(mine, theirs, options: Options) -> Row:
    def run() -> np.ndarray:
        return ct.compute(mine().data)

    others = [
        Side("xarray", on_one_blas_thread(lambda w=w: w().values)) for w in theirs
    ]
    sides = chosen([*others, ours(run, options, "plain")], options)
    timings = race([*sides, ours(run, options)], Agreement(), options.rounds)
    return {
        "times as fast": timings["xarray"].seconds / timings["contractile"].seconds,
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


def _covariance(options: Options) -> Row:
    """The cluster example, from 24 packed files to a NetCDF file."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_months(folder, max(4, round(540 * options.scale**0.5)))
        size = sum(path.stat().st_size for path in folder.iterdir())
        target, agree = folder / "covariance.nc", Agreement()

        def run() -> None:
            budget = f"{MONTHS_BUDGET_MB}MB"
            cx.store(covariance(folder), target, memory=budget, overwrite=True)

        def check(_: None) -> None:
            agree(xr.load_dataarray(target).values)
            target.unlink()  # A job does not replace the variable that the loop wrote.

        loop = Side("loop", partial(_covariance_by_hand, folder, target))
        timings = race([loop, ours(run, options)], check, options.rounds)
    return {
        "ratio": timings["contractile"].seconds / timings["loop"].seconds,
        "data MB": round(size / 1e6),
        "budget MB": MONTHS_BUDGET_MB,
        **comparison.peaks(timings),
        **comparison.seconds(timings),
        "loop s": timings["loop"].seconds,
    }


def _covariance_by_hand(folder: Path, target: Path) -> None:
    """One pass, by bands of latitude. It knows that land is missing on every day."""
    files = [h5py.File(path) for path in sorted(folder.glob("sst-*.nc"))]
    months = [file["sst"] for file in files]
    marks = np.cumsum([0, *map(len, months)])
    area = np.cos(np.deg2rad(files[0]["lat"][:])).astype("float32")
    roots, (_, rows, columns) = np.sqrt(area / area.mean()), months[0].shape
    total = np.zeros((marks[-1],) * 2, "float32")
    room = np.empty(marks[-1] * BAND_ROWS * columns, "float32")
    for start in range(0, rows, BAND_ROWS):
        band = slice(start, start + BAND_ROWS)
        root = roots[band, None]
        x = room[: marks[-1] * len(root) * columns].reshape(marks[-1], -1, columns)
        parts = np.split(x, marks[1:-1])
        for month, part in zip(months, parts, strict=True):
            packed = month[:, band]
            np.multiply(packed, month.attrs["scale_factor"], out=part)
            part += month.attrs["add_offset"]
        weight = root * (packed[0] != month.attrs["_FillValue"])
        for years in zip(parts[:12], parts[12:], strict=True):
            mean = sum(part.sum(0) for part in years) / sum(map(len, years))
            for part in years:
                part -= mean
                part *= weight
        flat = x.reshape(len(x), -1)
        total += flat @ flat.T
    for file in files:
        file.close()
    xr.DataArray(total / (rows * columns), dims=["time", "other"]).to_netcdf(target)


def _open_many(kind: Any, records: bool, options: Options) -> Row:
    """2,000 small NetCDF files, beside netCDF4 reading each one's header.

    With ``records`` they have three axes with units and an unlimited time, and are
    compressed if the format allows.
    """
    with tempfile.TemporaryDirectory() as folder:
        count = max(2, round(2000 * options.scale))
        paths = [Path(folder, f"{n}.nc") for n in range(count)]
        day = xr.DataArray(np.ones((1, 8)), {"time": [0], "x": np.arange(8)}, name="t")
        day.encoding = {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -1}
        if records:
            encoding, day = day.encoding, day.expand_dims({"y": [0.0, 1.0]}, 1)
            day.encoding = encoding | {"zlib": kind == "NETCDF4"}
            day.time.attrs = {"units": "days since 2000-01-01", "calendar": "standard"}
            day.y.attrs = day.x.attrs = {"units": "m"}
        day.to_netcdf(paths[0], format=kind, unlimited_dims=["time"] * records)
        for n, path in enumerate(paths[1:], 1):
            with netCDF4.Dataset(shutil.copy(paths[0], path), "r+") as file:
                file["time"][0] = n

        def headers(*coordinates: str) -> int:
            days = 0
            for path in paths:
                with netCDF4.Dataset(path) as file:
                    days += file["t"].shape[0] * ("scale_factor" in file["t"].__dict__)
                    for name in coordinates:
                        file[name][:]
            return days

        def check(days: int) -> None:
            assert days == count, f"{days} days"

        mine = ours(lambda: len(ct.open(f"{folder}/*.nc:t")), options)
        # To tell whether the files fit together, ours reads their coordinates too.
        thorough = Side("thorough", partial(headers, *day.dims))
        timings = race(
            [Side("library", headers), thorough, mine], check, options.rounds
        )
    return {
        "ratio": timings["contractile"].seconds / timings["library"].seconds,
        **comparison.seconds(timings),
        "library s": timings["library"].seconds,
        "with coordinates s": timings["thorough"].seconds,
    }

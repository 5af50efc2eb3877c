"""Jobs on data behind a slow web server, beside Dask and xarray.

The limit of a job is the time to download its files, 64 at once, plus our own time from
local files. Each job also runs while every 40th request fails, and must be right.
The time left that it predicts after a tenth is held against the truth, on that server
and on one with far less bandwidth than the plan assumes.
"""

from __future__ import annotations

import asyncio
import json
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

import contractile as ct
from benchmarks.cases import random
from benchmarks.measure import Side, ours, race
from benchmarks.options import Options
from benchmarks.report import Row
from benchmarks.slow_server import serving

_BUDGET = "400MB"
_ROWS, _COLUMNS, _CHUNK_ROWS = 100_000, 512, 500
_SIDE, _CHUNK_SIDE = 4096, 512
_FILES, _DOWNLOADS_AT_ONCE = 8, 64


class Job(NamedTuple):
    write: Callable[[Path, float], None]
    """Writes its files into a folder, at a scale."""
    ours: Callable[[str], Any]
    """Takes the folder's path or URL, and gives a lazy array. So does ``peer``."""
    peer: Callable[[str], Any]


def rows(options: Options) -> Iterator[Row]:
    for name in filter(options.wants, _JOBS):
        with tempfile.TemporaryDirectory() as folder:
            _JOBS[name].write(Path(folder), options.scale)
            with serving(Path(folder)) as server:
                yield {"name": name} | _measure(_JOBS[name], folder, server, options)


def _measure(job: Job, folder: str, server: str, options: Options) -> Row:
    def run(base: str) -> np.ndarray:
        return ct.compute(job.ours(base), memory=_BUDGET, progress=False)

    def check(result: np.ndarray | None) -> None:
        if result is not None:  # A download has none.
            error = np.abs(result - expected).max()
            assert error <= 1e-3 * np.abs(expected).max(), f"off by {error}"

    steady = f"{server}/steady"
    files = (x for x in Path(folder).rglob("*") if x.is_file() and x.suffix != ".json")
    urls = [f"{steady}/{x.relative_to(folder)}" for x in files]
    expected = job.peer(steady).compute()
    sides = [
        ours(partial(run, folder), options, "local"),
        ours(partial(run, steady), options),
        ours(partial(run, f"{server}/flaky"), options, "flaky"),
        Side("peer", lambda: job.peer(steady).compute()),
        Side("download", lambda: asyncio.run(_download(urls))),
    ]
    timings = race(sides, check, options.rounds)
    seconds = {side.name: timings[side.name].seconds for side in sides}
    limit = seconds["download"] + seconds["local"]
    return {f"{name} s": x for name, x in seconds.items()} | {
        "over the peer": seconds["contractile"] / seconds["peer"],
        "over the limit": seconds["contractile"] / limit,
        "contractile MB": round(timings["contractile"].peak_mb),
        "forecast over true": _forecast_over_true(job.ours(steady)),
        "narrow forecast over true": _forecast_over_true(job.ours(f"{server}/narrow")),
    }


def _forecast_over_true(x: Any) -> float:
    """Return the predicted over the true time left, nearest to a tenth of a job."""
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        ct.compute(x, memory=_BUDGET, progress=False, report=file.name)
        report = json.loads(Path(file.name).read_text())
    (job,), seconds = report["jobs"], report["seconds"]
    forecasts = [(job["start"], job["planned_seconds"]), *job["forecasts"]]
    moment, left = min(forecasts, key=lambda x: abs(x[0] - seconds / 10))
    return float(left / (seconds - moment))


async def _download(urls: list[str]) -> None:
    import aiohttp

    async def get(url: str) -> None:
        async with session.get(url, raise_for_status=True) as response:
            await response.read()

    connections = aiohttp.TCPConnector(limit=_DOWNLOADS_AT_ONCE)
    async with aiohttp.ClientSession(connector=connections) as session:
        await asyncio.gather(*map(get, urls))


def _tall(scale: float) -> np.ndarray:
    return random((max(_FILES * _CHUNK_ROWS, round(_ROWS * scale)), _COLUMNS), "f4") + 1


def _write_zarr(path: Path, values: np.ndarray, chunks: tuple[int, int]) -> None:
    import zarr

    zarr.create_array(str(path), data=values, chunks=chunks, compressors=None)


def _write_tall(folder: Path, scale: float) -> None:
    _write_zarr(folder / "tall.zarr", _tall(scale), (_CHUNK_ROWS, _COLUMNS))


def _write_factors(folder: Path, scale: float) -> None:
    side = round(_SIDE * scale ** (1 / 3))
    for name, values in zip("ab", random((2, side, side), "f4"), strict=True):
        _write_zarr(folder / f"{name}.zarr", values, (_CHUNK_SIDE, _CHUNK_SIDE))


def _write_series(folder: Path, scale: float) -> None:
    import xarray as xr

    values = _tall(scale)
    whole = xr.DataArray(values, {"time": range(len(values))}, ("time", "x"), "v")
    for path, times in zip(
        _series(str(folder)), np.array_split(whole.time.values, _FILES), strict=True
    ):
        encoding = {"v": {"chunksizes": (_CHUNK_ROWS, _COLUMNS)}}
        whole.isel(time=times).to_netcdf(path, encoding=encoding)


def _series(base: str) -> list[str]:
    return [f"{base}/part{n}.nc" for n in range(_FILES)]


def _covariance(x: Any) -> Any:
    centred = x - x.mean(0)
    return centred.T @ centred / len(x)


def _our_series_mean(base: str) -> Any:
    import contractile.xarray as cx

    return cx.open(_series(base)).mean("time").data


# The peers have the best chunks that were found.
def _tall_by_dask(base: str) -> Any:
    return da.from_zarr(f"{base}/tall.zarr", chunks=(20 * _CHUNK_ROWS, _COLUMNS))


def _product_by_dask(base: str) -> Any:
    a, b = (da.from_zarr(f"{base}/{x}.zarr", chunks=4 * _CHUNK_SIDE) for x in "ab")
    return a @ b


def _series_mean_by_xarray(base: str) -> Any:
    import fsspec
    import xarray as xr

    files = [fsspec.open(url).open() for url in _series(base)]
    dataset = xr.open_mfdataset(files, engine="h5netcdf", parallel=True)
    return dataset["v"].mean("time").data


_JOBS = {
    "mean": Job(
        _write_tall,
        lambda base: ct.open(f"{base}/tall.zarr").mean(0),
        lambda base: _tall_by_dask(base).mean(0),
    ),
    "covariance": Job(
        _write_tall,
        lambda base: _covariance(ct.open(f"{base}/tall.zarr")),
        lambda base: _covariance(_tall_by_dask(base)),
    ),
    "product": Job(
        _write_factors,
        lambda base: ct.open(f"{base}/a.zarr") @ ct.open(f"{base}/b.zarr"),
        _product_by_dask,
    ),
    "netcdf": Job(_write_series, _our_series_mean, _series_mean_by_xarray),
}

"""Six everyday climate calculations on 96 packed monthly files, beside xarray.

Ours run in a fifth of the decoded data. xarray may use any amount of memory.
"""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

import contractile.xarray as cx
from benchmarks import comparison
from benchmarks.measure import Side, chosen, ours, race
from benchmarks.options import Options
from benchmarks.peers import on_one_blas_thread
from benchmarks.report import Row

MONTHS = np.arange("2001-01", "2009-01", dtype="datetime64[M]")
ROWS = 180
LEAST_BUDGET = 20 * 10**6
"""A small ``--scale`` gets this budget, since a job on files needs about so much."""
SAMPLES = 100_000

Calculation = Callable[..., xr.DataArray]


def climatology(t: xr.DataArray) -> xr.DataArray:
    return t.groupby("time.dayofyear").mean()


def anomalies(t: xr.DataArray) -> xr.DataArray:
    return t.groupby("time.dayofyear") - climatology(t)


def resample(t: xr.DataArray) -> xr.DataArray:
    return t.resample(time="MS").mean()


def rolling(t: xr.DataArray) -> xr.DataArray:
    return t.rolling(time=31, center=True).mean()


def quantile(t: xr.DataArray) -> xr.DataArray:
    return t.quantile(0.95, "time")


def trend(t: xr.DataArray) -> xr.DataArray:
    return t.polyfit("time", 1).polyfit_coefficients.sel(degree=1)


# Land is missing on every day, so an expert may spare xarray the skipping of NaN.
def quantile_by_expert(t: xr.DataArray) -> xr.DataArray:
    return t.quantile(0.95, "time", skipna=False)


def trend_by_expert(t: xr.DataArray) -> xr.DataArray:
    fit = t.fillna(0).polyfit("time", 1, skipna=False).polyfit_coefficients
    return fit.sel(degree=1).where(t.isel(time=0, drop=True).notnull())


LAYOUTS: dict[str, Calculation] = {
    "files": lambda t: t,
    "years": lambda t: t.chunk(time=365),
    "bands": lambda t: t.chunk(time=-1, lat=max(1, t.sizes["lat"] // 12)),
    "loaded": lambda t: t.load(),
}
"""The peer's chunks. "loaded" is one NumPy array."""
SETTINGS = {
    "default": {},  # flox and numbagg
    "bottleneck": {"use_bottleneck": True, "use_numbagg": False},
    "plain": {"use_flox": False, "use_numbagg": False},
}


class Variant(NamedTuple):
    layout: str
    settings: str = "default"
    rewritten: Calculation | None = None


# Those that were far from the fastest are left out, such as flox on the files' chunks
# for a climatology, and numbagg's quantile and rolling mean.
VARIANTS: dict[Calculation, list[Variant]] = {
    climatology: [Variant("bands"), Variant("loaded"), Variant("loaded", "plain")],
    anomalies: [Variant("bands"), Variant("loaded"), Variant("loaded", "plain")],
    resample: [Variant("files"), Variant("files", "plain"), Variant("years")],
    rolling: [Variant(x, "bottleneck") for x in ("years", "bands", "loaded")],
    quantile: [Variant("bands"), Variant("bands", rewritten=quantile_by_expert)],
    trend: [Variant("loaded"), Variant("files", rewritten=trend_by_expert)],
}


def rows(options: Options) -> Iterator[Row]:
    wanted = [x for x in VARIANTS if options.wants(x.__name__)]
    if wanted:
        with tempfile.TemporaryDirectory() as folder:
            nbytes = write(Path(folder), max(4, round(ROWS * options.scale**0.5)))
            budget = max(nbytes // 5, LEAST_BUDGET)
            for calculation in wanted:
                measured = _measure(calculation, f"{folder}/*.nc", budget, options)
                yield {"name": calculation.__name__, **measured}


def summary(rows: list[Row]) -> Row:
    return comparison.means(rows)


def write(folder: Path, rows: int) -> int:
    """Write daily temperatures, each file with its own packing.

    Returns the bytes of the decoded values.
    """
    random = np.random.default_rng(0)
    lat = (np.arange(rows) + 0.5) * 180 / rows - 90
    lon = np.arange(2 * rows) * 180 / rows
    land = np.outer(np.cos(np.deg2rad(lat)), np.sin(np.deg2rad(2 * lon))) > 0.3
    climate = (12_000 * np.cos(np.deg2rad(lat))[:, None] - 6000).astype("int16")
    nbytes = 0
    for number, month in enumerate(MONTHS):
        days = np.arange(month, month + 1, dtype="datetime64[D]")
        packed = random.integers(-1000, 1000, (len(days), *land.shape), "int16")
        packed += climate
        packed[:, land] = -32768
        attributes = {
            "units": "K",
            "scale_factor": np.float32(0.002),
            "add_offset": np.float32(
                285 + 3 * np.sin(np.pi * number / 6) + number / 99
            ),
            "_FillValue": np.int16(-32768),
        }
        coordinates = {"time": days.astype("datetime64[ns]"), "lat": lat, "lon": lon}
        field = xr.DataArray(packed, coordinates, name="t", attrs=attributes)
        field.to_netcdf(folder / f"t-{month}.nc")
        nbytes += 4 * packed.size
    return nbytes


def _measure(
    calculation: Calculation, pattern: str, budget: int, options: Options
) -> Row:
    def run() -> xr.DataArray:
        return cx.compute(calculation(cx.open(pattern)), memory=budget, progress=False)

    peers = [
        Side("xarray", on_one_blas_thread(partial(_peer, calculation, pattern, x)))
        for x in VARIANTS[calculation]
    ]
    # numbagg compiles in a variant's first run, which must not get it dropped.
    for variant in VARIANTS[calculation]:
        _peer(calculation, pattern.replace("*", "t-2001-0[12]"), variant)
    check = _Agreement()
    timings = race([*chosen(peers, options), ours(run, options)], check, options.rounds)
    mine, theirs = timings["contractile"], timings["xarray"]
    return {
        "ratio": mine.seconds / theirs.seconds,
        **comparison.seconds(timings),
        "budget MB": round(budget / 1e6),
        "peak MB": max(0, round(mine.peak_mb - check.nbytes / 1e6)),
        "xarray peak MB": max(0, round(theirs.peak_mb - check.nbytes / 1e6)),
    }


def _peer(calculation: Calculation, pattern: str, variant: Variant) -> xr.DataArray:
    # This is the fastest way to open files: it neither orders nor compares them.
    trusting: Any = {"data_vars": "minimal", "coords": "minimal", "compat": "override"}
    with (
        xr.set_options(**SETTINGS[variant.settings]),
        warnings.catch_warnings(action="ignore"),
        xr.open_mfdataset(
            pattern, combine="nested", concat_dim="time", join="override", **trusting
        ) as files,
    ):
        t = LAYOUTS[variant.layout](files.t)
        return (variant.rewritten or calculation)(t).compute()


class _Agreement:
    """Holds each result to the first: its labels, and its values at random entries."""

    nbytes = 0

    def __call__(self, result: xr.DataArray) -> None:
        places = np.random.default_rng(0).integers(result.size, size=SAMPLES)
        values = result.values[np.unravel_index(np.sort(places), result.shape)]
        if not self.nbytes:
            self._values, self._dims = values, result.dims
            self._labels = result.coords.to_dataset()
        self.nbytes = result.nbytes
        assert result.dims == self._dims, f"dimensions {result.dims}"
        xr.testing.assert_equal(result.coords.to_dataset(), self._labels)
        # Anomalies keep the rounding of temperatures, which are 100 times as large.
        allowed = 2e-4 * np.nanmax(np.abs(self._values))
        np.testing.assert_allclose(values, self._values, rtol=0, atol=allowed)

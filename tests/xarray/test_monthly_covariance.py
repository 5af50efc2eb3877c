"""The example of packed monthly files, on data three times its budget."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

from cluster_examples.make_months import write_months

ROOT = Path(__file__).resolve().parents[2]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

MEASURED = """
import json, sys, warnings
from pathlib import Path
import dask, xarray as xr
import contractile.xarray as cx
from cluster_examples.monthly_covariance import covariance
from tests.measured import reset_peak, status

def anomalies(folder):
    sst = xr.open_mfdataset(sorted(folder.glob("sst-*.nc"))).sst
    return ((sst - sst.mean("time")) ** 2).mean(["lat", "lon"])

tiny, folder, budget, peaks = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), {}
dask.config.set(num_workers=2)
warnings.simplefilter("error", RuntimeWarning)
for job in covariance, anomalies:
    cx.store(job(tiny), tiny / f"{job.__name__}.zarr")
    result = job(folder)
    before = reset_peak()
    cx.store(result, folder / f"{job.__name__}.nc", memory=budget)
    peaks[job.__name__] = status("VmHWM") - before
print(json.dumps(peaks))
"""


def run(*arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_covariance(folder):
    """At a few times, by NumPy in double precision."""
    found = xr.load_dataarray(folder / "covariance.nc")
    days = np.arange("2020-01-01", "2022-01-01", dtype="datetime64[D]")
    np.testing.assert_array_equal(found.time, days)
    np.testing.assert_array_equal(found.other_time, days)
    assert (found.name, found.attrs) == ("covariance", {"units": "K2"})
    rows = []
    for month in ("02", "11"):
        paths = sorted(folder.glob(f"sst-*-{month}.nc"))
        sst = xr.concat(map(xr.load_dataarray, paths), "time").astype("f8")
        rows.append((sst - sst.mean("time"))[::20])
    x = xr.concat(rows, "time")
    assert 0 < np.isnan(x).mean() < 0.5
    area = np.cos(np.deg2rad(x.lat.values))[:, None] * np.ones(x.lon.size)
    values = np.nan_to_num(x.values)
    expected = np.einsum("ayx,byx,yx", values, values, area / area.sum())
    times = x.time.values
    np.testing.assert_allclose(found.loc[times, times], expected, rtol=0, atol=1e-4)


@pytest.fixture
def tiny(tmp_path_factory):
    write_months(folder := tmp_path_factory.mktemp("tiny"), 6, compressed=True)
    return folder


def test_it_stays_inside_a_third_of_its_data(tiny, tmp_path):
    write_months(tmp_path, 180)
    budget = sum(path.stat().st_size for path in tmp_path.iterdir()) // 3
    peaks = json.loads(run("-c", MEASURED, tiny, tmp_path, budget))
    assert max(peaks.values()) <= budget, peaks
    assert_covariance(tmp_path)


@pytest.mark.slow
def test_it_runs_on_two_workers(tiny):
    plan = run("cluster_examples/monthly_covariance.py", tiny, "--workers=2")
    assert "2 workers" in plan
    assert_covariance(tiny)

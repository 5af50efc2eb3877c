"""xarray's calls keep the budget and their plans, on data four times the budget."""

import dask
import numpy as np
import pytest
import xarray as xr
from budgeted import Usage
from forcing import stages_of
from xarray_calls import (
    NAMES,
    accelerators,
    assert_planned,
    assert_same,
    data_of,
    in_memory,
    labelled,
    with_and_without_accelerators,
)

import contractile as ct

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

BUDGET, SHAPE = 32_000_000, (488, 256, 129)
COLUMNS = {"lon": slice(0, None, 62)}
"""No call mixes longitudes, so xarray's answer for a few of them is the reference."""

# Each call comes with the most passes over the data that it may take.
BY_ACCELERATORS = {
    'a.groupby("time.dayofyear").mean()': 1,
    'a.groupby_bins(a[:, 0, 0].rename("index"), [0, 0.25, 0.5, 1]).sum()': 1,
    "a.rolling(time=31, center=True).mean()": 1.5,
}
OTHERS = {
    'a.groupby("time.month") - a.groupby("time.month").mean()': 2,
    'a.resample(time="MS").max()': 1,
    'a.groupby(["time.month", "phase"]).sum()': 1,
    'a.groupby("time.month").median()': 1,
    "a.coarsen(time=8).mean()": 1,
    'a.quantile([0.05, 0.95], "time")': 1,
    'a.median("time")': 1,
    'a.cumsum("time")': 1,
    "a.shift(time=3)": 1,
    'a.diff("time")': 2,
    'a.polyfit("time", 2)': 1,
    "a.interp(lat=[-31.5, 0.5, 7])": 1,
    'a.weighted(np.cos(np.deg2rad(a.lat))).mean("lat")': 1,
    'xr.apply_ufunc(np.ptp, a, input_core_dims=[["time"]], kwargs={"axis": -1},'
    ' dask="parallelized")': 1,
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    values = np.random.default_rng(0).random(SHAPE)
    values[values < 0.01] = values[:, 5, 62] = np.nan
    assert values.nbytes >= 4 * BUDGET
    np.save(path := tmp_path_factory.mktemp("field") / "t.npy", values)
    return path


def computed(result, passes):
    """Compute a result into arrays that exist, and hold the job to budget and plan."""
    assert_planned(result)
    (lazy,) = data_of(result)
    out, usage = np.empty(lazy.shape, lazy.dtype), Usage(BUDGET)
    with dask.config.set({"num_workers": 2, "contractile.compiled": False}):
        ct.explain(lazy, memory=BUDGET)  # Planning is slow while it is traced.
    with usage.measuring():
        ct.compute(lazy, out=out)
    usage.check()
    assert usage.bytes_read <= 1.1 * passes * 8 * np.prod(SHAPE), usage.plans
    is_dataset = isinstance(result, xr.Dataset)
    return result.copy(data=dict.fromkeys(result, out) if is_dataset else out)


def check(text, path, passes, accelerated):
    with in_memory(accelerated):
        some = labelled(np.load(path, mmap_mode="r")).isel(COLUMNS)
        expected = eval(text, NAMES | {"a": some.copy(data=np.array(some))})
    with accelerators(accelerated):
        result = eval(text, NAMES | {"a": labelled(ct.open(path))})
    result = computed(result, passes).isel(COLUMNS)
    # xarray puts groups of lazy labels last.
    assert_same(result.transpose(*expected.dims), expected, rtol=1e-9)


@with_and_without_accelerators
@pytest.mark.parametrize("text", BY_ACCELERATORS)
def test_calls_that_accelerators_take(text, accelerated, path):
    check(text, path, BY_ACCELERATORS[text], accelerated)


@pytest.mark.parametrize("text", OTHERS)
def test_other_calls(text, path):
    # numbagg would take seconds to compile for the coarsened coordinates.
    check(text, path, OTHERS[text], accelerated="coarsen" not in text)


@with_and_without_accelerators
@pytest.mark.parametrize(("step", "groups"), [("D", 366), ("6h", 1464)])
def test_a_climatology_is_one_stage(accelerated, step, groups, path):
    a = labelled(ct.open(path).reshape(-1, 32, 129), step)
    a = a.assign_coords(slot=a.time.dt.dayofyear * 24 + a.time.dt.hour)
    with accelerators(accelerated):
        mean = a.groupby("slot").mean()
    assert mean.sizes["slot"] == groups
    assert len(stages_of(mean.data, memory=BUDGET)) == 1
    assert ct.explain(mean.data, memory=BUDGET).peak_memory <= BUDGET

"""xarray's own calls on our arrays stay planned, and give what they give in memory."""

import warnings

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from xarray_calls import (
    NAMES,
    accelerators,
    assert_planned,
    assert_same,
    in_memory,
    labelled,
    with_and_without_accelerators,
)

import contractile as ct

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

GROUPS = """
a.groupby("time.month").mean()
a.groupby("phase").mean(skipna=False, keep_attrs=False)
a.groupby("phase").sum()
a.groupby("phase").sum(min_count=7)
a.groupby("phase").count()
a.groupby("phase").std(ddof=1)
a.groupby("phase").var(skipna=False)
a.groupby("phase").min()
a.groupby("phase").max(skipna=False)
a.groupby("phase").prod()
a.groupby("phase").median()
a.groupby("phase").quantile(0.9)
a.groupby("phase").quantile([0.1, 0.5], skipna=False)
a.groupby("phase").quantile([0.1, 0.5], method="nearest")
a.groupby("phase").first()
a.groupby("phase").last()
a.groupby("phase").last(skipna=False)
a.groupby("phase").cumsum()
a.groupby("phase").reduce(partial(np.max))
(a > 1).groupby("phase").any()
(a > -1).groupby("phase").all()
(a > 0).groupby("phase").sum()
(a > 0).groupby("phase").mean()
n.groupby("phase").max()
n.groupby("phase").sum()
n.groupby("phase").std(ddof=1)
a.groupby("phase").mean(...)
a.groupby("phase").max(["time", "lon"])
a.groupby("phase").std(["lat", "time"], ddof=1)
a.groupby("phase").median(...)
a.groupby("phase").mean("lat")
a.transpose("lat", "time", "lon").groupby("time.season").mean()
a.groupby("basin").mean()
a.groupby(["phase", "time.month"]).mean()
a.groupby(["phase", "basin"]).sum()
a.groupby(time=TimeResampler("MS"), phase=UniqueGrouper()).max()
a.groupby(a.phase.where(a.phase > 0)).mean()
a.groupby_bins("lat", [-90, -80, 0, 40]).mean()
a.groupby_bins("lat", [-90, -80, 0, 40]).sum()
n.groupby_bins("lat", [-90, -80, 0, 40]).count()
n.groupby_bins("lat", [-90, -80, 0, 40]).min()
a.drop_vars("basin").groupby("lat").mean(...)
a.assign_coords(lon=[0, 1, 0, 1]).groupby("lon").sum()
a.resample(time="MS").mean()
a.resample(time="7D").max()
a.resample(time="7D").median()
a.resample(time="7D").quantile([0.2, 0.7])
a.resample(time="7D").first()
a[::9].resample(time="5D").sum()
a[::9].resample(time="5D").ffill()
a[::9].resample(time="5D").interpolate()
a.convert_calendar("noleap").resample(time="MS").mean()
d.groupby("phase").mean()
d.drop_vars("label").groupby("phase").std()
d.groupby("phase").count()
d.drop_vars("label").groupby("phase").quantile([0.3, 0.6])
d.resample(time="MS").max()
a.groupby("phase") - a.groupby("phase").mean()
a.groupby("phase") / a.groupby("phase").std().compute()
a.groupby("basin") - a.groupby("basin").mean()
d[["t", "n"]].groupby("time.month") - d[["t", "n"]].groupby("time.month").mean()
"""

# xarray takes these only with flox, whose answer on Dask's arrays is the reference.
LAZY_LABELS = """
a.groupby(n=UniqueGrouper(labels=[2, 0, 7])).mean()
a.groupby(n=UniqueGrouper(labels=[2, 0, 7])).count()
a.groupby(n=BinGrouper(bins=[-9, -8, 0, 1, 3])).sum()
a.groupby(n=BinGrouper(bins=[-9, -8, 0, 1, 3])).std(ddof=1)
a.groupby(first=UniqueGrouper(labels=[0, 1, 2, 9])).max()
a.groupby(first=UniqueGrouper(labels=[0, 1, 2]), phase=UniqueGrouper()).mean()
"""

OTHERS = """
a.rolling(time=5).mean()
a.rolling(time=4, center=True).sum()
a.rolling(time=5, center=True, min_periods=2).mean()
a.rolling(time=5, min_periods=1).max()
a.rolling(time=3).min(keep_attrs=False)
a.rolling(time=5, min_periods=3).std(ddof=1)
a.rolling(time=4).var()
a.rolling(time=4).median()
a.rolling(time=4, min_periods=2).median()
a.rolling(time=4, min_periods=1).count()
a.rolling(time=3, lon=2, center={"time": True}).mean()
a.rolling(time=60).mean()
a.rolling(time=3).construct("window", stride=2)
n.rolling(time=3).mean()
n.rolling(time=3).max()
d.drop_vars("label").rolling(time=3).mean()
a.coarsen(time=7, boundary="trim").mean()
a.coarsen(time=7, lon=2, boundary="pad").max()
a.quantile(0.95, "time")
a.quantile([0.1, 0.9], ["lat", "lon"], skipna=False)
a.median("time")
a.cumsum("time")
n.cumsum("lon")
a.shift(time=2)
n.shift(lon=-1, fill_value=0)
a.diff("time")
a.roll(lon=1)
a.differentiate("lat")
a.integrate("lat")
a.idxmax("lon")
a.polyfit("time", 1)
a.polyfit("time", 2, full=True)
a.where(a > 1.2).polyfit("lon", 2, full=True)
a.fillna(0).polyfit("time", 2, skipna=False, cov=True)
a.polyfit("time", 1, w=np.linspace(1, 2, a.time.size))
n.polyfit("lat", 1)
a - xr.polyval(a.time, a.polyfit("time", 1).polyfit_coefficients)
a.interp(lat=[-70, -60, -10.5, 0, 60])
a.interp(lat=12.5, lon=[10, 100])
a.interp(lat=[-70, 1], kwargs={"fill_value": "extrapolate"})
n.interp(lon=[-1, 44, 45, 46], method="nearest")
a.interp(time=a.time[:5].values + np.timedelta64(6, "h"))
a.fillna(0).astype(float).interp(time=a.time[:5].values + 10**13, method="cubic")
a.astype(float).interp(lat=xr.DataArray([1, 2], dims="p"), lon=xr.DataArray([5, 9], dims="p"))
a.interpolate_na("time")
a.weighted(np.cos(np.deg2rad(a.lat))).mean(["lat", "lon"])
a.weighted(np.cos(np.deg2rad(a.lat))).std("lat")
a.weighted(n[0] + 3).mean(["lat", "lon"])
a.isel(lat=xr.DataArray([0, 2], dims="p"), lon=xr.DataArray([3, 1], dims="p"))
a.stack(cell=["lat", "lon"]).unstack()
xr.corr(a, n, "time")
xr.apply_ufunc(np.hypot, a, a.lon, dask="parallelized")
xr.apply_ufunc(np.sort, a, input_core_dims=[["time"]], output_core_dims=[["time"]], dask="parallelized", output_dtypes=[a.dtype])
xr.apply_ufunc(np.ptp, n, input_core_dims=[["time"]], vectorize=True, dask="parallelized")
xr.apply_ufunc(np.modf, a, output_core_dims=[[], []], dask="parallelized")[1]
xr.apply_ufunc(lambda x: x[..., :2], a, input_core_dims=[["lon"]], output_core_dims=[["lon"]], exclude_dims={"lon"}, dask="parallelized", dask_gufunc_kwargs={"output_sizes": {"lon": 2}})
"""  # noqa: E501


def operands(wrap):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((50, 3, 4), "float32")
    values[rng.random(values.shape) < 0.1] = values[:, 1, 2] = np.nan
    a = labelled(wrap(values))
    n = a.copy(data=wrap(rng.integers(-2, 4, a.shape, "int16"))).rename("n")
    d = xr.Dataset(
        {
            "t": a,
            "n": n.transpose("lat", "time", "lon"),
            "depth": (("lat", "lon"), rng.random((3, 4))),
            "index": ("time", rng.random(50)),
            "label": ("lon", list("abcd")),
        },
        attrs={"title": "made up"},
    )
    return NAMES | {"a": a, "n": n, "d": d}


def check(text, accelerated):
    with in_memory(accelerated):
        expected = eval(text, operands(np.asarray))
    with accelerators(accelerated):
        result = eval(text, operands(ct.asarray))
    assert_planned(result)
    assert_same(result.compute(), expected, rtol=1e-5)


@with_and_without_accelerators
@pytest.mark.parametrize("text", GROUPS.strip().splitlines())
def test_groups(text, accelerated):
    check(text, accelerated)


@with_and_without_accelerators
@pytest.mark.parametrize("text", LAZY_LABELS.strip().splitlines())
def test_groups_by_lazy_labels(text, accelerated):
    def with_labels(wrap):
        names = operands(wrap)
        a, n = names["a"], names["n"].variable
        return names | {"a": a.assign_coords(n=n, first=n[:, 0, 0])}

    with in_memory(True):
        expected = eval(text, with_labels(da.from_array)).compute(scheduler="sync")
    with accelerators(accelerated):
        result = eval(text, with_labels(ct.asarray))
    assert_planned(result)
    assert_same(result.compute(), expected, rtol=1e-5)


@pytest.mark.parametrize("text", OTHERS.strip().splitlines())
def test_other_calls(text):
    # Of these, only rolling windows take another way without the accelerators.
    for accelerated in (True, False) if "rolling" in text else (True,):
        with warnings.catch_warnings(
            action="ignore", category=np.exceptions.RankWarning
        ):
            check(text, accelerated)


@pytest.mark.parametrize("text", ['a.ffill("time")', 'a.bfill("lon", limit=1)'])
def test_filling(text):
    with xr.set_options(use_numbagg=False, use_bottleneck=True):
        expected = eval(text, operands(np.asarray))
    assert_planned(result := eval(text, operands(ct.asarray)))
    assert_same(result.compute(), expected, rtol=0)

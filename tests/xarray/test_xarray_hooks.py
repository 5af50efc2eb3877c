"""What the wrappers of xarray and flox assume, and what they leave alone."""

import importlib
import inspect
import subprocess
import sys
from operator import attrgetter

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from xarray_calls import accelerators, labelled, with_and_without_accelerators

import contractile as ct
from contractile.dask_interop.layers import LazyLayer
from contractile.xarray.hooks import groupby
from contractile.xarray.hooks.installing import HOOKS
from contractile.xarray.hooks.least_squares import fit_skipping_nan

VALUES = np.random.default_rng(0).random((20, 3, 4))


@pytest.mark.parametrize("hook", HOOKS, ids=attrgetter("name"))
def test_each_function_is_wrapped_and_has_the_parameters_of_its_handler(hook):
    wrapper = attrgetter(hook.name)(importlib.import_module(hook.module))
    assert wrapper.__code__.co_filename.endswith("installing.py")
    theirs = inspect.signature(wrapper.__wrapped__).parameters
    ours = inspect.signature(hook.handler).parameters.values()
    keywords = {x.name for x in ours if x.kind is x.KEYWORD_ONLY}
    takes_any = any(x.kind is x.VAR_KEYWORD for x in theirs.values())
    assert keywords <= theirs.keys() or takes_any


@with_and_without_accelerators
def test_plain_dask_arrays_stay_dasks(accelerated):
    a = labelled(da.from_array(VALUES, (10, 3, 4)))
    points = xr.DataArray([0, 1], dims="point")
    with accelerators(accelerated):
        results = [
            a.groupby("phase") - a.groupby("phase").mean(),
            a.groupby("phase").cumsum(),
            a.rolling(time=3).mean(),
            a.polyfit("time", 1).polyfit_coefficients,
            a.interp(lat=[1.0]),
            a.weighted(a[0]).mean("lat"),
            a.isel(lat=points, lon=points),
            xr.apply_ufunc(np.exp, a, dask="parallelized"),
        ]
    for x in results:
        assert not isinstance(x.data, ct.Array)
        assert not any(isinstance(y, LazyLayer) for y in x.data.dask.layers.values())
    with pytest.raises(ValueError, match="multiple chunks"):
        xr.apply_ufunc(np.sum, a, input_core_dims=[["time"]], dask="parallelized")


def test_xarray_may_be_imported_after_an_array_is_made():
    code = """if True:
        import sys, importlib.util
        sys.modules["numbagg"] = sys.modules["bottleneck"] = None  # They load slowly.
        import contractile as ct
        x = ct.asarray([1.0, 2.0, 4.0])
        assert importlib.util.find_spec("xarray") and "xarray" not in sys.modules
        import flox.xarray  # It is half imported when xarray is.
        import xarray as xr
        from nodes import opaque
        assert type(xr.__loader__).__name__ == "SourceFileLoader"
        mean = xr.DataArray(x, {"g": ("i", [0, 1, 0])}, "i").groupby("g").mean()
        assert not opaque(mean.data) and mean.values.tolist() == [2.5, 2]
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_compute_takes_the_budget_unless_dask_is_asked_for(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((1000, 1000)))
    total = xr.DataArray(ct.open(tmp_path / "x.npy")).sum()
    tiny = dask.config.set({"contractile.memory": "1kB"})
    with tiny, pytest.raises(ValueError, match="too small"):
        total.compute()
    assert total.compute(scheduler="sync") == total.compute() == 1e6


def test_lazy_weights_with_nan_are_refused_when_the_job_runs():
    a = labelled(ct.asarray(VALUES))
    mean = a.weighted(a[0].where(a.lat > 0)).mean("lat")
    with pytest.raises(ValueError, match="cannot contain missing values"):
        mean.compute()


def test_a_fit_of_a_few_close_values_is_as_accurate_as_numpys():
    x = np.linspace(0, 1, 3000)
    design, series = np.vander(x, 4), np.full((2, 3000), np.nan)
    series[0, 100:112], series[1, :2] = np.cos(300 * x[100:112]), (1, 2)
    basis, singular, _ = np.linalg.svd(design, full_matrices=False)
    factors = design, np.linalg.pinv(design), basis, singular
    found = fit_skipping_nan(series, *factors, 1e-13, False)
    for row, coefficients in zip(series, found, strict=True):
        kept = ~np.isnan(row)
        expected = np.linalg.lstsq(design[kept], row[kept], 1e-13)[0]
        np.testing.assert_allclose(coefficients, expected, rtol=1e-9)


@pytest.mark.parametrize("wrap", [np.asarray, ct.asarray])
def test_a_release_without_a_private_name_runs_its_own_code(wrap, monkeypatch):
    def in_another_release(groups):
        return groups._renamed_since

    monkeypatch.setattr(groupby, "_involves_ours", in_another_release)
    with accelerators(False):
        means = labelled(wrap(VALUES)).groupby("phase").mean()
        monkeypatch.undo()
        expected = labelled(VALUES).groupby("phase").mean()
    xr.testing.assert_allclose(means.compute(), expected)


@pytest.mark.parametrize("how", ["any", "all"])
def test_an_empty_bin_of_flags_is_nan(how):
    days = np.array([0, 1, 4, 5], "M8[D]").astype("M8[ns]")
    flags = xr.DataArray(ct.asarray([True, False, True, True]), {"time": days})
    found = getattr(flags.resample(time="2D"), how)()
    assert isinstance(found.data, ct.Array)
    np.testing.assert_array_equal(found.values, [how == "any", np.nan, 1])

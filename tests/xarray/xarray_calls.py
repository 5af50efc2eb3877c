"""What the tests of xarray's calls share: the data, and the reference in memory."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import flox.core
import numpy as np
import pytest
import xarray as xr
from nodes import opaque
from xarray.groupers import BinGrouper, TimeResampler, UniqueGrouper

import contractile as ct

NAMES = {"np": np, "xr": xr, "partial": partial} | {
    x.__name__: x for x in (BinGrouper, TimeResampler, UniqueGrouper)
}

with_and_without_accelerators = pytest.mark.parametrize(
    "accelerated", [True, False], ids=["accelerated", "plain"]
)


def accelerators(on):
    """Turn flox, bottleneck and numbagg on or off, as if they were installed or not."""
    return xr.set_options(use_flox=on, use_bottleneck=on, use_numbagg=on)


@contextmanager
def in_memory(flox_on):
    """Let xarray work without numbagg, which takes seconds to compile."""
    with (
        xr.set_options(use_flox=flox_on, use_bottleneck=False, use_numbagg=False),
        mock.patch.object(flox.core, "HAS_NUMBAGG", False),
    ):
        yield


def labelled(values, step="D"):
    """Label an array of time, latitude and longitude."""
    days, rows, columns = values.shape
    coordinates = {
        "time": xr.date_range("2020-01-01", periods=days, freq=step),
        "lat": ("lat", np.linspace(-60, 60, rows), {"units": "degrees_north"}),
        "lon": np.arange(columns) * 360 / columns,
        "phase": ("time", np.arange(days) ** 2 % 5),
        "basin": (("lat", "lon"), np.arange(rows * columns).reshape(rows, -1) % 3),
        "height": 2.0,
    }
    return xr.DataArray(
        values, coordinates, ("time", "lat", "lon"), "t", {"units": "K"}
    )


def data_of(obj):
    variables = obj.data_vars.values() if isinstance(obj, xr.Dataset) else [obj]
    return [x.data for x in variables]


def assert_planned(obj):
    lazy = [x for x in data_of(obj) if not isinstance(x, np.ndarray)]
    assert lazy and all(isinstance(x, ct.Array) and not opaque(x) for x in lazy)


def assert_same(result, expected, rtol):
    """Compare floats to within ``rtol`` of the largest, and all else exactly."""
    if isinstance(expected, xr.DataArray):
        assert result.name == expected.name
        result, expected = (x.to_dataset(name="values") for x in (result, expected))
    assert list(result.data_vars) == list(expected.data_vars)
    for name, theirs in expected.data_vars.items():
        ours = result[name]
        assert (ours.dims, ours.dtype) == (theirs.dims, theirs.dtype)
        if theirs.dtype.kind in "fc":
            scale = np.abs(theirs.values[np.isfinite(theirs.values)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=rtol * scale)
            result = result.assign({name: ours.variable.copy(data=theirs.values)})
    xr.testing.assert_identical(result, expected)

"""Files after the first are read without xarray, and must give what xarray would."""

from unittest import mock

import numpy as np
import pytest
import xarray as xr

import contractile.xarray as cx
from contractile.xarray.skimming import Skimmer


def month(n, calendar="standard"):
    days = xr.date_range(f"2001-0{n}", periods=n + 1, calendar=calendar)
    coordinates = {
        "time": days,
        "x": ("x", [0.0, 1.5], {"units": "m"}),
        "area": ("x", [3, 4]),
        "run": n // 2,
    }
    values = np.full((n + 1, 2), float(n))
    return xr.DataArray(values, coordinates, ("time", "x"), "t", {"month": n})


def opened(paths):
    """Return the array or the error's text, and how many files xarray read."""
    with mock.patch.object(xr, "open_dataset", wraps=xr.open_dataset) as reading:
        try:
            return cx.open(paths).compute(), reading.call_count
        except ValueError as error:
            return str(error), reading.call_count


def assert_as_without_skimming(paths):
    found, count = opened(paths)
    with mock.patch.object(Skimmer, "read", return_value=None):
        expected, _ = opened(paths)
    if isinstance(expected, str):
        assert found == expected
    else:
        xr.testing.assert_identical(found, expected)
        assert found.time.encoding["units"] == expected.time.encoding["units"]
    return count


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_xarray_reads_only_the_first_listed_and_the_first_in_order(
    tmp_path, engine, calendar
):
    paths = [tmp_path / f"{n}.nc" for n in (2, 3, 1)]
    for path in paths:
        month(int(path.stem), calendar).to_netcdf(path, engine=engine)
    assert assert_as_without_skimming(paths) == 2


def packed(a):
    a.x.encoding = {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -1}
    return a


@pytest.mark.parametrize(
    "change",
    [
        packed,
        lambda a: a.assign_coords(x=("x", [0.0, 2.5], {"units": "m"})),
        lambda a: a.assign_coords(area=("x", [3, 5])),
        lambda a: a.assign_coords(time=a.time.where(a.time > a.time[0])),
        lambda a: a.assign_coords(run="b"),
        lambda a: a.assign_coords(level=1),
        lambda a: a.drop_vars("area"),
        lambda a: a.reset_coords("area"),
        lambda a: a.convert_calendar("noleap"),
        lambda a: a.rename("u"),
        lambda a: a.astype(bool),
        lambda a: a[:, :1],
        lambda a: a.T,
    ],
)
def test_a_file_that_differs_otherwise(tmp_path, change):
    month(2).to_netcdf(tmp_path / "2.nc")
    change(month(3)).to_netcdf(tmp_path / "3.nc")
    assert_as_without_skimming(f"{tmp_path}/*.nc")

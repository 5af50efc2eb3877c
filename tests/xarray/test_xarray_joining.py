"""Files are joined only if their labels agree, and the result can be written again."""

import numpy as np
import pytest
import xarray as xr

import contractile as ct
import contractile.xarray as cx

pytestmark = pytest.mark.filterwarnings(
    "ignore:Consolidated metadata", "ignore:The data type"
)

WRITERS = {
    "netcdf3": lambda x, n: x.to_netcdf(f"{n}.nc", engine="scipy"),
    "netcdf4": lambda x, n: x.to_netcdf(f"{n}.nc"),
    "zarr2": lambda x, n: x.to_zarr(f"{n}.zarr", zarr_format=2),
    "zarr3": lambda x, n: x.to_zarr(f"{n}.zarr"),
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def months(tmp_path_factory):
    folder = tmp_path_factory.mktemp("months")
    days = xr.date_range("2021-02-01", "2021-05-31")
    values = np.random.default_rng(0).normal(size=(len(days), 3))
    whole = xr.DataArray(values, {"time": days, "lat": [0.0, 1, 2]}, name="t")
    for month, part in whole.groupby("time.month"):
        part.to_netcdf(folder / f"{month}.nc")
    return str(folder / "*.nc"), whole


@pytest.mark.parametrize(
    "text",
    [
        "t - t.mean('time')",
        "t.sel(time=slice('2021-02-20', None))",
        "t[::-1] * t.lat",
        "t.groupby('time.month') - t.groupby('time.month').mean()",
        "t.resample(time='7D').mean()",
        "t.diff('time')",
        "xr.concat([t[50:], t[:7]], 'time')",
        "t.weighted(t.lat).mean('lat')",
    ],
)
def test_xarray_writes_results_of_months_of_any_length(months, text):
    pattern, whole = months
    result = eval(text, {"xr": xr, "t": cx.open(pattern)}).rename("t")
    result.to_zarr("a.zarr")
    result.to_netcdf("a.nc")
    for path in ("a.zarr", "a.nc"):
        expected = eval(text, {"xr": xr, "t": whole})
        xr.testing.assert_allclose(xr.load_dataarray(path), expected)


def test_chunks_that_the_user_asks_for_stand(months):
    chunks = (28, 31, 30, 31)
    assert (cx.open(months[0]).chunk(time=chunks) + 1).chunks[0] == chunks


def write_parts(kind, *changes):
    for n, change in enumerate(changes):
        part = xr.DataArray(np.ones((1, 2)), {"time": [n], "x": [1, 2]}, name="t")
        WRITERS[kind](change(part), n)
    return "*.nc:t" if kind.startswith("netcdf") else "*.zarr/t"


@pytest.mark.parametrize("kind", WRITERS)
def test_files_with_different_units_are_not_joined(kind):
    pattern = write_parts(
        kind,
        lambda x: x,
        lambda x: x.assign_attrs(units="K"),
        lambda x: x.assign_attrs(units="K "),
        lambda x: x.assign_attrs(units="degC"),
    )
    for opener in (ct.open, cx.open):
        with pytest.raises(ValueError, match=r"3\..* fit .*1\..*units are degC, not K"):
            opener([pattern.replace("*", str(n)) for n in range(4)])
    assert ct.open(pattern.replace("*", "[012]")).shape == (3, 2)


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (["Oslo", "Rome"], ["Rome", "Oslo"]),
        ([100000001, 100000002], [100000002, 100000001]),
        ([1.6e9, 1.6e9 + 60], [1.6e9 + 120, 1.6e9 + 180]),
    ],
)
def test_labels_that_differ_a_little_or_are_text(kind, ours, theirs):
    labels = [ours, ours, theirs]
    pattern = write_parts(kind, *(lambda a, x=x: a.assign_coords(x=x) for x in labels))
    with pytest.raises(ValueError, match=r"2\..* does not fit .* its x is .* index 0"):
        ct.open(pattern)
    assert ct.open(pattern.replace("*", "[01]")).shape == (2, 2)


def test_a_joined_coordinate_has_one_unit():
    for name, depth, units in [("a", 500, "m"), ("b", 2, "km")]:
        depths = {"z": ("z", [depth], {"units": units})}
        xr.DataArray([1.0], depths, name="t").to_netcdf(f"{name}.nc")
    with pytest.raises(ValueError, match="the units of its z are m, not km"):
        cx.open("*.nc")


def test_numbers_are_not_made_booleans_by_the_first_file():
    write_parts("netcdf4", lambda x: x > 0, lambda x: 5 * x)
    np.testing.assert_array_equal(cx.open("*.nc"), [[1, 1], [5, 5]])


def test_joined_times_do_not_keep_the_short_type_of_the_first_file():
    times = np.array(["2000-01-01T00:00:01", "2010-01-01T00:00:01"], "M8[ns]")
    for n, time in enumerate(times):
        encoding = {"dtype": "f4", "units": f"seconds since {str(time)[:10]}"}
        part = xr.DataArray([1.0], {"time": [time]}, name="t")
        part.to_netcdf(f"{n}.nc", encoding={"time": encoding})
    cx.open("?.nc").to_netcdf("all.nc")
    np.testing.assert_array_equal(xr.load_dataarray("all.nc").time, times)

"""Labelled arrays from files and into files, against xarray's own reading."""

import uuid
from pathlib import Path

import fsspec
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from nodes import opaque, origins

import contractile as ct
import contractile.xarray as cx
from contractile.dask_interop.functions import FunctionSource

pytestmark = pytest.mark.filterwarnings(
    "ignore:Consolidated metadata",
    "ignore:The data type",
    "ignore:The specified chunks",
)


def field(calendar="standard"):
    random = np.random.default_rng(0)
    values = random.normal(280, 5, (12, 5, 7))
    values[:, 1, 2:4] = np.nan
    time = xr.date_range("2000-01-01", periods=12, freq="7D", calendar=calendar)
    lat = ("lat", np.linspace(60, -60, 5), {"units": "degrees_north"})
    coordinates = {"time": time, "lat": lat, "lon": list("abcdefg"), "height": 2.0}
    array = xr.DataArray(
        values, coordinates, ("time", "lat", "lon"), "t", {"units": "K"}
    )
    return array.assign_coords(area=(("lat", "lon"), random.random((5, 7))))


def write(array, path, offset=280.0, **options):
    packing = {
        "dtype": "i2",
        "scale_factor": 0.01,
        "add_offset": offset,
        "_FillValue": -1,
    }
    method = array.to_zarr if str(path).endswith(".zarr") else array.to_netcdf
    method(path, encoding={"t": packing}, **options)


def write_parts(folder, array):
    """Their names are not in the order of their times."""
    for name, start, stop in [("b", 0, 5), ("c", 5, 6), ("a", 6, 12)]:
        write(array[start:stop], folder / f"{name}.nc", 280.0 + start)
    return xr.concat([xr.load_dataarray(folder / f"{x}.nc") for x in "bca"], "time")


@pytest.fixture(scope="module")
def months(tmp_path_factory):
    folder = tmp_path_factory.mktemp("months")
    return str(folder / "*.nc"), write_parts(folder, field())


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_planned(result, expected):
    assert not opaque(result.data)
    assert not any(isinstance(x, FunctionSource) for x in origins(result.data))
    plan = ct.explain(result.data, memory="60MB")
    assert "Note:" not in repr(plan)
    assert "scratch   none" in str(plan)
    found = cx.compute(result, memory="60MB")
    assert type(found.data) is np.ndarray
    assert found.dtype == expected.dtype
    xr.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_files_are_ordered_by_their_times(calendar):
    expected = write_parts(Path(), field(calendar))
    opened = cx.open("*.nc")
    assert isinstance(opened.data, ct.Array)
    xr.testing.assert_identical(cx.compute(opened), expected)
    assert opened.chunks is not None  # Computing has left it lazy.


def test_ways_to_name_a_variable():
    dataset = xr.Dataset(
        {"t": field(), "u": field()[0].drop_vars("time")}, attrs={"a": 1}
    )
    dataset.to_netcdf("a.nc")
    dataset.to_netcdf("b.nc", group="inner")
    dataset.to_zarr("g.zarr")
    for given in [
        ("a.nc", "t"),
        ["a.nc:t"],
        ["b.nc:inner/t"],
        ("b.nc", "inner/t"),
        ("g.zarr", "t"),
        ["g.zarr/t"],
    ]:
        xr.testing.assert_identical(cx.open(*given), dataset.t)
    xr.testing.assert_identical(cx.compute(cx.open("a.nc", ["t", "u"])), dataset)
    with pytest.raises(ValueError, match="a.nc needs variable= .*: t, u"):
        cx.open("a.nc")
    with pytest.raises(ValueError, match="a.nc has no variable v"):
        cx.open("a.nc", "v")
    with pytest.raises(FileNotFoundError, match="none.nc"):
        cx.open("none.nc")
    Path("cut.nc").write_bytes(Path("a.nc").read_bytes()[:999])
    with pytest.raises(ValueError, match="cut.nc is truncated"):
        cx.open("cut.nc", "t")


def test_other_dimensions_to_join():
    array = field()
    for n, part in enumerate([array[:, 3:], array[:, :3]]):  # The latitudes fall.
        part.to_netcdf(f"band{n}.nc")
        array[1 - n].to_netcdf(f"day{n}.nc")
        array.to_netcdf(f"run{n}.nc")
    xr.testing.assert_identical(cx.open("band*.nc"), array)
    xr.testing.assert_identical(cx.open("day*.nc"), array[:2])
    xr.testing.assert_identical(
        cx.open("run*.nc", concat_dim="run"), array.expand_dims(run=2)
    )
    with pytest.raises(ValueError, match="concat_dim="):
        cx.open("run*.nc")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x[4:], "b.nc:t repeats the time 2000-01-29.* of a.nc:t"),
        (lambda x: x[1::2], "b.nc:t overlaps a.nc:t"),
        (lambda x: x[7:, :, ::-1], "b.nc:t does not fit a.nc:t: its coordinate lon"),
        (lambda x: x[7:].T, "does not fit a.nc:t: its dimensions are"),
        (lambda x: x[7:].assign_attrs(units="degC"), "its units are degC, not K"),
        (lambda x: field("noleap")[7:], "b.nc:t .* noleap calendar"),
    ],
)
def test_a_file_that_does_not_fit_is_named(change, words):
    field()[:6:2].to_netcdf("a.nc")
    change(field()).to_netcdf("b.nc")
    with pytest.raises(ValueError, match=words):
        cx.open("*.nc")


ANY_ARRAY = """
(a - a.mean("time")) / a.std("time", ddof=1); a.where(a > 280).fillna(0) * a.area
a.isel(time=slice(3, 9), lon=2); a.max("time") - a.min() + a.sum("lon", skipna=False)
"""
OPENED = """
a.sel(time="2000-02", lon=["c", "a"]); a.stack(cell=("lat", "lon")).mean("cell")
xr.dot(a.fillna(0), a.area); a.weighted(a.area).mean(("lat", "lon"))
a.groupby("time.month") - a.groupby("time.month").mean()
"""


def steps(text):
    return text.strip().replace("\n", "; ").split("; ")


@pytest.mark.parametrize("text", steps(ANY_ARRAY) + steps(OPENED))
def test_work_on_an_opened_array_is_planned(months, text):
    pattern, loaded = months
    assert_planned(
        eval(text, {"xr": xr, "a": cx.open(pattern)}),
        eval(text, {"xr": xr, "a": loaded}),
    )


@pytest.mark.parametrize("text", steps(ANY_ARRAY))
@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf", "zarr"])
def test_tasks_read_what_xarray_has_opened(months, engine, text):
    pattern, loaded = months
    if engine == "zarr":
        write(loaded.drop_encoding(), "g.zarr")
        opened, loaded = (
            xr.open_zarr("g.zarr", chunks={"time": 5}),
            xr.load_dataarray("g.zarr"),
        )
    else:
        opened = xr.open_mfdataset(pattern, engine=engine)
    with opened:
        array = opened.t.assign_coords(area=loaded.area)
        assert_planned(eval(text, {"a": array}), eval(text, {"a": loaded}))


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf", "scipy"])
@pytest.mark.parametrize("decoded", [True, False])
def test_a_variable_without_chunks_is_not_loaded(engine, decoded):
    write(field(), "a.nc", engine=engine)
    with xr.open_dataarray("a.nc", engine=engine, mask_and_scale=decoded) as opened:
        for part in (opened, opened[[3, 0, 4], 2, ::-2], opened.T):
            found, summed = cx.compute(part), cx.dot(part, dim="time", dtype="f8")
            assert not opaque(summed.data)
            assert not opened._in_memory
            xr.testing.assert_identical(found, part.compute())
            xr.testing.assert_allclose(summed, found.sum("time", skipna=False))


def test_the_array_that_xarray_reads_is_not_written_over():
    field().to_zarr("g.zarr")
    x = xr.open_zarr("g.zarr").t.data
    with pytest.raises(ValueError, match="g.zarr/t"):
        ct.store(x[::-1] + 1, zarr.open_array("g.zarr/t", mode="r+"))
    xr.testing.assert_identical(xr.load_dataarray("g.zarr"), field())


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
@pytest.mark.parametrize("target", ["out.zarr", "out.nc"])
def test_xarray_opens_what_is_stored(target, calendar):
    Path("in").mkdir()
    loaded = write_parts(Path("in"), field(calendar))

    def results(t):
        t = t.assign_coords(
            lead=("time", np.arange(12).astype("m8[h]").astype("m8[ns]"))
        )
        dataset = xr.Dataset({"t": t, "mean": t.mean("time"), "warm": t > 280})
        dataset["end"] = t.time.variable.to_base_variable()[::-1]
        return dataset.assign_coords(tag=("other", [1, 2])).assign_attrs(title="x")

    cx.store(results(cx.open("in/*.nc")), target)
    found, expected = xr.load_dataset(target, decode_timedelta=True), results(loaded)
    xr.testing.assert_allclose(found, expected)
    xr.testing.assert_identical(found.drop_vars("mean"), expected.drop_vars("mean"))
    xr.testing.assert_identical(cx.open(target, "t"), found.t)
    assert cx.open(target, "warm").dtype == bool
    with pytest.raises(TypeError, match="end has dtype .* must hold numbers"):
        cx.open(target, "end")
    with pytest.raises(FileExistsError):
        cx.store(loaded, target)


def test_variables_are_added_to_a_group_that_xarray_wrote():
    write(field(), "g.zarr")
    doubled = 2 * cx.open("g.zarr")
    cx.store(doubled, "g.zarr/twice")
    xr.testing.assert_identical(xr.open_zarr("g.zarr").twice, doubled.rename("twice"))


def test_unnamed_stacked_and_scalar_results():
    array = field().rename(None).stack(cell=("lat", "lon"))
    cx.store(array, "a.zarr")
    xr.testing.assert_identical(
        xr.open_zarr("a.zarr").result, array.reset_index("cell").rename("result")
    )
    cx.store(array.max(), "a.nc:top")
    xr.testing.assert_identical(xr.load_dataset("a.nc").top, array.max().rename("top"))
    with pytest.raises(ValueError, match="a.npy cannot hold labels"):
        cx.store(array, "a.npy")
    with pytest.raises(TypeError, match="needs a DataArray or a Dataset, not ndarray"):
        cx.compute(array.values)


def test_packing_is_stored_only_with_packed_numbers():
    write(field().assign_attrs(valid_range=np.int16([-9000, 9000])), "a.nc")
    cx.store(100 * cx.open("a.nc"), "decoded.nc")
    with netCDF4.Dataset("decoded.nc") as file:
        assert set(file["t"].ncattrs()) == {"units", "coordinates"}
    with xr.open_dataarray("a.nc", mask_and_scale=False) as raw:
        cx.store(raw, "raw.nc")
    expected = xr.load_dataarray("a.nc").values
    np.testing.assert_array_equal(ct.open("decoded.nc:t"), 100 * expected)
    np.testing.assert_array_equal(ct.open("raw.nc:t"), expected)


def test_workers_read_what_xarray_has_opened(months, client):
    pattern, loaded = months
    write(loaded.drop_encoding(), "classic.nc", engine="scipy")
    with (
        xr.open_mfdataset(pattern) as many,
        xr.open_dataset("classic.nc", engine="scipy", chunks={}) as one,
    ):
        for array in (many.t, one.t):
            found = cx.compute(array - array.mean("time"))
            xr.testing.assert_allclose(found, loaded - loaded.mean("time"))


def test_labelled_arrays_on_s3(s3_bucket):
    folder = f"{s3_bucket}/{uuid.uuid4().hex}"
    field().to_netcdf("a.nc")
    fsspec.filesystem("s3").put_file("a.nc", f"{folder}/a.nc")
    cx.store(cx.open(f"{folder}/*.nc"), f"{folder}/g.zarr")
    xr.testing.assert_identical(xr.open_zarr(f"{folder}/g.zarr").t, field())
    xr.testing.assert_identical(cx.open(f"{folder}/g.zarr/t"), field())


def test_a_finished_labelled_job_is_known_again(months):
    for _ in range(2):
        cx.store(cx.open(months[0]).mean("lat"), "a.zarr", resume=True)
    with pytest.raises((ValueError, FileExistsError), match="a.zarr"):
        cx.store(cx.open(months[0]).mean("lat").rename("u"), "a.zarr", resume=True)

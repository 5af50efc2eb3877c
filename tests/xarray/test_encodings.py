"""``encoding=`` and ``append_dim=``, beside what xarray's own writers do."""

import os
import shutil
from pathlib import Path
from unittest import mock

import dask
import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.codecs import BloscCodec

import contractile as ct
import contractile.xarray as cx
from contractile.storage.places import Local

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

PACKING = {
    "dtype": "int16",
    "scale_factor": 0.01,
    "add_offset": 10.0,
    "_FillValue": -99,
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def field(start=0, days=7, dtype="f4", **calendar):
    values = np.random.default_rng(start).uniform(11, 30, (days, 4, 5)).astype(dtype)
    values[0, 0, 0] = np.nan
    times = xr.date_range("2020-01-01", periods=start + days, **calendar)[start:]
    grid = {"time": times, "lat": np.arange(4.0), "lon": np.arange(5)}
    return xr.Dataset({"t": (tuple(grid), values, {"units": "K"})}, grid)


def lazy(dataset):
    return dataset.copy(data={k: ct.asarray(x.values) for k, x in dataset.items()})


def written(dataset, path, **options):
    (dataset.to_zarr if path.endswith("zarr") else dataset.to_netcdf)(path, **options)
    return path


def loaded(path, **options):
    engine = "zarr" if path.endswith("zarr") else "netcdf4"
    return xr.load_dataset(path, engine=engine, **options)


@pytest.mark.parametrize("suffix", ["zarr", "nc"])
@pytest.mark.parametrize(
    ("dtype", "packing"),
    [
        ("f4", PACKING),
        ("f8", {"dtype": "u1", "scale_factor": np.float32(0.2), "missing_value": 255}),
        ("f8", {"dtype": "f4", "_FillValue": -9999.0}),
        ("f4", {"dtype": "i4", "_FillValue": -1}),
    ],
)
def test_the_stored_numbers_are_xarrays(suffix, dtype, packing):
    data, options = field(dtype=dtype), {"encoding": {"t": packing}}
    cx.store(lazy(data), ours := f"a.{suffix}", **options)
    theirs = written(data, f"b.{suffix}", **options)
    for decode in False, True:
        a, b = (loaded(x, mask_and_scale=decode).t for x in (ours, theirs))
        assert a.dtype == b.dtype and a.equals(b)
    assert np.array_equal(cx.compute(cx.open(ours)), b, equal_nan=True)


def test_packing_is_fused_with_a_product():
    a = np.random.default_rng(0).uniform(1, 2, (300, 8))
    np.save("a.npy", a)
    product = xr.DataArray(ct.open("a.npy") @ a.T, dims=("i", "j"), name="t")
    with mock.patch.object(
        ct.driver.tiled, "_prepare", wraps=ct.driver.tiled._prepare
    ) as stages:
        cx.store(product, "c.zarr", encoding={"t": PACKING | {"_FillValue": -9999}})
    assert stages.call_count == 1
    assert abs(loaded("c.zarr").t - a @ a.T).max() < 0.00501


@pytest.mark.parametrize("target", ["a.zarr", "a.nc"])
@pytest.mark.parametrize(
    ("value", "changes", "message"),
    [
        (400, {}, "value 400.0 of t: it is out of the range of int16"),
        (-np.inf, {}, "value -inf of t: it is out of the range"),
        (9.01, {}, "value 9.01 of t: it would be stored as the fill value -99"),
        (20, {"_FillValue": None}, "value nan of t: int16 has no NaN"),
        (1e9, {"dtype": "f4", "scale_factor": 1e-35}, "overflows float32"),
        (20, {"_FillValue": 40000}, "which int16 cannot hold"),
        (20, {"scale_factor": 0}, "cannot be 0"),
        (20, {"least_significant_digit": 2}, "has least_significant_digit"),
    ],
)
def test_what_cannot_be_packed_leaves_no_output(target, value, changes, message):
    data = field(dtype="f8")
    data.t[3, 2, 1] = value
    with pytest.raises(ValueError, match=message):
        cx.store(lazy(data), target, encoding={"t": PACKING | changes})
    assert not os.listdir()


def test_chunks_and_compression():
    data = lazy(field())
    for_zarr = {"chunks": (2, 2, 5), "shards": (4, 4, 5), "compressors": [BloscCodec()]}
    times = {"units": "hours since 2000-01-01", "dtype": "i4"}
    cx.store(data, "a.zarr", encoding={"t": for_zarr, "time": times})
    for_netcdf = {
        "chunksizes": (7, 2, 2),
        "zlib": True,
        "complevel": 2,
        "fletcher32": True,
    }
    cx.store(
        data, "a.nc", encoding={"t": for_netcdf, "lat": {"dtype": "f4", "zlib": 1}}
    )
    a, b = loaded("a.zarr"), loaded("a.nc")
    assert a.equals(field()) and b.equals(field())
    assert (a.t.encoding["chunks"], a.t.encoding["shards"]) == ((2, 2, 5), (4, 4, 5))
    assert isinstance(a.t.encoding["compressors"][0], BloscCodec)
    assert {key: a.time.encoding[key] for key in times} == times
    assert {key: b.t.encoding[key] for key in for_netcdf} == for_netcdf
    assert b.lat.dtype == "f4" and b.lat.encoding["zlib"]


@pytest.mark.parametrize("source", ["a.zarr", "a.nc"])
@pytest.mark.parametrize("opener", [cx.open, lambda x: xr.open_dataset(x, chunks={}).t])
def test_a_packed_archive_stays_packed_and_takes_new_chunks(source, opener):
    opened = opener(written(field(), source, encoding={"t": PACKING}))
    cx.store(opened.chunk(time=-1, lat=2, lon=3), "b.zarr")
    cx.store(opened.chunk(time=-1, lat=2, lon=3), "b.nc")
    raw = loaded(source, mask_and_scale=False).t
    for path, key in ("b.zarr", "chunks"), ("b.nc", "chunksizes"):
        found = loaded(path, mask_and_scale=False).t
        assert found.dtype == "i2" and found.equals(raw)
        assert found.encoding[key] == (7, 2, 3)
    cx.store(opened / 1000, "c.zarr")  # Results have no packing, as in xarray.
    assert zarr.open_array("c.zarr/t").dtype.kind == "f"


@pytest.mark.parametrize("opener", [cx.open, lambda x: xr.open_mfdataset(x).t])
def test_files_with_other_scales_lose_no_precision(opener):
    coarse = {"t": PACKING | {"scale_factor": 0.5}}
    paths = [written(field(), "0.nc", encoding=coarse)]
    paths += [written(field(7), "1.nc", encoding={"t": PACKING})]
    cx.store(opener(paths), "b.zarr")
    assert loaded("b.zarr").t.equals(xr.concat(map(loaded, paths), "time").t)


def test_chunk_of_values_in_memory():
    cx.store(field().chunk(time=3), "a.zarr")
    cx.store(field(), "b.zarr", chunks={"lon": 2})
    assert zarr.open_array("a.zarr/t").chunks == (3, 4, 5)
    assert zarr.open_array("b.zarr/t").chunks == (7, 4, 2)


@pytest.mark.parametrize("maker", ["ours", "format 2", "format 3", "sharded"])
def test_appending_as_xarray_does(maker):
    def part(start, days):
        data = field(start, days, calendar="noleap")
        flags = {"wet": data.t > 20, "mask": data.lat * 2}
        return data.assign(flags).assign_coords(run=("time", np.arange(days) + start))

    encoding = {"t": PACKING | {"chunks": (3, 2, 5)}}
    encoding["t"] |= {"shards": (6, 4, 5)} if maker == "sharded" else {}
    if maker == "ours":
        cx.store(part(0, 7), "a.zarr", encoding=encoding)
    else:
        number = 2 if maker == "format 2" else 3
        written(part(0, 7), "a.zarr", encoding=encoding, zarr_format=number)
    shutil.copytree("a.zarr", "b.zarr")
    for start, days in (7, 1), (8, 4), (12, 9):
        new = part(start, days)
        for _ in range(2):
            cx.store(lazy(new).transpose(), "a.zarr", append_dim="time", resume=True)
        new.to_zarr("b.zarr", append_dim="time")
    cx.store(lazy(part(7, 1)).transpose(), "a.zarr", append_dim="time", resume=True)
    for consolidated in True, False:
        assert loaded("a.zarr", consolidated=consolidated).equals(loaded("b.zarr"))
    assert sorted(os.listdir()) == ["a.zarr", "b.zarr"]


def contents(folder):
    return {x: x.read_bytes() for x in Path(folder).rglob("*") if x.is_file()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.isel(lon=slice(3)), "length along lon 5"),
        (lambda x: x.assign_coords(lat=x.lat + 1), "another coordinate lat"),
        (lambda x: x.rename(t="u"), "no array u"),
        (lambda x: x.drop_vars("time"), "nothing is appended to its time"),
        (lambda x: x.isel(lon=0, drop=True), "dimensions"),
        (lambda x: x.assign(t=x.t.assign_attrs(units="C")), "units K"),
        (lambda x: x.assign(t=x.t * 100), "out of the range"),
        (lambda x: x.assign(mask=x.mask + 1), "other values of mask"),
        (lambda x: x.assign_coords(time=x.time + np.timedelta64(1, "h")), "units"),
        (lambda x: x.assign_coords(time=np.arange(7, 14)), "units"),
        (lambda x: x.assign_coords(time=field(7, calendar="noleap").time), "calendar"),
        (lambda x: x.assign_coords(time=field(6).time), "already has some"),
    ],
)
def test_an_append_that_does_not_fit_changes_nothing(change, message):
    mask = {"mask": ("lat", np.arange(4))}
    cx.store(field().assign(mask), "a.zarr", encoding={"t": PACKING})
    before = contents(".")
    with pytest.raises(ValueError, match=message):
        cx.store(change(field(7).assign(mask)), "a.zarr", append_dim="time")
    assert contents(".") == before


def test_other_appends_that_are_refused():
    for target, options, message in [
        (written(field(), "a.nc"), {}, "needs a Zarr group"),
        ("none.zarr", {}, "no Zarr group"),
        (written(field(), "a.zarr"), {"chunks": 2}, "none can be given"),
        ("a.zarr", {"append_dim": "depth"}, "no dimension depth"),
    ]:
        with pytest.raises(ValueError, match=message):
            cx.store(field(7), target, **{"append_dim": "time"} | options)


@pytest.mark.parametrize("labelled", [True, False])
def test_an_append_that_is_killed_at_any_write(labelled):
    """Each copy of the folder is what SIGKILL would have left at that moment."""
    old, new = (x if labelled else x.drop_vars("time") for x in (field(), field(7, 4)))
    os.mkdir("live")
    written(old, "live/a.zarr", encoding={"t": {"chunks": (5, 4, 5)}})
    create, copies = Local.create, []

    def copying(self, *arguments, **keywords):
        copies.append(shutil.copytree("live", f"copy-{len(copies)}"))
        return create(self, *arguments, **keywords)

    with mock.patch.object(Local, "create", copying), dask.config.set(num_workers=1):
        cx.store(new, "live/a.zarr", append_dim="time")
    both, lengths = xr.concat([old, new], "time"), set()
    for copy in copies:
        found = loaded(path := f"{copy}/a.zarr")
        assert found.equals(old) or found.equals(both)
        assert np.array_equal(zarr.open_array(f"{path}/t")[:7], old.t, equal_nan=True)
        lengths.add(found.sizes["time"])
        cx.store(new, path, append_dim="time", resume=True)
        assert loaded(path, consolidated=False).equals(both)
        assert os.listdir(copy) == ["a.zarr"]
    assert lengths == {7, 11}


@pytest.mark.slow
def test_on_worker_processes():
    np.save("a.npy", values := field(days=12).t.values)
    data = field(days=12).copy(data={"t": ct.open("a.npy")})
    first, packed = data.isel(time=slice(7)), {"t": PACKING}
    with ct.cluster(workers=2, threads=1):
        ct.store(
            [data.t.data] * 2, ["a.h5:/x", "a.h5:/y"], chunks=3, compression="gzip"
        )
        ct.store(data.t.data, "a.h5:/z")
        cx.store(first, "a.nc", encoding=packed, compression="gzip")
        cx.store(first, "a.zarr", encoding=packed, chunks=2, shards=4)
        cx.store(data.isel(time=slice(7, None)), "a.zarr", append_dim="time")
    for name in "xyz":
        assert np.array_equal(
            ct.compute(ct.open(f"a.h5:/{name}")), values, equal_nan=True
        )
    expected = loaded(written(field(days=12), "b.nc", encoding=packed))
    assert loaded("a.zarr").equals(expected)
    assert loaded("a.nc").equals(expected.isel(time=slice(7)))

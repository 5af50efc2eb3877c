"""Chunks, shards and compression of outputs, and HDF5 as a target."""

import os
from unittest import mock

import dask.array as da
import h5py
import hdf5plugin  # noqa: F401
import netCDF4
import numcodecs
import numpy as np
import pytest
import zarr
from forcing import planning_with
from zarr.codecs import GzipCodec

import contractile as ct
from contractile.cli import main
from contractile.driver import store as store_function
from contractile.storage import Journal

A = np.random.default_rng(0).standard_normal((23, 17)).astype("f4")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", A)


def doubled():
    return ct.open("a.npy") * 2


def names(array):
    return [x.to_dict()["name"] for x in array.compressors]


def stopped(x, target, **options):
    """Store in small tiles, and fail after the first few."""
    mark, count = Journal.mark, iter(range(3))

    def failing(self, regions):
        if next(count, None) is None:
            raise KeyboardInterrupt
        mark(self, regions)

    with (
        planning_with(lambda sizes: [[4] * len(sizes)] * 3),
        mock.patch.object(Journal, "mark", failing),
        pytest.raises(KeyboardInterrupt),
    ):
        ct.store(x, target, **options)


@pytest.mark.parametrize("target", ["c.zarr", "g.zarr/c"])
@pytest.mark.parametrize(
    ("options", "chunks", "shards", "codecs"),
    [
        ({"chunks": 5}, (5, 5), None, []),
        ({"chunks": (4, -1), "compression": "zstd:9"}, (4, 17), None, ["zstd"]),
        ({"chunks": (4, 3), "shards": (8, -1)}, (4, 3), (8, 18), []),
        ({"shards": 10, "compression": "lz4"}, (10, 10), (10, 10), ["blosc"]),
        ({"chunks": 9, "compression": GzipCodec(level=2)}, (9, 9), None, ["gzip"]),
        ({"chunks": 9, "compression": numcodecs.Blosc()}, (9, 9), None, ["blosc"]),
    ],
)
def test_zarr(target, options, chunks, shards, codecs):
    ct.store(doubled(), target, resume=True, **options)
    array = zarr.open_array(target)
    assert (array.chunks, array.shards, names(array)) == (chunks, shards, codecs)
    assert np.array_equal(array[...], A * 2)
    ct.store(doubled(), target, resume=True, **options)  # It knows its own output.
    os.remove(f"{target}/c/0/0")
    with pytest.raises(OSError, match="missing"):
        ct.compute(ct.open(target))


def test_integers_may_be_left_uncompressed():
    ct.store(doubled().astype("i4"), "c.zarr", compression=None)
    assert not zarr.open_array("c.zarr").compressors


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("c.zarr", {"chunks": (4,)}, "do not fit"),
        ("c.zarr", {"chunks": 0}, "do not fit"),
        ("c.zarr", {"chunks": 2.5}, "must be a length"),
        ("c.zarr", {"chunks": 4, "shards": 6}, "multiples"),
        ("c.zarr", {"compression": "rar"}, "no compression 'rar'"),
        ("c.zarr", {"compression": "gzip:10"}, "from 0 to 9"),
        ("c.npy", {"chunks": 4}, "no chunks"),
        ("c.h5:/x", {"shards": 4}, "only Zarr"),
        ("c.nc", {"compression": "blosc"}, "not with blosc"),
        ("c.h5:/x/../y", {}, "cannot name"),
    ],
)
def test_refusals(target, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ct.store(doubled(), target, **options)
    assert os.listdir() == ["a.npy"]


def test_rechunk_gives_the_chunks():
    x = doubled().rechunk((5, -1))
    ct.store([x, (x + 1).T, x.sum(1)], ["a.zarr", "b.h5:/b", "c.zarr"])
    ct.store(da.from_array(A, 7).rechunk((3, 4)) + 1, "d.zarr")
    ct.store(x, "e.zarr", chunks=2)
    chunks = [zarr.open_array(f"{name}.zarr").chunks for name in "acde"]
    assert chunks == [(5, 17), (23,), (3, 4), (2, 2)]
    with h5py.File("b.h5") as file:
        assert file["b"].chunks == (17, 5)


def test_a_rechunk_that_cannot_be_followed_is_not_passed_over_in_silence():
    with pytest.warns(RuntimeWarning, match="npy file has none"):
        ct.store(doubled().rechunk(5), "c.npy")
    with pytest.warns(RuntimeWarning, match="uneven"):
        ct.store(doubled().rechunk(((3, 20), (17,))), "c.zarr")
    large = ct.from_function(lambda _: 1 / 0, (9000, 9000), "f4").rechunk(-1)
    with pytest.warns(RuntimeWarning, match="too much for the budget"):
        ct.driver.explain_store(
            large, "d.zarr", memory="50MB", overwrite=False, resume=False
        )


def test_a_job_from_before_rechunk_gave_chunks_resumes():
    stopped(ct.matmul(doubled(), A.T, chunks=4), "c.zarr", resume=True)
    x = ct.matmul(doubled(), A.T, chunks=4)
    module = store_function.__globals__
    rechunk = lambda layout, *_: type(layout)((9, 9), is_rechunked=True)  # noqa: E731
    with (
        mock.patch.dict(module, with_own_chunks=rechunk),
        pytest.warns(RuntimeWarning, match="began without them"),
    ):
        ct.store(x, "c.zarr", resume=True)
    assert np.allclose(zarr.open_array("c.zarr")[...], 2 * A @ A.T, atol=1e-4)


@pytest.mark.parametrize("target", ["c.zarr", "c.h5:/x", "c.nc:x"])
def test_a_stopped_job_resumes_only_with_the_same_options(target):
    options = {"chunks": 4, "compression": "gzip", "resume": True}
    stopped(doubled(), target, **options)
    assert not os.path.exists(target.partition(":")[0])
    for other in {"chunks": 8}, {"compression": "gzip:9"}, {"compression": None}:
        with pytest.raises(ValueError, match="not the same job"):
            ct.store(doubled(), target, **options | other)
    ct.store(doubled(), target, **options)
    assert np.array_equal(ct.compute(ct.open(target)), A * 2)
    with pytest.raises(FileExistsError):
        ct.store(doubled(), target, **options | {"compression": "zstd"})


@pytest.mark.parametrize(
    ("dtype", "compression"),
    [("f2", None), ("c8", None), ("f8", "zstd"), ("c8", "gzip:1"), ("bool", "gzip")],
)
def test_hdf5_dtypes(dtype, compression):
    x = doubled().astype(dtype)
    options = {"chunks": 6, "compression": compression} if compression else {}
    ct.store([x, x[0, 0], x[:0]], ["c.h5:/g/x", "c.h5:one", "c.h5:/none"], **options)
    with h5py.File("c.h5") as file:
        assert file["g/x"].chunks == ((6, 6) if compression else None)
        assert (file["g/x"].compression is None) == (compression is None)
        assert np.array_equal(file["g/x"], values := (A * 2).astype(dtype))
        assert file["g/x"].dtype == dtype and file["one"][()] == values[0, 0]
        assert file["none"].shape == (0, 17)


def test_the_rest_of_an_hdf5_file_stays():
    with h5py.File("c.h5", "w", userblock_size=512) as file:
        file["g/old"], file.attrs["title"] = np.arange(5), "mine"
        file["far"] = h5py.ExternalLink("other.h5", "/")
    for name, why in ("g", "a group"), ("g/old/x", "not a group"), ("far/x", "a link"):
        with pytest.raises(ValueError, match=why):
            ct.store(doubled(), f"c.h5:/{name}", overwrite=True)
    with h5py.File("c.h5", "r+"), pytest.raises(OSError, match="open for writing"):
        ct.store(doubled(), "c.h5:/g/x")
    for _ in range(2):
        ct.store(doubled(), "c.h5:/g/x", chunks=5, compression="gzip", resume=True)
        ct.store(doubled() + 1, "c.h5:/h/y", resume=True)
    with pytest.raises(FileExistsError, match="only g/x"):
        ct.store(doubled(), "c.h5:/g/x")
    ct.store(-doubled(), "c.h5:/h/y", overwrite=True)
    with h5py.File("c.h5") as file:
        assert list(file["g/old"]) == [0, 1, 2, 3, 4] and file.attrs["title"] == "mine"
        assert (file["g/x"].chunks, file["g/x"].compression) == ((5, 5), "gzip")
        assert np.array_equal(file["g/x"], A * 2)
        assert np.array_equal(file["h/y"], A * -2)
    assert sorted(os.listdir()) == ["a.npy", "c.h5"]


def test_compressed_variables_are_added_to_netcdf():
    ct.store(doubled(), "c.nc:x", chunks=(5, 40), compression="zlib:3")
    ct.store(doubled() + 1, "c.nc:y", chunks=4, compression="gzip")
    ct.store(doubled() + 2, "c.nc:z", compression="zstd")
    assert np.array_equal(ct.compute(ct.open("c.nc:z")), A * 2 + 2)
    with netCDF4.Dataset("c.nc") as file:
        assert (file["x"].chunking(), file["y"].chunking()) == ([5, 17], [4, 4])
        assert file["x"].filters()["complevel"] == 3 and file["y"].filters()["zlib"]
        assert np.array_equal(file["x"][:], A * 2)
        assert np.array_equal(file["y"][:], A * 2 + 1)


def test_the_command():
    np.save("b.npy", A.T)
    flags = ["matmul", "a.npy", "b.npy", "-q", "--compression", "gzip", "--chunks"]
    assert main([*flags, "4,-1", "-o", "c.h5:/p"]) == 0
    assert main([*flags, "4", "--shards", "8x12", "-o", "c.zarr"]) == 0
    assert main([*flags, "-1,4", "-o", "d.zarr"]) == 0
    assert main([*flags, "4", "-o", "c.npy"]) == 2
    with h5py.File("c.h5") as file:
        assert (file["p"].chunks, file["p"].compression) == ((4, 23), "gzip")
        assert np.allclose(file["p"], A @ A.T, atol=1e-4)
    array = zarr.open_array("c.zarr")
    assert (array.chunks, array.shards, names(array)) == ((4, 4), (8, 12), ["gzip"])

"""Files as users have them, from the public calls and the command to the values."""

import os
import pickle
import re
import resource
import shutil
import subprocess
import sys
import uuid
import zipfile
from functools import partial
from pathlib import Path

import dask.array as da
import fsspec
import h5netcdf
import h5py
import hdf5plugin
import netCDF4
import numpy as np
import pytest
import scipy.io
import zarr
from nodes import opaque, origins
from web_fixture import serving

import contractile as ct
from contractile.cli import main

A = np.arange(12.0).reshape(3, 4)
same = partial(np.testing.assert_array_equal, strict=True)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(path, *flags):
    return main(
        ["einsum", "...->...", path, "-q", "-o", "out.npy", "--overwrite", *flags]
    )


def assert_gives(operand, expected):
    """Through compute and store and, for a path, the command."""
    same(ct.compute(ct.einsum("...->...", operand)), expected)
    ct.store(ct.asarray(operand), "out.npy", overwrite=True)
    same(np.load("out.npy"), expected)
    if isinstance(operand, str):
        Path("out.npy").unlink()
        assert command(operand) == 0
        same(np.load("out.npy"), expected)


def assert_refused(path, words, capsys):
    """The error names the cause, and nothing is left behind."""
    before, errors = sorted(Path().iterdir()), (ValueError, TypeError, OSError)
    with pytest.raises(errors, match=words):
        ct.compute(ct.einsum("...->...", path))
    for target in ("out.zarr", "out.nc", "group.zarr/out"):
        with pytest.raises(errors, match=words):
            ct.store(ct.einsum("...->...", path), target)
    assert command(path) == 2
    assert re.search(words, capsys.readouterr().err)
    assert sorted(Path().iterdir()) == before


def netcdf(path, stored, dtype, form="NETCDF4", fill=None, length=None, **attributes):
    with netCDF4.Dataset(path, "w", format=form) as file:
        file.createDimension("x", None)
        file.createVariable("other", "f4", "x")[:] = np.ones(length or len(stored))
        variable = file.createVariable("a", dtype, "x", fill_value=fill)
        variable[: len(stored)] = np.array(stored, dtype)
        variable.setncatts(attributes)


DECODED = {
    "fill": ([1, -9999, 5], "f8", {"fill": -9999}, np.array([1, np.nan, 5])),
    "unused fill": ([1, 2], "f4", {"fill": -1}, np.float32([1, 2])),
    "scale": ([1000], "i2", {"scale_factor": 0.01}, np.array([10.0])),
    "unsigned": ([-1, 1], "i1", {"_Unsigned": "true"}, np.uint8([255, 1])),
    "short": ([1], "f4", {"length": 2}, np.float32([1, np.nan])),
    "range": ([1, 7], "f8", {"valid_range": [0.0, 5.0]}, np.array([1, np.nan])),
    "plain integers": ([1, 7], "i4", {"valid_max": np.int32(5)}, np.int32([1, 7])),
}


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize("case", DECODED)
def test_a_path_and_an_open_variable_are_decoded_alike(case, form):
    stored, dtype, options, expected = DECODED[case]
    netcdf("a.nc", stored, dtype, form, **options)
    assert_gives("a.nc:a", expected)
    raw = ct.compute(ct.open("a.nc:a", decode=False))
    same(raw[: len(stored)], np.array(stored, dtype))
    with netCDF4.Dataset("a.nc") as file:
        assert_gives(file["a"], expected)
    if form == "NETCDF4":
        with h5netcdf.File("a.nc") as file:
            assert_gives(file["a"], expected)


def unmasked(path):
    (file := netCDF4.Dataset(path)).set_auto_mask(False)
    return file


@pytest.mark.parametrize(
    "opener", [h5py.File, h5netcdf.File, unmasked, netCDF4.Dataset]
)
def test_from_array_keeps_the_values_that_dask_gives(opener):
    netcdf("a.nc", [1, -9999, 5], "f8", fill=-9999, scale_factor=2.0)
    with opener("a.nc") as file:
        x = da.from_array(file["a"], chunks=2)
        expected = x.compute(scheduler="sync")
        if np.ma.is_masked(expected):
            with pytest.raises(TypeError, match="masked"):
                ct.einsum("i->i", x)
        else:
            same(ct.compute(ct.einsum("i->i", x)), np.asarray(expected))


def test_from_zarr_keeps_the_stored_numbers():
    zarr.create_array("a.zarr", data=A, attributes={"scale_factor": 2.0})
    assert not opaque(da.from_zarr("a.zarr"))
    assert_gives(da.from_zarr("a.zarr"), A)
    assert_gives("a.zarr", 2 * A)


def virtual(folder):
    folder.mkdir()
    with h5py.File(folder / "part.h5", "w") as file:
        file["x"] = A
    layout = h5py.VirtualLayout(A.shape, "f8")
    layout[:] = h5py.VirtualSource("part.h5", "x", A.shape)
    with h5py.File(folder / "whole.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
        file["x"], file["linked"] = -A, h5py.ExternalLink("part.h5", "x")


def test_hdf5_data_in_other_files(capsys):
    virtual(Path("data"))
    Path("link.h5").symlink_to("data/whole.h5")
    assert_gives("link.h5:v", A)
    assert_gives("link.h5:linked", A)
    Path("data/part.h5").unlink()
    assert_refused("data/whole.h5:v", "part.h5", capsys)


def test_hdf5_links_and_zarr_2_on_s3(s3_bucket, capsys):
    virtual(Path("data"))
    folder = f"{s3_bucket}/{uuid.uuid4().hex}"
    for name in ("part.h5", "whole.h5"):
        fsspec.filesystem("s3").put_file(f"data/{name}", f"{folder}/{name}")
    for name in ("v", "linked"):
        assert_refused(f"{folder}/whole.h5:{name}", "part.h5", capsys)
    array = zarr.create_array(f"{folder}/a.zarr", data=A, zarr_format=2)
    assert_gives(array, A)
    assert_gives(da.from_zarr(array), A)


def test_a_flipped_bit_in_an_npz_member(capsys):
    np.savez("a.npz", x=A)
    data = bytearray(Path("a.npz").read_bytes())
    data[data.index(A.tobytes()) + 30] ^= 1
    Path("a.npz").write_bytes(data)
    assert_refused("a.npz:x", "a.npz.*(checksum|CRC)", capsys)


def test_a_blosc_chunk_cut_short_in_a_shard(capsys):
    values = np.arange(4000.0)
    inner = [zarr.codecs.BytesCodec(), zarr.codecs.BloscCodec()]
    codec = zarr.codecs.ShardingCodec(
        chunk_shape=(2000,), codecs=inner, index_codecs=[zarr.codecs.BytesCodec()]
    )
    zarr.create_array(
        "a.zarr", data=values, chunks=(4000,), serializer=codec, compressors=None
    )
    assert_gives("a.zarr", values)
    data = (shard := Path("a.zarr/c/0")).read_bytes()
    index = np.frombuffer(data[-32:], "<u8") - np.uint64([0, 9, 0, 0])
    shard.write_bytes(data[:-32] + index.tobytes())
    assert_refused("a.zarr", "a.zarr", capsys)


def test_matlab_files():
    with h5py.File("a.mat", "w", userblock_size=512) as file:
        file["x"], file["none"] = A.T, np.uint64([0, 3])
        for dataset in file.values():
            dataset.attrs["MATLAB_class"] = np.bytes_("double")
        file["none"].attrs["MATLAB_empty"] = 1
    with open("a.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    shutil.copy("a.mat", "a.h5")
    scipy.io.savemat("old.mat", {"x": A})
    assert_gives("a.mat:x", A)
    assert_gives("a.mat:none", np.empty((0, 3)))
    assert_gives("a.h5:x", A.T)
    assert_gives("old.mat:x", A)
    assert "whole" in str(ct.explain(ct.open("old.mat:x") + 1))


def test_filters_are_loaded_by_the_command_and_its_workers():
    # If netCDF4 was imported first, HDF5 has its filters, with which h5py cannot write.
    hdf5plugin.register(force=True)
    with h5py.File("a.h5", "w") as file:
        values = np.ones((50, 50))
        file.create_dataset("blosc", data=values, **hdf5plugin.Blosc())
        file.create_dataset("zstd", data=values, **hdf5plugin.Zstd())
    line = "-m contractile matmul a.h5:blosc a.h5:zstd -o c.nc:c --workers 1"
    done = subprocess.run(
        [sys.executable, *line.split()], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    same(ct.compute(ct.open("c.nc:c")), 50 * values)


def test_open_zarr_2_arrays_and_zipped_zarr():
    with zarr.storage.ZipStore("a.zarr.zip", mode="w") as store:
        zarr.create_array(store, data=A, zarr_format=2)
    assert_gives("a.zarr.zip", A)
    with zarr.storage.ZipStore("a.zarr.zip") as store:
        for array in (
            zarr.open_array(store, mode="r"),
            zarr.create_array({}, data=A, zarr_format=2),
        ):
            assert_gives(array, A)
            assert_gives(da.from_zarr(array), A)


def test_bfloat16_zarr_and_an_hdf5_array_dtype():
    zarr.create_array("a.zarr", data=(np.float32(A).view("u4") >> 16).astype("u2"))
    metadata = Path("a.zarr/zarr.json")
    metadata.write_text(metadata.read_text().replace("uint16", "bfloat16"))
    assert_gives("a.zarr", np.float32(A))
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", (3,), np.dtype(("f8", (4,))))[...] = A
    assert_gives("a.h5:x", A)


def test_a_web_server_without_listings(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    np.save("a.npy", A)
    zarr.create_array("a.zarr", data=A, chunks=(2, 2))
    with serving(os.getcwd()) as server:
        server.etag = None
        for name in ("a.zarr", "a.npy?download=true"):
            assert_gives(f"http://{server.host}/{name}", A)


def test_what_is_not_an_array_of_numbers(capsys):
    with zipfile.ZipFile("m.pt", "w") as file:
        file.writestr("m/data.pkl", pickle.dumps({}))
    np.save("objects.npy", np.array([None]))
    np.save("cut.npy", A)
    Path("cut.npy").write_bytes(Path("cut.npy").read_bytes()[:-8])
    with h5py.File("a.h5", "w") as file:
        file["text"], file["records"] = ["a"], np.zeros(2, "f4,i2")
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("f8"))
    for path, words in {
        "m.pt": "m.pt.*pickle.*safetensors",
        "objects.npy": "objects.npy.*objects",
        "cut.npy": "cut.npy.*truncated",
        "a.h5:text": "a.h5.*strings",
        "a.h5:records": "a.h5.*records",
        "a.h5:ragged": "a.h5.*ragged",
        "none*.npy": r"no file matches none\*.npy",
    }.items():
        assert_refused(path, words, capsys)


def test_a_function_may_read_the_array_that_it_is_stored_in(small_tiles):
    values = np.arange(64.0).reshape(8, 8)
    array = zarr.create_array("a.zarr", data=values, chunks=(2, 2))
    ct.store(ct.from_function(array.__getitem__, (8, 8), "f8").T, array)
    same(array[:], values.T)


def test_many_files_are_one_operand(capsys):
    for n in (1, 2, 10):
        netcdf(f"m{n}.nc", [n, -1], "i2", fill=-1, scale_factor=float(n))
    rows = np.array([[1, np.nan], [4, np.nan], [100, np.nan]])
    assert_gives("m*.nc:a", rows.ravel())
    assert_gives(["m10.nc:a", Path("m1.nc:a")], rows[[2, 0]].ravel())
    for axis, expected in [(0, rows), (-1, rows.T)]:
        stacked = ct.open("m*.nc:a", axis=axis, stack=True)
        same(ct.compute(stacked), expected)
        same(stacked.compute(scheduler="sync"), expected)
    same(ct.open("m*.nc:a", decode=False).compute(), np.int16([1, -1, 2, -1, 10, -1]))
    np.save("x1.npy", A)
    np.save("x2.npy", np.int8(A[:, :1]))
    joined = ct.open(Path().glob("x1*"), axis=1), ct.open("x?.npy", axis=1)
    assert [x.chunks for x in joined] == [((3,), (4,)), ((3,), (4, 1))]
    same(joined[1].compute(), np.hstack([A, A[:, :1]]))
    assert_refused("x?.npy", "x2.npy does not fit .*x1.npy", capsys)
    with pytest.raises(TypeError, match="open: needs a path .* not int"):
        ct.open(["x1.npy", 3])
    with pytest.raises(TypeError, match="not Array. For an array, call ct.asarray"):
        ct.open(zarr.create_array({}, shape=(10**12, 2), chunks=(9, 2), dtype="f8"))


def test_more_files_than_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    for n in range(300):
        with h5py.File(f"{n}.h5", "w") as file:
            file.create_dataset("x", data=np.int16([[n, 1]]), chunks=True)
            file["x"].attrs["scale_factor"] = n / 2
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        found = ct.compute(ct.open("*.h5:x").sum(0))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert found.tolist() == [sum(n * n for n in range(300)) / 2, sum(range(300)) / 2]


def test_the_header_of_a_new_file_is_not_read_for_ever(monkeypatch):
    np.save("a.npy", A)
    (source,) = origins(x := ct.open("a.npy"))
    monkeypatch.setattr("contractile.storage.raw._SETTLED_SECONDS", 0)
    same(ct.compute(x), A)
    monkeypatch.setattr(type(source), "locate", None)
    same(ct.compute(x), A)


def test_an_object_that_can_only_be_sliced():
    methods = {"shape": A.shape, "dtype": A.dtype, "__getitem__": lambda _, key: A[key]}
    assert_gives(type("Sliceable", (), methods)(), A)


def test_a_pytorch_parameter_of_bfloat16():
    torch = pytest.importorskip("torch")
    weight = torch.nn.Parameter(torch.tensor(A, dtype=torch.bfloat16))
    assert_gives(weight, np.float32(A))

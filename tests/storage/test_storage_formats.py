"""Every format gives NumPy's values, on files written by its own library."""

import asyncio
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import ml_dtypes
import netCDF4
import numcodecs
import numpy as np
import pytest
import safetensors.numpy
import xarray as xr
import zarr
from storage_support import (
    FORMATS,
    assert_reads,
    assert_same,
    copied,
    load,
    random_region,
    read,
    sample,
    save,
)

from contractile.storage import Decoding, open_source, slices, wrap_source


@pytest.mark.parametrize("kind", FORMATS)
def test_regions_match_numpy(kind, tmp_path):
    values = sample()
    path, text = save(kind, tmp_path / "a", values)
    source = open_source(text)
    assert_reads(source, values)
    assert source.order == ((2, 1, 0) if "fortran" in kind else (0, 1, 2))
    assert [location.startswith(path) for location in source.locations()] == [True]
    assert read(source, ((2, 2), (0, 10), (1, 4))).shape == (0, 10, 3)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("shape", [(), (1,), (0, 3), (5, 1, 2)], ids=str)
def test_odd_shapes(kind, shape, tmp_path):
    values = sample(shape)
    assert_reads(open_source(save(kind, tmp_path / "a", values)[1]), values, 3)


@pytest.mark.parametrize(
    "kind",
    [
        *("npy", "npz-compressed", "hdf5", "hdf5-gzip", "safetensors"),
        *("zarr2", "zarr2-plain-fortran", "zarr3", "zarr3-blosc", "zarr3-big-endian"),
    ],
)
def test_dtypes(kind, tmp_path):
    dtypes = ["?", "i1", "u2", "i8", "f2", "f4", "c8"]
    if kind != "safetensors":
        dtypes += ["c16", ">i4", ">f8", ">c8"]
    for index, dtype in enumerate(dtypes):
        values = sample((5, 3), dtype)
        assert_reads(open_source(save(kind, tmp_path / f"{index}", values)[1]), values)


def test_fortran_order_with_swapped_bytes(tmp_path):
    values = sample(dtype=">f4")
    assert_reads(open_source(save("npy-fortran", tmp_path / "a", values)[1]), values)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)], ids=str)
@pytest.mark.filterwarnings("ignore:Stored array in format")
def test_npy_versions(version, tmp_path):
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array(file, sample(), version)
    assert_same(load(tmp_path / "a.npy"), sample())


@pytest.mark.parametrize("kind", ["npy", "npy-fortran", "npz-compressed"])
@pytest.mark.parametrize("shape", [(2, 170_000), (5000, 3, 25), (90, 4000)], ids=str)
def test_arrays_larger_than_the_buffer(kind, shape, tmp_path):
    values = np.arange(np.prod(shape)).reshape(shape)
    assert_reads(open_source(save(kind, tmp_path / "a", values)[1]), values)


@pytest.mark.parametrize("kind", ["npz-compressed", "zarr3-shards", "hdf5-gzip"])
def test_threads_share_a_source(kind, tmp_path):
    values = sample()
    source = open_source(save(kind, tmp_path / "a", values)[1])
    rng = np.random.default_rng(0)
    regions = [random_region(rng, values.shape) for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(lambda region: read(source, region), regions)
        for region, part in zip(regions, parts, strict=True):
            assert_same(part, values[slices(region)])


def test_another_process_reads_small_pickles(tmp_path):
    values = sample()
    sources = [open_source(save(k, tmp_path / k, values)[1]) for k in FORMATS]
    assert all(source.portable for source in sources)
    assert max(len(pickle.dumps(source)) for source in sources) < values.nbytes / 2
    code = """if True:
        import pickle, sys, numpy as np
        results = []
        for source in pickle.load(sys.stdin.buffer):
            out = np.empty(source.shape, source.dtype)
            source.check()
            source.read(tuple((0, n) for n in source.shape), out)
            results.append((out, source.fingerprint()))
        pickle.dump(results, sys.stdout.buffer)
    """
    command = [sys.executable, "-c", code]
    answer = pickle.loads(subprocess.check_output(command, input=pickle.dumps(sources)))
    for source, (out, fingerprint) in zip(sources, answer, strict=True):
        assert_same(out, values)
        assert fingerprint == source.fingerprint() is not None


def test_bfloat16_is_read_exactly_as_float32(tmp_path):
    values = (sample() - 60).astype(ml_dtypes.bfloat16)
    values[0, 0, :3] = np.nan, np.inf, -0.0
    _, text = save("safetensors", tmp_path / "a", values)
    assert_reads(open_source(text), values.astype("f4"))


def test_float8_is_refused_by_name(tmp_path):
    path = tmp_path / "a.safetensors"
    safetensors.numpy.save_file({"x": np.ones(4, ml_dtypes.float8_e4m3fn)}, path)
    with pytest.raises(TypeError, match="F8_E4M3"):
        open_source(f"{path}:x")


@pytest.mark.parametrize(
    "options",
    [{"zarr_format": 2}, {}, {"shards": (4, 4)}],
    ids=["format 2", "format 3", "shards"],
)
def test_absent_zarr_chunks_give_the_fill_value(options, tmp_path):
    array = zarr.create_array(
        tmp_path / "a", shape=(9, 8), chunks=(2, 2), dtype="i4", fill_value=7, **options
    )
    array[1:3, 2:4] = 1
    assert_reads(open_source(tmp_path / "a"), array[...])


def test_zarr_chunks_that_end_in_any_byte(tmp_path):
    values = np.arange(256, dtype="u1")
    zarr.create_array(tmp_path / "a", data=values, chunks=(1,))
    assert_same(load(tmp_path / "a"), values)


def test_a_zarr_chunk_of_several_zstandard_frames(tmp_path):
    values = sample((400,), "u1")
    zarr.create_array(tmp_path / "a", data=values, chunks=values.shape)
    frames = map(numcodecs.Zstd().encode, values.reshape(-1, 1))
    (tmp_path / "a/c/0").write_bytes(b"".join(frames))
    assert_same(load(tmp_path / "a"), values)


def test_zarr_is_read_inside_a_running_event_loop(tmp_path):
    _, text = save("zarr3-shards", tmp_path / "a", sample())

    async def notebook_cell():
        return load(text)

    assert_same(asyncio.run(notebook_cell()), sample())


def test_hdf5_values_that_lie_in_other_files(tmp_path):
    values = sample()
    data, _ = save("hdf5", tmp_path / "data", values)
    layout = h5py.VirtualLayout(values.shape, values.dtype)
    layout[...] = h5py.VirtualSource(data, "group/x", values.shape)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["linked"] = h5py.ExternalLink(data, "group/x")
        file.create_virtual_dataset("virtual", layout)
        outside = [(str(tmp_path / "raw"), 0, values.nbytes)]
        file.create_dataset("external", data=values, external=outside)
    for name in ("linked", "virtual", "external"):
        source = open_source(f"{tmp_path}/a.h5:{name}")
        assert_reads(source, values)
        assert source.fingerprint() is None


def test_unwritten_hdf5_dataset_gives_its_fill_value(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        file.create_dataset("x", (3, 4), "f4", fillvalue=2)
    assert_same(load(f"{tmp_path}/a.h5:x"), np.full((3, 4), 2, "f4"))


def test_netcdf_variable_named_like_a_dimension(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("x", 3)
        file.createDimension("y", 2)
        file.createVariable("x", "f8", ("y", "x"))[...] = sample((2, 3))
    assert_same(load(f"{tmp_path}/a.nc:x"), sample((2, 3)))
    with pytest.raises(ValueError, match=r"no array 'y'; it holds: x\."):
        open_source(f"{tmp_path}/a.nc:y")


def test_netcdf_variable_shorter_than_its_unlimited_dimension(tmp_path):
    path = tmp_path / "a.nc"
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time", None)
        file.createDimension("y", 2)
        for name, steps in (("long", 5), ("short", 3)):
            variable = file.createVariable(name, "f8", ("time", "y"), fill_value=np.nan)
            variable[:steps] = sample((steps, 2))
    with xr.open_dataset(path) as expected:
        for name in ("long", "short"):
            assert_reads(open_source(f"{path}:{name}"), expected[name].values)


def write_with_xarray(writer, folder, values, encoding):
    data = xr.Dataset({"t": (("y", "x"), values)})
    if writer.startswith("zarr"):
        path, version = folder / "a.zarr", int(writer[-1])
        data.to_zarr(
            path, zarr_format=version, consolidated=False, encoding={"t": encoding}
        )
        return f"{path}/t", xr.load_dataset(path, engine="zarr", consolidated=False)
    data.to_netcdf(folder / "a.nc", engine=writer, encoding={"t": encoding})
    return f"{folder}/a.nc:t", xr.load_dataset(folder / "a.nc")


WRITERS = ["netcdf4", "h5netcdf", "zarr2", "zarr3"]


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
def test_unpacked_data_is_read_as_xarray_reads_it(writer, dtype, tmp_path):
    values = sample((4, 5), dtype)
    values[1, 2] = 0 if dtype == "i2" else np.nan
    text, expected = write_with_xarray(writer, tmp_path, values, {})
    assert_same(load(text), expected["t"].values)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    ("attribute", "encoding"),
    [
        ("scale_factor", {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -1}),
        ("add_offset", {"add_offset": 273.15}),
        ("_FillValue", {"_FillValue": -999.0}),
        ("missing_value", {"missing_value": -999.0, "_FillValue": None}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_packed_data_is_decoded_as_xarray_decodes_it(
    writer, attribute, encoding, tmp_path
):
    values = sample((4, 5))
    values[1, 2] = np.nan
    text, decoded = write_with_xarray(writer, tmp_path, values, encoding)
    source = open_source(text)
    assert source.dimensions == ("y", "x")
    assert_same(source.decoding.apply(read(source)), decoded["t"].values)
    np.testing.assert_allclose(decoded["t"].values, values, atol=0.01)


def test_packed_data_is_decoded_in_open_arrays_too(tmp_path):
    attributes, half = {"scale_factor": 0.5}, np.float64(0.5)
    array = zarr.create_array({}, shape=(3,), dtype="i2", attributes=attributes)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.arange(3)
        file["x"].attrs.update(attributes)
        for packed in (array, file["x"]):
            assert wrap_source(packed).decoding == Decoding(np.dtype("f8"), scale=half)


VIEWS = {
    "whole": lambda a: a,
    "slice": lambda a: a[2:, 1:7],
    "transposed": lambda a: a.transpose(1, 2, 0),
    "reversed": lambda a: a[::-1, ::3, ::-2],
    "row": lambda a: a[3],
    "reshaped": lambda a: a.reshape(70, 9)[5:],
    "diagonal": lambda a: a.diagonal(axis1=0, axis2=2),
    "recast": lambda a: a.view("i4")[..., 1::2],
    "broadcast": lambda a: np.broadcast_to(a[1, 2], (4, 9), subok=True),
    "windows": lambda a: np.lib.stride_tricks.sliding_window_view(
        a, 3, axis=1, subok=True
    ),
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux names mapped files")
@pytest.mark.parametrize("view", VIEWS)
def test_views_of_a_memory_map_are_read_from_the_file(view, tmp_path):
    path, _ = save("npy", tmp_path / "a", sample())
    mapped = VIEWS[view](np.load(path, mmap_mode="r"))
    source = wrap_source(mapped)
    if source is None:  # NumPy hides the map behind this view, so it stays in memory.
        assert view == "windows"
    else:
        assert source.locations() == (path,)
        assert_reads(copied(source), VIEWS[view](sample()))


def test_maps_that_differ_from_their_file_are_not_wrapped(tmp_path):
    path, _ = save("npy", tmp_path / "a", sample())
    mapped = np.load(path, mmap_mode="r")
    assert wrap_source(np.load(path, mmap_mode="c")) is None
    assert wrap_source(mapped.copy()) is None
    (tmp_path / "a.npy").unlink()
    np.save(path, sample(seed=1))
    assert wrap_source(mapped) is None


@pytest.mark.parametrize("other", [np.ones(3), [1, 2], "a.npy", None], ids=repr)
def test_other_objects_are_not_wrapped(other):
    assert wrap_source(other) is None


def test_open_zarr_arrays(tmp_path):
    path, _ = save("zarr3-group", tmp_path / "a", sample())
    on_disk = wrap_source(zarr.open_group(path, mode="r")["group/x"])
    assert on_disk.locations() == (f"{path}/group/x",)
    assert_reads(copied(on_disk), sample())
    in_memory = wrap_source(zarr.create_array({}, data=sample(), chunks=(4, 4, 4)))
    assert (in_memory.portable, in_memory.fingerprint()) == (False, None)
    assert_reads(in_memory, sample())


@pytest.mark.parametrize("kind", ["hdf5", "hdf5-gzip"])
def test_h5py_dataset_outlives_a_read_only_file(kind, tmp_path):
    with h5py.File(save(kind, tmp_path / "a", sample())[0]) as file:
        source = wrap_source(file["group/x"])
    assert_reads(copied(source), sample())


def test_h5py_dataset_open_for_writing_gives_its_present_values(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", data=sample())
        source = wrap_source(dataset)
        dataset[...] = sample(seed=1)
        assert not source.portable
        assert_reads(source, sample(seed=1))
    with pytest.raises(ValueError, match="closed"):
        read(source)
    with pytest.raises(ValueError, match="closed"):
        wrap_source(dataset)

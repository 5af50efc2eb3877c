"""Files of every writer, drawn at random, decode as xarray and netCDF4 decode them."""

import dask.array as da
import h5netcdf
import h5py
import netCDF4
import numcodecs
import numpy as np
import pytest
import scipy.io
import xarray as xr
import zarr
from storage_support import assert_reads, assert_same, copied, read

from contractile.storage import open_source, wrap_source
from contractile.storage.decoding import decoding_of

pytestmark = pytest.mark.filterwarnings(
    "ignore::xarray.SerializationWarning", "ignore:.*not used since", "ignore:endian"
)

CLASSIC = ["i1", "i2", "i4", "f4", "f8"]
ALL = [*CLASSIC, "u1", "u2", "u4", "i8", "u8"]
SHAPE, AXES = (5, 3, 7), ("time", "y", "x")


def decoded(source):
    stored = read(source)
    return stored if source.decoding is None else source.decoding.apply(stored)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def draw(rng, dtypes):
    """Stored numbers, with every special one among them, and their attributes."""
    dtype = np.dtype(pick(rng, dtypes))
    values = rng.integers(0 if dtype.kind == "u" else -100, 100, SHAPE).astype(dtype)
    values.flat[:4] = netCDF4.default_fillvals[dtype.str[1:]], 7, 8, 9
    scalar, precision = dtype.type, pick(rng, [np.float32, np.float64])
    options = {
        "scale_factor": precision(rng.uniform(0.01, 3)),
        "add_offset": pick(rng, [precision, precision, np.float64])(273.15),
        "_FillValue": scalar(pick(rng, [7, 101, np.nan if dtype.kind == "f" else 7])),
        "missing_value": pick(rng, [scalar(8), np.array([8, 9], dtype)]),
        "valid_range": np.array([2, 90], dtype),
        "valid_max": scalar(80),
        "_Unsigned": "true" if dtype.kind == "i" else None,
    }
    return values, {
        k: x for k, x in options.items() if rng.random() < 0.3 and x is not None
    }


def by_netcdf4(kind):
    def write(rng, path, values, attributes):
        options = {"fill_value": attributes.pop("_FillValue", None)}
        if kind == "NETCDF4":
            options["endian"] = pick(rng, ["little", "big"])
            options["compression"] = pick(rng, [None, "zlib"])
        with netCDF4.Dataset(path, "w", format=kind) as file:
            lengths = (pick(rng, [None, SHAPE[0]]), *SHAPE[1:])
            for name, length in zip(AXES, lengths, strict=True):
                file.createDimension(name, length)
            if rng.random() < 0.5:  # Records are padded only if they interleave.
                file.createVariable("other", "i1", AXES[:2])[...] = np.ones(SHAPE[:2])
            variable = file.createVariable("t", values.dtype, AXES, **options)
            variable[...] = values
            variable.setncatts(attributes)

    return write


def by_h5netcdf(rng, path, values, attributes):
    with h5netcdf.File(path, "w") as file:
        file.dimensions = dict(zip(AXES, SHAPE, strict=True))
        file.create_variable(
            "t",
            AXES,
            data=values,
            fillvalue=attributes.pop("_FillValue", None),
            compression=pick(rng, [None, "gzip"]),
        ).attrs.update(attributes)


def by_scipy(rng, path, values, attributes):
    with scipy.io.netcdf_file(path, "w", version=pick(rng, [1, 2])) as file:
        lengths = (pick(rng, [None, SHAPE[0]]), *SHAPE[1:])
        for name, length in zip(AXES, lengths, strict=True):
            file.createDimension(name, length)
        variable = file.createVariable("t", values.dtype, AXES)
        variable[:] = values
        for key, value in attributes.items():
            setattr(variable, key, value)


NETCDF = {
    "classic": (CLASSIC, by_netcdf4("NETCDF3_CLASSIC")),
    "64-bit offset": (CLASSIC, by_netcdf4("NETCDF3_64BIT_OFFSET")),
    "64-bit data": (ALL, by_netcdf4("NETCDF3_64BIT_DATA")),
    "netCDF4": (ALL, by_netcdf4("NETCDF4")),
    "h5netcdf": (ALL, by_h5netcdf),
    "scipy": (CLASSIC, by_scipy),
}


def by_xarray(values, attributes):
    data = xr.Dataset({"t": (AXES, values, attributes)})
    return xr.decode_cf(data)["t"].values


def assert_as_xarray(source, values, attributes, also_missing=False):
    with np.errstate(over="ignore"):
        expected, actual = by_xarray(values, attributes), decoded(source)
    if expected.dtype.kind == "f":
        expected = np.where(also_missing, np.nan, expected)
    assert_same(actual, expected)


@pytest.mark.parametrize("writer", NETCDF)
def test_netcdf_files(writer, tmp_path):
    dtypes, write = NETCDF[writer]
    rng = np.random.default_rng(list(NETCDF).index(writer))
    for turn in range(25):
        path = tmp_path / f"{turn}.nc"
        values, attributes = draw(rng, dtypes)
        write(rng, path, values, dict(attributes))
        source = copied(open_source(f"{path}:t"))
        assert_reads(source, values, regions=2)
        assert source.dimensions == AXES
        with netCDF4.Dataset(path) as file, np.errstate(over="ignore"):
            assert wrap_source(file["t"]).decoding == source.decoding
            try:
                mask = np.ma.getmaskarray(file["t"][...])
            except TypeError:  # It cannot give a signed fill value to unsigned numbers.
                assert "_Unsigned" in attributes
                continue
        assert_as_xarray(source, values, attributes, mask)


def test_hdf5_files(tmp_path):
    """The default fill and the valid range are NetCDF's, and mean nothing here."""
    rng = np.random.default_rng(10)
    for turn in range(30):
        values, attributes = draw(rng, ALL)
        path, block = tmp_path / f"{turn}.h5", pick(rng, [None, 1024])
        with h5py.File(path, "w", userblock_size=block) as file:
            stored = values.astype(values.dtype.newbyteorder(pick(rng, "<>")))
            compression = pick(rng, [None, "gzip", "lzf"])
            file.create_dataset("t", data=stored, compression=compression)
            file["t"].attrs.update(attributes)
        source = copied(open_source(f"{path}:t"))
        assert_reads(source, values, regions=2)
        assert_as_xarray(source, values, attributes)


@pytest.mark.parametrize("version", [2, 3])
def test_zarr_stores(version, tmp_path):
    rng = np.random.default_rng(version)
    compressors = {
        2: [None, numcodecs.Blosc(), numcodecs.Zlib()],
        3: [None, zarr.codecs.BloscCodec(), zarr.codecs.ZstdCodec()],
    }
    for turn in range(15):
        values, attributes = draw(rng, ALL)
        path, encoding = tmp_path / f"{turn}.zarr", {"chunks": (2, 3, 4)}
        encoding["compressors"] = pick(rng, compressors[version])
        xr.Dataset({"t": (AXES, values, attributes)}).to_zarr(
            path, zarr_format=version, consolidated=False, encoding={"t": encoding}
        )
        source = copied(open_source(path / "t"))
        assert_reads(source, values, regions=1)
        assert source.dimensions == AXES
        with np.errstate(over="ignore"):
            expected = xr.load_dataset(path, engine="zarr", consolidated=False)["t"]
            assert_same(decoded(source), expected.values)


def test_a_lazy_array_is_decoded_lazily():
    rng = np.random.default_rng(20)
    for _ in range(20):
        values, attributes = draw(rng, CLASSIC)
        values.flat[0] = 1
        if decoding := decoding_of(attributes, values.dtype, "t", netcdf=True):
            lazy = decoding.apply(da.from_array(values, chunks=3))
            assert isinstance(lazy, da.Array)
            assert lazy.dtype == decoding.dtype
            assert_same(lazy.compute(scheduler="sync"), decoding.apply(values))


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        ("f4", {"_FillValue": np.float32("nan")}),
        ("i2", {}),
        ("i2", {"valid_range": np.array([0, 5], "i2")}),
        ("f8", {"scale_factor": 1.0, "add_offset": 0.0, "_FillValue": np.nan}),
        ("u1", {"_Unsigned": "true"}),
        ("f4", {"_FillValue": np.float32("nan"), "missing_value": "none"}),
    ],
    ids=str,
)
def test_nothing_to_decode(dtype, attributes):
    assert decoding_of(attributes, np.dtype(dtype), "t", netcdf=True) is None


def test_a_fill_that_the_result_cannot_hold_is_still_missing():
    attributes = {"scale_factor": np.float32(2), "_FillValue": np.int32(-(2**31) + 1)}
    decoding = decoding_of(attributes, np.dtype("i4"), "t")
    stored = np.array([-(2**31) + 1, 3], "i4")
    assert_same(decoding.apply(stored), np.array([np.nan, 6], "f4"))


def test_several_scale_factors_are_refused():
    with pytest.raises(ValueError, match=r"a\.h5:t has the scale_factor .*not one"):
        decoding_of({"scale_factor": np.array([1.0, 2.0])}, np.dtype("i2"), "a.h5:t")


def write_gappy(file):
    file.createDimension("x", 3)
    file.createVariable("a", "f8", "x", fill_value=-9999)[:] = [1, -9999, 5]
    file.createVariable("unwritten", "f4", "x")
    file.createVariable("counts", "i2", "x")
    packed = file.createVariable("packed", "i2", "x")
    packed[:] = [1000, 2000, 3000]
    packed.setncatts({"scale_factor": 0.01, "valid_max": np.int16(2500)})


GAPPY = {
    "a": np.array([1, np.nan, 5]),
    "unwritten": np.full(3, np.nan, "f4"),
    "counts": np.full(3, -32767, "i2"),
    "packed": np.array([10, 20, np.nan]),
}


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_a_path_and_an_open_variable_agree(kind, tmp_path):
    path = tmp_path / "a.nc"
    with netCDF4.Dataset(path, "w", format=kind) as file:
        write_gappy(file)
        held = {name: wrap_source(file[name]) for name in GAPPY}
        for name, expected in GAPPY.items():
            assert not held[name].portable
            assert_same(decoded(held[name]), expected)
        assert file["packed"][0] == 10
    with pytest.raises(ValueError, match="closed"):
        read(held["a"])
    sources = [{name: open_source(f"{path}:{name}") for name in GAPPY}]
    for library in [netCDF4.Dataset, h5netcdf.File][: 1 + (kind == "NETCDF4")]:
        with library(path, "r") as file:
            sources.append({name: wrap_source(file[name]) for name in GAPPY})
    for each in sources:
        for name, expected in GAPPY.items():
            assert_same(decoded(copied(each[name])), expected)


def test_a_variable_whose_owner_has_turned_decoding_off(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        write_gappy(file)
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        file.set_auto_maskandscale(False)
        for name in GAPPY:
            assert_same(decoded(wrap_source(file[name])), file[name][...])


def test_a_variable_in_memory_is_not_taken_for_the_file_of_its_name(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        write_gappy(file)
    with netCDF4.Dataset(tmp_path / "a.nc", "a", diskless=True) as file:
        file["a"][:] = [7, 8, 9]
        assert_same(decoded(wrap_source(file["a"])), np.array([7.0, 8, 9]))


@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_a_short_variable_is_filled_as_netcdf_fills_it(dtype, tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", None)
        file.createVariable("short", dtype, "time")[:2] = [1, 2]
        file.createVariable("long", dtype, "time")[:5] = np.arange(5)
    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        file.set_auto_mask(False)
        assert_reads(open_source(f"{tmp_path}/a.nc:short"), file["short"][...])


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_a_file_that_was_packed_anew_is_not_decoded_the_old_way(kind, tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w", format=kind) as file:
        write_gappy(file)
    source = open_source(f"{tmp_path}/a.nc:packed")
    with netCDF4.Dataset(tmp_path / "a.nc", "a") as file:
        file["packed"].scale_factor = 0.02
    with pytest.raises(ValueError, match="has changed since it was opened"):
        read(source)


@pytest.mark.parametrize("kind", ["CLASSIC", "64BIT_OFFSET", "64BIT_DATA"])
def test_a_cut_netcdf3_file_is_refused(kind, tmp_path):
    path = tmp_path / "a.nc"
    by_netcdf4(f"NETCDF3_{kind}")(np.random.default_rng(0), path, np.ones(SHAPE), {})
    data = path.read_bytes()
    for length in (len(data) - 1, len(data) // 2, 40, 5):
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match=r"a\.nc(:t)? is truncated"):
            open_source(f"{path}:t")


def test_a_netcdf3_file_that_was_streamed_counts_its_records(tmp_path):
    path = tmp_path / "a.nc"
    with scipy.io.netcdf_file(path, "w") as file:
        file.createDimension("time", None)
        file.createVariable("t", "i4", ("time",))[:] = np.arange(5)
    path.write_bytes(b"CDF\1" + b"\xff" * 4 + path.read_bytes()[8:])
    assert_reads(open_source(f"{path}:t"), np.arange(5, dtype="i4"))

"""Packed and missing values are xarray's, in every format and by every way to open."""

import json
from pathlib import Path

import h5netcdf
import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

import contractile as ct
import contractile.xarray as cx
from contractile.dask_interop import as_lazy
from contractile.ir.digests import Digests

pytestmark = pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")

CLASSIC = ["i1", "i2", "i4", "f4", "f8"]
AXES, SHAPE = ("time", "x"), (3, 8)
NAN = np.nan


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def same(found, expected, note=""):
    assert_array_equal(np.asarray(found), expected, strict=True, err_msg=str(note))


def write_netcdf(path, values, attributes, start=0, kind="NETCDF4"):
    attributes = dict(attributes)
    with netCDF4.Dataset(path, "w", format=kind) as file:
        axes = AXES[: values.ndim]
        for name, length in zip(axes, values.shape, strict=True):
            file.createDimension(name, length)
        file.createVariable("time", "i4", "time")[:] = start + np.arange(len(values))
        fill = attributes.pop("_FillValue", None)
        variable = file.createVariable("t", values.dtype, axes, fill_value=fill)
        variable[...] = values
        variable.setncatts(attributes)
    return f"{path}:t"


def write_classic(path, values, attributes, start=0):
    return write_netcdf(path, values, attributes, start, "NETCDF3_CLASSIC")


def write_hdf5(path, values, attributes, start=0):
    with h5py.File(path, "w") as file:
        file["time"] = start + np.arange(len(values))
        file["x"] = np.arange(values.shape[1])
        file["t"] = values
        file["t"].attrs.update(attributes)
        for axis, name in enumerate(AXES):
            file[name].make_scale(name)
            file["t"].dims[axis].attach_scale(file[name])
    return f"{path}:t"


def zarr_writer(version):
    def write(path, values, attributes, start=0):
        time = start + np.arange(len(values))
        dataset = xr.Dataset({"t": (AXES, values, attributes)}, {"time": time})
        dataset.to_zarr(path, zarr_format=version, consolidated=False)
        return f"{path}/t"

    return write


def write_zarr_2(path, values, fill_value=0, **attributes):
    """Write as Zarr alone does, with the names that xarray needs."""
    group = zarr.open_group(path, zarr_format=2)
    group.create_array(
        "time", data=np.arange(len(values)), attributes={"_ARRAY_DIMENSIONS": ["time"]}
    )
    attributes["_ARRAY_DIMENSIONS"] = ["time"]
    return group.create_array(
        "t", data=values, fill_value=fill_value, attributes=attributes
    )


FORMATS = {
    "netcdf3": (".nc", write_classic, "netcdf4"),
    "netcdf4": (".nc", write_netcdf, "netcdf4"),
    "hdf5": (".h5", write_hdf5, "h5netcdf"),
    "zarr2": (".zarr", zarr_writer(2), "zarr"),
    "zarr3": (".zarr", zarr_writer(3), "zarr"),
}


def draw(rng, dtypes):
    """Draw stored numbers, and attributes under which all but the fills are valid."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    dtype = np.dtype(pick(*dtypes))
    values = rng.integers(1 if dtype.kind == "u" else -100, 100, SHAPE).astype(dtype)
    # Given a factor in single precision, xarray misses a double that it cannot hold.
    fills = {"f4": (1e20, -999.9, NAN), "f8": (-999, NAN)}
    fill = pick(*fills.get(dtype.str[1:], (7, 101)))
    values.flat[:3] = 0, 8, 9
    attributes, first, second = {}, *(pick(np.float32, np.float64) for _ in range(2))
    neutral = rng.random() < 0.3
    if rng.random() < 0.6:
        attributes["scale_factor"] = first(1 if neutral else pick(0.01, -0.3, 2.5))
    if rng.random() < 0.5:
        offset = 0 if neutral else pick(477.66, -3, 0)
        attributes["add_offset"] = pick(first, first, second)(offset)
    if rng.random() < 0.5:
        attributes["_FillValue"] = values.flat[3] = dtype.type(fill)
    if rng.random() < 0.3:
        attributes["missing_value"] = pick(dtype.type(8), np.float64(8), np.int32(8))
    if dtype.kind == "i" and rng.random() < 0.15:
        attributes["_Unsigned"] = "true"
    elif rng.random() < 0.6:
        ends = np.array([1 if dtype.kind == "u" else -100, 100]) - [1, 0]
        unpacked = ends * attributes.get("scale_factor", 1)
        unpacked = np.sort(unpacked + attributes.get("add_offset", 0))
        ranges = [ends.astype(dtype), ends.astype("i4")]
        if dtype.kind != "f":
            ranges += [unpacked.astype(second)] * 2
        limits = pick(*ranges)
        pair = {"valid_min": limits[0], "valid_max": limits[1]}
        attributes |= pick({"valid_range": limits}, pair)
    return values, attributes


def opened_objects(path, kind):
    """Yield the variable as each library that reads the format opens it."""
    if kind.startswith("zarr"):
        yield zarr.open_array(f"{path}/t", mode="r")
        return
    libraries = {"netcdf3": [netCDF4.Dataset], "hdf5": [h5py.File]}
    for library in libraries.get(kind, [netCDF4.Dataset, h5netcdf.File, h5py.File]):
        with library(path, "r") as file:
            yield file["t"]


def is_ambiguous(name):
    try:
        ct.open(name)
    except ValueError as error:
        assert "valid range" in str(error)
        return True
    return False


@pytest.mark.parametrize("kind", FORMATS)
def test_random_files(kind):
    suffix, write, engine = FORMATS[kind]
    dtypes = CLASSIC if kind == "netcdf3" else [*CLASSIC, "u1", "u2", "u4", "i8"]
    options = {"engine": engine} | ({"consolidated": False} if engine == "zarr" else {})
    rng, names, parts = np.random.default_rng(list(FORMATS).index(kind)), [], []
    for turn in range(16 if engine == "zarr" else 30):
        values, attributes = note = draw(rng, dtypes)
        path = f"{turn}{suffix}"
        name = write(path, values, attributes, len(values) * turn)
        with xr.open_dataset(path, **options) as dataset:
            through_xarray = cx.compute(dataset.t)
            expected = dataset.t.values
        same(through_xarray, expected, note)
        same(ct.open(name, decode=False), values, note)
        same(ct.open(name, decode=True), expected, note)
        if is_ambiguous(name):
            assert {np.ravel(x).dtype for x in attributes.values()} - {values.dtype}
            continue
        same(ct.open(name), expected, note)
        same(cx.compute(cx.open(name)), expected, note)
        for variable in opened_objects(path, kind):
            same(ct.compute(variable), expected, note)
        names.append(name)
        parts.append(expected)
    assert len(names) > turn * 0.7
    same(ct.open(names), np.concatenate(parts))
    same(cx.compute(cx.open(names[::-1])), np.concatenate(parts))


PACKING = {"scale_factor": np.float32(0.01), "add_offset": np.float32(477.66)}
STORED = np.int16([-32768, -32766, -19000, -12766, -12765, 200])
"""149.98, 150, 287.66, 350, 350.01 and 479.66."""


@pytest.mark.parametrize("write", [write_netcdf, write_classic])
@pytest.mark.parametrize(
    ("attributes", "valid"),
    [
        ({"valid_range": np.float32([150, 350])}, [1, 2, 3]),
        ({"valid_min": 150.0, "valid_max": 350.0}, [1, 2, 3]),
        ({"valid_max": np.float32(300.005)}, [0, 1, 2]),
        ({"valid_range": [0.0, 400.0]}, [0, 1, 2, 3, 4]),
        (
            {"valid_range": [605.32, 700.0], "scale_factor": np.float32(-0.01)},
            [2, 3],
        ),
        ({"valid_range": np.int16([150, 350])}, [5]),
        ({"valid_range": np.int32([-20000, 100])}, [2, 3, 4]),
        ({"valid_range": [-32767.0, 32767.0]}, [1, 2, 3, 4, 5]),
        ({"valid_range": np.int16([0, -1])}, range(6)),
    ],
    ids=str,
)
def test_a_valid_range_is_in_the_units_of_its_type(write, attributes, valid):
    name = write("a.nc", STORED, PACKING | attributes)
    unmasked = xr.load_dataset("a.nc").t.values
    expected = np.full_like(unmasked, NAN)
    expected[valid] = unmasked[valid]
    same(ct.open(name), expected)


@pytest.mark.parametrize(
    ("values", "attributes"),
    [
        (STORED, PACKING | {"valid_range": [150, 350]}),
        (np.float32([280, 290]), {"valid_range": np.int8([-127, 127])}),
        (np.float32([2, 3]), {"scale_factor": 100.0, "valid_range": [150.0, 350.0]}),
    ],
)
def test_a_range_that_can_mean_two_things_needs_a_choice(values, attributes):
    name = write_netcdf("a.nc", values, attributes)
    for opener in (ct.open, cx.open):
        with pytest.raises(ValueError, match="a.nc:t has a valid range.*decode=True"):
            opener(name)
        same(opener(name, decode=True), xr.load_dataset("a.nc").t.values)
        same(opener(name, decode=False), values)


@pytest.mark.parametrize("dtype", ["f4", "i2", "c8"])
def test_the_default_fill_value_of_zarr_2(dtype):
    values = np.array([0, 1, 0, 3], dtype)
    array = write_zarr_2("g.zarr", values)
    in_memory = write_zarr_2(zarr.storage.MemoryStore(), values)
    for held in (array, in_memory):
        same(ct.compute(held), values)
    masked = xr.open_zarr("g.zarr", consolidated=False).t.values
    assert np.isnan(masked[0])
    for opener in (
        ct.open,
        cx.open,
        lambda x, **more: ct.open([x], stack=True, **more)[0],
    ):
        with pytest.raises(ValueError, match="t has the fill .*decode=True.*=False"):
            opener("g.zarr/t")
        same(opener("g.zarr/t", decode=False), values)
        same(opener("g.zarr/t", decode=True), masked)
    with pytest.raises(ValueError, match="decode=True"):
        ct.einsum("i->", "g.zarr/t")
    same(cx.open("g.zarr/t", decode=True).time, np.arange(4))


def test_a_zero_that_is_declared_missing_is_not_in_doubt():
    for n, key in enumerate(["_FillValue", "missing_value"]):
        array = write_zarr_2(f"{n}.zarr", np.float32([0, 1]), **{key: 0})
        for opened in (ct.open(f"{n}.zarr/t"), ct.asarray(array)):
            same(opened, np.float32([NAN, 1]))


@pytest.mark.parametrize("fill", [1e20, -999.9, 9.96921e36, 1e-30])
@pytest.mark.parametrize("key", ["_FillValue", "missing_value"])
def test_a_fill_value_in_json_masks_the_nearest_float(key, fill):
    values, expected = np.float32([fill, 1, 0]), np.float32([NAN, 1, 0])
    write_zarr_2("2.zarr", values, fill if key == "_FillValue" else None, **{key: fill})
    zarr.create_array("3.zarr", data=values, attributes={key: fill})
    assert json.loads(Path("2.zarr/t/.zattrs").read_text())[key] != values[0].item()
    for path in ("2.zarr/t", "3.zarr"):
        same(ct.open(path), expected)
        same(ct.compute(zarr.open_array(path)), expected)
    same(cx.open("2.zarr/t"), expected)


@pytest.mark.parametrize(
    ("values", "missing", "expected"),
    [
        (np.float32([1e20, 1]), np.float64(1e20), [NAN, 1]),
        (np.float64([1e20, np.float32(1e20), 1]), np.float32(1e20), [NAN, NAN, 1]),
        (np.float32([np.inf, 0]), np.float64([1e300, 1e-300]), [np.inf, 0]),
    ],
)
def test_a_missing_value_of_another_precision(values, missing, expected):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("t", data=values).attrs["missing_value"] = missing
    same(ct.open("a.h5:t"), np.array(expected, values.dtype))


def test_zarr_2_masks_its_own_fill_value_beside_the_attribute():
    write_zarr_2("g.zarr", np.float32([-1, -2, 0]), -1, _FillValue=-2)
    same(ct.open("g.zarr/t"), np.float32([NAN, NAN, 0]))


@pytest.mark.parametrize("kind", FORMATS)
def test_neutral_packing_gives_floats_that_do_not_wrap(kind):
    suffix, write, _ = FORMATS[kind]
    packing = {"scale_factor": 1.0, "add_offset": 0.0}
    name = write(f"a{suffix}", np.int16([[300, 400]]), packing)
    same(ct.open(name) ** 2, np.float64([[90000, 160000]]))


def test_stored_numbers_keep_their_packing():
    for n, offset in enumerate([1.0, 1.0, 2.0]):
        write_netcdf(f"{n}.nc", STORED, PACKING | {"add_offset": offset}, 10 * n)
    raw = cx.open(["0.nc", "1.nc"], decode=False)
    same(xr.decode_cf(cx.compute(raw).to_dataset()).t, cx.open(["0.nc", "1.nc"]).values)
    with pytest.raises(ValueError, match="2.nc:t .* its add_offset is 2.0, not 1.0"):
        cx.open("*.nc", decode=False)


def test_a_result_that_xarray_writes_is_not_masked_by_the_range_of_its_input():
    limits = {"valid_range": np.float32([150, 350])}
    t = cx.open(write_netcdf("a.nc", np.float32([280, 290, 400]), limits))
    t.copy(data=t.data - 285).to_netcdf("anomaly.nc")
    same(ct.open("anomaly.nc:t"), np.float32([-5, 5, NAN]))


def programs_of_stopped_jobs():
    fills = {"_FillValue": np.int16(200), "missing_value": np.int16(7)}
    limits = {"valid_range": np.int16([-20000, 300])}
    packed = write_netcdf("a.nc", STORED, PACKING | fills | limits)
    neutral = write_netcdf("b.nc", np.ones(2), {"scale_factor": 1.0, "add_offset": 0.0})
    write_zarr_2("g.zarr", np.int16([0, 1]))
    with xr.open_dataset("a.nc", chunks={}) as dataset:
        arrays = [ct.open(x, decode=True) for x in (packed, neutral, "g.zarr/t")]
        nodes = [as_lazy(x, "").node for x in (*arrays, dataset.t.data)]
    return [Digests(lambda load: "").of(node) for node in nodes]


def test_a_decoding_that_gives_the_same_values_is_the_same_program():
    """Commit 7227f2b gave these digests, which the records of its jobs hold."""
    assert programs_of_stopped_jobs() == [
        "393e6bdc797ec5786a64ebab",
        "3cca65f8c9be196969fea8e4",
        "1405a15e2e290bafd534a0cc",
        "f3c74197e9d0a2da99645107",
    ]

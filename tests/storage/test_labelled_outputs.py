"""NetCDF files and Zarr groups as outputs, as their own libraries open them."""

import os

import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from strategies import assert_same
from test_resuming import interrupted

import contractile as ct
from contractile.storage import Labels, Output, StoredCoordinate, slices
from contractile.storage.input_changes import Inputs
from contractile.storage.outputs.publishing import check_targets, publishing
from contractile.storage.regions import cut, whole
from contractile.storage.scratch_folders import scratch_folder

A, B = (np.arange(n * 17.0).reshape(n, 17) % 7 - 3 for n in (23, 11))
VALUES = np.arange(30.0).reshape(5, 6)
DAYS = {"units": "days since 2001-02-03", "calendar": "standard"}
COORDINATES = {
    "time": StoredCoordinate(("time",), np.arange(5), DAYS),
    "site": StoredCoordinate(("site",), np.array(["a", "é", "ccc", "", "e", "f"])),
    "height": StoredCoordinate(
        ("site",), np.arange(6.0), {"_FillValue": np.float64(2)}
    ),
    "dry": StoredCoordinate(("site",), np.arange(6) > 2),
    "run": StoredCoordinate((), np.array(7)),
}
EXPECTED = xr.DataArray(
    VALUES,
    dims=("time", "site"),
    coords={
        "time": np.datetime64("2001-02-03", "ns") + np.arange(5).astype("m8[D]"),
        "site": ["a", "é", "ccc", "", "e", "f"],
        "height": ("site", [0, 1, np.nan, 3, 4, 5]),
        "dry": ("site", np.arange(6) > 2),
        "run": 7,
    },
    attrs={"units": "K", "level": 2.5},
)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def labels(name, **changes):
    attributes = {"units": "K", "level": np.float32(2.5)}
    coordinates = {**COORDINATES, **changes}
    return Labels(name, ("time", "site"), attributes, coordinates, {"title": "t"})


def store(variables, stop_after=None, overwrite=False, resume=False, **options):
    """``variables`` are targets, labels and values. Returns how many tiles it wrote."""
    options |= {"overwrite": overwrite, "resume": resume}
    outputs = [
        Output(target, x.shape, x.dtype, chunks=(4,) * x.ndim, labels=named, **options)
        for target, named, x in variables
    ]
    check_targets(outputs, [])
    written, jobs = 0, [{"job": "one"}] * len(outputs)
    with publishing(
        outputs, jobs, Inputs([]), scratch_folder(outputs[0].default_scratch)
    ):
        # The last variable goes first, so that a stop may leave work of it alone.
        for output, (*_, x) in list(zip(outputs, variables, strict=True))[::-1]:
            tiles = (
                set() if output.complete else set(cut(whole(x.shape), (4,) * x.ndim))
            )
            for tile in sorted(tiles - set(output.journal.finished())):
                if written == stop_after:
                    raise KeyboardInterrupt
                output.target.write(tile, x[(*slices(tile), ...)])
                output.journal.mark([tile])
                written += 1
    return written


def opened(path):
    if path.endswith(".nc"):
        found = xr.load_dataset(path, engine="netcdf4")
        xr.testing.assert_identical(found, xr.load_dataset(path, engine="h5netcdf"))
        return found
    return xr.open_zarr(path, consolidated=True).load()


def assert_holds(path, **factors):
    arrays = {name: EXPECTED.copy(data=VALUES * x) for name, x in factors.items()}
    xr.testing.assert_identical(opened(path), xr.Dataset(arrays, attrs={"title": "t"}))


@pytest.mark.parametrize("several_hosts", [False, True])
@pytest.mark.parametrize("target", ["o.nc", "o.zarr", "o.zarr/{}"])
def test_two_variables_are_stopped_resumed_and_opened(target, several_hosts):
    path = target.partition("/")[0]
    job = [(target.format(x), labels(x), VALUES * n) for n, x in enumerate("uv", 1)]
    with pytest.raises(KeyboardInterrupt):
        store(job, stop_after=3, several_hosts=several_hosts)
    assert not os.path.isfile(path) and not os.path.exists(f"{path}/zarr.json")
    assert store(job, resume=True) == 5
    assert_holds(path, u=1, v=2)
    assert store(job, resume=True) == 0
    assert os.listdir() == [path]


@pytest.mark.parametrize("path", ["o.nc", "o.zarr"])
def test_a_file_or_group_is_replaced_whole(path):
    store([(path, Labels("old", ("time",)), np.ones(3))])
    job = [(path, labels("u"), VALUES)]
    with pytest.raises(FileExistsError, match="not this job's output"):
        store(job, resume=True)
    with pytest.raises(KeyboardInterrupt):
        store(job, stop_after=1, overwrite=True)
    assert list(opened(path)) == ["old"]
    with pytest.raises(ValueError, match="output layout has changed"):
        store([(path, labels("v"), VALUES)], resume=True)
    store(job, resume=True)
    assert_holds(path, u=1)


def test_a_group_of_the_users_is_added_to_but_never_replaced():
    theirs = xr.Dataset({"w": EXPECTED.drop_vars(["site", "height"])})
    with pytest.warns(UserWarning, match="Consolidated"):
        theirs.to_zarr("g.zarr", encoding={"time": DAYS})
    time = StoredCoordinate(
        ("time",), np.arange(5), dict(zarr.open("g.zarr")["time"].attrs)
    )
    with pytest.raises(FileExistsError, match="never replaced"):
        store([("g.zarr", labels("u"), VALUES)], overwrite=True)
    for factor in (2, 3):
        store([("g.zarr/u", labels(None, time=time), factor * VALUES)], overwrite=True)
        assert_holds("g.zarr", w=1, u=factor)
    for other in (np.arange(1, 6), time.attributes), (time.values, {"units": "s"}):
        with pytest.raises(ValueError, match="another coordinate time"):
            store(
                [
                    (
                        "g.zarr/v",
                        labels(None, time=StoredCoordinate(("time",), *other)),
                        VALUES,
                    )
                ]
            )
    with pytest.raises(ValueError, match="dimension time has length 5"):
        store([("g.zarr/v", Labels(dims=("time",)), np.ones(3))])
    assert_holds("g.zarr", w=1, u=3)


def test_a_group_on_an_object_store(s3_bucket):
    url = f"{s3_bucket}/labelled/g.zarr"
    named = Labels("u", ("time", "site"), coordinates={"time": COORDINATES["time"]})
    job = [(url, named, VALUES), (f"{url}/v", named, 2 * VALUES)]
    store(job)
    assert store(job[:1], resume=True) == 0
    store([(f"{url}/v", named, 3 * VALUES)], overwrite=True, hidden_inputs=True)
    found = opened(url)
    assert_same(found.u.values, VALUES)
    assert_same(found.v.values, 3 * VALUES)
    assert_same(found.time.values, EXPECTED.time.values)


@pytest.mark.parametrize("path", ["o.nc", "o.zarr"])
def test_dtypes_and_shapes(path):
    arrays = {f"as_{x}": (VALUES % 7).astype(x) for x in ("f4", "i8", "u1", "bool")}
    arrays |= {"scalar": np.array(3.0), "empty": np.ones((0, 3)), "x": VALUES}
    dims = {"x": ("y", "x")}  # named like a dimension, but no coordinate
    store([(path, Labels(x, dims.get(x)), values) for x, values in arrays.items()])
    found = opened(path)
    for name, values in arrays.items():
        assert_same(found[name].values, values)


@pytest.mark.parametrize(
    ("target", "source"),
    [("o.nc", "o.nc:result"), ("o.nc:p", "o.nc:p"), ("g.zarr/p", "g.zarr/p")],
)
def test_a_job_is_stored_and_resumed(target, source):
    interrupted(lambda: ct.einsum("ik,jk->ij", A, B), target)
    ct.store(ct.einsum("ik,jk->ij", A, B), target, resume=True)
    assert_same(ct.compute(ct.open(source)), A @ B.T)
    with pytest.raises(ValueError, match="which the result reads"):
        ct.store(ct.open(source) + 1, target, overwrite=True)


def test_workers_write_one_file_that_netcdf_can_add_to(client):
    result = ct.einsum("ik,jk->ij", A, B, chunks=5)
    ct.store([result, result + 1, result], ["o.nc:p", "o.nc:q", "g.zarr/p"])
    with netCDF4.Dataset("o.nc", "a") as file:
        file.createVariable("r", "f8", ("p_0",))[:] = 1
    assert_same(opened("o.nc").p.values, A @ B.T)
    assert_same(opened("o.nc").q.values, A @ B.T + 1)
    assert_same(opened("g.zarr").p.values, A @ B.T)


def test_a_staged_file_that_was_cut_short_is_made_again():
    job = [("o.nc", labels("u"), VALUES)]
    with pytest.raises(KeyboardInterrupt):
        store(job, stop_after=2)
    (attempt,) = (x for x in os.listdir("o.nc.partial") if x.startswith("attempt"))
    os.truncate(f"o.nc.partial/{attempt}/data", 500)
    assert store(job, resume=True) == 4
    assert_holds("o.nc", u=1)


OTHER_RUN = labels("v", run=StoredCoordinate((), np.array(8)))
DATES = labels("u", run=StoredCoordinate((), np.array("2001", "M8[s]")))


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ([("o.nc", None, VALUES + 1j)], "NetCDF has no dtype complex128"),
        ([("o.nc", None, VALUES.astype("f2"))], "NetCDF has no dtype float16"),
        ([("o.npy", labels("u"), VALUES)], "cannot hold labels"),
        ([("memory://o.nc", None, VALUES)], "object store"),
        ([("o.zarr", Labels("../u"), VALUES)], "cannot name a variable"),
        ([("o.nc:a\x1bb", None, VALUES)], "control characters"),
        ([("o.nc:d\udce9", None, VALUES)], "not UTF-8"),
        ([("o.zarr/u", Labels(dims=("x",)), VALUES)], "but the dimensions"),
        ([("o.nc", labels("u"), VALUES.T)], "dimension time has length 5"),
        ([("o.nc", labels("run"), VALUES)], "named run"),
        ([("o.nc", None, VALUES)] * 2, "named result"),
        ([("o.zarr/u", None, VALUES)] * 2, "named u"),
        ([("o.nc", DATES, VALUES)], "real numbers and strings"),
        ([("o.nc", Labels(attributes={"a": None}), VALUES)], "cannot write"),
        ([("o.zarr", Labels(group_attributes={"a": {1}}), VALUES)], "attribute a"),
        ([("o.zarr/u", None, VALUES), ("o.zarr", None, VALUES)], "overlap"),
        *(
            ([(x, labels("u"), VALUES), (y, OTHER_RUN, VALUES)], "coordinate run")
            for x, y in [("o.nc",) * 2, ("o.zarr",) * 2, ("o.zarr/u", "o.zarr/v")]
        ),
    ],
)
def test_what_cannot_be_stored_is_refused_before_any_work(job, message):
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        store(job, stop_after=0)
    assert os.listdir() == []


def test_what_is_no_group_in_format_3_is_left_alone():
    zarr.create_array("a.zarr", data=VALUES)
    zarr.open_group("old.zarr", zarr_format=2)
    with pytest.raises(ValueError, match="is not a Zarr group"):
        ct.store(VALUES, "a.zarr/u", overwrite=True)
    with pytest.raises(ValueError, match="format 2"):
        ct.store(VALUES, "old.zarr/u")


def test_a_new_group_is_not_left_by_a_job_that_did_nothing():
    with pytest.raises(KeyboardInterrupt):
        store([(f"g.zarr/{x}", None, VALUES) for x in "uv"], stop_after=0)
    assert os.listdir() == []

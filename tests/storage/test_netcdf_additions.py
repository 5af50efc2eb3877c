"""A variable goes into a NetCDF file that exists, and all else in the file stays."""

import os
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import xarray as xr
from strategies import assert_same
from test_resuming import interrupted
from test_stored_formats import counting

import contractile as ct
import contractile.xarray
from contractile.cli import main
from contractile.storage.outputs import file_output

A, B = (np.arange(n * 17.0).reshape(n, 17) % 7 - 3 for n in (23, 11))
VALUES = np.arange(12.0).reshape(3, 4)
FIELD = xr.DataArray(
    VALUES,
    dims=("time", "site"),
    coords={
        "time": np.datetime64("2001-02-03", "ns") + np.arange(3).astype("m8[D]"),
        "site": ["a", "é", "ccc", "d"],
        "height": ("site", [0, 1, np.nan, 3]),
    },
    attrs={"units": "K"},
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def by_netcdf4(kind="NETCDF4"):
    with netCDF4.Dataset("d.nc", "w", format=kind) as file:
        file.title = "theirs"
        file.createDimension("time", None)
        file.createDimension("site", 4)
        file.createDimension("unused", 7)
        a = file.createVariable("a", "i2", ("time", "site"), zlib=True, fill_value=-9)
        a.scale_factor = 0.5
        a[:] = VALUES
        file.createVariable("b", "f4", ("site",))[:] = 2
        if kind == "NETCDF4":
            group = file.createGroup("inner")
            group.createDimension("own", 2)
            group.createVariable("g", "f8", ("own", "site"))[:] = 5
            names = group.createVariable("names", str, ("own",))
            names[:] = np.array(["x", "yy"], object)


def by_xarray(engine="netcdf4"):
    data = xr.Dataset({"a": FIELD, "b": FIELD + 1}, attrs={"title": "theirs"})
    data.to_netcdf("d.nc", engine=engine)


def by_contractile():
    contractile.xarray.store(xr.Dataset({"a": FIELD, "b": FIELD + 1}), "d.nc")


def described(without=()):
    """All that netCDF-C finds in the file."""

    def of(group):
        found = {"attributes": repr(group.__dict__)}
        found |= {x: of(inner) for x, inner in group.groups.items()}
        for name, x in group.dimensions.items():
            found[f"dimension {name}"] = (len(x), x.isunlimited())
        for name, x in group.variables.items():
            found[name] = repr((x.dimensions, x.dtype, x.__dict__, x.filters(), x[...]))
        return found

    with netCDF4.Dataset("d.nc") as file:
        return {key: x for key, x in of(file).items() if key not in without}


def stored(name):
    with netCDF4.Dataset("d.nc") as file:
        values = np.asarray(file[name][...])
    assert_same(ct.compute(ct.open(f"d.nc:{name}")), values)
    return values


MAKERS = {
    "netCDF4": by_netcdf4,
    "classic model": lambda: by_netcdf4("NETCDF4_CLASSIC"),
    "xarray": by_xarray,
    "h5netcdf": lambda: by_xarray("h5netcdf"),
    "contractile": by_contractile,
}
OWN = ("c", "dimension c_0", "dimension c_1")


@pytest.mark.parametrize("maker", MAKERS)
def test_a_variable_is_added_and_replaced_and_the_rest_stays(maker):
    MAKERS[maker]()
    before = described()
    ct.store(ct.asarray(A) @ B.T, "d.nc:c")
    assert_same(stored("c"), A @ B.T)
    assert described(OWN) == before
    with pytest.raises(FileExistsError, match="to replace only c in it"):
        ct.store(A, "d.nc:c")
    for values in (A @ B.T + 1, B.astype("f4"), A[0], np.array(3.0)):
        ct.store(values, "d.nc:c", overwrite=True)
        assert_same(stored("c"), values)
        assert described(OWN) == before
    assert os.listdir() == ["d.nc"]
    with netCDF4.Dataset("d.nc", "a") as file:
        file.createDimension("later", 2)
        file.createVariable("z", "f8", ("later",))[:] = 1
    assert described((*OWN, "z", "dimension later")) == before


@pytest.mark.parametrize("maker", MAKERS)
def test_a_variable_of_the_files_own_is_replaced(maker):
    MAKERS[maker]()
    # An unlimited dimension is only as long as its variables.
    before = described(["a", "dimension time"])
    ct.store(A, "d.nc:a", overwrite=True)
    assert_same(stored("a"), A)
    assert (
        described(["a", "dimension time", "dimension a_0", "dimension a_1"]) == before
    )


@pytest.mark.parametrize("maker", ["xarray", "h5netcdf", "contractile"])
def test_a_labelled_variable_shares_the_files_coordinates(maker):
    MAKERS[maker]()
    expected = xr.load_dataset("d.nc")
    expected["c"] = expected.a.assign_coords(depth=("site", [4, 3, 2, 1])) > 3
    expected["b"] = -expected.b
    contractile.xarray.store(expected.c, "d.nc:c")
    contractile.xarray.store(expected.b, "d.nc:b", overwrite=True)
    for engine in ("netcdf4", "h5netcdf"):
        xr.testing.assert_identical(xr.load_dataset("d.nc", engine=engine), expected)


@pytest.mark.parametrize("name", ["a", "c"])
def test_a_labelled_variable_takes_an_unlimited_dimension(name):
    by_netcdf4()
    before, field = described([name]), FIELD.drop_vars("height").rename(name)
    contractile.xarray.store(field, f"d.nc:{name}", overwrite=True)
    assert described([name, "time", "site"]) == before
    xr.testing.assert_identical(xr.load_dataset("d.nc")[name], field)


def test_coordinates_that_only_the_replaced_variable_has_go_with_it():
    first = FIELD.assign_coords(run=1)
    second = FIELD[:2, ::-1].assign_coords(run=2).rename("c")
    xr.Dataset({"c": first}, attrs={"title": "theirs"}).to_netcdf("d.nc")
    contractile.xarray.store(second, "d.nc:c", overwrite=True)
    expected = xr.Dataset({"c": second}, attrs={"title": "theirs"})
    xr.testing.assert_identical(xr.load_dataset("d.nc"), expected)


def test_the_command_keeps_the_rest():
    by_netcdf4()
    before = described()
    np.save("a.npy", A)
    for flags in ([], ["--overwrite"]):
        assert (
            main(["einsum", "ik,jk->ij", "a.npy", "a.npy", "-o", "d.nc:c", *flags]) == 0
        )
        assert_same(stored("c"), A @ A.T)
        assert described(OWN) == before


def test_a_file_that_is_open_for_reading_is_added_to():
    by_xarray()
    with xr.open_dataset("d.nc", engine="h5netcdf") as held:
        ct.store(A, "d.nc:c")
        assert_same(held.a.values, VALUES)
    assert_same(stored("c"), A)


def test_a_file_that_is_open_for_writing_is_refused():
    by_netcdf4()
    with netCDF4.Dataset("d.nc", "a") as file:
        with pytest.raises(OSError, match="open for writing"):
            ct.store(A, "d.nc:c")
        file["b"][:] = 7
    assert_same(stored("b"), np.full(4, 7, "f4"))


def classic():
    xr.Dataset({"a": FIELD}).to_netcdf("d.nc", format="NETCDF3_64BIT")


@pytest.mark.parametrize(
    ("make", "result", "target", "message"),
    [
        (classic, FIELD, "d.nc:c", "NetCDF-3"),
        (lambda: Path("d.nc").write_text("x"), FIELD, "d.nc:c", "not a NetCDF file"),
        (by_xarray, FIELD[:2], "d.nc:a", "dimension time has length 3, not 2"),
        (by_xarray, FIELD[::-1], "d.nc:c", "another coordinate time"),
        (by_xarray, FIELD.assign_coords(b=1), "d.nc:c", "another coordinate b"),
        (by_xarray, xr.DataArray(A[0], dims="b"), "d.nc:c", "b, which is no dimension"),
        (by_xarray, xr.DataArray(A), "d.nc:time", "coordinate of a dimension"),
        (by_netcdf4, xr.DataArray(A), "d.nc:inner", "group named inner"),
        (MAKERS["classic model"], xr.DataArray([1]), "d.nc:c", "no dtype int64"),
        (MAKERS["classic model"], xr.DataArray(A[:0]), "d.nc:c", "no empty arrays"),
        (by_xarray, FIELD.rename("a"), "d.nc", "holds b, which no job.*d.nc:a"),
        (by_netcdf4, FIELD, "d.nc", "holds a, b, inner, which no job"),
        (classic, FIELD, "d.nc", "holds a, .*which no job"),
    ],
)
@pytest.mark.parametrize("resume", [False, True])
def test_what_would_harm_the_rest_is_refused(make, result, target, message, resume):
    make()
    before = Path("d.nc").read_bytes()
    with pytest.raises((ValueError, FileExistsError), match=message):
        contractile.xarray.store(result, target, overwrite=True, resume=resume)
    assert Path("d.nc").read_bytes() == before
    assert os.listdir() == ["d.nc"]


def test_a_whole_file_is_replaced_if_jobs_wrote_it_or_all_its_variables_are_new():
    by_xarray()
    new = xr.Dataset({"a": FIELD[:2], "b": FIELD[:2]})
    contractile.xarray.store(new, "d.nc", overwrite=True)
    xr.testing.assert_identical(xr.load_dataset("d.nc"), new)
    with pytest.raises(FileExistsError, match="whole file, with a, b, or add to it"):
        ct.store(A, "d.nc")
    ct.store(A, "d.nc", overwrite=True)
    assert list(xr.load_dataset("d.nc")) == ["result"]
    xr.Dataset({"theirs": ("n", [1.0])}).to_netcdf("d.nc", mode="a", engine="h5netcdf")
    with pytest.raises(FileExistsError, match="holds theirs"):
        ct.store(A, "d.nc", overwrite=True)


@pytest.mark.parametrize("has_attributes", [True, False])
def test_each_variables_job_is_known_as_finished(has_attributes, monkeypatch):
    if not has_attributes:
        monkeypatch.setattr(file_output, "write_attribute", lambda *_: False)

    def run(name, factor, **options):
        with counting() as work:
            result = ct.einsum("ik,jk->ij", factor * A, B)
            ct.store(result, f"d.nc:{name}", resume=True, **options)
        return work()

    jobs = {"p": 1, "q": 2, "r": 3}
    assert all(run(*job) for job in jobs.items())
    assert not any(run(*job) for job in jobs.items())
    with pytest.raises(FileExistsError, match="not this job's output"):
        run("p", 2)
    assert run("p", 5, overwrite=True) and not run("q", 2)
    with pytest.raises(FileExistsError, match="not this job's output"):
        run("p", 1)
    with netCDF4.Dataset("d.nc", "a") as file:
        file["q"][0] = 9
    assert run("s", 1)
    with pytest.raises(FileExistsError, match="not this job's output"):
        run("q", 2)


def test_a_stopped_job_leaves_the_file_alone_and_keeps_what_is_added_meanwhile():
    by_netcdf4()
    before = Path("d.nc").read_bytes()
    interrupted(lambda: ct.einsum("ik,jk->ij", A, B), "d.nc:c")
    assert Path("d.nc").read_bytes() == before
    with netCDF4.Dataset("d.nc", "a") as file:
        file.createVariable("later", "f8", ("site",))[:] = 1
    before = described()
    ct.store(ct.einsum("ik,jk->ij", A, B), "d.nc:c", resume=True)
    assert_same(stored("c"), A @ B.T)
    assert described(OWN) == before


def test_an_empty_variable_is_added():
    by_netcdf4()
    ct.store(A[:0], "d.nc:c")
    assert_same(stored("c"), A[:0])


def test_replacing_a_variable_again_and_again_does_not_grow_the_file():
    by_netcdf4()
    values = np.ones((500, 500))
    for _ in range(4):
        ct.store(values, "d.nc:c", overwrite=True)
    assert os.path.getsize("d.nc") < 1.2 * values.nbytes

"""Many files as one operand, and the command that lists what files hold."""

import gc
import os
import resource
from contextlib import suppress

import h5py
import netCDF4
import numpy as np
import psutil
import pytest
import scipy.io
import xarray as xr
from storage_support import assert_same, read, sample

import contractile as ct
from contractile.cli import main
from contractile.storage import expand_paths, open_source, open_sources

WRITERS = {
    "netcdf4": lambda data, path: data.to_netcdf(path, engine="netcdf4"),
    "netcdf3": lambda data, path: data.to_netcdf(path, engine="scipy"),
    "zarr": lambda data, path: data.to_zarr(path, consolidated=False),
}


def month(path, days, writer="netcdf4", since="2000-01-01", y=(10, 20, 30), **encoding):
    time = ("time", np.array(days, "f8"), {"units": f"days since {since}"})
    values = sample((len(days), len(y)), seed=days[0])
    data = xr.Dataset({"t": (("time", "y"), values)}, {"time": time, "y": list(y)})
    data["t"].encoding = encoding
    WRITERS[writer](data, path)
    return f"{path}/t" if writer == "zarr" else f"{path}:t"


def test_a_pattern_gives_its_matches_in_natural_order(tmp_path):
    for name in ("a10.nc", "a2.nc", "a1.nc", "a3.nc.partial", "b.nc"):
        (tmp_path / name).touch()
    expected = [f"{tmp_path}/a{n}.nc" for n in (1, 2, 10)]
    assert expand_paths(tmp_path / "a*") == expected
    assert expand_paths(f"{tmp_path}/a*.nc:g/t") == [f"{x}:g/t" for x in expected]
    listed = [tmp_path / "b.nc", f"{tmp_path}/a?.nc"]
    assert expand_paths(listed) == [f"{tmp_path}/b.nc", *expected[:2]]


@pytest.mark.parametrize("name", ["a[1].npz", "a*.npz"])
def test_a_file_that_looks_like_a_pattern_is_itself(name, tmp_path):
    (tmp_path / name).touch()
    (tmp_path / "a1.npz").touch()
    for text in (f"{tmp_path}/{name}", f"{tmp_path}/{name}:x"):
        assert expand_paths(text) == [text]


def test_no_match_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no file matches .*/\*\.nc:t"):
        expand_paths(f"{tmp_path}/*.nc:t")
    with pytest.raises(ValueError, match="empty"):
        expand_paths([])


def test_each_file_has_its_own_packing_and_length(tmp_path):
    packed = {"dtype": "i2", "_FillValue": -1}
    month(tmp_path / "1.nc", [0, 1], scale_factor=0.01, **packed)
    month(tmp_path / "2.nc", [2, 3, 4], "netcdf3", scale_factor=0.5, **packed)
    sources = open_sources(f"{tmp_path}/*.nc:t", 0, False)
    for number, source in enumerate(sources, 1):
        expected = xr.load_dataset(tmp_path / f"{number}.nc")["t"].values
        assert_same(source.decoding.apply(read(source)), expected)
        assert source.coordinates is None


@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_that_does_not_fit_is_named(writer, tmp_path):
    first = month(tmp_path / "a", [0, 2, 4], writer)
    cases = {
        r"its shape is \(1, 2\), not \(3, 3\)": {"days": [5], "y": (10, 20)},
        "its y is 30 at index 0, not 10": {"days": [5], "y": (30, 20, 10)},
        "repeats the time 4.0 of": {"days": [4, 5]},
        r"overlaps .*from 3.0 to 5.0": {"days": [3, 5]},
        "repeats the time 2.0 of": {"days": [0], "since": "2000-01-03"},
    }
    for number, (message, options) in enumerate(cases.items()):
        other = month(tmp_path / f"b{number}", writer=writer, **options)
        with pytest.raises(ValueError, match=f"b{number}.t .*{message}"):
            open_sources([first, other])


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize("history", [10, 65_500, 200_000])
def test_coordinates_are_compared_as_decoded(kind, history, tmp_path):
    for n, (stored, scale) in enumerate([(2, None), (1, 2.0), (2, None), (2, 2.0)]):
        with netCDF4.Dataset(tmp_path / f"{n}.nc", "w", format=kind) as file:
            file.history = "x" * history
            for name, length in (("time", None), ("y", 20_000)):
                file.createDimension(name, length)
            file.createVariable("time", "f8", "time")[:] = [n, n + 0.5]
            file.createVariable("y", "i4", "y")[:] = stored * np.arange(20_000)
            file.createVariable("t", "i2", ("time", "y"))[:] = np.full((2, 20_000), n)
            if scale:
                file["y"].scale_factor = scale
    sources = open_sources(f"{tmp_path}/[012].nc:t")
    assert [read(source).mean() for source in sources] == [0, 1, 2]
    with pytest.raises(ValueError, match=r"3\.nc:t .*its y is 4.0 at index 1, not 2"):
        open_sources(f"{tmp_path}/*.nc:t")
    with pytest.raises(ValueError, match=r"repeats the time 2\.0"):
        open_sources([f"{tmp_path}/{n}.nc:t" for n in (0, 2, 2)])


def test_files_that_count_time_from_their_own_start_fit(tmp_path):
    paths = [month(tmp_path / f"{n}.nc", [0, 1], since=f"2000-0{n}-01") for n in (1, 2)]
    assert len(open_sources(paths)) == len(open_sources(paths, -1, stack=True)) == 2
    with pytest.raises(ValueError, match="its time is 31 at index 0, not 0"):
        open_sources(paths, axis=1)


def test_axes_in_another_order_do_not_fit(tmp_path):
    for name, axes in (("a", ("y", "x")), ("b", ("x", "y"))):
        xr.Dataset({"t": (axes, np.eye(2))}).to_netcdf(tmp_path / f"{name}.nc")
    with pytest.raises(ValueError, match=r"b\.nc:t .*dimensions are \('x', 'y'\)"):
        open_sources(f"{tmp_path}/*.nc:t", stack=True)
    with pytest.raises(np.exceptions.AxisError, match=r"a\.nc:t: axis 2"):
        open_sources(f"{tmp_path}/*.nc:t", axis=2)


@pytest.mark.parametrize("kind", ["f4", "f8"])
@pytest.mark.parametrize("odd", [{}, {"_FillValue": -2}, {"add_offset": np.float64(1)}])
def test_many_packings_give_what_each_file_gives(kind, odd, tmp_path):
    rng, paths = np.random.default_rng(0), []
    for n in range(70):
        scale, offset = rng.random(2).astype(kind)
        attributes = {"scale_factor": scale, "add_offset": offset, "_FillValue": -1}
        with h5py.File(tmp_path / f"{n}.h5", "w") as file:
            for name, length in (("uneven", 1 + n % 3), ("even", 2)):
                file[name] = rng.integers(-3, 900, (3, length, 20), "i2") % 300 - 3
                file[name].attrs.update(attributes | (odd if n == 40 else {}))
        paths.append(tmp_path / f"{n}.h5")
    joins = [
        ("uneven", 1, np.concatenate),
        ("even", 0, np.stack),
        ("even", 3, np.stack),
    ]
    for name, axis, join in joins:
        sources = [open_source(f"{path}:{name}") for path in paths]
        parts = [x.decoding.apply(read(x)) for x in sources]
        found = ct.open(f"{tmp_path}/*.h5:{name}", axis=axis, stack=join is np.stack)
        np.testing.assert_array_equal(ct.compute(found), join(parts, axis), strict=True)


@pytest.mark.parametrize("name", ["t", "absent"])
def test_no_file_stays_open_without_a_collection(name, tmp_path):
    month(tmp_path / "1.nc", [0])
    month(tmp_path / "2.nc", [1], zlib=True)
    gc.disable()
    try:
        with suppress(ValueError):
            open_sources(f"{tmp_path}/*.nc:{name}")
        still_open = [x.path for x in psutil.Process().open_files()]
    finally:
        gc.enable()
    assert not [path for path in still_open if path.startswith(str(tmp_path))]


def test_more_files_than_descriptors_are_each_opened_once(tmp_path, monkeypatch):
    month(tmp_path / "a.nc", [0])
    contents = (tmp_path / "a.nc").read_bytes()
    for number in range(60):
        (tmp_path / f"{number}.h5").write_bytes(contents)
    opened, real = [], h5py.h5f.open
    monkeypatch.setattr(h5py.h5f, "open", lambda *x: opened.append(x[0]) or real(*x))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    room = psutil.Process().num_fds() + 20
    resource.setrlimit(resource.RLIMIT_NOFILE, (room, limits[1]))
    try:
        sources = open_sources(f"{tmp_path}/*.h5:t", stack=True)
        assert len(opened) == len(set(opened)) == 60
        assert len({read(source).tobytes() for source in sources}) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_info_lists_each_array_or_the_reason(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    packing = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}
    month("a.nc", [0, 1], chunksizes=(1, 3), **packing)
    np.savez("b.npz", weight=np.ones((300, 200), "f4"), names=["x"])
    scipy.io.savemat("c.mat", {"s": {"x": np.ones((2, 2))}})
    assert main(["info", "a.nc", "*.npz", "c.mat"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[:6] == [
        "array shape dtype chunks size decoding",
        "a.nc:t time=2 x y=3 float64 1 x 3 48 B from int16: missing -1, times 0.5",
        "a.nc:time time=2 float64 none 16 B none",
        "a.nc:y y=3 int64 none 24 B none",
        "b.npz:weight 300 x 200 float32 none 240 kB none",
        "c.mat:s/x 2 x 2 float64 2 x 2 32 B none",
    ]
    assert lines[6].startswith("b.npz:names cannot be an operand: ")
    assert "holds strings" in lines[6]
    assert "read whole" in lines[7]


def test_info_goes_on_after_a_bad_path_and_then_fails(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", 1.0)
    assert main(["info", "missing.npy", "*.nc", "a.npy"]) == 2
    printed = capsys.readouterr()
    assert "a.npy  scalar" in printed.out
    assert "no file matches *.nc" in printed.out
    assert "no array can be read from missing.npy, *.nc" in printed.err
    assert os.listdir() == ["a.npy"]

"""Paths as users type them, and containers that are opened without a name."""

import os
from pathlib import Path

import fsspec
import h5py
import numpy as np
import pytest
import safetensors.numpy
import scipy.io
from storage_support import fresh, sample, save, upload

import contractile as ct
from contractile.cli.info import show

VALUES = sample((4, 3))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def assert_gives(path, expected=VALUES, **options):
    np.testing.assert_array_equal(ct.compute(ct.open(path, **options)), expected)


@pytest.mark.parametrize("stem", ["a b", "100%", "a%20b", "é#?", "12:30", "x[1]"])
@pytest.mark.parametrize("kind", ["npy", "npz", "zarr3"])
def test_a_file_url(kind, stem, tmp_path):
    save(kind, tmp_path / "a b", -VALUES)
    path, text = save(kind, tmp_path / stem, VALUES)
    uri = Path(path).as_uri() + text.removeprefix(path)
    for typed in (uri, uri.replace("//", "//localhost", 1), uri.replace("//", "", 1)):
        assert_gives(typed)


def test_a_file_url_that_was_not_escaped(tmp_path):
    np.savez("a%41.npz", x=VALUES)
    assert_gives(f"file://{tmp_path}/a%41.npz:x")


def test_a_file_url_as_an_output(tmp_path):
    ct.store(ct.asarray(VALUES), (tmp_path / "a b.npy").as_uri())
    assert_gives("a b.npy")


@pytest.mark.parametrize(
    "pattern",
    [
        "run[1]/p*.npy",
        "~/run[1]/p?.npy",
        "r*/p[12].npy",
        "run[1]/**/p*.npy",
        "{}/p*.npy",
    ],
)
def test_a_pattern_beneath_a_folder_with_brackets(pattern, tmp_path):
    os.mkdir("run[1]")
    for n in (1, 2):
        np.save(f"run[1]/p{n}.npy", n * VALUES)
    pattern = pattern.format((tmp_path / "run[1]").as_uri())
    assert_gives(pattern, [VALUES, 2 * VALUES], stack=True)


def test_brackets_that_name_no_folder_are_a_pattern():
    for n in (1, 2, 3):
        os.makedirs(f"run{n}/[x]")
        np.save(f"run{n}/[x]/p.npy", n * VALUES)
    assert_gives("run[12]/[x]/p.npy", [VALUES, 2 * VALUES], stack=True)


def test_a_pattern_beneath_brackets_on_an_object_store(s3_bucket):
    folder = fresh(s3_bucket)
    for n in (1, 2):
        data = Path(save("npy", "a", n * VALUES)[0]).read_bytes()
        fsspec.filesystem("s3").pipe_file(f"{folder}/run[1]/p{n}.npy", data)
    assert_gives(f"{folder}/run[1]/p*.npy", [VALUES, 2 * VALUES], stack=True)
    assert_gives("S3" + upload("a.npy", folder)[2:], 2 * VALUES)


@pytest.mark.parametrize(
    "typed",
    ["~/a.ZARR/", "./a.ZARR//", "~/t:1/a:b.NPZ:x", "t:1/a:b.NPZ", "t:1/*.NPZ:x"],
)
def test_other_spellings(typed):
    os.mkdir("t:1")
    save("zarr3", "a", VALUES, upper=True)
    with open("t:1/a:b.NPZ", "wb") as file:
        np.savez(file, x=VALUES)
    assert_gives(typed)


def one_in_hdf5(path):
    with h5py.File(path, "w") as file:
        file["group/x"] = VALUES


@pytest.mark.parametrize(
    ("path", "write"),
    [
        ("a.npz", lambda path: np.savez(path, VALUES)),
        ("a.npz", lambda path: np.savez_compressed(path, x=VALUES)),
        ("a.h5", one_in_hdf5),
        ("a.nc", lambda _: save("netcdf", "a", VALUES)),
        ("a.zarr", lambda _: save("zarr3-group", "a", VALUES)),
        ("a.mat", lambda path: scipy.io.savemat(path, {"x": VALUES})),
        ("a.mat", lambda path: scipy.io.savemat(path, {"s": {"x": VALUES}})),
        (
            "a.safetensors",
            lambda path: safetensors.numpy.save_file({"x": VALUES}, path),
        ),
    ],
)
def test_the_only_array_needs_no_name(path, write):
    write(path)
    assert_gives(path)
    assert_gives([path, path], [VALUES, VALUES], stack=True)
    with pytest.raises(ValueError, match="has no array 'other'"):
        ct.open(f"{path}:other")


def test_one_of_several_arrays_needs_its_name():
    np.savez("a.npz", x=VALUES, y=VALUES)
    with pytest.raises(ValueError, match="it holds: x, y"):
        ct.open("a.npz")


def test_files_whose_only_arrays_have_other_names_are_not_joined():
    np.savez("p1.npz", heat=VALUES)
    np.savez("p2.npz", rain=VALUES)
    with pytest.raises(ValueError, match=r"p2\.npz.*'rain'.*'heat'"):
        ct.open("p*.npz")


def test_links_to_groups_are_followed_but_not_in_circles(capsys):
    with h5py.File("data.h5", "w") as file:
        file["scan/x"] = VALUES
        file["scan/itself"] = file["scan"]
        file["scan/back"] = h5py.ExternalLink("links.h5", "/")
    with h5py.File("links.h5", "w") as file:
        file["one"] = h5py.ExternalLink("data.h5", "/scan")
        file["circle"] = h5py.SoftLink("/circle")
        file["top"] = h5py.SoftLink("/")
    assert_gives("links.h5")
    with h5py.File("links.h5", "a") as file:
        file["two"] = h5py.SoftLink("/one")
    with pytest.raises(ValueError, match=r"it holds: one/x, two/x\."):
        ct.open("links.h5")
    assert_gives("links.h5:two/x")
    show(["links.h5"])
    assert "links.h5:one/x  4 x 3" in capsys.readouterr().out


@pytest.mark.timeout(20)
def test_many_links_between_groups_are_listed_quickly():
    with h5py.File("a.h5", "w") as file:
        file["g40/x"] = VALUES
        for n in range(40):
            file[f"g{n}/a"] = file[f"g{n}/b"] = h5py.SoftLink(f"/g{n + 1}")
    with pytest.raises(ValueError, match="g40/x"):
        ct.open("a.h5")


def test_a_dataset_whose_name_is_not_utf_8_is_listed(capsys):
    with h5py.File("a.h5", "w") as file:
        file[b"w\xe9"] = VALUES
    show(["a.h5"])
    assert "4 x 3" in capsys.readouterr().out
    assert_gives("a.h5")

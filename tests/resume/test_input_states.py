"""A job is resumed, or counts as finished, only if its inputs are the same."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import dask
import h5py
import numpy as np
import pytest
import scipy.io
import zarr
from forcing import planning_with
from stored_jobs import CASES, HOME, URL, setting, store, store_afresh, unpack
from test_resuming import failing_after
from test_stored_formats import counting
from web_fixture import serving

import contractile as ct
from contractile.storage import open_source, states
from contractile.storage.input_changes import unchanged
from contractile.storage.pinning import pinned
from contractile.system.writers import is_in_memory

# Its middle row lies beyond the first and the last 64 KiB.
A = np.arange(12 * 4096.0).reshape(12, 4096) % 11
B = A.copy()
B[6] += 1
REFUSAL = "not th(e same|is) job"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def large(monkeypatch):
    """Every input counts as too large to hash."""
    if is_in_memory(os.stat(".").st_dev):
        pytest.skip("files in memory are always hashed")
    monkeypatch.setattr(states, "ALWAYS_HASHED_BYTES", 0)
    monkeypatch.setattr(states, "RESUMABLE_HASHED_BYTES", 0)


@pytest.fixture(params=["small", "large"])
def any_size(request):
    if request.param == "large":
        request.getfixturevalue("large")


@pytest.fixture
def site(tmp_path):
    with serving(tmp_path) as site:
        yield site


@pytest.fixture
def memory_folder():
    if not (os.path.isdir("/dev/shm") and is_in_memory(os.stat("/dev/shm").st_dev)):
        pytest.skip("there is no file system in memory")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield folder


def gram(path, **options):
    """Store four tiles, and return the share of the work that was done."""
    x = ct.open(path) if isinstance(path, str) else path
    product = ct.einsum("ik,jk->ij", x, x + 1, chunks=(6, 6))
    with counting() as work, in_panels(), dask.config.set(num_workers=1):
        ct.store(product, "out.zarr", **{"resume": True, **options})
    return work() / (12 * 12 * 4096)


def in_panels():
    def lengths(sizes):
        tile = tuple(6 if n == 12 else n for n in sizes)
        panel = tuple(n // 2 for n in sizes)
        return tile, panel, panel

    return planning_with(lengths)


def run(path, state, **options):
    if state == "finished":
        gram(path, **options)
        return
    with failing_after(3), pytest.raises(ZeroDivisionError):
        gram(path, **options)


def assert_refused(path, **options):
    with pytest.raises((ValueError, FileExistsError), match=REFUSAL):
        gram(path, **options)


def assert_resumes(path, state, **options):
    share = gram(path, **options)
    assert share == 0 if state == "finished" else 0 < share < 1
    np.testing.assert_array_equal(zarr.open_array("out.zarr")[...], A @ (A + 1).T)


def write_hdf5(values):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(1, 4096), track_times=False)


def write_zarr(values):
    options = {"chunks": A.shape, "compressors": None, "overwrite": True}
    zarr.create_array("new.zarr", data=values, **options)
    shutil.copytree("new.zarr", "a.zarr", dirs_exist_ok=True)  # It keeps the inodes.


def write_netcdf3(values):
    with scipy.io.netcdf_file("a.nc", "w") as file:
        file.createDimension("i", 12)
        file.createDimension("k", 4096)
        file.createVariable("x", "f8", ("i", "k"))[:] = values


def write_zip(values, path="a.zip"):
    np.save("a.npy", values)
    with zipfile.ZipFile(path, "w") as archive:
        archive.write("a.npy")


WRITERS = {
    "a.npy": lambda values: np.save("a.npy", values),
    "a.h5:x": write_hdf5,
    "a.nc:x": write_netcdf3,
    "a.mat:x": lambda values: scipy.io.savemat("a.mat", {"x": values}, format="4"),
    "a.zarr": write_zarr,
    "zip://a.npy::a.zip": write_zip,
}
BOTH_STATES = pytest.mark.parametrize("state", ["stopped", "finished"])


def files():
    return [
        x for x in (*Path().glob("a.*"), *Path().glob("a.zarr/**/*")) if x.is_file()
    ]


@BOTH_STATES
@pytest.mark.parametrize("path", WRITERS)
def test_a_file_rewritten_with_its_time_put_back(path, state, any_size):
    WRITERS[path](A)
    times = {x: x.stat().st_mtime_ns for x in files()}
    run(path, state)
    WRITERS[path](B)
    for file, time in times.items():
        os.utime(file, ns=(time, time))
    assert_refused(path)


@BOTH_STATES
@pytest.mark.parametrize("path", ["a.npy", "a.zarr"])
def test_a_write_to_a_dirty_page_of_a_map(path, state, any_size):
    WRITERS[path](A)
    if path == "a.npy":
        mapped = np.load(path, mmap_mode="r+")
    else:
        mapped = np.memmap("a.zarr/c/0/0", "f8", "r+", shape=A.shape)
    mapped[...] = A
    run(path, state)
    mapped[6] += 1
    assert_refused(path)


def test_a_write_through_the_map_of_another_process(large):
    np.save("a.npy", A)
    code = (
        "a = np.load('a.npy', 'r+')\nwhile True: a[6] += 1; print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    command = [sys.executable, "-c", f"import numpy as np\n{code}"]
    with subprocess.Popen(command, **pipes) as writer:
        try:
            writer.stdout.readline()
            gram("a.npy")
            writer.stdin.write(b"\n")
            writer.stdout.readline()
            assert_refused("a.npy")
        finally:
            writer.kill()


def test_a_write_through_a_map_in_memory(memory_folder, large):
    np.save(path := f"{memory_folder}/a.npy", A)
    mapped = np.load(path, mmap_mode="r+")
    mapped[...] = A
    gram(path)
    with (
        pytest.raises(OSError, match="changed during the job"),
        unchanged([open_source(path)], []),
    ):
        mapped[6] += 1
    assert_refused(path)


def test_a_task_notices_a_write_to_a_page_that_was_dirty(large):
    mapped = np.lib.format.open_memmap("a.npy", "w+", A.dtype, A.shape)
    mapped[...] = A
    source = pinned(open_source("a.npy"))
    mapped[6] += 1
    with pytest.raises(OSError, match="changed during the job"):
        source.read(((6, 7), (0, 1)), np.empty((1, 1)))


@BOTH_STATES
@pytest.mark.parametrize("path", ["a.npy", "a.h5:x", "a.zarr"])
def test_an_input_that_is_changed_and_restored_from_a_copy(path, state):
    WRITERS[path](A)
    run(path, state)
    copies = {file: file.read_bytes() for file in files()}
    WRITERS[path](B)
    assert_refused(path)
    for file, data in copies.items():
        file.unlink()
        file.write_bytes(data)
    assert_resumes(path, state)


@BOTH_STATES
@pytest.mark.parametrize("first", [False, True])
def test_runs_that_hash_different_amounts(first, state, large, monkeypatch):
    monkeypatch.setattr(states, "RESUMABLE_HASHED_BYTES", 2**30)
    np.save("a.npy", A)
    run("a.npy", state, resume=first)
    assert_resumes("a.npy", state)


def test_a_large_input_that_was_moved_needs_trust(large):
    np.save("a.npy", A)
    run("a.npy", "stopped")
    os.rename("a.npy", "away.npy")
    os.rename("away.npy", "a.npy")
    with pytest.raises(ValueError, match=r"contractile\.trust-times"):
        gram("a.npy")
    with dask.config.set({"contractile.trust-times": True}):
        assert_resumes("a.npy", "stopped")


@BOTH_STATES
def test_members_of_two_archives(state):
    write_zip(A, "one.zip")
    write_zip(B, "two.zip")
    run("zip://a.npy::one.zip", state)
    assert_refused("zip://a.npy::two.zip")
    assert_resumes("zip://a.npy::one.zip", state)


def test_an_archive_that_is_replaced_after_opening():
    write_zip(A)
    x = ct.open("zip://a.npy::a.zip")
    write_zip(B, "new.zip")
    os.replace("new.zip", "a.zip")
    with pytest.raises(ValueError, match=r"a\.zip has changed since it was opened"):
        gram(x)


def test_references_need_a_job_id(tmp_path):
    for name, values in (("one", A), ("two", B)):
        np.save(name, values)
        ranges = {"a.npy": [f"{tmp_path}/{name}.npy", 0, 128 + A.nbytes]}
        Path(f"{name}.json").write_text(json.dumps(ranges))
    with pytest.raises(ValueError, match="pass job_id"):
        gram("reference://a.npy::one.json")
    gram("reference://a.npy::one.json", job_id="same")
    assert_refused("reference://a.npy::two.json", job_id="same")


@BOTH_STATES
@pytest.mark.parametrize("has_etag", [True, False])
def test_renewed_credentials(has_etag, state, site):
    site.etag = site.etag if has_etag else None
    np.savez("a.npz", x=A)
    url = f"http://me:{{0}}@{site.host}/a.npz:x?X-Amz-Date={{0}}&X-Amz-Signature={{0}}"
    run(url.format("SECRET1"), state)
    for file in filter(Path.is_file, Path().glob("out.zarr*/**/*")):
        assert b"SECRET" not in file.read_bytes()
    assert_resumes(url.format("SECRET2"), state)


@pytest.mark.parametrize("job_id", [None, "same"])
def test_a_query_that_selects_the_data_is_part_of_the_job(job_id, site):
    site.etag = lambda _: "same"
    np.save("a1.npy", A)
    np.save("a2.npy", B)
    gram(f"http://{site.host}/a.npy?id=1&token=T", job_id=job_id)
    assert_refused(f"http://{site.host}/a.npy?id=2&token=T", job_id=job_id)


def test_a_server_that_gives_only_a_size(site, monkeypatch):
    site.etag, url = None, f"http://{site.host}/a.npy"
    np.save("a.npy", A)
    gram(url)
    np.save("a.npy", B)
    assert_refused(url)
    monkeypatch.setattr(states, "ALWAYS_HASHED_BYTES", 0)
    with pytest.raises(ValueError, match="pass job_id"):
        gram(url)


def test_a_file_on_the_web_that_changes_while_nothing_is_stored(site):
    np.save("a.npy", A)
    source = open_source(f"http://{site.host}/a.npy")
    with unchanged([source], []):
        pass
    with (
        pytest.raises(OSError, match="changed during the job"),
        unchanged([source], []),
    ):
        np.save("a.npy", B)


@pytest.mark.skipif(os.path.realpath(HOME) != str(HOME), reason="another path")
def test_a_record_of_version_2_loses_its_secrets(monkeypatch):
    case, record = CASES["from-web"], Path("out.npy.partial/contractile-record.json")
    with setting("from-web"):
        everything = store_afresh(case)
    monkeypatch.setattr("stored_jobs.URL", URL.replace("PASSWORD", "RENEWED"))
    with setting("from-web"):
        unpack("from-web", "stopped")
        assert "PASSWORD" in record.read_text()
        os.rename("a.npy", "kept.npy")
        np.save("a.npy", np.load("kept.npy") + 1)
        with pytest.raises(ValueError, match=REFUSAL) as caught:
            store(case)
        assert "PASSWORD" not in str(caught.value)
        os.rename("kept.npy", "a.npy")
        with failing_after(0), pytest.raises(ZeroDivisionError):
            store(case)
        assert not re.search("PASSWORD|RENEWED|SIGNATURE", record.read_text())
        assert 0 < store(case) < everything
        np.testing.assert_allclose(np.load("out.npy"), case.expected()[0])


@pytest.mark.parametrize("fate", ["deleted", "replaced"])
def test_a_read_only_map_of_a_file_that_has_gone(fate):
    np.save("a.npy", A)
    mapped = np.load("a.npy", mmap_mode="r")
    before = ct.asarray(mapped).sum(1)
    os.unlink("a.npy")
    if fate == "replaced":
        np.save("a.npy", B)
    np.testing.assert_array_equal(ct.compute(ct.asarray(mapped).sum(1)), A.sum(1))
    with pytest.raises(ValueError, match="deleted or replaced"):
        ct.compute(before)

"""An output appears only if its inputs stayed as they were, and destroys nothing."""

import os
import shutil
import time
from contextlib import contextmanager
from itertools import count
from unittest import mock

import dask
import dask.array as da
import fsspec
import numpy as np
import pytest
import xarray as xr
import zarr
from storage_support import in_tiles_of_four
from strategies import assert_same
from test_resuming import failing_after

import contractile as ct
from contractile.cli import main
from contractile.kernels import SliceLoop
from contractile.storage import Output, open_source, pinning
from contractile.storage.outputs.existing_target import ExistingZarrTarget
from contractile.storage.pinning import pinned

A = np.arange(1.0, 16 * 6 + 1).reshape(16, 6)
B = np.arange(6 * 5.0).reshape(6, 5) % 4
SQUARE = np.arange(64.0).reshape(8, 8) % 5


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with in_tiles_of_four():
        yield


@contextmanager
def after(actions):
    """Call ``actions[n]`` when ``n`` panels have been computed."""
    calls, run = count(1), SliceLoop.run

    def acting(*arguments, **keywords):
        run(*arguments, **keywords)
        actions.get(next(calls), lambda: None)()

    with mock.patch.object(SliceLoop, "run", acting):
        yield


@contextmanager
def killed():
    """Nothing that a job does on its way out has any effect."""
    with (
        mock.patch.object(Output, "vouch"),
        mock.patch.object(Output, "discard"),
        pytest.raises(ZeroDivisionError),
    ):
        yield


LAYOUTS = {
    "format 3": ({}, "c/3/0"),
    "a folder of chunks": ({}, "c/3"),
    "format 2": ({"zarr_format": 2}, "3.0"),
    "shards": ({"shards": (4, 6), "chunks": (2, 3)}, "c/3/0"),
    "dotted": ({"chunk_key_encoding": {"name": "default", "separator": "."}}, "c.3.0"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_chunk_that_was_away_for_a_while_spoils_no_work(layout):
    options, chunk = LAYOUTS[layout]
    zarr.create_array("a.zarr", data=A, **{"chunks": (4, 6), **options})
    away = {1: lambda: os.rename(f"a.zarr/{chunk}", "away")}
    with after(away), pytest.raises(OSError, match=r"a\.zarr.* changed during"):
        ct.store(ct.matmul("a.zarr", B), "c.npy", resume=True)
    os.rename("away", f"a.zarr/{chunk}")
    with failing_after(3):  # The first tile is kept.
        ct.store(ct.matmul("a.zarr", B), "c.npy", resume=True)
    assert_same(np.load("c.npy"), A @ B)


def put_back(path):
    os.rename(path, "away")
    os.rename("away", path)


def edit_unseen(path):
    before = os.stat(path)
    with open(path, "r+b") as file:
        file.write(b"edit")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def swap_folder(path):
    shutil.rmtree(os.path.dirname(path))
    os.rename("older.zarr/c/3", os.path.dirname(path))


@pytest.mark.parametrize("listed", [2, 2000])
@pytest.mark.parametrize("change", [os.remove, put_back, edit_unseen, swap_folder])
def test_the_read_itself_notices(change, listed, monkeypatch):
    monkeypatch.setattr(pinning, "_MOST_LISTED", listed)
    for name, values in [("older.zarr", -A), ("a.zarr", A)]:
        zarr.create_array(name, data=values, chunks=(4, 6), compressors=None)
    source, out = pinned(open_source("a.zarr")), np.empty((4, 6))
    source.read(((12, 16), (0, 6)), out)
    change("a.zarr/c/3/0")
    with pytest.raises(OSError, match="changed during the job"):
        source.read(((12, 16), (0, 6)), out)


def test_a_chunk_that_was_never_written_is_no_change_until_it_is():
    array = zarr.create_array("a.zarr", shape=(16, 6), chunks=(4, 6), dtype="f8")
    source, out = pinned(open_source("a.zarr")), np.ones((4, 6))
    source.read(((12, 16), (0, 6)), out)
    assert not out.any()
    array[12:] = 1
    with pytest.raises(OSError, match="changed during the job"):
        source.read(((12, 16), (0, 6)), out)


def test_an_object_that_was_away_costs_the_work_that_may_have_missed_it(s3_bucket):
    url, s3 = f"{s3_bucket}/away/a.zarr", fsspec.filesystem("s3")
    zarr.create_array(url, data=A, chunks=(4, 6))
    chunks = {x: s3.cat_file(x) for x in (f"{url}/c/{n}/0" for n in range(4))}

    def away():
        for name in chunks:
            s3.rm_file(name)

    def back():
        s3.pipe(chunks)

    def back_later():
        time.sleep(1)  # S3 gives times in whole seconds.
        back()

    def store():
        ct.store(ct.matmul(url, B), "c.npy", resume=True, overwrite=True)

    def check():
        store()
        assert_same(np.load("c.npy"), A @ B)
        os.remove("c.npy")

    with after({1: away}), pytest.raises(OSError, match="has been discarded"):
        store()
    back()
    check()
    with after({1: away, 3: lambda: 1 / 0}), pytest.raises(ZeroDivisionError):
        store()
    back()
    check()
    with after({1: away, 2: back_later}), pytest.raises(OSError, match="discarded"):
        store()
    with after({1: away, 3: lambda: 1 / 0}), killed():
        store()
    back_later()
    check()


def test_a_file_that_changes_beneath_a_dask_operand_costs_the_work():
    array = zarr.create_array("a.zarr", data=A, chunks=(4, 6))
    result = ct.matmul(da.from_zarr("a.zarr").map_blocks(np.copy), B)
    edit = {1: lambda: array.__setitem__(..., 2 * A)}
    with after(edit), pytest.raises(OSError, match="has been discarded"):
        ct.store(result, "c.npy", resume=True, job_id="one")
    assert os.listdir() == ["a.zarr"]


def hidden_input(group):
    """The product of a variable that a task reads, and that variable's array."""
    values = xr.Dataset({"v": (("i", "j"), SQUARE)}).chunk(4)
    values.to_zarr(group, consolidated=False)
    array = zarr.open_array(group, path="v")
    x = da.from_delayed(dask.delayed(lambda: array[...])(), (8, 8), "f8")
    return ct.einsum("ij,jk->ki", x, SQUARE), array


def test_an_array_that_xarray_reads_is_refused():
    _, array = hidden_input("g.zarr")
    x = xr.open_zarr("g.zarr", consolidated=False).v.data
    with pytest.raises(ValueError, match="which the result reads"):
        ct.store(ct.einsum("ij,jk->ki", x, SQUARE), array)
    assert_same(array[...], SQUARE)


@pytest.mark.parametrize("in_memory", [False, True])
def test_an_array_that_dask_reads_is_written_last(in_memory):
    result, array = hidden_input(zarr.storage.MemoryStore() if in_memory else "g.zarr")
    with failing_after(5), pytest.raises(ZeroDivisionError):
        ct.store(result, array, job_id="one")
    assert_same(array[...], SQUARE)
    with failing_after(8 if in_memory else 4):
        ct.store(result, array, job_id="one", resume=True)
    assert_same(array[...], (SQUARE @ SQUARE).T)
    assert in_memory or sorted(os.listdir("g.zarr")) == ["v", "zarr.json"]


def test_a_job_stopped_while_it_copies_in_does_not_read_its_own_result():
    result, array = hidden_input("g.zarr")
    calls, write = count(), ExistingZarrTarget.write

    def failing(*arguments):
        write(*arguments)
        if next(calls) == 1:
            raise KeyboardInterrupt

    with (
        mock.patch.object(ExistingZarrTarget, "write", failing),
        pytest.raises(KeyboardInterrupt),
    ):
        ct.store(result, array, job_id="one")
    with failing_after(0):
        ct.store(result, array, job_id="one", resume=True)
    assert_same(array[...], (SQUARE @ SQUARE).T)


def test_an_output_on_an_object_store_that_dask_reads_is_replaced_last(s3_bucket):
    url = f"{s3_bucket}/hidden/a.zarr"
    array = zarr.create_array(url, data=SQUARE, chunks=(4, 4))
    x = da.from_delayed(dask.delayed(lambda: array[...])(), (8, 8), "f8")
    for _ in range(2):  # The second run finds the first's output.
        ct.store(ct.matmul(x, SQUARE), url, overwrite=True, resume=True, job_id="one")
        assert_same(zarr.open_array(url)[...], SQUARE @ SQUARE)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("inner", ["z.zarr/in.npy", "link/in.zarr", "array"])
def test_targets_that_overlap_are_refused(inner, order):
    array = zarr.create_array("z.zarr", data=A)
    os.symlink("z.zarr", "link")
    targets = [array if inner == "array" else inner, "z.zarr"][::order]
    with pytest.raises(ValueError, match="overlap|target of two arrays"):
        ct.store([A + 1, A + 2], targets, overwrite=True)
    assert_same(array[...], A)
    assert sorted(os.listdir("z.zarr")) == ["c", "zarr.json"]


def test_nothing_may_lie_in_the_staging_of_a_target():
    os.makedirs("c.npy.partial/contractile-scratch")
    inner = "c.npy.partial/contractile-scratch/a.npy"
    np.save(inner, A)
    with pytest.raises(ValueError, match="which the result reads"):
        ct.store(ct.matmul(inner, B), "c.npy")
    with pytest.raises(ValueError, match="overlap"):
        ct.store([A + 1, A + 2], ["c.npy", inner], overwrite=True)
    assert_same(np.load(inner), A)


@pytest.mark.parametrize("scratch", ["a.zarr", "c.zarr/c"])
def test_scratch_storage_may_not_lie_in_an_input_or_an_output(scratch):
    zarr.create_array("a.zarr", data=A)
    with (
        dask.config.set({"contractile.scratch": scratch}),
        pytest.raises(ValueError, match="scratch storage cannot lie in"),
    ):
        ct.store(ct.matmul("a.zarr", B), "c.zarr")
    assert os.listdir() == ["a.zarr"]


@pytest.mark.parametrize("scratch", ["file", "file/inner", "http://127.0.0.1:9/x"])
def test_scratch_storage_that_cannot_be_made_leaves_nothing_behind(scratch, capsys):
    np.save("a.npy", SQUARE)
    open("file", "w").close()
    job = ["matmul", "a.npy", "a.npy", "-o", "o.npy", "--quiet"]
    assert main([*job, "--scratch", scratch]) == 2
    assert "scratch storage" in capsys.readouterr().err
    assert sorted(os.listdir()) == ["a.npy", "file"]
    assert main(job) == 0


def test_a_note_of_scratch_storage_that_cannot_exist_blocks_nothing():
    open("file", "w").close()
    os.mkdir("o.npy.partial")
    with open("o.npy.partial/contractile-scratch-at", "w") as note:
        note.write(os.path.abspath(f"file/contractile-{'0' * 16}"))
    ct.store(ct.matmul(A, B), "o.npy")
    assert sorted(os.listdir()) == ["file", "o.npy"]


@pytest.mark.parametrize("view", [lambda x: x, np.asarray, lambda x: x[::-1]])
def test_a_writable_map_needs_a_job_id(view):
    mapped = np.memmap("a.bin", "f8", "w+", shape=(8, 8))
    mapped[:] = 1
    flags = {"resume": True, "overwrite": True}
    with pytest.raises(ValueError, match="job_id="):
        ct.store(ct.matmul(view(mapped), np.ones(8)), "c.npy", **flags)
    for value in (1, 5):
        mapped[:] = value
        result = ct.matmul(view(mapped), np.ones(8))
        ct.store(result, "c.npy", job_id=str(value), **flags)
        assert_same(np.load("c.npy"), np.full(8, 8.0 * value))
    ct.store(np.memmap("a.bin", "f8", "r"), "c.npy", **flags)

"""Publishing on an object store in few requests loses nothing of its safety."""

import itertools
import threading
from collections import Counter
from types import SimpleNamespace

import dask
import numpy as np
import pytest
import zarr
from forcing import smallest_tiles
from object_store import object_store

import contractile as ct
from contractile.driver.executable import Executable
from contractile.storage.outputs.targets import NewZarrTarget
from contractile.storage.places import listings

X = np.arange(12.0).reshape(3, 4)


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setattr(listings, "LIFETIME", 600)
    with object_store() as bucket:
        yield bucket


def gram(offset=0):
    return ct.asarray(X).T @ X + offset


def stored(url):
    return ct.compute(ct.open(url))


@pytest.mark.parametrize(
    ("name", "compression"),
    [("o.zarr", None), ("o.zarr", "zstd:5"), ("g.zarr/v", None)],
)
def test_a_job_that_is_cut_off_at_any_change_can_be_resumed(bucket, name, compression):
    url, options = f"objects://b/{name}", {"resume": True, "compression": compression}
    ct.store(gram(), url, **options)
    finished = dict(bucket.objects)
    for allowed in itertools.count():
        changes = []

        def cut_off(method, path, changes=changes, allowed=allowed):
            changes += [path] if method in ("PUT", "DELETE") else []
            if len(changes) > allowed:
                raise OSError("the host has gone")

        bucket.objects, bucket.before = {}, cut_off
        try:
            ct.store(gram(), url, **options)
            break
        except OSError:
            bucket.before = lambda method, path: None
        if f"b/{name}/zarr.json" in bucket.objects:
            np.testing.assert_array_equal(stored(url), X.T @ X)
        ct.store(gram(), url, **options)
        assert bucket.objects == finished
    assert allowed >= 6


def test_an_output_that_appears_during_a_job_is_not_published_over(bucket):
    def intrude(method, path):
        if method == "PUT" and "/c/" in path:
            bucket.objects["b/o.zarr/zarr.json"] = b'{"node_type": "array"}'

    bucket.before = intrude
    with pytest.raises(FileExistsError, match="already exists"):
        ct.store(gram(), "objects://b/o.zarr")
    assert bucket.objects["b/o.zarr/zarr.json"] == b'{"node_type": "array"}'


def test_a_chunk_that_is_lost_before_publishing_is_noticed(bucket):
    bucket.before = lambda method, path: bucket.objects.pop("b/o.zarr/c/0/0", None)
    with pytest.raises(OSError, match="removed during the run"):
        ct.store(gram(), "objects://b/o.zarr")
    assert not bucket.objects


def test_an_old_listing_is_not_trusted(bucket, monkeypatch):
    run, url = Executable.run, "objects://b/o.zarr"

    def after_another_job(*arguments):
        monkeypatch.setattr(Executable, "run", run)
        ct.store(gram(1), url)
        return run(*arguments)

    monkeypatch.setattr(Executable, "run", after_another_job)
    clock = SimpleNamespace(monotonic=itertools.count(0, 1000).__next__)
    monkeypatch.setattr(listings, "time", clock)
    with pytest.raises(FileExistsError, match="already exists"):
        ct.store(gram(), url)
    np.testing.assert_array_equal(stored(url), X.T @ X + 1)


@pytest.mark.parametrize(("memory", "at_once"), [("1GB", 2), ("90MB", 1)])
def test_a_task_computes_while_another_uploads_if_there_is_room(
    bucket, monkeypatch, memory, at_once
):
    write, lock, second = NewZarrTarget.write, threading.Lock(), threading.Event()
    writing, most = [], []

    def noting(target, region, values):
        with lock:
            writing.append(region)
            most.append(len(writing))
        if len(most) > 1:
            second.set()
        assert at_once == 1 or second.wait(20)
        write(target, region, values)
        with lock:
            writing.remove(region)

    monkeypatch.setattr(NewZarrTarget, "write", noting)
    with dask.config.set(num_workers=1), smallest_tiles():
        ct.store(ct.asarray(X) + 1, "objects://b/o.zarr", chunks=1, memory=memory)
    assert max(most) == at_once
    np.testing.assert_array_equal(stored("objects://b/o.zarr"), X + 1)


def upload_input(bucket, folder, zarr_format):
    zarr.create_array(folder, data=X, chunks=(2, 2), zarr_format=zarr_format)
    for file in (x for x in folder.rglob("*") if x.is_file()):
        bucket.objects[f"b/x.zarr/{file.relative_to(folder)}"] = file.read_bytes()


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_opening_an_array_looks_for_no_folder(bucket, tmp_path, zarr_format):
    upload_input(bucket, tmp_path, zarr_format)
    x = ct.open("objects://b/x.zarr")
    folders = {path for method, path in bucket.requests if method == "LIST"}
    asked = Counter(path for method, path in bucket.requests if method == "HEAD")
    assert not folders and asked["b/x.zarr"] <= 1
    np.testing.assert_array_equal(x, X)


def test_an_input_is_listed_once_before_a_job_and_once_after(bucket, tmp_path):
    upload_input(bucket, tmp_path, 3)
    for name, data in list(bucket.objects.items()):
        bucket.objects[name.replace("x.zarr", "y.zarr")] = data
    total = ct.open("objects://b/x.zarr") + ct.open("objects://b/y.zarr")
    ct.store(total, "objects://b/o.zarr", resume=True)
    assert [bucket.requests.count(("LIST", f"b/{x}.zarr")) for x in "xy"] == [2, 2]
    np.testing.assert_array_equal(stored("objects://b/o.zarr"), 2 * X)

"""Scratch storage on an object store, for each of its users."""

import gc
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import dask
import numpy as np
import pytest
import zarr
from forcing import forced
from object_store import ObjectStore, object_store
from sampling import slow
from storage_support import assert_reads, copied, sample

import contractile as ct
from contractile.driver import job
from contractile.partition.lowering import shuffles
from contractile.storage import Scratch, object_arrays
from contractile.storage.regions import cut, whole

URL = "objects://bucket/tmp"
RANDOM = np.random.default_rng(0)
OTHERS = {"bucket/tmp/notes": b"1", "bucket/tmp-2/contractile-job/x": b"2"}


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """A store that is the scratch storage, and that a test must leave as it was."""
    monkeypatch.chdir(tmp_path)
    with object_store() as bucket, dask.config.set({"contractile.scratch": URL}):
        bucket.objects.update(OTHERS)
        yield bucket
        left = {x: y for x, y in bucket.objects.items() if ".zarr/" not in x}
        assert left == OTHERS


def has_held_values(bucket):
    return any(x == "PUT" and "/data/at" in path for x, path in bucket.requests)


def through_scratch():
    return forced(eager=False, materialised_share=0, materialise=lambda node: True)


@contextmanager
def several_hosts():
    usual = job.find_resources
    with mock.patch.object(job, "find_resources", lambda x: replace(usual(x), hosts=2)):
        yield


def chain(a):
    return np.tanh(a @ a.T) @ a


@pytest.mark.parametrize(
    ("shape", "cells"),
    [((), ()), ((0, 2), (1, 2)), ((7, 9), (3, 4)), ((5, 6, 7), (4, 6, 3))],
    ids=str,
)
@pytest.mark.parametrize("url", [URL, "memory://tmp"])
def test_an_array_is_read_back_in_any_regions(bucket, shape, cells, url, monkeypatch):
    monkeypatch.setattr(object_arrays, "_OBJECT_BYTES", 64)
    values, scratch = sample(shape), Scratch(url, "job")
    target, source, _ = scratch.array("t", shape, "f8", False, cells)
    for cell in cut(whole(shape), cells):
        copied(target).write(cell, values[(*(slice(*x) for x in cell), ...)])
    assert_reads(copied(source), values, 10)
    assert max(map(len, bucket.objects.values())) <= 64
    scratch.remove()


def test_a_task_that_outlives_its_job_leaves_nothing(bucket):
    scratch = Scratch(URL, "job")
    target, _, _ = scratch.array("t", (4,), "f8", False)
    scratch.remove()
    with pytest.raises(FileNotFoundError, match="cannot write scratch storage"):
        target.write(((0, 4),), np.ones(4))


@pytest.mark.parametrize("damage", [None, b"short"], ids=["lost", "cut"])
def test_a_damaged_object_is_neither_read_nor_vouched_for(bucket, damage):
    scratch = Scratch(URL, "job")
    target, source, journal = scratch.array("t", (4,), "f8", False)
    target.write(((0, 4),), np.ones(4))
    journal.mark([((0, 4),)])
    assert scratch.array("t", (4,), "f8", True)[2].finished() == [((0, 4),)]
    (key,) = (x for x in bucket.objects if "/data/" in x)
    del bucket.objects[key]
    bucket.objects.update({key: damage} if damage else {})
    with pytest.raises(OSError, match=f"cannot read .*{URL}"):
        source.read(((0, 4),), np.empty(4))
    assert scratch.array("t", (4,), "f8", False)[2].finished() == []
    scratch.remove()


def test_intermediates(bucket):
    a = RANDOM.random((30, 20))
    with through_scratch():
        np.testing.assert_allclose(ct.compute(chain(ct.asarray(a))), chain(a))
    assert has_held_values(bucket)


def test_a_job_without_intermediates_asks_the_store_nothing(bucket, in_tasks):
    ct.compute(ct.asarray(np.ones(9)).sum())
    ct.store(ct.asarray(np.ones(9)) + 1, "a.npy")
    assert not bucket.requests


def test_a_failed_job_leaves_nothing(bucket):
    def refuse(method, path):
        if method == "GET" and "/data/" in path:
            raise PermissionError("no reading")

    bucket.before = refuse
    with through_scratch(), pytest.raises(PermissionError, match="no reading"):
        ct.compute(chain(ct.asarray(RANDOM.random((30, 20)))))
    assert has_held_values(bucket)


def test_persisted_arrays_last_as_long_as_they_are_used(bucket):
    a = RANDOM.random(3000, "f4")
    x = ct.persist(ct.asarray(a)[:, None] * a, memory="64MB")
    assert has_held_values(bucket)
    np.testing.assert_array_equal(ct.compute(x[::70, 5:]), (a[:, None] * a)[::70, 5:])
    del x
    gc.collect()


@pytest.mark.slow
def test_selections(bucket):
    x = RANDOM.random((2000, 1000), "f4")
    np.save("x.npy", x)
    lazy = ct.open("x.npy")
    ct.store(np.argwhere(lazy > 0.2), "places.npy", memory="48MB")
    np.testing.assert_array_equal(np.load("places.npy"), np.argwhere(x > 0.2))
    assert has_held_values(bucket)
    assert any("/selected-" in path for _, path in bucket.requests)


@pytest.mark.slow
def test_a_job_on_a_settled_selection_is_known_again(bucket):
    x = RANDOM.random(400_000)
    np.save("x.npy", x)
    for _ in range(2):  # The second run finds the output finished.
        lazy = ct.open("x.npy")
        ct.store(lazy[lazy > 0.5] * 2 + lazy[lazy > 0.5][::-1], "o.npy", resume=True)
        del lazy
        gc.collect()
    np.testing.assert_array_equal(np.load("o.npy"), x[x > 0.5] * 2 + x[x > 0.5][::-1])
    assert has_held_values(bucket)


@pytest.mark.parametrize("then", ["resume", "overwrite"])
@pytest.mark.parametrize("setting", [URL, None])
def test_a_stopped_job_keeps_its_intermediates(bucket, setting, then):
    np.save("a.npy", a := RANDOM.random((30, 20)))
    output, result = "objects://bucket/o.zarr", chain(ct.open("a.npy"))

    def refuse(method, path):
        if method == "PUT" and "o.zarr/c/" in path:
            raise PermissionError("not yet")

    bucket.before = refuse
    settings = dask.config.set({"contractile.scratch": setting})
    with settings, several_hosts(), through_scratch():
        with pytest.raises(PermissionError, match="not yet"):
            ct.store(result, output)
        folder = "bucket/tmp/" if setting else "bucket/o.zarr.partial/"
        assert any(x.startswith(folder) and "/data/at" in x for x in bucket.objects)
        bucket.before, bucket.requests = lambda *_: None, []
        ct.store(result, output, **{then: True})
    assert has_held_values(bucket) == (then == "overwrite")
    np.testing.assert_allclose(ct.compute(ct.open(output)), chain(a))


@pytest.mark.slow
def test_rechunking(bucket):
    x = np.arange(64, dtype="f4")[:, None, None] + np.arange(400, dtype="f4")[:, None]
    x = np.broadcast_to(x, (64, 400, 500))
    zarr.create_array("x.zarr", data=x, chunks=(1, 400, 500))
    with dask.config.set(num_workers=1):
        ct.store(ct.open("x.zarr"), "y.zarr", chunks=(64, 20, 500), memory="40MB")
    np.testing.assert_array_equal(zarr.open_array("y.zarr")[...], x)
    assert has_held_values(bucket)


def test_a_shuffle_goes_through_bands_of_rows(bucket, monkeypatch):
    monkeypatch.setattr(shuffles, "_MOST_BAND_BYTES", 2**16)
    x, order = RANDOM.random((2000, 20)), RANDOM.permutation(2000)
    np.save("x.npy", x)
    np.save("order.npy", order)
    with forced(eager=False, materialised_share=0, shuffle=lambda: (500, 700)):
        found = ct.compute(ct.open("x.npy")[ct.open("order.npy")], memory="200MB")
    np.testing.assert_array_equal(found, x[order])
    assert any(path.endswith("/data/at.409.0") for _, path in bucket.requests)


@pytest.mark.parametrize("setting", [URL, slow(".")])
def test_a_shuffle_is_planned_wherever_scratch_storage_is_shared(bucket, setting):
    shape = 20_000_000, 20
    x = zarr.create_array("x.zarr", shape=shape, dtype="f4", chunks=(50_000, 20))
    np.lib.format.open_memmap("order.npy", "w+", "i8", shape[:1])
    rows = ct.open("x.zarr")[ct.open("order.npy")]
    with (
        dask.config.set({"contractile.scratch": setting}, num_workers=2),
        several_hosts(),
    ):
        plan = ct.explain(rows, target="o.zarr", memory="400MB")
    assert plan.scratch_bytes >= x.nbytes
    assert plan.bytes_read < 4 * x.nbytes


def test_a_truncated_svd_continues_from_its_checkpoint(bucket):
    np.save("x.npy", x := RANDOM.random((60, 8)))
    folder = "objects://bucket/passes.zarr"
    for is_first in (True, False):
        bucket.requests.clear()
        s = ct.linalg.truncated_svd(ct.open("x.npy"), 2, checkpoint=folder)[1]
        np.testing.assert_allclose(s, np.linalg.svd(x)[1][:2], rtol=1e-4)
        assert any(method == "PUT" for method, _ in bucket.requests) == is_first


def test_its_options_are_its_own_or_the_outputs_and_are_stored_nowhere(bucket):
    seen, usual = set(), ObjectStore._pipe_file

    async def noting(fs, path, value):
        assert b"secret" not in value
        seen.add((path.split("/")[1].partition(".")[0], fs.storage_options["key"]))
        await usual(fs, path, value)

    result = chain(ct.asarray(RANDOM.random((30, 20))))
    options = {"storage_options": {"key": "secret"}}
    with through_scratch(), mock.patch.object(ObjectStore, "_pipe_file", noting):
        ct.store(result, "objects://bucket/a.zarr", **options)
        assert seen == {("a", "secret"), ("tmp", "secret")}
        seen.clear()
        with dask.config.set({"contractile.scratch-options": {"key": "secret 2"}}):
            ct.store(result, "objects://bucket/b.zarr", **options)
    assert seen == {("b", "secret"), ("tmp", "secret 2")}


def test_a_store_that_keeps_the_objects_is_warned_of(bucket):
    def refuse(method, path):
        if method == "DELETE":
            raise PermissionError("no deleting")

    a, bucket.before = RANDOM.random((30, 20)), refuse
    with through_scratch(), pytest.warns(RuntimeWarning, match=f"remove .*{URL}"):
        np.testing.assert_allclose(ct.compute(chain(ct.asarray(a))), chain(a))
    bucket.objects = dict(OTHERS)

"""Whole programs and selections on real workers, of which some die."""

import os
import time
from contextlib import suppress
from itertools import count
from unittest import mock

import numpy as np
import pytest
import zarr
from distributed import WorkerPlugin, get_task_stream
from forcing import forced_plans, planning_with, stages_of
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.implementations.local import LocalFileSystem
from programs import random_program
from slow_job import lengths_of
from test_lost_workers import killing_workers
from whole_programs import (
    INPUTS,
    RANDOM,
    check,
    check_stored_selections,
    from_files,
    neighbours,
    save_inputs,
)
from zarr.storage import FsspecStore, LocalStore, WrapperStore

import contractile as ct
from contractile.kernels import SliceLoop
from contractile.partition.fusion import merging


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def workers():
    with ct.cluster(workers=2, threads=1) as client:
        yield client


@pytest.mark.parametrize("spilling", [False, True])
def test_selections_are_stored(workers, spilling):
    check_stored_selections(spilling)


@pytest.mark.parametrize(
    "store",
    [
        LocalStore,
        lambda path: WrapperStore(WrapperStore(LocalStore(path))),
        lambda path: FsspecStore(
            AsyncFileSystemWrapper(LocalFileSystem(True), asynchronous=True), path=path
        ),
    ],
)
def test_open_zarr_arrays_with_relative_paths(workers, store):
    assert os.getcwd() not in workers.run(os.getcwd).values()
    a = np.arange(36.0).reshape(6, 6)
    given = zarr.create_array(store("a.zarr"), data=a, chunks=(2, 3))
    target = zarr.create_array(store("c.zarr"), data=-a, chunks=(3, 2))
    ct.store(ct.matmul(given, a), target)
    np.testing.assert_array_equal(target[:], a @ a)


@pytest.mark.parametrize("seed", range(100, 124))
def test_random_programs(workers, seed):
    program = random_program(seed)
    results = program(map(ct.asarray, program.inputs))
    targets = [f"out{n}.npy" for n in program.results]
    with forced_plans(seed):
        if seed % 2:
            program.check(ct.compute(*results))
        else:
            ct.store(results, targets)
            program.check(map(np.load, targets))


@pytest.mark.parametrize("partials", [3, 17, 35])
def test_one_task_adds_many_small_partials(workers, partials):
    a = np.random.default_rng(0).integers(1000, size=(partials * 10, 4))
    x = ct.asarray(a)

    def in_tens(sizes):
        return (tuple(min(n, 10) for n in sizes),) * 3

    with planning_with(in_tens), get_task_stream() as ran:
        tasks = ct.explain(x.argmax(0)).tasks
        np.testing.assert_array_equal(ct.compute(x.argmax(0)), a.argmax(0))
    assert len(ran.data) <= tasks <= partials + 4


def test_the_driver_fetches_results_that_share_a_stage(workers):
    x = RANDOM.random((40, 6))
    lazy, sharing = ct.asarray(x), mock.patch.object(merging, "_gains", lambda *_: True)
    with planning_with(lengths_of(10, 10), sharing):
        assert len(stages_of(lazy + 1, lazy * 2)) == 1
        found = ct.compute(lazy + 1, lazy * 2)
    np.testing.assert_array_equal(found, [x + 1, x * 2])


@pytest.mark.parametrize("program", INPUTS, ids=lambda x: x.__name__)
def test_a_program_survives_a_killed_worker(workers, program, tmp_path):
    save_inputs(program)
    workers.wait_for_workers(2)
    with (
        planning_with(lengths_of(3, 3) if program is neighbours else lengths_of(2, 2)),
        killing_workers(workers, 1, tmp_path / "log", after=3),
    ):
        ct.store(from_files(program), "o.npy")
    check(program, "o.npy")


class Counting(WorkerPlugin):
    """Notes how many panels are under way whenever one begins."""

    def setup(self, worker):
        self.run, active, worker.at_once = SliceLoop.run, [], []

        def counted(*arguments, **keywords):
            active.append(None)
            worker.at_once.append(len(active))
            time.sleep(0.01)
            self.run(*arguments, **keywords)
            active.pop()

        SliceLoop.run = counted


def test_a_worker_runs_only_the_tasks_that_its_budget_holds():
    x = RANDOM.random((2000, 500))
    zarr.create_array("x.zarr", data=x, chunks=(500, 500))
    rows = planning_with(lambda sizes: [(500,) * len(sizes)] * 3)
    with rows, ct.cluster(workers=1, threads=4) as client:
        client.register_plugin(Counting())
        for megabytes in count(16, 8):
            result = ct.open("x.zarr").sum(axis=1)
            with suppress(ValueError):
                plan = ct.explain(result, memory=f"{megabytes}MB")
                break
        assert plan._as_dict()["threads"] < min(4, plan.tasks)
        found = ct.compute(result, memory=f"{megabytes}MB")
        (seen,) = client.run(lambda dask_worker: dask_worker.at_once).values()
    assert max(seen) <= plan._as_dict()["threads"]
    np.testing.assert_allclose(found, x.sum(axis=1))

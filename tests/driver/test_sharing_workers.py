"""Tasks go to whichever worker has room, and jobs that run at once share a budget."""

import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import dask
import numpy as np
import pytest
from distributed import Client, WorkerPlugin
from forcing import in_teams, planning_with
from strategies import assert_same

import contractile as ct
from contractile.dask_interop import as_lazy
from contractile.driver import admission, tiled
from contractile.scheduler_config.scheduler import queue_settings
from contractile.worker import tasks
from contractile.worker.meters import Meter
from contractile.worker.read_ahead import readers

A, B = (np.random.default_rng(0).integers(-3, 4, x) * 1.0 for x in [(60, 30), (30, 90)])
PATIENCE = 120


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", A)
    np.save("b.npy", B)


@pytest.fixture(scope="module")
def workers():
    with ct.cluster(workers=2, threads=2) as client:
        yield client


def product():
    return ct.open("a.npy") @ ct.open("b.npy")


def in_rows(length, **options):
    def lengths(sizes):
        return [tuple(length if n == 60 else n for n in sizes)] * 3

    return planning_with(lengths, **options)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Stalling(WorkerPlugin):
    """The first tile that any worker begins waits until so many others are done."""

    name = "stalling"

    def __init__(self, folder, others):
        self.folder, self.others = folder, others

    def setup(self, worker):
        self.usual = usual = tasks._whole_tile

        def whole_tile(tile, *given):
            try:
                (self.folder / "stalled").touch(exist_ok=False)
            except FileExistsError:
                name = f"done {os.getpid()} {tile.box}"
                found = usual(tile, *given)
                (self.folder / name).touch()
                return found
            wait_until(lambda: len(list(self.folder.glob("done *"))) == self.others)
            return usual(tile, *given)

        tasks._whole_tile = whole_tile

    def teardown(self, worker):
        tasks._whole_tile = self.usual


@pytest.mark.parametrize("target", ["c.npy", None])
def test_a_stalled_team_keeps_only_the_task_that_it_runs(workers, tmp_path, target):
    """Dask has started another there, which it could not steal."""
    workers.register_plugin(Stalling(tmp_path, others=5))
    try:
        with in_rows(10), in_teams(bands=False):
            found = ct.store(product(), target) if target else ct.compute(product())
    finally:
        workers.unregister_worker_plugin("stalling")
    assert len({x.name.split()[1] for x in Path().glob("done *")}) == 1
    assert_same(np.load(target) if target else found, A @ B)


def test_tasks_that_follow_a_small_stage_wait_in_the_queue(workers):
    """Or they would all go to the worker that has its result."""
    x = ct.open("a.npy")
    with (
        in_rows(20, materialise=lambda node: node.ndim == 1),
        mock.patch.object(tiled, "on_cluster", wraps=tiled.on_cluster) as run,
    ):
        found = ct.compute(x - x.max(0))
    graph = run.call_args.args[1]
    last = [task for key, task in graph.items() if key[0].startswith("stage2")]
    assert [(t.data_producer, bool(t.dependencies)) for t in last] == [(True, True)] * 3
    assert_same(found, A - A.max(0))


def test_our_own_scheduler_gives_no_task_to_a_busy_thread(workers):
    saturation = workers.run_on_scheduler(
        lambda dask_scheduler: dask_scheduler.WORKER_SATURATION
    )
    assert saturation == 1
    with dask.config.set({"distributed.scheduler.worker-saturation": 2}):
        assert not queue_settings()


@contextmanager
def noting_refusals():
    """Give an event that is set when a job is told to wait."""
    refused, usual = threading.Event(), admission._ask

    def ask(client, function, *given):
        answer = usual(client, function, *given)
        if function is admission._spare_bytes and answer is None:
            refused.set()
        return answer

    with mock.patch.object(admission, "_ask", ask):
        yield refused


def check_that_a_job_waits(holder, client):
    """Another job has left it too little room, until that ends."""
    run = "_on_threads" if client is None else "_on_workers"

    def compute():
        if client is None:
            return ct.compute(product(), memory="100MB")
        with client.as_current():
            return ct.compute(product(), memory="100MB")

    with (
        in_rows(30),
        noting_refusals() as refused,
        mock.patch.object(tiled, run, wraps=getattr(tiled, run)) as started,
        ThreadPoolExecutor(1) as pool,
    ):
        with admission.admitted(holder, 10**7, 10**8):
            assert_same(pool.submit(compute).result(PATIENCE), A @ B)
            assert not refused.is_set()
        with admission.admitted(holder, 10**8 - 10**6, 10**8):
            job = pool.submit(compute)
            assert refused.wait(PATIENCE)
            assert started.call_count == 1
        assert_same(job.result(PATIENCE), A @ B)


def test_jobs_of_two_threads_share_a_budget():
    with dask.config.set(scheduler="threads"):
        check_that_a_job_waits(None, None)


def test_jobs_of_two_clients_share_a_budget(workers):
    with other_client(workers) as other:
        check_that_a_job_waits(other, workers)


def other_client(client):
    address = client.scheduler.address
    return Client(address, security=client.security, set_as_default=False)


def test_the_claim_of_a_client_that_has_gone_lapses(workers):
    with other_client(workers) as other:
        claim = admission._Claim("lost", 10**15, 10**15, other.id)
        assert admission._ask(other, admission._spare_bytes, claim) == 0
    with in_rows(30):
        assert_same(ct.compute(product()), A @ B)


def test_a_job_may_spare_only_what_earlier_ones_have_left():
    def spare(nbytes, budget):
        with admission.admitted(None, nbytes, budget) as found:
            return found

    with admission.admitted(None, 30, 100) as first, ThreadPoolExecutor(1) as pool:
        assert (first, *pool.map(spare, (50, 5), (100, 10))) == (70, 20, 5)


def test_a_job_that_fails_gives_up_its_claim():
    with pytest.raises(ZeroDivisionError), admission.admitted(None, 9, 10):
        raise ZeroDivisionError
    assert not admission._CLAIMS[None]


def test_a_job_inside_a_task_does_not_wait_for_the_job_around_it():
    def inner(rows):
        return rows + ct.compute(product().sum())

    with dask.config.set(scheduler="threads"), in_rows(60), without_room_or_waiting():
        lazy = ct.apply_gufunc(inner, "(n)->(n)", ct.open("a.npy"), output_dtypes=float)
        assert_same(ct.compute(lazy), A + (A @ B).sum())


@contextmanager
def without_room_or_waiting():
    """Let every job claim a whole budget, and raise if it would wait."""
    usual = admission.admitted
    with (
        mock.patch.object(tiled, "admitted", lambda x, *_: usual(x, 10**15, 1)),
        mock.patch.object(admission, "time", None),
    ):
        yield


class Computed:
    """A user's array, each read of which is a job."""

    shape, dtype, ndim = (60, 90), A.dtype, 2

    def __init__(self):
        self.lock = threading.Lock()  # It cannot be sent to a worker.

    def __getitem__(self, index):
        return ct.compute(product())[index]


def test_a_job_that_gives_an_operand_does_not_wait_for_the_job_that_sends_it(workers):
    with in_rows(60), without_room_or_waiting():
        assert_same(ct.compute(ct.asarray(Computed()).sum(0)), (A @ B).sum(0))


def test_a_job_inside_a_read_ahead_does_not_wait_for_the_job_around_it():
    source, out = as_lazy(Computed(), "x").node.origin, np.empty(Computed.shape)
    with (
        dask.config.set(scheduler="threads"),
        in_rows(60),
        admission.admitted(None, 1, 1),
        without_room_or_waiting(),
        readers(1) as reader,
    ):
        reader.start(source, ((0, 60), (0, 90)), out, Meter()).result(PATIENCE)
    assert_same(out, A @ B)


def test_a_claim_is_given_up_even_if_the_scheduler_is_slow_to_hear_it(workers):
    usual, may_go, released = workers.run_on_scheduler, threading.Event(), []

    async def held_up(function, claim):
        while function is admission._release and not may_go.is_set():
            await asyncio.sleep(0.01)
        answer = await usual(function, claim)
        released.append(function is admission._release)
        return answer

    with (
        mock.patch.object(workers, "run_on_scheduler", held_up),
        mock.patch.object(admission, "_RELEASE_SECONDS", 0.01),
        admission.admitted(workers, 1, 1),
    ):
        pass
    may_go.set()
    wait_until(lambda: any(released))

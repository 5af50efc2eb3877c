"""What a plan learns from real workers, and from clusters that grow."""

import itertools
import os
import signal
import sys
import time
from contextlib import contextmanager

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster

import contractile as ct
from contractile.scheduler_config import (
    cluster,
    find_resources,
    machine,
    workers,
)
from contractile.scheduler_config.thresholds import IDLE_WORKER, Thresholds
from contractile.system import processor

MB, GB = 10**6, 10**9
NAMES = ("target", "spill", "pause", "terminate")


def thresholds(**shares):
    return dask.config.set(
        {f"distributed.worker.memory.{k}": shares[k] for k in shares}
    )


@contextmanager
def threaded(count, memory_limit=None):
    """Workers in this process. Without a limit they ignore the memory it holds."""
    with (
        LocalCluster(
            n_workers=count,
            threads_per_worker=1,
            processes=False,
            memory_limit=memory_limit,
            protocol="tcp",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
        ) as started,
        Client(started) as client,
    ):
        yield client


def grow(client, count):
    client.cluster.scale(count)
    client.wait_for_workers(count)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


# Memory thresholds


def test_budget_is_below_the_lowest_threshold_that_is_on():
    for shares in itertools.product([False, 0.05, 0.5, 0.7, 1.0], repeat=4):
        lowest = min(filter(None, shares), default=1)
        with thresholds(**dict(zip(NAMES, shares, strict=True))):
            found = Thresholds.configured()
        room = lowest * 10 * GB - IDLE_WORKER
        assert 0 < found.budget_within(10 * GB) <= room
        assert 0 < found.budget_within(100 * MB) < lowest * 100 * MB
        assert found.budget_within(found.limit_around(GB)) == GB


def test_each_worker_has_its_own_thresholds():
    # These workers never look at the memory, which is all of pytest's.
    with thresholds(**{"monitor-interval": "1h"}), threaded(0, 2 * GB) as client:
        with thresholds(target=False, pause=0.5, terminate=0.1):
            assert find_resources().memory == 30 * MB  # as a nanny's would be
            grow(client, 1)
            assert find_resources().memory == 750 * MB  # No nanny, so none is killed.
        assert find_resources().memory == 750 * MB
        with thresholds(spill=0.3):
            grow(client, 2)
        grow(client, 3)
        assert find_resources().memory == 450 * MB


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_silent_worker_is_assumed_until_it_answers(monkeypatch):
    monkeypatch.setattr(workers, "_PATIENCE_SECONDS", 0.2)
    with (
        thresholds(terminate=0.5),
        cluster(workers=1, threads=1, memory="300MB") as client,
        thresholds(terminate=False),
        dask.config.set({"contractile.memory": None}),
    ):
        (pid,) = client.run(os.getpid).values()
        os.kill(pid, signal.SIGSTOP)
        try:
            silent = find_resources()
            monkeypatch.setattr(workers, "_PATIENCE_SECONDS", 3600)
            assert find_resources() == silent  # It is not waited for again.
        finally:
            os.kill(pid, signal.SIGCONT)
        assert (silent.memory, silent.avx512) == (450 * MB, False)
        wait_until(lambda: find_resources().memory == 300 * MB)
        assert find_resources().avx512 == processor.has_avx512()


def test_workers_without_a_limit_share_their_own_host(monkeypatch):
    with threaded(2):
        monkeypatch.setattr(machine, "memory_limit", lambda: 4 * GB)
        find_resources()
        monkeypatch.setattr(machine, "memory_limit", lambda: 100 * GB)
        assert find_resources().memory == 1050 * MB


# The processor


@pytest.mark.parametrize("has", [False, True])
def test_local_threads_have_our_own_processor(monkeypatch, has):
    monkeypatch.setattr(processor, "has_avx512", lambda: has)
    assert find_resources().avx512 is has


@pytest.mark.parametrize("last", [[False], []], ids=["lacks it", "fails"])
def test_every_worker_is_asked_once_for_its_processor(monkeypatch, last):
    answers = [*last, True, True]
    monkeypatch.setattr(processor, "has_avx512", answers.pop)
    with threaded(0) as client:
        for count, expected in [(0, False), (1, True), (2, True), (3, False)]:
            if count:
                grow(client, count)
            assert [find_resources().avx512 for _ in "abc"] == [expected] * 3
    assert answers == []


# Adaptive clusters


def test_plan_is_for_the_workers_that_an_adaptive_cluster_may_have():
    a = dask.array.ones((20_000, 20_000), chunks=1000)
    with threaded(0, 4 * GB) as client:
        adaptive = client.cluster.adapt(maximum=64)
        found = find_resources()
        assert (found.workers, found.on_demand) == (64, 63)
        assert ct.explain(ct.matmul(a, a)).tasks >= 64
        adaptive.stop()
        assert find_resources().workers == machine.cores()


def test_adaptive_cluster_that_has_workers_may_still_grow():
    with threaded(2) as client:
        adaptive = client.cluster.adapt(minimum=2, maximum_cores=9)
        assert (find_resources().workers, find_resources().on_demand) == (9, 7)
        adaptive.stop()
        assert (find_resources().workers, find_resources().on_demand) == (2, 0)


def test_adaptive_cluster_is_woken_to_take_arrays_from_memory():
    a = np.arange(6.0).reshape(2, 3)
    with threaded(0) as client:
        client.cluster.adapt(maximum=2, interval="50ms", wait_count=100)
        np.testing.assert_array_equal(ct.compute(ct.matmul(a, a.T)), a @ a.T)

"""Jobs on real workers, of which some die."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
from distributed import WorkerPlugin
from forcing import planning_with, stages_of
from slow_job import noting
from strategies import assert_same

import contractile as ct
from contractile.kernels import SliceLoop

TILES = 36


def values(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape) * 1.0


class Slow(WorkerPlugin):
    def __init__(self, log):
        self.log = log

    def setup(self, worker):
        file = os.open(self.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        SliceLoop.run = noting(SliceLoop.run, file, 0.05)


def close_soon(dask_scheduler):
    dask_scheduler.loop.call_later(0.1, dask_scheduler.close)


def cutting(cuts):
    """Tiles with the length that ``cuts`` gives for each label's size."""
    return planning_with(lambda sizes: [tuple(cuts[n] for n in sizes)] * 3)


def panels(log):
    return log.read_text().splitlines()


@contextmanager
def killing_workers(client, count, log, after):
    """Some of the slow workers die once so many panels have been computed."""
    client.register_plugin(Slow(log))
    victims = sorted(client.run(os.getpid).values())[:count]

    def kill():
        while len(panels(log)) < after:
            time.sleep(0.01)
        for victim in victims:
            os.kill(victim, signal.SIGKILL)

    killer = threading.Thread(target=kill, daemon=True)
    killer.start()
    yield
    assert not killer.is_alive(), "the job ended too soon"


@pytest.mark.parametrize("shares", [1, 3])
def test_what_a_lost_worker_wrote_is_not_computed_again(client, shares, tmp_path):
    a, b, log = values(60, 30), values(30, 90), tmp_path / "log"
    np.save(tmp_path / "a.npy", a)
    np.save(tmp_path / "b.npy", b)
    cuts = {60: 10, 90: 15 * shares, 30: 30 // shares}
    with (
        cutting(cuts),
        killing_workers(client, 1, log, after=TILES * 2 // 3),
    ):
        ct.store(ct.matmul(tmp_path / "a.npy", tmp_path / "b.npy"), tmp_path / "c.npy")
    assert_same(np.load(tmp_path / "c.npy"), a @ b)
    assert TILES <= len(panels(log)) <= TILES + 2 * shares


@pytest.mark.parametrize("target", [None, "c.npy"])
def test_arrays_that_lay_on_lost_workers_are_sent_again(client, target, tmp_path):
    a, b, log = values(1500, 2000), values(2000, 30), tmp_path / "log"
    cuts = {1500: 50, 2000: 2000, 30: 30}
    with cutting(cuts), killing_workers(client, 2, log, after=20):
        result = ct.matmul(a, b, memory="80MB")
        assert stages_of(result)[0].stage_ir.inputs[0].layout.home == "tasks"
        if target is None:
            found = ct.compute(result)
        else:
            ct.store(result, tmp_path / target)
            found = np.load(tmp_path / target)
    assert_same(found, a @ b)
    assert 30 <= len(panels(log)) <= 30 + 4


def test_a_block_that_kills_every_worker_ends_the_job():
    def die(block):
        os.kill(os.getpid(), signal.SIGKILL)

    fatal = dask.array.ones((4, 4)).map_blocks(die, meta=np.ones((0, 0)))
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        ct.cluster(workers=1, threads=1),
        pytest.raises(ConnectionError, match="workers died.*memory"),
    ):
        ct.compute(ct.matmul(fatal, fatal))


def test_the_command_stops_resumably_when_no_worker_is_left(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a = values(3000, 3000).astype("f4")
    np.save("a.npy", a)
    job = ["matmul", "a.npy", "a.npy", "-o", "c.npy", "--memory", "12MB", "--quiet"]
    command = [sys.executable, "-m", "contractile", *job, "--resume"]
    process = subprocess.Popen(
        [*command, "--workers", "1", "--threads", "1"],
        stderr=subprocess.PIPE,
        text=True,
    )
    while not list(Path().glob("c.npy.*/*/journal/done-*")):
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.005)
    for child in psutil.Process(process.pid).children(recursive=True):
        child.kill()
    said = process.communicate(timeout=60)[1]
    assert process.returncode == 75
    assert "no worker for 1 s" in said
    assert "Traceback" not in said
    subprocess.run(command, check=True)
    assert_same(np.load("c.npy"), a @ a)


def test_a_job_ends_when_its_scheduler_does(tmp_path):
    log = tmp_path / "log"

    def close():
        while len(panels(log)) < 4:
            time.sleep(0.01)
        client.run_on_scheduler(close_soon)

    with (
        dask.config.set({"distributed.comm.timeouts.connect": "3s"}),
        ct.cluster(workers=1, threads=1) as client,
        cutting({300: 3, 5: 5}),
    ):
        client.register_plugin(Slow(log))
        threading.Thread(target=close, daemon=True).start()
        with pytest.raises(ConnectionError, match="lost its scheduler"):
            ct.compute(ct.matmul(values(300, 5), values(5)))

"""Each of ``cluster_examples/``, small, on loopback and without root."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
import pytest
import zarr

EXAMPLES = Path(__file__).resolve().parents[2] / "cluster_examples"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux and bash")


def run(*command, **environment):
    done = subprocess.run(
        command,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """Puts this Python's commands in PATH, behind any script that a test adds."""
    folders = [tmp_path / "bin", Path(sys.executable).parent, os.environ["PATH"]]
    folders[0].mkdir()
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, folders)))

    def add(name, script):
        (folders[0] / name).write_text(f"#!/bin/bash\n{script}\n")
        (folders[0] / name).chmod(0o700)

    return add


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "my $(data); it's here"  # A shell must take it as text.
    run(sys.executable, EXAMPLES / "make_inputs.py", folder, "--size=300")
    return folder


def assert_product(folder):
    expected = np.load(folder / "A.npy") @ np.load(folder / "B.npy")
    assert expected.std() > 1
    stored = zarr.open_array(folder / "C.zarr", mode="r")[:]
    np.testing.assert_allclose(stored, expected, rtol=0, atol=1e-10)


def test_local_threads(data):
    plan = run(sys.executable, EXAMPLES / "local_threads.py", data, "--threads=3")
    assert "3 threads" in plan
    assert_product(data)


def kill_with_children(process):
    for member in [*psutil.Process(process.pid).children(recursive=True), process]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


@pytest.mark.usefixtures("commands")
def test_several_nodes(data, tmp_path):
    scripts, keys = EXAMPLES / "several_nodes", tmp_path / "my keys"
    run(sys.executable, scripts / "make_keys.py", keys)
    assert all(path.stat().st_mode & 0o077 == 0 for path in [keys, *keys.iterdir()])

    size = ["--nworkers=2", "--nthreads=1", "--memory-limit=1GB", "--host=127.0.0.1"]
    with ExitStack() as stack:
        for command in (
            [scripts / "start_scheduler.sh", keys, "127.0.0.1"],
            [scripts / "start_worker.sh", keys, *size],
        ):
            stack.callback(kill_with_children, subprocess.Popen(command))
        plan = run(
            *[sys.executable, scripts / "multiply.py", keys, data, "--workers=2"],
            DASK_CONFIG=str(keys / "dask.json"),
        )
        assert "tls://127.0.0.1:" in (keys / "scheduler-file").read_text()
        port = json.loads((keys / "scheduler-file").read_text())["services"][
            "dashboard"
        ]
        with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as pages:
            pages.request("GET", "/info/main/workers.html")
            assert pages.getresponse().status == 404
    assert "2 workers" in plan
    assert_product(data)


# Not importorskip: importing dask-jobqueue would replace pytest's Ctrl-C handler.
@pytest.mark.skipif(not find_spec("dask_jobqueue"), reason="needs dask-jobqueue")
def test_jobqueue(data, tmp_path):
    size = ["--jobs=1", "--cores=2", "--job-memory=1GB", f"--keys={tmp_path}"]
    # dask-jobqueue writes its default settings into this folder.
    settings = {"DASK_CONFIG": str(tmp_path / "settings")}
    plan = run(
        sys.executable, EXAMPLES / "jobqueue.py", data, "--local", *size, **settings
    )
    assert "2 threads" in plan
    assert_product(data)


def test_batch_script_runs_a_job(data, commands):
    commands("srun", 'while [[ $1 == --* ]]; do shift; done; exec "$@"')
    job = ["matmul", data / "A.npy", data / "B.npy", "-o", data / "C.zarr"]
    run(
        *[EXAMPLES / "requeue.sbatch", *job],
        SLURM_JOB_ID="7",
        SLURM_JOB_NODELIST="here",
        SLURMD_NODENAME="here",
        SLURM_JOB_CPUS_PER_NODE="1",
        SLURM_MEM_PER_NODE="2000",
    )
    assert_product(data)


@pytest.mark.parametrize(
    ("number", "status", "restarts", "requeued"),
    [
        (signal.SIGUSR1, 75, 0, True),
        (signal.SIGUSR1, 0, 0, False),  # It finished just in time.
        (signal.SIGUSR1, 1, 0, False),
        (signal.SIGUSR1, 75, 50, False),
        (signal.SIGTERM, 75, 0, False),  # scancel
    ],
)
def test_batch_script_requeues_only_when_out_of_time(
    commands, tmp_path, number, status, restarts, requeued
):
    commands("scontrol", 'echo "$@" > asked')
    commands(
        "contractile",
        f"trap 'sleep 0.1; exit {status}' TERM\n"
        "sleep 0.1; touch started; for _ in {1..600}; do sleep 0.05; done",
    )
    job = os.environ | {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(restarts)}
    with subprocess.Popen(
        [EXAMPLES / "requeue.sbatch"], cwd=tmp_path, env=job
    ) as script:
        while not (tmp_path / "started").exists() and script.poll() is None:
            time.sleep(0.01)
        script.send_signal(number)
    assert script.returncode == status
    asked = [path.read_text() for path in tmp_path.glob("asked")]
    assert asked == (["requeue 7\n"] if requeued else [])


def test_mp2_energy(data):
    said = run(sys.executable, EXAMPLES / "mp2_energy.py", data, "--workers=2")
    b, occupied, virtual = (
        np.load(data / f"{name}.npy") for name in ("fitted", "occupied", "virtual")
    )
    v, gap = np.einsum("iaq,jbq->iajb", b, b), occupied[:, None] - virtual
    terms = v * (2 * v - v.swapaxes(1, 3)) / np.add.outer(gap, gap)
    assert float(said.split()[-1]) == pytest.approx(terms.sum())


def test_nearest_neighbours(data):
    said = run(
        sys.executable, EXAMPLES / "nearest_neighbours.py", data, "--memory=30MB"
    )
    assert "scratch   none" in said
    queries, points = (np.load(data / f"{x}.npy") for x in ("queries", "points"))
    distances = np.array([np.linalg.norm(points - x, axis=1) for x in queries[::30]])
    found = np.load(data / "neighbours.npy")[::30]
    np.testing.assert_array_equal(found, distances.argsort(1)[:, :10])
    found = np.load(data / "distances.npy")[::30]
    np.testing.assert_allclose(found, np.sort(distances)[:, :10])

"""A whole program on allocations that are uneven, inherited or not there yet."""

import json
import sys

import numpy as np
import pytest

pytestmark = pytest.mark.timeout(600)

MiB = 2**20

PROGRAM = """
import json, os, socket
import numpy as np
import contractile as ct

def describe(dask_worker):
    return {
        "node": socket.gethostname(),
        "threads": dask_worker.state.nthreads,
        "limit": dask_worker.memory_manager.memory_limit,
        "tasks": dask_worker.state.executed_count,
        "binding": os.environ.get("SLURM_CPU_BIND"),
    }

a, b = ct.open("a.npy"), ct.open("b.npy")

def run(client):
    np.save("best.npy", ct.compute(np.maximum(ct.matmul(a, b.T), 0).max(1)))
    with open("workers.json", "w") as file:
        json.dump(list(client.run(describe).values()), file)
"""
ON_THE_ALLOCATION = """
with ct.cluster(slurm=True) as client:
    run(client)
"""
ON_DEMAND = """
from dask_jobqueue import SLURMCluster
from distributed import Client, Security

private = "127.0.0.1:0"
with SLURMCluster(
    cores=1,
    memory="1GB",
    interface="eth0",
    security=Security.temporary(),
    shared_temp_directory=".",
    scheduler_options={"dashboard_address": private},
    worker_extra_args=["--dashboard-address", private],
) as cluster, Client(cluster) as client:
    # Quick to grow, and too slow to shrink before the workers are counted.
    cluster.adapt(maximum=3, interval="200ms", target_duration="100ms", wait_count=9999)
    assert not client.nthreads() and not cluster.plan
    plan = str(ct.explain(ct.matmul(a, b.T)))
    assert "3 workers" in plan, plan
    run(client)
"""


@pytest.fixture
def run_program(tmp_path):
    """Checks the program's result, and returns what its workers said of themselves."""

    def run(host, launch, ending, rows, **environment):
        rng = np.random.default_rng(0)
        a, b = rng.standard_normal((rows, 1024)), rng.standard_normal((4099, 1024))
        np.save(tmp_path / "a.npy", a)
        np.save(tmp_path / "b.npy", b)
        (tmp_path / "program.py").write_text(PROGRAM + ending)

        done = host.run(*launch.split(), sys.executable, "program.py", **environment)

        assert "Traceback" not in done.stderr
        expected = [np.maximum(x @ b.T, 0).max(1) for x in np.array_split(a, 16)]
        np.testing.assert_allclose(np.load(tmp_path / "best.npy"), np.hstack(expected))
        return json.loads((tmp_path / "workers.json").read_text())

    yield run
    for name in ("a.npy", "b.npy"):
        (tmp_path / name).unlink(missing_ok=True)


def total(workers, node, what):
    return sum(worker[what] for worker in workers if worker["node"] == node)


def test_unequal_nodes_are_used_whole(make_slurm, run_program):
    head, *_ = make_slurm(
        "NodeName=node1 CPUs=6 RealMemory=6000\nNodeName=node2 CPUs=1 RealMemory=1500"
    )
    # The driver is itself a small step, whose settings the workers must not inherit.
    launch = (
        "salloc --nodes=2 --exclusive --mem=0 srun --nodes=1 --ntasks=1 --mem=700M "
        "--cpus-per-task=2 --label env SLURM_CPU_BIND=mask_cpu:0x1 SLURM_DEBUG=1"
    )

    workers = run_program(head, launch, ON_THE_ALLOCATION, rows=8191)

    for node, cores, mebibytes in [("node1", 6, 6000), ("node2", 1, 1500)]:
        assert total(workers, node, "threads") == cores
        assert 0.75 * mebibytes < total(workers, node, "limit") / MiB < mebibytes
        assert total(workers, node, "tasks") > 0
    assert not any("mask_cpu" in (worker["binding"] or "") for worker in workers)


def test_nodes_tell_the_memory_that_slurm_does_not_count(make_slurm, run_program):
    nodes = "NodeName=node[1-2] Sockets=1 CoresPerSocket=1 ThreadsPerCore=2"
    head, *_ = make_slurm(nodes, counted="CR_Core")
    launch = "salloc --nodes=2 --exclusive --mem=0 --hint=nomultithread"
    small_driver = "ct.scheduler_config.machine.memory_limit = lambda: 10**9\n"

    workers = run_program(head, launch, small_driver + ON_THE_ALLOCATION, rows=101)

    assert [worker["threads"] for worker in workers] == [1, 1]
    assert all(worker["limit"] > 10**9 for worker in workers)


def test_adaptive_cluster_grows_from_no_worker(slurm, run_program):
    workers = run_program(slurm[0], "", ON_DEMAND, rows=32749)

    assert len(workers) == 3
    assert sum(worker["tasks"] > 0 for worker in workers) >= 2

"""``ct.cluster(slurm=True)`` and the batch examples, under a real two-node Slurm."""

import json
import re
import sys

import pytest

from benchmarks.hosts import wait_until
from contractile.system.processor import has_avx512

pytestmark = pytest.mark.timeout(600)

SMALL_JOB = ["--nodes=2", "--cpus-per-task=1", "--mem=2G", "--output=job.log"]

# Reports on its cluster, and then holds it until a file appears.
DRIVER = """
import dataclasses, json, os, pathlib, socket, time
from contractile.scheduler_config import cluster, find_resources

with cluster(slurm=True, memory="300MB") as client:
    report = {
        "pid": os.getpid(),
        "scheduler": client.scheduler.address,
        "workers": client.run(socket.gethostname),
        "resources": dataclasses.asdict(find_resources()),
    }
    pathlib.Path("report.new").write_text(json.dumps(report))
    os.rename("report.new", "report.json")
    while not os.path.exists("leave"):
        time.sleep(0.1)
print("left the cluster", flush=True)
time.sleep(300)
"""


def submit(head, *arguments):
    return head.run("sbatch", "--parsable", *SMALL_JOB, *arguments).stdout.strip()


def submit_product(head, examples):
    command = "matmul data/A.npy data/B.npy -o data/C.zarr --memory 100MB"
    return submit(head, examples / "requeue.sbatch", *command.split())


def job_field(head, job, name):
    shown = head.run("scontrol", "show", "job", job).stdout
    return re.search(rf"\b{name}=(\S+)", shown)[1]


def wait_for_end(head, job):
    going = {"PENDING", "RUNNING", "COMPLETING", "REQUEUED"}
    wait_until(lambda: job_field(head, job, "JobState") not in going, "the end", 400)
    return job_field(head, job, "JobState")


def programs(hosts):
    return [name for host in hosts for name in host.programs()]


def wait_for_idle(nodes):
    wait_until(lambda: programs(nodes) == ["slurmd"] * 2, "only slurmd to be left", 30)


def start_driver(head, folder):
    (folder / "driver.py").write_text(DRIVER)
    # The script outlives the driver, so it is not Slurm that ends the workers.
    job = submit(head, "--ntasks-per-node=1", "--wrap=python driver.py; sleep 300")
    wait_until((folder / "report.json").exists, "the cluster")
    return job, json.loads((folder / "report.json").read_text())


def test_cluster_spans_the_allocation_behind_tls(slurm, tmp_path):
    head, *nodes = slurm
    _, report = start_driver(head, tmp_path)

    assert sorted(report["workers"].values()) == ["node1", "node2"]
    assert report["resources"] == {
        "workers": 2,
        "threads": 1,
        "memory": 300_000_000,
        "hosts": 2,
        "distributed": True,
        "avx512": has_avx512(),
        "on_demand": 0,
        "workers_compile": True,
        "queued": 0,
    }
    exposed = [address for node in nodes for address in node.open_ports("python")]
    assert len(exposed) == 5  # the scheduler, two workers and their nannies
    assert report["scheduler"].removeprefix("tls://") in exposed
    for address in exposed:
        assert "CERTIFICATE_REQUIRED" in head.connect_without_key(address)

    (tmp_path / "leave").touch()
    wait_until(lambda: "left the" in (tmp_path / "job.log").read_text(), "the exit")
    wait_until(lambda: programs(nodes[1:]) == ["slurmd"], "the step to end", 10)
    assert "srun" not in programs(nodes)
    assert (tmp_path / "job.log").read_text() == "left the cluster\n"


def test_workers_end_when_the_driver_is_killed(slurm, tmp_path):
    head, *nodes = slurm
    job, report = start_driver(head, tmp_path)
    assert "python" in programs(nodes[1:])

    nodes[0].run("sh", "-c", f"kill -KILL {report['pid']}")

    wait_until(lambda: not {"python", "srun"} & set(programs(nodes)), "the workers", 30)
    assert job_field(head, job, "JobState") == "RUNNING"


def test_sbatch_example_requeues_and_resumes(slurm, examples, make_product, tmp_path):
    head, *nodes = slurm
    product = make_product(head, 6144)
    job = submit_product(head, examples)
    wait_until(product.cells_written, "the first tile")

    head.run("scancel", "--batch", "--signal=USR1", job)  # as at the time limit

    wait_until(lambda: job_field(head, job, "Restarts") == "1", "the requeue")
    wait_for_idle(nodes)
    assert not (product.folder / "C.zarr").exists()
    before = product.cells_written()

    assert wait_for_end(head, job) == "COMPLETED"
    product.assert_right()
    after = product.cells_written()
    assert len(before) < len(after)
    assert before.items() & after.items(), "no finished tile was kept"
    assert "Traceback" not in (tmp_path / "job.log").read_text()
    wait_for_idle(nodes)


def test_cancelled_job_is_not_requeued_but_resumes(slurm, examples, make_product):
    head, *nodes = slurm
    product = make_product(head, 6144)
    job = submit_product(head, examples)
    wait_until(product.cells_written, "the first tile")

    head.run("scancel", job)

    assert wait_for_end(head, job) == "CANCELLED"
    wait_for_idle(nodes)
    assert not (product.folder / "C.zarr").exists()
    again = submit_product(head, examples)
    assert wait_for_end(head, again) == "COMPLETED"
    product.assert_right()


def test_jobqueue_example(slurm, examples, make_product):
    head, *nodes = slurm
    product = make_product(head, 512)

    size = ["--cores=2", "--job-memory=1GB", "--interface=eth0", "--keys=."]
    head.run(sys.executable, examples / "jobqueue.py", "data", *size)

    product.assert_right()
    wait_for_idle(nodes)

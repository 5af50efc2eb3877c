"""Fixtures of the system tests, which need root: ``make test-system``."""

import os
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import zarr

from benchmarks.hosts import network, wait_until

PROGRAMS = [
    "unshare",
    "nsenter",
    "ip",
    "ss",
    "nft",
    "munged",
    "mungekey",
    "slurmctld",
    "slurmd",
    "sbatch",
]

SLURM_CONF = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthType=auth/munge
# A requeued job waits until its old credential has expired.
AuthInfo=socket={folder}/munge.socket,cred_expire=15
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
# These leave the machine's control groups alone.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters={counted}
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
{nodes}
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="session", autouse=True)
def _requirements():
    missing = [program for program in PROGRAMS if not shutil.which(program)]
    if os.geteuid() or missing:
        pytest.fail(
            "the system tests need root, and Debian's iproute2, nftables, slurm-wlm "
            f"and munge; programs missing: {', '.join(missing) or 'none'}",
            pytrace=False,
        )


@pytest.fixture
def examples():
    return Path(__file__).resolve().parents[2] / "cluster_examples"


@pytest.fixture
def make_hosts(tmp_path):
    with ExitStack() as stack:
        yield lambda *names: stack.enter_context(network(names, tmp_path))
    for log in sorted(tmp_path.glob("*.log")):  # pytest shows this after a failure.
        print(f"---- {log.name}\n{log.read_text()[-6000:]}")


@pytest.fixture
def slurm(make_slurm):
    return make_slurm("NodeName=node[1-2] CPUs=2 RealMemory=4000")


@pytest.fixture
def make_slurm(make_hosts, tmp_path_factory):
    """A controller and two nodes of a real Slurm."""

    def make(nodes, counted="CR_CPU_Memory"):
        hosts = make_hosts("head", "node1", "node2")
        folder = tmp_path_factory.mktemp("slurm")  # short, for it holds sockets
        settings = SLURM_CONF.format(folder=folder, nodes=nodes, counted=counted)
        (folder / "slurm.conf").write_text(settings)
        start_slurm(hosts, folder)
        return hosts

    return make


def start_slurm(hosts, folder):
    head, *nodes = hosts
    for host in hosts:
        host.environment["SLURM_CONF"] = str(folder / "slurm.conf")

    head.run("mungekey", f"--keyfile={folder}/munge.key")
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    # Without --force, munged wants a socket that every user can reach.
    head.start("munged", "-F", "--force", f"--socket={folder}/munge.socket", *files)
    wait_until((folder / "munge.socket").exists, "munged")
    head.start("slurmctld", "-D")
    for node in nodes:
        node.start("slurmd", "-D")
    wait_until(
        lambda: head.run("sinfo", "-ho", "%D %t", check=False).stdout == "2 idle\n",
        "two idle nodes",
        seconds=40,
    )


class Product:
    """Matrices whose product takes long enough to be disturbed on the way."""

    def __init__(self, folder):
        self.folder = folder

    def cells_written(self):
        """The output's chunk files so far, with their modification times."""
        found = {}
        for path in self.folder.glob("*C.zarr*/**/c/*/*"):
            if path.name.isdigit():
                found[path.parts[-2:]] = path.stat().st_mtime_ns
        return found

    def assert_right(self):
        a, b = (np.load(self.folder / f"{name}.npy", mmap_mode="r") for name in "AB")
        stored = zarr.open_array(self.folder / "C.zarr", mode="r")[:]
        # Any wrong entry shows in the product with a random vector.
        probe = np.random.default_rng(0).uniform(1, 2, len(a))
        np.testing.assert_allclose(stored @ probe, a @ (b @ probe), rtol=0, atol=1e-6)


@pytest.fixture
def make_product(tmp_path, examples):
    def make(host, size):
        script = examples / "make_inputs.py"
        host.run(sys.executable, script, tmp_path / "data", "--size", size)
        return Product(tmp_path / "data")

    yield make
    shutil.rmtree(tmp_path / "data", ignore_errors=True)

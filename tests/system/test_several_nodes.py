"""The several-nodes example on three worker hosts, over TLS, with failures."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from benchmarks.hosts import Host, wait_until

pytestmark = pytest.mark.timeout(600)

# By default Dask takes up to five minutes to give up on a silent worker.
IMPATIENT = {
    "DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL": "15s",
    "DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "15s",
}


@dataclass
class Cluster:
    head: Host
    nodes: list[Host]
    scripts: Path
    keys: Path

    @property
    def address(self):
        return json.loads((self.keys / "scheduler-file").read_text())["address"]

    def log(self):
        return (self.head.folder / "head.log").read_text()


@pytest.fixture
def cluster(make_hosts, examples, tmp_path):
    head, *nodes = make_hosts("head", "node1", "node2", "node3")
    scripts, keys = examples / "several_nodes", tmp_path / "keys"
    head.run(sys.executable, scripts / "make_keys.py", keys)
    head.start(scripts / "start_scheduler.sh", keys, head.address, **IMPATIENT)
    for node in nodes:
        size = ["--nthreads", 1, "--memory-limit", "1GB"]
        node.start(scripts / "start_worker.sh", keys, *size, **IMPATIENT)
    started = Cluster(head, nodes, scripts, keys)
    wait_until(lambda: started.log().count("Register worker") == 3, "three workers")
    return started


@pytest.mark.parametrize("failure", [Host.power_off, Host.cut_off])
def test_job_survives_the_loss_of_a_worker(cluster, make_product, failure):
    product = make_product(cluster.head, 6144)
    job = cluster.head.start(
        *[sys.executable, cluster.scripts / "multiply.py", cluster.keys, "data"],
        *["--workers=3", "--memory=100MB"],
        DASK_CONFIG=str(cluster.keys / "dask.json"),
    )
    wait_until(product.cells_written, "the first tile")
    victim = cluster.nodes[1]

    failure(victim)

    assert not (product.folder / "C.zarr").exists(), "the job ended too soon"
    assert job.wait(400) == 0
    product.assert_right()
    assert f"Remove worker addr: tls://{victim.address}:" in cluster.log()


def test_every_open_port_requires_the_key(cluster):
    hosts = [cluster.head, *cluster.nodes]
    exposed = [address for host in hosts for address in host.open_ports()]
    assert len(exposed) == 7  # the scheduler, three workers and their nannies
    for address in exposed:
        assert "CERTIFICATE_REQUIRED" in cluster.head.connect_without_key(address)


def test_command_is_served_only_with_the_key(cluster, make_product, tmp_path):
    client = cluster.nodes[0]
    product = make_product(client, 256)
    client.run(sys.executable, cluster.scripts / "make_keys.py", tmp_path / "other")
    command = "contractile matmul data/A.npy data/B.npy -o data/C.zarr --scheduler"

    def attempt(address, keys):
        settings = str(keys / "dask.json")
        return client.run(*command.split(), address, check=False, DASK_CONFIG=settings)

    for address, keys in [
        (cluster.address, tmp_path / "none"),
        (cluster.address.replace("tls:", "tcp:"), tmp_path / "none"),
        (cluster.address, tmp_path / "other"),
    ]:
        refused = attempt(address, keys)
        assert refused.returncode == 2, refused.stderr
        assert f"Dask scheduler at {address}" in refused.stderr
        assert "Traceback" not in refused.stderr
        assert not product.cells_written()

    served = attempt(cluster.address, cluster.keys)
    assert served.returncode == 0, served.stderr
    product.assert_right()

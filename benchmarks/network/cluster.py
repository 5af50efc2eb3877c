"""A network with an S3 server, on which clusters of workers start and stop."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.hosts import Host, limit_links, network, use_object_store, wait_until

LINK_RATE = 1e6
"""The bytes a second that each worker can receive, and send."""
_STORE_PORT, _SCHEDULER_PORT = 9000, 8786
_SETTINGS = {
    "PYTHONPATH": str(Path(__file__).parents[2]),
    "OPENBLAS_NUM_THREADS": "1",
    "DASK_CONTRACTILE__LINK_RATE": str(round(LINK_RATE)),
    "DASK_DISTRIBUTED__SCHEDULER__BANDWIDTH": str(round(LINK_RATE)),
    "DASK_CONTRACTILE__SCRATCH": "s3://benchmark/scratch",
    # Above Dask's 10, a worker turns the others away, and they try again later.
    "DASK_DISTRIBUTED__WORKER__CONNECTIONS__INCOMING": "64",
    # What idle workers do adds up, where sixteen share a few cores.
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "5s",
    "DASK_DISTRIBUTED__WORKER__MEMORY__MONITOR_INTERVAL": "1s",
}
_MINIO = {
    "MINIO_UPDATE": "off",
    "MINIO_BROWSER": "off",
    "MINIO_CALLHOME_ENABLE": "off",
    "MINIO_SCANNER_SPEED": "slowest",
}


class Cluster(NamedTuple):
    workers: int
    names: list[str]
    """Its jobs."""
    sides: list[str]
    rounds: int


class Site:
    """The store's host, whose link has no limit, and a host for each worker."""

    def __init__(self, store: Host, nodes: list[Host]) -> None:
        self.store, self.folder, self._nodes = store, store.folder, nodes

    def write(self, names: list[str], scale: float) -> None:
        """Put the inputs of these jobs on the store."""
        self._wait([self._call("write", names=names, scale=scale)])

    def measure(self, clusters: Sequence[Cluster]) -> None:
        """Run the jobs on these clusters side by side, and switch their hosts off."""
        calls, used = [], []
        for cluster in clusters:
            nodes = [self._nodes.pop() for _ in range(cluster.workers)]
            scheduler = self._start(nodes, _SCHEDULER_PORT + len(self._nodes))
            keywords = {"scheduler": scheduler, **cluster._asdict()}
            calls.append(self._call("measure", **keywords))
            used += nodes
        self._start_together(calls)
        self._wait(calls)
        for node in used:
            node.power_off()

    def _start_together(self, calls: Sequence[subprocess.Popen]) -> None:
        """Let the clients begin to measure, once none is busy starting its cluster."""

        def are_ready() -> bool:
            self._wait([call for call in calls if call.poll()])
            return len(list(self.folder.glob("*.ready"))) == len(calls)

        wait_until(are_ready, "the clusters to start", 600)
        for path in list(self.folder.glob("*.ready")):
            path.unlink()

    def _start(self, nodes: list[Host], port: int) -> str:
        """Start the workers, and a scheduler beside the store. Return its address."""
        address = f"tcp://{self.store.address}:{port}"
        dask = sys.executable, "-m", "dask"
        quiet = "--no-dashboard", "--dashboard-address=127.0.0.1:0"
        self.store.start(*dask, "scheduler", f"--host={address}", *quiet)
        size = "--nthreads=1", "--memory-limit=2GB", "--no-nanny"
        for node in nodes:
            place = f"--local-directory={node.name}"
            node.start(*dask, "worker", address, *size, *quiet, place)
        return address

    def _call(self, function: str, **keywords: Any) -> subprocess.Popen:
        call = json.dumps({"function": function, **keywords})
        return self.store.start(sys.executable, "-m", "benchmarks.network.client", call)

    def _wait(self, calls: Sequence[subprocess.Popen]) -> None:
        if any(call.wait() for call in calls):
            sys.exit((self.folder / "store.log").read_text()[-6000:])


@contextmanager
def site(workers: int) -> Iterator[Site]:
    if not (minio := shutil.which("minio")):
        sys.exit("the network suite needs the command `minio`, and root")
    names = ["store", *(f"node{n}" for n in range(workers))]
    with (
        tempfile.TemporaryDirectory() as folder,
        network(names, Path(folder)) as hosts,
    ):
        store, *nodes = hosts
        address = f"{store.address}:{_STORE_PORT}"
        use_object_store(hosts, f"http://{address}")
        for host in hosts:
            host.environment |= _SETTINGS
        limit_links(store, nodes, LINK_RATE)
        store.start(
            *[minio, "server", "--quiet", f"--address={address}", "objects"],
            **_MINIO,
            HOME=folder,
            MINIO_ROOT_USER=store.environment["AWS_ACCESS_KEY_ID"],
            MINIO_ROOT_PASSWORD=store.environment["AWS_SECRET_ACCESS_KEY"],
        )
        wait_until(lambda: address in store.open_ports("minio"), "the S3 server")
        yield Site(store, nodes)

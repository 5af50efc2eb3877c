"""A job on hosts that share no folder, with data, scratch storage and output on S3."""

import sys

from benchmarks.hosts import use_object_store, wait_until

# The steps need whole rows and then whole columns, which do not fit in the budget.
JOB = """
import sys

import dask, fsspec, numpy as np, zarr
from distributed import Client

import contractile as ct


def program(x):
    return np.sort(np.fft.fft(x, axis=1).real, axis=0)


fsspec.filesystem("s3").mkdir("bucket")
a = np.random.default_rng(0).standard_normal((4000, 4000), np.float32)
zarr.create_array("s3://bucket/a.zarr", data=a, chunks=(100, 4000), compressors=None)
with Client(sys.argv[1]) as client:
    client.wait_for_workers(2)
    dask.config.set({"contractile.scratch": "s3://bucket/scratch"})
    result = program(ct.open("s3://bucket/a.zarr"))
    options = {"target": "s3://bucket/out.zarr", "chunks": (4000, 100)}
    options |= {"compression": None, "memory": "70MB"}
    assert ct.explain(result, **options).scratch_bytes
    ct.store(result, **options)

stored = zarr.open_array("s3://bucket/out.zarr", mode="r")[...]
np.testing.assert_allclose(stored, program(a), 1e-4, 1e-4)
left = {path.split("/")[1] for path in fsspec.filesystem("s3").find("bucket")}
assert left == {"a.zarr", "out.zarr"}, left
"""


def test_hosts_that_share_only_an_object_store(make_hosts, tmp_path):
    head, *nodes = hosts = make_hosts("head", "node1", "node2")
    store, scheduler = f"{head.address}:9000", f"tcp://{head.address}:8786"
    use_object_store(hosts, f"http://{store}")
    for host in hosts:  # Each gets an empty working and temporary folder of its own.
        host.run("mount", "-t", "tmpfs", "own", tmp_path)
        host.environment["TMPDIR"] = str(tmp_path)
    head.run("touch", "private")
    assert nodes[0].run("ls").stdout == ""

    head.start("moto_server", "--host", head.address, "--port", 9000)
    quiet = "--no-dashboard", "--dashboard-address=127.0.0.1:0"
    head.start("dask", "scheduler", f"--host={scheduler}", *quiet)
    for node in nodes:
        node.start("dask", "worker", scheduler, "--nthreads=1", "--no-nanny", *quiet)
    wait_until(lambda: store in head.open_ports(), "the S3 server")

    head.run(sys.executable, "-c", JOB, scheduler)

    written = (tmp_path / "head.log").read_text().splitlines()
    for node in nodes:  # The server's log begins each line with the sender's address.
        own = [x for x in written if x.startswith(node.address) and "PUT" in x]
        assert any("/bucket/scratch/" in x for x in own)
        assert any("/bucket/out.zarr" in x for x in own)

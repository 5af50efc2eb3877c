"""Outputs on a real disk of their own: a small tmpfs that only one host sees."""

import sys
from pathlib import Path

import pytest

SLOWLY = [sys.executable, Path(__file__).parents[1] / "slow_job.py", "log"]
JOB = "matmul data/A.npy data/B.npy --overwrite --resume --threads 1 --quiet -o"
OLD = "import contractile, sys; contractile.store([1, 2], sys.argv[1])"
SHOW = "import contractile, sys; print(contractile.open(sys.argv[1]).compute())"
COPY = "contractile einsum ij->ij -o data/C.zarr"


@pytest.mark.parametrize("output", ["disk/C.zarr", "disk/C.npy"])
def test_a_full_disk_loses_nothing(make_hosts, make_product, output):
    (host,) = make_hosts("head")
    product = make_product(host, 2048)  # whose result takes 34 MB
    host.run("mount", "--mkdir", "-t", "tmpfs", "-o", "size=40M", "tmpfs", "disk")
    host.run(sys.executable, "-c", OLD, output)
    job = [*JOB.split(), output]
    # Another user fills the disk once the job has found room on it.
    wait = "until ls disk/*.partial/*/journal/done-*; do sleep 0.01; done"
    other = host.start("sh", "-c", f"{wait}; cat /dev/zero > disk/other")

    failed = host.run(*SLOWLY, 2, 2, 0.5, 300, *job, check=False)

    assert failed.returncode == 2, failed.stderr
    (line,) = failed.stderr.splitlines()
    assert output in line
    assert "No space left on device" in line
    assert host.run(sys.executable, "-c", SHOW, output).stdout == "[1 2]\n"
    assert host.run("sh", "-c", "ls disk/*.partial/*/journal/done-*").stdout
    other.wait(60)
    host.run("rm", "disk/other")
    host.run("contractile", *job)
    host.run(*COPY.split(), output)
    product.assert_right()


def test_a_mount_point_is_refused_before_any_work(make_hosts, make_product):
    (host,) = make_hosts("head")
    make_product(host, 16)
    host.run("mount", "--mkdir", "-t", "tmpfs", "tmpfs", "C.zarr")
    refused = host.run("contractile", *JOB.split(), "C.zarr", "--dry-run", check=False)
    assert refused.returncode == 2
    assert "mount point" in refused.stderr

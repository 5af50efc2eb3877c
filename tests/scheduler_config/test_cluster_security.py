"""No other user of the machine can reach or feed a cluster that contractile starts."""

import os
import socket
import ssl
import stat
import sys
import tempfile
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
from distributed import Client, Security

import contractile as ct
from contractile.cli import main

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="lists sockets")


def listening(processes):
    found = (x for process in processes for x in process.net_connections("inet"))
    return {tuple(x.laddr) for x in found if x.status == psutil.CONN_LISTEN}


@contextmanager
def watched_cluster(**options):
    """Yields the client, the processes that it started and the ports that it opened."""
    me = psutil.Process()
    others, before = set(me.children(recursive=True)), listening([me])
    with ct.cluster(workers=1, threads=1, **options) as client:
        started = set(me.children(recursive=True)) - others
        yield client, started, listening([me, *started]) - before


def assert_demands_the_key(address):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with (
        socket.create_connection(address, timeout=30) as plain,
        context.wrap_socket(plain) as secured,  # A port without TLS fails here.
        pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED|EOF"),
    ):
        if not secured.recv(1):  # Dask greets whomever it accepts.
            raise ssl.SSLEOFError("EOF")


@pytest.fixture
def one_node(tmp_path, monkeypatch):
    srun = tmp_path / "srun"
    srun.write_text('#!/bin/sh\nwhile [ "${1#--}" != "$1" ]; do shift; done\nexec "$@"')
    srun.chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SLURMD_NODENAME", "here")
    job = {"JOB_ID": 7, "JOB_NODELIST": "here", "JOB_CPUS_PER_NODE": 1}
    for name, value in (job | {"MEM_PER_NODE": 2000}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))


@pytest.mark.parametrize("slurm", [False, True])
def test_every_port_demands_the_key(slurm, request):
    if slurm:
        request.getfixturevalue("one_node")
    with watched_cluster(slurm=slurm) as (client, started, ports):
        assert [host for host, _ in ports] == ["127.0.0.1"] * 3  # with the nanny's
        for port in ports:
            assert_demands_the_key(port)
        with pytest.raises(OSError):
            Client(
                client.scheduler.address,
                security=Security.temporary(),
                timeout=0.5,
                set_as_default=False,
            )
        assert client.submit(abs, -1).result() == 1

        assert client.dashboard_link is None
        assert "Dashboard" not in client._repr_html_().partition("Scheduler Info")[0]
        secret = client.security.tls_client_key.splitlines()[2]
        assert not any(secret in " ".join(x.cmdline()) for x in started)


def test_servers_keep_out_of_folders_that_others_can_write(tmp_path, monkeypatch):
    shared = tmp_path / "dask-scratch-space"
    shared.mkdir()
    shared.chmod(0o777)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    path = list(sys.path)
    with ct.cluster(workers=1, threads=1) as client:
        assert sys.path == path
        for nanny in (False, True):
            (imports,) = client.run(lambda: sys.path, nanny=nanny).values()
            assert not any(Path(x).is_relative_to(shared) for x in imports)
        made = set(tmp_path.iterdir()) - {shared}
        assert {stat.S_IMODE(x.stat().st_mode) for x in made} == {0o700}
        secret = client.security.tls_client_key.splitlines()[2].encode()
        files = [x for x in tmp_path.rglob("*") if x.is_file()]
        assert not any(secret in x.read_bytes() for x in files)
    assert list(tmp_path.rglob("*")) == [shared]


def test_status_pages_are_served_when_asked_for():
    with watched_cluster(status_pages=True) as (client, _, ports):
        assert [host for host, _ in ports] == ["127.0.0.1"] * 5
        health = client.dashboard_link.replace("/status", "/health")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert direct.open(health, timeout=30).read() == b"ok"
        assert client.scheduler.address.startswith("tls://")


def test_the_command_says_where_the_status_pages_are(tmp_path, capsys):
    np.save(a := tmp_path / "a.npy", np.eye(2))
    job = ["matmul", str(a), str(a), "--dry-run", "--status-pages"]
    assert main(job) == 2
    assert "--status-pages needs --workers or --slurm" in capsys.readouterr().err
    assert main([*job, "--workers=1"]) == 0
    assert "status pages are at http://127.0.0.1:" in capsys.readouterr().err

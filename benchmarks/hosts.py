"""Hosts made of Linux namespaces, on a network that leads nowhere else.

Each has its own network, name and processes, and all share the file system, as the
nodes of a cluster do. Nothing is named or routed outside them, and they vanish with
the benchmark or the system test that made them, even if it is killed.
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

# A host's first process reaps orphans and lives until its maker closes its input. The
# kernel then kills every other process of the host.
INIT = (
    "import signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN);"
    "print('up', flush=True); sys.stdin.read()"
)
UNSHARE = [
    "unshare",
    "--net",
    "--uts",
    "--mount",
    "--pid",
    "--fork",
    "--mount-proc",
    "--kill-child",
]
KEYLESS = """
import socket, ssl, sys
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
with socket.create_connection((sys.argv[1], int(sys.argv[2])), timeout=20) as plain:
    try:
        print("answered", context.wrap_socket(plain).recv(1))
    except OSError as error:
        print(error)
"""
DROP_EVERYTHING = """
table inet cut {
    chain input { type filter hook input priority 0; iifname "eth0" drop; }
    chain output { type filter hook output priority 0; oifname "eth0" drop; }
}
"""
_SUBNET = "10.77.0"
# On a slow link each packet wakes its reader, and small ones would keep the cores busy.
# A fast link's driver merges them to about this size.
_MTU = 32_000
# An Ethernet frame, and what TCP can carry in it.
_FRAME_BYTES, _PAYLOAD_BYTES = _MTU + 14, _MTU - 52


def wait_until(
    condition: Callable[[], object], what: str, seconds: float = 120
) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.1)


class Host:
    def __init__(self, name: str, address: str, folder: Path) -> None:
        self.name, self.address, self.folder = name, address, folder
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
        }
        self._started: list[subprocess.Popen] = []
        self._holder = subprocess.Popen(
            [*UNSHARE, sys.executable, "-c", INIT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"up\n", "cannot make namespaces"
        (init,) = psutil.Process(self._holder.pid).children()
        self.pid = init.pid

    def run(self, *command, check=True, **environment) -> subprocess.CompletedProcess:
        done = subprocess.run(
            self._inside(command),
            env=self.environment | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=180,
        )
        assert not (check and done.returncode), f"{command}: {done.stdout}{done.stderr}"
        return done

    def start(self, *command, **environment) -> subprocess.Popen:
        """Run in the background, with the output in this host's log."""
        with (self.folder / f"{self.name}.log").open("a") as log:
            process = subprocess.Popen(
                self._inside(command),
                env=self.environment | environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._started.append(process)
        return process

    def programs(self) -> list[str]:
        """The names of this host's live processes, but for its first."""
        own = os.readlink(f"/proc/{self.pid}/ns/pid")
        found = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                inside = os.readlink(f"/proc/{process.pid}/ns/pid") == own
                if inside and process.pid != self.pid and process.status() != "zombie":
                    found.append(process.name())
        return found

    def open_ports(self, program: str = "") -> list[str]:
        """Where other hosts could reach a program's listening sockets."""
        rows = self.run("ss", "-Hltnp").stdout.splitlines()
        listening = [row.split()[3] for row in rows if f'(("{program}' in row]
        exposed = [at for at in listening if not at.startswith(("127.", "[::1]"))]
        return sorted({f"{self.address}:{at.rpartition(':')[2]}" for at in exposed})

    def connect_without_key(self, address: str) -> str:
        """What a TLS client with no key is told at ``host:port``."""
        return self.run(sys.executable, "-c", KEYLESS, *address.split(":")).stdout

    def cut_off(self) -> None:
        """Drop every packet in silence, as a failed switch does."""
        self.run("nft", DROP_EVERYTHING)

    def power_off(self) -> None:
        """SIGKILL every process of the host."""
        self._holder.stdin.close()
        self._holder.stdout.close()
        for process in [*self._started, self._holder]:
            process.wait(60)

    def _inside(self, command) -> list[str]:
        enter = [
            "nsenter",
            f"--target={self.pid}",
            "--net",
            "--uts",
            "--mount",
            "--pid",
        ]
        return [*enter, f"--wdns={self.folder}", "--", *map(str, command)]


@contextmanager
def network(names: Sequence[str], folder: Path) -> Iterator[list[Host]]:
    """Make hosts that reach each other. The first has the switch."""
    with ExitStack() as stack:
        hosts = []
        for number, name in enumerate(names, start=1):
            hosts.append(Host(name, f"{_SUBNET}.{number}", folder))
            stack.callback(hosts[-1].power_off)
        _join(hosts, folder)
        yield hosts


def limit_links(hub: Host, hosts: Sequence[Host], rate: float) -> None:
    """Let TCP carry ``rate`` bytes a second to each host, and as many from it.

    A packet may wait for seconds on so slow a link, which TCP would take for a loss. So
    the queues are long, the windows are short, and nothing is sent again in haste.
    """
    frames = f"{round(rate * _FRAME_BYTES / _PAYLOAD_BYTES)}bps"
    bucket = ["tbf", "rate", frames, "burst", "64kb", "latency", "10s"]
    for host in hosts:
        for end, device in [(hub, f"to-{host.name}"), (host, "eth0")]:
            end.run("tc", "qdisc", "add", "dev", device, "root", *bucket)
    patience = ["congctl", "reno", "cwnd", "lock", "4", "rto_min", "10s"]
    for host in [hub, *hosts]:
        host.run("ip", "route", "replace", f"{_SUBNET}.0/24", "dev", "eth0", *patience)
        host.run("sh", "-c", "echo 0 > /proc/sys/net/ipv4/tcp_early_retrans")


def use_object_store(hosts: Sequence[Host], endpoint: str) -> None:
    """Point the hosts' programs at an S3 server, and at no account or proxy."""
    settings = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing-only",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    for host in hosts:
        host.environment = settings | {
            name: value
            for name, value in host.environment.items()
            if not name.startswith(("AWS_", "FSSPEC_S3", "MINIO_"))
            and not name.lower().endswith("_proxy")
        }


def _join(hosts: list[Host], folder: Path) -> None:
    """Plug the hosts into a bridge in the first, and teach them each other's names."""
    hub = hosts[0]
    # Without a MAC address of its own, a bridge borrows its lowest port's, and losing
    # that host would cut the hub off from all the others.
    fixed = ["address", "02:00:00:00:00:01"]
    hub.run("ip", "link", "add", "switch", *fixed, "up", "type", "bridge")
    names = folder / "hosts"
    rows = [f"{host.address} {host.name}\n" for host in hosts]
    names.write_text("".join(["127.0.0.1 localhost\n", *rows]))
    for host in hosts:
        # From outside, where the process ids that name the two ends are valid.
        near = [f"to-{host.name}", "mtu", str(_MTU), "netns", str(hub.pid)]
        far = ["eth0", "mtu", str(_MTU), "netns", str(host.pid)]
        subprocess.run(
            ["ip", "link", "add", *near, "type", "veth", "peer", "name", *far],
            check=True,
        )
        hub.run("ip", "link", "set", f"to-{host.name}", "master", "switch", "up")
        host.run("ip", "address", "add", f"{host.address}/24", "dev", "eth0")
        host.run("ip", "link", "set", "eth0", "up")
        host.run("ip", "link", "set", "lo", "up")
        host.run("hostname", host.name)
        host.run("mount", "--bind", names, "/etc/hosts")

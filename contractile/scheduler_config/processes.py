"""Starting and stopping the scheduler and Dask's worker launcher.

Workers are not children of ``LocalCluster``. Those would import the user's main
script again, die of the terminal's Ctrl-C before the driver could stop in good order,
and leave their BLAS settings in this process's environment.
"""

from __future__ import annotations

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import dask
from distributed import Client, LocalCluster, Security

from contractile.extras import require
from contractile.scheduler_config.layout import LOOPBACK, Layout
from contractile.scheduler_config.signals import signals_deferred

# Importing from a busy shared file system can take minutes.
_START_SECONDS = 600
_STOP_SECONDS = 15
_NO_WORKERS = "distributed.scheduler.no-workers-timeout"
_NO_WORKERS_SECONDS = 300

# Dask's HTTP servers have no authentication, even on a TLS cluster.
_HTTP_ADDRESS = f"{LOOPBACK}:0"

_INHERITED_SETTINGS = ("array", "contractile", "distributed", "temporary-directory")


@contextmanager
def running(layout: Layout) -> Iterator[Client]:
    """Run a cluster until the block is left, whichever way."""
    security = _security(layout)
    with ExitStack() as stack:
        launcher = None
        try:
            with signals_deferred():
                scheduler = stack.enter_context(_scheduler(layout, security))
                address = scheduler.scheduler_address
                launcher = stack.enter_context(_launcher(layout, address, security))
                client = stack.enter_context(Client(address, security=security))
            _wait_for_workers(client, launcher, layout.workers)
        except KeyboardInterrupt:
            # Half-started nannies would close with tracebacks.
            if launcher is not None and not layout.prefix:
                os.killpg(launcher.pid, signal.SIGKILL)
            raise
        watch = partial(_give_up_after, launcher, scheduler.scheduler)
        threading.Thread(target=watch, name="contractile-launcher", daemon=True).start()
        yield client


def _give_up_after(launcher: subprocess.Popen[bytes], scheduler: Any) -> None:
    """Once the nannies have gone, no worker will come back."""
    while launcher.poll() is None:
        time.sleep(0.5)
    scheduler.no_workers_timeout = 1


def _security(layout: Layout) -> Security:
    if not layout.across_machines:
        return Security()
    require("cryptography", "tls")
    return Security.temporary()


def _scheduler(layout: Layout, security: Security) -> LocalCluster:
    # Nobody adds workers to this cluster, so Dask must not wait for them for ever.
    patience = dask.config.get(_NO_WORKERS, None) or _NO_WORKERS_SECONDS
    with dask.config.set({_NO_WORKERS: patience}):
        return LocalCluster(
            n_workers=0,
            host=layout.host,
            security=security,
            dashboard_address=_HTTP_ADDRESS,
            silence_logs=logging.ERROR,
        )


@contextmanager
def _launcher(
    layout: Layout, address: str, security: Security
) -> Iterator[subprocess.Popen[bytes]]:
    spec = json.dumps({index: _nanny(layout) for index in range(layout.nannies)})
    command = [sys.executable, "-P", "-m", "distributed.cli.dask_spec", address]
    process = subprocess.Popen(
        [*layout.prefix, *command, "--spec", spec],
        stdin=subprocess.PIPE,
        env=_environment(security),
        start_new_session=True,  # Signals to the driver's group are for it alone.
    )
    try:
        yield process
    finally:
        _stop(process)


def _nanny(layout: Layout) -> dict[str, Any]:
    options = {
        "nthreads": layout.threads,
        "memory_limit": layout.memory_limit,
        "host": None if layout.across_machines else LOOPBACK,
        "interface": layout.interface,
        "dashboard": False,
        "dashboard_address": _HTTP_ADDRESS,
        "death_timeout": _START_SECONDS,
        "silence_logs": logging.ERROR,
        "preload_nanny": [str(Path(__file__).with_name("lifeline.py"))],
    }
    return {"cls": "distributed.Nanny", "opts": options}


def _environment(security: Any) -> dict[str, str]:
    """This process's environment, import path and Dask settings, with the keys.

    Only its owner can read a process's environment, whereas anyone can read its
    command line. Unlike a file, it needs no shared disk and is never left behind.
    """
    chosen = {name: dask.config.get(name, None) for name in _INHERITED_SETTINGS}
    settings = json.loads(json.dumps(chosen, default=str))
    dask.config.set(
        {
            # A task's error reaches the driver, so the worker need not print it too.
            "logging": {"distributed": "error", "distributed.worker": "critical"},
            "distributed.comm.require-encryption": security.require_encryption,
            "distributed.comm.tls.ca-file": security.tls_ca_file,
            "distributed.comm.tls.worker.cert": security.tls_worker_cert,
            "distributed.comm.tls.worker.key": security.tls_worker_key,
            "distributed.comm.tls.client.cert": security.tls_client_cert,
            "distributed.comm.tls.client.key": security.tls_client_key,
        },
        config=settings,
    )
    # Dask lets its own variables override inherited settings, which hold them already.
    overriding = ("DASK_DISTRIBUTED__", "DASK_CONTRACTILE__")
    kept = {k: v for k, v in os.environ.items() if not k.startswith(overriding)}
    return kept | {
        "DASK_INTERNAL_INHERIT_CONFIG": dask.config.serialize(settings),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
    }


def _wait_for_workers(
    client: Client, launcher: subprocess.Popen[bytes], wanted: int
) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while (started := len(client.nthreads())) < wanted:
        if launcher.poll() is not None:
            raise OSError(
                f"the workers did not start: their launcher ended with status "
                f"{launcher.returncode}; its messages are on standard error"
            )
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"only {started} of {wanted} workers started in {_START_SECONDS} s; if "
                "the nodes have several networks, name one in contractile.interface"
            )
        time.sleep(0.02)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Cut the lifeline; failing that, have srun end its step; failing that, kill."""
    assert process.stdin is not None
    for step in (process.stdin.close, process.terminate, process.kill):
        step()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
            return

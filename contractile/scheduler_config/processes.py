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
from contractile.scheduler_config import slurm
from contractile.scheduler_config.arrangement import LOOPBACK, Arrangement, Group
from contractile.scheduler_config.signals import signals_deferred

# Importing from a busy shared file system can take minutes.
_START_SECONDS = 600
_STOP_SECONDS = 15
_NO_WORKERS = "distributed.scheduler.no-workers-timeout"
_NO_WORKERS_SECONDS = 300

# Dask's HTTP servers have no authentication, even on a TLS cluster.
_HTTP_ADDRESS = f"{LOOPBACK}:0"

_INHERITED_SETTINGS = ("array", "contractile", "distributed", "temporary-directory")

Launchers = list[subprocess.Popen[bytes]]


@contextmanager
def running(arranged: Arrangement) -> Iterator[Client]:
    """Run a cluster until the block is left, whichever way."""
    security = _security(arranged)
    with ExitStack() as stack:
        launchers: Launchers = []
        try:
            with signals_deferred():
                scheduler = stack.enter_context(_scheduler(arranged, security))
                address = scheduler.scheduler_address
                stack.callback(_stop, launchers)
                for group in arranged.groups:
                    launchers.append(_launch(arranged, group, address, security))
                client = stack.enter_context(Client(address, security=security))
            wanted = sum(group.workers for group in arranged.groups)
            _wait_for_workers(scheduler.scheduler, launchers, wanted)
        except KeyboardInterrupt:
            # Half-started nannies would close with tracebacks.
            for launcher, group in zip(launchers, arranged.groups, strict=False):
                if not group.prefix:
                    os.killpg(launcher.pid, signal.SIGKILL)
            raise
        watch = partial(_give_up_after, launchers, scheduler.scheduler)
        threading.Thread(target=watch, name="contractile-launcher", daemon=True).start()
        yield client


def _give_up_after(launchers: Launchers, scheduler: Any) -> None:
    """Once the nannies have gone, no worker will come back."""
    while any(launcher.poll() is None for launcher in launchers):
        time.sleep(0.5)
    scheduler.no_workers_timeout = 1


def _security(arranged: Arrangement) -> Security:
    if not arranged.across_machines:
        return Security()
    require("cryptography", "tls")
    return Security.temporary()


def _scheduler(arranged: Arrangement, security: Security) -> LocalCluster:
    # Nobody adds workers to this cluster, so Dask must not wait for them for ever.
    patience = dask.config.get(_NO_WORKERS, None) or _NO_WORKERS_SECONDS
    with dask.config.set({_NO_WORKERS: patience}):
        return LocalCluster(
            n_workers=0,
            host=arranged.host,
            security=security,
            dashboard_address=_HTTP_ADDRESS,
            silence_logs=logging.ERROR,
        )


def _launch(
    arranged: Arrangement, group: Group, address: str, security: Security
) -> subprocess.Popen[bytes]:
    spec = json.dumps(dict.fromkeys(range(group.nannies), _nanny(arranged, group)))
    command = [sys.executable, "-P", "-m", "distributed.cli.dask_spec", address]
    environment = _environment(security)
    return subprocess.Popen(
        [*group.prefix, *command, "--spec", spec],
        stdin=subprocess.PIPE,
        env=slurm.step_environment(environment) if group.prefix else environment,
        start_new_session=True,  # Signals to the driver's group are for it alone.
    )


def _nanny(arranged: Arrangement, group: Group) -> dict[str, Any]:
    options = {
        "nthreads": group.threads,
        "memory_limit": group.memory_limit,
        "host": None if arranged.across_machines else LOOPBACK,
        "interface": arranged.interface,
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
        **slurm.import_path(),
    }


def _wait_for_workers(scheduler: Any, launchers: Launchers, wanted: int) -> None:
    deadline = time.monotonic() + _START_SECONDS
    # Not through the client: Dask logs a traceback if a signal comes as a call begins.
    while (started := len(scheduler.workers)) < wanted:
        if ended := [x for x in launchers if x.poll() is not None]:
            raise OSError(
                f"the workers did not start: their launcher ended with status "
                f"{ended[0].returncode}; its messages are on standard error"
            )
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"only {started} of {wanted} workers started in {_START_SECONDS} s; if "
                "the nodes have several networks, name one in contractile.interface"
            )
        time.sleep(0.02)


def _stop(launchers: Launchers) -> None:
    """Cut the lifelines; failing that, have srun end its step; failing that, kill."""
    for step in (_cut_lifeline, subprocess.Popen.terminate, subprocess.Popen.kill):
        for launcher in launchers:
            step(launcher)
        deadline = time.monotonic() + _STOP_SECONDS
        with suppress(subprocess.TimeoutExpired):
            for launcher in launchers:
                launcher.wait(max(0, deadline - time.monotonic()))
            return


def _cut_lifeline(launcher: subprocess.Popen[bytes]) -> None:
    assert launcher.stdin is not None
    launcher.stdin.close()

"""Starting and stopping the scheduler and the launchers of its workers.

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
from typing import Any

import dask
from distributed import Security

from contractile.scheduler_config import nannies, slurm
from contractile.scheduler_config.arrangement import LOOPBACK, Arrangement, Group
from contractile.scheduler_config.scheduler import (
    Client,
    http_address,
    running_scheduler,
)
from contractile.scheduler_config.signals import signals_deferred

# Importing from a busy shared file system can take minutes.
_START_SECONDS = 600
_STOP_SECONDS = 15

_INHERITED_SETTINGS = ("array", "contractile", "distributed", "temporary-directory")

Launchers = list[subprocess.Popen[bytes]]


@contextmanager
def running(arranged: Arrangement, status_pages: bool) -> Iterator[Client]:
    """Run a cluster for the duration of the block, and stop it on any exit."""
    # Loopback needs a key too: every user of the machine can connect to it.
    security = Security.temporary()
    with ExitStack() as stack:
        launchers: Launchers = []
        try:
            with signals_deferred():
                scheduler = stack.enter_context(
                    running_scheduler(arranged.host, security, status_pages)
                )
                address = scheduler.address
                stack.callback(_stop, launchers)
                for group in arranged.groups:
                    options = _nanny_options(arranged, group, status_pages)
                    launchers.append(_launch(group, address, options, security))
                client = stack.enter_context(Client(address, security=security))
            wanted = sum(group.workers for group in arranged.groups)
            _wait_for_workers(scheduler, launchers, wanted)
        except KeyboardInterrupt:
            # Half-started nannies would close with tracebacks.
            for launcher, group in zip(launchers, arranged.groups, strict=False):
                if not group.prefix:
                    os.killpg(launcher.pid, signal.SIGKILL)
            raise
        watch = partial(_give_up_after, launchers, scheduler)
        threading.Thread(target=watch, name="contractile-launcher", daemon=True).start()
        yield client


def _give_up_after(launchers: Launchers, scheduler: Any) -> None:
    """Wait for all launchers to exit, then stop the scheduler waiting for workers."""
    while any(launcher.poll() is None for launcher in launchers):
        time.sleep(0.5)
    scheduler.no_workers_timeout = 1


def _launch(
    group: Group, address: str, options: dict[str, Any], security: Security
) -> subprocess.Popen[bytes]:
    script = [sys.executable, "-P", nannies.__file__]
    environment = _environment(security)
    return subprocess.Popen(
        [*group.prefix, *script, address, str(group.nannies), json.dumps(options)],
        stdin=subprocess.PIPE,
        env=slurm.step_environment(environment) if group.prefix else environment,
        start_new_session=True,  # Signals to the driver's group are for it alone.
    )


def _nanny_options(
    arranged: Arrangement, group: Group, status_pages: bool
) -> dict[str, Any]:
    return {
        "nthreads": group.threads,
        "memory_limit": group.memory_limit,
        "host": None if arranged.across_machines else LOOPBACK,
        "interface": arranged.interface,
        "dashboard": False,
        "dashboard_address": http_address(status_pages),
        "death_timeout": _START_SECONDS,
        "silence_logs": logging.ERROR,
    }


def _environment(security: Any) -> dict[str, str]:
    """Build the workers' environment: ours, plus import path, settings and TLS keys.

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
    # Dask's environment variables would override the inherited settings, which already
    # include their values.
    overriding = ("DASK_DISTRIBUTED__", "DASK_CONTRACTILE__")
    kept = {k: v for k, v in os.environ.items() if not k.startswith(overriding)}
    return kept | {
        "DASK_INTERNAL_INHERIT_CONFIG": dask.config.serialize(settings),
        **slurm.import_path(),
    }


def _wait_for_workers(scheduler: Any, launchers: Launchers, wanted: int) -> None:
    deadline = time.monotonic() + _START_SECONDS
    # Poll the scheduler, not the client: Dask logs a traceback if a signal arrives as a
    # client's call begins.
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
    """Stop the launchers: close their stdin, then terminate, then kill them.

    Each step is tried only if the one before timed out. Terminating srun ends its job
    step.
    """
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

"""The scheduler that runs in the driver's process, and the driver's client of it."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dask
import distributed
from distributed import Security, SpecCluster
from distributed.utils import format_dashboard_link

from contractile.scheduler_config.arrangement import LOOPBACK
from contractile.scheduler_config.nannies import private_folder

_NO_WORKERS = "distributed.scheduler.no-workers-timeout"
_NO_WORKERS_SECONDS = 300
_SATURATION = "distributed.scheduler.worker-saturation"


class Scheduler(distributed.Scheduler):
    """A scheduler that opens its HTTP port only if it is given an address for it.

    Dask's own always opens one. The class keeps the name ``Scheduler`` because Dask
    looks up a server's settings by class name.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Dask has put the scheduler's folder on the import path, which workers inherit.
        # On their machines, and here once it is removed, anyone could make that folder.
        sys.path.remove(self.local_directory)

    def start_http_server(self, routes: Any, address: Any, **options: Any) -> None:  # type: ignore[override]
        if address is not None:
            super().start_http_server(routes, address, **options)


class Client(distributed.Client):
    """A client whose repr works without a dashboard link, unlike Dask's own."""

    @property
    def dashboard_link(self) -> str | None:
        """The address of the status pages, or None if they are not served."""
        port = self.scheduler_info().get("services", {}).get("dashboard")
        return None if port is None else format_dashboard_link(LOOPBACK, port)


def queue_settings() -> dict[str, Any]:
    """Have a scheduler give no task to a busy thread, unless the user chose otherwise.

    A slow worker would keep such a task after the others have run out, since Dask
    looks for tasks to steal only once a second.
    """
    defaults = dask.config.merge(*dask.config.defaults)
    usual = dask.config.get(_SATURATION, config=defaults)
    return {_SATURATION: 1.0} if dask.config.get(_SATURATION) == usual else {}


def http_address(status_pages: bool) -> str | None:
    """Choose where a server's status pages listen. They have no authentication."""
    return f"{LOOPBACK}:0" if status_pages else None


@contextmanager
def running_scheduler(
    host: str, security: Security, status_pages: bool
) -> Iterator[Scheduler]:
    """Run a scheduler on a thread of this process until the block is left."""
    # Nobody adds workers to this cluster, so Dask must not wait for them for ever.
    patience = dask.config.get(_NO_WORKERS, None) or _NO_WORKERS_SECONDS
    with private_folder() as folder:
        options = {
            "host": host,
            "port": 0,
            "protocol": "tls://",
            "security": security,
            "local_directory": folder,
            "dashboard": status_pages,
            "dashboard_address": http_address(status_pages),
        }
        with dask.config.set({_NO_WORKERS: patience} | queue_settings()):
            cluster = SpecCluster(
                scheduler={"cls": Scheduler, "options": options},
                security=security,
                silence_logs=logging.ERROR,
            )
        with cluster:
            assert cluster.scheduler is not None
            yield cluster.scheduler

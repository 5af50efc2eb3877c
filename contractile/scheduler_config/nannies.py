"""The script that runs Dask's nannies, and so their workers, until the driver ends.

    python nannies.py SCHEDULER COUNT OPTIONS

The driver holds the other end of standard input, directly or through srun. That pipe,
the lifeline, closes however the driver ends, even by SIGKILL. The script is run by its
path, so that the nannies need not import contractile.
"""

from __future__ import annotations

import asyncio
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from typing import Any

import dask
import distributed

_FINISH_SECONDS = 2
_GIVE_UP_SECONDS = 8


class Worker(distributed.Worker):
    """A worker that opens its HTTP port only if it is given an address for it.

    Dask's own always opens one. The class keeps the name ``Worker`` because Dask looks
    up a server's settings by class name.
    """

    def start_http_server(self, routes: Any, address: Any, **options: Any) -> None:  # type: ignore[override]
        if address is not None:
            super().start_http_server(routes, address, **options)


def main(scheduler: str, count: str, options: str) -> None:
    """Run ``count`` nannies, whose keyword arguments are given as JSON."""
    # Batch systems signal every process of a job. The driver needs its workers for a
    # clean stop, so they ignore signals and wait for it. The workers inherit this.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    with private_folder() as folder:
        asyncio.run(_serve(scheduler, int(count), json.loads(options), folder))


def private_folder() -> tempfile.TemporaryDirectory[str]:
    """Make a folder for the files of Dask's servers, which only this user can enter.

    Dask imports from its folder and unpickles what it spilled there. By default that
    is ``/tmp/dask-scratch-space``, which belongs to whichever user made it first.
    """
    parent = dask.config.get("temporary-directory", None) or None
    if parent is not None:
        os.makedirs(parent, exist_ok=True)
    return tempfile.TemporaryDirectory(
        prefix="contractile-dask-", dir=parent, ignore_cleanup_errors=True
    )


async def _serve(
    scheduler: str, count: int, options: dict[str, Any], folder: str
) -> None:
    nannies = [
        distributed.Nanny(
            scheduler, worker_class=Worker, local_directory=folder, **options
        )
        for _ in range(count)
    ]
    threading.Thread(
        target=_close_with_driver, args=(nannies, folder), daemon=True
    ).start()
    await asyncio.gather(*nannies)
    await asyncio.gather(*(nanny.finished() for nanny in nannies))


def _close_with_driver(nannies: list[distributed.Nanny], folder: str) -> None:
    while os.read(0, 1024):
        pass
    for nanny in nannies:
        nanny.loop.add_callback(
            nanny.close, timeout=_FINISH_SECONDS, reason="driver-ended"
        )
    time.sleep(_GIVE_UP_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)  # Dask's worker exits as soon as its nanny is gone.


if __name__ == "__main__":
    main(*sys.argv[1:])

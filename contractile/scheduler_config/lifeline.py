"""A Dask preload script that ties a nanny's life to the driver's.

The driver holds the other end of the nanny's standard input, directly or through
srun. That pipe closes however the driver ends, even by SIGKILL. The script is loaded
by its path, so that the nanny need not import contractile.
"""

from __future__ import annotations

import os
import signal
import threading
import time
from typing import Any

_FINISH_SECONDS = 2
_GIVE_UP_SECONDS = 8


def dask_setup(nanny: Any) -> None:
    """Called by Dask in the nanny's main thread, before it starts its worker."""
    # Batch systems signal every process of a job. The driver needs its workers to
    # stop in good order, so they wait for its word; the worker inherits this.
    for name in ("SIGINT", "SIGTERM", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    threading.Thread(target=_close_with_driver, args=(nanny,), daemon=True).start()


def _close_with_driver(nanny: Any) -> None:
    while os.read(0, 1024):
        pass
    nanny.loop.add_callback(nanny.close, timeout=_FINISH_SECONDS, reason="driver-ended")
    time.sleep(_GIVE_UP_SECONDS)
    os._exit(1)  # Dask's worker exits as soon as its nanny is gone.

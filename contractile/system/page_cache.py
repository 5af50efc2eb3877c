"""Asks the system to bring parts of files into its cache before they are read."""

from __future__ import annotations

import os
import resource
import sys

# Linux cuts one piece of advice down to the device's largest request.
_STEP = 2**17


def blocks_read() -> int:
    """Count what this process has had to read from devices, and not from the cache."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def will_need(descriptor: int, start: int, stop: int) -> None:
    """Begin to read a range in the background. On macOS this does nothing."""
    if sys.platform == "linux":
        for at in range(start, stop, _STEP):
            os.posix_fadvise(
                descriptor, at, min(_STEP, stop - at), os.POSIX_FADV_WILLNEED
            )

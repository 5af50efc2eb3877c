"""A look at the locks that other programs hold."""

from __future__ import annotations

import fcntl


def is_locked_for_writing(path: str) -> bool:
    """Tell whether anyone has an exclusive ``flock``, as HDF5 has while it writes."""
    with open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False

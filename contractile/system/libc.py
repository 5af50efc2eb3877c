"""The C library, for the calls that Python's ``os`` does not offer."""

from __future__ import annotations

import ctypes
import os
from typing import Any

_LIBRARY = ctypes.CDLL(None, use_errno=True)


def function(name: str) -> Any:
    """Return the C function of this name, or None if this system has none."""
    return getattr(_LIBRARY, name, None)


def last_error(path: str) -> OSError:
    """Make the exception for the call on ``path`` that just failed in this thread."""
    number = ctypes.get_errno()
    return OSError(number, os.strerror(number), path)

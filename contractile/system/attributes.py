"""Extended attributes: short notes that a file system keeps with a file.

Python's ``os`` has them only on Linux. The C functions of macOS have the same names and
two last arguments, a position and options, which are both zero here.
"""

from __future__ import annotations

import ctypes
import os
import sys

from contractile.system import libc

_MOST_BYTES = 2**16
"""Linux allows no longer value."""


def read_attribute(path: str, name: str) -> bytes | None:
    """Return an attribute's value, or None if it is absent or cannot be read."""
    if sys.platform == "darwin":
        value = ctypes.create_string_buffer(_MOST_BYTES)
        size = _call_on_macos("getxattr", path, name, value)
        return None if size < 0 else value.raw[:size]
    try:
        return os.getxattr(path, name) if hasattr(os, "getxattr") else None
    except OSError:
        return None


def write_attribute(path: str, name: str, value: bytes) -> bool:
    """Set an attribute, and tell whether the file system took it."""
    if sys.platform == "darwin":
        buffer = ctypes.create_string_buffer(value, len(value))
        return _call_on_macos("setxattr", path, name, buffer) == 0
    if not hasattr(os, "setxattr"):
        return False
    try:
        os.setxattr(path, name, value)
    except OSError:
        return False
    return True


def _call_on_macos(function: str, path: str, name: str, value: ctypes.Array) -> int:
    size = ctypes.c_size_t(len(value))
    return libc.function(function)(os.fsencode(path), name.encode(), value, size, 0, 0)

"""Which file a memory map belongs to.

A map's path may since have been given to another file. Only Linux lists a process's
maps, in ``/proc``. But on every system CPython's ``mmap`` keeps a descriptor of its
own for the mapped file, so the answer is taken from that.
"""

from __future__ import annotations

import ctypes
import mmap
import os

import numpy as np


class _MapObject(ctypes.Structure):
    """The first fields of ``mmap_object`` in CPython's ``Modules/mmapmodule.c``."""

    _fields_ = (
        ("head", ctypes.c_byte * object.__basicsize__),
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_ssize_t),
        ("position", ctypes.c_ssize_t),
        ("offset", ctypes.c_int64),
        ("exports", ctypes.c_ssize_t),
        ("descriptor", ctypes.c_int),
    )


def is_map_of(mapping: mmap.mmap, path: str) -> bool:
    """Tell whether ``mapping`` is known to map the file that is now at ``path``."""
    descriptor = _descriptor(mapping)
    if descriptor is None:
        return False
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except OSError:
        return False


def _descriptor(mapping: mmap.mmap) -> int | None:
    """Read the descriptor out of the object, since ``mmap`` has no ``fileno``.

    The fields before it are compared with what the public interface tells. If a later
    Python lays them out differently, the answer is None, and never a wrong file.
    """
    if mapping.closed or ctypes.sizeof(_MapObject) > mmap.mmap.__basicsize__:
        return None
    fields = _MapObject.from_address(id(mapping))
    view = np.frombuffer(mapping, np.uint8)  # While this lives, there is an export.
    expected = (view.ctypes.data, len(mapping), mapping.tell())
    if (fields.data, fields.size, fields.position) != expected:
        return None
    if fields.exports < 1 or fields.descriptor < 0:
        return None
    return fields.descriptor

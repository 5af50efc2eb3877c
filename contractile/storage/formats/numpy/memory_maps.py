"""Memory maps as operands. Tasks read the file, and leave the map alone."""

from __future__ import annotations

import mmap
import os
from dataclasses import replace
from typing import cast

import numpy as np

from contractile.storage.base import Source
from contractile.storage.checks import (
    numeric,
)
from contractile.storage.places import Local
from contractile.storage.raw import PlainSource
from contractile.storage.strided import Strides
from contractile.system.maps import is_map_of


def memmap_beneath(array: np.ndarray) -> np.memmap | None:
    """Find the memory map that an array is a view of, as after ``np.asarray``."""
    root: object = array
    while isinstance(root, np.ndarray) and not isinstance(root.base, mmap.mmap):
        root = root.base
    return root if isinstance(root, np.memmap) else None


def wrap_memmap(array: np.ndarray) -> Source | None:
    """Read the file behind a map, whose pages would count as resident memory."""
    if type(array) is not np.ndarray and not isinstance(array, np.memmap):
        return None  # Another subclass, such as a masked array, means other values.
    root = memmap_beneath(array)
    if root is None or root.filename is None or root.mode == "c":
        return None
    path = os.path.realpath(root.filename)
    if not array.size or not is_map_of(cast(mmap.mmap, root.base), path):
        return None
    numeric(array.dtype, path)
    # A view reports its parent's offset; only the addresses tell where it starts.
    offset = root.offset + array.ctypes.data - root.ctypes.data
    layout = Strides.dense(offset, array.shape, array.dtype)
    kind = PlainSource if root.mode == "r" else WritableMapSource
    return kind(Local(path), replace(layout, strides=array.strides))


class WritableMapSource(PlainSource):
    """Writing through a map need not change the file's time, so it has no state."""

    def fingerprint(self) -> str | None:
        return None
